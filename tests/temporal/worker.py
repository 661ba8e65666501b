"""A worker whose workflow does what its argument says, and whose activities fail as told.

python -m tests.temporal.worker ADDRESS QUEUE TARGET OPTIONS FOLDER
"""

import asyncio
import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.activity import heartbeat
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    import saga_overlay as so
    from saga_overlay import temporal
    from saga_overlay.backend import OpenOptions
    from saga_overlay.fsspec import SagaFileSystem
    from saga_overlay.testing import FaultyBackend
    from saga_overlay_backends.fsspec import open_backend
    from tests.support.processes import die

OPTIONS = {
    "start_to_close_timeout": timedelta(minutes=2),
    "heartbeat_timeout": timedelta(seconds=3),
    "retry_policy": RetryPolicy(initial_interval=timedelta(seconds=0.1), backoff_coefficient=1.2),
}
CONTENT = b"confidential-content"


@workflow.defn
class Scripted:
    def __init__(self):
        self.waiting = self.released = False

    @workflow.query
    def is_waiting(self) -> bool:
        return self.waiting

    @workflow.signal
    def release(self) -> None:
        self.released = True

    @workflow.run
    async def run(self, script: list, options: dict) -> list:
        def call(name, *args, id=None):
            return workflow.execute_activity(name, args=[tx.ref, *args], activity_id=id, **OPTIONS)

        results = []
        async with temporal.transaction(**{"store": "lake", **options}, **OPTIONS) as tx:
            for verb, *args in script:
                if verb == "fail":
                    raise ApplicationError("the workflow's own", non_retryable=True)
                if verb == "continue":
                    workflow.continue_as_new(args=[[], options])
                if verb == "wait":
                    self.waiting = True
                    await workflow.wait_condition(lambda: self.released)
                elif verb == "together":
                    results += await asyncio.gather(*(call(*one) for one in args))
                elif verb == "on_rollback":
                    tx.on_rollback("compensate", *args)
                elif hasattr(tx, verb):
                    results.append(await getattr(tx, verb)(*args))
                else:
                    results.append(await call(verb, *args, id=f"each-{verb}"))
        return results


async def serve(address, queue, target, options, folder):
    """A file in ``folder`` named ``die-after-CALL`` kills the one worker that takes it away."""
    folder = Path(folder)

    def trip(name):
        try:
            (folder / name).unlink()
        except FileNotFoundError:
            return False
        return True

    def hook(name, args, proceed):
        result = proceed()
        kind = json.loads(args[0]).get("type") if name == "log" else name
        if trip(f"die-after-{kind}"):
            die()
        while (folder / f"hold-{kind}").exists():
            (folder / "held").touch()
            time.sleep(0.02)
        return result

    @activity.defn
    async def append(ref: temporal.TransactionRef, line: str, path: str = "log") -> int:
        async def change(tx):
            await tx.append(path, line + "\n")
            await tx.write(f"out/{line}", CONTENT)
            if trip("fail-after-publishing"):
                await tx.publish()
                raise RuntimeError("once")
            return len(await tx.read(path))

        size = await files.run(ref, change)
        if trip("die-before-replying"):
            die()
        with open(folder / "workers", "a") as file:
            print(os.getpid(), file=file)
        return size

    @activity.defn
    async def hang(ref: temporal.TransactionRef) -> None:
        async def change(tx):
            await tx.write("hanging", CONTENT)
            await tx.publish()
            (folder / "hanging").touch()
            await asyncio.Event().wait()

        await files.run(ref, change)

    @activity.defn
    async def slow(ref: temporal.TransactionRef) -> list:
        """Its first attempt outlasts the heartbeat timeout inside run(), and then fails."""

        async def change(tx):
            await asyncio.sleep(1)
            heartbeat("inside")
            await asyncio.sleep(3)

        if (info := activity.info()).attempt > 2:
            return [
                info.attempt,
                *(folder / "details").read_text().split(),
                *info.heartbeat_details,
            ]
        (folder / "details").write_text(" ".join(info.heartbeat_details))
        heartbeat("before")
        await files.run(ref, change if info.attempt == 2 else fail_slowly)
        raise RuntimeError("once more")

    async def fail_slowly(tx):
        await asyncio.sleep(1)
        raise RuntimeError("once")

    @activity.defn
    async def meet(ref: temporal.TransactionRef, name: str, other: str) -> None:
        """It ends only if another activity is inside run() at the same time."""

        async def change(tx):
            await asyncio.to_thread(SagaFileSystem(tx).pipe_file, name, CONTENT)
            (folder / f"met-{name}").touch()
            while not (folder / f"met-{other}").exists():
                await asyncio.sleep(0.02)

        await files.run(ref, change)

    @activity.defn
    async def table(ref: temporal.TransactionRef, part: int) -> None:
        """pyarrow gives the files new names in each attempt."""

        def write(fs):
            import pyarrow as pa
            import pyarrow.parquet as pq

            rows = pa.table({"id": range(10 * part, 10 * part + 10), "odd": [0, 1] * 5})
            pq.write_to_dataset(rows, "table", ["odd"], filesystem=fs)

        await files.run(ref, lambda tx: asyncio.to_thread(write, SagaFileSystem(tx)))

    @activity.defn
    async def book(ref: temporal.TransactionRef, seat: str) -> str:
        return await files.run(ref, lambda tx: tx.step(steps[1], seat))

    @activity.defn
    async def misuse(ref: temporal.TransactionRef, how: str) -> None:
        async def group(tx):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(tx.write("../outside", b""))

        calls = {
            "group": group,
            "nested": lambda tx: files.run(ref, group, key="inner"),
            "step": lambda tx: tx.step(steps[0]),
            "twice": lambda tx: tx.append("log", "once"),
            "detach": lambda tx: tx.detach(ttl=1),
            "result": lambda tx: tx.read("log"),
        }
        await files.run(ref, calls[how])
        await files.run(ref, calls[how])

    @activity.defn
    async def compensate(name: str) -> None:
        if name == "broken":
            raise ApplicationError("cannot", non_retryable=True)
        with open(folder / "compensated", "a") as file:
            print(name, file=file)

    def send(context):
        if context.args == "fail":
            raise ValueError("refused")
        (folder / "sent").touch()
        if trip("die-in-step"):
            die()
        return "receipt"

    def release(context):
        if context.args == "stuck":
            raise OSError("no refunds")
        with open(folder / "released", "a") as file:
            print(context.result, file=file)

    backend = open_backend(target, OpenOptions(storage_options=json.loads(options), lease=1.5))
    steps = [so.Step("send", send, landed=lambda _: (folder / "sent").exists())]
    steps.append(so.Step("book", lambda context: f"ticket-{context.args}", compensate=release))
    async with so.open_store(FaultyBackend(backend, hook), steps=steps) as store:
        files = temporal.SagaActivities({"lake": store})
        await Worker(
            await Client.connect(address),
            task_queue=queue,
            workflows=[Scripted],
            activities=[
                *files.activities,
                append,
                hang,
                slow,
                meet,
                table,
                book,
                misuse,
                compensate,
            ],
            # Every task replays the workflow, and none waits for a dead worker's cache.
            max_cached_workflows=0,
            max_heartbeat_throttle_interval=timedelta(seconds=0.3),
        ).run()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
