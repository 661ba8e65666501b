"""Nothing deletes the only copy of a file unasked."""

import time

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._commit.coordinator import Coordinator
from saga_overlay._history.history import History
from tests.support.processes import cli, cli_json
from tests.support.trees import fill

DAY = 86_400


@pytest.fixture
def clock(monkeypatch):
    """Sets the wall clock to so many days from now."""
    real = time.time_ns

    def set_to(days):
        monkeypatch.setattr(time, "time_ns", lambda: real() + int(days * DAY * 10**9))
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)

    return set_to


@pytest.fixture
def store(storage):
    with sync.open_store(storage.target) as opened:
        yield opened


def commit(store, *, as_apply=True):
    """As the command does it, unless that is declined."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Coordinator, "transient", property(lambda _: as_apply, lambda *_: None), False
        )
        with store.transaction(undoable=True) as tx:
            tx.write("a", tx.id)
    if as_apply:
        History(store._inner._backend).trim(tx.id)
    return tx.id


def ids(store):
    return [commit.id for commit in store.history()][::-1]


def test_a_kept_version_goes_only_when_an_age_is_given(storage, store, clock):
    storage.fill({"a": b"old"})
    with pytest.raises(so.RollbackError), store.transaction() as tx:
        tx.write("a", b"new")
        tx.publish()
        storage.fill({"a": b"theirs"})
    [kept] = store.recover(resolve="restore").kept
    clock(400)
    assert store.gc().kept == store.gc(keep_last=0).kept == ()
    assert store.gc(older_than=500 * DAY).kept == ()
    assert storage.read_kept(kept.location) == b"theirs"
    assert store.gc(older_than=300 * DAY).kept == (tx.id,)


def test_backups_that_have_lost_their_entry_go_only_when_an_age_is_given(disk, clock):
    disk.fill({"a": b"old"})
    with sync.open_store(disk.root) as store:
        id = commit(store)
        next(disk.root.glob(".saga/history/*.json")).unlink()
        clock(400)
        assert store.gc() == so.GcReport()
        assert [path.read_bytes() for path in disk.root.glob(".saga/history/*/*")] == [b"old"]
        assert store.gc(older_than=0).leftovers == (id,)


def test_an_apply_goes_once_it_is_both_past_the_last_ten_and_old(store, clock):
    other = commit(store, as_apply=False)
    applies = [commit(store) for _ in range(11)]
    clock(29.9)
    applies.append(commit(store))
    assert ids(store) == [other, *applies]
    clock(30.1)
    applies.append(commit(store))
    assert ids(store) == [other, *applies[-10:]]


def test_the_latest_applies_stay_when_the_clock_has_gone_back(store, clock):
    applies = [commit(store) for _ in range(10)]
    clock(-400)
    applies += [commit(store) for _ in range(2)]
    assert ids(store) == applies
    clock(0)
    applies.append(commit(store))
    assert ids(store) == applies


def test_its_own_entry_stays_even_if_ten_rivals_and_a_month_overtake_it(store, clock):
    own, _, *later = [commit(store) for _ in range(12)]
    clock(31)
    History(store._inner._backend).trim(own)
    assert ids(store) == [own, *later]


@pytest.mark.slow
def test_the_commands(disk, tmp_path, clock):
    with sync.open_store(disk.root) as store:
        clock(-31)
        old = [commit(store) for _ in range(10)]
        clock(0)
        new = cli_json("apply", fill(tmp_path / "source", {"a": b"new"}), disk.root)["commit"]["id"]
        assert "give --older-than" in cli("gc", disk.root).stdout
        assert ids(store) == [*old[1:], new]
