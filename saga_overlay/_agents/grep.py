"""A search for literal text, which fetches only the files that it has to."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from saga_overlay._agents.listings import find
from saga_overlay._agents.view import WIDTH, Budget, View
from saga_overlay._model.paths import as_given
from saga_overlay._runtime.interrupts import io as in_thread
from saga_overlay.backend import Kind


class Line(NamedTuple):
    number: int
    text: str


class Match(NamedTuple):
    path: str
    line: Line
    #: The context, less the lines that are matches themselves.
    before: list[Line]
    after: list[Line]


class Found(NamedTuple):
    matches: list[Match]
    #: The files that could not be searched to their end, and why.
    problems: dict[str, Exception]
    truncated: bool


@dataclass(frozen=True)
class Search:
    text: str
    #: Picks the files, by their path from the directory that is searched.
    wanted: Callable[[str], bool]
    max_count: int | None
    context_lines: int
    #: A larger file is passed over.
    max_bytes: float

    async def run(self, view: View, path: str, budget: Budget) -> Found:
        """Search a file, or the files below a directory."""
        given, real = path, await view.locate(path, new=False)
        is_file = (await view.info(real)).kind is Kind.FILE
        files = [real] if is_file else [*await find(view, real, self.wanted, budget)]
        matches: list[Match] = []
        problems: dict[str, Exception] = {}

        async def search(path: str) -> tuple[list[Match], Exception | None]:
            if isinstance(data := await view.content(path), Kind):
                return [], None
            return await in_thread(functools.partial(self._scan, as_given(path, real, given), data))

        for start in range(0, len(files), WIDTH):
            if self._has_too_many(matches) or budget.is_spent():
                break
            infos = await view.infos(files[start : start + WIDTH])
            small = [path for path, info in infos.items() if info.size <= self.max_bytes]
            for name, outcome in zip(small, await view.each(search, small), strict=True):
                found, problem = ([], outcome) if isinstance(outcome, Exception) else outcome
                matches += found
                if problem is not None:
                    problems[as_given(name, real, given)] = problem
        truncated = budget.spent or self._has_too_many(matches)
        return Found(matches[: self.max_count], problems, truncated)

    def _has_too_many(self, matches: list[Match]) -> bool:
        return self.max_count is not None and len(matches) > self.max_count

    def _scan(self, path: str, data: bytes) -> tuple[list[Match], Exception | None]:
        lines: list[str] = []
        problem = None
        try:
            with io.TextIOWrapper(io.BytesIO(data), encoding="utf-8") as file:
                for line in file:
                    lines.append(line)
        except UnicodeDecodeError as error:
            # A file that is not text from its start is binary, and nobody expects it searched.
            problem = error if lines else None

        def line_at(index: int) -> Line:
            return Line(index + 1, lines[index].removesuffix("\n"))

        def context(start: int, end: int) -> list[Line]:
            span = range(max(start, 0), min(end, len(lines)))
            return [line_at(index) for index in span if self.text not in lines[index]]

        matches, reach = list[Match](), self.context_lines
        for index, line in enumerate(lines):
            if self.text in line and not self._has_too_many(matches):
                before, after = context(index - reach, index), context(index + 1, index + 1 + reach)
                matches.append(Match(path, line_at(index), before, after))
        return matches, problem
