"""A source that is a folder of this machine. Everything here blocks."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Final, final

from saga_overlay._changes.content import CHUNK, chunks
from saga_overlay._changes.refusals import not_a_file, too_many_files
from saga_overlay._model import limits
from saga_overlay._model.errors import SagaError, StorageError
from saga_overlay._model.links import is_link_target
from saga_overlay._model.paths import check_path, escaped
from saga_overlay._overlay.audience import Permissions, permissions_of
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._overlay.tree import Origin, Pieces, Reader, Tree, changed
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Kind

#: A path of at most this many characters is neither too long nor too deep.
SHORT: Final = min(limits.NAME_BYTES, 2 * limits.PATH_DEPTH - 1, limits.PATH_BYTES // 4)
#: The coarsest timestamps of any file system, in nanoseconds.
_GRAIN: Final = 2 * 10**9
_FLAGS: Final = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)


@final
class Folder(Reader):
    def __init__(self, root: Path, excludes: Excludes | None, monitor: Monitor) -> None:
        self.origin = Origin(str(root), root)
        self._began = time.time_ns()
        self._walk = functools.partial(walk, root, excludes, monitor)
        self.tree = self._walk()
        self._start = os.path.join(root, "")
        self._stamps: dict[str, tuple[int, int, int]] = {}
        #: The directory of the file that was read last, and its descriptor.
        self._entered: dict[str, int] = {}
        weakref.finalize(self, _close_all, self._entered)

    def check_unchanged(self) -> None:
        path = ""
        try:
            for path, stamp in self._stamps.items():
                status = os.lstat(self._start + path)
                if (status.st_ino, status.st_size, status.st_mtime_ns) != stamp:
                    raise changed(path)
            # Unlike its modification time, a directory's change time cannot be set back.
            latest = max(
                os.lstat(self._start + name).st_ctime_ns for name in ["", *self.tree.directories]
            )
        except OSError:
            raise changed(path) from None
        finally:
            _close_all(self._entered)
        if latest > self._began - _GRAIN:
            then, now = self.tree, self._walk()
            relinked = {path for path, _ in now.links.items() ^ then.links.items()}
            if other := {*now.files} ^ {*then.files} or relinked:
                raise changed(min(other))

    def read(self, path: str) -> tuple[int, bool, bytes | Pieces]:
        try:
            descriptor = self._open(path)
            try:
                before = os.fstat(descriptor)
                size, executable = before.st_size, bool(before.st_mode & stat.S_IXUSR)
                if not stat.S_ISREG(before.st_mode):
                    raise changed(path)
                self._stamps[path] = before.st_ino, size, before.st_mtime_ns
                if size < CHUNK and len(data := os.read(descriptor, size + 1)) == size:
                    return size, executable, data
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._failure(path, error) from error
        return size, executable, self._stream(path, before)

    def permissions(self, path: str) -> Permissions:
        try:
            return permissions_of(self._start + path)
        except OSError:
            raise changed(path) from None

    def close(self) -> None:
        _close_all(self._entered)

    def _open(self, path: str) -> int:
        """Name by name, so that a directory which has become a link does not lead elsewhere."""
        parent, _, name = path.rpartition("/")
        if parent not in self._entered:
            _close_all(self._entered)
            directory = os.open(self._start, _FLAGS | os.O_DIRECTORY)
            for inner in filter(None, parent.split("/")):
                try:
                    below = os.open(inner, _FLAGS | os.O_DIRECTORY, dir_fd=directory)
                finally:
                    os.close(directory)
                directory = below
            self._entered[parent] = directory
        return os.open(name, _FLAGS, dir_fd=self._entered[parent])

    def _stream(self, path: str, before: os.stat_result) -> Pieces:
        with self._explained(path), open(self._open(path), "rb", buffering=0) as file:
            if not os.path.samestat(before, os.fstat(file.fileno())):
                raise changed(path)
            yield from chunks(file)
            if os.fstat(file.fileno()).st_mtime_ns != before.st_mtime_ns:
                raise changed(path)

    @contextlib.contextmanager
    def _explained(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(path, error) from error

    def _failure(self, path: str, error: OSError) -> SagaError:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR):
            return changed(path)
        return StorageError(f"cannot read {self._start + path!r}: {error.strerror}; check it")


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


def walk(root: Path, excludes: Excludes | None, monitor: Monitor) -> Tree:
    tree, queue = Tree([], [], []), [""]
    while queue:
        directory = queue.pop()
        try:
            with os.scandir(os.path.join(root, directory)) as scan:
                for entry in scan:
                    monitor.check()
                    name = entry.name
                    path = f"{directory}/{name}" if directory else name
                    is_directory = entry.is_dir(follow_symlinks=False)
                    if excludes is not None and excludes.match(path, directory=is_directory):
                        tree.skipped.append(escaped(path))
                    elif is_directory:
                        tree.directories.append(check_path(path))
                        queue.append(path)
                    elif len(tree.files) + len(tree.links) == limits.FILES:
                        raise too_many_files()
                    elif not entry.is_file(follow_symlinks=False):
                        tree.links[check_path(path)] = _target_of(entry)
                    else:
                        # Checking every name would take a tenth of a plan's time.
                        plain = len(path) <= SHORT and name.isascii() and name[0] != "."
                        tree.files.append(path if plain else check_path(path))
        except OSError as error:
            raise StorageError(
                f"cannot read {str(root / directory)!r}: {error.strerror}; check it"
            ) from error
    for names in (tree.files, tree.directories, tree.skipped):
        names.sort()
    return tree


def _target_of(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        target = os.readlink(os.fsencode(entry.path)).decode(errors="surrogateescape")
        if is_link_target(target):
            return target
    raise not_a_file(entry.path, Kind.OTHER)
