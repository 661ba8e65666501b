"""A real Temporal server, two worker processes, and a bucket."""

import asyncio
import base64
import contextlib
import io
import json
import re
import secrets
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client, WorkflowFailureError
from temporalio.exceptions import ApplicationError, CancelledError

from tests.support.processes import cli_json
from tests.support.storages import Bucket, service
from tests.support.trees import fill
from tests.temporal.worker import CONTENT

pytestmark = pytest.mark.slow

OLD = {"log": b"start\n", "old": b"o", "stale": b"s"}
CHANGES = [["append", "a"], ["move", "old", "moved"], ["delete", "stale"]]
MISUSES = ["twice", "detach", "result", "group", "nested", "step"]


class Cluster:
    """Keeps two workers running, as a supervisor would."""

    def __init__(self, folder, root=None):
        self.address, self.queue = service("temporal")["url"], secrets.token_hex(6)
        self.bucket, self.folder, self.deaths = Bucket("seaweedfs"), folder, 0
        self.store = [root, "{}"] if root else [self.bucket.url, json.dumps(self.bucket.options)]
        self.workers, self.stopped = [self.spawn(), self.spawn()], threading.Event()
        self.supervisor = threading.Thread(target=self.supervise)
        self.supervisor.start()

    def spawn(self):
        words = [self.address, self.queue, *self.store]
        command = [sys.executable, "-m", "tests.temporal.worker", *words, self.folder]
        return subprocess.Popen(command, cwd=Path(__file__).parents[2])

    def supervise(self):
        while not self.stopped.wait(0.05):
            for n, worker in enumerate(self.workers):
                if worker.poll() is not None:
                    self.deaths += 1
                    self.workers[n] = self.spawn()

    def close(self):
        self.stopped.set()
        self.supervisor.join()
        for worker in self.workers:
            worker.kill()
            worker.wait()

    def reset(self):
        for name in self.bucket.files():
            self.bucket.remove(name)
        with self.bucket.open() as store:
            store.gc(older_than=0)
            for draft in store.drafts():
                draft.drop()
        for path in self.folder.iterdir():
            path.unlink()
        self.bucket.fill(OLD)
        self.deaths = 0

    async def start(self, *script, **options):
        client = await Client.connect(self.address)
        return await client.start_workflow(
            "Scripted",
            args=[script, options],
            id=secrets.token_hex(6),
            task_queue=self.queue,
            task_timeout=timedelta(seconds=4),
            execution_timeout=timedelta(minutes=4),
        )

    async def run(self, *script, **options):
        return await (await self.start(*script, **options)).result()

    async def spring(self, handle, traps):
        """Set traps while the workflow waits, and let it go on."""
        await until(lambda: handle.query("is_waiting"))
        fill(self.folder, dict.fromkeys(traps, b""))
        await handle.signal("release")

    def is_as_it_was(self):
        return (self.bucket.files(), self.leftovers()) == (OLD, [])

    def leftovers(self):
        """A transaction that has ended leaves the key that has its outcome."""
        return [name for name in self.bucket.leftovers() if not name.startswith("private/keys/")]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        with contextlib.closing(Cluster(tmp_path_factory.mktemp("workers"))) as cluster:
            yield cluster


@pytest.fixture
def cluster(running):
    running.reset()
    return running


async def until(check):
    async with asyncio.timeout(120):
        while not (await found if asyncio.iscoroutine(found := check()) else found):
            await asyncio.sleep(0.05)


async def failure(result):
    """The first cause that is not just Temporal's wrapper."""
    with pytest.raises(WorkflowFailureError) as caught:
        await result
    error = caught.value
    while not isinstance(error, ApplicationError | CancelledError):
        error = error.cause
    return error


