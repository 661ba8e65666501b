"""The handles that ``tx.open`` gives."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, BinaryIO, TypeAlias, final

import anyio
from aiofiles.threadpool.binary import AsyncBufferedReader

from saga_overlay._api.gate import Calls
from saga_overlay._changes.content import Sink, Spooler, chunks
from saga_overlay._changes.staged import Part
from saga_overlay._model.errors import InvalidInputError, StorageError, TransactionClosedError
from saga_overlay._runtime import interrupts

Bytes: TypeAlias = bytes | bytearray | memoryview | str


def to_bytes(data: object, path: str) -> bytes:
    """An immutable copy, so that the caller may reuse its buffer."""
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if not isinstance(data, str):
        raise InvalidInputError(
            f"data for {path!r} must be bytes or str, not {type(data).__name__}"
        )
    try:
        return data.encode()
    except UnicodeEncodeError as error:
        raise InvalidInputError(
            f"the text for {path!r} has a lone surrogate at index {error.start}, "
            "which UTF-8 cannot hold; fix the text, or pass bytes"
        ) from None


@final
class Reader:
    """Reads a file as the transaction sees it. Iterating gives its lines."""

    def __init__(self, file: BinaryIO) -> None:
        self._raw = file
        self._file: AsyncBufferedReader | anyio.AsyncFile[bytes] = (
            AsyncBufferedReader(file, loop=None, executor=None)
            if interrupts.on_asyncio()
            else anyio.wrap_file(file)
        )

    async def read(self, size: int = -1) -> bytes:
        """Up to ``size`` bytes, or all that are left."""
        self._check()
        return await self._file.read(size)

    async def readline(self) -> bytes:
        """The next line with its ending, or no bytes at the end of the file."""
        self._check()
        return await self._file.readline()

    async def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Go to a position, as a file's ``seek`` does, and return it."""
        self._check()
        return await self._file.seek(offset, whence)

    async def tell(self) -> int:
        """The present position."""
        self._check()
        return await self._file.tell()

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if line := await self.readline():
            return line
        raise StopAsyncIteration

    def _check(self) -> None:
        if self._raw.closed:
            raise TransactionClosedError("this file is closed; open it again")


@final
class Writer:
    """Collects a file's new content, which is staged when the ``async with`` block ends."""

    def __init__(self, path: str, spooler: Spooler, check_open: Callable[[], None]) -> None:
        self._path = path
        self._spooler = spooler
        self._sink = Sink(spooler, path)
        self._check_open = check_open
        self._calls = Calls()
        self._lock = anyio.Lock(fast_acquire=True)
        self._closed = False
        self._unfinished = 0

    def write(self, data: Bytes) -> Coroutine[Any, Any, int]:
        """Add to the content, and return the number of bytes added."""
        return self._calls.track(self._write(data))

    async def _write(self, data: Bytes) -> int:
        self._check_open()
        if self._closed:
            raise TransactionClosedError(f"{self._path!r} is closed; open it again")
        self._unfinished += 1
        piece = to_bytes(data, self._path)
        async with self._lock:
            if self._sink.add(piece):
                await interrupts.io(self._sink.drain)
        self._unfinished -= 1
        return len(piece)

    async def _take_back(self, file: BinaryIO) -> None:
        """Move what has been written to a file, and start again from nothing."""

        def move() -> None:
            with self._spooler.open_slot(self._sink.store().slot) as slot:
                file.writelines(chunks(slot))

        self._unfinished += 1
        if (data := self._sink.buffered()) is None:
            await interrupts.io(move)
        else:
            await interrupts.io(lambda: file.write(data))
        self._sink = Sink(self._spooler, self._path)
        self._unfinished -= 1

    async def _finish(self) -> Part:
        self._closed = True
        self._calls.check()
        if self._unfinished:
            raise StorageError(f"a write to {self._path!r} did not finish; write the file again")
        data = self._sink.in_memory()
        return await interrupts.io(self._sink.store) if data is None else data

    async def _discard(self) -> None:
        self._closed = True
        if self._sink.needs_discarding:
            await interrupts.io_regardless(self._sink.discard)
