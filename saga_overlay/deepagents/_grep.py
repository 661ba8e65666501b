"""The protocol's ``grep``, answering as ``FilesystemBackend`` does."""

from __future__ import annotations

import time
from dataclasses import dataclass

from deepagents.backends import utils
from deepagents.backends.protocol import DEFAULT_GREP_TIMEOUT, ContextLine, GrepMatch, GrepResult

from saga_overlay._agents.grep import Line, Match, Search
from saga_overlay._agents.paths import TraversalError, resolve
from saga_overlay._agents.view import Budget
from saga_overlay._agents.walk import EVERYTHING, Pattern, passed_over
from saga_overlay._model.errors import InvalidInputError
from saga_overlay.deepagents._failures import FAILURES, for_the_model, is_missing
from saga_overlay.deepagents._handle import StoreHandle


@dataclass(frozen=True)
class Grep:
    text: str
    path: str | None
    glob: str | None
    max_count: int | None
    context_lines: int
    max_bytes: float | None

    async def run(self, handle: StoreHandle) -> GrepResult:
        if not isinstance(self.text, str):
            raise InvalidInputError(f"pattern must be str, not {type(self.text).__name__}")
        if self.context_lines < 0:
            raise InvalidInputError("context_lines must be non-negative")
        try:
            wanted = EVERYTHING
            if self.glob:
                wanted = Pattern(self.glob, utils.compile_grep_include_glob(self.glob))
        except utils.InvalidGlobPatternError as error:
            return GrepResult(error=str(error), matches=[])
        search = Search(self.text, wanted, self.max_count, self.context_lines, self.max_bytes)
        budget = Budget(time.monotonic() + DEFAULT_GREP_TIMEOUT)
        try:
            view = await handle.view()
            found = await search.run(view, await handle.spell(resolve(self.path or "/")), budget)
        except FAILURES as error:
            if is_missing(error) or isinstance(error, TraversalError):
                return GrepResult(matches=[])
            problem = f"Error searching path '{self.path or '.'}': {for_the_model(error)}"
            return GrepResult(error=problem, matches=[])
        # An error costs a CompositeBackend its other routes, so a binary file alone is none,
        # unless the answer would otherwise be that the text is nowhere.
        problems = found.problems if found.matches else found.problems | found.binary
        notes = passed_over({f"/{path}": for_the_model(why) for path, why in problems.items()})
        return GrepResult(
            error=f"One or more files could not be fully searched:\n{notes}" if notes else None,
            matches=list(map(self._convert, found.matches)),
            truncated=found.truncated,
        )

    def _convert(self, found: Match) -> GrepMatch:
        match = GrepMatch(path=f"/{found.path}", line=found.line.number, text=found.line.text)
        if self.context_lines:
            match["context_before"] = _context(found.before)
            match["context_after"] = _context(found.after)
        return match


def _context(lines: list[Line]) -> list[ContextLine]:
    return [ContextLine(line=line.number, text=line.text) for line in lines]
