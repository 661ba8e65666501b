"""Small transactions that wait at the same time commit as one, and each keeps its own outcome."""

import asyncio
import contextlib
import itertools
import os
import threading
import time

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._commit import recruiting
from saga_overlay._commit.groups import Group
from saga_overlay._recovery import branch_resolver
from saga_overlay.testing import Fault, FaultyBackend
from saga_overlay_backends.memory import MemoryBackend
from tests.support.faults import fail
from tests.support.processes import killed_at_write
from tests.support.sweeps import points

TASKS = 8


class Counting:
    """A hook that notes how many files each batch has."""

    def __init__(self):
        self.batches = []

    def __call__(self, name, args, proceed):
        if name == "publish":
            self.batches.append(len(args[0]))
        return proceed()


async def each(store, work, count=TASKS, transactions=None):
    """The commit or the error of each task. None begins its commit before all are ready to."""
    outcomes = [None] * count

    async def one(number):
        try:
            async with store.transaction() as tx:
                if transactions is not None:
                    transactions[number] = tx, asyncio.current_task()
                await work(tx, number)
                await ready[number - 1].wait() if number else None
                ready[number].set()
                await ready[-1].wait()
            outcomes[number] = tx.result
        except so.SagaError as error:
            outcomes[number] = error

    ready = [anyio.Event() for _ in range(count)]
    if transactions is None:
        async with anyio.create_task_group() as group:
            for number in range(count):
                group.start_soon(one, number)
    else:
        await asyncio.wait([asyncio.create_task(one(number)) for number in range(count)])
    return outcomes


async def note(tx, number):
    await tx.write(f"d/{number}", str(number))
    await tx.append("log", f"{number}")


def noted(files):
    """The tasks whose changes are there. Each has both or neither."""
    numbers = sorted(map(int, files.get("log", b"").decode()))
    assert {p: data for p, data in files.items() if p != "log"} == {
        f"d/{n}": b"%d" % n for n in numbers
    }
    assert len(set(numbers)) == len(numbers)
    return numbers


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
@pytest.mark.variants(quick=None, slow=2)
def test_each_has_its_own_commit(storage, loop):
    async def main():
        async with so.open_store(storage.target) as store:
            return await each(store, note)

    commits = anyio.run(main, backend=loop)
    log = storage.files()["log"]
    assert noted(storage.files()) == list(range(TASKS)) and len({c.id for c in commits}) == TASKS
    for number, commit in enumerate(commits):
        changes = {change.path: change for change in commit.changes}
        assert changes.keys() == {f"d/{number}", "log"} and changes[f"d/{number}"].kind == "add"
        assert changes["log"].size == log.index(b"%d" % number) + 1


@pytest.mark.asyncio
@pytest.mark.parametrize("work", [note, lambda tx, n: tx.write(str(n), "x")], ids=["log", "apart"])
async def test_they_share_a_batch(work):
    async with so.open_store(FaultyBackend(MemoryBackend(), hook := Counting())) as store:
        await each(store, work, 40)
    assert len(hook.batches) < 10


@pytest.mark.asyncio
async def test_readers_and_writers_of_one_file_are_still_serial():
    async def increment(tx):
        await tx.write("n", str(int(await tx.read("n")) + 1))

    async def copy(tx):
        """It appends the log's length, so it has read what it appends to."""
        await tx.append("log", b"%c" % len(await tx.read("log")))

    memory = MemoryBackend({"n": b"0", "log": b""})
    async with so.open_store(memory) as store:
        await asyncio.gather(*(store.run(work, retries=99) for work in [increment, copy] * TASKS))
    assert memory.files() == {"n": b"%d" % TASKS, "log": bytes(range(TASKS))}


@pytest.mark.asyncio
async def test_write_skew_is_refused():
    async def work(tx, number):
        await tx.append("log", "x")
        await tx.read(f"{number ^ 1}")
        await tx.write(f"{number}", "off")

    memory = MemoryBackend({str(number): b"on" for number in range(TASKS)})
    async with so.open_store(memory) as store:
        await each(store, work)
    files = memory.files()
    assert all({files[str(n)], files[str(n + 1)]} == {b"on", b"off"} for n in range(0, TASKS, 2))


@pytest.mark.asyncio
async def test_one_that_must_fail_fails_alone():
    async def work(tx, number):
        await note(tx, number)
        if number == 5:
            await tx.read("read")
            memory.put("read", None)

    memory = MemoryBackend({"read": b""})
    async with so.open_store(memory) as store:
        outcomes = await each(store, work)
    assert [n for n, found in enumerate(outcomes) if isinstance(found, so.ConflictError)] == [5]
    assert noted(memory.files()) == [n for n in range(TASKS) if n != 5]


