"""An overlay: the files of a source as they were when they were hashed. Everything here blocks."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath

from msgspec import Struct

from saga_overlay._changes.deltas import is_executable
from saga_overlay._model.errors import IntegrityError, name_paths
from saga_overlay._model.links import LinkPolicy
from saga_overlay._model.paths import ancestors, loosely
from saga_overlay._model.results import Phase
from saga_overlay._overlay.audience import EVERYONE, Audience, may_enter, may_read
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._overlay.tree import Origin, Reader, Tree, changed
from saga_overlay._runtime.monitor import Monitor, logger
from saga_overlay.backend import Entry


class SourceFile(Struct, frozen=True, gc=False):
    path: str
    sha256: str
    size: int
    #: ``None`` if the source has no modes.
    executable: bool | None
    #: It is a symbolic link to this.
    link: str | None = None
    #: It stands for a link, and is a copy of this file of the source.
    original: str | None = None

    def matches(self, entry: Entry) -> bool:
        return entry.sha256 == self.sha256 and (
            self.executable is None or is_executable(entry) in (None, self.executable)
        )


@dataclass(frozen=True, slots=True)
class Overlay:
    reader: Reader
    tree: Tree
    #: Links are among them once ``links.apply_policy`` has let them in.
    files: list[SourceFile]
    digest: str
    excludes: Excludes
    links: LinkPolicy = "auto"
    #: Who can reach each directory that was asked about. The top one keeps nobody out.
    _reach: dict[str, Audience] = field(default_factory=lambda: {"": EVERYONE})

    @property
    def origin(self) -> Origin:
        return self.reader.origin

    def content(self, file: SourceFile) -> Iterator[bytes]:
        """The bytes that were hashed, or an error before the last of them is accepted."""
        digest, (size, _, content) = hashlib.sha256(), self.reader.read(file.original or file.path)
        if size != file.size:
            raise changed(file.path)
        for chunk in [content] if isinstance(content, bytes) else content:
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != file.sha256:
            raise changed(file.path)

    def audience(self, path: str) -> Audience:
        """Who may read this file or directory of the source."""
        own = self.reader.permissions(path)
        return (may_read(*own) if own else EVERYONE).within(self._reaching(path))

    def readers_of(self, file: SourceFile) -> Audience:
        if file.original is None:
            return self.audience(file.path)
        return self.audience(file.original).within(self._reaching(file.path))

    def _reaching(self, path: str) -> Audience:
        if (parent := path.rpartition("/")[0]) not in self._reach:
            own = self.reader.permissions(parent)
            self._reach[parent] = (may_enter(*own) if own else EVERYONE).within(
                self._reaching(parent)
            )
        return self._reach[parent]

    def takes_in(self, directory: PurePath) -> bool:
        """Whether files that are put in this directory would become part of the source."""
        return self.takes_in_file(directory / "x")

    def takes_in_file(self, file: PurePath) -> bool:
        if self.origin.place is None or not file.is_relative_to(self.origin.place):
            return False
        inner = file.relative_to(self.origin.place).as_posix()
        paths = [path for path in (inner, *ancestors(inner)) if path]
        return not any(self.excludes.match(path, directory=path != inner) for path in paths)


def read_overlay(reader: Reader, excludes: Excludes, monitor: Monitor) -> Overlay:
    files, digest = hash_files(reader, monitor)
    return Overlay(reader, reader.tree, files, digest, excludes)


def vet(overlay: Overlay, expect_digest: str | None) -> None:
    if expect_digest not in (None, overlay.digest):
        raise IntegrityError(
            f"{overlay.origin.name!r} has the digest {overlay.digest}, not {expect_digest}; "
            "review it again"
        )
    _warn_of_twins(overlay.tree)


def heading(path: str, size: int) -> bytes:
    """What goes into a digest before an entry's content."""
    name = path.encode()
    return len(name).to_bytes(8) + name + size.to_bytes(8)


def hash_files(reader: Reader, monitor: Monitor) -> tuple[list[SourceFile], str]:
    whole, files, paths = hashlib.sha256(), [], reader.tree.files
    tick = monitor.counter(Phase.SCANNING, len(paths))
    for path in paths:
        size, executable, content = reader.read(path)
        whole.update(heading(path, size))
        if isinstance(content, bytes):
            whole.update(content)
            own = hashlib.sha256(content)
        else:
            own, left = hashlib.sha256(), size
            for chunk in monitor.watch(content):
                whole.update(chunk)
                own.update(chunk)
                left -= len(chunk)
            if left:
                raise changed(path)
        files.append(SourceFile(path, own.hexdigest(), size, executable))
        tick()
    reader.check_unchanged()
    return files, whole.hexdigest()


def _warn_of_twins(tree: Tree) -> None:
    paths = [*tree.directories, *tree.files, *tree.links]
    # Folded all at once, which is several times faster. No name holds a NUL.
    if len(set(loosely("\0".join(paths)).split("\0"))) >= len(paths):
        return
    seen: dict[str, str] = {}
    twins: dict[str, None] = {}
    for path in paths:
        if (first := seen.setdefault(loosely(path), path)) != path:
            twins |= {first: None, path: None}
    if twins:
        logger.warning(
            "%s differ only in letter case or Unicode form, and collide on macOS and Windows; "
            "rename them",
            name_paths(list(twins)),
        )
