"""Appends in place, beside other programs that do. The undo is a truncation, if that is safe."""

import binascii
import contextlib
import hashlib
import io
import os
import time
from typing import Annotated, BinaryIO, Final, Literal

import msgspec

from saga_overlay.backend import Action, ConflictError, ConflictReason, Operation, Staging
from saga_overlay_backends.local import _sharing as sharing
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local._disk import Disk
from saga_overlay_backends.local._entries import CHUNK
from saga_overlay_backends.local._memo import Memo
from saga_overlay_backends.local._space import SLOTS_BESIDE_JOURNAL, Space
from saga_overlay_backends.local._system import Place, opened

_ANCHOR_BYTES: Final = 4096
#: So much of a tail is searched for.
_HEAD_BYTES: Final = 64
_JOURNALED_BYTES: Final = 64 << 10
#: A tail up to this size takes one write, which no other program's append can split.
_WRITE_BYTES: Final = 16 << 20
_NOTE: Final = ".offset"


class _Note(msgspec.Struct):
    """Where a tail begins, if that is not where the journal says."""

    format: Literal[1]
    offset: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


def fits_in_journal(item: Staging) -> bool:
    """A short tail needs no slot then, which saves a flush. Not if the journal would reveal it."""
    operation = item.operation
    return (
        item.data is not None
        and len(item.data) <= _JOURNALED_BYTES
        and operation.slot < SLOTS_BESIDE_JOURNAL
        and (operation.before.mode or 0) & 0o044 == 0o044
    )


def memo(offset: int, descriptor: int, item: Staging) -> str:
    tail = None
    if item.data is not None and fits_in_journal(item):
        tail = binascii.b2a_base64(item.data, newline=False).decode()
    return Memo(offset, anchor=anchor(descriptor, item.operation.before.size), tail=tail).encode()


def is_journaled(operation: Operation) -> bool:
    return operation.action is Action.APPEND and Memo.of(operation).tail is not None


def has_base(operation: Operation, descriptor: int) -> bool:
    base = operation.before.size
    wanted = Memo.of(operation).anchor
    return os.fstat(descriptor).st_size >= base and anchor(descriptor, base) == wanted


def _tail(space: Space, operation: Operation) -> BinaryIO:
    if (tail := Memo.of(operation).tail) is None:
        return open(space.slot(operation.slot).open(), "rb")
    try:
        return io.BytesIO(binascii.a2b_base64(tail))
    except ValueError:
        return io.BytesIO()  # Then no tail is ours.


def anchor(descriptor: int, size: int) -> str:
    """Recognises the base by its last bytes, at a cost that does not grow with the file."""
    start = max(0, size - _ANCHOR_BYTES)
    return hashlib.sha256(os.pread(descriptor, size - start, start)).hexdigest()[:32]


def append(disk: Disk, operation: Operation, descriptor: int) -> bool:
    """Copy the tail to a file opened with ``O_APPEND``. False if another's append has split it."""
    done = 0
    with _tail(disk.space, operation) as tail:
        while chunk := tail.read(min(operation.after.size - done, _WRITE_BYTES)):
            written = os.write(descriptor, chunk)
            start = os.lseek(descriptor, 0, os.SEEK_CUR) - written - done
            if not done:
                _note_start(disk, operation, start)
            elif start != disk.offsets[operation.slot]:
                return False
            tail.seek(done := done + written)
    return True


def start_of(disk: Disk, operation: Operation) -> int:
    """Where the tail begins. If its note was lost, the wrong bytes are seen not to be ours."""
    if operation.slot in disk.offsets:
        return disk.offsets[operation.slot]
    try:
        with opened(disk.space.beside(operation.slot, _NOTE)) as descriptor:
            return msgspec.json.decode(os.read(descriptor, 256), type=_Note).offset
    except (FileNotFoundError, ValueError, msgspec.DecodeError):
        return operation.before.size


def _note_start(disk: Disk, operation: Operation, start: int) -> None:
    disk.offsets[operation.slot] = start
    if start != operation.before.size:
        with contextlib.suppress(OSError):
            note = disk.space.beside(operation.slot, _NOTE, create=True)
            with open(note.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
                if disk.space.shared:
                    sharing.share(file.fileno(), note.directory)
                file.write(msgspec.json.encode(_Note(1, start)))
            disk.dirty_slots.append(note)


def tail_is_ours(disk: Disk, operation: Operation, descriptor: int, end: int) -> bool:
    """Whether the new bytes up to ``end`` are the start of our tail. A power cut can zero some."""
    with _tail(disk.space, operation) as tail:
        for offset in range(start_of(disk, operation), end, CHUNK):
            count = min(CHUNK, end - offset)
            found, ours = os.pread(descriptor, count, offset), tail.read(count)
            if len(found) != len(ours):
                return False
            if found != ours and any(a and a != b for a, b in zip(found, ours, strict=True)):
                return False
    return True


def has_trace(disk: Disk, operation: Operation, descriptor: int) -> bool:
    """Whether the tail, whole, cut short or zeroed, may be somewhere among the new bytes."""
    with _tail(disk.space, operation) as tail:
        head = tail.read(_HEAD_BYTES)
    window, offset = b"", operation.before.size
    while head and (chunk := os.pread(descriptor, CHUNK, offset)):
        window, offset = window[-_HEAD_BYTES:] + chunk, offset + len(chunk)
        if head in window or 0 in chunk:
            return True
    return any(window.endswith(head[:size]) for size in range(1, len(head)))


def has_writer(disk: Disk, target: Place) -> bool:
    """Whether the file is known to be open for writing, and for longer than a moment."""
    if disk.volume.remote:  # There a lease can be refused for no such reason.
        return False
    with opened(target) as descriptor:
        for pause in (0, 0.005, 0.05):
            time.sleep(pause)
            with system.lease(descriptor, exclusive=False) as alone:
                if alone:
                    return False
    return True


def refuse_if_written(disk: Disk, path: str) -> None:
    """An undo replaces the file, and whoever has it open would go on appending to the old one."""
    target = disk.tree.find(path)
    with contextlib.suppress(FileNotFoundError):  # Publishing reports that.
        if target is not None and has_writer(disk, target):
            detail = "another program has it open for writing; stop that first"
            raise ConflictError(ConflictReason.FAILED_EXPECTATION, [path], detail)


def cut_back(disk: Disk, target: Place, seen: os.stat_result, size: int) -> bool:
    """Truncate a file that is still as ``seen``, unless that could take another's append along.

    No truncation is conditional, so a lease keeps others out between the check and the cut.
    A reader stands in the way of that lease, but is no reason to refuse.
    """

    def cut(descriptor: int) -> bool:
        now = os.fstat(descriptor)
        if unchanged := os.path.samestat(now, seen) and now.st_size == seen.st_size:
            os.ftruncate(descriptor, size)
        return unchanged

    with opened(target, os.O_RDWR) as descriptor, system.lease(descriptor, exclusive=True) as alone:
        if alone:
            return cut(descriptor)
    if has_writer(disk, target):
        return False
    with opened(target, os.O_RDWR) as descriptor:
        return cut(descriptor)
