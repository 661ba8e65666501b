"""Finds the one place of each hunk in a file, or says why there is none. No I/O."""

from __future__ import annotations

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Final

from saga_overlay._changes.lines import bare, nearest, shown
from saga_overlay._model.errors import ConflictError, ConflictReason, InvalidInputError
from saga_overlay._patches.model import FilePatch, Hunk
from saga_overlay.backend import Tick

#: How many lines a search may compare: this many, and some for each line of the file and the hunks.
_STEPS: Final = 20_000_000
_STEPS_PER_LINE: Final = 50


def misfit(path: str, detail: str) -> ConflictError:
    return ConflictError(ConflictReason.FAILED_EXPECTATION, [path], detail)


def name_of(hunk: Hunk) -> str:
    return f"the hunk at line {hunk.at} of the patch"


class Placer:
    def __init__(self, patch: FilePatch, lines: Sequence[str], tick: Tick) -> None:
        self._patch, self._tick = patch, tick
        self._lines = list(map(bare, lines))
        size = len(lines) + sum(len(hunk.lines) for hunk in patch.hunks)
        self._steps = _STEPS + _STEPS_PER_LINE * size

    def places(self) -> list[int]:
        """How many lines are before each hunk. Line numbers count only if all of them are right."""
        hunks = [(hunk, list(map(bare, hunk.side("-")))) for hunk in self._patch.hunks]
        stated = [hunk.start for hunk, _ in hunks if hunk.start is not None]
        if len(stated) == len(hunks) and all(self._fits(h, old, h.start or 0) for h, old in hunks):
            return stated
        # A hunk that fits nowhere is the cause to name, if it has put the others in doubt.
        places, floor, doubt = [], 0, None
        for hunk, old in hunks:
            try:
                places.append(place := self._search(hunk, old, floor))
            except _AmbiguousError as error:
                doubt = doubt or InvalidInputError(f"{self._patch.path!r}: {name_of(hunk)} {error}")
                if stated:
                    continue
                break
            floor = place + len(old) - context(hunk)[1]
        if doubt:
            raise doubt
        return places

    def _fits(self, hunk: Hunk, old: list[str], place: int) -> bool:
        left = len(self._lines) - place - len(old)
        if place < 0 or left < 0 or (left and hunk.is_last):
            return False
        self._spend(len(old) + 10)
        return self._lines[place : place + len(old)] == old

    def _search(self, hunk: Hunk, old: list[str], floor: int) -> int:
        """``floor`` is where the changes of the hunk before it end."""
        headings = self._headings(hunk)
        if hunk.is_last:
            candidates: Iterable[int] = [len(self._lines) - len(old)]
        elif old:
            offset = min(range(len(old)), key=lambda n: len(self._index.get(old[n], ())))
            candidates = (line - offset for line in self._index.get(old[offset], ()))
        elif headings or not self._lines:
            candidates = [line + 1 for line in headings] or [0]
        else:
            raise _AmbiguousError("has no context to show its place; add the lines around it")
        top = headings[0] if headings else 0
        found = [place for place in candidates if place >= top and self._fits(hunk, old, place)]
        if not found:
            where = " at the end of the file" if hunk.is_last else ""
            where += f" below {shown(hunk.headings[-1])}" if headings else ""
            near = nearest(self._lines, old, hunk.start or max(top, floor))
            raise misfit(self._patch.path, f"{name_of(hunk)} does not fit{where}; {near}")
        if len(found) > 1 and headings:
            found = self._under(headings, found) or found
        found = [place for place in found if place >= floor] or found
        if len(found) > 1:
            raise _AmbiguousError(
                f"fits in {len(found)} places, first at lines {found[0] + 1} and {found[1] + 1}; "
                "give it more context"
            )
        return found[0]

    def _headings(self, hunk: Hunk) -> list[int]:
        """The lines that the hunk's innermost heading may mean."""
        outer: list[int] = []
        for heading in hunk.headings:
            found = self._stripped.get(heading) or self._beginning_with(heading)
            self._spend(len(found))
            if outer:
                found = [line for line in found if line > outer[0]]
                found = self._under(outer, found) or found
            if not found:
                near = nearest(self._lines, [heading])
                raise misfit(self._patch.path, f"the '@@' of {name_of(hunk)} is not there; {near}")
            outer = found
        return outer

    def _beginning_with(self, heading: str) -> list[int]:
        """Models shorten ``def f(x):`` to ``def f``."""
        self._spend(len(self._lines))
        begins = re.compile(rf"\s*+{re.escape(heading)}(?!(?<=\w)\w)").match
        return [number for number, line in enumerate(self._lines) if begins(line)]

    def _under(self, headings: list[int], places: list[int]) -> list[int]:
        """Those that are right below one of the headings, or in the block indented under it."""
        found: set[int] = set()
        for heading in headings:
            depth, end = _indent(self._lines[heading]), heading + 1
            while end < len(self._lines) and (
                not (line := self._lines[end]).strip() or _indent(line) > depth
            ):
                end += 1
            self._spend(10 * (end - heading))
            first, last = (bisect.bisect_left(places, n) for n in (heading, max(end, heading + 2)))
            found.update(places[first:last])
        return sorted(found)

    @functools.cached_property
    def _index(self) -> dict[str, list[int]]:
        return _numbers(self._lines)

    @functools.cached_property
    def _stripped(self) -> dict[str, list[int]]:
        return _numbers(line.strip() for line in self._lines)

    def _spend(self, steps: int) -> None:
        self._tick(0)
        self._steps -= steps
        if self._steps < 0:
            raise InvalidInputError(
                f"{self._patch.path!r} repeats itself too much to search it for these hunks; "
                "give a unified diff with the right line numbers"
            )


class _AmbiguousError(Exception):
    pass


def context(hunk: Hunk) -> tuple[int, int]:
    """How many lines of context it has before its first change, and after its last."""
    marks = "".join(line.mark for line in hunk.lines)
    return len(marks) - len(marks.lstrip()), len(marks) - len(marks.rstrip())


def _numbers(lines: Iterable[str]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for number, line in enumerate(lines):
        found[line].append(number)
    return found


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
