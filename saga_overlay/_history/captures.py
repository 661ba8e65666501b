"""Holds the files of a snapshot: in memory, and past a limit in a temporary file."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import BinaryIO, Final, NamedTuple, TypeAlias, final

from saga_overlay._changes.content import CHUNK, chunks
from saga_overlay.backend import Backend, Entry, Kind, temporary_file

_IN_MEMORY: Final = 64 << 20
_SPILLS: Final = 3


class _Spill:
    """Its file goes with the last snapshot that has something in it."""

    def __init__(self) -> None:
        self.file = temporary_file()
        weakref.finalize(self, self.file.close)


class _Extent(NamedTuple):
    spill: _Spill
    start: int
    end: int


_Content: TypeAlias = bytes | _Extent


class Captured(NamedTuple):
    """What the next snapshot of a directory need not fetch again."""

    stamps: Mapping[str, object] = MappingProxyType({})
    files: Mapping[str, _Content] = MappingProxyType({})


@final
class Capture:
    """The copies of ``snapshot.committed``. Everything here blocks."""

    def __init__(self, backend: Backend, prefix: str, earlier: Captured) -> None:
        self._backend = backend
        self._prefix = prefix
        self.captured = earlier
        self._restored: dict[str, _Content | None] = {}
        self._spill: _Spill | None = None
        self._room = _IN_MEMORY
        self._lock = threading.Lock()

    def capture(self) -> Collection[str]:
        def keep(path: str, file: BinaryIO) -> None:
            files[path] = self._hold(chunks(file))

        files, self._restored, self._spill = dict(self.captured.files), {}, None
        self._room = _IN_MEMORY - sum(len(c) for c in files.values() if isinstance(c, bytes))
        files |= {path: self._hold(_pieces(files[path])) for path in _scattered(files)}
        stamps = self._backend.capture(self._prefix, self.captured.stamps, keep)
        self.captured = Captured(stamps, {path: files[path] for path in stamps})
        return stamps.keys()

    def changed(self, ignore: Collection[str]) -> Sequence[str]:
        return self._backend.changed(self._prefix, self.captured.stamps, ignore)

    def read(self, path: str) -> Iterator[bytes]:
        return _pieces(self.captured.files[path])

    def restore(self, path: str, was: Entry, content: Iterator[bytes]) -> None:
        self._restored[path] = self._hold(content) if was.kind is Kind.FILE else None

    def committed(self, path: str) -> Iterator[bytes]:
        """The content that :meth:`files` would give a path, which is none if it has no file."""
        content = self._restored.get(path, self.captured.files.get(path))
        return iter(()) if content is None else _pieces(content)

    def paths(self) -> list[str]:
        both = {**self.captured.files, **self._restored}
        return sorted(path for path, content in both.items() if content is not None)

    def files(self, rename: Callable[[str], str]) -> Mapping[str, bytes]:
        both = {**self.captured.files, **self._restored}
        files = {rename(path): data for path in sorted(both) if (data := both[path]) is not None}
        plain = {path: data for path, data in files.items() if isinstance(data, bytes)}
        return MappingProxyType(plain if len(plain) == len(files) else _Files(files))

    def _hold(self, pieces: Iterator[bytes]) -> _Content:
        with self._lock:
            held, size = [], 0
            for piece in pieces:
                held.append(piece)
                if (size := size + len(piece)) > self._room:
                    spill = self._spill = self._spill or _Spill()
                    start = spill.file.tell()
                    spill.file.writelines(itertools.chain(held, pieces))
                    return _Extent(spill, start, spill.file.tell())
            self._room -= size
            return b"".join(held)


@final
class _Files(Mapping[str, bytes]):
    def __init__(self, files: Mapping[str, _Content]) -> None:
        self._files = files

    def __getitem__(self, path: str) -> bytes:
        return b"".join(_pieces(self._files[path]))

    def __contains__(self, path: object) -> bool:
        return path in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _scattered(files: Mapping[str, _Content]) -> list[str]:
    """The files to move, so that only a few spills stay open, each of them mostly in use."""
    extents = {path: content for path, content in files.items() if isinstance(content, _Extent)}
    used = Counter[_Spill]()
    for extent in extents.values():
        used[extent.spill] += extent.end - extent.start
    kept = {spill for spill, size in used.most_common(_SPILLS) if 2 * size >= spill.file.tell()}
    return [path for path, extent in extents.items() if extent.spill not in kept]


def _pieces(content: _Content) -> Iterator[bytes]:
    if isinstance(content, bytes):
        yield content
        return
    for offset in range(content.start, content.end, CHUNK):
        yield os.pread(content.spill.file.fileno(), min(CHUNK, content.end - offset), offset)
