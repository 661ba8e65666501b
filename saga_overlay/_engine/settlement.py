"""Ends a transaction that did not simply commit. Its owner and its recoverers all run this."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, TypeVar

import anyio

from saga_overlay._engine import artifacts, callbacks
from saga_overlay._engine.callbacks import Registry
from saga_overlay._engine.interrupts import Shield
from saga_overlay._engine.monitor import Monitor, log
from saga_overlay._model.errors import RefusedError, redact
from saga_overlay._model.paths import ancestors
from saga_overlay._model.results import Backup, Failure, Kept, Phase, Recovery, Resolve, StuckState
from saga_overlay._protocol import records
from saga_overlay._protocol.history import archive_of
from saga_overlay._protocol.machine import History, Remedy, StepRun, lookalikes, remedy
from saga_overlay._protocol.records import Batch, StepCompensated
from saga_overlay.backend import (
    Action,
    Backend,
    Kind,
    Observation,
    Operation,
    Session,
    Verdict,
    waves,
)

_T = TypeVar("_T")

#: Seconds to pause before each attempt at a compensation or a decision.
_PAUSES: Final = (0.0, 0.01, 0.1)

_NEEDS_A_PERSON: Final = {
    Remedy.CONTESTED: "was changed by someone else, and both versions are kept; "
    "recover with keep-current or restore",
    Remedy.LOST: "cannot be restored: its backup is gone, or someone else deleted the file; "
    "recover with keep-current",
}


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a transaction ended. With a ``recovery`` it has not."""

    #: ``None`` if its journal was set aside, and the files left as they were.
    committed: bool | None = False
    recovery: Recovery | None = None
    kept: Sequence[Kept] = ()
    #: Why the slots or the journal are still there, though the files are settled.
    leftover: Exception | None = None


def clean_up(id: str, session: Session, history: History, *, committed: bool) -> Outcome:
    """Delete what a settled transaction no longer needs. A failure is only a warning."""
    try:
        archive = archive_of(id, history) if committed else None
        kept = session.finish(history.operations, committed=committed, archive=archive)
    except Exception as error:
        log.warning(
            "transaction %s has ended, but its cleanup failed; the next recovery finishes it: %s",
            id,
            redact(str(error)),
        )
        return Outcome(committed=committed, leftover=error)
    for item in kept:
        log.warning("someone else's version of %r is kept at %r", item.path, item.location)
    return Outcome(committed=committed, kept=kept)


def release(session: Session) -> None:
    try:
        session.close()
    except Exception as error:
        log.warning("cannot release a transaction: %s", redact(str(error)))


