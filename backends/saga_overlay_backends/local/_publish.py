"""Publishes single operations, and checks that they are still in place."""

import contextlib
import errno
import os

from saga_overlay.backend import (
    LEAVES,
    Action,
    ConflictError,
    ConflictReason,
    Kind,
    Operation,
)
from saga_overlay_backends.local import _appends as appends
from saga_overlay_backends.local import _entries as entries
from saga_overlay_backends.local import _spares as spares
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local import _times as times
from saga_overlay_backends.local._disk import Disk
from saga_overlay_backends.local._prepare import twin_of
from saga_overlay_backends.local._system import DIRECTORY, Place, opened
from saga_overlay_backends.local._version import signature


def secure(disk: Disk, operation: Operation) -> Place | None:
    """Give what is to be displaced its spare. Return that, if it has content to flush."""
    target, before = _target(disk, operation.path), operation.before
    status = target.stat()
    if status is None or entries.kind_of(status.st_mode) is not before.kind:
        raise _drift(operation.path)
    if before.kind in LEAVES and not entries.untouched(status, before, False):
        raise _drift(operation.path)
    try:
        copy = spares.make(disk, operation, target)
    except FileNotFoundError:
        raise _drift(operation.path) from None
    except OSError as error:
        crossed = error.errno == errno.EXDEV and before.kind is Kind.FILE
        if crossed and system.mount_of(target.directory) == disk.mount:
            # It is a mount point itself, of which a rename would have said this.
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY)) from None
        raise
    if before.kind in LEAVES and not before.shared and (status := target.stat()):
        disk.linked[operation.slot] = status.st_ctime_ns
    return copy


def publish(disk: Disk, operation: Operation) -> None:
    """Compare, swap, and check what was displaced. Undoing a mismatch is left to the rollback."""
    path, action, before = operation.path, operation.action, operation.before
    disk.before_naming(path)
    target, slot = _target(disk, path), disk.space.slot(operation.slot)
    if (
        action is not Action.APPEND
        and operation.after.kind is Kind.FILE
        and not operation.after.moved
    ):
        _date(disk, operation, slot)
    if disk.volume.remote:
        system.refresh(target)
    if before.kind in LEAVES and not _is_base(disk, operation, target.stat()):
        raise _drift(path)
    disk.tried.add(operation.slot)
    try:
        if action is Action.APPEND:
            _append(disk, operation, target)
            return
        if action is Action.REPLACE:
            disk.renames.swap(slot, target)
        elif action is Action.CREATE:
            disk.renames.move(slot, target)
        elif action is Action.DELETE:
            target.rename(slot)
        elif action is Action.MKDIR:
            _make_directory(disk, operation, slot, target)
        else:
            _remove_directory(disk, path, slot, target)
    except OSError as error:
        if error.errno == errno.ENOENT and action is Action.DELETE:
            disk.tried.discard(operation.slot)
        if error.errno == errno.ENOENT and action in (Action.CREATE, Action.MKDIR):
            raise ConflictError(ConflictReason.PARENT_CHANGED, [path.rpartition("/")[0]]) from None
        if isinstance(error, FileExistsError) or error.errno in (errno.ENOENT, errno.ENOTEMPTY):
            raise _drift(path) from None
        raise
    disk.touch(path)
    if operation.after.kind is Kind.MISSING:
        disk.vacated.add(path)
    if before.kind in LEAVES and not entries.holds(slot, before, thorough=True):
        disk.swapped_out.add(operation.slot)
        raise _drift(path)


def is_in_place(disk: Disk, operation: Operation) -> bool:
    """Whether the path is still as the operation left it. Others may append beside an append."""
    after = operation.after
    if after.kind is Kind.DIRECTORY:
        return True  # It is pinned, and checked with the other directories.
    target = disk.tree.find(operation.path)
    if target is not None and disk.volume.remote:
        system.refresh(target)
    status = None if target is None else target.stat()
    if target is None or status is None:
        return after.kind is Kind.MISSING
    if operation.action is Action.APPEND:
        end = appends.start_of(disk, operation) + after.size
        if status.st_size < end or not entries.is_inode(status, operation.before):
            return False
        with opened(target) as descriptor:
            return appends.tail_is_ours(disk, operation, descriptor, end)
    if after.kind is Kind.MISSING:
        return False
    unwritten = disk.signatures.get(operation.slot) == signature(status)
    return unwritten or entries.holds(target, entries.distrust(after))


