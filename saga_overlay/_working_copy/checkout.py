"""A folder that holds copies of a store's files, and what has been done to them. It blocks."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import Joined, chunks, measure, open_local
from saga_overlay._changes.refusals import require_file
from saga_overlay._changes.staged import Part, StagedFile
from saga_overlay._model.errors import InvalidInputError, SagaError, StorageError
from saga_overlay._model.paths import STATE_DIRECTORY, ancestors, check_path, is_within, join
from saga_overlay._overlay.folder import walk
from saga_overlay._runtime.monitor import Monitor
from saga_overlay._working_copy import scratch
from saga_overlay.backend import MISSING, Entry, Kind

_ROOT: Final = "root"
#: The coarsest timestamps of any file system, in nanoseconds.
GRAIN: Final = 2 * 10**9
#: The most that one system call copies, so that a stop is noticed.
_AT_ONCE: Final = 64 << 20
#: A larger file counts as binary.
TEXT_BYTES: Final = 16 << 20


class Item(NamedTuple):
    """A file, link or directory in the folder. One that was not copied has only its kind."""

    kind: Kind
    mode: int | None = None
    inode: int | None = None
    size: int = 0
    sha256: str | None = None
    link: str | None = None


class Written(NamedTuple):
    """A file to stage. The options are those of :meth:`Staged.write`."""

    part: Part
    #: The copied file that it is a later version of, under this name or another.
    origin: str | None
    mode: int | None
    executable: bool | None
    force: bool


class Difference(NamedTuple):
    now: dict[str, Item]
    written: dict[str, Written]
    #: The directories that were renamed, by their new path.
    renamed: dict[str, str]
    #: For the directories that should not get the usual mode, if they are new.
    modes: dict[str, int]


class Checkout:
    """The folder stands for the directory that holds ``top``, so a name beside that has a place."""

    def __init__(
        self, changes: ChangeSet, monitor: Monitor, folder: Path, top: str, root: str = _ROOT
    ) -> None:
        """``root`` is what the store's root is called in the folder."""
        self._changes = changes
        self._monitor = monitor
        self._folder = folder
        self._top = top
        self._root = root
        self._parent = top.rpartition("/")[0]
        #: What was there before the folder was handed over.
        self.given: dict[str, Item] = {}
        #: Gives what to stage for the content of a text file.
        self.translate: Callable[[bytes], bytes] | None = None
        with self.explained():
            # The umask cannot be read without setting it.
            (probe := folder / STATE_DIRECTORY).mkdir()
            self.plain_directory = probe.stat().st_mode & 0o777
            self._plain_file = self.plain_directory & 0o666
            probe.rmdir()

    def local(self, path: str) -> Path:
        if not self._top:
            return self._folder / self._root / path
        return self._folder / path[len(self._parent) :].lstrip("/")

    def add_directory(self, path: str, mode: int | None) -> None:
        with self.explained():
            (local := self.local(path)).mkdir()
            if mode is not None:
                local.chmod(mode & 0o777 | 0o700)
            status = local.stat()
        self.given[path] = Item(Kind.DIRECTORY, status.st_mode & 0o777, status.st_ino)

    def add_links(self, links: Mapping[str, str]) -> None:
        """After all else, so that nothing is written through one."""
        for path, target in self._monitor.watch(links.items()):
            with self.explained():
                os.symlink(target.encode(), self.local(check_path(path)))
            self.given[path] = Item(Kind.LINK, link=target)

    def add_file(self, path: str, file: StagedFile, mode: int | None) -> Entry:
        """Copy a file whose stored metadata has ``mode``. Returns what its base was seen to be."""
        opened = Kind.MISSING if file.base is None else self._changes.backend.open(file.base)
        if isinstance(opened, Kind) and (opened is not Kind.MISSING or not file.chain):
            require_file(path, opened)
        digest, seen = hashlib.sha256(), MISSING
        base = io.BytesIO() if isinstance(opened, Kind) else opened

        def pour(source: BinaryIO, copy: BinaryIO) -> None:
            for chunk in self._monitor.watch(chunks(source)):
                digest.update(chunk)
                with self.explained():
                    copy.write(chunk)
                    copy.flush()

        with base, contextlib.ExitStack() as stack:
            with self.explained():
                copy = stack.enter_context(open(self.local(path), "xb"))
            pour(base, copy)
            if base is opened:
                seen = Entry(kind=Kind.FILE, size=copy.tell(), sha256=digest.hexdigest())
            if file.chain:
                parts = Joined(path, io.BytesIO(), 0, file.parts(), self._changes.spooler.open_slot)
                pour(stack.enter_context(io.BufferedReader(parts)), copy)
            else:
                self._keep_times(base, copy)
            os.fchmod(copy.fileno(), self._mode_to_be(file, mode) & 0o777 | 0o400)
            self.given[path] = _file(os.fstat(copy.fileno()))._replace(sha256=digest.hexdigest())
        return seen

    def clone(self, original: str, local: str) -> os.stat_result | None:
        """The quick way to copy a file of this machine, unread. ``None`` if it cannot be.

        That takes a kernel that will do it, and times that vouch for the content: until some time
        has passed, another write could leave them as they are.
        """
        if sys.platform == "linux":
            source, copy, done = -1, -1, 0
            try:
                source = os.open(original, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                old = os.fstat(source)
                if not stat.S_ISREG(old.st_mode) or time.time_ns() - old.st_ctime_ns <= GRAIN:
                    return None
                mode = old.st_mode & 0o777 | 0o400
                copy = os.open(local, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
                while done < old.st_size and (more := _copy_some(source, copy)):
                    done += more
                    self._monitor.check()
                if done == old.st_size:
                    os.utime(copy, ns=(old.st_atime_ns, old.st_mtime_ns))
                    if mode & ~self.plain_directory:
                        os.fchmod(copy, mode)
                    return os.fstat(copy)
            except OSError:
                pass  # The other way says what is wrong, if anything is.
            finally:
                for descriptor in (source, copy):
                    if descriptor != -1:
                        os.close(descriptor)
            if copy != -1:
                os.unlink(local)
        return None

    def add_open(self, local: str, file: BinaryIO, mode: int | None) -> tuple[os.stat_result, str]:
        """Copy a stored file that is open already. Returns the copy's status and digest."""
        digest = hashlib.sha256()
        with self.explained(), open(local, "xb") as copy:
            for chunk in self._monitor.watch(chunks(file)):
                digest.update(chunk)
                copy.write(chunk)
            copy.flush()
            self._keep_times(file, copy)
            os.fchmod(copy.fileno(), (mode or self._plain_file) & 0o777 | 0o400)
            return os.fstat(copy.fileno()), digest.hexdigest()

    def difference(self) -> Difference:
        """Takes in the content of each file that is not as it was given."""
        now = self._survey()
        origins, renamed = self._renames(now)
        # An existing directory's mode cannot be staged. Files keep out those whom it has shut out.
        shut = {}
        for path, item in now.items():
            if item.kind is Kind.DIRECTORY and path not in renamed:
                old = self.given.get(path, item._replace(mode=None))
                was = old.mode if old.kind is Kind.DIRECTORY and old.mode else self.plain_directory
                shut[path] = (was & ~(item.mode or 0) & 0o011) * 7
        return self._compare(now, origins, renamed, {p: bits for p, bits in shut.items() if bits})

    def difference_from(self, now: dict[str, Item]) -> Difference:
        """The same, for a caller that knows which paths to look at, and has set :attr:`given`."""
        return self._compare(now, *self._renames(now), shut={})

    def check_intact(self) -> None:
        if not scratch.is_intact(self._folder):
            raise StorageError(
                f"the copy of {self._top or '.'!r} was deleted from the temporary directory; "
                "set TMPDIR to a directory that nothing cleans meanwhile"
            )

    def _keep_times(self, original: BinaryIO, copy: BinaryIO) -> None:
        if self._changes.backend.local_root is not None:
            times = os.fstat(original.fileno())
            os.utime(copy.fileno(), ns=(times.st_atime_ns, times.st_mtime_ns))

    def _renames(self, now: dict[str, Item]) -> tuple[dict[str, str], dict[str, str]]:
        """Where the files, and the directories, that have a new path were given."""
        given = self.given
        moved = {
            item.inode: path
            for path, item in given.items()
            if item.inode is not None and (path not in now or now[path].inode != item.inode)
        }
        renamed, origins = {}, {}
        for path, item in now.items():
            source = moved.get(item.inode or -1)
            if source is None or not self._is_renamed(path, item, given[source]):
                continue
            if item.kind is Kind.FILE:
                origins[path] = source
            elif source not in now and path not in given:
                renamed[path] = source
        # A directory is also known by the files that have moved with it.
        for path, source in origins.items():
            for new, old in zip(ancestors(path), ancestors(source), strict=False):
                if new in given or new in renamed or old in now or old not in given:
                    break
                if new in now and now[new].mode == given[old].mode:
                    renamed[new] = old
        return origins, renamed

    def _compare(
        self,
        now: dict[str, Item],
        origins: dict[str, str],
        renamed: dict[str, str],
        shut: dict[str, int],
    ) -> Difference:
        written, modes, displaced = {}, {}, {*origins, *origins.values()}
        for path, item in self._monitor.watch(now.items()):
            mode = item.mode or 0
            if item.kind is Kind.FILE:
                for parent in ancestors(path) if shut else ():
                    mode &= ~shut.get(parent, 0)
                item = item._replace(mode=mode)
                if path in displaced or not self._is_unchanged(path, item):
                    written[path] = self._take(path, item, origins.get(path, path))
            elif item.kind is Kind.DIRECTORY:
                old = self.given.get(renamed.get(path, path))
                was = old.mode if old and old.kind is Kind.DIRECTORY else None
                is_closed = self.plain_directory & ~mode & 0o077
                if is_closed or mode | 0o700 != (was or self.plain_directory):
                    modes[path] = mode | 0o700
        self.check_intact()
        return Difference(now, written, renamed, modes)

    def _survey(self) -> dict[str, Item]:
        tree, found = walk(self._folder, None, self._monitor), {}
        for name in self._monitor.watch([*tree.directories, *tree.files]):
            status = os.lstat(self._folder / name)
            found[self._path_of(name)] = (
                Item(Kind.DIRECTORY, status.st_mode & 0o777, status.st_ino)
                if stat.S_ISDIR(status.st_mode)
                else _file(status)
            )
        for name, target in tree.links.items():
            found[self._path_of(name)] = Item(Kind.LINK, link=target)
        return found

    def _path_of(self, name: str) -> str:
        if self._top:
            return check_path(join(self._parent, name))
        if not is_within(name, self._root):
            raise InvalidInputError(f"{name!r} was written outside the store's root; put it inside")
        return name[len(self._root) + 1 :]

    def _is_renamed(self, path: str, item: Item, old: Item) -> bool:
        """An inode's number can be used again, so it must have more in common than that."""
        if (item.kind, item.mode) != (old.kind, old.mode):
            return False
        if item.kind is Kind.DIRECTORY:
            return item.mode != self.plain_directory
        return item.mode != self._plain_file or self._has_content(path, item, old)

    def _is_unchanged(self, path: str, item: Item) -> bool:
        old = self.given.get(path)
        return old is not None and old.mode == item.mode and self._has_content(path, item, old)

    def _has_content(self, path: str, item: Item, old: Item) -> bool:
        """By its bytes, since a quick edit can leave size and times as they were."""
        if old.sha256 is None or item.size != old.size:
            return False
        with open_local(str(self.local(path)), follow=False) as file:
            return measure(self._monitor.watch(chunks(file))).sha256 == old.sha256

    def _take(self, path: str, item: Item, origin: str) -> Written:
        mode = item.mode or 0
        if not mode & stat.S_IRUSR:
            raise InvalidInputError(f"the mode of {path!r} must let the owner read; change it")
        with open_local(str(self.local(path)), follow=False) as file:
            content = chunks(file)
            if self.translate is not None and item.size <= TEXT_BYTES:
                data = b"".join(content)
                content = chunks(io.BytesIO(data if b"\0" in data else self.translate(data)))
            part = self._changes.spooler.take(path, self._monitor.watch(content))
        old = self.given.get(origin)
        if old is None or old.sha256 is None:
            # One with the usual mode gets what the storage gives a new file, or has for this one.
            usual = mode in (self._plain_file, self.plain_directory)
            executable = True if mode == self.plain_directory else None
            return Written(part, None, None if usual else mode, executable, force=False)
        # If the copy could be changed in spite of its mode, so can the file.
        force = origin != path or item.inode != old.inode or not (old.mode or 0) & stat.S_IWUSR
        return Written(part, origin, None if mode == old.mode else mode, None, force)

    def _mode_to_be(self, file: StagedFile, stored: int | None) -> int:
        mode = file.mode or stored or self._plain_file & (file.readers or 0o777)
        if file.executable is None:
            return mode
        return mode | (mode & 0o444) >> 2 if file.executable else mode & ~0o111

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except SagaError:
            raise
        except OSError as error:
            raise no_room(self._top, error) from error


def no_room(path: str, error: OSError) -> StorageError:
    return StorageError(
        f"cannot keep a temporary copy of {path or '.'!r}: {error.strerror}; "
        "set TMPDIR to a directory that can hold it"
    )


def _file(status: os.stat_result) -> Item:
    return Item(Kind.FILE, stat.S_IMODE(status.st_mode), status.st_ino, status.st_size)


if sys.platform == "linux":

    def _copy_some(source: int, copy: int) -> int:
        """Only ``copy_file_range`` can share the blocks, and conda's Python is built without it."""
        if hasattr(os, "copy_file_range"):
            return os.copy_file_range(source, copy, _AT_ONCE)
        return os.sendfile(copy, source, None, _AT_ONCE)
