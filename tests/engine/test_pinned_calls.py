"""Pins the backend calls and the flushes of typical transactions, in order.

A change that moves one of them changes the protocol. To see today's lines, run this file with
``SAGA_TEST_REPIN=1`` and look at the diff of pinned_calls.txt.
"""

import contextlib
import itertools
import os
import re
import sys
from pathlib import Path

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.testing import Fault, FaultyBackend
from saga_overlay_backends.local import LocalBackend
from saga_overlay_backends.local._volume import Volume
from tests.support.trees import Disk

PINNED = Path(__file__).with_name("pinned_calls.txt")
BOOK = so.Step("book", lambda _: None, compensate=lambda _: None)
SEND = so.Step("send", lambda _: None, landed=lambda _: True)


def replace_one_file(store, other):
    with store.transaction() as tx:
        tx.write("a", b"new")


def read_and_write(store, other):
    with store.transaction() as tx:
        tx.write("a", tx.read("a") + b"er")
        tx.write("new/b", str(tx.list("d")), expect=so.ABSENT)


def only_read(store, other):
    with store.transaction() as tx:
        tx.stat("a")


def append(store, other):
    with store.transaction() as tx:
        tx.append("log", b"2")


def move_and_delete(store, other):
    with store.transaction() as tx:
        tx.move("a", "b")
        tx.delete("d", recursive=True)


def large_file(store, other):
    with store.transaction() as tx, tx.open("a", "wb") as file:
        file.write(bytes(3 << 20))


def savepoints(store, other):
    with store.transaction() as tx:
        with contextlib.suppress(KeyError), tx.savepoint():
            tx.delete("d", recursive=True)
            raise KeyError
        with tx.savepoint():
            tx.write("a", b"new")


def publish_and_roll_back(store, other):
    with store.transaction() as tx:
        tx.write("a", b"new")
        tx.step(BOOK)
        tx.append("log", b"2")
        tx.publish()
        tx.rollback()


def commit_with(store, other):
    with store.transaction() as tx:
        tx.write("a", b"new")
        tx.commit_with(SEND)


def undo(store, other):
    with store.transaction(undoable=True) as tx:
        tx.write("a", b"new")
    store.undo(tx.id)


def two_stores(store, other):
    with store.transaction() as tx:
        tx.write("a", b"new")
        tx.join(other).write("a", b"new")


def detach_and_resume(store, other):
    with store.transaction() as tx:
        tx.write("a", b"new")
        tx.detach(ttl=60)
    with store.resume(tx.id) as tx:
        tx.write("b", b"new")


def apply_an_overlay(store, other):
    sync.apply_overlay({"x": b"new", "z": b"new"}, store, into="d", prune=True)


def a_working_copy(store, other):
    with store.transaction() as tx, tx.stage_dir("d") as folder:
        (folder / "x").write_bytes(b"new")


def recover_on_reading(store, other):
    crashing = FaultyBackend(store._inner._backend, Fault(call="verify", for_good=True))
    with pytest.raises(so.RollbackError), sync.transaction(crashing) as tx:
        tx.write("a", b"new")
    with store.transaction() as tx:
        assert tx.read("a") == b"old"


def an_agents_turn(store, other):
    from saga_overlay.deepagents import SagaBackend

    with SagaBackend(store) as backend, backend.transaction():
        backend.read("/log")
        backend.edit("/a", "old", "new")
        backend.write("/new/b", "new")


CASES = [
    *(replace_one_file, read_and_write, only_read, append, move_and_delete, large_file),
    *(savepoints, publish_and_roll_back, commit_with, undo, two_stores, detach_and_resume),
    *(apply_an_overlay, a_working_copy, recover_on_reading, an_agents_turn),
]


def record(case, folder, calls, tears):
    """Each call, followed by what it flushes. The flushes of one call may run side by side."""
    events, disks = [], [Disk(folder / name) for name in "12"]
    calls.volume = Volume(tears=tears)

    def backend_hook(number):
        def hook(name, args, proceed):
            events.append((f"{name}{number}", []))
            return proceed()

        return hook

    def system_hook(name, args, proceed):
        if name == "fsync":
            path = os.path.relpath(os.readlink(f"/proc/self/fd/{args[0]}"), folder)
            events[-1][1].append(re.sub("[0-9a-f]{24}", "ID", path))
        return proceed()

    with contextlib.ExitStack() as stack:
        stores = []
        for disk, number in zip(disks, ["", "@2"], strict=True):
            disk.fill({"a": b"old", "log": b"1", "d/x": b"old", "d/y": b"old"})
            backend = stack.enter_context(contextlib.closing(LocalBackend(disk.root)))
            opening = sync.open_store(
                FaultyBackend(backend, backend_hook(number)), steps=[BOOK, SEND]
            )
            stores.append(stack.enter_context(opening))
        with calls.hooked(system_hook):
            case(*stores)
    for flushes, group in itertools.groupby(events, lambda event: bool(event[1])):
        if flushes:
            yield from (f"  {name} flushes {' '.join(sorted(paths))}" for name, paths in group)
        else:
            yield "  " + " ".join(name for name, _ in group)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_calls_and_flushes_are_the_pinned_ones(tmp_path, calls):
    lines = []
    for case, tears in [*((case, False) for case in CASES), (move_and_delete, True)]:
        name = case.__name__ + " where renames tear" * tears
        (folder := tmp_path / name).mkdir()
        lines += [name, *record(case, folder, calls, tears)]
    if os.environ.get("SAGA_TEST_REPIN"):
        PINNED.write_text("\n".join(lines) + "\n")
    assert lines == PINNED.read_text().splitlines()
