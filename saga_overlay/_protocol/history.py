"""The entry that an undoable transaction leaves in the history, and what undoing it takes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Final, Literal

from saga_overlay._model.paths import is_private
from saga_overlay._model.results import Change, Commit, Ended
from saga_overlay._protocol import records
from saga_overlay._protocol.log import BranchLog
from saga_overlay._protocol.records import Ending, HistoryEntry
from saga_overlay.backend import Action, Archive, Kind, Operation

_EPOCH: Final = datetime.fromtimestamp(0, UTC)
_LAST_TIME: Final = 10**17 - 1
_NAME = re.compile(r"([0-9a-f]{24})\.([0-9]{1,17})")
_KINDS: Final[dict[Action, Literal["add", "modify", "append", "delete"]]] = {
    Action.CREATE: "add",
    Action.REPLACE: "modify",
    Action.APPEND: "append",
    Action.DELETE: "delete",
}


@dataclass(frozen=True)
class Trace:
    """All that one transaction did to one path, oldest first."""

    operations: Sequence[Operation]

    @property
    def path(self) -> str:
        return self.operations[0].path

    @property
    def was(self) -> Kind:
        return self.operations[0].before.kind

    @property
    def size(self) -> int:
        """That of the original file."""
        return self.operations[0].before.size

    @property
    def final_size(self) -> int:
        last = self.operations[-1]
        return last.after.size + (last.before.size if last.action is Action.APPEND else 0)

    @property
    def holder(self) -> Operation | None:
        """The operation whose backup is the original, or after an append begins with it.

        ``None`` if there was nothing, or if the path itself still begins with it.
        """
        if self.was is Kind.MISSING:
            return None
        return next((op for op in self.operations if op.action is not Action.APPEND), None)


def plain_moves(log: BranchLog) -> dict[str, str]:
    """Where each file ended that was only moved. It needs no backup, as an undo moves it back."""
    #: By each move: the places, among the target's operations, at which it arrived.
    arrivals: dict[tuple[str, str], list[int]] = {}
    for path, operations in log.by_path.items():
        for place, operation in enumerate(operations):
            if (source := operation.after.moved) is not None:
                arrivals.setdefault((source, path), []).append(place)
    #: The path and place of each operation that took a file away, and of the one that received it.
    hops: dict[tuple[str, int], tuple[str, int]] = {}
    for path in {source for source, _ in arrivals} & log.by_path.keys():
        for place, operation in enumerate(log.by_path[path]):
            if (target := operation.before.moved) and (places := arrivals.get((path, target))):
                hops[path, place] = target, places.pop(0)
    moves = {}
    for origin in [path for path, place in hops if place == 0]:
        path, place = origin, -1
        while hop := hops.pop((path, place + 1), None):
            path, place = hop
        if place == len(log.by_path[path]) - 1:
            moves[origin] = path
    return moves


def traces(log: BranchLog) -> Iterator[Trace]:
    return map(Trace, log.by_path.values())


def archive_of(id: str, log: BranchLog) -> Archive | None:
    """What to keep of a committed transaction, if it asked for that. No private entry is kept."""
    if log.note is None:
        return None
    steps = bool(log.steps) or log.note.steps
    entry = HistoryEntry(id=id, note=log.note, steps=steps, operations=log.public())
    moves = plain_moves(log)
    return Archive(
        name=f"{id}.{log.note.rank or log.note.time}",
        entry=records.encode_history(entry),
        # The entry itself has the target of a link.
        operations=[
            holder
            for trace in traces(log)
            if (holder := trace.holder)
            and trace.was is not Kind.LINK
            and trace.path not in moves
            and not is_private(trace.path)
        ],
    )


def rank_after(latest: int, now: int) -> int:
    """A logical clock: it follows the wall clock, but never goes back with it."""
    return min(max(now, latest + 1), _LAST_TIME)


def parse_name(name: str) -> tuple[int, str] | None:
    """An entry's rank, and its transaction."""
    found = _NAME.fullmatch(name)
    return (int(found[2]), found[1]) if found else None


def ending_of(id: str, log: BranchLog, *, committed: bool) -> bytes | None:
    """What to keep of a transaction that had been detached, for a late ``resume`` to report."""
    if not log.detachments:
        return None
    expired = log.resumed is not None and log.resumed.expired
    outcome: Ended = "committed" if committed else "expired" if expired else "rolled-back"
    return records.encode(Ending(id=id, outcome=outcome))


def time_of(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


def commits_of(entries: Iterable[HistoryEntry]) -> Iterator[Commit]:
    """Both are newest first. An undo that has been undone itself no longer counts."""
    undone: dict[str | None, str] = {}
    for entry in entries:
        if (undone_by := undone.get(entry.id)) is None:
            for id in (entry.note.undoes, *entry.note.also_undoes):
                undone.setdefault(id, entry.id)
        yield _commit_of(entry, undone_by)


def _commit_of(entry: HistoryEntry, undone_by: str | None) -> Commit:
    note = entry.note
    return Commit(
        id=entry.id,
        label=note.label,
        time=time_of(note.time),
        changes=changes_of(entry.operations),
        digest=note.digest,
        skipped=tuple(note.skipped),
        unchanged=note.unchanged,
        undoes=note.undoes,
        undone_by=undone_by,
        other_stores=tuple(store for n, store in enumerate(note.stores) if n != note.place),
    )


def changes_of(operations: Iterable[Operation]) -> tuple[Change, ...]:
    return tuple(
        _change(op) for op in operations if op.action in _KINDS and not is_private(op.path)
    )


def _change(operation: Operation) -> Change:
    before, after = operation.before, operation.after
    appended = operation.action is Action.APPEND
    return Change(
        path=operation.path,
        kind=_KINDS[operation.action],
        size=None if after.kind is Kind.MISSING else after.size + appended * before.size,
        sha256=None if appended else after.sha256,
        base_sha256=before.sha256,
        link=after.link,
    )
