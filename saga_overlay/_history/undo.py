"""Stages the reverse of a committed transaction."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import CHUNK, measure
from saga_overlay._changes.staged import Part, StagedFile
from saga_overlay._history.history import History
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    StorageError,
    name_paths,
)
from saga_overlay._model.paths import ancestors
from saga_overlay._model.results import OnEvent, Phase
from saga_overlay._protocol import history
from saga_overlay._protocol.claims import Footprint
from saga_overlay._protocol.history import Trace
from saga_overlay._protocol.log import BranchLog
from saga_overlay._protocol.records import Batch, HistoryEntry
from saga_overlay._recovery import journals
from saga_overlay._recovery.recoverer import Recoverer
from saga_overlay._runtime.interrupts import io, look
from saga_overlay.backend import LEAVES, Action, Entry, Kind, Tick


async def find_entry(
    id: str, store: Recoverer, everywhere: Sequence[Recoverer], on_event: OnEvent
) -> HistoryEntry | None:
    entries = History(store.backend)
    if entry := await look(lambda: entries.find(id), at=entries.backend.location):
        return entry
    # It may have died between its commit and its history.
    claimant = await look(lambda: journals.claimant(store.backend, id), at=store.backend.location)
    if claimant and any(not found.live for found in await store.watch([claimant], on_event)):
        await store.clear(id, [other for other in everywhere if other is not store])
    return await look(lambda: entries.find(id), at=entries.backend.location)


def check_undoable(id: str, entries: Sequence[HistoryEntry], *, alone: bool) -> None:
    """``entries`` are those of the stores at hand. With ``alone``, others may be missing."""
    if any(entry.steps for entry in entries):
        raise InvalidInputError(
            f"transaction {id} ran custom steps, which an undo cannot reverse; "
            "change its files back in a transaction of your own"
        )
    found = {entry.note.place for entry in entries}
    stores = entries[0].note.stores
    missing = [store for place, store in enumerate(stores) if place not in found]
    if missing and not alone:
        raise InvalidInputError(
            f"transaction {id} also changed {name_paths(missing)}; undo it in all its stores "
            "together, or with alone=True (--alone) in just those named. If they are all named, "
            "gc has removed a part of its history"
        )


def footprint_of(entry: HistoryEntry) -> Footprint:
    return Footprint(writes=[operation.path for operation in entry.operations])


async def stage_undo(changes: ChangeSet, entry: HistoryEntry) -> None:
    """Stage the reverse of an entry in an empty change set. The caller has claimed its paths."""
    undo = _Undo(changes, entry.id, BranchLog([Batch(operations=entry.operations)]))
    await io(undo.stage, on_interrupt=undo.monitor.stop, at=changes.backend.location)


class _Undo:
    def __init__(self, changes: ChangeSet, id: str, log: BranchLog) -> None:
        self._backend = changes.backend
        self._changes = changes
        self._spooler = changes.spooler
        self.monitor = changes.base.monitor.fork()
        self._id = id
        self._traces = list(history.traces(log))
        self._moves = history.plain_moves(log)

    def stage(self) -> None:
        traces, staged = self._traces, self._changes.staged
        tick = self.monitor.counter(Phase.COMPARING, len(traces))
        found = self._look(tick)
        emptied = self._emptied(found)
        if changed := [t.path for t in traces if not self._is_as_left(t, found[t.path], emptied)]:
            detail = f"changed since {self._id}; undo the later changes first"
            raise ConflictError(ConflictReason.FAILED_EXPECTATION, changed, detail)
        for trace in traces:
            now = found[trace.path]
            if now.kind is not Kind.DIRECTORY:
                self._changes.reads.saw(trace.path, now)
                self._changes.reads.expected.add(trace.path)
            if now.kind is Kind.LINK or (now.kind is Kind.FILE and trace.was not in LEAVES):
                staged.put(trace.path, None)
            elif trace.path in emptied:
                staged.move_directory(trace.path, None)
        for trace in self.monitor.each(Phase.STAGING, traces, len(traces)):
            path = trace.path
            if (moved := self._moves.get(path)) is not None:
                staged.put(path, StagedFile(moved, like=moved, needs_base=True, displaces=True))
            elif (target := trace.operations[0].before.link) is not None:
                staged.symlink(path, target)
            elif trace.was is Kind.FILE:
                # An append did not touch the mode, so a later change of it stays.
                mode = trace.operations[0].before.mode if trace.holder else None
                staged.write(path, self._original(trace), mode=mode, force=True)
                if trace.holder is None:
                    staged.cut.add(path)
            elif trace.was is Kind.DIRECTORY and (
                path in emptied or found[path].kind is not Kind.DIRECTORY
            ):
                # Not like itself, so that a directory which was made in its place is replaced.
                staged.make_directory(path, like="")
            if trace.holder is not None and moved is None:
                staged.revived[path] = self._id, trace.holder
            last = trace.operations[-1]
            if last.after.kind is Kind.FILE and last.action is not Action.APPEND:
                staged.left[path] = last.after

    def _look(self, tick: Tick) -> dict[str, Entry]:
        """A large file that was moved has no digest to be compared with, so it is not read."""
        arrivals = set(self._moves.values())
        unread = {
            trace.path
            for trace in self._traces
            if trace.path in arrivals and trace.operations[-1].after.sha256 is None
        }
        rest = [trace.path for trace in self._traces if trace.path not in unread]
        found = self._backend.inspect(rest, digest=True, tick=tick)
        return found | (self._backend.inspect(unread, digest=False, tick=tick) if unread else {})

    def _emptied(self, found: Mapping[str, Entry]) -> set[str]:
        """The directories that it made, less those that hold something of someone else's now."""
        made = {
            trace.path
            for trace in self._traces
            if trace.operations[-1].after.kind is found[trace.path].kind is Kind.DIRECTORY
        }
        ours, needed = {trace.path for trace in self._traces}, set[str]()
        for top in [path for path in made if made.isdisjoint(ancestors(path))]:
            for path in self._backend.scan(top):
                if path not in ours:
                    needed.update(ancestors(path))
        return made - needed

    def _is_as_left(self, trace: Trace, now: Entry, emptied: set[str]) -> bool:
        # What another program appended between two operations would go with the undo.
        if any(
            one.action is Action.APPEND and two.before.size != one.before.size + one.after.size
            for one, two in itertools.pairwise(trace.operations)
        ):
            return False
        last = trace.operations[-1]
        if last.after.kind not in LEAVES:
            in_the_way = trace.was in LEAVES and trace.path not in emptied
            return now.kind is Kind.MISSING or (now.kind is Kind.DIRECTORY and not in_the_way)
        if now.kind is not last.after.kind:
            return False
        if last.after.sha256 is None:
            # The backend compares its sample. Whatever else has changed goes back with it.
            return now.size == last.after.size
        if last.action is not Action.APPEND:
            same_mode = None in (now.mode, last.after.mode) or now.mode == last.after.mode
            bits = now.executable, last.after.executable
            same_bit = None in bits or bits.count(True) != 1
            return now.sha256 == last.after.sha256 and same_mode and same_bit
        # Only appends come before an append, so each tail has its place, and the base may too.
        spans = [(op.before.size, op.after) for op in trace.operations]
        if (base := trace.operations[0].before).sha256 is not None:
            spans.append((0, base))
        if now.size != last.before.size + last.after.size:
            return False
        if isinstance(file := self._backend.open(trace.path), Kind):
            return False
        with file:
            return all(
                measure(_span(file, start, piece.size)).sha256 == piece.sha256
                for start, piece in spans
            )

    def _original(self, trace: Trace) -> Part:
        return self._spooler.take(trace.path, self.monitor.watch(self._pieces(trace)))

    def _pieces(self, trace: Trace) -> Iterator[bytes]:
        holder, digest, size = trace.holder, hashlib.sha256(), 0
        backend = self._backend
        file = backend.open_backup(self._id, holder) if holder else backend.open(trace.path)
        if file is not None and not isinstance(file, Kind):
            with file:
                for piece in _span(file, 0, trace.size):
                    digest.update(piece)
                    size += len(piece)
                    yield piece
            wanted = trace.operations[0].before.sha256
            if size == trace.size and wanted in (None, digest.hexdigest()):
                return
        raise StorageError(
            f"the old version of {trace.path!r} is gone from the history of {self._id}, or is "
            "damaged; nothing was undone"
        )


def _span(file: BinaryIO, start: int, size: int) -> Iterator[bytes]:
    file.seek(start)
    while size and (piece := file.read(min(size, CHUNK))):
        size -= len(piece)
        yield piece
