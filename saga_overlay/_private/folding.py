"""Turns what a transaction does to a draft's files into changes of its records. It blocks."""

from __future__ import annotations

import functools
import hashlib
import secrets
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import directory_mode
from saga_overlay._changes.staged import Blob, Part, StagedFile
from saga_overlay._model.paths import ancestors
from saga_overlay._private import entries
from saga_overlay._private.records import INLINE_BYTES, Piece, Record
from saga_overlay._private.view import DraftView
from saga_overlay._protocol.records import FORMAT
from saga_overlay.backend import LEAVES, MISSING, Action, Entry, Kind, Staging


class Folding:
    def __init__(
        self,
        view: DraftView,
        files: Mapping[str, StagedFile | None],
        found: Mapping[str, Entry],
        private: ChangeSet,
    ) -> None:
        """``files`` were staged over the view, and ``found`` there."""
        self._view, self._files, self._found, self._private = view, files, found, private
        self._folder = view.records.folder
        self._old: dict[str, Record] = {}
        self._new: dict[str, Record] = {}
        self._moved = {file.like for path, file in files.items() if file and file.like != path}
        self._directory_mode = functools.cache(functools.partial(directory_mode, view))

    def stage(self, plan: Sequence[Staging]) -> None:
        named = [name for item in plan for name in (item.operation.path, item.like) if name]
        self._old = self._view.records_to(named)
        written = set()
        for item in plan:
            path, action = item.operation.path, item.operation.action
            record = self._new.get(path) or self._old.get(path) or Record(format=FORMAT, path=path)
            if action is Action.DELETE:
                self._new[path] = self._deleted(record)
            elif action is Action.RMDIR:
                self._new[path] = replace(
                    record, removes_directory=True, makes_directory=None, directory_mode=None
                )
            elif action is not Action.MKDIR:
                # Nothing follows a write on its path, so its content need not wait in memory.
                self._save(path, *self._written(record, item))
                written.add(path)
            elif item.like is not None or item.mode is not None:
                self._new[path] = self._made(record, item)
        for path, record in self._new.items():
            if path not in written:
                self._save(path, record, b"")

    def _base(self, path: str) -> Entry:
        """The stored file or link that a change of a path replaces."""
        old, stored = self._old.get(path), self._found[path]
        if old and old.action == "append":
            stored = self._view.appended_to.get(path, MISSING)
        elif old and old.action:
            stored = old.base
        return stored if stored.kind in LEAVES else MISSING

    def _without_leaf(self, record: Record) -> Record:
        return Record(
            format=FORMAT,
            path=record.path,
            base=self._base(record.path),
            moved=record.moved or record.path in self._moved,
            removes_directory=record.removes_directory,
        )

    def _deleted(self, record: Record) -> Record:
        bare = self._without_leaf(record)
        return replace(bare, action="delete") if bare.base.kind in LEAVES else bare

    def _made(self, record: Record, item: Staging) -> Record:
        like, mode = item.like or record.path, item.mode
        if like != record.path and (source := self._old.get(like)) and source.makes_directory:
            like, mode = source.makes_directory, mode or source.directory_mode
        if like != record.path and mode is None:
            # In case that the original has gone by the time this is committed.
            mode = self._directory_mode(like)
        return replace(record, makes_directory=like, directory_mode=mode)

    def _written(self, record: Record, item: Staging) -> tuple[Record, bytes]:
        operation, file = item.operation, self._files[item.operation.path]
        assert file is not None
        if (link := operation.after.link) is not None:
            return replace(self._without_leaf(record), action="link", link=link), b""
        in_slot = Blob(operation.slot, operation.after.size, operation.after.sha256 or "")
        part = in_slot if item.data is None else item.data
        # One that finds no file is still an append: another may create the file first.
        appends = operation.action is Action.APPEND or (
            operation.before.kind is Kind.MISSING
            and file.only_extends(operation.path)
            and not (record.action or record.removes_directory)
        )
        if appends and record.pieces:
            return self._extended(record, self._view.records.tail(record), part)
        new = self._with_metadata(record, item, appends=appends)
        return self._extended(new, b"", part)

    def _with_metadata(self, record: Record, item: Staging, *, appends: bool) -> Record:
        """A file keeps what earlier changes gave it, also under a new name."""
        model = self._old.get(item.like or "")
        model = model if model and model.pieces else Record(format=FORMAT, path=record.path)
        like, origin = model.like, model.origin
        if like is None and item.like and item.like != record.path:
            origin = self._base(item.like)
            like = item.like if origin.kind is Kind.FILE else None
        wishes = item.mode is not None or item.executable is not None
        readers = model if item.readers is None else item
        return replace(
            Record(format=FORMAT, path=record.path) if appends else self._without_leaf(record),
            action="append" if appends else "write",
            like=like,
            origin=origin if like else MISSING,
            closed_by=record.closed_by or self._closed_by(record.path),
            mode=item.mode or model.mode,
            executable=item.executable if wishes else model.executable,
            readers=readers.readers,
            group=readers.group,
            force=item.force or model.force or record.action == "delete",
        )

    def _closed_by(self, path: str) -> str | None:
        modes = {path: self._found[path].mode}
        modes |= {parent: self._directory_mode(parent) for parent in ancestors(path) if parent}
        return next((name for name, mode in modes.items() if mode and not mode & 0o005), None)

    def _extended(self, record: Record, tail: bytes, part: Part) -> tuple[Record, bytes]:
        pieces = [piece for piece in record.pieces if piece.blob is not None]
        if isinstance(part, Blob):
            pieces += [self._blob(record, content) for content in (tail, part) if content]
            return replace(record, pieces=tuple(pieces)), b""
        tail += part
        if len(tail) > INLINE_BYTES:
            return replace(record, pieces=(*pieces, self._blob(record, tail))), b""
        last = Piece(len(tail), hashlib.sha256(tail).hexdigest())
        return replace(record, pieces=(*pieces, last)), tail

    def _blob(self, record: Record, part: Part) -> Piece:
        self._put(self._folder.blob(name := secrets.token_hex(16)), part, record)
        if isinstance(part, Blob):
            return Piece(part.size, part.sha256, name)
        return Piece(len(part), hashlib.sha256(part).hexdigest(), name)

    def _save(self, path: str, record: Record, tail: bytes) -> None:
        name, old, staged = self._folder.record(path), self._old.get(path), self._private.staged
        if record.action or record.removes_directory or record.makes_directory is not None:
            data = entries.encode(record, tail)
            self._put(name, self._private.spooler.take(path, iter([data])), record)
        elif old is not None:
            staged.put(name, None)
        unused = {piece.blob for piece in old.pieces} if old else set()
        unused -= {piece.blob for piece in record.pieces}
        staged.obsolete += [self._folder.blob(blob) for blob in unused if blob]

    def _put(self, name: str, part: Part, record: Record) -> None:
        """It is as closed as its file, also by directories that so far only the draft has."""
        path, readers = record.path, record.readers if record.mode is None else record.mode
        originals = [path] if record.like is None else [path, record.like]
        for parent in ancestors(path):
            if (made := self._new.get(parent) or self._old.get(parent)) and made.makes_directory:
                if made.makes_directory != parent:
                    originals.append(made.makes_directory + path[len(parent) :])
                if made.directory_mode is not None:
                    readers = made.directory_mode & (0o777 if readers is None else readers)
        file = StagedFile(
            chain=(part, None),
            readers=readers,
            group=record.group,
            force=True,
            copy_of=tuple(originals),
        )
        self._private.staged.put(name, file)
