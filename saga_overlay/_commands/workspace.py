"""The folder that commands write to: a copy of the whole tree, or the upper layer of overlayfs.

It is kept from one command to the next, and brought up to date by what differs. It blocks.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from pathlib import Path
from typing import BinaryIO, NamedTuple

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._commands.environments import keeps_paths
from saga_overlay._commands.process import NoEntranceError
from saga_overlay._commands.relocation import Relocation
from saga_overlay._commands.scene import Scene, Wanted
from saga_overlay._model import limits
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    NotFoundError,
)
from saga_overlay._model.paths import is_reserved, join
from saga_overlay._runtime.monitor import Monitor
from saga_overlay._working_copy import scratch
from saga_overlay._working_copy.checkout import GRAIN, TEXT_BYTES, Checkout, no_room
from saga_overlay.backend import MISSING, Entry, Kind
from saga_overlay.backend._backend import Overlayfs

_KINDS = {stat.S_IFREG: Kind.FILE, stat.S_IFDIR: Kind.DIRECTORY, stat.S_IFLNK: Kind.LINK}
#: No path of a store has this name, so it is never that of the tree beside it.
_WORK = ".SAGA"


class Stamp(NamedTuple):
    """No write leaves it as it was. A whiteout is ``MISSING``."""

    kind: Kind
    mode: int = 0
    inode: int = 0
    size: int = 0
    modified: int = 0
    changed: int = 0


class Placed(NamedTuple):
    stamp: Stamp
    #: As in :class:`Wanted`. ``None`` for what a command has left, and is not staged.
    source: object = None
    sha256: str | None = None
    #: A link's target as the store has it.
    link: str | None = None
    #: The stored file that its content begins with, and the digest of that if it was read.
    base: tuple[str, str | None] | None = None


class Workspace:
    def __init__(self, root: Path | None, overlayfs: Overlayfs | None) -> None:
        self.overlayfs = overlayfs
        self._root = root
        try:
            self.folder = scratch.make()
        except OSError as error:
            raise no_room("", error) from error
        # Tools name a project after its directory.
        self._name = root.name if root and root.name and not is_reserved(root.name) else "root"
        self.top = os.path.join(os.path.realpath(self.folder), self._name)
        self.relocation = Relocation(str(root), self.top, _WORK) if root and not overlayfs else None
        self.placed: dict[str, Placed] = {}
        #: A command has run since :attr:`placed` was last made true.
        self._is_stale = False

    def checkout(self, changes: ChangeSet, monitor: Monitor) -> Checkout:
        checkout = Checkout(changes, monitor, self.folder, "", self._name)
        checkout.translate = self.relocation.text_in_root if self.relocation else None
        return checkout

    def is_intact(self) -> bool:
        return scratch.is_intact(self.folder)

    def remove(self) -> None:
        scratch.remove(self.folder)

    def fill(self, scene: Scene, checkout: Checkout, monitor: Monitor) -> None:
        with checkout.explained():
            if self._is_stale:
                self.take_stock(self.survey(monitor)[0])
            for name in {*os.listdir(self.folder)} - {self._name}:
                _delete(os.path.join(self.folder, name))
            self._clear(scene.wanted, monitor)
            new = {path: want for path, want in scene.wanted.items() if path not in self.placed}
            if self.overlayfs is None and new:
                _check_size(scene)
            for path, want in monitor.watch(scene.wanted.items()):
                if want.kind is Kind.DIRECTORY:
                    self._set_directory(path, want.mode or checkout.plain_directory)
            for path, want in monitor.watch(new.items()):
                if want.kind in (Kind.LINK, Kind.MISSING):
                    self._add_name(path, want)
        files = {path: want for path, want in new.items() if want.kind is Kind.FILE}
        self._add_files(scene, checkout, files, monitor)
        if self.relocation is not None:
            paths = [path for path in files if keeps_paths(path, scene.wanted)]
            with checkout.explained():
                self._relocate(self.relocation, [*filter(self.placed.get, paths)], monitor)

    def hand_over(self) -> int:
        """Returns an instant by the file system's clock that no earlier change has reached."""

        def now() -> int:
            os.utime(self.folder)
            return os.stat(self.folder).st_ctime_ns

        self._is_stale, first = True, now()
        while (instant := now()) == first:
            time.sleep(0.001)
        return instant

    def entrance(self) -> tuple[str, tuple[object, ...]] | None:
        if self.overlayfs is None:
            return None
        os.mkdir(work := os.path.join(self.folder, _WORK))
        return self.overlayfs.entrance(self.top, work)

    def hide(self, path: str) -> None:
        assert self.overlayfs is not None
        try:
            self.overlayfs.hide(self.local(path))
        except OSError as error:
            raise NoEntranceError(f"TMPDIR cannot hold whiteouts: {error.strerror}") from None

    def strays(self) -> list[str]:
        """What the command has put beside the tree."""
        return sorted({*os.listdir(self.folder)} - {self._name, _WORK})

    def survey(self, monitor: Monitor) -> tuple[dict[str, Stamp], set[str]]:
        """What is there now, and which directories hide all that the root has in them."""
        if not os.path.lexists(self.top):
            return {}, set()
        found = {"": self.stamp(os.lstat(self.top))}
        queue, opaque = [""] if found[""].kind is Kind.DIRECTORY else [], set[str]()
        if self.overlayfs is not None:
            os.chmod(self.top, found[""].mode)
            opaque = self.overlayfs.flatten(self.top, monitor.tick)
        while queue:
            local = self.local(directory := queue.pop())
            if os.lstat(local).st_mode & 0o700 != 0o700:
                os.chmod(local, found[directory].mode)
            with os.scandir(local) as scan:
                for entry in monitor.watch(scan):
                    path = join(directory, entry.name)
                    found[path] = stamp = self.stamp(entry.stat(follow_symlinks=False))
                    if stamp.kind is Kind.DIRECTORY:
                        queue.append(path)
        return found, opaque

    def take_stock(self, found: dict[str, Stamp]) -> None:
        old = self.placed
        self.placed = {
            path: old[path] if path in old and old[path].stamp == stamp else Placed(stamp)
            for path, stamp in found.items()
        }
        self._is_stale = False

    def local(self, path: str) -> str:
        return f"{self.top}/{path}" if path else self.top

    def stamp(self, status: os.stat_result) -> Stamp:
        kind, mode = _KINDS.get(stat.S_IFMT(status.st_mode)), stat.S_IMODE(status.st_mode)
        if kind is Kind.DIRECTORY:
            return Stamp(kind, mode & 0o1777 | 0o700, status.st_ino)
        if kind is None:
            is_whiteout = self.overlayfs is not None and self.overlayfs.is_whiteout(status)
            return Stamp(Kind.MISSING) if is_whiteout else Stamp(Kind.OTHER, status.st_mode)
        times = status.st_mtime_ns, status.st_ctime_ns
        return Stamp(kind, mode, status.st_ino, status.st_size, *times)

    def _clear(self, wanted: dict[str, Wanted], monitor: Monitor) -> None:
        unwanted = [
            path
            for path, (stamp, source, *_) in self.placed.items()
            if (want := wanted.get(path)) is None
            or (want.kind, want.source) != (stamp.kind, source)
        ]
        for path in monitor.watch(sorted(unwanted, reverse=True)):
            is_directory = self.placed.pop(path).stamp.kind is Kind.DIRECTORY
            (os.rmdir if is_directory else os.unlink)(self.local(path))

    def _set_directory(self, path: str, mode: int) -> None:
        mode, local = mode & 0o1777 | 0o700, self.local(path)
        if (placed := self.placed.get(path)) is None:
            os.mkdir(local)
            if self.overlayfs is not None:
                self._give_owner(path)
        if placed is None or placed.stamp.mode != mode:
            os.chmod(local, mode)
            self.placed[path] = Placed(self.stamp(os.lstat(local)))

    def _give_owner(self, directory: str) -> None:
        """The mount shows the upper's owner, and git, for one, looks at that."""
        assert self._root is not None
        if not os.geteuid() and os.path.isdir(real := self._root / directory):
            status = real.lstat()
            with contextlib.suppress(OSError):
                os.chown(self.local(directory), status.st_uid, status.st_gid)

    def _give_special_bits(self, path: str, like: str, bits: int) -> None:
        """So that a command can take them away. They go only with the owner whom they name."""
        assert self._root is not None
        with contextlib.suppress(OSError):
            local, placed = self.local(path), self.placed[path]
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                real = (self._root / like).lstat()
                os.chown(local, real.st_uid, real.st_gid)
            os.chmod(local, placed.stamp.mode | bits)
            self.placed[path] = placed._replace(stamp=self.stamp(os.lstat(local)))

    def _add_name(self, path: str, want: Wanted) -> None:
        local = self.local(path)
        if want.link is not None:
            target = self.relocation.link_in_copy(path, want.link) if self.relocation else want.link
            os.symlink(target.encode(errors="surrogateescape"), local)
        else:
            self.hide(path)
        self.placed[path] = Placed(self.stamp(os.lstat(local)), want.source, link=want.link)

    def _add_files(
        self, scene: Scene, checkout: Checkout, files: dict[str, Wanted], monitor: Monitor
    ) -> None:
        def keep(path: str, file: BinaryIO) -> None:
            status, sha256 = checkout.add_open(self.local(path), file, scene.stored[path].mode)
            stamp, source = self.stamp(status), files[path].source
            self.placed[path] = Placed(stamp, source, sha256, base=(path, sha256))

        def mode_of(entry: Entry) -> int | None:
            if entry.kind is not Kind.FILE:
                return None
            return entry.mode or (checkout.plain_directory if entry.executable is True else None)

        stored = [path for path, want in files.items() if want.file is None]
        if self._root is not None:
            start = os.path.join(self._root, "")
            for path in monitor.watch(stored):
                if status := checkout.clone(start + path, f"{self.top}/{path}"):
                    self.placed[path] = Placed(self.stamp(status), files[path].source)
        copied = scene.store.fetch([path for path in stored if path not in self.placed], keep)
        others = {path: want.file for path, want in files.items() if want.file is not None}
        models = scene.stored
        if self._root is None:
            # In a bucket, only a look that yields the digest also yields the executable bit.
            names = {*copied, *(file.like or path for path, file in others.items())}
            models = models | scene.inspect(names & models.keys())
            for path in copied:
                if (mode := mode_of(models[path])) and mode != self.placed[path].stamp.mode:
                    os.chmod(self.local(path), mode & 0o777 | 0o400)
                    stamp = self.stamp(os.lstat(self.local(path)))
                    self.placed[path] = self.placed[path]._replace(stamp=stamp)
        # Build tools compare times, so these get theirs in the order in which they were written.
        order = {path: number for number, path in enumerate(scene.files)}
        for path in sorted(others, key=lambda path: order.get(path, -1)):
            mode = mode_of(models.get(others[path].like or path, MISSING))
            self._add_staged(checkout, path, files[path], mode, scene.drafted_at(path))
        for path, want in files.items() if self._root is not None else ():
            like = (want.file and want.file.like) or path
            mode = (want.file and want.file.mode) or mode_of(models.get(like, MISSING))
            if mode and mode & 0o7000 and path in self.placed:
                self._give_special_bits(path, like, mode & 0o7000)

    def _relocate(self, relocation: Relocation, paths: list[str], monitor: Monitor) -> None:
        """Otherwise an environment's scripts and editable installs would use the real files."""
        texts = {}
        for path in monitor.watch(paths):
            is_small = self.placed[path].stamp.size <= TEXT_BYTES
            if is_small and b"\0" not in (data := Path(self.local(path)).read_bytes()):
                texts[path] = os.fsdecode(data)
        led = relocation.texts([*texts.values()], None) if texts else []
        for (path, old), new in zip(texts.items(), led, strict=True):
            if new != old:
                local, stamp = Path(self.local(path)), self.placed[path].stamp
                local.chmod(0o600)
                local.write_bytes(os.fsencode(new))
                local.chmod(stamp.mode)
                # Python would take what it has compiled from the old text, if time and size agree.
                modified = stamp.modified + (GRAIN if path.endswith(".py") else 0)
                os.utime(local, ns=(modified, modified))
                self.placed[path] = self.placed[path]._replace(stamp=self.stamp(local.lstat()))

    def _add_staged(
        self,
        checkout: Checkout,
        path: str,
        want: Wanted,
        mode: int | None,
        microseconds: int | None,
    ) -> None:
        file = want.file
        assert file is not None
        try:
            seen = checkout.add_file(path, file, mode)
        except NotFoundError:
            raise ConflictError(ConflictReason.DRIFT, [file.base or path]) from None
        if microseconds is not None:
            os.utime(self.local(path), ns=(1000 * microseconds,) * 2)
        stamp, sha256 = self.stamp(os.lstat(self.local(path))), checkout.given[path].sha256
        base = None if file.base is None else (file.base, seen.sha256)
        self.placed[path] = Placed(stamp, want.source, sha256, base=base)


def _delete(path: str) -> None:
    if stat.S_ISDIR(os.lstat(path).st_mode):
        os.chmod(path, 0o700)
        scratch.delete(Path(path))
    else:
        os.unlink(path)


def _check_size(scene: Scene) -> None:
    size = sum(entry.size for entry in scene.stored.values())
    if size > limits.COPY_BYTES or len(scene.wanted) > limits.FILES:
        raise InvalidInputError(
            f"{scene.store.location!r} is too large to copy for a command: at most "
            f"{limits.COPY_BYTES} bytes in {limits.FILES} files are; open a part of it as the "
            "store, or run where overlayfs works"
        )
