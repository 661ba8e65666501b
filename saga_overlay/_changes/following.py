"""Follows the links in paths, staged or stored, as far as they stay inside the root."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from saga_overlay._changes.base import Base
from saga_overlay._changes.reads import Reads
from saga_overlay._changes.spelling import Spelling
from saga_overlay._changes.staged import Staged
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.links import StrayLinkError, follow
from saga_overlay._model.paths import normal_form, with_ancestors
from saga_overlay.backend import Entry, Kind


class _Known(NamedTuple):
    #: The spelling that counts.
    name: str
    entry: Entry
    #: A link's target, as :func:`from_inside` gives it.
    target: str | None


class _UnknownError(Exception):
    """A walk has come to a path that the store has yet to be asked about."""


class Follower:
    """For one call. Its results have no link in them, so the backend never has to follow one."""

    def __init__(
        self, base: Base, spelling: Spelling, reads: Reads, staged: Callable[[], Staged]
    ) -> None:
        self._base = base
        self._spelling = spelling
        self._reads = reads
        self._staged = staged
        self._root = base.backend.local_root
        self._known: dict[str, _Known] = {}
        self._wanted: set[str] = set()

    async def run(
        self, paths: Collection[str], *, last: bool
    ) -> dict[str, str | InvalidInputError]:
        """Each round asks the store once for all the paths. Each link that is passed is a read."""
        found: dict[str, str | InvalidInputError] = {}
        self._wanted.update(paths)
        while self._wanted:
            await self._learn()
            for path in paths:
                with contextlib.suppress(_UnknownError):
                    if path not in found:
                        found[path] = self._walk(path, last)
        return found

    def _walk(self, path: str, last: bool) -> str | InvalidInputError:
        staged, passed = self._staged(), list[_Known]()

        def target_of(path: str) -> str | None:
            if (known := self._known.get(path)) is None:
                self._wanted.add(normal_form(path))
                raise _UnknownError
            if known.name in staged.files:
                return None if (file := staged.files[known.name]) is None else file.link
            if known.target is not None:
                passed.append(known)
            return known.target

        def is_directory(path: str) -> bool:
            name, entry, _ = self._known[path]
            return (staged.kind(name) or entry.kind) is Kind.DIRECTORY

        root = str(self._root) if self._root else None
        try:
            real = normal_form(
                follow(path, target_of, last=last, root=root, is_directory=is_directory)
            )
        except StrayLinkError as error:
            return InvalidInputError(f"{error}; name a path inside the store")
        except InvalidInputError as error:
            return error
        for name, entry, _ in passed:
            self._reads.saw(name, entry)
        return real

    async def _learn(self) -> None:
        deepest, self._wanted = list(self._wanted), set()
        paths = sorted(with_ancestors(deepest) - {""} - self._known.keys())

        def look() -> dict[str, _Known]:
            spelt = self._spelling.of(paths, new=False)
            found = self._base.backend.inspect([*spelt.values()], digest=False)
            return {
                path: _Known(name, found[name], from_inside(self._root, name, found[name].link))
                for path, name in spelt.items()
            }

        if paths:
            self._known |= await self._base.look(deepest, look)


def from_inside(root: Path | None, link: str, target: str | None) -> str | None:
    """A target that comes to the root from outside, by any name, starts there instead. Blocks."""
    if root is None or target is None:
        return target
    names, depth = target.split("/"), link.count("/")
    if not (target.startswith("/") or names[: depth + 1] == [".."] * (depth + 1)):
        return target
    for end in range(1, len(names) + 1):
        outer = (root / link).parent / ("/".join(names[:end]) or "/")
        if (target.startswith("/") or end > depth + 1) and os.path.realpath(outer) == str(root):
            return "/".join([str(root), *names[end:]])
    return target
