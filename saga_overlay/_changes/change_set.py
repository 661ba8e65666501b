"""Changes to a store, the reads that they rest on, and the files as they would then be.

Every way of making changes ends here: a transaction's file calls, an overlay, a working copy, an
undo, an agent's tools. Each takes a :class:`ChangeSet`, looks through it, and stages in it. None of
them needs a transaction, which only commits what it finds.

A new one gets a package of its own, and a method in ``_api`` that holds the gate. It names its
paths with :meth:`ChangeSet.locate`, reads through the change set, turns new content into parts with
``spooler.take`` in a thread, and stages them in one :meth:`ChangeSet.all_or_nothing`. Other tasks
may stage the same paths during an ``await``, so it checks ``staged`` again after the last.
"""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple, NoReturn, TypeVar

from saga_overlay._changes.base import Base
from saga_overlay._changes.content import Joined, Slots, Spooler, chunks, measure
from saga_overlay._changes.following import Follower
from saga_overlay._changes.reads import Reads, all_but_files
from saga_overlay._changes.refusals import not_a_file, refuse_if_behind_link, require_file
from saga_overlay._changes.spelling import Spelling
from saga_overlay._changes.staged import Staged, StagedFile
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    link_behind,
    link_in_path,
)
from saga_overlay._model.paths import ancestors, check_path
from saga_overlay._model.results import Absent
from saga_overlay._protocol.claims import Footprint
from saga_overlay._runtime.interrupts import io as in_thread
from saga_overlay.backend import LEAVES, Entry, Kind, Operation, Skip, Tick, link_entry

_T = TypeVar("_T")


class OverlayInfo(NamedTuple):
    """What a commit reports of the last overlay that was staged."""

    digest: str | None = None
    skipped: tuple[str, ...] = ()
    unchanged: int = 0


