"""Reads one committed state of a directory, without writing anything or holding anyone up.

It reads the files, then the journals, and then checks that the files are unchanged. So each file
held what was read while the journals were being read. A journal is written before its files are, so
every change that was not committed at that instant is in one, and its backup stands in for it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, Protocol

import anyio

from saga_overlay._changes.reads import is_listed
from saga_overlay._changes.spelling import Spelling
from saga_overlay._history.captures import Capture, Captured
from saga_overlay._history.originals import find_original
from saga_overlay._history.prefixes import committed_prefix
from saga_overlay._history.stillness import Again, until_still, visible_claimants, visible_journal
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    NotFoundError,
    link_behind,
)
from saga_overlay._model.paths import ancestors, as_given, is_private
from saga_overlay._protocol import history, lifecycle
from saga_overlay._protocol.claims import Footprint
from saga_overlay._protocol.history import Trace
from saga_overlay._recovery.rivals import Paths, nested_roots
from saga_overlay._runtime import interrupts
from saga_overlay.backend import (
    Backend,
    Claimant,
    Entry,
    Journal,
    Kind,
    Neighbour,
    Skip,
    Verdict,
)

_REMEMBERED: Final = 4


class Copies(Protocol):
    """Where the files of a snapshot go. Each method blocks."""

    def capture(self) -> Collection[str]:
        """Copy the files as they are, forget what was restored, and return their paths."""

    def changed(self, ignore: Collection[str]) -> Sequence[str]:
        """Some of the files that have been written, made or deleted since they were captured."""

    def read(self, path: str) -> Iterator[bytes]:
        """What was captured of a file."""

    def restore(self, path: str, was: Entry, content: Iterator[bytes]) -> None:
        """Take what is committed in place of what was captured. Only a file has content."""


async def snapshot(
    backend: Backend, given: str, timeout: float, earlier: dict[str, Captured], *, follows: bool
) -> Mapping[str, bytes]:
    """``earlier`` remembers the latest ones by directory, where files are dear to read again."""
    began, real = anyio.current_time(), await committed_prefix(backend, given, timeout, follows)
    while True:
        copies = Capture(backend, prefix := real, earlier.get(prefix, Captured()))
        await committed(backend, prefix, copies, timeout)
        if not backend.capabilities.links:
            break
        if (real := await committed_prefix(backend, given, timeout, follows)) == prefix:
            break
        if anyio.current_time() - began >= timeout:
            raise ConflictError(ConflictReason.BUSY, [given], "a link on the way keeps changing")
    if backend.local_root is None:
        earlier.pop(prefix, None)
        earlier[prefix] = copies.captured
        if len(earlier) > _REMEMBERED:
            del earlier[next(iter(earlier))]
    return await interrupts.io(lambda: copies.files(lambda path: as_given(path, prefix, given)))


async def committed(
    backend: Backend,
    prefix: str,
    copies: Copies,
    timeout: float,
    *,
    skip: Skip | None = None,
    stop: Callable[[], None] | None = None,
    own: str | None = None,
) -> None:
    """Fill ``copies``. They leave out what ``skip`` picks, and ``stop`` interrupts them.

    What the caller's ``own`` transaction has published counts as committed.
    """
    taker = _Taker(backend, prefix, copies, skip, own)
    await until_still(backend, prefix, taker.attempt, timeout, stop)


class _Store(NamedTuple):
    """One whose transactions can change the directory."""

    backend: Backend
    #: The directory as this store knows it.
    prefix: str
    neighbour: Neighbour | None = None


@dataclass
class _Pending:
    store: _Store
    claimant: Claimant
    journal: Journal
    #: What it has done below the directory, by the path that the snapshot has for it.
    traces: dict[str, Trace]

    def again(self, why: str) -> Again:
        return Again(why, self.claimant, self.store.neighbour)


class _Taker:
    def __init__(
        self, backend: Backend, prefix: str, copies: Copies, skip: Skip | None, own: str | None
    ) -> None:
        self._backend = backend
        self._prefix = prefix
        self._copies = copies
        self._skip = skip
        self._own = own
        self._neighbours: set[Neighbour] | None = None
        self._spelling = Spelling(backend)

    def attempt(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                self._attempt(self._open_stores(stack))
        except ConflictError as error:
            if error.reason is ConflictReason.ROOT_CHANGED:
                raise
            raise Again(f"{error.paths[0]!r} changed") from None

    def _attempt(self, stores: list[_Store]) -> None:
        deletions = list(map(self._deletions, stores))
        with self._backend.one_look():
            captured = self._copies.capture()
            known, self._neighbours = self._neighbours, self._find_neighbours(nested=True)
        if self._neighbours != known:
            raise Again("another store has some of its files")
        self._spelling = Spelling(self._backend)
        self._spelling.of([self._prefix, *captured] if self._backend.fold else ())
        pending = self._journals(stores)
        undecided = [found for found in pending if self._is_undecided(found)]
        # A journal that is being deleted can look like a shorter one. Two equal reads cannot, and
        # they show that all were undecided at one instant.
        for found in undecided:
            first, again = found.journal, self._read(found.store, found.claimant).journal
            grown = again.records[: len(first.records)] == first.records
            if not grown or lifecycle.outcome(again.verdicts) is not Verdict.ABORT:
                raise Again(f"transaction {found.claimant.id} has just ended")
        traces = [(found, path, t) for found in undecided for path, t in found.traces.items()]
        # What is only appended to is its own backup, so it has to be the right file.
        replaced = {path for _, path, t in traces if t.holder is not None or t.was is not Kind.FILE}
        if changed := self._copies.changed(replaced):
            raise Again(f"{changed[0]!r} changed")
        # A file that both looks missed may have been there in between, and been deleted again:
        # by a transaction that is still pending, or by one that has ended.
        seen = {*captured, *replaced}
        decided = {p.claimant.id for p in pending if Verdict.COMMIT in p.journal.verdicts}
        for later in self._journals(stores, besides=decided):
            for path, trace in later.traces.items():
                if trace.was is Kind.FILE and path not in seen:
                    raise Again(f"{path!r} was deleted")
        if list(map(self._deletions, stores)) != deletions:
            raise Again("a directory changed")
        for found, path, trace in traces:
            if trace.was is Kind.FILE:
                self._restore(found, path, trace, captured=path in captured)
            else:
                self._copies.restore(path, trace.operations[0].before, iter(()))

    def _deletions(self, store: _Store) -> object:
        if (skip := self._skip) is None or store.neighbour is None:
            return store.backend.deletions(store.prefix, skip)
        ours = Paths(store.neighbour, self._backend.fold).ours
        return store.backend.deletions(store.prefix, lambda p, kind: skip(ours(p) or "", kind))

    def _open_stores(self, stack: contextlib.ExitStack) -> list[_Store]:
        if self._neighbours is None:
            self._neighbours = self._find_neighbours(nested=False)
        stores = [_Store(self._backend, self._prefix)]
        for neighbour in self._neighbours:
            prefix = Paths(neighbour, self._backend.fold).theirs(self._prefix)
            with contextlib.suppress(NotFoundError):
                if prefix is not None:
                    backend = stack.enter_context(contextlib.closing(neighbour.open(False)))
                    stores.append(_Store(backend, prefix, neighbour))
        return stores

    def _find_neighbours(self, *, nested: bool) -> set[Neighbour]:
        if is_private(self._prefix):
            return set()
        roots = {self._prefix, *ancestors(self._prefix)} - {""}
        if nested:
            try:
                roots |= nested_roots(self._backend.scan(self._prefix, self._skip))
            except InvalidInputError as error:
                if link_behind(error) is None:  # Otherwise that link is not committed yet.
                    raise
        return set(self._backend.neighbours(roots))

    def _is_undecided(self, found: _Pending) -> bool:
        verdict = lifecycle.outcome(found.journal.verdicts)
        if verdict is Verdict.ASK and found.traces:
            raise found.again("it may or may not have committed")
        return verdict is Verdict.ABORT and bool(found.traces)

    def _journals(self, stores: list[_Store], besides: Collection[str] = ()) -> list[_Pending]:
        found, fold = [], self._backend.fold
        for store in stores:
            wanted = Footprint(reads=[store.prefix]).renamed(fold)
            found += [
                self._read(store, claimant)
                for claimant in visible_claimants(store.backend)
                if claimant.id not in besides
                and claimant.id != self._own
                and wanted.contested(Footprint.of(claimant).renamed(fold))
            ]
        return found

    def _read(self, store: _Store, claimant: Claimant) -> _Pending:
        journal, done = visible_journal(store.backend, claimant, store.neighbour)
        rename = Paths(store.neighbour, self._backend.fold).ours if store.neighbour else str
        traces = {path: t for t in history.traces(done) if (path := rename(t.path))}
        spelt = self._spelling.of(traces)
        covered = {
            spelt[path]: trace
            for path, trace in traces.items()
            if is_listed(spelt[path], self._prefix, self._skip)
        }
        return _Pending(store, claimant, journal, covered)

    def _restore(self, found: _Pending, path: str, trace: Trace, *, captured: bool) -> None:
        present = functools.partial(self._copies.read, path) if captured else None
        take = functools.partial(self._copies.restore, path, trace.operations[0].before)
        if not find_original(found.store.backend, found.claimant.id, trace, present, take):
            raise found.again(f"the committed version of {path!r} is not to be found")
