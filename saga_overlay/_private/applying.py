"""Stages a draft's records on the store, unless the store has changed beneath them."""

from __future__ import annotations

import functools
from collections.abc import Callable

from msgspec.structs import replace

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.deltas import is_executable
from saga_overlay._changes.staged import Part, Staged, StagedFile
from saga_overlay._model.errors import ConflictError, ConflictReason
from saga_overlay._model.paths import ancestors, with_ancestors
from saga_overlay._private.records import Record
from saga_overlay._private.selection import Selection
from saga_overlay._protocol.claims import Footprint
from saga_overlay.backend import LEAVES, MISSING, Entry, Kind


class Application:
    def __init__(self, changes: ChangeSet, selection: Selection, *, force: bool) -> None:
        self._changes, self._selection, self._force = changes, selection, force
        self._monitor = changes.base.monitor.fork()
        self._records = {record.path: record for record in selection.records}
        #: The directories that the selected files are in, where the draft has made those.
        self._parents = [
            record
            for path in with_ancestors(self._records)
            if (record := selection.parents.get(path))
            and record.makes_directory is not None
            and not (record.action or record.removes_directory)
        ]
        self._now: dict[str, Entry] = {}
        self._listings: dict[str, dict[str, Kind]] = {}
        #: The directories that hold something which the draft does not delete.
        self._occupied: set[str] = set()
        self._conflicts: set[str] = set()
        self._parts: dict[str, list[Part]] = {}

    def footprint(self) -> Footprint:
        likes = [record.like for record in self._records.values() if record.like]
        return Footprint(reads=likes, writes=self._records)

    async def stage(self, check_open: Callable[[], None]) -> None:
        """Stage all of it and take it out of the draft, or do neither."""
        changes = self._changes
        await changes.base.look([*self.footprint().paths], self._look, self._monitor.stop)
        check_open()
        self._selection.check_lasts()
        records = self._selection.records
        if staged := [r.path for r in records if r.action != "append" and self._is_staged(r)]:
            detail = "this transaction has changed it too"
            raise ConflictError(ConflictReason.FAILED_EXPECTATION, staged, detail)
        self._note_reads()
        with changes.all_or_nothing() as staged_here:
            self._stage_removals(staged_here, records)
            for record in [*self._parents, *records]:
                self._stage_record(staged_here, record)
            self._selection.stage_removal()

    def _is_staged(self, record: Record) -> bool:
        return bool(record.action) and record.path in self._changes.staged.files

    def _look(self) -> None:
        backend, records, tick = self._changes.backend, self._records, self._monitor.tick
        likes = {record.like for record in records.values() if record.like}
        based = likes | {path for path, r in records.items() if r.action not in (None, "append")}
        rest = self._needed_directories | records.keys()
        rest |= {
            r.makes_directory for r in [*records.values(), *self._parents] if r.makes_directory
        }
        with backend.one_look():
            # A version can spare a download here. The backup takes one later, and that is enough.
            known = (
                {}
                if backend.local_root
                else {p: r.base for p, r in records.items() if r.base.sha256}
            )
            self._now = backend.inspect(known, digest=True, known=known, tick=tick) if known else {}
            self._now |= backend.bases(sorted(based - known.keys()), tick)
            self._now |= backend.inspect(sorted(rest - based - {""}), digest=False, tick=tick)
        self._hash_where_needed()
        for path, record in records.items():
            if (record.removes_directory or record.is_leaf) and not self._is_listed(path):
                self._list(path)
        self._conflicts = {path for path in self._now if self._has_changed(path)}
        if self._conflicts and not self._force:
            detail = (
                f"changed in the store since the draft {self._selection.folder.name!r} changed it; "
                "discard it from the draft, or commit with force"
            )
            raise ConflictError(ConflictReason.FAILED_EXPECTATION, self._conflicts, detail)
        self._parts = self._selection.parts([r for r in records.values() if not self._moves(r)])

    def _hash_where_needed(self) -> None:
        """In a bucket a large file comes without a digest, and its version may be new in vain."""
        pairs = [(r.path, r.base) for r in self._records.values()]
        pairs += [(r.like, r.origin) for r in self._records.values() if r.like]
        if unsure := {
            path
            for path, then in pairs
            if then.sha256
            and (now := self._now[path]).kind is Kind.FILE
            and (now.sha256, now.size) == (None, then.size)
            and now.version != then.version
        }:
            self._now |= self._changes.backend.inspect(unsure, digest=True, tick=self._monitor.tick)

    def _is_listed(self, path: str) -> bool:
        return self._now[path].kind is not Kind.DIRECTORY or any(
            parent in self._listings for parent in ancestors(path)
        )

    def _list(self, directory: str) -> None:
        listing = self._listings[directory] = self._changes.scan(directory)
        for path, kind in listing.items():
            record = self._records.get(path)
            if not (
                record and (record.removes_directory if kind is Kind.DIRECTORY else record.action)
            ):
                self._occupied.update(ancestors(path))

    def _has_changed(self, path: str) -> bool:
        record, now = self._records.get(path), self._now[path]
        if record and record.replaces_directory and path in self._occupied:
            return True
        if record is None or record.action is None:
            return now.kind in LEAVES and path in self._needed_directories
        if now.kind is Kind.DIRECTORY:
            expected = record.removes_directory and record.base.kind is Kind.MISSING
            return not expected or path in self._occupied
        if record.action == "append":
            return now.kind not in (Kind.FILE, Kind.MISSING)
        return not _is_same(record.base, now)

    @functools.cached_property
    def _needed_directories(self) -> set[str]:
        return with_ancestors(path for path, record in self._records.items() if record.is_there)

    def _has_origin(self, record: Record) -> bool:
        return record.like is not None and _is_same(record.origin, self._now[record.like])

    def _moves(self, record: Record) -> bool:
        """Whether the stored file itself can move, and so needs no content from the draft."""
        source = self._records.get(record.like or "")
        return (
            source is not None
            and source.action not in (None, "append")
            and self._has_origin(record)
            and (record.mode, record.executable) == (None, None)
            and [piece.sha256 for piece in record.pieces] == [record.origin.sha256]
        )

    def _note_reads(self) -> None:
        reads = self._changes.reads
        for record in self._records.values():
            for path in (record.action != "append" and record.action and record.path, record.like):
                if path and (now := self._now[path]).kind is not Kind.DIRECTORY:
                    reads.saw(path, replace(now, behind=None) if now.behind else now)
                    if not self._force:
                        reads.expected.add(path)
                    if now.kind is Kind.FILE and now.sha256 is None:
                        reads.versions[path] = now.version
        for directory, listing in self._listings.items():
            reads.listed(directory, None, listing)

    def _stage_removals(self, staged: Staged, records: list[Record]) -> None:
        for path in self._conflicts:
            record, kind = self._records.get(path), self._now[path].kind
            if kind is Kind.DIRECTORY and record and (record.is_leaf or record.replaces_directory):
                top = next(name for name in (path, *ancestors(path)) if name in self._listings)
                inside = {p: k for p, k in self._listings[top].items() if p.startswith(f"{path}/")}
                self._changes.move_tree(path, inside, None)
            elif kind in LEAVES and (not record or record.action in (None, "append")):
                staged.put(path, None)
        for record in records:
            kind = self._now[record.path].kind
            if record.action == "delete" and kind is not Kind.DIRECTORY:
                staged.put(record.path, None)
            is_free = kind is Kind.DIRECTORY and record.path not in self._occupied
            if record.removes_directory and is_free:
                staged.move_directory(record.path, None)

    def _stage_record(self, staged: Staged, record: Record) -> None:
        path = record.path
        if (like := record.makes_directory) is not None:
            has_model = like != path and self._now[like].kind is Kind.DIRECTORY
            staged.make_directory(path, like=like if has_model else path)
            staged.set_directory_mode(path, record.directory_mode)
        if record.link is not None:
            staged.symlink(path, record.link)
        elif self._moves(record):
            staged.put(
                path, StagedFile(record.like, like=record.like, needs_base=True, displaces=True)
            )
        elif record.action == "append":
            for part in self._parts[path]:
                staged.append(path, part)
            if self._now[path] == MISSING and (file := staged.files[path]):
                staged.put(path, replace(file, readers=self._readers(record), group=record.group))
        elif record.action == "write":
            staged.put(
                path, functools.reduce(StagedFile.plus, self._parts[path], self._empty(record))
            )

    def _empty(self, record: Record) -> StagedFile:
        """The file that a record writes, without its content."""
        like, mode, executable = record.like, record.mode, record.executable
        if like is not None and not self._has_origin(record):
            # The original has gone, and the file must not be more open than that was.
            like, mode = None, mode or record.origin.mode
            if executable is None and record.mode is None:
                executable = is_executable(record.origin)
        return StagedFile(
            like=like,
            mode=mode,
            executable=executable,
            readers=self._readers(record),
            group=record.group,
            force=record.force or self._force,
            displaces=True,
        )

    def _readers(self, record: Record) -> int | None:
        """If what kept others from its content has gone, the new file must do that itself."""
        guard = record.closed_by
        if guard is None or record.like or self._now[record.path].kind is Kind.FILE:
            return record.readers
        is_guarded = guard != record.path and self._now.get(guard, MISSING).kind is Kind.DIRECTORY
        return record.readers if is_guarded else 0o600


def _is_same(then: Entry, now: Entry) -> bool:
    if then.kind is not now.kind or then.kind not in LEAVES:
        return then.kind is now.kind
    if then.sha256 and now.sha256:
        return then.sha256 == now.sha256
    return then.version == now.version != ""
