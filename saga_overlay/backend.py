"""The contract between the engine and a storage.

A :class:`Backend` reads files and finds transactions. A :class:`Session` is one transaction's
private space: its claim, journal, decision and numbered *slots* for staged and displaced content.
The engine decides what happens and in which order; a backend only carries it out.

Every method blocks, and is called from a worker thread. Methods take whole batches, so that a
backend can overlap its I/O. A backend is called from many threads at once, a session from one at
a time unless it overrides :meth:`Session.overlap`. A method may fail before or after it has taken
effect; the engine copes with both.
"""

from __future__ import annotations

import abc
import enum
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Final, Protocol

from msgspec import Struct

from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    JournalError,
    NotFoundError,
    RefusedError,
    SagaError,
    StorageError,
    UnsupportedError,
    redact,
)
from saga_overlay._model.limits import JOURNAL_BYTES
from saga_overlay._model.paths import STATE_DIRECTORY, ancestors, is_reserved, is_valid, is_within
from saga_overlay._model.results import Capabilities, Kept

__all__ = [
    "JOURNAL_BYTES",
    "MISSING",
    "STATE_DIRECTORY",
    "Action",
    "Archive",
    "Attic",
    "Backend",
    "Capabilities",
    "Claimant",
    "ConflictError",
    "ConflictReason",
    "Copy",
    "Entry",
    "InvalidInputError",
    "Journal",
    "JournalError",
    "Kept",
    "Kind",
    "NotFoundError",
    "Observation",
    "OpenOptions",
    "Operation",
    "PrivateStateError",
    "RefusedError",
    "Remnant",
    "SagaError",
    "Session",
    "Staging",
    "StorageError",
    "Tick",
    "UnsupportedError",
    "Verdict",
    "ancestors",
    "is_reserved",
    "is_valid",
    "is_within",
    "no_tick",
    "redact",
    "waves",
]


class Tick(Protocol):
    """Call it after each item of a batch. It reports progress, and raises to stop the batch.

    Within a long item, ``tick(0)`` only asks whether to go on. One thread at a time may call it.
    """

    def __call__(self, done: int = 1, /) -> None: ...


def no_tick(done: int = 1, /) -> None:
    """For work that nobody watches."""


class Kind(enum.StrEnum):
    """What is at a path. ``OTHER`` is anything that the library will not touch, such as a link."""

    MISSING = "missing"
    FILE = "file"
    DIRECTORY = "directory"
    OTHER = "other"
    #: Only in a scan: something that was passed over.
    SKIPPED = "skipped"


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """The state of a path at one moment."""

    kind: Kind
    size: int = 0
    sha256: str | None = None
    mode: int | None = None
    #: The backend's own token for this state. The engine only hands it back.
    version: str = ""
    #: The content has other names too, so it must not be changed in place.
    shared: bool = False


MISSING: Final = Entry(kind=Kind.MISSING)


class Action(enum.StrEnum):
    """What an operation does. A storage without directories ignores the last two."""

    CREATE = "create"
    REPLACE = "replace"
    APPEND = "append"
    DELETE = "delete"
    MKDIR = "mkdir"
    RMDIR = "rmdir"


class Operation(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One journaled change: from ``before`` to ``after``. For an append, ``after`` is the tail."""

    action: Action
    path: str
    #: Unique in its transaction.
    slot: int
    before: Entry = MISSING
    after: Entry = MISSING
    #: Whatever else the backend needs in order to undo it.
    memo: str = ""


def waves(operations: Sequence[Operation]) -> Iterator[Sequence[Operation]]:
    """Split a batch, in order, into runs whose operations do not depend on each other."""
    return (list(run) for _, run in itertools.groupby(operations, _wave))


def _wave(operation: Operation) -> tuple[Action, int]:
    if operation.action in (Action.MKDIR, Action.RMDIR):
        return operation.action, operation.path.count("/")
    return Action.DELETE if operation.action is Action.DELETE else Action.CREATE, 0


class Staging(Struct, frozen=True, kw_only=True, gc=False):
    """An operation to prepare, with its content and the wishes for its metadata."""

    operation: Operation
    #: The content, unless it was written to the slot already.
    data: bytes | None = None
    #: The stored file or directory whose metadata the new one takes, if any.
    like: str | None = None
    #: The content is that file's too, so its modification time stays true.
    keep_time: bool = False
    mode: int | None = None
    executable: bool | None = None
    #: A transaction in the history, and the operation whose backup gives the metadata instead.
    revives: tuple[str, Operation] | None = None


class Observation(Struct, frozen=True, kw_only=True):
    """What the storage shows of an operation now."""

    #: False only if the storage proves that the operation is not in effect.
    landed: bool
    #: The path holds what the operation left there, and nothing of anyone else's.
    ours: bool = False
    current: Entry = MISSING
    #: What reverting would put back.
    backup: Entry = MISSING
    #: The new content is in the slot.
    staged: bool = False


class Verdict(enum.StrEnum):
    """A decision. ``ASK`` leaves the outcome to a custom step, and to the next round."""

    COMMIT = "commit"
    ABORT = "abort"
    ASK = "ask"


class Claimant(Struct, frozen=True, kw_only=True):
    """An unfinished transaction and its claim records, or ``None`` if they cannot be read."""

    id: str
    live: bool
    claims: Sequence[bytes] | None
    #: Set if it only counts as live because its lease has not been seen to run out. While its
    #: owner lives, a later listing shows another value.
    pulse: str | None = None


class Journal(Struct, frozen=True, kw_only=True):
    """What a transaction logged, and its verdicts by round."""

    records: Sequence[bytes] = ()
    verdicts: Sequence[Verdict] = ()
    #: It was written somewhere else, so only an explicit recovery may act on it.
    copied: bool = False


class Archive(Struct, frozen=True, kw_only=True):
    """What to keep of a committed transaction: an entry, and the backups of some operations."""

    #: The transaction's id, a dot and some digits.
    name: str
    entry: bytes
    operations: Sequence[Operation]


class Remnant(Struct, frozen=True, kw_only=True):
    """Something that a transaction has left, other than its history."""

    id: str
    #: Versions that lost a conflict, as opposed to litter.
    kept: bool
    #: When it was left, in seconds since the epoch.
    time: float


class Copy(Struct, frozen=True, kw_only=True, gc=False):
    """A file's content, and the backend's own proof of which write it came from."""

    data: bytes
    stamp: object


class PrivateStateError(StorageError):
    """This user may see which transactions exist, but nothing of what they do."""

    #: Those that may have changed files, and have not finished.
    publishing: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class OpenOptions:
    """The second argument of a backend's entry point; the first is the path or URL."""

    create: bool = True
    read_only: bool = False
    durable: bool = True
    lease: float = 15.0
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)


