"""A search for literal text, which opens only the files that it has to, and holds none of them."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, Final, NamedTuple

from saga_overlay._agents import lines, ripgrep
from saga_overlay._agents.view import WIDTH, Budget, View
from saga_overlay._agents.walk import Pattern, Walk
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import as_given
from saga_overlay.backend import Kind

#: Unless another limit is set, a larger file is not downloaded just to be searched.
_REMOTE_BYTES: Final = 10 << 20
#: How many local files are searched in one thread hop.
_BATCH: Final = 128
#: As in git, a file is binary if it has a NUL among so many of its first bytes.
_SNIFFED: Final = 8000
#: Of a longer line, only so many characters on each side of the text are shown.
_LINE_CHARS: Final = 1 << 20
_EXCERPT_CHARS: Final = 200


class Line(NamedTuple):
    number: int
    text: str


class Match(NamedTuple):
    path: str
    line: Line
    #: The context, less the lines that are matches themselves.
    before: list[Line]
    after: list[Line]


@dataclass
class Found:
    matches: list[Match] = field(default_factory=list)
    #: The files and directories that were passed over, and why.
    problems: dict[str, Exception] = field(default_factory=dict)
    #: Likewise, the files that hold the text and have no lines to show.
    binary: dict[str, Exception] = field(default_factory=dict)
    truncated: bool = False


@dataclass(frozen=True)
class Search:
    text: str
    #: Picks the files. As in ripgrep, one that it picks by name is searched even if it is ignored.
    wanted: Pattern
    max_count: int | None
    context_lines: int
    #: A larger file is passed over, unless it is the one that was asked for.
    max_bytes: float | None = None

    async def run(self, view: View, path: str, budget: Budget) -> Found:
        """Search a file, or the files below a directory."""
        real, found = await view.locate(path, new=False), Found()
        limit = _REMOTE_BYTES if self.max_bytes is None and not view.is_local else self.max_bytes
        problems: dict[str, Exception] = {}
        if (await view.info(real)).kind is Kind.FILE:
            files, limit = [real], None
        else:
            files, problems = await self._candidates(view, real, budget)
        scan, step = functools.partial(self._scan, budget), _BATCH if view.is_local else WIDTH
        for start in range(0, len(files), step):
            if self._has_too_many(found.matches) or budget.is_spent():
                break
            batch = files[start : start + step]
            if limit is not None:
                problems |= await _too_large(view, batch, limit)
            outcomes = await view.peek([p for p in batch if p not in problems], scan, budget)
            for name, outcome in sorted(outcomes.items()):
                if isinstance(outcome, Exception):
                    problems[name] = outcome
                elif outcome is None:
                    why = InvalidInputError("it holds the text, but is a binary file")
                    found.binary[as_given(name, real, path)] = why
                elif outcome and not isinstance(outcome, Kind):
                    shown = as_given(name, real, path)
                    found.matches += [match._replace(path=shown) for match in outcome]
        found.problems = {as_given(name, real, path): why for name, why in problems.items()}
        found.truncated = budget.spent or self._has_too_many(found.matches)
        found.matches = found.matches[: self.max_count]
        return found

    async def _candidates(
        self, view: View, directory: str, budget: Budget
    ) -> tuple[list[str], dict[str, Exception]]:
        walk, among = await Walk.begin(view, directory, self.wanted, budget), None
        if self.max_bytes is None:
            among = await ripgrep.sift(view, walk, self.text, self.wanted, budget)
        else:
            await walk.run()  # ripgrep would not tell which files are too large.
        files = walk.files([Kind.FILE], ignored=bool(self.wanted.name), among=among)
        return [*files], walk.problems

    def _has_too_many(self, matches: list[Match]) -> bool:
        return self.max_count is not None and len(matches) > self.max_count

    def _scan(self, budget: Budget, file: BinaryIO) -> list[Match] | None:
        """The matches, without their path. ``None`` is a binary file that holds the text."""

        def pieces() -> Iterator[bytes]:
            return itertools.takewhile(lambda _: not budget.is_spent(), lines.pieces(file))

        # Most files do not hold it, and their bytes tell that.
        if not _holds(pieces(), self.text.removesuffix("\n").encode(errors="surrogatepass")):
            return []
        file.seek(0)
        if b"\0" in file.read(_SNIFFED):
            return None
        file.seek(0)
        texts = lines.decoded(pieces(), "replace")
        return self._matches(lines.blocks(texts, _LINE_CHARS + 2 * len(self.text), self._excerpt))

    def _matches(self, blocks: Iterable[str]) -> list[Match]:
        matches, reach, number = list[Match](), self.context_lines, 0
        recent: deque[Line | None] = deque(maxlen=reach)
        waiting: deque[Match] = deque()
        for block in blocks:
            if not reach and self.text not in block:
                number += lines.count(block)
                continue
            for text in lines.split(block):
                number += 1
                if not (is_match := self.text in text) and not reach:
                    continue
                line = Line(number, text.removesuffix("\n"))
                while waiting and waiting[0].line.number + reach < number:
                    waiting.popleft()
                if not is_match:
                    for match in waiting:
                        match.after.append(line)
                elif not self._has_too_many(matches):
                    matches.append(Match("", line, [*filter(None, recent)], []))
                    waiting.append(matches[-1])
                elif not waiting:
                    return matches
                recent.append(None if is_match else line)
        return matches

    def _excerpt(self, line: str) -> str:
        """It keeps the first match, and an end that more of the line may turn into one."""
        reach = len(self.text) + _EXCERPT_CHARS
        start = max(line.find(self.text) - _EXCERPT_CHARS, 0)
        kept = line[start : start + _EXCERPT_CHARS + reach]
        return lines.GAP * bool(start) + kept + lines.GAP + line[-reach:]


def _holds(pieces: Iterable[bytes], text: bytes) -> bool:
    end = b""
    for piece in pieces:
        if text in (joined := end + piece):
            return True
        end = joined[-len(text) :]
    return False


async def _too_large(view: View, paths: list[str], limit: float) -> dict[str, Exception]:
    return {
        path: InvalidInputError(
            f"its {info.size} bytes are over the limit of {limit:.0f}; search it by its own path"
        )
        for path, info in (await view.infos(paths)).items()
        if info.size > limit
    }
