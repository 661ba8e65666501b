"""Walks back through the history, and knows where each earlier version is. It blocks.

The history has holes: commits that were not undoable, collected ones, and outside edits. So each
step checks that a path is as the commit left it, and a path that is not counts as a break.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

from msgspec.structs import replace as with_fields

from saga_overlay._changes.content import CHUNK, measure
from saga_overlay._changes.deltas import Version, is_executable
from saga_overlay._model.errors import ConflictError, ConflictReason, SagaError, StorageError
from saga_overlay._protocol import history
from saga_overlay._protocol.history import Trace
from saga_overlay._protocol.log import BranchLog
from saga_overlay._protocol.records import Batch, HistoryEntry
from saga_overlay.backend import LEAVES, Action, Backend, Entry, Kind, Operation, Tick, sample_of


class Done:
    """What one commit did, path by path."""

    def __init__(self, entry: HistoryEntry) -> None:
        log = BranchLog([Batch(operations=entry.operations)])
        self.id = entry.id
        self.traces = {trace.path: trace for trace in history.traces(log)}
        self.moves = history.plain_moves(log)


@dataclass(frozen=True, slots=True)
class Source:
    """What a path held. The content of a file is the start of a stored file, or of a backup."""

    entry: Entry
    stored: str | None = None
    #: The commit, and the operation, whose backup has the content and the metadata.
    backup: tuple[str, Operation] | None = None
    #: It is the stored file less some appends.
    cut: bool = False
    #: It rests on a file that has changed since. If it is ``lost``, nothing of it is left.
    edited: bool = False
    lost: bool = False


class Past:
    def __init__(
        self,
        backend: Backend,
        commits: Sequence[Done],
        tick: Tick,
        only: Collection[str] | None = None,
    ) -> None:
        """``commits`` are the latest ones, newest first.

        An undo follows all their paths, and whoever just looks names ``only`` some.
        """
        self._undoes = only is None
        self._backend = backend
        self._tick = tick
        #: The latest thing that was done to each path.
        self.latest = {p: trace for done in commits[::-1] for p, trace in done.traces.items()}
        paths = set(self.latest if only is None else only)
        for done in () if only is None else commits[::-1]:
            paths |= {target for origin, target in done.moves.items() if origin in paths}
        self.present = self._look(paths, commits)
        #: What each path held before the commits that have been stepped over.
        self.sources = {path: Source(entry, stored=path) for path, entry in self.present.items()}
        #: The paths that changed outside the history: since their latest commit, or before that.
        self.edited: set[str] = set()
        self.broken: set[str] = set()

    def step_over(self, done: Done) -> set[str]:
        """Go back to before a commit. Returns the paths that were not as it had left them."""
        after, before, changed = self.sources, {}, set()
        traces = [trace for path, trace in done.traces.items() if path in after]
        for trace in traces:
            self._tick(0)
            if not self.is_as_left(trace):
                changed.add(trace.path)
                (self.edited if trace is self.latest[trace.path] else self.broken).add(trace.path)
        for trace in traces:
            path, first = trace.path, trace.operations[0].before
            if (target := done.moves.get(path)) is not None and target in after:
                source = after[target]
                lost = source.lost or source.entry.kind is not Kind.FILE
                before[path] = replace(source, edited=source.edited or target in changed, lost=lost)
            elif target is not None:
                before[path] = Source(first, edited=True, lost=True)
            elif trace.holder is not None:
                before[path] = Source(first, backup=(done.id, trace.holder))
            elif trace.was is Kind.FILE:
                # An append did not touch the mode, so a later change of it stays.
                source = after[path]
                entry = with_fields(source.entry, size=first.size, sha256=first.sha256)
                lost = source.lost or (path in changed and not self.has_content(trace))
                before[path] = replace(source, entry=entry, cut=True, edited=lost, lost=lost)
            else:
                before[path] = Source(first)
        after |= before
        return changed

    def version(self, path: str) -> Version | None:
        source = self.sources[path]
        if source.lost:
            raise is_lost([path])
        if source.entry.kind not in LEAVES:
            return None
        return Version(source.entry, lambda: self._content(path, source))

    def is_as_left(self, trace: Trace) -> bool:
        now, last = self.sources[trace.path].entry, trace.operations[-1]
        # What another program appended between two operations would go with the undo.
        if any(
            one.action is Action.APPEND and two.before.size != one.before.size + one.after.size
            for one, two in itertools.pairwise(trace.operations)
        ):
            return False
        if last.after.kind not in LEAVES:
            return now.kind in (Kind.MISSING, Kind.DIRECTORY)
        if last.action is not Action.APPEND and last.after.sha256 is not None:
            bits = now.executable, last.after.executable
            if (None not in bits and bits.count(True) == 1) or (
                None not in (now.mode, last.after.mode) and now.mode != last.after.mode
            ):
                return False
        return now.size == trace.final_size and self.has_content(trace)

    def has_content(self, trace: Trace) -> bool:
        """Whether the path begins with what a commit left there."""
        source, last = self.sources[trace.path], trace.operations[-1]
        now, left = source.entry, last.after
        if source.lost or now.kind is not left.kind or now.size < trace.final_size:
            return False
        if last.action is Action.APPEND:
            return self._has_tails(trace)
        if now.kind is Kind.LINK or (now.size == left.size and now.sha256 and left.sha256):
            return now.sha256 == left.sha256
        if self._undoes and left.sha256 is None and trace is self.latest[trace.path]:
            return True  # The backend compares the sample, and need not download the file for it.
        with self._open(trace.path, source) as file:
            if left.sha256 is not None:
                return measure(_span(file, 0, left.size)).sha256 == left.sha256
            # A large file was moved. Whatever has changed beyond its sample goes back with it.
            sample = sample_of(left.size, lambda at, end: b"".join(_span(file, at, end - at)))
            return left.sample in (None, sample)

    def left_by(self, trace: Trace) -> Version:
        """The file or link that a commit left, if the path :meth:`has_content` of it."""
        source, last = self.sources[trace.path], trace.operations[-1]
        entry = last.after
        if last.action is Action.APPEND:
            entry = with_fields(source.entry, size=trace.final_size, sha256=None)
        elif is_executable(entry) is None:
            entry = with_fields(entry, executable=is_executable(source.entry))
        return Version(entry, lambda: self._content(trace.path, replace(source, entry=entry)))

    def _look(self, paths: set[str], commits: Sequence[Done]) -> dict[str, Entry]:
        """A large file that was moved has no digest to be compared with, so it is not read."""
        unread = {
            path
            for done in commits
            for path in done.moves.values()
            if path in paths and self.latest[path].operations[-1].after.sha256 is None
        }
        found = self._backend.inspect(sorted(paths - unread), digest=True, tick=self._tick)
        if unread:
            found |= self._backend.inspect(unread, digest=False, tick=self._tick)
        return found

    def _has_tails(self, trace: Trace) -> bool:
        """Only appends come before an append, so each tail has its place, and the base may too."""
        source = self.sources[trace.path]
        spans = [(operation.before.size, operation.after) for operation in trace.operations]
        if (base := trace.operations[0].before).sha256 is not None:
            spans.append((0, base))
        with self._open(trace.path, source) as file:
            return all(
                measure(_span(file, start, piece.size)).sha256 == piece.sha256
                for start, piece in spans
            )

    def _content(self, path: str, source: Source) -> Iterator[bytes]:
        digest, size = hashlib.sha256(), 0
        with self._open(path, source) as file:
            for piece in _span(file, 0, source.entry.size):
                self._tick(0)
                digest.update(piece)
                size += len(piece)
                yield piece
        if size != source.entry.size or source.entry.sha256 not in (None, digest.hexdigest()):
            raise _unreadable(path, source)

    def _open(self, path: str, source: Source) -> contextlib.closing[BinaryIO]:
        backend = self._backend
        file = (
            backend.open_backup(*source.backup)
            if source.backup
            else backend.open(source.stored or path)
        )
        if file is None or isinstance(file, Kind):
            raise _unreadable(path, source)
        return contextlib.closing(file)


def is_lost(paths: Collection[str]) -> ConflictError:
    detail = "it was replaced or deleted outside the history, which kept no copy of it"
    return ConflictError(ConflictReason.FAILED_EXPECTATION, paths, detail)


def _unreadable(path: str, source: Source) -> SagaError:
    if source.backup is None:
        return ConflictError(ConflictReason.DRIFT, [source.stored or path])
    return StorageError(
        f"the old version of {path!r} is gone from the history of {source.backup[0]}, or is "
        "damaged; nothing was undone"
    )


def _span(file: BinaryIO, start: int, size: int) -> Iterator[bytes]:
    file.seek(start)
    while size and (piece := file.read(min(size, CHUNK))):
        size -= len(piece)
        yield piece
