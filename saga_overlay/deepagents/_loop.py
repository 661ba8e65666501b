"""One event loop, in a thread of its own, on which every ``SagaBackend`` does its work.

One run of an agent calls its backend from threads and from tasks, and may block its own event loop
while it does. Work keeps the caller's context, and is under the cancellation contract: an
interruption cancels it, waits for it to end, and is raised after that.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar, cast

import anyio
import anyio.lowlevel

from saga_overlay._model.errors import InvalidInputError
from saga_overlay._runtime.interrupts import Shield, loop_caller, start_in_worker
from saga_overlay._runtime.loop_thread import LoopThread, exiting
from saga_overlay.deepagents import _alarms

_T = TypeVar("_T")

_running: LoopThread | None = None
_inherited: list[object] = []
_lock = threading.Lock()


def _after_fork() -> None:
    global _running, _lock
    _inherited.append(_running)  # Closing it would disturb the parent's selector.
    _running, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


def _loop() -> LoopThread:
    global _running
    with _lock:
        if _running is None:
            _running = LoopThread("saga-overlay-agents")
        return _running


class _Shortcut(Protocol):
    """Tried first, in a worker thread, for work that has no result."""

    def attempt(self) -> bool:
        """Whether the work is done. If not, it follows even after a cancellation, to clean up."""

    def stop(self) -> None:
        """From any thread, also before the attempt."""


class _Job(Generic[_T]):
    def __init__(self, work: Callable[[], Awaitable[_T]], shortcut: _Shortcut | None) -> None:
        self._work = work
        self._shortcut = shortcut
        self._loop = _loop()
        self._scope: anyio.CancelScope | None = None
        self._cancelled = False
        self._taken = threading.Lock()
        self._results: list[_T] = []
        self._error: BaseException | None = None

    def start(self, then: Callable[[], None]) -> None:
        def begin() -> None:
            context.run(self._loop.start, self._run, then)

        def attempt(shortcut: _Shortcut) -> None:
            try:
                if shortcut.attempt():
                    self._results.append(cast(_T, None))
            finally:
                then() if self._results else begin()

        def take() -> None:
            if self.take():
                begin() if self._shortcut is None else attempt(self._shortcut)

        context = contextvars.copy_context()
        self._loop.call_soon(take) if self._shortcut is None else start_in_worker(take)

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

    def outcome(self, reraise: Callable[[], None]) -> _T:
        if not _alarms.needs_recovery(self._error):
            reraise()
        if self._error is not None:
            raise self._error
        return self._results[0]

    async def _run(self) -> None:
        try:
            with anyio.CancelScope() as self._scope:
                if self._cancelled:
                    self._scope.cancel()
                if not self._cancelled or self._shortcut is not None:
                    self._results.append(await self._work())
        except BaseException as error:
            _alarms.sound(error)
            self._error = error


def call(work: Callable[[], Awaitable[_T]], shortcut: _Shortcut | None = None) -> _T:
    if sys.is_finalizing():
        # A generator that is closed this late is owed no complaint.
        raise GeneratorExit if isinstance(sys.exception(), GeneratorExit) else exiting()
    job, ended, interrupts = _Job(work, shortcut), threading.Event(), list[BaseException]()
    if _loop().is_current():
        raise InvalidInputError(
            "a blocking call from on_event or an async step would wait for itself; "
            "make it from another thread"
        )

    def reraise() -> None:
        if interrupts:
            raise interrupts[-1]

    try:
        job.start(ended.set)
        ended.wait()
    except BaseException as interrupt:  # A signal handler can raise anything.
        if job.take():
            raise
        interrupts.append(interrupt)
    while not ended.is_set():
        try:
            job.cancel()
            ended.wait()
        except BaseException as interrupt:
            interrupts.append(interrupt)
    return job.outcome(reraise)


async def acall(work: Callable[[], Awaitable[_T]], shortcut: _Shortcut | None = None) -> _T:
    await anyio.lowlevel.checkpoint_if_cancelled()
    job, ended, on_this_loop = _Job(work, shortcut), anyio.Event(), loop_caller()

    def then() -> None:
        with contextlib.suppress(RuntimeError):  # The caller's loop is gone, and the caller too.
            on_this_loop(ended.set)

    shield = Shield(on_interrupt=job.cancel)
    job.start(then)
    await shield.wait(ended)
    return job.outcome(shield.reraise)
