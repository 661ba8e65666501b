"""A transaction whose cleanup fails has ended all the same, and stands in nobody's way."""

import contextlib
import os

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.testing import FaultyBackend
from tests.support.processes import cli_json
from tests.support.reports import unsettled
from tests.support.trees import Disk


def never_finishing(name, args, proceed):
    if name == "finish":
        raise PermissionError("nothing may be deleted")
    return proceed()


def write(store, data, **options):
    with store.transaction(wait_timeout=5, **options) as tx:
        tx.write("a", data)
    return tx.id


@pytest.mark.variants(quick=None, slow=2)
@pytest.mark.parametrize("commits", [True, False], ids=["committed", "rolled-back"])
def test_later_writes_land_and_outlast_the_cleanup(storage, commits):
    storage.fill({"a": b"old", "b": b"old"})
    with sync.open_store(storage.target) as store:
        with sync.open_store(FaultyBackend(store._inner._backend, never_finishing)) as faulty:
            with faulty.transaction(undoable=True) as tx:
                tx.write("a", b"first")
                tx.write("b", b"first")
                tx.publish()
                if not commits:
                    tx.rollback()
            # The same bytes again, which a repeated rollback would take for its own.
            write(faulty, b"second")
            write(faulty, b"first")
            assert tx.id in [pending.id for pending in unsettled(faulty)]
        store.recover()
        assert store.pending() == []
        assert [commit.id for commit in store.history()] == [tx.id] * commits
    assert storage.files() == {"a": b"first", "b": b"first" if commits else b"old"}


@pytest.mark.parametrize("spoil", [lambda path: path.symlink_to("gone"), lambda path: path.touch()])
def test_a_history_that_cannot_be_written_is_written_later(disk, spoil):
    disk.fill({"a": b"old"})
    with sync.open_store(disk.root) as store:
        spoil(history := disk.root / ".saga/history")
        id = write(store, b"first", undoable=True)
        write(store, b"second")
        write(store, b"first")
        answer = cli_json("recover", disk.root)
        assert (answer["exit_code"], answer["unresolved"][0]["state"]) == (4, "committed")
        history.unlink()
        assert store.recover().committed == (id,)
        store.undo(id)
    assert disk.files() == {"a": b"old"}


def test_a_full_disk_stops_neither_recovery_nor_a_write_that_fits(mounts):
    mount, waited = mounts.tmpfs(size="4m"), 0
    for free in range(24):
        disk = Disk(mount / str(free))
        disk.fill({"a": b"old", "spare": bytes(3 * 4096)})
        with sync.open_store(disk.root) as store:
            (filler := mount / "filler").write_bytes(
                bytes((os.statvfs(mount).f_bavail - free) * 4096)
            )
            with contextlib.suppress(so.StorageError), store.transaction(undoable=True) as tx:
                tx.write("a", b"first")
                for n in range(60):  # Its entry is larger than the later write.
                    tx.write(f"{n:0200}", b"")
            store.recover()
            if store.pending():
                waited += 1
                (disk.root / "spare").unlink()
                write(store, b"second")
                assert disk.files()["a"] == b"second"
            filler.unlink()
            store.recover()
            assert store.pending() == []
    assert waited
