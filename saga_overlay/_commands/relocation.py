"""Leads what names the root to its copy, and what names the copy back."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from saga_overlay._model.errors import InvalidInputError

#: What can stand on either side of a path in an option, a list of paths, or a line for the shell.
_BORDER: Final = r"""\s:;,=@'"`()<>|&"""
_START: Final = rf"((?:^|^#!|[{_BORDER}])(?:-\w|file://)?)"
_ABSOLUTE: Final = re.compile(rf"{_START}(/[^{_BORDER}]+)")
#: What a shell reads as text, quoted or not.
_PLAIN: Final = re.compile(r"[\w/.+-]*")
_NAME_END: Final = re.compile(r"[^/](?=/|\Z)")
_QUOTE: Final = """['"]?"""
_HOMES: Final = ("~", "$HOME", "${HOME}")


class Relocation:
    def __init__(self, root: str, copy: str, spare: str) -> None:
        """``spare`` is a plain name beside the copy, at which this may make a link to it."""
        self._root, self._copy = root, copy
        self._folder, self._name = os.path.split(copy)
        self._link = os.path.join(self._folder, spare)

    def texts(self, texts: list[str], home: str | None) -> list[str]:
        """Arguments, or the values of variables. Any may be a line for a shell. Blocks."""
        names = {self._root, *self._aliases(texts)}
        if home and _is_in(self._root, home := os.path.realpath(home)) and self._root != home:
            names.update(start + self._root[len(home) :] for start in _HOMES)
        spellings = {name: _spellings(name) for name in sorted(names, key=len, reverse=True)}
        either = "|".join(spellings.values())
        pattern = re.compile(rf"{_START}({either})(?=([{_BORDER}][^/]{{0,255}})|/|\Z)")

        def lead(found: re.Match[str]) -> str:
            name = next(n for n, ways in spellings.items() if re.fullmatch(ways, found[2]))
            # "repo 2" is another directory, and not "repo" with a word after it.
            place = self._root if name.startswith(_HOMES) else name
            after = found[3] or ""
            ends = after.rstrip("'\""), re.split("['\"]", after)[0]
            if any(end and os.path.lexists(place + end) for end in ends):
                return found[0]
            if not _PLAIN.fullmatch(self._folder) and re.search(
                r"\s", found.string.replace(found[2], "")
            ):
                raise InvalidInputError(
                    "the command names the root, and a shell would misread the path of its copy; "
                    "set TMPDIR to a path without spaces or punctuation"
                )
            return found[1] + self._in_place_of(name, found[2])

        return [pattern.sub(lead, text) for text in texts]

    def _in_place_of(self, name: str, spelt: str) -> str:
        """The copy's path, such that it needs no other quotes than those that are there."""
        (above, _, last), (head, _, tail) = name.rpartition("/"), spelt.rpartition("/")
        if last == self._name:
            path, replaced, text = f"{self._folder}/{tail}", head, above
        elif _PLAIN.fullmatch(self._name):
            path, replaced, text = self._copy, spelt, name
        else:
            with contextlib.suppress(FileExistsError):
                os.symlink(self._name, self._link)
            path, replaced, text = self._link, spelt, name
        # A quote that opens or closes in the part that is replaced must still do so.
        quotes = "".join(q for q in "'\"" if (replaced.count(q) - text.count(q)) % 2)
        return path.replace("/", f"/{quotes}", 1)

    def link_in_copy(self, path: str, target: str) -> str:
        """A target that names from the copy what this one names from the root."""
        directory = os.path.dirname(path)
        if not os.path.isabs(target):
            if os.path.normpath(os.path.join(directory, target)).split("/")[0] != "..":
                return target
            target = os.path.normpath(os.path.join(self._root, directory, target))
        for name in (self._root, *self._aliases([target])):
            if _is_in(target, name):
                return self._copy + target[len(name) :]
        return target

    def link_in_root(self, target: str) -> str:
        for name in (self._copy, self._link):
            if _is_in(target, name):
                return self._root + target[len(name) :]
        return target

    def text_in_root(self, text: bytes) -> bytes:
        """The copy's path has a random part, so whatever has it means the copy."""
        for name in (self._copy, self._link):
            text = text.replace(Path(name).as_uri().encode(), Path(self._root).as_uri().encode())
            text = text.replace(os.fsencode(name), os.fsencode(self._root))
        return text

    def _aliases(self, texts: Iterable[str]) -> set[str]:
        """The root's other names in these, which pass through links."""
        paths = set[str]()
        for text in texts:
            paths.update(found[2] for found in _ABSOLUTE.finditer(text))
            paths.update([text] if text.startswith("/") else ())
        # A link may lead to a directory above the root, as /tmp does on macOS.
        rests, found = {}, set[str]()
        for end in _NAME_END.finditer(self._root):
            status = os.stat(self._root[: end.end()])
            rests[status.st_dev, status.st_ino] = self._root[end.end() :]
        for path in paths:
            with contextlib.suppress(OSError):
                for end in _NAME_END.finditer(path):
                    status = os.stat(start := path[: end.end()])
                    if (rest := rests.get((status.st_dev, status.st_ino))) is not None:
                        found.add(start + rest)
                    if rest == "":
                        break
        return found


def _spellings(path: str) -> str:
    """A pattern for it in a line of shell: with backslashes, or quotes around some of its names."""

    def name(text: str) -> str:
        return "".join(re.escape(c) if _PLAIN.fullmatch(c) else rf"\\?{re.escape(c)}" for c in text)

    first, *rest = path.split("/")
    start = re.escape(first) + _QUOTE if first else ""
    return f"{start}/{_QUOTE}" + f"{_QUOTE}/{_QUOTE}".join(map(name, rest))


def _is_in(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")
