"""The file calls of a transaction."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import (
    Any,
    BinaryIO,
    Concatenate,
    Literal,
    ParamSpec,
    TypeAlias,
    TypeVar,
    overload,
)

from msgspec.structs import replace as with_fields

from saga_overlay._api.gate import Gate
from saga_overlay._api.intake import Data, Intake
from saga_overlay._api.streams import Reader, Writer
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import HASHED_BESIDE
from saga_overlay._changes.git_diff import diff_text
from saga_overlay._changes.refusals import lacks_links, not_a_directory, not_a_file, require_file
from saga_overlay._changes.review import review
from saga_overlay._changes.staged import Part
from saga_overlay._model.digests import check_digest
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
)
from saga_overlay._model.links import check_link_target
from saga_overlay._model.paths import (
    PathArg,
    as_given,
    check_entry,
    check_path,
    check_prefix,
    is_within,
)
from saga_overlay._model.results import ABSENT, Absent, Change, FileInfo
from saga_overlay._overlay.audience import EVERYONE
from saga_overlay._runtime.blocks import block
from saga_overlay._runtime.interrupts import io_regardless
from saga_overlay._runtime.users_loop import UsersLoop
from saga_overlay._working_copy.working_copy import WorkingCopy
from saga_overlay.backend import LEAVES, Entry, Kind

Expect: TypeAlias = str | Absent | None

_P = ParamSpec("_P")
_T = TypeVar("_T")
_F = TypeVar("_F", bound="Files")
_Paths: TypeAlias = list[str]
_Changes: TypeAlias = list[Change]


def must_be_awaited(
    method: Callable[Concatenate[_F, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate[_F, _P], Coroutine[Any, Any, _T]]:
    """Without this, a forgotten ``await`` would commit the transaction without one of its parts."""

    @functools.wraps(method)
    def call(self: _F, /, *args: _P.args, **kwargs: _P.kwargs) -> Coroutine[Any, Any, _T]:
        return self._gate.calls.track(method(self, *args, **kwargs))

    return call


def file_info(path: str, entry: Entry) -> FileInfo:
    require_file(path, entry.kind)
    assert entry.sha256 is not None
    return FileInfo(path=path, size=entry.size, sha256=entry.sha256)


def file_names(listing: dict[str, Kind], real: str, given: str, *, links: bool) -> _Paths:
    """A listing of ``real``, which ``given`` leads to."""
    kinds = LEAVES if links else (Kind.FILE,)
    return sorted(as_given(path, real, given) for path, kind in listing.items() if kind in kinds)


class Files:
    """Reads see the staged changes. Every call is safe from concurrent tasks."""

    def __init__(self, changes: ChangeSet, gate: Gate) -> None:
        self._changes = changes
        self._spooler = changes.spooler
        self._locate, self._locate_file = changes.locate, changes.locate_file
        gate.add(changes)
        self._gate = gate
        self._intake = Intake(changes, gate)
        #: For the threads of a library that is given a filesystem.
        self._loop = UsersLoop()

    async def read(self, path: PathArg) -> bytes:
        """A file's content."""
        async with self._gate:
            return await self._changes.read(await self._locate_file(check_path(path), new=False))

    async def read_text(self, path: PathArg, *, encoding: str = "utf-8") -> str:
        """A file's text, with its newlines untouched."""
        data = await self.read(path)
        try:
            return data.decode(encoding)
        except (UnicodeError, LookupError, TypeError) as error:
            raise InvalidInputError(
                f"cannot decode {check_path(path)!r}: {error}; pass encoding=, or use read()"
            ) from None

    async def stat(self, path: PathArg) -> FileInfo:
        """A file's size and SHA-256."""
        async with self._gate:
            name = await self._locate_file(check_path(path), new=False)
            return file_info(name, await self._changes.entry(name))

    async def exists(self, path: PathArg) -> bool:
        """Whether there is a file, a directory or a link at a path."""
        async with self._gate:
            name, wants_directory = check_entry(path)
            kind = await self._kind(await self._locate(name, new=False))
            return kind is Kind.DIRECTORY if wants_directory else kind is not Kind.MISSING

    async def list(self, prefix: PathArg = "", *, links: bool = False) -> _Paths:
        """The regular files below a directory, sorted, and relative to the root.

        With ``links``, the symbolic links too. The listing never goes through one.
        """
        async with self._gate:
            real = await self._locate(given := check_prefix(prefix), new=False)
            listing = await self._changes.listing(real, links=links)
            return file_names(listing, real, given, links=links)

    async def readlink(self, path: PathArg) -> str:
        """A symbolic link's target."""
        async with self._gate:
            name = await self._locate(check_path(path), new=False, last=False)
            if (kind := await self._kind(name)) is Kind.MISSING:
                require_file(name, kind)
            if kind is not Kind.LINK:
                raise InvalidInputError(f"{name!r} is a {kind.value}, not a symbolic link")
            return (await self._changes.link_targets({name: kind}))[name]

    async def changes(self) -> _Changes:
        """What is staged and not yet published, by path."""
        async with self._gate:
            return await review(self._changes, lambda deltas, _: [d.change() for d in deltas])

    async def diff(self) -> str:
        """What is staged and not yet published, as a diff that ``git apply`` takes."""
        async with self._gate:
            return await review(self._changes, diff_text)

    @must_be_awaited
    async def symlink(self, path: PathArg, target: PathArg) -> None:
        """Make a symbolic link, in place of any file or link. Its target may be any text."""
        async with self._gate:
            name, text = check_path(path, new=True), check_link_target(target)
            if not self._changes.backend.capabilities.links:
                raise lacks_links(self._changes.backend.location)
            name = await self._locate(name, last=False)
            self._gate.check()
            self._changes.staged.symlink(name, text)

    @must_be_awaited
    async def mkdir(self, path: PathArg) -> None:
        """Make a directory and its parents, unless it is there. Object stores have none to make."""
        async with self._gate:
            name = await self._locate(check_prefix(path))
            kind = await self._kind(name)
            if kind in LEAVES:
                raise not_a_directory(name, kind)
            self._gate.check()
            staged = self._changes.staged
            # One that only its staged files imply has to outlast those.
            is_stored = not name or (kind is Kind.DIRECTORY and staged.kind(name) is None)
            if self._changes.backend.capabilities.directories and not is_stored:
                staged.make_directory(name, like=name)

    @must_be_awaited
    async def write(
        self, path: PathArg, data: Data, *, expect: Expect = None, mode: int | None = None
    ) -> None:
        """Create or replace a file, with its parent directories.

        A write does not look at the storage. It replaces whatever is there when it is published,
        unless the transaction has read the file or you pass ``expect``. A link or a directory in
        its way is reported only then.

        Args:
            path: The file.
            data: Bytes, a ``str`` to write as UTF-8 with its newlines untouched, an async iterable
                of bytes, or a ``PathLike`` to copy now. A copy is no more readable than its
                original, so one over a more readable file is refused unless you pass ``mode``.
            expect: The SHA-256 that the file must have, or ``ABSENT`` if it must not exist.
            mode: Permission bits, which must let the owner read.
        """
        async with self._gate:
            name, expected = check_path(path, new=True), _check_expect(expect)
            if mode is not None and not (type(mode) is int and 0 < mode <= 0o7777 and mode & 0o400):
                raise InvalidInputError(
                    f"mode for {name!r} must be permission bits that let the owner read, "
                    "such as 0o644"
                )
            name = await self._locate_file(name)
            part: Part
            if type(data) is bytes and len(data) >= HASHED_BESIDE and expected is None:
                part, audience = await self._intake.take_large(name, data), None
            else:
                part, audience = await self._intake.take(name, data)
            if expected is not None:
                await self._changes.expect(name, expected)
            self._gate.check()
            readers, group = audience or (None, None)
            self._changes.staged.write(name, part, mode=mode, readers=readers, group=group)

    @must_be_awaited
    async def append(self, path: PathArg, data: Data) -> None:
        """Add to the end of a file, or create it. ``data`` is as for ``write``.

        Appends of different transactions queue, and do not conflict.
        """
        async with self._gate:
            name = await self._locate_file(check_path(path, new=True))
            part, audience = await self._intake.take(name, data)
            narrows = audience not in (None, EVERYONE) and await self._changes.seems_missing(name)
            self._gate.check()
            (staged := self._changes.staged).append(name, part)
            if narrows and audience and (file := staged.files[name]):
                staged.put(name, with_fields(file, readers=audience.bits, group=audience.group))

    @must_be_awaited
    async def delete(
        self,
        path: PathArg,
        *,
        expect: Expect = None,
        recursive: bool = False,
        missing_ok: bool = False,
    ) -> None:
        """Delete a file or a link, or with ``recursive`` a directory and all that is in it.

        ``expect`` is as for ``write``. A missing file is an error unless you pass ``missing_ok``.
        """
        async with self._gate:
            (name, wants_directory), expected = check_entry(path), _check_expect(expect)
            name = await self._locate(name, new=False, last=False)
            # One look only: during a second, another task could stage something else.
            kind = await (
                self._kind(name) if expected is None else self._changes.expect(name, expected)
            )
            if kind in LEAVES and wants_directory:
                raise _has_no_slash(name, kind)
            if kind is Kind.DIRECTORY and not recursive:
                raise InvalidInputError(f"{name!r} is a directory; pass recursive=True")
            if kind is Kind.DIRECTORY:
                await self._move_tree(name, None)
            elif kind in LEAVES:
                self._gate.check()
                self._changes.staged.put(name, None)
            elif not missing_ok:
                require_file(name, kind)

    @must_be_awaited
    async def move(self, src: PathArg, dst: PathArg, *, overwrite: bool = False) -> None:
        """Move a file with its metadata, a link, or a directory to a new name.

        An existing ``dst`` is a ``ConflictError``, unless you pass ``overwrite``. Where the storage
        ignores letter case or Unicode form, a name keeps its spelling. To change that, move it to a
        third name in one transaction, and on in the next.
        """
        async with self._gate:
            source, from_directory = check_entry(src)
            wanted, to_directory = check_entry(dst, new=True)
            source = await self._locate(source, new=False, last=False)
            target = await self._locate(wanted, last=False)
            self._refuse_respelling(source, target, wanted)
            if is_within(target, source):
                raise InvalidInputError(f"cannot move {source!r} onto or into itself")
            kind, occupant = await self._kind(source), await self._kind(target)
            links = await self._changes.link_targets({source: kind})
            # Another task may have staged the source while this one looked at the target.
            kind = self._changes.staged.kind(source) or kind
            if kind is Kind.MISSING:
                require_file(source, kind)
            if kind in LEAVES and from_directory:
                raise _has_no_slash(source, kind)
            if kind in LEAVES and to_directory:
                raise InvalidInputError(
                    f"{target + '/'!r} is a directory's path; add the name that the file is to have"
                )
            if occupant is not Kind.MISSING and not overwrite:
                raise _occupied(target)
            if occupant is not Kind.MISSING and Kind.DIRECTORY in (kind, occupant):
                raise InvalidInputError(f"{target!r} is in the way of {source!r}; delete it first")
            if kind is Kind.DIRECTORY:
                await self._move_tree(source, target)
            else:
                self._gate.check()
                self._changes.staged.move(source, target, link=links.get(source))

    @overload
    def open(
        self, path: PathArg, mode: Literal["rb"] = "rb"
    ) -> AbstractAsyncContextManager[Reader]: ...
    @overload
    def open(self, path: PathArg, mode: Literal["wb"]) -> AbstractAsyncContextManager[Writer]: ...
    def open(self, path: PathArg, mode: str = "rb") -> AbstractAsyncContextManager[Reader | Writer]:
        """Stream a file in bounded memory, as an ``async with`` block.

        ``"rb"`` gives a ``Reader``, and ``"wb"`` a ``Writer``. An exception in the block discards
        what was written.
        """
        if mode not in ("rb", "wb"):
            raise InvalidInputError(f"mode must be 'rb' or 'wb', not {mode!r}")
        name = check_path(path, new=mode == "wb")
        return self._reader(name) if mode == "rb" else self._writer(name)

    def stage_file(
        self, path: PathArg, *, replace: bool = False
    ) -> AbstractAsyncContextManager[Path]:
        """An ``async with`` block that gives a real path, for code that needs one.

        The path is a private copy of the file, and its changes are staged at the end of the block,
        as for ``stage_dir``. With ``replace`` nothing is copied, and the file is deleted unless it
        is written.

        SQLite's ``-wal``, ``-shm`` and ``-journal`` files, and DuckDB's ``.wal``, come and go with
        their database. Other new files beside the path are staged too. One that exists in the store
        was not copied, so to write it is refused: use ``stage_dir``.
        """
        return self._working_copy(check_path(path, new=True), Kind.FILE, replace)

    def stage_dir(
        self, prefix: PathArg, *, replace: bool = False
    ) -> AbstractAsyncContextManager[Path]:
        """An ``async with`` block that gives a real directory, for code that needs one.

        It is a copy of what the transaction sees, in a folder of ``TMPDIR`` that only you can
        enter. At the end of the block the differences are staged: new and changed files, links,
        deletes, renames and modes. An exception discards them. With ``replace`` it starts empty,
        and what is not written is deleted.

        - What was copied counts as read, so another writer's change is a ``ConflictError``. So is a
          file that you change both in the copy and by another call.
        - A copy of more than 4 GiB or 500,000 files is refused. So are special files, and a stored
          link that leads out of the directory.
        - A new or renamed directory keeps its mode, within the umask, and an existing one keeps its
          stored mode. If you close a directory to others, its files are closed to them too.
        - After a kill, the same user's next ``recover``, ``gc`` or process that stages a path
          deletes the copy.
        """
        return self._working_copy(check_prefix(prefix), Kind.DIRECTORY, replace)

    async def _kind(self, path: str) -> Kind:
        if (kind := await self._changes.kind(path)) is Kind.OTHER:
            raise not_a_file(path, kind)
        return kind

    def _refuse_respelling(self, source: str, target: str, wanted: str) -> None:
        """A stored name keeps its spelling, also if it is moved away and back."""
        staged = self._changes.staged
        file = staged.files.get(source)
        origin = file.like if file else staged.origin(source)
        if target in (source, origin) and target.rpartition("/")[2] != wanted.rpartition("/")[2]:
            raise InvalidInputError(
                f"{target!r} and {wanted!r} are one name in this storage; to change its spelling, "
                "move it to a third name, and from there in another transaction"
            )

    async def _move_tree(self, directory: str, destination: str | None) -> None:
        """Move a directory with all that is in it, or delete it if ``destination`` is ``None``."""
        listing = await self._changes.listing(directory)
        links = {} if destination is None else await self._changes.link_targets(listing)
        self._gate.check()
        if destination is not None:
            # Other tasks may have staged something at either end during the listing.
            staged = self._changes.staged
            if staged.kind(destination) not in (None, Kind.MISSING):
                raise _occupied(destination)
            if staged.kind(directory) not in (None, Kind.DIRECTORY):
                require_file(directory, Kind.MISSING)
        self._changes.move_tree(directory, listing, destination, links)

    @block
    async def _reader(self, path: str) -> AsyncIterator[Reader]:
        opened: list[BinaryIO] = []
        try:
            async with self._gate:
                await self._changes.open(await self._locate_file(path, new=False), opened.append)
            yield Reader(opened[0])
        finally:
            for file in opened:
                await io_regardless(file.close)

    @block
    async def _writer(self, path: str) -> AsyncIterator[Writer]:
        writer = Writer(path, self._spooler, self._gate.check)
        try:
            async with self._gate.writing(path):
                yield writer
                async with self._gate:
                    part, name = await writer._finish(), await self._locate_file(path)
                    self._gate.check()
                    self._changes.staged.write(name, part)
        finally:
            await writer._discard()

    @block
    async def _working_copy(self, path: str, kind: Kind, replace: bool) -> AsyncIterator[Path]:
        async with self._gate:
            path = await (self._locate_file if kind is Kind.FILE else self._locate)(path)
        copy = WorkingCopy(self._changes, path, kind, replace=replace)
        try:
            async with self._gate.writing(path or "."):
                async with self._gate:
                    local = await copy.fill()
                yield local
                async with self._gate:
                    await copy.stage(self._gate.check)
        finally:
            await copy.discard()


def _occupied(path: str) -> ConflictError:
    detail = "it exists; pass overwrite=True to replace it"
    return ConflictError(ConflictReason.FAILED_EXPECTATION, [path], detail)


def _has_no_slash(path: str, kind: Kind) -> InvalidInputError:
    return InvalidInputError(f"{path!r} is a {kind.value}, not a directory; remove the final '/'")


def _check_expect(expect: object) -> Expect:
    return expect if expect is None or expect is ABSENT else check_digest(expect, "expect")
