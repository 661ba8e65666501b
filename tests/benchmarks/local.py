"""Compares a transaction with the durable loop, and measures memory for a large file.

    python -m tests.benchmarks.local [--dir DIRECTORY] [--files N ...] [--large-mib N] [--noisy]

The two take turns within one run, and the medians are compared. Exits 1 if a target is missed.
The floor is the time in the commit's system calls, plus that of one hop to a thread and back.
"""

import argparse
import asyncio
import contextlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import saga_overlay as so
from saga_overlay_backends.local import _system
from saga_overlay_backends.local._volume import volume_of
from tests.benchmarks import floor

#: On ext4 without a journal, and with one.
TARGETS = {1: (2.25, 1.7), 10: (0.75, 0.5), 1000: (0.35, 0.2), 10_000: (0.35, 0.2)}
UNDOABLE_OR_KEYED = 1.3
MEMORY_TARGET_MIB = 100
MIB = 1 << 20


def durable_loop(root, files):
    """What a careful programmer writes by hand. Each file is safe, but the set is not."""
    for name, data in files.items():
        temporary = os.path.join(root, name + ".tmp")
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, os.path.join(root, name))
        directory = os.open(root, os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)


async def transaction(store, files, kind="plain"):
    async def write(tx):
        for name, data in files.items():
            await tx.write(name, data)

    if kind == "keyed":
        await store.run(write, key=os.urandom(16).hex())
    else:
        async with store.transaction(undoable=kind == "undoable") as tx:
            await write(tx)


async def seconds(work):
    start = time.perf_counter()
    await work
    return time.perf_counter() - start


async def compare(folder, count, kind, rounds):
    """The median seconds of the loop, of a transaction and of its floor, for ``count`` files."""
    theirs, ours = folder / f"loop-{count}-{kind}", folder / f"saga-{count}-{kind}"
    theirs.mkdir()

    async def loop():
        start = time.perf_counter()
        durable_loop(theirs, files)
        return time.perf_counter() - start

    async def saga():
        return await seconds(transaction(store, files, kind))

    async def least():
        with floor.system_calls() as watch:
            await transaction(store, files, kind)
        _system.reaper.wait()
        return watch.seconds + await seconds(asyncio.to_thread(int))

    times = {loop: [], saga: [], least: []}
    async with so.open_store(ours) as store:
        for round in range(rounds + 1):
            files = {f"f{n}": os.urandom(4096) for n in range(count)}
            for side in (loop, saga, least) if round % 2 else (least, saga, loop):
                taken = await side()
                _system.reaper.wait()  # Or what it still frees would slow the loop.
                if round:  # The first round creates the files.
                    times[side].append(taken)
    assert all((ours / name).read_bytes() == data for name, data in files.items())
    return map(statistics.median, times.values())


def has_journal(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return not volume_of(descriptor).tears
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def neighbour(folder):
    """Another process keeps 64 MiB dirty on the same file system."""
    script = "while True:\n file.seek(0); file.write(bytes(64 << 20)); time.sleep(0.5)"
    start = "import sys, time; file = open(sys.argv[1], 'wb')\n"
    with subprocess.Popen([sys.executable, "-c", start + script, folder / "noise"]) as process:
        try:
            yield
        finally:
            process.kill()


async def exercise_large_file(folder, mib):
    """Stream it in, copy it over itself, read it back, roll back a replace, apply it."""
    piece = os.urandom(MIB)
    async with so.open_store(folder / "large") as store:
        async with store.transaction() as tx, tx.open("big", "wb") as file:
            for _ in range(mib):
                await file.write(piece)
        async with store.transaction() as tx:
            await tx.write("big", folder / "large" / "big")
            await tx.publish()
            async with tx.open("big", "rb") as file:
                while chunk := await file.read(MIB):
                    assert chunk == piece
            await tx.rollback()
    await so.apply_overlay(folder / "large", folder / "mirror")
    assert (folder / "mirror" / "big").stat().st_size == mib * MIB


def own_peak_mib():
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MIB
    # There getrusage would count the parent's memory from before exec.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def peak_mib(folder, mib):
    """The peak resident memory of a fresh process that handles a file of ``mib`` MiB."""
    command = [sys.executable, "-m", __spec__.name, "--child", "--dir", folder]
    command += ["--large-mib", str(mib)]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def verdict(value, target):
    if target is None:
        return ""
    return f"target {target}: {'met' if value <= target else 'MISSED'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, default=".", help="on the file system to measure")
    parser.add_argument("--files", type=int, nargs="+", default=list(TARGETS))
    parser.add_argument("--large-mib", type=int, default=1024, help="0 leaves it out")
    parser.add_argument("--noisy", action="store_true", help="beside a process that writes")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        asyncio.run(exercise_large_file(options.dir, options.large_mib))
        print(own_peak_mib())
        return 0
    lines = []
    with contextlib.ExitStack() as stack:
        name = stack.enter_context(
            tempfile.TemporaryDirectory(dir=options.dir, prefix="benchmark-")
        )
        if options.noisy:
            stack.enter_context(neighbour(Path(name)))
        print(f"{'files':>6} {'':8} {'rounds':>6} {'loop ms':>9} {'saga ms':>9}  ratio  floor")
        for count in options.files:
            rounds = max(7, min(301, 1500 // count)) if count < 10_000 else 3
            for kind in ("plain", "undoable", "keyed") if count == 1 else ("plain",):
                loop, saga, least = asyncio.run(compare(Path(name), count, kind, rounds))
                target = TARGETS[count][has_journal(name)] if count in TARGETS else None
                if kind != "plain":
                    target = round(target * UNDOABLE_OR_KEYED, 2)
                lines.append(
                    f"{count:>6} {kind:8} {rounds:>6} {loop * 1e3:>9.2f} {saga * 1e3:>9.2f} "
                    f"{saga / loop:>6.2f} {least / loop:>6.2f}  {verdict(saga / loop, target)}"
                )
                print(lines[-1], flush=True)
        if options.large_mib:
            peak = peak_mib(name, options.large_mib)
            lines.append(
                f"a file of {options.large_mib} MiB: peak memory {peak:.0f} MiB  "
                f"{verdict(peak, MEMORY_TARGET_MIB)}"
            )
            print(lines[-1])
    return any("MISSED" in line for line in lines)


if __name__ == "__main__":
    sys.exit(main())
