"""Keeps an activity alive during our work, without losing what its own heartbeats have said.

Each heartbeat replaces the details of the one before, and Temporal's SDK has no call that tells the
latest. So they are noted on their way out, beneath any interceptor of the user's.
"""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, Final

from temporalio import activity
from temporalio.worker._activity import _ActivityOutboundImpl

#: Seconds between heartbeats, at most. Temporal's SDK thins them out.
_PAUSE: Final = 1.0

#: By the task token of each running attempt: the object that has its latest details.
_latest: Final = weakref.WeakValueDictionary[bytes, Any]()


@functools.cache
def watch() -> None:
    """Call it before the worker starts an activity."""
    send = _ActivityOutboundImpl.heartbeat

    def heartbeat(self: Any, *details: Any) -> None:
        send(self, *details)
        self._saga_details = details
        _latest[self.info().task_token] = self

    _ActivityOutboundImpl.heartbeat = heartbeat  # type: ignore[method-assign]


@contextlib.contextmanager
def beating() -> Iterator[None]:
    info = activity.info()
    timeout = info.heartbeat_timeout
    pause = min(timeout.total_seconds() / 4, _PAUSE) if timeout else _PAUSE

    async def beat() -> None:
        while True:
            if (outbound := _latest.get(info.task_token)) is None:
                activity.heartbeat(*info.heartbeat_details)
            else:
                outbound.heartbeat(*outbound._saga_details)
            await asyncio.sleep(pause)

    task = asyncio.create_task(beat())
    try:
        yield
    finally:
        task.cancel()
