"""Measures what a draft costs: a change to a large one, its commit, and the memory of both.

    python -m tests.benchmarks.drafts [--dir DIRECTORY]
    python -m tests.services.run -- python -m tests.benchmarks.drafts --server seaweedfs

Exits 1 if a target is missed.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from saga_overlay import sync
from tests.benchmarks.local import MIB, own_peak_mib, verdict
from tests.services.proxy import Proxy
from tests.support.storages import CONDITIONAL, Bucket

FILES, WORKERS = 1_000, 4
#: One that is kept in its record, one that is a blob, and one that must stay on the server.
SIZES = {"4 KiB": 4096, "100 KiB": 100 << 10, "1.1 MiB": MIB * 11 // 10}


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def name_of(number):
    return f"d{number // 100}/f{number}"


def write(target, count, size=4096):
    def work(tx):
        for number in range(count):
            tx.write(name_of(number), os.urandom(size))

    target.run(work)
    return target


def one_change(store, rounds):
    times = {store.draft("empty"): [], write(store.draft("full"), 10_000, 64): []}
    for number in range(rounds):
        for draft, taken in times.items():
            change = functools.partial(draft.run, lambda tx, n=number: tx.write(f"d0/new{n}", "x"))
            taken.append(seconds(change))
    empty, full = map(statistics.median, times.values())
    what = f"one file into a draft of 10,000 ({1e3 * full:.1f} ms), against an empty one"
    yield what, full / empty, 1.5


def on_disk(folder):
    with sync.open_store(folder / "large") as store:
        yield from one_change(store, 100)
    with sync.open_store(folder / "plain") as plain, sync.open_store(folder / "drafted") as store:
        direct, drafted = [], []
        for _ in range(8):
            direct.append(seconds(lambda: write(plain, FILES)))
            drafted.append(seconds(write(store.draft("d"), FILES).commit))
    slow, fast = statistics.median(drafted[1:]), statistics.median(direct[1:])
    yield f"commit of 1,000 files ({1e3 * slow:.0f} ms), against a transaction", slow / fast, 1.5
    command = [sys.executable, "-m", __spec__.name, "--dir", folder, "--child"]
    small, large = (float(subprocess.check_output([*command, str(mib)])) for mib in (100, 1000))
    yield f"peak memory for 1,000 MiB ({large:.0f} MiB), against 100 MiB", large / small, 1.25


def memory(folder, mib):
    """1,000 files are small enough to be in their records, and the rest is in 10 large ones."""
    with sync.open_store(folder / f"memory-{mib}", durable=False) as store:
        with (draft := store.draft("d")).transaction() as tx:
            for number in range(10):
                with tx.open(f"large{number}", "wb") as file:
                    for _ in range(mib // 10):
                        file.write(os.urandom(MIB))
        write(draft, FILES, 64 << 10).commit()
    print(own_peak_mib())


def draft_alone(ref, options, numbers, size):
    """As an agent or a task of Dask does it: a transaction for each file."""
    for number in numbers:
        with sync.transaction(ref, storage_options=options) as tx:
            tx.write(name_of(number), os.urandom(size))


def commits(bucket, proxy, pool, count, size, *, alone):
    """The requests that commit new files, and then those that commit replaced ones."""
    for _ in range(2):
        with bucket.open() as store:
            if alone:
                shares = [range(worker, count, WORKERS) for worker in range(WORKERS)]
                work = functools.partial(
                    draft_alone, store.draft("d").ref, bucket.options, size=size
                )
                list(pool.map(work, shares))
            else:
                write(store.draft("d"), count, size)
        with bucket.open(proxy) as other:  # It has nothing of the draft in memory.
            draft = other.draft("d")
            proxy.log.clear()
            assert len(draft.commit().changes) == count
        yield list(proxy.log)
    bucket.fs.rm(bucket.path, recursive=True)


def in_a_bucket(server, count):
    bucket, spawn = Bucket(server), multiprocessing.get_context("spawn")
    with Proxy(bucket.port) as proxy, ProcessPoolExecutor(WORKERS, spawn) as pool:
        for (label, size), alone in itertools.product(SIZES.items(), (False, True)):
            logs = commits(Bucket(server), proxy, pool, count, size, alone=alone)
            for kind, log in zip(("new", "replaced"), logs, strict=True):
                how = "one by one" if alone else "at once"
                what = f"{count} {kind} files of {label}, drafted {how}"
                yield f"requests a file: {what} ({len(log)})", len(log) / count, 2
                if size > MIB:
                    passed = sum(request.sent + request.received for request in log)
                    yield "  share that passes through the client", passed / (count * size), 0.05
        with bucket.open(proxy) as store:
            yield from one_change(store, 15)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, default=".", help="on the file system to measure")
    parser.add_argument("--server", choices=CONDITIONAL)
    parser.add_argument("--files", type=int, default=FILES, help="in each draft in a bucket")
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    options, missed = parser.parse_args(), False
    if options.child:
        return memory(options.dir, options.child)
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="benchmark-") as folder:
        rows = (
            in_a_bucket(options.server, options.files) if options.server else on_disk(Path(folder))
        )
        for what, value, target in rows:
            print(f"{what:<80}{value:>8.2f}  {verdict(value, target)}", flush=True)
            missed |= value > target
    return missed


if __name__ == "__main__":
    sys.exit(main())
