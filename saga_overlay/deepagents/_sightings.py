"""What a conversation has seen of files.

Each tool's message carries the digests of what it read and wrote. What other code has read for the
model, such as its memory, goes with the model's next message. So they last as long as the
conversation does, in any process, and go back with it to an earlier checkpoint.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.errors import EmptyChannelError
from langgraph.types import Command

from saga_overlay._agents.seen import Seen

_M = TypeVar("_M", bound=BaseMessage)

#: In a message's ``response_metadata``, which no model is sent. The number is its format.
FIELD: Final = "saga_overlay_seen_1"
_READ: Final = "__pregel_read"


class Sightings:
    """Those of one tool call, or of a run outside its tools. ``store`` tells the stores apart."""

    def __init__(
        self, outer: Sightings | None = None, read: Callable[[str, bool], object] | None = None
    ) -> None:
        self._outer, self._read = outer, read
        self._own: dict[str, dict[str, str | None]] = {}
        #: Those of them that no message has yet.
        self._news: dict[str, dict[str, str | None]] = {}

    def for_tool(self, settings: Mapping[str, Any]) -> Sightings:
        return Sightings(self, settings.get(_READ))

    def note(self, store: str, seen: Seen) -> None:
        self._own.setdefault(store, {}).update(seen)
        self._news.setdefault(store, {}).update(seen)

    def note_change(self, store: str, seen: Seen) -> None:
        """To the code around a run's tools, what those have written is no stranger's change."""
        self.note(store, seen)
        outermost = self
        while outermost._outer is not None:
            outermost = outermost._outer
        known = outermost._own.get(store, {})
        known.update({path: digest for path, digest in seen.items() if path in known})

    def of(self, store: str) -> dict[str, str | None]:
        found = {} if self._outer is None else self._outer.of(store)
        if self._read is not None:
            with contextlib.suppress(KeyError, EmptyChannelError):
                for message in messages_in(self._read("messages", False), BaseMessage):
                    found |= message.response_metadata.get(FIELD, {}).get(store, {})
        return found | self._own.get(store, {})

    def leave_in_reply(self, output: object) -> None:
        """That of the tool. If it is no message, other code has called the tool and gets them."""
        assert self._outer is not None
        if (message := next(messages_in(output, ToolMessage), None)) is not None:
            self._leave_in(message)
            return
        for store, seen in self._news.items():
            self._outer.note(store, seen)

    def leave_in_update(self, output: object) -> None:
        """That of a node, if it ends on a message of the model's."""
        messages = [*messages_in(output, BaseMessage)] if self._news else []
        if messages and isinstance(messages[-1], AIMessage):
            self._leave_in(messages[-1])

    def _leave_in(self, message: BaseMessage) -> None:
        if self._news:
            message.response_metadata = {**message.response_metadata, FIELD: self._news}
            self._news = {}


def messages_in(outcome: object, kind: type[_M]) -> Iterator[_M]:
    if isinstance(outcome, kind):
        yield outcome
    elif isinstance(outcome, Command):
        yield from messages_in(outcome.update, kind)
    elif isinstance(outcome, dict):
        yield from messages_in(outcome.get("messages"), kind)
    elif isinstance(outcome, list | tuple):
        for item in outcome:
            yield from messages_in(item, kind)
