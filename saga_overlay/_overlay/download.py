"""Copies the files of a backend into a spool. Everything here blocks."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeAlias, final

from saga_overlay._changes.content import CHUNK, chunks, measure, open_local
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    NotFoundError,
    StorageError,
)
from saga_overlay._model.paths import STATE_DIRECTORY, escaped
from saga_overlay._model.results import Phase
from saga_overlay._overlay.audience import Permissions, permissions_of
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._overlay.spool import Spool
from saga_overlay._overlay.tree import Names, Tree, changed
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Backend, Entry, Kind

#: Gives the local directories in which copies of the files may be found.
Mirrors: TypeAlias = Callable[[], Sequence[Path]]


@final
class Download:
    """Call :meth:`once`, or have a snapshot fill it and then call :meth:`finish`."""

    def __init__(
        self, backend: Backend, spool: Spool, excludes: Excludes, monitor: Monitor, mirrors: Mirrors
    ) -> None:
        self._mirrors = mirrors
        self._backend = backend
        self._spool = spool
        self._excludes = excludes
        self._monitor = monitor
        self._listing: dict[str, Kind] = {}
        self._links: dict[str, str] = {}
        self._before: dict[str, Entry] = {}
        self._stamps: Mapping[str, object] = {}

    def once(self) -> Spool:
        """For files that no transaction writes, and that nobody should be changing."""
        try:
            with self._backend.one_look():
                self.capture()
        except ConflictError as error:
            raise changed(error.paths[0]) from None
        # Each file is whole, but together they could be of two versions of the source.
        with self._backend.one_look():
            before = self._before
            files = self._tree(self._backend.scan("", self._excludes.skip)).files
            after = self._backend.inspect(before, digest=False, tick=self._monitor.tick)
        moved = {path for path, entry in after.items() if entry.version != before[path].version}
        if moved := moved or {*before} ^ {*files} or {*before} ^ {*self._stamps}:
            raise changed(min(moved))
        return self.finish()

    def capture(self) -> Collection[str]:
        backend, monitor, lock = self._backend, self._monitor, threading.Lock()

        def keep(path: str, file: BinaryIO) -> None:
            with lock:
                self._spool.add(path, monitor.watch(chunks(file)))
                tick()

        listing = backend.scan("", self._excludes.skip)
        if links := [path for path, kind in listing.items() if kind is Kind.LINK]:
            for path, entry in backend.inspect(links, digest=False).items():
                if entry.kind not in (Kind.LINK, Kind.OTHER):
                    raise ConflictError(ConflictReason.DRIFT, [path])
                self._links[path] = entry.link or ""
        tree = self._tree(listing)
        self._before = backend.inspect(tree.files, digest=False, tick=monitor.tick)
        tick = monitor.counter(Phase.SCANNING, len(tree.files))
        # If the capture fails half way, no stamp may stand for content that has been replaced.
        earlier, self._stamps = self._stamps, {}
        if self._spool.size > 4 * sum(entry.size for entry in self._before.values()) + CHUNK:
            self._spool.clear()  # Most of it is versions that have been replaced since.
            earlier = {}
        indexed = backend.indexed("", self._excludes.skip)
        if indexed and (mirrors := self._mirrors()):
            earlier = dict(earlier)
            for path, (stamp, entry) in indexed.items():
                if earlier.get(path) != stamp:
                    copied = any(self._copy(path, mirror / path, entry) for mirror in mirrors)
                    earlier[path] = stamp if copied else None
        self._stamps = backend.capture("", earlier, keep, self._excludes.skip)
        self._listing = {path: kind for path, kind in listing.items() if kind is not Kind.FILE}
        self._listing |= dict.fromkeys(self._stamps, Kind.FILE)
        self._spool.modes = self._permissions(self._tree(self._listing), indexed is not None)
        return self._stamps.keys()

    def changed(self, ignore: Collection[str]) -> Sequence[str]:
        return self._backend.changed("", self._stamps, ignore, self._excludes.skip)

    def read(self, path: str) -> Iterator[bytes]:
        return self._spool.read(path)[2]

    def restore(self, path: str, was: Entry, content: Iterator[bytes]) -> None:
        self._stamps = {}
        self._listing.pop(path, None)
        if was.kind is not Kind.MISSING:
            self._listing[path] = was.kind
        if was.link is not None:
            self._links[path] = was.link
        if was.kind is Kind.FILE:
            self._spool.add(path, self._monitor.watch(content))
        if was.executable is not None:
            self._spool.modes.pop(path, None)
            self._spool.modes |= _as_modes({path: was})
        elif was.mode is not None and self._spool.modes.get(path, (0,))[0] & 0o7777 != was.mode:
            # The journal does not say which group the mode was for.
            self._spool.modes[path] = was.mode if was.mode & 0o004 else was.mode & 0o700, None
        elif was.kind is Kind.DIRECTORY and self._spool.modes:
            self._spool.modes.setdefault(path, (0o700, None))  # Some journals lack its mode.

    def finish(self) -> Spool:
        self._spool.tree = self._tree(self._listing)
        return self._spool

    def _copy(self, path: str, twin: Path, entry: Entry) -> bool:
        """Take a local file in place of a download, if it turns out to have the same content."""
        with contextlib.suppress(OSError, InvalidInputError, NotFoundError, StorageError):
            if twin.lstat().st_size == entry.size:
                with open_local(str(twin), follow=False) as file:
                    self._spool.add(path, self._monitor.watch(chunks(file)))
                return measure(self._spool.read(path)[2]).sha256 == entry.sha256
        return False

    def _permissions(self, tree: Tree, has_bits: bool) -> dict[str, Permissions]:
        if (root := self._backend.local_root) is not None:
            found = {}
            for path in self._monitor.watch([*tree.files, *tree.directories]):
                try:
                    found[path] = permissions_of(str(root / path))
                except OSError:  # It has just gone, which the snapshot will notice.
                    found[path] = 0o600, None
            return found
        if has_bits:
            return _as_modes(self._backend.inspect(tree.files, digest=False))
        if not any(entry.mode is not None for entry in self._before.values()):
            return {}
        entries = self._backend.inspect(
            [*tree.files, *tree.directories], digest=False, tick=self._monitor.tick
        )
        return {path: (e.mode, None) for path, e in entries.items() if e.mode is not None}

    def _tree(self, listing: Mapping[str, Kind]) -> Tree:
        excludes, skipped = self._excludes, []
        names = Names(self._spool.origin.name, excludes)
        if self._backend.local_root and (self._backend.local_root / STATE_DIRECTORY).exists():
            skipped.append(STATE_DIRECTORY)
        for path, kind in listing.items():
            if kind is not Kind.SKIPPED:
                names.add(path, kind, self._links.get(path, ""))
            elif excludes.match(path, directory=True) or excludes.match(path, directory=False):
                skipped.append(escaped(path))
            else:
                # Passing over a key such as "a//b" would have prune delete its counterpart.
                raise names.refuse(path, "is not a valid path")
        tree = names.tree()
        return Tree(tree.files, tree.directories, sorted(skipped), tree.links)


def _as_modes(entries: Mapping[str, Entry]) -> dict[str, Permissions]:
    """An object that is unmarked says nothing against the bit that its copy has."""
    bits = {path: e.executable for path, e in entries.items() if isinstance(e.executable, bool)}
    return {path: (0o755 if bit else 0o644, None) for path, bit in bits.items()}
