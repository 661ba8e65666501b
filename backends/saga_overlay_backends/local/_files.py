"""Reads the files of a local root, as they are."""

from __future__ import annotations

import contextlib
import stat
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import BinaryIO

from saga_overlay.backend import (
    MISSING,
    Entry,
    Keep,
    Kind,
    Readable,
    Skip,
    Tick,
    no_tick,
)
from saga_overlay_backends.local import _entries as entries
from saga_overlay_backends.local import _folding as folding
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local._root import Root
from saga_overlay_backends.local._system import Place
from saga_overlay_backends.local._tree import Explained, LinkInPathError, Tree, failure


class LocalFiles(Readable):
    """The part of the backend that knows no transaction."""

    def __init__(self, root: Root, *, read_only: bool) -> None:
        self._root = root
        self._local_root = Path(root.path)
        self._read_only = read_only
        self._fold: folding.Fold | None = None

    @property
    def location(self) -> str:
        return self._root.location

    @property
    def local_root(self) -> Path:
        return self._local_root

    @property
    def fold(self) -> folding.Fold | None:
        return self._fold

    def inspect(
        self,
        paths: Collection[str],
        *,
        digest: bool,
        known: Mapping[str, Entry] | None = None,
        tick: Tick = no_tick,
    ) -> dict[str, Entry]:
        found, lean = dict[str, Entry](), digest and self._read_only
        last: str | None = None
        directory: int | None = None
        absent = MISSING
        with self._tree() as tree:
            for path in paths:
                parent, _, name = path.rpartition("/")
                try:
                    if parent != last:
                        last, (directory, absent) = parent, _parent_of(tree, path, found)
                    if directory is not None and self._root.volume.remote:
                        system.refresh(Place(directory, name))
                    if directory is None:
                        found[path] = absent
                    elif lean and (entry := entries.digest_only(directory, name)):
                        found[path] = entry
                    else:
                        hint = known.get(path) if known else None
                        place = Place(directory, name)
                        found[path] = entries.describe(place, digest=digest, known=hint, tick=tick)
                except OSError as error:
                    raise failure("read", path, error) from error
                tick()
        return found

    def scan(self, prefix: str, skip: Skip | None = None) -> dict[str, Kind]:
        with self._tree() as tree:
            return tree.scan(prefix, skip)

    def open(self, path: str) -> BinaryIO | Kind:
        with Explained("read", path), self._tree() as tree:
            place = tree.reach(path)
            status = place.stat() if place else None
            if place is None or status is None:
                return Kind.MISSING
            if (kind := entries.kind_of(status.st_mode)) is not Kind.FILE:
                return kind
            try:
                return open(place.open(), "rb")
            except FileNotFoundError:
                return Kind.MISSING

    def fetch(self, paths: Collection[str], keep: Keep) -> dict[str, str]:
        found = {}
        with self._tree() as tree:
            for path in paths:
                with Explained("read", path):
                    place = tree.find(path)
                    if place and (status := place.stat()) and stat.S_ISREG(status.st_mode):
                        with (
                            contextlib.suppress(FileNotFoundError),
                            open(place.open(), "rb") as file,
                        ):
                            keep(path, file)
                            found[path] = ""
        return found

    def _guess_folding(self) -> None:
        with contextlib.suppress(OSError), Tree(self._root.descriptor()) as tree:
            self._fold = folding.guess(tree.root)

    def _tree(self) -> Tree:
        self._root.check()
        return Tree(self._root.descriptor())


def _parent_of(tree: Tree, path: str, found: Mapping[str, Entry]) -> tuple[int | None, Entry]:
    """The directory that holds a path. If there is none, the entry of all that would be in it."""
    if (above := found.get(path.rpartition("/")[0])) is not None and above.kind is Kind.MISSING:
        return None, above
    try:
        place = tree.reach(path)
    except LinkInPathError as error:
        return None, Entry(kind=Kind.MISSING, behind=error.link)
    return None if place is None else place.directory, MISSING