class Attic(abc.ABC):
    """What finished transactions have left. The engine spares those that are pending."""

    @abc.abstractmethod
    def history(self) -> list[str]:
        """The name of each :class:`Archive`."""

    @abc.abstractmethod
    def entry(self, name: str) -> bytes | None:
        """An archive's entry, unless it is gone."""

    @abc.abstractmethod
    def forget(self, name: str) -> None:
        """Delete an archive's entry, and after it the backups."""

    @abc.abstractmethod
    def remnants(self) -> list[Remnant]: ...

    @abc.abstractmethod
    def remove(self, remnant: Remnant) -> None:
        """Delete it. It may be gone already."""


class Backend(abc.ABC):
    """A root in some storage. The paths it is given are checked and in normal form."""

    capabilities: Capabilities

    @property
    @abc.abstractmethod
    def location(self) -> str:
        """The path or URL that opens this root again, without credentials."""

    @property
    @abc.abstractmethod
    def attic(self) -> Attic: ...

    @property
    def local_root(self) -> Path | None:
        """The root as a directory of this machine, if it is one."""
        return None

    @abc.abstractmethod
    def inspect(
        self,
        paths: Collection[str],
        *,
        digest: bool,
        known: Mapping[str, Entry] | None = None,
        tick: Tick = no_tick,
    ) -> dict[str, Entry]:
        """The state of each path. A path below a file is missing; a failure is never "missing".

        An entry of ``known`` may be returned, to save hashing, if it is certainly still true.
        """

    def bases(self, paths: Collection[str], tick: Tick) -> dict[str, Entry]:
        """The state of paths that are about to be overwritten or deleted, unread.

        A digest may be left out where it is dear, if the entry's version stands for the content.
        """
        return self.inspect(paths, digest=True, tick=tick)

    @abc.abstractmethod
    def scan(self, prefix: str, skip: Callable[[str, Kind], bool] | None = None) -> dict[str, Kind]:
        """Everything below a directory, except the root's state directory.

        What ``skip`` picks, and any nested state directory, is ``SKIPPED`` and not entered.
        """

    @abc.abstractmethod
    def open(self, path: str) -> BinaryIO | Kind:
        """A seekable reader, or what is there instead of a file."""

    @abc.abstractmethod
    def open_backup(self, id: str, operation: Operation) -> BinaryIO | None:
        """A seekable reader for what a replace or delete displaced, pending or in the history."""

    def capture(self, prefix: str, earlier: Mapping[str, Copy]) -> dict[str, Copy]:
        """The files below a directory. One of ``earlier`` may be reused if it is unchanged.

        As written, this and :meth:`changed` need a version that no later write has again.
        """
        copies = {}
        for path, stamp in self._stamps(prefix).items():
            if (old := earlier.get(path)) is not None and old.stamp == stamp:
                copies[path] = old
            elif not isinstance(file := self.open(path), Kind):
                with file:
                    data = file.read()
                copies[path] = Copy(data=data, stamp=stamp if len(data) == stamp.size else None)
        return copies

    def changed(
        self, prefix: str, copies: Mapping[str, Copy], ignore: Collection[str]
    ) -> list[str]:
        """Some of the files that have been written, made or deleted since they were captured."""
        stamps = self._stamps(prefix)
        return [
            path
            for path in {*stamps, *copies}
            if path not in ignore
            and (path not in copies or path not in stamps or copies[path].stamp != stamps[path])
        ]

    @abc.abstractmethod
    def deletions(self, prefix: str) -> object:
        """A value that is another once a transaction that deleted a file below it has ended.

        A file that is missing at two looks has no version to show that it was there in between.
        """

    def _stamps(self, prefix: str) -> dict[str, Entry]:
        files = [path for path, kind in self.scan(prefix).items() if kind is Kind.FILE]
        found = self.inspect(files, digest=False)
        return {path: entry for path, entry in found.items() if entry.kind is Kind.FILE}

    @abc.abstractmethod
    def begin(self, id: str) -> Session:
        """Start a transaction. It is live until its session is closed or its process dies.

        It need not show among the claimants before its first claim.
        """

    @abc.abstractmethod
    def claimants(self, *, besides: str | None = None) -> list[Claimant]:
        """The unfinished transactions, with every claim that was made before this call."""

    @abc.abstractmethod
    def adopt(self, id: str) -> Session | None:
        """Become the only owner of a dead transaction. ``None`` if it is live or gone."""

    @abc.abstractmethod
    def journal(self, id: str) -> Journal:
        """Read a journal back exactly as it was logged, or raise :class:`JournalError`."""

    @abc.abstractmethod
    def save_artifact(self, id: str, artifact: Callable[[str], bytes]) -> str:
        """Store ``artifact(location)``, private to its owner, and return the location."""

    @abc.abstractmethod
    def load_artifact(self, id: str) -> tuple[str, bytes] | None:
        """The location and content of a transaction's artifact, if it has one."""

    def diagnose(self) -> Sequence[str]:
        """Probe the storage afresh, and say in sentences why it lacks what it lacks."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Release what the backend holds."""


