"""The pipeline guide's two programs, with pyarrow, SQLite and Temporal."""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import secrets
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.extras import need_library
from tests.support.processes import cli_json, die, killed_at_write, start, was_killed
from tests.support.storages import service
from tests.support.sweeps import STRIDE
from tests.support.trees import Disk, sha256

EXAMPLES = Path(__file__).parent.parent / "docs/examples"


@pytest.fixture
def job(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    import parquet_job

    return parquet_job


def is_whole(files, database, partitions=50, run="r"):
    """False if there is nothing. Anything in between fails the test."""
    with contextlib.closing(sqlite3.connect(database)) as connection:
        known = connection.execute("select 1 from sqlite_master where name = 'runs'").fetchall()
        rows = connection.execute("select * from runs").fetchall() if known else []
    if not (rows or files):
        return False
    assert rows == [(run, f"runs/{run}/manifest.json", 1000 * partitions)]
    parts = json.loads(files.pop(rows[0][1]))
    assert {name: sha256(data) for name, data in files.items()} == {
        part["path"]: part["sha256"] for part in parts
    }
    assert len(files) == partitions
    return True


def recover(root, database, job):
    async def main():
        async with job.so.open_store(root) as store:
            store.register(job.RECORD, deps=database)
            assert not (await store.recover()).unresolved

    asyncio.run(main())


def test_the_job_as_a_user_runs_it(disk, tmp_path):
    import pyarrow.parquet as pq

    command = [sys.executable, EXAMPLES / "parquet_job.py", disk.root, tmp_path / "db", "r"]
    subprocess.run(command, check=True)
    assert is_whole(disk.files(), tmp_path / "db")
    last = pq.ParquetFile(disk.root / "runs/r/part-49.parquet").read(use_threads=False)
    assert last["square"][-1].as_py() == 49_999**2
    assert b"ConflictError" in subprocess.run(command, capture_output=True).stderr
    assert is_whole(disk.files(), tmp_path / "db")


def test_the_job_killed_at_each_write(tmp_path, calls, job, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    states = []
    # Most of the writes are alike, one for each partition.
    for n in itertools.count(0, 1 if STRIDE == 1 else 5 * STRIDE):
        disk, database = Disk(tmp_path / str(n)), tmp_path / f"{n}.db"
        run = functools.partial(job.main, disk.root, database, "r")
        killed = killed_at_write(calls, n, lambda: asyncio.run(run()))  # noqa: B023
        recover(disk.root, database, job)
        states.append(is_whole(disk.files(), database))
        assert disk.leftovers() == []
        if not killed:
            break
    assert n > 150 and states == sorted(states) and not states[0] and states[-1]


@pytest.mark.variants(quick=1, slow=1)
@pytest.mark.parametrize("statement", ["insert into attempts", "insert into runs", "COMMIT", None])
def test_the_job_killed_inside_its_database_write(disk, tmp_path, job, statement):
    """With no statement, it dies as it closes the database after the commit."""

    class Dying(sqlite3.Connection):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.set_trace_callback(lambda sql: statement and sql.startswith(statement) and die())

        close = die

    def child():
        sqlite3.connect = functools.partial(sqlite3.connect, factory=Dying)
        asyncio.run(job.main(disk.root, tmp_path / "db", "r"))

    assert was_killed(start(child))
    assert len(disk.files()) == 51
    assert cli_json("recover", disk.root)["exit_code"] == 4
    recover(disk.root, tmp_path / "db", job)
    assert is_whole(disk.files(), tmp_path / "db") == (statement is None)


@pytest.mark.slow
def test_the_workflow_as_the_guide_runs_it(examples, tmp_path):
    """The tests' own server stands in for the one that the guide starts."""
    guide = "".join(example.code for example in examples)
    guide = guide.replace("127.0.0.1:7233", service("temporal")["url"])
    worker, starter = (
        [sys.executable, *line.removeprefix("$ python ").removesuffix("&").split()]
        for line in guide.splitlines()
    )
    # A queue of its own, or it would trade work with the next test when both run at once.
    program = shutil.copytree(EXAMPLES, tmp_path / "docs/examples") / "parquet_workflow.py"
    program.write_text(program.read_text().replace('QUEUE = "parquet"', 'QUEUE = "guide"'))
    with contextlib.ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen(worker, cwd=tmp_path)).kill)
        subprocess.run(starter, cwd=tmp_path, check=True, timeout=400)
    assert is_whole(Disk(tmp_path / "demo/lake").files(), tmp_path / "demo/runs.db", run="tuesday")


@pytest.mark.campaign
def test_the_workflow_on_two_workers_and_a_bucket(bucket, tmp_path):
    program = [sys.executable, EXAMPLES / "parquet_workflow.py", service("temporal")["url"]]
    env = os.environ | bucket.environment() | {"PYTHONDONTWRITEBYTECODE": "1"}
    run = secrets.token_hex(4)
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            command = [*program, "worker", bucket.url, tmp_path / "db"]
            stack.callback(stack.enter_context(subprocess.Popen(command, env=env)).kill)
        subprocess.run([*program, "start", run], env=env, check=True, timeout=400)
    assert is_whole(bucket.files(), tmp_path / "db", run=run)
    assert [name.rpartition("/")[0] for name in bucket.leftovers()] == ["private/keys"]


@pytest.mark.campaign
def test_the_cluster_example(examples, tmp_path):
    need_library("distributed")
    import pyarrow.parquet as pq

    [example] = examples
    (tmp_path / "job.py").write_text(example.code)
    subprocess.run([sys.executable, "job.py"], cwd=tmp_path, check=True)
    assert pq.read_table(tmp_path / "lake/events").num_rows == 4 * 24 * 3600
