"""Stages the reverse of committed transactions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.staged import StagedFile
from saga_overlay._history.history import History
from saga_overlay._history.past import Done, Past, Source, is_lost
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    name_paths,
)
from saga_overlay._model.paths import ancestors, with_ancestors
from saga_overlay._model.results import OnEvent, Phase
from saga_overlay._protocol.claims import Footprint
from saga_overlay._protocol.records import HistoryEntry
from saga_overlay._recovery import journals
from saga_overlay._recovery.recoverer import Recoverer
from saga_overlay._runtime.interrupts import io, look
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import LEAVES, MISSING, Action, Backend, Kind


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


def footprint_of(entries: Sequence[HistoryEntry]) -> Footprint:
    return Footprint(writes=[operation.path for e in entries for operation in e.operations])


async def stage_undo(
    changes: ChangeSet, backend: Backend, entries: Sequence[HistoryEntry], *, force: bool
) -> None:
    """Stage the reverse of entries, newest first, in an empty change set over ``backend``.

    The caller has claimed their paths.
    """
    monitor = changes.base.monitor.fork()

    def stage() -> None:
        commits = list(map(Done, entries))
        tick = monitor.counter(Phase.COMPARING, len({p for c in commits for p in c.traces}))
        past = Past(backend, commits, tick)
        for done in commits:
            past.step_over(done)
        _Undo(changes, past, monitor, force).stage(entries[-1].id)

    await io(stage, on_interrupt=monitor.stop, at=backend.location)


@dataclass
class _Undo:
    changes: ChangeSet
    past: Past
    monitor: Monitor
    force: bool

    def stage(self, id: str) -> None:
        past, changes, staged = self.past, self.changes, self.changes.staged
        self._forget_buried()
        emptied = self._emptied()
        in_the_way = [
            path
            for path, now in past.present.items()
            if now.kind is Kind.DIRECTORY
            and past.sources[path].entry.kind in LEAVES
            and (path not in emptied or path in self._parents)
        ]
        if not self.force and (changed := {*past.edited, *past.broken, *in_the_way}):
            detail = f"changed since {id}; undo the later changes first, or force it"
            raise ConflictError(ConflictReason.FAILED_EXPECTATION, changed, detail)
        if lost := [path for path, source in past.sources.items() if source.lost]:
            raise is_lost(lost)
        for path in in_the_way:
            changes.move_tree(path, changes.backend.scan(path), None)
        for path, now in past.present.items():
            was = past.sources[path].entry.kind
            if now.kind is not Kind.DIRECTORY:
                changes.reads.saw(path, now)
                changes.reads.expected.add(path)
            if now.kind is Kind.LINK or (now.kind is Kind.FILE and was not in LEAVES):
                staged.put(path, None)
            elif path in emptied:
                staged.move_directory(path, None)
        if self.force:
            self._clear_parents()
        replaced = set(in_the_way)
        for path in self.monitor.each(Phase.STAGING, past.latest, len(past.latest)):
            if replaced.isdisjoint(ancestors(path)):
                self._restore(path, path in emptied)

    def _forget_buried(self) -> None:
        """What goes back to below a file was put there outside the history, after that had gone."""
        sources = self.past.sources
        leaves = {path for path, source in sources.items() if source.entry.kind in LEAVES}
        for path, source in (
            sources.items() if self.changes.backend.capabilities.directories else ()
        ):
            if source.entry.kind is not Kind.MISSING and (over := leaves & {*ancestors(path)}):
                self.past.broken |= over
                sources[path] = Source(MISSING)

    def _restore(self, path: str, emptied: bool) -> None:
        staged, source, now = self.changes.staged, self.past.sources[path], self.past.present[path]
        was, stored = source.entry, None if source.backup else source.stored
        if was.link is not None:
            staged.symlink(path, was.link)
        elif was.kind is Kind.FILE:
            if stored not in (None, path):
                staged.put(path, StagedFile(stored, like=stored, needs_base=True, displaces=True))
            if stored is None or source.cut:
                version = self.past.version(path)
                assert version is not None
                part = self.changes.spooler.take(path, version.read())
                staged.write(path, part, mode=None if stored else was.mode, force=True)
            if stored == path and source.cut:
                staged.cut.add(path)
        elif was.kind is Kind.DIRECTORY and (emptied or now.kind is not Kind.DIRECTORY):
            # Not like itself, so that a directory which was made in its place is replaced.
            staged.make_directory(path, like="")
        if source.backup is not None:
            staged.revived[path] = source.backup
        last = self.past.latest[path].operations[-1]
        if last.after.kind is Kind.FILE and last.action is not Action.APPEND and not self.force:
            staged.left[path] = last.after

    def _emptied(self) -> set[str]:
        """The directories that they made, less those that hold something of someone else's now."""
        ours, needed = self.past.latest, set[str]()
        made = {
            path
            for path, trace in ours.items()
            if trace.operations[-1].after.kind is self.past.present[path].kind is Kind.DIRECTORY
        }
        for top in [path for path in made if made.isdisjoint(ancestors(path))]:
            for path, kind in self.changes.backend.scan(top).items():
                if path not in ours or (kind is Kind.DIRECTORY and path not in made):
                    needed.update(ancestors(path))
        return made - needed

    @functools.cached_property
    def _parents(self) -> set[str]:
        """The directories that will have something in them."""
        sources = self.past.sources
        kept = (path for path, source in sources.items() if source.entry.kind is not Kind.MISSING)
        return with_ancestors(path.rpartition("/")[0] for path in kept) - {""}

    def _clear_parents(self) -> None:
        """Delete the files and links that have taken the place of those."""
        others = sorted(self._parents - self.past.present.keys())
        for path, entry in self.changes.backend.inspect(others, digest=False).items():
            if entry.kind in LEAVES:
                self.changes.staged.put(path, None)
