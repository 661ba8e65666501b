"""A file's lines, in bounded memory. For every tool a line ends at LF, CRLF or CR only."""

from __future__ import annotations

import codecs
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, Final, NamedTuple

from saga_overlay.backend import cancellation

_PIECE: Final = 256 << 10
#: The most characters of a window, unless its caller has a limit. A longer line is cut.
WINDOW_CHARS: Final = 10_000_000
#: Stands for what was cut out of a line.
GAP: Final = " [...] "


class Window(NamedTuple):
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


def decoded(data: Iterable[bytes], errors: str = "strict", *, as_is: bool = False) -> Iterator[str]:
    """As UTF-8, with line feeds unless it is to stay ``as_is``. No CRLF is torn apart."""
    utf8 = codecs.getincrementaldecoder("utf-8")(errors)
    decoder, end = io.IncrementalNewlineDecoder(utf8, translate=not as_is), 0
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
        first, ending, rest = _partition(text)
        begun.append(first)
        if (size := size + len(first)) > longest:
            begun = [shorten("".join(begun))]
            size = len(begun[0])
        if ending:
            whole = max(rest.rfind("\n"), rest.rfind("\r")) + 1
            yield "".join([*begun, ending, rest[:whole]])
            begun, size = [rest[whole:]], len(rest) - whole
    if size:
        yield "".join(begun)


def split(block: str) -> Iterator[str]:
    """With their endings. ``str.splitlines`` would also break at a form feed, and others."""
    return io.StringIO(block, newline="")


def count(block: str) -> int:
    returns = block.count("\r") - block.count("\r\n") if "\r" in block else 0
    return block.count("\n") + returns + (not block.endswith(("\n", "\r")))


def window(texts: Iterable[str], offset: int, limit: int, most: int | None = None) -> Window:
    """Up to ``limit`` lines after the first ``offset``, as far as ``most`` characters go."""
    kept: list[str] = []
    room = longest = most or WINDOW_CHARS
    total, is_blank = 0, True

    def cut(line: str) -> str:
        text = line.rstrip("\r\n")
        return line if len(text) <= longest else text[:longest] + GAP + line[len(text) :]

    # The slack saves copying a very long line again for each piece of it.
    for block in blocks(texts, 2 * longest + _PIECE, cut):
        is_blank = is_blank and block.isspace()
        start, total = total, total + count(block)
        if total > offset and len(kept) < limit and room > 0:
            for line in itertools.islice(split(block), max(offset - start, 0), None):
                if ((room := room - len(line)) < 0 and kept) or len(kept) == limit:
                    break
                kept.append(cut(line))
    return Window("".join(kept), len(kept), total, is_blank)


def _partition(text: str) -> tuple[str, str, str]:
    """At its first line ending."""
    first = text.partition("\n")[0].partition("\r")[0]
    end = len(first) + (2 if text.startswith("\r\n", len(first)) else 1)
    return first, text[len(first) : end], text[end:]
