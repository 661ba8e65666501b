"""The one bridge from blocking code, or from another event loop, to the loop that does the work.

The work keeps the caller's context, and is under the cancellation contract: an interruption cancels
it, waits for it to end, and is raised after that.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Any, Final, Generic, ParamSpec, Protocol, Self, TypeAlias, TypeVar, cast

import anyio

from saga_overlay._model.errors import needs_recovery
from saga_overlay._runtime.interrupts import Shield, loop_caller, start_in_worker
from saga_overlay._runtime.loop_thread import LoopThread, exiting, store_closed
from saga_overlay._runtime.users_loop import UsersLoop, stalled

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Loop: TypeAlias = LoopThread | UsersLoop

#: Each call is a task of its own, so what it sets in these is copied back to a blocking caller.
_carried_back: Final[list[ContextVar[Any]]] = []


def carry_back(variable: ContextVar[Any]) -> None:
    _carried_back.append(variable)


class Shortcut(Protocol):
    """Tried first, in a worker thread, for work that has no result."""

    def attempt(self) -> bool:
        """Whether the work is done. If not, it follows even after a cancellation, to clean up."""

    def stop(self) -> None:
        """Any thread may call it, also before the attempt."""


class Bridge:
    def __init__(self, loop: str | UsersLoop) -> None:
        """Given a name, it starts an event loop in a thread of that name."""
        self._loop: _Loop = LoopThread(loop) if isinstance(loop, str) else loop

    def call(self, work: Callable[_P, Awaitable[_T]], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self.block_on(functools.partial(work, *args, **kwargs))

    def block_on(self, work: Callable[[], Awaitable[_T]], shortcut: Shortcut | None = None) -> _T:
        """Whatever a signal handler raises, as for Ctrl-C, is an interruption."""
        self._loop.check_caller()
        job, ended = _Job(self._loop, work, shortcut), threading.Event()
        interrupt: BaseException | None = None
        try:
            job.start(ended.set)
        except BaseException as error:
            if job.take():
                raise  # The work has not begun, and now never will.
            interrupt = error
        while not ended.is_set():
            try:
                if interrupt is not None:
                    job.cancel()
                if not self._loop.wait(ended):
                    job.cancel()
                    job.take()
                    interrupt = interrupt or stalled()
                    break
            except BaseException as error:
                interrupt = error
        for variable, value in job.carried:
            variable.set(value)
        if interrupt is not None and not needs_recovery(job.error):
            raise interrupt
        return job.result()

    async def wait_for(
        self, work: Callable[[], Awaitable[_T]], shortcut: Shortcut | None = None
    ) -> _T:
        """The same for a caller on any other event loop."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        job, ended, on_this_loop = _Job(self._loop, work, shortcut), anyio.Event(), loop_caller()

        def then() -> None:
            # If the caller's loop is gone, so is the caller.
            with contextlib.suppress(RuntimeError):
                on_this_loop(ended.set)

        shield = Shield(on_interrupt=job.cancel)
        job.start(then)
        await shield.wait(ended)
        if not needs_recovery(job.error):
            shield.reraise()
        return job.result()

    @contextlib.contextmanager
    def enter(self, block: AbstractAsyncContextManager[_T]) -> Iterator[_T]:
        """For blocks that hold no cancel scope, since they start and end in different tasks."""
        entered: list[_T] = []

        async def start() -> None:
            entered.append(await block.__aenter__())

        try:
            self.call(start)
            yield entered[0]
        except GeneratorExit:
            # A block that is not left here is rolled back as it is collected.
            if entered and self._loop.may_wait_in_finalizer():
                self.call(block.__aexit__, GeneratorExit, GeneratorExit(), None)
            raise
        except BaseException as error:
            if entered and self._loop.is_alive():
                self.call(block.__aexit__, type(error), error, error.__traceback__)
            raise
        self.call(block.__aexit__, None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._loop.close(cancel=kind is not None)


class _Job(Generic[_T]):
    def __init__(
        self, loop: _Loop, work: Callable[[], Awaitable[_T]], shortcut: Shortcut | None
    ) -> None:
        self._loop = loop
        self._work = work
        self._shortcut = shortcut
        self._scope: anyio.CancelScope | None = None
        self._cancelled = False
        self._taken = threading.Lock()
        self._results: list[_T] = []
        self.error: BaseException | None = None
        self.carried: list[tuple[ContextVar[Any], Any]] = []

    def start(self, then: Callable[[], None]) -> None:
        """``then`` follows the work, whatever becomes of that."""
        if (shortcut := self._shortcut) is None:
            self._loop.start(self._run_unless_called_off, then)
            return
        context = contextvars.copy_context()

        def attempt() -> None:
            if self.take():
                try:
                    if shortcut.attempt():
                        self._results.append(cast(_T, None))
                finally:
                    then() if self._results else context.run(self._loop.start, self._run, then)

        start_in_worker(attempt)

    def take(self) -> bool:
        """True once: for the thread that runs it, or for a caller that calls it off before that."""
        return self._taken.acquire(blocking=False)

    def cancel(self) -> None:
        def cancel() -> None:
            if self._scope is not None:
                self._scope.cancel()

        self._cancelled = True
        if self._shortcut is not None:
            self._shortcut.stop()
        self._loop.call_soon(cancel)

    def result(self) -> _T:
        if self._results:
            return self._results[0]
        raise self.error or store_closed()

    async def _run_unless_called_off(self) -> None:
        if self.take():
            await self._run()

    async def _run(self) -> None:
        """It runs even if it is cancelled already, since it may be the end of a block."""
        try:
            with anyio.CancelScope() as self._scope:
                if self._cancelled:
                    self._scope.cancel()
                self._results.append(await self._work())
        except BaseException as error:
            self.error = error
        self.carried = [(variable, variable.get()) for variable in _carried_back]


class SharedBridge:
    """One for the whole process, made at its first use. A forked child gets its own."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._bridge: Bridge | None = None
        self._inherited: list[Bridge | None] = []
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._after_fork)

    def get(self) -> Bridge:
        if sys.is_finalizing():
            # A generator that is closed at interpreter exit should end quietly.
            raise GeneratorExit if isinstance(sys.exception(), GeneratorExit) else exiting()
        with self._lock:
            self._bridge = self._bridge or Bridge(self._name)
            return self._bridge

    def _after_fork(self) -> None:
        self._inherited.append(self._bridge)  # To close it would disturb the parent's selector.
        self._bridge, self._lock = None, threading.Lock()
