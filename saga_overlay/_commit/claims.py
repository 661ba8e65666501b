"""Step 1 of the protocol in one store: claim the paths, then look for anyone else who has.

Every method blocks, and none waits for another transaction.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable
from typing import TypeAlias

from saga_overlay._model.errors import ConflictError, ConflictReason
from saga_overlay._protocol.claims import (
    NOWHERE,
    Footprint,
    Holdings,
    Obstacle,
    Reaction,
    Rival,
    find_obstacle,
)
from saga_overlay._recovery import journals
from saga_overlay._recovery.recovering_base import RecoveringBase
from saga_overlay._recovery.rivals import KnownRivals, nested_roots, rivals_next_door
from saga_overlay.backend import Kind, Skip, Verdict

#: Puts a claim record in the store.
_Send: TypeAlias = Callable[[Footprint], None]


class _Request(enum.Enum):
    """What has become of the claim for the paths that are wanted now."""

    NOT_SENT = enum.auto()
    #: It is in the store, and an obstacle keeps it from being won.
    SENT = enum.auto()
    #: It gave way. It looks before it claims again, so that it does not hold the winner up.
    YIELDED = enum.auto()


class Claims:
    def __init__(self, id: str, base: RecoveringBase, rivals: KnownRivals) -> None:
        self._id = id
        self._base = base
        self._backend = base.backend
        self._rivals = rivals
        self._request = _Request.NOT_SENT
        #: The paths that it has won.
        self.held = base.held
        #: Those of them for which it has seen no neighbour in the way since it claimed them.
        self._clear_of_neighbours = Holdings()

    def acquire(self, wanted: Footprint, send: _Send) -> Obstacle | None:
        """The paths are ours only if a look after the claim shows nobody in the way."""
        return self._acquire_at_home(wanted, send) or self._check_neighbours(wanted)

    def forget(self, *, yielded: bool = False) -> None:
        """Its claim records are gone from the store."""
        self.held.clear()
        self._clear_of_neighbours.clear()
        if yielded or self._request is _Request.SENT:
            self._request = _Request.YIELDED if yielded else _Request.NOT_SENT

    def scan(self, prefix: str, skip: Skip | None) -> dict[str, Kind]:
        """A listing that is made under the claims. A store may have been nested in it since."""
        listing = self._backend.scan(prefix, skip)
        if nested := nested_roots(listing) - self._base.nested:
            self._base.nested |= nested
            if obstacle := self._check_neighbours(NOWHERE):
                raise busy(obstacle)
        return listing

    def _acquire_at_home(self, whole: Footprint, send: _Send) -> Obstacle | None:
        if not (wanted := self.held.uncovered(whole)):
            return None
        if self._request is _Request.YIELDED:
            obstacle = self._look(wanted) or self._look_at_neighbours(whole)
            if obstacle is not None and obstacle.reaction is not Reaction.WAIT:
                return obstacle
        if self._request is not _Request.SENT:
            send(wanted)
            self._request = _Request.SENT
        if (obstacle := self._look(wanted)) is None:
            self.held.add(wanted)
            self._request = _Request.NOT_SENT
        return obstacle

    def _look(self, wanted: Footprint) -> Obstacle | None:
        others = self._backend.claimants(besides=self._id)
        for other in others:
            if not other.live and other.claims is not None and not other.claims:
                self._remove_unclaimed(other.id)
        return self._obstacle(wanted, self._rivals.among(others))

    def _remove_unclaimed(self, id: str) -> None:
        """One that died before or after it had claims is in nobody's way, so nobody recovers it."""
        with contextlib.suppress(Exception):
            if session := self._backend.adopt(id):
                with contextlib.closing(session):
                    journal, _ = journals.read(self._backend, id)
                    committed = Verdict.COMMIT in journal.verdicts
                    if (committed or not journal.records) and not journal.copied:
                        if session.has_zombie and not journal.verdicts:
                            # Its owner may wake, and must not go on without a claim that goes now.
                            session.decide(0, Verdict.ABORT)
                        session.finish((), committed=committed)

    def _check_neighbours(self, claimed: Footprint) -> Obstacle | None:
        """For paths that it holds. Whoever claims them from now on will see it, and give way."""
        if (obstacle := self._look_at_neighbours(claimed)) is None:
            self._clear_of_neighbours.add(self._with_nested(claimed))
        return obstacle

    def _look_at_neighbours(self, wanted: Footprint) -> Obstacle | None:
        if not (wanted := self._clear_of_neighbours.unnamed(self._with_nested(wanted))):
            return None
        directories = [*filter(None, wanted.directories | self._base.nested)]
        found = self._backend.neighbours(directories, claiming=True)
        return self._obstacle(wanted, rivals_next_door(self._backend, found, self._id))

    def _with_nested(self, wanted: Footprint) -> Footprint:
        return wanted | Footprint(reads=self._base.nested) if self._base.nested else wanted

    def _obstacle(self, wanted: Footprint, rivals: list[Rival]) -> Obstacle | None:
        if not rivals:
            return None
        return find_obstacle(self._id, wanted.renamed(self._backend.fold), rivals)


def busy(obstacle: Obstacle) -> ConflictError:
    return ConflictError(ConflictReason.BUSY, obstacle.paths, f"held by {obstacle.id}")
