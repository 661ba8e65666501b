"""Moves content in bounded memory: into slots, and out of slots and stored files."""

from __future__ import annotations

import bisect
import contextlib
import hashlib
import io
import itertools
import os
import stat
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, BinaryIO, Final, Protocol

from saga_overlay._changes.refusals import not_a_file
from saga_overlay._changes.staged import Blob, Part
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    NotFoundError,
    StorageError,
    TransactionClosedError,
)
from saga_overlay._runtime.interrupts import as_saga_error
from saga_overlay.backend import Entry, Kind, Readable

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CHUNK: Final = 1 << 20
#: How much staged content one transaction keeps in memory.
_MEMORY: Final = 32 << 20
#: A piece of this size is worth a second thread, to hash something while it is written.
HASHED_BESIDE: Final = 8 << 20


def beside(work: Callable[[], object]) -> contextlib.AbstractContextManager[object]:
    """Another thread has done ``work``, which must not raise, by the end of the block."""
    helper = ThreadPoolExecutor(1, thread_name_prefix="saga-overlay-hash")
    try:
        helper.submit(work)
        return helper
    except RuntimeError:  # No thread is to be had, as when the interpreter exits.
        helper.shutdown(cancel_futures=True)
    work()
    return contextlib.nullcontext()


def chunks(file: BinaryIO) -> Iterator[bytes]:
    while chunk := file.read(CHUNK):
        yield chunk


def measure(pieces: Iterator[bytes]) -> Entry:
    digest, size = hashlib.sha256(), 0
    for piece in pieces:
        digest.update(piece)
        size += len(piece)
    return Entry(kind=Kind.FILE, size=size, sha256=digest.hexdigest())


def open_local(path: str, *, follow: bool) -> BinaryIO:
    """Open a regular file of this machine. A FIFO is refused, not waited for."""
    try:
        mode = os.stat(path, follow_symlinks=follow).st_mode
        if not stat.S_ISREG(mode):
            raise not_a_file(path, Kind.DIRECTORY if stat.S_ISDIR(mode) else Kind.OTHER)
        flags = getattr(os, "O_NONBLOCK", 0) | (0 if follow else getattr(os, "O_NOFOLLOW", 0))
        return open(path, "rb", buffering=0, opener=lambda name, how: os.open(name, how | flags))
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"{path!r} does not exist; check the path") from None
    except OSError as error:
        raise StorageError(f"cannot read {path!r}: {error.strerror}; check it") from error


