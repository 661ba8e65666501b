"""Ends a transaction that did not simply commit. Its owner and its recoverers all run this.

The lead, which is the only store of most transactions, holds the decision. A joined store that has
voted ``ask`` has the lead answer, just as the lead has the step of ``commit_with`` answer.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import anyio

from saga_overlay._model.results import Failure, Kept, Phase, Recovery
from saga_overlay._protocol.log import StepRun
from saga_overlay._protocol.records import Batch, Resumed, StepCompensated
from saga_overlay._recovery import artifacts, branch_resolver, callbacks
from saga_overlay._recovery.addresses import addresses_in
from saga_overlay._recovery.branch_resolver import BranchResolver
from saga_overlay._recovery.callbacks import Registry
from saga_overlay._runtime.interrupts import Shield
from saga_overlay._runtime.monitor import Monitor, logger
from saga_overlay.backend import Backend, Verdict

_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a transaction ended. With a ``recovery`` it has not, in one store at least."""

    #: ``None`` if it is not known here.
    committed: bool | None = False
    #: It had no journal, so there was only litter to remove.
    swept: bool = False
    recovery: Recovery | None = None
    #: With a ``recovery``: the stores whose files are settled all the same.
    freed: Sequence[Backend] = ()
    kept: Sequence[Kept] = ()
    #: Why it is still there, though it needs no person.
    leftover: Exception | None = None
    #: In one store at least the files are settled, and only the cleanup failed.
    untidy: bool = False


