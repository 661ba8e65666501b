"""A tool call's reply commits with its changes, so that the call is not made a second time.

The commit and the checkpoint are two writes, and LangGraph calls again if only the first was made.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Collection
from typing import Any, TypeAlias, cast

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import (
    BaseMessage,
    ToolMessage,
    convert_to_messages,
    messages_from_dict,
)
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from saga_overlay.deepagents._block import Keeper
from saga_overlay.deepagents._handle import StoreHandle
from saga_overlay.deepagents._keys import ChangeKey, DoneBeforeError, key_of
from saga_overlay.deepagents._landing import land
from saga_overlay.deepagents._runs import current_place
from saga_overlay.deepagents._tasks import task_name

Reply: TypeAlias = ToolMessage | Command[Any]


class Replies:
    """Those of one call. Without a checkpointer nothing calls again, so it has no key."""

    def __init__(self, request: ToolCallRequest, handles: Collection[StoreHandle]) -> None:
        self._handles, self._call = handles, request.tool_call
        self.may_be_repeated = (place := current_place()) is not None and place.run.resumes

    async def recall(self) -> Reply | None:
        for handle in self._handles:
            target = await handle.target()
            if self.may_be_repeated and not target._read_only and (key := self._key()):
                try:
                    await ChangeKey(key, lambda: None).check(target, handle.terms().wait_timeout)
                except DoneBeforeError as done:
                    return self.decode(done.result)
        return None

    def keeper(self, outcome: Reply | GraphBubbleUp) -> Keeper:
        if isinstance(outcome, GraphBubbleUp) or (key := self._key()) is None:
            return land
        return functools.partial(land, once=ChangeKey(key, functools.partial(_encode, outcome)))

    def decode(self, result: object) -> Reply:
        """It is plain JSON, since nothing that a store names may be imported."""
        stored = cast("dict[str, Any]", result)
        messages = messages_from_dict(stored["messages"])
        if stored["update"] is None:
            return cast(ToolMessage, messages[0])
        update = stored["update"] | ({"messages": messages} if messages else {})
        return Command(update=update, goto=stored["goto"], graph=stored["graph"])

    def _key(self) -> str | None:
        call = self._call["id"], self._call["name"], self._call["args"]
        return None if (task := task_name()) is None else key_of("call", task, call)


def _encode(reply: Reply) -> dict[str, object]:
    """What is not JSON is left out: an artifact, or an update of some other part of the state."""
    messages: list[BaseMessage] = [reply] if isinstance(reply, ToolMessage) else []
    update, goto = None, ()
    if isinstance(reply, Command):
        given = reply.update if isinstance(reply.update, dict) else {}
        said = given.get("messages", [])
        messages = convert_to_messages(said if isinstance(said, list) else [said])
        update = {name: value for name, value in given.items() if name != "messages"}
        update, goto = _plain(update), _plain({"goto": reply.goto}).get("goto", ())
    encoded = [{"type": m.type, "data": _plain(dict(m))} for m in messages]
    graph = reply.graph if isinstance(reply, Command) else None
    return {"format": 1, "messages": encoded, "update": update, "goto": goto, "graph": graph}


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    def is_json(value: object) -> bool:
        try:
            json.dumps(value)
        except (TypeError, ValueError, RecursionError):
            return False
        return True

    return {name: value for name, value in fields.items() if is_json(value)}
