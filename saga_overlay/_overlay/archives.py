"""Reads the entries of a zip or tar file, which is untrusted. Everything here blocks."""

from __future__ import annotations

import contextlib
import importlib
import math
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, BinaryIO, Final, cast

from saga_overlay._changes.content import CHUNK
from saga_overlay._model import limits
from saga_overlay._model.errors import (
    InvalidInputError,
    UnsupportedError,
)
from saga_overlay._overlay.audience import Permissions
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Kind

_COMPRESSORS: Final = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_ZSTANDARD: Final = b"\x28\xb5\x2f\xfd"
_BLOCK: Final = tarfile.BLOCKSIZE
_TAR_KINDS: Final = {
    tarfile.DIRTYPE: Kind.DIRECTORY,
    tarfile.SYMTYPE: Kind.LINK,
    tarfile.LNKTYPE: Kind.FILE,
}
# From the zip format: general purpose flags, the systems that have modes, an extra field.
_ENCRYPTED: Final = 0x1
_UTF8: Final = 0x800
_UNIX: Final = (3, 19)
_UNICODE_PATH: Final = 0x7075


@dataclass(frozen=True, slots=True)
class Member:
    name: str
    kind: Kind
    size: int
    permissions: Permissions | None
    open: Callable[[], Any]
    #: In a tar: a symbolic link's target, or the entry that has a hard link's content.
    target: str | None = None


def check_size(size: int, source: str) -> None:
    if size > limits.ARCHIVE_BYTES:
        raise InvalidInputError(
            f"{source!r} unpacks to more than {limits.ARCHIVE_BYTES:,} bytes; "
            "if you trust it, unpack it yourself and name the folder"
        )


def members_of(
    file: BinaryIO, source: str, zip_encoding: str, stack: contextlib.ExitStack, monitor: Monitor
) -> Iterator[Member]:
    """The content tells the format, since a download may have any name."""
    head = file.read(_BLOCK)
    file.seek(0)
    if _is_tar(head):
        return _tar_members(_Metered(file, source, monitor))
    if head.startswith(b"PK"):
        return _zip_members(stack.enter_context(zipfile.ZipFile(file)), source, zip_encoding)
    for magic, module in _COMPRESSORS.items():
        if head.startswith(magic):
            plain = stack.enter_context(importlib.import_module(module).open(file))
            return _tar_members(_Metered(plain, source, monitor))
    if head.startswith(_ZSTANDARD):
        raise UnsupportedError(f"{source!r} is compressed with Zstandard; run 'zstd -d' on it")
    raise InvalidInputError(
        f"the source {source!r} is not a folder, nor a zip or tar file; "
        "name the folder that holds it"
    )


def _is_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return head == bytes(_BLOCK)
    return True


class _Metered:
    """Counts all that a tar unpacks to, with its headers and the entries that are passed over."""

    def __init__(self, file: BinaryIO, source: str, monitor: Monitor) -> None:
        self._file, self._source, self._monitor = file, source, monitor
        self._position = 0
        self.last = b""
        #: How much more may be read for one entry's headers, while those are being read.
        self.allowance = math.inf

    def read(self, size: int) -> bytes:
        # tarfile keeps extended headers and sparse maps in memory, whatever size they claim.
        self.allowance -= size
        if not 0 <= size <= 2 * CHUNK or self.allowance < 0:
            raise tarfile.ReadError("a header is too large")
        return self._take(size)

    def _take(self, size: int) -> bytes:
        self._monitor.check()
        self.last = self._file.read(size)
        self._position += len(self.last)
        check_size(self._position, self._source)
        return self.last

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("its entries overlap")
        while self._position < position:
            if not self._take(min(CHUNK, position - self._position)):
                raise tarfile.ReadError("it is cut short")

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True


