"""Finds the transactions that bear on a store's files: its own, and those of its neighbours.

A neighbour is a store that encloses this one or is nested in it. Each transaction claims in its own
store, and then looks in all that hold its paths. So of two that want one file, one sees the other.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass

from saga_overlay._model.errors import NotFoundError
from saga_overlay._model.paths import is_private, is_reserved, is_within, join
from saga_overlay._protocol.claims import Footprint, Rival
from saga_overlay._runtime.interrupts import io_regardless, look
from saga_overlay.backend import Backend, Claimant, Kind, Neighbour, PrivateStateError


@dataclass(frozen=True)
class Paths:
    """Translates between the paths of a store and those of a neighbour."""

    neighbour: Neighbour
    fold: Callable[[str], str] | None

    def ours(self, theirs: str) -> str | None:
        """A directory that holds all of this store counts as its root."""
        if is_private(theirs):
            return None
        if below := self.neighbour.below:
            return join(below, theirs) if theirs else below
        return self._inside(self.neighbour.above, theirs)

    def theirs(self, ours: str) -> str | None:
        if above := self.neighbour.above:
            return join(above, ours) if ours else above
        return self._inside(self.neighbour.below, ours)

    def _inside(self, root: str, path: str) -> str | None:
        fold = self.fold or str
        if is_within(fold(path), fold(root)):
            return "/".join(path.split("/")[root.count("/") + 1 :])
        return "" if is_within(fold(root), fold(path)) else None


def nested_roots(listing: Mapping[str, Kind]) -> set[str]:
    """The directories in which a scan has come upon a state directory."""
    skipped = (path.rpartition("/") for path, kind in listing.items() if kind is Kind.SKIPPED)
    return {parent for parent, _, name in skipped if parent and is_reserved(name)}


def rivals_at_home(backend: Backend, claimants: Iterable[Claimant]) -> list[Rival]:
    return [Rival(c, Footprint.of(c).renamed(backend.fold)) for c in claimants]


class KnownRivals:
    """Those at home, as last seen, so that each of many open transactions is decoded once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._known: dict[str, Rival] = {}

    def among(self, claimants: Iterable[Claimant]) -> list[Rival]:
        known, found = self._known, {}
        for claimant in claimants:
            if (rival := known.get(claimant.id)) is None or rival.claimant != claimant:
                [rival] = rivals_at_home(self._backend, [claimant])
            found[claimant.id] = rival
        self._known = found
        return list(found.values())


def rivals_next_door(
    backend: Backend, neighbours: Iterable[Neighbour], besides: str | None = None
) -> list[Rival]:
    """Blocks."""
    rivals = []
    for neighbour in neighbours:
        ours = Paths(neighbour, backend.fold).ours
        for claimant in _claimants(neighbour, besides):
            footprint = Footprint.of(claimant).renamed(ours).renamed(backend.fold)
            rivals.append(Rival(claimant, footprint, neighbour))
    return rivals


def all_rivals_next_door(backend: Backend) -> dict[Neighbour, list[Claimant]]:
    """The transactions of other stores that have claimed any of this one's files. Blocks."""
    found: dict[Neighbour, list[Claimant]] = {}
    for claimant, footprint, neighbour in rivals_next_door(backend, backend.neighbours(None)):
        if footprint and neighbour:
            found.setdefault(neighbour, []).append(claimant)
    return found


def _claimants(neighbour: Neighbour, besides: str | None) -> list[Claimant]:
    try:
        with contextlib.closing(neighbour.open(False)) as backend:
            return backend.claimants(besides=besides)
    except NotFoundError:
        return []
    except PrivateStateError as error:
        # Neither what they claim nor whether they live can be seen, so each is waited for.
        return [Claimant(id=id, live=True, claims=None) for id in error.pending if id != besides]


@contextlib.asynccontextmanager
async def visit(neighbour: Neighbour, *, writing: bool) -> AsyncIterator[Backend]:
    opened: list[Backend] = []
    try:
        await look(lambda: opened.append(neighbour.open(writing)), at=neighbour.location)
        yield opened[0]
    finally:
        for backend in opened:
            await io_regardless(backend.close)


def is_live(claimant: Claimant) -> bool:
    """Known to be, and not only yet to be seen dead."""
    return claimant.live and not claimant.heartbeat
