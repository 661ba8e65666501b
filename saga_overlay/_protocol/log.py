"""What a transaction has done in one store, as its journal's records tell it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import assert_never

from saga_overlay._model.paths import is_private
from saga_overlay._protocol.records import (
    Batch,
    Detached,
    Follows,
    Joined,
    Note,
    Record,
    Resumed,
    Rewound,
    StepCompensated,
    StepCompleted,
    StepStarted,
    Undone,
)
from saga_overlay.backend import Operation


@dataclass(slots=True)
class StepRun:
    """All that the journal knows of one run of a custom step."""

    started: StepStarted
    result: str | None = None
    compensated: bool = False


@dataclass(frozen=True, slots=True)
class Detachment:
    """Where a transaction stood when it was detached."""

    record: Detached
    operations: int


class BranchLog:
    """What a transaction has done, or may have done, in order."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.logged = False
        self.done: list[Batch | StepRun] = []
        self.steps: list[StepRun] = []
        self.operations: list[Operation] = []
        #: The operations on each path, oldest first. The garbage collector leaves tuples alone.
        self.by_path: dict[str, tuple[Operation, ...]] = {}
        #: Those that were compensated while the transaction went on. Their slots remain.
        self.undone: list[Operation] = []
        self.note: Note | None = None
        #: The lead's log has ``joined``, the other stores. Each of those ``follows`` the lead.
        self.joined: list[Joined] = []
        self.follows: Follows | None = None
        self.detachments: list[Detachment] = []
        self.turn = 0
        #: The turn that has begun since it was last detached.
        self.resumed: Resumed | None = None
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        self.logged = True
        match record:
            case Batch():
                self._do(record)
            case StepStarted():
                self.steps.append(StepRun(record))
                self._do(self.steps[-1])
            case StepCompleted():
                self.steps[record.index].result = record.result
            case StepCompensated():
                self.steps[record.index].compensated = True
            case Note():
                self.note = record
            case Joined():
                self.joined.append(record)
            case Follows():
                self.follows = record
            case Undone():
                done, operations = self.done[: record.kept], self.operations
                self.done, self.operations, self.by_path = [], [], {}
                for item in done:
                    self._do(item)
                self.undone += operations[len(self.operations) :]
            case Detached():
                self.detachments.append(Detachment(record, len(self.operations)))
                self.resumed = None
            case Resumed():
                self.turn, self.resumed = self.turn + 1, record
            case Rewound():
                self.resumed = None
            case _:
                assert_never(record)

    def _do(self, item: Batch | StepRun) -> None:
        self.done.append(item)
        if isinstance(item, Batch):
            self.operations += item.operations
            for operation in item.operations:
                self.by_path[operation.path] = (*self.by_path.get(operation.path, ()), operation)

    @property
    def place(self) -> int | None:
        """Which of several stores this is. The lead is 0."""
        return self.follows.place if self.follows else 0 if self.joined else None

    @property
    def resumable(self) -> bool:
        """Whether it could be taken up again, were its holder to stop without a verdict."""
        return bool(self.detachments) and self.resumed is None

    def public(self) -> list[Operation]:
        """The operations on the user's files."""
        return [operation for operation in self.operations if not is_private(operation.path)]

    def obsolete(self) -> list[str]:
        return [path for item in self.done if isinstance(item, Batch) for path in item.obsolete]

    def latest(self, first: int = 0) -> list[Operation]:
        """The last operation on each path, from the ``first`` on: what the store should hold."""
        if not first:
            return [operations[-1] for operations in self.by_path.values()]
        return list({operation.path: operation for operation in self.operations[first:]}.values())

    def drain(self) -> Iterator[Operation]:
        """Give up the operations one by one. Freeing very many at once would hold the GIL."""
        operations = self.operations[::-1]
        self.done, self.operations, self.by_path = [], [], {}
        while operations:
            yield operations.pop()

    def earlier(self, operation: Operation) -> Sequence[Operation]:
        """The operations on the same path that came before this one."""
        operations = self.by_path[operation.path]
        return operations[: operations.index(operation)]

    def to_undo(self) -> list[tuple[int, Batch | StepRun]]:
        """What has a compensation that is still to run, oldest first.

        Each has a rank, by which those of several stores fall into the order they were done in.
        """
        ranked: list[tuple[int, Batch | StepRun]] = []
        steps = 0
        for item in self.done:
            if isinstance(item, Batch):
                ranked.append((2 * max(steps, item.after), item))
                continue
            steps = item.started.index + 1
            if item.started.compensates and not item.compensated:
                ranked.append((2 * steps - 1, item))
        return ranked
