"""The forward half of the protocol: claim, prepare, publish, decide.

Every method blocks, and none waits for another transaction. So a whole commit fits in one thread
hop, and all waiting is done on the event loop, where it can be cancelled.
"""

from __future__ import annotations

import contextlib
import itertools
import secrets
import threading
import time
from typing import BinaryIO

from saga_overlay._changes.content import Spooler
from saga_overlay._changes.spelling import Spelling
from saga_overlay._changes.staged import Staged, Workspace, too_many_files
from saga_overlay._commit.planner import Planner, validate
from saga_overlay._model import limits
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    StorageError,
)
from saga_overlay._model.results import Change, Phase
from saga_overlay._protocol import records
from saga_overlay._protocol.claims import NOWHERE, Footprint, Move, Obstacle, Rival
from saga_overlay._protocol.history import changes_of
from saga_overlay._protocol.log import BranchLog
from saga_overlay._protocol.records import Batch, Claim, Detached, Record, Resumed
from saga_overlay._recovery import journals
from saga_overlay._recovery.branch_resolver import BranchResolver, release
from saga_overlay._recovery.rivals import Lookout
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Backend, Entry, Journal, Session, Verdict

# Room for the backend's framing of a record, and at the end for the records of a rollback.
_RECORD_OVERHEAD = 256
_OPERATION_AT_LEAST = 150


