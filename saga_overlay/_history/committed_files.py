"""Reads only what is committed, without writing anything or holding anyone up.

Unlike a snapshot it copies nothing, and two calls may see two states. Each call reads, then looks
at the journals, and then checks that what it read is still there. A change that was not committed
is in a journal, whose original stands in for it, or has been rolled back, which the check shows.
"""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from typing import BinaryIO, Final, TypeVar

from saga_overlay._changes.base import Base
from saga_overlay._changes.content import Joined, measure
from saga_overlay._changes.reads import is_listed
from saga_overlay._changes.wrapper import Wrapper
from saga_overlay._history.originals import from_start, start_of
from saga_overlay._history.stillness import Again, attempt, until_still
from saga_overlay._history.undecided import Original, Undecided
from saga_overlay._model.errors import (
    InvalidInputError,
    RecoveryRequiredError,
    SagaError,
    link_in_path,
)
from saga_overlay._model.paths import ancestors, is_within
from saga_overlay._recovery.rivals import nested_roots
from saga_overlay.backend import (
    MISSING,
    Backend,
    Entry,
    Keep,
    Kind,
    Skip,
    Tick,
    no_tick,
)

_T = TypeVar("_T")

_TRIES: Final = 4
#: Set while the running work is checked as a whole. It collects the directories that are read.
_unchecked: ContextVar[set[str] | None] = ContextVar("unchecked", default=None)


class CommittedFiles(Wrapper):
    """For one short call. Its methods raise :class:`Again` if they find no still moment."""

    def __init__(self, store: Backend) -> None:
        super().__init__(store)
        self.store = store
        self._undecided = Undecided(store)

    def run(self, paths: list[str], work: Callable[[], _T]) -> _T:
        """Work that reads these paths. In a quiet store one check at its end does for all of it."""
        store, undecided = self.store, self._undecided
        if (before := store.endings()) is None:
            return work()

        def was_quiet() -> bool:
            is_shared = undecided.neighbours(directories) or undecided.claims_any(paths)
            return not is_shared and store.endings() == before

        token = _unchecked.set(directories := set[str]())
        try:
            result = work()
        except (SagaError, OSError):
            if was_quiet():
                raise
        else:
            if was_quiet():
                return result
        finally:
            _unchecked.reset(token)
        return work()

    def inspect(
        self,
        paths: Collection[str],
        *,
        digest: bool,
        known: Mapping[str, Entry] | None = None,
        tick: Tick = no_tick,
    ) -> dict[str, Entry]:
        found = self.store.inspect(paths, digest=digest, known=known, tick=tick)
        if (directories := _unchecked.get()) is not None:
            directories.update(_parents(paths))
            return found
        unsure = list(paths)
        for tries_left in reversed(range(_TRIES)):
            originals = self._undecided.originals(unsure, _parents(unsure))
            earlier = _entries_before(unsure, originals)
            for path, entry in earlier.items():
                if digest and entry.kind is Kind.FILE and entry.sha256 is None:
                    earlier[path] = self._measured(path)
            found |= earlier
            unsure = [path for path in unsure if path not in earlier]
            now = (
                self.store.inspect(unsure, digest=digest, known=found, tick=tick) if unsure else {}
            )
            # A file that keeps growing has no size that two looks agree on.
            sizes = bool(tries_left or digest)
            if not (unsure := [p for p in unsure if not _is_same(found[p], now[p], sizes=sizes)]):
                return found
            found |= {path: now[path] for path in unsure}
        raise Again(f"{unsure[0]!r} keeps changing")

    def scan(self, prefix: str, skip: Skip | None = None) -> dict[str, Kind]:
        if (directories := _unchecked.get()) is not None:
            directories.update([prefix, *nested_roots(listing := self.store.scan(prefix, skip))])
            return listing
        later = self._scan(prefix, skip)
        for _ in range(_TRIES):
            listing = later
            originals = self._undecided.originals([prefix], [prefix, *nested_roots(listing)])
            if (later := self._scan(prefix, skip)) == listing:
                break
        # Where files keep coming and going, those count that were there both times.
        found = {path: kind for path, kind in listing.items() if later.get(path) is kind}
        return _listing_before(found, originals, prefix, skip)

    def open(self, path: str) -> BinaryIO | Kind:
        if (directories := _unchecked.get()) is not None:
            directories.add(path.rpartition("/")[0])
            return self.store.open(path)
        for _ in range(_TRIES):
            with contextlib.ExitStack() as opened:
                if not isinstance(file := self._open(path), Kind):
                    seen = measure(from_start(opened.enter_context(file)))
                originals = self._undecided.originals([path], _parents([path]))
                if (entry := _entries_before([path], originals).get(path)) is not None:
                    if entry.behind is not None:
                        raise link_in_path(entry.behind)
                    if entry.kind is not Kind.FILE:
                        return entry.kind
                    return self._undecided.open(path, originals[path], file)
                if isinstance(file, Kind):
                    now = self.store.inspect([path], digest=False)[path]
                    if now.behind is not None:
                        raise link_in_path(now.behind)
                    if now.kind is file:
                        return file
                elif self._begins_with(path, seen):
                    opened.pop_all()
                    # What is appended to it from now on may not be committed.
                    return io.BufferedReader(Joined(path, file, seen.size, (), lambda _: file))
        raise Again(f"{path!r} keeps changing")

    def open_ranged(self, path: str) -> tuple[Entry, BinaryIO] | None:
        """Only for a file that no undecided transaction has changed."""
        if (found := self.store.open_ranged(path)) is None:
            return None
        with contextlib.ExitStack() as opened:
            opened.enter_context(found[1])
            if (directories := _unchecked.get()) is not None:
                directories.add(path.rpartition("/")[0])
            elif _entries_before([path], self._undecided.originals([path], _parents([path]))) or (
                self.store.inspect([path], digest=False)[path].version != found[0].version
            ):
                return None
            opened.pop_all()
        return found

    def fetch(self, paths: Collection[str], keep: Keep) -> dict[str, str]:
        """It holds them in memory until they are checked, so it is for small files."""
        if _unchecked.get() is not None:
            return self.store.fetch(paths, keep)
        held: dict[str, bytes] = {}
        versions = self.store.fetch(paths, lambda path, file: held.update({path: file.read()}))
        others = []
        for path, entry in self.inspect(paths, digest=True).items():
            if path in held and measure(iter([held[path]])).sha256 == entry.sha256:
                keep(path, io.BytesIO(held.pop(path)))
                continue
            versions.pop(path, None)
            others += [path] if entry.kind is Kind.FILE else []
        return versions | super().fetch(others, keep)

    def _open(self, path: str) -> BinaryIO | Kind:
        """A link on the way may not be committed."""
        try:
            return self.store.open(path)
        except InvalidInputError:
            if self.store.inspect([path], digest=False)[path].behind is None:
                raise
            return Kind.MISSING

    def _scan(self, prefix: str, skip: Skip | None) -> dict[str, Kind]:
        try:
            return self.store.scan(prefix, skip)
        except InvalidInputError:
            entry = self.inspect([prefix], digest=False)[prefix]
            if entry.kind is not Kind.DIRECTORY:
                raise
            return {}

    def _measured(self, path: str) -> Entry:
        if isinstance(file := self.open(path), Kind):
            return Entry(kind=file)
        with file:
            return measure(from_start(file))

    def _begins_with(self, path: str, seen: Entry) -> bool:
        now = self.store.inspect([path], digest=True)[path]
        if now.sha256 == seen.sha256 or now.size <= seen.size:
            return now.sha256 == seen.sha256
        if isinstance(file := self._open(path), Kind):
            return False
        with file:
            return measure(start_of(from_start(file), seen.size)).sha256 == seen.sha256


