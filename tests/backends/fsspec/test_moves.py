"""In a bucket a large file moves by a copy on the server."""

import os

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.storages import CONDITIONAL, on

BIG, OTHER = os.urandom(3 << 20), os.urandom(6 << 20)


def trade(tx):
    for source, target in [("a", "t"), ("d/b", "a"), ("t", "d/b")]:
        tx.move(source, target)


@on("seaweedfs")
def test_no_content_passes_through_the_client(bucket, proxy):
    bucket.fill({"a": BIG, "d/b": OTHER})
    with sync.open_store(bucket.url, storage_options=bucket.through(proxy)) as store:
        proxy.log.clear()
        with store.transaction(undoable=True) as tx:
            trade(tx)
            tx.move("d", "e")
        assert bucket.files() == {"a": OTHER, "e/b": BIG}
        store.undo(tx.id)
    assert bucket.files() == {"a": BIG, "d/b": OTHER}
    assert sum(request.sent + request.received for request in proxy.log) < 500_000


@on(*CONDITIONAL)
@pytest.mark.parametrize("detach", [False, True], ids=["live", "by-another"])
@pytest.mark.variants(slow=4)
def test_it_rolls_back(bucket, detach):
    bucket.fill({"a": BIG, "d/b": OTHER})
    with sync.open_store(bucket.url, storage_options=bucket.options) as store:
        with store.transaction() as tx:
            trade(tx)
            tx.publish()
            assert bucket.files() == {"a": OTHER, "d/b": BIG}
            assert store.snapshot() == {"a": BIG, "d/b": OTHER}
            tx.detach(ttl=60) if detach else tx.rollback()
        if detach:
            with store.resume(tx.id) as tx:
                tx.rollback()
    assert bucket.files() == {"a": BIG, "d/b": OTHER}


@on("seaweedfs")
def test_an_outside_write_over_the_moved_file_survives(bucket):
    bucket.fill({"a": BIG})
    with pytest.raises(so.RollbackError):
        with sync.transaction(bucket.url, storage_options=bucket.options) as tx:
            tx.move("a", "b")
            tx.publish()
            bucket.fill({"b": BIG[::-1]})
    assert bucket.files() == {"a": BIG, "b": BIG[::-1]}
