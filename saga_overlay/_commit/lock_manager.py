"""Wins a transaction's claims in its stores, and waits for whoever is in the way.

The waiting is done on the event loop, where it can be cancelled.
"""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Final, TypeVar

import anyio

from saga_overlay._changes.staged import Skip, Workspace
from saga_overlay._commit.branch import Saga
from saga_overlay._commit.wait_queue import Place, WaitQueue
from saga_overlay._history.captures import Captured
from saga_overlay._model.errors import ConflictError, ConflictReason
from saga_overlay._model.results import OnEvent, Phase
from saga_overlay._protocol.claims import Footprint, Move, Obstacle, Rival
from saga_overlay._recovery.recoverer import Recoverer
from saga_overlay._recovery.rivals import SuspectsError
from saga_overlay._runtime.interrupts import io, look, spawn
from saga_overlay._runtime.monitor import Monitor
from saga_overlay._runtime.throttle import Throttle
from saga_overlay.backend import Backend, Kind, Neighbour

_T = TypeVar("_T")

#: Seconds for which a retry may hold its files before it has published anything.
_RESERVATION: Final = 1.0


@dataclass(frozen=True)
class StoreContext:
    """What the transactions of one store share."""

    recoverer: Recoverer
    wait_queue: WaitQueue = field(default_factory=WaitQueue)
    throttle: Throttle = field(default_factory=Throttle)
    snapshots: dict[str, Captured] = field(default_factory=dict)


class Branch:
    """A transaction as it is in one store."""

    def __init__(self, context: StoreContext, waiter: LockManager) -> None:
        self.context = context
        self.backend = context.recoverer.backend
        self.monitor = waiter.monitor
        self.saga = Saga(waiter.id, self.backend, self.monitor)
        self.workspace = Workspace()
        self.spelling = self.saga.spelling
        self._waiter = waiter

    @functools.cached_property
    def _healing(self) -> anyio.Lock:
        return anyio.Lock()

    async def spell(self, path: str, *, new: bool = True) -> str:
        """The one spelling of a path that the transaction goes by."""
        if self.backend.fold is None:
            return path
        return (await io(lambda: self.spelling.of([path], new=new)))[path]

    async def look(
        self, paths: list[str], work: Callable[[], _T], stop: Callable[[], None] | None = None
    ) -> _T:
        """Read from the storage, after recovering whatever a crash has left on these paths."""
        wanted = Footprint(reads=paths)

        def attempt() -> tuple[list[Rival], list[_T]]:
            try:
                suspects = self.saga.suspects(wanted)
                return suspects, [] if suspects else [work()]
            except SuspectsError as error:
                return error.suspects, []

        while True:
            suspects, done = await look(attempt, on_interrupt=stop, at=self.backend.location)
            if done:
                return done[0]
            await self._heal(suspects)

    def scan(self, prefix: str, skip: Skip | None = None) -> dict[str, Kind]:
        """For the work of :meth:`look`: a listing, which may come upon nested stores. Blocks."""
        return self.saga.lookout.scan(prefix, skip)

    async def _heal(self, suspects: list[Rival]) -> None:
        async with self._healing:
            # Another task may have seen to some of them. If it gives up, the claims still protect.
            suspects = self.saga.lookout.still_suspect(suspects)
            for neighbour in {suspect.neighbour for suspect in suspects}:
                claimants = [s.claimant for s in suspects if s.neighbour == neighbour]
                async with self.recoverer(neighbour, writing=False) as recoverer:
                    with anyio.move_on_after(self._waiter.timeout):
                        claimants = await recoverer.watch(claimants, self._waiter.on_event)
                for claimant in claimants:
                    if not claimant.live:
                        await self._waiter.recover(self, claimant.id, neighbour)
            self.saga.lookout.acquit(suspects)

    def recoverer(
        self, neighbour: Neighbour | None, *, writing: bool
    ) -> AbstractAsyncContextManager[Recoverer]:
        """That of a neighbour, or of its own store."""
        if neighbour is None:
            return contextlib.nullcontext(self.context.recoverer)
        return Recoverer.of(neighbour, writing=writing)


