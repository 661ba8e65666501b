"""Interrupts a mixed transaction at every await, and in the middle of every write."""

import asyncio
import contextlib
import itertools
import os
import signal
import threading
import time
import types

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._runtime import interrupts
from tests.support.faults import WRITES, fail, raising
from tests.support.loops import on_both_loops
from tests.support.scenario import Scenario
from tests.support.sweeps import points


@types.coroutine
def watching(coroutine, on_suspend):
    """Await ``coroutine``, and call ``on_suspend`` each time that it gives way to the loop."""
    resume, value = coroutine.send, None
    while True:
        try:
            waiting_for = resume(value)
        except StopIteration as stop:
            return stop.value
        on_suspend()
        try:
            resume, value = coroutine.send, (yield waiting_for)
        except BaseException as error:
            resume, value = coroutine.throw, error


@contextlib.asynccontextmanager
async def by_scope():
    with anyio.CancelScope() as scope:
        yield scope.cancel


@contextlib.asynccontextmanager
async def by_task():
    yield asyncio.current_task().cancel


@contextlib.asynccontextmanager
async def by_timeout():
    async with asyncio.timeout(None) as timeout:
        yield lambda: timeout.reschedule(0)


@contextlib.asynccontextmanager
async def by_ctrl_c():
    yield lambda: signal.raise_signal(signal.SIGINT)


def run_asyncio(main):
    asyncio.run(main())


def run_trio(main):
    anyio.run(main, backend="trio")


# How to interrupt, on which loop, how often, and what must come out.
WAYS = {
    "scope-asyncio": (by_scope, run_asyncio, 1, None),
    "scope-trio": (by_scope, run_trio, 1, None),
    "task": (by_task, run_asyncio, 1, asyncio.CancelledError),
    "task-twice": (by_task, run_asyncio, 2, asyncio.CancelledError),
    "task-incessantly": (by_task, run_asyncio, 50, asyncio.CancelledError),
    "timeout": (by_timeout, run_asyncio, 1, TimeoutError),
    "ctrl-c-asyncio": (by_ctrl_c, run_asyncio, 1, KeyboardInterrupt),
    "ctrl-c-trio": (by_ctrl_c, run_trio, 1, KeyboardInterrupt),
}


def interrupt_once(scenario, calls, way, where, n):
    """Return whether point ``n`` was reached."""
    interrupter, run, times, expected = WAYS[way]
    awaits, writes, fired, late, over = itertools.count(), itertools.count(), [], [], []

    async def transact(store, cancel):
        on_loop = interrupts.loop_caller()

        def fire():
            if len(fired) < times and not over:
                fired.append(True)
                cancel()

        def on_suspend():
            if fired or (where == "await" and next(awaits) == n):
                on_loop(fire)

        def hook(name, args, proceed):
            if name in WRITES and where == "write" and next(writes) == n:
                noticed = threading.Event()
                on_loop(lambda: (fire(), noticed.set()))
                noticed.wait()
                time.sleep(0.003)  # A write that is not waited for would now be late.
            if name in WRITES and over:
                late.append(name)
            return proceed()

        calls.hook = hook
        try:
            await watching(scenario.transact(store), on_suspend)
            await anyio.sleep(0)
        finally:
            over.append(True)
            time.sleep(0.006)
            states.append(scenario.state())
            assert scenario.storage.leftovers() == []

    async def main():
        async with scenario.open() as store, interrupter() as cancel:
            await transact(store, cancel)

    states, raised = [], None
    try:
        run(main)
    except (asyncio.CancelledError, TimeoutError, KeyboardInterrupt) as error:
        raised = type(error)
    finally:
        calls.hook = None
    assert raised is (expected if fired else None)
    assert late == []
    assert states == ["old" if scenario.tx.result is None else "new"]
    assert scenario.state() == states[0]
    return bool(fired)


@pytest.mark.variants(quick=7, slow=4)
@pytest.mark.parametrize("ending", ["commit", "commit_with", "rollback"])
@pytest.mark.parametrize("where", ["await", "write"])
@pytest.mark.parametrize("way", WAYS)
def test_interrupted_everywhere(tmp_path, calls, way, where, ending):
    states = set()
    for n in points() if where == "write" else itertools.count():
        scenario = Scenario(tmp_path, ending=ending)
        if not interrupt_once(scenario, calls, way, where, n):
            break
        states.add(scenario.state())
    assert n > 8
    assert "old" in states


