"""Workers in other processes write to one draft, and some are killed as they do."""

import contextlib
import functools
import io
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import fsspec
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.fsspec import SagaFileSystem
from saga_overlay_backends.memory import MemoryBackend
from tests.fsspec import tasks
from tests.support.extras import need_library
from tests.support.processes import start, was_killed
from tests.support.trees import fill

TRAPS = dict.fromkeys(["prepare", "publish", "decide"], b"")
PARTS = 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "place", ["local", pytest.param("seaweedfs", marks=pytest.mark.campaign)], indirect=True
)
def test_a_process_pool(place, tmp_path):
    place.fill(old := {"out/stale.csv": b"-1\n"})
    traps, breaks = fill(tmp_path / "traps", TRAPS), 0
    context = multiprocessing.get_context("spawn")
    with place.open() as store:
        fs = SagaFileSystem(draft := store.draft("load"))
        fs.rm("out", recursive=True)
        for _ in range(len(TRAPS) + 1):
            with ProcessPoolExecutor(2, context, tasks.set_traps, (traps,)) as pool:
                try:
                    pids = set(pool.map(functools.partial(tasks.write_part, fs), range(PARTS)))
                    break
                except BrokenProcessPool:
                    breaks += 1
        assert breaks and not os.listdir(traps) and os.getpid() not in pids
        assert place.files() == old
        draft.commit()
    assert sorted(map(int, b"".join(place.files().values()).split())) == [
        *range(PARTS * tasks.ROWS)
    ]
    assert place.private() == []


@pytest.mark.campaign
@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("by", ["filesystem", "url"])
def test_a_dask_cluster(place, tmp_path, by, monkeypatch):
    distributed = need_library("distributed")
    import dask
    import dask.dataframe as dd
    import pandas as pd

    class Traps(distributed.WorkerPlugin):
        def setup(self, worker):
            tasks.set_traps(traps)

    def write_nothing_here(*_):
        raise AssertionError("data has come through the coordinator")

    place.fill(old := {"out/odd=0/stale.parquet": b"old"})
    traps = fill(tmp_path / "traps", TRAPS)
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(place.open())
        stack.enter_context(dask.config.set({"distributed.scheduler.allowed-failures": 9}))
        where = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
        cluster = distributed.LocalCluster(n_workers=3, threads_per_worker=2, **where)
        client = stack.enter_context(distributed.Client(stack.enter_context(cluster)))
        client.register_plugin(Traps())
        fs = SagaFileSystem(draft := store.draft("load"))
        path, how = "out", {"filesystem": fs}
        if by == "url":
            path, how = "saga://out", {"storage_options": {"target": draft.ref, **place.options}}
        with monkeypatch.context() as patch:
            patch.setattr("saga_overlay.fsspec._files.Writer.write", write_nothing_here)
            rows = dd.from_map(tasks.frame, range(PARTS))
            rows.to_parquet(path, partition_on=["odd"], overwrite=True, write_index=False, **how)
        assert not os.listdir(traps) and place.files() == old
        assert len(dd.read_parquet(path, **how)["id"].compute()) == PARTS * tasks.ROWS
        draft.commit()
    found = pd.concat(pd.read_parquet(io.BytesIO(data)) for data in place.files().values())
    assert sorted(found["id"]) == [*range(PARTS * tasks.ROWS)]
    # The traps kill workers, so one survivor may have written every part.
    assert os.getpid() not in set(found["pid"])
    assert place.private() == []


@pytest.mark.campaign
def test_dasks_threads_write_to_a_transaction(disk):
    dd = need_library("dask.dataframe")
    with sync.transaction(disk.root) as tx:
        dd.from_map(tasks.frame, range(PARTS)).to_parquet("out", filesystem=SagaFileSystem(tx))
        assert disk.files() == {}
    assert len(dd.read_parquet(disk.root / "out")) == PARTS * tasks.ROWS


@pytest.mark.variants(quick=None, slow=1)
def test_a_late_worker_is_refused_and_never_told_that_a_file_is_missing(place):
    with place.open() as store:
        fs = SagaFileSystem(draft := store.draft("d"))
        data = pickle.dumps(fs)
        draft.drop()
        store.draft("d")
        for late in (fs, pickle.loads(data)):
            with pytest.raises(so.NotFoundError, match="committed or dropped"):
                late.pipe_file("a", b"")
            for call in (late.cat_file, late.exists, late.find):
                with pytest.raises(so.TransactionClosedError, match="committed or dropped"):
                    call("a")
        assert (store.draft("d").changes(), place.files()) == ([], {})


def test_a_pickle_has_the_options_that_it_was_given_and_no_others(bucket, monkeypatch):
    secret = bucket.options["secret"].encode()
    with bucket.open() as store:
        fs = SagaFileSystem(draft := store.draft("d"))
        assert secret in pickle.dumps(fs) and secret not in repr(fs).encode()
        monkeypatch.setitem(fsspec.config.conf, "s3", bucket.options)
        data = pickle.dumps(SagaFileSystem(draft.ref))
        assert secret not in data
        pickle.loads(data).touch("a")
        assert draft.list() == ["a"]


def test_a_pickle_or_a_fork_finds_a_relative_root_from_another_directory(disk, monkeypatch):
    monkeypatch.chdir(disk.root.parent)
    with sync.open_store("root") as store:
        fs = SagaFileSystem(store)
        monkeypatch.chdir(disk.root)
        pickle.loads(pickle.dumps(fs)).touch("pickled")
        assert not was_killed(start(lambda: fs.touch("forked")))
    assert disk.files() == {"pickled": b"", "forked": b""}


def test_what_no_other_process_can_join_is_not_pickled(disk):
    fs = SagaFileSystem(disk.root)
    with fs.transaction, pytest.raises(so.InvalidInputError, match="draft"):
        pickle.dumps(fs)
    for target in (MemoryBackend(), "saga-memory://a", "memory://a"):
        with pytest.raises(so.InvalidInputError, match="no other process"):
            pickle.dumps(SagaFileSystem(target))
