import os
import random
import shlex
import shutil
import time
from datetime import timedelta

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.testing import Fault, FaultyBackend
from tests.campaign.fuzz.framing import without_checksum
from tests.support.processes import cli, cli_json, crash, die, killed_at_write, start, was_killed
from tests.support.scripts import plant, script
from tests.support.sweeps import points
from tests.support.tiers import SEED, amount
from tests.support.trees import Disk, exactly, fill


def commit(store, files, **options):
    with store.transaction(undoable=True, **options) as tx:
        for name, data in files.items():
            tx.delete(name) if data is None else tx.write(name, data)
    return tx.result


def test_history_holds_the_undoable_commits_newest_first(storage):
    with sync.open_store(storage.target) as store:
        # It starts first and commits last.
        with store.transaction(undoable=True, label="slow") as slow:
            slow.write("skills/ab/x", b"1")
            first = commit(store, {"skills/a/x": b"1"}, label="quick")
        with store.transaction() as tx:
            tx.write("plain", b"")
        with store.transaction(undoable=True) as tx:
            tx.write("rolled back", b"")
            tx.publish()
            tx.rollback()
        commit(store, {})
        assert store.history() == [slow.result, first]
        assert store.history("skills/a") == [first]
        assert (store.history(limit=1), store.history(limit=0)) == ([slow.result], [])
        for id in (tx.id, "../x"):
            with pytest.raises(so.NotFoundError, match="history"):
                store.undo(id)


def test_three_applies_undone_in_reverse(tmp_path, disk):
    disk.fill({"s/tool": b"0", "s/private/key": b"k", "s/swap": b"file", "s/same": b"="})
    for name, mode in {"s/tool": 0o750, "s/private": 0o700, "s/private/key": 0o600}.items():
        (disk.root / name).chmod(mode)
    os.setxattr(disk.root / "s/private/key", "user.note", b"mine")
    versions = [
        {"tool": b"1", "same": b"=", "swap/inner/x": b"x"},
        {"tool": b"2", "swap": b"file again", "new/y": b"y"},
        {"only": b"3"},
    ]
    trees, ids = [], []
    for n, files in enumerate(versions):
        trees.append(exactly(disk.root))
        source = fill(tmp_path / str(n), files)
        ids.append(sync.apply_overlay(source, disk.root, into="s", prune=True, undoable=True).id)
    with sync.open_store(disk.root) as store:
        for id, tree in zip(ids[::-1], trees[::-1], strict=True):
            assert store.undo(f" {id.upper()}\n").undoes == id
            assert exactly(disk.root) == tree
    assert os.getxattr(disk.root / "s/private/key", "user.note") == b"mine"


@pytest.mark.parametrize("since", ["edited", "deleted", "recreated", "appended to", "tail edited"])
@pytest.mark.variants(quick=10, slow=5)
def test_an_undo_whose_files_have_changed_is_refused(storage, since):
    storage.fill({"a": b"old", "gone": b"old", "log": b"1", "other": b"old"})
    with sync.open_store(storage.target) as store:
        with store.transaction(undoable=True) as tx:
            tx.write("a", b"new")
            tx.write("other", b"new")
            tx.delete("gone")
            tx.append("log", b"2")
        change = {
            "edited": {"a": b"NEW"},
            "deleted": {"a": None},
            "recreated": {"gone": b"old"},
            "appended to": {"log": b"123"},
            "tail edited": {"log": b"1X"},
        }[since]
        later, before = commit(store, change), storage.files()
        with pytest.raises(so.ConflictError, match="changed since") as caught:
            store.undo(tx.id)
        assert (caught.value.paths, caught.value.retryable) == (tuple(change), False)
        assert storage.files() == before
        store.undo(later.id)
        store.undo(tx.id)
    assert storage.files() == {"a": b"old", "gone": b"old", "log": b"1", "other": b"old"}


def test_an_undo_can_be_undone_and_is_not_done_twice(storage):
    storage.fill({"a": b"old"})
    with sync.open_store(storage.target) as store:
        done = commit(store, {"a": b"new", "made/b": b"new"})
        storage.fill({"made/theirs": b"stays"})
        undone = store.undo(done.id)
        assert storage.files() == {"a": b"old", "made/theirs": b"stays"}
        with pytest.raises(so.ConflictError):
            store.undo(done.id)
        store.undo(undone.id)
    assert storage.files() == {"a": b"new", "made/b": b"new", "made/theirs": b"stays"}