@pytest.mark.asyncio
async def test_activities_on_two_workers_commit_together_and_leave_no_secret(cluster, tmp_path):
    lines, meeting = ["0", "1", "2"], [["meet", "x", "y"], ["meet", "y", "x"]]
    source = str(fill(tmp_path, {"extra": CONTENT}))
    together = ["together", *meeting, *(["append", n] for n in lines)]
    script = [*CHANGES, together, ["apply_overlay", source], ["book", "7"], ["wait"]]
    handle = await cluster.start(*script, ["commit_with", "send"], label="job", undoable=True)
    await until(lambda: handle.query("is_waiting"))
    assert cluster.bucket.files() == OLD
    await handle.signal("release")
    assert (await handle.result())[-2:] == ["ticket-7", "receipt"]
    files = cluster.bucket.files()
    assert sorted(files.pop("log").decode().split()) == [*lines, "a", "start"]
    written = ["extra", "x", "y", *(f"out/{n}" for n in [*lines, "a"])]
    assert files == {"moved": b"o"} | dict.fromkeys(written, CONTENT)
    with cluster.bucket.open() as store:
        [commit] = store.history()
        store.gc(keep_last=0)
    assert commit.label == "job" and not (cluster.folder / "released").exists()
    assert cluster.leftovers() == []
    history = (await handle.fetch_history()).to_json()
    payloads = b"".join(map(base64.b64decode, re.findall(r'"data": "([^"]*)"', history)))
    assert b'"lake"' in payloads
    for secret in (CONTENT, cluster.bucket.options["secret"].encode(), cluster.bucket.url.encode()):
        assert secret not in payloads + history.encode()


@pytest.mark.variants(slow=1)
@pytest.mark.parametrize(
    "traps",
    [
        ["die-after-publish", "die-before-replying", "fail-after-publishing"],
        pytest.param(["die-after-batch", "die-after-decide"], marks=pytest.mark.campaign),
        pytest.param(["fail-after-publishing", "die-after-revert"], marks=pytest.mark.campaign),
    ],
    ids="+".join,
)
@pytest.mark.asyncio
async def test_workers_killed_in_the_middle_of_activities_give_each_append_once(cluster, traps):
    """Each trap springs in the first activity that comes to it, or in that one's next attempt."""
    handle = await cluster.start(["append", "a"], ["wait"], ["append", "b"], ["append", "c"])
    await cluster.spring(handle, traps)
    assert await handle.result() == [8, 10, 12]
    assert cluster.bucket.read("log") == b"start\na\nb\nc\n"
    assert [path.name for path in cluster.folder.iterdir()] == ["workers"]
    assert cluster.deaths == sum(name.startswith("die") for name in traps)
    with cluster.bucket.open() as store:
        assert (store.pending(), store.drafts()) == ([], [])


@pytest.mark.campaign
@pytest.mark.asyncio
async def test_a_library_in_activities_that_are_killed_gives_each_row_once(cluster):
    import pyarrow.parquet as pq

    handle = await cluster.start(["wait"], ["together", *(["table", n] for n in range(6))])
    await cluster.spring(handle, ["die-after-publish", "die-after-decide"])
    await handle.result()
    parts = [data for path, data in cluster.bucket.files().items() if path.startswith("table/")]
    ids = [n for data in parts for n in pq.read_table(io.BytesIO(data))["id"].to_pylist()]
    assert (sorted(ids), cluster.deaths) == ([*range(60)], 2)


@pytest.mark.variants(slow=0)
@pytest.mark.parametrize("trap", ["die-after-publish", "die-after-decide"])
@pytest.mark.parametrize("last", [[], [["fail"]]], ids=["commit", "rollback"])
@pytest.mark.asyncio
async def test_a_worker_killed_as_it_ends_the_transaction(cluster, last, trap):
    handle = await cluster.start(["append", "a"], ["wait"], *last)
    await cluster.spring(handle, [trap])
    if last:
        assert (await failure(handle.result())).message == "the workflow's own"
    else:
        await handle.result()
    assert cluster.bucket.read("log") == b"start\n" + (b"" if last else b"a\n")
    assert (cluster.deaths, cluster.leftovers()) == (1, [])


