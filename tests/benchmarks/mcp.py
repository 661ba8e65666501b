"""Times a read and an edit through our MCP server and through the reference filesystem server.

    python -m tests.benchmarks.mcp [--dir DIRECTORY] [--rounds N]

MCP_REFERENCE names the reference server's program. The two take turns within one run, and the
medians are compared. Exits 1 if a target is missed with the official client.
"""

import argparse
import asyncio
import contextlib
import functools
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import saga_overlay as so
from tests.mcp.support import Wire, command, replacing, started
from tests.support.trees import fill

AT_MOST = 1.5
TEXT = "".join(f"line {n} of a source file, of the usual length\n" for n in range(200)) + "<0>\n"


def calls(round):
    edits = replacing((f"<{round}>", f"<{round + 1}>"))
    return {
        "no file": ("list_allowed_directories", {}),
        "read": ("read_text_file", {"path": "a.py"}),
        "edit": ("edit_file", {"path": "a.py", "edits": edits}),
    }


@contextlib.asynccontextmanager
async def bare(words):
    async def call(wire, tool, **arguments):
        return wire.call(tool, **arguments)

    with Wire(words) as wire:
        yield functools.partial(call, wire)


async def times(connect, folder, rounds):
    """The median seconds, by call and side."""
    roots = [fill(Path(tempfile.mkdtemp(dir=folder)), {"a.py": TEXT.encode()}) for _ in range(2)]
    taken = defaultdict(list)
    async with (
        connect([os.environ["MCP_REFERENCE"], str(roots[0])]) as theirs,
        connect(command(roots[1])) as ours,
    ):
        for round in range(rounds):
            for title, (tool, arguments) in calls(round).items():
                for side, call in [("theirs", theirs), ("ours", ours)][:: 1 if round % 2 else -1]:
                    began = time.perf_counter()
                    await call(tool, **arguments)
                    taken[title, side].append(time.perf_counter() - began)
    assert (roots[0] / "a.py").read_text() == (roots[1] / "a.py").read_text() != TEXT
    return {key: statistics.median(seconds) for key, seconds in taken.items()}


def durable_replace(folder, rounds):
    """The median seconds of the least that makes an edit last: write, flush, rename, flush."""
    taken, directory = [], os.open(folder, os.O_RDONLY)
    for _ in range(rounds):
        began = time.perf_counter()
        with open(Path(folder, "new"), "wb", buffering=0) as file:
            file.write(TEXT.encode())
            os.fsync(file.fileno())
        os.replace(Path(folder, "new"), Path(folder, "file"))
        os.fsync(directory)
        taken.append(time.perf_counter() - began)
    os.close(directory)
    return statistics.median(taken)


async def undoable_commit(folder, rounds):
    """The median seconds of the same change as one transaction, with no server."""
    taken = []
    async with so.open_store(tempfile.mkdtemp(dir=folder)) as store:
        for round in range(rounds):
            began = time.perf_counter()
            async with store.transaction(undoable=True) as tx:
                await tx.write("a.py", f"{TEXT}{round}")
            taken.append(time.perf_counter() - began)
    return statistics.median(taken)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dir", help="a directory on the disk to measure")
    parser.add_argument("--rounds", type=int, default=300)
    options = parser.parse_args()
    if "MCP_REFERENCE" not in os.environ:
        sys.exit("run it through 'python -m tests.services.run --', which sets MCP_REFERENCE")
    row, missed = "{:<28}{:<12}{:<14}{}".format, False
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        print(row("", "reference", "saga-overlay", f"ratio (target: at most {AT_MOST})"))
        official = functools.partial(started, mode="legacy")
        for client, connect in [("official client", official), ("bare pipes", bare)]:
            median = asyncio.run(times(connect, folder, options.rounds))
            for title in calls(0):
                theirs, ours = median[title, "theirs"], median[title, "ours"]
                cells = (f"{seconds * 1000:.2f} ms" for seconds in (theirs, ours))
                print(row(f"{title}, {client}", *cells, f"{ours / theirs:.2f}"), flush=True)
                missed |= connect is official and title != "no file" and ours > AT_MOST * theirs
        print(f"A bare durable replace: {durable_replace(folder, options.rounds) * 1000:.2f} ms")
        commit = asyncio.run(undoable_commit(folder, options.rounds))
        print(f"An undoable commit, with no server: {commit * 1000:.2f} ms")
    return missed


if __name__ == "__main__":
    sys.exit(int(main()))
