"""Reads one file of a unified diff, with or without git's headers.

A hunk ends where its lines do, since models miscount. The counts only settle what the lines leave
open: whether the text after a hunk belongs to it, and whether the last one is whole.
"""

from __future__ import annotations

import re
from typing import Final

from saga_overlay._changes.lines import shown
from saga_overlay._patches import binary, names
from saga_overlay._patches.cursor import Cursor, is_body, is_empty
from saga_overlay._patches.model import (
    CHANGES,
    EXECUTABLE,
    FILE,
    LINK,
    FilePatch,
    Hunk,
    Line,
    cut_off,
    malformed,
)

FENCES: Final = ("```", "~~~")
_RANGES: Final = re.compile(r"@@ *-(\d{1,12})(?:,(\d{1,12}))? +\+\d{1,12}(?:,(\d{1,12}))? *@@")
_GIT_FIELD: Final = re.compile(
    r"((?:old|new|new file|deleted file) mode|(?:rename|copy) (?:from|to)|(?:dis)?similarity index"
    r"|index) (.*)"
)
_IDS: Final = re.compile(r"([0-9a-f]{7,64})\.\.([0-9a-f]{7,64})")
_EMPTY_IDS: Final = ("e69de29", "473a0f4")
#: The time that ``diff -N`` gives a missing file, in any zone.
_EPOCH: Final = re.compile(r"\s(1970-01-01|1969-12-31) \d\d:\d\d:00")
#: Markdown's lists and rules, which begin as a removed line does.
_MARKDOWN: Final = re.compile(r"- [\w`*\"']|---+\s*$")
_NEXT_PATCH: Final = re.compile(r"@@|\*\*\* Begin Patch|From [0-9a-f]{40}")


def begins(cursor: Cursor, ahead: int = 0) -> bool:
    line = cursor.peek(ahead)
    return line.startswith("diff --git ") or (
        line.startswith("--- ") and cursor.peek(ahead + 1).startswith("+++ ")
    )


def read(cursor: Cursor) -> FilePatch:
    patch, fields = FilePatch(cursor.taken + 1), dict[str, str]()
    if is_git := cursor.peek().startswith("diff --git "):
        patch.old = patch.new = names.of_git_header(cursor.take())
        while found := _GIT_FIELD.fullmatch(cursor.peek()):
            fields[found[1]] = found[2]
            cursor.take()
    if cursor.peek().rstrip() == "GIT binary patch":
        cursor.take()
        patch.binary = binary.read(cursor)
    elif cursor.peek().startswith("--- ") and begins(cursor):
        _text(cursor, patch, fields, is_git=is_git)
    elif cursor.peek().startswith("@@"):
        _hunks(cursor, patch, is_git=True)
    _take_fields(patch, fields)
    if not (patch.hunks or patch.binary or cursor.peek().startswith("Binary files ")):
        _check_bare_header(cursor, patch, fields)
    if not (patch.old or patch.new):
        raise malformed(patch.at, "it names no file; add '--- a/NAME' and '+++ b/NAME'")
    patch.old = patch.old and names.checked(patch.old, patch.at)
    patch.new = patch.new and names.checked(patch.new, patch.at, new=patch.new != patch.old)
    return patch


def _text(cursor: Cursor, patch: FilePatch, fields: dict[str, str], *, is_git: bool) -> None:
    markers, at = (cursor.take(), cursor.take()), cursor.taken - 1
    old, new = map(names.of_marker, markers)
    if "" in (old, new):
        raise malformed(at, "a name is missing; write '--- a/NAME' and '+++ b/NAME'")
    _hunks(cursor, patch, is_git=is_git)
    if name := patch.new:
        if not all(side is None or f"/{side}".endswith(f"/{name}") for side in (old, new)):
            raise malformed(at, f"the 'diff --git' line has another name, {shown(name)}")
        patch.old, patch.new = old and name, new and name
    elif not fields.keys() & {"rename from", "copy from"}:
        patch.old, patch.new = names.of_markers(old, new, at)
    if old is None:
        for hunk in patch.hunks:  # In a new file, an empty line can only have lost its "+".
            hunk.lines = [Line("+", "\n") if s == (" ", "\n") else s for s in hunk.lines]
    if not patch.hunks:
        if not (old is None and cursor.next_text().startswith(("diff ", "--- ", *FENCES))):
            raise cut_off(cursor.taken, "no hunk follows the names of the files")
        fields.setdefault("new file mode", FILE)
    elif not is_git and len(patch.hunks) == 1:
        if _EPOCH.search(markers[0]) and not patch.hunks[0].side("-"):
            patch.old = None
        elif _EPOCH.search(markers[1]) and not patch.hunks[0].side("+"):
            patch.new = None


def _take_fields(patch: FilePatch, fields: dict[str, str]) -> None:
    ids, _, mode = fields.get("index", "").strip().partition(" ")
    if found := _IDS.fullmatch(ids):
        patch.old_id, patch.new_id = found.groups()
    patch.old_mode = _mode(fields.get("old mode") or fields.get("deleted file mode") or mode, patch)
    patch.new_mode = _mode(fields.get("new mode") or fields.get("new file mode") or mode, patch)
    if ("old mode" in fields) != ("new mode" in fields):
        raise cut_off(patch.at, "'old mode' and 'new mode' come as a pair")
    for verb in ("rename", "copy"):
        old, new = (names.unquoted(fields.get(f"{verb} {end}", "")) for end in ("from", "to"))
        if bool(old) != bool(new):
            raise cut_off(patch.at, f"'{verb} from' and '{verb} to' come as a pair")
        if old:
            patch.old, patch.new, patch.is_copy = old, new, verb == "copy"
    if "new file mode" in fields:
        patch.old, patch.is_copy = None, False
    if "deleted file mode" in fields:
        patch.new, patch.is_copy = None, False


