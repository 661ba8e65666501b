"""Wins a transaction's claims in its stores, and waits for whoever is in the way.

The waiting is done on the event loop, where it can be cancelled.
"""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Final, NamedTuple, TypeAlias

import anyio

from saga_overlay._commit.branch import Branch
from saga_overlay._commit.wait_queue import Place, WaitQueue
from saga_overlay._model.errors import ConflictError, ConflictReason
from saga_overlay._model.results import Phase
from saga_overlay._protocol.claims import Footprint, Obstacle, Reaction
from saga_overlay._runtime.interrupts import io, spawn
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Readable

#: Seconds for which a retry may hold its files before it has published anything.
_RESERVATION: Final = 1.0


class Blocked(NamedTuple):
    """Who is in a transaction's way, and in which of its stores."""

    branch: Branch
    obstacle: Obstacle


Wanted: TypeAlias = Mapping[Branch, Footprint]


class LockManager:
    """Each transaction has one."""

    def __init__(self, id: str, timeout: float, monitor: Monitor, branches: list[Branch]) -> None:
        self.id = id
        self.timeout = timeout
        self.is_group = False
        self._monitor = monitor
        self._branches = branches
        #: It has been through the wait queues. With claims it must not queue behind anyone.
        self._has_queued = False
        self._lapse: tuple[anyio.CancelScope, anyio.Event] | None = None
        self._waiting_for: str | None = None
        self._waiting_since = 0.0
        self._places: list[Place] = []

    @property
    def at(self) -> str:
        """Where its blocking work may have to wait."""
        return remote_of(branch.backend for branch in self._branches)

    async def reserve(self, wanted: Wanted, *, briefly: bool) -> None:
        """Claim paths before they are read, so that other transactions cannot spoil the reads.

        Around a user's code, which may be slow or wait for those transactions, only ``briefly``.
        """

        async def lapse(scope: anyio.CancelScope) -> None:
            with scope, contextlib.suppress(Exception):
                await anyio.sleep(_RESERVATION)
                await io(self._withdraw, at=self.at)
                self._leave()

        await self.when_free(wanted, self.claim)
        if briefly:
            scope, over = self._lapse = anyio.CancelScope(), anyio.Event()
            spawn(lambda: lapse(scope), over.set)

    def skip_the_queue(self) -> None:
        """For a transaction that was resumed with its claims, or a group whose members queued."""
        self._has_queued = True

    def claim(self, wanted: Wanted) -> Blocked | None:
        """Win the claims in every store, or say who is in the way. Blocks, and does not wait."""
        # Once it has logged something, in any store, its claims protect that and must stay.
        may_yield = not any(branch.log.logged for branch in self._branches)
        for branch, paths in wanted.items():
            if (obstacle := branch.claim(paths, may_yield=may_yield)) is not None:
                if obstacle.reaction is not Reaction.WAIT and may_yield:
                    self._withdraw()
                return Blocked(branch, obstacle)
        return None

    async def when_free(
        self,
        wanted: Wanted,
        attempt: Callable[[Wanted], Blocked | None],
        is_called_off: Callable[[], bool] = lambda: False,
    ) -> None:
        """Run ``attempt``, which begins with :meth:`claim`, in a thread until it is not blocked.

        ``is_called_off`` is asked whenever its turn has come.
        """
        if self._lapse is not None:
            self._lapse[0].cancel()
            await self._lapse[1].wait()
        since = anyio.current_time()
        if not self._has_queued and (queues := [b for b, paths in wanted.items() if paths]):
            self._has_queued = True
            # All at once, so that two transactions stand in the same order in every queue.
            self._places = [b.context.wait_queue.join(self.id, wanted[b], since) for b in queues]
            for branch, place in zip(queues, self._places, strict=True):
                place.moved = since
                since = await self._queue(branch.context.wait_queue, place)
        cleared: set[str] = set()
        met: dict[str, float] = {}
        throttle = self._branches[0].context.throttle
        while True:
            began = await throttle.enter(self.id, is_group=self.is_group)
            try:
                if is_called_off():
                    return
                found = await io(
                    lambda: attempt(wanted), at=self.at, on_interrupt=self._monitor.stop
                )
            finally:
                throttle.leave(self.id)
            if not found:
                self._move_up(anyio.current_time(), None)
                return
            branch, obstacle = found
            if self.is_group:  # To wait or to recover is for the one member that wants those files.
                raise self._busy(obstacle, obstacle.id)
            # Each gets the whole timeout. The first ones may have held up the queue already.
            met = {id: met.get(id, began if met else since) for id in obstacle.crowd}
            slowest = min(met, key=met.__getitem__)
            self._move_up(met[slowest], slowest)
            gone = obstacle.reaction is Reaction.RECOVER and await branch.base.recover(
                obstacle.id, obstacle.neighbour
            )
            # One that is in the way again after its recovery must not outlast the timeout.
            if gone and obstacle.id not in cleared:
                cleared.add(obstacle.id)
            else:
                pause = functools.partial(self._pause, anyio.current_time() - began)
                if not await self._wait(obstacle, met[slowest], pause):
                    raise self._busy(obstacle, slowest)

    def end_group(self, *, committed: bool) -> None:
        """Unless its group has committed, it goes on waiting in its old place."""
        if committed:
            self._move_up(anyio.current_time(), None)
        self._has_queued = False

    def release(self) -> None:
        """Let the next transaction in each queue go on."""
        if self._lapse is not None:
            self._lapse[0].cancel()
        self._leave()

    def _leave(self) -> None:
        self._has_queued = False
        for branch in self._branches:
            branch.context.wait_queue.leave(self.id)

    def _withdraw(self) -> None:
        for branch in self._branches:
            branch.withdraw()

    async def _pause(self, cost: float) -> None:
        """Poll less often the longer one transaction is in the way, and the dearer a poll is."""
        waited = anyio.current_time() - self._waiting_since
        patience = min(0.002 + waited / 8, 0.05 + waited / 50, 0.5)
        await anyio.sleep(max(patience, min(4 * cost, 1.0)) * random.uniform(0.5, 1))

    async def _queue(self, wait_queue: WaitQueue, place: Place) -> float:
        """Wait for those in front. Returns when the queue last moved."""
        while ahead := wait_queue.ahead(self.id):
            obstacle, front = ahead
            place.behind = front
            await self._wait(obstacle, place.moved, front.wait)
            culprit, left = place.catch_up(), front.has_left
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
            self._monitor.emit(Phase.WAITING, subject=obstacle.id)
        with anyio.CancelScope(deadline=since + self.timeout):
            await until()
        return anyio.current_time() < since + self.timeout

    def _busy(self, obstacle: Obstacle, id: str) -> ConflictError:
        detail = f"waited {self.timeout:g} s for {id}"
        return ConflictError(ConflictReason.BUSY, obstacle.paths, detail)


def remote_of(backends: Iterable[Readable]) -> str:
    """The location of the first that is not on this machine, if there is one."""
    return next((backend.location for backend in backends if backend.local_root is None), "")
