"""The one owner of a transaction. Nothing else moves it from one ``State`` to another.

The states and moves are in ``_protocol/lifecycle.py``. :meth:`Coordinator.commit` is the protocol.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

import anyio
import anyio.lowlevel

from saga_overlay._commit import recruiting, resuming
from saga_overlay._commit.branch import Branch
from saga_overlay._commit.draft_branch import DraftBranch
from saga_overlay._commit.groups import Group, Member
from saga_overlay._commit.lock_manager import Blocked, LockManager, Wanted
from saga_overlay._commit.notes import commit_of_branches, enlist, log_notes
from saga_overlay._commit.store_context import StoreContext
from saga_overlay._model.errors import (
    ConflictError,
    InDoubtError,
    RecoveryRequiredError,
    RollbackError,
    TransactionClosedError,
)
from saga_overlay._model.results import Commit, Failure, OnEvent, Phase, Recovery
from saga_overlay._model.steps import Step, StepContext
from saga_overlay._protocol import lifecycle
from saga_overlay._protocol.lifecycle import Move, State
from saga_overlay._protocol.log import StepRun
from saga_overlay._protocol.records import StepCompleted, StepStarted
from saga_overlay._recovery import artifacts, callbacks
from saga_overlay._recovery.addresses import address_of
from saga_overlay._recovery.callbacks import to_json
from saga_overlay._recovery.recoverer import Recoverer
from saga_overlay._recovery.recovering_base import RecoveringBase
from saga_overlay._recovery.resolver import Outcome, Resolver
from saga_overlay._runtime.interrupts import Shield, io_regardless
from saga_overlay._runtime.monitor import Monitor, logger
from saga_overlay.backend import Operation, Verdict

_ASKED_FOR: Final = Failure(type="None", message="the transaction was ended without an error")


def new_id() -> str:
    """Ids sort by age, which only decides who waits for whom. Safety does not rest on the clock."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"