def _mode(text: str, patch: FilePatch) -> str | None:
    if re.fullmatch("100[0-7]{3}", text := text.strip()):
        return EXECUTABLE if int(text, 8) & 0o100 else FILE
    if text not in ("", LINK):
        what = "a submodule" if text == "160000" else f"the mode {shown(text)}"
        raise malformed(patch.at, f"{what} is no file or link; leave it out")
    return text or None


def _check_bare_header(cursor: Cursor, patch: FilePatch, fields: dict[str, str]) -> None:
    """Only an empty file, a mode, a rename and a copy need no content."""
    if patch.old and patch.new:
        is_whole = (
            (patch.old != patch.new or patch.old_mode != patch.new_mode)
            and patch.old_id == patch.new_id
            and fields.get("similarity index", "100%").strip() == "100%"
        )
    elif id := patch.new_id if patch.new else patch.old_id:
        is_whole = id.startswith(_EMPTY_IDS)
    else:
        is_whole = cursor.next_text().startswith(("diff ", "--- ", *FENCES))
    if not is_whole or (cursor.peek().startswith(CHANGES) and cursor.peek().rstrip() != "--"):
        if line := cursor.next_text():
            raise malformed(patch.at, f"a hunk must follow this header, and not {shown(line)}")
        raise cut_off(cursor.taken, "no hunk follows this file's header")


def _hunks(cursor: Cursor, patch: FilePatch, *, is_git: bool) -> None:
    while cursor.next_text().startswith("@@"):
        while not (header := cursor.take()).strip():
            pass
        hunk, counts = Hunk(cursor.taken), None
        if found := _RANGES.match(header):
            counts = int(found[2] or 1), int(found[3] or 1)
        cursor.take_body(hunk, _length(cursor, counts, is_git=is_git))
        if not hunk.lines:
            raise cut_off(hunk.at, "this hunk has no lines")
        if found and counts:
            old, new = len(hunk.side("-")), len(hunk.side("+"))
            # A hunk without old lines names the line before it.
            hunk.start = max(int(found[1]) - bool(old or counts[0]), 0)
            if hunk.start and counts[0] and not old:
                hunk.start = None  # Its header is wrong, and no line could confirm the place.
            hunk.lacks = counts[0] - old, counts[1] - new
        after = cursor.next_text()
        hunk.is_open = not after.startswith(("@@", "diff ", "--- ", "Index: ", *FENCES))
        if hunk.is_open and not any(line.mark in CHANGES for line in hunk.lines):
            raise cut_off(cursor.taken, "the last hunk changes nothing")
        is_sure = (counts is not None and hunk.lacks == (0, 0)) or after.startswith(FENCES)
        _refuse_strays(cursor, only_adjacent=is_sure)
        patch.hunks.append(hunk)


def _length(cursor: Cursor, counts: tuple[int, int] | None, *, is_git: bool) -> int:
    """How many of the next lines belong to the hunk."""
    length = filled = counted = old = new = 0
    while cursor.taken + length < len(cursor.lines) and is_body(line := cursor.peek(length)):
        # Lines that began with "-- " and "++ " look the same, but git's headers leave no doubt.
        is_counted = is_git and counts is not None and old < counts[0] and new < counts[1]
        if begins(cursor, length) and cursor.next_text(length + 2)[:2] == "@@" and not is_counted:
            break
        if _is_signature(cursor, length):
            break
        length += 1
        filled = filled if is_empty(line) else length
        old, new = old + (line[:1] not in ("+", "\\")), new + (line[:1] not in ("-", "\\"))
        if (old, new) == counts:
            counted = length
    rest = [cursor.peek(ahead) for ahead in range(counted, filled)]
    if counted and (not "".join(rest).strip() or _is_prose(rest)):
        return counted
    return filled


def _is_prose(rest: list[str]) -> bool:
    """A list, or indented text, after an empty line."""
    return not rest[0].strip() and all(
        not s.startswith(CHANGES) or _MARKDOWN.match(s) for s in rest
    )


def _refuse_strays(cursor: Cursor, *, only_adjacent: bool) -> None:
    """A line that has lost its mark ends a hunk, and the changes after it would be dropped."""
    first, is_apart = None, cursor.peek().startswith(FENCES)
    for ahead in range(len(cursor.lines) - cursor.taken):
        line = cursor.peek(ahead)
        if _NEXT_PATCH.match(line) or begins(cursor, ahead) or _is_signature(cursor, ahead):
            return
        if is_empty(line):
            if only_adjacent:
                return
            is_apart = True
        elif first is None:
            first = ahead
        elif line.startswith(CHANGES) and not (is_apart and _MARKDOWN.match(line)):
            raise malformed(
                cursor.taken + first + 1,
                f"{shown(cursor.peek(first))} is in a hunk, so it must begin with a space, "
                "'-' or '+'",
            )


def _is_signature(cursor: Cursor, ahead: int = 0) -> bool:
    """``git format-patch`` ends a mail with its own version."""
    return cursor.peek(ahead) in ("-- ", "--") and bool(
        re.match(r"\d+\.\d", cursor.peek(ahead + 1))
    )
