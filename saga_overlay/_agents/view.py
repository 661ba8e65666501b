"""A change set as an agent's tools see it: whole files, directories, and results for errors."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from typing import Final, TypeVar

import anyio

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._model.errors import InvalidInputError, NotFoundError, SagaError, link_in_path
from saga_overlay._model.paths import ancestors, is_valid
from saga_overlay.backend import Kind, one_level

_T = TypeVar("_T")

#: How many files are fetched at once.
WIDTH: Final = 16


@dataclass(frozen=True, slots=True)
class Info:
    kind: Kind
    size: int = 0
    #: Only a local disk tells these two.
    modified: str | None = None
    writable: bool = True


@dataclass
class Budget:
    """The time that a search may take."""

    deadline: float = math.inf
    spent: bool = False

    def is_spent(self) -> bool:
        self.spent = self.spent or time.monotonic() > self.deadline
        return self.spent


class View:
    """For one call. Only what it reads of a file's content is recorded in the change set."""

    def __init__(self, changes: ChangeSet) -> None:
        self._changes = changes
        self._base = changes.base
        self._infos = {"": Info(Kind.DIRECTORY)}
        self._digests: dict[str, str | None] = {}
        self.locate, self.locate_each = changes.locate, changes.locate_each

    @property
    def is_local(self) -> bool:
        return self._base.backend.local_root is not None

    def write(self, path: str, data: bytes) -> None:
        self._changes.staged.write(path, data)

    async def remove(self, path: str, kind: Kind) -> None:
        """A directory goes with all that is in it. As with ``rm``, the one above it stays."""
        changes, parent = self._changes, path.rpartition("/")[0]
        may_be_new = changes.staged.has_below(parent)
        if kind is Kind.DIRECTORY:
            changes.move_tree(path, await changes.listing(path), None)
        else:
            await changes.kind(path)  # So that the commit relies on its being a file.
            changes.staged.put(path, None)
        if may_be_new and (await self.info(parent)).kind is Kind.MISSING:
            changes.staged.make_directory(parent, like=parent)

    async def info(self, path: str) -> Info:
        return (await self.infos([path]))[path]

    async def infos(self, paths: Iterable[str]) -> dict[str, Info]:
        """No content is fetched."""
        staged = {path: self._staged(path) for path in paths}
        if unknown := [p for p, found in staged.items() if found is None and p not in self._infos]:
            self._infos |= await self._base.look(unknown, lambda: self._inspect(unknown))
        return {
            path: _info_of(found) if found is not None else self._infos[path]
            for path, found in staged.items()
        }

    async def behind(self, links: Collection[str]) -> dict[str, Info]:
        """What each link leads to, if that can be reached."""
        found = await self.locate_each(links, new=False)
        real = {link: path for link, path in found.items() if isinstance(path, str)}
        infos = await self.infos(real.values())
        return {link: infos[path] for link, path in real.items()}

    async def obstacle(self, path: str) -> tuple[str, Kind] | None:
        """The ancestor of a path that is there, and is not a directory."""
        for parent, info in (await self.infos(ancestors(path))).items():
            if info.kind not in (Kind.MISSING, Kind.DIRECTORY):
                return parent, info.kind
        return None

    async def content(self, path: str) -> bytes | Kind:
        """A file's content or what is there instead, given what is staged on return."""
        if (found := self._staged(path)) is not None:
            return found
        stored = await self._read(path)
        return stored if (found := self._staged(path)) is None else found

    async def digest(self, path: str) -> str | None:
        if (found := self._staged(path)) is not None:
            return digest_of(found)
        if path not in self._digests:
            self._digests[path] = (await self._changes.entry(path)).sha256
        return self._digests[path]

    async def digests(self, paths: Collection[str]) -> dict[str, str | None]:
        """As :meth:`digest`, in one look."""
        if stored := [p for p in paths if self._staged(p) is None and p not in self._digests]:
            inspect = self._base.backend.inspect
            found = await self._base.look(stored, lambda: inspect(stored, digest=True))
            for path, entry in found.items():
                self._changes.reads.saw(path, entry)
                self._digests[path] = entry.sha256
        return {path: await self.digest(path) for path in paths}

    async def apply_except(self, work: Callable[[], Awaitable[_T]], paths: Collection[str]) -> _T:
        """Keep what ``work`` stages, but not at or below these paths."""
        self._changes.push()
        try:
            result = await work()
            self._changes.staged.forget(paths)
        except BaseException:
            self._changes.pop(keep=False)
            raise
        self._changes.pop(keep=True)
        return result

    async def listing(
        self, directory: str, *, deep: bool, budget: Budget | None = None
    ) -> dict[str, Kind]:
        """What has no path of its own, such as a nested state directory, is ``SKIPPED``."""
        allowed = budget or Budget()

        def skip(_: str, kind: Kind) -> bool:
            return kind is Kind.DIRECTORY and allowed.is_spent()

        def stop() -> None:
            allowed.spent = True

        found: dict[str, Kind] = {}
        staged = self._changes.staged
        # A directory that has taken the place of a file or a link has nothing stored in it.
        is_new = any(name in staged.files for name in (directory, *ancestors(directory)))
        if self._staged(directory) is not Kind.MISSING and not is_new:
            scan, how = self._base.scan, skip if deep else one_level
            stored = await self._base.look([directory], lambda: scan(directory, how), stop)
            for path, kind in stored.items():
                if path not in staged.removed and not staged.is_in_removed_directory(path):
                    unentered = Kind.DIRECTORY if kind is Kind.SKIPPED else kind
                    found[path] = unentered if is_valid(path) else Kind.SKIPPED
        for path in staged.below(directory, deep=deep):
            if (now := staged.kind(path)) is Kind.MISSING:
                found.pop(path, None)
            elif now is not None:
                found[path] = now
        return found

    async def each(
        self, work: Callable[[str], Awaitable[_T]], paths: Sequence[str]
    ) -> list[_T | SagaError]:
        """``work`` on several paths at a time, since each may take a round trip."""
        results: dict[int, _T | SagaError] = {}
        queue = enumerate(paths)

        async def drain() -> None:
            for index, path in queue:
                try:
                    results[index] = await work(path)
                except SagaError as error:
                    results[index] = error

        if len(paths) > 1:
            await self._base.look(list(paths), lambda: None)
        async with anyio.create_task_group() as group:
            for _ in paths[:WIDTH]:
                group.start_soon(drain)
        return [results[index] for index in range(len(paths))]

    def _staged(self, path: str) -> bytes | Kind | None:
        """A staged file's content, what is there instead, or ``None`` if the store decides."""
        staged = self._changes.staged
        if (file := staged.files.get(path)) is not None and file.link is None:
            [data] = file.parts()
            assert isinstance(data, bytes)
            return data
        if not path:
            return Kind.DIRECTORY
        is_gone = staged.files and any(parent in staged.files for parent in ancestors(path))
        is_gone = is_gone or staged.is_in_removed_directory(path)
        return staged.kind(path) or (Kind.MISSING if is_gone else None)

    async def _read(self, path: str) -> bytes | Kind:
        try:
            return await self._changes.read(path)
        except NotFoundError:
            return Kind.MISSING
        except InvalidInputError:
            if (kind := (await self.info(path)).kind) in (Kind.DIRECTORY, Kind.LINK, Kind.OTHER):
                return kind
            raise

    def _inspect(self, paths: list[str]) -> dict[str, Info]:
        backend, infos = self._base.backend, {}
        root = backend.local_root
        for path, entry in backend.inspect(paths, digest=False).items():
            if entry.behind is not None and not self._changes.follows:
                raise link_in_path(entry.behind)
            size = entry.size if entry.kind is Kind.FILE else 0
            infos[path] = Info(entry.kind, size)
            if root is not None and entry.kind is not Kind.MISSING:
                with contextlib.suppress(OSError, ValueError, OverflowError):
                    modified = datetime.fromtimestamp((root / path).lstat().st_mtime).isoformat()
                    infos[path] = Info(entry.kind, size, modified, os.access(root / path, os.W_OK))
        return infos


def digest_of(found: bytes | Kind) -> str | None:
    return None if isinstance(found, Kind) else sha256(found).hexdigest()


def _info_of(found: bytes | Kind) -> Info:
    return Info(found) if isinstance(found, Kind) else Info(Kind.FILE, len(found))
