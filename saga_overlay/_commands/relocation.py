"""Leads what names the root to its copy, and what names the copy back."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from typing import Final

#: What can stand on either side of a path in an option, a list of paths, or a line for the shell.
_BORDER: Final = r"""\s:;,=@'"`()<>|&"""
_START: Final = rf"((?:^|[{_BORDER}])(?:-\w|file://)?)"
_ABSOLUTE: Final = re.compile(rf"{_START}(/[^{_BORDER}]+)")


class Relocation:
    def __init__(self, root: str, copy: str) -> None:
        self._root, self._copy = root, copy

    def texts(self, texts: list[str]) -> list[str]:
        """Arguments, or the values of variables. Blocks."""
        names = sorted({self._root, *self._aliases(texts)}, key=len, reverse=True)
        either = "|".join(map(re.escape, names))
        pattern = re.compile(rf"{_START}({either})(?=([{_BORDER}][^/]{{0,255}})|/|\Z)")

        def lead(found: re.Match[str]) -> str:
            # "repo 2" is another directory, and not "repo" with a word after it.
            is_another = found[3] and os.path.lexists(found[2] + found[3].rstrip("'\""))
            return found[0] if is_another else found[1] + self._copy

        return [pattern.sub(lead, text) for text in texts]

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
        return self._root + target[len(self._copy) :] if _is_in(target, self._copy) else target

    def _aliases(self, texts: Iterable[str]) -> set[str]:
        """The root's other names in these, which pass through links."""
        paths = set[str]()
        for text in texts:
            paths.update(found[2] for found in _ABSOLUTE.finditer(text))
            paths.update([text] if text.startswith("/") else ())
        root, found = os.stat(self._root), set[str]()
        for path in paths:
            with contextlib.suppress(OSError):
                for end in re.finditer(r"[^/](?=/|\Z)", path):
                    if os.path.samestat(root, os.stat(start := path[: end.end()])):
                        found.add(start)
                        break
        return found


def _is_in(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")
