"""A bad network between the library and a real server."""

import asyncio
import contextlib
import random
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay_backends.fsspec import _retries
from tests.services.proxy import After, Answer, CutReply, Delay, DropReply, DropRequest, Straggle
from tests.support.processes import cli, cli_json
from tests.support.rules import about, once, writes
from tests.support.storages import on
from tests.support.sweeps import points

BIG = random.Random(0).randbytes(9 << 20)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(_retries, "_FIRST_PAUSE", 0.002)


@pytest.mark.variants(slow=1)
@on("seaweedfs", "azurite", "gcs")
@pytest.mark.parametrize("old", [b"", BIG[: 6 << 20]], ids=["small", "joined"])
def test_no_append_is_lost_or_doubled(bucket, proxy, old):
    chance, acknowledged = random.Random(1), []
    faults = [DropReply(), CutReply(), DropRequest(), Delay(0.1), Straggle(0.1)]
    faults += [Answer(code, forward) for code in (409, 500, 503) for forward in (False, True)]
    injected = []

    def flaky(request):
        action = chance.choice(faults) if chance.random() < 0.1 else None
        # A 409 is an answer to a write.
        if getattr(action, "status", None) == 409 and request.method not in ("PUT", "POST"):
            return None
        injected.append(action)
        return action

    def append(worker):
        with bucket.open(proxy, lease=1) as store:
            for n in range(3 if old else 8):
                # A lease that runs out, or a streak of faults, may fail a transaction cleanly.
                with contextlib.suppress(so.StorageError):
                    with store.transaction() as tx:
                        tx.append("log", f"{worker}.{n}\n")
                    acknowledged.append(f"{worker}.{n}")

    bucket.fill({"log": old})
    with bucket.open(proxy):
        pass  # The probe.
    proxy.rule = flaky
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(append, range(3)))
    proxy.rule = None
    log = bucket.read("log")
    assert log[: len(old)] == old
    assert sorted(log[len(old) :].decode().split()) == sorted(acknowledged)
    assert len(acknowledged) >= (7 if old else 20)
    assert sum(map(bool, injected)) >= 5


@pytest.mark.variants(slow=3)
@on("seaweedfs", "azurite")
@pytest.mark.parametrize(
    "fault",
    [DropReply(), Answer(409), Answer(503), Answer(500, forward=True)],
    ids=["reply-lost", "409", "503", "landed-500"],
)
@pytest.mark.parametrize("old", [None, b"1", BIG], ids=["create", "small", "large"])
def test_one_fault_at_the_write_itself(bucket, proxy, fault, old):
    def visible(request):
        return writes(request, "log") and {"if-match", "if-none-match"} & set(request.headers)

    bucket.fill({} if old is None else {"log": old})
    with bucket.open(proxy, lease=60) as store:
        proxy.rule, began = once(visible, fault), time.monotonic()
        with store.transaction() as tx:
            tx.append("log", b"2")
    assert proxy.rule.fired
    assert time.monotonic() - began < 60, "the write was accounted for, so there is no grace"
    assert bucket.files() == {"log": (old or b"") + b"2"}
    assert bucket.leftovers() == []
    assert bucket.name != "seaweedfs" or bucket.uploads() == []


@pytest.mark.variants(slow=3)
@on("seaweedfs", "minio", "azurite")
@pytest.mark.parametrize("content", [b"ours", BIG], ids=["small", "large"])
def test_another_client_creates_the_key_even_with_the_same_content(bucket, proxy, content):
    with bucket.open(proxy) as store:
        proxy.rule = once(
            lambda request: writes(request, "b") and "if-none-match" in request.headers,
            lambda: bucket.fill({"b": content}),
        )
        with pytest.raises(so.ConflictError) as caught, store.transaction() as tx:
            tx.write("a", b"ours")
            tx.write("b", content)
    assert caught.value.paths == ("b",)
    assert (bucket.files() == {"b": content}, bucket.leftovers()) == (True, [])


