"""The races and limits of a workflow's transaction that need no server to show."""

import asyncio
import json

import pytest
import pytest_asyncio

import saga_overlay as so
from saga_overlay._model.results import Backup, Failure
from saga_overlay._recovery import journals
from saga_overlay.temporal import _drafts as drafts
from saga_overlay.temporal._failures import failure_of

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def store(disk):
    async with so.open_store(disk.root) as store:
        yield store


async def begin(store, name="w", ttl=100):
    drafted = drafts.Drafted(store, await drafts.begin(store, name, ttl), 60)
    await drafted.run(lambda tx: tx.append("log", name), "first")
    return drafted


@pytest.mark.parametrize("first", ["committed", "rolled-back"])
async def test_the_first_ending_stands_and_whoever_comes_late_is_told(store, disk, first):
    sent = []
    store.register(step := so.Step("send", lambda _: sent.append(1), landed=lambda _: bool(sent)))
    await begin(store)
    drafted = await begin(store)
    if first == "committed":
        await asyncio.gather(drafted.commit(step, None), drafted.commit(step, None))
    assert await drafted.roll_back() == first
    with pytest.raises(so.TransactionClosedError) as caught:
        await drafted.run(lambda tx: pytest.fail("it has run"), "late")
    assert caught.value.outcome == first
    if first == "committed":
        assert await drafted.commit(step, None) is None
    else:
        with pytest.raises(so.TransactionClosedError, match="rolled back"):
            await drafted.commit(step, None)
    assert (disk.files(), sent) == (({"log": b"w"}, [1]) if first == "committed" else ({}, []))
    assert await store.drafts() == []


async def test_no_commit_follows_a_rollback_that_is_stuck_in_a_compensation(store, disk):
    def release(context):
        if len(tries) < 3:
            tries.append(context.key)
            raise OSError("down")

    tries = []
    store.register(step := so.Step("book", lambda context: context.key, compensate=release))
    drafted = await begin(store, ttl=0.001)
    key = await drafted.run(lambda tx: tx.step(step), "second")
    with pytest.raises(drafts.CompensationError, match="down"):
        await drafted.roll_back()
    with pytest.raises(so.TransactionClosedError):
        await drafted.commit(None, None)
    await drafts.expire_idle(store, 60)
    assert (tries, disk.files(), await store.drafts()) == ([key] * 3, {}, [])


async def test_the_ttl_counts_from_the_last_activity(store, disk, monkeypatch):
    def skip(seconds):
        now = journals.now
        monkeypatch.setattr(journals, "now", lambda: now() + seconds * 10**6)

    idle, busy = await begin(store, "idle"), await begin(store, "busy")
    await store.draft("a user's own")
    skip(60)
    await busy.run(lambda tx: tx.append("log", "!"), "second")
    skip(60)
    await drafts.expire_idle(store, 60)
    with pytest.raises(so.TransactionClosedError, match="expired"):
        await idle.commit(None, None)
    await busy.commit(None, None)
    assert disk.files() == {"log": b"busy!"}
    assert [draft.name for draft in await store.drafts()] == ["a user's own"]


async def test_an_activity_that_runs_for_longer_than_the_ttl_keeps_it_alive(
    store, disk, monkeypatch
):
    async def slow(tx):
        await tx.append("log", "!")
        now = journals.now
        monkeypatch.setattr(journals, "now", lambda: now() + 200 * 10**6)
        async with asyncio.timeout(30):
            while (await drafted._keys())[-1].time < now() + 100 * 10**6:
                await asyncio.sleep(0.02)
        await drafts.expire_idle(store, 60)

    drafted = await begin(store, ttl=100)
    async with drafted.kept_alive(0.2):
        await drafted.run(slow, "second")
    await drafted.commit(None, None)
    assert disk.files() == {"log": b"w!"}


async def test_a_draft_that_a_person_has_ended_has_no_outcome(store):
    drafted = await begin(store)
    await (await store.drafts())[0].commit()
    with pytest.raises(so.NotFoundError):
        await drafted.roll_back()


async def test_a_transaction_of_the_first_release_is_refused(store):
    with pytest.raises(so.InvalidInputError, match="recover"):
        drafts.Drafted(store, "0" * 24, 60)


async def test_a_large_artifact_is_cut_to_fit_a_payload():
    names = [f"{'é' * 100}{n}" for n in range(5000)]
    recovery = so.Recovery(
        format=1,
        transaction_id="id",
        transaction_state="rollback-incomplete",
        store="store",
        command="repair",
        failure=Failure(type="Error", message="why"),
        rollback_failures=tuple(Failure(type="Conflict", message=name) for name in names),
        backups=tuple(Backup(target=name, destination=name) for name in names),
        location="there",
    )
    [detail] = failure_of(so.RollbackError("stuck", recovery)).details
    assert len(json.dumps(detail)) <= 128 << 10
    assert (detail["location"], detail["backups"][0]["target"]) == ("there", names[0])
    assert len(detail["backups"]) + detail["omitted"]["backups"] == 5000
