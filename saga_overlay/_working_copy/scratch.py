"""Private folders in the temporary directory, which even a kill does not leave there for good.

A process keeps all its folders in one *area*, and holds a lock in that for as long as it has any.
So an area whose lock is free has lost its owner. Everything here blocks.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import shutil
import stat
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

_PREFIX: Final = "saga-overlay-scratch-"
_LOCK: Final = "lock"
#: A temporary directory can be large, so making a folder lists it no more often than this.
_SECONDS_BETWEEN_SWEEPS: Final = 60.0


@dataclass
class _Area:
    path: Path
    lock: int
    folders: set[Path] = field(default_factory=set)


class _Areas:
    def __init__(self) -> None:
        self.mutex = threading.Lock()
        #: By the temporary directory, which a program can change.
        self.held: dict[Path, _Area] = {}
        self.swept: dict[Path, float] = {}


def _start_afresh() -> None:
    global _areas
    _areas = _Areas()


_areas: _Areas
_start_afresh()
os.register_at_fork(after_in_child=_start_afresh)


def make() -> Path:
    """A new folder that only this user can enter."""
    home = Path(tempfile.gettempdir()).absolute()
    if time.monotonic() - _areas.swept.get(home, -math.inf) > _SECONDS_BETWEEN_SWEEPS:
        _areas.swept[home] = time.monotonic()
        sweep()
    with _areas.mutex:
        area = _areas.held[home] = _areas.held.get(home) or _new_area(home)
        try:
            area.folders.add(folder := Path(tempfile.mkdtemp(dir=area.path)))
        finally:
            _release_if_empty(area)
    return folder


def remove(folder: Path) -> None:
    delete(folder)
    with _areas.mutex:
        if area := _areas.held.get(folder.parent.parent):
            area.folders.discard(folder)
            _release_if_empty(area)


def is_intact(folder: Path) -> bool:
    """False if something has been cleaning the temporary directory, files in use and all."""
    return folder.is_dir() and (folder.parent / _LOCK).exists()


def is_area(path: str) -> bool:
    """A tree that holds the temporary directory must not be copied into itself."""
    return _PREFIX in path and path.rpartition("/")[2].startswith(_PREFIX)


def sweep() -> None:
    """Delete what this user's dead processes have left. What cannot be deleted stays."""
    with contextlib.suppress(OSError), os.scandir(tempfile.gettempdir()) as entries:
        for path in [Path(entry).absolute() for entry in entries if entry.name.startswith(_PREFIX)]:
            with contextlib.suppress(OSError), _areas.mutex:
                # A process would win its own lock again.
                if any(area.path.name == path.name for area in _areas.held.values()):
                    continue
                status = path.lstat()
                if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                    _dissolve(_Area(path, _lock(path)))


def _new_area(home: Path) -> _Area:
    while True:
        path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))
        # Until it is locked, another process may take it for a dead one's.
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            return _Area(path, _lock(path, required=False))


def _lock(area: Path, *, required: bool = True) -> int:
    """Where there are no locks an area can be used, and is never swept."""
    descriptor = os.open(area / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            os.lockf(descriptor, os.F_TLOCK, 0)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise BlockingIOError from None
            if required:
                raise
        if not os.path.samestat(os.fstat(descriptor), os.stat(area / _LOCK)):
            raise BlockingIOError
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _release_if_empty(area: _Area) -> None:
    if not area.folders:
        del _areas.held[area.path.parent]
        with contextlib.suppress(OSError):
            _dissolve(area)


def _dissolve(area: _Area) -> None:
    """The lock goes after the content, since whoever makes it anew owns the area."""
    try:
        for name in {*os.listdir(area.path)} - {_LOCK}:
            delete(area.path / name)
        (area.path / _LOCK).unlink(missing_ok=True)
    finally:
        os.close(area.lock)
    area.path.rmdir()


def delete(folder: Path) -> None:
    """Also the directories that were made read-only."""
    with contextlib.suppress(OSError, RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                if not path.is_symlink():
                    path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)