def new_id() -> str:
    """Ids sort by age, which only decides who waits for whom. Safety does not rest on the clock."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"


class Saga:
    def __init__(self, id: str, backend: Backend, monitor: Monitor) -> None:
        self.id = id
        self.backend = backend
        self.monitor = monitor
        self.history = BranchLog()
        self.spooler = Spooler(self._create_slot)
        self.lookout = Lookout(id, backend)
        self.spelling = Spelling(backend)
        self.lock = threading.RLock()
        self.session: Session | None = None
        #: The verdict that this owner stands by: once it has sent one, it sends no other.
        self.proposal = Verdict.ABORT
        self.undoes: str | None = None
        self._slots = itertools.count()
        self._held = NOWHERE
        self._asking = False
        self._yielded = False
        self._journal_bytes = 0
        self._changes: tuple[Change, ...] = ()
        #: What it held when it was resumed.
        self._inherited = NOWHERE
        #: It has a claim in the store.
        self.anchored = False
        #: Its transaction has other stores, and this one is yet to prove that it is none of them.
        self.unproven = False

    def take_up(
        self, session: Session, journal: Journal, history: BranchLog, turn: Resumed
    ) -> None:
        """Become the owner of a detached transaction that has just been adopted."""
        with self.lock:
            self._journal_bytes = sum(len(data) + _RECORD_OVERHEAD for data in journal.records)
            session.log(self._encode(turn))
            history.add(turn)
            if session.has_zombie or session.grace():
                # An owner that only seemed dead may have logged more until that record stood.
                history = journals.read(self.backend, self.id)[1]
            session.resume(history.operations)
            self.session, self.history, self.anchored = session, history, True
            self._held = self._inherited = Footprint.union(
                [r.record.won for r in history.detachments]
            )
            # Above all that an earlier turn may have staged, whether it was journaled or not.
            self._slots = itertools.count(history.turn * 10**9)

    @property
    def won(self) -> Claim:
        """The claims that it has won since it began or was resumed."""
        return (self._held - self._inherited).record()

    def suspects(self, wanted: Footprint) -> list[Rival]:
        """Those that may have crashed and left these paths half changed."""
        return self.lookout.suspects(wanted, held=self._held)

    def acquire(self, wanted: Footprint, *, bound: bool) -> Obstacle | None:
        """Claim, then look. The paths are ours only if that look shows nobody in the way.

        A transaction is ``bound`` once it has logged something, in any store. It cannot withdraw.
        """
        with self.lock:
            self.monitor.check()
            obstacle = self._win(wanted) or self.lookout.check_neighbours(wanted)
            if obstacle is None:
                return None
            if obstacle.move is not Move.WAIT and not bound:
                self.withdraw()
                self._yielded = True
            elif obstacle.move is Move.YIELD:
                raise ConflictError(ConflictReason.BUSY, obstacle.paths, f"held by {obstacle.id}")
            return obstacle

    def withdraw(self) -> None:
        """Give up all claims, unless something has been done under them."""
        with self.lock:
            self.monitor.check()
            if self.session is not None and self.anchored and not self.history.logged:
                self._held, self._journal_bytes = NOWHERE, 0
                self._asking = self.anchored = False
                self.lookout.forget()
                self.session.withdraw()

    def publish(self, workspace: Workspace, after: int) -> None:
        """Validate the reads, and publish what is staged, as a batch ``after`` so many steps."""
        with self.lock:
            self.monitor.check()
            self.spelling.update(workspace.reads)
            with self.backend.one_look():
                found = validate(self.backend, workspace, self.monitor, self.lookout.scan_again)
            if workspace.staged:
                self._publish(workspace, found, after)

    def verify(self, *, this_turn: bool = False) -> None:
        """Check parity across the whole set, and that the claims have held all along."""
        with self.lock:
            latest, history = self.history.latest(), self.history
            if this_turn and history.detachments:
                own = {op.slot for op in history.operations[history.detachments[-1].operations :]}
                latest = [operation for operation in latest if operation.slot in own]
            if self.session is not None:
                self.session.verify(latest)

    def anchor(self) -> None:
        """A dead transaction without any claim is swept away, and this one has to last."""
        with self.lock:
            if not self.anchored:
                self._claim(NOWHERE)

    def log(self, record: Record) -> None:
        with self.lock:
            data, session = self._encode(record), self._session()
            if isinstance(record, Detached):
                # If the write fails it may be there all the same, and a rollback must know.
                self.history.add(record)
                session.log(data)
            else:
                session.log(data)
                self.history.add(record)

    def decide(self, verdict: Verdict) -> None:
        with self.lock:
            self.monitor.check()
            self.proposal = verdict
            if self.history.logged and self._session().decide(0, verdict) is not verdict:
                raise StorageError(f"transaction {self.id} was taken over; run it again")

    def commit(self) -> None:
        with self.lock:
            self.decide(Verdict.COMMIT)
            self.halt()
            if share := self.share():
                share.verdict = Verdict.COMMIT
                share.clean_up()
            self.close(committed=True)

    def share(self) -> BranchResolver | None:
        """What there is to settle, if anything."""
        if self.session is None:
            return None
        return BranchResolver(
            id=self.id,
            backend=self.backend,
            session=self.session,
            history=self.history,
            lock=self.lock,
            proposal=self.proposal,
        )

    def rest(self) -> None:
        """Let go of a transaction that has just been detached."""
        if self.session is not None:
            self.session.detach(self.history.detachments[-1].record.expires)
        self.let_go()

    def let_go(self) -> None:
        """Leave the transaction to its next owner."""
        self.halt()
        self.close()

    def halt(self) -> None:
        """Wait for forward work that is in flight, and let no more begin."""
        self.monitor.stop()
        with self.lock:
            self.spooler.close()

    def close(self, *, committed: bool = False) -> None:
        with self.lock:
            if self.session is not None:
                session, self.session = self.session, None
                release(session)
            if committed:
                # Here, in a worker thread, because it takes long after a large batch.
                self._held, self._changes = NOWHERE, self.take_changes()
                self.lookout.forget()

    def take_changes(self) -> tuple[Change, ...]:
        """Hand over what it has committed. It keeps nothing of that, in its history either."""
        changes, self._changes = self._changes, ()
        return changes or changes_of(self.history.drain())

    def open_slot(self, slot: int) -> BinaryIO:
        with self.lock:
            return self._session().open_slot(slot)

    def _win(self, whole: Footprint) -> Obstacle | None:
        """The claims in its own store."""
        if not (wanted := whole - self._held):
            return None
        obstacle = None
        if self._yielded:
            obstacle = self._look(wanted) or self.lookout.look_at_neighbours(whole)
        if not self._asking and (obstacle is None or obstacle.move is Move.WAIT):
            self._claim(wanted)
            self._asking, self._yielded = True, False
        if self._asking:
            obstacle = self._look(wanted)
        if obstacle is None:
            self._held, self._asking = self._held | wanted, False
        return obstacle

    def _publish(self, workspace: Workspace, found: dict[str, Entry], after: int) -> None:
        session, staged, by_path = self._session(), workspace.staged, self.history.by_path
        # An outside edit since an earlier batch must not become the base of this one.
        if again := [by_path[path][-1] for path in staged.files if path in by_path]:
            session.verify(again)
        if len(by_path) + len(staged.files) - len(again) > limits.FILES:
            raise too_many_files()
        # Before the work of staging it, refuse a batch that certainly will not fit.
        self._check_room(sum(len(path) + _OPERATION_AT_LEAST for path in staged.files))
        plan = Planner(
            backend=self.backend,
            history=self.history,
            staged=staged,
            reads=workspace.reads,
            monitor=self.monitor,
            spooler=self.spooler,
            next_slot=self._slots.__next__,
            open_slot=self.open_slot,
            found=found,
        ).plan()
        if plan:
            batch = session.prepare(plan, self.monitor.counter(Phase.PREPARING, len(plan)))
            self.log(Batch(operations=batch, after=after))
            session.publish(batch, self.monitor.counter(Phase.PUBLISHING, len(batch)))
            workspace.reads.published(batch)
        workspace.staged = Staged()
        self.spooler.published()

    def _session(self) -> Session:
        self.monitor.check()
        if self.session is None:
            self.session = self.backend.begin(self.id)
        return self.session

    def _claim(self, paths: Footprint) -> None:
        if self.unproven and (twin := journals.claimant(self.backend, self.id)) and twin.claims:
            raise InvalidInputError(
                f"{self.backend.location!r} is in this transaction twice; open or name it once"
            )
        self.unproven = False
        self._session().claim(self._encode(paths.record(self.undoes, self.history.turn)))
        self.anchored = True

    def _create_slot(self, path: str) -> tuple[int, BinaryIO]:
        with self.lock:
            slot = next(self._slots)
            return slot, self._session().create_slot(slot, path)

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

    def _look(self, wanted: Footprint) -> Obstacle | None:
        others = self.backend.claimants(besides=self.id)
        for other in others:
            if not other.live and other.claims is not None and not other.claims:
                self._sweep(other.id)
        return self.lookout.obstacle(wanted, others)

    def _sweep(self, id: str) -> None:
        """One that died before or after it had claims is in nobody's way, so nobody recovers it."""
        with contextlib.suppress(Exception):
            if session := self.backend.adopt(id):
                with contextlib.closing(session):
                    journal = self.backend.journal(id)
                    committed = Verdict.COMMIT in journal.verdicts
                    if (committed or not journal.records) and not journal.copied:
                        session.finish((), committed=committed)