class CommittedBase(Base):
    """``store`` first recovers what a crash has left in the way, if it may."""

    backend: CommittedFiles

    def __init__(self, backend: Backend, store: Base, timeout: float, *, strict: bool) -> None:
        """Unless it is ``strict``, a transaction in doubt is no error, and counts as undecided."""
        super().__init__(CommittedFiles(backend), store.monitor)
        self._store, self._timeout, self._strict = store, timeout, strict

    async def look(
        self, paths: list[str], work: Callable[[], _T], stop: Callable[[], None] | None = None
    ) -> _T:
        """``work`` may be run several times."""
        run = functools.partial(self.backend.run, paths, work)
        try:
            found = await self._store.look(paths, lambda: attempt(run), stop)
            if not isinstance(found, Again):
                return found
        except RecoveryRequiredError as error:
            if self._strict or error.recovery.transaction_state != "in-doubt":
                raise
            self._store = Base(self.backend.store, self.monitor)
        prefix = min(paths, default="")
        return await until_still(self.backend.store, prefix, run, self._timeout, stop)


def _parents(paths: Collection[str]) -> set[str]:
    return {path.rpartition("/")[0] for path in paths}


def _is_same(one: Entry, other: Entry, *, sizes: bool) -> bool:
    if (one.kind, one.link, one.behind) != (other.kind, other.link, other.behind):
        return False
    digests = {one.sha256, other.sha256} - {None}
    return not sizes or one.kind is not Kind.FILE or (one.size == other.size and len(digests) < 2)


def _entries_before(paths: Collection[str], originals: Mapping[str, Original]) -> dict[str, Entry]:
    """Of the paths that the originals say something about."""
    found, implied = {}, _implied(originals)
    for path in paths if originals else ():
        above = next((p for p in ancestors(path) if p in originals and p not in implied), None)
        if above is not None and (kind := originals[above].entry.kind) is not Kind.DIRECTORY:
            found[path] = Entry(kind=Kind.MISSING, behind=above) if kind is Kind.LINK else MISSING
        elif path in implied:
            found[path] = Entry(kind=Kind.DIRECTORY)
        elif path in originals:
            found[path] = originals[path].entry
    return found


def _listing_before(
    listing: dict[str, Kind], originals: Mapping[str, Original], prefix: str, skip: Skip | None
) -> dict[str, Kind]:
    originals = {
        path: original
        for path, original in originals.items()
        if is_within(path, prefix) or is_within(prefix, path)
    }
    inside = {*listing, *originals, *_implied(originals)} if originals else ()
    for path, entry in _entries_before(inside, originals).items():
        listing.pop(path, None)
        if entry.kind is Kind.MISSING or path == prefix or not is_within(path, prefix):
            continue
        parent = path.rpartition("/")[0]
        if parent == prefix or is_listed(parent, prefix, skip, Kind.DIRECTORY):
            listing[path] = Kind.SKIPPED if skip and skip(path, entry.kind) else entry.kind
    return listing


def _implied(originals: Mapping[str, Original]) -> set[str]:
    """The directories that the originals were in."""
    there = (path for path, found in originals.items() if found.entry.kind is not Kind.MISSING)
    return {parent for path in there for parent in ancestors(path)}
