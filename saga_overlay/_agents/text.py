"""Text as an agent sees it, with every line ending a line feed, and edits that keep the others."""

import re
from typing import Final

_ENDING: Final = r"(?:\r\n|\r(?!\n)|(?<!\r)\n)"


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


class MismatchError(Exception):
    """The text to replace is empty, is not there, or is there several times."""

    def __init__(self, text: str, old: str) -> None:
        super().__init__(f"the text to replace is there {text.count(old) if old else 0} times")
        #: Both with line feeds, for a framework that has its own words for this.
        self.text, self.old = text, old


def replace(text: str, old: str, new: str, everywhere: bool) -> tuple[str, int]:
    """The new text, and the number of replacements."""
    plain, old, new = with_line_feeds(text), with_line_feeds(old), with_line_feeds(new)
    count = plain.count(old) if old else 0
    if count == 0 or (count > 1 and not everywhere):
        raise MismatchError(plain, old)
    result = plain.replace(old, new), count
    if "\r" not in text:
        return result
    endings = re.compile(_ENDING)

    def styled(match: re.Match[str]) -> str:
        """New lines end as the line does that they go into."""
        if "\n" not in new:
            return new
        ending = endings.search(text, match.start()) or endings.search(text)
        return new.replace("\n", ending[0] if ending else "\n")

    edited = re.sub(_ENDING.join(map(re.escape, old.split("\n"))), styled, text)
    # A lone carriage return that has come to stand before a line feed would swallow a line.
    return (edited, result[1]) if with_line_feeds(edited) == result[0] else result
