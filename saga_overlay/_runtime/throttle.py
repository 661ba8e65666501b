"""Keeps a burst of small commits from starving the event loop, and gathers them into groups.

Each worker thread competes with the loop for the interpreter's lock, and a few already keep a disk
busy. So only a few commits start at a time, and none beside a group: they are cheaper in the next.
One that turns out to be slow no longer counts, and so holds nobody up.
"""

from typing import Final

import anyio

_PLACES: Final = 3
#: The seconds for which a commit counts.
_BRIEF: Final = 0.025


class Throttle:
    def __init__(self) -> None:
        #: By id: until when each of its places counts.
        self._running: dict[str, list[float]] = {}
        self._queue = anyio.Lock(fast_acquire=True)
        self._waiting = 0
        self._ended: anyio.Event | None = None

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._waiting)

    async def enter(self, id: str, *, is_group: bool) -> float:
        """Returns the time. :meth:`leave` must follow. A group has the turn of its first member."""
        if not (is_group or self.is_idle):
            await self._room()
        now = anyio.current_time()
        self._running[id] = [now + _BRIEF] * (_PLACES if is_group else 1)
        return now

    def leave(self, id: str) -> None:
        self._running.pop(id, None)  # Two calls of one transaction may have entered side by side.
        if self._ended is not None:
            self._ended.set()

    async def _room(self) -> None:
        if not self._waiting and len(self._counted()) < _PLACES:
            return
        self._waiting += 1
        try:
            async with self._queue:
                while len(counted := self._counted()) >= _PLACES:
                    self._ended = anyio.Event()
                    with anyio.CancelScope(deadline=counted[0]):
                        await self._ended.wait()
        finally:
            self._waiting -= 1

    def _counted(self) -> list[float]:
        now = anyio.current_time()
        return [until for places in self._running.values() for until in places if until > now]
