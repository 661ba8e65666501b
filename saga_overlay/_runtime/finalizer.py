"""Ends what has lost its owner, so that no claim lasts longer than the code that made it."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator

from saga_overlay._model.errors import redact
from saga_overlay._runtime import exiting, interrupts
from saga_overlay._runtime.monitor import logger

_watched: weakref.WeakValueDictionary[int, Finalizer] = weakref.WeakValueDictionary()


class Finalizer:
    """``end`` runs on the event loop that this is made on. If that is gone, ``abandon`` runs.

    ``abandon`` gets a thread of its own, and may block. Either may run twice, or after the other.
    """

    def __init__(self, end: Callable[[], Awaitable[None]], abandon: Callable[[], None]) -> None:
        self._end = end
        self._abandon = abandon
        self._loop = interrupts.EventLoop()
        self._pid = os.getpid()
        self._unwatch: Callable[[], None] = lambda: None
        self._is_busy: Callable[[], bool] = lambda: False
        self._lost = False
        self._is_over = False

    def watch(self, is_busy: Callable[[], bool]) -> None:
        """Count the owner as lost also when its loop ends, or the interpreter exits.

        The exit does not wait for an owner that is busy. To the store that is a crash.
        """
        self._is_busy = is_busy
        self._unwatch = self._loop.when_over(self._end_on_loop, self._end_in_thread)
        _watched[id(self)] = self

    def release(self) -> None:
        """The owner has seen to it."""
        if self._is_due():
            self._is_over = True
            self._unwatch()
            _watched.pop(id(self), None)

    def rescue(self) -> None:
        """The owner is gone. It does not block, so any thread may call it, also in a finalizer."""
        if not self._is_due():
            return
        self._lost = True
        try:
            self._loop.spawn(self._end_on_loop)
        except RuntimeError:
            self._end_in_thread()

    async def _end_on_loop(self) -> None:
        with _logging_failure():
            await self._end()
        self.release()

    def _end_in_thread(self) -> None:
        def abandon() -> None:
            with _logging_failure():
                self._abandon()
            self._is_over = True

        if self._is_due():
            self._lost = True
            interrupts.start_in_background(abandon)

    def _is_due(self) -> bool:
        return os.getpid() == self._pid and not (self._is_over or sys.is_finalizing())

    def _end_at_exit(self) -> bool:
        """Whether there is something to wait for."""
        if not self._loop.is_running():
            self._end_in_thread()
        elif not (self._lost or self._is_busy()):
            self.rescue()
        return self._lost


@contextlib.contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("cannot end what its owner left open: %s", redact(str(error)))
    except BaseException:
        pass  # An interruption comes out once the work is done, and there is nobody to tell.


def _end_all() -> None:
    deadline = time.monotonic() + interrupts.PATIENCE
    # A list of references is made in one step, while daemon threads go on opening transactions.
    found = [reference() for reference in _watched.valuerefs()]
    ending = [finalizer for finalizer in found if finalizer and finalizer._end_at_exit()]
    # By polling, which spares every transaction an event.
    while not all(finalizer._is_over for finalizer in ending) and time.monotonic() < deadline:
        time.sleep(0.002)


exiting.handlers.append(_end_all)
os.register_at_fork(after_in_child=_watched.clear)
