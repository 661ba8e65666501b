"""Observes and undoes single operations. The private slot, not the target, says what happened."""

import errno
import hashlib
import os

from msgspec.structs import replace

from saga_overlay.backend import (
    LEAVES,
    MISSING,
    Action,
    ConflictError,
    ConflictReason,
    Entry,
    Kind,
    Observation,
    Operation,
    StorageError,
    ancestors,
)
from saga_overlay_backends.local import _appends as appends
from saga_overlay_backends.local import _entries as entries
from saga_overlay_backends.local import _spares as spares
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local import _times as times
from saga_overlay_backends.local._disk import Disk
from saga_overlay_backends.local._memo import Memo
from saga_overlay_backends.local._metadata import log
from saga_overlay_backends.local._renames import complete_swap
from saga_overlay_backends.local._space import held
from saga_overlay_backends.local._system import DIRECTORY, Place, opened
from saga_overlay_backends.local._tree import LinkInPathError, identity
from saga_overlay_backends.local._version import has_signature


def observe(disk: Disk, operation: Operation) -> Observation:
    action, path = operation.action, operation.path
    if disk.never_tried(operation):
        return Observation(landed=False, staged=operation.after.kind in LEAVES)
    if disk.recovering:
        # An earlier recoverer may have undone it and died before the flush.
        _will_change(disk, operation)
    if action is Action.APPEND:
        return _observe_append(disk, operation)
    if action is Action.MKDIR:
        landed = _current(disk, path).kind is Kind.DIRECTORY
        return Observation(landed=landed, ours=True, current=operation.after if landed else MISSING)
    slot = disk.space.slot(operation.slot)
    complete_swap(slot)
    if disk.recovering:
        spares.mend(disk, operation)
    found = _describe(disk, operation, slot)
    if action in (Action.DELETE, Action.RMDIR):
        if found.kind is Kind.MISSING:
            # With the file in neither place, it was deleted and its backup is lost.
            lost = action is Action.DELETE and _current(disk, path) == MISSING
            return Observation(landed=lost and _is_sealed(disk, operation))
        current = _current(disk, path, operation)
        ours = current.kind is Kind.MISSING and not _is_below_a_file(disk, path)
        return _displaced(disk, operation, ours, current, found)
    if disk.copied and operation.after.sample and operation.after.sample == operation.before.sample:
        # Two moved files that look alike, and no inode to tell which is where.
        return Observation(landed=True, current=_current(disk, path), backup=found)
    if action is Action.REPLACE and not _was_swapped(disk, operation, found):
        # A torn exchange that had no spare leaves the new file twice.
        torn = found.kind in LEAVES and disk.recovering and not disk.copied
        if torn and entries.same_inode(found, _current(disk, path)):
            return Observation(landed=True, ours=True, current=found, staged=True)
        return Observation(landed=False, staged=found.kind in LEAVES)
    current = _current(disk, path, operation)
    ours = _is(disk, current, operation.after, operation.before)
    if action is Action.REPLACE:
        return _displaced(disk, operation, ours, current, found)
    if found.kind is Kind.MISSING:
        landed = ours or _is_sealed(disk, operation)
    else:
        # Created by a link, with the slot's own name not yet removed.
        maybe_linked = disk.copied and not disk.renames.refuses_to_replace
        landed = ours and (entries.same_inode(found, current) or maybe_linked)
    return Observation(landed=landed, ours=ours, current=current, staged=found.kind in LEAVES)


def revert(disk: Disk, operation: Operation) -> None:
    action, path = operation.action, operation.path
    if action in (Action.DELETE, Action.RMDIR) and disk.tree.find(path) is None:
        # Another transaction made the parent, found it empty, and removed it in its rollback.
        _make_parents(disk, operation)
    if action in spares.DISPLACING:
        _ready_backup(disk, operation)
    target, slot = disk.tree.place(path), disk.space.slot(operation.slot)
    _will_change(disk, operation)
    if action is Action.APPEND:
        _revert_append(disk, operation, target)
    elif action is Action.MKDIR:
        _remove_if_empty(disk, path, target)
    elif action in (Action.DELETE, Action.RMDIR):
        disk.renames.move_back(slot, target)
    else:
        if action is Action.REPLACE:
            disk.renames.swap_now(slot, target)
        elif not _take_back(disk, operation, slot, target):
            return
        # Someone may have written since the observation. If so, their version goes back.
        if not _is(disk, _describe(disk, operation, slot), operation.after, operation.before):
            times.move_on(slot, remote=disk.volume.remote)
            (disk.renames.swap_now if action is Action.REPLACE else disk.renames.move_back)(
                slot, target
            )
            raise _contested(path)


