"""Chooses the waiting transactions that may commit as one group. No I/O."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Final

from saga_overlay._changes.reads import agrees
from saga_overlay._commit.groups import Member
from saga_overlay._commit.wait_queue import WaitQueue
from saga_overlay._protocol.claims import Footprint, Holdings
from saga_overlay.backend import Entry

#: How far down the queue a group looks.
_REACH: Final = 256
#: It too has to stay small, since all its members wake in one pass of the event loop.
_MEMBERS: Final = 32
_GROUP_BYTES: Final = 4 << 20


def recruit(first: Member, waiting: Mapping[str, Member], queue: WaitQueue) -> list[Member]:
    """In the order of the queue. None overtakes a transaction that is in its way."""
    group, passed = _Roster(first), list[Footprint]()
    for place in itertools.islice(queue, _REACH) if len(waiting) > 1 else ():
        if len(group.members) == _MEMBERS:
            break
        if place.id == first.id:
            continue
        if (
            (next_one := waiting.get(place.id))
            and not (place.may_meet and any(_contested(place.footprint, p) for p in passed))
            and group.admits(next_one)
        ):
            group.add(next_one)
        else:
            passed.append(place.footprint)
    return group.members


class _Roster:
    """The members so far, summed up so that a candidate need not be compared with each."""

    def __init__(self, first: Member) -> None:
        self.members: list[Member] = []
        self._room = _GROUP_BYTES
        self._held = Holdings()
        #: The two parts of the members' outlines, which spare most candidates the comparison.
        self._named, self._reached = set[str](), set[str]()
        self._appended: set[str] = set()
        self._seen: dict[str, tuple[Entry, str | None]] = {}
        self.add(first)

    def admits(self, member: Member) -> bool:
        if member.size > self._room:
            return False
        named, reached = member.footprint.outline
        if not (named.isdisjoint(self._reached) and reached.isdisjoint(self._named)):
            for path in self._held.footprint().contested(member.footprint):
                if not (path in self._appended and member.only_appends(path)):
                    return False
        # Where two have read a file, one of them may have seen an older version.
        for path, (entry, version) in member.seen():
            if (ours := self._seen.get(path)) and not (
                agrees(ours[0], entry) and ours[1] == version
            ):
                return False
        return True

    def add(self, member: Member) -> None:
        self.members.append(member)
        self._room -= member.size
        self._held.add(member.footprint)
        self._named |= member.footprint.outline[0]
        self._reached |= member.footprint.outline[1]
        self._appended.update(filter(member.only_appends, member.changes.staged.files))
        for path, seen in member.seen():
            if path not in self._seen or seen[0].sha256 is not None:
                self._seen[path] = seen


def _contested(one: Footprint, other: Footprint) -> frozenset[str]:
    return one.contested(other) if one.meets(other) else frozenset()
