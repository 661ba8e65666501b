"""Drives one transaction from the event loop: publishes, runs steps, and ends it one way only."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any, Final

import anyio
from msgspec.structs import replace

from saga_overlay._commit.branch import Saga, new_id
from saga_overlay._commit.lock_manager import Branch, LockManager, StoreContext
from saga_overlay._model.errors import InDoubtError, RollbackError, SagaError
from saga_overlay._model.paths import escaped
from saga_overlay._model.results import Failure, OnEvent, Phase
from saga_overlay._model.steps import Step
from saga_overlay._protocol.claims import Footprint
from saga_overlay._protocol.records import (
    Follows,
    Joined,
    Note,
    Resumed,
    StepCompleted,
    StepStarted,
)
from saga_overlay._recovery import artifacts, callbacks, journals
from saga_overlay._recovery.addresses import address_of
from saga_overlay._recovery.callbacks import to_json
from saga_overlay._recovery.resolver import Outcome, Resolver
from saga_overlay._runtime.interrupts import Shield
from saga_overlay._runtime.monitor import logger
from saga_overlay.backend import Verdict

_ASKED_FOR: Final = Failure(type="None", message="the transaction was ended without an error")


class Coordinator:
    """The caller runs one of :meth:`publish`, :meth:`start` and the commits at a time.

    After any failure of those it must call :meth:`settle`.
    """

    def __init__(
        self, context: StoreContext, wait_timeout: float, on_event: OnEvent, id: str | None = None
    ) -> None:
        self.id = id or new_id()
        self.registry = context.recoverer.registry
        self.waiter = LockManager(self.id, wait_timeout, on_event)
        self.monitor = self.waiter.monitor
        #: The store that it began in. That holds the steps and the decision.
        self.lead = Branch(context, self.waiter)
        self.branches = self.waiter.branches
        self.branches.append(self.lead)
        self.label: str | None = None
        self.undoable = False
        self.transient = False
        #: It was resumed for a turn whose failure undoes that turn alone.
        self.revocable = False
        #: Whether the action of ``commit_with`` took effect. ``None`` while that is unknown.
        self._landed: bool | None = False
        #: That of the latest step or settlement.
        self._shield = Shield()
        self._settling = False

    def join(self, context: StoreContext) -> Branch:
        self.branches.append(branch := Branch(context, self.waiter))
        branch.saga.unproven = True
        self.lead.saga.unproven |= not self.lead.saga.anchored
        return branch

    async def publish(
        self, then: Callable[[], None] = lambda: None, *, this_turn: bool = False
    ) -> None:
        """Publish what is staged in each store, and check parity across them all."""
        await self.waiter.claimed(self._wanted(), lambda: self._publish(then, this_turn))

    async def commit(self) -> bool:
        """False if it has several stores, which :meth:`settle` is yet to tell."""
        await self.publish(self._commit)
        return len(self.branches) == 1

    def commit_unless_busy(self) -> bool:
        """For one store. Blocks, and needs no event loop. After false, too, it must be settled."""
        return self.waiter.attempt(self._wanted(), lambda: self._publish(self._commit)) is None

    async def start(self, step: Step, args: str, *, final: bool) -> None:
        """Publish, and journal a step. A ``final`` one is also given the decision."""
        saga = self.lead.saga
        record = StepStarted(
            index=len(saga.history.steps),
            name=step.name,
            args=args,
            address=address_of(step),
            compensates=step.compensate is not None and not final,
        )

        def log_step() -> None:
            if final and self.revocable:
                # A verdict of this turn must never meet a journal that has forgotten the step.
                self.revocable = False
                saga.log(Resumed())
            saga.log(record)
            if final:
                self._get_ready()
                saga.decide(Verdict.ASK)

        await self.publish(log_step)

    async def act(self, step: Step, *, final: bool) -> Any:
        """Run the action of the step that was just started, and return its result."""
        run = self.lead.saga.history.steps[-1]
        context = self.registry.context(self.id, run, recovering=False)
        self.monitor.emit(Phase.STEP, subject=step.name)
        shield = self._shield = Shield()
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
                await shield.io(lambda: self.lead.saga.log(record), at=self.waiter.at)
            return json.loads(run.result)
        finally:
            shield.reraise()

    async def settle(self, cause: BaseException | None, shield: Shield) -> bool:
        """End the transaction, come what may, and say whether it committed."""
        sagas = [branch.saga for branch in self.branches]
        outcome = Outcome()
        self.monitor.stop()
        if self._settling:
            # The task that began this was destroyed, and only the journal tells how far it got.
            await shield.io(self._let_go, at=self.waiter.at)
            await shield.task(self._recover)
            return self.lead.saga.proposal is Verdict.COMMIT
        self._shield = self.monitor.shield = shield
        try:
            # One that has only read need not queue for a thread with those that wait for a server.
            at = self.waiter.at if any(saga.session for saga in sagas) else ""
            await shield.io(lambda: list(map(Saga.halt, sagas)), at=at)
            proposal = self.lead.saga.proposal
            rewinding = self.revocable and proposal is Verdict.ABORT
            decides = self.lead.saga.session is not None
            if any(saga.session for saga in sagas):
                self._settling = True
                try:
                    if not rewinding:
                        outcome = await self._resolver(cause, shield).run()
                finally:
                    close = functools.partial(Saga.close, committed=bool(outcome.committed))
                    await shield.io(lambda: list(map(close, sagas)), at=self.waiter.at)
        finally:
            self.waiter.release()
        if rewinding:
            # If this fails, whoever resumes it next tries again, and reports what is wrong.
            with contextlib.suppress(SagaError):
                await shield.task(lambda: self.lead.context.recoverer.clear(self.id))
        if recovery := outcome.recovery:
            if recovery.transaction_state == "in-doubt":
                summary = f"transaction {self.id} may or may not have committed"
                raise InDoubtError(summary, recovery) from cause
            raise RollbackError(
                f"transaction {self.id} is not fully rolled back", recovery
            ) from cause
        committed = outcome.committed if decides else proposal is Verdict.COMMIT
        if committed and isinstance(cause, Exception):
            logger.warning("transaction %s committed in spite of %s", self.id, type(cause).__name__)
        return bool(committed)

    def forsake(self) -> None:
        """End it without its event loop, wherever that stopped: as after a crash. Blocks."""
        self._let_go()
        with contextlib.suppress(RuntimeError):  # Those in the queue were on that loop too.
            self.waiter.release()
        anyio.run(self._recover)

    def _let_go(self) -> None:
        self.monitor.stop()
        self._shield.join()
        for branch in self.branches:
            branch.saga.let_go()

    async def _recover(self) -> None:
        stores = [branch.context.recoverer for branch in self.branches]
        for store in stores:
            await store.clear(self.id, [peer for peer in stores if peer is not store])

    def _wanted(self) -> dict[Branch, Footprint]:
        return {branch: branch.workspace.footprint() for branch in self.branches}

    def _publish(self, then: Callable[[], None], this_turn: bool = False) -> None:
        for branch in self.branches:
            if branch is not self.lead and branch.workspace.staged:
                self._enlist(branch)
            branch.saga.publish(branch.workspace, len(self.lead.saga.history.steps))
        for branch in self.branches:
            branch.saga.verify(this_turn=this_turn)
        then()

    def _commit(self) -> None:
        self._get_ready()
        if len(self.branches) == 1:
            self.lead.saga.commit()
        else:
            self.lead.saga.decide(Verdict.COMMIT)

    def _resolver(self, cause: BaseException | None, shield: Shield) -> Resolver:
        lead, *others = [branch.saga.share() for branch in self.branches]
        if lead is not None:
            lead.landed = self._landed
        return Resolver(
            id=self.id,
            lead=lead,
            followers=[share for share in others if share is not None],
            stores=[branch.backend.location for branch in self.branches] if others else (),
            registry=self.registry,
            monitor=self.monitor,
            shield=shield,
            cause=_ASKED_FOR if cause is None else artifacts.describe(cause),
        )

    def _enlist(self, branch: Branch) -> None:
        """The lead names a store before that store publishes anything."""
        lead = self.lead.saga
        if branch.saga.history.follows is None:
            others = tuple(b.backend.location for b in self.branches if b is not self.lead)
            for saga in (b.saga for b in self.branches):
                if (follows := saga.history.follows) and follows.others != others:
                    saga.log(replace(follows, others=others))
            lead.anchor()
            badge = branch.backend.store_ids(create=True)[0]
            lead.log(Joined(store=branch.backend.location, badge=badge))
            place = len(lead.history.joined)
            branch.saga.log(Follows(lead=lead.backend.location, place=place, others=others))

    def _get_ready(self) -> None:
        """Log what the history needs, and have each joined store leave its outcome to the lead."""
        changed = [b for b in self.branches if self.undoable and b.saga.history.operations]
        time = journals.now()
        for place, branch in enumerate(changed):
            digest, skipped, unchanged = branch.workspace.overlay
            branch.saga.log(
                Note(
                    time=time,
                    transient=self.transient,
                    label=self.label,
                    digest=digest,
                    skipped=tuple(map(escaped, skipped)),
                    unchanged=unchanged,
                    undoes=branch.saga.undoes,
                    stores=[b.backend.location for b in changed] if changed[1:] else (),
                    place=place,
                    steps=bool(self.lead.saga.history.steps),
                )
            )
        for branch in self.branches:
            if branch.saga.history.follows is not None:
                branch.saga.decide(Verdict.ASK)
