"""Finds the patches in a text, among whatever prose and fences are around them. No I/O."""

from __future__ import annotations

import re
from typing import Final

from saga_overlay._changes import lines
from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._patches import envelope, unified
from saga_overlay._patches.cursor import Cursor
from saga_overlay._patches.model import FilePatch, cut_off, malformed
from saga_overlay.backend import Tick, no_tick

_START: Final = r"(?:diff --git |--- .*\n[ \t]*\+\+\+ |\*\*\* (?i:begin patch))"
#: These lines are never a file's, so their ending is that of whoever saved the patch.
_SAVED_WITH_CRLF: Final = re.compile(r"^(?:diff --git |@@|\*\*\* ).*\r$", re.MULTILINE)
#: What says that something changes, and cannot be applied. Passing over it would apply a part.
_REFUSED: Final = {
    re.compile(pattern): why
    for pattern, why in {
        r"@@ -\d|@@\s*$": "this hunk has no file; put '--- a/NAME' and '+++ b/NAME' right above it",
        r"\+\+\+ [ab]/": "the line '--- a/NAME' must come right above this one",
        r"(Binary files|Files|Symbolic links) .* differ\s*$": "it lacks this file's content; "
        "make it with 'git diff --binary'",
        r"diff --(cc|combined) ": "a merge's combined diff cannot be applied; diff two commits",
        r"\*{15}\s*$": "this is a context diff; make a unified one, with 'diff -u'",
        r"\x1b\[[\d;]*m(diff|---) ": "it has colours; make it with '--color=never'",
    }.items()
}


def paths_of(text: str | bytes) -> list[str]:
    """Each path that a patch reads or changes, sorted."""
    return sorted({path for patch in parse(text) for path in (patch.old, patch.new) if path})


def parse(given: str | bytes, tick: Tick = no_tick) -> list[FilePatch]:
    text = _dedented(_text(given))
    if is_converted := bool(_SAVED_WITH_CRLF.search(text)):
        text = text.replace("\r\n", "\n").removesuffix("\r")
    cursor, patches = Cursor(text.removesuffix("\n").split("\n")), list[FilePatch]()
    # The line of a fence that is open, and the last line of text since the last patch.
    fence, last = 0, ""
    while cursor:
        tick(0)
        if unified.begins(cursor):
            patches.append(patch := unified.read(cursor))
            patch.follows_text, last = bool(last), ""
        elif envelope.marker(cursor.peek())[0] == "begin patch":
            patches += envelope.read(cursor)
            last = ""
        elif (line := cursor.take()).strip():
            _check_prose(line, cursor.taken)
            last = line
            if line.startswith(unified.FENCES) and line.count("```") < 2:
                fence = 0 if fence else cursor.taken
    if not patches:
        raise InvalidInputError(
            "the text has no patch; give a unified diff, which begins with '--- a/NAME' and "
            "'+++ b/NAME', or one that begins with '*** Begin Patch'"
        )
    if 0 < fence < patches[-1].at and not patches[-1].in_envelope:
        raise cut_off(cursor.taken, f"the fence of line {fence} is not closed")
    if last and ("diff --git ".startswith(last) or last.startswith(("diff -", "--- a/", "@"))):
        raise cut_off(cursor.taken, "it ends in a header")
    for patch in patches:
        patch.has_own_endings = not (is_converted or patch.in_envelope)
    return patches


def _text(given: str | bytes) -> str:
    if not isinstance(given, str | bytes):
        raise InvalidInputError(f"a patch must be str or bytes, not {type(given).__name__}")
    if len(given) > limits.PATCH_BYTES:
        raise InvalidInputError(f"a patch has at most {limits.PATCH_BYTES} bytes; split it")
    try:
        text = lines.decode(given if isinstance(given, bytes) else lines.encode(given))
    except UnicodeEncodeError:
        raise InvalidInputError("the patch has a lone surrogate; remove it") from None
    if "\0" in text[:4]:
        raise InvalidInputError("the patch is UTF-16, or no text at all; save it as UTF-8")
    text = text.removeprefix(lines.BOM)
    return text if "\n" in text else text.replace("\r", "\n")


def _dedented(text: str) -> str:
    """As in a Markdown list, or a string in a program."""
    if re.search(f"(?m)^{_START}", text) or not (
        found := re.search(f"(?m)^([ \t]+){_START}", text)
    ):
        return text
    return "\n".join(line.removeprefix(found[1]) for line in text.split("\n"))


def _check_prose(line: str, at: int) -> None:
    if envelope.marker(line)[0] not in ("", "end patch"):
        raise malformed(at, "it is not between '*** Begin Patch' and '*** End Patch'; add those")
    for pattern, why in _REFUSED.items():
        if pattern.match(line):
            raise malformed(at, why)
