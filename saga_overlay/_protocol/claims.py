"""Which transactions are in each other's way, and which of them gives way."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

from saga_overlay._model.errors import JournalError
from saga_overlay._model.paths import (
    PRIVATE,
    STATE_DIRECTORY,
    ancestors,
    is_private,
    with_ancestors,
)
from saga_overlay._protocol.records import Claim, decode_claim
from saga_overlay.backend import Claimant, Neighbour


class _Paths:
    """A set of paths, each of which overlaps its ancestors and its descendants.

    Private entries are a tree of their own, so they do not overlap the root.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = frozenset(paths)
        # By hand, here and below: before Python 3.12, cached_property takes a lock.
        self._known_above: frozenset[str] | None = None

    @property
    def _above(self) -> frozenset[str]:
        if self._known_above is None:
            above = with_ancestors({path.rpartition("/")[0] for path in self.paths if path})
            if STATE_DIRECTORY in above and all(is_private(path) for path in self.paths if path):
                above.remove("")
            self._known_above = frozenset(above)
        return self._known_above

    def overlap(self, other: _Paths) -> frozenset[str]:
        if not (self.paths and other.paths):
            return frozenset()
        return self.paths & other.paths | self.paths & other._above | self._above & other.paths


_NO_PATHS: Final = _Paths(())


class Footprint:
    """The paths that a transaction reads and writes. Readers share a path; a writer does not."""

    def __init__(self, *, reads: Iterable[str] = (), writes: Iterable[str] = ()) -> None:
        self._writes = _Paths(writes)
        only_read = frozenset(reads) - self._writes.paths
        self._reads = _Paths(only_read) if only_read else _NO_PATHS
        self._outline: tuple[frozenset[str], frozenset[str]] | None = None

    @classmethod
    def of(cls, claimant: Claimant) -> Footprint:
        """A claim that cannot be read might name anything, so it stands for the whole store."""
        try:
            if claimant.claims is not None:
                claims = [decode_claim(record) for record in claimant.claims]
                dropped = [range(c.drops, c.turn + 1) for c in claims if c.drops is not None]
                return cls.union([c for c in claims if not any(c.turn in d for d in dropped)])
        except JournalError:
            pass
        return cls(writes=["", PRIVATE])

    @classmethod
    def union(cls, claims: Sequence[Claim]) -> Footprint:
        return cls(
            reads=(path for claim in claims for path in claim.reads),
            writes=(path for claim in claims for path in claim.writes),
        )

    def __bool__(self) -> bool:
        return bool(self._reads.paths or self._writes.paths)

    def __or__(self, other: Footprint) -> Footprint:
        if not self:
            return other
        return Footprint(
            reads=self._reads.paths | other._reads.paths,
            writes=self._writes.paths | other._writes.paths,
        )

    def renamed(self, rename: Callable[[str], str | None] | None) -> Footprint:
        """Without the paths for which there is no new name."""
        if rename is None:
            return self
        return Footprint(
            reads=(new for path in self._reads.paths if (new := rename(path)) is not None),
            writes=(new for path in self._writes.paths if (new := rename(path)) is not None),
        )

    @property
    def directories(self) -> frozenset[str]:
        """The user's directories above its paths."""
        above = self._reads._above | self._writes._above
        if STATE_DIRECTORY in above:
            return frozenset(itertools.filterfalse(is_private, above - {STATE_DIRECTORY}))
        return above

    @property
    def paths(self) -> tuple[str, ...]:
        """The user's."""
        named = self._reads.paths | self._writes.paths
        return tuple(sorted(itertools.filterfalse(is_private, named)))

    @property
    def reads(self) -> frozenset[str]:
        return self._reads.paths

    @property
    def writes(self) -> frozenset[str]:
        return self._writes.paths

    def contested(self, other: Footprint) -> frozenset[str]:
        return (
            self._writes.overlap(other._writes)
            | self._writes.overlap(other._reads)
            | self._reads.overlap(other._writes)
        )

    def held_by(self, other: Footprint) -> frozenset[str]:
        """What is :meth:`contested`, for a message. In place of private entries it has its own."""
        if not (contested := self.contested(other)):
            return contested
        return frozenset([*itertools.filterfalse(is_private, contested)] or self.paths or [""])

    def meets(self, other: Footprint) -> bool:
        """A quick test, which is true whenever something is :meth:`contested`."""
        (named, reached), (theirs, their_reach) = self.outline, other.outline
        return not (named.isdisjoint(their_reach) and theirs.isdisjoint(reached))

    @property
    def outline(self) -> tuple[frozenset[str], frozenset[str]]:
        """Its paths, and those together with the directories above them."""
        if self._outline is None:
            named = self._reads.paths | self._writes.paths
            self._outline = named, named.union(self._reads._above, self._writes._above)
        return self._outline

    def record(
        self, undoes: str | None = None, turn: int = 0, members: Sequence[str] = ()
    ) -> Claim:
        # Not sorted: one sort of very many paths would hold every other thread up.
        reads, writes = list(self._reads.paths), list(self._writes.paths)
        return Claim(reads=reads, writes=writes, undoes=undoes, turn=turn, members=members)


