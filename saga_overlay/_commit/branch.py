"""A transaction as it is in one store: its changes, its claims, its session and its log.

The coordinator calls these methods in the order of the protocol. Every one blocks, and none waits
for another transaction, so a whole commit fits in one thread hop.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import BinaryIO

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.refusals import too_many_files
from saga_overlay._commit.claims import Claims, busy
from saga_overlay._commit.groups import Member, merge, size_if_small
from saga_overlay._commit.outlooks import outlook_of
from saga_overlay._commit.planner import Planner
from saga_overlay._commit.rechecks import Rechecks
from saga_overlay._commit.store_context import StoreContext
from saga_overlay._commit.validation import Validated, validate
from saga_overlay._model import limits
from saga_overlay._model.errors import ConflictError, InvalidInputError, StorageError
from saga_overlay._model.results import Change, Phase
from saga_overlay._protocol import records
from saga_overlay._protocol.claims import NOWHERE, Footprint, Holdings, Obstacle, Reaction
from saga_overlay._protocol.history import changes_of
from saga_overlay._protocol.lifecycle import State
from saga_overlay._protocol.log import BranchLog
from saga_overlay._protocol.records import Batch, Claim, Detached, Note, Record, Resumed
from saga_overlay._recovery import journals
from saga_overlay._recovery.branch_resolver import BranchResolver, release
from saga_overlay._recovery.recovering_base import RecoveringBase
from saga_overlay.backend import (
    MISSING,
    Entry,
    Journal,
    Operation,
    Outlook,
    Session,
    Staging,
    Verdict,
)

# Room for the backend's framing of a record, and at the end for the records of a rollback.
_RECORD_OVERHEAD = 256
_OPERATION_AT_LEAST = 150


class Branch:
    def __init__(self, id: str, context: StoreContext, base: RecoveringBase) -> None:
        self.id = id
        self.context = context
        self.backend = base.backend
        self.base = base
        self.changes = ChangeSet(base, self, follows=context.follow_links)
        self.log = BranchLog()
        #: Held around each use of the session, so that ending it waits for work in flight.
        self.lock = threading.RLock()
        #: It begins with the first claim or slot.
        self.session: Session | None = None
        #: The transactions that this one undoes, oldest first.
        self.undoes: Sequence[str] = ()
        #: Private entries that it claims with its first paths, and stages only at its end.
        self.promised = NOWHERE
        self._private: ChangeSet | None = None
        self._monitor = base.monitor
        self._claims = Claims(id, base, context.rivals)
        self._has_claim = False
        self._members: tuple[str, ...] = ()
        #: Its transaction has other stores, and this one could be one of those under another name.
        self._may_be_duplicate = False
        #: What it held when it was resumed.
        self._inherited = NOWHERE
        self._slots = itertools.count()
        self._journal_bytes = 0
        #: How many operations had been published at the last check.
        self._verified = 0
        self._read_rechecks, self._write_rechecks = Rechecks(), Rechecks()
        self._committed: tuple[Change, ...] = ()

    @property
    def private(self) -> ChangeSet:
        """Its changes to private entries. They are kept apart, so that no listing shows them."""
        if self._private is None:
            self._private = ChangeSet(self.base)
            self._private.spooler = self.changes.spooler
        return self._private

    @property
    def has_staged(self) -> bool:
        return bool(self.changes.staged or (self._private and self._private.staged))

    def footprint(self, *, everything: bool = True) -> Footprint:
        """What a commit has to claim. Or only what is new since the last publish."""
        paths = self.changes.footprint(everything=everything)
        if self._private is None:
            return paths
        return paths | self._private.footprint(everything=everything) | self.promised

    def as_member(self) -> Member | None:
        """If it is small, and has done nothing in the store yet."""
        if self.session is not None or self.undoes or self.context.draft or not self.changes.staged:
            return None
        if (size := size_if_small(self.changes, self._private)) is None:
            return None
        return Member(self.id, self.changes, self._private, self.footprint(), size)

    def take_in(self, member: Member) -> None:
        """Make another transaction's changes, and what they rest on, its own."""
        self._members += (member.id,)
        merge(member.changes, self.changes)
        if member.private is not None:
            merge(member.private, self.private)

    def was_committed_as(self, changes: Sequence[Change]) -> None:
        """By a group."""
        self._committed = tuple(changes)
        self.halt()

    def claims_for(self, paths: Footprint) -> Footprint:
        """What to claim in order to read and write these of its files."""
        return paths

    def resume(self, session: Session, journal: Journal, log: BranchLog) -> bool:
        """Become the owner of a detached transaction that has just been adopted, if it can."""
        with self.lock:
            self._journal_bytes = sum(len(data) + _RECORD_OVERHEAD for data in journal.records)
            session.log(self._encode(turn := Resumed()))
            log.add(turn)
            # Until that record stood, a holder that only seemed dead may have begun a turn or a
            # rollback. Then both would own it, and one would take the other's verdict for its own.
            is_contested = session.has_zombie or session.grace()
            if is_contested and journals.read(self.backend, self.id)[1].turn != log.turn:
                return False
            session.resume(log.operations)
            self.session, self.log, self._has_claim = session, log, True
            self._inherited = Footprint.union([each.record.won for each in log.detachments])
            self._claims.held.add(self._inherited)
            # These numbers are above all that an earlier turn may have staged, journaled or not.
            self._slots = itertools.count(log.turn * 10**9)
            self._verified = len(log.operations)
            return True

    def expect_duplicates(self) -> None:
        """Have its first claim check that its store is not in the transaction twice."""
        self._may_be_duplicate |= not self._has_claim

    def claim(self, wanted: Footprint, *, may_yield: bool) -> Obstacle | None:
        """Win the paths, or say who is in the way."""
        with self.lock:
            self._monitor.check()
            obstacle = self._claims.acquire(wanted, self._send_claim)
            if obstacle is None or obstacle.reaction is Reaction.WAIT:
                return obstacle
            if may_yield:
                self.withdraw()
                self._claims.forget(yielded=True)
            elif obstacle.reaction is Reaction.YIELD:
                raise busy(obstacle)
            return obstacle

    def withdraw(self) -> None:
        """Give up all claims, unless something has been done under them."""
        with self.lock:
            self._monitor.check()
            if self.session is not None and self._has_claim and not self.log.logged:
                self._has_claim, self._journal_bytes = False, 0
                self._claims.forget()
                self.session.withdraw()

    def ensure_claim(self) -> None:
        """A dead transaction without any claim is removed as litter, and this one has to last."""
        with self.lock:
            if not self._has_claim:
                self._send_claim(NOWHERE)

    def new_claims(self) -> Claim:
        """Those that it has won since it began or was resumed."""
        return Holdings(self._inherited).uncovered(self._claims.held.footprint()).record()

    def prepare(self, *, after_steps: int, everything: bool) -> list[Operation]:
        """Validate the reads, fill the slots, and journal the batch. Nothing shows yet."""
        reads = self.changes.reads
        with self.lock:
            self._monitor.check()
            self.changes.spelling.update(reads)
            everything |= self._read_rechecks.are_due(new=len(reads.recent), total=len(reads))
            with self._look_ahead(everything=everything):
                found = self._validate_private(everything=everything)
                plan, obsolete = self._plan_files(everything=everything), list[str]()
                if (private := self._private) is not None and private.staged:
                    plan += self._plan(private, found)
                    obsolete = private.staged.obsolete
                if not plan:
                    return []
                assert self._has_claim, "without a claim, a batch counts as settled"
                counter = self._monitor.counter(Phase.PREPARING, len(plan))
                batch = self._session().prepare(plan, counter)
            self.append(Batch(operations=batch, after=after_steps, obsolete=obsolete))
            return batch

    def publish(self, batch: list[Operation]) -> None:
        with self.lock:
            if batch:
                self._session().publish(batch, self._monitor.counter(Phase.PUBLISHING, len(batch)))
            self._published(batch)

    def verify(self, *, everything: bool) -> None:
        """Check that the files are as they were published, and that the claims have held."""
        with self.lock:
            new, total = len(self.log.operations) - self._verified, len(self.log.by_path)
            everything |= self._write_rechecks.are_due(new=new, total=total)
            self._verify_from(0 if everything else self._verified)

    def verify_this_turn(self) -> None:
        """What earlier owners published is checked at the commit."""
        with self.lock:
            detachments = self.log.detachments
            self._verify_from(detachments[-1].operations if detachments else 0)

    def append(self, record: Record) -> None:
        """Add a record to the journal, durably."""
        with self.lock:
            data, session = self._encode(record), self._session()
            if isinstance(record, Detached):
                # If the write fails it may be there all the same, and a rollback must know.
                self.log.add(record)
                session.log(data)
            else:
                (session.note if isinstance(record, Note) else session.log)(data)
                self.log.add(record)

    def decide(self, verdict: Verdict) -> None:
        with self.lock:
            if self.log.logged and self._session().decide(0, verdict) is not verdict:
                raise StorageError(f"transaction {self.id} was taken over; run it again")

    def finish(self) -> None:
        """Clean up after the verdict "commit"."""
        with self.lock:
            self.halt()
            if resolver := self.resolver(State.COMMITTING):
                resolver.verdict = Verdict.COMMIT
                resolver.clean_up()
            self.close(committed=True)

    def resolver(self, state: State) -> BranchResolver | None:
        """``None`` if it has nothing in the store."""
        if self.session is None:
            return None
        return BranchResolver(
            id=self.id,
            backend=self.backend,
            session=self.session,
            log=self.log,
            lock=self.lock,
            state=state,
        )

    def detach(self) -> None:
        """Let go of a transaction whose ``Detached`` record has just been logged."""
        if self.session is not None:
            self.session.detach(self.log.detachments[-1].record.expires)
        self.halt()
        self.close()

    def halt(self) -> None:
        """Wait for forward work that is in flight, and let no more begin."""
        self._monitor.stop()
        with self.lock:
            self.changes.spooler.close()

    def close(self, *, committed: bool = False) -> None:
        with self.lock:
            if self.session is not None:
                session, self.session = self.session, None
                release(session)
            if committed:
                # This is done in a worker thread, because it takes long after a large batch.
                self._claims.forget()
                self._committed = self.take_changes()

    def take_changes(self) -> tuple[Change, ...]:
        """Hand over what it has committed. It keeps nothing of that, in its log either."""
        changes, self._committed = self._committed, ()
        return changes or changes_of(self.log.drain())

    def create_slot(self, path: str) -> tuple[int, BinaryIO]:
        with self.lock:
            slot = next(self._slots)
            return slot, self._session().create_slot(slot, path)

    def open_slot(self, slot: int) -> BinaryIO:
        with self.lock:
            return self._session().open_slot(slot)

    def copy_to_slots(self, entries: Mapping[str, Entry]) -> dict[str, int]:
        with self.lock:
            sources = {next(self._slots): source for source in entries.items()}
            return {sources[slot][0]: slot for slot in self._session().copy_to_slots(sources)}

    def _look_ahead(self, *, everything: bool) -> contextlib.AbstractContextManager[object]:
        if self.backend.local_root is not None:
            return contextlib.nullcontext()
        return self.backend.look_ahead(self._outlook(everything=everything))

    def _outlook(self, *, everything: bool) -> Outlook:
        return outlook_of(self.changes, self._private, everything=everything)

    def _validate(self, changes: ChangeSet, *, everything: bool) -> Validated:
        with self.backend.one_look():
            paths = changes.reads.paths(everything=everything)
            return validate(changes, paths, self._monitor, self._claims.scan)

    def _validate_private(self, *, everything: bool) -> Validated:
        """It comes first: a rival's use of the key or the draft explains other conflicts."""
        if self._private is None:
            return Validated({}, {})
        try:
            return self._validate(self._private, everything=everything)
        except ConflictError as error:
            detail = "a draft or a key that it relies on"
            raise ConflictError(error.reason, [""], detail) from None

    def _plan_files(self, *, everything: bool) -> list[Staging]:
        found = self._validate(self.changes, everything=everything)
        return self._plan(self.changes, found) if self.changes.staged else []

    def _published(self, operations: list[Operation]) -> None:
        # Until it logs something it may give up its claims, so a delete that found nothing to
        # delete relies on that as a read does.
        files = {} if self.log.logged else self.changes.staged.files
        vacant = [path for path, file in files.items() if file is None]
        self.changes.published(operations)
        for path in vacant:
            self.changes.reads.saw(path, MISSING)
        if self._private is not None:
            self._private.published(operations)

    def _plan(self, changes: ChangeSet, found: Validated) -> list[Staging]:
        session, files, by_path = self._session(), changes.staged.files, self.log.by_path
        # An outside edit since an earlier batch must not become the base of this one.
        if again := [by_path[path][-1] for path in files if path in by_path]:
            session.verify(again)
        if len(by_path) + len(files) - len(again) > limits.FILES:
            raise too_many_files()
        # A batch that certainly will not fit is refused before the work of staging it.
        self._check_room(sum(len(path) + _OPERATION_AT_LEAST for path in files))
        next_slot = self._slots.__next__
        return Planner(changes, self.log, self._monitor, next_slot, session, found).plan()

    def _verify_from(self, first: int) -> None:
        if self.session is not None:
            self.session.verify(self.log.latest(first))
        self._verified = len(self.log.operations)

    def _session(self) -> Session:
        self._monitor.check()
        if self.session is None:
            self.session = self.backend.begin(self.id)
        return self.session

    def _send_claim(self, paths: Footprint) -> None:
        if self._may_be_duplicate:
            if (twin := journals.claimant(self.backend, self.id)) and twin.claims:
                raise InvalidInputError(
                    f"{self.backend.location!r} is in this transaction twice; open or name it once"
                )
            self._may_be_duplicate = False
        undoes = next(iter(self.undoes), None)
        self._session().claim(self._encode(paths.record(undoes, self.log.turn, self._members)))
        self._has_claim = True

    def _encode(self, record: Record | Claim) -> bytes:
        data = records.encode(record)
        self._check_room(len(data))
        self._journal_bytes += len(data) + _RECORD_OVERHEAD
        return data

    def _check_room(self, size: int) -> None:
        if self._journal_bytes + size + 5 * _RECORD_OVERHEAD > limits.JOURNAL_BYTES:
            raise InvalidInputError(
                f"the journal would pass {limits.JOURNAL_BYTES} bytes; split the transaction"
            )
