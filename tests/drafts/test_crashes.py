"""Whatever fails, each change is in the draft or in the store: never both, and never neither."""

import contextlib
import itertools
import os
import signal

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._recovery import branch_resolver
from saga_overlay_backends.local import LocalBackend
from tests.services.proxy import After, DropReply
from tests.support.faults import BackendCalls, Fault
from tests.support.processes import killed_at_write, start, was_killed
from tests.support.storages import make_storage
from tests.support.sweeps import points
from tests.support.trees import Disk

LARGE = b"large\n" * 20_000
OLD = {"replace": b"old", "log": b"one\n", "delete": b"doomed"}
DRAFTED = {"replace": b"new", "log": b"one\ntwo\n", "deep/large": LARGE}


def prepare(tx):
    tx.write("replace", "new")
    tx.append("log", "two\n")
    tx.delete("delete")
    tx.write("deep/large", LARGE)


def revise(tx):
    tx.append("log", "three\n")
    tx.move("deep/large", "moved")
    tx.write("delete", "back")


#: The work, and afterwards the store's files and what the draft shows.
WORKS = {
    "change": (
        lambda draft: draft.run(revise, key="k"),
        (OLD, {"replace": b"new", "log": b"one\ntwo\nthree\n", "moved": LARGE, "delete": b"back"}),
    ),
    "commit": (lambda draft: draft.commit(undoable=True), (DRAFTED, None)),
    "part": (
        lambda draft: draft.commit(["log", "deep"]),
        (OLD | {"log": b"one\ntwo\n", "deep/large": LARGE}, DRAFTED),
    ),
    "discard": (
        lambda draft: draft.discard(["log", "deep"]),
        (OLD, {"replace": b"new", "log": b"one\n"}),
    ),
    "drop": (lambda draft: draft.drop(), (OLD, None)),
}
works = pytest.mark.parametrize("work", WORKS)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))


def prepared(storage):
    storage.fill(OLD)
    with sync.open_store(storage.target) as store:
        store.draft("d").run(prepare)
    return storage


def settled(storage, work):
    """``"old"`` or ``"new"``. An append that was in both places would show twice."""
    with sync.open_store(storage.target) as store:
        store.recover()
        assert store.pending() == []
        drafts = store.drafts()
        state = storage.files(), dict(drafts[0].snapshot()) if drafts else None
        assert state in ((OLD, DRAFTED), WORKS[work][1])
        if work == "change":
            WORKS[work][0](drafts[0])
            assert dict(drafts[0].snapshot()) == WORKS[work][1][1]
        for draft in drafts:
            shown = dict(draft.snapshot())
            draft.commit()
            assert storage.files() == shown
        store.gc(older_than=0)
    if isinstance(storage, Disk):
        assert not [p for p in storage.root.glob(".saga/private/**/*") if p.is_file()]
    return "old" if state == (OLD, DRAFTED) else "new"


@pytest.mark.variants(quick=2, slow=1)
@works
def test_death_at_each_write(tmp_path, calls, work):
    def child():
        with sync.open_store(disk.root) as store:
            WORKS[work][0](store.draft("d"))

    states = []
    for n in points(densely=4):
        disk = prepared(Disk(tmp_path / str(n)))
        killed = killed_at_write(calls, n, child)
        states.append(settled(disk, work))
        if not killed:
            break
    assert states == sorted(states, reverse=True)
    assert set(states) == {"old", "new"}


@pytest.mark.variants(quick=2, slow=4)
@works
@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("for_good", [False, True], ids=["once", "ever"])
@pytest.mark.parametrize("kind", ["local", "memory"])
def test_each_backend_call_fails(tmp_path, kind, for_good, after, work):
    hooks, states = BackendCalls(), set()
    for n in itertools.count():
        (folder := tmp_path / str(n)).mkdir()
        storage, told = prepared(make_storage(kind, folder)), "new"
        backend = LocalBackend(storage.root) if kind == "local" else storage.target
        with contextlib.closing(backend), sync.open_store(hooks.wrap(backend)) as store:
            draft = store.draft("d")
            try:
                with hooks.hooked(fault := Fault(n, after=after, for_good=for_good)):
                    WORKS[work][0](draft)
            except so.RecoveryRequiredError:
                told = None
            except so.StorageError:
                told = "old"
        states.add(state := settled(storage, work))
        assert told in (None, state), fault.fired
        if not fault.fired:
            break
    assert states == {"old", "new"}


@pytest.mark.variants(slow=1)
@works
@pytest.mark.parametrize("how", ["death", "silence"])
def test_after_each_write_to_a_bucket(tmp_path, proxy, how, work):
    def child():
        with bucket.open(proxy, lease=1) as store:
            WORKS[work][0](store.draft("d"))

    def rule(request):
        if request.method in ("GET", "HEAD") or "/probes/" in request.path or next(writes) != n:
            return None
        hit.append(request)
        return After(lambda: os.kill(pid, signal.SIGKILL)) if how == "death" else DropReply()

    proxy.rule = rule
    for n in points(densely=3):  # noqa: B007
        bucket, writes, hit = prepared(make_storage("seaweedfs", tmp_path)), itertools.count(), []
        killed = was_killed(pid := start(child))
        assert settled(bucket, work) == "new" or killed
        if not hit:
            break
    assert n > 2
