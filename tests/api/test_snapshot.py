import contextlib
import itertools
import os
import shutil
import tempfile
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.testing import FaultyBackend
from tests.services.proxy import After
from tests.support.mounts import need_root
from tests.support.processes import as_nobody, crash, die, killed_at_write, start, was_killed
from tests.support.rules import about
from tests.support.scenario import NEW, OLD, Scenario
from tests.support.storages import make_storage
from tests.support.sweeps import points
from tests.support.tiers import amount
from tests.support.trees import Disk, exactly

FILES = [f"skill/{n // 10}/{n}" for n in range(20)]


def version(n):
    """The files differ from one version to the next in their names too."""
    return dict.fromkeys([*FILES[1:], f"skill/only-in-{n % 2}"], b"%d" % n)


def publish(store, n, *, commit=True):
    with store.transaction() as tx:
        for name in ("skill/only-in-0", "skill/only-in-1"):
            tx.delete(name, missing_ok=True)
        for name, data in version(n).items():
            tx.write(name, data)
        if not commit:
            tx.publish()
            tx.rollback()


@pytest.mark.parametrize("kind", ["local", "seaweedfs"])
@pytest.mark.timeout(1500)
def test_snapshots_beside_a_busy_writer(tmp_path, kind):
    versions = amount(quick=30 if kind == "local" else 4, campaign=200)
    storage, taken = make_storage(kind, tmp_path), tmp_path / "taken"
    storage.fill(version(0))
    taken.touch()

    def writer():
        with sync.open_store(storage.target) as store:
            for n in range(1, versions + 1):
                # Paced, so that all the snapshots are taken while it is at work.
                while taken.stat().st_size < 10 * (n - 1) - 5:
                    time.sleep(0.002)
                if n % 10 == 0:
                    publish(store, -n, commit=False)
                publish(store, n)

    def plain_reader():
        with sync.open_store(storage.target, read_only=True) as store:
            while len({store.read(name) for name in (FILES[1], FILES[-1], FILES[1])}) == 1:
                assert taken.stat().st_size < 10 * versions, "plain reads never saw a mix"

    children, seen = [start(writer), start(plain_reader)], []
    with sync.open_store(storage.target, read_only=True) as store, taken.open("ab", 0) as counter:
        try:
            for _ in range(10 * versions):
                files = store.snapshot("skill")
                seen.append(int(files[FILES[1]]))
                assert files == version(seen[-1])
                counter.write(b".")
        finally:
            counter.write(b"." * 10 * versions)
            assert not any([was_killed(pid) for pid in children])  # noqa: C419
    assert seen == sorted(seen)
    assert seen[0] >= 0
    assert len(Counter(seen)) > versions / 2


def test_it_shows_what_is_committed_while_a_transaction_is_open(storage):
    old = {"s/replace": b"old", "s/log": b"1", "s/both": b"1", "s/delete": b"old", "s/dir/x": b"x"}
    storage.fill(old | {"sibling": b""})
    with sync.open_store(storage.target) as store:
        with store.transaction() as tx:
            tx.write("s/replace", b"new")
            tx.append("s/log", b"2")
            tx.append("s/both", b"2")
            tx.delete("s/delete")
            tx.delete("s/dir", recursive=True)
            tx.write("s/dir", b"file")
            tx.write("s/new/create", b"new")
            tx.publish()
            tx.write("s/both", b"replaced")
            tx.write("s/replace", b"newer")
            tx.publish()
            assert store.snapshot("s") == old
            assert store.snapshot("s/dir") == {"s/dir/x": b"x"}
        whole = store.snapshot()
        assert (whole, list(whole)) == (storage.files(), sorted(whole))
        assert store.snapshot("none") == store.snapshot("sibling") == {}
        with pytest.raises(TypeError):
            whole["a"] = b""


@pytest.mark.parametrize("exchange", [True, False], ids=["exchange", "links"])
def test_after_a_death_at_each_write_it_shows_what_recovery_will(tmp_path, calls, exchange):
    calls.flags_work, states = exchange, set()
    for n in points():
        scenario = Scenario(tmp_path)
        killed = killed_at_write(calls, n, lambda: anyio.run(scenario.run))  # noqa: B023
        before = exactly(scenario.folder)
        with sync.open_store(scenario.target, read_only=True) as store:
            files = store.snapshot()
        assert exactly(scenario.folder) == before
        anyio.run(scenario.recover)
        states.add(state := scenario.state())
        assert files == (OLD if state == "old" else NEW)
        if not killed:
            break
    assert states == {"old", "new"}


@pytest.mark.variants(quick=None, slow=1)
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_transaction_that_ends_between_any_two_of_its_calls(storage, ending):
    for n in itertools.count():
        old, new = ({f"{n}/a": data, f"{n}/b": data} for data in (b"old", b"new"))
        storage.fill(old)
        counter = itertools.count()
        with sync.open_store(storage.target) as store, contextlib.ExitStack() as stack:
            tx = stack.enter_context(store.transaction())
            tx.write(f"{n}/a", b"new")
            tx.publish()

            def end_it(name, args, proceed, n=n, counter=counter, tx=tx, stack=stack):
                if next(counter) == n:
                    tx.write(f"{n}/b", b"new")
                    tx.publish()
                    stack.close() if ending == "commit" else tx.rollback()
                return proceed()

            with sync.open_store(FaultyBackend(store._inner._backend, end_it)) as reader:
                files = reader.snapshot(str(n))
        assert files in ([old, new] if ending == "commit" else [old])
        if next(counter) <= n:
            break
    assert n > 4


