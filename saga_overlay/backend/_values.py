"""The values that pass between the engine and a backend."""

from __future__ import annotations

import enum
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Final, Literal, Protocol, TypeAlias

from msgspec import Struct

from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    StorageError,
)

_SAMPLE_BYTES: Final = 16 << 10


class Tick(Protocol):
    """Call it after each item of a batch. It reports progress, and raises to stop the batch.

    Within a long item, ``tick(0)`` only asks whether to go on. One thread at a time may call it.
    """

    def __call__(self, done: int = 1, /) -> None: ...


def no_tick(done: int = 1, /) -> None:
    """For work that nobody watches."""


class Kind(enum.StrEnum):
    """What is at a path. ``OTHER`` is anything that the library will not touch, such as a FIFO."""

    MISSING = "missing"
    FILE = "file"
    DIRECTORY = "directory"
    #: A symbolic link, in a storage that reports ``links``. In any other it is ``OTHER``.
    LINK = "link"
    OTHER = "other"
    #: Only in a scan: something that was passed over.
    SKIPPED = "skipped"


#: What is created, replaced and deleted as a whole.
LEAVES: Final = (Kind.FILE, Kind.LINK)


#: The bit of a file in a storage that keeps one without a mode. Other tools leave it unmarked.
Executable: TypeAlias = bool | Literal["unmarked"]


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
    #: In place of a mode. Without a digest it may be left out.
    executable: Executable | None = None
    #: A link's target.
    link: str | None = None
    #: The parent that is a link. Nothing is looked up through that.
    behind: str | None = None
    #: In an operation, for a file that moves as itself: its other path. It may have no digest.
    moved: str | None = None
    #: In place of that digest: :func:`sample_of` it.
    sample: str | None = None


MISSING: Final = Entry(kind=Kind.MISSING)


def link_entry(target: str) -> Entry:
    """Its digest is a SHA3-256, so that no link hashes like a file."""
    data = target.encode()
    return Entry(
        kind=Kind.LINK, size=len(data), sha256=hashlib.sha3_256(data).hexdigest(), link=target
    )


def sample_of(size: int, read: Callable[[int, int], bytes]) -> str:
    """A digest of a large file's size and both ends. ``read`` takes a start and an end."""
    ends = read(0, min(size, _SAMPLE_BYTES)), read(max(size - _SAMPLE_BYTES, 0), size)
    return hashlib.sha256(b"%d:%s%s" % (size, *ends)).hexdigest()


def changed_since_move(path: str) -> ConflictError:
    detail = "changed since it was moved; undo the later changes first"
    return ConflictError(ConflictReason.FAILED_EXPECTATION, [path], detail)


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
    #: The content, unless it is in the slot already. A link has none.
    data: bytes | None = None
    #: The stored file or directory whose metadata the new one takes, if any.
    like: str | None = None
    mode: int | None = None
    executable: bool | None = None
    #: The permission bits of the original that the content is a copy of. ``mode`` overrides them.
    readers: int | None = None
    #: The original's group, if it is known.
    group: int | None = None
    #: Write it even if ``open()`` would refuse to write to ``like``.
    force: bool = False
    #: A transaction in the history, and the operation whose backup gives the metadata instead.
    revives: tuple[str, Operation] | None = None
    #: It undoes appends in place, so whoever else appends must not be left with the old file.
    cuts: bool = False
    #: What an undone transaction left at the path. Refuse another owner, or another sample.
    left: Entry | None = None
    #: For a private entry: the paths whose content it holds. It is as closed as each of them.
    copy_of: tuple[str, ...] = ()
    #: The directories that this batch moves in or makes anew, each with that operation's slot.
    new_parents: Mapping[str, int] = MappingProxyType({})

    @property
    def restricts(self) -> bool:
        """Whether not everyone may read its original."""
        return self.mode is None and self.readers is not None and self.readers & 0o044 != 0o044

    def final_mode(self, mode: int, *, group: int | None = None, reach: int = 0o077) -> int:
        """The mode to give a file that would otherwise get ``mode`` and ``group``.

        A ``group`` of -1 stands for several. ``reach`` has the bits of those whom its directories
        let in. Raises :class:`InvalidInputError` if more people could read it than its original.
        """
        if self.mode is not None:
            mode = self.mode
        elif self.readers is not None and self.restricts:
            own_group = group is None or (group >= 0 and self.group in (None, group))
            denied = 0o007 if self.readers & 0o040 and own_group else 0o077
            if self.like is None or self.copy_of:
                mode &= ~denied
            elif mode & denied & reach & 0o044:
                raise InvalidInputError(
                    f"more people may read {self.operation.path!r} (mode {mode:03o}) than the "
                    f"file that would replace it (mode {self.readers & 0o777:03o}); give both the "
                    "same permissions and group"
                )
        if self.executable is None or self.executable == bool(mode & 0o100):
            return mode
        # As git does it: whoever may read an executable file may run it.
        return mode | (mode & 0o444) >> 2 if self.executable else mode & ~0o111