@pytest.mark.parametrize("call", ["step", "commit_with"])
def test_a_transaction_with_custom_steps_is_not_undone(storage, call):
    step = so.Step("send", lambda _: None, landed=lambda _: True)
    with sync.open_store(storage.target, steps=[step]) as store:
        with store.transaction(undoable=True) as tx:
            tx.write("a", b"x")
            getattr(tx, call)(step)
        assert store.history() == [tx.result]
        with pytest.raises(so.InvalidInputError, match="custom steps"):
            store.undo(tx.id)
    assert storage.files() == {"a": b"x"}


def test_random_scripts_are_undone_exactly(tmp_path):
    undone, seeds = 0, range(SEED, SEED + amount(quick=80, campaign=300))
    for seed in seeds:
        chance = random.Random(seed)
        disk = plant(tmp_path / str(seed), chance)
        before = exactly(disk.root)
        with sync.open_store(disk.root, durable=False) as store:
            try:
                with store.transaction(undoable=True) as tx:
                    script(tx, disk, chance)
            except so.InvalidInputError:
                continue
            if store.history():
                after, undo = exactly(disk.root), store.undo(tx.id)
                assert exactly(disk.root) == before, seed
                if store.history()[0].id == undo.id:
                    store.undo(undo.id)
                    assert exactly(disk.root) == after, seed
                undone += 1
    assert undone > len(seeds) / 8


def test_the_history_does_not_share_a_file_with_its_other_names(disk):
    disk.fill({"a": b"old"})
    os.link(disk.root / "a", disk.root / "twin")
    with sync.open_store(disk.root) as store:
        done = commit(store, {"a": b"new"})
        (disk.root / "twin").write_bytes(b"edited")
        store.undo(done.id)
    assert disk.files() == {"a": b"old", "twin": b"edited"}


@pytest.mark.parametrize("damage", ["backup", "entry", "path", "newer"])
def test_damaged_history_undoes_nothing(disk, caplog, damage):
    disk.fill({"a": b"old", "b": b"old"})
    with sync.open_store(disk.root) as store:
        done = commit(store, {"a": b"new", "b": b"new"})
        [entry] = disk.root.glob(".saga/history/*.json")
        file, old, new, error = {
            "backup": (entry.with_name(done.id) / "1", b"old", b"bad", so.StorageError),
            "entry": (entry, b"{", b"[", so.StorageError),
            "path": (entry, b'"path":"a"', b'"path":"../a"', so.StorageError),
            "newer": (entry, b'"format":2', b'"format":3', so.UnsupportedError),
        }[damage]
        file.write_bytes(without_checksum(file.read_bytes()).replace(old, new, 1))
        with pytest.raises(error):
            store.undo(done.id)
        assert len(store.history()) == (damage == "backup") == ("left out" not in caplog.text)
        assert store.gc(keep_last=0).history == (done.id,)
    assert disk.files() == {"a": b"new", "b": b"new"}


@pytest.mark.parametrize("what", ["commit", "undo"])
def test_death_at_each_write(tmp_path, calls, what):
    """The history has an entry if and only if the transaction committed, and it undoes it."""
    old = {"a": b"old", "log": b"1", "folder/x": b"x"}

    def change():
        with sync.transaction(disk.root, undoable=True) as tx:
            tx.write("a", b"new")
            tx.append("log", b"2")
            tx.delete("folder", recursive=True)
            tx.write("new/b", b"b")

    def undo():
        with sync.open_store(disk.root) as store:
            store.undo(store.history()[0].id)

    outcomes = set()
    for n in points():
        shutil.rmtree(tmp_path / "root", ignore_errors=True)
        disk = Disk(tmp_path / "root")
        disk.fill(old)
        if what == "undo":
            change()
        before = exactly(disk.root)
        killed = killed_at_write(calls, n, change if what == "commit" else undo)
        with sync.open_store(disk.root) as store:
            assert not store.recover().unresolved
            committed = len(store.history()) == 1 + (what == "undo")
            assert (exactly(disk.root) != before) == committed
            if committed:
                undo()
            assert exactly(disk.root) == before
            store.gc(older_than=0)
        assert disk.leftovers() in ([], ["history"])
        outcomes.add(committed)
        if not killed:
            break
    assert outcomes == {False, True}


def test_an_undo_finishes_a_commit_that_died_before_its_history(storage):
    storage.fill({"a": b"old"})
    with sync.open_store(storage.target) as store:
        faulty = FaultyBackend(store._inner._backend, Fault(call="finish"))
        with sync.transaction(faulty, undoable=True) as tx:
            tx.write("a", b"new")
        assert store.history() == []
        store.undo(tx.id)
    assert storage.files() == {"a": b"old"}


