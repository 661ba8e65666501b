"""Group commit: small transactions that are waiting anyway go through the protocol as one.

The one whose turn comes takes along those that wait behind it. So a lone transaction waits for
nobody. The group is an ordinary transaction with all their changes, and makes one attempt. If that
fails it has changed nothing, and each member goes on alone from where it stood in the queue.
"""

from __future__ import annotations

import functools
import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final, Protocol

import anyio

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.staged import StagedFile
from saga_overlay._model.errors import InDoubtError, RecoveryRequiredError
from saga_overlay._model.results import Change, Commit, Recovery
from saga_overlay._protocol.claims import Footprint
from saga_overlay._recovery import artifacts
from saga_overlay._runtime.interrupts import Shield, is_dropped, spawn
from saga_overlay._runtime.monitor import Monitor, logger
from saga_overlay.backend import Entry

#: A transaction is small if it has read and changed no more.
_PATHS: Final = 32
_BYTES: Final = 256 << 10


@dataclass(eq=False)
class Member:
    """A small transaction that waits to commit."""

    id: str
    #: Its files, and its private entries if it has any.
    changes: ChangeSet
    private: ChangeSet | None
    footprint: Footprint
    size: int
    #: It is cancelled when a group that took the transaction along has ended.
    waiting: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    group: Group | None = None

    def only_appends(self, path: str) -> bool:
        """Whether it appends there, and relies on nothing in the file."""
        file = self.changes.staged.files.get(path)
        return bool(file and file.only_extends(path)) and path not in self.changes.reads.entries

    def seen(self) -> Iterator[tuple[str, tuple[Entry, str | None]]]:
        """What it has read, and in which version if that matters."""
        for changes in filter(None, (self.changes, self.private)):
            for path, entry in changes.reads.entries.items():
                yield path, (entry, changes.reads.versions.get(path))


class Whole(Protocol):
    """The coordinator of the transaction that has all the members' changes."""

    id: str
    monitor: Monitor
    result: Commit | None
    unresolved: RecoveryRequiredError | None

    @property
    def has_ended(self) -> bool: ...

    async def commit_for(self, members: Sequence[Member]) -> None: ...

    async def resolve(self, cause: BaseException | None, shield: Shield) -> None: ...

    def abandon(self, cause: BaseException) -> None: ...


class Group:
    """It commits in a task of its own, so that it is no member's to cancel or to lose."""

    def __init__(self, whole: Whole, location: str, members: Sequence[Member]) -> None:
        self.ended = anyio.Event()
        #: If set, it may have committed, so no member may go on alone.
        self.unresolved: RecoveryRequiredError | None = None
        self._whole = whole
        self._location = location
        self._members = members
        self._abandoning = threading.Lock()
        for member in members:
            member.group = self
        spawn(self._commit, self._wake)

    @property
    def has_committed(self) -> bool:
        return self._whole.result is not None

    @functools.cached_property
    def shares(self) -> dict[str, list[Change]]:
        """By id, what each member would have reported, had they committed one after another."""
        assert self._whole.result is not None
        return _shares(self._members, self._whole.result.changes)

    def call_off(self) -> None:
        """Before its verdict that rolls it back, and the others then commit alone."""
        self._whole.monitor.stop()

    def abandon(self, cause: BaseException) -> None:
        with self._abandoning:
            if not self._whole.has_ended:
                self._whole.abandon(cause)

    def _wake(self) -> None:
        """Until now its members have slept where they stood, so each wakes only once."""
        self.ended.set()
        for member in self._members:
            member.waiting.cancel()

    async def _commit(self) -> None:
        whole = self._whole
        logger.debug("transaction %s is a group of %s", whole.id, [m.id for m in self._members])
        try:
            await whole.commit_for(self._members)
        except BaseException as error:
            if is_dropped():
                raise
            # After a clean rollback the error is dropped: a member that caused it meets it alone.
            try:
                if not whole.has_ended:
                    await whole.resolve(error, Shield(error))
            except Exception as failure:
                self.unresolved = whole.unresolved if whole.has_ended else self._in_doubt(failure)

    def _in_doubt(self, failure: Exception) -> InDoubtError:
        """Its resolver broke off, so only the journal tells how it has ended."""
        id = self._whole.id
        recovery = Recovery(
            format=artifacts.FORMAT,
            transaction_id=id,
            transaction_state="in-doubt",
            store=self._location,
            command=artifacts.command([self._location], id),
            failure=artifacts.describe(failure),
        )
        return InDoubtError(f"transaction {id} may or may not have committed", recovery)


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
        if staged.has_directory_modes:
            return None
        for file in filter(None, staged.files.values()):
            if file.like or not file.chain:
                return None
            for part in file.parts():
                if not isinstance(part, bytes):
                    return None
                size += len(part)
    return size if size <= _BYTES else None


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


def _shares(members: Sequence[Member], changes: Sequence[Change]) -> dict[str, list[Change]]:
    writers = defaultdict[str, list[Member]](list)
    for member in members:
        for path in member.changes.staged.files:
            writers[path].append(member)
    found: dict[str, list[Change]] = {member.id: [] for member in members}
    for change in changes:
        sharers = writers[change.path]
        for member, own in _split(change, sharers) if sharers[1:] else [(sharers[0], change)]:
            found[member.id].append(own)
    return found


def _split(change: Change, appenders: list[Member]) -> Iterator[tuple[Member, Change]]:
    """The digests of the versions between their appends are not known."""
    tails = [_tail(member.changes.staged.files[change.path]) for member in appenders]
    in_place = appenders[0].changes.backend.capabilities.native_append
    size = (change.size or 0) - sum(map(len, tails))
    kind, base = change.kind, change.base_sha256
    for member, tail in zip(appenders, tails, strict=True):
        size += len(tail)
        if tail or kind != "append":
            sha256 = hashlib.sha256(tail).hexdigest() if kind == "add" else None
            own = Change(path=change.path, kind=kind, size=size, sha256=sha256, base_sha256=base)
            yield member, own
        kind, base = "append" if in_place else "modify", None


def _tail(file: StagedFile | None) -> bytes:
    return b"".join(part for part in (file.parts() if file else ()) if isinstance(part, bytes))
