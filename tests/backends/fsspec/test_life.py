"""The table of a remote session's stages, and the way that real sessions take through it."""

import itertools

import pytest

from saga_overlay import sync
from saga_overlay_backends.fsspec._life import TRANSITIONS, Change, Role, Stage, after
from saga_overlay_backends.fsspec._session import RemoteSession


def reachable(stage):
    found = {stage}
    while more := {following for one in found for following in TRANSITIONS[one].values()} - found:
        found |= more
    return found


def test_every_stage_is_reached_and_can_end():
    assert reachable(Stage.NEW) == set(Stage)
    assert {after(stage, Change.END) for stage in Stage} == {Stage.ENDED}


def test_a_claim_needs_a_lease_and_a_lease_is_sent_once():
    def allowing(change):
        return {stage for stage in Stage if change in TRANSITIONS[stage]}

    assert allowing(Change.SEND_LEASE) == {Stage.NEW}
    assert allowing(Change.CLAIM) == allowing(Change.WITHDRAW) == {Stage.LEASED, Stage.CLAIMED}
    assert Stage.NEW not in reachable(Stage.LEASED)


@pytest.mark.parametrize("stage", [Stage.SUPERSEDED, Stage.STRANDED, Stage.ENDED])
def test_a_lease_that_is_gone_never_comes_back(stage):
    assert reachable(stage) == {stage, Stage.ENDED}


def test_a_change_outside_the_table_raises():
    for stage, change in itertools.product(Stage, Change):
        if change not in TRANSITIONS[stage]:
            with pytest.raises(AssertionError, match=f"{change.name} when it is {stage.name}"):
                after(stage, change)


def test_what_each_role_knows():
    assert {role: (role.has_adopted, role.is_owner) for role in Role} == {
        Role.CREATOR: (False, True),
        Role.RECOVERER: (True, False),
        Role.RESUMER: (True, True),
    }


@pytest.fixture
def lives(monkeypatch):
    """By session: its role and stage after each move, without repetitions."""
    found, move = {}, RemoteSession._move

    def recording(session, change):
        move(session, change)
        found.setdefault(session, {})[session._role, session._stage] = None

    monkeypatch.setattr(RemoteSession, "_move", recording)
    return found


def test_the_lives_of_a_creator_and_of_a_resumer(tmp_path, lives):
    with sync.open_store(f"memory://{tmp_path.name}") as store:
        with store.transaction() as tx:
            tx.write("a", "one")
            id = tx.detach(ttl=60)
        with store.resume(id) as tx:
            tx.write("b", "two")
        assert store.list() == ["a", "b"]
    creator, *_, resumer = map(list, lives.values())
    assert creator == [(Role.CREATOR, s) for s in (Stage.LEASED, Stage.CLAIMED, Stage.ENDED)]
    assert resumer == [(Role.RESUMER, Stage.CLAIMED), (Role.RESUMER, Stage.ENDED)]
