"""What the upper layer of overlayfs holds, and where overlayfs cannot serve. See `_mount` too."""

import os
import re
import shutil
import stat
import sys
from pathlib import Path
from typing import Final, final

from saga_overlay.backend import STATE_DIRECTORY, Tick, UnsupportedError

_MOUNT: Final = str(Path(__file__).with_name("_mount.py"))


@final
class Overlayfs:
    def __init__(self, root: str) -> None:
        if not os.path.exists("/proc/self/uid_map"):
            raise UnsupportedError("overlayfs needs Linux, with /proc and user namespaces")
        self._root = root
        status, user = os.stat(root), os.geteuid()
        if mount := _mount_below(root):
            raise UnsupportedError(f"{mount!r} is a mount below the root, and would be hidden")
        if user and (status.st_uid, status.st_gid) != (user, os.getegid()):
            raise UnsupportedError("the root belongs to another user or group")
        if status.st_ctime_ns % 10**9 == 0:
            raise UnsupportedError("the root's timestamps are too coarse to show an outside edit")
        is_real = Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
        #: That of the extended attributes. Only the machine's real root may use the first.
        self._namespace = "trusted" if is_real and not user else "user"

    def entrance(self, upper: str, work: str) -> tuple[str, tuple[object, ...]]:
        return _MOUNT, (self._root, upper, work, STATE_DIRECTORY, self._namespace)

    def hide(self, local: str) -> None:
        os.mknod(local, stat.S_IFCHR, 0)

    def is_whiteout(self, status: os.stat_result) -> bool:
        return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0

    def flatten(self, upper: str, tick: Tick) -> set[str]:
        """A renamed directory only points at its old place, so its files are copied from there."""
        opaque = set()
        # Each directory, with the one of the root that shows through it.
        queue: list[tuple[str, str | None]] = [("", "")]
        while queue:
            path, lower = queue.pop()
            local = os.path.join(upper, path)
            with os.scandir(local) as scan:
                entries = {entry.name: entry.is_dir(follow_symlinks=False) for entry in scan}
            for name in (name for name, is_directory in entries.items() if is_directory):
                inner = os.path.join(path, name)
                beneath = self._beneath(os.path.join(local, name), name, lower)
                queue.append((inner, beneath))
                if beneath != inner:
                    opaque.add(inner)
            if lower is not None and lower != path:
                self._copy_up(lower, local, entries, tick)
            tick(0)
        return opaque

    def _beneath(self, local: str, name: str, parent: str | None) -> str | None:
        marks: dict[str, bytes] = {}
        start = f"{self._namespace}.overlay."
        if (mode := os.lstat(local).st_mode) & 0o700 != 0o700:
            os.chmod(local, mode | 0o700)
        if sys.platform == "linux":
            for key in (key for key in os.listxattr(local) if key.startswith(start)):
                marks[key.removeprefix(start)] = os.getxattr(local, key)
                os.removexattr(local, key)
        old = os.fsdecode(marks.get("redirect", b"")) or name
        if marks.get("opaque") == b"y":
            return None
        if old.startswith("/"):
            return old[1:]
        return None if parent is None else os.path.join(parent, old)

    def _copy_up(self, lower: str, local: str, present: dict[str, bool], tick: Tick) -> None:
        def copy(source: str, target: str) -> None:
            tick(0)
            if os.path.islink(source) or os.path.isfile(source):
                shutil.copy2(source, target, follow_symlinks=False)
            else:
                os.mkfifo(target)  # Like what it stands for, it cannot be staged.

        source = os.path.join(self._root, lower)
        if os.path.realpath(source) == source and os.path.isdir(source):
            for name in {*os.listdir(source)} - present.keys():
                old, new = os.path.join(source, name), os.path.join(local, name)
                if stat.S_ISDIR(os.lstat(old).st_mode):
                    shutil.copytree(old, new, symlinks=True, copy_function=copy)
                else:
                    copy(old, new)


def _mount_below(root: str) -> str | None:
    start = os.fsencode(os.path.join(root, ""))
    for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]:
        place = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split(b" ")[4])
        if place.startswith(start) and place != start:
            return os.fsdecode(place)
    return None
