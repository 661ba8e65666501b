"""A tool call's reply commits with its changes, so that the call is not made a second time.

The commit and the checkpoint are two writes, and LangGraph calls again if only the first was made.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Collection
from typing import Any, TypeAlias, cast

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import BaseMessage, ToolMessage, messages_from_dict
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from saga_overlay.deepagents._block import Keeper
from saga_overlay.deepagents._graph import current_task, is_replay, step
from saga_overlay.deepagents._handle import StoreHandle
from saga_overlay.deepagents._keys import DoneBeforeError, Once, key_of
from saga_overlay.deepagents._landing import land
from saga_overlay.deepagents._runs import current_place

Reply: TypeAlias = ToolMessage | Command[Any]


class Replies:
    """Those of one call. Without a checkpointer nothing calls again, so it has no key."""

    def __init__(self, request: ToolCallRequest, handles: Collection[StoreHandle]) -> None:
        self._handles, self._key = handles, None
        self._is_replay, place = is_replay(), current_place()
        self._resumes = place is None or place.run.resumes
        if current_task():
            # A task's id will not do: it is another if the checkpoint before it was lost too.
            state = request.state if isinstance(request.state, dict) else vars(request.state)
            ids = {message.type: message.id for message in state.get("messages", ())}
            call = request.tool_call["id"], request.tool_call["name"]
            thread = place and place.run.thread
            self._key = key_of("call", thread, step(), ids.get("human"), ids.get("ai"), call)

    async def recall(self) -> Reply | None:
        for handle in self._handles:
            target = await handle.target()
            if self._key and self._resumes and not target._read_only:
                once = Once(self._key, lambda: None, self._is_replay)
                try:
                    await once.check(target, handle.terms().wait_timeout)
                except DoneBeforeError as done:
                    return self.decode(done.result)
        return None

    def keeper(self, outcome: Reply | GraphBubbleUp) -> Keeper:
        if self._key is None or isinstance(outcome, GraphBubbleUp):
            return land
        once = Once(self._key, functools.partial(_encode, outcome), self._is_replay)
        return functools.partial(land, once=once)

    def decode(self, result: object) -> Reply:
        """It is plain JSON, since nothing that a store names may be imported."""
        stored = cast("dict[str, Any]", result)
        messages = messages_from_dict(stored["messages"])
        if stored["update"] is None:
            return cast(ToolMessage, messages[0])
        return Command(update={**stored["update"], "messages": messages}, goto=stored["goto"])


def _encode(reply: Reply) -> dict[str, object]:
    """What is not JSON is left out: an artifact, or an update of some other part of the state."""
    messages: list[BaseMessage] = [reply] if isinstance(reply, ToolMessage) else []
    update, goto = None, ()
    if isinstance(reply, Command):
        given = reply.update if isinstance(reply.update, dict) else {}
        messages = [m for m in given.get("messages", ()) if isinstance(m, BaseMessage)]
        update = {name: value for name, value in given.items() if name != "messages"}
        update, goto = _plain(update), _plain({"goto": reply.goto}).get("goto", ())
    encoded = [{"type": m.type, "data": _plain(dict(m))} for m in messages]
    return {"format": 1, "messages": encoded, "update": update, "goto": goto}


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    def is_json(value: object) -> bool:
        try:
            json.dumps(value)
        except (TypeError, ValueError, RecursionError):
            return False
        return True

    return {name: value for name, value in fields.items() if is_json(value)}
