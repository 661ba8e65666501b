"""Compares planning an unchanged local tree with ``rsync -rcn``.

    python -m tests.benchmarks.plan [--dir DIRECTORY] [--files N] [--bytes N] [--rounds N]

They take turns within one run, and the medians are compared. Exits 1 if the target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from saga_overlay import sync
from tests.support.trees import fill

TARGET = 2.0
#: The least that a command on these libraries could do: parse its words, and hash both trees.
BARE = """
import gc
gc.disable()
import hashlib, os, anyio, msgspec, typer
gc.freeze()
gc.enable()

async def compare(roots):
    for root in roots:
        for _, _, names, directory in os.fwalk(root):
            for name in names:
                file = os.open(name, os.O_RDONLY, dir_fd=directory)
                hashlib.sha256(os.read(file, os.fstat(file).st_size + 1)).hexdigest()
                os.close(file)

def plan(source: str, target: str):
    anyio.run(compare, [source, target])

typer.run(plan)
"""


def compare(source, target, rounds):
    def rsync():
        assert not subprocess.check_output(["rsync", "-rcn", f"{source}/", f"{target}/"])

    def library():
        assert not sync.plan_overlay(source, target).changes

    def command():
        words = [sys.executable, "-m", "saga_overlay", "plan", source, target, "--check"]
        subprocess.check_output(words)

    def python(*words):
        return lambda: subprocess.check_call([sys.executable, "-c", *words])

    sides = [("rsync -rcn", rsync), ("plan_overlay", library), ("saga-overlay plan", command)]
    sides += [
        ("a bare script", python(BARE, source, target)),
        ("python alone", python("pass")),
        ("import saga_overlay", python("import saga_overlay")),
        ("and open_store", python("from saga_overlay import open_store")),
    ]
    times = {name: [] for name, _ in sides}
    for round in range(rounds + 1):
        for name, work in sides if round % 2 else sides[::-1]:
            start = time.perf_counter()
            work()
            if round:  # The first round warms the caches.
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir")
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--bytes", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        files = {f"skill-{n // 20}/file-{n}.md": os.urandom(args.bytes) for n in range(args.files)}
        source, target = (fill(Path(folder, name), files) for name in ("source", "target"))
        medians = compare(source, target, args.rounds)
    print(f"{args.files:,} files of {args.bytes:,} bytes; load average {os.getloadavg()[0]:.1f}")
    ratios = {name: seconds / medians["rsync -rcn"] for name, seconds in medians.items()}
    for name, seconds in medians.items():
        print(f"{name:<20}{seconds * 1000:7.0f} ms{ratios[name]:7.2f}x")
    print(f"the target for the command is {TARGET}x")
    return int(ratios["saga-overlay plan"] > TARGET)


if __name__ == "__main__":
    sys.exit(main())
