"""What a filesystem's calls change. It runs on the event loop of the transaction."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from saga_overlay._api.files import Files
from saga_overlay._changes.content import chunks
from saga_overlay._changes.levels import children
from saga_overlay._changes.refusals import require_file
from saga_overlay._changes.staged import Part
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import ancestors, is_within
from saga_overlay._overlay.audience import EVERYONE, OWNER, Audience, may_read, permissions_of
from saga_overlay.backend import LEAVES, Kind
from saga_overlay.fsspec._looks import inside, refusal


def file_path(given: str) -> str:
    if path := inside(given):
        return path
    raise InvalidInputError(
        "that is the store's root, and cannot be a file; "
        "in a URL, name a file as 'saga://NAME::ROOT'"
    )


class Edits:
    def __init__(self, files: Files) -> None:
        self._files, self._changes, self._gate = files, files._changes, files._gate

    async def stage(self, path: str, part: Part, mode: str) -> None:
        """``mode`` is that of ``open``."""
        async with self._gate:
            name = await self._changes.locate_file(path)
            if mode == "xb":
                await self._require_vacant(name)
            self._gate.check()
            staged = self._changes.staged
            (staged.append if mode == "ab" else staged.write)(name, part)

    async def put(self, local: str, path: str, *, exclusive: bool) -> None:
        if exclusive:
            async with self._gate:
                await self._require_vacant(await self._changes.locate_file(path))
        await self._files.write(_literal(path), Path(local))

    async def copy(self, source: str, target: str) -> None:
        changes = self._changes
        async with self._gate:
            real = await changes.locate(source, new=False)
            if (kind := await changes.kind(real)) is not Kind.DIRECTORY:
                require_file(source, kind)
                name = await changes.locate_file(file_path(target))
                file = changes.staged.files.get(real)
                stored = (file.like or file.base or real) if file else real

                def take(content: BinaryIO) -> tuple[Part, Audience]:
                    return changes.spooler.take(name, chunks(content)), self._audience(stored)

                part, audience = await changes.use(real, take)
                if file and (bits := file.mode or file.readers):
                    audience = audience.within(may_read(bits, file.group))
                self._gate.check()
                changes.staged.write(name, part, readers=audience.bits, group=audience.group)
                return
        await self.make_directory(target)

    async def make_directory(self, path: str) -> None:
        """Each new parent is made in its own right, so it stays if this one is removed again."""
        if path and self._changes.backend.capabilities.directories:
            if await self._kind(parent := path.rpartition("/")[0]) is Kind.MISSING:
                await self.make_directory(parent)
            await self._files.mkdir(_literal(path))

    async def remove(self, paths: Iterable[str], *, recursive: bool) -> None:
        """It checks them all first, so a refusal removes none."""
        chosen = {path: await self._kind(path) for path in paths}
        for path, kind in chosen.items():
            if kind is Kind.MISSING:
                require_file(path, kind)
            if kind is Kind.DIRECTORY and not recursive:
                raise refusal(errno.EISDIR, path)
        for path in [*await self._children("")] if "" in chosen else sorted(chosen):
            await self._files.delete(_literal(path), recursive=recursive, missing_ok=True)

    async def remove_listed(self, paths: Sequence[str]) -> None:
        """A directory stays if it has anything that is not among them."""
        kinds = await self._before_links(paths)
        await self.remove([path for path in kinds if kinds[path] in LEAVES], recursive=False)
        for path in sorted(kinds, reverse=True):
            if kinds[path] is Kind.DIRECTORY:
                await self.remove_if_empty(path)

    async def remove_if_empty(self, directory: str) -> bool:
        if not directory or await self._children(directory):
            return False
        await self._files.delete(_literal(directory), recursive=True, missing_ok=True)
        return True

    async def move(self, pairs: Sequence[tuple[str, str]], *, whole: bool) -> None:
        """Parents come first. If each directory is there ``whole``, it may move as one."""
        kinds = await self._before_links([source for source, _ in pairs])
        moves = [
            (await self._locate(source), await self._locate(target), kinds[source])
            for source, target in dict.fromkeys(pairs)
            if source in kinds
        ]
        moves = [move for move in moves if move[0] != move[1]]
        _check_moves(moves)
        moved, emptied = dict[str, str](), list[str]()
        for source, target, kind in moves:
            if top := next((parent for parent in ancestors(source) if parent in moved), None):
                source = moved[top] + source[len(top) :]
            if source == target:
                continue
            if kind in LEAVES or (whole and await self._kind(target) is Kind.MISSING):
                await self._files.move(_literal(source), _literal(target), overwrite=True)
                moved[source] = target
            else:
                await self.make_directory(target)
                emptied.append(source)
        for directory in reversed(emptied):
            await self.remove_if_empty(directory)

    async def _before_links(self, paths: Sequence[str]) -> dict[str, Kind]:
        """A link is moved or removed as itself, so what a listing has found behind it stays."""
        kinds: dict[str, Kind] = {}
        for path in sorted(paths):
            if not any(kinds.get(parent) is Kind.LINK for parent in ancestors(path)):
                kinds[path] = await self._kind(path)
        return kinds

    async def _locate(self, path: str) -> str:
        async with self._gate:
            return await self._changes.locate(path, new=False, last=False)

    async def _kind(self, path: str) -> Kind:
        path = await self._locate(path)
        async with self._gate:
            return await self._changes.kind(path)

    async def _children(self, directory: str) -> dict[str, Kind]:
        async with self._gate:
            return await children(self._changes, await self._changes.locate(directory, new=False))

    async def _require_vacant(self, path: str) -> None:
        if await self._changes.kind(path) is not Kind.MISSING:
            raise refusal(errno.EEXIST, path)

    def _audience(self, path: str) -> Audience:
        """Who may read a stored file, so that its copy lets in no more. Blocks."""
        backend = self._changes.backend
        if (mode := backend.inspect([path], digest=False)[path].mode) is None:
            return EVERYONE
        if backend.local_root is not None:
            with contextlib.suppress(OSError):  # So far only a draft has it.
                stored = may_read(*permissions_of(str(backend.local_root / path)))
                return stored if may_read(mode, stored.group) != OWNER else OWNER
        return EVERYONE if may_read(mode, None) == EVERYONE else OWNER


def _check_moves(moves: Sequence[tuple[str, str, Kind]]) -> None:
    """No file may land on one that is moved too, or that has just been."""
    taken = {source for source, _, kind in moves if kind in LEAVES}
    for source, target, kind in moves:
        if kind is Kind.MISSING:
            require_file(source, kind)
        if is_within(target, source):
            raise InvalidInputError(f"cannot move {source!r} into itself")
        if target in taken:
            raise InvalidInputError(
                f"cannot move {source!r} to {target!r}, which this call also moves a file from or "
                "to; move each by itself"
            )
        if kind in LEAVES:
            taken.add(target)


def _literal(path: str) -> str:
    """The transaction's own calls refuse a first name that a shell would expand, such as ``~``."""
    return f"./{path}"
