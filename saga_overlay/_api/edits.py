"""The calls that change parts of files."""

from __future__ import annotations

import functools
from typing import TypeAlias

from saga_overlay._agents import text as edits
from saga_overlay._api.files import Files, must_be_awaited
from saga_overlay._changes.lines import is_utf8
from saga_overlay._changes.rewriting import Watch, read_whole
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import PathArg, check_path
from saga_overlay._patches import staging
from saga_overlay._runtime.interrupts import io

_Paths: TypeAlias = list[str]


class Edits(Files):
    @must_be_awaited
    async def edit(self, path: PathArg, old: str, new: str, *, replace_all: bool = False) -> int:
        """Replace text that is in a file once, or with ``replace_all`` wherever it is.

        Any line ending matches any other, and the file keeps its own. Returns the number replaced.
        """
        async with self._gate:
            given = check_path(path)
            if not all(isinstance(text, str) and is_utf8(text) for text in (old, new)):
                raise InvalidInputError("old and new must be str, without lone surrogates")
            if not old:
                raise InvalidInputError(f"the text to replace in {given!r} is empty; give some")
            while True:
                watch = Watch(self._changes)
                name = watch.add(await self._locate_file(given, new=False))
                data = await self._changes.use(name, functools.partial(read_whole, name))
                edit = functools.partial(edits.edit, name, data, old, new, replace_all)
                edited, count = await io(edit)
                part = await self._keep(name, edited)
                self._gate.check()
                if not watch.has_changed():
                    self._changes.staged.write(name, part)
                    return count

    @must_be_awaited
    async def apply_patch(self, text: str | bytes) -> _Paths:
        """Stage a unified diff, a git diff or a ``*** Begin Patch``: every file of it, or none.

        Returns the paths that it changes, sorted.
        """
        async with self._gate:
            return await staging.stage(text, self._changes, self._gate.check)
