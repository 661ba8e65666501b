"""Requests that are not made, and caches that never give a wrong answer."""

import asyncio
import gc
import os
import stat
from datetime import timedelta

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._history import captures, history
from saga_overlay._history.history import History
from saga_overlay_backends.fsspec import _claim_cache
from saga_overlay_backends.fsspec._drivers import s3
from tests.support.storages import CONDITIONAL, on
from tests.support.trees import fill

FILES = {f"d{n % 3}/f{n}": b"content %d" % n for n in range(12)}
TOOL = "d0/f0"


@pytest.fixture
def site(bucket, proxy, tmp_path, monkeypatch):
    """A source that has been pushed."""
    monkeypatch.setattr(s3, "_TICK", timedelta(seconds=-2))  # Nothing else writes meanwhile.
    return Site(bucket, proxy, tmp_path)


class Site:
    def __init__(self, bucket, proxy, folder):
        self.bucket, self.proxy, self.options = bucket, proxy, bucket.through(proxy)
        self.source, self.copy = folder / "source", folder / "copy"
        self.source.mkdir()
        fill(self.source, FILES)
        (self.source / TOOL).chmod(0o755)
        self.push()

    def push(self, call=sync.apply_overlay):
        self.proxy.log.clear()
        done = call(
            self.source, self.bucket.url, into="s", prune=True, storage_options=self.options
        )
        return [change.path.removeprefix("s/") for change in done.changes]

    def plan(self):
        return self.push(sync.plan_overlay)

    def pull(self):
        self.proxy.log.clear()
        done = sync.apply_overlay(
            f"{self.bucket.url}/s", self.copy, into="in", prune=True, source_options=self.options
        )
        assert done.digest == sync.overlay_digest(self.copy / "in")
        return [change.path.removeprefix("in/") for change in done.changes]

    def touched(self):
        """The files that any request was about."""
        return {name for name in FILES for r in self.proxy.log if r.path.endswith(f"/s/{name}")}

    def executables(self):
        return [name for name in FILES if (self.copy / "in" / name).stat().st_mode & stat.S_IXUSR]


@pytest.mark.variants(slow=1)
@on(*CONDITIONAL)
def test_only_what_has_changed_travels_and_bits_survive_the_trip(site):
    assert (len(site.pull()), site.executables()) == (len(FILES), [TOOL])
    for call in (site.push, site.plan, site.pull):
        assert (call(), site.touched()) == ([], set())
        assert len(site.proxy.log) <= 20
    fill(site.source, {"d1/f1": b"changed"})
    (site.source / TOOL).chmod(0o644)
    (site.source / "d2/f2").chmod(0o755)
    changed = [TOOL, "d1/f1", "d2/f2"]
    assert (sorted(site.push()), site.touched()) == (changed, {*changed})
    assert sorted(site.pull()) == changed
    assert site.touched() <= {*changed}
    assert site.executables() == ["d2/f2"]


@pytest.mark.variants(slow=2)
@on("minio", "azurite")
@pytest.mark.parametrize("index", ["intact", "gone", "damaged"])
def test_an_outside_change_is_seen_whatever_became_of_the_index(site, bucket, index):
    site.pull()
    bucket.fill({"s/d1/f1": b"CONTENT 1"})
    key = bucket.key("cache/digests-*")
    if index == "gone":
        bucket.remove(key)
    elif index == "damaged":
        bucket.fill({key: bucket.read(key)[:-5]})
    assert site.plan() == site.pull() == ["d1/f1"]
    assert site.push() == ["d1/f1"]
    assert (site.plan(), site.touched() <= {"d1/f1"}) == ([], True)


@on("minio")
def test_a_local_file_stands_in_only_if_it_is_the_same(site):
    site.pull()
    fill(site.copy, {"in/d1/f1": b"CONTENT 1"})
    assert (site.pull(), site.touched()) == (["d1/f1"], {"d1/f1"})
    assert (site.copy / "in/d1/f1").read_bytes() == FILES["d1/f1"]


@on("minio")
def test_a_bit_that_changes_under_the_same_etag_is_seen(site, bucket):
    site.pull()
    with bucket.open() as store:
        for _ in range(2):  # Most likely one falls within a second.
            fill(site.source, {"d1/f1": (data := os.urandom(4))})
            site.push()
            site.push()
            store.run(lambda tx: tx.write("s/d1/f1", data, mode=0o755))
            assert site.plan() == ["d1/f1"]


