"""Puts deepagents' own backend and middleware, and ours, through the same offloads and searches.

    python -m tests.benchmarks.agents [--dir DIRECTORY] [--rounds N] [--kills N] [--only PART]

The two take turns within one run, and the medians are compared. Exits 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import errno
import itertools
import logging
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
import uuid
from pathlib import Path
from unittest import mock

from deepagents.backends import FilesystemBackend, filesystem
from deepagents.middleware import summarization
from langchain_core.messages import HumanMessage

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.deepagents import SagaBackend, SummarizationMiddleware, offload
from tests.deepagents.support import Scripted
from tests.support.processes import start, was_killed

FASTER_AT_10_MB = 50
FLAT_TO_100_MB = 1.5
GREP_AT_MOST = 1.5
GREP_FILES = (5_000, 50_000)
SIZES_MB = (1, 10, 50, 100)
ARCHIVE = "conversation_history/s.md"
LINE = b"An earlier message of the conversation, as the archive keeps it, and its end.\n"

row = "{:<36}{:<32}{}".format


class Side:
    def __init__(self, folder, history=b""):
        self.root = Path(tempfile.mkdtemp(dir=folder))
        self.file = self.root / ARCHIVE
        if history:
            self.file.parent.mkdir()
            self.file.write_bytes(history)
        self.backend, self.middleware = self.open()

    def offload(self, text):
        return self.middleware._offload_to_backend(
            self.backend, [HumanMessage(text, id=uuid.uuid4().hex)], "s"
        )

    async def aoffload(self, text):
        return await self.middleware._aoffload_to_backend(
            self.backend, [HumanMessage(text, id=uuid.uuid4().hex)], "s"
        )


class Stock(Side):
    def open(self):
        backend = FilesystemBackend(self.root, virtual_mode=True)
        return backend, summarization.SummarizationMiddleware(Scripted(), backend=backend)

    def roll_back_around(self, other):
        """The protocol's only way to take an append back is to write what was there before."""
        before = self.file.read_text()
        self.offload("<A>")
        other()
        self.backend.write(ARCHIVE, before)


class Saga(Side):
    def open(self):
        backend = SagaBackend(self.root)
        return backend, SummarizationMiddleware(Scripted(), backend)

    def roll_back_around(self, other):
        children = []

        def link(_):
            children.append(start(other))
            time.sleep(0.3)
            raise ConnectionError

        with sync.open_store(self.root) as store, contextlib.suppress(ConnectionError):
            offload(store, ARCHIVE, "<A>", link=so.Step("link", link, landed=lambda _: False))
        assert not was_killed(children[0])


def concurrent(kind, folder):
    async def race(side):
        return await asyncio.gather(*(side.aoffload(f"[{n}]") for n in range(20)))

    lost = acknowledged = 0
    for _ in range(20):
        side = kind(folder)
        paths, text = asyncio.run(race(side)), side.file.read_text()
        acknowledged += sum(map(bool, paths))
        lost += sum(bool(path) and f"[{n}]" not in text for n, path in enumerate(paths))
    return lost, f"{lost} of {acknowledged} lost"


def rollback(kind, folder):
    side = kind(folder, LINE)
    side.roll_back_around(lambda: side.offload("[B]"))
    lost = "[B]" not in side.file.read_text()
    return lost, "B erased" if lost else "B kept"


