import asyncio
import functools
import os
import signal
import threading
import time

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.testing import FaultyBackend
from saga_overlay_backends.memory import MemoryBackend
from tests.support.bank import ACCOUNTS, audit, bank
from tests.support.loops import on_both_loops
from tests.support.processes import crash, die, start, was_killed
from tests.support.tiers import amount


@pytest.mark.parametrize("kills", [0, 6])
def test_four_processes_of_25_tasks_append_and_transfer(disk, tmp_path, kills):
    disk.fill(dict.fromkeys(ACCOUNTS, b"1000"))
    rounds = amount(quick=1, campaign=5)
    receipts = os.open(tmp_path / "receipts", os.O_CREAT | os.O_WRONLY | os.O_APPEND)

    def launch(n):
        loop = "trio" if n % 2 else "asyncio"
        work = functools.partial(bank, disk.root, n, receipts, tasks=25, rounds=rounds)
        return start(lambda: anyio.run(work, backend=loop))

    running = [launch(n) for n in range(4)]
    for n in range(kills):
        time.sleep(0.06 * rounds)
        os.kill(running[0], signal.SIGKILL)
        was_killed(running.pop(0))
        running.append(launch(4 + n))
    assert not any([was_killed(pid) for pid in running])  # noqa: C419
    os.close(receipts)
    if kills:
        with sync.open_store(disk.root) as store:
            assert not store.recover().unresolved
    logged = audit(disk.files(), (tmp_path / "receipts").read_bytes())
    assert logged >= 100 * rounds if kills else logged == 100 * rounds
    assert disk.leftovers() == []


@on_both_loops
async def test_two_tasks_change_different_lines_of_one_file(storage):
    storage.fill({"f": b"a\nb\n"})
    both_read, conflicts = [anyio.Event(), anyio.Event()], []

    async def edit(store, n, old, new):
        try:
            async with store.transaction() as tx:
                text = await tx.read("f")
                both_read[n].set()
                await both_read[1 - n].wait()
                await tx.write("f", text.replace(old, new))
        except so.ConflictError as error:
            conflicts.append(error)

    async with so.open_store(storage.target) as store, anyio.create_task_group() as group:
        group.start_soon(edit, store, 0, b"a", b"A")
        group.start_soon(edit, store, 1, b"b", b"B")
    assert storage.files()["f"] in (b"A\nb\n", b"a\nB\n")
    [error] = conflicts
    assert (error.reason, error.paths, error.retryable) == (so.ConflictReason.DRIFT, ("f",), True)


@pytest.mark.parametrize(
    ("look", "change"),
    [
        (lambda tx: tx.read("d/a"), {"d/a": b"changed"}),
        (lambda tx: tx.stat("d/a"), {"d/a": b"changed"}),
        (lambda tx: tx.exists("d/b"), {"d/b": b"phantom"}),
        (lambda tx: tx.list("d"), {"d/e/f": b"phantom"}),
    ],
    ids=["read", "stat", "exists", "list"],
)
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.asyncio
async def test_reads_are_validated_even_with_nothing_staged(storage, look, change, staged):
    storage.fill({"d/a": b"first"})
    with pytest.raises(so.ConflictError):
        async with so.transaction(storage.target) as tx:
            await look(tx)
            if staged:
                await tx.write("other", b"x")
            storage.fill(change)
    assert "other" not in storage.files()


@pytest.mark.asyncio
async def test_a_read_of_what_is_then_rolled_back_cannot_commit(storage):
    storage.fill({"a": b"old"})
    async with so.open_store(storage.target) as store:
        with pytest.raises(so.ConflictError):
            async with store.transaction() as reader, store.transaction() as writer:
                await writer.write("a", b"dirty")
                await writer.publish()
                await reader.write("b", await reader.read("a"))
                await writer.rollback()
    assert storage.files() == {"a": b"old"}


@pytest.mark.parametrize("shared_store", [True, False])
@on_both_loops
async def test_only_overlapping_transactions_wait(storage, shared_store):
    storage.fill({"read": b"r"})
    async with so.open_store(storage.target) as store, store.transaction() as holder:
        await holder.read("read")
        await holder.write("skills/a/file", b"held")
        await holder.publish()
        target = store if shared_store else storage.target
        async with so.transaction(target, wait_timeout=0) as tx:
            await tx.read("read")
            await tx.write("skills/ab", b"free")
        for attempt in (
            lambda tx: tx.write("skills/a/file", b"x"),
            lambda tx: tx.write("read", b"x"),
            lambda tx: tx.list("skills"),
            lambda tx: tx.delete("skills", recursive=True),
        ):
            with pytest.raises(so.ConflictError, match=holder.id) as caught:
                async with so.transaction(target, wait_timeout=0.02) as tx:
                    await attempt(tx)
            assert caught.value.reason is so.ConflictReason.BUSY
    assert storage.files() == {"read": b"r", "skills/a/file": b"held", "skills/ab": b"free"}


@on_both_loops
async def test_crossed_claims_fail_the_younger_and_not_both(storage):
    holding, outcomes = {"a": anyio.Event(), "b": anyio.Event()}, {}

    async def cross(store, first, second):
        try:
            async with store.transaction() as tx:
                await tx.write(first, first)
                await tx.publish()
                holding[first].set()
                await holding[second].wait()
                await tx.write(second, first)
            outcomes[first] = "committed"
        except so.ConflictError as error:
            outcomes[first] = error.reason

    async with so.open_store(storage.target) as store, anyio.create_task_group() as group:
        group.start_soon(cross, store, "a", "b")
        await holding["a"].wait()
        group.start_soon(cross, store, "b", "a")
    assert outcomes == {"a": "committed", "b": so.ConflictReason.BUSY}
    assert storage.files() == {"a": b"a", "b": b"a"}


