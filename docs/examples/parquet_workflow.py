"""The job of parquet_job.py as a Temporal workflow. Start any number of workers, and then a run.

python parquet_workflow.py ADDRESS worker TARGET DATABASE
python parquet_workflow.py ADDRESS start RUN
"""

import asyncio
import sys
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    import parquet_job

    import saga_overlay as so
    from saga_overlay import temporal

QUEUE = "parquet"
TIMEOUTS = {
    "start_to_close_timeout": timedelta(minutes=10),
    "heartbeat_timeout": timedelta(seconds=30),
}


class Outputs:
    def __init__(self, files: temporal.SagaActivities) -> None:
        self.files = files

    @activity.defn
    async def partition(self, ref: temporal.TransactionRef, run: str, number: int) -> dict:
        table = await asyncio.to_thread(parquet_job.compute, number)
        return await self.files.run(
            ref, lambda tx: parquet_job.write_partition(tx, run, number, table)
        )

    @activity.defn
    async def manifest(self, ref: temporal.TransactionRef, run: str, parts: list[dict]) -> dict:
        return await self.files.run(ref, lambda tx: parquet_job.write_manifest(tx, run, parts))


@workflow.defn
class ParquetJob:
    @workflow.run
    async def run(self, run: str) -> dict:
        def call(method, *args):
            return workflow.execute_activity_method(method, args=[tx.ref, run, *args], **TIMEOUTS)

        async with temporal.transaction("lake", ttl=timedelta(minutes=30)) as tx:
            numbers = range(parquet_job.PARTITIONS)
            parts = await asyncio.gather(*(call(Outputs.partition, n) for n in numbers))
            row = await call(Outputs.manifest, parts)
            await tx.commit_with(parquet_job.RECORD, row)
        return row


async def worker(client: Client, target: str, database: str) -> None:
    async with so.open_store(target) as store:
        store.register(parquet_job.RECORD, deps=database)
        outputs = Outputs(files := temporal.SagaActivities({"lake": store}))
        await Worker(
            client,
            task_queue=QUEUE,
            workflows=[ParquetJob],
            activities=[*files.activities, outputs.partition, outputs.manifest],
        ).run()


async def start(client: Client, run: str) -> None:
    print(await client.execute_workflow(ParquetJob.run, run, id=f"parquet-{run}", task_queue=QUEUE))


async def main(address: str, command: str, *args: str) -> None:
    await {"worker": worker, "start": start}[command](await Client.connect(address), *args)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
