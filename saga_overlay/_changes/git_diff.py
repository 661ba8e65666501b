"""Writes changes as a diff that ``git apply`` takes. Everything here blocks.

A diff is text, so a file that is not UTF-8 goes into it as a binary one, byte for byte.
"""

from __future__ import annotations

import base64
import hashlib
import string
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from saga_overlay._changes.deltas import Delta, Version, is_executable
from saga_overlay._changes.hunks import hunks
from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError
from saga_overlay.backend import Tick

_NO_BLOB: Final = "0" * 40
#: A line of a binary patch begins with the letter that says how many bytes it holds.
LENGTHS: Final = string.ascii_uppercase + string.ascii_lowercase
ESCAPES: Final = {
    byte: f"\\{letter}" for byte, letter in zip(b'\a\b\t\n\v\f\r"\\', 'abtnvfr"\\', strict=True)
}


def diff_text(deltas: Sequence[Delta], tick: Tick) -> str:
    return "".join(f"{line}\n" for line in diff_lines(deltas, tick))


def diff_lines(deltas: Sequence[Delta], tick: Tick, *, brief: bool = False) -> list[str]:
    """They have no line ends. ``brief`` is for a person: it sums up what nobody could read."""
    lines: list[str] = []
    if not brief and sum(map(_room_for, deltas)) > limits.DIFF_BYTES:
        raise InvalidInputError(
            f"a diff holds at most {limits.DIFF_BYTES} bytes of content; ask for fewer files"
        )
    for path, old, new, _ in deltas:
        # To git, a link that becomes a file is one that goes and one that comes.
        retyped = old and new and old.entry.kind is not new.entry.kind
        for sides in [(old, None), (None, new)] if retyped else [(old, new)]:
            tick(0)
            lines += _file(path, *sides, tick, brief=brief, full=len(lines) > limits.DIFF_LINES)
    return lines


def _room_for(delta: Delta) -> int:
    if _is_same(delta.old, delta.new):
        return 0
    old, new = _size(delta.old), _size(delta.new)
    return new if old > limits.DIFF_TEXT_BYTES else old + new


def _file(
    path: str, old: Version | None, new: Version | None, tick: Tick, *, brief: bool, full: bool
) -> Iterator[str]:
    modes, same = [_mode(side) for side in (old, new)], _is_same(old, new)
    size, sizes = max(_size(old), _size(new)), f"{_size(old):,} -> {_size(new):,} bytes"
    is_shown = not (brief and (full or size > limits.DIFF_FILE_BYTES))
    contents = None
    if is_shown and not same and size <= limits.DIFF_TEXT_BYTES:
        contents = [b"".join(side.content()) if side else b"" for side in (old, new)]
        same = bool(old and new) and contents[0] == contents[1]
    if same and modes[0] == modes[1]:
        return
    yield f"diff --git {_quoted(f'a/{path}')} {_quoted(f'b/{path}')}"
    if not (old and new):
        yield f"deleted file mode {modes[0]}" if old else f"new file mode {modes[1]}"
    elif modes[0] != modes[1]:
        yield from (f"old mode {modes[0]}", f"new mode {modes[1]}")
    if same:
        return
    if not is_shown:
        yield f"{'the diff is too long' if full else 'large file'}, not shown: {sizes}"
        return
    before, after = map(_lines, contents) if contents else (None, None)
    if brief and (before is None or after is None):
        yield f"binary file, not shown: {sizes}"
        return
    if contents:
        old, new = (s and _held(s, data) for s, data in zip((old, new), contents, strict=True))
    index = f"index {_blob_id(old, tick)}..{_blob_id(new, tick)}"
    yield f"{index} {modes[0]}" if modes[0] == modes[1] else index
    if before is None or after is None:
        yield from _binary(new, tick)
    elif before or after:
        yield _marker("---", f"a/{path}" if old else None)
        yield _marker("+++", f"b/{path}" if new else None)
        yield from hunks(before, after, tick)


def _held(version: Version, data: bytes) -> Version:
    return Version(version.entry, lambda: iter([data]))


def _is_same(old: Version | None, new: Version | None) -> bool:
    return bool(old and new and old.entry.sha256 and old.entry.sha256 == new.entry.sha256)


def _size(version: Version | None) -> int:
    return version.entry.size if version else 0


def _mode(version: Version | None) -> str | None:
    if version is None:
        return None
    if version.entry.link is not None:
        return "120000"
    return "100755" if is_executable(version.entry) else "100644"


def _lines(data: bytes) -> list[str] | None:
    """``None`` if it is not text."""
    try:
        # Not splitlines(), which would hide a form feed or a lone carriage return.
        *whole, rest = data.decode().split("\n")
    except UnicodeDecodeError:
        return None
    return None if b"\0" in data else [f"{line}\n" for line in whole] + [rest] * bool(rest)


def _blob_id(version: Version | None, tick: Tick) -> str:
    if version is None:
        return _NO_BLOB
    return blob_id(version.entry.size, version.content(), tick)


def blob_id(size: int, pieces: Iterable[bytes], tick: Tick, algorithm: str = "sha1") -> str:
    """Git's name for some content."""
    digest = hashlib.new(algorithm, b"blob %d\0" % size, usedforsecurity=False)
    for piece in pieces:
        tick(0)
        digest.update(piece)
    return digest.hexdigest()


def _binary(new: Version | None, tick: Tick) -> Iterator[str]:
    packer, packed = zlib.compressobj(), bytearray()
    for piece in new.content() if new else ():
        tick(0)
        packed += packer.compress(piece)
    packed += packer.flush()
    yield from ("GIT binary patch", f"literal {_size(new)}")
    for start in range(0, len(packed), len(LENGTHS)):
        line = packed[start : start + len(LENGTHS)]
        tick(0)
        yield LENGTHS[len(line) - 1] + base64.b85encode(line, pad=True).decode()
    yield ""


def _marker(mark: str, name: str | None) -> str:
    """A tab tells where a name with a space ends."""
    return f"{mark} /dev/null" if name is None else f"{mark} {_quoted(name)}" + "\t" * (" " in name)


def _quoted(name: str) -> str:
    """As git quotes it with ``core.quotePath`` off, but for any character that is not printable."""
    if name.isprintable() and '"' not in name and "\\" not in name:
        return name
    return '"' + "".join(map(_escaped, name)) + '"'


def _escaped(char: str) -> str:
    if char.isprintable() and ord(char) not in ESCAPES:
        return char
    data = char.encode(errors="surrogateescape")
    return "".join(ESCAPES.get(byte, f"\\{byte:03o}") for byte in data)
