"""Reads one committed state of a draft, without writing anything or holding a worker up."""

from __future__ import annotations

import functools
import itertools
import posixpath
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import anyio

from saga_overlay._changes.deltas import Delta, Version, stored_version
from saga_overlay._history.captures import Capture, Captured
from saga_overlay._history.snapshot import committed
from saga_overlay._model.errors import ConflictError, ConflictReason
from saga_overlay._model.paths import ancestors, as_given, is_within, with_ancestors
from saga_overlay._private import heads
from saga_overlay._private.records import Record, Records, above, decode
from saga_overlay._private.selection import not_drafted
from saga_overlay._runtime.interrupts import io, look
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import MISSING, Backend, Entry, Kind, Tick

_T = TypeVar("_T")


class _Committed:
    """The records of one instant. Their content is read later, and is a conflict if it is gone."""

    def __init__(self, source: Records, copies: Capture) -> None:
        self._source, self._copies = source, copies
        self._names: dict[str, str] = {}
        self.records: dict[str, Record] = {}
        for name in copies.paths():
            record = self._decode(name)[0]
            self.records[record.path], self._names[record.path] = record, name

    def content(self, record: Record) -> Iterator[bytes]:
        return self._source.content(record, self._decode(self._names[record.path])[1])

    def delta(self, record: Record, stored: Entry) -> Delta:
        old, appends = (
            stored_version(record.path, stored, self._source.backend.open),
            record.action == "append",
        )
        start = old if appends and stored.kind is Kind.FILE else None

        def read() -> Iterator[bytes]:
            return itertools.chain(start.read() if start else (), self.content(record))

        new = Version(record.entry(stored), read) if record.is_leaf else None
        return Delta(record.path, old, new, appends)

    def _decode(self, name: str) -> tuple[Record, bytes]:
        return decode(self._source.folder, b"".join(self._copies.committed(name)))


async def review(
    source: Records,
    paths: Sequence[str] | None,
    show: Callable[[list[Delta], Tick], _T],
    timeout: float,
    *,
    digests: bool,
) -> _T:
    """Call ``show``, in a thread, with what a commit would do to the store's present files."""
    backend, monitor, fold = source.backend, Monitor(""), source.folder.fold or str

    def compare(draft: _Committed) -> _T:
        records = list(draft.records.values())
        if paths is not None:
            tops = {fold(path) for path in paths}
            reach = {r.path: {fold(r.path), *ancestors(fold(r.path))} & tops for r in records}
            used = {""}.union(*reach.values())
            if unknown := sorted(path for path in paths if fold(path) not in used):
                raise not_drafted(source.folder.name, unknown)
            records = [record for record in records if reach[record.path]]
        names = sorted(record.path for record in records if record.action)
        with backend.one_look():
            stored = (
                backend.inspect(names, digest=True, tick=monitor.tick)
                if digests
                else backend.bases(names, monitor.tick)
            )
            deltas = [draft.delta(draft.records[path], stored[path]) for path in names]
            deltas += _displaced(backend, records, stored, monitor.tick)
        deltas.sort(key=lambda delta: delta.path)
        return show([delta for delta in deltas if delta.old or delta.new], monitor.tick)

    def work(draft: _Committed) -> Awaitable[_T]:
        return look(lambda: compare(draft), on_interrupt=monitor.stop, at=backend.location)

    parents = [fold(path).rpartition("/")[0] for path in paths or [""]]
    return await _with_one_state(source, posixpath.commonpath(parents), work, timeout)


def _displaced(
    backend: Backend, records: Sequence[Record], stored: Mapping[str, Entry], tick: Tick
) -> list[Delta]:
    """The files that the store has since put in the draft's way. A forced commit deletes them."""

    def unknown(paths: Iterable[str]) -> dict[str, Entry]:
        return backend.inspect(sorted({*paths} - {""} - stored.keys()), digest=True, tick=tick)

    found = unknown(with_ancestors(record.path for record in records if record.is_there))
    tops = [r.path for r in records if r.is_leaf or r.replaces_directory]
    directories = [top for top in tops if (stored.get(top) or found[top]).kind is Kind.DIRECTORY]
    found |= unknown(path for directory in directories for path in backend.scan(directory))
    return [Delta(path, stored_version(path, e, backend.open), None) for path, e in found.items()]


async def snapshot(source: Records, prefix: str, given: str, timeout: float) -> Mapping[str, bytes]:
    """The files below ``prefix``, which ``given`` leads to."""
    backend = source.backend

    def overlay(draft: _Committed, copies: Capture) -> Mapping[str, bytes]:
        needed = with_ancestors(
            path.rpartition("/")[0] for path, record in draft.records.items() if record.is_there
        )
        for path in copies.paths():
            if path in needed or above(path, draft.records):
                copies.restore(path, MISSING, iter(()))
        for path, record in draft.records.items():
            if record.action and path != prefix and is_within(path, prefix):
                start = copies.committed(path) if record.action == "append" else iter(())
                content = itertools.chain(start, draft.content(record))
                copies.restore(path, record.entry(MISSING) if record.pieces else MISSING, content)
        return copies.files(lambda path: as_given(path, prefix, given))

    async def work(draft: _Committed) -> Mapping[str, bytes]:
        copies = Capture(backend, prefix, Captured())
        if not above(f"{prefix}/_", draft.records):
            await committed(backend, prefix, copies, timeout)
        return await look(lambda: overlay(draft, copies), at=backend.location)

    return await _with_one_state(source, "", work, timeout)


async def _with_one_state(
    source: Records, top: str, work: Callable[[_Committed], Awaitable[_T]], timeout: float
) -> _T:
    """A commit moves changes from the draft to the store, so the head must be the same after."""
    backend, folder, began = source.backend, source.folder, anyio.current_time()
    head = await heads.head_of(backend, folder, timeout)
    while True:
        heads.named(folder, head)
        copies = await heads.committed_entries(backend, folder.below(top), timeout)
        results = []
        try:
            results.append(await work(await io(functools.partial(_Committed, source, copies))))
        except ConflictError as error:
            if error.reason is not ConflictReason.DRIFT:
                raise
        earlier, head = head, await heads.head_of(backend, folder, timeout)
        if results and head == earlier:
            return results[0]
        if anyio.current_time() - began >= timeout:
            detail = f"the draft {folder.name!r} had no still moment in {timeout:g} s"
            raise ConflictError(ConflictReason.BUSY, [""], detail)
        await anyio.sleep(0.01)
