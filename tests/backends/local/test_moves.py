"""On disk a move is a rename."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.mounts import need_root
from tests.support.processes import as_nobody, crash
from tests.support.reports import report_of
from tests.support.trees import plant, planted

SIZES = pytest.mark.parametrize("data", [b"one\n", b"one\n" * 300_000], ids=["small", "large"])


def identity(path):
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_blocks, status.st_nlink


@pytest.mark.parametrize("source", ["d/image", "d"])
def test_it_is_the_same_file_and_is_never_read(disk, calls, source):
    plant(disk.root, {"d/image": b""})
    os.truncate(disk.root / "d/image", 1 << 40)
    os.link(disk.root / "d/image", disk.root / "twin")
    before, target = identity(disk.root / "d/image"), source.replace("d", "e", 1)
    with sync.open_store(disk.root) as store:
        with store.transaction(undoable=True) as tx:
            tx.move(source, target)
        assert identity(disk.root / "e/image") == before
        assert {(c.path, c.size) for c in tx.result.changes} == {
            ("d/image", None),
            ("e/image", 1 << 40),
        }
        store.undo(tx.id)
        with store.transaction() as tx:
            tx.move(source, target)
            tx.publish()
            tx.rollback()
    assert identity(disk.root / "d/image") == before


@SIZES
@pytest.mark.parametrize("ending", ["commit", "rollback", "crash"])
def test_a_writer_loses_no_line(disk, data, ending):
    plant(disk.root, {"log": data, "log.1": b"older"})

    def rotate(tx):
        tx.move("log", "log.1", overwrite=True)
        tx.write("log", b"")
        daemon.write(b"two\n")
        tx.publish()
        daemon.write(b"three\n")

    with open(disk.root / "log", "ab", buffering=0) as daemon, sync.open_store(disk.root) as store:
        if ending == "crash":
            crash(disk.root, rotate)
            assert store.snapshot()["log"] == data + b"two\n"
            assert not store.recover().kept
        else:
            with store.transaction() as tx:
                rotate(tx)
                if ending == "rollback":
                    tx.rollback()
        daemon.write(b"four\n")
    whole = data + b"two\nthree\nfour\n"
    rotated = {"log": b"", "log.1": whole}
    assert planted(disk.root) == (
        rotated if ending == "commit" else {"log": whole, "log.1": b"older"}
    )
    assert not (disk.root / ".saga/kept").exists()


@SIZES
def test_a_file_that_replaces_the_moved_one_is_a_conflict_and_survives(disk, data):
    plant(disk.root, {"a": data, "theirs": b"theirs"})
    with pytest.raises(so.RollbackError), sync.transaction(disk.root) as tx:
        tx.move("a", "b")
        tx.publish()
        (disk.root / "theirs").rename(disk.root / "b")
    assert planted(disk.root) == {"a": data, "b": b"theirs"}


@SIZES
def test_a_move_and_a_later_rewrite_are_undone(disk, data):
    plant(disk.root, {"a": data})
    with sync.open_store(disk.root) as store:
        with store.transaction(undoable=True) as tx:
            tx.move("a", "b")
            tx.publish()
            tx.write("b", b"new")
        store.undo(tx.id)
    assert planted(disk.root) == {"a": data}


@SIZES
@pytest.mark.variants(quick=4, slow=2)
def test_an_undo_waits_for_that_of_a_later_change(storage, data):
    storage.fill({"a": data})
    with sync.open_store(storage.target) as store:
        with store.transaction(undoable=True) as move:
            move.move("a", "b")
        for other in (data + b"more", data[::-1]):
            with store.transaction(undoable=True) as later:
                later.write("b", other)
            with pytest.raises(so.ConflictError):
                store.undo(move.id)
            store.undo(later.id)
        store.undo(move.id)
    assert storage.files() == {"a": data}


@SIZES
@pytest.mark.parametrize("moves", [["ab"], ["bc", "ab"], ["at", "ba", "tb"]], ids=str)
@pytest.mark.parametrize("where", [0, 0.5], ids=["unlike", "alike-at-both-ends"])
def test_a_copy_of_a_crashed_store_is_recovered_or_left_whole(disk, tmp_path, data, moves, where):
    other = bytearray(data)
    other[int(len(data) * where)] ^= 1
    plant(disk.root, old := {"a": data, "b": bytes(other)})
    crash(disk.root, lambda tx: [tx.move(*names, overwrite=True) for names in moves])
    copy = shutil.copytree(disk.root, tmp_path / "copy")
    with sync.open_store(copy) as store:
        unresolved = report_of(store).unresolved
    if unresolved:
        assert where and len(data) > 1 << 20 and len(moves) > 1
        assert {*old.values()} <= {p.read_bytes() for p in copy.rglob("*") if p.is_file()}
    else:
        assert planted(copy) == old


@SIZES
@pytest.mark.parametrize("then", [lambda tx: tx.write("c", b"ours"), lambda tx: tx.delete("c")])
def test_an_edit_of_a_moved_file_is_not_destroyed_by_a_later_batch(disk, data, then):
    plant(disk.root, {"a": data})
    with pytest.raises(so.ConflictError), sync.transaction(disk.root) as tx:
        tx.move("a", "b")
        tx.publish()
        (disk.root / "b").write_bytes(data[::-1])
        tx.move("b", "c")
        tx.publish()
        then(tx)
    assert planted(disk.root) == {"a": data[::-1]}


def test_a_chain_of_moves_needs_no_backup(disk):
    plant(disk.root, {"a": b""})
    os.truncate(disk.root / "a", 1 << 30)
    before = identity(disk.root / "a")
    with sync.open_store(disk.root) as store:
        with store.transaction(undoable=True) as tx:
            for names in ("ab", "bc", "cd"):
                tx.move(*names)
                tx.publish()
        store.undo(tx.id)
    assert identity(disk.root / "a") == before


def test_a_refused_move_in_a_sticky_directory_rolls_back(root):
    need_root()

    def move():
        with pytest.raises(so.StorageError), sync.transaction(root) as tx:
            tx.move("a", "b")

    plant(root, {"a": b"x"}).chmod(0o1777)
    (root / "a").chmod(0o666)
    as_nobody(root, move)
    assert planted(root) == {"a": b"x"}


@pytest.fixture
def root():
    """One that other users can reach."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_a_move_onto_its_own_other_name(disk):
    plant(disk.root, {"a": b"x"})
    os.link(disk.root / "a", disk.root / "b")
    with sync.transaction(disk.root) as tx:
        tx.move("a", "b", overwrite=True)
    assert planted(disk.root) == {"b": b"x"}


def test_a_file_that_may_not_be_linked_is_copied(disk, calls):
    def refuse(name, args, proceed):
        if name == "link" and args[0] == "a":
            raise PermissionError(errno.EPERM, "protected")
        return proceed()

    plant(disk.root, {"a": b"x"})
    with calls.hooked(refuse), sync.transaction(disk.root) as tx:
        tx.move("a", "b")
    assert planted(disk.root) == {"b": b"x"}
