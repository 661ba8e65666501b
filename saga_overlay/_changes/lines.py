"""Lines of text with their endings, for edits and patches. No I/O.

Bytes that are not UTF-8 are held as surrogates, so that they come out as they went in.
"""

import difflib
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from saga_overlay._changes.hunks import equal_runs

BOM: Final = "\ufeff"
#: Bounds on the search for the nearest text, and on how much of it a message shows.
_VOTES, _COMPARED, _SHOWN_LINES, _SHOWN_CHARS = 200_000, 2000, 7, 200


def decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def is_utf8(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def mixes_encodings(text: str, added: str) -> bool:
    """Whether both go beyond ASCII, and only one of them in UTF-8."""
    return not (text.isascii() or added.isascii()) and is_utf8(text) != is_utf8(added)


def split(text: str, *, at_returns: bool) -> list[str]:
    """Each line has its ending. To an editor a lone carriage return is one, and to git it isn't."""
    return io.StringIO(text, newline="" if at_returns else "\n").readlines()


def bare(line: str) -> str:
    return line.rstrip("\r\n")


def ending(line: str) -> str:
    return line[len(bare(line)) :]


def ending_near(lines: Sequence[str], index: int) -> str:
    """That of this line, or of the last one that has any."""
    index = min(index, len(lines) - 1)
    return next(filter(None, map(ending, lines[max(index - 1, 0) : index + 1][::-1])), "\n")


def with_endings_of(lines: Sequence[str], start: int, end: int, new: Sequence[str]) -> list[str]:
    """``new`` as it replaces ``lines[start:end]``.

    A line that stays keeps its bytes. Any other ends as the one does whose place it takes.
    """
    before, after = (
        [bare(line) + "\n" * bool(ending(line)) for line in side]
        for side in (lines[start:end], new)
    )
    result: list[str] = []
    old = start
    for run in equal_runs(before, after):
        last = max(start + run.a - 1, start)
        for place, line in enumerate(after[len(result) : run.b], old):
            result.append(line.replace("\n", ending_near(lines, min(place, last))))
        old = start + run.a + run.size
        result += lines[old - run.size : old]
    return result


def join(lines: Iterable[str]) -> str:
    """An empty line's line feed must not pair up with a lone carriage return before it."""
    pairs = itertools.pairwise(itertools.chain([""], lines))
    return "".join("\r\n" if b == "\n" and a.endswith("\r") else b for a, b in pairs)


def nearest(lines: Sequence[str], wanted: Sequence[str], hint: int = 0) -> str:
    """For a message: the text most like ``wanted``, and where it differs. Neither has endings."""
    if not lines:
        return "the file is empty"
    if (start := _most_alike(lines, wanted, hint)) is None:
        start, head = min(hint, len(lines) - 1), "nothing in the file is like it; see"
    else:
        head = "the nearest text is at"
    found = lines[start : start + len(wanted)]
    same = next((n for n, line in enumerate(found) if line != wanted[n]), len(found))
    first = max(min(same - _SHOWN_LINES // 2, len(found) - _SHOWN_LINES), 0)
    told = [f"{head} line {start + 1}:"]
    for number, line in enumerate(found[first : first + _SHOWN_LINES], start + first + 1):
        told.append(f"  {number}: {shown(line)}")
    if same < len(wanted):
        where = f"line {start + same + 1}" if same < len(found) else "the end of the file"
        told.append(f"expected at {where}: {shown(wanted[same])}")
    return "\n".join(told)


def shown(line: str) -> str:
    """Quoted, so that white space can be seen and no control character reaches a terminal."""
    return repr(line[:_SHOWN_CHARS]) + "..." * (len(line) > _SHOWN_CHARS)


def _most_alike(lines: Sequence[str], wanted: Sequence[str], hint: int) -> int | None:
    offsets = {line.strip(): n for n, line in reversed(list(enumerate(wanted))) if line.strip()}

    def starts() -> Iterator[int]:
        for number, line in enumerate(lines):
            if (offset := offsets.get(line.strip())) is not None:
                yield max(number - offset, 0)

    if votes := Counter(itertools.islice(starts(), _VOTES)):
        return max(votes, key=lambda start: (votes[start], -abs(start - hint)))
    first, longest = max(hint - _COMPARED // 2, 0), max(offsets, key=len, default="")
    around = [line.strip()[:_SHOWN_CHARS] for line in lines[first : first + _COMPARED]]
    close = difflib.get_close_matches(longest[:_SHOWN_CHARS], around, 1) if longest else []
    return max(first + around.index(close[0]) - offsets[longest], 0) if close else None
