"""One transaction in a remote storage, held by its owner or by a recoverer."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import BinaryIO, Final

from saga_overlay.backend import (
    STATE_DIRECTORY,
    Archive,
    JournalError,
    Kept,
    Observation,
    Operation,
    RefusedError,
    SagaError,
    Session,
    Staging,
    StorageError,
    Tick,
    Verdict,
)
from saga_overlay_backends.fsspec._backups import Backups
from saga_overlay_backends.fsspec._backward import Backward
from saga_overlay_backends.fsspec._content import Spool
from saga_overlay_backends.fsspec._forward import Forward
from saga_overlay_backends.fsspec._judge import Judge
from saga_overlay_backends.fsspec._lease import Lease, TakenOverError
from saga_overlay_backends.fsspec._marks import Marker
from saga_overlay_backends.fsspec._memo import Memo
from saga_overlay_backends.fsspec._reads import Reader
from saga_overlay_backends.fsspec._remote import UnmetError, WriteStatus
from saga_overlay_backends.fsspec._retries import now
from saga_overlay_backends.fsspec._state import (
    ARTIFACTS,
    DATA,
    HISTORY,
    OPEN,
    VERDICTS,
    State,
    is_backup,
    parse_name,
)
from saga_overlay_backends.fsspec._writer import Writer

#: For how many leases an owner that was taken over waits for its successor to finish.
_PATIENCE: Final = 4


class RemoteSession(Session):
    def __init__(self, state: State, reader: Reader, lease: Lease, *, adopted: bool) -> None:
        self._state = state
        self._remote = state.remote
        self._lease = lease
        #: It had other holders before, whose objects only a listing shows.
        self._adopted = adopted
        #: It goes forward, and knows what became of each write.
        self._owner = False
        self._spool = Spool()
        self._writer = Writer(state, lease)
        self._backups = Backups(self._writer, lease.first_number)
        self._judge = Judge(state, reader, self._backups)
        self._forward = Forward(self._writer, self._judge, self._spool, lease.first_number)
        self._backward = Backward(self._writer, self._judge)
        self._marker = Marker(state)
        self._claim_numbers = itertools.count(lease.first_number)
        #: The keys that it has written, or tried to.
        self._claims: list[str] = []
        self._records: list[str] = []
        #: A claim of its own is known to be in the store.
        self._claimed = False
        #: Claims of which a copy may yet arrive, after they were withdrawn.
        self._late_claims: list[str] = []
        self._next_record: int | None = None if adopted else 0
        self._proposals: dict[int, tuple[Verdict, bytes, WriteStatus]] = {}
        self._verdicts: dict[int, Verdict] = {}
        self._ended = False
        self._detached_until = 0
        self._marked = False
        self._succeeded: bool | None = None
        self._succession = threading.Lock()
        if not adopted:
            self.resume(())

    def resume(self, operations: Sequence[Operation]) -> None:
        self._owner = True
        self._lease.is_taken_over = self._has_foreign_verdict
        self._lease.after_renewal = self._remove_late_claims
        self._forward.remember(operations)
        self._judge.writes.update(
            (operation.slot, WriteStatus(effect=True)) for operation in operations
        )

    @property
    def has_zombie(self) -> bool:
        return self._lease.has_zombie

    def detach(self, until: int) -> None:
        self._detached_until = until

    def allow_for_late_writes(self, until: float) -> None:
        self._writer.quiet_at = until

    def claim(self, record: bytes) -> None:
        state, lease, write_status = self._state, self._lease, WriteStatus()
        self._claims.append(key := state.claim(next(self._claim_numbers)))
        lease.claims[key] = record
        try:
            if lease.keys:
                state.put(key, state.wrap(key, record), fence=lease, write_status=write_status)
            else:
                lease.begin(
                    lambda: state.put(key, state.wrap(key, record), write_status=write_status)
                )
        finally:
            if write_status.in_flight:
                self._late_claims.append(key)
        self._claimed = True
        if len(self._claims) == 1:
            self._forward.claimed_at = now()

    def withdraw(self) -> None:
        self._claimed = False
        self._remote.discard(self._claims)
        self._claims = []

    def disclaim(self, record: bytes, operations: Sequence[Operation]) -> None:
        self._writer.wait_for_quiet()
        self._leave_marks(operations)
        self._spare_for_zombie(operations)
        self.claim(record)

    def create_slot(self, slot: int, path: str) -> BinaryIO:
        return self._spool.writer(slot)

    def open_slot(self, slot: int) -> BinaryIO:
        return self._spool.reader(slot)

    def prepare(self, batch: Sequence[Staging], tick: Tick) -> list[Operation]:
        self._ensure()
        self._marker.note(item.operation for item in batch)
        return self._forward.prepare(batch, tick)

    def log(self, record: bytes) -> None:
        self._ensure()
        self._remote.together(self._backups.flush, self._marker.look, lambda: self._append(record))

    def publish(self, batch: Sequence[Operation], tick: Tick) -> None:
        self._forward.publish(batch, tick)

    def verify(self, operations: Sequence[Operation]) -> None:
        try:
            self._forward.verify(operations)
        finally:
            # What was read under the claims counts only if they have held all along.
            if self._lease.keys:
                self._lease.ensure()

    def decide(self, round: int, verdict: Verdict) -> Verdict:
        if round in self._verdicts:
            return self._verdicts[round]
        earlier = self._proposals.get(round)
        unsent = earlier is None or not earlier[2].effect
        # Only an owner can commit, so the rollback of the first one needs no write.
        if verdict is Verdict.ABORT and round == 0 and unsent and not self._adopted:
            return verdict
        key = self._state.verdict(round)
        if earlier is None or earlier[0] is not verdict:
            self._proposals[round] = verdict, self._state.wrap(key, verdict.encode()), WriteStatus()
        _, data, write_status = self._proposals[round]
        try:
            self._remote.together(
                lambda: self._write_verdict(round, data, write_status), self._mark_early
            )
        except TakenOverError:
            if not self._owner:
                raise
            verdict = self._concede(round, verdict)
        except UnmetError:
            verdict = self._standing(round)
        except RefusedError as error:
            raise StorageError(str(error)) if write_status.effect else error from None
        self._verdicts[round] = verdict
        return verdict

    def grace(self) -> float:
        return 0.0 if self._lease.lost else max(self._writer.quiet_at - now(), 0.0)

    def overlap(self, work: Callable[[Operation], None], operations: Sequence[Operation]) -> None:
        self._remote.each(work, operations)

    def observe(self, operation: Operation) -> Observation:
        write_status = self._judge.writes.get(operation.slot)
        if self._owner and not (write_status and write_status.effect):
            return Observation(landed=False)
        if self._is_succeeded(or_disclaimed=True):
            # The successor has undone all but what was on its way out when this process paused.
            late = (
                write_status and write_status.late
            ) or operation.path in self._backward.restored_late
            return self._backward.observe_late(operation) if late else Observation(landed=False)
        return self._backward.observe(operation)

    def revert(self, operation: Operation) -> None:
        self._backward.revert(operation)

    def resolve(self, operation: Operation, *, restore: bool) -> Kept | None:
        if (kept := self._backward.resolve(operation, restore=restore)) and not self._marked:
            self._marked = True
            self._state.mark_kept()
        return kept

    def flush(self) -> None:
        """Undoing the next batch could bring back the version that a stray restore expects."""
        self._writer.wait_for_quiet()

    def finish(
        self, operations: Sequence[Operation], *, committed: bool, archive: Archive | None = None
    ) -> list[Kept]:
        if not self._lease.keys:
            return []
        # Once the claims are gone, a key can come back to the version that a stray write expects.
        if self._records or operations:
            self._writer.wait_for_quiet()
        if not (committed or self._records) and self._lease.lost:
            if not self._adopted:
                # Either may have left only after the pause, when the successor had cleaned up.
                self._remote.discard([self._state.owner(0), *self._claims])
            return []
        kept = self._writer.displaced.keep_strays(operations)
        ending = not (committed or self._is_succeeded()) and (self._records or self._adopted)
        self._leave_marks(operations)
        # A lease or a claim that arrived after a commit's cleanup looks like an abort.
        archived = committed or (self._adopted and not operations and self._state.keys(HISTORY))
        spared = self._archive(archive) if archived else self._spare_for_zombie(operations)
        if ending:
            # This ends the journal, so that no rollback is repeated on half of its backups. An
            # owner that wakes takes it as the sign that all it needs has been left.
            self._remote.discard([self._state.record(0)])
        self._sweep(spared, listing=self._adopted or self._writer.untidy or not committed)
        return kept

    def set_aside(self) -> Kept:
        location = self._backward.keep_all()
        self._state.mark_kept()
        self.finish((), committed=False)
        return Kept(path=STATE_DIRECTORY, location=location)

    def locate(self, operation: Operation) -> tuple[str, str | None, str | None]:
        return self._remote.url(operation.path), None, self._backward.locate(operation)

    def close(self) -> None:
        try:
            if not self._ended:
                self._ended = True
                self._lease.release(grace=self.grace(), detached_until=self._detached_until)
        finally:
            self._lease.forget()
            self._spool.close()

    def _ensure(self) -> None:
        if not self._lease.keys:
            self._lease.begin(lambda: None)
        self._lease.ensure()

    def _remove_late_claims(self) -> None:
        """An older transaction would wait for such a claim, while this one gives way to it."""
        self._remote.discard([key for key in self._late_claims if key not in self._claims])

    def _append(self, record: bytes) -> None:
        state = self._state
        if self._next_record is None:
            self._next_record = 1 + max(state.record_numbers(), default=-1)
        while True:
            write_status = WriteStatus()
            self._records.append(key := state.record(self._next_record))
            try:
                state.put(
                    key,
                    state.wrap(key, record),
                    exclusive=True,
                    fence=self._lease,
                    write_status=write_status,
                )
                # It may have left after a pause, and found its name free because all is over.
                if write_status.late and self._lease.is_taken_over():
                    self._lease.ensure()
                self._next_record += 1
                return
            except UnmetError:
                self._next_record += 1  # An earlier record, which seemed to fail, has that number.
            finally:
                self._writer.account(write_status)

    def _mark_early(self) -> None:
        with contextlib.suppress(SagaError):  # Then it is done in the cleanup.
            self._marker.leave()

    def _write_verdict(self, round: int, data: bytes, write_status: WriteStatus) -> None:
        state, key = self._state, self._state.verdict(round)
        torn = not self._remote.driver.atomic and state.read_verdict(round) is None
        state.put(key, data, exclusive=not torn, fence=self._lease, write_status=write_status)

    def _standing(self, round: int) -> Verdict:
        if (verdict := self._state.read_verdict(round)) is None:
            raise StorageError(f"the verdict of transaction {self._state.id} vanished; try again")
        return verdict

    def _concede(self, round: int, verdict: Verdict) -> Verdict:
        """Without the lease it cannot commit. An abort settles whether an earlier try did.

        The second round only records what a step did, and so needs no lease.
        """
        key, verdict = self._state.verdict(round), verdict if round else Verdict.ABORT
        try:
            self._state.put(key, self._state.wrap(key, verdict.encode()), exclusive=True)
        except UnmetError:
            return self._standing(round)
        except RefusedError as error:
            raise StorageError(str(error)) from None
        return verdict

    def _has_foreign_verdict(self) -> bool:
        found = self._state.read_verdict(0)
        return found is Verdict.ABORT and self._proposals.get(0, [None])[0] is not found

    def _is_succeeded(self, *, or_disclaimed: bool = False) -> bool:
        """False with the lease in hand, and true once a successor has ended the transaction."""
        try:
            self._lease.ensure()
            return False
        except TakenOverError:
            if not self._owner:
                raise
        with self._succession:
            deadline = now() + _PATIENCE * self._state.lease
            while self._succeeded is None:
                keys = self._state.keys(OPEN)
                # Claims go only after the journal, so a record that outlasts them arrived late.
                swept = self._claimed and not any(".claim-" in key for key in keys)
                ended = swept or not keys or self._remote.head(self._state.record(0)) is None
                if ended or (or_disclaimed and any(map(self._is_later_claim, keys))):
                    self._succeeded, self._writer.fence = ended or None, None
                    self._writer.wait_for_quiet()
                    return True
                if now() < deadline:
                    time.sleep(min(self._state.lease / 10, 0.5))
                else:
                    self._succeeded = False
        if not self._succeeded:
            raise StorageError(
                f"transaction {self._state.id} lost its lease, and the process that took it over "
                "has not finished rolling it back"
            )
        return True

    def _is_later_claim(self, key: str) -> bool:
        """A successor claims only once it has undone the files, and must keep the journal."""
        name = parse_name(key)
        return name is not None and name[1] == "claim" and name[2] >= self._lease.next_number

    def _leave_marks(self, operations: Sequence[Operation]) -> None:
        if self._adopted:
            self._marker.note(operations)
        self._marker.leave()
        if self._lease.has_zombie:
            # How long what is left for a paused owner has been waiting.
            self._state.put(f"{VERDICTS}{self._state.id}.at-{int(time.time())}", b"")

    def _archive(self, archive: Archive | None) -> Callable[[str], bool]:
        """Write the entry, before anything is deleted. The backups stay where they are."""
        state = self._state
        if self._adopted and state.keys(HISTORY):
            return is_backup
        if archive is None:
            return lambda key: False
        state.put(key := HISTORY + archive.name, state.wrap(key, archive.entry))
        try:
            bases = [Memo.of(operation).base for operation in archive.operations]
        except JournalError:
            return is_backup
        return {state.backup(base.name) for base in bases if base}.__contains__

    def _spare_for_zombie(self, operations: Sequence[Operation]) -> Callable[[str], bool]:
        """An owner that is only paused may yet send a write, and then have to undo it."""
        spared = self._backward.leave_for_zombie(operations) if self._lease.has_zombie else set()
        return spared.__contains__

    def _sweep(self, spared: Callable[[str], bool], *, listing: bool) -> None:
        """The lease goes after what it guards, and the verdict last."""
        state, remote, lease = self._state, self._remote, self._lease
        keys = [*self._records, *self._backups.keys, *self._claims, *self._late_claims]
        keys += self._marker.stale
        uploads = self._writer.started
        if listing:
            data, others, artifacts = remote.each(state.keys, [DATA, OPEN, ARTIFACTS])
            uploads = [*{*uploads, *state.uploads(data)}]
            keys += [*data, *others, *artifacts]
        state.abandon(uploads)
        own = lease.keys[-1]
        remote.discard(sorted(key for key in {*keys, *lease.keys} - {own} if not spared(key)))
        lease.stop()
        # A verdict must outlast any owner that may yet wake up and ask for it.
        lasting = lease.has_zombie or (lease.lost and self._verdicts.get(0) is not Verdict.COMMIT)
        rounds = () if lasting else (0, 1) if self._adopted else sorted(self._proposals)
        last = [own, *map(state.verdict, rounds)]
        for some in [last] if remote.driver.deletable > 1 else [last[:1], last[1:]]:
            remote.discard(some)
            self._ended = True
