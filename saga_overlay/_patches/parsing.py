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
_NO_FILE: Final = "this hunk has no file; put '--- a/NAME' and '+++ b/NAME' right above it"
_NO_CONTENT: Final = "it lacks this file's content; make it with 'git diff --binary'"
#: What says that something changes, and cannot be applied. Passing over it would apply a part.
_REFUSED: Final = {
    r"@@ -\d": _NO_FILE,
    r"\+\+\+ [ab]/": "the line '--- a/NAME' must come right above this one",
    r"(Binary files|Files|Symbolic links) .* differ\s*$": _NO_CONTENT,
    r"Binary file .* has changed\s*$|Cannot display: file marked as a binary": _NO_CONTENT,
    r"diff --(cc|combined) ": "a merge's combined diff cannot be applied; diff two commits",
    r"\*{15}\s*$": "this is a context diff; make a unified one, with 'diff -u'",
    r"\x1b\[[\d;]*m(diff|---) ": "it has colours; make it with '--color=never'",
}
#: Likewise, except in a commit's message, which may say anything.
_REFUSED_OUTSIDE_MESSAGES: Final = _REFUSED | {
    r"@@": _NO_FILE,
    r"Only in .+: .": "it lacks a file that is on one side only; make it with 'diff -ruN', or "
    "remove this line",
    r"File (?>.+? is a ).+ while file ": "it lacks a file that changes its kind; use 'git diff'",
    r"\s+(diff --git |\+\+\+ \S|\*\*\* (?i:begin patch))": "this part is indented unlike the "
    "rest; indent all alike",
}
_MESSAGE: Final = re.compile(r"(From|commit) [0-9a-f]{40}")
#: A changed line, and not a list's item, a rule, an option or an arrow.
_CHANGE: Final = re.compile(r"(?![-+] \S|-[->])[-+]")
_DIFF_FENCE: Final = re.compile(r"[`~]+ *(u?diff|patch)\b")


def parse(given: str | bytes, tick: Tick = no_tick) -> list[FilePatch]:
    text = _dedented(_text(given))
    if is_converted := bool(_SAVED_WITH_CRLF.search(text)):
        text = text.replace("\r\n", "\n").removesuffix("\r")
    cursor, patches = Cursor(text.removesuffix("\n").split("\n")), list[FilePatch]()
    # The line of a fence that is open, and the last line of text since the last patch.
    fence, last, in_message = 0, "", False
    while cursor:
        tick(0)
        if unified.begins(cursor):
            patches.append(patch := unified.read(cursor))
            patch.follows_text, last, in_message = bool(last), "", False
        elif envelope.marker(cursor.peek())[0] == "begin patch":
            patches += envelope.read(cursor)
            last, in_message = "", False
        elif (line := cursor.take()).strip():
            last, in_message = line, in_message or bool(_MESSAGE.match(line))
            _check_prose(line, cursor.taken, _REFUSED if in_message else _REFUSED_OUTSIDE_MESSAGES)
            if in_message:
                continue
            if _CHANGE.match(line) and (
                patches or (fence and _DIFF_FENCE.match(cursor.lines[fence - 1]))
            ):
                raise malformed(cursor.taken, f"{lines.shown(line)} is in no file's hunk; move it")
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


def _check_prose(line: str, at: int, refused: dict[str, str]) -> None:
    if envelope.marker(line)[0] not in ("", "end patch"):
        raise malformed(at, "it is not between '*** Begin Patch' and '*** End Patch'; add those")
    for pattern, why in refused.items():
        if re.match(pattern, line):
            raise malformed(at, why)
