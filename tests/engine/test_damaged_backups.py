"""A backup or a history entry that is not what was written is never put in place."""

import contextlib
import json
import os
import secrets

import fsspec
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.testing import Fault, FaultyBackend
from tests.support.processes import crash
from tests.support.reports import unsettled
from tests.support.storages import CONDITIONAL, on
from tests.support.sweeps import points

OLD = b"the old content"
LARGE = OLD * 100_000
DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[: data.index(OLD) + 3],
    "flipped": lambda data: data.replace(b"old", b"olD", 1),
}


class Remote:
    """A store in fsspec's memory file system, which the remote backend serves."""

    def __init__(self):
        self.fs, self.root = fsspec.filesystem("memory"), f"/{secrets.token_hex(6)}"
        self.target = f"memory:/{self.root}"

    def fill(self, files):
        self.fs.pipe({f"{self.root}/{name}": data for name, data in files.items()})

    def files(self):
        names = [key.removeprefix(f"{self.root}/") for key in self.fs.find(self.root)]
        return {n: self.fs.cat_file(f"{self.root}/{n}") for n in names if not n.startswith(".saga")}

    def read_kept(self, location):
        return self.fs.cat_file(location)


@pytest.fixture(params=["disk", "remote"])
def place(request, disk):
    if request.param == "disk":
        yield disk
        return
    yield (remote := Remote())
    remote.fs.rm(remote.root, recursive=True)


def spoil(place, how, *, alone=False):
    """Damage the backup of the old content. Return a function that puts an intact one back."""
    fs = getattr(place, "fs", None) or fsspec.filesystem("file")
    # On disk it may have several names.
    key = next(key for key in fs.find(f"{place.root}/.saga") if OLD in fs.cat_file(key))
    intact = fs.cat_file(key)
    if alone:
        fs.rm_file(key)
    fs.pipe_file(key, DAMAGE[how](intact))
    return lambda: fs.pipe_file(key, intact)


def abandon(target, work):
    """Leave a published transaction whose owner could do nothing more."""
    with sync.open_store(target) as store:
        faulty = FaultyBackend(store._inner._backend)
        with contextlib.suppress(so.RollbackError), sync.transaction(faulty) as tx:
            work(tx)
            tx.publish()
            faulty.hook = Fault(for_good=True)
            tx.rollback()


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("new", [{"a": b"new"}, {}], ids=["replaced", "deleted"])
def test_recovery_leaves_the_file_alone_and_keeps_what_is_left_of_the_backup(place, how, new):
    place.fill({"a": OLD})
    abandon(place.target, lambda tx: tx.write("a", b"new") if new else tx.delete("a"))
    spoil(place, how)
    with sync.open_store(place.target) as store:
        for resolve in (None, "restore"):
            [stuck] = unsettled(store, resolve=resolve)
            assert "backup is damaged" in stuck.recovery.rollback_failures[0].message
            assert (stuck.recovery.backups[0].backup_exists, place.files()) == (True, new)
        [kept] = store.recover(resolve="keep-current").kept
    assert (place.files(), place.read_kept(kept.location)) == (new, DAMAGE[how](OLD))


@pytest.mark.parametrize("old", [OLD, LARGE], ids=["small", "large"])
def test_a_rollback_refuses_it_too_and_an_intact_backup_repairs_that(place, old):
    place.fill({"a": old})
    with sync.open_store(place.target) as store:
        with pytest.raises(so.RollbackError, match="damaged"), store.transaction() as tx:
            tx.write("a", b"new")
            tx.publish()
            mend = spoil(place, "flipped")
            tx.rollback()
        assert place.files() == {"a": b"new"}
        mend()
        assert store.recover().rolled_back == (tx.id,)
    assert place.files() == {"a": old}


def test_rot_that_leaves_size_and_time_alone_is_noticed(disk):
    disk.fill({"a": LARGE})
    with open(disk.root / "a", "r+b", buffering=0) as file:
        before = os.fstat(file.fileno())
        crash(disk.root, lambda tx: tx.write("a", b"new"))
        file.write(b"T")
        os.utime(file.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))
    with sync.open_store(disk.root) as store:
        assert len(unsettled(store)) == 1
    assert disk.files() == {"a": b"new"}


