"""The records of a journal. What is read back is untrusted, and is checked like a user's input."""

import json
import zlib
from collections.abc import Sequence
from typing import Annotated, Final, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct

from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError, JournalError
from saga_overlay._model.links import is_link_target
from saga_overlay._model.paths import check_path, is_private_entry
from saga_overlay._model.results import Ended
from saga_overlay.backend import LEAVES, Action, Entry, Kind, Operation, link_entry

#: Format 2 adds links, moved files, private entries and rewinds. Format 1 reads as a part of it.
FORMAT: Final = 2
#: One call of the encoder holds every other thread up, the event loop's too.
_ENCODED_AT_ONCE: Final = 2000
_CHECKSUM: Final = b',"crc32":'

_Index: TypeAlias = Annotated[int, Meta(ge=0)]
#: Microseconds since the epoch.
_Time: TypeAlias = Annotated[int, Meta(ge=0, lt=10**17)]
_T = TypeVar("_T")


class _Versioned(Struct, frozen=True, kw_only=True):
    format: int = FORMAT


class Claim(_Versioned, frozen=True, kw_only=True):
    """Paths that a transaction reads and writes. Each stands for all that is below it too."""

    reads: list[str]
    writes: list[str]
    #: The transaction whose history it needs.
    undoes: str | None = None
    #: How many times the transaction had been resumed.
    turn: _Index = 0
    #: The claims from that turn up to this one's no longer count.
    drops: _Index | None = None
    #: Of a group: the ids of the transactions that commit in it.
    members: Sequence[Annotated[str, Meta(pattern=r"\A[0-9a-f]{24}\Z")]] = ()


class Batch(_Versioned, frozen=True, kw_only=True, tag="batch"):
    """File operations that are about to be published, in order."""

    operations: list[Operation]
    #: In a joined store: how many steps had begun, which places it among the lead's records.
    after: _Index = 0
    #: Private files and directories that nothing refers to once it has committed.
    obsolete: Sequence[str] = ()


class StepStarted(_Versioned, frozen=True, kw_only=True, tag="step"):
    """A custom step that is about to run. ``args`` is JSON text."""

    index: _Index
    name: str
    args: str
    #: It has a compensation. The step of ``commit_with`` never has.
    compensates: bool
    #: Its ``MODULE:NAME``, if it has one. This is only ever printed, in a repair command.
    address: str | None = None


class StepCompleted(_Versioned, frozen=True, kw_only=True, tag="completed"):
    """A step's action returned. ``result`` is JSON text."""

    index: _Index
    result: str


class StepCompensated(_Versioned, frozen=True, kw_only=True, tag="compensated"):
    """A step's compensation returned. Logged if possible: rollback does not depend on it."""

    index: _Index


class Note(_Versioned, frozen=True, kw_only=True, tag="note"):
    """Logged last by an undoable transaction, so that a recoverer can write its history too."""

    time: _Time
    #: Its place in the history: its time, or more if an earlier entry has as much.
    rank: _Time = 0
    label: str | None = None
    digest: str | None = None
    skipped: Sequence[str] = ()
    unchanged: _Index = 0
    undoes: str | None = None
    #: If it is a rewind: the later transactions that it undid with that one.
    also_undoes: Sequence[str] = ()
    #: The command made it, and drops it when it is old and enough others have followed.
    transient: bool = False
    #: If it changed several stores: all of them, and which of those this is.
    stores: Sequence[str] = ()
    place: _Index = 0
    #: It ran custom steps, which only the lead's journal shows.
    steps: bool = False


class Joined(_Versioned, frozen=True, kw_only=True, tag="joined"):
    """In the lead's journal, before another store publishes. The first one has place 1."""

    store: str
    #: Without it, an empty mount point would look like a store whose part has ended.
    store_id: str = msgspec.field(name="badge")


class Follows(_Versioned, frozen=True, kw_only=True, tag="follows"):
    """First in a joined store's journal. Its verdict ``ask`` is answered by the lead's."""

    lead: str
    place: Annotated[int, Meta(ge=1)]
    #: Every joined store, for the repair command. The record is logged again when there are more.
    others: tuple[str, ...] = ()


class Undone(_Versioned, frozen=True, kw_only=True, tag="undone"):
    """All but the first ``kept`` batches and steps are compensated, and are to be forgotten."""

    kept: _Index


class Detached(_Versioned, frozen=True, kw_only=True, tag="detached"):
    """The owner lets go, and leaves what the next one needs."""

    expires: _Time
    label: str | None = None
    undoable: bool = False
    overlay: tuple[str | None, tuple[str, ...], _Index] = (None, (), 0)
    #: The claims that this turn has won.
    won: Claim
    #: What the transaction has read, and the files in each directory that it has listed.
    seen: dict[str, Entry] = {}
    listed: dict[str, list[str]] = {}
    #: The versions of the files that it has read only parts of.
    versions: dict[str, str] = {}


class Resumed(_Versioned, frozen=True, kw_only=True, tag="resumed"):
    """Begins a turn. If its owner dies before the next detach, everything is rolled back."""

    expired: bool = False


class Rewound(_Versioned, frozen=True, kw_only=True, tag="rewound"):
    """Only format 1 has it: one turn is undone, and the transaction is as it was last detached."""


class Ending(_Versioned, frozen=True, kw_only=True):
    """What became of a transaction that had been detached."""

    id: str
    outcome: Ended


class HistoryEntry(_Versioned, frozen=True, kw_only=True):
    id: str
    note: Note
    #: It ran custom steps.
    steps: bool
    operations: list[Operation]
    #: Of all the text before this field, white space aside. The first release wrote none.
    crc32: int | None = None


