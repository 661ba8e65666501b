"""A change set as an agent's tools see it: files, directories, and results for errors."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from typing import BinaryIO, Final, TypeVar

import anyio

from saga_overlay._agents.lines import pieces
from saga_overlay._agents.paths import SPECIAL
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.staged import StagedFile
from saga_overlay._model.errors import (
    InvalidInputError,
    NotFoundError,
    SagaError,
    StorageError,
    link_in_path,
)
from saga_overlay._model.paths import ancestors, is_valid
from saga_overlay._private.view import DraftView
from saga_overlay.backend import Kind, Readable, cancellation, one_level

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

    @property
    def files(self) -> Readable:
        """What lies beneath the changes."""
        return self._base.backend

    async def changed_below(self, directory: str) -> list[str]:
        """The paths at which staged changes, or a draft's, take the place of the store's files."""
        drafted = []
        if isinstance(files := self.files, DraftView):
            drafted = await self._base.look([directory], lambda: files.records.below(directory))
        return [*self._changes.staged.below(directory), *(record.path for record in drafted)]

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
        stored = [path for path, found in staged.items() if found is None]
        stored += [f.base for f in staged.values() if isinstance(f, StagedFile) and f.base]
        if unknown := [path for path in stored if path not in self._infos]:
            self._infos |= await self._base.look(unknown, lambda: self._inspect(unknown))
        return {
            path: self._info_of(found) if found is not None else self._infos[path]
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
        return await self._settled(path, lambda: self._changes.read(path))

    async def digest(self, path: str) -> str | None:
        if (found := self._staged(path)) is not None:
            return None if isinstance(found, Kind) else (await self._changes.entry(path)).sha256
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

        stored: dict[str, Kind] = {}
        if self._is_stored(directory):
            scan, how = self._base.scan, skip if deep else one_level
            stored = await self._base.look([directory], lambda: scan(directory, how), stop)
        found = self._over(directory, stored, deep=deep)
        return {path: kind if is_valid(path) else Kind.SKIPPED for path, kind in found.items()}

    async def children(
        self, directories: Sequence[str], budget: Budget
    ) -> dict[str, dict[str, Kind] | Exception]:
        """What is directly in each directory that there was time for. Names are not checked."""
        stored = [directory for directory in directories if self._is_stored(directory)]
        found = await self._look_at_each(stored, lambda d: self._base.scan(d, one_level), budget)
        found |= {directory: {} for directory in {*directories}.difference(stored)}
        return {
            directory: own if isinstance(own, Exception) else self._over(directory, own, deep=False)
            for directory, own in found.items()
        }

    async def stream(
        self, path: str, work: Callable[[Iterator[bytes]], _T]
    ) -> tuple[_T | UnicodeError | Kind, str | None]:
        """Give ``work`` a file in pieces, in a thread. Returns the SHA-256 of all of it too."""

        def run(file: BinaryIO) -> tuple[_T | UnicodeError, str]:
            digest = sha256()

            def hashed() -> Iterator[bytes]:
                for piece in pieces(file):
                    digest.update(piece)
                    yield piece

            try:
                result: _T | UnicodeError = work(data := hashed())
            except UnicodeError as error:
                result = error
            for _ in data:
                pass
            return result, digest.hexdigest()

        found = await self._use(path, run)
        return (found, None) if isinstance(found, Kind) else found

    async def peek(
        self, paths: Sequence[str], work: Callable[[BinaryIO], _T], budget: Budget
    ) -> dict[str, _T | Kind | Exception]:
        """Give ``work`` each file that there is time for, in a thread. No read is recorded."""

        def use(path: str) -> _T | Kind:
            if isinstance(file := self._base.backend.open(path), Kind):
                return file
            with file:
                return work(file)

        staged = {p for p in paths if self._staged(p) is not None} if self._changes.staged else ()
        found = await self._look_at_each([p for p in paths if p not in staged], use, budget)
        for path in staged:
            found[path] = await self._use(path, work)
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

    async def _look_at_each(
        self, paths: list[str], work: Callable[[str], _T], budget: Budget
    ) -> dict[str, _T | Exception]:
        """One path's failure is its result. On disk, all share one thread hop."""

        def attempt(some: list[str]) -> dict[str, _T | Exception]:
            found: dict[str, _T | Exception] = {}
            for path in some:
                cancellation.get().check()
                if budget.is_spent():
                    break
                try:
                    found[path] = work(path)
                except (StorageError, InvalidInputError, OSError) as error:
                    found[path] = error
            return found

        def look(*some: str) -> Awaitable[dict[str, _T | Exception]]:
            return self._base.look([*some], lambda: attempt([*some]))

        if self.is_local and paths:
            return await look(*paths)
        merged: dict[str, _T | Exception] = {}
        for path, found in zip(paths, await self.each(look, paths), strict=True):
            merged |= {path: found} if isinstance(found, Exception) else found
        return merged

    def _is_stored(self, directory: str) -> bool:
        """A directory that has taken the place of a file or a link has nothing stored in it."""
        if not (staged := self._changes.staged):
            return True
        is_new = any(name in staged.files for name in (directory, *ancestors(directory)))
        return self._staged(directory) is not Kind.MISSING and not is_new

    def _over(self, directory: str, found: dict[str, Kind], *, deep: bool) -> dict[str, Kind]:
        """Changes a scan to what it will be after the changes."""
        skipped = Kind.SKIPPED
        for path in [path for path, kind in found.items() if kind is skipped and is_valid(path)]:
            found[path] = Kind.DIRECTORY
        if not (staged := self._changes.staged):
            return found
        for path in list(found) if staged.removed else ():
            if path in staged.removed or staged.is_in_removed_directory(path):
                del found[path]
        for path in staged.below(directory, deep=deep):
            if (now := staged.kind(path)) is Kind.MISSING:
                found.pop(path, None)
            elif now is not None:
                found[path] = now
        return found

    def _staged(self, path: str) -> StagedFile | Kind | None:
        """A staged file, what is there instead, or ``None`` if the store decides."""
        staged = self._changes.staged
        if (file := staged.files.get(path)) is not None and file.link is None:
            return file
        if not path:
            return Kind.DIRECTORY
        is_gone = staged.files and any(parent in staged.files for parent in ancestors(path))
        is_gone = is_gone or staged.is_in_removed_directory(path)
        return staged.kind(path) or (Kind.MISSING if is_gone else None)

    async def _use(self, path: str, work: Callable[[BinaryIO], _T]) -> _T | Kind:
        return await self._settled(path, lambda: self._changes.use(path, work))

    async def _settled(self, path: str, read: Callable[[], Awaitable[_T]]) -> _T | Kind:
        """What is read of a file, or is there instead, given what is staged on return."""
        while not isinstance(staged := self._staged(path), Kind):
            found: _T | Kind
            try:
                found = await read()
            except NotFoundError:
                found = Kind.MISSING
            except InvalidInputError:
                if (found := (await self.info(path)).kind) not in (Kind.DIRECTORY, *SPECIAL):
                    raise
            if self._staged(path) is staged:
                return found
        return staged

    def _info_of(self, staged: StagedFile | Kind) -> Info:
        if isinstance(staged, Kind):
            return Info(staged)
        size = sum(len(part) if isinstance(part, bytes) else part.size for part in staged.parts())
        return Info(Kind.FILE, size + (self._infos[staged.base].size if staged.base else 0))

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
