"""Prepares, publishes and verifies a batch."""

from __future__ import annotations

import functools
import itertools
import mimetypes
from collections.abc import Sequence

from msgspec.structs import replace

from saga_overlay.backend import (
    VACANT,
    Action,
    Attributes,
    ConflictError,
    ConflictReason,
    Kind,
    Operation,
    Staging,
    Stat,
    Tick,
    UnsupportedError,
    changed_since_move,
    is_blob,
    is_private,
    sample_of,
    waves,
)
from saga_overlay_backends.fsspec._blobs import DESCRIPTIVE
from saga_overlay_backends.fsspec._content import (
    Content,
    Extent,
    Spool,
    Stored,
    cut,
    md5_of,
    size_of,
)
from saga_overlay_backends.fsspec._drivers.base import PLAIN
from saga_overlay_backends.fsspec._drivers.generic import EXACT, owners
from saga_overlay_backends.fsspec._entry_cache import EntryCache
from saga_overlay_backends.fsspec._executables import bit_of, is_marked, marked
from saga_overlay_backends.fsspec._judge import Judge
from saga_overlay_backends.fsspec._listings import MANY, are_siblings
from saga_overlay_backends.fsspec._memo import NONCE, Memo, Saved, nonce, private_like
from saga_overlay_backends.fsspec._modes import Modes
from saga_overlay_backends.fsspec._reads import Seen, serialized
from saga_overlay_backends.fsspec._remote import UnmetError, WriteStatus
from saga_overlay_backends.fsspec._retries import now
from saga_overlay_backends.fsspec._sightings import sightings_of
from saga_overlay_backends.fsspec._writer import Send, Writer


