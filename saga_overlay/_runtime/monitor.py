"""Carries progress out of a worker thread, and a request to stop into it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from saga_overlay._model.errors import TransactionClosedError
from saga_overlay._model.results import Commit, Event, Phase
from saga_overlay._runtime.interrupts import Shield, loop_caller, waiting_shield
from saga_overlay.backend import Tick

_T = TypeVar("_T")
_SECONDS_BETWEEN_EVENTS = 0.05
_ENDS = (Phase.COMMITTED, Phase.ROLLED_BACK, Phase.DETACHED)

logger = logging.getLogger("saga_overlay")


class Monitor:
    """Delivers events on the loop that it is made on. Any thread may report to it.

    If ``on_event`` raises ``SystemExit`` or ``KeyboardInterrupt``, that is an interruption of the
    call that the event is about.
    """

    def __init__(self, id: str, on_event: Callable[[Event], object] | None = None) -> None:
        self._id = id
        self.on_event = on_event
        self._call = None if on_event is None else loop_caller()
        self._loop_thread = threading.get_ident()
        self._stopped = False
        #: The shield of the latest worker that reported. Its helper threads report for it.
        self._reporter: Shield | None = None
        #: If set, it holds back the interruptions of the events that are emitted on the loop.
        self.shield: Shield | None = None

    def fork(self) -> "Monitor":
        """A monitor for one call, which can be stopped without stopping the transaction."""
        return Monitor(self._id, self.on_event)

    def stop(self) -> None:
        self._stopped = True

    def check(self) -> None:
        if self._stopped:
            raise TransactionClosedError(f"transaction {self._id} was stopped; start a new one")

    def emit(
        self,
        phase: Phase,
        done: int = 0,
        total: int = 0,
        subject: str | None = None,
        commit: Commit | None = None,
    ) -> None:
        if done == 0:
            level = logging.INFO if phase in _ENDS else logging.DEBUG
            logger.log(level, "transaction %s: %s %s", self._id, phase, subject or total or "")
        if self._call is None:
            return
        event = Event(
            transaction_id=self._id,
            phase=phase,
            done=done,
            total=total,
            subject=subject,
            commit=commit,
        )
        if threading.get_ident() == self._loop_thread:
            self._deliver(event, self.shield)
        else:
            shield = self._reporter = waiting_shield() or self._reporter
            with contextlib.suppress(RuntimeError):  # The loop is gone, and the listener with it.
                self._call(lambda: self._deliver(event, shield))

    def counter(self, phase: Phase, total: int, *, stoppable: bool = True) -> Tick:
        done, due = 0, 0.0
        if stoppable:
            self.check()
        self.emit(phase, 0, total)

        def tick(more: int = 1, /) -> None:
            nonlocal done, due
            done += more
            if more and self.on_event is not None and (done == total or time.monotonic() >= due):
                due = time.monotonic() + _SECONDS_BETWEEN_EVENTS
                self.emit(phase, done, total)
            if stoppable and self._stopped:
                self.check()

        return tick

    def tick(self, more: int = 1, /) -> None:
        """For work that can be stopped, and has no progress to report."""
        self.check()

    def each(self, phase: Phase, items: Iterable[_T], total: int) -> Iterator[_T]:
        tick = self.counter(phase, total)
        for item in items:
            yield item
            tick()

    def watch(self, items: Iterable[_T]) -> Iterator[_T]:
        """The items, until a stop is requested."""
        for item in items:
            self.check()
            yield item

    def _deliver(self, event: Event, shield: Shield | None) -> None:
        assert self.on_event is not None
        try:
            self.on_event(event)
        except Exception:
            logger.warning("transaction %s: on_event raised", self._id, exc_info=True)
        except BaseException as interrupt:
            if shield is None:
                raise
            shield.absorb(interrupt)