def keep_current(disk: Disk, operation: Operation) -> str | None:
    slot = disk.space.slot(operation.slot)
    if (
        operation.action in (Action.CREATE, Action.REPLACE, Action.DELETE)
        and slot.stat() is not None
    ):
        return disk.space.keep(slot, str(operation.slot))
    return None


def restore(disk: Disk, operation: Operation) -> str | None:
    """Keep what is there now, and put the base back."""
    path, slot = operation.path, disk.space.slot(operation.slot)
    _will_change(disk, operation)
    if operation.action is Action.APPEND:
        return _restore_append(disk, operation)
    _make_parents(disk, operation)
    target = disk.tree.place(path)
    kept = None if target.stat() is None else disk.space.keep(target, str(operation.slot))
    disk.tree.unpin(path)
    if operation.action is not Action.CREATE:
        if kept is not None:
            disk.vacated.add(path)
        _ready_backup(disk, operation, replaces_ours=False)
        disk.touch(path)
        disk.renames.move_back(slot, disk.tree.place(path))
    return kept


def is_stray(disk: Disk, operation: Operation, *, committed: bool) -> bool:
    """Whether a slot holds something of someone else's, which must not be deleted with it."""
    action = operation.action
    if action in (Action.APPEND, Action.MKDIR) or (committed and action is Action.CREATE):
        return False
    if disk.never_tried(operation):
        return False
    slot = disk.space.slot(operation.slot)
    # The owner hashed it when it was displaced, and only an open descriptor could reach it since.
    status = slot.stat() if committed and not disk.recovering else None
    if status is not None and has_signature(operation.before, status):
        return False
    if _is_moved_elsewhere(disk, operation, slot, committed=committed):
        return False
    found = entries.describe(slot)
    if found.kind is Kind.DIRECTORY:
        with opened(slot, DIRECTORY) as directory:
            return bool(os.listdir(directory))
    if found.shared and entries.same_inode(found, _current(disk, operation.path)):
        return False  # Only a second name, left by a move by links that was cut short.
    journaled = found.sha256 is not None and found.sha256 in (
        operation.before.sha256,
        operation.after.sha256,
    )
    # Before the seal, a power cut can leave anything in a slot, and nothing was displaced yet.
    return found.kind is not Kind.MISSING and not journaled and _is_sealed(disk, operation)


def _is_moved_elsewhere(disk: Disk, operation: Operation, slot: Place, *, committed: bool) -> bool:
    """Whether a slot is just another name of a moved file, whatever has been written to that."""
    before, after = operation.before, operation.after
    if disk.copied or not (before.moved or after.moved) or (status := slot.stat()) is None:
        return False
    if committed:
        return entries.is_moved_file(status, before)
    return status.st_nlink > 1 and any(entries.is_moved_file(status, e) for e in (before, after))


def _displaced(
    disk: Disk, operation: Operation, ours: bool, current: Entry, backup: Entry
) -> Observation:
    base = operation.before
    if base.moved is not None and not disk.copied and _is(disk, current, base, operation.after):
        return Observation(landed=False)  # A torn rename has left it with both names.
    damaged = operation.before.kind in LEAVES and _is_damaged(disk, operation, backup)
    return Observation(landed=True, ours=ours, current=current, backup=backup, damaged=damaged)


def _is_damaged(disk: Disk, operation: Operation, backup: Entry) -> bool:
    """A backup differs from its base rightly if it is someone else's version, or was appended to.

    An overwrite through an open descriptor cannot be told from damage, so a person must look.
    """
    base = operation.before
    intact = backup.kind is Kind.MISSING or (base.sha256 and backup.sha256 == base.sha256)
    is_itself = base.moved is not None and _is(disk, backup, base, operation.after)
    if intact or is_itself or operation.slot in disk.swapped_out:
        return False
    if Kind.LINK in (base.kind, backup.kind):
        return True
    if backup.kind is not Kind.FILE or backup.size < base.size:
        return True
    digest = hashlib.sha256()
    with opened(disk.space.slot(operation.slot)) as descriptor:
        for offset in range(0, base.size, entries.CHUNK):
            digest.update(os.pread(descriptor, min(entries.CHUNK, base.size - offset), offset))
    return digest.hexdigest() != base.sha256


