"""Tells from an object whose version it is: an operation's, its base, or someone else's."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from saga_overlay.backend import Action, Kind, Operation
from saga_overlay_backends.fsspec._backups import Backups
from saga_overlay_backends.fsspec._content import Stored
from saga_overlay_backends.fsspec._memo import Memo, Saved, batch_of
from saga_overlay_backends.fsspec._reads import Reader, Seen
from saga_overlay_backends.fsspec._remote import SMALL, WriteStatus
from saga_overlay_backends.fsspec._state import State


@dataclass
class Judge:
    state: State
    reader: Reader
    backups: Backups
    #: By slot: what became of each write that this process sent, and the version that it made.
    writes: dict[int, WriteStatus] = field(default_factory=dict)
    versions: dict[int, str] = field(default_factory=dict)

    def look(self, path: str) -> Seen | None:
        """With its attributes, and its digest if it is small."""
        remote = self.state.remote
        seen = self.reader.fetch(path, SMALL)
        self.reader.forget(path)
        if seen is None or seen.stat.attributes is not None:
            return seen
        stat = remote.head(path)
        return stat and Seen(stat, seen.sha256 if stat.version == seen.stat.version else None)

    @functools.cached_property
    def _is_copied(self) -> bool:
        """Tools that copy a bucket often drop the metadata. Then content is all there is."""
        return not self.writes and self.state.journal().copied

    def digest(self, path: str, seen: Seen) -> str:
        return seen.sha256 or Stored(self.state.remote, path, seen.stat).sha256()

    def is_ours(self, operation: Operation, seen: Seen | None) -> bool:
        """Other tools copy metadata along with an edit, so the nonce alone proves nothing."""
        remote, after = self.state.remote, operation.after
        if operation.action is Action.DELETE:
            return seen is None or seen.stat.kind is Kind.DIRECTORY
        if seen is None or seen.stat.kind is not Kind.FILE:
            return False
        stat = seen.stat
        if remote.driver.versioned and self.versions.get(operation.slot, "") == stat.version != "":
            return True
        start = operation.before.size if operation.action is Action.APPEND else 0
        if stat.size != start + after.size:
            return False
        if remote.features.metadata and (batch := batch_of(self.state.id, stat)) is not None:
            if batch != Memo.of(operation).batch:
                return False
        elif remote.features.metadata and not self._is_copied:
            return False
        if start:
            return Stored(remote, operation.path, stat).sha256(start) == after.sha256
        source = None if after.sha256 else Memo.of(operation).source
        wanted = self.backups.sha256(source) if source else after.sha256
        return self.digest(operation.path, seen) == wanted

    def is_saved(self, path: str, saved: Saved | None, seen: Seen | None) -> bool:
        """Whether an object has the content of a displaced version. ``None`` stands for no file."""
        if saved is None or seen is None or seen.stat.kind is not Kind.FILE:
            return saved is None and (seen is None or seen.stat.kind is Kind.DIRECTORY)
        if self.state.remote.driver.versioned and seen.stat.version == saved.version != "":
            return True
        return seen.stat.size == saved.size and self.digest(path, seen) == self.backups.sha256(
            saved
        )

    def is_before(self, operation: Operation, seen: Seen | None) -> bool:
        """Whether the path is as it was at some time before an operation that is not its latest."""
        memo = Memo.of(operation)
        batch = batch_of(self.state.id, seen.stat) if seen else None
        # An edit that kept the nonce is for the operation that wrote it to report.
        if batch is not None and batch != memo.batch:
            return batch < memo.batch
        return self.is_saved(operation.path, memo.base, seen) or (
            memo.origin is not None and self.is_saved(operation.path, memo.origin, seen)
        )