@dataclass(kw_only=True)
class Settlement:
    """One attempt to settle a transaction. Each thing it does is safe to do again."""

    id: str
    backend: Backend
    session: Session
    history: History
    registry: Registry
    monitor: Monitor
    shield: Shield
    #: Held around each use of the session.
    lock: threading.RLock
    #: Why the transaction is being settled.
    cause: Failure
    recovering: bool = False
    resolve: Resolve | None = None

    def __post_init__(self) -> None:
        self._failures: list[Failure] = []
        self._unsettled: list[Operation] = []
        self._kept: list[Kept] = []
        self._blocked: set[str] = set()
        self._yielded: set[str] = set()
        #: The digests of bases that are neither restored nor kept.
        self._lost: set[str] = set()

    async def run(self, proposal: Verdict, *, landed: bool | None = None) -> Outcome:
        """Settle on ``proposal``, unless another verdict stands already.

        ``landed`` says whether the action of ``commit_with`` took effect, if that is known.
        """
        committing = proposal is not Verdict.ABORT
        try:
            verdict = proposal
            if self.history.done:
                verdict = await self._io(lambda: self._decide(0, proposal))
            if verdict is Verdict.ASK:
                committing = True
                verdict = await self._ask(landed)
        except Exception as error:
            self._failures.append(artifacts.describe(error))
            self._unsettled = self.history.operations
            return await self._give_up("in-doubt" if committing else "rollback-incomplete")
        committed = verdict is Verdict.COMMIT
        if not committed:
            await self._compensate()
        if self._failures:
            return await self._give_up("rollback-incomplete")
        outcome = await self._io(
            lambda: clean_up(self.id, self.session, self.history, committed=committed)
        )
        return Outcome(
            committed=committed, kept=[*self._kept, *outcome.kept], leftover=outcome.leftover
        )

    async def _io(self, work: Callable[[], _T]) -> _T:
        def locked() -> _T:
            with self.lock:
                return work()

        return await self.shield.io(locked)

    def _decide(self, round: int, verdict: Verdict) -> Verdict:
        for pause in _PAUSES[1:]:
            try:
                return self.session.decide(round, verdict)
            except Exception:
                time.sleep(pause)
        try:
            return self.session.decide(round, verdict)
        except RefusedError:
            if round > 0 or verdict is Verdict.ABORT:
                raise
            return self.session.decide(round, Verdict.ABORT)

    async def _ask(self, landed: bool | None) -> Verdict:
        if landed is None:
            landed = await self._has_landed(self.history.steps[-1])
        return await self._io(lambda: self._decide(1, Verdict.COMMIT if landed else Verdict.ABORT))

    async def _has_landed(self, run: StepRun) -> bool:
        name = run.started.name
        step = self.registry.get(name)
        if step is None or step.landed is None:
            raise LookupError(_unknown(name))
        context = self.registry.context(self.id, run, recovering=self.recovering)
        try:
            answer = await callbacks.call(step.landed, context, self.shield)
        except BaseException as error:
            self.shield.absorb(error)
            raise LookupError(f"step {name!r}: landed raised {error!r}") from error
        if answer is None:
            raise LookupError(f"step {name!r}: landed returned None, not true or false")
        return bool(answer)

    async def _compensate(self) -> None:
        work = list(self.history.to_undo())
        for name in sorted({item.started.name for item in work if isinstance(item, StepRun)}):
            step = self.registry.get(name)
            if step is None or step.compensate is None:
                self._failures.append(
                    Failure(type="UnknownStep", message=_unknown(name), step=name)
                )
        if self._failures:
            self._unsettled = self.history.operations
            return
        if work:
            await self._wait_for_stragglers()
        for item in work:
            if isinstance(item, Batch):
                await self._io(functools.partial(self._undo_batch, item))
            else:
                await self._undo_step(item)
        if self._lost and not self._failures:
            await self._io(self._keep_last_copies)

    async def _wait_for_stragglers(self) -> None:
        """A write that arrived after its compensation would stay. Only a recoverer may leave."""
        if not (seconds := await self._io(self.session.grace)):
            return
        self.monitor.emit(Phase.WAITING, subject=self.id)
        if self.recovering:
            self.shield.reraise()
            await anyio.sleep(seconds)
        else:
            await self.shield.thread(functools.partial(time.sleep, seconds))

    def _keep_last_copies(self) -> None:
        """If a moved file's backup is gone, the copy staged for its new name is all there is."""
        for operation in self.history.operations:
            if operation.after.sha256 in self._lost and (
                kept := self.session.resolve(operation, restore=False)
            ):
                self._kept.append(kept)

    async def _undo_step(self, run: StepRun) -> None:
        name = run.started.name
        step = self.registry.get(name)
        assert step is not None and step.compensate is not None
        self.monitor.emit(Phase.ROLLING_BACK, subject=name)
        for pause in _PAUSES:
            if pause:
                await self.shield.io(functools.partial(time.sleep, pause))
            try:
                context = self.registry.context(self.id, run, recovering=self.recovering)
                await callbacks.call(step.compensate, context, self.shield)
                break
            except BaseException as error:
                self.shield.absorb(error)
                failure = artifacts.describe(error, step=name)
        else:
            self._failures.append(failure)
            return
        record = StepCompensated(index=run.started.index)
        self.history.add(record)
        with contextlib.suppress(Exception):
            await self._io(lambda: self.session.log(records.encode(record)))

    def _undo_batch(self, batch: Batch) -> None:
        for pause in _PAUSES:
            time.sleep(pause)
            failures, unsettled, worth_retrying = self._sweep(batch)
            if not worth_retrying:
                break
        self._failures += failures
        self._unsettled += unsettled
        self._blocked.update(operation.path for operation in unsettled)

    def _sweep(self, batch: Batch) -> tuple[list[Failure], list[Operation], bool]:
        """Go through a batch once, newest first, and on past whatever fails."""
        failures: list[Failure] = []
        unsettled: list[Operation] = []
        blocked, worth_retrying = set(self._blocked), False
        tick = self.monitor.counter(Phase.ROLLING_BACK, len(batch.operations), stoppable=False)
        ticking = threading.Lock()

        def undo(operation: Operation) -> None:
            nonlocal worth_retrying
            path = operation.path
            # What was in a directory waits until the directory is back.
            if blocked and not blocked.isdisjoint(ancestors(path)):
                blocked.add(path)
            try:
                if path not in blocked and (why := self._undo(operation)):
                    failures.append(
                        Failure(type="Conflict", message=f"{path!r} {why}", target=path)
                    )
                    blocked.add(path)
            except Exception as error:
                failures.append(artifacts.describe(error, target=path))
                blocked.add(path)
                worth_retrying = True
            if path in blocked:
                unsettled.append(operation)
            with ticking:
                tick()

        for wave in waves(batch.operations[::-1]):
            self.session.overlap(undo, wave)
        try:
            self.session.flush()
        except Exception as error:
            failures.append(artifacts.describe(error))
            worth_retrying = True
        return failures, unsettled, worth_retrying

    def _undo(self, operation: Operation) -> str | None:
        """Compensate one operation, or say why only a person can."""
        if operation.path in self._yielded:
            choice = Remedy.KEEP_CURRENT
        else:
            seen = self.session.observe(operation)
            earlier = self.history.earlier(operation)
            similar = [
                self.session.observe(other) for other in lookalikes(operation, seen, earlier)
            ]
            choice = remedy(operation, seen, lookalikes=similar, resolve=self.resolve)
        if choice is Remedy.REVERT:
            self.session.revert(operation)
        elif choice in (Remedy.KEEP_CURRENT, Remedy.RESTORE):
            if kept := self.session.resolve(operation, restore=choice is Remedy.RESTORE):
                self._kept.append(kept)
            if choice is Remedy.KEEP_CURRENT:
                self._yielded.add(operation.path)
                if kept is None and operation.before.sha256 is not None:
                    self._lost.add(operation.before.sha256)
        return _NEEDS_A_PERSON.get(choice)

    async def _give_up(self, state: StuckState) -> Outcome:
        recovery = await self._io(lambda: artifacts.save(self._describe(state), self.backend))
        log.error("transaction %s needs recovery: %s", self.id, recovery.command)
        return Outcome(recovery=recovery, kept=self._kept)

    def _describe(self, state: StuckState) -> Recovery:
        store, backups = self.backend.location, dict[tuple[str, int], Backup]()
        self.session.overlap(
            lambda op: backups.update({(op.path, op.slot): self._backup(op)}),
            [op for op in self._unsettled if op.action not in (Action.MKDIR, Action.RMDIR)],
        )
        contested = any(failure.type == "Conflict" for failure in self._failures)
        return Recovery(
            format=artifacts.FORMAT,
            transaction_id=self.id,
            transaction_state=state,
            store=store,
            command=artifacts.command(store, self.id, *["--keep-current"] * contested),
            failure=self.cause,
            rollback_failures=tuple(self._failures),
            backups=tuple(backups[key] for key in sorted(backups)),
        )

    def _backup(self, operation: Operation) -> Backup:
        destination, candidate, backup = self.session.locate(operation)
        seen: Observation | None = None
        with contextlib.suppress(Exception):
            seen = self.session.observe(operation)
        return Backup(
            target=operation.path,
            destination=destination,
            candidate=candidate,
            candidate_exists=seen.staged if seen else None,
            backup=backup,
            backup_exists=seen.backup.kind is not Kind.MISSING if seen else None,
            base_sha256=operation.before.sha256,
            candidate_sha256=operation.after.sha256,
            current_sha256=seen.current.sha256 if seen else None,
            backup_sha256=seen.backup.sha256 if seen else None,
        )


def _unknown(name: str) -> str:
    return f"step {name!r} is not known here; register it, or name it with --steps MODULE:NAME"
