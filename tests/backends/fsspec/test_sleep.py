"""A lease runs out while its holder's machine sleeps, since the rivals' clocks run on."""

import contextlib
import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import saga_overlay as so
from saga_overlay import sync
from saga_overlay_backends.fsspec import _lease, _retries
from tests.support.processes import start, was_killed
from tests.support.rules import writes

#: Each system's clocks, and whether they count sleep, as its clock_gettime manual has them.
CLOCKS = {
    "linux": {"CLOCK_BOOTTIME": True, "CLOCK_MONOTONIC": False, "CLOCK_MONOTONIC_RAW": False},
    "darwin": {"CLOCK_MONOTONIC": True, "CLOCK_MONOTONIC_RAW": True, "CLOCK_UPTIME_RAW": False},
}


class Laptop:
    """Stands in for the module ``time``."""

    def __init__(self, system):
        vars(self).update({name: name for name in CLOCKS[system]})
        self.sleep, self._counts_sleep = time.sleep, CLOCKS[system]
        self.skipped = self._slept = 0.0
        self._closed_at = None

    def monotonic(self):
        return (self._closed_at or time.monotonic()) - self._slept

    def clock_gettime(self, clock):
        return time.monotonic() + self.skipped if self._counts_sleep[clock] else self.monotonic()

    @contextlib.contextmanager
    def closed(self):
        self._closed_at = time.monotonic()
        yield
        self._slept += time.monotonic() - self._closed_at
        self._closed_at = None


@pytest.fixture(params=CLOCKS)
def laptop(request, monkeypatch):
    monkeypatch.setattr(_retries, "sys", SimpleNamespace(platform=request.param))
    monkeypatch.setattr(_retries, "time", made := Laptop(request.param))
    return made


def test_an_owner_that_slept_wins_its_lease_back_before_it_writes(laptop, tmp_path):
    files = DirFileSystem(f"/{tmp_path.name}", MemoryFileSystem())
    with sync.open_store(files, lease=600) as store, store.transaction() as tx:
        tx.write("a", b"1")
        tx.publish()
        [lease] = [lease for name, lease in _lease.held.items() if tx.id in name]
        assert lease.holds()
        laptop.skipped = 601
        assert not lease.holds()
        tx.write("b", b"2")
        tx.publish()
        assert files.glob(".saga/open/*.owner-1")
    assert files.cat(["a", "b"]) == {"a": b"1", "b": b"2"}


@pytest.mark.variants(slow=1)
def test_an_owner_that_slept_and_was_taken_over_writes_nothing_more(laptop, bucket, proxy):
    def owner():
        with bucket.open(proxy, lease=1) as store:
            with pytest.raises(so.StorageError, match="taken over"), store.transaction() as tx:
                tx.write("a", b"early")
                tx.publish()
                with laptop.closed():
                    signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
                tx.write("a", b"late")

    pid = start(owner)
    try:
        assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
        with bucket.open() as store, store.transaction() as tx:
            tx.write("a", b"theirs")
        asleep = len(proxy.log)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert not was_killed(pid)
    assert not [r for r in proxy.log[asleep:] if writes(r, "a") or ".record-" in r.path]
    assert bucket.files() == {"a": b"theirs"}
