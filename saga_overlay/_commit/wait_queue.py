"""Queues the transactions of one store in memory, so that only the first polls the storage.

This is for speed and fairness alone. The claims in the storage are what keeps them apart.
"""

from __future__ import annotations

from collections.abc import Iterator

import anyio
from msgspec import Struct

from saga_overlay._protocol.claims import Footprint, Obstacle, Reaction


class Place(Struct, eq=False):
    id: str
    footprint: Footprint
    #: When the queue last moved, as far as this one has noticed.
    moved: float
    #: It has won its files.
    served: bool = False
    #: The one in front that it is waiting for, or else the id of one in the storage.
    behind: Place | None = None
    held_by: str | None = None
    has_left: bool = False
    #: It is made for the first that waits, since mostly none does.
    left: anyio.Event | None = None

    async def wait(self) -> None:
        """Until it has left the queue."""
        if not self.has_left:
            self.left = self.left or anyio.Event()
            await self.left.wait()

    def catch_up(self) -> str:
        """Take in the progress of those in front, and name the one that holds them all up."""
        front = self
        while front.behind is not None:
            front = front.behind
            self.moved = max(self.moved, front.moved)
        return front.held_by or front.id


class WaitQueue:
    def __init__(self) -> None:
        self._queue: dict[str, Place] = {}

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Place]:
        """From the front."""
        return iter(self._queue.values())

    def join(self, id: str, footprint: Footprint, now: float) -> Place:
        """Take a place at the back."""
        return self._queue.setdefault(id, Place(id, footprint, now))

    def ahead(self, id: str) -> tuple[Obstacle, Place] | None:
        """The nearest transaction in front that is in the way."""
        mine: Footprint | None = None
        for other, place in reversed(self._queue.items()):
            theirs = place.footprint
            if other == id:
                mine = theirs
            elif mine is not None and mine.meets(theirs) and (paths := mine.held_by(theirs)):
                return Obstacle(Reaction.WAIT, other, paths), place
        return None

    def leave(self, id: str) -> None:
        if place := self._queue.pop(id, None):
            place.has_left = True
            if place.left is not None:
                place.left.set()