class Coordinator:
    """The caller runs one coroutine at a time. If one fails, :meth:`resolve` must follow."""

    def __init__(
        self, context: StoreContext, wait_timeout: float, on_event: OnEvent, id: str | None = None
    ) -> None:
        self.id = id or new_id()
        self.registry = context.recoverer.registry
        self.monitor = Monitor(self.id, on_event)
        self.branches: list[Branch] = []
        self.locks = LockManager(self.id, wait_timeout, self.monitor, self.branches)
        self._recoverers: list[Recoverer] = []
        #: The store that it began in. That holds the steps and the decision.
        self.lead = self._add_branch(context)
        self.label: str | None = None
        self.undoable = False
        #: The command made it, and may trim it from the history.
        self.transient = False
        #: Set when it becomes ``COMMITTED``.
        self.result: Commit | None = None
        #: Set when it becomes ``NEEDS_RECOVERY``.
        self.unresolved: RecoveryRequiredError | None = None
        self._state = State.ACTIVE
        #: The first error that ended it.
        self._cause: BaseException | None = None
        #: The joined stores that have left their outcome to the lead.
        self._voted: list[Branch] = []
        #: That of the latest step or resolver.
        self._shield = Shield()
        #: Set while it waits to commit, if it is small enough for a group.
        self._member: Member | None = None

    @property
    def state(self) -> State:
        return self._state

    @property
    def has_ended(self) -> bool:
        return self._state in lifecycle.ENDED

    def check_active(self) -> None:
        if self._state is not State.ACTIVE:
            cause = self._cause
            why = (
                f"failed with {type(cause).__name__}"
                if cause is not None
                else "has ended, or is committing"
            )
            raise TransactionClosedError(f"transaction {self.id} {why}; start a new one") from cause

    def close(self, cause: BaseException | None = None) -> None:
        """Take no more changes. It may be called in any state."""
        if self._state is State.ACTIVE:
            self._move(Move.CLOSE)
        if self._cause is None and not self.has_ended:
            self._cause = cause

    def commit(self, wanted: Wanted) -> Blocked | None:
        """One attempt at the protocol, in a worker thread. Returns who is in the way, if anyone."""
        # 1. Claim every path that was read or is to be written.
        if blocked := self.locks.claim(wanted):
            return blocked
        for branch in self.branches:
            # 2. Prepare: validate the reads, stage the content, and journal the batch.
            batch = self._prepare(branch, everything=True)
            # 3. Publish: swap each file, and afterwards check the whole set.
            branch.publish(batch)
        self._verify(everything=True)
        # 4. Decide. This is the commit instant.
        self._decide(Move.SEND_COMMIT)
        # 5. Finish. With several stores the resolver does that, as it tells each the verdict.
        if len(self.branches) == 1:
            self.lead.finish()
        return None

    async def commit_when_free(self) -> None:
        """Commit, after waiting for whoever is in the way."""
        self.close()
        if not await self._try_in_group():
            await self._commit_alone()

    async def commit_for(self, members: Sequence[Member]) -> None:
        """Take in the changes of a group's members, and make one attempt to commit them."""
        self.close()
        self.locks.skip_the_queue()
        self.locks.is_group = True
        for member in members:
            self.lead.take_in(member)
        await self._commit_alone()

    async def _commit_alone(self) -> None:
        if self._state is State.CLOSED:  # Or else it has sent its verdict, having found no group.
            await self.locks.when_free(self._wanted(), self.commit)
        if len(self.branches) == 1:
            self.locks.release()
            self._end(Move.COMMIT)
        else:
            await self.resolve(None, Shield())

    def commit_if_free(self) -> bool:
        """For one store. It blocks, and needs no event loop. After false, :meth:`resolve` it."""
        self.close()
        if self.commit(self._wanted()):
            return False
        self._end(Move.COMMIT)
        return True

    async def publish(self) -> None:
        """Steps 1 to 3 alone. The changes are visible then, and can still be undone."""
        await self._publish_and(lambda: self._verify(everything=False), everything=False)

    async def start_step(self, step: Step, args: str) -> None:
        """Publish, and journal a step. :meth:`run_step` follows."""
        record = self._started(step, args, compensates=step.compensate is not None)

        def journal() -> None:
            self._verify(everything=not record.compensates)
            self.lead.append(record)

        await self._publish_and(journal)

    async def run_step(self, step: Step) -> Any:
        with self._running(step) as (run, context, shield):
            value = await callbacks.call(step.action, context, shield, cancellable=True)
            record = StepCompleted(index=run.started.index, result=_keep_result(run, value))
            await shield.io(lambda: self.lead.append(record), at=self.locks.at)
            return json.loads(record.result)

    async def commit_with(self, step: Step, args: str) -> Any:
        """Like a commit, but the verdict is "ask", and the step's action gives the answer."""
        self.close()
        record = self._started(step, args, compensates=False)

        def ask() -> None:
            self._verify(everything=True)
            self.lead.append(record)
            self._decide(Move.SEND_ASK)

        await self._publish_and(ask)
        with self._running(step) as (run, context, shield):
            self._move(Move.ACT)
            action = (self.registry.get(step.name) or step).action
            value = await callbacks.call(action, context, shield, cancellable=True)
            self._move(Move.LAND)
            result = json.loads(_keep_result(run, value))
        await self.resolve(None, Shield())
        return result

    async def detach(self, ttl: float) -> None:
        """Publish, log all that the next owner needs, and let go."""
        self.close()
        lead = self.lead

        def journal() -> None:
            lead.verify_this_turn()
            lead.ensure_claim()
            lead.append(resuming.record_of(lead, ttl, self.label, self.undoable))

        await self._publish_and(journal)
        self._move(Move.DETACH)
        try:
            await io_regardless(lead.detach, at=lead.backend.location)
        finally:
            self.locks.release()
            self.monitor.emit(Phase.DETACHED)

    async def resume(self) -> None:
        """Become the owner of the detached transaction that has this id."""
        await resuming.resume(self.lead, self.locks.timeout)
        record = self.lead.log.detachments[-1].record
        self.label, self.undoable = record.label, record.undoable
        self.locks.skip_the_queue()

    def join(self, context: StoreContext) -> Branch:
        branch = self._add_branch(context)
        branch.expect_duplicates()
        self.lead.expect_duplicates()
        return branch

    async def resolve(self, cause: BaseException | None, shield: Shield) -> None:
        """End the transaction from whatever state it is in, whatever interrupts that."""
        self.close(cause)
        self.monitor.stop()
        if await self._follow_group(call_off=True, shield=shield):
            return
        if self._state in (State.RESOLVING, State.CONFIRMING):
            # The task that began this was destroyed, and only the journal tells how far it got.
            await shield.io(self._let_go, at=self.locks.at)
            await shield.task(self._recover)
            outcome = Outcome(committed=self._state is State.CONFIRMING)
        else:
            outcome = await self._run_resolver(cause, shield)
        if outcome.recovery is not None:
            self._move(Move.GIVE_UP)
            self.unresolved = _unresolved(outcome.recovery)
            raise self.unresolved from cause
        if outcome.committed and isinstance(cause, Exception):
            logger.warning("transaction %s committed in spite of %s", self.id, type(cause).__name__)
        self._end(
            Move.COMMIT if outcome.committed else Move.FAIL if cause is not None else Move.ROLL_BACK
        )
        shield.reraise()

    def accept_rollback(self) -> None:
        """The user has called ``rollback()``, so an earlier failure is no news any more."""
        if self._state is State.FAILED:
            self._move(Move.ROLL_BACK)

    def abandon(self, cause: BaseException) -> None:
        """End it without its event loop, wherever that stopped: as after a crash. Blocks."""
        self.close(cause)
        self.monitor.stop()
        with self.lead.lock:  # A worker may be sending the verdict.
            self._move(Move.ABANDON)
        if self._member is not None and self._member.group is not None:
            self._member.group.abandon(cause)
        self._let_go()
        with contextlib.suppress(RuntimeError):  # Those in the queue were on that loop too.
            self.locks.release()
        anyio.run(self._recover)

    def _move(self, move: Move) -> None:
        self._state = lifecycle.after(self._state, move)

    async def _try_in_group(self) -> bool:
        """Wait for its turn, or for a group. True if that has committed it.

        If its turn comes with nobody to take along, it commits alone here.
        """
        is_plain = len(self.branches) == 1 and not (self.undoable or self.monitor.on_event)
        context = self.lead.context
        is_alone = not context.wait_queue and context.throttle.is_idle
        if is_alone or not is_plain or (member := self.lead.as_member()) is None:
            return False
        # A group would be under way before a cancellation that is due had been noticed.
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._member = member

        def form_group() -> bool:
            if self.id in context.waiting:
                members = recruiting.recruit(member, context.waiting, context.wait_queue)
                for each in members:
                    del context.waiting[each.id]
                if len(members) > 1:
                    whole = Coordinator(context, wait_timeout=0, on_event=None)
                    Group(whole, self.lead.backend.location, members)
            return member.group is not None

        context.waiting[self.id] = member
        try:
            with member.waiting:
                await self.locks.when_free({self.lead: member.footprint}, self.commit, form_group)
        except ConflictError:
            if member.group is None:  # Or else its time ran out behind one of its own group.
                raise
        finally:
            context.waiting.pop(self.id, None)
        return await self._follow_group(call_off=False)

    async def _follow_group(self, *, call_off: bool, shield: Shield | None = None) -> bool:
        """Wait for its group, if it has one. True if it has committed with that."""
        if self._member is None or (group := self._member.group) is None:
            return False
        if call_off:
            group.call_off()
        shield = shield or Shield(on_interrupt=group.call_off)
        if not group.ended.is_set():
            await shield.wait(group.ended)
        # In a cycle with the group, all would wait for the garbage collector.
        self._member.group, self._member = None, None
        self.locks.end_group(committed=group.has_committed)
        if group.unresolved is not None:
            self.locks.release()
            self._move(Move.GIVE_UP_WITH_GROUP)
            self.unresolved = group.unresolved
            raise self.unresolved
        if group.has_committed:
            self.locks.release()
            self.lead.was_committed_as(group.shares[self.id])
            self._end(Move.COMMIT_WITH_GROUP)
        if group.has_committed or not call_off:
            shield.reraise()
        return group.has_committed

    def _add_branch(self, context: StoreContext) -> Branch:
        store, peers = context.recoverer, self._recoverers
        base = RecoveringBase(self.id, store, self.monitor, self.locks.timeout, peers)
        peers.append(store)
        draft = context.draft
        branch = (
            DraftBranch(self.id, context, base, draft) if draft else Branch(self.id, context, base)
        )
        self.branches.append(branch)
        return branch

    def _wanted(self, *, everything: bool = True) -> Wanted:
        return {branch: branch.footprint(everything=everything) for branch in self.branches}

    async def _publish_and(self, then: Callable[[], None], *, everything: bool = True) -> None:
        """``then`` runs in the same thread hop. ``everything`` validates the older reads too."""
        # Until something is logged, the claims for those may have been withdrawn.
        everything |= not any(branch.log.logged for branch in self.branches)

        def attempt(wanted: Wanted) -> Blocked | None:
            if blocked := self.locks.claim(wanted):
                return blocked
            for branch in self.branches:
                branch.publish(self._prepare(branch, everything=everything))
            then()
            return None

        await self.locks.when_free(self._wanted(everything=everything), attempt)

    def _prepare(self, branch: Branch, *, everything: bool) -> list[Operation]:
        if branch is not self.lead and branch.has_staged and branch.log.follows is None:
            enlist(self.branches, branch)
        return branch.prepare(after_steps=len(self.lead.log.steps), everything=everything)

    def _verify(self, *, everything: bool) -> None:
        for branch in self.branches:
            branch.verify(everything=everything)

    def _decide(self, move: Move) -> None:
        """Each joined store first leaves its outcome to the lead, whose verdict then ends it."""
        if self.undoable:
            log_notes(self.branches, self.label, transient=self.transient)
        for branch in self.branches:
            if branch.log.follows is not None:
                with branch.lock:
                    self.monitor.check()
                    self._voted.append(branch)
                    branch.decide(Verdict.ASK)
        # The state moves first, since a verdict whose write fails may stand all the same.
        with self.lead.lock:
            self.monitor.check()
            self._move(move)
            self.lead.decide(lifecycle.proposal(self._state))

    def _started(self, step: Step, args: str, *, compensates: bool) -> StepStarted:
        index, address = len(self.lead.log.steps), address_of(step)
        return StepStarted(
            index=index, name=step.name, args=args, address=address, compensates=compensates
        )

    @contextlib.contextmanager
    def _running(self, step: Step) -> Iterator[tuple[StepRun, StepContext, Shield]]:
        run = self.lead.log.steps[-1]
        context = self.registry.context(self.id, run, recovering=False)
        self.monitor.emit(Phase.STEP, subject=step.name)
        shield = self._shield = Shield()
        try:
            yield run, context, shield
        finally:
            shield.reraise()

    async def _run_resolver(self, cause: BaseException | None, shield: Shield) -> Outcome:
        branches, at, outcome = self.branches, self.locks.at, Outcome()
        self._shield = self.monitor.shield = shield

        def close() -> None:
            for branch in branches:
                branch.close(committed=bool(outcome.committed))

        try:
            # One that has only read need not queue for a thread with those that wait for a server.
            in_store = any(branch.session for branch in branches)
            await shield.io(lambda: list(map(Branch.halt, branches)), at=at if in_store else "")
            state, lead_decides = self._state, self.lead.session is not None
            self._move(Move.RESOLVE)
            if any(branch.session for branch in branches):
                try:
                    outcome = await self._resolver(state, cause, shield).run()
                finally:
                    await shield.io(close, at=at)
        finally:
            self.locks.release()
        if not lead_decides:
            return dataclasses.replace(outcome, committed=state is State.COMMITTING)
        return outcome

    def _resolver(self, state: State, cause: BaseException | None, shield: Shield) -> Resolver:
        others = [
            branch.resolver(State.AWAITING_ANSWER if branch in self._voted else State.CLOSED)
            for branch in self.branches[1:]
        ]
        return Resolver(
            id=self.id,
            lead=self.lead.resolver(state),
            followers=[branch for branch in others if branch is not None],
            stores=[branch.backend.location for branch in self.branches] if others else (),
            registry=self.registry,
            monitor=self.monitor,
            shield=shield,
            cause=_ASKED_FOR if cause is None else artifacts.describe(cause),
        )

    def _let_go(self) -> None:
        self._shield.join()
        for branch in self.branches:
            branch.halt()
            branch.close()

    async def _recover(self) -> None:
        for store in self._recoverers:
            await store.clear(self.id, [peer for peer in self._recoverers if peer is not store])

    def _end(self, move: Move) -> None:
        self._move(move)
        if self._state is State.COMMITTED:
            self.result = commit_of_branches(self.branches, self.label)
        self.monitor.emit(Phase.COMMITTED if self.result else Phase.ROLLED_BACK, commit=self.result)


def _keep_result(run: StepRun, value: object) -> str:
    """A compensation learns that the action returned, even if its result is no JSON."""
    run.result = "null"
    run.result = to_json(value, f"the result of step {run.started.name!r}")
    return run.result


def _unresolved(recovery: Recovery) -> RecoveryRequiredError:
    id = recovery.transaction_id
    if recovery.transaction_state == "in-doubt":
        return InDoubtError(f"transaction {id} may or may not have committed", recovery)
    return RollbackError(f"transaction {id} is not fully rolled back", recovery)
