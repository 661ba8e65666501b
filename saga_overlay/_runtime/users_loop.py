"""The user's own event loop, for blocking callers in other threads.

Unlike a loop of ours it can be held up by the very code that calls: a library that was called on
the loop, and waits for its threads. So a caller watches that the loop still turns.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Final

from saga_overlay._model.errors import InvalidInputError, TransactionClosedError
from saga_overlay._runtime.blocks import forked
from saga_overlay._runtime.interrupts import EventLoop
from saga_overlay._runtime.loop_thread import exiting

#: A loop that has run nothing during this many waits of a second is taken to wait for its caller.
PATIENCE: Final = 10

_ADVICE: Final = (
    "run the library in a thread, as with 'await asyncio.to_thread(...)', or use saga_overlay.sync"
)


def stalled() -> InvalidInputError:
    return InvalidInputError(
        f"the transaction's event loop has stood still for {PATIENCE} s, "
        f"and may be waiting for this call; {_ADVICE}"
    )


def _ended() -> TransactionClosedError:
    return TransactionClosedError("the transaction's event loop has ended; start a new transaction")


class UsersLoop:
    """It is made on that loop, and has the members of a :class:`LoopThread`."""

    def __init__(self) -> None:
        self._loop = EventLoop()
        self._thread, self._pid = threading.get_ident(), os.getpid()
        #: A caller has given up, and the loop has not turned since. So the next need not wait.
        self._is_stalled = False

    def is_alive(self) -> bool:
        return os.getpid() == self._pid and self._loop.is_running() and not sys.is_finalizing()

    def may_wait_in_finalizer(self) -> bool:
        is_ours = threading.current_thread().name.startswith("saga-overlay")
        return self.is_alive() and not is_ours and threading.get_ident() != self._thread

    def check_caller(self) -> None:
        if os.getpid() != self._pid:
            raise forked()
        if sys.is_finalizing():
            raise exiting()
        if not self._loop.is_running():
            raise _ended()
        if threading.get_ident() == self._thread:
            raise InvalidInputError(
                f"a blocking call on the transaction's event loop would wait for itself; {_ADVICE}"
            )
        if self._is_stalled:
            raise stalled()

    def start(
        self, work: Callable[[], Coroutine[Any, Any, None]], then: Callable[[], None]
    ) -> None:
        try:
            self._loop.spawn(work, then)
        except RuntimeError:
            raise _ended() from None

    def wait(self, ended: threading.Event) -> bool:
        """False if the loop stands still. Waits are counted, as the whole process may be paused."""
        turned, silent = threading.Event(), 0

        def turn() -> None:
            self._is_stalled = False
            turned.set()

        while not ended.wait(1):
            silent = 0 if turned.is_set() else silent + 1
            self._is_stalled |= silent >= PATIENCE
            turned.clear()
            self.call_soon(turn)
            if silent >= PATIENCE:
                return False
        return True

    def call_soon(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # It is closed, so nothing runs on it.
            self._loop.call_soon(callback)

    def close(self, *, cancel: bool) -> None:
        """That is for the user to do."""
