"""One transaction in a remote storage, held by its owner or by a recoverer."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import BinaryIO, Final

from saga_overlay.backend import (
    STATE_DIRECTORY,
    Archive,
    Entry,
    JournalError,
    Kept,
    Observation,
    Operation,
    SagaError,
    Session,
    Staging,
    StorageError,
    Tick,
    Verdict,
)
from saga_overlay_backends.fsspec._backups import Backups
from saga_overlay_backends.fsspec._backward import Backward
from saga_overlay_backends.fsspec._blobs import borrow
from saga_overlay_backends.fsspec._content import Spool
from saga_overlay_backends.fsspec._forward import Forward
from saga_overlay_backends.fsspec._judge import Judge
from saga_overlay_backends.fsspec._lease import Lease, TakenOverError
from saga_overlay_backends.fsspec._life import Change, Role, Stage, after
from saga_overlay_backends.fsspec._marks import Marker
from saga_overlay_backends.fsspec._memo import Memo
from saga_overlay_backends.fsspec._reads import Reader
from saga_overlay_backends.fsspec._remote import SMALL, UnmetError, WriteStatus
from saga_overlay_backends.fsspec._retries import now
from saga_overlay_backends.fsspec._state import (
    ARTIFACTS,
    CLOCK,
    DATA,
    HISTORY,
    OPEN,
    VERDICTS,
    State,
    is_backup,
    is_claim,
    parse_name,
)
from saga_overlay_backends.fsspec._verdicts import Verdicts
from saga_overlay_backends.fsspec._writer import Writer

#: For how many leases an owner that was taken over waits for its successor to finish.
_PATIENCE: Final = 4


class RemoteSession(Session):
    """The roles that it can have, and the stages that it goes through, are in ``_life``."""

    def __init__(self, state: State, reader: Reader, lease: Lease, role: Role) -> None:
        self._state = state
        self._remote = state.remote
        self._reader = reader
        self._lease = lease
        self._role = role
        self._stage = Stage.LEASED if role.has_adopted else Stage.NEW
        self._verdicts = Verdicts(state, lease)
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
        #: Claims of which a copy may yet arrive, after they were withdrawn.
        self._late_claims: list[str] = []
        self._next_record: int | None = None if role.has_adopted else 0
        self._detached_until = 0
        self._has_marked_kept = False
        self._succession = threading.Lock()
        if role.is_owner:
            self._go_forward(())

    def resume(self, operations: Sequence[Operation]) -> None:
        self._role = Role.RESUMER
        self._go_forward(operations)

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
            if self._stage is not Stage.NEW:
                state.put(key, state.wrap(key, record), fence=lease, write_status=write_status)
            else:
                self._begin(
                    lambda: state.put(key, state.wrap(key, record), write_status=write_status)
                )
        finally:
            if write_status.in_flight:
                self._late_claims.append(key)
        self._move(Change.CLAIM)
        if len(self._claims) == 1:
            self._forward.claimed_at = now()

    def withdraw(self) -> None:
        self._move(Change.WITHDRAW)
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

    def move_to_slot(self, slot: int, source: str, seen: Entry, target: str) -> Entry | None:
        """A small file comes through this process anyway, for its backup."""
        return seen if seen.size > SMALL and seen.version and self._remote.features.joins else None

    def copy_to_slots(self, sources: Mapping[int, tuple[str, Entry]]) -> Collection[int]:
        found = borrow(self._remote, self._reader, dict(sources.values()))
        slots = {slot: found[key] for slot, (key, _) in sources.items() if key in found}
        self._spool.borrowed |= slots
        return slots.keys()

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
            if self._stage is not Stage.NEW:
                self._lease.ensure()

    def decide(self, round: int, verdict: Verdict) -> Verdict:
        return self._verdicts.decide(round, verdict, self._role, alongside=self._mark_early)

    def grace(self) -> float:
        return 0.0 if self._lease.lost else max(self._writer.quiet_at - now(), 0.0)

    def overlap(self, work: Callable[[Operation], None], operations: Sequence[Operation]) -> None:
        self._remote.each(work, operations)

    def observe(self, operation: Operation) -> Observation:
        status = self._judge.writes.get(operation.slot)
        if self._role.is_owner and not (status and status.effect):
            return Observation(landed=False)
        if self._is_superseded(or_disclaimed=True):
            # The successor has undone all but what was on its way out when this process paused.
            late = (status and status.late) or operation.path in self._backward.restored_late
            return self._backward.observe_late(operation) if late else Observation(landed=False)
        return self._backward.observe(operation)

    def revert(self, operation: Operation) -> None:
        self._backward.revert(operation)

    def resolve(self, operation: Operation, *, restore: bool) -> Kept | None:
        kept = self._backward.resolve(operation, restore=restore)
        if kept and not self._has_marked_kept:
            self._has_marked_kept = True
            self._state.mark_kept()
        return kept

    def flush(self) -> None:
        """Undoing the next batch could bring back the version that a stray restore expects."""
        self._writer.wait_for_quiet()

    def finish(
        self, operations: Sequence[Operation], *, committed: bool, archive: Archive | None = None
    ) -> list[Kept]:
        if self._stage is Stage.NEW:
            return []
        # Once the claims are gone, a key can come back to the version that a stray write expects.
        if self._records or operations:
            self._writer.wait_for_quiet()
        if not (committed or self._records) and self._lease.lost:
            if not self._role.has_adopted:
                # Either may have left only after the pause, when the successor had cleaned up.
                self._remote.discard([self._state.owner(0), *self._claims])
            return []
        kept = self._writer.displaced.keep_strays(operations)
        ending = not (committed or self._is_superseded()) and (
            self._records or self._role.has_adopted
        )
        self._leave_marks(operations)
        if committed:
            self._forward.entries.save(operations, self._judge.versions)
        # A lease or a claim that arrived after a commit's cleanup looks like an abort.
        archived = committed or (
            self._role.has_adopted and not operations and self._state.keys(HISTORY)
        )
        spared = self._archive(archive) if archived else self._spare_for_zombie(operations)
        if ending and not operations and self._has_unclaimed_journal():
            spared = is_backup  # Were its claims lost instead, these would be the only copies.
        if ending:
            # This ends the journal, so that no rollback is repeated on half of its backups. An
            # owner that wakes takes it as the sign that all it needs has been left.
            self._remote.discard([self._state.record(0)])
        self._delete_objects(
            spared, listing=self._role.has_adopted or self._writer.untidy or not committed
        )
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
            if self._stage is not Stage.ENDED:
                self._move(Change.END)
                self._lease.release(grace=self.grace(), detached_until=self._detached_until)
        finally:
            self._lease.forget()
            self._spool.close()

    def _move(self, change: Change) -> None:
        self._stage = after(self._stage, change)

    def _go_forward(self, operations: Sequence[Operation]) -> None:
        self._lease.is_taken_over = self._verdicts.is_aborted_by_another
        self._lease.after_renewal = self._remove_late_claims
        self._forward.remember(operations)
        self._judge.writes.update(
            (operation.slot, WriteStatus(effect=True)) for operation in operations
        )

    def _begin(self, alongside: Callable[[], None]) -> None:
        self._move(Change.SEND_LEASE)
        self._lease.begin(alongside)

    def _ensure(self) -> None:
        if self._stage is Stage.NEW:
            self._begin(lambda: None)
        self._lease.ensure()

    def _remove_late_claims(self) -> None:
        """An older transaction would wait for such a claim, while this one gives way to it."""
        self._remote.discard([key for key in self._late_claims if key not in self._claims])

    def _append(self, record: bytes) -> None:
        state = self._state
        if self._next_record is None:
            # Never record 0, which would begin a journal that another holder has ended.
            self._next_record = 1 + max(state.record_numbers(), default=0)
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

    def _is_superseded(self, *, or_disclaimed: bool = False) -> bool:
        """False with the lease in hand, and true once a successor has ended the transaction."""
        try:
            self._lease.ensure()
            return False
        except TakenOverError:
            if not self._role.is_owner:
                raise
        with self._succession:
            deadline = now() + _PATIENCE * self._state.lease
            while self._stage not in (Stage.SUPERSEDED, Stage.STRANDED):
                keys = self._state.keys(OPEN)
                # Claims go only after the journal, so a record that outlasts them arrived late.
                cleaned = self._stage is Stage.CLAIMED and not any(map(is_claim, keys))
                ended = cleaned or not keys or self._remote.head(self._state.record(0)) is None
                if ended or (or_disclaimed and any(map(self._is_later_claim, keys))):
                    if ended:
                        self._move(Change.SEE_SUCCESSOR_END)
                    self._writer.fence = None
                    self._writer.wait_for_quiet()
                    return True
                if now() < deadline:
                    time.sleep(min(self._state.lease / 10, 0.5))
                else:
                    self._move(Change.GIVE_UP_WAITING)
        if self._stage is Stage.STRANDED:
            raise StorageError(
                f"transaction {self._state.id} lost its lease, and the process that took it over "
                "has not finished rolling it back"
            )
        return True

    def _has_unclaimed_journal(self) -> bool:
        unclaimed = self._role.has_adopted and not self._lease.inherits_claims
        return unclaimed and self._remote.head(self._state.record(0)) is not None

    def _is_later_claim(self, key: str) -> bool:
        """A successor claims only once it has undone the files, and must keep the journal."""
        name = parse_name(key)
        return name is not None and name[1] == "claim" and name[2] >= self._lease.next_number

    def _leave_marks(self, operations: Sequence[Operation]) -> None:
        if self._role.has_adopted:
            self._marker.note(operations)
        self._marker.leave()
        if self._lease.has_zombie:
            # How long what is left for a paused owner has been waiting.
            self._state.put(f"{VERDICTS}{self._state.id}.at-{int(time.time())}", b"")

    def _archive(self, archive: Archive | None) -> Callable[[str], bool]:
        """Write the entry, before anything is deleted. The backups stay where they are."""
        state = self._state
        if self._role.has_adopted and state.keys(HISTORY):
            return is_backup
        if archive is None:
            return lambda key: False
        key = HISTORY + archive.name
        self._remote.together(
            lambda: state.put(key, state.wrap(key, archive.entry)),
            lambda: state.put(f"{CLOCK}{archive.rank}", b""),
        )
        try:
            bases = [Memo.of(operation).base for operation in archive.operations]
        except JournalError:
            return is_backup
        return {state.backup(base.name) for base in bases if base}.__contains__

    def _spare_for_zombie(self, operations: Sequence[Operation]) -> Callable[[str], bool]:
        """An owner that is only paused may yet send a write, and then have to undo it."""
        spared = self._backward.leave_for_zombie(operations) if self._lease.has_zombie else set()
        return spared.__contains__

    def _delete_objects(self, spared: Callable[[str], bool], *, listing: bool) -> None:
        """The lease goes after what it guards, and the verdict last."""
        state, remote, lease = self._state, self._remote, self._lease
        keys = [*self._records, *self._backups.keys, *self._claims, *self._late_claims]
        keys += self._marker.stale
        uploads = [*self._writer.unfinished]
        if listing:
            data, others, artifacts = remote.each(state.keys, [DATA, OPEN, ARTIFACTS])
            of_others = [key for key in data if key not in self._writer.upload_records]
            uploads = [*{*uploads, *state.uploads(of_others)}]
            keys += [*data, *others, *artifacts]
        state.abandon(uploads)
        *earlier, own = lease.keys
        remote.discard(sorted(key for key in {*keys, *earlier} - {own} if not spared(key)))
        lease.stop()
        # If it lapsed during that request, it was won back under another name.
        leases = sorted({own, *lease.keys} - {*earlier})
        # A verdict must outlast any owner that may yet wake up and ask for it.
        lasting = lease.has_zombie or (
            lease.lost and self._verdicts.standing.get(0) is not Verdict.COMMIT
        )
        rounds = () if lasting else (0, 1) if self._role.has_adopted else self._verdicts.rounds_sent
        verdicts = [state.verdict(number) for number in rounds]
        for some in [leases + verdicts] if remote.driver.deletable > 1 else [leases, verdicts]:
            remote.discard(some)
            self._move(Change.END)
