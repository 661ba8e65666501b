"""Counts requests, round trips, bytes and memory on an object store, through a slow proxy.

    python -m tests.services.run -- python -m tests.benchmarks.remote [--server NAME]

Exits 1 if a target is missed.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time

import fsspec

from tests.benchmarks.local import MIB, own_peak_mib, verdict
from tests.services.proxy import Proxy, in_a_row
from tests.support.storages import CONDITIONAL, Bucket

LATENCY = 0.02
#: Long enough for requests that are sent side by side to overlap, also on a busy machine.
SLOW = 0.15
FILES = 200
ROUNDS = 3


def measure(proxy, work):
    """The seconds that ``work`` takes, and its requests."""
    proxy.log.clear()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start, list(proxy.log)


def commit(store, change):
    with store.transaction() as tx:
        change(tx)


def many_files(bucket, proxy, store):
    fs = fsspec.core.url_to_fs(bucket.url, **bucket.through(proxy))[0]

    def theirs():
        with fs.transaction:
            for name, data in files.items():
                with fs.open(f"{bucket.path}/theirs/{name}", "wb") as file:
                    file.write(data)

    def ours():
        commit(store, lambda tx: [tx.write(f"ours/{name}", data) for name, data in files.items()])

    names = [f"f{n}" for n in range(FILES)]
    bucket.fill(
        {f"{side}/{name}": os.urandom(4096) for side in ("ours", "theirs") for name in names}
    )
    runs = {theirs: [], ours: []}
    for round in range(ROUNDS):
        files = {name: os.urandom(4096) for name in names}
        for side in (theirs, ours) if round % 2 else (ours, theirs):
            runs[side].append(measure(proxy, side))
    assert all(bucket.read(f"{side}/f0") == files["f0"] for side in ("ours", "theirs"))
    slow, fast = (statistics.median(seconds for seconds, _ in runs[side]) for side in runs)
    yield (
        f"requests to replace {FILES} files",
        max(len(log) for _, log in runs[ours]),
        3 * FILES + 20,
    )
    yield f"time, against fsspec's transaction ({fast:.2f} s, {slow:.2f} s)", fast / slow, 0.2


CHANGES = {
    "create": lambda tx, path: tx.write(path, b"new"),
    "replace": lambda tx, path: tx.write(path, b"newer"),
    "append to": lambda tx, path: tx.append(path, b"!"),
    "read and replace": lambda tx, path: tx.write(path, tx.read(path) + b"?"),
    "delete": lambda tx, path: tx.delete(path),
}


def one_file(bucket, proxy):
    def reopened(change):
        with bucket.open(proxy) as store:
            commit(store, lambda tx: change(tx, "one/file"))

    for what, change in CHANGES.items():
        log = measure(proxy, lambda: reopened(change))[1]  # noqa: B023
        yield f"round trips in a row to open the store and {what} one file", in_a_row(log), 10


def on_an_open_store(proxy, store):
    """A call that reads has made its own round trip before the commit begins."""
    commit(store, lambda tx: tx.write("few/first", b""))
    proxy.latency = SLOW
    for count, (what, change) in itertools.product((1, 10), CHANGES.items()):
        with store.transaction() as tx:
            for number in range(count):
                change(tx, f"few/{count}-{number}")
            proxy.log.clear()
        decision = next(request for request in proxy.log if "/verdicts/" in request.path)
        decided = in_a_row(request for request in proxy.log if request.start <= decision.start)
        what = f"round trips in a row to commit, on an open store: {what} {count}"
        yield f"{what} ({decided} to the commit instant)", in_a_row(proxy.log), 6
    proxy.latency = LATENCY


def append(bucket, proxy, store):
    commit(store, lambda tx: tx.write("archive", os.urandom(100 * MIB)))
    seconds, log = measure(
        proxy, lambda: commit(store, lambda tx: tx.append("archive", os.urandom(4096)))
    )
    assert store.stat("archive").size == 100 * MIB + 4096
    moved = sum(request.sent + request.received for request in log) / 1024
    yield f"KiB through the client to append 4 KiB to 100 MiB ({seconds:.2f} s)", moved, 1024


def upload(server, mib):
    bucket, piece = Bucket(server), os.urandom(MIB)
    with bucket.open() as store:
        with store.transaction() as tx, tx.open("big", "wb") as file:
            for _ in range(mib):
                file.write(piece)
        assert store.stat("big").size == mib * MIB
        print(own_peak_mib())
    bucket.remove("big")


def figures(server, mib):
    bucket = Bucket(server)
    with Proxy(bucket.port) as proxy, bucket.open(proxy) as store:
        proxy.latency = LATENCY
        yield from many_files(bucket, proxy, store)
        yield from one_file(bucket, proxy)
        yield from on_an_open_store(proxy, store)
        yield from append(bucket, proxy, store)
    command = [sys.executable, "-m", __spec__.name, "--child", f"--server={server}", f"--mib={mib}"]
    peak = float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    yield f"peak MiB of memory to upload {mib} MiB and hash it back", peak, 200


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--server", choices=CONDITIONAL, default="seaweedfs")
    parser.add_argument("--mib", type=int, default=1024, help="the size of the large upload")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return upload(options.server, options.mib)
    missed = False
    for what, value, target in figures(options.server, options.mib):
        print(f"{what}: {value:.3g}  {verdict(value, target)}", flush=True)
        missed |= value > target
    return missed


if __name__ == "__main__":
    sys.exit(main())