class Forward:
    def __init__(self, writer: Writer, judge: Judge, spool: Spool, first: int) -> None:
        self._writer = writer
        self._judge = judge
        self._spool = spool
        self._remote = writer.remote
        self._modes = Modes(writer.remote)
        self.entries = EntryCache(writer.remote)
        #: What was read before this may have had its metadata changed by a rival.
        self.claimed_at = now()
        self._batches = itertools.count(first)
        self._sends: dict[int, Send] = {}
        self._origins: dict[str, Saved | None] = {}
        #: The files that this batch moves, each with its backup.
        self._leaving: dict[str, tuple[Seen, Saved]] = {}
        #: Of the files that this batch's private entries stand for, those that a listing lacks.
        self._absent: set[str] = set()
        self._made: set[str] = set()
        self._directories: set[str] = set()
        #: The operation that the latest request published, if it was alone.
        self._fresh: Operation | None = None

    def prepare(self, batch: Sequence[Staging], tick: Tick) -> list[Operation]:
        number, tick = next(self._batches), serialized(tick)
        # An earlier batch's write that arrived now could find its condition met once more.
        self._writer.wait_for_quiet()
        self._writer.ticked_at = None
        self._check_trades([item.operation for item in batch])
        leaving = [item.operation for item in batch if item.operation.before.moved]
        saved = self._remote.each(lambda operation: self._save(operation, tick), leaving)
        self._leaving = {op.path: pair for op, pair in zip(leaving, saved, strict=True)}
        originals = [*{path for item in batch for path in item.copy_of}]
        listed = self._judge.reader.survey(originals)
        self._absent = {path for path, stat in listed.items() if stat is None}
        prepared = self._remote.each(lambda item: self._prepare(item, number, tick), batch)
        self.remember(prepared)
        return prepared

    def remember(self, operations: Sequence[Operation]) -> None:
        """Later batches build on these."""
        for operation in operations:
            if operation.action is Action.MKDIR:
                self._made.add(operation.path)
            elif operation.action is not Action.RMDIR:
                self._origins.setdefault(operation.path, Memo.of(operation).base)

    def publish(self, batch: Sequence[Operation], tick: Tick) -> None:
        tick, self._fresh, self._writer.ticked_at = serialized(tick), None, None

        def publish(operation: Operation) -> None:
            tick(0)
            try:
                if operation.action in (Action.MKDIR, Action.RMDIR):
                    self._change_directory(operation)
                else:
                    self._change_file(operation)
            finally:
                self._judge.reader.forget(operation.path)
            if operation.action is Action.DELETE:
                self._judge.reader.index.forget(operation.path)
            tick()

        for wave in waves(batch):
            self._remote.each(publish, wave)
        files = list(filter(_is_verified, batch))
        self._fresh = files[0] if len(files) == 1 else None

    def verify(self, operations: Sequence[Operation]) -> None:
        # The reply to a lone write has only just said what a check would.
        fresh, self._fresh = self._fresh, None
        files = [op for op in operations if _is_verified(op) and op is not fresh]
        if fresh is not None:
            self._index(
                fresh, Stat(size=fresh.after.size, version=self._judge.versions[fresh.slot])
            )
        paths = [operation.path for operation in files]
        # A listing of scattered files is likely to turn out too long, and to waste a round trip.
        is_worth_it = len(paths) > 2 * MANY or are_siblings(paths)
        listed = self._judge.reader.listings.survey(paths) if is_worth_it else {}

        def holds(operation: Operation) -> bool:
            path, judge = operation.path, self._judge
            if self._remote.driver.versioned:
                stat = listed[path] if path in listed else self._remote.head(path)
                if stat is None or stat.kind is not Kind.FILE:
                    return operation.action is Action.DELETE
                if stat.version == judge.versions.get(operation.slot):
                    self._index(operation, stat)
                    return True
            return judge.is_ours(operation, judge.look(path))

        results = self._remote.each(holds, files)
        if changed := [op.path for op, ours in zip(files, results, strict=True) if not ours]:
            raise ConflictError(ConflictReason.PARITY, changed)

    def _index(self, operation: Operation, stat: Stat) -> None:
        after = operation.after
        if after.sha256 is not None and operation.action is not Action.APPEND:
            self._judge.reader.index.note(operation.path, stat, after.sha256, after.executable)

    def _check_trades(self, batch: Sequence[Operation]) -> None:
        """If a file and a directory trade a name, the rollback has them trade it back."""
        directories = {op.path for op in batch if op.action in (Action.MKDIR, Action.RMDIR)}
        files = {op.path for op in batch if op.action not in (Action.MKDIR, Action.RMDIR)}
        self._directories |= directories
        if both := (files & self._directories) | (directories & self._origins.keys()):
            check = functools.partial(self._remote.driver.check_trade, min(both))
            self._remote.repeat("write", min(both), check)

    def _prepare(self, item: Staging, batch: int, tick: Tick) -> Operation:
        operation, path = item.operation, item.operation.path
        memo, base = Memo(batch=batch), None
        if operation.action is Action.RMDIR:
            memo = Memo(batch=batch, made=path in self._made)
        elif operation.action is Action.MKDIR:
            if self._remote.driver.directories and item.like is not None:
                like = item.revives[1].before if item.revives else self._attributes_of(item.like)
                operation = replace(operation, after=replace(operation.after, mode=like.mode))
            if self._remote.driver.directories and item.mode is not None:
                operation = replace(operation, after=replace(operation.after, mode=item.mode))
        else:
            self._modes.check_writable(item)
            if operation.before.kind is Kind.FILE:
                base, saved = self._leaving.get(path) or self._save(operation, tick)
                memo = Memo(batch=batch, base=saved)
                if operation.before.executable is not None:
                    # It may have gone by the version alone, which does not stand for the bit.
                    before = replace(operation.before, executable=bit_of(base.stat))
                    operation = replace(operation, before=before)
                left = item.left and item.left.sample
                if left and left != _sample(Stored(self._remote, path, base.stat)):
                    raise changed_since_move(path)
            memo = replace(memo, origin=self._origins.get(path))
        was_marked = is_marked(base and base.stat.attributes)
        if operation.after.kind is Kind.FILE:
            if (source := operation.after.moved) is not None:
                # From its backup, since the same batch may replace the file itself first.
                memo = replace(memo, source=self._leaving[source][1])
                if (content := self._judge.backups.content(self._leaving[source][1])) is None:
                    raise ConflictError(ConflictReason.DRIFT, [source])
                if operation.after.sha256 is None:
                    after = replace(operation.after, sample=_sample(*content))
                    operation = replace(operation, after=after)
            else:
                content = self._spool.content(operation.slot) if item.data is None else [item.data]
            attributes = self._attributes(item, base, content, batch)
            if operation.action is Action.APPEND and base is not None:
                start = Stored(self._remote, path, base.stat)
                content = [start if base.data is None else self._spool.add(base.data), *content]
            if is_marked(attributes) != was_marked:
                self._writer.outlast_tick()
            self._sends[operation.slot] = self._writer.stage(path, content, attributes, tick)
            self.entries.note(
                operation, content, attributes, sightings_of(self._judge.reader).objects
            )
            bit = bit_of(Stat(attributes=attributes)) if self._remote.features.metadata else None
            after = replace(operation.after, mode=attributes.mode, executable=bit)
            operation = replace(operation, after=after)
        elif was_marked:
            self._writer.outlast_tick()
        tick()
        return replace(operation, memo=memo.encode())

    def _save(self, operation: Operation, tick: Tick) -> tuple[Seen, Saved]:
        base = self._base(operation)
        return base, self._judge.backups.add(operation.path, operation.slot, base, tick)

    def _base(self, operation: Operation) -> Seen:
        before = operation.before
        seen = self._judge.reader.base(operation.path, self.claimed_at)
        if seen is None or seen.stat.kind is not Kind.FILE:
            same = False
        elif seen.sha256 is not None and before.sha256 is not None:
            same = seen.sha256 == before.sha256
        else:
            same = seen.stat.version == before.version
        if seen is None or not same:
            raise ConflictError(ConflictReason.DRIFT, [operation.path])
        if seen.stat.obstacle:
            raise UnsupportedError(f"cannot change {operation.path!r}: {seen.stat.obstacle}")
        return Seen(seen.stat, seen.sha256 or before.sha256, seen.data)

    def _attributes(
        self, item: Staging, base: Seen | None, content: Content, batch: int
    ) -> Attributes:
        operation = item.operation
        if is_private(operation.path):
            old = self._attributes_of_copy(item)
        elif item.revives is not None and (saved := Memo.of(item.revives[1]).base) is not None:
            old = saved.attributes
        elif item.like is not None and item.like != operation.path:
            old = self._attributes_of(item.like)
        elif base is not None:
            old = base.stat.attributes or PLAIN
        else:
            old = Attributes(headers=_guessed_type(operation.path))
        headers = dict(old.headers)
        # That of an append could be had only by a download.
        rewritten = operation.action is not Action.APPEND and operation.after.moved is None
        had_md5 = operation.after.moved is None and headers.pop("content-md5", "")
        if had_md5 and rewritten:
            headers["content-md5"] = md5_of(content)
        packed = headers.get("content-encoding") == "gzip" and rewritten
        # Over plain content it would make the file unreadable to every HTTP client.
        if packed and cut(content, 0, 2) != b"\x1f\x8b":
            del headers["content-encoding"]
        metadata = {name: text for name, text in old.metadata.items() if name.lower() != NONCE}
        if self._remote.features.metadata:
            metadata = marked(metadata, item)
        exact = {EXACT: "yes"} if owners(old) and self._remote.driver.directories else {}
        digest = operation.after.sha256 if is_blob(operation.path) else None
        return Attributes(
            headers=headers,
            metadata=metadata | {NONCE: nonce(self._writer.state.id, batch, digest)} | exact,
            mode=old.mode if is_private(operation.path) else self._modes.of_file(item, old.mode),
            tags=old.tags,
        )

    def _attributes_of_copy(self, item: Staging) -> Attributes:
        """A private entry is as closed as the files whose content it holds, as a backup is."""
        copies, described = [], dict[str, str]()
        for path in item.copy_of:
            file = PLAIN if path in self._absent else self._attributes_of(path)
            if self._remote.driver.directories:
                mode = (0o644 if file.mode is None else file.mode) & (
                    0o700 if item.restricts else -1
                )
                file = replace(file, mode=mode)
            copies.append(private_like(self._modes.of_copy(path, file)))
            described = described or {
                n: text for n, text in file.headers.items() if n in DESCRIPTIVE
            }
        headers = {name: text for copy in copies for name, text in copy.headers.items()}
        if self._remote.features.copies_inherit and is_blob(item.operation.path) and item.copy_of:
            # The file will get the blob's headers, so the blob gets those that the file will want.
            headers |= described or _guessed_type(item.copy_of[0])
        return Attributes(
            headers=headers,
            mode=min((copy.mode for copy in copies if copy.mode is not None), default=None),
            tags={name: text for copy in copies for name, text in copy.tags.items()},
        )

    def _attributes_of(self, path: str) -> Attributes:
        stat = self._remote.describe(path, self._judge.reader.head(path))
        return (stat and stat.attributes) or PLAIN

    def _change_file(self, operation: Operation) -> None:
        judge, path, base = self._judge, operation.path, Memo.of(operation).base
        write_status = judge.writes[operation.slot] = WriteStatus()

        def unchanged() -> bool:
            if not self._remote.driver.versioned:
                seen = judge.look(path)
                return judge.is_saved(path, base, seen) and (base is not None or seen is None)
            stat = self._remote.head(path)
            return (stat and stat.version) == (base and base.version)

        def landed() -> Stat | None:
            seen = judge.look(path)
            return (seen.stat if seen else Stat()) if judge.is_ours(operation, seen) else None

        judge.versions[operation.slot] = self._writer.swap(
            path,
            self._sends.pop(operation.slot, None),
            base.version if base else VACANT,
            unchanged=unchanged,
            landed=landed,
            write_status=write_status,
            sha256=base.sha256 if base else None,
        )

    def _change_directory(self, operation: Operation) -> None:
        remote, path = self._remote, operation.path
        if operation.action is Action.MKDIR and remote.driver.directories:
            request = functools.partial(remote.driver.make_directory, path, operation.after.mode)
        elif operation.action is Action.RMDIR and operation.before.version:
            request = functools.partial(remote.driver.remove_directory, path)
        else:
            if operation.action is Action.MKDIR and remote.driver.makes_parents:
                self._judge.writes[operation.slot] = WriteStatus(effect=True)
            return
        self._judge.writes[operation.slot] = WriteStatus(effect=True)
        try:
            remote.write(path, lambda: request() or "", lambda: None, fence=self._writer.fence)
        except UnmetError:
            raise ConflictError(ConflictReason.DRIFT, [path]) from None


def _is_verified(operation: Operation) -> bool:
    """No other writer knows a new blob's name, and whoever uses a blob checks it first."""
    return operation.action not in (Action.MKDIR, Action.RMDIR) and not is_blob(operation.path)


def _sample(*content: bytes | Extent | Stored) -> str:
    return sample_of(size_of(content), functools.partial(cut, content))


def _guessed_type(path: str) -> dict[str, str]:
    kind, encoding = mimetypes.guess_type("file" + _suffixes(path))
    return {"content-type": kind} if kind and not encoding else {}


def _suffixes(path: str) -> str:
    """``guess_type`` takes a URL, in which a name's other characters would mean something."""
    name = path.rpartition("/")[2]
    return "".join(f".{part}" for part in name.split(".")[1:][-2:] if part.isalnum())
