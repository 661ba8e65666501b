"""The names of files, as diffs write them."""

from __future__ import annotations

import re
from typing import Final

from saga_overlay._changes import lines
from saga_overlay._changes.git_diff import ESCAPES
from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import check_path
from saga_overlay._patches.model import malformed

_QUOTED: Final = r'"(?:[^"\\]|\\[0-3][0-7]{2}|\\[abtnvfr"\\])*+"'
_BYTES: Final = {escape.encode(): byte for byte, escape in ESCAPES.items()}
_TIME: Final = re.compile(r" \d{4}-\d\d-\d\d[ T]\d\d:\d\d")
#: What an editor, or a person, adds to the name of a second version.
_SUFFIX: Final = re.compile(r"~|\.(orig|old|new|bak|\d+)", re.IGNORECASE)
#: Two names, with each byte escaped.
_LONGEST_LINE: Final = 9 * limits.PATH_BYTES


def checked(name: str, at: int, *, new: bool = False) -> str:
    try:
        return outside_git(check_path(name, new=new))
    except InvalidInputError as error:
        raise malformed(at, str(error)) from None


def outside_git(path: str) -> str:
    """As in git, since a patch from elsewhere could otherwise install a hook."""
    if ".git" in path.casefold().split("/"):
        raise InvalidInputError(f"{path!r} is git's own, which no patch may change; leave it out")
    return path


def unquoted(name: str) -> str:
    if not re.fullmatch(_QUOTED, name.rstrip()):
        return name

    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes([_BYTES.get(escape[0]) or int(escape[1], 8)])

    return lines.decode(re.sub(rb"\\([0-7]{3}|.)", byte, lines.encode(name.rstrip()[1:-1])))


def of_marker(line: str) -> str | None:
    """The name after ``---`` or ``+++``, without the time. ``None`` is no file."""
    name, tab, _ = line[4:].partition("\t")
    name = unquoted(name if tab else _TIME.split(name, 1)[0].strip())
    return None if name in ("/dev/null", "dev/null") else name


def of_git_header(line: str) -> str | None:
    """The name after ``diff --git``, if it is the same on both sides."""
    both = line.removeprefix("diff --git ")
    if len(both) > _LONGEST_LINE:
        return None
    # Names may have spaces, so only their being alike shows where the first one ends.
    for text in (both, both.rstrip()):
        middle = len(text) // 2
        for space in range(max(middle - limits.NAME_BYTES, 0), middle + limits.NAME_BYTES):
            if not text.startswith(" ", space):
                continue
            old, new = unquoted(text[:space]), unquoted(text[space + 1 :])
            if (name := _common(old, new)) is not None:
                return name
    return None


def of_markers(old: str | None, new: str | None, at: int) -> tuple[str | None, str | None]:
    """Both without prefixes such as ``a/`` and ``b/``."""
    if old is None or new is None:
        return old and old.removeprefix("a/"), new and new.removeprefix("b/")
    if (name := _common(old, new)) is not None:
        return name, name
    if old.startswith("a/") and new.startswith("b/"):
        old, new = old[2:], new[2:]
    short, long = sorted((old, new), key=len)
    if long in (f"a/{short}", f"b/{short}") or (
        long.startswith(short) and _SUFFIX.fullmatch(long, len(short))
    ):
        return short, short
    raise malformed(
        at,
        f"it names two files, {lines.shown(old)} and {lines.shown(new)}; name the one to change on "
        "both lines, or use git's 'rename from' and 'rename to'",
    )


def _common(old: str, new: str) -> str | None:
    if old == new:
        return old
    (old_top, _, old_rest), (new_top, _, new_rest) = old.partition("/"), new.partition("/")
    return old_rest if old_top and new_top and old_rest and old_rest == new_rest else None
