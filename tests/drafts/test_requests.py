"""In a bucket, a commit reads a draft's small files from copies that come many to an object."""

import pytest

import saga_overlay as so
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
