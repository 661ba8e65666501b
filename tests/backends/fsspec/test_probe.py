import json
import logging

import pytest

import saga_overlay as so
from saga_overlay_backends.fsspec import _backend, _probe
from tests.services.proxy import Answer, DropReply
from tests.support.processes import cli, cli_json
from tests.support.rules import about, once
from tests.support.storages import Bucket, on

ALL = {"atomic_write", "conditional_write", "conditional_delete", "native_append", "durable"}
EXPECTED = {
    "seaweedfs": ALL,
    "azurite": ALL,
    "gcs": ALL,
    "minio": ALL - {"conditional_delete"},
    "rclone": {"atomic_write", "durable"},
    "sftp": {"atomic_write", "directories"},
}


@pytest.mark.variants(slow=1)
@on(*EXPECTED)
def test_doctor_reports_what_the_server_does(bucket):
    answer = cli_json("doctor", bucket.url, *bucket.flags())
    assert {name for name, has in answer["capabilities"].items() if has} == EXPECTED[bucket.name]
    assert bool(answer["notes"]) == (bucket.name not in ("azurite", "gcs"))
    assert bucket.leftovers() == []
    assert sum(name.startswith("probes/") for name in bucket.state()) == 1


@on("rclone")
def test_a_server_that_ignores_conditions(bucket, caplog, monkeypatch):
    monkeypatch.setattr(_backend, "_warned", set())
    bucket.fill({"a": b"old"})
    with pytest.raises(so.UnsupportedError, match="lacks conditional_write"):
        bucket.open(require="conditional_write").__enter__()
    with bucket.open() as store:
        with store.transaction() as tx:
            tx.append("a", b"er")
        with pytest.raises(so.ConflictError), store.transaction() as tx:
            tx.write("a", tx.read("a") + b"!")
            bucket.fill({"a": b"theirs"})
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "has no conditional writes" in warning.getMessage()
    assert bucket.files() == {"a": b"theirs"}
    done = cli("doctor", bucket.url, *bucket.flags())
    assert "ignored the condition" in done.stdout
    assert done.stderr.count("warning:") == 1


def test_the_result_is_kept_in_the_process_and_in_the_store(bucket, proxy, monkeypatch):
    def requests(*, forget):
        if forget:
            memory.clear()
        proxy.log.clear()
        with bucket.open(proxy) as store:
            assert store.capabilities.conditional_write
        return len(proxy.log)

    with bucket.open(proxy) as store:
        memory = store._inner._backend._remote.driver.memory
    assert (requests(forget=False), requests(forget=True)) == (0, 1)
    [name] = bucket.state()
    bucket.fill({f".saga/{name}": b"{"})
    assert requests(forget=True) > 10
    monkeypatch.setattr(_probe, "_GOOD_FOR", 0)
    assert requests(forget=False) > 10


@on("rclone")
def test_a_result_that_was_copied_from_another_server_is_not_believed(bucket):
    good = Bucket("seaweedfs")
    cli("doctor", good.url, *good.flags(), check=True)
    [name] = good.state()
    assert json.loads(good.read(f".saga/{name}"))["features"]["swaps"]
    bucket.fill({f".saga/{name}": good.read(f".saga/{name}")})
    with bucket.open() as store:
        assert not store.capabilities.conditional_write


def test_conditions_that_are_refused_are_not_sent(bucket, proxy):
    def no_conditions(request):
        conditional = {"if-match", "if-none-match"} & set(request.headers)
        return Answer(501) if conditional else None

    proxy.rule = no_conditions
    with bucket.open(proxy) as store, store.transaction() as tx:
        assert not (store.capabilities.conditional_write or store.capabilities.conditional_delete)
        tx.write("a", b"x")
    assert (bucket.files(), bucket.state("probes")) == ({"a": b"x"}, [])


def test_a_failure_during_the_probe_is_not_taken_for_an_answer(bucket, proxy):
    proxy.rule = lambda request: Answer(403) if "if-match" in request.headers else None
    with pytest.raises(so.StorageError, match="403"):
        bucket.open(proxy).__enter__()
    assert bucket.state() == []


@pytest.mark.parametrize("nth", [0, 1])
def test_a_lost_reply_does_not_spoil_the_result(bucket, proxy, nth):
    proxy.rule = once(
        lambda r: r.method == "DELETE" and "if-match" in r.headers, DropReply(), nth=nth
    )
    with bucket.open(proxy) as store:
        assert store.capabilities.conditional_delete
    assert proxy.rule.fired


def test_reading_needs_no_write(bucket, proxy):
    bucket.fill({"a": b"x"})
    with bucket.open(proxy, read_only=True) as store:
        assert (store.read("a"), store.list(), store.pending()) == (b"x", ["a"], [])
    assert {request.method for request in proxy.log} == {"GET"}
    assert not any(about(request, "probes") for request in proxy.log)
