"""A file's content after its part of a patch. Everything here blocks, and does no I/O."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from saga_overlay._changes import lines
from saga_overlay._changes.git_diff import blob_id
from saga_overlay._model.errors import ConflictError, InvalidInputError
from saga_overlay._patches import binary
from saga_overlay._patches.model import FilePatch, Hunk
from saga_overlay._patches.placing import Placer, context, misfit, name_of
from saga_overlay.backend import Tick


class _Change(NamedTuple):
    """Lines in place of those from ``start`` up to ``end``."""

    start: int
    end: int
    added: list[str]
    hunk: Hunk
    #: The hunk's old lines end just as the file's do, so its new ones are meant as they are too.
    is_literal: bool


class Fitter:
    """For the files of one patch, in order."""

    def __init__(self, tick: Tick) -> None:
        self._tick = tick
        #: One of git's ids has been right, so nobody made them up.
        self._ids_are_real = False
        #: An earlier hunk was miscounted, so a wrong count is no sign of a cut.
        self._miscounts = False

    def content(self, patch: FilePatch, old: bytes) -> bytes:
        # The id of an empty file proves nothing, since models know it by heart.
        is_base = bool(old) and self._has_id(old, patch.old_id)
        self._ids_are_real |= is_base
        if old and not is_base and self._has_id(old, patch.new_id):
            raise misfit(patch.path, "it already has the content that the patch would give it")
        if patch.binary is None:
            return self._text(patch, old, is_base)
        if patch.old and not self._has_id(old, patch.old_id):
            raise other_base(patch)
        new = binary.content(patch.binary, old, patch.at, self._tick)
        if patch.new and not self._has_id(new, patch.new_id):
            raise binary.damaged(patch.at)
        return new

    def _text(self, patch: FilePatch, old: bytes, is_base: bool) -> bytes:
        text = lines.decode(old)
        # Unless the patch shows the byte order mark, it is no part of the first line.
        shows_mark = any(s.startswith(lines.BOM) for h in patch.hunks for s in h.side("-")[:1])
        mark = lines.BOM if text.startswith(lines.BOM) and not shows_mark else ""
        before, places = self._place(patch, text.removeprefix(mark))
        changes = _changes(patch, before, places)

        def result(endings: Literal["fitting", "patch", "file", "crlf"]) -> bytes:
            after = _changed(before, changes, endings)
            keeps_mark = not after.startswith(lines.BOM) and (after or patch.new)
            return lines.encode(mark + after if keeps_mark else after)

        new = result("fitting")
        if patch.new and patch.new_id:
            # Where git's id tells which line ends are meant, nothing is left to judge.
            others = (result(endings) for endings in ("patch", "file", "crlf"))
            for candidate in itertools.chain([new], others):
                if self._has_id(candidate, patch.new_id):
                    self._ids_are_real = True
                    return candidate
        self._check_whole(patch, before, places)
        if patch.new and patch.new_id and (is_base or (self._ids_are_real and not patch.old)):
            raise InvalidInputError(
                f"{patch.path!r}: the hunks do not give what their 'index' line says, so the patch "
                "is cut off or altered; if you edited it, remove that line"
            )
        _check_meaning(patch, text, changes)
        return new

    def _place(self, patch: FilePatch, text: str) -> tuple[list[str], list[int]]:
        before = lines.split(text, at_returns=False)
        try:
            return before, Placer(patch, before, self._tick).places()
        except ConflictError:
            # To an agent's tools, unlike git, a lone carriage return ends a line.
            if len(finer := lines.split(text, at_returns=True)) > len(before):
                with contextlib.suppress(ConflictError):
                    return finer, Placer(patch, finer, self._tick).places()
            raise

    def _check_whole(self, patch: FilePatch, before: list[str], places: list[int]) -> None:
        for hunk, place in zip(patch.hunks, places, strict=True):
            old, new = len(hunk.side("-")), len(hunk.side("+"))
            is_excused = self._miscounts and context(hunk)[1]
            if hunk.is_open and not is_excused and _may_be_cut(hunk, place, before[place + old :]):
                raise InvalidInputError(
                    f"{patch.path!r}: {name_of(hunk)} has fewer lines than its header counts, so "
                    f"the patch may be cut off; if it is whole, make the counts {old} and {new}"
                )
            self._miscounts |= hunk.lacks != (0, 0)

    def _has_id(self, data: bytes, id: str) -> bool:
        return bool(id.strip("0")) and any(
            blob_id(len(data), [data], self._tick, algorithm).startswith(id)
            for algorithm in algorithms_for(id)
        )


def algorithms_for(id: str) -> tuple[str, ...]:
    """A repository names its content by one of two, and only a whole id shows which."""
    return ("sha256",) if len(id) > 40 else ("sha1",) if len(id) == 40 else ("sha1", "sha256")


def other_base(patch: FilePatch) -> ConflictError:
    return misfit(patch.path, "the binary patch is for other content; make it from this file")


def _may_be_cut(hunk: Hunk, place: int, rest: list[str]) -> bool:
    """Whether it could be the start of a hunk with its counts. ``rest`` follows in the file."""
    (old, new), (leading, trailing) = hunk.lacks, context(hunk)
    if min(old, new) < 0 or old == new == 0:
        return False
    if old > len(rest):
        return bool(rest) and not trailing
    if old == new and trailing and not "".join(rest[:old]).strip():
        return False  # Only empty lines of context were trimmed from its end.
    # A hunk has as much context after it as before it, except at either end of the file.
    usual = max(leading, 1)
    is_inside = old < len(rest) and (place > 0 or old != new)
    return not (is_inside and trailing >= usual > min(old, new))


def _changes(patch: FilePatch, before: list[str], places: list[int]) -> list[_Change]:
    found = [
        change
        for hunk, place in zip(patch.hunks, places, strict=True)
        for change in _runs(patch, hunk, place, before)
    ]
    found.sort(key=lambda change: (change.start, change.end))
    for one, two in itertools.pairwise(found):
        if two.start < one.end or (one.start == two.end and not patch.in_envelope):
            raise InvalidInputError(
                f"{patch.path!r}: the hunks at lines {one.hunk.at} and {two.hunk.at} of the patch "
                "change the same place; make them one"
            )
    return found


def _runs(patch: FilePatch, hunk: Hunk, place: int, before: list[str]) -> Iterator[_Change]:
    old = hunk.side("-")
    shows_endings = any(map(lines.ending, old)) and old == before[place : place + len(old)]
    has_endings = bool(before and lines.ending(before[0]))
    is_literal = not has_endings or (patch.has_own_endings and shows_endings)
    for is_context, group in itertools.groupby(hunk.lines, lambda line: line.mark == " "):
        run = list(group)
        added = [line.text for line in run if line.mark == "+"]
        start, place = place, place + len(run) - len(added)
        if not is_context:
            yield _Change(start, place, added, hunk, is_literal)


def _changed(before: list[str], changes: list[_Change], endings: str) -> str:
    after: list[str] = []
    done, lacks_newline = 0, bool(before) and not lines.ending(before[-1])
    for start, end, added, hunk, is_literal in changes:
        after += before[done:start]
        is_marked = not all(line.text.endswith("\n") for line in hunk.lines)
        if added and lacks_newline and end == len(before) and not is_marked:
            added = [*added[:-1], lines.bare(added[-1]) or added[-1]]
        if endings == "crlf":
            added = [line.replace("\n", "\r\n") for line in added]
        elif endings == "file" or (endings == "fitting" and not is_literal):
            added = lines.with_endings_of(before, start, end, added)
        if added and after and not lines.ending(after[-1]):
            after[-1] += lines.ending_near(before, start)
        after += added
        done = end
    return lines.join(after + before[done:])


def _check_meaning(patch: FilePatch, text: str, changes: list[_Change]) -> None:
    """What may be a slip, where no id vouches for the result."""
    if text and creates(patch):
        raise misfit(patch.path, "the patch gives it as a new or empty file, and it has content")
    removed = "".join(line for hunk in patch.hunks for line in hunk.side("-"))
    added = "".join(line for change in changes for line in change.added)
    if removed.isascii() and lines.mixes_encodings(text, added):
        raise InvalidInputError(
            f"{patch.path!r} and the patch have different encodings, and only one is UTF-8; "
            "save the patch in that of the file"
        )


def creates(patch: FilePatch) -> bool:
    """Whether its one hunk is ``@@ -0,0``. Not every writer names ``/dev/null`` for a new file."""
    return len(patch.hunks) == 1 and patch.hunks[0].start == 0 and not patch.hunks[0].side("-")
