"""Appends in place. The slot holds the tail, and the undo is a truncation."""

import hashlib
import os
from typing import Final

from saga_overlay_backends.local._entries import CHUNK
from saga_overlay_backends.local._system import Place, opened

_ANCHOR_BYTES: Final = 4096


def anchor(descriptor: int, size: int) -> str:
    """Recognises the base by its last bytes, at a cost that does not grow with the file."""
    start = max(0, size - _ANCHOR_BYTES)
    return hashlib.sha256(os.pread(descriptor, size - start, start)).hexdigest()[:32]


def append(slot: Place, descriptor: int, base: int) -> bool:
    """Copy the tail to a file opened with ``O_APPEND``. False if someone else appended first."""
    end = base
    with opened(slot) as tail:
        while chunk := os.pread(tail, CHUNK, end - base):
            written = os.write(descriptor, chunk)
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            if position != end + written:
                if end == base and os.fstat(descriptor).st_size == position:
                    os.ftruncate(descriptor, position - written)
                    return False
                raise FileExistsError("someone else appended to it at the same time")
            end = position
    return True


def tail_is_ours(slot: Place, descriptor: int, base: int, size: int) -> bool:
    """Whether bytes ``base`` to ``size`` are the start of our tail. A power cut can zero some."""
    with opened(slot) as tail:
        for offset in range(base, size, CHUNK):
            count = min(CHUNK, size - offset)
            found, ours = os.pread(descriptor, count, offset), os.pread(tail, count, offset - base)
            if len(found) != len(ours):
                return False
            if found != ours and any(a and a != b for a, b in zip(found, ours, strict=True)):
                return False
    return True
