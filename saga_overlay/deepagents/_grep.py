"""A search for literal text, which fetches only the files that it has to."""

from __future__ import annotations

import functools
import io
import time
from collections.abc import Callable
from dataclasses import dataclass

from deepagents.backends import utils
from deepagents.backends.protocol import DEFAULT_GREP_TIMEOUT, ContextLine, GrepMatch, GrepResult

from saga_overlay._model.errors import InvalidInputError
from saga_overlay._runtime.interrupts import io as in_thread
from saga_overlay.backend import Kind
from saga_overlay.deepagents._failures import FAILURES, for_the_model, is_missing
from saga_overlay.deepagents._paths import TraversalError, resolve
from saga_overlay.deepagents._site import Site
from saga_overlay.deepagents._view import WIDTH, Budget, View


@dataclass(frozen=True)
class Search:
    text: str
    path: str | None
    glob: str | None
    max_count: int | None
    context_lines: int
    max_bytes: float

    async def run(self, site: Site) -> GrepResult:
        if not isinstance(self.text, str):
            raise InvalidInputError(f"pattern must be str, not {type(self.text).__name__}")
        if self.context_lines < 0:
            raise InvalidInputError("context_lines must be non-negative")
        try:
            wanted = utils.compile_grep_include_glob(self.glob) if self.glob else lambda _: True
        except utils.InvalidGlobPatternError as error:
            return GrepResult(error=str(error), matches=[])
        budget = Budget(time.monotonic() + DEFAULT_GREP_TIMEOUT)
        try:
            view = await site.view()
            return await self._search(
                view,
                await self._files(
                    view, await site.spell(resolve(self.path or "/")), wanted, budget
                ),
                budget,
            )
        except FAILURES as error:
            if is_missing(error) or isinstance(error, TraversalError):
                return GrepResult(matches=[])
            problem = f"Error searching path '{self.path or '.'}': {for_the_model(error)}"
            return GrepResult(error=problem, matches=[])

    async def _files(
        self, view: View, path: str, wanted: Callable[[str], bool], budget: Budget
    ) -> list[str]:
        if (await view.info(path)).kind is Kind.FILE:
            return [path]
        listing = await view.listing(path, deep=True, budget=budget)
        files = (name for name, kind in listing.items() if kind is Kind.FILE)
        return sorted(name for name in files if wanted(name[len(path) :].lstrip("/")))

    async def _search(self, view: View, files: list[str], budget: Budget) -> GrepResult:
        matches: list[GrepMatch] = []
        problems: list[str] = []

        async def search(path: str) -> tuple[list[GrepMatch], str | None]:
            if isinstance(data := await view.content(path), Kind):
                return [], None
            return await in_thread(functools.partial(self._scan, path, data))

        for start in range(0, len(files), WIDTH):
            if self._has_too_many(matches) or budget.is_spent():
                break
            infos = await view.infos(files[start : start + WIDTH])
            small = [path for path, info in infos.items() if info.size <= self.max_bytes]
            for path, outcome in zip(small, await view.each(search, small), strict=True):
                if isinstance(outcome, Exception):
                    outcome = [], for_the_model(outcome)
                found, problem = outcome
                matches += found
                problems += [f"- /{path}: {problem}"] if problem else []
        heading = "One or more files could not be fully searched:"
        return GrepResult(
            error="\n".join([heading, *problems]) if problems else None,
            matches=matches[: self.max_count],
            truncated=budget.spent or self._has_too_many(matches),
        )

    def _has_too_many(self, matches: list[GrepMatch]) -> bool:
        return self.max_count is not None and len(matches) > self.max_count

    def _scan(self, path: str, data: bytes) -> tuple[list[GrepMatch], str | None]:
        lines: list[str] = []
        problem = None
        try:
            with io.TextIOWrapper(io.BytesIO(data), encoding="utf-8") as file:
                for line in file:
                    lines.append(line)
        except UnicodeDecodeError as error:
            # A file that is not text from its start is binary, and nobody expects it searched.
            problem = f"UnicodeDecodeError: {error.reason}" if lines else None

        def context(start: int, end: int) -> list[ContextLine]:
            return [
                ContextLine(line=index + 1, text=lines[index].removesuffix("\n"))
                for index in range(max(start, 0), min(end, len(lines)))
                if self.text not in lines[index]
            ]

        matches: list[GrepMatch] = []
        for index, line in enumerate(lines):
            if self.text in line and not self._has_too_many(matches):
                match = GrepMatch(path=f"/{path}", line=index + 1, text=line.removesuffix("\n"))
                if self.context_lines:
                    match["context_before"] = context(index - self.context_lines, index)
                    match["context_after"] = context(index + 1, index + 1 + self.context_lines)
                matches.append(match)
        return matches, problem
