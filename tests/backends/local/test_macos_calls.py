"""What only macOS does, injected into the real calls of this system."""

import errno
import fcntl
import os
import types

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay_backends.local import _system
from saga_overlay_backends.local._volume import Volume
from tests.support.faults import fail

F_FULLFSYNC = 51


@pytest.fixture
def mac(monkeypatch, calls):
    """A full flush is a call named ``full``."""

    def control(descriptor, command, *args):
        if command != F_FULLFSYNC:
            fail(errno.EINVAL)
        calls.around("full", os.fsync, descriptor)

    commands = {"F_FULLFSYNC": F_FULLFSYNC, "F_GETPATH": 50, "fcntl": control}
    system = types.SimpleNamespace(platform="darwin", is_finalizing=lambda: False)
    monkeypatch.setattr(_system, "fcntl", types.SimpleNamespace(**vars(fcntl) | commands))
    monkeypatch.setattr(_system, "sys", system)
    calls.volume = Volume()
    return calls


def flushes(mac, root, work, **options):
    def record(name, args, proceed):
        result = proceed()
        if name in ("fsync", "full", "rename_with"):
            seen.append(name)
        return result

    seen = []
    with sync.open_store(root) as store, mac.hooked(record), store.transaction(**options) as tx:
        work(tx)
    return seen


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize(
    ("ending", "barriers"), [("commit", 3), ("undoable", 6), ("rollback", 5)], ids=str
)
def test_each_barrier_ends_with_one_full_flush(mac, disk, count, ending, barriers):
    def work(tx):
        for name in files:
            tx.write(name, b"new")
        if ending == "rollback":
            tx.publish(), tx.rollback()

    disk.fill(files := {f"{n}/a": b"old" for n in range(count)})
    seen = flushes(mac, disk.root, work, undoable=ending == "undoable")
    assert (seen.count("full"), seen[-1]) == (barriers, "full")
    assert seen.count("fsync") >= 2 * count
    assert "fsync rename_with" not in " ".join(seen)


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.EIO])
def test_only_a_full_flush_that_is_not_supported_falls_back(mac, disk, code):
    disk.fill({"a": b"old"})
    with sync.open_store(disk.root) as store:
        with mac.once("full", before=lambda: fail(code)):
            try:
                store.run(lambda tx: tx.write("a", b"new"))
            except so.StorageError:
                assert code == errno.EIO
    assert disk.files() == {"a": b"old" if code == errno.EIO else b"new"}


def test_every_create_is_tried_again_after_a_lost_race(mac, disk):
    def hook(name, args, proceed):
        if name == "create" and args[0] not in raced:
            raced.add(args[0])
            fail(errno.ENOENT)
        raced.discard(args[0] if name == "create" else None)
        return proceed()

    raced = set()
    disk.fill({"a": b"old", "log": b"1"})
    with mac.hooked(hook), sync.open_store(disk.root) as store:
        with store.transaction(undoable=True) as tx:
            tx.write("a", b"new"), tx.write("d/b", b"new"), tx.append("log", b"2")
            tx.detach(ttl=60)
        with store.resume(tx.id):
            pass
        assert disk.files() == {"a": b"new", "d/b": b"new", "log": b"12"}
        store.undo(tx.id)
    assert (disk.files(), raced) == ({"a": b"old", "log": b"1"}, set())


def test_a_directory_that_is_really_gone_is_not_tried_for_ever(mac, tmp_path):
    (folder := tmp_path / "gone").mkdir()
    directory = os.open(folder, os.O_RDONLY)
    folder.rmdir()
    with pytest.raises(FileNotFoundError):
        _system.Place(directory, "a").open(os.O_WRONLY | os.O_CREAT)
    os.close(directory)
