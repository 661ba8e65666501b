"""Fills an operation's slot with its content and metadata."""

import contextlib
import errno
import os
import stat
from typing import Final

from msgspec.structs import replace

from saga_overlay.backend import (
    Action,
    ConflictError,
    ConflictReason,
    Entry,
    Kind,
    Operation,
    Staging,
    changed_since_move,
    is_private,
)
from saga_overlay_backends.local import _appends as appends
from saga_overlay_backends.local import _entries as entries
from saga_overlay_backends.local import _metadata as metadata
from saga_overlay_backends.local import _permissions as permissions
from saga_overlay_backends.local import _private as private
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local._access import Access
from saga_overlay_backends.local._disk import Disk
from saga_overlay_backends.local._memo import Memo
from saga_overlay_backends.local._space import SLOTS_BESIDE_JOURNAL
from saga_overlay_backends.local._system import DIRECTORY, Place, opened
from saga_overlay_backends.local._version import Version, signature

_NO_LINK: Final = {*system.UNSUPPORTED, errno.EPERM, errno.EMLINK, errno.ENOENT, errno.EXDEV}


def prepare(disk: Disk, item: Staging, offset: int) -> Operation:
    """``offset`` is where in the journal the operation is going to be."""
    if item.left is not None and item.left.moved is None:
        permissions.check_access_as_left(disk, item, item.left)
    elif item.left is not None and item.left.sample is not None:
        arrived = disk.tree.place(item.operation.path)
        if entries.sample_at(arrived, item.left.size) != item.left.sample:
            raise changed_since_move(item.operation.path)
    if disk.moved:
        _check_unedited(disk, item.operation)
    if disk.space.shared:
        item = permissions.shelter(disk, item)
    operation = item.operation
    path, action = operation.path, operation.action
    if action is Action.APPEND and appends.fits_in_journal(item):
        return replace(operation, memo=_append_memo(disk, item, offset))
    slot = disk.space.slot(operation.slot, create=True)
    directory = disk.tree.nearest(path)
    if operation.after.link is not None or operation.after.moved is not None:
        after = operation.after if operation.after.moved else _make_link(disk, item, slot)
        if action is Action.REPLACE:
            disk.renames.hold(slot, disk.tree.place(path))
        return replace(operation, after=after, memo=str(offset))
    if action is Action.MKDIR and is_private(path):
        private.prepare_directory(disk, slot)
    elif action is Action.MKDIR and item.revives is not None:
        _revive_directory(disk, item, slot)
    elif action is Action.MKDIR and item.like is not None:
        twin_of(disk, item.like, slot)
    elif action is Action.RMDIR and (place := disk.tree.find(path)) and (found := place.stat()):
        before = replace(operation.before, mode=stat.S_IMODE(found.st_mode))
        operation = replace(operation, before=before)
    if action is Action.MKDIR and item.mode is not None:
        operation = replace(operation, after=replace(operation.after, mode=item.mode))
    if operation.after.kind is not Kind.FILE:
        removes = action is not Action.MKDIR
        parent_mode = stat.S_IMODE(os.fstat(directory).st_mode) if removes else None
        return replace(operation, memo=Memo(offset, parent_mode).encode())
    if item.like is not None and not item.force:
        permissions.check_writable(disk, item.like)
    descriptor = slot.open() if item.data is None else permissions.create(disk, item, slot)
    try:
        if item.data:
            system.write_all(descriptor, item.data)
        # With a journal, files that are written already share one commit of it. Without one,
        # the threads that flush a large batch do this sooner.
        if disk.durable and (operation.slot < SLOTS_BESIDE_JOURNAL or not disk.tears):
            system.start_writeback(descriptor)
        status, mark = os.fstat(descriptor), ""
        if is_private(path):
            private.set_access(disk, item, descriptor)
            status = os.fstat(descriptor)
        elif permissions.set_metadata(disk, item, descriptor, status):
            status, mark = os.fstat(descriptor), permissions.mark_of(Access.of(descriptor))
    finally:
        os.close(descriptor)
    memo = _append_memo(disk, item, offset) if action is Action.APPEND else str(offset)
    if action is Action.REPLACE:
        disk.renames.hold(slot, disk.tree.place(path))
    after = Entry(
        kind=Kind.FILE,
        size=operation.after.size,
        sha256=operation.after.sha256,
        mode=stat.S_IMODE(status.st_mode),
        version=signature(status) + mark,
    )
    return replace(operation, after=after, memo=memo)


