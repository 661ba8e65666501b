"""Measures what it costs to run a command in a transaction, beside cp -a and a git snapshot.

    python -m tests.benchmarks.commands [--dir DIRECTORY] [--files N] [--large N]

Exits 1 if a target is missed.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from saga_overlay import sync
from saga_overlay._working_copy.checkout import GRAIN
from tests.benchmarks.drafts import seconds
from tests.benchmarks.local import verdict

COMMAND = ["sh", "-c", "echo >> d0/f0"]


def tree(root, files, size):
    for number in range(files):
        if number % 20 == 0:
            (directory := root / f"d{number // 20}").mkdir(parents=True)
        (directory / f"f{number}").write_bytes(b"%d\n" % number * (size // 6))
    return root


def shell(line, root):
    return seconds(lambda: subprocess.run(line, cwd=root, check=True, shell=isinstance(line, str)))


def under_overlayfs(folder, large, rounds=21):
    roots, times = [tree(folder / f"n{n}", n, 6) for n in (100, large)], defaultdict(list)
    with sync.open_store(roots[0]) as small, sync.open_store(roots[1]) as big:
        for _ in range(rounds):
            times["bare"].append(shell(COMMAND, roots[0]))
            for store in (small, big):
                start = time.perf_counter()
                with store.transaction() as tx:
                    tx.run_process(COMMAND, isolation="overlay")
                times[store].append(time.perf_counter() - start)
    bare, few, many = (statistics.median(times[key]) for key in ("bare", small, big))
    yield "overlayfs: milliseconds that a transaction adds to the command", 1e3 * (few - bare), 60
    what = f"overlayfs: in {large:,} files ({1e3 * (many - bare):.0f} ms), against 100"
    yield what, (many - bare) / (few - bare), 1.5


def by_copy(folder, files, rounds=3):
    root, times = tree(folder / "tree", files, 16_000), defaultdict(list)
    git = "git --git-dir ../shadow --work-tree ."
    time.sleep(GRAIN / 1e9)  # A file that is younger is hashed as it is copied.
    for _ in range(rounds):
        times["cp"].append(shell(["cp", "-a", ".", folder / "copy"], root))
        times["scan"].append(shell("find . -printf '%i %s %C@' > /dev/null", root))
        shutil.rmtree(folder / "copy")
        shell("git init -q --bare ../shadow", root)
        for name in ("git", "git again"):
            times[name].append(shell(f"{git} add -A && {git} write-tree > /dev/null", root))
        shutil.rmtree(folder / "shadow")
        with sync.transaction(root) as tx:
            for name in ("first", "later"):
                times[name].append(seconds(lambda: tx.run_process(COMMAND, isolation="copy")))
            start = time.perf_counter()
        times["end"].append(time.perf_counter() - start)
    took = {name: statistics.median(values) for name, values in times.items()}
    print(", ".join(f"{name} {value:.2f} s" for name, value in took.items()))
    yield (
        f"copy: the first command in {files:,} files, against cp -a",
        took["first"] / took["cp"],
        1.5,
    )
    yield "copy: a later command, against the first", took["later"] / took["first"], 0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, default=".", help="on the file system to measure")
    parser.add_argument("--files", type=int, default=12_000, help="to copy, of 16 kB each")
    parser.add_argument("--large", type=int, default=100_000, help="files under overlayfs")
    options, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="benchmark-") as name:
        tempfile.tempdir = str(folder := Path(name).absolute())
        for rows in (by_copy(folder, options.files), under_overlayfs(folder, options.large)):
            for what, value, target in rows:
                print(f"{what:<72}{value:>8.2f}  {verdict(value, target)}", flush=True)
                missed |= value > target
    return missed


if __name__ == "__main__":
    sys.exit(main())
