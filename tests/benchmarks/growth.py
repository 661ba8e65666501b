"""Measures how the CPU time of a job grows when the job is ten times as large.

    python -m tests.benchmarks.growth [--dir DIRECTORY] [--only NAME ...]

Flushes are off, so that only this library's own work counts. Exits 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import sys
import tempfile
import time
from pathlib import Path

import saga_overlay as so
from tests.benchmarks.local import verdict

TARGET = 15


@contextlib.contextmanager
def timing(spent):
    start = time.process_time()
    yield
    spent.append(time.process_time() - start)


async def listings(store, n, timed):
    async with store.transaction() as tx:
        with timed:
            for i in range(n):
                await tx.write(f"d{i}/f", b"x")
                await tx.list(f"d{i}")
        await tx.rollback()


async def recursive_deletes(store, n, timed):
    async with store.transaction() as tx:
        for i in range(n):
            await tx.write(f"d{i}/f", b"x")
    with timed:
        async with store.transaction() as tx:
            for i in range(n):
                await tx.delete(f"d{i}", recursive=True)


async def publishes(store, n, timed, path="d{}/f", keep=True):
    with timed:
        async with store.transaction() as tx:
            for i in range(n):
                await tx.write(path.format(i), b"%d" % i)
                await tx.publish()
            if not keep:
                await tx.rollback()


async def publishes_after_reads(store, n, timed):
    with timed:
        async with store.transaction() as tx:
            for i in range(n):
                await tx.exists(f"seen{i}")
                await tx.write(f"f{i}", b"x")
                await tx.publish()


async def rewrites_rolled_back(store, n, timed):
    await publishes(store, n, timed, path="f", keep=False)


async def nothing(context):
    pass


async def steps(store, n, timed):
    step = so.Step("nothing", action=nothing, compensate=nothing)
    store.register(step)
    with timed:
        async with store.transaction() as tx:
            for i in range(n):
                await tx.write(f"f{i}", b"x")
                await tx.step(step)


async def depth(store, n, timed):
    with timed:
        async with store.transaction() as tx:
            for i in range(3):
                await tx.write(f"t{i}/" + "d/" * n + "f", b"x")


async def open_transactions(store, n, timed):
    with timed:
        async with contextlib.AsyncExitStack() as stack:
            for i in range(n):
                tx = await stack.enter_async_context(store.transaction())
                await tx.write(f"f{i}", b"x")
                await tx.publish()


async def collected_entries(store, n, timed):
    """History entries, and the endings that detached transactions leave."""
    for i in range(n):
        async with store.transaction(undoable=True) as tx:
            await tx.write("f", b"%d" % i)
            await tx.detach(ttl=60)
        async with store.resume(tx.id):
            pass
    async with store.transaction(undoable=True) as tx:
        await tx.write("f", b"last")
    with timed:
        await store.gc(older_than=0, keep_last=n // 2)


#: Each job, and its smaller size.
JOBS = {
    listings: 600,
    recursive_deletes: 300,
    publishes: 60,
    publishes_after_reads: 60,
    rewrites_rolled_back: 60,
    steps: 60,
    depth: 12,
    open_transactions: 20,
    collected_entries: 100,
}


async def cpu(job, n, parent):
    spent = []
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        async with so.open_store(Path(folder), durable=False) as store:
            await job(store, n, timing(spent))
    return spent[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir")
    parser.add_argument("--only", nargs="+", choices=[job.__name__ for job in JOBS])
    options, met = parser.parse_args(), True
    for job, n in JOBS.items():
        if options.only is None or job.__name__ in options.only:
            small, large = (
                min(asyncio.run(cpu(job, size, options.dir)) for _ in range(3))
                for size in (n, 10 * n)
            )
            met &= (ratio := large / small) <= TARGET
            print(
                f"{job.__name__:24} {n:4}: {small:6.3f} s   {10 * n:5}: {large:6.3f} s   "
                f"ratio {ratio:5.1f}   {verdict(ratio, TARGET)}"
            )
    return not met


if __name__ == "__main__":
    sys.exit(main())
