"""The store as one transaction sees it: the stored files under its staged changes."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import BinaryIO, TypeVar

from saga_overlay._changes.content import Joined, chunks, measure, require_file
from saga_overlay._changes.staged import StagedFile
from saga_overlay._commit.lock_manager import Branch
from saga_overlay._model.errors import ConflictError, ConflictReason
from saga_overlay._model.results import Absent
from saga_overlay._runtime.interrupts import io as in_thread
from saga_overlay.backend import Entry, Kind

_T = TypeVar("_T")


class View:
    """Each look at the storage is recorded, so that the commit can validate it."""

    def __init__(self, branch: Branch) -> None:
        self._branch = branch
        self._backend = branch.backend
        self._workspace = branch.workspace

    async def kind(self, path: str) -> Kind:
        stored = Kind.MISSING
        if self._workspace.staged.kind(path) is None:
            stored = (await self._inspect(path, digest=False)).kind
        return self._workspace.staged.kind(path) or stored

    async def seems_missing(self, path: str) -> bool:
        """This look alone is not recorded, so it cannot cause a conflict."""
        found = await self._branch.look([path], lambda: self._backend.inspect([path], digest=False))
        return (self._workspace.staged.kind(path) or found[path].kind) is Kind.MISSING

    async def entry(self, path: str) -> Entry:
        """With a digest, and true of what is staged at the moment that it is returned."""
        while True:
            staged = self._workspace.staged
            kind, draft = staged.kind(path), staged.files.get(path)
            if kind is None:
                entry = await self._inspect(path, digest=True)
            elif kind is Kind.FILE:
                entry = await self.use(path, lambda file: measure(chunks(file)))
            else:
                return Entry(kind=kind)
            staged = self._workspace.staged
            if staged.kind(path) is kind and staged.files.get(path) is draft:
                return entry

    async def expect(self, path: str, expected: str | Absent) -> Kind:
        entry = await self.entry(path)
        if entry.kind is Kind.OTHER:
            require_file(path, entry.kind)
        absent = isinstance(expected, Absent)
        if not (entry.kind is Kind.MISSING if absent else entry.sha256 == expected):
            found = entry.sha256 or entry.kind.value
            detail = f"expected {'no file' if absent else expected}, found {found}"
            raise ConflictError(ConflictReason.FAILED_EXPECTATION, [path], detail)
        self._workspace.reads.expected.add(path)
        return entry.kind

    async def listing(self, prefix: str) -> dict[str, Kind]:
        stored = await self._branch.look([prefix], lambda: self._branch.scan(prefix))
        self._workspace.reads.listed(prefix, None, stored)
        return self._workspace.staged.over(prefix, stored)

    async def read(self, path: str) -> bytes:
        draft = self._workspace.staged.files.get(path)
        if draft is not None and draft.base is None:
            parts = draft.parts()
            if len(parts) == 1 and isinstance(parts[0], bytes):
                return parts[0]
        return await self.use(path, lambda file: file.read(), buffer=True)

    async def use(self, path: str, work: Callable[[BinaryIO], _T], *, buffer: bool = False) -> _T:
        """Open a file and hand it to ``work`` in one thread hop."""

        def run(file: BinaryIO) -> _T:
            with file:
                return work(file)

        return await self.open(path, run, buffer=buffer)

    async def open(self, path: str, take: Callable[[BinaryIO], _T], *, buffer: bool = False) -> _T:
        """Hash the stored part of a file, and give ``take``, in the thread, a reader to close.

        With ``buffer`` the stored part is read once, into memory.
        """
        staged = self._workspace.staged
        require_file(path, staged.kind(path) or Kind.FILE)
        staged_draft = staged.files.get(path)
        draft = staged_draft or StagedFile(base=path)
        acceptable = (Kind.FILE, Kind.MISSING) if staged_draft else (Kind.FILE,)

        def work() -> tuple[Entry, list[_T]]:
            entry, base = self._open_base(draft.base, buffer)
            if entry.kind not in acceptable:
                return entry, []
            raw = Joined(path, base, entry.size, draft.parts(), self._branch.saga.open_slot)
            return entry, [take(io.BufferedReader(raw))]

        if draft.base is None:
            return (await in_thread(work))[1][0]
        entry, taken = await self._branch.look([draft.base], work)
        self._workspace.reads.saw(draft.base, entry)
        if not taken:
            require_file(path, entry.kind)
        return taken[0]

    def _open_base(self, base: str | None, buffer: bool) -> tuple[Entry, BinaryIO]:
        file = Kind.MISSING if base is None else self._backend.open(base)
        if isinstance(file, Kind):
            return Entry(kind=file), io.BytesIO()
        if buffer:
            with file:
                data = file.read()
            return measure(iter([data])), io.BytesIO(data)
        try:
            return measure(chunks(file)), file
        except BaseException:
            file.close()
            raise

    async def _inspect(self, path: str, *, digest: bool) -> Entry:
        found = await self._branch.look(
            [path], lambda: self._backend.inspect([path], digest=digest)
        )
        self._workspace.reads.saw(path, found[path])
        return found[path]
