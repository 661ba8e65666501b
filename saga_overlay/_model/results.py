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
    """The type of :data:`ABSENT`."""

    ABSENT = "absent"

    def __repr__(self) -> str:
        return "ABSENT"


ABSENT: Final = Absent.ABSENT
"""As ``expect=``: the file must not exist."""


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Capabilities:
    """What a probe found that the storage can do."""

    atomic_exchange: bool = False
    atomic_write: bool = False
    conditional_write: bool = False
    conditional_delete: bool = False
    native_append: bool = False
    durable: bool = False
    #: It can hold symbolic links, and empty directories.
    links: bool = False
    directories: bool = False


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class FileInfo:
    """The size and SHA-256 of one file."""

    path: str
    size: int
    sha256: str


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Change:
    """One published change. An append, and the move of a large file, may have no digests."""

    path: str
    kind: Literal["add", "modify", "append", "delete"]
    size: int | None
    sha256: str | None
    base_sha256: str | None
    #: If the path is a symbolic link now: its target.
    link: str | None = None


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Commit:
    """A committed transaction. ``digest`` and the next two describe its overlay, if it had one."""

    id: str
    label: str | None
    time: datetime
    changes: tuple[Change, ...]
    digest: str | None = None
    skipped: tuple[str, ...] = ()
    unchanged: int = 0
    #: The id of the transaction that this one undid, or of the first that it rewound.
    undoes: str | None = None
    #: In the history: the undo or rewind that has taken it back, unless that was undone too.
    undone_by: str | None = None
    #: What it did in each store that it joined, in that order. History leaves these out.
    joined: tuple[Commit, ...] = ()
    #: In the history: the locations of the other stores that it changed.
    other_stores: tuple[str, ...] = ()


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Failure:
    """Something that went wrong, and the path or step that it concerns."""

    type: str
    message: str
    target: str | None = None
    step: str | None = None


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Backup:
    """Where the versions of one unsettled file are. ``None`` means unknown or not applicable."""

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
    """A recovery artifact. ``location`` is ``None`` if it is not saved anywhere."""

    format: int
    transaction_id: str
    transaction_state: StuckState
    store: str
    command: str
    failure: Failure
    rollback_failures: tuple[Failure, ...] = ()
    backups: tuple[Backup, ...] = ()
    location: str | None = None
    #: Every store of the transaction, if it has several. The repair needs them all.
    stores: tuple[str, ...] = ()


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Pending:
    """A transaction that has not finished. Unless it is active or detached, it needs recovery."""

    id: str
    state: PendingState
    paths: tuple[str, ...]
    recovery: Recovery | None = None
    #: When a detached one is due to be rolled back.
    expires: datetime | None = None


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Kept:
    """A version of ``path`` that lost a conflict, and where it is now."""

    path: str
    location: str


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class RecoveryReport:
    """The ids of the transactions that recovery settled, and those that it could not settle."""

    committed: tuple[str, ...] = ()
    rolled_back: tuple[str, ...] = ()
    unresolved: tuple[Pending, ...] = ()
    kept: tuple[Kept, ...] = ()
    #: They had left no journal, so there was nothing to undo, and only litter to remove.
    swept: tuple[str, ...] = ()


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class GcReport:
    """What ``gc`` removed, by transaction id."""

    history: tuple[str, ...] = ()
    #: The versions that lost a conflict.
    kept: tuple[str, ...] = ()
    #: What takeovers and interrupted cleanups had left.
    leftovers: tuple[str, ...] = ()
    #: The keys of ``run`` that were forgotten.
    keys: tuple[str, ...] = ()


@final
class Phase(enum.StrEnum):
    """What a transaction is doing."""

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
    """Progress. ``subject`` is the step that runs, or the transaction that is in the way."""

    transaction_id: str
    phase: Phase
    done: int = 0
    total: int = 0
    subject: str | None = None
    #: With ``COMMITTED``. It arrives even if a late cancellation is then raised.
    commit: Commit | None = None


#: What ``on_event`` takes: a plain function, which is called on the event loop.
OnEvent: TypeAlias = Callable[[Event], object] | None