class Outlook(Struct, frozen=True, kw_only=True):
    """What a batch is likely to look at. It is a hint, and may be wrong or incomplete."""

    #: Paths whose content is needed, as that of a file which is about to be overwritten is.
    replaced: Sequence[str] = ()
    appended: Sequence[str] = ()
    #: Paths to inspect, and paths to ask :meth:`Readable.leaves` about.
    read: Sequence[str] = ()
    leaves: Sequence[str] = ()
    #: Texts that begin several of the paths to look at, all of which are likely to be missing.
    stems: Sequence[str] = ()


class Observation(Struct, frozen=True, kw_only=True):
    """What the storage shows of an operation now."""

    #: False only if the storage proves that the operation is not in effect.
    landed: bool
    #: The path holds what the operation left there, and nothing of anyone else's.
    ours: bool = False
    current: Entry = MISSING
    #: What reverting would put back.
    backup: Entry = MISSING
    #: The backup is not what was displaced, or nothing shows that it is. It is never put back.
    damaged: bool = False
    #: Another program has it open, and could lose a write if it were reverted now.
    in_use: bool = False
    #: The new content is in the slot.
    staged: bool = False


class Verdict(enum.StrEnum):
    """A decision. ``ASK`` leaves the outcome to a step or another store, and to the next round."""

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
    heartbeat: str | None = None
    #: If it is known to be detached: when that expires, in microseconds since the epoch.
    detached_until: int = 0


class Journal(Struct, frozen=True, kw_only=True):
    """What a transaction logged, and its verdicts by round."""

    records: Sequence[bytes] = ()
    verdicts: Sequence[Verdict] = ()
    #: It was written somewhere else, so only an explicit recovery may act on it.
    copied: bool = False
    #: No claim was left once the records were found. Only for storage where one can arrive late.
    unclaimed: bool = False


class Archive(Struct, frozen=True, kw_only=True):
    """What to keep of a committed transaction: an entry, and the backups of some operations."""

    #: The transaction's id, a dot and its :attr:`rank`.
    name: str
    entry: bytes
    operations: Sequence[Operation]

    @property
    def rank(self) -> int:
        """Its place in the history."""
        return int(self.name.partition(".")[2])


class Leftover(Struct, frozen=True, kw_only=True):
    """Something that a transaction has left, other than its history."""

    id: str
    #: Versions that lost a conflict, as opposed to litter.
    kept: bool
    #: When it was left, in seconds since the epoch.
    time: float
    #: Litter that holds old versions of files, and so perhaps their only copy.
    backups: bool = False


class PrivateStateError(StorageError):
    """This user may see which transactions exist, but nothing of what they do."""

    #: Those that have not finished.
    pending: Sequence[str] = ()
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
