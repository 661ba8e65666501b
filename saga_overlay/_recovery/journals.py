"""Reads a transaction's journal, and says what it shows. Everything here blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import time

import msgspec

from saga_overlay._model.errors import InDoubtError, JournalError, RecoveryRequiredError
from saga_overlay._model.paths import is_private
from saga_overlay._model.results import Failure, Pending, PendingState, Recovery, StuckState
from saga_overlay._protocol import lifecycle, records
from saga_overlay._protocol.claims import Footprint
from saga_overlay._protocol.history import time_of
from saga_overlay._protocol.lifecycle import Fate
from saga_overlay._protocol.log import BranchLog
from saga_overlay._protocol.records import Claim
from saga_overlay._recovery import artifacts
from saga_overlay._recovery.addresses import addresses_in
from saga_overlay.backend import Backend, Claimant, Journal, Kind, Verdict

_STATES: dict[Verdict | Fate, PendingState] = {
    Verdict.COMMIT: "committed",
    Verdict.ABORT: "interrupted",
    Verdict.ASK: "in-doubt",
    Fate.WAIT: "detached",
    Fate.EXPIRE: "expired",
}


class CopiedError(JournalError):
    """A cloned repository could carry a journal, so one from elsewhere needs the user's word."""

    def __init__(self) -> None:
        super().__init__("it was copied here from somewhere else")


def now() -> int:
    """Microseconds since the epoch."""
    return time.time_ns() // 1000


def read(backend: Backend, id: str) -> tuple[Journal, BranchLog]:
    journal = backend.journal(id)
    log = BranchLog(records.decode_records(journal.records))
    if journal.unclaimed and log.operations:
        # Claims last until the files are settled, so these records arrived after the cleanup.
        verdicts = [verdict for verdict in journal.verdicts if verdict is not Verdict.ASK]
        journal, log = Journal(verdicts=verdicts), BranchLog()
    if not lifecycle.is_possible(journal.verdicts, log):
        raise JournalError("its decisions make no sense")
    return journal, log


def fate(journal: Journal, log: BranchLog) -> Fate:
    """A copy is never resumed, or two stores would go on with one transaction's steps."""
    return Fate.SETTLE if journal.copied else lifecycle.fate(journal.verdicts, log, now())


def claimant(backend: Backend, id: str) -> Claimant | None:
    return next((found for found in backend.claimants() if found.id == id), None)


def claims(backend: Backend, id: str) -> list[Claim]:
    """Empty if they cannot be read."""
    with contextlib.suppress(JournalError):
        if found := claimant(backend, id):
            return [records.decode_claim(claim) for claim in found.claims or ()]
    return []


def stores_of(backend: Backend, log: BranchLog) -> list[str]:
    """The stores that a journal knows of, the lead first, if there are several."""
    if follows := log.follows:
        # If this one has moved, nothing tells which of the locations was its own.
        known = backend.location in follows.others
        return [follows.lead, *(follows.others if known else [backend.location])]
    return [backend.location, *(j.store for j in log.joined)] if log.joined else []


def describe(backend: Backend, claimant: Claimant) -> Pending:
    id, paths = claimant.id, Footprint.of(claimant).paths
    if claimant.live:
        return Pending(id=id, state="active", paths=paths)
    try:
        journal, log = read(backend, id)
    except JournalError as error:
        return Pending(id=id, state="damaged", paths=paths, recovery=refusal(backend, id, error))
    due = fate(journal, log)
    state = _STATES.get(due) or _STATES[lifecycle.outcome(journal.verdicts)]
    recovery = None if due is Fate.WAIT else artifacts.load(id, backend)
    if recovery is not None and state == "interrupted":
        state = recovery.transaction_state
    stores = stores_of(backend, log)
    # A cloned repository could carry a journal, and the module that it names.
    steps = [] if journal.copied or state in ("committed", "detached") else addresses_in(log)
    if recovery is None and (stores or steps):
        reason = "it spans several stores" if stores else "it ran custom steps"
        undecided: StuckState = "rollback-incomplete" if state == "interrupted" else "in-doubt"
        recovery = _unsaved(backend, id, undecided, Failure(type="Interrupted", message=reason))
    if recovery is not None:
        # Made anew: the store may have moved since, and an artifact can hold any text.
        if recovery.store == backend.location and len(recovery.stores) >= len(stores):
            stores = list(recovery.stores)
        contested = artifacts.is_contested(recovery.rollback_failures)
        repair = artifacts.command(
            stores or [backend.location], id, keep_current=contested, steps=steps
        )
        recovery = dataclasses.replace(recovery, command=repair, stores=tuple(stores))
    changed = {op.path for op in log.operations if Kind.FILE in (op.before.kind, op.after.kind)}
    return Pending(
        id=id,
        state=state,
        paths=tuple(sorted(path for path in changed if not is_private(path))) or paths,
        recovery=recovery,
        expires=None if due is Fate.SETTLE else time_of(log.detachments[-1].record.expires),
    )


def stuck(backend: Backend, claimant: Claimant, why: str) -> RecoveryRequiredError:
    """The error for a reader that a dead transaction leaves without an answer."""
    claimant = msgspec.structs.replace(claimant, live=False)
    pending, failure = describe(backend, claimant), Failure(type="Interrupted", message=why)
    in_doubt = pending.state == "in-doubt"
    recovery = pending.recovery or _unsaved(
        backend, claimant.id, "in-doubt" if in_doubt else "rollback-incomplete", failure
    )
    error = InDoubtError if in_doubt else RecoveryRequiredError
    return error(f"transaction {claimant.id} hides what is committed", recovery)


def hindered(backend: Backend, pending: Pending, failure: Failure) -> Pending:
    """With the failure that kept a recovery from getting anywhere with it."""
    undone = pending.state in ("interrupted", "expired", "rollback-incomplete")
    recovery = pending.recovery or _unsaved(
        backend, pending.id, "rollback-incomplete" if undone else "in-doubt", failure
    )
    recovery = dataclasses.replace(recovery, rollback_failures=(failure,))
    return dataclasses.replace(pending, recovery=recovery)


def refusal(backend: Backend, id: str, error: JournalError) -> Recovery:
    keep_current = False
    if isinstance(error, CopiedError):
        advice = "if you trust it, recover it explicitly"
    elif error.newer:
        advice = "upgrade saga-overlay"
    else:
        advice = "put an intact copy back, or accept the files as they are with keep-current"
        keep_current = True
    message = f"the journal of {id} is not used: {error}; {advice}"
    failure = Failure(type="JournalError", message=message)
    return _unsaved(backend, id, "in-doubt", failure, keep_current=keep_current)


def _unsaved(
    backend: Backend,
    id: str,
    state: StuckState,
    failure: Failure,
    *,
    keep_current: bool = False,
) -> Recovery:
    return Recovery(
        format=artifacts.FORMAT,
        transaction_id=id,
        transaction_state=state,
        store=backend.location,
        command=artifacts.command([backend.location], id, keep_current=keep_current),
        failure=failure,
    )
