"""Git's binary patches: deflated content, or a delta as in a pack file, in base 85."""

from __future__ import annotations

import base64
import io
import re
import zlib
from typing import Final

from saga_overlay._changes.git_diff import LENGTHS
from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._patches.cursor import Cursor
from saga_overlay._patches.model import Binary, cut_off, malformed
from saga_overlay.backend import Tick

_HEADER: Final = re.compile(r"(literal|delta) ([0-9]{1,18})\s*")


def read(cursor: Cursor) -> Binary:
    """What follows ``GIT binary patch``. Git adds the way back, which is passed over."""
    forward = _block(cursor)
    if cursor.peek().startswith(("literal", "delta")):
        _block(cursor)
    return forward


def content(binary: Binary, old: bytes, at: int, tick: Tick) -> bytes:
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(binary.deflated, binary.size + 1)
    except zlib.error:
        raise damaged(at) from None
    if not inflater.eof or len(data) != binary.size:
        raise damaged(at)
    try:
        return _undelta(io.BytesIO(data), old, at, tick) if binary.is_delta else data
    except IndexError:
        raise damaged(at) from None


def damaged(at: int) -> InvalidInputError:
    return malformed(at, "this file's binary data is damaged or cut off; make the patch again")


def _block(cursor: Cursor) -> Binary:
    if not (header := _HEADER.fullmatch(cursor.take())):
        raise cut_off(cursor.taken, "binary data begins with 'literal' or 'delta' and a size")
    _check_size(size := int(header[2]), cursor.taken)
    deflated = bytearray()
    while not cursor.peek().startswith(("```", "diff ")):
        if not (line := cursor.take().strip()):
            break
        length = LENGTHS.find(line[0]) + 1
        if not length or len(line) != 1 + (length + 3) // 4 * 5:
            raise damaged(cursor.taken)
        try:
            deflated += base64.b85decode(line[1:])[:length]
        except ValueError:
            raise damaged(cursor.taken) from None
    if not deflated:
        raise cut_off(cursor.taken, "the binary data is missing")
    return Binary(header[1] == "delta", size, bytes(deflated))


def _undelta(delta: io.BytesIO, old: bytes, at: int, tick: Tick) -> bytes:
    """The format is in gitformat-pack(5). An ``IndexError`` means that it ends too soon."""

    def size() -> int:
        number = 0
        for shift in range(0, 64, 7):
            number |= ((byte := delta.read(1)[0]) & 0x7F) << shift
            if byte < 0x80:
                return number
        raise damaged(at)

    def sparse(present: int, count: int) -> int:
        return sum(delta.read(1)[0] << 8 * n for n in range(count) if present >> n & 1)

    old_size, new_size, new = size(), size(), bytearray()
    _check_size(new_size, at)
    while len(new) < new_size:
        tick(0)
        if (code := delta.read(1)[0]) & 0x80:
            start, length = sparse(code, 4), sparse(code >> 4, 3) or 0x10000
            piece = old[start : start + length]
        else:
            piece = delta.read(length := code)
        if not length or len(piece) != length:
            raise damaged(at)
        new += piece
    if (old_size, new_size) != (len(old), len(new)) or delta.read(1):
        raise damaged(at)
    return bytes(new)


def _check_size(size: int, at: int) -> None:
    if size > limits.EDIT_BYTES:
        raise malformed(at, f"a patch makes files of at most {limits.EDIT_BYTES} bytes; copy it")
