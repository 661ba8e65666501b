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
        """Replace text in a file, and return the number of replacements.

        ``old`` must be in the file exactly once, or with ``replace_all`` at least once. LF, CRLF
        and CR match each other, new lines end as those that they replace, and a BOM stays. A file
        that is not UTF-8 takes only ASCII, and one with a NUL byte is refused.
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
                part = await self._intake.keep(name, edited)
                self._gate.check()
                if not watch.has_changed():
                    self._changes.staged.write(name, part)
                    return count

    @must_be_awaited
    async def apply_patch(self, text: str | bytes) -> _Paths:
        """Stage a unified diff, a git diff or a ``*** Begin Patch``: every file of it, or none.

        It returns the paths that it changes, sorted. The transaction can go on after a refusal.

        Raises:
            ConflictError: A hunk does not fit, or a file that the patch makes exists already.
            NotFoundError: A file to change does not exist.
            InvalidInputError: A hunk fits in several places, the patch is malformed, cut off or of
                another kind, or a path leaves the root or is in ``.git``.
        """
        async with self._gate:
            return await staging.stage(text, self._changes, self._gate.check)
