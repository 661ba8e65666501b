import asyncio
import dataclasses
import functools

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.processes import start, was_killed
from tests.support.storages import Bucket
from tests.support.trees import Disk


@pytest.fixture
def other(tmp_path):
    return Disk(tmp_path / "other")


@pytest.mark.asyncio
async def test_both_commit_and_each_has_its_own_files(storage, other):
    storage.fill({"a": b"here"})
    other.fill({"a": b"there"})
    async with so.transaction(other.root, label="both") as tx:
        joined = await tx.join(storage.target)
        await joined.write("b", await tx.read("a"))
        await tx.move("a", "c")
        assert (await joined.list(), await tx.list()) == (["a", "b"], ["c"])
        assert storage.files() == {"a": b"here"}
    assert (storage.files(), other.files()) == ({"a": b"here", "b": b"there"}, {"c": b"there"})
    [part] = tx.result.joined
    assert (part.id, part.label, [c.path for c in part.changes]) == (tx.id, "both", ["b"])
    assert (storage.leftovers(), other.leftovers()) == ([], [])
    with pytest.raises(so.TransactionClosedError):
        await joined.write("late", b"")


@pytest.mark.asyncio
async def test_everything_is_compensated_in_reverse_across_stores(disk, other):
    seen = []
    step = so.Step(
        "look", lambda _: None, compensate=lambda _: seen.append([*disk.files(), *other.files()])
    )
    with pytest.raises(KeyError):
        async with so.transaction(disk.root, steps=[step]) as tx:
            joined = await tx.join(other.root)
            await joined.write("1", b"")
            await tx.step(step)
            await tx.write("2", b"")
            await tx.step(step)
            await joined.write("3", b"")
            await tx.publish()
            raise KeyError
    assert seen == [["2", "1"], ["1"]]
    assert (disk.files(), other.files()) == ({}, {})


@pytest.mark.asyncio
async def test_a_read_in_a_joined_store_is_validated(disk, other):
    other.fill({"input": b"1"})
    with pytest.raises(so.ConflictError, match="input"):
        async with so.transaction(disk.root) as tx:
            await tx.write("output", await (await tx.join(other.root)).read("input"))
            other.fill({"input": b"22"})
    assert (disk.files(), disk.leftovers(), other.leftovers()) == ({}, [], [])


@pytest.mark.asyncio
async def test_a_savepoint_covers_every_store(disk, other, tmp_path):
    async with so.transaction(disk.root) as tx:
        joined = await tx.join(other.root)
        await joined.write("stays", b"")
        with pytest.raises(KeyError):
            async with tx.savepoint():
                await joined.write("goes", b"")
                await (await tx.join(tmp_path / "third")).write("goes", b"")
                raise KeyError
    assert (other.files(), Disk(tmp_path / "third").files()) == ({"stays": b""}, {})


@pytest.mark.asyncio
async def test_a_cancellation_and_a_closed_store_roll_back_both(disk, other):
    async with so.open_store(disk.root) as first, so.open_store(other.root) as second:

        async def publish(then):
            async with first.transaction() as tx:
                for files in (tx, await tx.join(second)):
                    await files.write("a", b"")
                await tx.publish()
                assert other.files() == {"a": b""}
                await then()

        with anyio.CancelScope() as scope:
            await publish(lambda: scope.cancel() or anyio.sleep(1))
        assert (disk.files(), other.files()) == ({}, {})
        with pytest.raises(so.TransactionClosedError):
            await publish(second.aclose)
    assert (disk.files(), other.files(), disk.leftovers(), other.leftovers()) == ({}, {}, [], [])


@pytest.mark.asyncio
async def test_what_cannot_be_joined(disk, other):
    async with so.transaction(disk.root) as tx:
        with pytest.raises(so.InvalidInputError, match="began in"):
            await tx.join(f"{disk.root}/.")
        with pytest.raises(so.UnsupportedError, match="read-only"):
            await tx.join(other.root, read_only=True)
        with pytest.raises(so.InvalidInputError, match="a target is"):
            await tx.join(7)
        assert await tx.join(other.root) is await tx.join(str(other.root))
        with pytest.raises(so.UnsupportedError, match="cannot be detached"):
            await tx.detach(ttl=1)
        await tx.write("goes-on", b"")
    assert disk.files() == {"goes-on": b""}


