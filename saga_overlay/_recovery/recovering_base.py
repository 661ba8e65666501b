"""Reads a store for a change set, after recovering what a crash has left on those paths."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import anyio

from saga_overlay._changes.base import Base
from saga_overlay._protocol.claims import Footprint, Holdings, Rival
from saga_overlay._recovery.recoverer import Recoverer
from saga_overlay._recovery.rivals import is_live, nested_roots, rivals_at_home, rivals_next_door
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Backend, Kind, Neighbour, Skip

_T = TypeVar("_T")


class _NeedsCheckError(Exception):
    """Stops a read until these transactions have been checked. It never reaches a user."""

    def __init__(self, rivals: list[Rival]) -> None:
        self.rivals = rivals


class RecoveringBase(Base):
    """Lists the open transactions once. One that dies later is found when paths are claimed."""

    backend: Backend

    def __init__(
        self,
        id: str,
        recoverer: Recoverer,
        monitor: Monitor,
        timeout: float,
        peers: Sequence[Recoverer] = (),
    ) -> None:
        """``peers`` are all the stores at hand, in case a dead transaction had several."""
        super().__init__(recoverer.backend, monitor)
        self._id = id
        self._recoverer = recoverer
        self._timeout = timeout
        self._peers = peers
        #: The paths that its reader has claimed. Nobody else can have left those half changed.
        self.held = Holdings()
        #: The roots of the nested stores that its listings took in.
        self.nested: frozenset[str] = frozenset()
        #: Those that were not known to be live at the first look, by the store that they are in.
        self._possibly_dead: dict[Neighbour | None, list[Rival]] = {}
        self._searched: set[str] = set()
        self._checked: set[tuple[str, Neighbour | None]] = set()

    async def look(
        self, paths: list[str], work: Callable[[], _T], stop: Callable[[], None] | None = None
    ) -> _T:
        wanted = Footprint(reads=paths)

        def attempt() -> _T | _NeedsCheckError:
            try:
                if unheld := self.held.uncovered(wanted):
                    self._stop_for_crashes(unheld, unheld.directories | {""})
                return work()
            except _NeedsCheckError as error:
                return error

        while isinstance(result := await super().look(paths, attempt, stop), _NeedsCheckError):
            await self._check(result.rivals)
        return result

    def refresh(self) -> None:
        self._possibly_dead, self._searched, self._checked = {}, set(), set()

    def scan(self, prefix: str, skip: Skip | None = None) -> dict[str, Kind]:
        listing = self.backend.scan(prefix, skip)
        if nested := nested_roots(listing):
            self.nested |= nested
            self._stop_for_crashes(Footprint(reads=nested), nested)
        return listing

    async def recover(self, id: str, neighbour: Neighbour | None) -> bool:
        """Settle a dead transaction that is in the way. False if someone else is at it."""
        async with self._store_of(neighbour, writing=True) as home:
            return await home.clear(id, [p for p in self._peers if p is not home], self.monitor)

    @functools.cached_property
    def _checking(self) -> anyio.Lock:
        return anyio.Lock()

    async def _check(self, rivals: list[Rival]) -> None:
        """Watch them until each is seen to live or to be dead, and recover the dead."""
        async with self._checking:
            # Another task may have seen to some of them. If it gives up, the claims still protect.
            rivals = self._unchecked(rivals)
            for neighbour in {rival.neighbour for rival in rivals}:
                claimants = [rival.claimant for rival in rivals if rival.neighbour == neighbour]
                async with self._store_of(neighbour, writing=False) as store:
                    with anyio.move_on_after(self._timeout):
                        claimants = await store.watch(claimants, self.monitor.on_event)
                for claimant in claimants:
                    if not claimant.live:
                        await self.recover(claimant.id, neighbour)
            self._checked.update((rival.claimant.id, rival.neighbour) for rival in rivals)

    def _stop_for_crashes(self, wanted: Footprint, directories: Collection[str]) -> None:
        backend, found = self.backend, self._possibly_dead
        if "" in directories and None not in found:
            claimants = backend.claimants(besides=self._id)
            found[None] = rivals_at_home(backend, itertools.filterfalse(is_live, claimants))
        if new := {*directories} - self._searched:
            for neighbour in backend.neighbours([*filter(None, new)], claiming=True):
                if neighbour not in found:
                    rivals = rivals_next_door(backend, [neighbour], self._id)
                    found[neighbour] = [rival for rival in rivals if not is_live(rival.claimant)]
            self._searched |= new
        wanted = wanted.renamed(backend.fold)
        everywhere = (rival for rivals in list(found.values()) for rival in rivals)
        if rivals := self._unchecked(r for r in everywhere if wanted.contested(r.footprint)):
            raise _NeedsCheckError(rivals)

    def _unchecked(self, rivals: Iterable[Rival]) -> list[Rival]:
        return [r for r in rivals if (r.claimant.id, r.neighbour) not in self._checked]

    def _store_of(
        self, neighbour: Neighbour | None, *, writing: bool
    ) -> AbstractAsyncContextManager[Recoverer]:
        if neighbour is None:
            return contextlib.nullcontext(self._recoverer)
        return Recoverer.of(neighbour, writing=writing)
