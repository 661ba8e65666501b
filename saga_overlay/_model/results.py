"""What calls return. Every result is frozen and keyword-only, so that it can gain fields."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Final, Literal, TypeAlias, final

Resolve: TypeAlias = Literal["keep-current", "restore"]
StuckState: TypeAlias = Literal["rollback-incomplete", "in-doubt"]
PendingState: TypeAlias = (
    Literal["active", "detached", "expired", "interrupted", "committed", "damaged"] | StuckState
)
Ended: TypeAlias = Literal["committed", "rolled-back", "expired"]


class Absent(enum.Enum):
    """The type of ``ABSENT``."""

    ABSENT = "absent"

    def __repr__(self) -> str:
        return "ABSENT"


ABSENT: Final = Absent.ABSENT
"""As ``expect=``: the file must not exist."""


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Capabilities:
    """What a probe found that the storage can do.

    Attributes:
        atomic_exchange: A file and its replacement trade places in one step.
        atomic_write: A reader sees the old file or the new one, never a part of either.
        conditional_write: A write fails if someone else has just changed the file.
        conditional_delete: So does a delete.
        native_append: An append does not move the old content through this machine.
        durable: A commit survives a power cut, if the storage keeps what it has acknowledged.
        links: It holds symbolic links.
        directories: It holds empty directories.
    """

    atomic_exchange: bool = False
    atomic_write: bool = False
    conditional_write: bool = False
    conditional_delete: bool = False
    native_append: bool = False
    durable: bool = False
    links: bool = False
    directories: bool = False


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class FileInfo:
    """The ``path``, ``size`` and ``sha256`` of one file."""

    path: str
    size: int
    sha256: str


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Change:
    """One change to one path. An append, and a change to a large file, may lack digests.

    Attributes:
        path: The file or link.
        kind: ``"add"``, ``"modify"``, ``"delete"``, or ``"append"`` for one made in place.
        size: The new size in bytes.
        sha256: The digest of the new content. A link has the SHA3-256 of its target instead, so it
            never passes for a file.
        base_sha256: The digest of the old content.
        link: The target, if the path is a symbolic link now.
    """

    path: str
    kind: Literal["add", "modify", "append", "delete"]
    size: int | None
    sha256: str | None
    base_sha256: str | None
    link: str | None = None


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Commit:
    """A committed transaction.

    Attributes:
        id: The transaction's id.
        label: The name that it was given.
        time: When it committed.
        changes: What it did, in the order in which that was published.
        digest: The digest of its overlay, if it had one.
        skipped: The overlay's paths that were left out.
        unchanged: How many of the overlay's files were the same already.
        undoes: The id of the commit that it undid, or of the first that it rewound.
        undone_by: In the history, the undo or rewind that has taken it back, unless that was undone
            too.
        joined: What it did in each store that it joined. The history leaves these out.
        other_stores: In the history, the locations of the other stores that it changed.
    """

    id: str
    label: str | None
    time: datetime
    changes: tuple[Change, ...]
    digest: str | None = None
    skipped: tuple[str, ...] = ()
    unchanged: int = 0
    undoes: str | None = None
    undone_by: str | None = None
    joined: tuple[Commit, ...] = ()
    other_stores: tuple[str, ...] = ()


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Failure:
    """Something that went wrong.

    Attributes:
        type: The name of the error.
        message: What it said.
        target: The path that it concerns, if any.
        step: The step that it concerns, if any.
    """

    type: str
    message: str
    target: str | None = None
    step: str | None = None


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Backup:
    """Where the versions of one unsettled file are. ``None`` means unknown or not applicable.

    Attributes:
        target: The path in the store.
        destination: The same in full.
        candidate: The slot of the new content. Remote storage has none.
        candidate_exists: Whether the new content is there.
        backup: Where the old content is. In a ``.tar``, it is the member named ``target``.
        backup_exists: Whether it is there.
        base_sha256: What the transaction found.
        candidate_sha256: What it wrote. For an append, that is the tail.
        current_sha256: What is at the destination now.
        backup_sha256: What is in the backup now.
    """

    target: str
    destination: str
    candidate: str | None = None
    candidate_exists: bool | None = None
    backup: str | None = None
    backup_exists: bool | None = None
    base_sha256: str | None = None
    candidate_sha256: str | None = None
    current_sha256: str | None = None
    backup_sha256: str | None = None


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Recovery:
    """A recovery artifact: what went wrong with a transaction, and how to repair it.

    Attributes:
        format: The version of its JSON.
        transaction_id: The transaction.
        transaction_state: ``"rollback-incomplete"`` or ``"in-doubt"``.
        store: The store's location.
        command: The repair, quoted for a POSIX shell.
        failure: What ended the transaction.
        rollback_failures: What went wrong after that.
        backups: One for each file that is not settled.
        location: Where the artifact is saved, or ``None`` if it could not be.
        stores: Every known store of the transaction, if it has several. The repair needs them all.
    """

    format: int
    transaction_id: str
    transaction_state: StuckState
    store: str
    command: str
    failure: Failure
    rollback_failures: tuple[Failure, ...] = ()
    backups: tuple[Backup, ...] = ()
    location: str | None = None
    stores: tuple[str, ...] = ()


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Pending:
    """A transaction that has not finished. Unless it is active or detached, it needs recovery.

    Attributes:
        id: The transaction.
        state: ``"active"`` is still running. ``"detached"`` waits to be resumed, and ``"expired"``
            was not resumed in time. ``"interrupted"`` died before its commit. ``"committed"`` lacks
            only its cleanup. ``"rollback-incomplete"`` has a compensation that failed,
            ``"in-doubt"`` an outcome that is not known yet, and ``"damaged"`` a journal that cannot
            be trusted.
        paths: The files that it holds.
        recovery: The artifact, if it has one.
        expires: When a detached one is due to be rolled back.
    """

    id: str
    state: PendingState
    paths: tuple[str, ...]
    recovery: Recovery | None = None
    expires: datetime | None = None


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Kept:
    """A version of ``path`` that lost a conflict, and the ``location`` where it is now."""

    path: str
    location: str


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class RecoveryReport:
    """What a recovery did.

    Attributes:
        committed: The ids of the transactions that it finished.
        rolled_back: The ids of those that it rolled back.
        unresolved: Those that it could not settle.
        kept: The versions that lost a conflict.
        swept: The ids of those that had left no journal, and so nothing to undo.
    """

    committed: tuple[str, ...] = ()
    rolled_back: tuple[str, ...] = ()
    unresolved: tuple[Pending, ...] = ()
    kept: tuple[Kept, ...] = ()
    swept: tuple[str, ...] = ()


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class GcReport:
    """What ``gc`` removed.

    Attributes:
        history: The ids of the commits that can no longer be undone.
        kept: The ids of the transactions whose kept versions it deleted.
        leftovers: The ids of those whose takeover or interrupted cleanup had left something.
        keys: The keys of ``run`` that were forgotten.
    """

    history: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    leftovers: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()


@final
class Phase(enum.StrEnum):
    """What a transaction is doing. ``SCANNING``, ``COMPARING`` and ``STAGING`` are an overlay's."""

    SCANNING = "scanning"
    COMPARING = "comparing"
    STAGING = "staging"
    WAITING = "waiting"
    RECOVERING = "recovering"
    PREPARING = "preparing"
    PUBLISHING = "publishing"
    STEP = "step"
    DETACHED = "detached"
    COMMITTED = "committed"
    ROLLING_BACK = "rolling-back"
    ROLLED_BACK = "rolled-back"


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Event:
    """Progress, as ``on_event`` gets it.

    Attributes:
        transaction_id: It is empty outside a transaction, as in the scan of a source.
        phase: What is being done.
        done: How much of ``total`` is done.
        total: How much this phase has to do, or 0.
        subject: The step that runs, or the transaction that is in the way.
        commit: With ``COMMITTED``. It arrives even if a late cancellation is then raised.
    """

    transaction_id: str
    phase: Phase
    done: int = 0
    total: int = 0
    subject: str | None = None
    commit: Commit | None = None


OnEvent: TypeAlias = Callable[[Event], object] | None
"""What ``on_event`` takes: a plain function, which is called on the event loop.

Its exceptions are logged and ignored, except that ``SystemExit`` acts as Ctrl-C does.
"""
