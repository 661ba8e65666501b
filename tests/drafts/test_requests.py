"""In a bucket, a commit reads a draft's small files from copies that come many to an object."""

import base64
import json
import zlib

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay_backends.fsspec import _entry_cache
from tests.support.storages import CONDITIONAL, on

FILES = {f"d{n % 3}/f{n}": f"drafted {n}".encode() for n in range(60)}


def fill(bucket):
    with bucket.open() as store:
        store.draft("d").run(lambda tx: [tx.write(*file) for file in FILES.items()])


def copies(bucket):
    return [name for name in bucket.names() if "/cache/entries-" in name]


@on(*CONDITIONAL)
@pytest.mark.variants(slow=2)
def test_it_fetches_only_what_was_drafted_alone(bucket, proxy):
    fill(bucket)
    with bucket.open(proxy) as store:
        (draft := store.draft("d")).run(lambda tx: tx.write("d0/f0", "changed 0"))
        proxy.log.clear()
        draft.commit()
    fetched = [r for r in proxy.log if r.method == "GET" and "paths" in r.path.partition("?")[0]]
    assert len(fetched) == 1
    assert bucket.files() == FILES | {"d0/f0": b"changed 0"}
    assert not copies(bucket)


@on("minio")
def test_a_damaged_copy_is_passed_over(bucket):
    fill(bucket)
    [name] = copies(bucket)
    bucket.fill({name: bucket.read(name)[:-9]})
    with bucket.open() as store:
        store.draft("d").commit()
    assert bucket.files() == FILES


@on("minio")
def test_a_copy_does_not_hide_a_damaged_entry(bucket):
    fill(bucket)
    entry = next(name for name in bucket.names() if "/paths/" in name)
    bucket.fill({entry: bucket.read(entry)[:-1] + b"?"})
    with bucket.open() as store, pytest.raises(so.StorageError, match="damaged"):
        store.draft("d").commit()
    assert bucket.files() == {}


@on("minio")
def test_a_discarded_file_leaves_no_copy(bucket):
    fill(bucket)
    assert copies(bucket)
    with bucket.open() as store:
        store.draft("d").discard(["d0/f0"])
    assert not copies(bucket)


def draft_alone(bucket, ref, names):
    for name in names:
        with sync.transaction(ref, storage_options=bucket.options) as tx:
            tx.write(name, FILES[name])


@on("minio")
def test_files_that_a_process_drafts_one_by_one_are_copied_together(bucket, proxy):
    with bucket.open(proxy) as store:
        draft_alone(bucket, (draft := store.draft("d")).ref, names := list(FILES)[:17])
        proxy.log.clear()
        draft.commit()
    assert sum("/paths/" in request.path for request in proxy.log) == 1
    assert bucket.files() == {name: FILES[name] for name in names}


@on("minio")
def test_what_another_process_has_discarded_is_not_copied_afterwards(bucket, proxy, monkeypatch):
    monkeypatch.setattr(_entry_cache, "_WORTH_IT", 2)
    first, *others = list(FILES)[:5]
    with bucket.open(proxy) as store:  # Through the proxy it is a client of its own.
        draft_alone(bucket, (draft := store.draft("d")).ref, [first])
        draft.discard([first])
        draft_alone(bucket, draft.ref, others)
    [name] = copies(bucket)
    stored = json.loads(zlib.decompress(bucket.read(name).partition(b"\n")[2]))
    contents = [base64.b64decode(copy[1]).partition(b"\n")[2] for copy in stored.values()]
    assert contents == [FILES[name] for name in others]


def test_a_new_file_takes_few_requests_to_draft(bucket, proxy):
    """Four are for its two parents, and one looks for a store in the new one."""
    with bucket.open(proxy, lease=600) as store:
        (draft := store.draft("d")).run(lambda tx: tx.write("data/0/part", ""))
        proxy.log.clear()
        draft.run(lambda tx: tx.write("data/1/part", bytes(100_000)))
        assert len(proxy.log) == 18
