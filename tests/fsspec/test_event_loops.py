"""A blocking call from the event loop, or from a library that holds it up, never hangs."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._runtime import users_loop
from saga_overlay.fsspec import SagaFileSystem
from tests.support.loops import on_both_loops

pytestmark = pytest.mark.timeout(60)


@on_both_loops
async def test_a_transaction_is_used_from_threads_and_refuses_its_own_loop(disk):
    async with so.transaction(disk.root) as tx:
        fs = SagaFileSystem(tx)
        for call in (fs.exists, fs.touch, fs.ls, lambda _: fs.transaction.start()):
            with pytest.raises(so.InvalidInputError, match="to_thread"):
                call("a")
        async with anyio.create_task_group() as group:
            for n in range(8):
                group.start_soon(anyio.to_thread.run_sync, fs.pipe_file, str(n), bytes(n << 18))
        await anyio.to_thread.run_sync(lambda: SagaFileSystem(tx).mv("7", "moved"))
        assert await tx.read("moved") == bytes(7 << 18)
    assert sorted(disk.files()) == [*"0123456", "moved"]


@on_both_loops
async def test_a_library_that_blocks_the_loop_and_calls_from_its_threads_is_told(disk, monkeypatch):
    monkeypatch.setattr(users_loop, "PATIENCE", 1)
    async with so.transaction(disk.root) as tx:
        fs = SagaFileSystem(tx)
        with ThreadPoolExecutor(2) as pool:
            calls = [pool.submit(fs.touch, str(n)) for n in range(500)]
        assert all("stood still" in str(call.exception()) for call in calls)
        monkeypatch.undo()
        await anyio.sleep(0.01)
        await anyio.to_thread.run_sync(fs.touch, "later")
    assert disk.files() == {"later": b""}


@pytest.mark.slow
@pytest.mark.asyncio
async def test_a_slow_call_is_not_taken_for_a_loop_that_stands_still(disk, monkeypatch):
    monkeypatch.setattr(users_loop, "PATIENCE", 2)
    async with so.transaction(disk.root) as tx:
        fs = SagaFileSystem(tx)
        async with tx.savepoint():
            waiting = asyncio.get_running_loop().run_in_executor(None, fs.touch, "a")
            await asyncio.sleep(3.2)
        await waiting
    assert disk.files() == {"a": b""}


@on_both_loops
async def test_a_store_or_a_draft_can_be_used_on_its_own_loop(disk):
    async with so.open_store(disk.root) as store:
        SagaFileSystem(store).touch("a")
        with (fs := SagaFileSystem(draft := await store.draft("d"))).transaction:
            fs.mv("a", "b")
        await draft.commit()
    assert disk.files() == {"b": b""}


@pytest.mark.asyncio
async def test_a_wait_for_a_transaction_on_the_blocked_loop_ends_with_its_timeout(disk):
    async with so.open_store(disk.root) as store, store.transaction() as tx:
        await tx.write("a", b"first")
        await tx.publish()
        began = time.monotonic()
        with pytest.raises(so.ConflictError, match="waited"):
            SagaFileSystem(store, wait_timeout=0.5).touch("a")
        assert time.monotonic() - began < 5


def test_a_call_from_a_callback_of_the_blocking_api_is_refused(disk):
    async def action(_):
        fs.exists("a")

    step = so.Step("s", action)
    with pytest.raises(so.InvalidInputError, match="wait for itself"):
        with sync.transaction(disk.root, steps=[step]) as tx:
            fs = SagaFileSystem(tx)
            tx.step(step)


def test_a_call_after_the_loop_has_ended(disk):
    async def make():
        async with so.transaction(disk.root) as tx:
            return SagaFileSystem(tx)

    with pytest.raises(so.TransactionClosedError):
        asyncio.run(make()).exists("a")
