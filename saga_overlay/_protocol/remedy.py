"""Decides what to do with each file of an aborted transaction, live or after a crash."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from saga_overlay._model.results import Resolve
from saga_overlay.backend import Action, Entry, Kind, Observation, Operation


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
    #: What is there is not the old version.
    DAMAGED = enum.auto()
    #: It can be reverted once another program has closed it.
    IN_USE = enum.auto()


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
    gone = operation.action in _NEEDS_BACKUP and seen.backup.kind is Kind.MISSING
    restorable = not (gone or seen.damaged)
    if seen.in_use:
        return Remedy.KEEP_CURRENT if resolve == "keep-current" else Remedy.IN_USE
    if seen.ours and restorable:
        return Remedy.REVERT
    if lookalikes or (
        operation.action is not Action.APPEND and same_content(seen.current, operation.before)
    ):
        return Remedy.NOTHING
    if resolve == "keep-current":
        return Remedy.KEEP_CURRENT
    if not restorable:
        return Remedy.LOST if gone else Remedy.DAMAGED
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