@on("seaweedfs", "azurite")
def test_a_lost_reply_to_a_delete_is_still_rolled_back(bucket, proxy):
    bucket.fill({"a": b"old"})
    with bucket.open(proxy, lease=0.5) as store, store.transaction() as tx:
        proxy.rule = once(lambda r: r.method == "DELETE" and r.path.endswith("/a"), DropReply())
        tx.delete("a")
        tx.publish()
        tx.rollback()
    assert proxy.rule.fired
    assert bucket.files() == {"a": b"old"}


@pytest.mark.parametrize("ending", ["rollback", "commit and change back"])
@pytest.mark.variants(slow=1)
def test_a_request_that_arrives_late_finds_no_old_etag(bucket, proxy, ending):
    """S3's ETags are content hashes, so putting the old content back would let it in."""
    bucket.fill({"a": b"old"})
    with bucket.open(proxy, lease=1.5) as store:
        proxy.rule = rule = once(lambda request: writes(request, "a"), Straggle(1))
        with store.transaction() as tx:
            tx.write("a", b"new")
            tx.publish()
            if ending == "rollback":
                tx.rollback()
        if ending != "rollback":
            with store.transaction() as tx:
                tx.write("a", b"old")
    while rule.fired.end is None:
        time.sleep(0.05)
    assert (rule.fired.status, bucket.files()) == (412, {"a": b"old"})


def test_a_restore_that_arrives_late_finds_no_old_etag(bucket, proxy):
    bucket.fill({"a": b"idle"})
    with bucket.open(proxy, lease=1.5) as store, store.transaction() as tx:
        for data in (b"busy", b"idle"):
            tx.write("a", data)
            tx.publish()
        proxy.rule = rule = once(lambda request: writes(request, "a"), Straggle(1))
        tx.rollback()
    while rule.fired.end is None:
        time.sleep(0.05)
    assert bucket.files() == {"a": b"idle"}


def test_a_claim_that_arrives_after_it_was_withdrawn_blocks_nobody(bucket, proxy):
    def append(tx, data):
        tx.append("log", data)
        tx.publish()

    def younger():
        with bucket.open(proxy, lease=1) as store, store.transaction(wait_timeout=20) as tx:
            tx.write("b", b"younger")
            append(tx, b"2")

    with bucket.open(proxy) as store, ThreadPoolExecutor(1) as pool:
        with store.transaction(wait_timeout=10) as older:
            append(older, b"1")
            proxy.rule = rule = once(
                lambda r: r.method == "PUT" and about(r, "claim-"), Straggle(1)
            )
            rival = pool.submit(younger)
            while not (rule.fired and rule.fired.end):
                time.sleep(0.05)
            older.write("b", b"older")
        rival.result()
    assert bucket.files() == {"log": b"12", "b": b"younger"}


def test_an_upload_whose_reply_breaks_off_is_not_taken_for_refused(bucket, proxy):
    def rule(request):
        if request.method == "POST" and about(request, "/big?uploadId"):
            proxy.rule = lambda request: Answer(403) if request.method == "POST" else None
            return CutReply()
        return None

    bucket.fill({"big": b"old"})
    with bucket.open(proxy, lease=1) as store:
        proxy.rule = rule
        with store.transaction() as tx:
            tx.write("big", BIG)
    assert bucket.files() == {"big": BIG}


def test_a_write_that_landed_with_a_500_and_was_then_edited_keeps_its_backup(bucket, proxy):
    def edit():
        bucket.fill({"a": bucket.read("a") + b"+theirs"})

    def rule(request):
        if writes(request, "a"):
            proxy.rule = once(lambda request: request.path.endswith("/a"), edit)
            return Answer(500, forward=True)
        return None

    bucket.fill({"a": b"old"})
    with bucket.open(proxy) as store, pytest.raises(so.RollbackError) as caught:
        proxy.rule = rule
        with store.transaction() as tx:
            tx.write("a", b"new")
    assert bucket.read_kept(caught.value.recovery.backups[0].backup) == b"old"
    assert bucket.files() == {"a": b"new+theirs"}


