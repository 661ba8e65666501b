"""Keeps a burst of small commits from starving the event loop.

Each worker thread competes with the loop for the interpreter's lock, and a few already keep a disk
busy. So only a few commits start at a time. One that turns out to be slow no longer counts, and so
holds nobody up.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Final

import anyio

_AT_ONCE: Final = 3
#: The seconds for which one counts.
_BRIEF: Final = 0.025


class Throttle:
    def __init__(self) -> None:
        #: Until when each counts.
        self._running: dict[object, float] = {}
        self._queue = anyio.Lock(fast_acquire=True)
        self._waiting = 0
        self._ended: anyio.Event | None = None

    @contextlib.asynccontextmanager
    async def admit(self) -> AsyncIterator[None]:
        if self._waiting or len(self._running) >= _AT_ONCE:
            await self._room()
        self._running[token := object()] = anyio.current_time() + _BRIEF
        try:
            yield
        finally:
            del self._running[token]
            if self._ended is not None:
                self._ended.set()

    async def _room(self) -> None:
        self._waiting += 1
        try:
            async with self._queue:
                while len(counted := self._counted()) >= _AT_ONCE:
                    self._ended = anyio.Event()
                    with anyio.CancelScope(deadline=counted[0]):
                        await self._ended.wait()
        finally:
            self._waiting -= 1

    def _counted(self) -> list[float]:
        now = anyio.current_time()
        return [until for until in self._running.values() if until > now]
