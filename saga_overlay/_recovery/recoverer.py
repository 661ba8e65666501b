"""Finds transactions whose owner is gone, and settles them."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Final

import anyio

from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    NotFoundError,
    RecoveryRequiredError,
    SagaError,
    StorageError,
)
from saga_overlay._model.results import (
    Kept,
    OnEvent,
    Pending,
    Phase,
    RecoveryReport,
    Resolve,
)
from saga_overlay._protocol.claims import Footprint, Rival, members_of
from saga_overlay._recovery import artifacts, journals
from saga_overlay._recovery.adoption import Adoption, OpenStore
from saga_overlay._recovery.callbacks import Registry
from saga_overlay._recovery.resolver import Outcome
from saga_overlay._recovery.rivals import (
    Paths,
    all_rivals_next_door,
    is_live,
    rivals_at_home,
    rivals_next_door,
    visit,
)
from saga_overlay._runtime.interrupts import as_saga_error, io, look
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Claimant, Neighbour, PrivateStateError

#: Seconds to pause before each attempt to adopt a transaction.
_PAUSES: Final = (0.0, 0.005, 0.05, 0.25, 1.0)


class Recoverer(OpenStore):
    @classmethod
    @contextlib.asynccontextmanager
    async def of(cls, neighbour: Neighbour, *, writing: bool) -> AsyncIterator[Recoverer]:
        """The steps of a neighbour's transactions are not known here."""
        async with visit(neighbour, writing=writing) as backend:
            yield cls(backend, Registry())

    async def pending(self, on_event: OnEvent = None) -> list[Pending]:
        """Those of neighbours count, if they have any of this store's files. Changes nothing."""
        found = await self._describe(
            await look(self.backend.claimants, at=self.backend.location), on_event
        )
        for neighbour, claimants in (
            await look(lambda: all_rivals_next_door(self.backend), at=self.backend.location)
        ).items():
            ours = Paths(neighbour, self.backend.fold).ours
            async with self.of(neighbour, writing=False) as other:
                for pending in await other._describe(claimants, on_event):
                    paths = {path for path in map(ours, pending.paths) if path is not None}
                    found.append(dataclasses.replace(pending, paths=tuple(sorted(paths))))
        return sorted(found, key=lambda pending: pending.id)

    async def refuse_if_crashed(self, wanted: Footprint) -> None:
        """For a reader that may not recover, and must not take what a crash left for committed."""
        backend = self.backend

        def possibly_dead() -> list[Rival]:
            rivals = rivals_next_door(backend, backend.neighbours(wanted.directories - {""}))
            with contextlib.suppress(PrivateStateError):
                rivals += rivals_at_home(backend, backend.claimants())
            folded = wanted.renamed(backend.fold)
            return [r for r in rivals if not is_live(r.claimant) and folded.contested(r.footprint)]

        for claimant, _, neighbour in await look(possibly_dead, at=self.backend.location):
            home = self.of(neighbour, writing=False) if neighbour else contextlib.nullcontext(self)
            async with home as store:
                for pending in await store._describe([claimant], None):
                    if pending.state not in ("active", "detached", "committed"):
                        why = "it has left some of these files half changed"
                        raise await io(
                            functools.partial(journals.stuck, store.backend, claimant, why)
                        )

    async def _describe(self, claimants: Sequence[Claimant], on_event: OnEvent) -> list[Pending]:
        claimants = await self.watch(claimants, on_event)
        return await look(
            lambda: [journals.describe(self.backend, found) for found in claimants],
            at=self.backend.location,
        )

    async def watch(self, claimants: Sequence[Claimant], on_event: OnEvent) -> list[Claimant]:
        """Those that have not ended, once each has renewed its lease or let it run out."""
        known = [claimant for claimant in claimants if claimant.heartbeat is None]
        heartbeats = {
            claimant.id: claimant.heartbeat for claimant in claimants if claimant.heartbeat
        }
        for id in heartbeats:
            Monitor(id, on_event).emit(Phase.WAITING, subject=id)
        began = anyio.current_time()
        while heartbeats:
            await anyio.sleep(min(0.05 + (anyio.current_time() - began) / 2, 0.25))
            still = [
                c
                for c in await look(self.backend.claimants, at=self.backend.location)
                if c.id in heartbeats
            ]
            known += [c for c in still if c.heartbeat != heartbeats[c.id]]
            heartbeats = {
                c.id: c.heartbeat for c in still if c.heartbeat and c.heartbeat == heartbeats[c.id]
            }
        return known

    async def recover(
        self,
        id: str | None,
        resolve: Resolve | None,
        on_event: OnEvent,
        others: Sequence[Recoverer] = (),
    ) -> RecoveryReport:
        """Settle one dead transaction, or all of them, here and in the other stores.

        What cannot be settled does not keep the rest from it, and is raised at the end.
        """
        stores = [self, *{s.backend: s for s in others if s.backend is not self.backend}.values()]
        found, outages = {store: list[Claimant]() for store in stores}, list[SagaError]()
        async with contextlib.AsyncExitStack() as visits:
            # Listed before any is watched, so that the leases of all stores run out together.
            for store in stores:
                try:
                    claimants = await look(store.backend.claimants, at=store.backend.location)
                    found[store] = [c for c in claimants if id is None or _goes_by(c, id)]
                    beside = await store._next_door(id, visits)
                    known = {other.backend.location for other in found}
                    found |= {n: c for n, c in beside.items() if n.backend.location not in known}
                except SagaError as error:
                    outages.append(error)
            if id is not None and not outages and not any(found.values()):
                raise NotFoundError(f"no transaction {id!r} is pending; it may be settled already")
            report = await _settle(found, id, resolve, on_event)
        if report.unresolved:
            raise _incomplete(report)
        if outages:
            raise outages[0]
        return report

    async def _next_door(
        self, id: str | None, visits: contextlib.AsyncExitStack
    ) -> dict[Recoverer, list[Claimant]]:
        """The neighbours that may have left some of this store's files half changed."""
        found = {}
        for neighbour, claimants in (
            await look(lambda: all_rivals_next_door(self.backend), at=self.backend.location)
        ).items():
            if due := [c for c in claimants if (_goes_by(c, id) if id else not is_live(c))]:
                found[await visits.enter_async_context(self.of(neighbour, writing=True))] = due
        return found

    async def clear(
        self,
        id: str,
        peers: Sequence[Recoverer] = (),
        blocked: Monitor | None = None,
        *,
        resuming: bool = False,
    ) -> bool:
        """Settle a dead transaction that is in another's way.

        False if someone else is at it, or if it is detached. ``blocked`` is the monitor of the
        transaction that ran into it. Unless ``resuming``, that one needs only the files, so a
        failed cleanup does not stop it.
        """
        adoption = functools.partial(Adoption, id=id, home=self, peers=peers, monitor=Monitor(id))
        if (outcome := await adoption(blocked=blocked).run()) is None:
            return False
        if outcome.untidy and blocked is not None and not resuming:
            claimant = await look(
                lambda: journals.claimant(self.backend, id), at=self.backend.location
            )
            if claimant is None or not Footprint.of(claimant):
                return True
            # Adopted afresh, because only the storage knows how far the cleanup got.
            if (outcome := await adoption(tidying=False).run()) is None:
                return False
        if outcome.recovery is not None and self.backend not in outcome.freed:
            raise RecoveryRequiredError(
                f"transaction {id} holds these files, and needs recovery", outcome.recovery
            )
        if outcome.leftover is not None:
            raise as_saga_error(outcome.leftover)
        return True

    def _left(self, claimant: Claimant, outcome: Outcome) -> Pending:
        try:
            pending = journals.describe(self.backend, claimant)
        except Exception:
            pending = Pending(id=claimant.id, state="in-doubt", paths=Footprint.of(claimant).paths)
        if outcome.recovery is not None:
            return dataclasses.replace(pending, recovery=outcome.recovery)
        assert outcome.leftover is not None
        return journals.hindered(self.backend, pending, artifacts.describe(outcome.leftover))

    def _refuse_if_open(self, claimant: Claimant) -> None:
        pending = journals.describe(self.backend, claimant)
        if pending.state == "active":
            raise ConflictError(
                ConflictReason.BUSY, pending.paths, f"{pending.id} is still running"
            )
        if pending.state == "detached":
            detail = f"{pending.id} is detached; resume it, or roll it back with restore"
            raise ConflictError(ConflictReason.BUSY, pending.paths, detail)