_StepRecord: TypeAlias = StepStarted | StepCompleted | StepCompensated
Record: TypeAlias = (
    Batch | _StepRecord | Note | Joined | Follows | Undone | Detached | Resumed | Rewound
)

_VERSION = msgspec.json.Decoder(_Versioned)
_CLAIM = msgspec.json.Decoder(Claim)
_HISTORY = msgspec.json.Decoder(HistoryEntry)
_ENDING = msgspec.json.Decoder(Ending)
_RECORD: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)

# The kinds that each action goes from and to.
_SHAPES = {
    Action.CREATE: ((Kind.MISSING,), LEAVES),
    Action.REPLACE: (LEAVES, LEAVES),
    Action.APPEND: ((Kind.FILE,), (Kind.FILE,)),
    Action.DELETE: (LEAVES, (Kind.MISSING,)),
    Action.MKDIR: ((Kind.MISSING,), (Kind.DIRECTORY,)),
    Action.RMDIR: ((Kind.DIRECTORY,), (Kind.MISSING,)),
}


def encode(record: Record | Claim | HistoryEntry | Ending) -> bytes:
    """One line of JSON, without its line end."""
    operations = record.operations if isinstance(record, Batch | HistoryEntry) else ()
    if len(operations) <= _ENCODED_AT_ONCE:
        return msgspec.json.encode(record)
    # In a string, the quotes of this key would be escaped.
    bare = msgspec.json.encode(msgspec.structs.replace(record, operations=[]))
    head, key, tail = bare.partition(b'"operations":[')
    pieces = [head, key]
    for start in range(0, len(operations), _ENCODED_AT_ONCE):
        pieces += [msgspec.json.encode(operations[start : start + _ENCODED_AT_ONCE])[1:-1], b","]
    return b"".join([*pieces[:-1], tail])


def encode_history(entry: HistoryEntry) -> bytes:
    body = encode(entry).rpartition(_CHECKSUM)[0]
    return b"%s%s%d}" % (body, _CHECKSUM, zlib.crc32(body))


def decode_claim(data: bytes) -> Claim:
    claim = _decode(_CLAIM, data)
    if any(len(path) > limits.PATH_BYTES for path in (*claim.reads, *claim.writes)):
        raise JournalError("a claimed path is too long")
    return claim


def decode_records(lines: Sequence[bytes]) -> list[Record]:
    records = [_decode(_RECORD, line) for line in lines]
    slots: set[int] = set()
    steps = 0
    for record in records:
        if isinstance(record, Batch):
            for operation in record.operations:
                _check_operation(operation, slots, private=is_private_entry(operation.path))
            if not all(is_private_entry(path) and path.count("/") > 2 for path in record.obsolete):
                raise JournalError("it would have something deleted that is not its own")
        elif isinstance(record, Detached):
            _check_paths([*record.seen, *filter(None, record.listed)])
        elif not isinstance(record, _StepRecord):
            continue
        elif isinstance(record, StepStarted) and record.index == steps:
            steps += 1
        elif isinstance(record, StepStarted) or record.index >= steps:
            raise JournalError("its steps are out of order")
        if isinstance(record, StepStarted | StepCompleted):
            _check_json(record.args if isinstance(record, StepStarted) else record.result)
    return records


def decode_history(data: bytes) -> HistoryEntry:
    entry, slots = _decode(_HISTORY, data), set[int]()
    if entry.crc32 is not None:
        body = msgspec.json.format(data, indent=-1).rpartition(_CHECKSUM)[0]
        if zlib.crc32(body) != entry.crc32:
            raise JournalError("it does not match its checksum")
    for operation in entry.operations:
        _check_operation(operation, slots)
    return entry


def decode_ending(data: bytes) -> Ending:
    return _decode(_ENDING, data)


def _decode(decoder: msgspec.json.Decoder[_T], data: bytes) -> _T:
    try:
        found = _VERSION.decode(data).format
        if not 1 <= found <= FORMAT:
            raise JournalError(
                f"it has format {found}, and this release reads up to {FORMAT}",
                newer=found > FORMAT,
            )
        return decoder.decode(data)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise JournalError(f"a record is malformed: {error}") from None


def _check_paths(paths: Sequence[str]) -> None:
    try:
        for path in paths:
            if check_path(path) != path:
                raise JournalError(f"the path {path!r} is not in normal form")
    except InvalidInputError as error:
        raise JournalError(str(error)) from None


def _check_json(text: str) -> None:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        raise JournalError("a step's arguments or result are malformed") from None


def _check_operation(operation: Operation, slots: set[int], *, private: bool = False) -> None:
    path, before, after = operation.path, operation.before, operation.after
    moved = [entry.moved for entry in (before, after) if entry.moved is not None]
    _check_paths(moved if private else [path, *moved])
    hashed = [after] if operation.action is Action.APPEND or before.version else [before, after]
    sources, results = _SHAPES[operation.action]
    if (
        before.kind not in sources
        or after.kind not in results
        or any(e.kind is Kind.FILE and e.sha256 is None and e.moved is None for e in hashed)
        or not (_is_sound(before) and _is_sound(after))
        or not all(0 <= number < 1 << 63 for number in (before.size, after.size, operation.slot))
        or not all(0 <= (entry.mode or 0) <= 0o7777 for entry in (before, after))
        or operation.slot in slots
    ):
        raise JournalError(f"its entry for {path!r} makes no sense")
    slots.add(operation.slot)


def _is_sound(entry: Entry) -> bool:
    if entry.kind is not Kind.LINK:
        return entry.link is None and (entry.moved is None or entry.kind is Kind.FILE)
    target = entry.link
    return (
        target is not None
        and is_link_target(target)
        and (entry.sha256, entry.moved) == (link_entry(target).sha256, None)
    )