def directory_mode(files: Readable, path: str) -> int | None:
    """That of a directory on this machine. No entry has it."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if files.local_root and stat.S_ISDIR(mode := (files.local_root / path).lstat().st_mode):
            return stat.S_IMODE(mode)
    return None


class Slots(Protocol):
    """Numbered files, for content that is too large for memory. The methods block."""

    def create_slot(self, path: str) -> tuple[int, BinaryIO]: ...
    def open_slot(self, slot: int) -> BinaryIO: ...
    def copy_to_slots(self, entries: Mapping[str, Entry]) -> dict[str, int]:
        """Slots that stand for those private entries which the storage can copy by itself."""


class Spooler:
    """Takes in staged content. Small pieces stay in memory, so they cost no thread hop."""

    def __init__(self, slots: Slots) -> None:
        self.create_slot, self.open_slot = slots.create_slot, slots.open_slot
        self.copy_to_slots = slots.copy_to_slots
        self.open: set[Sink] = set()
        self._held = 0

    def hold(self, size: int) -> bool:
        """Whether this many more bytes may stay in memory."""
        if size > CHUNK or self._held + size > _MEMORY:
            return False
        self._held += size
        return True

    def release(self, size: int) -> None:
        self._held -= size

    def published(self) -> None:
        self._held = 0

    def take(self, path: str, pieces: Iterator[bytes]) -> Part:
        """Blocks."""
        sink = Sink(self, path)
        try:
            for piece in pieces:
                if sink.add(piece):
                    sink.drain()
            data = sink.in_memory()
            return sink.store() if data is None else data
        finally:
            sink.discard()

    def spill(self, path: str, data: bytes) -> Blob:
        """Put content in a slot, however small it is. Blocks."""
        sink = Sink(self, path)
        try:
            sink.add(data)
            return sink.store()
        finally:
            sink.discard()

    def close(self) -> None:
        """Blocks until no sink can write any more."""
        for sink in list(self.open):
            sink.discard()


class Sink:
    """Collects one file's content. Draining, storing and discarding block."""

    def __init__(self, spooler: Spooler, path: str) -> None:
        self._spooler = spooler
        self._path = path
        self._buffer: list[bytes] = []
        self._buffered = 0
        self._size = 0
        self._digest = hashlib.sha256()
        self._slot: tuple[int, BinaryIO] | None = None
        self._lock = threading.Lock()
        self._discarded = False

    def add(self, data: bytes) -> bool:
        """Buffer ``data``, and say whether it is time to drain."""
        self._buffer.append(data)
        self._buffered += len(data)
        return self._buffered > CHUNK

    def drain(self) -> None:
        if self._slot is None and not self._discarded:
            self._spooler.open.add(self)
            self._slot = self._spooler.create_slot(self._path)
        with self._writing() as file:
            pieces, self._buffer, self._buffered = self._buffer, [], 0
            for piece in pieces:
                with self._hashing(piece):
                    for start in range(0, len(piece), CHUNK):
                        file.write(memoryview(piece)[start : start + CHUNK])
                self._size += len(piece)
            file.flush()  # A forked child would write what is buffered a second time.

    def buffered(self) -> bytes | None:
        """The whole content, unless some has been drained."""
        return b"".join(self._buffer) if self._slot is None else None

    def in_memory(self) -> bytes | None:
        """The whole content, if it may stay in memory."""
        return (
            self.buffered() if self._slot is None and self._spooler.hold(self._buffered) else None
        )

    def store(self) -> Blob:
        self.drain()
        with self._writing() as file:
            file.close()
        assert self._slot is not None
        self._spooler.open.discard(self)
        return Blob(self._slot[0], self._size, self._digest.hexdigest())

    @property
    def needs_discarding(self) -> bool:
        return self in self._spooler.open

    def discard(self) -> None:
        with self._lock:
            self._discarded = True
            self._spooler.open.discard(self)
            if self._slot is not None:
                with contextlib.suppress(Exception):
                    self._slot[1].close()

    def _hashing(self, piece: bytes) -> contextlib.AbstractContextManager[object]:
        """The digest has taken the piece in by the end of the block."""
        if len(piece) >= HASHED_BESIDE:
            return beside(lambda: self._digest.update(piece))
        self._digest.update(piece)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[BinaryIO]:
        with self._lock:
            if self._slot is None or self._discarded:
                if self._slot is not None:
                    self._slot[1].close()
                raise TransactionClosedError(
                    f"the transaction that writes {self._path!r} has ended"
                )
            try:
                yield self._slot[1]
            except OSError as error:
                raise StorageError(
                    f"cannot stage {self._path!r}: {error.strerror or error}; "
                    "check the storage and try again"
                ) from error


class Joined(io.RawIOBase):
    """Reads an open file, up to ``size``, and then staged parts, as one seekable file."""

    _first: BinaryIO | None = None

    def __init__(
        self,
        path: str,
        base: BinaryIO,
        size: int,
        parts: Sequence[Part],
        open_slot: Callable[[int], BinaryIO],
    ) -> None:
        self._path = path
        self._base = base
        self._parts = parts
        self._open_slot = open_slot
        # A lone blob is published by swapping its slot, which then holds the old file. The first
        # of several is left alone too, if a savepoint discards the rest.
        if parts and isinstance(parts[0], Blob):
            self._first = open_slot(parts[0].slot)
        sizes = [size, *(len(part) if isinstance(part, bytes) else part.size for part in parts)]
        self._starts = list(itertools.accumulate(sizes, initial=0))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise InvalidInputError(f"whence must be 0, 1 or 2, not {whence!r}")
        position = offset + (0, self._position, self._starts[-1])[whence]
        if position < 0:
            raise InvalidInputError(f"cannot seek to before the start of {self._path!r}")
        self._position = position
        return position

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self._next(view.nbytes)
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(self._starts[-1]), b""))

    def close(self) -> None:
        self._base.close()
        if self._first is not None:
            self._first.close()
        super().close()

    def _next(self, most: int) -> bytes:
        index = bisect.bisect_right(self._starts, self._position) - 1
        if index > len(self._parts) or not most:
            return b""
        offset = self._position - self._starts[index]
        count = min(most, self._starts[index + 1] - self._position)
        try:
            if index == 0:
                self._base.seek(offset)
                data = self._base.read(count)
            elif isinstance(part := self._parts[index - 1], bytes):
                data = part[offset : offset + count]
            else:
                data = self._read_slot(part.slot, offset, count, first=index == 1)
        except OSError as error:
            raise as_saga_error(error) from error
        if not data:
            raise ConflictError(ConflictReason.DRIFT, [self._path])
        self._position += len(data)
        return data

    def _read_slot(self, slot: int, offset: int, count: int, *, first: bool) -> bytes:
        held = self._first if first else None
        with contextlib.nullcontext(held) if held else self._open_slot(slot) as file:
            try:
                file.seek(offset)
                return file.read(count)
            except ValueError as error:  # What it reads from was closed with the session.
                raise TransactionClosedError(
                    f"the transaction that staged {self._path!r} has ended; open the file again"
                ) from error
