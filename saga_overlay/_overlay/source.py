"""Reads an overlay from a folder. Everything here blocks."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from saga_overlay._engine.content import chunks, open_local
from saga_overlay._engine.monitor import Monitor
from saga_overlay._engine.workspace import not_a_file, too_many_files
from saga_overlay._model import limits
from saga_overlay._model.errors import (
    IntegrityError,
    InvalidInputError,
    NotFoundError,
    StorageError,
    redact,
)
from saga_overlay._model.paths import PathArg, check_path, join
from saga_overlay._model.results import Phase
from saga_overlay._overlay.excludes import Excludes
from saga_overlay.backend import Kind


@dataclass(frozen=True, slots=True)
class SourceFile:
    path: str
    sha256: str
    executable: bool


@dataclass(frozen=True, slots=True)
class Tree:
    """The names in a folder, sorted."""

    files: list[str]
    directories: list[str]
    skipped: list[str]


@dataclass(frozen=True, slots=True)
class Overlay:
    """A folder as it was when it was hashed."""

    root: Path
    tree: Tree
    files: list[SourceFile]
    digest: str
    excludes: Excludes

    def content(self, file: SourceFile) -> Iterator[bytes]:
        """The bytes that were hashed, or an error before the last of them is accepted."""
        digest = hashlib.sha256()
        try:
            with open_local(os.path.join(self.root, file.path), follow=False) as reader:
                for chunk in chunks(reader):
                    digest.update(chunk)
                    yield chunk
        except (NotFoundError, InvalidInputError):
            raise _changed(file.path) from None
        if digest.hexdigest() != file.sha256:
            raise _changed(file.path)


def read_overlay(
    source: PathArg, excludes: Excludes, monitor: Monitor, expect_digest: str | None = None
) -> Overlay:
    root = _folder(source)
    tree = walk(root, excludes, monitor)
    whole, files = hashlib.sha256(), []
    for path in monitor.each(Phase.SCANNING, tree.files, len(tree.files)):
        with open_local(os.path.join(root, path), follow=False) as reader:
            before, name = os.fstat(reader.fileno()), path.encode()
            whole.update(len(name).to_bytes(8) + name + before.st_size.to_bytes(8))
            own, size = hashlib.sha256(), 0
            for chunk in monitor.watch(chunks(reader)):
                whole.update(chunk)
                own.update(chunk)
                size += len(chunk)
            if (size, os.fstat(reader.fileno()).st_mtime_ns) != (
                before.st_size,
                before.st_mtime_ns,
            ):
                raise _changed(path)
        files.append(SourceFile(path, own.hexdigest(), bool(before.st_mode & stat.S_IXUSR)))
    digest = whole.hexdigest()
    if expect_digest not in (None, digest):
        raise IntegrityError(
            f"{str(root)!r} has the digest {digest}, not {expect_digest}; review it again"
        )
    return Overlay(root, tree, files, digest, excludes)


def walk(root: Path, excludes: Excludes | None, monitor: Monitor) -> Tree:
    tree, queue = Tree([], [], []), [""]
    while queue:
        directory = queue.pop()
        try:
            with os.scandir(root / directory) as scan:
                for entry in monitor.watch(scan):
                    path = join(directory, entry.name)
                    is_directory = entry.is_dir(follow_symlinks=False)
                    if excludes is not None and excludes.match(path, directory=is_directory):
                        tree.skipped.append(path)
                    elif is_directory:
                        tree.directories.append(check_path(path))
                        queue.append(path)
                    elif not entry.is_file(follow_symlinks=False):
                        raise not_a_file(entry.path, Kind.OTHER)
                    elif len(tree.files) == limits.FILES:
                        raise too_many_files()
                    else:
                        tree.files.append(check_path(path))
        except OSError as error:
            raise StorageError(
                f"cannot read {str(root / directory)!r}: {error.strerror}; check it"
            ) from error
    for names in (tree.files, tree.directories, tree.skipped):
        names.sort()
    return tree


def _folder(source: PathArg) -> Path:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if not isinstance(name, str) or not name or "\0" in name:
        raise InvalidInputError("the source must be the path of a folder")
    root = Path(os.path.realpath(os.path.expanduser(name)))
    if not root.exists():
        raise NotFoundError(f"the source {redact(name)!r} does not exist; check the path")
    if not root.is_dir():
        raise InvalidInputError(f"the source {name!r} is not a folder; name the one that holds it")
    return root


def _changed(path: str) -> IntegrityError:
    return IntegrityError(f"{path!r} changed in the source while it was read; try again")
