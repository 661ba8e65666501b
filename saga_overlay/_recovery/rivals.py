"""Finds the transactions that bear on a store's files: its own, and those of its neighbours.

A neighbour is a store that encloses this one or is nested in it. Each transaction claims in its own
store, and then looks in all that hold its paths. So of two that want one file, one sees the other.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import filterfalse

from saga_overlay._changes.staged import Skip
from saga_overlay._model.errors import ConflictError, ConflictReason, NotFoundError
from saga_overlay._model.paths import is_reserved, is_within, join
from saga_overlay._protocol.claims import NOWHERE, Footprint, Obstacle, Rival, find_obstacle
from saga_overlay._runtime.interrupts import io_regardless, look
from saga_overlay.backend import Backend, Claimant, Kind, Neighbour, PrivateStateError


@dataclass(frozen=True)
class Paths:
    """Translates between the paths of a store and those of a neighbour."""

    neighbour: Neighbour
    fold: Callable[[str], str] | None

    def ours(self, theirs: str) -> str | None:
        """A directory that holds all of this store counts as its root."""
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


class SuspectsError(Exception):
    """Stops a read until these have been seen to. It never reaches a user."""

    def __init__(self, suspects: list[Rival]) -> None:
        self.suspects = suspects


class Lookout:
    """What one transaction knows of its rivals. Whatever looks at the storage blocks."""

    def __init__(self, id: str, backend: Backend) -> None:
        self._id = id
        self._backend = backend
        #: The paths for which it has seen no neighbour in the way since it claimed them.
        self._clear = NOWHERE
        #: The roots of the nested stores that its listings took in.
        self._nested: frozenset[str] = frozenset()
        #: Those that were not known to be live at the first look, by the store that they are in.
        self._suspects: dict[Neighbour | None, list[Rival]] = {}
        self._searched: set[str] = set()
        self._acquitted: set[tuple[str, Neighbour | None]] = set()

    @property
    def has_nested(self) -> bool:
        """Whether its listings took in another store, whose files its claims do not protect."""
        return bool(self._nested)

    def obstacle(self, wanted: Footprint, claimants: Iterable[Claimant]) -> Obstacle | None:
        """Among the claimants of its own store."""
        return self._obstacle(wanted, rivals_at_home(self._backend, claimants))

    def look_at_neighbours(self, wanted: Footprint) -> Obstacle | None:
        if not (wanted := self._with_nested(wanted).besides(self._clear)):
            return None
        found = self._neighbours(wanted.directories | self._nested)
        return self._obstacle(wanted, rivals_next_door(self._backend, found, self._id))

    def check_neighbours(self, claimed: Footprint) -> Obstacle | None:
        """For paths that it holds. Whoever claims them from now on will see it, and give way."""
        claimed = self._with_nested(claimed)
        if (obstacle := self.look_at_neighbours(claimed)) is None:
            self._clear |= claimed
        return obstacle

    def forget(self) -> None:
        """It holds nothing any more."""
        self._clear = NOWHERE

    def scan(self, prefix: str, skip: Skip | None) -> dict[str, Kind]:
        """A listing that is made before the claims."""
        listing = self._backend.scan(prefix, skip)
        if nested := nested_roots(listing):
            self._nested |= nested
            if suspects := self._suspects_among(Footprint(reads=nested), nested):
                raise SuspectsError(suspects)
        return listing

    def scan_again(self, prefix: str, skip: Skip | None) -> dict[str, Kind]:
        """A listing that is made under the claims. A store may have been nested in it since."""
        listing = self._backend.scan(prefix, skip)
        if nested := nested_roots(listing) - self._nested:
            self._nested |= nested
            if obstacle := self.check_neighbours(NOWHERE):
                raise ConflictError(ConflictReason.BUSY, obstacle.paths, f"held by {obstacle.id}")
        return listing

    def suspects(self, wanted: Footprint, *, held: Footprint) -> list[Rival]:
        """Those that may have crashed and left these paths half changed, as of the first look."""
        if not (wanted := wanted - held):
            return []
        if None not in self._suspects:
            claimants = self._backend.claimants(besides=self._id)
            self._suspects[None] = rivals_at_home(self._backend, filterfalse(is_live, claimants))
        return self._suspects_among(wanted, wanted.directories | {""})

    def still_suspect(self, rivals: Iterable[Rival]) -> list[Rival]:
        return [r for r in rivals if (r.claimant.id, r.neighbour) not in self._acquitted]

    def acquit(self, rivals: Iterable[Rival]) -> None:
        self._acquitted.update((rival.claimant.id, rival.neighbour) for rival in rivals)

    def _suspects_among(self, wanted: Footprint, directories: Collection[str]) -> list[Rival]:
        if new := {*directories} - self._searched:
            for neighbour in self._neighbours(new):
                if neighbour not in self._suspects:
                    rivals = rivals_next_door(self._backend, [neighbour], self._id)
                    self._suspects[neighbour] = [r for r in rivals if not is_live(r.claimant)]
            self._searched |= new
        wanted = wanted.renamed(self._backend.fold)
        everywhere = (rival for rivals in list(self._suspects.values()) for rival in rivals)
        return self.still_suspect(r for r in everywhere if wanted.contested(r.footprint))

    def _neighbours(self, directories: Iterable[str]) -> Iterable[Neighbour]:
        return self._backend.neighbours([name for name in directories if name], claiming=True)

    def _with_nested(self, wanted: Footprint) -> Footprint:
        return wanted | Footprint(reads=self._nested) if self._nested else wanted

    def _obstacle(self, wanted: Footprint, rivals: list[Rival]) -> Obstacle | None:
        if not rivals:
            return None
        return find_obstacle(self._id, wanted.renamed(self._backend.fold), rivals)


def is_live(claimant: Claimant) -> bool:
    """Known to be, and not only yet to be seen dead."""
    return claimant.live and not claimant.heartbeat
