"""The GCS fake enforces its conditions, and the proxy's actions do what they say."""

import contextlib
import http.client
import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from tests.services.proxy import (
    After,
    Answer,
    Delay,
    DropReply,
    DropRequest,
    Proxy,
    Straggle,
    in_a_row,
)
from tests.services.run import running

pytest.importorskip("aiohttp")
pytest.importorskip("google_crc32c")

OBJECTS = "/storage/v1/b/saga/o"


@pytest.fixture(scope="module")
def port():
    with running(["gcs"], Path()) as services:
        yield json.loads(services)["gcs"]["port"]


@pytest.fixture
def proxy(port):
    with Proxy(port) as proxy:
        yield proxy


@pytest.fixture
def name():
    return f"{uuid.uuid4().hex}/é *?[#%2F+"


def connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30))


def call(port, method, target, body=None, **headers):
    with connect(port) as connection:
        connection.request(method, target, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.read()


def at(name):
    return f"{OBJECTS}/{quote(name, safe='')}"


def put(port, name, data=b"data", query="", **headers):
    target = f"/upload{OBJECTS}?uploadType=media&name={quote(name)}&{query}"
    return call(port, "POST", target, data, **headers)


def get(port, name, **headers):
    return call(port, "GET", f"/download{at(name)}?alt=media", **headers)


def test_one_of_many_creators_wins(port, name):
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: put(port, name, query="ifGenerationMatch=0"), range(8))
    assert sorted(status for status, _ in replies) == [200] + [412] * 7


def test_a_stale_generation_is_refused(port, name):
    old, new = (json.loads(put(port, name)[1])["generation"] for _ in range(2))
    assert put(port, name, query=f"ifGenerationMatch={old}")[0] == 412
    assert put(port, name, query="ifMetagenerationMatch=2")[0] == 412
    assert call(port, "GET", f"{at(name)}?generation={old}")[0] == 404
    assert call(port, "DELETE", f"{at(name)}?ifGenerationMatch={old}")[0] == 412
    assert call(port, "DELETE", f"{at(name)}?ifGenerationMatch={new}")[0] == 204
    assert put(port, name, query=f"ifGenerationMatch={new}")[0] == 412


def test_compose_checks_sources_and_destination(port, name):
    def compose(sources, query=""):
        body = json.dumps({"sourceObjects": sources})
        return call(port, "POST", f"{at(name)}/compose?{query}", body)[0]

    put(port, name, b"ab")
    assert compose([{"name": name, "generation": 1}]) == 404
    assert compose([{"name": name, "objectPreconditions": {"ifGenerationMatch": 1}}]) == 412
    assert compose([{"name": name}], "ifGenerationMatch=0") == 412
    assert compose([{"name": name}] * 33) == 400
    assert compose([{"name": name}] * 2) == 200
    assert get(port, name, Range="bytes=1-") == (206, b"bab")
    assert get(port, name, Range="bytes=4-")[0] == 416


def test_a_wrong_checksum_is_refused(port, name):
    assert put(port, name, **{"x-goog-hash": "crc32c=AAAAAA=="})[0] == 400
    assert get(port, name)[0] == 404


def test_listing_pages_through_objects_and_prefixes(port, name):
    for child in ("a", "b/1", "b/2"):
        put(port, name + child)
    target = f"{OBJECTS}?prefix={quote(name)}&delimiter=/&maxResults=1"
    first = json.loads(call(port, "GET", target)[1])
    second = json.loads(call(port, "GET", f"{target}&pageToken={first['nextPageToken']}")[1])
    assert [item["name"] for item in first["items"]] == [name + "a"]
    assert second == {"kind": "storage#objects", "prefixes": [name + "b/"]}


def test_the_proxy_relays_every_framing_on_one_connection(proxy):
    upload = f"/upload{OBJECTS}?uploadType=media&name=framing"
    with connect(proxy.port) as connection:
        for method, target, body, headers in [
            ("POST", upload, iter([b"ab", b"cd"]), {"Expect": "100-continue"}),
            ("HEAD", at("framing"), None, {}),
            ("GET", at("framing") + "?ifMetagenerationNotMatch=1", None, {}),
            ("DELETE", at("framing"), None, {}),
            ("GET", at("framing"), None, {}),
        ]:
            connection.request(method, target, body, headers)
            connection.getresponse().read()
    assert [request.status for request in proxy.log] == [200, 405, 304, 204, 404]
    assert in_a_row(proxy.log) == 5


@pytest.mark.parametrize(("action", "status"), [(DropRequest(), 404), (DropReply(), 200)])
def test_drops(port, proxy, name, action, status):
    proxy.rule = lambda request: action
    with pytest.raises(ConnectionError):
        put(proxy.port, name)
    assert get(port, name)[0] == status


@pytest.mark.parametrize("forward", [False, True])
def test_answer(port, proxy, name, forward):
    proxy.rule = lambda request: Answer(503, forward)
    status, body = put(proxy.port, name)
    assert status == 503 and b"<Code>SlowDown</Code>" in body
    assert get(port, name)[0] == (200 if forward else 404)


def test_a_straggler_lands_after_its_client_has_gone(port, proxy, name):
    proxy.rule = lambda request: Straggle(1)
    with pytest.raises(ConnectionError):
        put(proxy.port, name)
    assert get(port, name)[0] == 404
    while proxy.log[0].end is None:
        time.sleep(0.02)
    assert get(port, name)[0] == 200


def test_after_runs_between_the_effect_and_the_reply(port, proxy, name):
    seen = []
    proxy.rule = lambda request: After(lambda: seen.append(get(port, name)))
    assert put(proxy.port, name)[0] == 200
    assert seen == [(200, b"data")]


def test_latency_and_delay_add_up(proxy, name):
    proxy.latency, proxy.rule = 0.05, lambda request: Delay(0.05)
    get(proxy.port, name)
    assert proxy.log[0].end - proxy.log[0].start > 0.099


def test_down_and_up(proxy, name):
    with connect(proxy.port) as connection:
        connection.connect()
        proxy.down()
        with pytest.raises(ConnectionError):
            connection.request("GET", OBJECTS)
            connection.getresponse()
    with pytest.raises(ConnectionRefusedError):
        put(proxy.port, name)
    proxy.up()
    assert put(proxy.port, name)[0] == 200


def test_a_failing_rule_fails_the_test(port, name):
    with pytest.raises(ZeroDivisionError), Proxy(port) as proxy:
        proxy.rule = lambda request: 1 / 0
        with pytest.raises(ConnectionError):
            get(proxy.port, name)


def test_in_a_row_counts_overlapping_requests_once():
    spans = [(0, 9), (1, 2), (1, 3), (4, 5), (6, None)]
    assert in_a_row([SimpleNamespace(start=start, end=end) for start, end in spans]) == 3
