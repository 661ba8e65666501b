"""Drives one saga from the event loop: waits for claims, runs steps, and ends it one way only."""

from __future__ import annotations

import contextlib
import functools
import json
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Final, TypeVar

import anyio

from saga_overlay._engine import artifacts, callbacks
from saga_overlay._engine.callbacks import to_json
from saga_overlay._engine.interrupts import Shield, io, spawn
from saga_overlay._engine.monitor import Monitor, log
from saga_overlay._engine.recovery import Recoverer
from saga_overlay._engine.saga import Saga, new_id
from saga_overlay._engine.settlement import Outcome, Settlement
from saga_overlay._engine.turnstile import Turnstile
from saga_overlay._engine.workspace import Workspace
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InDoubtError,
    RollbackError,
)
from saga_overlay._model.results import Event, Failure, Phase
from saga_overlay._model.steps import Step
from saga_overlay._protocol.claims import Footprint, Move, Obstacle
from saga_overlay._protocol.records import Note, StepCompleted, StepStarted
from saga_overlay.backend import Claimant, Verdict

_T = TypeVar("_T")

#: Seconds for which a retry may hold its files before it has published anything.
_RESERVATION: Final = 1.0


@dataclass(frozen=True)
class Site:
    """What the transactions of one store share."""

    recoverer: Recoverer
    turnstile: Turnstile


