"""What a filesystem's calls read. It runs on the event loop of the change set.

Paths come as the caller spelt them, and names go back in that spelling: libraries cut their own
prefix off what a listing gives.
"""

from __future__ import annotations

import errno
import os
import posixpath
from collections.abc import Awaitable, Callable
from typing import Any, BinaryIO, TypeAlias, TypeVar

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.levels import children
from saga_overlay._changes.ranges import open_ranged
from saga_overlay._changes.refusals import require_file
from saga_overlay._changes.staged import Blob, StagedFile
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import is_valid, is_within, normal_form
from saga_overlay.backend import MISSING, Backend, Entry, Kind

_T = TypeVar("_T")
Info: TypeAlias = dict[str, Any]

_TYPES = {Kind.DIRECTORY: "directory", Kind.OTHER: "other"}


def inside(given: str) -> str:
    """The path in the store. As in any fsspec filesystem, ``/`` is its own root."""
    return normal_form(given.lstrip("/"))


def refusal(code: int, path: str) -> OSError:
    """Libraries tell these cases apart by the built-in classes."""
    return OSError(code, os.strerror(code), path)


class Looks:
    def __init__(self, changes: ChangeSet, store: Backend, *, validated: bool) -> None:
        """``store`` is what the files are in, also if they are a draft's."""
        self._changes, self._store, self._validated = changes, store, validated

    async def kind(self, given: str) -> Kind:
        return await self._changes.kind(await self._locate(given))

    async def own_kind(self, given: str) -> Kind:
        """A link at the end of the path is meant as itself."""
        changes = self._changes
        return await changes.kind(await changes.locate(inside(given), new=False, last=False))

    async def info(self, given: str) -> Info:
        path = await self._locate(given)
        if (entry := (await self._entries([path]))[path]).kind is Kind.MISSING:
            require_file(given, await self._changes.kind(path))
            return await self.info(given)  # It has appeared since.
        return self._info(given, entry)

    async def modified(self, given: str) -> int | None:
        """In microseconds. What is not committed has no time yet, and nor has a directory."""
        path = await self._locate(given)
        if (entry := (await self._entries([path]))[path]).kind is Kind.MISSING:
            require_file(given, entry.kind)
        if entry.kind is not Kind.FILE or not entry.version or path in self._changes.staged.files:
            return None
        return await self._changes.base.look([path], lambda: self._store.modified(path))

    async def listing(
        self, given: str, *, deep: bool, detail: bool, through: tuple[str, ...] = ()
    ) -> dict[str, Info]:
        """What is below a directory. ``through`` are the links that were followed to reach it."""
        changes, top = self._changes, await self._locate(given)
        kinds = await (self._tree(top) if deep else children(changes, top))
        files = [path for path, kind in kinds.items() if kind is not Kind.DIRECTORY and detail]
        entries = await self._entries(files)
        found: dict[str, Info] = {}
        for path, kind in kinds.items():
            name = posixpath.join(given, path[len(top) :].lstrip("/"))
            if (entry := entries.get(path) or Entry(kind=kind)).kind is not Kind.MISSING:
                found[name] = self._info(name, entry)
            if kind is Kind.LINK and changes.follows and path not in through:
                found |= await self._behind(name, path, deep, detail, (*through, path))
        return found

    async def read(self, given: str) -> bytes:
        return await self._file(given, self._changes.read)

    async def open(self, given: str, take: Callable[[BinaryIO], _T]) -> _T:
        """``take`` gets a reader to close, in a worker thread."""
        return await self._file(
            given, lambda path: open_ranged(self._changes, path, take, validated=self._validated)
        )

    async def _file(self, given: str, work: Callable[[str], Awaitable[_T]]) -> _T:
        if not (path := await self._locate(given)):
            raise refusal(errno.EISDIR, given)
        try:
            return await work(path)
        except InvalidInputError:
            if await self._changes.kind(path) is Kind.DIRECTORY:
                raise refusal(errno.EISDIR, given) from None
            raise

    async def _locate(self, given: str) -> str:
        return await self._changes.locate(inside(given), new=False)

    async def _tree(self, top: str) -> dict[str, Kind]:
        listing = await self._changes.listing(top, links=True)
        found: dict[str, Kind] = {
            p: k for p, k in listing.items() if k is not Kind.SKIPPED and is_valid(p)
        }
        for path in list(found):
            while len(path := path.rpartition("/")[0]) > len(top) and path not in found:
                found[path] = Kind.DIRECTORY
        return found

    async def _behind(
        self, name: str, link: str, deep: bool, detail: bool, through: tuple[str, ...]
    ) -> dict[str, Info]:
        """What a listed link leads to. One that leads nowhere, or in a circle, stays a link."""
        try:
            target = await self._locate(name)
        except InvalidInputError:
            return {}
        entry = (await self._entries([target]))[target]
        if entry.kind is Kind.MISSING or is_within(link, target):
            return {}
        found = {name: self._info(name, entry) | {"islink": True}}
        if deep and entry.kind is Kind.DIRECTORY:
            found |= await self.listing(name, deep=True, detail=detail, through=through)
        return found

    async def _entries(self, paths: list[str]) -> dict[str, Entry]:
        """With sizes, and no file is read for it. The commit checks only their kinds."""
        changes, staged = self._changes, self._changes.staged
        files = {path: staged.files.get(path) for path in paths}
        kinds = {path: staged.kind(path) if path else Kind.DIRECTORY for path in paths}
        own = [path for path in paths if kinds[path] is None]
        stored: dict[str, Entry] = {}
        if wanted := [*{*own, *(file.base for file in files.values() if file and file.base)}]:
            stored = await changes.base.look(
                wanted, lambda: changes.backend.inspect(wanted, digest=False)
            )
        for path in own:
            changes.reads.saw(path, stored[path])
        return {
            path: _entry_to_be(file, stored.get(file.base or "", MISSING))
            if (file := files[path])
            else Entry(kind=kind)
            if (kind := kinds[path])
            else stored[path]
            for path in paths
        }

    def _info(self, name: str, entry: Entry) -> Info:
        """A link that is not followed passes for a file, so that no reader passes over it."""
        info: Info = {"name": name, "size": entry.size, "type": _TYPES.get(entry.kind, "file")}
        if entry.kind is Kind.LINK:
            info["islink"] = True
        if entry.kind is Kind.FILE and (token := entry.version or entry.sha256):
            info["token"] = token  # Or checksum() and ukey() would miss a change of content.
        return info


def _entry_to_be(file: StagedFile, base: Entry) -> Entry:
    if file.link is not None:
        return Entry(kind=Kind.LINK, size=len(file.link.encode()))
    parts = file.parts()
    size = base.size + sum(part.size if isinstance(part, Blob) else len(part) for part in parts)
    token = hash((base.version, base.sha256, *parts)) % (1 << 64)
    return Entry(kind=Kind.FILE, size=size, version=f"staged-{token:x}")
