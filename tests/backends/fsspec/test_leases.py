"""Real processes that share nothing but the bucket."""

import functools
import os
import random
import signal
import threading
import time

import anyio
import pytest
from msgspec.structs import replace

import saga_overlay as so
from saga_overlay_backends.fsspec._drivers.s3 import S3
from saga_overlay_backends.fsspec._lease import TakenOverError
from saga_overlay_backends.fsspec._state import State
from tests.services.proxy import After, Answer, Delay
from tests.support.bank import ACCOUNTS, audit, bank
from tests.support.processes import cli_json, die, start, was_killed
from tests.support.rules import about, once, writes
from tests.support.storages import on
from tests.support.sweeps import points
from tests.support.tiers import amount

LEASE = 0.6


def crash(bucket, work, lease=LEASE):
    def child():
        with bucket.open(lease=lease) as store, store.transaction() as tx:
            work(tx)
            tx.publish()
            die()

    assert was_killed(start(child))


@pytest.mark.variants(slow=1)
@on("seaweedfs", "minio", "azurite")
@pytest.mark.parametrize("kills", [0, 3])
def test_four_processes_append_and_transfer(bucket, tmp_path, kills):
    bucket.fill(dict.fromkeys(ACCOUNTS, b"1000"))
    receipts = os.open(tmp_path / "receipts", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
    options = {"storage_options": bucket.options, "lease": 2 if kills else 15}
    rounds = amount(quick=1, campaign=4)

    def serve(n, again):
        work = functools.partial(
            bank, bucket.url, f"{n}-{again}", receipts, tasks=2, rounds=rounds, **options
        )
        try:
            anyio.run(work, backend="trio" if n % 2 else "asyncio")
        except* TakenOverError:
            # On a busy machine, slow replies can cost a live process so short a lease.
            if not again:
                raise
            serve(n, again - 1)

    def launch(n):
        return start(lambda: serve(n, again=2 if kills else 0))

    running = [launch(n) for n in range(4)]
    for n in range(kills):
        time.sleep(1.5)
        os.kill(running[0], signal.SIGKILL)
        was_killed(running.pop(0))
        running.append(launch(4 + n))
    assert not any([was_killed(pid) for pid in running])  # noqa: C419
    os.close(receipts)
    with bucket.open() as store:
        assert not store.recover().unresolved
    logged = audit(bucket.files(), (tmp_path / "receipts").read_bytes())
    assert logged >= 8 * rounds if kills else (logged, bucket.leftovers()) == (8 * rounds, [])


@pytest.mark.variants(slow=1)
@on("seaweedfs", "minio", "azurite")
@pytest.mark.parametrize("moment", ["claimed", "journaled", "publishing", "published"])
def test_an_owner_that_was_stopped_and_taken_over(bucket, proxy, tmp_path, moment):
    old = {f"f{n:02}": b"old" for n in range(80)}
    bucket.fill(old)

    def owner():
        with pytest.raises(so.StorageError, match="taken over"):
            with bucket.open(proxy, lease=2 * LEASE) as store, store.transaction() as tx:
                for name in old:
                    tx.write(name, b"late")
                    tx.write(f"{name}.new", b"late")
                tx.publish()
                os.kill(os.getpid(), signal.SIGSTOP) if moment == "published" else None

    stop = {
        "claimed": lambda request: about(request, "claim-0"),
        "journaled": lambda request: about(request, "record-0"),
        "publishing": lambda request: writes(request, "f20"),
        "published": lambda request: False,
    }[moment]
    proxy.rule = once(stop, After(lambda: os.kill(pid, signal.SIGSTOP)))
    pid = start(owner)
    try:
        assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
        with bucket.open() as store, store.transaction() as tx:
            assert tx.read("f00") == b"old"
            tx.write("f00", b"rival")
        assert bucket.files() == old | {"f00": b"rival"}
    finally:
        os.kill(pid, signal.SIGCONT)
    assert not was_killed(pid)
    assert bucket.files() == old | {"f00": b"rival"}
    assert not [name for name in bucket.state() if name.startswith("open/")]


def test_a_first_lease_that_leaves_after_the_takeover_is_removed(bucket):
    def owner():
        def put(self, key, *args, real=State.put, **more):
            while key.endswith("owner-0") and not bucket.state("open/"):
                time.sleep(0.02)  # The claim, which is sent beside it, gets there first.
            if key.endswith("owner-0"):
                signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
            return real(self, key, *args, **more)

        State.put = put
        with pytest.raises(so.StorageError, match="taken over"):
            with bucket.open(lease=LEASE) as store, store.transaction() as tx:
                tx.write("a", b"late")

    pid = start(owner)
    try:
        assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
        with bucket.open() as store:
            assert len(store.recover().swept) == 1
    finally:
        os.kill(pid, signal.SIGCONT)
    assert not was_killed(pid)
    assert (bucket.files(), bucket.state("open/")) == ({}, [])


@pytest.mark.variants(slow=1)
@pytest.mark.parametrize("change", ["replace", "create", "delete"])
def test_a_write_that_slips_out_after_the_takeover_is_taken_back(bucket, proxy, change):
    """The pause came after the last check of the lease. The proxy holds the request meanwhile."""
    old = {} if change == "create" else {"a": b"old"}
    bucket.fill(old)

    def owner():
        with pytest.raises(so.SagaError, match=r"taken over|copy .*/kept/.* back"):
            with bucket.open(proxy, lease=LEASE) as store, store.transaction() as tx:
                tx.delete("a") if change == "delete" else tx.write("a", b"late")

    def pause():
        os.kill(pid, signal.SIGSTOP)
        try:
            with bucket.open() as store:
                assert len(store.recover().rolled_back) == 1
        finally:
            os.kill(pid, signal.SIGCONT)

    proxy.rule = once(lambda r: r.method in ("PUT", "DELETE") and r.path.endswith("/a"), pause)
    pid = start(owner)
    assert not was_killed(pid)
    assert proxy.rule.fired.status in (200, 204)
    if change == "delete":
        [kept] = [name for name in bucket.state("kept") if "/0." in name]
        assert bucket.read(f".saga/{kept}") == b"old"
    else:
        assert (bucket.files(), bucket.leftovers()) == (old, [])


@pytest.mark.variants(slow=1)
@pytest.mark.parametrize("change", ["replace", "delete"])
def test_an_owner_that_wakes_leaves_a_later_run_of_the_same_job_alone(bucket, proxy, change):
    def job(store):
        with store.transaction() as tx:
            for name in ("x", "y"):
                tx.delete(name) if change == "delete" else tx.write(name, b"new")

    def owner():
        with pytest.raises(so.SagaError), bucket.open(proxy, lease=LEASE) as store:
            job(store)

    def rule(request):
        if request.method not in ("PUT", "DELETE") or not request.path.endswith(("/x", "/y")):
            return None
        return After(lambda: os.kill(pid, signal.SIGSTOP)) if "/x" in request.path else Answer(403)

    bucket.fill({"x": b"old", "y": b"old"})
    proxy.rule = rule
    pid = start(owner)
    try:
        os.waitpid(pid, os.WUNTRACED)
        with bucket.open() as store:
            job(store)
    finally:
        proxy.rule = None
        os.kill(pid, signal.SIGCONT)
    assert not was_killed(pid)
    assert bucket.files() == ({} if change == "delete" else {"x": b"new", "y": b"new"})


def test_one_renewal_that_hangs_does_not_cost_the_lease(bucket, proxy):
    with bucket.open(proxy, lease=5) as store, store.transaction() as tx:
        tx.write("a", b"new")
        tx.publish()
        proxy.rule = once(lambda request: about(request, "owner-0"), Delay(60))
        time.sleep(5.5)
        assert [name[-7:] for name in bucket.state("open") if "owner" in name] == ["owner-0"]
        assert store._inner._backend.claimants()[0].live
    assert proxy.rule.fired.end is None
    assert not any(about(request, "owner-1") for request in proxy.log)


def test_nothing_is_sent_on_a_lease_that_has_run_out(bucket, proxy):
    """The owner is stopped inside the client, after its own check of the lease."""

    def owner():
        def pause(**_):
            if not paused:
                # Sent to the process, it could let this thread run on for a moment.
                paused.append(signal.pthread_kill(threading.get_ident(), signal.SIGSTOP))

        paused = []
        with bucket.open(proxy, lease=LEASE) as store:
            client = store._inner._backend._remote.driver._fs._s3
            client.meta.events.register(
                "before-send.s3.PutObject",
                lambda request, **_: pause() if request.url.endswith("/a") else None,
            )
            with pytest.raises(so.StorageError, match="taken over"), store.transaction() as tx:
                tx.write("a", b"late")

    pid = start(owner)
    try:
        assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
        with bucket.open() as store:
            assert len(store.recover().rolled_back) == 1
    finally:
        os.kill(pid, signal.SIGCONT)
    assert not was_killed(pid)
    assert not [request for request in proxy.log if writes(request, "a")]


@on("seaweedfs", "sftp")
def test_an_owner_that_was_stopped_and_not_missed_goes_on(bucket):
    def owner():
        with bucket.open(lease=LEASE) as store, store.transaction() as tx:
            tx.write("a", b"1")
            tx.publish()
            os.kill(os.getpid(), signal.SIGSTOP)
            tx.write("b", b"2")

    pid = start(owner)
    os.waitpid(pid, os.WUNTRACED)
    time.sleep(2 * LEASE)
    os.kill(pid, signal.SIGCONT)
    assert not was_killed(pid)
    assert (bucket.files(), bucket.leftovers()) == ({"a": b"1", "b": b"2"}, [])


@pytest.mark.variants(slow=1)
@on("seaweedfs", "sftp")
@pytest.mark.parametrize("skew", [-86_400, 86_400])
def test_a_slow_owner_keeps_its_lease_whatever_its_clock_says(bucket, monkeypatch, skew):
    (started, start_pipe), (done_pipe, done) = os.pipe(), os.pipe()

    def owner():
        real = time.time_ns
        time.time_ns = lambda: real() + skew * 10**9
        with bucket.open(lease=1.5) as store, store.transaction() as tx:
            tx.write("a", b"slow")
            tx.publish()
            os.write(start_pipe, b"!")
            os.read(done_pipe, 1)

    pid = start(owner)
    try:
        os.read(started, 1)
        # The owner's lease counts, and not that of whoever looks.
        with bucket.open(lease=0.2) as store:
            assert [pending.state for pending in store.pending()] == ["active"]
            assert store.recover() == so.RecoveryReport()
        with bucket.open() as store, pytest.raises(so.ConflictError, match="in use"):
            with store.transaction(wait_timeout=2.5) as tx:
                tx.write("a", b"rival")
    finally:
        os.write(done, b"!")
        for descriptor in (started, start_pipe, done_pipe, done):
            os.close(descriptor)
    assert not was_killed(pid)
    assert bucket.files() == {"a": b"slow"}


@pytest.mark.variants(slow=1)
@on("seaweedfs", "sftp")
def test_status_and_recover_after_a_kill(bucket):
    bucket.fill({"a": b"old"})
    crash(bucket, lambda tx: tx.write("a", b"new"))
    status = cli_json("status", bucket.url, *bucket.flags())
    assert (status["exit_code"], status["pending"][0]["state"]) == (4, "interrupted")
    assert len(cli_json("recover", bucket.url, *bucket.flags())["rolled_back"]) == 1
    assert (bucket.files(), bucket.leftovers()) == ({"a": b"old"}, [])
    assert sum(name.endswith(".round-0") for name in bucket.state()) == 1


@pytest.mark.asyncio
async def test_a_recovery_that_is_cancelled_in_its_grace_period_passes_the_wait_on(bucket):
    bucket.fill({"a": b"old"})
    crash(bucket, lambda tx: tx.write("a", b"new"), lease=2.5)
    async with so.open_store(bucket.url, storage_options=bucket.options) as store:
        await store.pending()
        with anyio.CancelScope() as scope:
            await store.recover(on_event=lambda _: scope.cancel())
        assert bucket.files() == {"a": b"new"}
        events = []
        await store.recover(on_event=events.append)
    assert events[0].phase is so.Phase.WAITING
    assert bucket.files() == {"a": b"old"}


def test_rival_recoverers_roll_back_once(bucket, tmp_path):
    def undo(_):
        with open(tmp_path / "undone", "a") as file:
            file.write("x")

    step = so.Step("book", lambda _: None, compensate=undo)

    def owner():
        with bucket.open(lease=LEASE, steps=[step]) as store, store.transaction() as tx:
            tx.append("log", b"2")
            tx.step(step)
            die()

    def recoverer():
        with bucket.open(steps=[step]) as store:
            assert not store.recover().unresolved

    bucket.fill({"log": b"1"})
    assert was_killed(start(owner))
    assert not any([was_killed(pid) for pid in [start(recoverer) for _ in range(4)]])  # noqa: C419
    assert (bucket.files(), bucket.leftovers()) == ({"log": b"1"}, [])
    assert (tmp_path / "undone").read_text() == "x"


def test_the_upload_of_a_dead_owner_is_aborted(bucket, proxy):
    def owner():
        with bucket.open(proxy, lease=LEASE) as store, store.transaction() as tx:
            tx.write("big", random.randbytes(20 << 20))

    kill = After(lambda: os.kill(pid, signal.SIGKILL))
    proxy.rule = once(lambda r: writes(r, "big") and about(r, "partNumber"), kill)
    pid = start(owner)
    assert was_killed(pid)
    assert len(bucket.uploads()) == 1
    with bucket.open() as store:
        store.recover()
    assert (bucket.files(), bucket.leftovers(), bucket.uploads()) == ({}, [], [])


@on("gcs")
def test_death_after_each_write_and_again_in_recovery(bucket, proxy):
    old = {"replace": b"old", "log": b"1", "delete": b"doomed"}
    new = {"replace": b"newest", "log": b"12", "create": b"new"}

    def transact():
        with bucket.open(proxy, lease=0.25) as store, store.transaction() as tx:
            tx.write(f"{n}/replace", b"new")
            tx.append(f"{n}/log", b"2")
            tx.delete(f"{n}/delete")
            tx.write(f"{n}/create", b"new")
            tx.publish()
            tx.write(f"{n}/replace", b"newest")

    def recover():
        with bucket.open(proxy, lease=0.25) as store:
            assert not store.recover().unresolved

    def killed(work, nth):
        kill = After(lambda: os.kill(pid, signal.SIGKILL))
        proxy.rule = once(lambda request: request.method != "GET", kill, nth=nth)
        pid = start(work)
        # Not reaped before the rule is gone, so that the id cannot be another process's.
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        proxy.rule = None
        while any(request.end is None for request in proxy.log):
            time.sleep(0.01)
        return was_killed(pid)

    states = []
    with bucket.open(proxy):
        pass  # The probe.
    for n in points(densely=4):
        bucket.fill({f"{n}/{name}": data for name, data in old.items()})
        died = killed(transact, n)
        killed(recover, n * 5 % 13)
        recover()
        found = {k.partition("/")[2]: v for k, v in bucket.files().items() if k.startswith(f"{n}/")}
        assert found in (old, new)
        states.append(found == new)
        assert not [name for name in bucket.state() if name.startswith("open/")]
        if not died:
            break
    assert n > 12
    assert set(states) == {False, True}


@on("minio")
def test_a_renewal_is_seen_where_a_listing_has_no_versions(bucket, monkeypatch):
    def page(self, *args, real=S3.page):
        keys, token = real(self, *args)
        return {key: replace(stat, version="") for key, stat in keys.items()}, token

    with bucket.open(lease=2) as store, store.transaction() as tx:
        tx.write("a", b"new")
        tx.publish()
        with monkeypatch.context() as patch:
            patch.setattr(S3, "page", page)
            patch.setattr("saga_overlay_backends.fsspec._watch.held", {})  # As another process.
            assert [pending.state for pending in store.pending()] == ["active"]
