"""Keeps old versions through a power cut that tears a rename, as on ext4 without a journal.

There each directory reaches the disk by itself, so a moved file can end with both names or with
neither. Whatever is about to be displaced therefore gets a *spare* beside its slot, whose name
is flushed first and never changed. Recovery refills the slot from it, and goes on as after a crash.
"""

import contextlib
import errno
import os
import shutil
import stat
from typing import Final

from saga_overlay.backend import LEAVES, Action, Operation
from saga_overlay_backends.local import _metadata as metadata
from saga_overlay_backends.local import _retention as retention
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local._disk import Disk
from saga_overlay_backends.local._system import DIRECTORY, Place, opened
from saga_overlay_backends.local._tree import LinkInPathError

_SUFFIX: Final = ".spare"
_TEMPORARY: Final = ".draft"
DISPLACING: Final = (Action.REPLACE, Action.DELETE, Action.RMDIR)


def make(disk: Disk, operation: Operation, target: Place) -> Place | None:
    """Return the spare if it is a new inode, which needs a flush besides that of its name."""
    spare = disk.space.beside(operation.slot, _SUFFIX, create=True)
    return spare if _duplicate(target, spare, operation.path) else None


def ensure(disk: Disk, operation: Operation) -> None:
    """Before a backup is moved back. Its transaction may have made no spares."""
    slot, spare = disk.space.slot(operation.slot), disk.space.beside(operation.slot, _SUFFIX)
    if not disk.tears or operation.action not in DISPLACING or spare.stat() is not None:
        return
    try:
        _duplicate_whole(disk, operation, slot, _SUFFIX)
        system.flush(spare.directory)
    except OSError as error:
        # A rollback must go on without room.
        if error.errno not in system.NO_SPACE:
            raise


def drop(disk: Disk, operation: Operation) -> None:
    """A file that is back in its place must not pass for one that has other names."""
    if operation.before.kind in LEAVES:
        disk.space.beside(operation.slot, _SUFFIX).unlink()


def mend(disk: Disk, operation: Operation) -> None:
    """Refill a slot if a rename between it and its path was torn."""
    slot, spare = disk.space.slot(operation.slot), disk.space.beside(operation.slot, _SUFFIX)
    if spare.stat() is None:
        return
    try:
        target = disk.tree.reach(operation.path)
    except LinkInPathError:
        return
    inside, outside = slot.stat(), target.stat() if target else None
    if inside is None:
        # Without an exchange, the old file gets to its slot by a rename of its own.
        by_links = operation.action is Action.REPLACE and not disk.renames.exchanges
        torn = outside is None or by_links
    else:
        swapped = operation.action is Action.REPLACE
        torn = swapped and outside is not None and os.path.samestat(inside, outside)
    if torn:
        _refill(disk, operation)


def mend_archive(disk: Disk, operation: Operation) -> None:
    """Refill a slot if its move into the history was torn."""
    space = disk.space
    if space.slot(operation.slot).stat() is None and space.beside(operation.slot, _SUFFIX).stat():
        try:
            os.close(retention.open_archived(space.state, space.id, operation.slot))
        except FileNotFoundError:
            _refill(disk, operation)


def _refill(disk: Disk, operation: Operation) -> None:
    _duplicate_whole(disk, operation, disk.space.beside(operation.slot, _SUFFIX), "")


def _duplicate_whole(disk: Disk, operation: Operation, source: Place, suffix: str) -> None:
    """By way of a temporary, because the next recoverer takes a slot or spare as it finds it."""
    temporary = disk.space.beside(operation.slot, _TEMPORARY, create=True)
    # After a torn rename, this can be the one name of a directory that has its files back.
    if (status := temporary.stat()) is not None and not stat.S_ISDIR(status.st_mode):
        temporary.unlink()
    if _duplicate(source, temporary, operation.path) and disk.durable:
        system.flush_place(temporary)
    temporary.rename(disk.space.beside(operation.slot, suffix, create=True))


def _duplicate(source: Place, copy: Place, path: str) -> bool:
    """By a link if that is allowed, and true if not. Of a directory only the metadata is copied."""
    try:
        source.link(copy)
        return False
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EMLINK, errno.EEXIST):
            raise
    if (target := source.read_link()) is not None:
        with contextlib.suppress(FileExistsError):
            copy.symlink(target)
        system.flush_volume(copy.directory)
        return False
    with opened(source) as original:
        if stat.S_ISDIR(os.fstat(original).st_mode):
            with contextlib.suppress(FileExistsError):
                os.mkdir(copy.name, 0o700, dir_fd=copy.directory)
            descriptor = copy.open(DIRECTORY)
        else:
            descriptor = copy.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            if stat.S_ISREG(os.fstat(original).st_mode):
                with (
                    open(original, "rb", closefd=False) as reader,
                    open(descriptor, "wb", closefd=False) as writer,
                ):
                    shutil.copyfileobj(reader, writer)
            metadata.copy(original, descriptor, path)
        finally:
            os.close(descriptor)
    return True
