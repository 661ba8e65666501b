"""The store's present files with a draft's changes on top. Everything here blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import io
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import BinaryIO, Final, TypeVar

from msgspec.structs import replace

from saga_overlay._changes.base import Base
from saga_overlay._changes.content import CHUNK, chunks
from saga_overlay._changes.wrapper import Wrapper
from saga_overlay._model.errors import ConflictError, ConflictReason, link_in_path
from saga_overlay._model.paths import ancestors, with_ancestors
from saga_overlay._private.records import Record, Records, above
from saga_overlay.backend import (
    LEAVES,
    MISSING,
    Entry,
    Kind,
    Skip,
    Tick,
    no_tick,
    temporary_file,
)

_T = TypeVar("_T")
_Scan = Callable[[str, Skip | None], dict[str, Kind]]
_Inspect = Callable[[list[str]], dict[str, Entry]]
_DIRECTORY: Final = Entry(kind=Kind.DIRECTORY)
#: How often a read starts again when a worker replaces the file under it.
_ATTEMPTS: Final = 20


class DraftView(Wrapper):
    def __init__(self, records: Records) -> None:
        super().__init__(records.files)
        self.records = records
        self.capabilities = dataclasses.replace(self._store.capabilities, native_append=True)
        #: Within :meth:`claimed`: what each path's record was found to be.
        self._fixed: dict[str, Record | None] | None = None
        #: There too: the stored file that each append was seen to follow.
        self.appended_to: dict[str, Entry] = {}

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """The caller holds the claims for what it looks at, so each record is read once."""
        self._fixed, self.appended_to = {}, {}
        try:
            yield
        finally:
            self._fixed = None

    def one_look(self) -> contextlib.AbstractContextManager[object]:
        return self._store.one_look()

    def records_to(self, paths: Collection[str]) -> dict[str, Record]:
        """Those of these paths and of their parents."""
        wanted, fixed = with_ancestors(paths), self._fixed
        if fixed is None:
            return self.records.at(wanted)
        if unknown := [path for path in wanted if path not in fixed]:
            fixed |= dict.fromkeys(unknown) | self.records.at(unknown)
        return {path: record for path in wanted if (record := fixed[path])}

    def inspect(
        self,
        paths: Collection[str],
        *,
        digest: bool,
        known: Mapping[str, Entry] | None = None,
        tick: Tick = no_tick,
    ) -> dict[str, Entry]:
        def look(stored: list[str]) -> dict[str, Entry]:
            return self._store.inspect(stored, digest=digest, known=known, tick=tick)

        def attempt() -> dict[str, Entry]:
            found, records = self._leaves(paths, look)
            for path, entry in found.items() if digest else ():
                if entry.kind is Kind.FILE and entry.sha256 is None:
                    found[path] = self._measured(records[path], entry, tick)
            return self._with_directories(found, records)

        return _patiently(attempt)

    def bases(self, paths: Collection[str], tick: Tick) -> dict[str, Entry]:
        found, records = self._leaves(paths, lambda stored: self._store.bases(stored, tick))
        return self._with_directories(found, records)

    def parents(self, paths: Collection[str], *, leaves_only: bool) -> dict[str, Entry]:
        """Quicker than :meth:`inspect`, as it may take a directory for missing or the reverse.

        With ``leaves_only`` it may do so even for a directory that the draft has not changed.
        """
        inspect = functools.partial(self._store.inspect, digest=False)
        found, records = self._leaves(paths, self._store.leaves if leaves_only else inspect)
        for path, record in records.items():
            if record.removes_directory and found.get(path, MISSING).kind is Kind.DIRECTORY:
                found[path] = _DIRECTORY if record.is_there else MISSING
        return found

    def scan(
        self, prefix: str, skip: Skip | None = None, through: _Scan | None = None
    ) -> dict[str, Kind]:
        """``through`` lists the store."""
        cover = above(f"{prefix}/_", self.records_to([prefix]))
        if cover and cover.link is not None:
            raise link_in_path(cover.path)
        if cover and cover.is_leaf:
            return {}
        stored = {} if cover else (through or self._store.scan)(prefix, skip)
        if not (records := {record.path: record for record in self.records.below(prefix)}):
            return stored
        found = {path: k for path, k in stored.items() if not above(f"{path}/_", records)}
        for record in records.values():
            if record.is_there:
                _enter(found, record, prefix, skip)
        removed = [p for p, r in records.items() if r.removes_directory and not r.is_there]
        self._drop_empty(found, [path for path in removed if path in found])
        return found

    def open(self, path: str) -> BinaryIO | Kind:
        return _patiently(lambda: self._open(path))

    def open_ranged(self, path: str) -> tuple[Entry, BinaryIO] | None:
        """For a file that is the store's, or one blob, of which only the size is checked."""
        records = self.records_to([path])
        if above(path, records):
            return None
        if (record := records.get(path)) is None:
            return self._store.open_ranged(path)
        if record.action != "write" or len(record.pieces) > 1 or not record.pieces[0].blob:
            return None
        entry, blob = record.entry(record.base), self.records.folder.blob(record.pieces[0].blob)
        found = self._store.open_ranged(blob)
        if isinstance(file := found[1] if found else self._store.open(blob), Kind):
            return None
        if file.seek(0, io.SEEK_END) != entry.size:
            file.close()
            return None
        file.seek(0)
        return entry, file

    def _open(self, path: str) -> BinaryIO | Kind:
        records = self.records_to([path])
        record, cover = records.get(path), above(path, records)
        if cover and cover.link is not None:
            raise link_in_path(cover.path)
        if record is None and cover is None:
            if (file := self._store.open(path)) is not Kind.MISSING:
                return file
        elif record and record.pieces and not (cover and cover.is_leaf):
            return _spooled(self._content(record, follows_store=cover is None))
        elif record and not (record.action or cover):
            if (kind := self.inspect([path], digest=False)[path].kind) is not Kind.FILE:
                return kind
            return self._store.open(path)
        if (kind := self.inspect([path], digest=False)[path].kind) is Kind.FILE:
            raise ConflictError(ConflictReason.DRIFT, [path])  # It has appeared since.
        return kind

    def _leaves(
        self, paths: Collection[str], look: _Inspect
    ) -> tuple[dict[str, Entry], dict[str, Record]]:
        """What is at each path, before the draft's directories are taken into account."""
        records, found, asked = self.records_to(paths), {}, []
        for path in paths:
            record, cover = records.get(path), above(path, records)
            if cover and cover.is_leaf:
                found[path] = replace(MISSING, behind=cover.link and cover.path)
            elif record and record.is_leaf and (cover or record.action != "append"):
                found[path] = record.entry(record.base)
            elif cover or (record and record.action == "delete"):
                found[path] = MISSING
            else:
                asked.append(path)
        for path, entry in look(asked).items() if asked else ():
            if (record := records.get(path)) and record.action == "append":
                self.appended_to[path], entry = entry, record.entry(entry)
            found[path] = replace(entry, shared=False) if entry.shared else entry
        return found, records

    def _with_directories(
        self, found: dict[str, Entry], records: dict[str, Record]
    ) -> dict[str, Entry]:
        vacant = []
        for path, entry in found.items():
            record, cover = records.get(path), above(path, records)
            if entry.kind is Kind.MISSING and not entry.behind and not (cover and cover.is_leaf):
                if record and record.makes_directory is not None:
                    found[path] = _DIRECTORY
                else:
                    vacant.append(path)
            elif (
                entry.kind is Kind.DIRECTORY and record and not (record.is_there or self.scan(path))
            ):
                found[path] = MISSING
        folders = {path: self.records.folder.below(path) for path in vacant}
        there = self._store.inspect({*folders.values()}, digest=False) if folders else {}
        for path, folder in folders.items():
            if there[folder].kind is Kind.DIRECTORY and self.records.has_below(path):
                found[path] = _DIRECTORY
        return found

    def _drop_empty(self, found: dict[str, Kind], removed: list[str]) -> None:
        """A directory that the draft removes stays while it holds anything."""
        counts = Counter(path.rpartition("/")[0] for path in (found if removed else ()))
        for path in sorted(removed, reverse=True):
            if found[path] is Kind.SKIPPED:
                is_empty = self.inspect([path], digest=False)[path].kind is Kind.MISSING
            else:
                is_empty = found[path] is Kind.DIRECTORY and not counts.get(path)
            if is_empty:
                del found[path]
                counts[path.rpartition("/")[0]] -= 1

    def _measured(self, record: Record, entry: Entry, tick: Tick) -> Entry:
        digest, size = hashlib.sha256(), 0
        start = self.appended_to.get(record.path, MISSING) if record.action == "append" else MISSING
        for chunk in self._content(record, follows_store=start.kind is Kind.FILE):
            tick(0)
            digest.update(chunk)
            size += len(chunk)
        return replace(entry, size=size, sha256=digest.hexdigest())

    def _content(self, record: Record, *, follows_store: bool) -> Iterator[bytes]:
        follows_store &= record.action == "append"
        if follows_store and not isinstance(file := self._store.open(record.path), Kind):
            with file:
                yield from chunks(file)
        yield from self.records.content(record)


