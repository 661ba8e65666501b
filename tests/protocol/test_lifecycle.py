"""The table of a transaction's states, and what a journal shows of them."""

import itertools
import re
from pathlib import Path

import pytest

from saga_overlay._protocol import lifecycle
from saga_overlay._protocol.lifecycle import ENDED, TRANSITIONS, Fate, Move, State
from saga_overlay._protocol.log import BranchLog
from saga_overlay._protocol.records import (
    Claim,
    Detached,
    Follows,
    Joined,
    Resumed,
    Rewound,
    StepStarted,
)
from saga_overlay.backend import Verdict

COMMIT, ABORT, ASK = Verdict.COMMIT, Verdict.ABORT, Verdict.ASK
SENDS = {Move.SEND_COMMIT: COMMIT, Move.SEND_ASK: ASK}
STEP = StepStarted(index=0, name="step", args="null", compensates=False)
FOLLOWS = Follows(lead="/lead", place=1)
JOINED = Joined(store="/other", store_id="id")


def detached(expires=100):
    return Detached(expires=expires, won=Claim(reads=[], writes=[]))


def paths(state=State.ACTIVE, so_far=()):
    """Every sequence of (state, move, next state) that cannot be made longer."""
    assert len(so_far) < len(State), f"the table has a cycle: {so_far}"
    if not TRANSITIONS[state]:
        yield so_far
    for move, following in TRANSITIONS[state].items():
        yield from paths(following, (*so_far, (state, move, following)))


def test_every_state_is_reached_and_every_move_is_used():
    steps = {step for path in paths() for step in path}
    assert {State.ACTIVE} | {following for _, _, following in steps} == set(State)
    assert {move for _, move, _ in steps} == set(Move)


@pytest.mark.parametrize("state", [state for state in State if state not in ENDED])
def test_every_way_on_from_a_state_ends(state):
    assert TRANSITIONS[state]
    assert {path[-1][2] for path in paths(state)} <= ENDED


def test_an_ended_transaction_stays_ended():
    moves = {(state, following) for state in ENDED for following in TRANSITIONS[state].values()}
    assert moves == {(State.FAILED, State.ROLLED_BACK)}


def test_a_closed_transaction_can_be_abandoned_until_it_ends():
    able = {state for state in State if Move.ABANDON in TRANSITIONS[state]}
    assert able == set(State) - ENDED - {State.ACTIVE}


def test_no_path_sends_two_different_verdicts():
    for path in paths():
        sent = {SENDS[move] for _, move, _ in path if move in SENDS}
        # The coordinator sends the proposal of the new state, and a resolver that of the old one.
        sent |= {lifecycle.proposal(following) for _, move, following in path if move in SENDS}
        sent |= {lifecycle.proposal(state) for state, move, _ in path if move is Move.RESOLVE}
        assert len(sent) <= 1, path


def test_only_a_transaction_without_a_verdict_detaches():
    for path in paths():
        moves = {move for _, move, _ in path}
        assert Move.DETACH not in moves or moves.isdisjoint(SENDS), path


def test_a_move_outside_the_table_raises():
    for state, move in itertools.product(State, Move):
        if move in TRANSITIONS[state]:
            assert lifecycle.after(state, move) is TRANSITIONS[state][move]
        else:
            with pytest.raises(AssertionError, match=f"cannot {move.name} when it is {state.name}"):
                lifecycle.after(state, move)


@pytest.mark.parametrize(
    ("state", "proposal", "answer"),
    [
        (State.ACTIVE, ABORT, False),
        (State.CLOSED, ABORT, False),
        (State.COMMITTING, COMMIT, True),
        (State.ASKING, ASK, False),
        (State.AWAITING_ANSWER, ASK, None),
        (State.LANDED, ASK, True),
    ],
)
def test_how_a_resolver_ends_each_state(state, proposal, answer):
    assert (lifecycle.proposal(state), lifecycle.answer(state)) == (proposal, answer)


def test_a_commit_that_is_being_confirmed_is_never_taken_back():
    assert lifecycle.proposal(State.CONFIRMING) is COMMIT


@pytest.mark.parametrize(
    ("verdicts", "state", "outcome"),
    [
        ([], State.CLOSED, ABORT),
        ([ABORT], State.CLOSED, ABORT),
        ([COMMIT], State.COMMITTING, COMMIT),
        ([ASK], State.AWAITING_ANSWER, ASK),
        ([ASK, COMMIT], State.LANDED, COMMIT),
        ([ASK, ABORT], State.ASKING, ABORT),
    ],
)
def test_recovery_agrees_with_the_verdicts_in_a_journal(verdicts, state, outcome):
    assert lifecycle.state_of(verdicts) is state
    assert lifecycle.outcome(verdicts) is outcome
    assert lifecycle.proposal(state) is (verdicts or [ABORT])[0]
    assert lifecycle.answer(state) is {COMMIT: True, ABORT: False, ASK: None}[outcome]


@pytest.mark.parametrize(
    ("verdicts", "records", "now", "fate"),
    [
        ([], [], 0, Fate.SETTLE),
        ([], [STEP], 0, Fate.SETTLE),
        ([], [detached()], 99, Fate.WAIT),
        ([], [detached()], 100, Fate.EXPIRE),
        ([ABORT], [detached()], 0, Fate.SETTLE),
        ([COMMIT], [detached(), Resumed()], 100, Fate.SETTLE),
        ([], [detached(), Resumed()], 0, Fate.SETTLE),
        ([], [detached(), Resumed(), Rewound()], 99, Fate.WAIT),
        ([], [detached(), Resumed(), detached(200)], 150, Fate.WAIT),
        ([], [detached(200), Resumed(), detached()], 150, Fate.EXPIRE),
    ],
)
def test_what_is_due_to_a_transaction_that_nobody_holds(verdicts, records, now, fate):
    assert lifecycle.fate(verdicts, BranchLog(records), now) is fate


PLAIN = {(), (COMMIT,), (ABORT,)}
ASKED = {(ASK,), (ASK, COMMIT), (ASK, ABORT)}


@pytest.mark.parametrize(
    ("records", "possible"),
    [
        ([], PLAIN),
        ([JOINED], PLAIN),
        ([detached()], PLAIN),
        ([STEP], PLAIN | ASKED),
        ([JOINED, STEP], PLAIN | ASKED),
        ([FOLLOWS], PLAIN | ASKED),
        ([FOLLOWS, STEP], set()),
        ([FOLLOWS, JOINED], set()),
        ([FOLLOWS, detached()], set()),
    ],
)
def test_the_verdicts_that_a_journal_can_hold(records, possible):
    log = BranchLog(records)
    every = [verdicts for n in range(4) for verdicts in itertools.product(Verdict, repeat=n)]
    assert {verdicts for verdicts in every if lifecycle.is_possible(verdicts, log)} == possible


def test_the_manual_has_every_state_and_where_it_leads():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    section = page.partition("\n## States\n")[2].partition("\n#")[0]
    rows = re.findall(r"(?m)^\| `(\w+)` \|.*\|(.*)\|$", section)
    assert {name: set(re.findall(r"`(\w+)`", following)) for name, following in rows} == {
        state.name: {following.name for following in TRANSITIONS[state].values()} for state in State
    }
