"""The files that a blocking ``tx.open`` gives.

They have no ``name`` and no descriptor, since a library that finds one goes around the object.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO, Final, final

import saga_overlay as so
from saga_overlay._api.streams import to_bytes
from saga_overlay._changes.content import CHUNK, chunks
from saga_overlay._runtime.bridge import Bridge
from saga_overlay._working_copy.checkout import no_room

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_READ_AHEAD: Final = 64 << 10


class _Input(io.RawIOBase):
    mode = "rb"

    def __init__(self, bridge: Bridge, reader: so.Reader) -> None:
        self._call, self._reader = bridge.call, reader

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        view = memoryview(buffer).cast("B")
        data = self._call(self._reader.read, min(len(view), 8 * CHUNK))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        if self.closed:
            raise ValueError("read of closed file")
        return self._call(self._reader.read)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        try:
            return self._call(self._reader.seek, offset, whence)
        except so.InvalidInputError as error:  # zipfile probes a short file this way.
            raise OSError(errno.EINVAL, str(error)) from None


class _Output(io.RawIOBase):
    """Streams to the transaction. From the first seek on it writes to a temporary file."""

    mode = "wb"

    def __init__(self, bridge: Bridge, writer: so.Writer) -> None:
        self._call, self.writer = bridge.call, writer
        self._streamed = 0
        self._spool: BinaryIO | None = None
        self._failure: so.StorageError | None = None

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer, /) -> int:
        if self._spool is not None:
            with self._spooled() as spool:
                return spool.write(data)
        count = self._call(self.writer.write, memoryview(data).cast("B")[: 8 * CHUNK])
        self._streamed += count
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if self._spool is None and offset == (self._streamed if whence == os.SEEK_SET else 0):
            return self._streamed
        with self._spooled() as spool:
            spool.flush()
        return spool.seek(offset, whence)

    def truncate(self, size: int | None = None, /) -> int:
        if self._spool is None and size in (None, self._streamed):
            return self._streamed
        with self._spooled() as spool:
            spool.flush()
        return spool.truncate(size)

    def finish(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._spool is not None:
            with self._spooled() as spool:
                spool.seek(0)
                for chunk in chunks(spool):
                    self._call(self.writer.write, chunk)

    def discard(self) -> None:
        self.close()
        if self._spool is not None:
            with contextlib.suppress(OSError):
                self._spool.close()

    @contextlib.contextmanager
    def _spooled(self) -> Iterator[BinaryIO]:
        try:
            if self._spool is None:
                self._spool = tempfile.TemporaryFile()  # noqa: SIM115
                self._call(self.writer._take_back, self._spool)
            yield self._spool
        except OSError as error:
            self._failure = no_room(self.writer._path, error)
            raise self._failure from error


@final
class Reader(io.BufferedReader):
    """Reads a file as the transaction sees it."""


@final
class Writer(io.BufferedWriter):
    """Collects a file's new content, which is staged when the ``with`` block ends."""

    raw: _Output

    def write(self, data: ReadableBuffer | str, /) -> int:
        """Takes text too, as UTF-8."""
        writer = self.raw.writer
        writer._check_open()  # Or the buffer would take what can never be staged.
        return super().write(to_bytes(data, writer._path) if isinstance(data, str) else data)


@contextlib.contextmanager
def reading(bridge: Bridge, reader: so.Reader) -> Iterator[Reader]:
    with _Input(bridge, reader) as raw:
        yield Reader(raw, _READ_AHEAD)


@contextlib.contextmanager
def writing(bridge: Bridge, writer: so.Writer) -> Iterator[Writer]:
    raw = _Output(bridge, writer)
    file = Writer(raw, CHUNK)
    try:
        yield file
        file.close()
        raw.finish()
    finally:
        raw.discard()