async def _settle(
    found: dict[Recoverer, list[Claimant]],
    id: str | None,
    resolve: Resolve | None,
    on_event: OnEvent,
) -> RecoveryReport:
    dead: list[tuple[Claimant, Recoverer]] = []
    for store, claimants in found.items():
        watched = await store.watch(claimants, on_event)
        for claimant in sorted(watched, key=lambda claimant: claimant.id, reverse=True):
            if id is not None and (claimant.live or resolve != "restore"):
                await look(
                    functools.partial(store._refuse_if_open, claimant), at=store.backend.location
                )
            detached = id is None and claimant.detached_until > journals.now()
            if not (claimant.live or detached):
                dead.append((claimant, store))
    settled, swept = dict[str, bool](), dict[str, None]()
    unresolved: dict[str, Pending] = {}
    kept = list[Kept]()
    for claimant, store in dead:
        if claimant.id in unresolved:
            continue
        adoption = functools.partial(
            Adoption,
            id=claimant.id,
            home=store,
            peers=[peer for peer in found if peer is not store],
            monitor=Monitor(claimant.id, on_event),
            explicit=True,
            named=id is not None,
            resolve=resolve,
        )
        if (outcome := await _insist(adoption)) is None:
            continue
        kept += outcome.kept
        if outcome.recovery is not None or _is_unfinished(outcome):
            left = functools.partial(store._left, claimant, outcome)
            unresolved[claimant.id] = await io(left, at=store.backend.location)
        elif outcome.swept:
            swept[claimant.id] = None
        elif outcome.committed is not None:
            # After a group's rollback, a member that still lives goes on alone.
            members = [m for m in members_of(claimant) if outcome.committed or m == id]
            settled |= dict.fromkeys([claimant.id, *members], outcome.committed)
    done = [id for id in settled if id not in unresolved]
    return RecoveryReport(
        committed=tuple(id for id in done if settled[id]),
        rolled_back=tuple(id for id in done if not settled[id]),
        unresolved=tuple(unresolved.values()),
        kept=tuple(kept),
        swept=tuple(id for id in swept if id not in settled and id not in unresolved),
    )