def link_moved_file(disk: Disk, number: int, source: str, target: str) -> Entry | None:
    """Give a file its slot as a second name. Publishing that, and deleting the first, moves it.

    So each path has an operation of its own, and no crash finds the file without a name.
    """
    if disk.space.shared:
        leaving = Operation(action=Action.DELETE, path=source, slot=number)
        permissions.shelter(disk, Staging(operation=leaving))
    slot, occupant = disk.space.slot(number, create=True), disk.tree.find(target)
    replaced = occupant and occupant.stat()
    if (place := disk.tree.find(source)) is None or (status := place.stat()) is None:
        return None
    if not all(_may_unlink(status, disk.tree.nearest(path)) for path in (source, target)):
        return None
    # A rollback tells by the inode what a path holds, so none may come to a path a second time.
    if (target, str(status.st_ino)) in disk.displaced or (
        replaced and os.path.samestat(status, replaced)
    ):
        return None
    try:
        disk.tree.place(source).link(slot)
    except OSError as error:
        if error.errno not in _NO_LINK:
            raise
        return None
    entry = entries.describe(slot, digest=status.st_size <= entries.CHUNK)
    if entry.kind is Kind.FILE and entries.is_inode(status, entry):
        disk.moved.setdefault(str(status.st_ino), entry)
        return entry if entry.sha256 else replace(entry, sample=_sample(slot, entry))
    slot.unlink()  # It has just been replaced, or here each name has a number of its own.
    return None


def _sample(slot: Place, entry: Entry) -> str | None:
    """As with mv, a file that this user may not read can still be moved."""
    with contextlib.suppress(PermissionError):
        return entries.sample_at(slot, entry.size)
    return None


def _may_unlink(file: os.stat_result, directory: int) -> bool:
    """In a sticky directory, a name for another's file could be made but not taken back."""
    parent = os.fstat(directory)
    return not parent.st_mode & stat.S_ISVTX or os.geteuid() in (0, file.st_uid, parent.st_uid)


def _check_unedited(disk: Disk, operation: Operation) -> None:
    """An outside edit of a moved file is no conflict, unless a later batch would destroy it."""
    now = operation.before
    if now.moved is None and (then := disk.moved.get(Version.of(now).inode)) is not None:
        same = Version.of(then).signature == Version.of(now).signature
        if not (same and then.sha256 in (None, now.sha256)):
            raise ConflictError(ConflictReason.PARITY, [operation.path])


def _make_link(disk: Disk, item: Staging, slot: Place) -> Entry:
    after = item.operation.after
    assert after.link is not None
    slot.symlink(after.link)
    owners = Version.of(item.revives[1].before).owners if item.revives else ()
    if item.like is not None and (old := disk.tree.find(item.like)) and (status := old.stat()):
        owners = status.st_uid, status.st_gid
    if len(owners) == 2:
        # A link's owner gives nobody any rights, so it is kept only where that is allowed.
        with contextlib.suppress(PermissionError):
            os.chown(slot.name, *owners, dir_fd=slot.directory, follow_symlinks=False)
    return replace(after, version=entries.describe(slot).version)


def twin_of(disk: Disk, path: str, slot: Place) -> None:
    """Make an empty directory with the metadata of the one at ``path``, if there is one."""
    try:
        original = disk.tree.directory(path)
    except (FileNotFoundError, NotADirectoryError):
        return
    os.mkdir(slot.name, dir_fd=slot.directory)
    with opened(slot, DIRECTORY) as twin:
        _imitate(original, twin, path)


def _revive_directory(disk: Disk, item: Staging, slot: Place) -> None:
    os.mkdir(slot.name, dir_fd=slot.directory)
    # A copy of the store may have left out the history's empty directories.
    with (
        opened(slot, DIRECTORY) as twin,
        contextlib.suppress(FileNotFoundError),
        permissions.model(disk, item) as original,
    ):
        _imitate(original, twin, item.operation.path)


def _imitate(original: int, twin: int, path: str) -> None:
    metadata.copy_attributes(original, twin, path)
    metadata.give(twin, Access.of(original), path)


def _append_memo(disk: Disk, item: Staging, offset: int) -> str:
    place = disk.tree.place(item.operation.path)
    with opened(place, os.O_RDWR) as target:
        if (mount := system.mount_of(target)) != disk.mount:
            code = errno.EBUSY if system.mount_of(place.directory) != mount else errno.EXDEV
            raise OSError(code, os.strerror(code))
        return appends.memo(offset, target, item)