class ChangeSet:
    """Each look at the store is recorded in :attr:`reads`, so that a commit can validate it.

    It stacks in two ways. :meth:`push` and :meth:`pop` put a layer on this very one, for all who
    use it. :meth:`fork` gives another change set on top of it, and several can run side by side.
    """

    def __init__(self, base: Base, slots: Slots | None = None, *, follows: bool = False) -> None:
        """Without ``slots``, only content that is in memory can be staged."""
        self.base = base
        self.backend = base.backend
        #: :meth:`locate` follows the links that stay inside the root.
        self.follows = follows
        #: The top layer. Look it up anew after each ``await``.
        self.staged = Staged()
        self.reads = Reads()
        #: Stored files that were hashed early. Each counts only while its version is the same.
        self.hashed: dict[str, Entry] = {}
        self.spelling = Spelling(base.backend)
        self.spooler = Spooler(slots or _NoSlots())
        self.overlay = OverlayInfo()
        self._earlier_overlays: list[OverlayInfo] = []

    def push(self) -> None:
        self.staged = Staged(self.staged)
        self._earlier_overlays.append(self.overlay)

    def pop(self, *, keep: bool) -> None:
        """End the top layer. Its reads stay, since what follows may depend on them."""
        top, earlier = self.staged, self._earlier_overlays.pop()
        assert top.beneath is not None
        self.staged = top.beneath
        if keep:
            top.merge_into(self.staged)
        else:
            self.overlay = earlier

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[Staged]:
        """A layer for several changes that belong together. Do not ``await`` in the block."""
        self.push()
        try:
            yield self.staged
        except BaseException:
            self.pop(keep=False)
            raise
        self.pop(keep=True)

    def fork(self, base: Base | None = None) -> ChangeSet:
        """A change set that shows this one's changes, also later ones, under its own.

        With a ``base`` of its own it has reads of its own, and so sees the store afresh.
        """
        upper = copy.copy(self)
        upper.staged, upper._earlier_overlays = Staged(self.staged), []
        if base is not None:
            upper.base, upper.backend, upper.reads = base, base.backend, Reads()
        return upper

    def merge(self, fork: ChangeSet) -> None:
        """Take in the changes of a fork, which must have been made on this one as it is now."""
        fork.staged.merge_into(self.staged)

    def footprint(self, *, everything: bool = True) -> Footprint:
        """The paths that a commit has to claim. Or only what is new since the last publish."""
        staged = self.staged
        return Footprint(
            reads=self.reads.paths(everything=everything),
            writes=itertools.chain(staged.files, staged.removed, staged.new_directories()),
        )

    def published(self, operations: Iterable[Operation]) -> None:
        """All that was staged is in the store now, by these operations."""
        self.reads.published(operations)
        self.staged, self.hashed = Staged(), {}
        self.spooler.published()

    async def locate(self, path: str, *, new: bool = True, last: bool = True) -> str:
        """The one name that these changes have for a path: past its links, and in one spelling.

        Unless it may be ``new``, it does not decide how a later one is spelt. Unless ``last``, a
        link at its end is meant as itself.
        """
        if self.follows and self.backend.capabilities.links:
            if not isinstance(real := (await self._follow([path], last=last))[path], str):
                raise real
            path = real
        return await self.spell(path, new=new)

    async def locate_each(
        self, paths: Collection[str], *, new: bool = True
    ) -> dict[str, str | InvalidInputError]:
        """As :meth:`locate`, with few thread hops, and with each refusal as a result."""
        found: dict[str, str | InvalidInputError] = {path: path for path in paths}
        if self.follows and self.backend.capabilities.links:
            found |= await self._follow(found, last=True)
        return {
            path: await self.spell(real, new=new) if isinstance(real, str) else real
            for path, real in found.items()
        }

    async def spell(self, path: str, *, new: bool = True) -> str:
        """As :meth:`locate`, but no link is followed."""
        if self.backend.fold is None:
            return path
        return (await in_thread(lambda: self.spelling.of([path], new=new)))[path]

    async def locate_file(self, path: str, *, new: bool = True) -> str:
        if real := await self.locate(path, new=new):
            return real
        raise not_a_file(path, Kind.DIRECTORY)

    async def link_targets(self, listing: Mapping[str, Kind]) -> dict[str, str]:
        """Those of the links in a listing."""
        links = [path for path, kind in listing.items() if kind is Kind.LINK]
        found: dict[str, Entry] = {}
        if stored := [path for path in links if path not in self.staged.files]:
            found = await self.base.look(stored, lambda: self.backend.inspect(stored, digest=False))
        targets = {}
        for path in links:
            if path in found:
                self.reads.saw(path, found[path])
            link = self.staged.files.get(path) or found.get(path)
            if link is None or link.link is None:
                if path in found and found[path].kind is Kind.OTHER:
                    raise not_a_file(path, Kind.OTHER)
                raise ConflictError(ConflictReason.DRIFT, [path])
            targets[path] = link.link
        return targets

    def move_tree(
        self,
        directory: str,
        listing: Mapping[str, Kind],
        target: str | None,
        links: Mapping[str, str] | None = None,
    ) -> None:
        """Move a directory with all that its listing shows. Without a ``target``, delete it.

        A move needs the listing's :meth:`link_targets`.
        """
        with self.all_or_nothing() as staged:
            for path, kind in [(directory, Kind.DIRECTORY), *sorted(listing.items())]:
                source = check_path(path)
                new = target and check_path(target + path[len(directory) :])
                if kind is Kind.DIRECTORY:
                    staged.move_directory(source, new)
                elif kind not in LEAVES:
                    raise not_a_file(path, kind)
                elif new is None:
                    staged.put(source, None)
                else:
                    staged.move(source, new, link=(links or {}).get(path))

    async def kind(self, path: str) -> Kind:
        stored = Kind.MISSING if path else Kind.DIRECTORY
        if path and self.staged.kind(path) is None:
            stored = (await self._inspect(path, digest=False)).kind
        return self.staged.kind(path) or stored

    async def seems_missing(self, path: str) -> bool:
        """This look alone is not recorded, so it cannot cause a conflict."""
        found = await self.base.look([path], lambda: self.backend.inspect([path], digest=False))
        return (self.staged.kind(path) or found[path].kind) is Kind.MISSING

    async def entry(self, path: str) -> Entry:
        """With a digest, and true of what is staged at the moment that it is returned."""
        while True:
            staged = self.staged
            kind, content = staged.kind(path), staged.files.get(path)
            if kind is None:
                entry = await self._inspect(path, digest=True)
            elif content is not None and content.link is not None:
                return link_entry(content.link)
            elif kind is Kind.FILE:
                entry = await self.use(path, lambda file: measure(chunks(file)))
            else:
                return Entry(kind=kind)
            staged = self.staged
            if staged.kind(path) is kind and staged.files.get(path) is content:
                return entry

    async def expect(self, path: str, expected: str | Absent) -> Kind:
        entry = await self.entry(path)
        if entry.kind is Kind.OTHER:
            require_file(path, entry.kind)
        absent = isinstance(expected, Absent)
        if not (entry.kind is Kind.MISSING if absent else entry.sha256 == expected):
            found = entry.sha256 or entry.kind.value
            detail = f"expected {expected}, found {found}; read it again"
            if absent:
                detail = f"expected no file, found {found}; choose another name, or replace it"
            raise ConflictError(ConflictReason.FAILED_EXPECTATION, [path], detail)
        self.reads.expected.add(path)
        return entry.kind

    async def listing(self, prefix: str, *, links: bool = False) -> dict[str, Kind]:
        """It always shows links. With ``links``, the commit relies on those too."""
        self.refuse_staged_link(prefix)
        stored = await self.base.look([prefix], lambda: self.scan(prefix))
        self.reads.listed(prefix, None, stored)
        if links:
            found = {path: kind for path, kind in stored.items() if kind is Kind.LINK}
            self.reads.listed(prefix, all_but_files, found)
        return self.staged.over(prefix, stored)

    async def read(self, path: str) -> bytes:
        content = self.staged.files.get(path)
        if content is not None and content.base is None:
            parts = content.parts()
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
        staged = self.staged
        require_file(path, staged.kind(path) or Kind.FILE)
        self.refuse_staged_link(path)
        staged_file = staged.files.get(path)
        content = staged_file or StagedFile(base=path)
        acceptable = (Kind.FILE, Kind.MISSING) if staged_file else (Kind.FILE,)

        def work() -> tuple[Entry, list[_T]]:
            entry, base = self._open_base(content.base, buffer)
            if entry.kind not in acceptable:
                return entry, []
            raw = Joined(path, base, entry.size, content.parts(), self.spooler.open_slot)
            return entry, [take(io.BufferedReader(raw))]

        if content.base is None:
            return (await in_thread(work))[1][0]
        entry, taken = await self.base.look([content.base], work)
        self.reads.saw(content.base, entry)
        if not taken:
            require_file(path, entry.kind)
        return taken[0]

    def hash_early(self, path: str, tick: Tick) -> None:
        """Spare the commit the hashing of a file that is being replaced. It is no read. Blocks."""
        # The commit meets any failure again, and knows what it means.
        with contextlib.suppress(Exception):
            self.hashed |= self.backend.inspect([path], digest=True, known=self.hashed, tick=tick)

    def scan(self, prefix: str, skip: Skip | None = None) -> dict[str, Kind]:
        """For the work of ``base.look``: what is stored below a prefix. Blocks."""
        try:
            return self.base.scan(prefix, skip)
        except InvalidInputError as error:
            if self._has_replaced(link_behind(error)):
                return {}
            raise

    def staged_link_at(self, path: str) -> str | None:
        """The staged link that a path is, or is below."""
        files = self.staged.files
        for name in (path, *ancestors(path)) if files else ():
            if (file := files.get(name)) is not None and file.link is not None:
                return name
        return None

    def refuse_staged_link(self, path: str) -> None:
        if (link := self.staged_link_at(path)) is not None:
            raise link_in_path(link)

    async def _follow(
        self, paths: Collection[str], *, last: bool
    ) -> dict[str, str | InvalidInputError]:
        follower = Follower(self.base, self.spelling, self.reads, lambda: self.staged)
        return await follower.run(paths, last=last)

    def _has_replaced(self, link: str | None) -> bool:
        """Whether a stored link has been deleted or replaced, and so is in no path's way."""
        return link is not None and link in self.staged.files

    def _open_base(self, base: str | None, buffer: bool) -> tuple[Entry, BinaryIO]:
        try:
            file = Kind.MISSING if base is None else self.backend.open(base)
        except InvalidInputError as error:
            if not self._has_replaced(link_behind(error)):
                raise
            file = Kind.MISSING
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
        self.refuse_staged_link(path)
        found = await self.base.look([path], lambda: self.backend.inspect([path], digest=digest))
        if not self._has_replaced(found[path].behind):
            refuse_if_behind_link(found[path])
        self.reads.saw(path, found[path])
        return found[path]


class _NoSlots:
    def create_slot(self, path: str) -> NoReturn:
        raise AssertionError(f"this change set has nowhere to put the content of {path!r}")

    def open_slot(self, slot: int) -> NoReturn:
        raise AssertionError("this change set has no slots")

    def copy_to_slots(self, entries: Mapping[str, Entry]) -> dict[str, int]:
        return {}
