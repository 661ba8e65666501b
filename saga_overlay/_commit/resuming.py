"""Lets go of a transaction that stays open, and takes one up again."""

from __future__ import annotations

import random

import anyio

from saga_overlay._commit.coordinator import Coordinator
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    JournalError,
    NotFoundError,
    RecoveryRequiredError,
    SagaError,
    TransactionClosedError,
)
from saga_overlay._model.paths import escaped
from saga_overlay._protocol import records
from saga_overlay._protocol.claims import Footprint
from saga_overlay._protocol.lifecycle import Fate
from saga_overlay._protocol.log import BranchLog
from saga_overlay._protocol.records import Detached, Resumed
from saga_overlay._recovery import journals
from saga_overlay._recovery.branch_resolver import release
from saga_overlay._runtime.interrupts import io, look
from saga_overlay.backend import Backend

_ENDINGS = {
    "committed": "has committed",
    "rolled-back": "was rolled back; start a new one",
    "expired": "expired, and was rolled back; start a new one",
}


async def detach(coordinator: Coordinator, ttl: float, work: tuple[str, str] | None) -> None:
    """Publish, and log all that the next owner needs. The caller then closes the saga."""
    saga, workspace = coordinator.lead.saga, coordinator.lead.workspace

    def log() -> None:
        reads, (digest, skipped, unchanged) = workspace.reads, workspace.overlay
        saga.anchor()
        saga.log(
            Detached(
                expires=journals.now() + int(ttl * 1e6),
                label=coordinator.label,
                undoable=coordinator.undoable,
                overlay=(digest, tuple(map(escaped, skipped)), unchanged),
                won=saga.won,
                seen=dict(reads.entries),
                listed={
                    p: sorted(files) for (p, skip), files in reads.listings.items() if not skip
                },
                work=work,
            )
        )

    # What earlier turns published is checked before the next step, and at the commit.
    await coordinator.publish(log, this_turn=True)


async def resume(coordinator: Coordinator, *, patient: bool, abort: bool) -> None:
    """Become the owner, or raise. Only if ``patient`` does it wait for another resumer.

    A caller that means to ``abort`` has no use for undoing a failed turn first.
    """
    id, recoverer, on_event = (
        coordinator.id,
        coordinator.lead.context.recoverer,
        coordinator.waiter.on_event,
    )
    began, at = anyio.current_time(), recoverer.backend.location
    while not await io(lambda: _take_up(coordinator), at=at):
        if (
            claimant := await look(lambda: journals.claimant(recoverer.backend, id), at=at)
        ) is None:
            raise await look(lambda: _ended(recoverer.backend, id), at=at)
        held = claimant.live
        if claimant.heartbeat and not patient:
            held = any(found.live for found in await recoverer.watch([claimant], on_event))
        elif not held and await recoverer.clear(
            id, waiter=coordinator.monitor, abort=abort, resuming=True
        ):
            await look(lambda: _refuse_if_stuck(recoverer.backend, id), at=at)
            continue
        # Someone who only looks at a transaction can keep it from being adopted for a moment.
        patience = coordinator.waiter.timeout if patient or not held else 0.05
        if (waited := anyio.current_time() - began) >= patience and (held or waited > 1):
            paths = Footprint.of(claimant).paths
            raise ConflictError(ConflictReason.BUSY, paths, f"{id} is held by someone else")
        await anyio.sleep(min(0.01 + waited / 4, 0.5) * random.uniform(0.5, 1))


def _take_up(coordinator: Coordinator) -> bool:
    branch, taken = coordinator.lead, False
    if (session := branch.backend.adopt(coordinator.id)) is None:
        return False
    try:
        try:
            journal, history = journals.read(branch.backend, coordinator.id)
        except JournalError:
            return False
        if journals.fate(journal, history) is not Fate.WAIT:
            return False
        _check_steps(coordinator, history)
        branch.saga.take_up(session, journal, history, Resumed(revocable=coordinator.revocable))
        taken = True
    finally:
        if not taken:
            release(session)
    rest, workspace = branch.saga.history.detachments[-1].record, branch.workspace
    coordinator.label, coordinator.undoable, workspace.overlay = (
        rest.label,
        rest.undoable,
        rest.overlay,
    )
    workspace.reads.entries |= rest.seen
    # Running this turn again would not read them again.
    workspace.reads.expected.update(rest.seen)
    workspace.reads.listings |= {(p, None): set(files) for p, files in rest.listed.items()}
    coordinator.waiter.admitted = True
    return True


def _refuse_if_stuck(backend: Backend, id: str) -> None:
    """A lead whose own files are settled stays, until its other stores are recovered too."""
    claimant = journals.claimant(backend, id)
    if claimant and (recovery := journals.describe(backend, claimant).recovery):
        raise RecoveryRequiredError(
            f"transaction {id} is not detached, and needs recovery", recovery
        )


def _check_steps(coordinator: Coordinator, history: BranchLog) -> None:
    for run in history.steps:
        step = coordinator.registry.get(run.started.name)
        if run.started.compensates and not run.compensated and not (step and step.compensate):
            raise InvalidInputError(
                f"transaction {coordinator.id} ran step {run.started.name!r}, which a rollback "
                "needs; pass it in steps= or to store.register()"
            )


def _ended(backend: Backend, id: str) -> SagaError:
    try:
        data = backend.load_ending(id)
        ending = None if data is None else records.decode_ending(data)
    except JournalError as damage:
        return TransactionClosedError(f"transaction {id} has ended, and how is not known: {damage}")
    if ending is None or ending.id != id:
        return NotFoundError(
            f"no transaction {id!r} is detached in {backend.location!r}; check the id. "
            "If it has ended, gc has removed its outcome"
        )
    error = TransactionClosedError(f"transaction {id} {_ENDINGS[ending.outcome]}")
    error.outcome = ending.outcome
    return error
