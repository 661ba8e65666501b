"""The life of a remote session: who holds it, its states, and the one table of moves. No I/O."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Final


class Role(enum.Enum):
    #: It began the transaction, so it knows every object that the transaction has.
    CREATOR = enum.auto()
    #: It adopted a transaction in order to end it. Only a listing shows what earlier holders left.
    RECOVERER = enum.auto()
    #: It adopted a detached transaction, and goes forward with it.
    RESUMER = enum.auto()

    @property
    def has_adopted(self) -> bool:
        return self is not Role.CREATOR

    @property
    def is_owner(self) -> bool:
        """An owner knows what became of each write, and alone may commit."""
        return self is not Role.RECOVERER


class Stage(enum.Enum):
    #: It has sent nothing to the store.
    NEW = enum.auto()
    #: It has sent its lease record. Whether the lease still holds is for the lease to say.
    LEASED = enum.auto()
    #: A claim of its own is known to be in the store, too.
    CLAIMED = enum.auto()
    #: It lost the lease, and whoever took over has ended the transaction.
    SUPERSEDED = enum.auto()
    #: It lost the lease, and has given up waiting for whoever took over.
    STRANDED = enum.auto()
    #: Its lease record is deleted or released.
    ENDED = enum.auto()


class Change(enum.Enum):
    SEND_LEASE = enum.auto()
    CLAIM = enum.auto()
    WITHDRAW = enum.auto()
    SEE_SUCCESSOR_END = enum.auto()
    GIVE_UP_WAITING = enum.auto()
    END = enum.auto()


_WITH_A_LEASE: Final = {
    Change.CLAIM: Stage.CLAIMED,
    Change.WITHDRAW: Stage.LEASED,
    Change.SEE_SUCCESSOR_END: Stage.SUPERSEDED,
    Change.GIVE_UP_WAITING: Stage.STRANDED,
    Change.END: Stage.ENDED,
}

TRANSITIONS: Final[Mapping[Stage, Mapping[Change, Stage]]] = {
    Stage.NEW: {Change.SEND_LEASE: Stage.LEASED, Change.END: Stage.ENDED},
    Stage.LEASED: _WITH_A_LEASE,
    Stage.CLAIMED: _WITH_A_LEASE,
    Stage.SUPERSEDED: {Change.END: Stage.ENDED},
    Stage.STRANDED: {Change.END: Stage.ENDED},
    Stage.ENDED: {Change.END: Stage.ENDED},
}


def after(stage: Stage, change: Change) -> Stage:
    if change not in TRANSITIONS[stage]:
        raise AssertionError(f"a session cannot {change.name} when it is {stage.name}")
    return TRANSITIONS[stage][change]
