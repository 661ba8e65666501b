"""Measures how a transaction on local disk scales, and how long it holds the event loop up.

    python -m tests.benchmarks.scale [--dir DIRECTORY] [--only NAME ...]

Each piece of work runs in a process of its own. Exits 1 if a target is missed. ``appends_in_s3``
runs only if it is named, under ``python -m tests.services.run``.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import saga_overlay as so
from saga_overlay_backends.local import _system
from tests.benchmarks import floor
from tests.benchmarks.local import MIB, durable_loop, own_peak_mib, transaction, verdict

STALL_TARGET_MS = 50


@contextlib.asynccontextmanager
async def watching(stalls):
    """Notes the longest time for which a task that is due every 5 ms does not get to run."""

    async def watch():
        while True:
            stalls.append(time.perf_counter() - beat[0] - 0.005)
            beat[0] = time.perf_counter()
            await asyncio.sleep(0.005)

    beat = [time.perf_counter()]
    task = asyncio.create_task(watch())
    try:
        yield
        stalls.append(time.perf_counter() - beat[0] - 0.005)
    finally:
        task.cancel()


def time_the_collector():
    """The seconds of each of its passes from now on. Every thread stands still during one."""
    passes, began = [], []

    def note(phase, _):
        now = time.perf_counter()
        began.append(now) if phase == "start" else passes.append(now - began.pop())

    gc.callbacks.append(note)
    return passes


async def timed(work, stalls):
    async with watching(stalls):
        start = time.perf_counter()
        await work
        return time.perf_counter() - start


async def large_file(folder, stalls):
    (folder / "loop").mkdir()
    files, loop, saga = {"large": os.urandom(256 * MIB)}, [], []
    async with so.open_store(folder / "saga") as store:
        for _ in range(6):
            start = time.perf_counter()
            durable_loop(folder / "loop", files)
            loop.append(time.perf_counter() - start)
            saga.append(await timed(transaction(store, files), stalls))
    # The first round creates the file.
    ratio = statistics.median(saga[1:]) / statistics.median(loop[1:])
    return [("one file of 256 MiB, against the durable loop", ratio, 1.5)]


async def many_files(folder, stalls):
    async def replace(store, count):
        async with store.transaction() as tx:
            for n in range(count):
                await tx.write(f"d{n // 1000}/f{n}", os.urandom(4096))

    times = {10_000: [], 100_000: []}
    async with so.open_store(folder / "few") as few, so.open_store(folder / "many") as many:
        for _ in range(4):
            for store, (count, taken) in zip((few, many), times.items(), strict=True):
                taken.append(await timed(replace(store, count), stalls))
    ratio = statistics.median(times[100_000][1:]) / statistics.median(times[10_000][1:])
    return [
        ("100,000 files, against 10,000", ratio, 12),
        ("100,000 files: peak memory in MiB", own_peak_mib(), 400),
    ]


async def many_tasks(folder, stalls):
    async def commits(name):
        for _ in range(8):
            await transaction(store, {name: data})

    def loops(name):
        for _ in range(8):
            durable_loop(folder / "loop", {name: data})

    def seconds(run):
        start = time.perf_counter()
        list(run(loops, names))
        return time.perf_counter() - start

    async def least():
        """The system calls alone, were all the tasks always in one group."""
        with floor.system_calls() as watch:
            for _ in range(8):
                await transaction(store, dict.fromkeys(names, data))
        return watch.seconds

    (folder / "loop").mkdir()
    names, data, times = [f"f{n}" for n in range(64)], os.urandom(4096), []
    async with so.open_store(folder / "saga") as store:
        with ThreadPoolExecutor(64) as pool:
            for _ in range(8):
                saga = await timed(asyncio.gather(*map(commits, names)), stalls)
                fewest = await least()
                _system.reaper.wait()  # Or what it still frees would slow the loop.
                times.append((saga, fewest, seconds(map), seconds(pool.map)))
    saga, fewest, serial, threads = map(statistics.median, zip(*times[1:], strict=True))
    return [
        ("64 tasks, a file each, against the serial loop", saga / serial, round(1 / 1.5, 2)),
        ("  its floor", fewest / serial, None),
        ("The same against the loop in 64 threads", saga / threads, None),
    ]


async def appends(folder, stalls, each=8, **options):
    async def commits():
        for _ in range(each):
            async with store.transaction() as tx:
                await tx.append("log", b"x" * 99 + b"\n")

    times = {1: [], 64: []}
    async with so.open_store(folder, **options) as store:
        for _ in range(6):
            for tasks, taken in times.items():
                work = asyncio.gather(*(commits() for _ in range(tasks)))
                taken.append(await timed(work, stalls) / tasks)
        assert len(await store.read("log")) == 6 * 65 * each * 100
    ratio = statistics.median(times[64][1:]) / statistics.median(times[1][1:])
    return [("An append by one of 64 tasks, against one alone", ratio, 1 / 5)]


async def appends_in_s3(_, stalls):
    from tests.support.storages import Bucket  # Its imports lengthen every garbage collection.

    bucket = Bucket("seaweedfs")
    [(what, *figures)] = await appends(bucket.url, stalls, 4, storage_options=bucket.options)
    return [(f"{what}, in S3", *figures)]


WORK = {work.__name__: work for work in (large_file, many_tasks, appends, many_files)}
IN_A_BUCKET = {"appends_in_s3": appends_in_s3}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, default=".", help="on the file system to measure")
    parser.add_argument("--only", nargs="+", choices=WORK | IN_A_BUCKET, default=list(WORK))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options, missed = parser.parse_args(), False
    if options.child:
        passes = time_the_collector()
        rows = asyncio.run((WORK | IN_A_BUCKET)[options.only[0]](options.dir, stalls := []))
        rows.append(("  longest stall in ms", 1e3 * max(stalls), STALL_TARGET_MS))
        rows.append(("  longest garbage collection in ms", 1e3 * max(passes, default=0), None))
        print(json.dumps(rows))
        return 0
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.dir, prefix="benchmark-") as folder:
            command = [sys.executable, "-m", __spec__.name, "--child", "--dir", folder]
            rows = json.loads(subprocess.check_output([*command, "--only", name]))
        for what, value, target in rows:
            print(f"{what:<56}{value:>8.2f}  {verdict(value, target)}", flush=True)
            missed |= target is not None and value > target
    return missed


if __name__ == "__main__":
    sys.exit(main())
