"""Reads one version of an object, and fetches little more of it than is asked for."""

from __future__ import annotations

import io
import os
from typing import TYPE_CHECKING, Final

from saga_overlay_backends.fsspec._content import Stored

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

#: What is fetched as a file is opened, and beyond the first read after a seek.
FIRST: Final = 32 << 10


class Ranges(io.RawIOBase):
    """It reads further ahead for as long as each request begins where the last one ended."""

    def __init__(self, stored: Stored, head: bytes) -> None:
        self._stored = stored
        self._start, self._window = 0, head
        self._ahead = FIRST
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._stored))[whence]
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        view, position, size = memoryview(buffer), self._position, len(self._stored)
        if position >= size:
            return 0
        end = self._start + len(self._window)
        if not self._start <= position < end:
            most = self._stored.remote.driver.part
            self._ahead = min(4 * self._ahead, most) if position == end else FIRST
            stop = min(position + min(view.nbytes + self._ahead, most), size)
            self._start, self._window = position, self._stored[position:stop]
        data = memoryview(self._window)[position - self._start :][: view.nbytes]
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