@pytest.mark.parametrize("second", ["pending", "rolled back", "moved"])
def test_a_file_that_both_looks_miss_is_not_left_out(storage, second):
    def delete():
        tx = stack.enter_context(store.transaction())
        tx.delete("s/b")
        tx.publish()
        return tx

    def interfere(name, args, proceed):
        if name == "changed" and not done:
            done.append(delete())
            result = proceed()
            if second != "pending":
                stack.close() if second == "moved" else done[0].rollback()
            if second == "moved":
                storage.fill({"s/c": b"b"})
            return result
        result = proceed()
        if name == "capture" and not done:
            first.rollback()
            time.sleep(0.02)  # Past the grain of a directory's timestamps.
        return result

    storage.fill({"s/a": b"a", "s/b": b"b"})
    with sync.open_store(storage.target) as store, contextlib.ExitStack() as stack:
        first, done = delete(), []
        with sync.open_store(FaultyBackend(store._inner._backend, interfere)) as reader:
            assert reader.snapshot("s") == {
                "s/a": b"a",
                "s/c" if second == "moved" else "s/b": b"b",
            }


def test_an_etag_that_comes_back_does_not_pass_for_no_change(bucket, proxy):
    """Each look at the files meets the same change half made, and the look at the journals none."""
    bucket.fill({"s/a": b"old", "s/b": b"old"})
    with bucket.open() as store, contextlib.ExitStack() as stack:

        def begin():
            open_ones.append(tx := stack.enter_context(store.transaction()))
            tx.write("s/a", b"new")
            tx.publish()

        def rule(request):
            if about(request, ".saga/open/") and "list-type" in request.target:
                proxy.rule = None
                open_ones.pop().rollback()
                return After(begin)
            return None

        open_ones = []
        time.sleep(1 - time.time() % 1)  # So that both writes are likely to get one timestamp.
        begin()
        proxy.rule = rule
        with bucket.open(proxy, read_only=True) as reader:
            assert reader.snapshot("s") == {"s/a": b"old", "s/b": b"old"}
    assert {request.method for request in proxy.log} <= {"GET", "HEAD"}


def test_it_raises_if_a_transaction_is_in_doubt(disk):
    step = so.Step("send", die, landed=lambda _: True)
    disk.fill({"s/a": b"old", "t/a": b"other"})

    def work(tx):
        tx.write("s/a", b"new")
        tx.commit_with(step)

    crash(disk.root, work, steps=[step])
    with sync.open_store(disk.root, read_only=True) as store:
        with pytest.raises(so.InDoubtError, match="saga-overlay recover"):
            store.snapshot("s")
        assert store.snapshot("t") == {"t/a": b"other"}


def test_it_waits_for_a_live_decision_and_no_longer_than_told(storage):
    def send(_):
        with pytest.raises(so.ConflictError, match="may or may not"):
            store.snapshot(wait_timeout=0.05)

    step = so.Step("send", send, landed=lambda _: False)
    with sync.open_store(storage.target, steps=[step]) as store, store.transaction() as tx:
        tx.write("a", b"new")
        tx.commit_with(step)
    assert tx.result is not None


def test_it_never_shows_a_change_whose_backup_is_gone(disk):
    disk.fill({"a": b"old"})
    crash(disk.root, lambda tx: tx.write("a", b"new"))
    next(disk.root.glob(".saga/*.0")).unlink()
    with sync.open_store(disk.root, read_only=True) as store:
        with pytest.raises(so.RecoveryRequiredError, match="'a'"):
            store.snapshot()


def test_a_user_who_may_only_read():
    need_root()
    disk = Disk(Path(tempfile.mkdtemp()) / "root")
    disk.root.parent.chmod(0o755)
    disk.fill(version(0))

    def writer():
        with sync.open_store(disk.root) as store:
            for n in range(1, 60):
                publish(store, n)

    def reader():
        with sync.open_store(disk.root, read_only=True) as store:
            n = 0
            while n < 59:
                files = store.snapshot("skill")
                n = int(files[FILES[1]])
                assert files == version(n)

    def blocked():
        with sync.open_store(disk.root, read_only=True) as store:
            with pytest.raises(so.ConflictError, match="needs recovery"):
                store.snapshot("skill", wait_timeout=0.1)
        for path in (disk.root / ".saga").iterdir():
            with pytest.raises(PermissionError):
                path.read_bytes()

    try:
        pid = start(writer)
        as_nobody(tempfile.mkdtemp(dir=disk.root.parent), reader)
        assert not was_killed(pid)
        crash(disk.root, lambda tx: tx.write(FILES[1], b"half"))
        as_nobody(disk.root, blocked)
    finally:
        shutil.rmtree(disk.root.parent)


def test_a_tree_past_the_limit_is_not_held_in_memory(disk, monkeypatch):
    monkeypatch.setattr("saga_overlay._history.captures._IN_MEMORY", 1 << 20)
    old = {f"f{n:02}": os.urandom(1 << 20) for n in range(24)}
    disk.fill(old)
    with sync.open_store(disk.root) as store, store.transaction() as tx:
        tx.write("f20", b"uncommitted")
        tx.publish()
        tracemalloc.start()
        try:
            files, peak = store.snapshot(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (files == old, list(files)) == (True, sorted(old))
    assert peak < 12 << 20
