"""Orders the tasks that share a transaction: file calls, savepoints and publishing."""

from __future__ import annotations

import inspect
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._model.errors import InvalidInputError, TransactionClosedError
from saga_overlay._runtime.blocks import block, forked
from saga_overlay._runtime.bridge import carry_back

_T = TypeVar("_T")


@dataclass(eq=False)
class _Savepoint:
    gate: Gate
    discarded: bool = False
    kept: bool = False


#: The savepoints that the running task is inside. A new task inherits them.
savepoints: ContextVar[tuple[_Savepoint, ...]] = ContextVar("savepoints", default=())
carry_back(savepoints)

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

    def __init__(self, check_active: Callable[[], None], patience: float) -> None:
        self._check_active = check_active
        self._pid = os.getpid()
        #: Seconds that a call waits for someone else's savepoint, while nothing happens in that.
        self._patience = patience
        #: One for each store.
        self._change_sets: list[ChangeSet] = []
        self._stack: list[_Savepoint] = []
        self._in_flight = 0
        self._streaming: set[object] = set()
        self._entered = 0
        self._frozen = False
        self._changed: anyio.Event | None = None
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
        self._check_stage()

    def _check_stage(self) -> None:
        self._check_active()
        for point in savepoints.get():
            if point.discarded and point.gate is self:
                raise TransactionClosedError("this task's savepoint was discarded; start a new one")

    def add(self, changes: ChangeSet) -> None:
        """A store that is joined inside a savepoint belongs to that, too."""
        if changes not in self._change_sets:
            self._change_sets.append(changes)
            for _ in self._stack:
                changes.push()

    async def __aenter__(self) -> None:
        self.check_process()
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._frozen or self._stack:
            await self._admission()
        else:
            self._check_stage()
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
        self.wake()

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
        self.wake()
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
        if any(point in self._stack and not point.kept for point in savepoints.get()):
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
        self.wake()

    @block
    async def savepoint(self) -> AsyncIterator[None]:
        await self._admission()
        await self._until(lambda: self._admits() and self._in_flight == len(self._streaming))
        self._stack.append(point := _Savepoint(self))
        for changes in self._change_sets:
            changes.push()
        savepoints.set((*savepoints.get(), point))
        self.wake()
        try:
            yield
            if point.discarded:
                self.check()
        except BaseException:
            if not point.discarded:
                self._discard(point)
            raise
        else:
            point.kept = True
        finally:
            leave(savepoints, point)
            # One that ends before a savepoint inside it stays a layer until that has ended too.
            while self._stack and self._stack[-1].kept:
                self._pop(keep=True)
            self.wake()

    def _discard(self, point: _Savepoint) -> None:
        while not point.discarded:
            self._stack[-1].discarded = not self._stack[-1].kept
            self._pop(keep=False)

    def _pop(self, *, keep: bool) -> None:
        self._stack.pop()
        for changes in self._change_sets:
            changes.pop(keep=keep)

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

    def wake(self) -> None:
        if self._changed is not None:
            changed, self._changed = self._changed, None
            changed.set()
