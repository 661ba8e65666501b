"""Text as an agent sees it, with every line ending a line feed, and edits that keep the others."""

from collections.abc import Iterator

from saga_overlay._changes import lines
from saga_overlay._model.errors import ConflictError, ConflictReason, InvalidInputError


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


class MismatchError(Exception):
    """The text to replace is empty, is not there, or is there several times."""

    def __init__(self, text: str, old: str) -> None:
        super().__init__(f"the text to replace is there {text.count(old) if old else 0} times")
        #: Both with line feeds, for a framework that has its own words for this.
        self.text, self.old = text, old


def replace(text: str, old: str, new: str, everywhere: bool) -> tuple[str, int]:
    """The new text, and the number of replacements. Lines that stay keep their endings."""
    plain, old, new = with_line_feeds(text), with_line_feeds(old), with_line_feeds(new)
    count = plain.count(old) if old else 0
    if count == 0 or (count > 1 and not everywhere):
        raise MismatchError(plain, old)
    if "\r" not in text:
        return plain.replace(old, new), count
    if text.count("\r\n") == text.count("\r") == text.count("\n"):
        return plain.replace(old, new).replace("\n", "\r\n"), count
    before, after = lines.split(text, at_returns=True), list[str]()
    line = position = 0
    for start, end in _whole_lines(plain, old, new):
        first = line + plain.count("\n", position, start)
        after += before[line:first]
        line, position = first + plain.count("\n", start, end - 1) + 1, end
        edited = lines.split(plain[start:end].replace(old, new), at_returns=True)
        after += lines.with_endings_of(before, first, line, edited)
    return lines.join(after + before[line:]), count


def edit(path: str, data: bytes, old: str, new: str, everywhere: bool) -> tuple[bytes, int]:
    """:func:`replace` for a file's bytes, with the library's own errors."""
    text = lines.decode(data)
    if "\0" in text:
        raise InvalidInputError(f"{path!r} is binary, or UTF-16; write the whole file instead")
    if lines.mixes_encodings(text, new):
        raise InvalidInputError(
            f"{path!r} is not UTF-8, so only ASCII can be put into it; write the whole file instead"
        )
    try:
        edited, count = replace(text, old, new, everywhere)
    except MismatchError as error:
        raise _mismatch(path, error.text, error.old) from None
    if not everywhere:
        # Matches that overlap count as one, and yet it is open which of them is meant.
        plain, old = with_line_feeds(text), with_line_feeds(old)
        if plain.find(old, plain.find(old) + 1) >= 0:
            raise _mismatch(path, plain, old)
    if text.startswith(lines.BOM) and not edited.startswith(lines.BOM):
        edited = lines.BOM + edited
    return lines.encode(edited), count


def _whole_lines(plain: str, old: str, new: str) -> Iterator[tuple[int, int]]:
    """The spans of the lines that change. Matches that share a line share a span."""
    # Otherwise what follows the match joins the last new line, and so changes too.
    closes = old.endswith("\n") and new.endswith("\n")
    found, end = plain.find(old), 0
    while found >= 0:
        start = plain.rfind("\n", 0, found) + 1
        end = found + 1
        while 0 <= found < end:
            if (after := found + len(old)) >= end:
                end = plain.find("\n", after - closes) + 1 or len(plain)
            found = plain.find(old, after)
        yield start, end


def _mismatch(path: str, plain: str, old: str) -> ConflictError | InvalidInputError:
    if (first := plain.find(old)) < 0:
        have, wanted = (
            text.removesuffix("\n").split("\n") if text else [] for text in (plain, old)
        )
        detail = f"the text to replace is not there; {lines.nearest(have, wanted)}"
        return ConflictError(ConflictReason.FAILED_EXPECTATION, [path], detail)
    one, two = (plain.count("\n", 0, at) + 1 for at in (first, plain.find(old, first + 1)))
    return InvalidInputError(
        f"{path!r}: the text to replace is there {max(plain.count(old), 2)} times, first at lines "
        f"{one} and {two}; give more of the text around it, or ask to replace all"
    )
