"""Content that is to be written, wherever it is now: in memory, in the spool, or in the store."""

from __future__ import annotations

import hashlib
import io
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from saga_overlay.backend import ConflictError, ConflictReason, Stat, StorageError, temporary_file
from saga_overlay_backends.fsspec._remote import SMALL, Remote

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer


@dataclass(frozen=True, slots=True)
class Stored:
    """One version of an object. Reading it fails once the object has changed."""

    remote: Remote
    key: str
    stat: Stat

    def __len__(self) -> int:
        return self.stat.size

    def __getitem__(self, span: slice) -> bytes:
        found = self.remote.get(self.key, span.start, span.stop)
        if found is None or found[0].version != self.stat.version:
            raise ConflictError(ConflictReason.DRIFT, [self.key])
        if len(found[1]) != span.stop - span.start:
            raise StorageError(f"{self.remote.url(self.key)!r} came back cut short; try again")
        return found[1]

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        part = self.remote.driver.part
        for offset in range(start, len(self), part):
            with self.remote.buffer(len(self) - offset):
                yield self[offset : min(offset + part, len(self))]

    def sha256(self, start: int = 0) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks(start):
            digest.update(chunk)
        return digest.hexdigest()


@dataclass(slots=True)
class Extent:
    spool: Spool
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> bytes:
        return self.spool.read(self.offset + span.start, span.stop - span.start)


Content: TypeAlias = Sequence[bytes | Extent | Stored]


def size_of(content: Content) -> int:
    return sum(map(len, content))


def cut(content: Content, start: int, end: int) -> bytes:
    pieces = []
    for piece in content:
        if max(start, 0) < min(end, len(piece)):
            pieces.append(piece[max(start, 0) : min(end, len(piece))])
        start, end = start - len(piece), end - len(piece)
    return b"".join(pieces)


def md5_of(content: Content) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for start in range(0, size_of(content), SMALL):
        digest.update(cut(content, start, start + SMALL))
    return digest.hexdigest()


class Spool:
    """A transaction's staged content, in one temporary file without a name.

    Recovery never rolls forward, so staged content need not outlive the process. Kept here, it is
    uploaded once, straight to its key, and any part of it can be sent again.
    """

    def __init__(self) -> None:
        self._file = temporary_file(SMALL)
        self._lock = threading.Lock()
        self._slots: dict[int, list[Extent]] = {}
        #: The slots whose content is an object in the store.
        self.borrowed: dict[int, Stored] = {}

    def content(self, slot: int) -> Content:
        return [self.borrowed[slot]] if slot in self.borrowed else self._slots[slot]

    def add(self, data: ReadableBuffer) -> Extent:
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            size = self._file.write(data)
        return Extent(self, offset, size)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def writer(self, slot: int) -> BinaryIO:
        return io.BufferedWriter(_SlotWriter(self, self._slots.setdefault(slot, [])))

    def reader(self, slot: int) -> BinaryIO:
        return io.BufferedReader(_SlotReader(self.content(slot)))

    def close(self) -> None:
        with self._lock:
            self._file.close()


class _SlotWriter(io.RawIOBase):
    def __init__(self, spool: Spool, extents: list[Extent]) -> None:
        self._spool = spool
        self._extents = extents

    def writable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer) -> int:
        new, last = self._spool.add(data), self._extents[-1] if self._extents else None
        if last is not None and last.offset + last.size == new.offset:
            last.size += new.size
        else:
            self._extents.append(new)
        return new.size


class _SlotReader(io.RawIOBase):
    def __init__(self, content: Content) -> None:
        self._content = content
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, size_of(self._content))[whence]
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = cut(self._content, self._position, self._position + view.nbytes)
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
