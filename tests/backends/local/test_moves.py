"""On disk a move is a rename."""

import errno
import os
import shutil

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.processes import crash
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
def test_an_undo_refuses_a_moved_file_that_has_grown(disk, data):
    plant(disk.root, {"a": data})
    with sync.open_store(disk.root) as store:
        with store.transaction(undoable=True) as tx:
            tx.move("a", "b")
        (disk.root / "b").write_bytes(data + b"more")
        with pytest.raises(so.ConflictError):
            store.undo(tx.id)


@SIZES
def test_a_copy_of_a_crashed_store_recovers(disk, tmp_path, data):
    plant(disk.root, {"a": data, "b": b"old"})
    crash(disk.root, lambda tx: tx.move("a", "b", overwrite=True))
    shutil.copytree(disk.root, tmp_path / "copy")
    with sync.open_store(tmp_path / "copy") as store:
        store.recover()
    assert planted(tmp_path / "copy") == {"a": data, "b": b"old"}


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
