"""A revocable turn, as Temporal's activities take: if it fails or dies, it alone is undone."""

import contextlib
import functools
import os
import signal
import time

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.testing import FaultyBackend
from saga_overlay_backends.local import LocalBackend
from tests.services.proxy import After
from tests.support.faults import fail
from tests.support.processes import killed_at_write, start, was_killed
from tests.support.rules import once, writes
from tests.support.sweeps import points
from tests.support.trees import Disk

OLD = {"replace": b"0", "log": b"0", "folder/file": b"0"}
FIRST = {"replace": b"1", "log": b"01", "folder/file": b"0", "made": b"1"}
SECOND = {"replace": b"2", "log": b"012", "made": b"12", "new/file": b"0", "large": bytes(2 << 20)}


async def first(tx):
    await tx.write("replace", b"1")
    await tx.append("log", b"1")
    await tx.write("made", b"1")


async def second(tx):
    await tx.write("replace", b"2")
    await tx.append("log", b"2")
    await tx.publish()
    await tx.append("made", b"2")
    await tx.move("folder", "new")
    await tx.write("large", SECOND["large"])


async def turn(target, id, change, **options):
    """Does nothing if an earlier attempt has finished."""
    async with so.open_store(target, **options) as store:
        async with store._resume(id, 60, None, revocable=True, patient=True) as tx:
            work = (change.__name__, "null")
            if work not in [each.record.work for each in tx._branch.log.detachments]:
                await change(tx)
            await tx._detach(600, work)


def begin(storage):
    storage.fill(OLD)
    with sync.transaction(storage.target, undoable=True) as tx:
        tx.detach(ttl=600)
    anyio.run(turn, storage.target, tx.id, first)
    return tx.id


def end(storage, id, *, commit):
    assert storage.files() == SECOND
    with sync.open_store(storage.target) as store:
        with store.resume(id) as tx:
            None if commit else tx.rollback()
        store.recover()  # A process can also die in the probe that opens a store.
        if commit:
            assert storage.files() == SECOND
            store.undo(id)
        assert (storage.files(), store.pending(), store.gc().kept) == (OLD, [], ())


@pytest.mark.variants(quick=None, slow=1)
@pytest.mark.parametrize("commit", [True, False], ids=["commit", "rollback"])
def test_a_failed_turn_is_undone_alone_and_frees_its_files(storage, commit):
    async def failing(tx):
        await second(tx)
        await tx.publish()
        raise KeyError

    id = begin(storage)
    with pytest.raises(KeyError):
        anyio.run(turn, storage.target, id, failing)
    with sync.open_store(storage.target) as store:
        assert (storage.files(), store.snapshot()) == (FIRST, OLD)
        assert [pending.state for pending in store.pending()] == ["detached"]
        with store.transaction(wait_timeout=1) as rival:
            rival.write("folder/file", b"0")
        with pytest.raises(so.ConflictError), store.transaction(wait_timeout=0) as rival:
            rival.write("replace", b"")
    anyio.run(turn, storage.target, id, second)
    end(storage, id, commit=commit)


def test_a_turn_that_cannot_be_undone_yet_does_not_end_the_transaction(disk):
    async def failing(tx):
        await second(tx)
        raise KeyError

    id = begin(disk)
    with contextlib.closing(LocalBackend(disk.root)) as backend:
        broken = FaultyBackend(backend, lambda name, _, go: fail() if name == "revert" else go())
        with pytest.raises(KeyError):
            anyio.run(turn, broken, id, failing)
        with pytest.raises(so.StorageError, match="not undone yet"):
            anyio.run(turn, broken, id, second)
    anyio.run(turn, disk.root, id, second)
    end(disk, id, commit=True)


def test_death_at_each_write_of_a_turn_and_of_its_retries(tmp_path, calls):
    for n in points():
        id = begin(disk := Disk(tmp_path / str(n)))
        attempt = functools.partial(anyio.run, turn, disk.root, id, second)
        killed, m = killed_at_write(calls, n, attempt), n % 11
        while killed_at_write(calls, m, attempt):
            m += 23
        end(disk, id, commit=bool(n % 2))
        if not killed:
            break
    assert n > 30


@pytest.mark.variants(quick=None, slow=1)
@pytest.mark.parametrize("moment", ["log", "replace", "record-4", "record-7"])
def test_a_worker_that_wakes_after_its_retry_has_committed_changes_nothing(bucket, proxy, moment):
    id = begin(bucket)

    def sleeper():
        options = {"storage_options": bucket.through(proxy), "lease": 0.6}
        with contextlib.suppress(so.StorageError):
            anyio.run(functools.partial(turn, bucket.url, id, second, **options))

    def stop():
        os.kill(pid, signal.SIGSTOP)

    proxy.rule = rule = once(
        lambda r: writes(r, moment) or writes(r, f"{id}.{moment}"), After(stop)
    )
    pid = start(sleeper)
    try:
        assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]) and rule.fired
        anyio.run(turn, bucket.target, id, second)
        with sync.open_store(bucket.target) as store, store.resume(id):
            pass
    finally:
        os.kill(pid, signal.SIGCONT)
    assert not was_killed(pid)
    time.sleep(0.1)
    with sync.open_store(bucket.target) as store:
        assert (bucket.files(), store.recover().unresolved) == (SECOND, ())
        store.undo(id)
    assert bucket.files() == OLD
