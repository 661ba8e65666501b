"""Takes records out of a draft, all or some, to commit or to discard them."""

from __future__ import annotations

import io
from collections.abc import Collection, Sequence
from typing import BinaryIO

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.staged import Blob, Part
from saga_overlay._model.errors import (
    InvalidInputError,
    NotFoundError,
    StorageError,
    name_paths,
)
from saga_overlay._model.paths import ancestors, is_within, with_ancestors
from saga_overlay._private import entries, heads
from saga_overlay._private.records import Record, Records, decode
from saga_overlay.backend import Entry, Kind


class Selection:
    """What it reads is noted in ``private``, so a worker who changes it meanwhile is noticed."""

    def __init__(self, private: ChangeSet, source: Records, paths: Sequence[str] | None) -> None:
        """``paths`` are files or prefixes. ``None`` is the whole draft, which then ends."""
        self._private, self._source, self._paths = private, source, paths
        self.folder = source.folder
        #: By entry. A damaged one is ``None``.
        self._chosen: dict[str, Record | None] = {}
        #: The records of the directories above those.
        self.parents: dict[str, Record] = {}
        self._tails: dict[str, Part] = {}

    @property
    def records(self) -> list[Record]:
        """Sorted by path, without those that this transaction has taken out already."""
        staged = self._private.staged.files
        found = (record for name, record in self._chosen.items() if name not in staged)
        return sorted(filter(None, found), key=lambda record: record.path)

    async def load(self, *, discarding: bool) -> None:
        """Whoever is ``discarding`` needs no content, and gets past damage."""
        private, folder = self._private, self.folder
        monitor = private.base.monitor.fork()
        seen: dict[str, Entry] = {}
        listings: dict[str, dict[str, Kind]] = {}
        found: dict[str, Record | None] = {}
        head: list[bytes] = []

        def take(name: str, data: bytes) -> None:
            monitor.check()
            if name == folder.head:
                head.append(data)
                return
            try:
                found[name], tail = record, _ = decode(folder, data)
            except StorageError:
                if not discarding:
                    raise
                found[name] = None
                return
            if not discarding and record.pieces and record.pieces[-1].blob is None:
                pieces = self._source.checked(record, record.pieces[-1], io.BytesIO(tail))
                self._tails[record.path] = private.spooler.take(record.path, pieces)

        def work() -> None:
            backend, tops = self._source.backend, self._paths or [""]
            named = map(folder.record, with_ancestors(tops) - {""})
            seen.update(entries.fetch(backend, [folder.head, *named], take))
            if not head:
                raise folder.gone()
            heads.named(folder, head[0])
            with backend.one_look():
                for top in tops:
                    own = found.get(folder.record(top)) if top else None
                    if not (own and own.is_leaf and not own.removes_directory):
                        listings[folder.below(top)] = backend.scan(folder.below(top))
                below = {n for each in listings.values() for n in each if each[n] is Kind.FILE}
                seen.update(entries.fetch(backend, below - seen.keys(), take))

        await private.base.look([folder.heads, folder.root], work, monitor.stop)
        for name, entry in seen.items():
            if name not in private.staged.files:
                private.reads.saw(name, entry)
        for prefix, listing in listings.items():
            private.reads.listed(prefix, None, listing)
        self._choose(found)
        self._check_parents(discarding)
        if self._paths is not None and any(r.like if discarding else r.moved for r in self.records):
            await private.base.look([folder.root], lambda: self._check_moves(discarding))

    def parts(self, records: Collection[Record]) -> dict[str, list[Part]]:
        """The content of these. The storage copies what it can by itself. Blocks."""
        source, spooler = self._source, self._private.spooler
        blobs = {
            self.folder.blob(piece.blob): (record, piece)
            for record in records
            for piece in record.pieces
            if piece.blob is not None
        }
        taken: dict[str, Part] = {}

        def keep(name: str, file: BinaryIO) -> None:
            record, piece = blobs[name]
            pieces = self._private.base.monitor.watch(source.checked(record, piece, file))
            taken[name] = spooler.take(record.path, pieces)

        if blobs:
            wanted = {
                name: Entry(kind=Kind.FILE, size=piece.size, sha256=piece.sha256)
                for name, (_, piece) in blobs.items()
            }
            for name, slot in spooler.copy_to_slots(wanted).items():
                taken[name] = Blob(slot, wanted[name].size, blobs[name][1].sha256)
            source.backend.fetch([name for name in blobs if name not in taken], keep)
        for name in blobs.keys() - taken.keys():
            raise source.lacks_blob(blobs[name][0])
        return {
            record.path: [
                taken[self.folder.blob(piece.blob)] if piece.blob else self._tails[record.path]
                for piece in record.pieces
            ]
            for record in records
        }

    def check_lasts(self) -> None:
        if self._private.staged.kind(self.folder.head) is Kind.MISSING:
            raise self.folder.gone()

    def stage_removal(self) -> None:
        """They leave the draft in the instant in which the transaction commits."""
        private, folder = self._private, self.folder
        self.check_lasts()
        if self._paths is None:
            heads.stage_end(private, folder)
            return
        blobs = [piece.blob for record in self.records for piece in record.pieces if piece.blob]
        with private.all_or_nothing() as staged:
            staged.obsolete += map(folder.blob, blobs)
            staged.put(folder.head, heads.new_head(folder.name))
            for name in self._chosen:
                staged.put(name, None)

    def _choose(self, found: dict[str, Record | None]) -> None:
        if self._paths is None:
            self._chosen = found
            return
        folder, fold, used = self.folder, self.folder.fold or str, set[str]()
        tops = {fold(path): path for path in self._paths}
        for name, record in found.items():
            if record is None:
                mine = [
                    p for p in self._paths if any(is_within(name, e) for e in folder.entries([p]))
                ]
            else:
                path = fold(record.path)
                mine = [tops[top] for top in (path, *ancestors(path)) if top in tops]
            used.update(mine)
            if mine:
                self._chosen[name] = record
            elif record is not None:
                self.parents[record.path] = record
        if unknown := sorted(set(tops.values()) - used - {""}):
            raise not_drafted(folder.name, unknown)

    def _check_parents(self, discarding: bool) -> None:
        """Neither the store nor the draft may be left with something below a file."""
        for record in self.records if self.parents else ():
            for parent in filter(None, map(self.parents.get, ancestors(record.path))):
                is_traded = parent.action or parent.replaces_directory
                if parent.is_leaf if discarding else (is_traded and record.is_there):
                    raise InvalidInputError(
                        f"the draft's change of {record.path!r} goes with that of {parent.path!r}, "
                        f"where a directory and something else trade places; name {parent.path!r}"
                    )

    def _check_moves(self, discarding: bool) -> None:
        """A moved file must not leave its old name without reaching the new one. Blocks."""
        own = {record.path: record for record in self.records}
        if discarding:
            origins = {record.like for record in own.values() if record.like} - own.keys()
            others = [record for record in self._source.at(origins).values() if record.moved]
        else:
            others = [r for r in self._source.below("") if r.like in own and r.path not in own]
        staged = self._private.staged.files
        if names := sorted(r.path for r in others if self.folder.record(r.path) not in staged):
            raise InvalidInputError(
                "that is half of a move, and alone it would delete the file; "
                f"name {name_paths(names)} too"
            )


def not_drafted(name: str, paths: Sequence[str]) -> NotFoundError:
    return NotFoundError(
        f"the draft {name!r} has no change to {name_paths(paths)}; name its files as its diff does"
    )
