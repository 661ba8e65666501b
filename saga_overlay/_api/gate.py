"""Orders the tasks that share a transaction: file calls, savepoints and publishing."""

from __future__ import annotations

import copy
import inspect
import itertools
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from saga_overlay._changes.staged import Workspace
from saga_overlay._model.errors import InvalidInputError, TransactionClosedError
from saga_overlay._runtime.blocks import block, forked

_T = TypeVar("_T")


@dataclass(eq=False)
class _Savepoint:
    gate: Gate
    before: list[Workspace]
    discarded: bool = False


#: The savepoints that the running task is inside. A new task inherits them.
savepoints: ContextVar[tuple[_Savepoint, ...]] = ContextVar("savepoints", default=())

_streams: ContextVar[tuple[object, ...]] = ContextVar("streams", default=())


def leave(inside: ContextVar[tuple[_T, ...]], place: _T) -> None:
    """A block that was abandoned is left in some other task, whose own places must stay."""
    inside.set(tuple(other for other in inside.get() if other is not place))


class Calls:
    """Notices a coroutine that was made and never awaited, whose change would be left out."""

    def __init__(self) -> None:
        self._made: list[Coroutine[Any, Any, Any]] = []
        self._tidy_at = 64

    def track(self, call: Coroutine[Any, Any, _T]) -> Coroutine[Any, Any, _T]:
        if len(self._made) >= self._tidy_at:
            self._tidy()
        self._made.append(call)
        return call

    def check(self) -> None:
        self._tidy()
        if self._made:
            name = getattr(self._made[0], "__name__", "a call").lstrip("_")
            for call in self._made:
                call.close()
            raise InvalidInputError(f"{name}() was called but never awaited; put await before it")

    def _tidy(self) -> None:
        self._made = [c for c in self._made if inspect.getcoroutinestate(c) == inspect.CORO_CREATED]
        self._tidy_at = 64 + 2 * len(self._made)


class Gate:
    """``async with gate:`` goes around each file call."""

    def __init__(self, id: str, workspace: Workspace, patience: float) -> None:
        self._id = id
        self._pid = os.getpid()
        #: Seconds that a call waits for someone else's savepoint, while nothing happens in that.
        self._patience = patience
        #: One for each store.
        self.workspaces = [workspace]
        self._stack: list[_Savepoint] = []
        self._in_flight = 0
        self._streaming: set[object] = set()
        self._entered = 0
        self._frozen = False
        self._changed: anyio.Event | None = None
        self._closed = False
        self._cause: BaseException | None = None
        self._writers: list[str] = []
        self.calls = Calls()

    @property
    def has_savepoint(self) -> bool:
        return bool(self._stack)

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise forked()

    def check(self) -> None:
        """Raise if the caller may no longer stage anything."""
        self.check_process()
        if self._closed:
            why = (
                "has ended, or is committing"
                if self._cause is None
                else f"failed with {type(self._cause).__name__}"
            )
            raise TransactionClosedError(
                f"transaction {self._id} {why}; start a new one"
            ) from self._cause
        if any(point.discarded and point.gate is self for point in savepoints.get()):
            raise TransactionClosedError("this task's savepoint was discarded; start a new one")

    def close(self, cause: BaseException | None) -> None:
        self._closed = True
        self._cause = self._cause or cause
        self._wake()

    async def __aenter__(self) -> None:
        self.check_process()
        await anyio.lowlevel.checkpoint_if_cancelled()
        await self._admission()
        self._in_flight += 1
        self._entered += 1
        # Staging in memory never waits, so a long loop of it would starve the other tasks.
        if self._entered % 64 == 0:
            try:
                await anyio.lowlevel.checkpoint()
            except BaseException:
                await self.__aexit__()
                raise

    async def __aexit__(self, *_: object) -> None:
        self._in_flight -= 1
        self._wake()

    @block
    async def writing(self, path: str) -> AsyncIterator[None]:
        await self._admission()
        self._writers.append(path)
        try:
            yield
        finally:
            self._writers.remove(path)

    @block
    async def streaming(self) -> AsyncIterator[None]:
        """A call that waits for the user's data. Its producer may want a savepoint meanwhile."""
        _streams.set((*_streams.get(), stream := object()))
        self._streaming.add(stream)
        self._wake()
        try:
            yield
            await self._admission()
        finally:
            self._streaming.remove(stream)
            leave(_streams, stream)

    def refuse_to_wait_for_itself(self, what: str) -> None:
        if not self._streaming.isdisjoint(_streams.get()):
            raise InvalidInputError(
                f"cannot {what} from the data of a write; finish the write first"
            )
        if any(point in self._stack for point in savepoints.get()):
            raise InvalidInputError(f"cannot {what} inside a savepoint; leave the savepoint first")

    async def freeze(self, what: str) -> None:
        """Wait for the calls in flight and for savepoints, and then hold new ones back."""
        await self._until(lambda: not (self._in_flight or self._stack))
        if self._writers:
            raise InvalidInputError(
                f"cannot {what} while {self._writers[0]!r} is open for writing; close it first"
            )
        self._frozen = True

    def thaw(self) -> None:
        self._frozen = False
        self._wake()

    @block
    async def savepoint(self) -> AsyncIterator[None]:
        await self._admission()
        await self._until(lambda: self._admits() and self._in_flight == len(self._streaming))
        point = _Savepoint(self, list(map(copy.copy, self.workspaces)))
        for workspace in self.workspaces:
            workspace.staged = workspace.staged.copy()
        self._stack.append(point)
        savepoints.set((*savepoints.get(), point))
        self._wake()
        try:
            yield
            if point.discarded:
                self.check()
        except BaseException:
            if not point.discarded:
                for inner in self._stack[self._stack.index(point) :]:
                    inner.discarded = True
                # A store that was joined inside had nothing staged before.
                for workspace, before in itertools.zip_longest(self.workspaces, point.before):
                    before = before or Workspace()
                    workspace.staged, workspace.overlay = before.staged, before.overlay
            raise
        finally:
            leave(savepoints, point)
            self._stack = [p for p in self._stack if p is not point and not p.discarded]
            self._wake()

    async def _admission(self) -> None:
        await self._until(self._admits)

    def _admits(self) -> bool:
        return not self._frozen and (not self._stack or self._stack[-1] in savepoints.get())

    async def _until(self, ready: Callable[[], bool]) -> None:
        self.check()
        while not ready():
            if self._changed is None:
                self._changed = anyio.Event()
            changed = self._changed
            with anyio.move_on_after(self._patience):
                await changed.wait()
            self.check()
            if not changed.is_set() and self._stack and self._in_flight == len(self._streaming):
                raise InvalidInputError(
                    f"another savepoint has been open and idle for {self._patience:g} s, and may "
                    "be waiting for this call; start the task inside that savepoint, run a thread "
                    "in contextvars.copy_context(), or pass a longer wait_timeout"
                )

    def _wake(self) -> None:
        if self._changed is not None:
            changed, self._changed = self._changed, None
            changed.set()
