"""Measures what a draft costs: a change to a large one, its commit, and the memory of both.

    python -m tests.benchmarks.drafts [--dir DIRECTORY]
    python -m tests.services.run -- python -m tests.benchmarks.drafts --server seaweedfs

Exits 1 if a target is missed.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from saga_overlay import sync
from tests.benchmarks.local import MIB, own_peak_mib, verdict
from tests.services.proxy import Proxy
from tests.support.storages import CONDITIONAL, Bucket

FILES = 1_000


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def write(target, count, size=4096):
    def work(tx):
        for number in range(count):
            tx.write(f"d{number // 100}/f{number}", os.urandom(size))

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


def in_a_bucket(server):
    def requests(work):
        proxy.log.clear()
        work()
        return list(proxy.log)

    bucket = Bucket(server)
    with Proxy(bucket.port) as proxy, bucket.open(proxy) as store:

        def commit():
            """By another client, which has nothing of the draft in memory."""
            write(store.draft("d"), FILES)
            with bucket.open(proxy) as other:
                return len(requests(other.draft("d").commit))

        yield "requests a file to commit 1,000 new files", commit() / FILES, 2
        # Whatever replaces a file also reads it, for its backup.
        yield "requests a file to commit 1,000 replaced files", commit() / FILES, 2
        log = requests(write(store.draft("d"), 8, 4 * MIB).commit)
        passed = sum(request.sent + request.received for request in log) / (32 * MIB)
        yield "share of 8 files of 4 MiB that passes through the client", passed, 0.05
        yield from one_change(store, 15)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, default=".", help="on the file system to measure")
    parser.add_argument("--server", choices=CONDITIONAL)
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    options, missed = parser.parse_args(), False
    if options.child:
        return memory(options.dir, options.child)
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="benchmark-") as folder:
        rows = in_a_bucket(options.server) if options.server else on_disk(Path(folder))
        for what, value, target in rows:
            print(f"{what:<72}{value:>8.2f}  {verdict(value, target)}", flush=True)
            missed |= value > target
    return missed


if __name__ == "__main__":
    sys.exit(main())