def test_gc_removes_only_the_history_that_no_limit_protects(storage):
    with sync.open_store(storage.target) as store:
        ids = [commit(store, {"a": b"%d" % n}).id for n in range(4)]
        assert store.gc() == so.GcReport()
        assert store.gc(keep_last=0, older_than=timedelta(hours=1)) == so.GcReport()
        assert store.gc(keep_last=2, older_than=0).history == (ids[1], ids[0])
        store.undo(ids[3])
        assert storage.files() == {"a": b"2"}
        assert len(store.gc(older_than=0).history) == 3
        for bad in ({"keep_last": -1}, {"keep_last": True}, {"older_than": "1d"}):
            with pytest.raises(so.InvalidInputError):
                store.gc(**bad)
    assert storage.leftovers() in ([], ["history"])


def test_gc_spares_all_that_a_pending_transaction_needs(storage):
    storage.fill({"a": b"old", "b": b"old"})
    with sync.open_store(storage.target) as store:
        with pytest.raises(so.RollbackError), store.transaction() as stuck:
            stuck.write("a", b"new")
            stuck.publish()
            storage.fill({"a": b"theirs"})
        with store.transaction() as live:
            live.write("b", b"new")
            live.publish()
            assert store.gc(older_than=0, keep_last=0) == so.GcReport()
            live.rollback()
        [kept] = store.recover(resolve="restore").kept
        assert store.gc(older_than=60) == so.GcReport()
        assert storage.read_kept(kept.location) == b"theirs"
        assert store.gc(older_than=0).kept == (stuck.id,)
    assert storage.files() == {"a": b"old", "b": b"old"}
    assert storage.leftovers() in ([], ["kept"])


def test_gc_spares_what_a_takeover_left_unless_it_is_given_an_age(bucket, monkeypatch):
    def owner():
        with bucket.open(lease=0.5) as store, store.transaction() as tx:
            tx.write("a", b"new")
            tx.publish()
            die()

    assert was_killed(start(owner))
    with bucket.open() as store:
        [id] = store.recover().rolled_back
        assert store.gc() == so.GcReport()
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3601)
        assert store.gc() == store.gc(older_than=7200) == so.GcReport()
        assert store.gc(older_than=3600).leftovers == (id,)
    assert [name for name in bucket.state() if id in name] == []


def test_gc_spares_the_history_that_is_being_undone(storage):
    def collect(name, args, proceed):
        if name in ("open_backup", "prepare"):
            assert store.gc(keep_last=0).history == ()
        return proceed()

    storage.fill({"a": b"old"})
    with sync.open_store(storage.target) as store:
        done = commit(store, {"a": b"new"})
        with sync.open_store(FaultyBackend(store._inner._backend, collect)) as other:
            other.undo(done.id)
    assert storage.files() == {"a": b"old"}


def test_undoing_an_append_leaves_a_later_chmod(disk):
    disk.fill({"log": b"1"})
    with sync.open_store(disk.root) as store:
        with store.transaction(undoable=True) as tx:
            tx.append("log", b"2")
        (disk.root / "log").chmod(0o600)
        store.undo(tx.id)
    assert exactly(disk.root) == {"log": (0o100600, b"1")}


@pytest.mark.slow
def test_the_commands(tmp_path):
    disk = Disk(tmp_path / "it's a $tore")
    disk.fill({"a": b"old"})
    with sync.open_store(disk.root) as store:
        done = commit(store, {"a": b"new"}, label="\x1b[2Jpromote")
    assert [entry["id"] for entry in cli_json("history", disk.root)["history"]] == [done.id]
    listing = cli("history", disk.root).stdout
    assert ("1 modified" in listing, "\x1b" in listing) == (True, False)
    redo = cli("undo", disk.root, "--id", done.id).stdout.partition("undo this with: ")[2]
    assert disk.files() == {"a": b"old"}
    assert cli("undo", disk.root, "--id", done.id).returncode == 3
    assert (cli(*shlex.split(redo)[1:]).returncode, disk.files()) == (0, {"a": b"new"})
    assert cli("undo", disk.root, "--id", "nope").returncode == 2
    assert cli("gc", disk.root, "--older-than", "7").returncode == 2
    assert cli_json("gc", disk.root, "--older-than", "7d")["history"] == []
    crash(disk.root, lambda tx: tx.write("a", b"half"))
    assert len(cli_json("gc", disk.root, "--keep-last", "1")["history"]) == 2
    assert (cli("recover", disk.root).returncode, disk.files()) == (0, {"a": b"new"})
