"""Ends the process after a signal: by cancelling the command, and if need be without it.

The library waits for each call that it has begun, and a read from a pipe, a child process or a
silent server may never return. To leave in the midst of one is as safe as to be killed.
"""

import atexit
import contextlib
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Final, NoReturn, Protocol

from saga_overlay._cli.output import Report

#: Seconds that a command gets to end by itself, and its last words to be written.
_GRACE: Final = 1.0


class Stopped(Protocol):
    """Makes the report. ``cut_short`` says that the command has not ended by itself."""

    def __call__(self, by: str, exit_code: int, *, cut_short: bool) -> Report: ...


class Relay:
    """While another program runs in this one's place, the signals are that one's."""

    def __init__(self) -> None:
        #: Signals the program. False if it is not running.
        self.send: Callable[[int], bool] = lambda _: False
        #: The requests to stop that have come. A key that the program is sent is none.
        self.received: list[int] = []

    def start(self, otherwise: Callable[[int], None]) -> None:
        """Call it before any thread starts, since each must inherit the mask."""
        names = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
        numbers = {signal.Signals[name] for name in names}
        numbers -= {number for number in numbers if signal.getsignal(number) is signal.SIG_IGN}
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(
            target=self._listen, args=(numbers, otherwise), name="saga-overlay", daemon=True
        ).start()

    def _listen(self, numbers: set[int], otherwise: Callable[[int], None]) -> NoReturn:
        while True:
            if sys.platform == "darwin":
                number, is_from_kernel = int(signal.sigwait(numbers)), True
            else:
                info = signal.sigwaitinfo(numbers)
                number, is_from_kernel = info.si_signo, info.si_code > 0
            # The terminal sends a key's signal to the program too, which decides what it means.
            if is_from_kernel and number in (signal.SIGINT, signal.SIGQUIT) and self.send(0):
                continue
            if number not in (signal.SIGUSR1, signal.SIGUSR2):
                self.received.append(number)
            if not self.send(number):
                otherwise(number)


def die_of(number: int) -> None:
    """As the program did. A shell stops its script only if Ctrl-C has killed its child."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # SIGKILL has no handler.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)


class Watchdog:
    """Only the first signal counts, so that an impatient second one cannot spoil a rollback."""

    def __init__(
        self, is_rolling_back: Callable[[], bool], stopped: Stopped, show: Callable[[Report], int]
    ) -> None:
        self._is_rolling_back = is_rolling_back
        self._stopped = stopped
        self._show = show
        self._signal: signal.Signals | None = None
        #: A pipe of signal numbers. Unlike an event, it may be used in a signal handler.
        self._heard, self._alarm = os.pipe()
        os.set_blocking(self._alarm, False)
        self._cancel: Callable[[], object] | None = None
        #: Taken for good by the thread that prints the report.
        self._last_word = threading.Lock()
        self._exit_code: int | None = None

    def start(self, relay: Relay | None = None) -> None:
        """It stays on duty until the process is gone, whose exit code must stay true."""
        if relay is not None:
            relay.start(self._receive)
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As nohup leaves it.
            numbers.append(signal.SIGHUP)
        if relay is None:
            # A handler waits for the main thread, whose long call is not interrupted by a signal
            # that came just before it or went to another thread. The pipe is written at once.
            signal.set_wakeup_fd(self._alarm, warn_on_full_buffer=False)
            for number in numbers:
                signal.signal(number, self._receive)
                # As it shuts down, Python puts the default back in place of a handler.
                atexit.register(signal.signal, number, signal.SIG_IGN)
            os.register_at_fork(after_in_child=lambda: _restore_defaults(numbers))
        threading.Thread(
            target=self._watch, args=(numbers,), name="saga-overlay", daemon=True
        ).start()

    @contextlib.contextmanager
    def cancelling(self, cancel: Callable[[], object]) -> Iterator[None]:
        self._cancel = cancel
        try:
            if self._signal is not None:
                cancel()
            yield
        finally:
            self._cancel = None

    def conclude(self, report: Report | None) -> int:
        """Print the report of a command that has ended. One that was cancelled has none."""
        self._last_word.acquire()
        return self._tell(report or self._interrupted(cut_short=False))

    def _receive(self, number: int, frame: object = None) -> None:
        if self._signal is None:
            self._signal = signal.Signals(number)
            os.write(self._alarm, bytes([number]))
            if (cancel := self._cancel) is not None:
                with contextlib.suppress(RuntimeError):  # The event loop has just ended.
                    cancel()

    def _watch(self, numbers: Collection[int]) -> NoReturn:
        while self._signal is None:
            if (heard := os.read(self._heard, 1)[0]) in numbers:
                self._receive(heard)
        number = self._signal
        time.sleep(_GRACE)
        while not self._last_word.locked() and self._is_rolling_back():
            time.sleep(_GRACE)
        if self._last_word.acquire(blocking=False):
            finishes_within(_GRACE, lambda: self._tell(self._interrupted(cut_short=True)))
        else:
            time.sleep(_GRACE)
        os._exit(128 + number if self._exit_code is None else self._exit_code)

    def _interrupted(self, *, cut_short: bool) -> Report:
        assert self._signal is not None
        return self._stopped(self._signal.name, 128 + self._signal, cut_short=cut_short)

    def _tell(self, report: Report) -> int:
        # These hold even if nobody reads the output. A listing that is cut off is no success.
        if report.changes_files or report.exit_code:
            self._exit_code = report.exit_code
        self._exit_code = self._show(report)
        return self._exit_code


def _restore_defaults(numbers: Collection[int]) -> None:
    """A signal to a child that a step has forked is not one to the command."""
    signal.set_wakeup_fd(-1)
    for number in numbers:
        signal.signal(number, signal.SIG_DFL)


def finishes_within(seconds: float, work: Callable[[], object]) -> bool:
    """To fail is to finish, too. Work that does neither is left behind."""

    def attempt() -> None:
        with contextlib.suppress(Exception):
            work()

    thread = threading.Thread(target=attempt, name="saga-overlay", daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()
