"""``run(fn, key=...)`` happens once."""

import os
import random
import signal
import time

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.processes import start, was_killed
from tests.support.tiers import SEED, amount


def append(tx):
    tx.append("log", "line\n")
    return {"rows": (1, 2)}


def never(tx):
    raise AssertionError("it ran again")


@pytest.fixture
def store(storage):
    with sync.open_store(storage.target) as opened:
        yield opened


def test_a_second_run_gets_the_recorded_result(storage, store):
    assert store.run(append, key="k") == store.run(never, key="k") == {"rows": [1, 2]}
    store.run(append, key="K")
    assert storage.files() == {"log": b"line\nline\n"}


def test_the_key_lands_also_if_nothing_changed(store):
    assert store.run(lambda tx: 7, key="k") == store.run(never, key="k") == 7


@pytest.mark.parametrize("ending", ["raises", "rolls back", "is no JSON"])
def test_a_run_that_does_not_commit_leaves_no_key(storage, store, ending):
    def work(tx):
        append(tx), tx.publish()
        if ending == "raises":
            raise so.InvalidInputError("mine")
        return tx.rollback() if ending == "rolls back" else object()

    try:
        store.run(work, key="k")
    except so.InvalidInputError:
        assert ending != "rolls back"
    assert storage.files() == {}
    assert store.run(lambda tx: "second", key="k") == "second"


def test_it_survives_an_undo_and_the_end_of_the_history(storage, store):
    store.run(append, key="k", undoable=True)
    [commit] = store.history()
    assert [change.path for change in commit.changes] == ["log"]
    store.undo(commit.id)
    assert store.gc(older_than=0, keep_last=0).keys == store.gc(keys_older_than=3600).keys == ()
    store.run(never, key="k")
    assert (storage.files(), store.gc(keys_older_than=0).keys) == ({}, ("k",))
    assert store.run(lambda tx: "again", key="k") == "again"


def test_a_drafts_keys_are_its_own_and_end_with_it(storage, store):
    store.run(lambda tx: "store", key="k")
    draft = store.draft("d")
    draft.run(append, key="k")
    draft.commit(["log"])
    store.gc(keys_older_than=0)
    draft.run(never, key="k")
    draft.commit()
    assert store.draft("d").run(lambda tx: "new", key="k") == "new"
    assert storage.files() == {"log": b"line\n"}


@pytest.mark.parametrize("call", ["commit_with", "detach"])
def test_what_could_land_without_the_key_is_refused(disk, call):
    sent = []
    step = so.Step("send", sent.append, landed=lambda _: bool(sent))

    def work(tx):
        append(tx)
        tx.commit_with(step) if call == "commit_with" else tx.detach(ttl=60)

    with sync.open_store(disk.root, steps=[step]) as store:
        with pytest.raises(so.SagaError, match="key"):
            store.run(work, key="k")
        assert (sent, disk.files(), store.pending()) == ([], {}, [])


def test_a_damaged_key_does_not_run_the_work_again(disk):
    with sync.open_store(disk.root) as store:
        store.run(append, key="k")
        next(disk.root.glob(".saga/private/keys/*")).write_bytes(b"")
        with pytest.raises(so.StorageError, match="the key 'k' is damaged"):
            store.run(never, key="k")


@pytest.mark.asyncio
@pytest.mark.parametrize("work", ["appends", "creates", "publishes", "nothing"])
async def test_runs_at_once_commit_once(storage, work):
    results, inside = [], []

    async def once(tx):
        inside.append(tx.id)
        with anyio.move_on_after(2):
            while len(inside) < 3:
                await anyio.sleep(0.01)
        if work == "creates":
            await tx.write("log", "line\n", expect=so.ABSENT)
        elif work != "nothing":
            await tx.append("log", "line\n")
        if work == "publishes":
            await tx.publish()
        return tx.id

    async def run(store):
        results.append(await store.run(once, key="k"))

    async with so.open_store(storage.target) as store, anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(run, store)
    assert len(set(inside)) >= 3
    assert len(set(results)) == 1
    assert storage.files() == ({} if work == "nothing" else {"log": b"line\n"})


@pytest.mark.slow
@pytest.mark.parametrize("drafted", [False, True], ids=["store", "draft"])
@pytest.mark.variants(slow=1)
def test_eight_processes_that_are_killed_and_retried_leave_every_line_once(place, drafted):
    chance, kills = random.Random(SEED), 0
    count = amount(quick=10, campaign=60) if place.is_disk else amount(quick=2, campaign=10)
    lines = {worker: [f"{worker}.{n}" for n in range(count)] for worker in range(8)}
    with place.open() as store:
        target = store.draft("d").ref if drafted else place.target

    def launch(worker):
        def work():
            with place.open(target) as opened:
                for line in lines[worker]:
                    opened.run(lambda tx, line=line: tx.append("log", line + "\n"), key=line)

        return start(work)

    running = {worker: launch(worker) for worker in lines}
    for _ in range(amount(quick=30, campaign=300) if place.is_disk else 8):
        time.sleep(chance.uniform(0, 0.04 if place.is_disk else 0.8))
        os.kill(running[worker := chance.choice(list(running))], signal.SIGKILL)
        kills += was_killed(running[worker])
        running[worker] = launch(worker)
    assert not any([was_killed(pid) for pid in running.values()])  # noqa: C419
    with place.open() as store:
        store.recover()
        if drafted:
            store.draft("d").commit()
    logged = place.files()["log"].decode().split()
    assert kills >= 3
    assert {w: [line for line in logged if line.startswith(f"{w}.")] for w in lines} == lines


def test_a_result_that_ends_in_half_an_emoji_is_replayed(store):
    assert [store.run(lambda tx: "cut \ud83d", key="k") for _ in range(2)] == ["cut \ud83d"] * 2
