"""Decides whether an operation may be staged, and who may use its slot and its new file."""

import contextlib
import errno
import os
import stat
import zlib
from collections.abc import Iterator
from dataclasses import replace as changed

from msgspec.structs import replace

from saga_overlay.backend import (
    Action,
    ConflictError,
    ConflictReason,
    Entry,
    Kind,
    Staging,
    StorageError,
    ancestors,
    is_private,
)
from saga_overlay_backends.local import _entries as entries
from saga_overlay_backends.local import _metadata as metadata
from saga_overlay_backends.local import _retention as retention
from saga_overlay_backends.local._access import Access, grant
from saga_overlay_backends.local._disk import Disk
from saga_overlay_backends.local._system import DIRECTORY, Place, opened
from saga_overlay_backends.local._version import Version


def shelter(disk: Disk, item: Staging) -> Staging:
    """Have its slot be as hard to reach as its file is, or was, or is going to be."""
    space, operation = disk.space, item.operation
    for parent in [*ancestors(operation.path)][-2::-1]:
        if (name := item.new_parents.get(parent, parent)) not in space.guarded:
            with _directory(disk, item, parent) as directory:
                if directory is not None:
                    space.guard(Access.of(directory))
                    space.guarded.add(name)
    # A tail goes into the journal if the mode lets all read, but an ACL may still bar some.
    barred = operation.action is Action.APPEND and bool(access_at(disk, operation.path).rules)
    number = space.shelter(operation.slot, always=barred)
    return replace(item, operation=replace(operation, slot=number))


@contextlib.contextmanager
def _directory(disk: Disk, item: Staging, path: str) -> Iterator[int | None]:
    """The one that is going to be at ``path``. ``None`` for one that is yet to be made."""
    with contextlib.ExitStack() as stack:
        try:
            if path in item.new_parents:
                twin = disk.space.slot(item.new_parents[path])
                directory = stack.enter_context(opened(twin, DIRECTORY))
            else:
                directory = disk.tree.directory(path)
        except (FileNotFoundError, NotADirectoryError):
            directory = None
        yield directory


def _create_as_open_would(disk: Disk, item: Staging, slot: Place, *, private: bool) -> int:
    """What a directory hands down to a new file, it hands down through new directories too."""
    path = item.operation.path
    moved_in = bool(item.new_parents) and not item.new_parents.keys().isdisjoint(ancestors(path))
    for parent in ancestors(path) if moved_in else ():
        with _directory(disk, item, parent) as directory:
            if directory is not None:
                return metadata.create_in(directory, slot, private=private)
    return metadata.create_in(disk.tree.nearest(path), slot, private=private)


def create(disk: Disk, item: Staging, slot: Place) -> int:
    """Where others can get at it, a slot is private until it has its final permissions."""
    before, shared = item.operation.before, disk.space.shared
    if is_private(item.operation.path):
        return slot.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL, metadata.PRIVATE)
    if item.like is None and before.kind is not Kind.FILE:
        return _create_as_open_would(disk, item, slot, private=shared)
    if item.operation.action is Action.REPLACE and not Version.of(before).has_group(os.getegid()):
        # A user who is not in its group can still inherit that.
        return _create_as_open_would(disk, item, slot, private=shared)
    mode = metadata.PRIVATE if shared else (before.mode or 0o600) & 0o777 | 0o400
    return slot.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def set_metadata(disk: Disk, item: Staging, descriptor: int, status: os.stat_result) -> bool:
    """Give a staged file its metadata. False if it has that already."""
    operation, mode = item.operation, stat.S_IMODE(status.st_mode)
    path, shared = operation.path, disk.space.shared
    if operation.action is Action.APPEND:
        if shared:  # Whoever recovers it has to read it.
            grant(descriptor, access_at(disk, path))
        return shared
    as_it_is = not item.restricts and item.final_mode(mode) == mode
    if item.like is None and item.revives is None:
        # A slot that was filled earlier knew nothing of the directories that are moved now.
        if shared or (
            item.data is None and not item.new_parents.keys().isdisjoint(ancestors(path))
        ):
            access = access_of_new_file(disk, item)
        elif as_it_is:
            return False
        else:
            access = Access.of(descriptor)
    elif (
        as_it_is
        and disk.renames.exchanges
        and (item.like, item.revives) == (path, None)
        and entries.has_only(operation.before, status)
        and metadata.is_bare(descriptor)
    ):
        return False
    else:
        with model(disk, item) as original:
            metadata.copy_attributes(original, descriptor, path)
            access = Access.of(original)
    # An ACL gives the group's bits to others too.
    group = -1 if access.rules else access.group
    reach = _reach(disk, item) if item.restricts else 0
    mode = item.final_mode(access.mode, group=group, reach=reach)
    metadata.give(descriptor, changed(access, mode=mode), path)
    return True


