"""The files as a change set shows them when a command begins."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import NamedTuple

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import directory_mode
from saga_overlay._changes.staged import StagedFile
from saga_overlay._model.paths import STATE_DIRECTORY, ancestors, is_valid, with_ancestors
from saga_overlay._private.records import Record
from saga_overlay._private.view import DraftView
from saga_overlay._runtime.monitor import Monitor
from saga_overlay._working_copy import scratch
from saga_overlay.backend import LEAVES, MISSING, Backend, Entry, Kind

_DIRECTORY = Entry(kind=Kind.DIRECTORY)


class Wanted(NamedTuple):
    """What a folder should have at a path. For ``MISSING`` that is a whiteout."""

    kind: Kind
    #: Equal ones stand for the same content and mode.
    source: object = None
    #: Unless it is the store's own file at this path.
    file: StagedFile | None = None
    link: str | None = None
    #: A directory's.
    mode: int | None = None


def store_of(changes: ChangeSet) -> Backend:
    files = changes.backend
    store = files.records.backend if isinstance(files, DraftView) else files
    assert isinstance(store, Backend)
    return store


class Scene:
    """It takes down what is staged as it is made. Its methods block."""

    def __init__(self, changes: ChangeSet, monitor: Monitor) -> None:
        self._changes, self._monitor, staged = changes, monitor, changes.staged
        self.store = store_of(changes)
        self._draft = changes.backend.records if isinstance(changes.backend, DraftView) else None
        self.files = dict(staged.files)
        named = {*staged.below(""), *staged.removed}
        self._kinds = {path: kind for path in named if (kind := staged.kind(path))}
        self._origins = staged.new_directories()
        self._removed = {*staged.removed}
        self._modes = {path: staged.directory_mode(path) for path in named}
        self._records: dict[str, Record] = {}
        #: What is beneath the staged changes, as far as it was looked at.
        self.stored: dict[str, Entry] = {}
        #: Parents come first.
        self.wanted: dict[str, Wanted] = {}
        #: The directories that hold something which a copy leaves out.
        self.spared: set[str] = set()

    def look_at_everything(self) -> None:
        """For a copy."""
        self._read_draft()
        with self.store.one_look():
            listing = self._changes.scan("", self._skip)
            if self.store.local_root is None:  # A key can be any text, such as "../a".
                listing = {path: kind for path, kind in listing.items() if is_valid(path)}
            leaves = [path for path, kind in listing.items() if kind in LEAVES]
            tick = self._monitor.tick
            plain = [path for path in leaves if path not in self._records]
            found = self.store.inspect(plain, digest=False, tick=tick)
            if drafted := [path for path in leaves if path in self._records]:
                found |= self._changes.backend.inspect(drafted, digest=False, tick=tick)
        directories = [path for path, kind in listing.items() if kind is Kind.DIRECTORY]
        directories += {path.rpartition("/")[0] for path in listing}
        self.stored = dict.fromkeys(self._kinds, MISSING)
        self.stored |= dict.fromkeys(with_ancestors(directories), _DIRECTORY) | found
        left_out = {path for path, kind in listing.items() if kind in (Kind.SKIPPED, Kind.OTHER)}
        left_out |= {path for path in plain if not self._can_copy(path, found[path])}
        self.spared = {parent for path in left_out for parent in ancestors(path)}
        self._want({*self.stored, *self._kinds} - (left_out - self._kinds.keys()), hiding=())

    def look_at_changes(self) -> None:
        """For an upper layer: only where it differs from the root."""
        self._read_draft()
        names = with_ancestors([*self._kinds, *self._records]) - {""}
        models = {name for file in self.files.values() if file for name in (file.base, file.like)}
        paths, tick = sorted(filter(None, names | models)), self._monitor.tick
        self.stored = lower = self.store.inspect(paths, digest=False, tick=tick)
        if self._draft is not None:
            self.stored = self._changes.backend.inspect(paths, digest=False, tick=tick)
        # Where the root has nothing, a whiteout would show up in listings.
        self._want(names, hiding={path for path in names if lower[path].kind is not Kind.MISSING})
        self.wanted[STATE_DIRECTORY] = Wanted(Kind.MISSING)

    def inspect(self, paths: Collection[str]) -> dict[str, Entry]:
        """What is beneath the staged changes now, with digests."""
        tick = self._monitor.tick
        return self._changes.backend.inspect(sorted(paths), digest=True, tick=tick) if paths else {}

    def source_of(self, file: StagedFile) -> object:
        return file, file.base and self._version(file.base)

    def drafted_at(self, path: str) -> int | None:
        """When a file was written to the draft, in microseconds, if that costs no request."""
        if self._draft is None or path in self.files or self.store.local_root is None:
            return None
        return self.store.modified(self._draft.folder.record(path))

    def is_on_disk(self, directory: str) -> bool:
        """Whether it stays, whatever becomes of the files in it."""
        is_plain = directory not in self._removed and directory not in self._records
        # Otherwise a link on the way, which is no longer in view, could lead to one.
        is_plain &= self.stored.get(directory, _DIRECTORY).kind is Kind.DIRECTORY
        return is_plain and directory_mode(self.store, directory) is not None

    def changed_since(self, paths: Collection[str], *, everything: bool) -> list[str]:
        """Unless it has looked at ``everything``, it can only tell of the draft's changes."""
        records = self._draft.at(paths) if self._draft else {}
        changed = [path for path in paths if records.get(path) != self._records.get(path)]
        if everything:
            now = self._changes.backend.inspect(paths, digest=False, tick=self._monitor.tick)
            changed += [p for p in paths if _stamp(now[p]) != _stamp(self.stored.get(p, MISSING))]
        return changed

    def _read_draft(self) -> None:
        if self._draft is not None:
            self._records = {record.path: record for record in self._draft.below("")}

    def _skip(self, path: str, kind: Kind) -> bool:
        self._monitor.check()
        if kind is not Kind.DIRECTORY or (root := self.store.local_root) is None:
            return False
        local = os.path.join(root, path)
        is_closed = not os.access(local, os.R_OK | os.X_OK) and os.path.isdir(local)
        return is_closed or scratch.is_area(path)

    def _can_copy(self, path: str, entry: Entry) -> bool:
        if entry.kind is not Kind.FILE or entry.mode is None or entry.mode & 0o444 == 0o444:
            return entry.kind is not Kind.OTHER
        return (root := self.store.local_root) is None or os.access(root / path, os.R_OK)

    def _want(self, names: Collection[str], hiding: Collection[str]) -> None:
        wanted = self.wanted = {"": Wanted(Kind.DIRECTORY, mode=directory_mode(self.store, ""))}
        for path in self._monitor.watch(sorted(filter(None, names))):
            parent = wanted.get(path.rpartition("/")[0])
            if parent is None or parent.kind is not Kind.DIRECTORY:
                continue
            entry = self.stored.get(path, MISSING)
            kind = self._kinds.get(path) or entry.kind
            if (file := self.files.get(path)) is not None:
                wanted[path] = Wanted(kind, self.source_of(file), file, file.link)
            elif kind is Kind.DIRECTORY:
                wanted[path] = Wanted(kind, mode=self._mode_of(path))
            elif kind in LEAVES:
                drafted = StagedFile(base=path) if path in self._records else None
                wanted[path] = Wanted(kind, self._version(path), drafted, entry.link)
            elif kind is Kind.MISSING and path in hiding:
                wanted[path] = Wanted(kind)

    def _mode_of(self, directory: str) -> int | None:
        like = self._origins.get(directory, directory)
        is_new = like != directory or self.stored.get(directory, MISSING).kind is not Kind.DIRECTORY
        mode = self._modes.get(directory) if is_new else None
        if (record := self._records.get(like)) and record.makes_directory is not None:
            like, mode = record.makes_directory, mode or record.directory_mode
        return mode or directory_mode(self.store, like)

    def _version(self, path: str) -> object:
        return _stamp(self.stored.get(path, MISSING)), self._records.get(path)


def _stamp(entry: Entry) -> object:
    """Its other fields depend on what a backend happens to remember."""
    return (entry.size, entry.version, entry.link) if entry.kind in LEAVES else entry.kind