def test_a_second_ctrl_c_breaks_out_of_the_loop_but_the_rollback_finishes(disk):
    disk.fill({"a": b"old"})
    undone = []

    async def act(_):
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(10)

    async def undo(_):
        if not undone:
            undone.append("cut short")
            asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
            await asyncio.sleep(10)
        undone.append("finished")

    step = so.Step("step", act, compensate=undo)

    async def main():
        async with so.transaction(disk.root, steps=[step]) as tx:
            await tx.write("a", b"new")
            await tx.step(step)

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert undone == ["cut short", "finished"]
    assert (disk.files(), disk.leftovers()) == ({"a": b"old"}, [])


def test_ctrl_c_in_blocking_code_waits_for_the_write_and_undoes_it(disk, calls):
    disk.fill({"a": b"old", "b": b"old"})

    def press_twice():
        for _ in range(2):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)

    with (
        sync.open_store(disk.root) as store,
        calls.once("rename_with", before=press_twice),
    ):
        with pytest.raises(KeyboardInterrupt), store.transaction() as tx:
            tx.write("a", b"new")
            tx.write("b", b"new")
        assert (disk.files(), disk.leftovers()) == ({"a": b"old", "b": b"old"}, [])


def test_what_another_signal_handler_raises_is_held_back_too(disk, calls):
    def ring():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.2)

    before = signal.signal(signal.SIGUSR1, raising(TimeoutError()))
    try:
        with sync.open_store(disk.root) as store, calls.once("rename_with", before=ring):
            with pytest.raises(TimeoutError):
                store.run(lambda tx: tx.write("a", b"new"))
            assert (disk.files(), disk.leftovers()) == ({}, [])
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.asyncio
async def test_a_failed_rollback_outranks_the_cancellation(disk, calls):
    disk.fill({"a": b"old"})
    published = asyncio.Event()

    async def work():
        async with so.transaction(disk.root) as tx:
            await tx.write("a", b"new")
            await tx.publish()
            published.set()
            await asyncio.sleep(10)

    task = asyncio.create_task(work())
    await published.wait()
    with calls.hooked(lambda name, _, proceed: fail() if name == "rename_with" else proceed()):
        task.cancel()
        with pytest.raises(so.RollbackError) as caught:
            await task
    assert caught.value.recovery.failure.type == "CancelledError"
    assert os.path.isfile(caught.value.recovery.location)


@on_both_loops
async def test_a_compensation_that_hangs_cannot_hold_a_cancellation_up_for_ever(disk, monkeypatch):
    monkeypatch.setattr(interrupts, "PATIENCE", 0.05)
    disk.fill({"a": b"old"})
    step = so.Step("hangs", lambda _: None, compensate=lambda _: anyio.sleep_forever())
    with pytest.raises(so.RollbackError, match="hangs"), anyio.CancelScope() as scope:
        async with so.transaction(disk.root, steps=[step]) as tx:
            await tx.write("a", b"new")
            await tx.step(step)
            scope.cancel()
    assert disk.files() == {"a": b"old"}


@on_both_loops
async def test_a_cancellation_caught_inside_the_block_still_dooms_it(disk):
    step = so.Step("slow", lambda _: anyio.sleep_forever())
    with pytest.raises(so.TransactionClosedError):
        async with so.transaction(disk.root, steps=[step]) as tx:
            await tx.write("a", b"new")
            with anyio.move_on_after(0.05):
                await tx.step(step)
    assert disk.files() == {}


@pytest.mark.asyncio
async def test_an_error_stops_a_step_that_another_task_is_running(disk):
    started, log = asyncio.Event(), []

    async def act(_):
        started.set()
        try:
            await asyncio.sleep(10)
        finally:
            log.append("stopped")

    step = so.Step("slow", act, compensate=lambda _: log.append("undone"))
    with pytest.raises(KeyError):
        async with so.transaction(disk.root, steps=[step]) as tx:
            await tx.write("a", b"new")
            other = asyncio.create_task(tx.step(step))
            await started.wait()
            raise KeyError
    assert (log, disk.files()) == (["stopped", "undone"], {})
    with pytest.raises(so.TransactionClosedError):
        await other
