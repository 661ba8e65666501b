"""Adopts one transaction that nobody holds, in each of its stores, and does what is due to it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from saga_overlay._model.errors import JournalError
from saga_overlay._model.results import Failure, Phase, Resolve
from saga_overlay._protocol import lifecycle, records
from saga_overlay._protocol.lifecycle import Fate
from saga_overlay._protocol.log import BranchLog
from saga_overlay._protocol.records import Resumed
from saga_overlay._recovery import artifacts, journals
from saga_overlay._recovery.branch_resolver import BranchResolver, release
from saga_overlay._recovery.callbacks import Registry
from saga_overlay._recovery.resolver import Outcome, Resolver
from saga_overlay._runtime.interrupts import Shield
from saga_overlay._runtime.monitor import Monitor, logger
from saga_overlay.backend import Backend, Journal, Session, Verdict

_INTERRUPTED: Final = Failure(
    type="Interrupted", message="its process ended before it had finished"
)
_EXPIRED: Final = Failure(type="Expired", message="it was detached, and not resumed in time")


@dataclass(frozen=True)
class OpenStore:
    """A store that the user has opened, and the steps that it knows."""

    backend: Backend
    registry: Registry


class _HeldError(Exception):
    """Someone else has it, in one of its stores."""


@dataclass(kw_only=True)
class Adoption:
    id: str
    home: OpenStore
    #: The other stores that the user has opened. A location that a journal names is never opened.
    peers: Sequence[OpenStore] = ()
    monitor: Monitor
    #: The monitor of the transaction that ran into this one.
    blocked: Monitor | None = None
    #: The user asked for a recovery, and with ``named`` for this very one.
    explicit: bool = False
    named: bool = False
    resolve: Resolve | None = None
    #: If false, it only frees the files, and leaves the cleanup to a later recovery.
    tidying: bool = True

    def __post_init__(self) -> None:
        self._shield, self._at = Shield(), self.home.backend.location
        self._sessions: list[Session] = []
        self._registry = self.home.registry
        self._cause = _INTERRUPTED
        #: Only a person who names the transaction can overrule the protocol.
        self._order = self.resolve if self.named else None

    async def run(self) -> Outcome | None:
        """``None`` if it is gone, held by someone else, or detached."""
        shield, backend = self._shield, self.home.backend
        try:
            try:
                outcome = await self._run()
            except JournalError as error:
                if self._sessions and self._order == "keep-current" and not error.newer:
                    kept = await shield.io(self._sessions[0].set_aside, at=self._at)
                    outcome = Outcome(committed=None, kept=[kept])
                else:
                    refusal = journals.refusal(backend, self.id, error)
                    saved = await shield.io(lambda: artifacts.save(refusal, None))
                    outcome = Outcome(recovery=saved)
            finally:
                if self._sessions:
                    await shield.io(lambda: list(map(release, self._sessions)), at=self._at)
            if outcome is not None and outcome.recovery is None:
                await shield.io(lambda: artifacts.forget(self.id))
                logger.info("recovered transaction %s; committed: %s", self.id, outcome.committed)
            return outcome
        finally:
            shield.reraise()

    def is_due(self) -> bool:
        """Whether it is still there, with nobody to see to it. Blocks."""
        found = journals.claimant(self.home.backend, self.id)
        return found is not None and not found.live and not self._is_spoken_for()

    async def _run(self) -> Outcome | None:
        if (session := await self._shield.io(self._adopt_at_home, at=self._at)) is None:
            return None
        if self.blocked is not None:
            self.blocked.emit(Phase.RECOVERING, subject=self.id)
        if (resolver := await self._shield.io(lambda: self._gather(session), at=self._at)) is None:
            return None
        return await resolver.run()

    def _adopt_at_home(self) -> Session | None:
        """Check first, since even a brief adoption would block whoever is entitled to it."""
        return None if self._is_spoken_for() else self._adopt(self.home.backend)

    def _is_spoken_for(self) -> bool:
        """Whether it is detached, or held in another of its stores."""
        with contextlib.suppress(JournalError):
            if self._fate(*journals.read(self.home.backend, self.id)) is Fate.WAIT:
                return True
        for peer in self.peers:
            with contextlib.suppress(Exception):  # It is reported if it turns out to matter.
                if (found := journals.claimant(peer.backend, self.id)) and found.live:
                    return True
        return False

    def _adopt(self, backend: Backend) -> Session | None:
        if session := backend.adopt(self.id):
            self._sessions.append(session)
        return session

    def _fate(self, journal: Journal, log: BranchLog) -> Fate:
        due = journals.fate(journal, log)
        overruled = self._order == "restore"
        return Fate.SETTLE if overruled and due is not Fate.EXPIRE else due

    def _read(self, backend: Backend) -> tuple[Journal, BranchLog]:
        journal, log = journals.read(backend, self.id)
        if journal.copied and not self.explicit:
            raise journals.CopiedError
        return journal, log

    def _branch(self, backend: Backend, session: Session) -> BranchResolver:
        journal, log = self._read(backend)
        if self._fate(journal, log) is Fate.WAIT:
            raise _HeldError
        if self._fate(journal, log) is Fate.EXPIRE:
            session.log(records.encode(Resumed(expired=True)))
            self._cause = _EXPIRED
        if not journal.verdicts:
            # An owner that only seemed dead may have logged more until this verdict stood.
            session.decide(0, Verdict.ABORT)
            journal, log = self._read(backend)
        if artifact := artifacts.load(self.id, backend):
            self._cause = artifact.failure
        return BranchResolver(
            id=self.id,
            backend=backend,
            session=session,
            log=log,
            state=lifecycle.state_of(journal.verdicts),
            resolve=self.resolve,
            copied=journal.copied,
        )

    def _gather(self, session: Session) -> Resolver | None:
        with contextlib.suppress(_HeldError):
            own = self._branch(self.home.backend, session)
            return self._resolver(own) if own.log.place is None else self._assemble(own)
        return None

    def _assemble(self, own: BranchResolver) -> Resolver:
        """A store is known by its journal, wherever it has moved, or by location and store id."""
        found, errors = list[tuple[OpenStore, Journal, BranchLog]](), dict[str, Exception]()
        members = {own.log.place: own}
        for peer in self.peers:
            with _noting(errors, peer.backend):
                journal, log = self._read(peer.backend)
                # A record that arrived after its transaction was swept away is only litter.
                swept = log.logged and not journals.claimant(peer.backend, self.id)
                found.append((peer, journal, BranchLog() if swept else log))
        # The original goes before a copy of it.
        for peer, _, log in sorted(found, key=lambda each: each[1].copied):
            with _noting(errors, peer.backend):
                wanted = log.place is not None and log.place not in members
                if wanted and (branch := self._adopt_peer(peer.backend)):
                    members[log.place] = branch
                    if log.place == 0 and _knows_steps(peer, log):
                        self._registry = peer.registry
        blank = {peer.backend: journal for peer, journal, log in found if log.place is None}
        if (lead := members.pop(0, None)) is None:
            return self._without_lead(list(members.values()), blank, errors)
        lead.freed = any(claim.drops == 0 for claim in journals.claims(lead.backend, self.id))
        stores, absent = [lead.backend.location], []
        for place, joined in enumerate(lead.log.joined, 1):
            stores.append(members[place].backend.location if place in members else joined.store)
            seen = place in members
            for backend in [b for b in blank if b.location == joined.store]:
                with _noting(errors, backend):
                    if not seen and joined.store_id in backend.store_ids(create=False):
                        if branch := self._adopt_peer(backend):
                            members[place] = branch
                        del blank[backend]
                        seen = True
            # A person can give up the other stores of a lead whose own files are settled.
            dismissed = lead.freed and self._order == "keep-current" and joined.store not in errors
            if not (seen or dismissed):
                absent.append(_absence(joined.store, errors, blank))
        return self._resolver(lead, list(members.values()), absent, stores)

    def _without_lead(
        self,
        followers: list[BranchResolver],
        blank: dict[Backend, Journal],
        errors: dict[str, Exception],
    ) -> Resolver:
        """A follower that never voted has aborted. One that has voted needs the lead's verdict."""
        follows = followers[0].log.follows
        assert follows is not None
        known = (journals.stores_of(branch.backend, branch.log) for branch in followers)
        stores = list(dict.fromkeys(store for some in known for store in some))
        journal = next(
            (j for backend, j in blank.items() if backend.location == follows.lead), None
        )
        asking = [f for f in followers if f.proposal is Verdict.ASK and f.landed is None]
        if journal is not None and (journal.verdicts or self._order):
            said = lifecycle.outcome(journal.verdicts) is Verdict.COMMIT
            for branch in asking:
                branch.landed = said if journal.verdicts else self._order == "keep-current"
            asking = []
        absence = _absence(follows.lead, errors, ())
        if journal is not None:
            message = (
                f"{follows.lead!r} has no decision; if that is the right store, "
                "commit with keep-current or roll back with restore"
            )
            absence = Failure(type="MissingDecision", message=message)
        return self._resolver(None, followers, [absence] if asking else [], stores)

    def _adopt_peer(self, backend: Backend) -> BranchResolver | None:
        if session := self._adopt(backend):
            return self._branch(backend, session)
        if journals.claimant(backend, self.id):
            raise _HeldError
        return None

    def _resolver(
        self,
        lead: BranchResolver | None,
        followers: Sequence[BranchResolver] = (),
        absent: Sequence[Failure] = (),
        stores: Sequence[str] = (),
    ) -> Resolver:
        return Resolver(
            id=self.id,
            lead=lead,
            followers=followers,
            absent=absent,
            stores=stores,
            registry=self._registry,
            monitor=self.monitor,
            shield=self._shield,
            cause=self._cause,
            recovering=True,
            tidying=self.tidying,
        )


def _knows_steps(store: OpenStore, log: BranchLog) -> bool:
    return all(store.registry.get(run.started.name) for run in log.steps)


@contextlib.contextmanager
def _noting(errors: dict[str, Exception], backend: Backend) -> Iterator[None]:
    """A store that fails is one that is not at hand."""
    try:
        yield
    except _HeldError:
        raise
    except Exception as error:
        errors[backend.location] = error


def _absence(location: str, errors: dict[str, Exception], given: Iterable[Backend]) -> Failure:
    if (error := errors.get(location)) is not None:
        return artifacts.describe(error)
    message = f"it also changed {location!r}; recover both stores together"
    if any(backend.location == location for backend in given):
        message = f"{location!r} is not the store that it changed there; is that one mounted?"
    return Failure(type="MissingStore", message=message)
