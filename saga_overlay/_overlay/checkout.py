"""The files of a git commit as they are in a work tree. Everything here blocks.

Git may convert a file on its way in and out: its line ends, its encoding, or by a filter. Several
contents can then be the same blob, so a file on disk that git takes for the blob is the base.
"""

import io
from collections.abc import Callable, Collection, Iterator
from typing import BinaryIO, Final, final

from msgspec.structs import replace

from saga_overlay._changes.content import measure
from saga_overlay._overlay.git import GitTree, run_git
from saga_overlay._overlay.planning import Baseline
from saga_overlay.backend import Entry, Kind, Tick

#: So many of the longest paths fit on any system's command line.
_AT_ONCE: Final = 100


@final
class Checkout:
    def __init__(self, tree: GitTree, disk: Baseline) -> None:
        self.fold = disk.fold
        self._tree = tree
        self._disk = disk
        #: The files that are on disk as the commit has them.
        self._clean: set[str] = set()

    def inspect(self, paths: Collection[str], *, digest: bool, tick: Tick) -> dict[str, Entry]:
        found = self._tree.inspect(paths, digest=digest, tick=tick)
        blobs = [path for path, entry in found.items() if entry.kind is Kind.FILE and entry.sha256]
        on_disk = self._disk.inspect(blobs, digest=True, tick=lambda _=0: tick(0))
        self._clean |= {path for path in blobs if on_disk[path].sha256 == found[path].sha256}
        others = [path for path in blobs if on_disk[path].sha256 not in (None, found[path].sha256)]
        for start in range(0, len(others), _AT_ONCE):
            same = self._hashing_to_their_blobs(others[start : start + _AT_ONCE])
            # Again, since git may have read another version than the one that was hashed here.
            again = self._disk.inspect(same, digest=True, tick=lambda _=0: tick(0))
            self._clean |= {path for path in same if again[path].sha256 == on_disk[path].sha256}
        for path in blobs:
            base = on_disk[path] if path in self._clean else measure(self._checked_out(path))
            found[path] = replace(found[path], size=base.size, sha256=base.sha256)
            tick(0)
        return found

    def scan(self, prefix: str, skip: Callable[[str, Kind], bool]) -> dict[str, Kind]:
        return self._tree.scan(prefix, skip)

    def open(self, path: str) -> BinaryIO | Kind:
        """For small files only."""
        if path in self._clean:
            return self._disk.open(path)
        return io.BytesIO(b"".join(self._checked_out(path)))

    def _hashing_to_their_blobs(self, paths: list[str]) -> list[str]:
        with run_git(self._tree.root, "hash-object", "--", *paths) as git:
            ids = b"".join(git.output()).decode().split()
        return [path for path, id in zip(paths, ids, strict=True) if id == self._tree.blob(path)]

    def _checked_out(self, path: str) -> Iterator[bytes]:
        with run_git(self._tree.root, "cat-file", "--filters", self._tree.name(path)) as git:
            yield from git.output()