@dataclass(kw_only=True)
class Resolver:
    """One attempt to settle a transaction. Each thing it does is safe to do again."""

    id: str
    lead: BranchResolver | None
    followers: Sequence[BranchResolver] = ()
    #: Why each of its other stores is not at hand.
    absent: Sequence[Failure] = ()
    #: Where all of its stores are, if it has several.
    stores: Sequence[str] = ()
    registry: Registry
    monitor: Monitor
    shield: Shield
    #: Why the transaction is being settled.
    cause: Failure
    recovering: bool = False
    #: If not, it only frees the files, and leaves the cleanup to a later recovery.
    tidying: bool = True

    def __post_init__(self) -> None:
        self._branches = [*filter(None, [self.lead]), *self.followers]

    async def run(self) -> Outcome:
        lead = self.lead
        if lead is not None:
            await self._decide(lead, lambda: self._has_landed(lead.log.steps[-1]))
        for follower in self.followers:
            await self._decide(follower, self._has_lead_committed)
        await self._compensate(
            [branch for branch in self._branches if branch.verdict is Verdict.ABORT]
        )
        for follower in self.followers:
            if follower.settled:
                await self._io(follower, follower.clean_up if self.tidying else follower.free)
        if lead is not None and lead.settled:
            asked = self.absent or any(not f.settled or f.leftover for f in self.followers)
            await self._io(lead, lead.clean_up if self.tidying and not asked else lead.free)
        return await self._report()

    async def _io(self, branch: BranchResolver, work: Callable[[], _T]) -> _T:
        def locked() -> _T:
            with branch.lock:
                return work()

        return await self.shield.io(locked, at=branch.backend.location)

    async def _decide(self, branch: BranchResolver, ask: Callable[[], Awaitable[bool]]) -> None:
        try:
            if branch.log.logged:
                branch.proposal = await self._io(branch, lambda: branch.decide(0, branch.proposal))
            verdict = branch.proposal
            if verdict is Verdict.ASK:
                landed = await ask() if branch.landed is None else branch.landed
                answer = Verdict.COMMIT if landed else Verdict.ABORT
                verdict = await self._io(branch, lambda: branch.decide(1, answer))
            if verdict is Verdict.ABORT and branch.log.resumable:
                # Half rolled back, it must not be taken for one that is only detached.
                await self._io(branch, lambda: branch.append(Resumed()))
            branch.verdict = verdict
        except Exception as error:
            branch.fail(artifacts.describe(error))

    async def _has_lead_committed(self) -> bool:
        if self.lead is None or self.lead.verdict is None:
            raise LookupError(f"the decision is kept in {self.stores[0]!r}, and is not known here")
        return self.lead.verdict is Verdict.COMMIT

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

    async def _compensate(self, aborted: Sequence[BranchResolver]) -> None:
        ranked = [(branch, *each) for branch in aborted for each in branch.log.to_undo()]
        ranked.sort(key=lambda each: each[1])
        names = {item.started.name for _, _, item in ranked if isinstance(item, StepRun)}
        if unknown := [n for n in names if not getattr(self.registry.get(n), "compensate", None)]:
            for branch in aborted:
                for name in sorted(unknown):
                    branch.fail(Failure(type="UnknownStep", message=_unknown(name), step=name))
            return
        # Also with nothing to undo: a first record that arrived later would outlive the claims.
        for branch in aborted:
            await self._wait_for_late_writes(branch)
        for branch, _, item in reversed(ranked):
            if isinstance(item, Batch):
                await self._io(branch, functools.partial(branch.undo_batch, item, self.monitor))
            else:
                await self._undo_step(branch, item)

    async def _wait_for_late_writes(self, branch: BranchResolver) -> None:
        """A write that arrived after its compensation would stay.

        Only a recoverer can be interrupted during the wait.
        """
        if not (seconds := await self._io(branch, branch.session.grace)):
            return
        self.monitor.emit(Phase.WAITING, subject=self.id)
        if self.recovering:
            self.shield.reraise()
            await anyio.sleep(seconds)
        else:
            await self.shield.thread(functools.partial(time.sleep, seconds))

    async def _undo_step(self, branch: BranchResolver, run: StepRun) -> None:
        name = run.started.name
        step = self.registry.get(name)
        assert step is not None and step.compensate is not None
        self.monitor.emit(Phase.ROLLING_BACK, subject=name)
        for pause in branch_resolver.PAUSES:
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
            branch.failures.append(failure)
            return
        record = StepCompensated(index=run.started.index)
        branch.log.add(record)
        with contextlib.suppress(Exception):
            await self._io(branch, lambda: branch.append(record))

    async def _report(self) -> Outcome:
        first, kept = self._branches[0], [item for branch in self._branches for item in branch.kept]
        committed = first.verdict is Verdict.COMMIT
        leftover = next((branch.leftover for branch in self._branches if branch.leftover), None)
        stuck = [branch for branch in self._branches if not branch.settled]
        if not (stuck or self.absent):
            # Without a journal it changed nothing, or else had ended, and then perhaps committed.
            known = committed or any(branch.log.logged for branch in self._branches)
            return Outcome(
                committed=committed if known else None,
                swept=not known,
                kept=kept,
                leftover=leftover,
                untidy=leftover is not None,
            )
        failures = [*dict.fromkeys(f for branch in stuck for f in branch.failures), *self.absent]
        if committed and not self.recovering:
            branch_resolver.warn_of_leftovers(self.id, failures[0].message)
            return Outcome(committed=True, kept=kept)
        aborted = (first.verdict or first.proposal) is Verdict.ABORT
        lead = None if committed else self.lead
        steps = addresses_in(lead.log) if lead and not lead.copied else []
        backend = (stuck or self._branches)[0].backend
        recovery = Recovery(
            format=artifacts.FORMAT,
            transaction_id=self.id,
            transaction_state="rollback-incomplete" if aborted else "in-doubt",
            store=backend.location,
            command=artifacts.command(
                self.stores or [backend.location],
                self.id,
                keep_current=artifacts.is_contested(failures),
                steps=steps,
            ),
            failure=self.cause,
            rollback_failures=tuple(failures),
            backups=tuple([b for branch in stuck for b in await self._io(branch, branch.backups)]),
            stores=tuple(self.stores),
        )
        recovery = await self.shield.io(
            functools.partial(artifacts.save, recovery, backend), at=backend.location
        )
        logger.error("transaction %s needs recovery: %s", self.id, recovery.command)
        return Outcome(
            committed=committed,
            recovery=recovery,
            freed=[
                branch.backend
                for branch in self._branches
                if branch.settled and not branch.leftover
            ],
            kept=kept,
            untidy=leftover is not None,
        )


def _unknown(name: str) -> str:
    return f"step {name!r} is not known here; register it, or name it with --steps MODULE:NAME"