@pytest.mark.asyncio
async def test_a_worker_killed_in_the_last_step_still_commits(cluster):
    (cluster.folder / "die-in-step").touch()
    await cluster.run(["append", "a"], ["commit_with", "send"])
    assert (cluster.bucket.read("log"), cluster.deaths) == (b"start\na\n", 1)


@pytest.mark.variants(slow=4)
@pytest.mark.parametrize(
    ("last", "kind"),
    [
        (["fail"], None),
        (["delete", "missing"], "NotFoundError"),
        (["commit_with", "send", "fail"], "ValueError"),
        (["commit_with", "unknown"], "InvalidInputError"),
        (["apply_overlay", "s3://key:secret@bucket/x"], "InvalidInputError"),
        (["continue"], "InvalidInputError"),
        *((["misuse", how], "InvalidInputError") for how in MISUSES),
    ],
    ids=lambda value: "-".join(value[:2]) if isinstance(value, list) else "",
)
@pytest.mark.asyncio
async def test_a_failed_workflow_leaves_the_bucket_as_it_was(cluster, last, kind):
    script = [["on_rollback", "first"], CHANGES[0], ["on_rollback", "second"], last]
    assert (await failure(cluster.run(*script))).type == kind
    assert cluster.is_as_it_was()
    assert (cluster.folder / "compensated").read_text().split() == ["second", "first"]


@pytest.mark.variants(slow=1)
@pytest.mark.parametrize("last", ["wait", "hang"])
@pytest.mark.asyncio
async def test_a_cancelled_workflow_leaves_the_bucket_as_it_was(cluster, last):
    handle = await cluster.start(*CHANGES, [last])
    await until(
        (cluster.folder / "hanging").exists
        if last == "hang"
        else lambda: handle.query("is_waiting")
    )
    await handle.cancel()
    assert isinstance(await failure(handle.result()), CancelledError)
    assert cluster.is_as_it_was()


@pytest.mark.asyncio
async def test_a_cancellation_during_the_commit_is_too_late_and_the_workflow_completes(cluster):
    handle = await cluster.start(["on_rollback", "never"], ["append", "a"], ["wait"])
    await cluster.spring(handle, ["hold-decide"])
    await until((cluster.folder / "held").exists)
    await handle.cancel()
    await asyncio.sleep(0.5)
    (cluster.folder / "hold-decide").unlink()
    assert await handle.result() == [8]
    assert cluster.bucket.read("log") == b"start\na\n"
    assert not (cluster.folder / "compensated").exists()


async def contest(cluster, storage, names, source):
    """Someone replaces the files just after the commit has put them in place."""
    storage.fill(dict.fromkeys(names, b"old"))
    fill(source, dict.fromkeys(names, b"ours"))
    handle = await cluster.start(["apply_overlay", str(source)], ["wait"])
    await cluster.spring(handle, ["hold-publish"])
    await until((cluster.folder / "held").exists)
    storage.fill(dict.fromkeys(names, b"theirs"))
    (cluster.folder / "hold-publish").unlink()
    error = await failure(handle.result())
    assert (error.type, error.non_retryable) == ("RollbackError", True)
    [artifact] = error.details
    return artifact, storage.read_kept(artifact["location"])


@pytest.mark.asyncio
async def test_a_failed_rollback_is_not_retried_and_carries_the_artifact(cluster, tmp_path):
    artifact, stored = await contest(cluster, cluster.bucket, ["a", "b"], tmp_path)
    assert artifact == json.loads(stored)
    assert [backup["target"] for backup in artifact["backups"]] == ["a", "b"]
    assert cli_json("recover", artifact["location"], "--restore", *cluster.bucket.flags())["kept"]
    assert cluster.bucket.files() == OLD | {"a": b"old", "b": b"old"}


