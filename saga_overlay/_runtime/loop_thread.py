"""An event loop in a thread of its own, for callers that block."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from saga_overlay._model.errors import InvalidInputError, TransactionClosedError
from saga_overlay._runtime.blocks import forked
from saga_overlay._runtime.monitor import logger


def store_closed() -> TransactionClosedError:
    return TransactionClosedError("the store is closed; open it again")


def exiting() -> TransactionClosedError:
    return TransactionClosedError("the interpreter is shutting down; use atexit to make this call")


class _Loop(asyncio.SelectorEventLoop):
    """Outlives a ``SystemExit`` in a user's task, which would leave every caller waiting."""

    _stopped = False

    def run_forever(self) -> None:
        self._stopped = False
        while not self._stopped:
            try:
                super().run_forever()
            except (SystemExit, KeyboardInterrupt) as error:
                logger.debug("%r reaches only those who await its task", error)

    def stop(self) -> None:
        self._stopped = True
        super().stop()


class LoopThread:
    def __init__(self, name: str) -> None:
        self._loop = _Loop()
        self._pid = os.getpid()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = asyncio.Event()
        self._closed = False
        # Reentrant, since the collector can close a store at any point.
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def is_alive(self) -> bool:
        """A forked child does not have the thread, and at the very end the interpreter halts it."""
        return os.getpid() == self._pid and not (self._closed or sys.is_finalizing())

    def may_wait_in_finalizer(self) -> bool:
        """The collector also runs in the library's own threads, which the loop may wait for."""
        return self.is_alive() and not threading.current_thread().name.startswith("saga-overlay")

    def check_caller(self) -> None:
        """Raise unless the calling thread can wait for the loop."""
        if os.getpid() != self._pid:
            raise forked()
        if sys.is_finalizing():
            raise exiting()
        if self.is_current():
            raise InvalidInputError(
                "a blocking call from on_event or an async step would wait for itself; "
                "make it from another thread"
            )

    def start(
        self, work: Callable[[], Coroutine[Any, Any, None]], then: Callable[[], None]
    ) -> None:
        """Run ``work`` in a copy of the caller's context. ``then`` follows, whatever happens."""

        def begin() -> None:
            if sniffio := sys.modules.get("sniffio"):  # The caller may be on trio.
                sniffio.current_async_library_cvar.set("asyncio")
            self._tasks.add(task := self._loop.create_task(work()))
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: then())

        with self._lock:
            if self._closed:
                raise store_closed()
            self._loop.call_soon_threadsafe(begin)

    def wait(self, ended: threading.Event) -> bool:
        return ended.wait()

    def call_soon(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # It is closed, so nothing runs on it.
            self._loop.call_soon_threadsafe(callback)

    def close(self, *, cancel: bool) -> None:
        """End once the work that has started has ended."""

        def wind_up() -> None:
            self._closing.set()
            for task in self._tasks if cancel else ():
                task.cancel()

        if self.is_alive():
            waits = self.may_wait_in_finalizer()
            with self._lock:
                self._closed = True
                self.call_soon(wind_up)
            if waits:
                self._thread.join()

    def _run(self) -> None:
        async def serve() -> None:
            await self._closing.wait()
            if self._tasks:
                await asyncio.wait(self._tasks)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())
