"""Finds the files below a directory, as ``glob`` and ``grep`` want them.

It leaves out ``.git`` and what ``.gitignore`` files ignore, unless that was asked for by name, and
goes on past what it cannot read.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Final, NamedTuple, Self

from saga_overlay._agents import ignores
from saga_overlay._agents.ignores import IgnoreFile, Rules
from saga_overlay._agents.view import Budget, View
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import ancestors, escaped, is_reserved, is_valid, join
from saga_overlay._runtime.interrupts import look
from saga_overlay.backend import Kind

_REPORTED: Final = 20


@dataclass(frozen=True)
class Pattern:
    """A glob, in which a slash ties it to the directory that is searched."""

    text: str
    #: Takes a path from that directory.
    matches: Callable[[str], bool]
    #: Likewise. What it picks is left out, and is not entered.
    excludes: Callable[[str], bool] | None = None

    @property
    def directories(self) -> list[str]:
        """The names that every match starts with."""
        literal = re.split(r"[*?\[{\\(]", self.text, maxsplit=1)[0]
        return literal.lstrip("/").split("/")[:-1]

    @property
    def name(self) -> str:
        """Its last part, unless that takes any name."""
        name = self.text.rpartition("/")[2]
        return name if name.strip("*") else ""


EVERYTHING: Final = Pattern("*", lambda _: True)


class _Folder(NamedTuple):
    entries: Mapping[str, Kind]
    rules: Rules


class Walk:
    """Make it with :meth:`begin`, :meth:`run` it, and then ask for its :meth:`files`."""

    def __init__(self, view: View, directory: str, pattern: Pattern, budget: Budget) -> None:
        self._view, self._pattern, self._budget = view, pattern, budget
        self._cut = len(directory) + bool(directory)
        self._folders: dict[str, _Folder] = {}
        self._listed: dict[str, dict[str, Kind]] | None = None
        #: The deepest directory that holds every match, if there is one.
        self.start: str | None = None
        #: What holds there, that directory's own file included.
        self.rules = Rules()
        #: The directories and files that were passed over, and why.
        self.problems: dict[str, Exception] = {}
        #: Whether each file of rules is one that ripgrep reads alike, and no other store is inside.
        self.is_plain = True

    @classmethod
    async def begin(cls, view: View, directory: str, pattern: Pattern, budget: Budget) -> Self:
        walk, start = cls(view, directory, pattern, budget), directory
        for name in pattern.directories:
            if not is_valid(inner := join(start, name)):
                break
            if (await view.info(start := inner)).kind is not Kind.DIRECTORY:
                return walk
        if (await view.info(start)).kind is Kind.DIRECTORY:
            walk.start, walk.rules = start, await walk._rules_down_to(start)
        return walk

    async def run(self) -> None:
        level = {} if self.start is None else {self.start: self.rules}
        directory_kind, skipped = Kind.DIRECTORY, Kind.SKIPPED
        while level and not self._budget.is_spent():
            listings = await self._list([*level])
            named = [d for d, entries in listings.items() if join(d, ignores.NAME) in entries]
            own = await self._read_rules(d for d in named if d != self.start)
            outer, level = level, {}
            for directory, entries in listings.items():
                rules = outer[directory]
                if directory in own:
                    rules = rules.plus(directory, own[directory])
                self._folders[directory] = _Folder(entries, rules)
                for path in [p for p, k in entries.items() if k is directory_kind or k is skipped]:
                    if is_reserved(name := path.rpartition("/")[2]):
                        self.is_plain = False
                    elif (
                        name == ".git"
                        or self._is_excluded(path)
                        or rules.ignores(path, is_directory=True)
                    ):
                        continue
                    elif entries[path] is skipped:
                        self._refuse_name(path)
                    else:
                        level[path] = rules

    def files(
        self, kinds: Collection[Kind], *, ignored: bool = False, among: Iterable[str] | None = None
    ) -> dict[str, Kind]:
        """Those that match, sorted. With ``ignored``, also the files that a rule leaves out."""
        folders, found = self._folders, {}
        if among is None:
            among = (path for folder in folders.values() for path in folder.entries)
        for path in among:
            directory, _, name = path.rpartition("/")
            if (
                (folder := folders.get(directory)) is not None
                and (kind := folder.entries.get(path, Kind.MISSING)) in kinds
                and name != ".git"
                and self._pattern.matches(path[self._cut :])
                and not self._is_excluded(path)
                and (ignored or not folder.rules.ignores(path, is_directory=False))
            ):
                if is_valid(path):
                    found[path] = kind
                else:
                    self._refuse_name(path)
        return dict(sorted(found.items()))

    def entries(self, directory: str) -> dict[str, Kind] | None:
        """All that is directly in a directory and is not excluded, sorted, if it was entered."""
        if (folder := self._folders.get(directory)) is None:
            return None
        entries = sorted(folder.entries.items())
        return {p: kind for p, kind in entries if is_valid(p) and not self._is_excluded(p)}

    def _is_excluded(self, path: str) -> bool:
        return self._pattern.excludes is not None and self._pattern.excludes(path[self._cut :])

    async def _rules_down_to(self, start: str) -> Rules:
        rules, files = Rules(), self._view.files
        if (root := files.local_root) is not None:
            rules = await look(lambda: ignores.around(root), at=files.location)
            self.is_plain = all(file.is_plain for _, file in rules.files)
        way = [*reversed([*ancestors(start)]), start]
        own = await self._read_rules(way)
        for directory in way:
            rules = rules.entering(directory) if directory else rules
            if directory in own and not own[directory].hides_itself:
                rules = rules.plus(directory, own[directory])
            elif directory in own and directory == start:
                self.is_plain = False  # ripgrep would go by it, though this was asked for.
        return rules

    async def _read_rules(self, directories: Iterable[str]) -> dict[str, IgnoreFile]:
        """As in git, one that cannot be read, or is a link, ignores nothing."""
        paths = {join(directory, ignores.NAME): directory for directory in directories}
        files = {}
        for path, found in (await self._view.peek([*paths], IgnoreFile.read, self._budget)).items():
            if isinstance(found, IgnoreFile):
                files[paths[path]] = found
                self.is_plain &= found.is_plain
            elif found is not Kind.MISSING:
                self.is_plain = False
        return files

    async def _list(self, directories: list[str]) -> dict[str, dict[str, Kind]]:
        view = self._view
        if view.files.capabilities.directories:
            found = await view.children(directories, self._budget)
            if isinstance(error := found.get(self.start or ""), Exception):
                raise error
            self.problems |= {d: why for d, why in found.items() if isinstance(why, Exception)}
            return {d: entries for d, entries in found.items() if isinstance(entries, dict)}
        # A bucket lists a thousand keys a request, at whatever depth.
        if self._listed is None:
            self._listed = defaultdict(dict)
            whole = await view.listing(directories[0], deep=True, budget=self._budget)
            for path, kind in whole.items():
                self._listed[path.rpartition("/")[0]][path] = kind
        return {directory: self._listed[directory] for directory in directories}

    def _refuse_name(self, path: str) -> None:
        self.problems[escaped(path)] = InvalidInputError("its name is not a valid path; rename it")


def passed_over(reasons: Mapping[str, str]) -> str:
    """A list for a model to read, of bounded length."""
    lines = [f"- {path}: {why}" for path, why in sorted(reasons.items())]
    if len(lines) > _REPORTED:
        lines[_REPORTED:] = [f"- and {len(lines) - _REPORTED} more"]
    return "\n".join(lines)