def test_the_store_goes_down_between_the_append_and_its_rollback(bucket, proxy, state_home):
    bucket.fill({"log": b"1"})
    with pytest.raises(so.RollbackError) as caught:
        with bucket.open(proxy, lease=0.5) as store, store.transaction() as tx:
            tx.append("log", b"2")
            tx.publish()
            proxy.down()
            raise KeyError
    artifact, flags = Path(caught.value.recovery.location), bucket.flags(bucket.through(proxy))
    assert artifact.is_relative_to(state_home)
    assert bucket.options["secret"] not in artifact.read_text() + str(caught.value)
    assert cli("recover", artifact, *flags).returncode == 1
    assert bucket.files() == {"log": b"12"}
    proxy.up()
    assert cli_json("recover", artifact, *flags)["rolled_back"] == [tx.id]
    assert (bucket.files(), bucket.leftovers(), artifact.exists()) == ({"log": b"1"}, [], False)


def test_a_store_that_refuses_the_first_write_gives_the_plain_error(bucket, proxy):
    bucket.fill({"a": b"old"})
    with bucket.open(proxy) as store:
        proxy.rule = lambda request: Answer(403) if writes(request, "a") else None
        with pytest.raises(so.StorageError, match=r"/a'.*403.*permissions"):
            with store.transaction() as tx:
                tx.write("a", b"new")
    assert (bucket.files(), bucket.leftovers()) == ({"a": b"old"}, [])


@pytest.mark.parametrize(
    "fault", [Answer(403), Answer(503), DropRequest()], ids=["403", "503", "cut"]
)
@pytest.mark.variants(slow=1)
def test_a_failed_read_is_never_missing(bucket, proxy, fault):
    bucket.fill({"log": b"history"})
    with bucket.open(proxy, lease=0.5) as store:
        proxy.rule = lambda request: fault if request.path.endswith("/log") else None
        for call in (lambda tx: tx.exists("log"), lambda tx: tx.append("log", b"!")):
            with pytest.raises(so.StorageError), store.transaction() as tx:
                call(tx)
    assert bucket.files() == {"log": b"history"}


@on("gcs")
def test_a_token_that_is_refused_before_it_expires_is_refreshed(bucket, proxy):
    from google.auth.credentials import Credentials
    from google.auth.exceptions import RefreshError

    class Tokens(Credentials):
        def refresh(self, request):
            if not unissued:
                raise RefreshError("the account is closed")
            self.token = unissued.pop(0)

    def revoke(token):
        proxy.rule = lambda r: Answer(401) if r.headers["authorization"].endswith(token) else None

    unissued, files = ["first", "second", "third"], {f"f{n}": b"new" for n in range(10)}
    options = bucket.through(proxy) | {"token": Tokens()}
    with sync.open_store(bucket.url, storage_options=options) as store:
        with store.transaction() as tx:
            for name, data in files.items():
                tx.write(name, data)
            revoke("first")
        assert (bucket.files(), unissued) == (files, ["third"])
        unissued.clear()
        revoke("second")
        with pytest.raises(so.StorageError, match=r"(?s)401.*check the credentials"):
            store.read("f0")


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.variants(slow=1)
def test_a_commit_without_an_answer_is_in_doubt(bucket, proxy, landed):
    def cut(request):
        if about(request, "round-0") and request.method == "PUT":
            proxy.rule = lambda _: DropRequest()
            return DropReply() if landed else DropRequest()
        return None

    with bucket.open(proxy, lease=0.5) as store:
        proxy.rule = cut
        with pytest.raises(so.InDoubtError), store.transaction() as tx:
            tx.write("a", b"new")
    with bucket.open() as store:
        report = store.recover()
    assert (report.committed if landed else report.rolled_back) == (tx.id,)
    assert bucket.files() == ({"a": b"new"} if landed else {})