NOWHERE: Final = Footprint()


def members_of(claimant: Claimant) -> Sequence[str]:
    """The transactions that it commits for, if it is a group."""
    try:
        return decode_claim(claimant.claims[0]).members if claimant.claims else ()
    except JournalError:
        return ()


class Holdings:
    """A footprint that grows in place, so that each addition costs only what it adds."""

    def __init__(self, first: Footprint = NOWHERE) -> None:
        self._reads, self._writes = set(first._reads.paths), set(first._writes.paths)

    def __bool__(self) -> bool:
        return bool(self._reads or self._writes)

    def clear(self) -> None:
        self._reads, self._writes = set(), set()

    def add(self, footprint: Footprint) -> None:
        self._reads |= footprint._reads.paths
        self._writes |= footprint._writes.paths

    def footprint(self) -> Footprint:
        return Footprint(reads=self._reads, writes=self._writes)

    def uncovered(self, wanted: Footprint) -> Footprint:
        """The part of a footprint that these do not protect, by its paths or by those above."""
        if not self:
            return wanted
        reads, writes = self._reads, self._writes
        return Footprint(
            reads=(p for p in wanted._reads.paths if not (_covers(reads, p) or _covers(writes, p))),
            writes=(path for path in wanted._writes.paths if not _covers(writes, path)),
        )

    def unnamed(self, wanted: Footprint) -> Footprint:
        """The paths that these do not name themselves, whatever they have above them."""
        if not self:
            return wanted
        return Footprint(
            reads=wanted._reads.paths - self._reads - self._writes,
            writes=wanted._writes.paths - self._writes,
        )


def _covers(paths: set[str], path: str) -> bool:
    if not paths or path in paths:
        return bool(paths)
    return not paths.isdisjoint(
        filter(None, ancestors(path)) if is_private(path) else ancestors(path)
    )


class Reaction(enum.IntEnum):
    """What to do about a transaction that is in the way, the most pressing first."""

    RECOVER = 0
    #: Withdraw and try again. Waiting for an older transaction while holding claims could deadlock.
    YIELD = 1
    WAIT = 2


class Rival(NamedTuple):
    """An unfinished transaction, of this store or of a neighbour."""

    claimant: Claimant
    #: In this store's paths, folded where it ignores their spelling.
    footprint: Footprint
    neighbour: Neighbour | None = None


@dataclass(frozen=True, slots=True)
class Obstacle:
    reaction: Reaction
    id: str
    paths: frozenset[str]
    neighbour: Neighbour | None = None
    #: The ids of all that are in the way.
    crowd: Sequence[str] = ()


def find_obstacle(id: str, wanted: Footprint, rivals: Iterable[Rival]) -> Obstacle | None:
    """The most pressing obstacle to transaction ``id``. Ids sort by age."""
    obstacles = [
        Obstacle(
            Reaction.RECOVER
            if not other.live
            else Reaction.YIELD
            if other.id < id
            else Reaction.WAIT,
            other.id,
            paths,
            neighbour,
        )
        for other, footprint, neighbour in rivals
        if wanted.meets(footprint) and (paths := wanted.held_by(footprint))
    ]
    first = min(obstacles, key=lambda obstacle: obstacle.reaction, default=None)
    return first and replace(first, crowd=[obstacle.id for obstacle in obstacles])
