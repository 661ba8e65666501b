"""The tools that list and search. Their docstrings are what the model is told of them."""

import errno
import json
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Annotated, Final, Literal

from pydantic import Field
from wcmatch import glob

from saga_overlay._agents import listings
from saga_overlay._agents.grep import Search
from saga_overlay._agents.lines import GAP
from saga_overlay._agents.operations import RefusalError
from saga_overlay._agents.paths import os_error
from saga_overlay._agents.view import Budget, Info
from saga_overlay._agents.walk import EVERYTHING, Pattern, Walk
from saga_overlay._mcp import output
from saga_overlay._mcp.workspace import Place, Roots
from saga_overlay._model.paths import as_given, loosely
from saga_overlay.backend import LEAVES, Kind

_SECONDS: Final = 15.0
_SHOWN_CHARS: Final = 500
_NARROW: Final = "ask for less at a time"
_LATE: Final = f"The time ran out, so there may be more; {_NARROW}"
#: As minimatch has them in the reference server.
_FLAGS: Final = glob.GLOBSTAR | glob.BRACE | glob.EXTGLOB | glob.DOTGLOB


class Finding:
    def __init__(self, roots: Roots) -> None:
        self._roots = roots

    async def list_directory(self, path: str) -> str:
        """The names in a directory, each marked [FILE] or [DIR]."""
        entries = sorted((await self._ls(path)).items())
        text = "\n".join(f"{_mark(info)} {name}" for name, info in entries)
        return output.bounded(text, "use search_files")

    async def list_directory_with_sizes(
        self, path: str, sortBy: Literal["name", "size"] = "name"
    ) -> str:
        """As list_directory, with each file's size and the totals."""
        entries = sorted((await self._ls(path)).items(), key=lambda entry: loosely(entry[0]))
        if sortBy == "size":
            entries.sort(key=lambda entry: -entry[1].size)
        sizes = {name: info.size for name, info in entries if info.kind is not Kind.DIRECTORY}
        rows = "".join(
            f"{_mark(info)} {name:<30} {output.size(info.size).rjust(10) * (name in sizes)}\n"
            for name, info in entries
        )
        return (
            f"{output.bounded(rows, 'use search_files')}\n"
            f"Total: {len(sizes)} files, {len(entries) - len(sizes)} directories\n"
            f"Combined size: {output.size(sum(sizes.values()))}"
        )

    async def directory_tree(self, path: str, excludePatterns: Sequence[str] = ()) -> str:
        """All that is below a directory, as JSON: name, type and a directory's children.

        A directory without children was not entered: git ignores it, or the tree is too large.
        Ask for it by its own path. excludePatterns are globs; one without * matches at any depth.
        """
        anywhere = [f"**/{pattern}" for pattern in excludePatterns if "*" not in pattern]
        pattern = Pattern("*", EVERYTHING.matches, _matcher([*excludePatterns, *anywhere]))
        workspace, _ = place = self._roots.find(path)
        walk, real, budget = await _walk(place, pattern)
        top: dict[str, object] = {}
        # Breadth first, so that what is left out is the deepest.
        queue, room, is_cut = deque([(real, top, 1)]), output.CHARS, False
        while queue:
            directory, node, depth = queue.popleft()
            if (entries := walk.entries(directory)) is None:
                continue
            children: dict[str, dict[str, object]] = {
                inner: {"name": inner.rpartition("/")[2], "type": _type(kind)}
                for inner, kind in entries.items()
            }
            lines = json.dumps([*children.values()], indent=2, ensure_ascii=False).split("\n")
            if (cost := sum(len(line) + 4 * depth for line in lines) + 20) > room:
                is_cut = True
                continue
            node["children"], room = [*children.values()], room - cost
            queue += [(inner, child, depth + 1) for inner, child in children.items()]
        if is_cut and not top:
            raise RefusalError(f"{path!r} has too many entries; use search_files")
        return output.noted(
            json.dumps(top.get("children", []), indent=2, ensure_ascii=False),
            "The tree is too large, so some directories were not entered" * is_cut,
            _LATE * budget.spent,
            output.problems(workspace, walk.problems),
        )

    async def search_files(
        self, path: str, pattern: str, excludePatterns: Sequence[str] = ()
    ) -> str:
        """Find files and directories by a glob: *.py directly in path, **/*.py at any depth.

        .git and the directories that git ignores are entered only if path or pattern names them.
        """
        workspace, name = place = self._roots.find(path)
        wanted = Pattern(pattern, _matcher([pattern]), _matcher(excludePatterns))
        walk, real, budget = await _walk(place, wanted)
        found = sorted(walk.files([*LEAVES, Kind.DIRECTORY], ignored=True), key=_by_names)
        text = "\n".join(workspace.show(as_given(inner, real, name)) for inner in found)
        return output.noted(
            output.bounded(text or "No matches found", _NARROW),
            _LATE * budget.spent,
            output.problems(workspace, walk.problems),
        )

    async def grep(
        self,
        text: Annotated[str, Field(min_length=1)],
        path: str = ".",
        include: str | None = None,
        context: Annotated[int, Field(ge=0, le=20)] = 0,
        limit: Annotated[int, Field(ge=1, le=1000)] = 200,
    ) -> str:
        """Find the lines that hold a text, in a file or below a directory. It is no regex.

        include is a glob such as *.py, and context a number of lines around each match. What git
        ignores is searched only if path or include names it.
        """
        if "\r" in text or "\n" in text.removesuffix("\n"):
            raise RefusalError("text is looked for in one line at a time; give one of its lines")
        workspace, name = self._roots.find(path)
        view, budget, wanted = await workspace.view(), _budget(), EVERYTHING
        if include:
            wanted = Pattern(include, _matcher([include if "/" in include else f"**/{include}"]))
        if (await view.info(await view.locate(name, new=False))).kind is Kind.MISSING:
            raise os_error(errno.ENOENT, name)
        found = await Search(text, wanted, limit, context).run(view, name, budget)
        rows = {
            (match.path, line.number): f"{workspace.show(match.path)}{mark}{line.number}{mark}"
            + _around(line.text, text)
            for match in found.matches
            for mark, some in [("-", match.before), (":", [match.line]), ("-", match.after)]
            for line in some
        }
        return output.noted(
            output.bounded("\n".join(rows[key] for key in sorted(rows)), _NARROW)
            or "No matches found",
            (_LATE if budget.spent else f"There are more matches; {_NARROW}") * found.truncated,
            output.problems(workspace, found.problems | found.binary),
        )

    async def _ls(self, path: str) -> dict[str, Info]:
        workspace, name = self._roots.find(path)
        found = await listings.ls(await workspace.view(), name)
        return {inner.rpartition("/")[2]: info for inner, info in found.items()}


async def _walk(place: Place, pattern: Pattern) -> tuple[Walk, str, Budget]:
    view, budget = await place.workspace.view(), _budget()
    real = await listings.locate_directory(view, place.path)
    await (walk := await Walk.begin(view, real, pattern, budget)).run()
    return walk, real, budget


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    try:
        return glob.compile([p.lstrip("/") for p in patterns], flags=_FLAGS).match
    except Exception as error:  # Its own exceptions are private.
        raise RefusalError(f"cannot use that glob: {error}") from None


def _around(line: str, text: str) -> str:
    """Of a long line, the part that has the text."""
    if len(line) <= _SHOWN_CHARS:
        return line
    start = max(line.find(text) - _SHOWN_CHARS // 2, 0)
    end = start + _SHOWN_CHARS
    return GAP * bool(start) + line[start:end] + GAP * (end < len(line))


def _budget() -> Budget:
    return Budget(time.monotonic() + _SECONDS)


def _by_names(path: str) -> list[str]:
    return path.split("/")


def _mark(info: Info) -> str:
    return "[DIR]" if info.kind is Kind.DIRECTORY else "[FILE]"


def _type(kind: Kind) -> str:
    return "directory" if kind is Kind.DIRECTORY else "file"
