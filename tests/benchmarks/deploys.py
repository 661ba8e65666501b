"""Counts the requests and bytes of deploys, beside rclone's, and of commits in a busy store.

    python -m tests.services.run -- python -m tests.benchmarks.deploys --rclone PROGRAM

Each command is a new process. Exits 1 if a target is missed.
"""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import saga_overlay as so
from saga_overlay._recovery import journals
from tests.benchmarks.local import verdict
from tests.benchmarks.remote import measure
from tests.services.proxy import Proxy
from tests.support.processes import COMMAND, start, was_killed
from tests.support.storages import Bucket
from tests.support.trees import fill

FILES, SIZE = 1000, 39_000
#: A file that was written more lately than this is always fetched by a pull.
SETTLING = 3


class Bench:
    def __init__(self, server, proxy):
        self.bucket, self.proxy = Bucket(server), proxy
        self.options = self.bucket.through(proxy)

    def command(self, *words):
        command = [*COMMAND, *map(str, words), *self.bucket.flags(self.options)]
        return self.run(command)

    def run(self, command, **more):
        def work():
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **more)

        seconds, log = measure(self.proxy, work)
        return len(log), sum(request.sent + request.received for request in log), seconds

    def in_tasks(self, count, work):
        async def run():
            async with so.open_store(self.bucket.url, storage_options=self.options) as store:
                await asyncio.gather(*(work(store, n) for n in range(count)))

        asyncio.run(run())

    def commits(self, name, tasks, rounds=1):
        async def commit(store, task):
            for round in range(rounds):
                async with store.transaction() as tx:
                    await tx.write(f"{name}-{task}-{round}", b"x")

        self.in_tasks(tasks, commit)


def deploys(bench, folder, rclone):
    source, url, chance = folder / "source", bench.bucket.url, random.Random(0)
    files = {f"skill-{n // 10}/file-{n}.md": chance.randbytes(SIZE) for n in range(FILES)}
    source.mkdir()
    fill(source, files)
    push, pull = (
        ("apply", source, url, "--into=s", "--prune"),
        ("apply", f"{url}/s", folder / "copy"),
    )

    def row(what, figures, most):
        requests, moved, seconds = figures
        yield f"{what}: requests ({seconds:.1f} s)", requests, most
        yield f"{what}: % of the bytes", 100 * moved / (FILES * SIZE), 2 if most == 20 else None

    bench.command(*push)
    time.sleep(SETTLING)
    bench.command(*pull)
    yield from row("unchanged apply", bench.command(*push), 20)
    yield from row("unchanged apply without prune", bench.command(*push[:-1]), 20)
    yield from row("plan --check", bench.command("plan", *push[1:], "--check"), 20)
    yield from row("unchanged pull", bench.command(*pull), 20)
    if rclone:
        settings = {"PROVIDER": "Other", "ENDPOINT": bench.options["endpoint_url"]}
        settings |= {
            "ACCESS_KEY_ID": bench.options["key"],
            "SECRET_ACCESS_KEY": bench.options["secret"],
        }
        env = {f"RCLONE_S3_{name}": value for name, value in settings.items()}
        words = [
            "sync",
            "--checksum",
            "--fast-list",
            "--config=/dev/null",
            source,
            f":s3:{bench.bucket.path}/s",
        ]
        yield from row("rclone sync --checksum", bench.run([rclone, *words], env=env), None)
    fill(source, {name: chance.randbytes(SIZE) for name in chance.sample(list(files), 5)})
    yield from row("five files pushed", bench.command(*push), 50)
    time.sleep(SETTLING)
    yield from row("five files pulled", bench.command(*pull), 50)
    with bench.bucket.open(bench.proxy, read_only=True) as store:
        store.snapshot("s")
        yield (
            "a second snapshot: requests",
            len(measure(bench.proxy, lambda: store.snapshot("s"))[1]),
            20,
        )


def crowds(bench):
    def each(name, processes, tasks, rounds):
        def work():
            children = [
                start(lambda n=n: bench.commits(f"{name}{n}", tasks, rounds))
                for n in range(processes)
            ]
            assert not any([was_killed(pid) for pid in children])  # noqa: C419

        return len(measure(bench.proxy, work)[1]) / (processes * tasks * rounds)

    bench.commits("first", 1)
    for name, processes, tasks, target in [("a", 1, 1, 12), ("b", 1, 50, 12), ("c", 8, 12, 30)]:
        cost = each(name, processes, tasks, 50 if tasks == 1 else 2)
        yield (
            f"requests for each commit, in {processes} processes of {tasks} tasks",
            round(cost),
            target,
        )


def backlog(bench, folder, what):
    async def detach(store, task):
        for n in range(task, 150, 8):
            async with store.transaction() as tx:
                await tx.write(f"review/{n}", b"x")
                await tx.detach(ttl=3600)

    async def record(store, task):
        for n in range(task, 1000, 8):
            async with store.transaction(undoable=True) as tx:
                await tx.write(f"notes/{n}", b"x")

    def costs(url):
        fill(folder, {"one/file": os.urandom(8)})
        apply = "apply", folder / "one", url, "--into=one"
        commands = [apply, ("recover", url), ("gc", url), ("history", url, "--limit=1")]
        return {command[0]: bench.command(*command)[0] for command in commands}

    # In a store of its own, since an entry that follows one of today's never counts as older.
    costs(f"{bench.bucket.url}-alone")
    alone, month_ago = costs(f"{bench.bucket.url}-alone"), journals.now() - 31 * 86_400 * 10**6
    if what == "150 detached":
        bench.in_tasks(8, detach)
    else:
        with mock.patch.object(
            time, "time_ns", lambda: month_ago * 1000 + time.monotonic_ns() % 10**13
        ):
            bench.in_tasks(8, record)
    for when in ("at first", "from then on"):
        for command, cost in costs(bench.bucket.url).items():
            figure = f"{what}, {when}: requests of {command}, {cost} against {alone[command]}"
            yield figure, cost / alone[command], None if when == "at first" else 2


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--server", choices=["seaweedfs", "minio"], default="seaweedfs")
    parser.add_argument("--rclone", type=Path, help="its program, to run it beside ours")
    parser.add_argument("--only", choices=["deploys", "crowds", "detached", "history"])
    options, missed = parser.parse_args(), False
    with Proxy(Bucket(options.server).port) as proxy, tempfile.TemporaryDirectory() as name:
        parts = {
            "deploys": deploys(Bench(options.server, proxy), Path(name), options.rclone),
            "crowds": crowds(Bench(options.server, proxy)),
            "detached": backlog(Bench(options.server, proxy), Path(name), "150 detached"),
            "history": backlog(Bench(options.server, proxy), Path(name), "1,000 old entries"),
        }
        for part in [parts[options.only]] if options.only else parts.values():
            for what, value, target in part:
                print(f"{what}: {value:.3g}  {verdict(value, target)}", flush=True)
                missed |= target is not None and value > target
    return missed


if __name__ == "__main__":
    sys.exit(main())
