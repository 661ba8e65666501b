"""What a detached transaction leaves for its next owner, and how that one takes it up."""

from __future__ import annotations

import random

import anyio

from saga_overlay._changes.change_set import OverlayInfo
from saga_overlay._commit.branch import Branch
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
from saga_overlay._protocol.records import Detached
from saga_overlay._recovery import journals
from saga_overlay._recovery.branch_resolver import release
from saga_overlay._runtime.interrupts import io, look
from saga_overlay.backend import Backend

_ENDINGS = {
    "committed": "has committed",
    "rolled-back": "was rolled back; start a new one",
    "expired": "expired, and was rolled back; start a new one",
}


def record_of(lead: Branch, ttl: float, label: str | None, undoable: bool) -> Detached:
    """All that the next owner needs."""
    reads, (digest, skipped, unchanged) = lead.changes.reads, lead.changes.overlay
    return Detached(
        expires=journals.now() + int(ttl * 1e6),
        label=label,
        undoable=undoable,
        overlay=(digest, tuple(map(escaped, skipped)), unchanged),
        won=lead.new_claims(),
        seen=dict(reads.entries),
        listed={p: sorted(found[None]) for p, found in reads.listings.items() if None in found},
        versions=dict(reads.versions),
    )


async def resume(lead: Branch, timeout: float) -> None:
    """Become the owner, or raise. It does not wait for another resumer."""
    id, recoverer, monitor = lead.id, lead.context.recoverer, lead.base.monitor
    began, at = anyio.current_time(), recoverer.backend.location
    while not await io(lambda: _adopt(lead), at=at):
        claimant = await look(lambda: journals.claimant(recoverer.backend, id), at=at)
        if claimant is None:
            raise await look(lambda: _ended(recoverer.backend, id), at=at)
        held = claimant.live
        if claimant.heartbeat:
            held = any(found.live for found in await recoverer.watch([claimant], monitor.on_event))
        elif not held and await recoverer.clear(id, blocked=monitor, resuming=True):
            await look(lambda: _refuse_if_stuck(recoverer.backend, id), at=at)
            continue
        # Someone who only looks at a transaction can keep it from being adopted for a moment.
        patience = 0.05 if held else timeout
        if (waited := anyio.current_time() - began) >= patience and (held or waited > 1):
            paths = Footprint.of(claimant).paths
            raise ConflictError(ConflictReason.BUSY, paths, f"{id} is held by someone else")
        await anyio.sleep(min(0.01 + waited / 4, 0.5) * random.uniform(0.5, 1))


def _adopt(lead: Branch) -> bool:
    if (session := lead.backend.adopt(lead.id)) is None:
        return False
    try:
        journal, log = journals.read(lead.backend, lead.id)
        if journals.fate(journal, log) is not Fate.WAIT:
            return False
        _check_steps(lead, log)
        if not lead.resume(session, journal, log):
            return False
    except JournalError:
        return False
    finally:
        if lead.session is not session:
            release(session)
    record, reads = lead.log.detachments[-1].record, lead.changes.reads
    lead.changes.overlay = OverlayInfo(*record.overlay)
    reads.entries |= record.seen
    reads.versions |= record.versions
    # To run this turn again would not read them again, so a change to them is not retryable.
    reads.expected.update(record.seen)
    reads.listings |= {prefix: {None: set(files)} for prefix, files in record.listed.items()}
    return True


def _refuse_if_stuck(backend: Backend, id: str) -> None:
    """A lead whose own files are settled stays, until its other stores are recovered too."""
    claimant = journals.claimant(backend, id)
    if claimant and (recovery := journals.describe(backend, claimant).recovery):
        raise RecoveryRequiredError(
            f"transaction {id} is not detached, and needs recovery", recovery
        )


def _check_steps(lead: Branch, log: BranchLog) -> None:
    for run in log.steps:
        step = lead.context.recoverer.registry.get(run.started.name)
        if run.started.compensates and not run.compensated and not (step and step.compensate):
            raise InvalidInputError(
                f"transaction {lead.id} ran step {run.started.name!r}, which a rollback "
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