class Session(abc.ABC):
    """One transaction's private space, held by its owner or by a recoverer."""

    @abc.abstractmethod
    def claim(self, record: bytes) -> None:
        """Add a claim record, for :meth:`Backend.claimants` to report from now on."""

    @abc.abstractmethod
    def withdraw(self) -> None:
        """Drop all claims. Only called before anything is logged."""

    @abc.abstractmethod
    def create_slot(self, slot: int, path: str) -> BinaryIO:
        """A writer for content that is meant for ``path``. Any thread may use it."""

    @abc.abstractmethod
    def open_slot(self, slot: int) -> BinaryIO:
        """A seekable reader for what was written to a slot."""

    @abc.abstractmethod
    def prepare(self, batch: Sequence[Staging], tick: Tick) -> list[Operation]:
        """Stage content and secure backups. Return the operations as they are to be journaled."""

    @abc.abstractmethod
    def log(self, record: bytes) -> None:
        """Append a record, and make it, the claims and all that was prepared durable."""

    @abc.abstractmethod
    def publish(self, batch: Sequence[Operation], tick: Tick) -> None:
        """Compare-and-swap each path, durably. Raise :class:`ConflictError` on a mismatch."""

    @abc.abstractmethod
    def verify(self, operations: Sequence[Operation]) -> None:
        """Raise :class:`ConflictError` unless each path still is as its operation left it."""

    @abc.abstractmethod
    def decide(self, round: int, verdict: Verdict) -> Verdict:
        """Record a verdict unless the round has one. Return the one that stands, made durable.

        Raise :class:`RefusedError` only if this verdict can never come to stand.
        """

    def grace(self) -> float:
        """Seconds until no write that was sent for the transaction can arrive any more.

        The engine waits them out before it compensates.
        """
        return 0.0

    def overlap(self, work: Callable[[Operation], None], operations: Sequence[Operation]) -> None:
        """Call ``work`` on each operation of one of the :func:`waves`, in any threads.

        ``work`` calls :meth:`observe`, :meth:`revert`, :meth:`resolve` and :meth:`locate`.
        """
        for operation in operations:
            work(operation)

    @abc.abstractmethod
    def observe(self, operation: Operation) -> Observation:
        """Look at an operation that may have been published, reverted, or neither."""

    @abc.abstractmethod
    def revert(self, operation: Operation) -> None:
        """Undo an operation. If the path is no longer ours, leave it so and raise."""

    @abc.abstractmethod
    def resolve(self, operation: Operation, *, restore: bool) -> Kept | None:
        """Settle a path that someone else changed, and keep the version that loses."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Make all reverts durable, also those of an earlier owner that were observed."""

    @abc.abstractmethod
    def finish(
        self, operations: Sequence[Operation], *, committed: bool, archive: Archive | None = None
    ) -> list[Kept]:
        """Store the archive, and then delete the rest, in an order that a crash cannot spoil.

        An abort's journal must not outlast its claim or any backup, nor a commit's its verdict.
        A slot that holds displaced content which the journal does not describe is kept.
        """

    @abc.abstractmethod
    def set_aside(self) -> Kept:
        """End a transaction whose journal is damaged, keeping all that it had."""

    @abc.abstractmethod
    def locate(self, operation: Operation) -> tuple[str, str | None, str | None]:
        """Where a person finds the path, its staged content and its backup. Must not fail."""

    @abc.abstractmethod
    def close(self) -> None:
        """Give the transaction up, so that whatever is left of it counts as dead."""