@pytest.mark.asyncio
async def test_keys_commit_once():
    memory = MemoryBackend()
    async with so.open_store(FaultyBackend(memory, hook := Counting())) as store:
        for numbers in (range(5), [*range(TASKS)] * 2):
            await asyncio.gather(
                *(store.run(lambda tx, n=n: note(tx, n), key=str(n)) for n in numbers)
            )
        for number in range(TASKS):
            await store.run(lambda _: fail(), key=str(number))
    assert noted(memory.files()) == list(range(TASKS)) and max(hook.batches) > 5


@pytest.mark.asyncio
async def test_none_overtakes_one_that_is_not_small():
    async def append(number):
        async with store.transaction(undoable=number == 3) as tx:
            await tx.append("log", str(number))

    async with so.open_store(memory := MemoryBackend()) as store:
        await asyncio.gather(*map(append, range(TASKS)))
    assert memory.files() == {"log": b"01234567"}


@pytest.mark.asyncio
async def test_none_waits_for_a_file_that_another_member_wants():
    memory = MemoryBackend()
    async with so.open_store(memory) as store, so.open_store(memory) as other:
        async with other.transaction() as holder:
            await holder.write("d/5", "held")
            await holder.publish()
            work = asyncio.create_task(each(store, lambda tx, n: tx.write(f"d/{n}", "new")))
            with anyio.fail_after(20):
                while len(memory.files()) < TASKS:
                    await anyio.sleep(0.005)
            assert memory.files()["d/5"] == b"held"
        await work
    assert set(memory.files().values()) == {b"new"}


@pytest.mark.asyncio
@pytest.mark.parametrize("after", [False, True])
async def test_each_call_fails(after):
    for n in itertools.count():
        memory, fault = MemoryBackend(), Fault(n, after=after)
        async with so.open_store(faulty := FaultyBackend(memory)) as store:
            faulty.hook = fault
            outcomes = await each(store, note)
            faulty.hook = None
            await store.recover()
        committed = [
            number for number, found in enumerate(outcomes) if isinstance(found, so.Commit)
        ]
        assert noted(memory.files()) == committed and len(committed) >= TASKS - 1
        if not fault.fired:
            break
    assert n > 15


@pytest.mark.asyncio
async def test_a_failed_rollback_reaches_every_member(monkeypatch):
    def hook(name, args, proceed):
        is_group = name == "verify" and len(args[0]) > 3
        return fail() if is_group or name == "revert" else proceed()

    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))
    async with so.open_store(faulty := FaultyBackend(memory := MemoryBackend(), hook)) as store:
        errors = [found for found in await each(store, note) if isinstance(found, so.RollbackError)]
        faulty.hook = None
        assert (await store.recover()).rolled_back == (errors[0].recovery.transaction_id,)
    assert len(errors) == TASKS - 1 and len(noted(memory.files())) == 1


@pytest.mark.asyncio
@pytest.mark.parametrize("failing", ["decide", "revert"])
async def test_recovery_knows_a_member_by_its_own_id(monkeypatch, failing):
    def hook(name, args, proceed):
        if name == "verify" and len(args[0]) > 3:
            broken.append(name)
            return proceed() if failing == "decide" else fail()
        if broken and name == failing == "decide":
            proceed()
        return fail() if broken and name == failing else proceed()

    broken, transactions = [], {}
    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))
    async with so.open_store(faulty := FaultyBackend(MemoryBackend(), hook)) as store:
        outcomes = await each(store, note, transactions=transactions)
        ids = [transactions[n][0].id for n in range(TASKS) if isinstance(outcomes[n], so.SagaError)]
        faulty.hook = None
        report = await store.recover(ids[1])
    assert len(ids) == TASKS - 1
    assert set(ids) < set(report.committed) if failing == "decide" else ids[1] in report.rolled_back