def _ready_backup(disk: Disk, operation: Operation, *, replaces_ours: bool = True) -> None:
    """What is due just before a backup comes back into view."""
    disk.before_naming(operation.path)
    spares.ensure(disk, operation)
    alike = replaces_ours and operation.before.sha256 == operation.after.sha256
    if operation.before.moved is not None:
        alike = operation.action is Action.DELETE  # As with mv, it keeps its time.
    if operation.before.kind is Kind.FILE and (operation.slot in disk.swapped_out or not alike):
        try:
            times.move_on(disk.space.slot(operation.slot), remote=disk.volume.remote)
        except OSError as error:
            # A full btrfs has no room even for that, and the content matters more.
            if error.errno not in system.NO_SPACE:
                raise


def _make_parents(disk: Disk, operation: Operation) -> None:
    """Only a removal journals a mode, its parent's. Any other directory gets the default."""
    parents = [*ancestors(operation.path)][:-1]
    journaled = Memo.of(operation).parent_mode
    for parent in reversed(parents):
        place = disk.tree.place(parent)
        mode = journaled | 0o700 if journaled is not None and parent == parents[0] else None
        try:
            # With its mode from the start, since the next recoverer takes it as it finds it.
            os.mkdir(place.name, mode or 0o777, dir_fd=place.directory)
        except FileExistsError:
            continue
        disk.touch(parent)
        log.warning("%r was gone, and is made anew to hold %r", parent, operation.path)
        if mode is not None:
            os.fchmod(disk.tree.directory(parent), mode)