@on_both_loops
async def test_a_rollback_does_not_take_a_later_append_with_it(storage):
    async def second(store):
        async with store.transaction() as tx:
            await tx.append("log", b"B")

    storage.fill({"log": b"-"})
    async with so.open_store(storage.target) as store, anyio.create_task_group() as group:
        async with store.transaction() as tx:
            await tx.append("log", b"A")
            await tx.publish()
            group.start_soon(second, store)
            await anyio.sleep(0.05)
            await tx.rollback()
    assert storage.files() == {"log": b"-B"}


@pytest.mark.asyncio
async def test_run_retries_conflicts_also_in_a_group_and_then_gives_up(storage):
    attempts = []

    async def spoiled(tx):
        attempts.append(tx.id)
        await tx.write("copy", await tx.read("a"))
        if len(attempts) < 3:
            storage.fill({"a": b"%d" % len(attempts)})
        async with anyio.create_task_group() as group:
            group.start_soon(tx.publish)
        return "done"

    storage.fill({"a": b"0"})
    async with so.open_store(storage.target) as store:
        assert await store.run(spoiled) == "done"
        assert (len(set(attempts)), storage.files()["copy"]) == (3, b"2")
        attempts.clear()
        with pytest.raises(ExceptionGroup):
            await store.run(spoiled, retries=1)
        assert len(attempts) == 2


@pytest.mark.asyncio
async def test_run_does_not_retry_what_would_fail_again(storage):
    attempts = []

    async def expects(tx):
        attempts.append(1)
        await tx.write("a", b"x", expect=so.ABSENT)

    async def mixed(tx):
        attempts.append(1)
        raise ExceptionGroup("", [so.ConflictError(so.ConflictReason.DRIFT, ["a"]), KeyError()])

    storage.fill({"a": b"0"})
    async with so.open_store(storage.target) as store:
        for fn in (expects, mixed):
            with pytest.raises((so.ConflictError, ExceptionGroup)):
                await store.run(fn)
    assert len(attempts) == 2


@pytest.mark.variants(quick=1, slow=2)
@on_both_loops
async def test_what_a_retry_reserves_lapses_so_that_it_cannot_deadlock(storage):
    storage.fill({"a": b"0"})
    attempts = []
    async with so.open_store(storage.target) as store:

        async def fn(tx):
            attempts.append(await tx.read("a"))
            if len(attempts) <= 3:
                async with store.transaction(wait_timeout=20) as rival:
                    await rival.append("a", b"+")
            await tx.write("a", attempts[-1] + b"!")

        await store.run(fn)
    assert storage.files() == {"a": b"0+++!"}


def test_a_forked_child_does_not_keep_a_dead_transaction_alive(disk):
    disk.fill({"a": b"old"})
    hold, release = os.pipe()
    forked, ready = os.pipe()

    def linger():
        os.close(release)
        os.write(ready, b"!")
        os.read(hold, 1)

    def work(tx):
        tx.write("a", b"new")
        tx.publish()
        start(linger)
        os.read(forked, 1)
        die()

    try:
        crash(disk.root, work)
        with sync.open_store(disk.root) as store:
            assert len(store.recover().rolled_back) == 1
    finally:
        for descriptor in (hold, release, forked, ready):
            os.close(descriptor)
    assert disk.files() == {"a": b"old"}


@pytest.mark.asyncio
async def test_slow_commits_do_not_hold_up_one_on_other_files():
    release, entered = threading.Event(), threading.Semaphore(0)

    def hook(name, args, proceed):
        if name == "publish" and args[0][0].path != "quick":
            entered.release(len(args[0]))
            assert release.wait(60)
        return proceed()

    async with so.open_store(FaultyBackend(MemoryBackend(), hook)) as store:
        slow = asyncio.gather(*(store.run(lambda tx, n=n: tx.write(n, b"")) for n in "abcdefgh"))
        try:
            for _ in range(8):
                assert await asyncio.to_thread(entered.acquire, timeout=30)
            await store.run(lambda tx: tx.write("quick", b""))
        finally:
            release.set()
            await slow


@pytest.mark.asyncio
async def test_the_timeout_bounds_each_wait_and_not_a_queue_that_moves(disk):
    async def append(n):
        async with store.transaction(wait_timeout=1) as tx:
            await tx.append("log", f"{n}\n")
            await tx.publish()
            await anyio.sleep(0.1)

    async with so.open_store(disk.root) as store, anyio.create_task_group() as group:
        for n in range(15):
            group.start_soon(append, n)
    assert len(disk.files()["log"].split()) == 15


@pytest.mark.parametrize("shared", [True, False], ids=["same-store", "another"])
@pytest.mark.asyncio
async def test_a_queue_that_stands_times_out_together_and_names_the_holder(disk, shared):
    async def append():
        with pytest.raises(so.ConflictError, match=holder.id):
            async with store.transaction(wait_timeout=0.2) as tx:
                await tx.append("log", "!")

    async with so.open_store(disk.root) as store:
        async with so.transaction(store if shared else disk.root) as holder:
            await holder.append("log", "!")
            await holder.publish()
            with anyio.fail_after(10):  # One after the other they would take twice as long.
                async with anyio.create_task_group() as group:
                    for _ in range(100):
                        group.start_soon(append)