@pytest.mark.asyncio
@pytest.mark.parametrize("victim", [1, 4])
async def test_one_is_cancelled_at_each_call(victim):
    loop, fates, calls = asyncio.get_running_loop(), set(), []
    for n in itertools.count():
        memory, counter, transactions = MemoryBackend(), itertools.count(), {}

        def hook(name, args, proceed, n=n, counter=counter, transactions=transactions):
            if next(counter) == n:
                seen = threading.Event()
                calls.append(name)
                loop.call_soon_threadsafe(transactions[victim][1].cancel)
                loop.call_soon_threadsafe(loop.call_later, 0.002, seen.set)
                seen.wait(10)
            return proceed()

        async with so.open_store(faulty := FaultyBackend(memory)) as store:
            faulty.hook = hook
            await each(store, note, transactions=transactions)
            faulty.hook = None
            assert await store.pending() == []
        committed = [number for number, (tx, _) in sorted(transactions.items()) if tx.result]
        assert noted(memory.files()) == committed and {*committed, victim} == {*range(TASKS)}
        if len(calls) > n and calls[n] in ("prepare", "log", "publish"):
            assert victim not in committed
        fates.add((victim in committed, transactions[victim][1].cancelled()))
        if next(counter) <= n:
            break
    assert fates == {(False, True), (True, True), (True, False)}


def test_killed_at_each_write(disk, calls):
    async def main():
        async with so.open_store(disk.root, durable=False) as store:
            await each(store, note)

    counts = set()
    for n in points():
        killed = killed_at_write(calls, n, lambda: asyncio.run(main()))
        with sync.open_store(disk.root) as store:
            store.recover()
            counts.add(len(noted(disk.files())))
            store.run(lambda tx: [tx.delete(path) for path in tx.list()])
        if not killed:
            break
    assert counts == {0, 1, TASKS}


def test_the_loop_ends_under_a_group():
    def hook(name, args, proceed):
        if name == "verify" and len(args[0]) > 3:
            loop.call_soon_threadsafe(stop.set)
            threading.Event().wait(0.2)
        return proceed()

    async def main():
        nonlocal loop, stop
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        store = await stack.enter_async_context(so.open_store(FaultyBackend(memory, hook)))
        tasks.append(asyncio.create_task(each(store, note)))
        await stop.wait()

    loop = stop = None
    memory, tasks, stack = MemoryBackend(), [], contextlib.AsyncExitStack()
    asyncio.run(main())
    assert len(noted(memory.files())) == 1 and memory.claimants() == []


@pytest.mark.asyncio
async def test_none_waits_for_a_large_commit():
    publishing, go_on = threading.Event(), threading.Event()

    def hold_up(name, args, proceed):
        if name == "publish" and len(args[0]) == 100:
            publishing.set()
            assert go_on.wait(30)
        return proceed()

    async def large(tx):
        for number in range(100):
            await tx.write(f"large{number}", "x")

    async with so.open_store(FaultyBackend(MemoryBackend(), hold_up)) as store:
        task = asyncio.create_task(store.run(large))
        await asyncio.to_thread(publishing.wait)
        commits = await each(store, note)
        assert all(isinstance(commit, so.Commit) for commit in commits) and not task.done()
        go_on.set()
        await task


@pytest.mark.asyncio
async def test_one_that_replaces_a_file_shares_no_group_with_those_that_append_to_it(disk):
    def work(tx, number):
        return tx.append("log", "+") if number % 3 else tx.write("log", f"<{number}>")

    async with so.open_store(disk.root, durable=False) as store:
        await store.run(lambda tx: tx.write("log", "old"))
        kinds = [commit.changes[0].kind for commit in await each(store, work)]
        assert kinds == ["append" if number % 3 else "modify" for number in range(TASKS)]
        assert (await store.read("log")).count(b"<") == 1


@pytest.mark.asyncio
async def test_a_directory_that_a_command_has_closed_stays_closed(disk):
    def work(tx, number):
        return tx.run_process(["sh", "-c", f"mkdir -m 700 {number}; echo secret > {number}/a"])

    async with so.open_store(disk.root, durable=False) as store:
        await each(store, work, 5)
    assert [os.stat(f"{disk.root}/{number}").st_mode & 0o777 for number in range(5)] == [0o700] * 5


@pytest.mark.asyncio
@pytest.mark.parametrize("in_place", [True, False])
async def test_each_appender_reports_what_it_would_alone(tmp_path, in_place):
    async def work(tx, number):
        await tx.append("log", "x")
        for path in ("old", "new") if number else ():  # The first commits alone.
            await tx.append(path, "" if number % 2 else "x")
        transactions.append(tx)

    reports = []
    for grouped in (True, False):
        transactions = []
        async with so.open_store(tmp_path / str(grouped) if in_place else MemoryBackend()) as store:
            await store.run(lambda tx: tx.write("old", "old"))
            if grouped:
                await each(store, work, 5)
            for number in () if grouped else range(5):
                await store.run(lambda tx, n=number: work(tx, n))
        reports.append(
            [[(c.path, c.kind, c.size) for c in tx.result.changes] for tx in transactions]
        )
    assert [*map(sorted, reports[0])] == [*map(sorted, reports[1])]


