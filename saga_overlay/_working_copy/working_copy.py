"""A private copy of what a change set shows, for code that needs real paths."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Final

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import directory_mode
from saga_overlay._changes.refusals import not_a_file
from saga_overlay._changes.staged import StagedFile
from saga_overlay._model import limits
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    NotFoundError,
)
from saga_overlay._model.links import StrayLinkError, follow
from saga_overlay._model.paths import ancestors, check_path, is_valid, is_within, join
from saga_overlay._runtime.interrupts import io, io_regardless
from saga_overlay._working_copy import scratch
from saga_overlay._working_copy.checkout import Checkout, Item, no_room
from saga_overlay._working_copy.staging import Staging
from saga_overlay.backend import Entry, Kind

#: A database keeps part of its content beside its file. For SQLite and DuckDB: where the file has
#: its mark, the mark, and what is added to its name.
_DATABASES: Final = (
    (0, b"SQLite format 3\0", ("-wal", "-shm", "-journal")),
    (8, b"DUCK", (".wal",)),
)
_DOWNLOADS: Final = 8


class WorkingCopy:
    """Of the file or directory ``top``. With ``replace`` it starts empty, as if all were deleted.

    Call :meth:`fill`, let other code work, call :meth:`stage`, and in any case :meth:`discard`.
    """

    def __init__(self, changes: ChangeSet, top: str, kind: Kind, *, replace: bool) -> None:
        self._changes = changes
        self._monitor = changes.base.monitor.fork()
        self._top = top
        self._kind = kind
        self._replace = replace
        self._folder: Path | None = None
        self._checkout: Checkout
        #: What was staged at each path when the copy took account of it.
        self._staged_files: dict[str, StagedFile | None] = {}
        #: Directories not to remove: they hold what the copy does not show, or never existed.
        self._spared: set[str] = set()
        self._size = 0

    async def fill(self) -> Path:
        """Make the copy, and return its path."""
        await io(self._make_folder)
        top = self._top
        if self._kind is Kind.DIRECTORY:
            await self._fill_directory()
        elif self._replace:
            self._note([top])
        else:
            await self._fill_files([top])
            if top in self._checkout.given:
                await self._fill_files(await io(self._companions))
        return self._checkout.local(top)

    async def stage(self, check_open: Callable[[], None]) -> None:
        """Stage all that differs from what the copy started with, or nothing."""
        difference = await io(self._checkout.difference, on_interrupt=self._monitor.stop)
        given = self._checkout.given
        staging = Staging(self._changes, given, self._staged_files, replace=self._replace)
        difference = await staging.respell(difference)
        await self._account_for_the_rest(difference.now)
        check_open()
        top = difference.now.get(self._top)
        if self._kind is Kind.DIRECTORY and top is not None and top.kind is Kind.LINK:
            raise InvalidInputError(f"the copy of {self._top or '.'!r} was replaced by a link")
        staging.stage(difference, spared=self._spared)

    async def discard(self) -> None:
        def remove() -> None:
            if self._folder is not None:
                scratch.remove(self._folder)

        await io_regardless(remove)

    def _make_folder(self) -> None:
        try:
            self._folder = scratch.make()
        except OSError as error:
            raise no_room(self._top, error) from error
        self._checkout = Checkout(self._changes, self._monitor, self._folder, self._top)

    async def _fill_directory(self) -> None:
        top = self._top
        kind = await self._changes.kind(top) if top else Kind.DIRECTORY
        if kind is Kind.FILE:
            raise InvalidInputError(f"{top!r} is a file; use stage_file, or delete it first")
        if kind in (Kind.LINK, Kind.OTHER):
            raise not_a_file(top, kind)
        if kind is not Kind.DIRECTORY:
            self._spared.add(top)
        files, directories = [], {top}
        listing = await self._changes.listing(top)
        for path, kind in listing.items():
            above = [parent for parent in ancestors(path) if is_within(parent, top)]
            directories.update(above)
            if kind is Kind.FILE:
                files.append(check_path(path))
            elif kind is Kind.DIRECTORY:
                directories.add(check_path(path))
            elif kind is Kind.SKIPPED:
                self._spared.update(above)
            elif kind is not Kind.LINK:
                raise not_a_file(path, kind)
        links = await self._changes.link_targets(listing)
        self._note([top, *self._changes.staged.below(top)])
        if self._replace:
            self._checkout.given |= dict.fromkeys(directories, Item(Kind.DIRECTORY))
            self._checkout.given |= dict.fromkeys(files, Item(Kind.FILE))
            self._checkout.given |= dict.fromkeys(map(check_path, links), Item(Kind.LINK))
            files, directories, links = [], {top}, {}
        _check_inside(top, links)
        await self._copy(files, sorted(directories))
        if links:
            await io(lambda: self._checkout.add_links(links), on_interrupt=self._monitor.stop)

    async def _fill_files(self, paths: list[str]) -> None:
        present = await self._present(paths)
        staged = self._changes.staged
        self._note(paths)
        # Another task may have staged one of them while this one looked at the next.
        kinds = {p: staged.kind(p) or (Kind.FILE if p in present else Kind.MISSING) for p in paths}
        if files := [path for path, kind in kinds.items() if kind is Kind.FILE]:
            await self._copy(files, [])

    async def _present(self, paths: list[str]) -> list[str]:
        """Those of these files that exist."""
        kinds = {path: await self._changes.kind(path) for path in paths}
        for path, kind in kinds.items():
            if kind not in (Kind.FILE, Kind.MISSING):
                raise not_a_file(path, kind)
        return [path for path, kind in kinds.items() if kind is Kind.FILE]

    def _note(self, paths: Iterable[str]) -> None:
        files = self._changes.staged.files
        self._staged_files |= {path: files[path] for path in paths if path in files}

    async def _copy(self, files: list[str], directories: list[str]) -> None:
        backend, checkout = self._changes.backend, self._checkout
        sources = {path: self._staged_files.get(path) or StagedFile(base=path) for path in files}
        origins = {path: self._changes.staged.origin(path) for path in directories}
        like = {path: path if origin is None else origin for path, origin in origins.items()}
        like |= {path: file.like or path for path, file in sources.items()}
        bases = {file.base for file in sources.values() if file.base is not None}

        def work() -> list[Entry]:
            wanted = {*bases, *like.values()} - {""}
            stored = backend.inspect(wanted, digest=False, tick=self._monitor.tick)
            self._check_size(sources.values(), stored)

            def mode_of(path: str, kind: Kind) -> int | None:
                entry = stored.get(like[path])
                if entry is None or entry.kind is not kind:
                    return None
                if kind is Kind.DIRECTORY and backend.local_root is not None:
                    return directory_mode(backend, like[path])
                return entry.mode

            def add(path: str) -> Entry:
                self._monitor.check()
                try:
                    return checkout.add_file(path, sources[path], mode_of(path, Kind.FILE))
                except NotFoundError:
                    raise ConflictError(ConflictReason.DRIFT, [path]) from None

            for path in self._monitor.watch(directories):
                checkout.add_directory(path, mode_of(path, Kind.DIRECTORY))
            if backend.local_root is not None or len(files) < 2:
                return list(map(add, files))
            with ThreadPoolExecutor(_DOWNLOADS, thread_name_prefix="saga-overlay-copy") as pool:
                return list(pool.map(add, files))

        seen = await self._changes.base.look(list(bases), work, self._monitor.stop)
        for file, entry in zip(sources.values(), seen, strict=True):
            if file.base is not None:
                self._changes.reads.saw(file.base, entry)

    def _check_size(self, files: Iterable[StagedFile], stored: dict[str, Entry]) -> None:
        count = 0
        for file in files:
            count += 1
            self._size += 0 if file.base is None else stored[file.base].size
            self._size += sum(len(p) if isinstance(p, bytes) else p.size for p in file.parts())
        if self._size > limits.COPY_BYTES or count > limits.FILES:
            raise InvalidInputError(
                f"{self._top or '.'!r} is too large to copy: at most {limits.COPY_BYTES} bytes in "
                f"{limits.FILES} files are; stage a part of it, or pass replace=True to start empty"
            )

    def _companions(self) -> list[str]:
        """The paths that belong to the file, if it is a database. Blocks."""
        with self._checkout.local(self._top).open("rb") as file:
            head = file.read(32)
        found = (ends for at, mark, ends in _DATABASES if head.startswith(mark, at))
        return [self._top + end for end in next(found, ()) if is_valid(self._top + end)]

    async def _account_for_the_rest(self, now: dict[str, Item]) -> None:
        """Look at what the work bears on, and the copy did not start with."""
        top, given = self._top, self._checkout.given
        replaced = []
        if self._kind is Kind.FILE and top in now and now[top].kind is Kind.FILE:
            # The log of an older database would damage this one.
            replaced = [path for path in await io(self._companions) if path not in given]
        elif self._kind is Kind.FILE and self._replace:
            replaced = [top]
        given |= dict.fromkeys(await self._present(replaced), Item(Kind.FILE))
        parent = top.rpartition("/")[0]
        beside = [path for path in now if top and path != top and path.rpartition("/")[0] == parent]
        beside = [path for path in beside if path not in given and path not in replaced]
        for path in beside:
            if await self._changes.kind(path) is not Kind.MISSING:
                raise InvalidInputError(
                    f"{path!r} exists, and was written beside {top!r} without its old content; "
                    "use stage_dir on the directory that holds both"
                )
        staged = self._changes.staged
        self._note(path for path in beside if staged.kind(path) is Kind.MISSING)
        self._note(path for path in replaced if path != top)


def _check_inside(top: str, links: dict[str, str]) -> None:
    """Through any other link, code that works on the copy would change real files."""
    inner = {path[len(top) :].lstrip("/"): target for path, target in links.items()}
    for path in inner:
        try:
            follow(path, inner.get)
        except StrayLinkError as error:
            why = error.why.replace("the root", "that directory")
            raise InvalidInputError(
                f"cannot copy {top or '.'!r}: the symbolic link {join(top, error.link)!r} {why}; "
                "stage a directory that holds both ends, or pass replace=True"
            ) from None
