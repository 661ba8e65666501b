"""One store's part in ending a transaction: its verdict, its files, and its cleanup.

Everything here blocks, and is safe to do again.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final

from msgspec.structs import replace

from saga_overlay._model.errors import RefusedError, StorageError, redact
from saga_overlay._model.paths import ancestors
from saga_overlay._model.results import Backup, Failure, Kept, Phase, Resolve
from saga_overlay._protocol import lifecycle, records
from saga_overlay._protocol.history import archive_of, ending_of
from saga_overlay._protocol.lifecycle import State
from saga_overlay._protocol.log import BranchLog
from saga_overlay._protocol.records import Batch, Claim, Record, Undone
from saga_overlay._protocol.remedy import Remedy, lookalikes, remedy
from saga_overlay._recovery import artifacts, journals
from saga_overlay._runtime.monitor import Monitor, logger
from saga_overlay.backend import (
    MISSING,
    Action,
    Backend,
    Kind,
    Observation,
    Operation,
    Session,
    Verdict,
    waves,
)

#: Seconds to pause before each attempt at a compensation or a decision.
PAUSES: Final = (0.0, 0.01, 0.1)

_NEEDS_A_PERSON: Final = {
    Remedy.CONTESTED: "was changed by someone else, and both versions are kept; "
    "recover with keep-current or restore",
    Remedy.LOST: "cannot be restored: its backup is gone, or someone else deleted the file; "
    "recover with keep-current",
    Remedy.DAMAGED: "is not restored: its backup is damaged, or was changed by a program that had "
    "the file open; put an intact backup back, or recover with keep-current, which keeps both",
}
_LAST_COPY: Final = (
    "is left in place, as the only intact copy of a file whose backup is lost; "
    "recover with keep-current, which keeps it"
)


def release(session: Session) -> None:
    try:
        session.close()
    except Exception as error:
        logger.warning("cannot release a transaction: %s", redact(str(error)))


@dataclass(kw_only=True, eq=False)
class BranchResolver:
    id: str
    backend: Backend
    session: Session
    log: BranchLog
    #: Held around each use of the session.
    lock: threading.RLock = field(default_factory=threading.RLock)
    #: How far its owner had got.
    state: State = State.CLOSED
    resolve: Resolve | None = None
    #: An earlier attempt has freed its files.
    freed: bool = False
    #: Its journal came from elsewhere.
    copied: bool = False

    def __post_init__(self) -> None:
        #: What to decide, unless another verdict stands already.
        self.proposal = lifecycle.proposal(self.state)
        #: The answer to ``ASK``, if it is known.
        self.landed = lifecycle.answer(self.state)
        #: Commit or abort, once that is recorded here.
        self.verdict: Verdict | None = None
        self.failures: list[Failure] = []
        self.kept: list[Kept] = []
        #: Why the slots or the journal are still there, though the files are settled.
        self.leftover: Exception | None = None
        self._unsettled: list[Operation] = []
        self._blocked: set[str] = set()
        self._yielded: set[str] = set()
        #: By slot, for those that were looked at: whether the base cannot be restored.
        self._lost: dict[int, bool] = {}

    @property
    def settled(self) -> bool:
        return self.verdict is not None and not self.failures

    def fail(self, failure: Failure) -> None:
        """Nothing was done about any of its files."""
        self.failures.append(failure)
        self._unsettled = self.log.operations

    def append(self, record: Record) -> None:
        self.session.log(records.encode(record))
        self.log.add(record)

    def decide(self, round: int, verdict: Verdict) -> Verdict:
        for pause in PAUSES[1:]:
            try:
                return self.session.decide(round, verdict)
            except Exception:
                time.sleep(pause)
        try:
            return self.session.decide(round, verdict)
        except RefusedError:
            if round > 0 or verdict is Verdict.ABORT:
                raise
            return self.session.decide(round, Verdict.ABORT)

    def undo_batch(self, batch: Batch, monitor: Monitor) -> None:
        for pause in PAUSES:
            time.sleep(pause)
            failures, unsettled, worth_retrying = self._undo_once(batch, monitor)
            if not worth_retrying:
                break
        self.failures += failures
        self._unsettled += unsettled
        self._blocked.update(operation.path for operation in unsettled)

    def clean_up(self) -> None:
        """Delete what a settled transaction no longer needs. A failure is only a warning."""
        id, log, committed = self.id, self.log, self.verdict is Verdict.COMMIT
        with self._tolerating():
            if ending := ending_of(id, log, committed=committed):
                self.backend.save_ending(id, ending)
            if committed and (obsolete := log.obsolete()):
                self._erase(obsolete)
            kept = self.session.finish(
                [*log.undone, *log.operations],
                committed=committed,
                archive=archive_of(id, log) if committed else None,
            )
            for item in kept:
                logger.warning(
                    "someone else's version of %r is kept at %r", item.path, item.location
                )
            self.kept += kept

    def free(self) -> None:
        """Free the files, but keep the journal: for stores that have yet to ask, or a cleanup."""
        if self.freed:
            return
        with self._tolerating():
            # A cleanup that failed may have taken the records that count the turns.
            turns = (claim.turn for claim in journals.claims(self.backend, self.id))
            self.log.turn = max([self.log.turn, *turns])
            if self.verdict is Verdict.COMMIT:
                self._disclaim(self.log.operations)
            else:
                if self.log.done:
                    self.append(Undone(kept=0))
                self._disclaim(self.log.undone)

    def backups(self) -> list[Backup]:
        """Where the versions of each unsettled file are."""
        found: dict[tuple[str, int], Backup] = {}
        self.session.overlap(
            lambda op: found.update({(op.path, op.slot): self._backup(op)}),
            [op for op in self._unsettled if op.action not in (Action.MKDIR, Action.RMDIR)],
        )
        return [found[key] for key in sorted(found)]

    def _erase(self, obsolete: Sequence[str]) -> None:
        """Nothing refers to it any more, so a failure must not keep the journal."""
        try:
            self.backend.retention.erase(obsolete)
        except Exception as error:
            logger.warning("gc will have to remove what a draft has left: %s", redact(str(error)))

    def _disclaim(self, operations: Sequence[Operation]) -> None:
        claim = Claim(reads=[], writes=[], turn=self.log.turn, drops=0)
        self.session.disclaim(records.encode(claim), operations)

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.leftover = error
            warn_of_leftovers(self.id, str(error))

    def _undo_once(
        self, batch: Batch, monitor: Monitor
    ) -> tuple[list[Failure], list[Operation], bool]:
        """Go through a batch once, newest first, and on past whatever fails."""
        failures: list[Failure] = []
        unsettled: list[Operation] = []
        blocked, worth_retrying = set(self._blocked), False
        tick = monitor.counter(Phase.ROLLING_BACK, len(batch.operations), stoppable=False)
        ticking = threading.Lock()

        def undo(operation: Operation) -> None:
            nonlocal worth_retrying
            path = operation.path
            # What was in a directory waits until the directory is back.
            if blocked and not blocked.isdisjoint(ancestors(path)):
                blocked.add(path)
            try:
                if path not in blocked and (why := self._undo(operation)):
                    failures.append(
                        Failure(type="Conflict", message=f"{path!r} {why}", target=path)
                    )
                    blocked.add(path)
            except Exception as error:
                failures.append(artifacts.describe(error, target=path))
                blocked.add(path)
                worth_retrying = True
            if path in blocked:
                unsettled.append(operation)
            with ticking:
                tick()

        for wave in waves(batch.operations[::-1]):
            self.session.overlap(undo, wave)
        try:
            self.session.flush()
        except Exception as error:
            failures.append(artifacts.describe(error))
            worth_retrying = True
        return failures, unsettled, worth_retrying

    def _undo(self, operation: Operation) -> str | None:
        """Compensate one operation, or say why only a person can."""
        choice = Remedy.KEEP_CURRENT if operation.path in self._yielded else self._judge(operation)
        if choice is Remedy.IN_USE:
            raise StorageError(
                f"{operation.path!r} is open for writing, and cutting off the append could take "
                "that program's next line along; close it, and then recover"
            )
        if choice is Remedy.REVERT and self._is_last_copy(operation):
            if self.resolve != "keep-current":
                return _LAST_COPY
            choice = Remedy.RESTORE
        if choice is Remedy.REVERT:
            self.session.revert(operation)
        elif choice in (Remedy.KEEP_CURRENT, Remedy.RESTORE):
            if kept := self.session.resolve(operation, restore=choice is Remedy.RESTORE):
                self.kept.append(kept)
            if choice is Remedy.KEEP_CURRENT:
                self._yielded.add(operation.path)
        return _NEEDS_A_PERSON.get(choice)

    def _judge(self, operation: Operation) -> Remedy:
        seen, earlier = self.session.observe(operation), self.log.earlier(operation)
        if seen.current.behind in self.log.by_path:
            # That link is one of its own paths, so nobody has put it in place of a directory.
            seen = replace(seen, current=MISSING)
        similar = [self.session.observe(other) for other in lookalikes(operation, seen, earlier)]
        unaided = remedy(operation, seen, lookalikes=similar)
        self._lost[operation.slot] = unaided in (Remedy.LOST, Remedy.DAMAGED)
        return remedy(operation, seen, lookalikes=similar, resolve=self.resolve)

    def _is_last_copy(self, operation: Operation) -> bool:
        """If a moved file's backup is lost, the copy under its new name is all there is."""
        source = self._displaced.get(operation.after.moved or operation.after.sha256)
        if source is None or source.path == operation.path or operation.action is Action.APPEND:
            return False
        if source.slot not in self._lost:
            self._judge(source)
        return self._lost[source.slot]

    @functools.cached_property
    def _displaced(self) -> dict[str | None, Operation]:
        """The first operation that displaced each file: by digest, or by path if it was moved."""
        return {
            operation.path if operation.before.moved else operation.before.sha256: operation
            for operation in reversed(self.log.operations)
            if operation.action in (Action.REPLACE, Action.DELETE)
            and operation.before.kind is Kind.FILE
            and (operation.before.moved or (operation.before.sha256 and operation.before.size))
        }

    def _backup(self, operation: Operation) -> Backup:
        destination, candidate, backup = self.session.locate(operation)
        seen: Observation | None = None
        with contextlib.suppress(Exception):
            seen = self.session.observe(operation)
        return Backup(
            target=operation.path,
            destination=destination,
            candidate=candidate,
            candidate_exists=seen.staged if seen else None,
            backup=backup,
            backup_exists=seen.backup.kind is not Kind.MISSING if seen else None,
            base_sha256=operation.before.sha256,
            candidate_sha256=operation.after.sha256,
            current_sha256=seen.current.sha256 if seen else None,
            backup_sha256=seen.backup.sha256 if seen else None,
        )


def warn_of_leftovers(id: str, why: str) -> None:
    logger.warning(
        "transaction %s has ended, but its cleanup failed; the next recovery finishes it: %s",
        id,
        redact(why),
    )
