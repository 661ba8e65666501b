"""The form that every private entry has: a checksum, a line of JSON, and perhaps some content."""

from __future__ import annotations

import hashlib
import io
import zlib
from collections.abc import Callable, Collection
from typing import BinaryIO, Final, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from saga_overlay._changes.content import measure
from saga_overlay._model.errors import SagaError, StorageError, UnsupportedError
from saga_overlay._protocol.records import FORMAT
from saga_overlay.backend import MISSING, Entry, Readable

#: No entry but a blob is larger.
_BYTES: Final = 64 << 20


class Header(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: int


_H = TypeVar("_H", bound=Header)


def digest_of(name: str, digits: int = 32) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:digits]


def encode(header: Header, body: bytes = b"") -> bytes:
    line = msgspec.json.encode(header)
    return b"%08x %s\n%s" % (zlib.crc32(line), line, body)


def decode(
    data: bytes, kind: type[_H], damaged: Callable[[str], SagaError] = StorageError
) -> tuple[_H, bytes]:
    """``damaged`` makes the error, from what is wrong."""
    first, _, body = data.partition(b"\n")
    checksum, _, line = first.partition(b" ")
    if checksum != b"%08x" % zlib.crc32(line):
        raise damaged("it does not match its checksum")
    try:
        if (found := msgspec.json.decode(line, type=Header).format) > FORMAT:
            raise UnsupportedError(
                f"a draft or key has format {found}, and this release reads up to {FORMAT}; "
                "upgrade saga-overlay"
            )
        return msgspec.json.decode(line, type=kind), body
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise damaged(f"it is malformed: {error}") from None


def fetch(
    backend: Readable, paths: Collection[str], take: Callable[[str, bytes], object]
) -> dict[str, Entry]:
    """Give ``take`` each entry that exists, in any thread. Returns what was seen. Blocks."""
    seen = dict.fromkeys(paths, MISSING)

    def keep(path: str, file: BinaryIO) -> None:
        size = min(file.seek(0, io.SEEK_END), _BYTES)
        file.seek(0)
        take(path, data := file.read(size))
        seen[path] = measure(iter([data]))

    for path, version in backend.fetch(seen.keys(), keep).items() if seen else ():
        if version:
            seen[path] = replace(seen[path], version=version)
    return seen
