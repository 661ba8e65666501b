"""Finds transactions whose owner is gone, and settles them."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence

import anyio

from saga_overlay._engine import artifacts
from saga_overlay._engine.callbacks import Registry
from saga_overlay._engine.interrupts import Shield, as_saga_error, io
from saga_overlay._engine.monitor import Monitor, log
from saga_overlay._engine.settlement import Outcome, Settlement, release
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InDoubtError,
    JournalError,
    NotFoundError,
    RecoveryRequiredError,
)
from saga_overlay._model.results import (
    Event,
    Failure,
    Kept,
    Pending,
    PendingState,
    Phase,
    Recovery,
    RecoveryReport,
    Resolve,
)
from saga_overlay._protocol import machine, records
from saga_overlay._protocol.claims import Footprint
from saga_overlay._protocol.machine import History
from saga_overlay.backend import Backend, Claimant, Journal, Kind, Session, Verdict

_INTERRUPTED = Failure(type="Interrupted", message="its process ended before it had finished")
_STATES: dict[Verdict, PendingState] = {
    Verdict.COMMIT: "committed",
    Verdict.ABORT: "interrupted",
    Verdict.ASK: "in-doubt",
}


@dataclasses.dataclass(frozen=True)
class Recoverer:
    backend: Backend
    registry: Registry

    async def pending(self, on_event: Callable[[Event], object] | None = None) -> list[Pending]:
        """Changes nothing."""
        claimants = await self.watch(await io(self.backend.claimants), on_event)
        claimants.sort(key=lambda claimant: claimant.id)
        return await io(lambda: [self._describe(claimant) for claimant in claimants])

    async def watch(
        self, claimants: Sequence[Claimant], on_event: Callable[[Event], object] | None
    ) -> list[Claimant]:
        """Those that have not ended, once each has renewed its lease or let it run out."""
        known = [claimant for claimant in claimants if claimant.pulse is None]
        pulses = {claimant.id: claimant.pulse for claimant in claimants if claimant.pulse}
        for id in pulses:
            Monitor(id, on_event).emit(Phase.WAITING, subject=id)
        began = anyio.current_time()
        while pulses:
            await anyio.sleep(min(0.05 + (anyio.current_time() - began) / 2, 0.25))
            still = [c for c in await io(self.backend.claimants) if c.id in pulses]
            known += [c for c in still if c.pulse != pulses[c.id]]
            pulses = {c.id: c.pulse for c in still if c.pulse and c.pulse == pulses[c.id]}
        return known

    async def recover(
        self, id: str | None, resolve: Resolve | None, on_event: Callable[[Event], object] | None
    ) -> RecoveryReport:
        """Settle one dead transaction, or all of them."""
        claimants = [c for c in await io(self.backend.claimants) if id in (None, c.id)]
        if id is not None and not claimants:
            raise NotFoundError(f"no transaction {id!r} is pending; it may be settled already")
        claimants = await self.watch(claimants, on_event)
        if id is not None and claimants and claimants[0].live:
            raise ConflictError(
                ConflictReason.BUSY, Footprint.of(claimants[0]).paths, f"{id} is still running"
            )
        settled: dict[bool | None, list[str]] = {True: [], False: [], None: []}
        unresolved: list[Pending] = []
        kept: list[Kept] = []
        for claimant in sorted(claimants, key=lambda claimant: claimant.id, reverse=True):
            outcome = None
            # Someone who only looks at a transaction can keep it from being adopted for a moment.
            for pause in () if claimant.live else (0, 0.005, 0.05):
                await anyio.sleep(pause)
                monitor = Monitor(claimant.id, on_event)
                named = id is not None
                if outcome := await self._settle(claimant.id, monitor, True, resolve, named):
                    break
            if outcome is None:
                continue
            if outcome.leftover is not None:
                raise as_saga_error(outcome.leftover)
            kept += outcome.kept
            if outcome.recovery is None:
                settled[outcome.committed].append(claimant.id)
            else:
                pending = await io(functools.partial(self._describe, claimant))
                unresolved.append(dataclasses.replace(pending, recovery=outcome.recovery))
        return RecoveryReport(
            committed=tuple(settled[True]),
            rolled_back=tuple(settled[False]),
            unresolved=tuple(unresolved),
            kept=tuple(kept),
        )

    async def clear(self, id: str) -> bool:
        """Settle a dead transaction that is in another's way. False if someone else is at it."""
        outcome = await self._settle(id, Monitor(id), explicit=False)
        if outcome is not None and outcome.recovery is not None:
            raise RecoveryRequiredError(
                f"transaction {id} holds these files, and needs recovery", outcome.recovery
            )
        if outcome is not None and outcome.leftover is not None:
            raise as_saga_error(outcome.leftover)
        return outcome is not None

    async def _settle(
        self,
        id: str,
        monitor: Monitor,
        explicit: bool,
        resolve: Resolve | None = None,
        named: bool = False,
    ) -> Outcome | None:
        shield, session = Shield(), None
        try:
            try:
                session = await shield.io(lambda: self.backend.adopt(id))
                if session is None:
                    return None
                outcome = await self._run(id, session, monitor, shield, explicit, resolve)
            except JournalError as error:
                if session and named and resolve == "keep-current" and not error.newer:
                    outcome = Outcome(committed=None, kept=[await shield.io(session.set_aside)])
                else:
                    refusal = self._refusal(id, error)
                    outcome = Outcome(
                        recovery=await shield.io(lambda: artifacts.save(refusal, None))
                    )
            finally:
                if session is not None:
                    await shield.io(functools.partial(release, session))
            if outcome.recovery is None:
                await shield.io(lambda: artifacts.forget(id))
                log.info("recovered transaction %s; committed: %s", id, outcome.committed)
            return outcome
        finally:
            shield.reraise()

    async def _run(
        self,
        id: str,
        session: Session,
        monitor: Monitor,
        shield: Shield,
        explicit: bool,
        resolve: Resolve | None,
    ) -> Outcome:
        def read() -> tuple[Journal, History, Recovery | None]:
            journal, history = self.read(id)
            if journal.copied and not explicit:
                raise _CopiedError("it was copied here from somewhere else")
            if not journal.verdicts:
                # An owner that only seemed dead may have logged more until this verdict stood.
                session.decide(0, Verdict.ABORT)
                journal, history = self.read(id)
            return journal, history, artifacts.load(id, self.backend)

        journal, history, artifact = await shield.io(read)
        verdicts = journal.verdicts
        return await Settlement(
            id=id,
            backend=self.backend,
            session=session,
            history=history,
            registry=self.registry,
            monitor=monitor,
            shield=shield,
            lock=threading.RLock(),
            cause=artifact.failure if artifact else _INTERRUPTED,
            recovering=True,
            resolve=resolve,
        ).run(
            machine.outcome(verdicts[:1]),
            landed=verdicts[1] is Verdict.COMMIT if len(verdicts) > 1 else None,
        )

    def read(self, id: str) -> tuple[Journal, History]:
        journal = self.backend.journal(id)
        history = History(records.decode_records(journal.records))
        if not machine.is_possible(journal.verdicts, history):
            raise JournalError("its decisions make no sense")
        return journal, history

    def stuck(self, claimant: Claimant, why: str) -> RecoveryRequiredError:
        """The error for a reader that a dead transaction leaves without an answer. Blocks."""
        pending, store = self._describe(claimant), self.backend.location
        in_doubt = pending.state == "in-doubt"
        recovery = pending.recovery or Recovery(
            format=artifacts.FORMAT,
            transaction_id=claimant.id,
            transaction_state="in-doubt" if in_doubt else "rollback-incomplete",
            store=store,
            command=artifacts.command(store, claimant.id),
            failure=Failure(type="Interrupted", message=why),
        )
        error = InDoubtError if in_doubt else RecoveryRequiredError
        return error(f"transaction {claimant.id} hides what is committed", recovery)

    def _describe(self, claimant: Claimant) -> Pending:
        id, paths = claimant.id, Footprint.of(claimant).paths
        if claimant.live:
            return Pending(id=id, state="active", paths=paths)
        try:
            journal, history = self.read(id)
        except JournalError as error:
            return Pending(id=id, state="damaged", paths=paths, recovery=self._refusal(id, error))
        state, recovery = (
            _STATES[machine.outcome(journal.verdicts)],
            artifacts.load(id, self.backend),
        )
        if recovery is not None and state == "interrupted":
            state = recovery.transaction_state
        changed = sorted(
            {op.path for op in history.operations if Kind.FILE in (op.before.kind, op.after.kind)}
        )
        return Pending(id=id, state=state, paths=tuple(changed) or paths, recovery=recovery)

    def _refusal(self, id: str, error: JournalError) -> Recovery:
        store = self.backend.location
        options = []
        if isinstance(error, _CopiedError):
            advice = "if you trust it, recover it explicitly"
        elif error.newer:
            advice = "upgrade saga-overlay"
        else:
            advice = "put an intact copy back, or accept the files as they are with keep-current"
            options = ["--keep-current"]
        return Recovery(
            format=artifacts.FORMAT,
            transaction_id=id,
            transaction_state="in-doubt",
            store=store,
            command=artifacts.command(store, id, *options),
            failure=Failure(
                type="JournalError", message=f"the journal of {id} is not used: {error}; {advice}"
            ),
        )


class _CopiedError(JournalError):
    """A cloned repository could carry a journal, so one from elsewhere needs the user's word."""