@pytest.mark.asyncio
async def test_a_cancellation_in_the_instant_of_joining_comes_out(monkeypatch):
    recruit, transactions = recruiting.recruit, {}

    def cancelling(*args):
        asyncio.get_running_loop().call_soon(transactions[4][1].cancel)
        return recruit(*args)

    async with so.open_store(memory := MemoryBackend()) as store:
        monkeypatch.setattr(recruiting, "recruit", cancelling)
        await each(store, note, transactions=transactions)
    assert [number for number, (_, task) in transactions.items() if task.cancelled()] == [4]
    assert noted(memory.files()) == [n for n, (tx, _) in sorted(transactions.items()) if tx.result]


@pytest.mark.asyncio
async def test_one_that_is_cancelled_before_its_commit_leads_no_group():
    async def first():
        await store.run(lambda tx: note(tx, 0))
        # The others are still waiting, and the loop is about to be busy.
        loop.call_soon(loop.call_soon, time.sleep, 0.05)
        with anyio.CancelScope() as scope:
            async with store.transaction() as tx:
                await tx.write("cancelled", "x")
                scope.cancel()

    loop = asyncio.get_running_loop()
    async with so.open_store(memory := MemoryBackend()) as store:
        await asyncio.gather(first(), *(store.run(lambda tx, n=n: note(tx, n)) for n in (1, 2)))
    assert noted(memory.files()) == [0, 1, 2]


@pytest.mark.asyncio
async def test_none_waits_for_the_recovery_of_another_members_file():
    async def compensate(_):
        await go_on.wait()

    async def crash():
        async with so.transaction(faulty, steps=[step]) as tx:
            await tx.write("d/5", "dead")
            await tx.step(step)
            faulty.hook = lambda *_: fail()

    go_on, memory = anyio.Event(), MemoryBackend()
    faulty, step = FaultyBackend(memory), so.Step("slow", lambda _: None, compensate=compensate)
    with pytest.raises(so.RecoveryRequiredError):
        await crash()
    async with so.open_store(memory, steps=[step]) as store:
        work = asyncio.create_task(each(store, note))
        with anyio.move_on_after(5):
            while len(memory.files().get("log", b"")) < 5:
                await anyio.sleep(0.005)
        log = memory.files()["log"]
        go_on.set()
        await work
    assert log == b"01234" and noted(memory.files()) == list(range(TASKS))


@pytest.mark.asyncio
async def test_none_commits_again_after_a_group_whose_resolver_broke(monkeypatch):
    def hook(name, args, proceed):
        result = proceed()
        if name == "verify" and len(args[0]) > 3:
            failing.append(True)
        return fail() if failing and name == "decide" else result

    def break_off(_):
        failing.clear()
        fail()

    failing = []
    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(branch_resolver.BranchResolver, "backups", break_off)
    async with so.open_store(FaultyBackend(memory := MemoryBackend(), hook)) as store:
        outcomes = await each(store, note)
        report = await store.recover()
    assert noted(memory.files()) == list(range(TASKS))
    assert all(isinstance(found, so.InDoubtError) for found in outcomes[1:])
    assert report.committed[0] == outcomes[1].recovery.transaction_id


@pytest.mark.asyncio
async def test_a_member_does_not_time_out_behind_its_own_group():
    def slow(name, args, proceed):
        if name == "publish" and len(args[0]) > 4:
            groups.append(time.sleep(0.6))
        return proceed()

    async def one(number):
        async with store.transaction(wait_timeout=0.3) as tx:
            await note(tx, number)

    groups = []
    async with so.open_store(FaultyBackend(MemoryBackend(), slow)) as store:
        await asyncio.gather(*map(one, range(TASKS)))
        assert groups and noted(await store.snapshot()) == list(range(TASKS))


@pytest.mark.asyncio
async def test_a_cancellation_in_the_instant_of_waking_comes_out(monkeypatch):
    def wake_and_cancel(group):
        wake(group)
        cancelled.extend(tasks[member.id] for member in group._members)
        for task in cancelled:
            task.cancel()

    async def one(number):
        async with store.transaction() as tx:
            tasks[tx.id] = asyncio.current_task()
            await note(tx, number)

    tasks, cancelled, wake = {}, [], Group._wake
    monkeypatch.setattr(Group, "_wake", wake_and_cancel)
    async with so.open_store(MemoryBackend()) as store:
        await asyncio.gather(*map(one, range(TASKS)), return_exceptions=True)
        assert cancelled and all(task.cancelled() for task in cancelled)
        assert noted(await store.snapshot()) == list(range(TASKS))
