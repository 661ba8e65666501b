"""A store on a subfolder of another, and one whose root holds another."""

import os

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.mounts import need_root
from tests.support.processes import cli_json, crash
from tests.support.storages import make_storage
from tests.support.trees import Disk

OLD = {"team/skills/a": b"old", "team/skills/b": b"old", "team/other": b"old"}


class Side:
    """One of the two stores. Its paths are given from ``team/skills``."""

    def __init__(self, storage, root, start):
        self.start = start
        if isinstance(storage, Disk):
            self.target, self.options = storage.root / root, {}
        else:
            self.target = f"{storage.url}/{root}".rstrip("/")
            self.options = {"storage_options": storage.options, "lease": 1.0}

    def __truediv__(self, name):
        return self.start + name

    def open(self, **more):
        return sync.open_store(self.target, **self.options, **more)

    def transaction(self, **more):
        return sync.transaction(self.target, **self.options, **more)

    def half_change(self, tx):
        tx.write(self / "a", "uncommitted")
        tx.delete(self / "b")
        tx.write(self / "c", "uncommitted")

    def crash(self):
        crash(self.target, self.half_change, **self.options)


@pytest.fixture(params=["local", "minio", "sftp"])
def storage(request, tmp_path):
    (storage := make_storage(request.param, tmp_path)).fill(OLD)
    return storage


@pytest.fixture(params=["outer writes", "inner writes"])
def sides(request, storage):
    both = Side(storage, "", "team/skills/"), Side(storage, "team/skills", "")
    return both if request.param == "outer writes" else both[::-1]


def files(storage):
    return {name: data for name, data in storage.files().items() if ".saga" not in name}


def test_a_writer_waits_for_the_other_store(storage, sides):
    one, other = sides
    with other.transaction() as tx:  # It may remember that it had no neighbour.
        tx.write(other / "a", "old")
    with one.transaction() as first:
        one.half_change(first)
        first.publish()
        with pytest.raises(so.ConflictError) as caught:
            with other.transaction(wait_timeout=0.2) as second:
                second.write(other / "a", second.read(other / "a") + b"!")
        assert caught.value.reason is so.ConflictReason.BUSY
        with other.transaction() as third:
            third.write(other / "unrelated", "new")
        first.rollback()
    assert files(storage) == OLD | {"team/skills/unrelated": b"new"}


def test_a_listing_does_not_commit_on_what_is_uncommitted(storage, sides):
    one, other = sides
    with one.transaction() as first:
        first.write(one / "c", "uncommitted")
        first.publish()
        with pytest.raises(so.ConflictError):
            with other.transaction(wait_timeout=0.2) as second:
                second.write(other / "index", "\n".join(second.list()))
        first.rollback()
    assert files(storage) == OLD


def test_a_snapshot_shows_what_the_other_store_has_committed(sides):
    one, other = sides
    with one.transaction() as tx, other.open(read_only=True) as store:
        one.half_change(tx)
        tx.publish()
        seen = {path: data for path, data in store.snapshot().items() if path != "team/other"}
        assert seen == {other / "a": b"old", other / "b": b"old"}


@pytest.mark.variants(quick=8, slow=1)
@pytest.mark.parametrize("by", ["read", "list", "write", "recover"])
def test_a_crash_in_the_other_store_is_recovered(storage, sides, by):
    one, other = sides
    one.crash()
    with other.open() as store:
        if by == "recover":
            [pending] = store.pending()
            assert pending.state == "interrupted"
            assert pending.paths == tuple(other / name for name in "abc")
            assert store.recover().rolled_back == (pending.id,)
        with store.transaction() as tx:
            if by == "read":
                assert tx.read(other / "a") == b"old"
            elif by == "list":
                assert other / "b" in tx.list()
            elif by == "write":
                tx.write(other / "b", "old")
        assert store.pending() == []
    assert files(storage) == OLD


def test_what_the_outer_store_does_elsewhere_is_not_the_inner_ones_affair(disk):
    disk.fill(OLD)
    crash(disk.root, lambda tx: tx.write("team/other", "uncommitted"))
    with sync.open_store(disk.root / "team/skills") as store:
        assert store.pending() == []
        assert store.recover().rolled_back == ()
    assert cli_json("status", disk.root / "team")["exit_code"] != 0


@pytest.mark.parametrize("sticky", [True, False])
def test_in_a_place_like_tmp_a_strangers_journal_is_not_obeyed(disk, sticky):
    need_root()
    disk.fill({"mine/a": b"old"})
    crash(disk.root, lambda tx: tx.write("mine/a", "theirs"))
    os.chown(disk.root / ".saga", 61001, 61001)
    disk.root.chmod(0o1777 if sticky else 0o777)
    with sync.transaction(disk.root / "mine") as tx:
        assert tx.read("a") == (b"theirs" if sticky else b"old")