def _is_below_a_file(disk: Disk, path: str) -> bool:
    try:
        disk.tree.place(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        return isinstance(error, NotADirectoryError)
    return False


def _will_change(disk: Disk, operation: Operation) -> None:
    if operation.action is Action.APPEND:
        disk.dirty_files.add(operation.path)
    else:
        disk.touch(operation.path)
    if operation.before.kind is Kind.MISSING:
        disk.vacated.add(operation.path)


def _describe(disk: Disk, operation: Operation, place: Place) -> Entry:
    """With a digest, unless it is the operation's moved file, which is known by its inode."""
    moved = [entry for entry in (operation.before, operation.after) if entry.moved is not None]
    status = place.stat() if moved and not disk.copied else None
    is_moved = status is not None and any(entries.is_moved_file(status, e) for e in moved)
    found = entries.describe(place, digest=not is_moved)
    if disk.copied and found.kind is Kind.FILE and any(entry.sample for entry in moved):
        return replace(found, sample=entries.sample_at(place, found.size))
    return found


def _current(disk: Disk, path: str, judging: Operation | None = None) -> Entry:
    """Only for ``judging`` an operation does it have a digest."""
    try:
        target = disk.tree.reach(path)
    except LinkInPathError as error:  # The file may be wherever that leads.
        return Entry(kind=Kind.OTHER, behind=error.link)
    if target is None:
        return MISSING
    return _describe(disk, judging, target) if judging else entries.describe(target, digest=False)


def _is(disk: Disk, found: Entry, wanted: Entry, other: Entry) -> bool:
    """Whether ``found`` is ``wanted``. A copy may have changed all modes, so there they count
    only if nothing else tells ``wanted`` from ``other``."""
    if found.kind not in LEAVES or found.kind is not wanted.kind:
        return False
    if wanted.moved is not None and not disk.copied:
        return entries.same_inode(found, wanted)
    if wanted.sha256 is None:
        return wanted.sample is not None and found.sample == wanted.sample
    if found.sha256 != wanted.sha256:
        return False
    differ_only_in_mode = wanted.sha256 == other.sha256 and wanted.mode != other.mode
    return found.mode == wanted.mode or (disk.copied and not differ_only_in_mode)


def _is_sealed(disk: Disk, operation: Operation) -> bool:
    offset = Memo.of(operation).offset
    return offset is None or offset < disk.space.sealed.length


def _was_swapped(disk: Disk, operation: Operation, found: Entry) -> bool:
    before, after = operation.before, operation.after
    if entries.same_inode(found, after) and not disk.copied:
        return False
    if disk.copied and after.sample and before.sha256:
        return found.sha256 == before.sha256 or (
            _is_sealed(disk, operation) and not _is(disk, found, after, before)
        )
    if _is(disk, found, after, before):
        # When old and new are alike, only the inode tells. In a copy either answer is right.
        return _is(disk, found, before, after) and entries.same_inode(found, before)
    is_base = _is(disk, found, before, after) if before.moved else found.sha256 == before.sha256
    return _is_sealed(disk, operation) or is_base


def _observe_append(disk: Disk, operation: Operation) -> Observation:
    current = _current(disk, operation.path)
    staged = appends.is_journaled(operation) or disk.space.slot(operation.slot).stat() is not None
    landed, ours, in_use = _is_sealed(disk, operation), False, False
    if current.kind is Kind.FILE:
        target = disk.tree.place(operation.path)
        with opened(target) as descriptor:
            short = current.size <= appends.start_of(disk, operation)
            if short and appends.has_base(operation, descriptor):
                landed = False
            elif ours := staged and _ends_with_ours(disk, operation, descriptor, current.size):
                landed = True
            elif staged and not landed:
                # A power cut can lose the seal and keep the tail, among another program's bytes.
                landed = appends.has_trace(disk, operation, descriptor)
        in_use = ours and appends.has_writer(disk, target)
    return Observation(landed=landed, ours=ours, in_use=in_use, current=current, staged=staged)


def _ends_with_ours(disk: Disk, operation: Operation, descriptor: int, size: int) -> bool:
    return (
        0 <= size - appends.start_of(disk, operation) <= operation.after.size
        and appends.has_base(operation, descriptor)
        and appends.tail_is_ours(disk, operation, descriptor, size)
    )


def _revert_append(disk: Disk, operation: Operation, target: Place) -> None:
    with opened(target) as descriptor:
        seen = os.fstat(descriptor)
        ours = _ends_with_ours(disk, operation, descriptor, seen.st_size)
    if not (ours and appends.cut_back(disk, target, seen, appends.start_of(disk, operation))):
        raise _contested(operation.path)
    disk.tried.discard(operation.slot)  # Whatever comes after the cut is someone else's.


def _restore_append(disk: Disk, operation: Operation) -> str:
    path = operation.path
    gone = StorageError(f"{path!r} no longer begins with its old content; use keep-current")
    if _current(disk, path).kind is not Kind.FILE:
        raise gone
    target = disk.tree.place(path)
    if appends.has_writer(disk, target):
        raise StorageError(
            f"another program has {path!r} open for writing; stop it first, or use keep-current"
        )
    with opened(target) as descriptor:
        seen = os.fstat(descriptor)
        if not appends.has_base(operation, descriptor):
            raise gone
        copy, size = held(disk.space.slot(operation.slot, create=True)), 0
        copy.unlink()
        with open(copy.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 0) as writer:
            while chunk := os.pread(descriptor, entries.CHUNK, size):
                system.write_all(writer.fileno(), chunk, size)
                size += len(chunk)
            if disk.durable:
                system.flush(writer.fileno())
    kept = disk.space.keep(copy, str(operation.slot))
    if disk.durable:
        # The copy must be out of the slot for good before the original is cut.
        system.flush(copy.directory)
    start = min(appends.start_of(disk, operation), size)
    if size != seen.st_size or not appends.cut_back(disk, target, seen, start):
        raise _contested(path)
    return kept


def _take_back(disk: Disk, operation: Operation, slot: Place, target: Place) -> bool:
    """Move a created file to its slot. False if it had to be deleted where it was."""
    slot.unlink()
    try:
        target.rename(slot)
    except OSError as error:
        # A full XFS has no room even for a name.
        if error.errno not in system.NO_SPACE:
            raise
        if not _is(disk, _describe(disk, operation, target), operation.after, operation.before):
            raise _contested(operation.path) from None
        target.unlink()
        return False
    return True


def _remove_if_empty(disk: Disk, path: str, target: Place) -> None:
    status, pinned = target.stat(), disk.tree.pins.get(path)
    if status is None or (pinned is not None and pinned[0] != identity(status)):
        return
    disk.tree.unpin(path)
    try:
        os.rmdir(target.name, dir_fd=target.directory)
    except OSError as error:
        # Whatever is in it is someone else's, or is reported by its own operation.
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
            raise


def _contested(path: str) -> ConflictError:
    return ConflictError(ConflictReason.DRIFT, [path])