def _tar_members(file: _Metered) -> Iterator[Member]:
    file.allowance = 2 * CHUNK
    with tarfile.TarFile(fileobj=cast(IO[bytes], file), encoding="utf-8") as archive:
        while (info := archive.next()) is not None:
            cast(Any, archive).members.clear()
            if sum(len(name) + len(text) for name, text in archive.pax_headers.items()) > CHUNK:
                raise tarfile.ReadError("a header is too large")
            file.allowance = math.inf
            kind = Kind.FILE if info.isreg() else _TAR_KINDS.get(info.type, Kind.OTHER)
            target = info.linkname if info.issym() or info.islnk() else None
            opener = partial(archive.extractfile, info)
            yield Member(info.name, kind, info.size, (info.mode, info.gid), opener, target)
            file.allowance = 2 * CHUNK
    file.allowance = math.inf
    # tarfile takes a damaged or missing header for the end, and prune would delete the rest.
    if file.last != bytes(_BLOCK):
        raise tarfile.ReadError("it is cut short, or a header is unreadable")
    # Reading to the end also has the decompressor verify its checksum.
    while rest := file.read(CHUNK):
        if rest.count(0) != len(rest):
            raise tarfile.ReadError("there is data after its end")


def _zip_name(info: zipfile.ZipInfo, source: str, encoding: str) -> str:
    """The encoding is that of names which the zip does not state in UTF-8. macOS states none."""
    if info.flag_bits & _UTF8:
        return info.orig_filename
    raw, extra = info.orig_filename.encode("cp437"), info.extra
    while len(extra) >= 4:
        tag, size = struct.unpack_from("<HH", extra)
        # With this field the name in the header is only a stand-in, such as "??.txt".
        if tag == _UNICODE_PATH and extra[4:9] == struct.pack("<BL", 1, zlib.crc32(raw)):
            return extra[9 : 4 + size].decode()
        extra = extra[4 + size :]
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"the name {error.object[:200]!r} in {source!r} is not in the encoding {encoding}; "
            "name the right one with --zip-encoding or zip_encoding=, such as cp437 or cp850 "
            "(Western), cp932 (Japanese) or gbk (Chinese)"
        ) from None


def _zip_members(archive: zipfile.ZipFile, source: str, encoding: str) -> Iterator[Member]:
    def open_member(info: zipfile.ZipInfo, name: str) -> IO[bytes]:
        if info.flag_bits & _ENCRYPTED:
            raise UnsupportedError(
                f"{name!r} in {source!r} is encrypted; unpack it yourself and name the folder"
            )
        # zipfile unpacks the other methods without a bound on memory.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedError(
                f"{name!r} in {source!r} is not compressed with Deflate; "
                "unpack it yourself and name the folder"
            )
        return archive.open(info)

    _check_directory(archive)
    for info in archive.infolist():
        name = _zip_name(info, source, encoding)
        mode = info.external_attr >> 16 if info.create_system in _UNIX else 0
        if stat.S_IFMT(mode) not in (0, stat.S_IFREG, stat.S_IFDIR):
            kind = Kind.LINK if stat.S_ISLNK(mode) else Kind.OTHER
        elif name.endswith(("/", "\\")) or stat.S_ISDIR(mode):
            if info.file_size:
                raise zipfile.BadZipFile(f"the directory {name} has content")
            kind = Kind.DIRECTORY
        else:
            kind = Kind.FILE
        # A bare 0o600 is what Python writes when it was given no mode.
        permissions = None if mode in (0, 0o600) else (mode, None)
        yield Member(name, kind, info.file_size, permissions, partial(open_member, info, name))


def _check_directory(archive: zipfile.ZipFile) -> None:
    """zipfile lets one wrong length swallow the entries that follow, or a name go unchecked."""
    for info in archive.infolist():
        if b"PK\1\2" in info.comment + info.extra:
            raise zipfile.BadZipFile("its directory is inconsistent")
        if "\0" in info.orig_filename:
            raise zipfile.BadZipFile("a name contains a NUL character")