def _goes_by(claimant: Claimant, id: str) -> bool:
    return id == claimant.id or id in members_of(claimant)


async def _insist(adoption: Callable[[], Adoption]) -> Outcome | None:
    """Someone who only looks at a transaction can keep it from being adopted for a moment."""
    try:
        for pause in _PAUSES:
            await anyio.sleep(pause)
            attempt = adoption()
            if (outcome := await attempt.run()) or not await look(
                attempt.is_due, at=attempt.home.backend.location
            ):
                return outcome
    except SagaError as error:
        return Outcome(committed=None, leftover=error)
    busy = StorageError("nobody is settling it, and yet it could not be adopted; recover again")
    return Outcome(committed=None, leftover=busy)


def _is_unfinished(outcome: Outcome) -> bool:
    """A cleanup that only waits for room has been warned of. A full disk must not stop a start."""
    cause = outcome.leftover and (outcome.leftover.__cause__ or outcome.leftover)
    full = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)
    return cause is not None and not (full and outcome.untidy)


def _incomplete(report: RecoveryReport) -> RecoveryRequiredError:
    first, *rest = report.unresolved
    assert first.recovery is not None
    summary = f"transaction {first.id} could not be settled"
    if rest:
        summary += f", nor could {len(rest):,} more, which the error's report lists"
    error = RecoveryRequiredError(summary, first.recovery)
    error.report = report
    return error
