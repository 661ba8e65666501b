"""The backend's own threads and locks, when no thread can be started and across a fork."""

import contextlib
import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from saga_overlay import sync
from saga_overlay_backends.local import LocalBackend, _root, _system
from saga_overlay_backends.local._space import Space
from tests.support.processes import start


def test_work_for_which_no_thread_started_is_not_done_again_later(monkeypatch):
    """By then its descriptors are closed, and their numbers may be another transaction's."""

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    done = []
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(_system, "_pool", pool)
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            _system.each(done.append, range(8))
        assert sorted(done) == list(range(8))
        pool.submit(int).result()
    assert sorted(done) == list(range(8))


def test_a_failure_is_raised_once_the_other_threads_have_ended():
    done = []

    def work(item):
        if item == 0:
            raise OSError("the first")
        threading.Event().wait(0.05)
        done.append(item)

    with pytest.raises(OSError, match="the first"):
        _system.each(work, range(6))
    assert done == [1, 3, 5]


def test_a_child_that_was_forked_while_a_thread_used_the_root(tmp_path, monkeypatch):
    inside, go_on, own = threading.Event(), threading.Event(), _root.Root._own

    def slowly(root):
        if not inside.is_set():
            inside.set()
            go_on.wait(30)
        return own(root)

    def child():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        assert backend.scan("") == {}

    with contextlib.closing(LocalBackend(tmp_path)) as backend, ThreadPoolExecutor() as pool:
        monkeypatch.setattr(_root.Root, "_own", slowly)
        pool.submit(backend.scan, "")
        assert inside.wait(30)
        pid = start(child)
        go_on.set()
        assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize(("allowed", "held"), [(256, 16), (2048, 64)])
def test_a_disk_that_frees_slowly_does_not_use_up_the_descriptors(disk, monkeypatch, allowed, held):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (allowed, resource.RLIM_INFINITY))
    freed, close = threading.Event(), _system._close
    monkeypatch.setattr(_system, "_close", lambda descriptor: freed.wait() and close(descriptor))
    with sync.open_store(disk.root, durable=False) as store:
        before = len(os.listdir("/dev/fd"))
        try:
            for _ in range(50):
                with store.transaction() as tx:
                    tx.write("a", b"new")
            assert held <= len(os.listdir("/dev/fd")) - before < held + 4
        finally:
            freed.set()


def test_commits_that_end_together_share_the_descriptors(disk, monkeypatch):
    names, together, peaks = [f"f{n}" for n in range(12)], threading.Barrier(8), []
    disk.fill({f"{task}/{name}": b"old" for task in range(8) for name in names})

    def delete_slots(*args, **options):
        together.wait(30)
        peaks.append(sum(".saga/" in os.path.realpath(fd) for fd in Path("/dev/fd").iterdir()))
        together.wait(30)
        delete(*args, **options)

    def commit(task):
        with sync.transaction(disk.root / str(task)) as tx:
            for name in names:
                tx.write(name, b"new")

    for task in range(8):
        commit(task)
    delete = Space.delete_slots
    monkeypatch.setattr(Space, "delete_slots", delete_slots)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, resource.RLIM_INFINITY))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(commit, range(8)))
    # Each has its journal open, and may have found the last place free.
    assert peaks and max(peaks) <= 16 + 2 * 8