@pytest.mark.parametrize("how", ["refused", "cancelled"])
@pytest.mark.asyncio
async def test_an_upload_that_fails_is_aborted(bucket, proxy, how):
    async def upload():
        async with so.transaction(bucket.url, storage_options=bucket.through(proxy)) as tx:
            await tx.write("big", BIG * 8)

    def interfere(request):
        if not (writes(request, "big") and about(request, "partNumber")):
            return None
        if how == "refused":
            return Answer(403) if about(request, "partNumber=2") else None
        loop.call_soon_threadsafe(task.cancel)
        return Delay(0.1)

    loop, proxy.rule, task = asyncio.get_running_loop(), interfere, asyncio.create_task(upload())
    with pytest.raises(so.StorageError if how == "refused" else asyncio.CancelledError):
        await task
    assert 0 < sum(writes(r, "big") and about(r, "partNumber") for r in proxy.log) < 9
    assert (bucket.files(), bucket.leftovers(), bucket.uploads()) == ({}, [], [])


def test_the_old_version_is_where_the_artifact_says(bucket, proxy):
    bucket.fill({"a": b"old a", "b": b"old b"})
    with bucket.open(proxy) as store:
        proxy.rule = once(lambda r: writes(r, "a"), After(lambda: bucket.fill({"a": b"theirs"})))
        with pytest.raises(so.RollbackError) as caught, store.transaction() as tx:
            tx.write("a", b"new")
            tx.write("b", b"new")
    recovery = caught.value.recovery
    assert bucket.read_kept(recovery.backups[0].backup) == b"old a"
    with tarfile.open(fileobj=BytesIO(bucket.read(bucket.key("*.pack-0.*")))) as pack:
        assert pack.extractfile("b").read() == b"old b"
    [kept] = cli_json("recover", recovery.location, "--restore", *bucket.flags())["kept"]
    assert bucket.read_kept(kept["location"]) == b"theirs"
    assert bucket.files() == {"a": b"old a", "b": b"old b"}


@pytest.mark.variants(slow=2)
@on("gcs")
@pytest.mark.parametrize("ending", ["commit", "rollback"])
@pytest.mark.parametrize(
    "fault",
    [DropReply(), Answer(503, forward=True), Answer(403), "outage"],
    ids=["reply-lost", "landed-503", "403", "outage"],
)
def test_each_request_fails(bucket, proxy, fault, ending):
    old = {"replace": b"old", "log": b"1", "delete": b"doomed"}
    new = {"replace": b"newest", "log": b"12", "create": b"new"}

    def outage():
        proxy.rule = lambda _: Answer(500)
        return Answer(500, forward=True)

    with bucket.open(proxy, lease=0.5) as store:
        for n in points():
            bucket.fill(old)
            with contextlib.suppress(FileNotFoundError):
                bucket.remove("create")
            action = outage if fault == "outage" else fault
            proxy.rule = rule = once(lambda r: not about(r, "owner-"), action, nth=n)
            allowed = [new if ending == "commit" else old]
            try:
                with store.transaction() as tx:
                    tx.write("replace", b"new")
                    tx.append("log", b"2")
                    tx.delete("delete")
                    tx.write("create", b"new")
                    tx.publish()
                    tx.write("replace", b"newest")
                    tx.publish()
                    if ending == "rollback":
                        tx.rollback()
            except so.StorageError:
                assert fault in ("outage", Answer(403))
                assert bucket.files() == old, rule.fired
                allowed = [old]
            except so.RecoveryRequiredError as error:
                assert fault == "outage", rule.fired
                allowed = [old, new] if isinstance(error, so.InDoubtError) else [old]
            proxy.rule = None
            assert not store.recover().unresolved
            assert bucket.files() in allowed, rule.fired
            assert not [name for name in bucket.state() if name.startswith("open/")]
            if not rule.fired:
                break
    assert n > 25


@on("azurite")
def test_a_lease_that_is_won_back_during_the_cleanup_is_deleted_too(bucket, proxy):
    def slow_cleanup(request):
        if request.method == "DELETE" and about(request, "claim-"):
            cleaning.append(request)
            return Delay(1.5)
        renews = request.method == "PUT" and about(request, "owner-0")
        return Answer(403) if cleaning and renews else None

    cleaning = []
    with bucket.open(proxy, lease=0.5) as store:
        proxy.rule = slow_cleanup
        with store.transaction() as tx:
            tx.write("file", b"new")
    assert any(about(request, "owner-1") for request in proxy.log)
    assert (bucket.files(), bucket.state("open")) == ({"file": b"new"}, [])
