"""Reaches the directories below a root by descriptor, never through a link."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable
from typing import Final, Self

from msgspec import Struct

from saga_overlay.backend import (
    PATH_DEPTH,
    STATE_DIRECTORY,
    ConflictError,
    ConflictReason,
    InvalidInputError,
    Kind,
    NotFoundError,
    StorageError,
    ancestors,
    is_reserved,
    is_within,
    link_in_path,
    one_level,
    with_ancestors,
)
from saga_overlay_backends.local._system import DIRECTORY, Place, generation_of, mount_of

_OPEN_AT_MOST: Final = 16
_FILE: Final = Kind.FILE

Identity = tuple[int, int]
#: With the inode's generation, since ext4 gives a freed number to the very next directory.
Pin = tuple[Identity, bytes]


def identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def failure(doing: str, path: str, error: OSError) -> StorageError:
    advice = {
        errno.ENOSPC: "free some space and try again",
        errno.EDQUOT: "free some space and try again",
        errno.EROFS: "choose a location that is not read-only",
        errno.EACCES: "check its permissions and those of its directory",
        errno.EPERM: "check its permissions and attributes",
        errno.EBUSY: "if it is a mount point, open the directory it comes from as the root",
    }.get(error.errno or 0, "check the storage and try again")
    return StorageError(f"cannot {doing} {path or '.'!r}: {error.strerror or error}; {advice}")


class LinkInPathError(NotADirectoryError):
    """A directory on the way is a link. Like a file, that has nothing in it."""

    def __init__(self, link: str) -> None:
        super().__init__(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        self.link = link


class Explained(Struct, gc=False):
    """Turns an ``OSError`` in its block into one that says what was being done, and to what."""

    doing: str
    path: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, LinkInPathError):
            raise link_in_path(error.link) from None
        if isinstance(error, OSError) and not isinstance(error, NotFoundError):
            raise failure(self.doing, self.path, error) from error


class Tree:
    """Owns a root descriptor and a few below it. Each stays valid until a few more are opened."""

    def __init__(self, root: int) -> None:
        self.root = root
        self._open: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])
        os.close(self.root)

    def place(self, path: str) -> Place:
        parent, _, name = path.rpartition("/")
        return Place(self.directory(parent) if parent else self.root, name)

    def find(self, path: str) -> Place | None:
        """``None`` if a parent is missing, or is a file or a link."""
        try:
            return self.place(path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def reach(self, path: str) -> Place | None:
        """As :meth:`find`, but a parent that is a link raises :class:`LinkInPathError`."""
        try:
            return self.place(path)
        except LinkInPathError:
            raise
        except (FileNotFoundError, NotADirectoryError):
            return None

    def nearest(self, path: str) -> int:
        """The nearest directory above a path that exists."""
        if not (parent := path.rpartition("/")[0]) or parent in self._open:
            return self.directory(parent)
        start, unopened = self._way_to(parent)
        found = self.directory(start)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for parent in unopened:
                found = self.directory(parent)
        return found

    def directory(self, path: str) -> int:
        if not path:
            return self.root
        descriptor = self._open.pop(path, None)
        if descriptor is None:
            descriptor = self._enter(path)
            if len(self._open) >= _OPEN_AT_MOST:
                os.close(self._open.pop(next(iter(self._open))))
        self._open[path] = descriptor
        return descriptor

    def scan(self, prefix: str, skip: Callable[[str, Kind], bool] | None) -> dict[str, Kind]:
        found: dict[str, Kind] = {}
        queue, takes_all_files = [prefix], skip is None or skip is one_level
        while queue:
            directory = queue.pop()
            if directory.count("/") >= PATH_DEPTH:
                raise InvalidInputError(
                    f"{directory[:100]!r}... is more than {PATH_DEPTH} levels deep; move it away"
                )
            try:
                with os.scandir(self.directory(directory)) as scan:
                    entries = [(entry.name, _kind_of_entry(entry)) for entry in scan]
            except (FileNotFoundError, NotADirectoryError) as error:
                if isinstance(error, LinkInPathError) and directory == prefix:
                    raise link_in_path(error.link) from None
                continue
            except OSError as error:
                raise failure("list", directory, error) from error
            for name, kind in entries:
                path = f"{directory}/{name}" if directory else name
                if kind is _FILE and takes_all_files and name[0] != ".":
                    found[path] = kind  # Most are like this, and a search lists them all.
                    continue
                if is_reserved(name) or (skip is not None and skip(path, kind)):
                    kind = Kind.SKIPPED
                found[path] = kind
                if kind is Kind.DIRECTORY:
                    queue.append(path)
        found.pop(STATE_DIRECTORY, None)
        return found

    def _way_to(self, path: str) -> tuple[str, list[str]]:
        """The nearest open directory at or above a path, and those from there down to the path."""
        unopened = []
        while path and path not in self._open:
            unopened.append(path)
            path = path.rpartition("/")[0]
        return path, unopened[::-1]

    def _enter(self, path: str) -> int:
        place = self.place(path)
        try:
            return place.open(DIRECTORY)
        except OSError as error:
            status = place.stat() if error.errno in (errno.ELOOP, errno.ENOTDIR) else None
            if status is not None and stat.S_ISLNK(status.st_mode):
                raise LinkInPathError(path) from None
            raise


class PinnedTree(Tree):
    """Holds a transaction to the directories that it first saw, whatever happens to their names."""

    def __init__(self, root: int) -> None:
        super().__init__(root)
        self.pins: dict[str, Pin] = {}
        #: For a rollback: go after a directory that was renamed, rather than report it.
        self.following = False
        self._elsewhere: dict[Pin, str] | None = None

    def directory(self, path: str) -> int:
        descriptor = super().directory(path)
        if self.following and path and os.fstat(descriptor).st_nlink == 0:
            self.unpin(path)
            return super().directory(path)
        return descriptor

    def unpin(self, path: str) -> None:
        """This directory is removed, and so has none below it."""
        self.pins.pop(path, None)
        for inner in [inner for inner in self._open if is_within(inner, path)]:
            os.close(self._open.pop(inner))

    def moved(self, paths: Iterable[str]) -> list[str]:
        """The pinned directories, at or above these paths, whose names now lead somewhere else."""
        if not self.pins or not (pinned := sorted(self.pins.keys() & with_ancestors(paths))):
            return []
        with Tree(os.dup(self.root)) as fresh:
            return [path for path in pinned if _identify(fresh, path) != self.pins[path]]

    def crossing(self, path: str) -> InvalidInputError:
        """The error for a path that no rename from the state directory can reach."""
        own = os.fstat(self.root).st_dev, mount_of(self.root)
        with Tree(os.dup(self.root)) as fresh:
            mounts = [
                parent
                for parent in (path, *ancestors(path))
                if (found := _identify(fresh, parent))
                and (found[0][0], mount_of(fresh.directory(parent))) != own
            ]
        mount = mounts[-1] if mounts else path.rpartition("/")[0]
        return InvalidInputError(
            f"{path!r} is on another mount than the root; open {mount!r} as the root instead"
        )

    def _enter(self, path: str) -> int:
        pinned = self.pins.get(path)
        try:
            descriptor = super()._enter(path)
        except (FileNotFoundError, NotADirectoryError):
            if pinned is None:
                raise
            return self._lost(path, pinned)
        try:
            found = _pin(descriptor)
            if found[0][0] != os.fstat(self.root).st_dev and not self.following:
                raise self.crossing(path)
        except BaseException:
            os.close(descriptor)
            raise
        if self.pins.setdefault(path, found) == found:
            return descriptor
        os.close(descriptor)
        return self._lost(path, self.pins[path])

    def _lost(self, path: str, pinned: Pin) -> int:
        if self.following:
            with Tree(os.dup(self.root)) as fresh:
                if self._elsewhere is None:
                    self._elsewhere = {
                        found: other
                        for other, kind in fresh.scan("", None).items()
                        if kind is Kind.DIRECTORY and (found := _identify(fresh, other))
                    }
                other = self._elsewhere.get(pinned)
                if other is not None and _identify(fresh, other) == pinned:
                    return os.dup(fresh.directory(other))
        raise ConflictError(ConflictReason.PARENT_CHANGED, [path])


def _pin(descriptor: int) -> Pin:
    return identity(os.fstat(descriptor)), generation_of(descriptor)


def _identify(tree: Tree, path: str) -> Pin | None:
    try:
        return _pin(tree.directory(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _kind_of_entry(entry: os.DirEntry[str]) -> Kind:
    if entry.is_file(follow_symlinks=False):
        return _FILE
    if entry.is_dir(follow_symlinks=False):
        return Kind.DIRECTORY
    return Kind.LINK if entry.is_symlink() else Kind.OTHER
