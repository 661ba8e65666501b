"""The state machine that ends a transaction, for live rollback and crash recovery alike.

A saga is a list of things done, file batches and custom steps, and a verdict. This module says
what the verdict is, what to undo in which order, and what to do with each file as it is found.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import assert_never

from saga_overlay._model.results import Resolve
from saga_overlay._protocol.records import (
    Batch,
    Note,
    Record,
    StepCompensated,
    StepCompleted,
    StepStarted,
)
from saga_overlay.backend import Action, Entry, Kind, Observation, Operation, Verdict


@dataclass(slots=True)
class StepRun:
    """All that the journal knows of one run of a custom step."""

    started: StepStarted
    result: str | None = None
    compensated: bool = False


class History:
    """What a transaction has done, or may have done, in order."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.done: list[Batch | StepRun] = []
        self.steps: list[StepRun] = []
        self.operations: list[Operation] = []
        #: The operations on each path, oldest first.
        self.by_path: dict[str, list[Operation]] = {}
        self.note: Note | None = None
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        match record:
            case Batch():
                self.done.append(record)
                self.operations += record.operations
                for operation in record.operations:
                    self.by_path.setdefault(operation.path, []).append(operation)
            case StepStarted():
                self.steps.append(StepRun(record))
                self.done.append(self.steps[-1])
            case StepCompleted():
                self.steps[record.index].result = record.result
            case StepCompensated():
                self.steps[record.index].compensated = True
            case Note():
                self.note = record
            case _:
                assert_never(record)

    def latest(self) -> list[Operation]:
        """The last operation on each path: together, what the store should hold now."""
        return [operations[-1] for operations in self.by_path.values()]

    def earlier(self, operation: Operation) -> Sequence[Operation]:
        """The operations on the same path that came before this one."""
        operations = self.by_path[operation.path]
        return operations[: operations.index(operation)]

    def to_undo(self) -> Iterator[Batch | StepRun]:
        """What has a compensation that is still to run, newest first."""
        for item in reversed(self.done):
            if isinstance(item, Batch) or (item.started.compensates and not item.compensated):
                yield item


def outcome(verdicts: Sequence[Verdict]) -> Verdict:
    """The verdict that stands. A transaction that never decided aborts."""
    return verdicts[-1] if verdicts else Verdict.ABORT


def is_possible(verdicts: Sequence[Verdict], history: History) -> bool:
    """Whether the protocol can lead to these verdicts: one, or a step's question and its answer."""
    if Verdict.ASK not in verdicts:
        return len(verdicts) <= 1
    return bool(history.steps) and len(verdicts) <= 2 and Verdict.ASK not in verdicts[1:]


class Remedy(enum.Enum):
    """What to do about one file operation of an aborted transaction."""

    NOTHING = enum.auto()
    REVERT = enum.auto()
    #: Someone else changed the path, and a person chose whose version stays.
    KEEP_CURRENT = enum.auto()
    RESTORE = enum.auto()
    #: A person must choose.
    CONTESTED = enum.auto()
    #: The old version is not where it was put.
    LOST = enum.auto()


_NEEDS_BACKUP = {Action.REPLACE, Action.DELETE, Action.RMDIR}


def lookalikes(
    operation: Operation, seen: Observation, earlier: Sequence[Operation]
) -> list[Operation]:
    """The earlier operations on a path whose base is what the path holds now.

    An interrupted rollback may have got as far as those, and put that base back. The next attempt
    must not mistake it for this operation's work.
    """
    appending = operation.action is Action.APPEND
    return [other for other in earlier if seen.landed and _is_base(seen.current, other, appending)]


def remedy(
    operation: Operation,
    seen: Observation,
    *,
    lookalikes: Sequence[Observation] = (),
    resolve: Resolve | None = None,
) -> Remedy:
    """Decide on an operation from what the storage shows of it, and of its :func:`lookalikes`."""
    if not seen.landed or any(not other.landed for other in lookalikes):
        return Remedy.NOTHING
    restorable = operation.action not in _NEEDS_BACKUP or seen.backup.kind is not Kind.MISSING
    if seen.ours and restorable:
        return Remedy.REVERT
    if lookalikes or (
        operation.action is not Action.APPEND and same_content(seen.current, operation.before)
    ):
        return Remedy.NOTHING
    if resolve == "keep-current":
        return Remedy.KEEP_CURRENT
    if not restorable:
        return Remedy.LOST
    return Remedy.RESTORE if resolve == "restore" else Remedy.CONTESTED


def same_content(one: Entry, other: Entry) -> bool:
    """A file without a digest is the same as nothing."""
    known = one.kind is not Kind.FILE or one.sha256 is not None
    return known and one.kind is other.kind and one.sha256 == other.sha256


def _is_base(current: Entry, earlier: Operation, appending: bool) -> bool:
    base = earlier.before
    if earlier.action is Action.APPEND:
        # Its base has no digest. Only appends come before an append, so there the size decides.
        return appending and current.kind is Kind.FILE and current.size == base.size
    # A directory that is gone proves nothing: a later operation may have removed it.
    return (
        earlier.action is not Action.MKDIR
        and same_content(current, base)
        and current.mode == base.mode
    )