class LockManager:
    def __init__(self, id: str, timeout: float, on_event: OnEvent) -> None:
        self.id = id
        self.timeout = timeout
        self.on_event = on_event
        self.monitor = Monitor(id, on_event)
        self.branches: list[Branch] = []
        #: It has had its turn in the turnstiles. With claims it must not queue behind anyone.
        self.admitted = False
        self._lapse: tuple[anyio.CancelScope, anyio.Event] | None = None
        self._waiting_for: str | None = None
        self._waiting_since = 0.0
        self._places: list[Place] = []

    @property
    def at(self) -> str:
        """Where its blocking work may have to wait."""
        return remote_of(branch.backend for branch in self.branches)

    async def reserve(self, wanted: Mapping[Branch, Footprint], *, briefly: bool) -> None:
        """Claim paths before they are read, so that other transactions cannot spoil the reads.

        Around a user's code, which may be slow or wait for those transactions, only ``briefly``.
        """

        async def lapse(scope: anyio.CancelScope) -> None:
            with scope, contextlib.suppress(Exception):
                await anyio.sleep(_RESERVATION)
                await io(self._withdraw, at=self.at)
                self._leave()

        await self.claimed(wanted, lambda: None)
        if briefly:
            scope, over = self._lapse = anyio.CancelScope(), anyio.Event()
            spawn(lambda: lapse(scope), over.set)

    def attempt(
        self, wanted: Mapping[Branch, Footprint], work: Callable[[], None]
    ) -> tuple[Branch, Obstacle] | None:
        """Win the claims in every store and do ``work``, or say who is in the way. Blocks."""
        bound = any(branch.saga.history.logged for branch in self.branches)
        for branch, paths in wanted.items():
            if (obstacle := branch.saga.acquire(paths, bound=bound)) is not None:
                if obstacle.move is not Move.WAIT and not bound:
                    self._withdraw()
                return branch, obstacle
        work()
        return None

    async def claimed(self, wanted: Mapping[Branch, Footprint], work: Callable[[], None]) -> None:
        """Make an :meth:`attempt`, in one thread hop, until nobody is in the way."""
        attempt = functools.partial(self.attempt, wanted, work)
        if self._lapse is not None:
            self._lapse[0].cancel()
            await self._lapse[1].wait()
        since = anyio.current_time()
        if not self.admitted and (queues := [b for b, paths in wanted.items() if paths]):
            self.admitted = True
            # All at once, so that two transactions stand in the same order in every queue.
            self._places = [b.context.wait_queue.join(self.id, wanted[b]) for b in queues]
            for branch, place in zip(queues, self._places, strict=True):
                since = await self._queue(branch.context.wait_queue, place, since)
        cleared: set[str] = set()
        met: dict[str, float] = {}
        while True:
            async with self.branches[0].context.throttle.turn():
                began = anyio.current_time()
                if not (found := await io(attempt, at=self.at, on_interrupt=self.monitor.stop)):
                    self._move_up(anyio.current_time(), None)
                    return
            branch, obstacle = found
            # Each gets the whole timeout. The first ones may have held up the queue already.
            met = {id: met.get(id, began if met else since) for id in obstacle.crowd}
            slowest = min(met, key=met.__getitem__)
            self._move_up(met[slowest], slowest)
            gone = obstacle.move is Move.RECOVER and await self.recover(
                branch, obstacle.id, obstacle.neighbour
            )
            # One that is in the way again after its recovery must not outlast the timeout.
            if gone and obstacle.id not in cleared:
                cleared.add(obstacle.id)
            else:
                pause = functools.partial(self._pause, anyio.current_time() - began)
                if not await self._wait(obstacle, met[slowest], pause):
                    raise self._busy(obstacle, slowest)

    async def recover(self, branch: Branch, id: str, neighbour: Neighbour | None) -> bool:
        """Its other stores are at hand if this transaction has them too, as on a second run."""
        async with branch.recoverer(neighbour, writing=True) as home:
            stores = [other.context.recoverer for other in self.branches]
            return await home.clear(id, [s for s in stores if s is not home], self.monitor)

    def release(self) -> None:
        """Let the next transaction of each store have its turn."""
        if self._lapse is not None:
            self._lapse[0].cancel()
        self._leave()

    def _leave(self) -> None:
        self.admitted = False
        for branch in self.branches:
            branch.context.wait_queue.leave(self.id)

    def _withdraw(self) -> None:
        for branch in self.branches:
            branch.saga.withdraw()

    async def _pause(self, cost: float) -> None:
        """Poll less often the longer one transaction is in the way, and the dearer a poll is."""
        waited = anyio.current_time() - self._waiting_since
        patience = min(0.002 + waited / 8, 0.05 + waited / 50, 0.5)
        await anyio.sleep(max(patience, min(4 * cost, 1.0)) * random.uniform(0.5, 1))

    async def _queue(self, wait_queue: WaitQueue, place: Place, since: float) -> float:
        """Wait for those in front. Returns when the queue last moved."""
        place.moved = since
        while ahead := wait_queue.ahead(self.id):
            obstacle, front = ahead
            place.behind = front
            await self._wait(obstacle, place.moved, front.left.wait)
            culprit, left = place.catch_up(), front.left.is_set()
            if left and front.served:
                place.moved, place.held_by = anyio.current_time(), None
            elif left:
                place.held_by = culprit
            elif anyio.current_time() >= place.moved + self.timeout:
                raise self._busy(obstacle, culprit)
        place.behind = None
        return place.moved

    def _move_up(self, time: float, held_by: str | None) -> None:
        for place in self._places:
            if not place.served:
                place.moved, place.held_by, place.served = time, held_by, held_by is None

    async def _wait(
        self, obstacle: Obstacle, since: float, until: Callable[[], Awaitable[object]]
    ) -> bool:
        """False once the timeout has run out."""
        if obstacle.id != self._waiting_for:
            self._waiting_for, self._waiting_since = obstacle.id, anyio.current_time()
            self.monitor.emit(Phase.WAITING, subject=obstacle.id)
        with anyio.CancelScope(deadline=since + self.timeout):
            await until()
        return anyio.current_time() < since + self.timeout

    def _busy(self, obstacle: Obstacle, id: str) -> ConflictError:
        detail = f"waited {self.timeout:g} s for {id}"
        return ConflictError(ConflictReason.BUSY, obstacle.paths, detail)


def remote_of(backends: Iterable[Backend]) -> str:
    """The location of the first that is not on this machine, if there is one."""
    return next((backend.location for backend in backends if backend.local_root is None), "")
