"""Measures writing a dataset of 200 files and 200 MB through SagaFileSystem, against a plain one.

    python -m tests.benchmarks.datasets [--dir DIRECTORY]
    python -m tests.services.run -- python -m tests.benchmarks.datasets --server seaweedfs

Exits 1 if a target is missed.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow.fs import FSSpecHandler, PyFileSystem

from saga_overlay import sync
from saga_overlay.fsspec import SagaFileSystem
from tests.benchmarks.local import verdict
from tests.services.proxy import Proxy
from tests.support.storages import Bucket

FILES, WORKERS = 200, 4
#: Of random floats, which no codec shrinks, so a file has 1 MB.
ROWS = 125_000


@functools.cache
def partition():
    return pa.table({"value": np.random.default_rng(0).random(ROWS)})


@functools.cache
def whole():
    values = pa.concat_tables([partition()] * FILES)
    return values.append_column("part", pa.array(np.repeat(np.arange(FILES, dtype="i2"), ROWS)))


def write_dataset(fs, path):
    ds.write_dataset(
        whole(),
        path,
        format="parquet",
        file_options=ds.ParquetFileFormat().make_write_options(use_dictionary=False),
        partitioning=["part"],
        # pyarrow would swap fsspec's local filesystem for its own.
        filesystem=PyFileSystem(FSSpecHandler(fs)),
    )


def write_share(fs, path, worker, *, together):
    with fs.transaction if together else contextlib.nullcontext():
        for part in range(worker, FILES, WORKERS):
            with fs.open(f"{path}/{part}/0.parquet", "wb") as file:
                pq.write_table(partition(), file, use_dictionary=False)


def in_a_transaction(target, **options):
    with sync.transaction(target, **options) as tx:
        write_dataset(SagaFileSystem(tx), "data")


def compare(sides, rounds, clear):
    """The median seconds of each. They take turns, after one round that warms them up."""
    times = [[] for _ in sides]
    for _ in range(rounds + 1):
        for side, taken in zip(sides, times, strict=True):
            start = time.perf_counter()
            side()
            taken.append(time.perf_counter() - start)
            clear()
    return [statistics.median(taken[1:]) for taken in times]


def row(what, ours, plain, target):
    return f"{what} ({ours:.2f} s), against {plain:.2f} s", ours / plain, target


def on_disk(folder, rounds):
    def plain():
        write_dataset(fsspec.filesystem("file"), str(root / "data"))
        for path in [*root.rglob("*"), root]:
            os.fsync(descriptor := os.open(path, os.O_RDONLY))
            os.close(descriptor)

    root = folder / "root"
    sides = [plain, lambda: in_a_transaction(root)]
    theirs, ours = compare(sides, rounds, lambda: shutil.rmtree(root))
    yield row("a dataset in a transaction", ours, theirs, 1.5)


def in_a_bucket(server, rounds, latency):
    def clear():
        bucket.fs.rm(f"{bucket.path}/data", recursive=True)

    def workers(fs, path, *, together=False):
        share = functools.partial(write_share, fs, path, together=together)
        list(pool.map(share, range(WORKERS)))

    def on_a_draft(*, together):
        start = time.perf_counter()
        workers(SagaFileSystem(draft := store.draft("d")), "data", together=together)
        drafting[together].append(time.perf_counter() - start)
        draft.commit()

    bucket, drafting = Bucket(server), {True: [], False: []}
    with contextlib.ExitStack() as stack:
        options = bucket.options
        if latency:
            proxy = stack.enter_context(Proxy(bucket.port))
            proxy.latency, options = latency / 1e3, bucket.through(proxy)
        s3, path = fsspec.filesystem("s3", **options), f"{bucket.path}/data"
        store = stack.enter_context(sync.open_store(bucket.url, storage_options=options))
        sides = [lambda: write_dataset(s3, path), lambda: in_a_transaction(store)]
        theirs, ours = compare(sides, rounds, clear)
        yield row("a dataset in a transaction", ours, theirs, 1.5)
        spawn = multiprocessing.get_context("spawn")
        pool = stack.enter_context(ProcessPoolExecutor(WORKERS, spawn))
        sides = [functools.partial(on_a_draft, together=together) for together in drafting]
        theirs, *ours = compare([lambda: workers(s3, path), *sides], rounds, clear)
        for together, total in zip(drafting, ours, strict=True):
            what = f"4 workers, a transaction for each {'worker' if together else 'file'}"
            yield row(what, statistics.median(drafting[together][1:]), theirs, 2)
            yield row("  with the draft's commit", total, theirs, None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, default=".", help="on the file system to measure")
    parser.add_argument("--server", choices=["seaweedfs", "minio"])
    parser.add_argument("--latency", type=float, default=0, help="ms to add to each request")
    parser.add_argument("--rounds", type=int, default=3)
    options, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="benchmark-") as folder:
        rows = (
            in_a_bucket(options.server, options.rounds, options.latency)
            if options.server
            else on_disk(Path(folder).absolute(), options.rounds)
        )
        for what, value, target in rows:
            print(f"{what:<72}{value:>8.2f}  {verdict(value, target)}", flush=True)
            missed |= value > (target or value)
    return missed


if __name__ == "__main__":
    sys.exit(main())
