"""Compares saga-overlay with other ways to replace files: their speed, and what survives a fault.

    python -m tests.benchmarks.peers [--dir DIRECTORY] [--chart FILE.svg] [--page FILE.md]

Prints Markdown, and exits 1 if a target is missed.
"""

import argparse
import gc
import importlib.util
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.peers import faults, flushes, speed, tables
from tests.benchmarks.peers.tools import TOOLS

BEGIN, END = "<!-- results -->", "<!-- end of results -->"


def parse():
    parser = argparse.ArgumentParser(
        "python -m tests.benchmarks.peers", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--dir", type=Path, default=".", help="on the file system to measure")
    parser.add_argument("--chart", type=Path, help="where to draw the chart")
    parser.add_argument("--page", type=Path, help="a page whose results to replace")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument(
        "--files", type=int, nargs="*", default=[1, 100, 1000], help="counts to time"
    )
    parser.add_argument("--rounds", type=int, help="by default, from 3 to 31 by the count")
    parser.add_argument("--moments", type=int, default=6, help="for each tool and fault")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.moments, *options.files, 1 if options.rounds is None else options.rounds) < 1:
        parser.error("--files, --rounds and --moments must be positive")
    if options.chart and not (options.files and importlib.util.find_spec("matplotlib")):
        parser.error("--chart needs matplotlib, and a count in --files")
    if options.page and not all(mark in options.page.read_text() for mark in (BEGIN, END)):
        parser.error(f"the page needs the lines {BEGIN} and {END}")
    return options


def load(keys):
    """The tools that are installed, and notes on their versions and on the others."""
    kinds, skipped = [], []
    versions = {"Python": platform.python_version()}
    for kind in (TOOLS[key] for key in dict.fromkeys(keys)):
        try:
            if version := kind.load():
                versions[kind.package] = version
            kinds.append(kind)
        except ImportError as error:
            skipped.append(f"Skipped {kind.name}: {error}.")
    gc.freeze()  # No tool's garbage collection walks another's modules.
    return kinds, [", ".join(map(" ".join, versions.items())) + ".", *skipped]


def report(options, results, times, flushed, trials):
    print(results, flush=True)
    if options.page:
        page = options.page.read_text()
        head, tail = page.partition(BEGIN)[0], page.partition(END)[2]
        options.page.write_text(f"{head}{BEGIN}\n\n{results}\n\n{END}{tail}")
    if options.chart:
        from tests.benchmarks.peers import chart

        chart.draw(options.chart, times, flushed, trials)


def main():
    options = parse()
    start = time.monotonic()

    def progress(text):
        print(f"{time.monotonic() - start:4.0f} s  {text}", file=sys.stderr)

    kinds, parts = load(options.tools)
    rounds = {count: options.rounds or speed.rounds_for(count) for count in options.files}
    times, flushed = {}, None
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="benchmark-") as name:
        folder = Path(name).resolve()
        for count in rounds:
            times[count] = speed.measure(kinds, folder / str(count), count, rounds[count])
            progress(f"timed {count}")
        if times:
            parts.append(f"Load average after the timings: {os.getloadavg()[0]:.1f}.")
            try:
                flushed = flushes.count(kinds, folder / "flushes")
                progress("counted the flushes")
            except OSError as error:
                parts.append(f"Flushes were not counted: {error}.")
            parts.append(tables.speed(kinds, times, rounds, flushed))
        trials = faults.measure(kinds, folder / "faults", options.moments, options.seed)
        progress("gave the faults")
        results = "\n\n".join(parts + tables.survival(trials))
        report(options, results, times, flushed, trials)
    targets = tables.targets(times) if times else ""  # They are no part of the page.
    print(f"\n{targets}")
    progress("done")
    return "MISSED" in targets


if __name__ == "__main__":
    sys.exit(main())
