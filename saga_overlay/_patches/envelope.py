"""Reads the ``*** Begin Patch`` format, which OpenAI's models write. It has no line numbers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Final

from saga_overlay._changes.lines import shown
from saga_overlay._patches.cursor import Cursor, is_body, is_empty
from saga_overlay._patches.model import FilePatch, Hunk, Line, cut_off, malformed
from saga_overlay._patches.names import checked

_MARKER: Final = re.compile(
    r"\*\*\* (?:(begin patch|end patch|end of file)[\s*]*"
    r"|((?:add|delete|update) file|move to):(.*))",
    re.IGNORECASE | re.ASCII,
)
_NUMBERS: Final = re.compile(r"@@ -\d")


def marker(line: str) -> tuple[str, str]:
    """Its kind in lower case, and any name. Both are empty if the line is no marker."""
    if found := _MARKER.fullmatch(line):
        return (found[1] or found[2]).lower(), (found[3] or "").strip()
    return "", ""


def read(cursor: Cursor) -> Iterator[FilePatch]:
    cursor.take()
    while cursor:
        kind, name = marker(line := cursor.take())
        if kind == "end patch":
            return
        if kind in ("add file", "delete file", "update file"):
            yield _file(cursor, kind, checked(name, cursor.taken, new=kind == "add file"))
        elif line.strip() and cursor.next_text():
            raise malformed(
                cursor.taken,
                f"{shown(line)} is out of place; a file begins with '*** Add File:', '*** Update "
                "File:' or '*** Delete File:', and each line of a hunk with a space, '-' or '+'",
            )
    raise cut_off(cursor.taken, "'*** End Patch' is missing")


def _file(cursor: Cursor, kind: str, path: str) -> FilePatch:
    patch = FilePatch(cursor.taken, path, path, in_envelope=True)
    if kind == "delete file":
        patch.new = None
    elif kind == "add file":
        patch.old, patch.hunks = None, [_added(cursor)]
    else:
        if marker(cursor.peek())[0] == "move to":
            patch.new = checked(marker(cursor.take())[1], cursor.taken, new=True)
        while cursor and (is_body(cursor.peek()) or cursor.peek().startswith("@@")):
            if (hunk := _hunk(cursor)).lines:
                patch.hunks.append(hunk)
        if not patch.hunks and patch.new == path and marker(cursor.peek())[0]:
            raise malformed(patch.at, f"no hunk follows for {path!r}; add one, or leave it out")
    return patch


def _added(cursor: Cursor) -> Hunk:
    hunk = Hunk(cursor.taken + 1)
    _body(cursor, hunk)
    for at, line in enumerate(hunk.lines, hunk.at):
        if line.mark == "-" or (line.mark == " " and line.text.strip()):
            raise malformed(at, "each line of a new file begins with '+'; add that")
    hunk.lines = [Line("+", line.text) for line in hunk.lines]
    return hunk


def _hunk(cursor: Cursor) -> Hunk:
    hunk, has_numbers = Hunk(cursor.taken + 1), False
    while cursor.peek().startswith("@@"):
        if _NUMBERS.match(line := cursor.take()):
            has_numbers = True
        elif heading := line[2:].strip().removesuffix("@@").strip():
            hunk.headings.append(heading)
    _body(cursor, hunk)
    if marker(cursor.peek())[0] == "end of file":
        cursor.take()
        hunk.is_last = True
    if not (hunk.headings or has_numbers or hunk.side("-")):
        hunk.is_last = True  # As in Codex, lines with nothing around them go to the end.
    return hunk


def _body(cursor: Cursor, hunk: Hunk) -> None:
    """Empty lines at its end only set it apart from what follows."""
    count = filled = 0
    while cursor.taken + count < len(cursor.lines) and is_body(line := cursor.peek(count)):
        count += 1
        filled = filled if is_empty(line) else count
    cursor.take_body(hunk, filled)
    cursor.taken += count - filled
