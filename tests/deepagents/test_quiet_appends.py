"""On a quiet local store an archive is appended to without the event loop, and as safely."""

import asyncio
import contextlib
import itertools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from langchain_core.messages import HumanMessage

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._recovery import branch_resolver
from saga_overlay._runtime import bridge
from saga_overlay.deepagents import SagaBackend, SummarizationMiddleware
from saga_overlay.deepagents._handle import StoreHandle
from saga_overlay.testing import FaultyBackend
from saga_overlay_backends.local import LocalBackend
from saga_overlay_backends.local._session import LocalSession
from tests.deepagents.support import Scripted, store_on
from tests.deepagents.test_archives import ARCHIVE, archiver, sections
from tests.support.faults import fail


@pytest.fixture
def hooked(disk, monkeypatch):
    """An open backend with one section, its storage, and a list of the appends through the loop."""
    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))
    faulty = FaultyBackend(LocalBackend(disk.root), lambda name, args, proceed: proceed())
    with contextlib.closing(faulty), SagaBackend(faulty) as backend:
        archiver(backend)("first")
        runs, run = [], StoreHandle.run
        monkeypatch.setattr(StoreHandle, "run", lambda *args: runs.append(args) or run(*args))
        yield backend, faulty, runs


@pytest.mark.parametrize("takes_effect", [False, True])
def test_each_call_fails(disk, hooked, takes_effect):
    (backend, faulty, runs), acknowledged, failures = hooked, ["first"], 0
    for n in itertools.count():
        counter = itertools.count()

        def hook(name, args, proceed, n=n, counter=counter):
            if next(counter) != n:
                return proceed()
            if takes_effect and name != "begin":
                proceed()
            return fail()

        faulty.hook = hook
        try:
            archiver(backend)(str(n))
            acknowledged.append(str(n))
        except so.StorageError:
            failures += 1
        assert sections(disk) == acknowledged
        if next(counter) <= n:
            break
        with store_on(disk) as store:
            assert not store.recover().rolled_back  # It only sweeps up after a failed cleanup.
    assert failures > 5 and len(acknowledged) > 2 and not runs


def test_a_failed_rollback_reaches_the_caller(disk, hooked):
    backend, faulty, _ = hooked
    faulty.hook = lambda name, args, proceed: fail() if name in ("verify", "revert") else proceed()
    with pytest.raises(so.RollbackError):
        archiver(backend)("second")
    faulty.hook = lambda name, args, proceed: proceed()
    archiver(backend)("third")
    assert sections(disk) == ["first", "third"]


def test_a_conflict_is_tried_again(disk, hooked):
    (backend, faulty, runs), conflicts = hooked, [so.ConflictReason.PARITY]

    def hook(name, args, proceed):
        if name == "verify" and conflicts:
            raise so.ConflictError(conflicts.pop(), [ARCHIVE])
        return proceed()

    faulty.hook = hook
    archiver(backend)("second")
    assert sections(disk) == ["first", "second"] and len(runs) == 1


def test_it_waits_for_a_transaction_of_another_store(disk, hooked):
    (backend, faulty, runs), looks = hooked, threading.Semaphore(0)

    def hook(name, args, proceed):
        if name == "claimants":
            looks.release()
        return proceed()

    faulty.hook = hook
    with ThreadPoolExecutor() as pool, store_on(disk) as store:
        with store.transaction() as tx:
            tx.append(ARCHIVE, "never")
            tx.publish()
            second = pool.submit(archiver(backend), "second")
            assert all(looks.acquire(timeout=30) for _ in range(3))
            tx.rollback()
        second.result()
    assert sections(disk) == ["first", "second"] and len(runs) == 1


def pause_before_the_commit(faulty, *, fails):
    """Events: the section is published, and it may go on."""
    published, go_on = threading.Event(), threading.Event()

    def hook(name, args, proceed):
        if name == "verify":
            published.set()
            go_on.wait(30)
            if fails:
                fail()
        return proceed()

    faulty.hook = hook
    return published, go_on


@pytest.mark.asyncio
@pytest.mark.parametrize("fails", [False, True])
async def test_a_cancellation_before_the_commit_rolls_back(disk, hooked, fails):
    backend, faulty, _ = hooked
    published, go_on = pause_before_the_commit(faulty, fails=fails)
    middleware = SummarizationMiddleware(Scripted(), backend)
    task = asyncio.create_task(middleware._aoffload_to_backend(backend, [HumanMessage("2")], "s"))
    await asyncio.to_thread(published.wait, 30)
    task.cancel()
    await asyncio.sleep(0.05)
    go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert sections(disk) == ["first"] and faulty.claimants() == []


@pytest.mark.parametrize("handed_over", [False, True])
def test_ctrl_c_as_it_is_handed_to_a_worker(disk, hooked, monkeypatch, handed_over):
    (backend, faulty, _), start = hooked, bridge.start_in_worker
    published, go_on = pause_before_the_commit(faulty, fails=False)

    def interrupted(work):
        monkeypatch.setattr(bridge, "start_in_worker", start)
        if handed_over:
            start(work)
            assert published.wait(30)
        threading.Timer(0.5, go_on.set).start()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(bridge, "start_in_worker", interrupted)
    with pytest.raises(KeyboardInterrupt):
        archiver(backend)("second")
    assert sections(disk) == ["first"] and faulty.claimants() == []


@pytest.mark.parametrize("fails", [False, True])
def test_closing_waits_for_it_to_end(disk, hooked, fails):
    backend, faulty, _ = hooked
    published, go_on = pause_before_the_commit(faulty, fails=fails)
    pause = faulty.hook
    faulty.hook = lambda name, *rest: time.sleep(0.2 * (name == "revert")) or pause(name, *rest)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(archiver(backend), "second")
        assert published.wait(30)
        threading.Timer(0.2, go_on.set).start()
        backend.close()
        assert faulty.claimants() == []
        assert isinstance(second.exception(), so.StorageError) == fails
    assert sections(disk) == (["first"] if fails else ["first", "second"])


@pytest.mark.parametrize("fails", [False, True])
def test_the_store_that_it_was_given_is_closed_meanwhile(disk, monkeypatch, fails):
    verify = LocalSession.verify
    with sync.open_store(disk.target) as store, SagaBackend(store) as backend:
        archiver(backend)("first")

        def close_and_verify(*args):
            store.close()
            return fail() if fails else verify(*args)

        monkeypatch.setattr(LocalSession, "verify", close_and_verify)
        with pytest.raises(so.StorageError) if fails else contextlib.nullcontext():
            archiver(backend)("second")
        with pytest.raises(so.TransactionClosedError):
            archiver(backend)("third")
    assert sections(disk) == (["first"] if fails else ["first", "second"])
    with store_on(disk) as store:
        assert store.pending() == []


def test_a_closed_backend_takes_no_section(disk, hooked):
    hooked[0].close()
    with pytest.raises(so.TransactionClosedError):
        archiver(hooked[0])("second")
    assert sections(disk) == ["first"]


@pytest.mark.slow
def test_a_section_is_archived_as_the_interpreter_exits(disk):
    script = """
import atexit, sys
from saga_overlay.deepagents import SagaBackend
from tests.deepagents.test_archives import archiver

backend = SagaBackend(sys.argv[1])
atexit.register(backend.close)
atexit.register(archiver(backend), "last")
archiver(backend)("first")
"""
    words = [sys.executable, "-c", script, str(disk.root)]
    done = subprocess.run(words, cwd=Path(__file__).parents[2], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    assert sections(disk) == ["first", "last"]
