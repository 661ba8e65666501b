"""The states of a transaction, and the moves between them."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from saga_overlay._protocol.log import BranchLog
from saga_overlay.backend import Verdict


class Fate(enum.Enum):
    """What is due to a transaction that nobody holds."""

    SETTLE = enum.auto()
    #: It is detached, and waits to be resumed.
    WAIT = enum.auto()
    #: A revocable turn failed, and is to be undone.
    REWIND = enum.auto()
    EXPIRE = enum.auto()


def fate(verdicts: Sequence[Verdict], history: BranchLog, now: int) -> Fate:
    if verdicts or not history.resumable:
        return Fate.SETTLE
    if now >= history.detachments[-1].record.expires:
        return Fate.EXPIRE
    return Fate.WAIT if history.resumed is None else Fate.REWIND


def outcome(verdicts: Sequence[Verdict]) -> Verdict:
    """The verdict that stands. A transaction that never decided aborts."""
    return verdicts[-1] if verdicts else Verdict.ABORT


def is_possible(verdicts: Sequence[Verdict], history: BranchLog) -> bool:
    """Whether the protocol can lead to these verdicts: one, or a question and its answer."""
    if history.follows and (history.joined or history.steps or history.detachments):
        return False
    if Verdict.ASK not in verdicts:
        return len(verdicts) <= 1
    answerable = bool(history.steps or history.follows)
    return answerable and len(verdicts) <= 2 and Verdict.ASK not in verdicts[1:]
