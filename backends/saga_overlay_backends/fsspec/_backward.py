"""Looks at published operations, and undoes them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence

import msgspec

from saga_overlay.backend import (
    VACANT,
    Action,
    Attributes,
    ConflictError,
    ConflictReason,
    Entry,
    JournalError,
    Kept,
    Kind,
    Observation,
    Operation,
    SagaError,
    Stat,
    StorageError,
)
from saga_overlay_backends.fsspec._content import Stored
from saga_overlay_backends.fsspec._drivers.base import PLAIN
from saga_overlay_backends.fsspec._executables import is_marked
from saga_overlay_backends.fsspec._judge import Judge
from saga_overlay_backends.fsspec._memo import NONCE, Memo, Saved
from saga_overlay_backends.fsspec._reads import Seen, entry_of
from saga_overlay_backends.fsspec._remote import UnmetError, WriteStatus
from saga_overlay_backends.fsspec._state import unguessable
from saga_overlay_backends.fsspec._writer import Writer

_DIRECTORY = Entry(kind=Kind.DIRECTORY)


class Backward:
    def __init__(self, writer: Writer, judge: Judge) -> None:
        self._writer = writer
        self._judge = judge
        self._remote = writer.remote
        self._state = writer.state
        #: What each path held when its operation was seen to be ours.
        self._ours: dict[int, Seen | None] = {}
        #: The slots of operations that were seen not to be in effect.
        self._idle: set[int] = set()
        self._contested: set[int] = set()
        self._keeping = threading.Lock()
        self._kept_all = False
        #: Paths where it may have brought back an earlier batch's version after losing its lease.
        self.restored_late: set[str] = set()

    def observe(self, operation: Operation) -> Observation:
        judge = self._judge
        try:
            base = Memo.of(operation).base
        except JournalError:
            # Neither its write nor its backup can be identified, so it is left to a person.
            return Observation(landed=True, current=entry_of(judge.look(operation.path)))
        if operation.action in (Action.MKDIR, Action.RMDIR):
            return self._observe_directory(operation)
        seen = judge.look(operation.path)
        if ours := judge.is_ours(operation, seen):
            self._ours[operation.slot] = seen and Seen(seen.stat, seen.sha256)
        # A later operation may have made the file look as it was. Its owner knows better.
        landed = ours or operation.slot in judge.versions or not judge.is_before(operation, seen)
        if not landed:
            self._idle.add(operation.slot)
        if landed and not ours:
            self._contested.add(operation.slot)
        if base is None or not landed or judge.backups.find(base) is None:
            return Observation(landed=landed, ours=ours, current=entry_of(seen))
        damaged = judge.backups.is_damaged(base)
        return Observation(
            landed=True,
            ours=ours,
            current=entry_of(seen),
            backup=Entry(kind=Kind.FILE) if damaged else _entry(base),
            damaged=damaged,
        )

    def leave_for_zombie(self, operations: Sequence[Operation]) -> set[str]:
        """The keys that a woken owner needs, to take back a write or a restore that left late."""
        # An earlier holder may have written some off, and then only its list tells of them.
        key, listed = self._state.data("idle"), self._listed_idle()
        idle = [op for op in operations if op.slot in self._idle or op.slot in listed]
        bases = {op.slot: Memo.of(op).base for op in idle}
        slots = {op.slot for op in idle if bases[op.slot] or not self._leaves_nonce(op)}
        if not slots <= listed:
            self._state.put(key, self._state.wrap(key, msgspec.json.encode(sorted(slots | listed))))
        needed = [*bases.values(), *(Memo.of(op).source for op in idle)]
        with contextlib.suppress(JournalError):
            circular = {op.path for op in operations if _may_write_the_original(op)}
            needed += [Memo.of(op).base for op in operations if op.path in circular]
        backups = {self._state.backup(saved.name) for saved in needed if saved}
        return backups | {key} if slots else backups

    def observe_late(self, operation: Operation) -> Observation:
        """Look at a write that was under way when its owner paused, now that another has ended it.

        Later transactions may have committed the very same change, so only a nonce is proof.
        """
        if operation.action in (Action.MKDIR, Action.RMDIR):
            return Observation(landed=False)
        self._judge.versions.pop(operation.slot, None)
        if self._leaves_nonce(operation):
            seen = self.observe(operation)
            return seen if seen.ours else Observation(landed=False)
        if operation.slot not in self._listed_idle() or not self.observe(operation).ours:
            return Observation(landed=False)
        kept = self.resolve(operation, restore=False)
        raise StorageError(
            f"this process paused as it changed {operation.path!r}, and the change may have landed "
            "after the rollback; unless a later transaction made the same change, "
            + (f"copy {kept.location!r} back" if kept else "delete the file")
        )

    def _listed_idle(self) -> set[int]:
        with contextlib.suppress(JournalError, msgspec.DecodeError):
            if found := self._state.read(self._state.data("idle")):
                return msgspec.json.decode(found[1], type=set[int])
        return set()

    def _leaves_nonce(self, operation: Operation) -> bool:
        return self._remote.features.metadata and operation.action is not Action.DELETE

    def revert(self, operation: Operation) -> None:
        if operation.action in (Action.MKDIR, Action.RMDIR):
            return self._revert_directory(operation)
        if operation.slot not in self._ours and not self.observe(operation).ours:
            raise ConflictError(ConflictReason.DRIFT, [operation.path])
        return self._restore(operation, self._ours.pop(operation.slot))

    def resolve(self, operation: Operation, *, restore: bool) -> Kept | None:
        path = operation.path
        try:
            base = Memo.of(operation).base
        except JournalError:
            if restore:
                raise
            return Kept(path=path, location=self.keep_all())  # Any of the backups may be its own.
        if operation.action in (Action.MKDIR, Action.RMDIR) and not restore:
            return None
        if not restore:
            stem = self._state.kept(f"{operation.slot}.")
            key = next(iter(self._remote.list(stem)), None) or stem + unguessable()
            return self._keep_backup(operation, base, key)
        seen, kept = self._judge.look(path), None
        if seen is not None and seen.stat.kind is Kind.FILE:
            # An earlier attempt may have kept another version of the same path.
            key = self._state.kept(f"{operation.slot}-{unguessable()}")
            content = Stored(self._remote, path, seen.stat) if seen.data is None else seen.data
            attributes = self._judge.backups.modes.of_copy(path, self._all_of(path, seen.stat))
            self._writer.save(key, [content], attributes)
            kept = Kept(path=path, location=self._remote.url(key))
        self._restore(operation, seen)
        if operation.action is Action.RMDIR:
            self._revert_directory(operation)
        return kept

    def keep_all(self) -> str:
        """Keep the journal and every backup, and say where. Scratch objects come and go."""
        state, stem = self._state, self._state.data("")
        with self._keeping:
            listing = {} if self._kept_all else self._remote.list(stem)
            for key in listing:
                # A listing does not say how an object is encrypted.
                if not key.startswith(state.scratch) and (stat := self._remote.head(key)):
                    kept, content = (
                        state.kept(key.removeprefix(stem)),
                        Stored(self._remote, key, stat),
                    )
                    self._writer.save(kept, [content], self._all_of(key, stat))
            self._kept_all = True
        return self._remote.url(state.kept("")[:-1])

    def locate(self, operation: Operation) -> str | None:
        """Where the backup is. That of a contested file is taken out of its pack."""
        with contextlib.suppress(SagaError):
            if (base := Memo.of(operation).base) is None:
                return None
            with contextlib.suppress(SagaError):
                if base.offset is not None and operation.slot in self._contested:
                    name = f"backup-{operation.slot}.*"
                    if self._remote.head(key := self._state.backup(name)) is None:
                        key = self._state.hide(name)
                    if kept := self._keep_backup(operation, base, key):
                        return kept.location
            return self._remote.url(self._state.backup(base.name))
        return None

    def _all_of(self, key: str, stat: Stat) -> Attributes:
        """The attributes of an object that is about to be copied."""
        described = self._remote.describe(key, stat)
        if described is None or described.version != stat.version:
            raise ConflictError(ConflictReason.DRIFT, [key])
        return described.attributes or PLAIN

    def _keep_backup(self, operation: Operation, base: Saved | None, key: str) -> Kept | None:
        if base is None or (content := self._judge.backups.content(base)) is None:
            return None
        self._writer.untidy = True
        attributes = self._judge.backups.modes.of_copy(operation.path, base.attributes)
        self._writer.save(key, content, attributes)
        return Kept(path=operation.path, location=self._remote.url(key))

    def _restore(self, operation: Operation, current: Seen | None) -> None:
        """Put the base back exactly, metadata and all, in place of what was just seen."""
        judge, path, base = self._judge, operation.path, Memo.of(operation).base
        if current is not None and current.stat.kind is not Kind.FILE:
            if base is None:
                return
            raise StorageError(f"{path!r} is not a file now; remove it, and recover again")
        if is_marked(current and current.stat.attributes) != is_marked(
            base.attributes if base else None
        ):
            self._writer.outlast_tick()
        send = None
        judge.versions.pop(operation.slot, None)
        if base is not None:
            content = judge.backups.content(base)
            if content is None or judge.backups.is_damaged(base):
                raise StorageError(
                    f"the backup of {path!r} is gone or damaged; recover with keep-current"
                )
            send = self._writer.stage(path, content, base.attributes)
        elif current is None:
            return

        def unchanged() -> bool:
            seen = judge.look(path)
            return _identity(seen) == _identity(current)

        def landed() -> Stat | None:
            seen = judge.look(path)
            # What it replaces may have the same content, and differ in its metadata alone.
            if seen and base and _nonce(seen.stat.attributes) != _nonce(base.attributes):
                return None
            return (seen.stat if seen else Stat()) if judge.is_saved(path, base, seen) else None

        expect, write_status = current.stat.version if current else VACANT, WriteStatus()
        sha256 = judge.digest(path, current) if current and self._remote.driver.displaces else None
        try:
            self._writer.swap(
                path,
                send,
                expect,
                unchanged=unchanged,
                landed=landed,
                write_status=write_status,
                sha256=sha256,
            )
        finally:
            if write_status.late:
                self.restored_late.add(path)

    def _observe_directory(self, operation: Operation) -> Observation:
        if self._remote.driver.makes_parents and operation.action is Action.MKDIR:
            stat = self._remote.head(operation.path)
            return Observation(landed=stat is not None and stat.kind is Kind.DIRECTORY, ours=True)
        if not self._remote.driver.directories:
            # Only a marker is ever removed, and putting it back twice does no harm.
            removed = operation.action is Action.RMDIR and bool(operation.before.version)
            seen = self._judge.look(operation.path) if removed else None
            if seen is not None and seen.stat.kind is Kind.FILE:
                removed = False
            return Observation(landed=removed and seen is None, ours=True, backup=_DIRECTORY)
        stat = self._remote.head(operation.path)
        current = entry_of(stat and Seen(stat))
        if operation.action is Action.MKDIR:
            return Observation(landed=current.kind is Kind.DIRECTORY, ours=True, current=current)
        # One that the transaction made comes back with the files in it, if they do.
        landed = current.kind is not Kind.DIRECTORY and not Memo.of(operation).made
        if landed and current.kind is Kind.FILE:
            current = entry_of(self._judge.reader.fetch(operation.path))
        return Observation(landed=landed, ours=stat is None, current=current, backup=_DIRECTORY)

    def _revert_directory(self, operation: Operation) -> None:
        driver, path = self._remote.driver, operation.path

        def request() -> str:
            if operation.action is Action.MKDIR:
                driver.remove_directory(path)
            else:
                driver.make_directory(path, operation.before.mode)
            return ""

        with contextlib.suppress(UnmetError):  # Someone else has a use for it.
            self._remote.write(path, request, lambda: None, fence=self._writer.fence)


def _may_write_the_original(operation: Operation) -> bool:
    """If versions are digests, a late restore of its base then finds the one that it expects."""
    origin, after = Memo.of(operation).origin, operation.after
    if origin is None or after.kind is not Kind.FILE:
        return False
    if operation.action is Action.APPEND:
        return operation.before.size + after.size == origin.size
    is_other = after.sha256 and origin.sha256 and after.sha256 != origin.sha256
    return after.size == origin.size and not is_other


def _entry(saved: Saved) -> Entry:
    return Entry(kind=Kind.FILE, size=saved.size, sha256=saved.sha256)


def _nonce(attributes: Attributes | None) -> str | None:
    return attributes.metadata.get(NONCE) if attributes else None


def _identity(seen: Seen | None) -> tuple[str, str | None] | None:
    return seen and (seen.stat.version, seen.sha256)
