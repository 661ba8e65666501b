"""The names in a source, and the contract that each kind of source meets."""

from __future__ import annotations

import abc
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TypeAlias

from saga_overlay._changes.refusals import too_many_files
from saga_overlay._model import limits
from saga_overlay._model.errors import IntegrityError, InvalidInputError
from saga_overlay._model.links import is_link_target
from saga_overlay._model.paths import ancestors, check_path, escaped
from saga_overlay._overlay.audience import Permissions
from saga_overlay._overlay.excludes import Excludes
from saga_overlay.backend import LEAVES, Kind

Pieces: TypeAlias = Generator[bytes, None, None]


@dataclass(frozen=True, slots=True)
class Tree:
    """The names in a source, sorted."""

    files: list[str]
    directories: list[str]
    skipped: list[str]
    #: Each with its target.
    links: dict[str, str] = field(default_factory=dict)

    def empty_directories(self) -> list[str]:
        filled = {name.rpartition("/")[0] for name in (*self.files, *self.directories, *self.links)}
        return [path for path in self.directories if path not in filled]


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a source is, so that it can be kept out of its own way."""

    #: Without credentials.
    name: str
    place: PurePath | None = None
    is_file: bool = False


class Reader(abc.ABC):
    """An open source. Every method blocks."""

    origin: Origin
    tree: Tree
    #: As it was given, if the source is an archive.
    zip_encoding: str | None = None
    #: If the source is a commit of a git repository: its id.
    commit: str | None = None

    @abc.abstractmethod
    def read(self, path: str) -> tuple[int, bool | None, bytes | Pieces]:
        """A file's size, its executable bit if it has a mode, and its content, whole if small."""

    def permissions(self, path: str) -> Permissions | None:
        """Those of a file or a directory, if it has any."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of what it holds open."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise unless all that was read is of one moment. A private copy always is."""


class Names:
    """Builds the tree that a folder would have from a flat list of entries, in any order."""

    def __init__(self, source: str, excludes: Excludes) -> None:
        self._source = source
        self._excludes = excludes
        self._files: set[str] = set()
        self._links: dict[str, str] = {}
        self._directories: set[str] = set()
        self._skipped: set[str] = set()

    def add(self, name: str, kind: Kind, target: str = "") -> str | None:
        """Return the entry's path, unless it is skipped or is the top directory."""
        parts = [part for part in name.split("/") if part and part != "."]
        if name.startswith("/") or ".." in parts:
            raise self.refuse(name, "leads out of the source")
        if len(parts) > limits.PATH_DEPTH or len(name) > limits.PATH_BYTES:
            raise self.refuse(name, "is too long a path")
        if not (path := "/".join(parts)):
            if kind is Kind.DIRECTORY:
                return None
            raise self.refuse(name, "has no name")
        for parent in reversed([*ancestors(path)][:-1]):
            if not self._enter(parent):
                return None
        if kind is Kind.DIRECTORY:
            return path if self._enter(path) else None
        if self._excludes.match(path, directory=False):
            self._skipped.add(path)
            return None
        if kind not in LEAVES:
            raise self.refuse(name, "is a FIFO, a device or a link that cannot be read as such")
        if kind is Kind.LINK and not is_link_target(target):
            raise self.refuse(name, "is a link whose target is empty, too long or not UTF-8")
        if path in self._files:
            raise self.refuse(path, "is there twice")
        if path in self._directories:
            raise self.refuse(path, "is both a file and a directory")
        if len(self._files) == limits.FILES:
            raise too_many_files()
        self._files.add(check_path(path))
        if kind is Kind.LINK:
            self._links[path] = target
        return path

    def tree(self) -> Tree:
        return Tree(
            sorted(self._files - self._links.keys()),
            sorted(self._directories),
            sorted(map(escaped, self._skipped)),
            dict(sorted(self._links.items())),
        )

    def refuse(self, name: str, why: str) -> InvalidInputError:
        return InvalidInputError(
            f"the entry {name[:200]!r} of {self._source!r} {why}; make the source again without it"
        )

    def _enter(self, path: str) -> bool:
        if path in self._directories:
            return True
        if self._excludes.match(path, directory=True):
            self._skipped.add(path)
            return False
        if path in self._files:
            kind = "link" if path in self._links else "file"
            raise self.refuse(path, f"is both a {kind} and a directory")
        if len(self._directories) == limits.FILES:
            raise too_many_files()
        self._directories.add(check_path(path))
        return True


def changed(path: str) -> IntegrityError:
    return IntegrityError(f"{path!r} changed in the source while it was read; try again")
