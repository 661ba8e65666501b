"""Finds what a file held before a transaction that has not committed. It blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeAlias

from saga_overlay._changes.content import chunks, measure
from saga_overlay._protocol.history import Trace
from saga_overlay.backend import Backend

Read: TypeAlias = Callable[[], Iterator[bytes]]


def find_original(
    backend: Backend,
    id: str,
    trace: Trace,
    present: Read | None,
    take: Callable[[Iterator[bytes]], object],
) -> bool:
    """Give it to ``take``, from the ``present`` file or from a backup. False if neither has it."""
    first, holder = trace.operations[0].before, trace.holder

    def taken(read: Read, size: int, sha256: str | None) -> bool:
        """It begins with the original if so many of its bytes have that digest."""
        start = measure(start_of(read(), size))
        if fits := start.size == size and sha256 in (None, start.sha256):
            take(start_of(read(), first.size))
        return fits

    may_be_original = holder is None or first.sha256 is not None
    if present and may_be_original and taken(present, first.size, first.sha256):
        return True
    if holder is None:
        return False
    if backup := backend.open_backup(id, holder):
        with backup:
            if taken(lambda: from_start(backup), first.size, first.sha256):
                return True
    # Appended to, and then about to be replaced.
    whole = holder.before
    if present and first.sha256 is None and whole.sha256:
        return taken(present, whole.size, whole.sha256)
    return False


def from_start(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return chunks(file)


def start_of(pieces: Iterator[bytes], size: int) -> Iterator[bytes]:
    while size and (piece := next(pieces, b"")[:size]):
        size -= len(piece)
        yield piece