def _target(disk: Disk, path: str) -> Place:
    try:
        return disk.tree.place(path)
    except (FileNotFoundError, NotADirectoryError):
        raise ConflictError(ConflictReason.PARENT_CHANGED, [path.rpartition("/")[0]]) from None


def _is_base(disk: Disk, operation: Operation, status: os.stat_result | None) -> bool:
    if status is None:
        return False
    if _is_blind(operation):
        return entries.is_inode(status, operation.before)
    # With a spare's link the file has two names, and then `untouched` ignores the change time.
    return (
        entries.untouched(status, operation.before, operation.action is Action.APPEND)
        and disk.linked.pop(operation.slot, status.st_ctime_ns) == status.st_ctime_ns
    )


def _is_blind(operation: Operation) -> bool:
    """Whether it is an append that relies on nothing in the file, and so may follow anything."""
    return operation.action is Action.APPEND and operation.before.sha256 is None


def _date(disk: Disk, operation: Operation, slot: Place) -> None:
    staged = slot.stat()
    if staged is None:
        return  # The rename reports that.
    now = times.move_on(slot, remote=disk.volume.remote)
    # No later write gets this very time, unless the file system has rounded it.
    exact = (status := slot.stat()) is not None and status.st_mtime_ns == now
    if status and exact and signature(staged) == operation.after.version:
        disk.signatures[operation.slot] = signature(status)


def _append(disk: Disk, operation: Operation, target: Place) -> None:
    base, blind = operation.before, _is_blind(operation)
    disk.tried.discard(operation.slot)
    with opened(target, os.O_RDWR | os.O_APPEND) as descriptor:
        status = os.fstat(descriptor)
        fits = appends.has_base(operation, descriptor) if blind else status.st_size == base.size
        if not (fits and entries.is_inode(status, base)):
            raise _drift(operation.path)
        disk.tried.add(operation.slot)
        disk.dirty_files.add(operation.path)
        try:
            whole = appends.append(disk, operation, descriptor)
        finally:
            if os.lseek(descriptor, 0, os.SEEK_CUR) == 0:
                disk.tried.discard(operation.slot)  # Not a byte was written.
        if not (whole and (blind or appends.start_of(disk, operation) == base.size)):
            raise _drift(operation.path)


def _make_directory(disk: Disk, operation: Operation, slot: Place, target: Place) -> None:
    # Transactions on different files share a new parent, so another may have just made it.
    with contextlib.suppress(FileExistsError):
        if slot.stat() is None:
            os.mkdir(target.name, operation.after.mode or 0o777, dir_fd=target.directory)
            if wanted := operation.after.mode:  # The umask may have taken from it.
                with opened(target, DIRECTORY) as made:
                    if wanted & ~(mode := os.fstat(made).st_mode & 0o7777) & 0o777:
                        os.fchmod(made, mode | wanted & 0o777)
        else:
            disk.renames.move(slot, target)
            disk.arrived.add(operation.path)
    try:
        disk.tree.directory(operation.path)
    except NotADirectoryError:
        raise _drift(operation.path) from None
    disk.dirty_directories.add(operation.path)


def _remove_directory(disk: Disk, path: str, slot: Place, target: Place) -> None:
    """Move it to its slot, so that the undo needs no space and loses no metadata."""
    with opened(target, DIRECTORY) as directory:
        if os.listdir(directory):
            raise _drift(path)
        try:
            target.rename(slot)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            # overlayfs cannot rename a directory of a lower layer, so a twin stands in for it.
            twin_of(disk, path, slot)
            if disk.durable:
                system.flush_all([slot, slot.directory])
            os.rmdir(target.name, dir_fd=target.directory)
        else:
            if system.names_in(directory):
                raise _drift(path)
            if path in disk.dirty_directories:
                disk.dirty_slots.append(slot)
    disk.tree.unpin(path)
    disk.dirty_directories.discard(path)


def _drift(path: str) -> ConflictError:
    return ConflictError(ConflictReason.DRIFT, [path])