class Driver:
    """The caller runs one of :meth:`publish`, :meth:`step` and the commits at a time.

    After any failure of those it must call :meth:`settle`.
    """

    def __init__(
        self, site: Site, wait_timeout: float, on_event: Callable[[Event], object] | None
    ) -> None:
        self.id = new_id()
        self.backend = site.recoverer.backend
        self.registry = site.recoverer.registry
        self.monitor = Monitor(self.id, on_event)
        self.saga = Saga(self.id, self.backend, self.monitor)
        self.workspace = Workspace()
        self.label: str | None = None
        self.undoable = False
        self.transient = False
        self._site = site
        self._on_event = on_event
        self.wait_timeout = wait_timeout
        self._lapse: tuple[anyio.CancelScope, anyio.Event] | None = None
        self._waiting_for: str | None = None
        self._waiting_since = 0.0
        #: Whether the action of ``commit_with`` took effect. ``None`` while that is unknown.
        self._landed: bool | None = False

    @functools.cached_property
    def _healing(self) -> anyio.Lock:
        return anyio.Lock()

    async def look(
        self, paths: list[str], work: Callable[[], _T], stop: Callable[[], None] | None = None
    ) -> _T:
        """Read from the storage, after recovering whatever a crash has left on these paths."""
        wanted, suspects = Footprint(reads=paths), list[Claimant]()

        def attempt() -> list[_T]:
            suspects.extend(self.saga.suspects(wanted))
            return [] if suspects else [work()]

        if done := await io(attempt, on_interrupt=stop):
            return done[0]
        async with self._healing:
            # Another task may have seen to some of them. If it gives up, the claims still protect.
            suspects, watched = self.saga.suspects(wanted), []
            with anyio.move_on_after(self.wait_timeout):
                watched = await self._site.recoverer.watch(suspects, self._on_event)
            for other in watched or [other for other in suspects if not other.live]:
                if not other.live:
                    await self._recover(other.id)
            self.saga.acquit(suspects)
        return await io(work, on_interrupt=stop)

    async def reserve(self, footprint: Footprint, *, briefly: bool) -> None:
        """Claim paths before they are read, so that other transactions cannot spoil the reads.

        Around a user's code, which may be slow or wait for those transactions, only ``briefly``.
        """

        async def lapse(scope: anyio.CancelScope) -> None:
            with scope, contextlib.suppress(Exception):
                await anyio.sleep(_RESERVATION)
                await io(self.saga.withdraw)
                self._site.turnstile.leave(self.id)

        await self._claimed(footprint, lambda: None)
        if briefly:
            scope, over = self._lapse = anyio.CancelScope(), anyio.Event()
            spawn(lambda: lapse(scope), over.set)

    async def publish(self, then: Callable[[], None] = lambda: None) -> None:
        def work() -> None:
            self.saga.publish(self.workspace)
            then()

        if self._lapse is not None:
            self._lapse[0].cancel()
            await self._lapse[1].wait()
        await self._claimed(self.workspace.footprint(), work)

    async def commit(self) -> None:
        def commit() -> None:
            self._note()
            self.saga.commit()

        await self.publish(commit)

    async def start(self, step: Step, args: str, *, final: bool) -> None:
        """Publish, and journal a step. A ``final`` one is also given the decision."""
        record = StepStarted(
            index=len(self.saga.history.steps),
            name=step.name,
            args=args,
            compensates=step.compensate is not None and not final,
        )

        def log_step() -> None:
            self.saga.log(record)
            if final:
                self._note()
                self.saga.decide(Verdict.ASK)

        await self.publish(log_step)

    async def act(self, step: Step, *, final: bool) -> Any:
        """Run the action of the step that was just started, and return its result."""
        run = self.saga.history.steps[-1]
        context = self.registry.context(self.id, run, recovering=False)
        self.monitor.emit(Phase.STEP, subject=step.name)
        shield = Shield()
        try:
            if final:
                self._landed = None
            value = await callbacks.call(step.action, context, shield, cancellable=True)
            if final:
                self._landed = True
            run.result = "null"
            run.result = to_json(value, f"the result of step {step.name!r}")
            if not final:
                record = StepCompleted(index=run.started.index, result=run.result)
                await shield.io(lambda: self.saga.log(record))
            return json.loads(run.result)
        finally:
            shield.reraise()

    async def settle(self, cause: BaseException | None, shield: Shield) -> bool:
        """End the transaction, come what may, and say whether it committed."""
        saga = self.saga
        self.monitor.stop()
        try:
            await shield.io(saga.halt)
            outcome = Outcome(committed=saga.proposal is Verdict.COMMIT)
            if saga.session is not None:
                try:
                    outcome = await Settlement(
                        id=self.id,
                        backend=self.backend,
                        session=saga.session,
                        history=saga.history,
                        registry=self.registry,
                        monitor=self.monitor,
                        shield=shield,
                        lock=saga.lock,
                        cause=_ASKED_FOR if cause is None else artifacts.describe(cause),
                    ).run(saga.proposal, landed=self._landed)
                finally:
                    await shield.io(saga.close)
        finally:
            self.release()
        if recovery := outcome.recovery:
            if recovery.transaction_state == "in-doubt":
                summary = f"transaction {self.id} may or may not have committed"
                raise InDoubtError(summary, recovery) from cause
            raise RollbackError(
                f"transaction {self.id} is not fully rolled back", recovery
            ) from cause
        if outcome.committed and isinstance(cause, Exception):
            log.warning("transaction %s committed in spite of %s", self.id, type(cause).__name__)
        return bool(outcome.committed)

    def release(self) -> None:
        """Let the next transaction of this store have its turn."""
        if self._lapse is not None:
            self._lapse[0].cancel()
        self._site.turnstile.leave(self.id)

    def _note(self) -> None:
        if self.undoable and self.saga.history.operations:
            digest, skipped, unchanged = self.workspace.overlay
            self.saga.log(
                Note(
                    time=time.time_ns() // 1000,
                    transient=self.transient,
                    label=self.label,
                    digest=digest,
                    skipped=[name.encode(errors="backslashreplace").decode() for name in skipped],
                    unchanged=unchanged,
                    undoes=self.saga.undoes,
                )
            )

    async def _claimed(self, wanted: Footprint, work: Callable[[], None]) -> None:
        """Do ``work`` under a claim on ``wanted``, in the same thread hop that wins the claim."""

        def attempt() -> Obstacle | None:
            if (obstacle := self.saga.acquire(wanted)) is None:
                work()
            return obstacle

        deadline, turnstile = anyio.current_time() + self.wait_timeout, self._site.turnstile
        if wanted and turnstile.join(self.id, wanted):
            while ahead := turnstile.ahead(self.id):
                await self._wait(ahead[0], deadline, ahead[1].wait)
        while True:
            began = anyio.current_time()
            if not (obstacle := await io(attempt, on_interrupt=self.monitor.stop)):
                return
            pause = functools.partial(self._pause, anyio.current_time() - began)
            if obstacle.move is not Move.RECOVER or not await self._recover(obstacle.id):
                await self._wait(obstacle, deadline, pause)

    async def _pause(self, cost: float) -> None:
        """Poll less often the longer one transaction is in the way, and the dearer a poll is."""
        waited = anyio.current_time() - self._waiting_since
        patience = min(0.002 + waited / 8, 0.05 + waited / 50, 0.5)
        await anyio.sleep(max(patience, min(4 * cost, 1.0)) * random.uniform(0.5, 1))

    async def _wait(
        self, obstacle: Obstacle, deadline: float, until: Callable[[], Awaitable[object]]
    ) -> None:
        if obstacle.id != self._waiting_for:
            self._waiting_for, self._waiting_since = obstacle.id, anyio.current_time()
            self.monitor.emit(Phase.WAITING, subject=obstacle.id)
        with anyio.CancelScope(deadline=deadline):
            await until()
        if anyio.current_time() >= deadline:
            detail = f"waited {self.wait_timeout:g} s for {obstacle.id}"
            raise ConflictError(ConflictReason.BUSY, obstacle.paths, detail)

    async def _recover(self, id: str) -> bool:
        self.monitor.emit(Phase.RECOVERING, subject=id)
        return await self._site.recoverer.clear(id)


_ASKED_FOR = Failure(type="None", message="the transaction was ended without an error")