@pytest.mark.parametrize("lead_writes", [True, False])
def test_one_bucket_opened_twice_is_found_out(bucket, lead_writes):
    with bucket.open() as first, bucket.open() as second:
        with pytest.raises(so.InvalidInputError, match="twice"), first.transaction() as tx:
            tx.write("a", b"") if lead_writes else None
            tx.join(second).write("b", b"")
    assert (bucket.files(), bucket.leftovers()) == ({}, [])


def test_joining_a_url_again_gives_the_same_store(disk, bucket):
    with sync.transaction(disk.root) as tx:
        for piece in (b"1", b"2"):
            tx.join(bucket.url, storage_options=bucket.options).append("log", piece)
    assert bucket.files() == {"log": b"12"}


def test_one_url_on_two_servers_is_two_stores(bucket):
    twin = Bucket("minio")
    twin.url, twin.path = bucket.url, bucket.path
    with bucket.open() as first, twin.open() as second:
        commit = sync.apply_overlay({"a": b"1"}, [first, second], undoable=True)
        assert bucket.files() == twin.files() == {"a": b"1"}
        with pytest.raises(so.InvalidInputError, match="all its stores"):
            first.undo(commit.id)
        second.undo(commit.id, stores=[first])
    assert bucket.files() == twin.files() == {}


async def transfer(one, two, rounds):
    """Half of the tasks take the stores in the other order."""

    async def move(tx, there):
        for files, amount in ((tx, -1), (await tx.join(there), 1)):
            await files.write("n", str(int(await files.read("n")) + amount))
            await files.append("log", ".")

    async with so.open_store(one) as a, so.open_store(two) as b:
        await asyncio.gather(
            *(
                here.run(functools.partial(move, there=there), retries=500, wait_timeout=600)
                for here, there in [(a, b), (b, a)] * rounds
            )
        )


def test_opposite_orders_in_several_processes_neither_deadlock_nor_lose_an_update(disk, other):
    disk.fill({"n": b"0"})
    other.fill({"n": b"0"})
    pids = [start(lambda: asyncio.run(transfer(disk.root, other.root, 4))) for _ in range(3)]
    assert [was_killed(pid) for pid in pids] == [False] * 3
    assert disk.files() == other.files() == {"n": b"0", "log": b"." * 24}


def test_an_undo_takes_all_the_stores_or_none(disk, other):
    with sync.open_store(disk.root) as first, sync.open_store(other.root) as second:
        with first.transaction(undoable=True) as tx:
            tx.write("a", b"1")
            tx.join(second).write("b", b"2")
        there = dataclasses.replace(tx.result.joined[0], other_stores=(first.location,))
        assert second.history() == [there]
        with pytest.raises(so.InvalidInputError, match=str(other.root)):
            first.undo(tx.id)
        other.fill({"b": b"edited"})
        with pytest.raises(so.ConflictError):
            first.undo(tx.id, stores=[second])
        assert disk.files() == {"a": b"1"}
        other.fill({"b": b"2"})
        undo = first.undo(tx.id, stores=[other.root, first])
        assert (disk.files(), other.files()) == ({}, {})
        second.undo(undo.id, stores=[first])
        assert (disk.files(), other.files()) == ({"a": b"1"}, {"b": b"2"})
        with pytest.raises(so.InvalidInputError, match="a list"):
            first.undo(undo.id, stores=str(other.root))


def test_steps_in_the_lead_forbid_the_undo_of_a_joined_store(disk, other):
    step = so.Step("nothing", lambda _: None)
    with sync.transaction(disk.root, steps=[step], undoable=True) as tx:
        tx.join(other.root).write("b", b"")
        tx.step(step)
    with sync.open_store(other.root) as store, pytest.raises(so.InvalidInputError, match="steps"):
        store.undo(tx.id)


@pytest.mark.asyncio
async def test_tasks_that_join_one_url_at_once_share_it(disk, bucket):
    async def write(path):
        joined = await tx.join(bucket.url, storage_options=bucket.options)
        await joined.write(path, b"x")

    async with so.transaction(disk.root) as tx:
        await asyncio.gather(write("a"), write("b"))
    assert (bucket.files(), len(tx.result.joined)) == ({"a": b"x", "b": b"x"}, 1)