def test_what_was_appended_through_an_open_descriptor_is_no_damage(disk):
    disk.fill({"log": OLD})
    with open(disk.root / "log", "ab", buffering=0) as log:
        crash(disk.root, lambda tx: tx.write("log", b"new"))
        log.write(b", and more")
    with sync.open_store(disk.root) as store:
        assert len(store.recover().rolled_back) == 1
    assert disk.files() == {"log": OLD + b", and more"}


def test_a_moved_file_with_a_damaged_backup_keeps_its_intact_copy(place):
    place.fill({"a": OLD})
    abandon(place.target, lambda tx: tx.move("a", "b"))
    # On disk the backup is the moved file itself, and an edit in place would be one of that.
    spoil(place, "flipped", alone=True)
    with sync.open_store(place.target) as store:
        assert len(unsettled(store)) == 1
        assert place.files() == {"b": OLD}
        report = store.recover(resolve="keep-current")
    assert OLD in [place.read_kept(kept.location) for kept in report.kept]


@pytest.mark.parametrize("old", [OLD, LARGE], ids=["small", "large"])
def test_an_undo_refuses_a_damaged_backup(place, old):
    place.fill({"a": old})
    with sync.open_store(place.target) as store:
        with store.transaction(undoable=True) as tx:
            tx.write("a", b"new")
        spoil(place, "flipped")
        with pytest.raises(so.StorageError, match="damaged"):
            store.undo(tx.id)
    assert place.files() == {"a": b"new"}


@on(*CONDITIONAL)
@pytest.mark.parametrize("way", ["rollback", "undo"])
def test_a_large_backup_in_a_bucket_was_never_hashed_and_is_checked_too(bucket, way):
    def overwrite_the_backup():
        [name] = [name for name in bucket.state("data") if ".backup-" in name]
        bucket.fill({f".saga/{name}": DAMAGE["flipped"](LARGE)})

    bucket.fill({"a": LARGE})
    with bucket.open() as store, pytest.raises(so.SagaError, match="damaged"):
        with store.transaction(undoable=True) as tx:
            tx.write("a", b"new")
            tx.publish()
            if way == "rollback":
                overwrite_the_backup()
                tx.rollback()
        overwrite_the_backup()
        store.undo(tx.id)
    assert bucket.files() == {"a": b"new"}


@on(*CONDITIONAL)
def test_a_large_backup_that_was_copied_with_its_store_is_no_damage(bucket):
    bucket.fill({"a": LARGE})
    with bucket.open() as store, store.transaction(undoable=True) as tx:
        tx.write("a", b"new")
    copy = type(bucket)(bucket.name)
    copy.fill({name: bucket.read(name) for name in bucket.names()})
    for place in (copy, bucket):
        with place.open() as store:
            store.undo(tx.id)
        assert place.files() == {"a": LARGE}


@pytest.fixture
def entry(disk):
    disk.fill({"a": OLD, "b": OLD})
    with sync.transaction(disk.root, undoable=True, label='a ,"crc32":1} label') as tx:
        tx.write("a", b"new")
        tx.delete("b")
    [path] = disk.root.glob(".saga/history/*.json")
    return tx.id, path


def test_no_flipped_bit_of_a_history_entry_is_acted_on(disk, entry):
    (id, path), before = entry, disk.files()
    intact = path.read_bytes()
    # With its name spoilt the checksum is a field that nobody knows, in an entry that is whole.
    harmless = range(intact.rindex(b"crc32"), intact.rindex(b'":'))
    with sync.open_store(disk.root) as store:
        for n in points():
            if n >= len(intact):
                break
            if n not in harmless:
                path.write_bytes(intact[:n] + bytes([intact[n] ^ 1]) + intact[n + 1 :])
                with pytest.raises((so.StorageError, so.UnsupportedError)):
                    store.undo(id)
    assert disk.files() == before


def test_an_entry_that_names_another_file_is_refused(disk, entry):
    id, path = entry
    path.write_bytes(path.read_bytes().replace(b'"path":"b"', b'"path":"c"'))
    with sync.open_store(disk.root) as store, pytest.raises(so.StorageError, match="checksum"):
        store.undo(id)
    assert disk.files() == {"a": b"new"}


def test_an_entry_that_was_only_indented_still_undoes(disk, entry):
    id, path = entry
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2) + "\n", newline="\r\n")
    with sync.open_store(disk.root) as store:
        store.undo(id)
    assert disk.files() == {"a": OLD, "b": OLD}
