"""The hunks of a unified diff, in time that grows with the number of lines and not its square.

As in a patience diff, lines that each side has once are matched first. difflib compares what lies
between them, until it has used its share of work. The rest is shown as replaced: longer than it
need be, but still true.
"""

import bisect
import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final

from saga_overlay.backend import Tick, no_tick

_STEPS_PER_LINE: Final = 20


def hunks(before: Sequence[str], after: Sequence[str], tick: Tick) -> Iterator[str]:
    """Each given line has its newline, if the file does. Those that come out have none."""
    for group in _Patience(before, after, tick).get_grouped_opcodes():
        (_, old, _, new, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        yield f"@@ -{_span(old, old_end)} +{_span(new, new_end)} @@"
        for tag, old, old_end, new, new_end in group:
            yield from _marked(" " if tag == "equal" else "-", before[old:old_end])
            yield from _marked("+", () if tag == "equal" else after[new:new_end])


def equal_runs(before: Sequence[str], after: Sequence[str]) -> list[difflib.Match]:
    """The lines that both sides have, in order. The last run is empty, and at the end of both."""
    return _Patience(before, after, no_tick).get_matching_blocks()


class _Patience(difflib.SequenceMatcher[str]):
    def __init__(self, before: Sequence[str], after: Sequence[str], tick: Tick) -> None:
        super().__init__()
        self._before, self._after, self._tick = before, after, tick

    def get_matching_blocks(self) -> list[difflib.Match]:
        before, after = self._before, self._after
        blocks: list[difflib.Match] = []

        def add(old: int, new: int, size: int) -> None:
            if blocks and (last := blocks[-1]).a + last.size == old and last.b + last.size == new:
                blocks[-1] = last._replace(size=last.size + size)
            elif size:
                blocks.append(difflib.Match(old, new, size))

        old = new = 0
        for old_end, new_end in [*_anchors(before, after), (len(before), len(after))]:
            most, head, tail = min(old_end - old, new_end - new), 0, 0
            while head < most and before[old + head] == after[new + head]:
                head += 1
            while tail < most - head and before[old_end - tail - 1] == after[new_end - tail - 1]:
                tail += 1
            add(old, new, head)
            if head + tail < most:
                old, new = old + head, new + head
                gap = _Bounded(
                    before[old : old_end - tail], after[new : new_end - tail], self._tick
                )
                for match in gap.get_matching_blocks():
                    add(old + match.a, new + match.b, match.size)
            add(old_end - tail, new_end - tail, tail + (old_end < len(before)))
            old, new = old_end + 1, new_end + 1
        return [*blocks, difflib.Match(len(before), len(after), 0)]


class _Bounded(difflib.SequenceMatcher[str]):
    """Finds no more matches once it has used its share of work."""

    b2j: dict[str, list[int]]

    def __init__(self, before: Sequence[str], after: Sequence[str], tick: Tick) -> None:
        super().__init__(None, before, after)
        self._costs = [1 + len(self.b2j.get(line, ())) for line in before]
        self._left, self._tick = _STEPS_PER_LINE * (len(before) + len(after)), tick

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        self._tick(0)
        self._left -= sum(self._costs[alo:ahi])
        if self._left < 0:
            return difflib.Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)


def _anchors(before: Sequence[str], after: Sequence[str]) -> list[tuple[int, int]]:
    """Where each side has the longest series of lines that both have once, in the same order."""
    in_before, in_after = Counter(before), Counter(after)
    places = {line: n for n, line in enumerate(before) if in_before[line] == in_after[line] == 1}
    #: For each length, the lowest place in ``before`` at which a series of that length ends.
    ends: list[int] = []
    links: dict[int, tuple[int, int | None]] = {}
    for new, line in enumerate(after):
        if (old := places.get(line)) is not None:
            length = bisect.bisect_left(ends, old)
            ends[length : length + 1] = [old]
            links[old] = new, ends[length - 1] if length else None
    series, old = [], ends[-1] if ends else None
    while old is not None:
        series.append((old, links[old][0]))
        old = links[old][1]
    return series[::-1]


def _span(start: int, end: int) -> str:
    return f"{end}" if end - start == 1 else f"{start + (end > start)},{end - start}"


def _marked(mark: str, lines: Sequence[str]) -> Iterator[str]:
    for line in lines:
        yield mark + line.removesuffix("\n")
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"