@pytest.mark.campaign
@pytest.mark.asyncio
async def test_an_artifact_over_2_mb_reaches_the_workflow(disk, tmp_path):
    names = [("long" * 60 + "/") * 4 + str(n) for n in range(600)]
    (folder := tmp_path / "workers").mkdir()
    with contextlib.closing(Cluster(folder, disk.root)) as cluster:
        artifact, stored = await contest(cluster, disk, names, tmp_path / "source")
    assert len(stored) > 2 << 20 and artifact["command"] == json.loads(stored)["command"]
    assert 0 < len(artifact["backups"]) == len(names) - artifact["omitted"]["backups"]


@pytest.mark.asyncio
async def test_a_file_that_changes_meanwhile_fails_the_commit_and_steps_are_compensated(cluster):
    handle = await cluster.start(["book", "1"], ["delete", "stale"], ["book", "2"], ["wait"])
    await until(lambda: handle.query("is_waiting"))
    cluster.bucket.fill({"stale": b"theirs"})
    await handle.signal("release")
    assert (await failure(handle.result())).type == "ConflictError"
    assert (cluster.bucket.files(), cluster.leftovers()) == (OLD | {"stale": b"theirs"}, [])
    assert (cluster.folder / "released").read_text().split() == ["ticket-2", "ticket-1"]


@pytest.mark.asyncio
async def test_a_reset_into_the_transaction_rolls_it_back(cluster):
    handle = await cluster.start(["append", "a"], ["wait"])
    await until(lambda: handle.query("is_waiting"))
    events = (await handle.fetch_history()).events
    tasks = [e for e in events if e.HasField("workflow_task_completed_event_attributes")]
    client = await Client.connect(cluster.address)
    reset = await client.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_execution={"workflow_id": handle.id},
            workflow_task_finish_event_id=tasks[1].event_id,
            request_id=secrets.token_hex(6),
        )
    )
    again = client.get_workflow_handle(handle.id, run_id=reset.run_id)
    assert "earlier run" in (await failure(again.result())).message
    assert cluster.is_as_it_was()


@pytest.mark.variants(slow=1)
@pytest.mark.parametrize("broken", [["on_rollback", "broken"], ["book", "stuck"]], ids="-".join)
@pytest.mark.asyncio
async def test_a_failed_compensation_is_reported_and_the_rest_are_run(cluster, broken):
    script = [["on_rollback", "first"], ["book", "1"], broken, CHANGES[0], ["fail"]]
    assert (await failure(cluster.run(*script))).type == "CompensationError"
    assert (cluster.folder / "compensated").exists() and (cluster.folder / "released").exists()
    assert cluster.bucket.files() == OLD


@pytest.mark.asyncio
async def test_heartbeats_keep_a_slow_activity_alive_and_keep_its_own_details(cluster):
    assert await cluster.run(["slow"]) == [[3, "before", "inside"]]


@pytest.mark.campaign
@pytest.mark.asyncio
async def test_a_later_workflow_rolls_back_one_that_was_terminated(cluster):
    handle = await cluster.start(["book", "1"], CHANGES[0], ["wait"], ttl=1)
    await until(lambda: handle.query("is_waiting"))
    await handle.terminate()
    await asyncio.sleep(1)
    await cluster.run(ttl=1)
    assert cluster.is_as_it_was() and (cluster.folder / "released").exists()


@pytest.mark.asyncio
async def test_workflows_that_append_to_one_file_queue(cluster):
    scripts = [[["append", f"{n}-own", f"own-{n}"], ["append", n]] for n in "abc"]
    await asyncio.gather(*(cluster.run(*script) for script in scripts))
    assert sorted(cluster.bucket.read("log").decode().split()) == ["a", "b", "c", "start"]


@pytest.mark.parametrize("options", [{"store": "other"}, {"store": "s3://x"}, {"ttl": 0}], ids=str)
@pytest.mark.asyncio
async def test_bad_options_fail_the_workflow_at_once(cluster, options):
    assert (await failure(cluster.run(**options))).type == "InvalidInputError"
