"""What a turn and a tool call have in common: scopes that begin together and end together."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence, Set
from typing import TypeAlias

from langgraph.errors import GraphBubbleUp, ParentCommand

from saga_overlay._agents.scopes import ScopeState, has_changes, replay
from saga_overlay.deepagents import _alarms
from saga_overlay.deepagents._checkpoints import Inquiry, ainquire, inquire, note_kept, waiting
from saga_overlay.deepagents._graph import current_task, not_repeated, questions
from saga_overlay.deepagents._handle import StoreHandle, Terms, scopes
from saga_overlay.deepagents._landing import Part, land
from saga_overlay.deepagents._loop import acall, call

#: Puts the parts that have changes where they belong.
Keeper: TypeAlias = Callable[[Sequence[Part]], Awaitable[None]]


class Block:
    def __init__(
        self, handles: Mapping[StoreHandle, Terms], alarms: Sequence[BaseException]
    ) -> None:
        # In one order everywhere, since their scopes are locked in it.
        order = sorted(handles, key=lambda handle: (handle.location, id(handle)))
        self.scopes = {handle: handle.new_scope() for handle in order}
        self._handles = handles
        self._alarms = alarms
        self._task = current_task()

    @property
    def has_changes(self) -> bool:
        return any(has_changes(scope.calls) for scope in self.scopes.values())

    def keep(self, signal: GraphBubbleUp | None = None, keeper: Keeper = land) -> None:
        """Keep the changes. If the graph pauses, only those that will not be made again."""
        pause = None if isinstance(signal, ParentCommand) else signal
        unfinished = inquire(self._waiting(pause)) if pause else set()
        call(lambda: self._keep(pause, unfinished, keeper))
        if pause:
            inquire(note_kept())

    async def akeep(self, signal: GraphBubbleUp | None = None, keeper: Keeper = land) -> None:
        pause = None if isinstance(signal, ParentCommand) else signal
        unfinished = await ainquire(self._waiting(pause)) if pause else set()
        await acall(lambda: self._keep(pause, unfinished, keeper))
        if pause:
            await ainquire(note_kept())

    def _waiting(self, pause: GraphBubbleUp) -> Inquiry[set[str]]:
        tasks = {each.task for scope in self.scopes.values() for each in scope.calls}
        return waiting(filter(None, tasks - {self._task}), questions(pause))

    async def _keep(
        self, pause: GraphBubbleUp | None, unfinished: Set[str], keeper: Keeper
    ) -> None:
        if self._alarms:
            raise self._alarms[0]
        async with contextlib.AsyncExitStack() as locks:
            parts = []
            for handle, scope in self.scopes.items():
                await locks.enter_async_context(scope.lock)
                calls = scope.calls
                if pause:
                    calls = not_repeated(calls, self._task, pause, unfinished)
                if has_changes(calls):
                    work, done = functools.partial(replay, calls), None if pause else scope
                    parts.append(Part(handle, scope.outer, work, self._handles[handle], done))
            await keeper(parts)
            for scope in self.scopes.values():
                scope.end(ScopeState.DISCARDED if pause else ScopeState.KEPT)


@contextlib.contextmanager
def block(handles: Mapping[StoreHandle, Terms]) -> Iterator[Block]:
    """The changes that are made inside are discarded, unless :meth:`Block.keep` is called."""
    with _alarms.listening() as alarms:
        outer, opened = scopes.get(), Block(handles, alarms)
        scopes.set({**outer, **opened.scopes})
        try:
            yield opened
        finally:
            scopes.set(outer)
            for scope in opened.scopes.values():
                if scope.state is ScopeState.OPEN:
                    scope.end(ScopeState.DISCARDED)
