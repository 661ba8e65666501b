"""What a backend does for one transaction."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import BinaryIO

from saga_overlay._model.results import Kept
from saga_overlay.backend._values import (
    Archive,
    Entry,
    Observation,
    Operation,
    Staging,
    Tick,
    Verdict,
)


class Session(abc.ABC):
    """One transaction's private space, held by its owner or by a recoverer."""

    @abc.abstractmethod
    def claim(self, record: bytes) -> None:
        """Add a claim record, for :meth:`Backend.claimants` to report from now on."""

    @abc.abstractmethod
    def withdraw(self) -> None:
        """Drop all claims. Only called before anything is logged."""

    def disclaim(self, record: bytes, operations: Sequence[Operation]) -> None:
        """Add a claim record that frees the paths of these settled operations. The journal stays.

        To other transactions and to snapshots this is what :meth:`finish` is.
        """
        self.claim(record)

    def resume(self, operations: Sequence[Operation]) -> None:  # noqa: B027
        """Go on as the owner of an adopted transaction, in which these operations are in effect."""

    @abc.abstractmethod
    def create_slot(self, slot: int, path: str) -> BinaryIO:
        """A writer for content that is meant for ``path``. Any thread may use it."""

    @abc.abstractmethod
    def open_slot(self, slot: int) -> BinaryIO:
        """A seekable reader for what was written to a slot."""

    def move_to_slot(self, slot: int, source: str, seen: Entry, target: str) -> Entry | None:
        """Let a stored file stand for a slot's content, so that moving it does not copy it.

        Returns the file's entry, which needs no digest. After ``None`` the engine makes a copy.
        The file keeps its name: the same batch has an operation that removes or replaces that.
        """
        return None

    def copy_to_slots(self, sources: Mapping[int, tuple[str, Entry]]) -> Collection[int]:
        """Let private entries that never change stand for the content of slots, unread.

        Each slot has a path, and the size and digest that it must have been written with. For
        those that are not returned the engine makes a copy, and checks it.
        """
        return ()

    @abc.abstractmethod
    def prepare(self, batch: Sequence[Staging], tick: Tick) -> list[Operation]:
        """Stage content and secure backups. Return the operations as they are to be journaled."""

    @abc.abstractmethod
    def log(self, record: bytes) -> None:
        """Append a record, and make it, the claims and all that was prepared durable."""

    def note(self, record: bytes) -> None:
        """Append a record that need only be durable once a verdict is."""
        self.log(record)

    @abc.abstractmethod
    def publish(self, batch: Sequence[Operation], tick: Tick) -> None:
        """Compare-and-swap each path, durably. Raise :class:`ConflictError` on a mismatch."""

    @abc.abstractmethod
    def verify(self, operations: Sequence[Operation]) -> None:
        """Raise :class:`ConflictError` unless each path still is as its operation left it."""

    @abc.abstractmethod
    def decide(self, round: int, verdict: Verdict) -> Verdict:
        """Record a verdict unless the round has one. Return the one that stands, made durable.

        Raise :class:`RefusedError` only if this verdict can never come to stand.
        """

    def grace(self) -> float:
        """Seconds until no write that was sent for the transaction can arrive any more.

        The engine waits them out before it compensates.
        """
        return 0.0

    @property
    def has_zombie(self) -> bool:
        """Whether an earlier owner never let go, and so may only be paused."""
        return False

    def detach(self, until: int) -> None:  # noqa: B027
        """Before :meth:`close`: it is detached. Where journals are dear to read, say until when."""

    def overlap(self, work: Callable[[Operation], None], operations: Sequence[Operation]) -> None:
        """Call ``work`` on each operation of one of the :func:`waves`, in any threads.

        ``work`` calls :meth:`observe`, :meth:`revert`, :meth:`resolve` and :meth:`locate`.
        """
        for operation in operations:
            work(operation)

    @abc.abstractmethod
    def observe(self, operation: Operation) -> Observation:
        """Look at an operation that may have been published, reverted, or neither."""

    @abc.abstractmethod
    def revert(self, operation: Operation) -> None:
        """Undo an operation. If the path is no longer ours, leave it so and raise."""

    @abc.abstractmethod
    def resolve(self, operation: Operation, *, restore: bool) -> Kept | None:
        """Settle a path that someone else changed, and keep the version that loses."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Make all reverts durable, also those of an earlier owner that were observed."""

    @abc.abstractmethod
    def finish(
        self, operations: Sequence[Operation], *, committed: bool, archive: Archive | None = None
    ) -> list[Kept]:
        """Store the archive, and then delete the rest, in an order that a crash cannot spoil.

        An abort's journal must not outlast its claim or any backup, nor a commit's its verdict.
        A slot that holds displaced content which the journal does not describe is kept.
        """

    @abc.abstractmethod
    def set_aside(self) -> Kept:
        """End a transaction whose journal is damaged, keeping all that it had."""

    @abc.abstractmethod
    def locate(self, operation: Operation) -> tuple[str, str | None, str | None]:
        """Where a person finds the path, its staged content and its backup. Must not fail."""

    @abc.abstractmethod
    def close(self) -> None:
        """Give the transaction up, so that whatever is left of it counts as dead."""
