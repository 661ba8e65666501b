"""A server that goes away, falls silent or wants new keys, and a full temporary directory."""

import asyncio
import resource
import threading
import time

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.backend import RequestError
from saga_overlay_backends.fsspec._retries import now
from saga_overlay_backends.fsspec._session import RemoteSession
from tests.services.proxy import Answer, Delay
from tests.support.processes import die, start, was_killed
from tests.support.storages import on


@pytest.mark.variants(slow=1)
@on("minio", "azurite", "gcs")
@pytest.mark.parametrize("how", ["refused", "503"])
def test_an_outage_as_long_as_the_lease_does_not_fail_a_commit(bucket, proxy, how):
    def come_back():
        proxy.rule = None
        proxy.up()

    with bucket.open(proxy, lease=3) as store, store.transaction() as tx:
        tx.write("a", b"new")
        tx.publish()
        tx.write("b", b"new")
        proxy.rule = lambda _: Answer(503)
        if how == "refused":
            proxy.down()
            time.sleep(0.1)  # The client sees its connections close.
        (timer := threading.Timer(2.9, come_back)).start()
    timer.join()
    assert (bucket.files(), bucket.leftovers()) == ({"a": b"new", "b": b"new"}, [])


@on("minio")
def test_an_address_that_has_never_answered_is_given_up_whatever_the_lease(bucket, proxy):
    proxy.down()
    with pytest.raises(so.StorageError, match="endpoint"), bucket.open(proxy, lease=86_400):
        pass


@on("minio")
def test_a_store_does_not_wait_for_its_own_ended_transaction(bucket, proxy):
    with bucket.open(proxy, lease=600) as store:
        with pytest.raises(so.RollbackError), store.transaction() as tx:
            tx.write("a", b"never committed")
            tx.publish()
            proxy.rule = lambda _: Answer(403)
            tx.rollback()
        proxy.rule = None
        with store.transaction(wait_timeout=0) as tx:
            assert not tx.exists("a")
            tx.write("a", b"next")
    assert (bucket.files(), bucket.leftovers()) == ({"a": b"next"}, [])


@pytest.mark.variants(slow=1)
@on("minio")
@pytest.mark.parametrize("by", ["recover", "write"])
def test_dead_transactions_are_waited_for_together(bucket, monkeypatch, by):
    async def serve():
        async def work(tx, name):
            await tx.write(name, b"new")
            await tx.publish()
            await published.wait()
            die()

        published = asyncio.Barrier(len(names))
        async with so.open_store(bucket.url, storage_options=bucket.options, lease=1.5) as store:
            await asyncio.gather(*(store.run(lambda tx, n=n: work(tx, n)) for n in names))

    def grace(self, real=RemoteSession.grace):
        waits[self] = max(waits.get(self, 0), seconds := real(self))
        return seconds

    names, waits = "abcde", {}
    assert was_killed(start(lambda: asyncio.run(serve())))
    monkeypatch.setattr(RemoteSession, "grace", grace)
    with bucket.open() as store:
        if by == "recover":
            assert len(store.recover().rolled_back) == len(names)
        else:
            store.run(lambda tx: [tx.write(name, b"next") for name in names])
    assert len(waits) >= len(names)
    assert sum(waits.values()) <= 1.5
    assert bucket.files() == ({} if by == "recover" else dict.fromkeys(names, b"next"))


@on("minio")
@pytest.mark.asyncio
async def test_a_silent_bucket_holds_up_nothing_else_and_its_reads_can_be_cancelled(
    bucket, proxy, disk
):
    options = bucket.through(proxy) | {"config_kwargs": {"read_timeout": 600}}
    async with so.open_store(bucket.url, storage_options=options) as store:

        async def in_a_transaction(name):
            await store.run(lambda tx: tx.read(name))

        proxy.rule = lambda _: Delay(600)
        proxy.log.clear()
        calls = [
            store.read,
            store.stat,
            store.list,
            store.snapshot,
            store.history,
            in_a_transaction,
        ]
        reads = [asyncio.create_task(call("a")) for call in calls * 8]
        while len(proxy.log) < 32:
            await asyncio.sleep(0.01)
        async with so.transaction(disk.root) as tx:
            await tx.write("a", b"new")
        # The last ones are still waiting for a thread.
        for read in reversed(reads):
            read.cancel()
            with pytest.raises(asyncio.CancelledError):
                await read
        assert all(request.status is None for request in proxy.log)
        proxy.rule = None
        assert await store.list() == []


@on("minio")
@pytest.mark.parametrize("first", ["open", "exists", "write"])
def test_renewed_keys_are_used(bucket, proxy, tmp_path, monkeypatch, first):
    def issue(key, secret):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")

    def open():
        return sync.open_store(bucket.url, storage_options={"endpoint_url": endpoint})

    file, endpoint = tmp_path / "credentials", bucket.through(proxy)["endpoint_url"]
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    good = bucket.options["key"], bucket.options["secret"]
    issue("expired", "dummy")
    with pytest.raises(so.StorageError, match="credentials"), open():
        pass
    issue(*good)
    with open() as store:
        if first != "open":
            client = store._inner._backend._remote.driver._fs._s3
            client._request_signer._credentials.secret_key = "revoked"
        with store.transaction() as tx:
            assert first != "exists" or not tx.exists("a")
            tx.write("a", b"new")
    assert bucket.files() == {"a": b"new"}


@on("azurite")
def test_a_client_whose_credentials_were_refused_is_not_used_again(bucket, proxy):
    def client():
        with bucket.open(proxy) as store:
            return store._inner._backend._remote.driver._fs

    assert (first := client()) is client()
    proxy.rule = lambda _: Answer(403, code="AuthenticationFailed")
    with pytest.raises(so.StorageError, match="credentials"), bucket.open(proxy) as store:
        store.list()
    proxy.rule = None
    assert client() is not first


@on("minio")
def test_a_full_temporary_directory_is_named(bucket):
    def child():
        with bucket.open() as store:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
            for call in [
                lambda: store.read("big"),
                store.snapshot,
                lambda: store.run(lambda tx: tx.write("new", data * 3)),
                lambda: sync.overlay_digest(bucket.url, source_options=bucket.options),
            ]:
                with pytest.raises(so.StorageError, match="TMPDIR"):
                    call()

    bucket.fill({"big": (data := bytes(2 << 20))})
    assert not was_killed(start(child))
    assert (list(bucket.files()), bucket.leftovers()) == (["big"], [])


@on("minio")
def test_an_outage_is_not_taken_for_a_place_that_this_client_may_not_list(bucket):
    bucket.fill({"sub/.saga/badges/x": b""})
    with bucket.open() as store:
        backend = store._inner._backend
        assert backend.neighbours([], claiming=True) == []
        backend._remote.link._shunned = now() + 600, RequestError(None, "it timed out")
        with pytest.raises(so.StorageError):
            backend.neighbours(["sub"], claiming=True)
        backend._remote.link._shunned = None
        assert [found.below for found in backend.neighbours(["sub"], claiming=True)] == ["sub"]