@contextlib.contextmanager
def model(disk: Disk, item: Staging) -> Iterator[int]:
    """The file or directory whose metadata it takes."""
    if item.revives is not None:
        id, operation = item.revives
        descriptor = retention.open_archived(disk.space.state, id, operation.slot)
    else:
        assert item.like is not None
        descriptor = _open_stored(disk, item.like)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _open_stored(disk: Disk, path: str) -> int:
    try:
        return disk.tree.place(path).open()
    except (FileNotFoundError, NotADirectoryError):
        raise ConflictError(ConflictReason.DRIFT, [path]) from None


def access_at(disk: Disk, path: str) -> Access:
    descriptor = _open_stored(disk, path)
    try:
        return Access.of(descriptor)
    finally:
        os.close(descriptor)


def access_of_new_file(disk: Disk, item: Staging) -> Access:
    """Ask the kernel, by making an empty one."""
    sample = disk.space.beside(item.operation.slot, ".held", create=True)
    descriptor = _create_as_open_would(disk, item, sample, private=False)
    try:
        return Access.of(descriptor)
    finally:
        os.close(descriptor)
        sample.unlink()


def _reach(disk: Disk, item: Staging) -> int:
    """The permission bits that count: none but the owner's, below a directory that is closed."""
    for parent in ancestors(item.operation.path):
        with _directory(disk, item, parent) as directory:
            if directory is not None and not os.fstat(directory).st_mode & 0o011:
                return 0
    return 0o077


def check_writable(disk: Disk, path: str) -> None:
    """Not by opening it, which would tell a watcher that it was written."""
    place = disk.tree.find(path)
    if place is None or os.access(place.name, os.W_OK, dir_fd=place.directory, effective_ids=True):
        return
    if place.stat() is not None:
        raise StorageError(
            f"cannot write to {path!r}: {os.strerror(errno.EACCES)}; make it writable, "
            "or delete it first"
        )


def mark_of(access: Access) -> str:
    """Ends the version of a file with an ACL, so that an undo can tell whether that has changed."""
    rules = ",".join(f"{tag}:{rights}:{id}" for tag, rights, id in access.rules)
    return f"acl{zlib.crc32(rules.encode()):08x}" if rules else ""


def check_access_as_left(disk: Disk, item: Staging, left: Entry) -> None:
    """An undo must not revert a later ``chown`` or ``setfacl``."""
    operation = item.operation
    now, same_inode = access_at(disk, operation.path), entries.same_inode(operation.before, left)
    new_owners = (now.owner, now.group) != Version.of(left).owners
    mark = Version.of(left).stamp
    new_acl = mark_of(now) != mark
    # A copy of the store may have new owners and no ACLs throughout, which is no change to a file.
    # And the first release left no marks.
    if item.revives is None or item.revives[1].before.kind is Kind.LINK:
        changed_since = same_inode and (new_owners or (new_acl and bool(mark)))
    else:
        with model(disk, item) as descriptor:
            backup = Access.of(descriptor)
        new_owners &= (backup.owner, backup.group) == Version.of(item.revives[1].before).owners
        comparable = (same_inode or backup.rules) if mark else not backup.rules
        changed_since = new_owners or (new_acl and bool(comparable))
    if changed_since:
        detail = "its owner, group or ACL has changed since; change that back first"
        raise ConflictError(ConflictReason.FAILED_EXPECTATION, [operation.path], detail)