def kills(kind, folder, runs):
    history, damaged = LINE * (10**6 // len(LINE)), 0
    for _ in range(runs):
        side, (reader, writer) = kind(folder, history), os.pipe()

        def loop(side=side, writer=writer):
            for n in itertools.count():
                side.offload(f"[{n}]")
                os.write(writer, b".")

        pid = start(loop)
        os.close(writer)
        with open(reader, "rb") as acknowledgements:
            acknowledgements.read(1)
            time.sleep(random.uniform(0, 0.05))
            os.kill(pid, signal.SIGKILL)
            assert was_killed(pid)
            last = len(acknowledgements.read())
        data = side.backend.download_files([ARCHIVE])[0].content
        whole = data.startswith(history) and data.endswith(b"</message>\n\n")
        damaged += not (whole and f"[{last}]".encode() in data)
        side.file.unlink()
    return damaged, f"truncated in {damaged} of {runs}"


def read_error(kind, folder):
    side, faults = kind(folder, LINE), [OSError(errno.EIO, os.strerror(errno.EIO))]

    def faulty(path, *args, real=os.open, **options):
        if os.path.basename(path) == side.file.name and faults:
            raise faults.pop()
        return real(path, *args, **options)

    said = "an error"
    with mock.patch("os.open", faulty), contextlib.suppress(so.StorageError):
        said = "success" if side.offload("[new]") else said
    assert not faults
    lost = not side.file.read_bytes().startswith(LINE)
    return lost, f"history {'overwritten' if lost else 'kept'}, {said}"


def times(folder, rounds):
    """The median seconds of an offload of 1 KB, by side and size."""
    sides = {
        (kind, size): kind(folder, LINE * (size * 10**6 // len(LINE)))
        for size in SIZES_MB
        for kind in (Stock, Saga)
    }
    taken = {key: [] for key in sides}
    for round in range(rounds + 1):
        for kind in (Stock, Saga) if round % 2 else (Saga, Stock):
            os.sync()  # The stock side flushes nothing, and would leave that to our next flush.
            sizes = SIZES_MB * (1 if kind is Stock else 5)
            for size in random.sample(sizes, len(sizes)):
                began = time.perf_counter()
                assert sides[kind, size].offload("x" * 1000)
                if round:
                    taken[kind, size].append(time.perf_counter() - began)
    return {key: statistics.median(seconds) for key, seconds in taken.items()}


def checkout(folder, files):
    """Source files of 2 KB, 25 to a directory. One in a thousand holds the text."""
    root = Path(tempfile.mkdtemp(dir=folder))
    (root / ".git").mkdir()
    (root / ".gitignore").write_text("__pycache__/\n*.py[cod]\n/build\n.venv\nnode_modules/\n")
    for n in range(files):
        (directory := root / f"p{n // 1000}/m{n // 25}").mkdir(parents=True, exist_ok=True)
        (directory / f"f{n}.py").write_bytes(LINE * 25 + b"needle\n" * (n % 1000 == 0))
    return root


def grep_times(root, files, rounds):
    """The median seconds of each side, and its median seconds of CPU."""
    filesystem._resolve_ripgrep_path.cache_clear()
    with SagaBackend(root) as ours:
        taken = {FilesystemBackend(root, virtual_mode=True): [], ours: []}
        for round in range(rounds + 1):
            for side in list(taken)[:: 1 if round % 2 else -1]:
                began, used = time.perf_counter(), sum(os.times()[:4])
                found = side.grep("needle")
                taken[side].append((time.perf_counter() - began, sum(os.times()[:4]) - used))
                assert len(found.matches) == files // 1000 or (side is not ours and found.truncated)
    return [list(map(statistics.median, zip(*runs[1:], strict=True))) for runs in taken.values()]


def searches(folder, options):
    missed = False
    if shutil.which("rg") is None:
        sys.exit("install ripgrep: the stock backend is measured with it and without it")
    for files in GREP_FILES:
        root = checkout(folder, files)
        for title, path in [("ripgrep", os.environ["PATH"]), ("no ripgrep", "")]:
            with mock.patch.dict(os.environ, PATH=path):
                theirs, ours = grep_times(root, files, options.rounds)
            cells = (f"{wall * 1000:.0f} ms, CPU {cpu * 1000:.0f}" for wall, cpu in (theirs, ours))
            print(row(f"grep of {files:,} files, {title}", *cells))
            print(f"  {ours[0] / theirs[0]:.2f} of its time (target: at most {GREP_AT_MOST})")
            missed |= ours[0] > GREP_AT_MOST * theirs[0]
    return missed


def offloads(folder, options):
    missed = False
    for title, trial in [
        ("20 concurrent offloads, 20 times", concurrent),
        ("A appends, B appends, A rolls back", rollback),
        ("kill -9 in an append loop", lambda *args: kills(*args, options.kills)),
        ("One read error", read_error),
    ]:
        (_, theirs), (lost, ours) = trial(Stock, folder), trial(Saga, folder)
        print(row(title, theirs, ours), flush=True)
        missed |= bool(lost)
    median = times(folder, options.rounds)
    for size in SIZES_MB:
        cells = (f"{median[kind, size] * 1000:.1f} ms" for kind in (Stock, Saga))
        print(row(f"1 KB to {size} MB", *cells))
    faster, flat = median[Stock, 10] / median[Saga, 10], median[Saga, 100] / median[Saga, 10]
    print(f"At 10 MB: {faster:.0f} times faster (target: at least {FASTER_AT_10_MB})")
    print(f"100 MB against 10 MB: {flat:.2f} (target: within a factor of {FLAT_TO_100_MB})")
    return missed or faster < FASTER_AT_10_MB or max(flat, 1 / flat) > FLAT_TO_100_MB


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dir", help="a directory on the disk to measure")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--only", choices=["offloads", "searches"])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    parts = [part for part in (offloads, searches) if options.only in (None, part.__name__)]
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        print(row("", "stock", "saga-overlay"))
        missed = [part(folder, options) for part in parts]
    return any(missed)


if __name__ == "__main__":
    sys.exit(int(main()))