@on("minio")
def test_an_object_of_another_tool_takes_no_bit_away_and_gets_its_own(site, bucket):
    site.pull()
    bucket.fill({f"s/{TOOL}": b"theirs"})
    assert (site.pull(), site.executables()) == ([TOOL], [TOOL])
    fill(site.source, {TOOL: b"theirs"})
    assert (site.push(), site.push()) == ([TOOL], [])


@on("minio", "gcs")
def test_a_second_snapshot_fetches_what_has_changed(site, bucket, proxy, monkeypatch):
    monkeypatch.setattr("saga_overlay_backends.fsspec._reads._CACHE_BYTES", 0)
    with bucket.open(proxy, read_only=True) as store:
        first = store.snapshot("s")
        bucket.fill({"s/d1/f1": b"changed"})
        proxy.log.clear()
        assert store.snapshot("s") == {**first, "s/d1/f1": b"changed"}
    assert site.touched() == {"d1/f1"}


@on(*CONDITIONAL)
def test_an_agent_lists_one_level(bucket, proxy):
    from saga_overlay.deepagents import SagaBackend

    top = [f"f{n}" for n in range(9)]
    bucket.fill(dict.fromkeys([*top, "gone/x", *(f"deep/{n}" for n in range(60))], b"x"))
    bucket.remove("gone/x")
    backend = SagaBackend(bucket.url, storage_options=bucket.through(proxy))
    try:
        backend.ls("/deep")
        whole, _ = max(request.received for request in proxy.log), proxy.log.clear()
        found = backend.ls("/").entries
    finally:
        backend.close()
    assert [entry["path"] for entry in found] == ["/deep/", *(f"/{name}" for name in top)]
    assert max(request.received for request in proxy.log) < whole / 3


def cost(proxy, work):
    """In a process that has not seen the store's transactions yet."""
    _claim_cache._claim_caches.clear()
    proxy.log.clear()
    work()
    return len(proxy.log)


@on("minio")
@pytest.mark.asyncio
async def test_tasks_do_not_fetch_each_others_claims(bucket, proxy):
    async with so.open_store(bucket.url, storage_options=bucket.through(proxy)) as store:
        await asyncio.gather(*(store.run(lambda tx, n=n: tx.write(f"f{n}", "")) for n in range(16)))
    assert not [r for r in proxy.log if r.method == "GET" and "/.saga/open/" in r.path]


@on("minio")
def test_detached_transactions_cost_others_little_and_still_hold_their_files(bucket, proxy):
    def costs():
        calls = [lambda: store.run(lambda tx: tx.write("a", "x")), store.recover, store.gc]
        return [cost(proxy, call) for call in calls]

    def detach(name, ttl):
        with store.transaction() as tx:
            tx.write(name, "x")
            return tx.detach(ttl=ttl)

    with bucket.open(proxy) as store:
        costs()
        alone, ids = costs(), [detach(f"review/{n}", 600) for n in range(15)]
        assert max(now - was for now, was in zip(costs(), alone, strict=True)) <= 9
        for damage in (None, b"damaged"):
            bucket.fill({bucket.key("open/cache-*"): damage} if damage else {})
            _claim_cache._claim_caches.clear()
            with pytest.raises(so.ConflictError, match=ids[3]):
                store.run(lambda tx: tx.write("review/3", "y"), retries=0, wait_timeout=0)
        expired = detach("late", 0.01)
        assert store.recover().rolled_back == (expired,)


@on("minio")
def test_a_trim_reads_each_entry_once(bucket, proxy, monkeypatch):
    monkeypatch.setattr(history, "_APPLIES_KEPT_FOR", 0)
    with bucket.open(proxy) as store:
        for n in range(14):
            store.run(lambda tx: tx.write("a", "x"), undoable=True, label=str(n))
        trim = History(store._inner._backend).trim
        assert cost(proxy, lambda: trim("")) > 14
        assert cost(proxy, lambda: trim("")) == 3
        assert len(store.history()) == 14


@on("gcs")
def test_snapshots_of_a_changing_tree_keep_few_temporary_files(bucket, monkeypatch):
    def spills():
        return sum(isinstance(found, captures._Spill) for found in gc.get_objects())

    monkeypatch.setattr(captures, "_IN_MEMORY", 0)
    bucket.fill(files := dict(FILES))
    with bucket.open() as store:
        for name in FILES:
            bucket.fill({name: b"changed"})
            files[name] = b"changed"
            assert store.snapshot() == files
        gc.collect()
        assert spills() <= 4
    gc.collect()
    assert spills() == 0
