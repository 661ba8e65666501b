"""When a request that has failed is sent again."""

from __future__ import annotations

import random
import sys
import time
from collections.abc import Callable
from typing import Any, Final, TypeVar

from saga_overlay.backend import RequestError, cancellation
from saga_overlay_backends.fsspec._drivers.wire import HeldBackError

_T = TypeVar("_T")

_FIRST_PAUSE: Final = 0.04
_LONGEST_PAUSE: Final = 1.0
#: Attempts after failures that are no sign of an outage, such as a rival's request.
_ATTEMPTS: Final = 9
#: Seconds to wait for a server that has never answered. Its address is more likely wrong.
_FOR_A_STRANGER: Final = 1.0
#: However short the lease, a request that the server answers is tried this often.
_AT_LEAST: Final = 4
#: The most seconds for which requests fail unsent, after one has timed out.
_SHUNNED: Final = 10.0


def now() -> float:
    """A steady clock that runs on while the machine sleeps, as a rival's does.

    ``time.monotonic`` stops then. On macOS, unlike on Linux, it is not ``CLOCK_MONOTONIC``.
    """
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.clock_gettime(time.CLOCK_MONOTONIC)


class Link:
    """The way to a server. The requests of a store sit out one outage together, not each anew."""

    def __init__(self, patience: float, memory: dict[str, Any]) -> None:
        self._patience = patience
        self._memory = memory
        #: When the outage began, if there is one, and when it was last seen.
        self._down: tuple[float, float] | None = None
        self._shunned: tuple[float, RequestError] | None = None
        #: When the latest outage ended that could have cost a rival its renewals.
        self.back_at = 0.0

    def send(self, request: Callable[[], _T]) -> _T:
        cancellation.get().check()
        if (shunned := self._shunned) and now() < shunned[0]:
            raise RequestError(None, str(shunned[1]), transient=False)
        result = request()
        if (down := self._down) and down[1] - down[0] > self._patience / 2:
            self.back_at = now()
        self._down = self._shunned = None
        return result

    def note_answer(self) -> None:
        """Apart from :meth:`send`, since not all that is sent makes a request."""
        self._memory["answered"] = True

    def retries(self) -> Callable[[RequestError], bool]:
        """For one request: a function that pauses after a failure, and says whether to go on."""
        count, sent, first = 0, now(), None

        def again(failure: RequestError) -> bool:
            nonlocal count, sent, first
            count += 1
            if not failure.transient:
                return False
            if failure.status == 409 or isinstance(failure, HeldBackError):
                if count >= _ATTEMPTS:
                    return False
            else:
                first = min(first or now(), self._note_outage())
                if not self._is_worth_it(failure, sent - first, count):
                    if failure.status is None:
                        self._shunned = now() + min(now() - sent, _SHUNNED), failure
                    return False
            pause = min(_FIRST_PAUSE * 2 ** min(count - 1, 16), _LONGEST_PAUSE)
            time.sleep(pause * random.uniform(0.5, 1))
            sent = now()
            return True

        return again

    def _note_outage(self) -> float:
        down, time = self._down, now()
        began = down[0] if down and time - down[1] < max(self._patience, 3 * _SHUNNED) else time
        self._down = began, time
        return began

    def _is_worth_it(self, failure: RequestError, lasted: float, count: int) -> bool:
        """``lasted`` is how long the outage had gone on when the failed request was sent."""
        if failure.status is not None:
            return lasted <= self._patience or count < _AT_LEAST
        if "answered" in self._memory:
            return lasted <= self._patience
        return (down := self._down) is not None and now() - down[0] <= _FOR_A_STRANGER
