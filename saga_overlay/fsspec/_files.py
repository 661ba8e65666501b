"""The file objects of a filesystem. Their content never passes through an event loop.

They have no ``name`` and no descriptor, since a library that finds one goes around the object.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import inspect
import io
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO, Final, Protocol

from saga_overlay._model.errors import InvalidInputError, StorageError
from saga_overlay._runtime.interrupts import start_in_background
from saga_overlay._runtime.monitor import logger

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class Reader(io.BufferedReader):
    mode = "rb"

    def __init__(self, path: str, file: BinaryIO) -> None:
        assert isinstance(file, io.BufferedReader)
        super().__init__(file.detach())
        self.path = path
        self.size = self.raw.seek(0, os.SEEK_END)
        self.raw.seek(0, os.SEEK_SET)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        try:
            return super().seek(offset, whence)
        except InvalidInputError as error:  # zipfile probes a short file this way.
            raise OSError(errno.EINVAL, str(error)) from None


class Content(Protocol):
    """Takes in a file that is being written. Its methods block."""

    def write(self, data: bytes) -> None: ...
    def finish(self) -> None: ...

    def release(self, *, lost: bool) -> None:
        """After ``finish``, or in its place. If it is ``lost``, nobody has been told so."""


#: These tell that the data has run out, and not that something has failed.
_ENDS: Final = (StopIteration, StopAsyncIteration, GeneratorExit)

#: That of each open file. The collector would close what it is kept in before the file itself.
_in_use: Final[set[Content]] = set()


class Writer(io.BufferedIOBase):
    """The file changes when this is closed, unless a write has failed or an error is under way."""

    _is_closed = True

    def __init__(self, path: str, mode: str, content: Content, start: Callable[[], int]) -> None:
        """``start`` tells where in the file the first write lands."""
        self.path, self.mode = path, mode
        self._content, self._start = content, start
        _in_use.add(content)
        self._written = 0
        self._is_whole, self._is_closed = True, False
        self._lock, self._pid = threading.RLock(), os.getpid()
        #: A file that is opened in order to report an error has not been cut short by it.
        self._earlier_error = sys.exception()

    @property
    def closed(self) -> bool:
        return self._is_closed

    @property
    def size(self) -> int:
        return self._start() + self._written

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def flush(self, force: bool = False) -> None:
        """Nothing shows before the close."""

    def write(self, data: ReadableBuffer, /) -> int:
        piece = data if type(data) is bytes else memoryview(data).tobytes()
        with self._lock:
            if self._is_closed:
                raise ValueError("write to closed file")
            was_whole, self._is_whole = self._is_whole, False
            self._content.write(piece)
            self._is_whole = was_whole
            self._written += len(piece)
        return len(piece)

    def close(self) -> None:
        error = sys.exception()
        if error is None or error is self._earlier_error or isinstance(error, _ENDS):
            if self._take():
                try:
                    self._finish()
                finally:
                    self._release()
        elif self._take():
            self._release()
            logger.warning("%r is not written, since it was closed after an error", self.path)
            if not _is_leaving_block(error):
                # In a ``finally`` it was on its way anyway. An ``except`` must not go on unaware.
                error.add_note(
                    f"{self.path!r} is not written, since this error may have cut it short; "
                    "if the file is whole, close it after the except block"
                )
                raise error

    def discard(self) -> None:
        """Close it, and leave the file as it was."""
        if self._take():
            self._release()

    def __exit__(self, kind: object, *_: object) -> None:
        self.close() if kind is None else self.discard()

    def __del__(self) -> None:
        """An error may have cut it short, so it is not written. Its transaction cannot commit."""

        def drop() -> None:
            logger.error("%r was never closed, and is not written; use a with block", self.path)
            self._release(lost=True)

        if not self._is_closed and self._pid == os.getpid() and self._take():
            drop() if _may_wait() else start_in_background(drop)

    def _take(self) -> bool:
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        return not was_closed

    def _release(self, *, lost: bool = False) -> None:
        _in_use.discard(self._content)
        self._content.release(lost=lost)

    def _finish(self) -> None:
        if not self._is_whole:
            raise StorageError(f"a write to {self.path!r} did not finish; write the file again")
        self._content.finish()


class Compressed:
    """Content that passes through one of fsspec's compressors."""

    def __init__(self, content: Content, compress: Callable[..., Any]) -> None:
        self._content = content
        self._outlet = _Outlet(content)
        self._compressor = compress(self._outlet, mode="w")

    def write(self, data: bytes) -> None:
        self._compressor.write(data)

    def finish(self) -> None:
        self._compressor.close()
        self._content.finish()

    def release(self, *, lost: bool) -> None:
        self._outlet.content = None
        self._content.release(lost=lost)
        self._compressor.close()


class _Outlet(io.RawIOBase):
    def __init__(self, content: Content) -> None:
        self.content: Content | None = content

    def writable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer, /) -> int:
        piece = memoryview(data).tobytes()
        if self.content is not None:
            self.content.write(piece)
        return len(piece)


class TextWriter(io.TextIOWrapper):
    buffer: Any

    def __exit__(self, kind: object, *_: object) -> None:
        self.close() if kind is None else self.buffer.discard()

    def __del__(self) -> None:
        """The inherited one would close the file beneath, and so write it."""


def _is_leaving_block(error: BaseException) -> bool:
    """Whether the caller is the end of a ``with`` block that has raised ``error``.

    The blocks of ``fsspec.open``, pandas and pyarrow close their file however they end, and do not
    pass the error on. They have more to close, so they must not be interrupted.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__exit__":
            for value in frame.f_locals.values():
                if any(one is error for one in (value if type(value) is tuple else [value])):
                    return True
    return False


def _may_wait() -> bool:
    """The collector runs in any thread, also in one that the release would have to wait for."""
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        return False
    return not threading.current_thread().name.startswith("saga-overlay")
