"""Group commit: small transactions that are waiting anyway go through the protocol as one.

The one whose turn comes takes along those that wait behind it. So a lone transaction waits for
nobody. The group is an ordinary transaction with all their changes, and makes one attempt. If that
fails it has changed nothing, and each member goes on alone from where it stood in the queue.
"""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, Generic, TypeVar

import anyio

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.reads import agrees
from saga_overlay._changes.staged import StagedFile
from saga_overlay._commit.wait_queue import WaitQueue
from saga_overlay._model.paths import with_ancestors
from saga_overlay._model.results import Change
from saga_overlay._protocol.claims import NOWHERE, Footprint
from saga_overlay.backend import Entry

_G = TypeVar("_G")

#: A transaction is small if it has read and changed no more.
_PATHS: Final = 32
_BYTES: Final = 256 << 10
#: How far down the queue a group looks.
_REACH: Final = 256
#: It too has to stay small, since all its members wake in one pass of the event loop.
_MEMBERS: Final = 32
_GROUP_BYTES: Final = 4 << 20


@dataclass(eq=False)
class Member(Generic[_G]):
    """A small transaction that waits to commit."""

    id: str
    #: Its files, and its private entries if it has any.
    changes: ChangeSet
    private: ChangeSet | None
    footprint: Footprint
    size: int
    #: It is cancelled when a group takes the transaction along.
    waiting: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    group: _G | None = None

    def only_appends(self, path: str) -> bool:
        """Whether it appends there, and relies on nothing in the file."""
        file = self.changes.staged.files.get(path)
        is_plain = file is not None and (file.base, file.mode, file.executable) == (
            path,
            None,
            None,
        )
        return is_plain and path not in self.changes.reads.entries

    def seen(self) -> Iterator[tuple[str, tuple[Entry, str | None]]]:
        """What it has read, and in which version if that matters."""
        for changes in filter(None, (self.changes, self.private)):
            for path, entry in changes.reads.entries.items():
                yield path, (entry, changes.reads.versions.get(path))


def size_if_small(*sets: ChangeSet | None) -> int | None:
    """The bytes that change sets hold, if they only write, append to and delete a few files."""
    size = 0
    for changes in filter(None, sets):
        staged, reads = changes.staged, changes.reads
        if len(staged) + len(reads) > _PATHS or reads.listings or changes.backend.fold:
            return None
        if staged.removed or staged.new_directories() or staged.obsolete or staged.left:
            return None
        # A command's changes can give a mode to a directory that only its files imply.
        if any(staged.directory_mode(path) is not None for path in with_ancestors(staged.files)):
            return None
        for file in filter(None, staged.files.values()):
            parts = file.parts()
            if file.like or not (parts and all(isinstance(part, bytes) for part in parts)):
                return None
            size += sum(len(part) for part in parts if isinstance(part, bytes))
    return size if size <= _BYTES else None


def recruit(
    first: Member[_G], waiting: Mapping[str, Member[_G]], queue: WaitQueue
) -> list[Member[_G]]:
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


class _Roster(Generic[_G]):
    """The members so far, summed up so that a candidate need not be compared with each."""

    def __init__(self, first: Member[_G]) -> None:
        self.members: list[Member[_G]] = []
        self._room = _GROUP_BYTES
        self._footprint = NOWHERE
        self._appended: set[str] = set()
        self._seen: dict[str, tuple[Entry, str | None]] = {}
        self.add(first)

    def admits(self, member: Member[_G]) -> bool:
        if member.size > self._room:
            return False
        for path in _contested(self._footprint, member.footprint):
            if not (path in self._appended and member.only_appends(path)):
                return False
        # Where two have read a file, one of them may have seen an older version.
        for path, (entry, version) in member.seen():
            if (ours := self._seen.get(path)) and not (
                agrees(ours[0], entry) and ours[1] == version
            ):
                return False
        return True

    def add(self, member: Member[_G]) -> None:
        self.members.append(member)
        self._room -= member.size
        self._footprint |= member.footprint
        self._appended.update(filter(member.only_appends, member.changes.staged.files))
        for path, seen in member.seen():
            if path not in self._seen or seen[0].sha256 is not None:
                self._seen[path] = seen


def merge(source: ChangeSet, into: ChangeSet) -> None:
    for path, entry in source.reads.entries.items():
        into.reads.saw(path, entry)
    into.reads.versions |= source.reads.versions
    for path, file in source.staged.files.items():
        if file is not None and into.staged.files.get(path) is not None:
            for part in file.parts():
                into.staged.append(path, part)
        else:
            into.staged.put(path, file)


def shares(members: Sequence[Member[_G]], changes: Sequence[Change]) -> dict[str, list[Change]]:
    """What each member would have reported, had they committed one after another."""
    writers = defaultdict[str, list[Member[_G]]](list)
    for member in members:
        for path in member.changes.staged.files:
            writers[path].append(member)
    found: dict[str, list[Change]] = {member.id: [] for member in members}
    for change in changes:
        sharers = writers[change.path]
        tails = [_tail(member.changes.staged.files[change.path]) for member in sharers]
        for member, own in zip(sharers, _split(change, tails), strict=True):
            found[member.id] += own
    return found


def _split(change: Change, tails: list[bytes]) -> Iterator[list[Change]]:
    if len(tails) == 1:
        yield [change]
        return
    size = (change.size or 0) - sum(map(len, tails))
    for number, tail in enumerate(tails):
        size += len(tail)
        if not number and change.kind == "add":
            yield [replace(change, size=size, sha256=hashlib.sha256(tail).hexdigest())]
        elif tail:
            yield [replace(change, kind="append", size=size, sha256=None, base_sha256=None)]
        else:
            yield []


def _tail(file: StagedFile | None) -> bytes:
    return b"".join(part for part in (file.parts() if file else ()) if isinstance(part, bytes))


def _contested(one: Footprint, other: Footprint) -> frozenset[str]:
    return one.contested(other) if one.meets(other) else frozenset()
