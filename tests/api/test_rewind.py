"""Going back over several commits, in a history that may have holes."""

import itertools
import time

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._recovery import journals
from tests.support.processes import killed_at_write
from tests.support.sweeps import points
from tests.support.trees import Disk

START = {"a": b"0", "log": b"start\n", "0": b"moves"}


@pytest.fixture
def store(storage):
    storage.fill(START)
    with sync.open_store(storage.target) as opened:
        yield opened


def commit(store, work, undoable=True):
    with store.transaction(undoable=undoable) as tx:
        work(tx)
    return tx.id


def turns(store, count):
    def turn(tx):
        tx.write("a", str(n + 1))
        tx.append("log", f"{n}\n")
        tx.move(str(n), str(n + 1))

    ids = []
    for n in range(count):  # noqa: B007
        ids.append(commit(store, turn))
    return ids


@pytest.mark.variants(quick=2, slow=1)
def test_twenty_commits_go_back_as_one_that_can_be_undone(storage, store):
    earlier = commit(store, lambda tx: tx.write("earlier", "stays"))
    ids, end = turns(store, 20), storage.files()
    assert (store.read("a", before=ids[7]), store.read("7", before=ids[7])) == (b"7", b"moves")
    assert store.read("log", before=ids[2]) == b"start\n0\n1\n"
    with pytest.raises(so.NotFoundError):
        store.read("8", before=ids[7])
    rewound = store.rewind(ids[0])
    assert storage.files() == START | {"earlier": b"stays"}
    undone = {entry.id: entry.undone_by for entry in store.history()}
    assert undone == dict.fromkeys(ids, rewound.id) | dict.fromkeys([earlier, rewound.id])
    store.undo(rewound.id)
    assert storage.files() == end
    assert {entry.undone_by for entry in store.history() if entry.id in ids} == {None}


@pytest.mark.parametrize("when", ["between", "after"])
@pytest.mark.parametrize("hole", ["outside", "not undoable"])
@pytest.mark.parametrize("path", ["a", "log"])
@pytest.mark.variants(quick=12, slow=2)
def test_it_never_erases_a_change_that_the_history_lacks(storage, store, path, hole, when):
    def change(tx):
        tx.write("a", tx.read("a") + b"+")
        tx.append("log", "+\n")

    def edit():
        edited = storage.files()[path] + b"theirs"
        if hole == "outside":
            storage.fill({path: edited})
        else:
            commit(store, lambda tx: tx.write(path, edited), undoable=False)

    first = commit(store, change)
    for act in (edit, lambda: commit(store, change))[:: 1 if when == "between" else -1]:
        act()
    end = storage.files()
    with pytest.raises(so.ConflictError) as conflict:
        store.rewind(first)
    assert (list(conflict.value.paths), storage.files()) == ([path], end)
    if when == "after":
        assert store.read(path, before=first) == START[path]
    else:
        with pytest.raises(so.ConflictError, match="not known"):
            store.read(path, before=first)
    forced = store.rewind(first, force=True)
    assert storage.files() == START
    store.undo(forced.id)
    assert storage.files() == end


def test_a_hole_on_another_path_stays(storage, store):
    [first, _] = turns(store, 2)
    storage.fill({"theirs": b"theirs"})
    store.rewind(first)
    assert storage.files() == START | {"theirs": b"theirs"}


def test_a_forced_undo_goes_past_an_edit_and_its_undo_brings_that_back(storage, store):
    id = commit(store, lambda tx: tx.write("a", "ours"))
    storage.fill({"a": b"theirs"})
    forced = store.undo(id, force=True)
    assert storage.files() == START
    store.undo(forced.id)
    assert storage.files()["a"] == b"theirs"


def test_an_id_that_the_history_lacks(store):
    id = commit(store, lambda tx: tx.write("a", "1"), undoable=False)
    for call in (store.rewind, store.diff, lambda id: store.read("a", before=id)):
        with pytest.raises(so.NotFoundError, match="history"):
            call(id)


def test_a_commit_to_several_stores_is_not_split_unasked(storage, store, tmp_path):
    id = commit(store, lambda tx: (tx.write("a", "1"), tx.join(tmp_path / "b").write("b", "b")))
    with pytest.raises(so.InvalidInputError, match="alone"):
        store.rewind(id)
    store.rewind(id, alone=True)
    assert (storage.files(), (tmp_path / "b/b").read_text()) == (START, "b")


def test_the_order_does_not_rest_on_the_clock(storage, store, monkeypatch):
    ticks, now = itertools.count(), journals.now()
    monkeypatch.setattr(journals, "now", lambda: now - next(ticks) * 60_000_000)
    ids = []
    for name in "xyzx":
        with sync.open_store(storage.target) as other:
            ids.append(commit(other, lambda tx, name=name: tx.append(name, name)))
    assert [entry.id for entry in store.history()] == ids[::-1]
    store.rewind(ids[1])
    assert storage.files() == START | {"x": b"x"}


def test_death_at_each_write_of_a_rewind(tmp_path, calls):
    def rewind():
        with sync.open_store(disk.root) as store:
            store.rewind(ids[0])

    states = []
    for n in points(densely=3):
        (disk := Disk(tmp_path / str(n))).fill(START)
        with sync.open_store(disk.root, durable=False) as store:
            ids, end = turns(store, 20), disk.files()
            killed = killed_at_write(calls, n, rewind)
            store.recover()
            states.append([end, START].index(disk.files()))
            assert len(store.history()) == 20 + states[-1]
        if not killed:
            break
    assert states == sorted(states)
    assert set(states) == {0, 1}


def test_a_file_that_the_history_meets_only_later_is_judged_by_its_time(storage):
    storage.fill({"same": b"same", "later": b"same", "edited": b"old", "theirs": b"old"})
    with sync.open_store(storage.target) as store:
        id = commit(store, lambda tx: tx.write("other", "other"))
        time.sleep(1.05 if "://" in store.location else 0.02)
        storage.fill({"theirs": b"new", "also theirs": b"new"})
        commit(store, lambda tx: (tx.write("edited", "new"), tx.write("new", "new")), False)
        commit(store, lambda tx: [tx.append(p, "!") for p in ("edited", "later", "also theirs")])
        assert store.read("same", before=id) == store.read("later", before=id) == b"same"
        for path in ("edited", "new", "theirs", "also theirs"):
            with pytest.raises(so.ConflictError, match="outside the history"):
                store.read(path, before=id)


def test_a_file_that_was_renamed_into_place_is_not_taken_for_the_old_one(disk):
    disk.fill({"a": b"old", "b": b"other"})
    with sync.open_store(disk.root) as store:
        id = commit(store, lambda tx: tx.write("other", "other"))
        time.sleep(0.02)
        (disk.root / "b").rename(disk.root / "a")
        with pytest.raises(so.ConflictError, match="outside the history"):
            store.read("a", before=id)


def test_a_directory_that_came_and_went_where_a_file_was(disk):
    disk.fill({"d/a": b"old"})
    with sync.open_store(disk.root) as store:
        id = commit(store, lambda tx: tx.delete("d", recursive=True))
        disk.fill({"d/a/h": b"h"})
        commit(store, lambda tx: tx.delete("d/a", recursive=True))
        with pytest.raises(so.ConflictError, match="'d/a'"):
            store.rewind(id)
        store.rewind(id, force=True)
    assert disk.files() == {"d/a": b"old"}
