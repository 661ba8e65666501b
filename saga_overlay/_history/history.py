"""Reads a store's history, and collects its garbage. Everything here blocks."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice
from typing import Final

import msgspec

from saga_overlay._model.errors import (
    JournalError,
    NotFoundError,
    StorageError,
    UnsupportedError,
    redact,
)
from saga_overlay._model.paths import is_within
from saga_overlay._model.results import Commit, GcReport
from saga_overlay._protocol import history, records
from saga_overlay._protocol.records import HistoryEntry
from saga_overlay._runtime.monitor import logger
from saga_overlay.backend import Backend, Leftover

#: Seconds for which litter, and the outcome of a detached transaction, is spared by default.
_LITTER_KEPT_FOR: Final = 3600.0
#: How many of its applies the command always keeps, and for how many seconds it keeps each.
_APPLIES_KEPT: Final = 10
_APPLIES_KEPT_FOR: Final = 30 * 86_400


@dataclass(frozen=True)
class History:
    backend: Backend

    def commits(self, prefix: str, limit: int | None) -> list[Commit]:
        entries = (self._intact(id, name) for _, id, name in self._names())
        commits = history.commits_of(filter(None, entries))
        within = (c for c in commits if any(is_within(ch.path, prefix) for ch in c.changes))
        return list(islice(within if prefix else commits, limit and min(limit, sys.maxsize)))

    def find(self, id: str) -> HistoryEntry | None:
        entries = (self._needed_entry(id, name) for _, found, name in self._names() if found == id)
        return next(filter(None, entries), None)

    def since(self, id: str) -> list[HistoryEntry]:
        """The entry of a transaction and all later ones, newest first."""
        names = self._names()
        if (place := next((n for n, name in enumerate(names) if name[1] == id), None)) is not None:
            entries = [self._needed_entry(found, name) for _, found, name in names[: place + 1]]
            if entries[-1] is not None:
                return list(filter(None, entries))
        raise not_in_history(id)

    def before(self, id: str) -> Iterator[HistoryEntry]:
        """The entries that are older than that of a transaction, newest first."""
        older = islice(dropwhile(lambda name: name[1] != id, self._names()), 1, None)
        return filter(None, (self._intact(found, name) for _, found, name in older))

    def next_rank(self, now: int) -> int:
        if (latest := self.backend.retention.latest()) is None:
            # A history that cannot be used stops no commit: recovery writes its entry later.
            with contextlib.suppress(StorageError):
                latest = max((rank for rank, _, _ in self._names()), default=0)
        return history.rank_after(latest or 0, now)

    def collect(self, older_than: float | None, keep_last: int | None) -> GcReport:
        retention, now = self.backend.retention, time.time()
        # Listed before the claims, so that whatever is not pending then has certainly ended.
        leftovers, names = retention.leftovers(), self._names()
        pending = self._needed()
        forgotten = []
        if (older_than, keep_last) != (None, None):
            for when, id, name in names[keep_last:]:
                old = older_than is None or self._age(when, id, name, now) >= older_than
                if old and id not in pending:
                    retention.forget(name)
                    forgotten.append(id)
        # A backend removes all of a transaction's litter at once, so any of it spares the rest.
        spared = {(r.id, r.kept) for r in leftovers if not _is_due(r, older_than, now)}
        removed: dict[bool, dict[str, None]] = {True: {}, False: {}}
        for leftover in leftovers:
            if leftover.id not in pending and (leftover.id, leftover.kept) not in spared:
                retention.remove(leftover)
                removed[leftover.kept][leftover.id] = None
        return GcReport(
            history=tuple(forgotten), kept=tuple(removed[True]), leftovers=tuple(removed[False])
        )

    def trim(self, own: str) -> None:
        """Forget the command's applies that are both old and not among its latest, ``own`` aside.

        The undo of an apply counts as one. A failure is only a warning.
        """
        try:
            if stale := [(id, name) for id, name in self._stale_applies() if id != own]:
                pending = self._needed()
                for id, name in stale:
                    if id not in pending:
                        self.backend.retention.forget(name)
        except Exception as error:
            logger.warning("cannot trim the history; the next apply will: %s", redact(str(error)))

    def _stale_applies(self) -> Iterator[tuple[str, str]]:
        """It reads no entry unless one is old, and then only those that it has to, once."""
        names, now = self._names(), time.time()
        old = {
            name
            for when, id, name in names[_APPLIES_KEPT:]
            if self._age(when, id, name, now) > _APPLIES_KEPT_FOR
        }
        if not old:
            return
        retention, applies, stale = self.backend.retention, 0, []
        summary = _decode_summary(retention.load_summary())
        is_apply = {name: summary[name] for _, _, name in names if name in summary}
        known = len(is_apply)
        for _, id, name in names:
            if applies < _APPLIES_KEPT or name in old:
                if name not in is_apply and (entry := self._intact(id, name)):
                    is_apply[name] = entry.note.transient
                if is_apply.get(name) and (applies := applies + 1) > _APPLIES_KEPT:
                    stale.append((id, name))
        if len(is_apply) > known:
            retention.save_summary(msgspec.json.encode(is_apply))
        yield from stale

    def _age(self, when: int, id: str, name: str, now: float) -> float:
        """A name may have been raised to follow one from a clock that ran ahead."""
        if when / 1e6 > now and (entry := self._intact(id, name)):
            when = entry.note.time
        return now - when / 1e6

    def _needed(self) -> set[str | None]:
        """The pending transactions, and those that they are undoing."""
        needed: set[str | None] = set()
        for claimant in self.backend.claimants():
            needed.add(claimant.id)
            with contextlib.suppress(JournalError):
                needed.update(records.decode_claim(claim).undoes for claim in claimant.claims or ())
        return needed

    def _names(self) -> list[tuple[int, str, str]]:
        """The rank, id and name of each entry, newest first."""
        names = self.backend.retention.history()
        found = [(*parsed, name) for name in names if (parsed := history.parse_name(name))]
        return sorted(found, reverse=True)

    def _intact(self, id: str, name: str) -> HistoryEntry | None:
        try:
            return self._read(id, name)
        except JournalError as error:
            logger.warning("the history of %s is left out: %s", id, error)
            return None

    def _needed_entry(self, id: str, name: str) -> HistoryEntry | None:
        try:
            return self._read(id, name)
        except JournalError as error:
            if error.newer:
                raise UnsupportedError(f"cannot undo {id}: {error}; upgrade saga-overlay") from None
            raise StorageError(
                f"the history of {id} is damaged: {error}; put an intact copy back"
            ) from None

    def _read(self, id: str, name: str) -> HistoryEntry | None:
        if (data := self.backend.retention.entry(name)) is None:
            return None
        if (entry := records.decode_history(data)).id != id:
            raise JournalError("it is that of another transaction")
        return entry


def not_in_history(id: str) -> NotFoundError:
    return NotFoundError(
        f"no transaction {id!r} is in the history; it was not undoable, or gc has removed it"
    )


def _decode_summary(data: bytes | None) -> dict[str, bool]:
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(data or b"{}", type=dict[str, bool])
    return {}


def _is_due(leftover: Leftover, older_than: float | None, now: float) -> bool:
    """What may be the only copy of a file goes only if an age is given."""
    if older_than is None:
        return not (leftover.kept or leftover.backups) and leftover.time <= now - _LITTER_KEPT_FOR
    return not older_than or leftover.time <= now - older_than