class DraftBase(Base):
    """A draft, beneath a change set. ``store`` recovers what a crash has left in the way."""

    backend: DraftView

    def __init__(self, records: Records, store: Base) -> None:
        super().__init__(DraftView(records), store.monitor)
        self._store = store

    async def look(
        self, paths: list[str], work: Callable[[], _T], stop: Callable[[], None] | None = None
    ) -> _T:
        folder = self.backend.records.folder
        return await self._store.look([*paths, folder.head, *folder.entries(paths)], work, stop)

    def refresh(self) -> None:
        self._store.refresh()

    def scan(self, prefix: str, skip: Skip | None = None) -> dict[str, Kind]:
        return self.backend.scan(prefix, skip, self._store.scan)


def _enter(found: dict[str, Kind], record: Record, prefix: str, skip: Skip | None) -> None:
    """Add a record's path to a listing, with the directories on the way."""
    own = Kind.LINK if record.link else Kind.FILE if record.is_leaf else Kind.DIRECTORY
    parents = [parent for parent in ancestors(record.path) if len(parent) > len(prefix)]
    for path in [*reversed(parents), record.path]:
        kind = own if path == record.path else Kind.DIRECTORY
        # The draft wins over what the store has since put in its way.
        if found.get(path) not in (kind, Kind.SKIPPED, Kind.OTHER):
            found[path] = Kind.SKIPPED if skip and skip(path, kind) else kind
        if found[path] in (*LEAVES, Kind.SKIPPED, Kind.OTHER):
            return


def _spooled(pieces: Iterator[bytes]) -> BinaryIO:
    """A copy, since the blobs are erased as soon as a worker replaces the file."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(temporary_file(CHUNK))
        for piece in pieces:
            file.write(piece)
        file.seek(0)
        stack.pop_all()
    return file


def _patiently(attempt: Callable[[], _T]) -> _T:
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(ConflictError):
            return attempt()
    return attempt()
