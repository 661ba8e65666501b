"""The rules of ``.gitignore`` files, for a walk that asks about each directory before it enters.

pathspec matches a pattern against a path's parents too. With several files of rules that is
wrong: a ``!build/`` would bring back the ``build/x.log`` that another file ignores.
"""

from __future__ import annotations

import codecs
import contextlib
import fnmatch
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Final

from saga_overlay._changes.content import open_local
from saga_overlay._model.errors import InvalidInputError, SagaError

NAME: Final = ".gitignore"
#: Starts the file that keeps an agent's artifacts out of git.
OURS: Final = b"# Made by saga-overlay"
_MOST_BYTES: Final = 1 << 20
#: A name that git and ripgrep read alike. They differ on braces, odd classes and white space.
_PLAIN: Final = re.compile(r"\*\*|(?:[^\s{}\[\]\\*]| |\*(?!\*)|\[(?:[\w.](?:-\w)?)+\]|\\[#!])+")


@dataclass(frozen=True)
class _Rule:
    #: One pattern for each name. A rule for any depth starts with ``**``.
    names: tuple[str, ...]
    ignores: bool
    only_directories: bool

    def matches(self, names: list[str]) -> bool:
        """It tracks how many names can be used up so far, so that it never backtracks."""
        reached = {0}
        for pattern in self.names:
            if pattern == "**":
                reached = set(range(min(reached), len(names) + 1))
            else:
                fits = fnmatch.fnmatchcase
                reached = {n + 1 for n in reached if n < len(names) and fits(names[n], pattern)}
            if not reached:
                return False
        return len(names) in reached


class IgnoreFile:
    """Names are compared as bytes, as git does."""

    def __init__(self, data: bytes) -> None:
        lines = _as_bytes(data.removeprefix(codecs.BOM_UTF8)).replace("\r\n", "\n").split("\n")
        self.lines = [
            line if line.endswith("\\ ") else line.rstrip(" ")
            for line in lines
            if line.strip(" ") and not line.startswith("#")
        ]
        #: Whether ripgrep is certain to take it as this class does.
        self.is_plain = not data.startswith(codecs.BOM_UTF8) and all(map(_is_plain, self.lines))
        self.is_plain &= data.decode(errors="replace").encode() == data
        #: It is how its directory ignores itself, as a virtual environment does.
        self.hides_itself = self.lines == ["*"] or data.startswith(OURS)
        self._rules = [_parse(line) for line in reversed(self.lines)]
        # Most names match no rule at all, and one search tells that.
        ends = {fnmatch.translate(rule.names[-1]) for rule in self._rules}
        self._may_match = re.compile("|".join(ends) or "(?!)").match

    @classmethod
    def read(cls, file: BinaryIO) -> IgnoreFile:
        if len(data := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise InvalidInputError(f"it is larger than {_MOST_BYTES} bytes")
        return _parsed(data)

    def verdict(self, path: str, is_directory: bool) -> bool | None:
        """Whether the last rule that matches ignores it."""
        if self._may_match(path.rpartition("/")[2]):
            names = path.split("/")
            for rule in self._rules:
                if (is_directory or not rule.only_directories) and rule.matches(names):
                    return rule.ignores
        return None


@dataclass(frozen=True)
class Rules:
    """Those that hold in one directory."""

    #: Outermost first, each with the length of its directory's path and the slash after that.
    files: tuple[tuple[int, IgnoreFile], ...] = ()
    #: The way from the top of the repository to the store's root, with a final slash.
    lead: str = ""

    def plus(self, directory: str, file: IgnoreFile) -> Rules:
        start = len(self._whole(directory)) + bool(directory)
        return Rules((*self.files, (start, file)), self.lead)

    def ignores(self, path: str, *, is_directory: bool) -> bool:
        whole = self._whole(path) if self.files else path
        for start, file in reversed(self.files):
            if (verdict := file.verdict(whole[start:], is_directory)) is not None:
                return verdict
        return False

    def entering(self, directory: str) -> Rules:
        """For one that was asked for by name. If these rules ignore it, they end there."""
        return Rules((), self.lead) if self.ignores(directory, is_directory=True) else self

    def loosened(self) -> Iterator[bytes]:
        """Lines that ignore no more than these do, in whichever directory they are read."""
        for _, file in self.files:
            for line in file.lines:
                if "/" not in line.rstrip("/"):
                    yield line.encode(errors="surrogateescape")
                elif line.startswith("!"):
                    name = line.rstrip("/").rpartition("/")[2]
                    yield b"!" + name.encode(errors="surrogateescape")

    def _whole(self, path: str) -> str:
        whole = self.lead + path
        return whole if whole.isascii() else _as_bytes(whole.encode(errors="surrogateescape"))


def around(root: Path) -> Rules:
    """What the repository that a local root is in says of it, outside the root's files. Blocks."""
    top = next((path for path in (root, *root.parents) if os.path.exists(path / ".git")), None)
    if top is None:
        return Rules()
    rules, way = _with(Rules(), "", top / ".git/info/exclude"), ""
    for name in root.relative_to(top).parts:
        rules = _with(rules, way.rstrip("/"), top / way / NAME).entering(way + name)
        way += f"{name}/"
    return Rules(rules.files, way)


def _with(rules: Rules, directory: str, path: Path) -> Rules:
    with contextlib.suppress(SagaError, OSError), open_local(str(path), follow=False) as file:
        return rules.plus(directory, IgnoreFile.read(file))
    return rules


@functools.lru_cache(maxsize=64)
def _parsed(data: bytes) -> IgnoreFile:
    return IgnoreFile(data)


def _as_bytes(data: bytes) -> str:
    """One character for each byte."""
    return data.decode("ascii", "surrogateescape")


def _is_plain(line: str) -> bool:
    text = line.encode(errors="surrogateescape").decode(errors="replace")
    names = text.removeprefix("!").removeprefix("/").removesuffix("/").split("/")
    if "**/**" in line or line.endswith("**/") or not (line.isascii() or "[" not in line):
        return False
    return all(map(_PLAIN.fullmatch, names))


def _parse(line: str) -> _Rule:
    text = line.removeprefix("!").removesuffix("/")
    names = [re.sub(r"\\(.)|\[\^", _for_fnmatch, n) for n in text.removeprefix("/").split("/")]
    if "/" not in text:
        names.insert(0, "**")
    if names[-1] == "**":
        names.append("*")  # What is inside, and not the directory itself.
    return _Rule(tuple(names), not line.startswith("!"), line.endswith("/"))


def _for_fnmatch(match: re.Match[str]) -> str:
    return "[!" if match[1] is None else f"[{match[1]}]" if match[1] in "*?[" else match[1]
