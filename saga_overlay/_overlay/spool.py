"""A private copy of a source that is dear to read twice, or cannot be read in sorted order."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from typing import final

from saga_overlay._changes.content import CHUNK
from saga_overlay._model.errors import StorageError
from saga_overlay._overlay.audience import Permissions
from saga_overlay._overlay.tree import Origin, Pieces, Reader


@final
class Spool(Reader):
    """One temporary file without a name: no entry becomes a path, and a kill leaves nothing."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.size = 0
        #: Of the files and directories that have any.
        self.modes: dict[str, Permissions] = {}
        self._index: dict[str, tuple[int, int]] = {}
        with self._explained():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def add(self, path: str, pieces: Iterable[bytes]) -> None:
        start = self.size
        for piece in pieces:
            rest = memoryview(piece)
            with self._explained():
                while rest:
                    rest = rest[self._file.write(rest) :]
            self.size += len(piece)
        self._index[path] = start, self.size - start

    def clear(self) -> None:
        with self._explained():
            self.size = self._file.truncate(self._file.seek(0))
        self._index.clear()

    def read(self, path: str) -> tuple[int, bool | None, Pieces]:
        (start, size), known = self._index[path], self.modes.get(path)
        executable = None if known is None else bool(known[0] & stat.S_IXUSR)
        return size, executable, self._pieces(start, start + size)

    def permissions(self, path: str) -> Permissions | None:
        return self.modes.get(path)

    def close(self) -> None:
        self._file.close()

    def _pieces(self, start: int, end: int) -> Pieces:
        for offset in range(start, end, CHUNK):
            yield os.pread(self._file.fileno(), min(CHUNK, end - offset), offset)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot keep a temporary copy of {self.origin.name!r}: {error.strerror}; "
                "set TMPDIR to a directory with room for it"
            ) from error
