"""Reads what a commit did, and what there was before it. Everything here blocks."""

from __future__ import annotations

from saga_overlay._changes.deltas import Delta
from saga_overlay._changes.refusals import require_file
from saga_overlay._history.history import History
from saga_overlay._history.past import Done, Past
from saga_overlay._model.errors import ConflictError, ConflictReason
from saga_overlay.backend import LEAVES, Backend, Tick


def read_before(backend: Backend, path: str, id: str, tick: Tick) -> bytes:
    history = History(backend)
    commits = list(map(Done, entries := history.since(id)))
    past = Past(backend, commits, tick, only=[path])
    for done in commits:
        past.step_over(done)
    source = past.sources[path]
    is_sure = not (past.broken or source.edited)
    if is_sure and path not in commits[-1].traces:
        # Nothing tells whether an outside edit since the commit before came before this one.
        earlier = (Done(entry).traces.get(path) for entry in history.before(id))
        if trace := next(filter(None, earlier), None):
            is_sure = past.is_as_left(trace)
        else:
            # The history knows it only later, or not at all, so its time is all there is to go by.
            found = [done.traces[path].operations[0] for done in commits if path in done.traces]
            displacer = found[-1] if found else None
            if (displacer.before if displacer else past.present[path]).kind in LEAVES:
                time = backend.modified(path, displacer)
                is_sure = time is not None and time <= entries[-1].note.time
    if not is_sure:
        detail = f"it may have changed outside the history, so what it was before {id} is not known"
        raise ConflictError(ConflictReason.FAILED_EXPECTATION, [path], detail)
    require_file(path, source.entry.kind)
    version = past.version(path)
    assert version is not None
    return b"".join(version.read())


def deltas_of(backend: Backend, id: str, tick: Tick) -> list[Delta]:
    """The history keeps old versions, so the new ones are in the store or in later commits."""
    *later, own = commits = list(map(Done, History(backend).since(id)))
    past = Past(backend, commits, tick, only=own.traces)
    for done in later:
        past.step_over(done)
    left = [path for path, t in own.traces.items() if t.operations[-1].after.kind in LEAVES]
    if gone := [path for path in left if not past.has_content(own.traces[path])]:
        detail = f"what {id} wrote was changed outside the history, so it cannot be shown"
        raise ConflictError(ConflictReason.FAILED_EXPECTATION, gone, detail)
    new = {path: past.left_by(own.traces[path]) for path in left}
    past.step_over(own)
    deltas = (Delta(path, past.version(path), new.get(path)) for path in sorted(own.traces))
    return [delta for delta in deltas if delta.old or delta.new]
