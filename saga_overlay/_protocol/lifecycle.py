"""The states of a transaction, and the one table of moves between them.

Only a ``Coordinator`` moves a transaction that has an owner. Once the owner is gone, the journal is
all that is left: :func:`fate` says what is due, and :func:`state_of` where the owner had got to.
A ``Resolver`` takes either state, and ends the transaction by its :func:`proposal`.

A :class:`State` is what one process knows. What lasts is the ``Verdict`` in the journal, where the
first one of a round stands, be it the owner's or that of a recoverer who took it for dead. Users
see neither: ``Phase`` reports progress, and ``Pending.state`` describes a journal from outside.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Final

from saga_overlay._protocol.log import BranchLog
from saga_overlay.backend import Verdict


class State(enum.StrEnum):
    #: It takes changes. It may publish them and run steps, all of which can still be undone.
    ACTIVE = enum.auto()
    #: It takes no more changes, and has sent no verdict. It is to commit, detach or roll back.
    CLOSED = enum.auto()
    #: It has sent the verdict "commit", which may stand. From now on it sends no other.
    COMMITTING = enum.auto()
    #: It has sent the verdict "ask", and the action of ``commit_with`` has not taken effect.
    ASKING = enum.auto()
    #: The answer to "ask" is not known. The step has it, or for a joined store the lead.
    AWAITING_ANSWER = enum.auto()
    #: The action of ``commit_with`` has taken effect, so the files must stay.
    LANDED = enum.auto()
    #: A resolver is finding out whether the verdict "commit" stands, and acting on that.
    CONFIRMING = enum.auto()
    #: A resolver is ending it after any other verdict, or none.
    RESOLVING = enum.auto()

    COMMITTED = enum.auto()
    ROLLED_BACK = enum.auto()
    #: It was rolled back after an error. Its block raises, unless the user calls ``rollback()``.
    FAILED = enum.auto()
    #: It is still open in the store, where a new owner can resume it.
    DETACHED = enum.auto()
    #: The resolver could not end it, and has raised with a recovery artifact.
    NEEDS_RECOVERY = enum.auto()
    #: Its event loop is gone, so it was left to recovery as after a crash.
    ABANDONED = enum.auto()


class Move(enum.StrEnum):
    CLOSE = enum.auto()
    SEND_COMMIT = enum.auto()
    SEND_ASK = enum.auto()
    ACT = enum.auto()
    LAND = enum.auto()
    DETACH = enum.auto()
    RESOLVE = enum.auto()
    #: A group that took its changes along has ended, and its outcome is this one's too.
    COMMIT_WITH_GROUP = enum.auto()
    GIVE_UP_WITH_GROUP = enum.auto()
    COMMIT = enum.auto()
    ROLL_BACK = enum.auto()
    FAIL = enum.auto()
    GIVE_UP = enum.auto()
    ABANDON = enum.auto()


_OUTCOMES: Final = {
    Move.COMMIT: State.COMMITTED,
    Move.ROLL_BACK: State.ROLLED_BACK,
    Move.FAIL: State.FAILED,
    Move.GIVE_UP: State.NEEDS_RECOVERY,
}
_ABANDON: Final = {Move.ABANDON: State.ABANDONED}
_INTERRUPTIONS: Final = {Move.RESOLVE: State.RESOLVING, **_ABANDON}

TRANSITIONS: Final[Mapping[State, Mapping[Move, State]]] = {
    State.ACTIVE: {Move.CLOSE: State.CLOSED},
    State.CLOSED: {
        Move.SEND_COMMIT: State.COMMITTING,
        Move.SEND_ASK: State.ASKING,
        Move.DETACH: State.DETACHED,
        Move.COMMIT_WITH_GROUP: State.COMMITTED,
        Move.GIVE_UP_WITH_GROUP: State.NEEDS_RECOVERY,
        **_INTERRUPTIONS,
    },
    State.COMMITTING: {Move.COMMIT: State.COMMITTED, Move.RESOLVE: State.CONFIRMING, **_ABANDON},
    State.ASKING: {Move.ACT: State.AWAITING_ANSWER, **_INTERRUPTIONS},
    State.AWAITING_ANSWER: {Move.LAND: State.LANDED, **_INTERRUPTIONS},
    State.LANDED: _INTERRUPTIONS,
    State.CONFIRMING: {**_OUTCOMES, **_ABANDON},
    State.RESOLVING: {**_OUTCOMES, **_ABANDON},
    State.COMMITTED: {},
    State.ROLLED_BACK: {},
    State.FAILED: {Move.ROLL_BACK: State.ROLLED_BACK},
    State.DETACHED: {},
    State.NEEDS_RECOVERY: {},
    State.ABANDONED: {},
}

#: The states in which its owner has nothing left to do.
ENDED: Final = frozenset({*_OUTCOMES.values(), State.DETACHED, State.ABANDONED})


def after(state: State, move: Move) -> State:
    if move not in TRANSITIONS[state]:
        raise AssertionError(f"a transaction cannot {move.name} when it is {state.name}")
    return TRANSITIONS[state][move]


def proposal(state: State) -> Verdict:
    """The verdict to send in order to end it. One that was sent is sent again, and no other."""
    if state in (State.COMMITTING, State.CONFIRMING):
        return Verdict.COMMIT
    asked = state in (State.ASKING, State.AWAITING_ANSWER, State.LANDED)
    return Verdict.ASK if asked else Verdict.ABORT


def answer(state: State) -> bool | None:
    """Whether to commit if the verdict "ask" stands. ``None`` if someone has to be asked."""
    return None if state is State.AWAITING_ANSWER else state in (State.LANDED, State.COMMITTING)


def state_of(verdicts: Sequence[Verdict]) -> State:
    """The state in which an owner would propose these verdicts again, and give the same answer."""
    match verdicts:
        case [Verdict.COMMIT]:
            return State.COMMITTING
        case [Verdict.ASK]:
            return State.AWAITING_ANSWER
        case [Verdict.ASK, second]:
            return State.LANDED if second is Verdict.COMMIT else State.ASKING
    return State.CLOSED


class Fate(enum.Enum):
    """What is due to a transaction that nobody holds."""

    SETTLE = enum.auto()
    #: It is detached, and waits to be resumed.
    WAIT = enum.auto()
    EXPIRE = enum.auto()


def fate(verdicts: Sequence[Verdict], log: BranchLog, now: int) -> Fate:
    if verdicts or not log.resumable:
        return Fate.SETTLE
    if now >= log.detachments[-1].record.expires:
        return Fate.EXPIRE
    return Fate.WAIT


def outcome(verdicts: Sequence[Verdict]) -> Verdict:
    """The verdict that stands. A transaction that never decided aborts."""
    return verdicts[-1] if verdicts else Verdict.ABORT


def is_possible(verdicts: Sequence[Verdict], log: BranchLog) -> bool:
    """Whether the protocol can lead to these verdicts: one, or a question and its answer."""
    if log.follows and (log.joined or log.steps or log.detachments):
        return False
    if Verdict.ASK not in verdicts:
        return len(verdicts) <= 1
    answerable = bool(log.steps or log.follows)
    return answerable and len(verdicts) <= 2 and Verdict.ASK not in verdicts[1:]
