"""One committed state of a store, for a reader who comes back to it over some time."""

from __future__ import annotations

import contextlib
import io
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import BinaryIO, Final, TypeVar

from msgspec.structs import replace

from saga_overlay._changes.base import Base
from saga_overlay._changes.content import measure
from saga_overlay._changes.wrapper import Wrapper
from saga_overlay._history.originals import from_start
from saga_overlay._model.errors import ConflictError, ConflictReason, StorageError, link_in_path
from saga_overlay._model.paths import ancestors
from saga_overlay.backend import LEAVES, MISSING, Entry, Kind, Readable, Skip, Tick, no_tick

_T = TypeVar("_T")

#: The smallest files are held in memory, up to these limits.
_BYTES: Final = 64 << 20
_FILES: Final = 5000
_ROUNDS: Final = 4


class Pin:
    """What two looks at all committed files agreed on. There was an instant when all that held."""

    def __init__(self, earlier: Pin | None = None) -> None:
        """Content is taken over from an ``earlier`` one, where the storage has the same version."""
        self.entries: dict[str, Entry] = earlier.entries if earlier else {}
        self.held: dict[str, bytes] = earlier.held if earlier else {}
        #: The paths on which the two looks differed.
        self.restless: set[str] = set()
        self.children = defaultdict[str, list[str]](list)

    def take(self, files: Readable) -> None:
        """Blocks, and may be run again."""
        later = _survey(files)
        for _ in range(_ROUNDS):
            kept = self.held.keys() - _differences(self.entries, later) - self.restless
            self.entries, self.held = later, {path: self.held[path] for path in kept}
            self._hold(files)
            self.restless = _differences(self.entries, later := _survey(files))
            # Not every storage has versions that tell two writes apart.
            for path, entry in files.inspect(self.held.keys(), digest=True).items():
                if entry.sha256 != measure(iter([self.held[path]])).sha256:
                    self.restless.add(path)
            if not self.restless:
                break
        self.entries = later | self.entries
        self.held = {path: data for path, data in self.held.items() if path not in self.restless}
        self.children.clear()
        for path in self.entries:
            self.children[path.rpartition("/")[0]].append(path)

    def _hold(self, files: Readable) -> None:
        def keep(path: str, file: BinaryIO) -> None:
            self.held[path] = file.read(self.entries[path].size + 1)

        sizes = sorted((e.size, path) for path, e in self.entries.items() if e.kind is Kind.FILE)
        room = _BYTES
        wanted = [
            p for size, p in sizes[:_FILES] if (room := room - size) >= 0 and p not in self.held
        ]
        try:
            files.fetch(wanted, keep)
        except StorageError:
            for path in wanted:
                with contextlib.suppress(StorageError):  # Whoever asks for this one is told.
                    files.fetch([path], keep)


class PinnedFiles(Wrapper):
    """A file that is not held is read from ``live``, and is a conflict if it has changed."""

    def __init__(self, pin: Pin, live: Readable) -> None:
        super().__init__(live)
        self._pin = pin

    def inspect(
        self,
        paths: Collection[str],
        *,
        digest: bool,
        known: Mapping[str, Entry] | None = None,
        tick: Tick = no_tick,
    ) -> dict[str, Entry]:
        found = {path: self._entry(path) for path in paths}
        for path, entry in found.items() if digest else ():
            if entry.kind is Kind.FILE and not isinstance(file := self.open(path), Kind):
                with file:
                    found[path] = replace(entry, sha256=measure(from_start(file)).sha256)
        return found

    def scan(self, prefix: str, skip: Skip | None = None) -> dict[str, Kind]:
        top = self._entry(prefix)
        if link := top.behind or (top.kind is Kind.LINK and prefix):
            raise link_in_path(link)
        if (stored := self._pin.entries.get(prefix)) and stored.kind is Kind.SKIPPED:
            return self._store.scan(prefix, skip)  # For its error.
        found, waiting = {}, [prefix]
        while waiting:
            for path in self._pin.children.get(waiting.pop(), ()):
                kind = self._pin.entries[path].kind
                found[path] = Kind.SKIPPED if skip and skip(path, kind) else kind
                waiting += [path] if found[path] is Kind.DIRECTORY else []
        return found

    def open(self, path: str) -> BinaryIO | Kind:
        if (entry := self._entry(path)).behind is not None:
            raise link_in_path(entry.behind)
        if entry.kind is not Kind.FILE:
            return entry.kind
        if path in self._pin.held:
            return io.BytesIO(self._pin.held[path])
        with contextlib.ExitStack() as opened:
            if not isinstance(file := self._store.open(path), Kind):
                opened.enter_context(file)
                now = self._store.inspect([path], digest=False)[path]
                if path not in self._pin.restless and _mark(now) == _mark(entry):
                    opened.pop_all()
                    return file
        detail = "it has changed since this turn first looked, and its earlier version was not kept"
        raise ConflictError(ConflictReason.DRIFT, [path], detail)

    def _entry(self, path: str) -> Entry:
        entries, fold = self._pin.entries, self.fold
        if path not in entries and fold is not None:
            path = next((name for name in entries if fold(name) == fold(path)), path)
        if not path or (path in entries and entries[path].kind is Kind.SKIPPED):
            return Entry(kind=Kind.DIRECTORY)
        links = (p for p in ancestors(path) if entries.get(p, MISSING).kind is Kind.LINK)
        return entries.get(path) or Entry(kind=Kind.MISSING, behind=next(links, None))


class PinnedBase(Base):
    def __init__(self, pin: Pin, live: Base) -> None:
        super().__init__(PinnedFiles(pin, live.backend), live.monitor)
        self._live = live

    async def look(
        self, paths: list[str], work: Callable[[], _T], stop: Callable[[], None] | None = None
    ) -> _T:
        return await self._live.look(paths, work, stop)


def _survey(files: Readable) -> dict[str, Entry]:
    def is_closed(path: str, kind: Kind) -> bool:
        root = files.local_root if kind is Kind.DIRECTORY else None
        # One that is not there has been moved by a transaction that has not committed.
        return bool(
            root and not os.access(root / path, os.R_OK | os.X_OK) and os.path.isdir(root / path)
        )

    listing = files.scan("", is_closed)
    found = files.inspect([path for path, kind in listing.items() if kind in LEAVES], digest=False)
    return {path: found.get(path) or Entry(kind=kind) for path, kind in listing.items()}


def _differences(one: Mapping[str, Entry], other: Mapping[str, Entry]) -> set[str]:
    return {p for p in {*one, *other} if _mark(one.get(p, MISSING)) != _mark(other.get(p, MISSING))}


def _mark(entry: Entry) -> object:
    return entry.kind, entry.size, entry.link, entry.version
