"""A file's lines, in bounded memory. For every tool a line ends at LF, CRLF or CR only."""

from __future__ import annotations

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, Final, NamedTuple

from saga_overlay.backend import cancellation

_PIECE: Final = 256 << 10
#: A window ends with the line that takes it past this many characters. A longer line is cut.
WINDOW_CHARS: Final = 10_000_000
#: Stands for what was cut out of a line.
GAP: Final = " [...] "


class Window(NamedTuple):
    #: With line feeds.
    text: str
    #: How many lines it has, and how many the file has.
    lines: int
    total: int
    #: The whole file is white space.
    is_blank: bool


def pieces(file: BinaryIO) -> Iterator[bytes]:
    while piece := file.read(_PIECE):
        cancellation.get().check()
        yield piece


def decoded(data: Iterable[bytes], errors: str = "strict") -> Iterator[str]:
    """As UTF-8, with line feeds."""
    utf8 = codecs.getincrementaldecoder("utf-8")(errors)
    decoder, end = io.IncrementalNewlineDecoder(utf8, translate=True), 0
    try:
        for piece in data:
            end += len(piece)
            yield decoder.decode(piece)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        if not (start := end - len(error.object)):
            raise
        # Its own message would count from the start of the piece.
        raise UnicodeError(
            f"'utf-8' codec can't decode byte {error.object[error.start]:#04x} "
            f"in position {start + error.start}: {error.reason}"
        ) from None


def blocks(texts: Iterable[str], longest: int, shorten: Callable[[str], str]) -> Iterator[str]:
    """Runs of whole lines. One that outgrows ``longest`` is shortened, each time that it does."""
    begun: list[str] = []
    size = 0
    for text in texts:
        first, ending, rest = text.partition("\n")
        begun.append(first)
        if (size := size + len(first)) > longest:
            begun = [shorten("".join(begun))]
            size = len(begun[0])
        if ending:
            whole = rest.rfind("\n") + 1
            yield "".join([*begun, ending, rest[:whole]])
            begun, size = [rest[whole:]], len(rest) - whole
    if size:
        yield "".join(begun)


def split(block: str) -> Iterator[str]:
    """With their endings. ``str.splitlines`` would also break at a form feed, and others."""
    return io.StringIO(block, newline="\n")


def count(block: str) -> int:
    return block.count("\n") + (not block.endswith("\n"))


def window(texts: Iterable[str], offset: int, limit: int) -> Window:
    """Up to ``limit`` lines, after the first ``offset``."""
    kept: list[str] = []
    total, room, is_blank = 0, WINDOW_CHARS, True
    # The slack saves copying a very long line again for each piece of it.
    for block in blocks(texts, 2 * WINDOW_CHARS, _cut):
        is_blank = is_blank and block.isspace()
        start, total = total, total + count(block)
        if total > offset and len(kept) < limit and room > 0:
            for index, line in enumerate(split(block), start):
                if index >= offset and len(kept) < limit and room > 0:
                    kept.append(_cut(line))
                    room -= len(line)
    return Window("".join(kept), len(kept), total, is_blank)


def _cut(line: str) -> str:
    if len(line) <= WINDOW_CHARS + 1:
        return line
    return line[:WINDOW_CHARS] + GAP + "\n" * line.endswith("\n")
