"""A ranged read fetches its range, and a change to the file is noticed all the same."""

import contextlib
import io
import random

import pytest

import saga_overlay as so
from saga_overlay.fsspec import SagaFileSystem
from saga_overlay_backends.local import _entries
from tests.support.storages import CONDITIONAL, on

MIB = 1 << 20
LARGE = random.Random(0).randbytes(4 * MIB)
CHANGED = LARGE[:-1] + b"?"


def received(proxy):
    return sum(request.received for request in proxy.log)


@pytest.mark.variants(slow=2)
@on(*CONDITIONAL)
@pytest.mark.parametrize("over", ["transaction", "store", "draft", "drafted"])
def test_one_column_of_a_parquet_file_is_all_that_is_fetched(bucket, proxy, over):
    import pyarrow as pa
    import pyarrow.parquet as pq

    chance = random.Random(0)
    table = pa.table({f"c{n}": [chance.randbytes(1024) for _ in range(256)] for n in range(32)})
    pq.write_table(table, file := io.BytesIO())
    with bucket.open(proxy) as store, contextlib.ExitStack() as stack:
        target = store.draft("d") if "draft" in over else store
        SagaFileSystem(target if over == "drafted" else store).pipe_file("t", file.getvalue())
    with bucket.open(proxy) as store, contextlib.ExitStack() as stack:
        target = store.draft("d") if "draft" in over else store
        proxy.log.clear()
        if over != "store":
            (target := stack.enter_context(target.transaction())).write("result", b"")
        found = pq.read_table("t", columns=["c9"], filesystem=SagaFileSystem(target))
    assert found == table.select(["c9"])
    assert file.tell() > 8 * MIB and received(proxy) < 0.75 * MIB


@pytest.mark.variants(slow=1)
@on(*CONDITIONAL)
def test_small_reads_in_a_row_take_few_requests(bucket, proxy):
    bucket.fill({"a": LARGE})
    with bucket.open(proxy) as store:
        proxy.log.clear()
        with SagaFileSystem(store).open("a") as file:
            assert b"".join(iter(lambda: file.read(1000), b"")) == LARGE
    assert sum(request.path.endswith("/a") for request in proxy.log) <= 7


@pytest.mark.variants(slow=1)
@on(*CONDITIONAL)
def test_an_open_file_never_gives_two_versions(bucket):
    bucket.fill({"a": LARGE})
    with SagaFileSystem(bucket.target).open("a") as file:
        assert file.read(10) == LARGE[:10]
        bucket.fill({"a": CHANGED})
        file.seek(-1, io.SEEK_END)
        with pytest.raises(so.ConflictError):
            file.read()


@pytest.mark.variants(quick=None, slow=2)
@pytest.mark.parametrize("then", ["commit", "read", "overwrite", "move", "resume", "draft"])
def test_a_change_outside_the_range_is_a_conflict(place, then):
    place.fill({"a": LARGE})
    with place.open() as store, pytest.raises(so.ConflictError):
        with (store.draft("d") if then == "draft" else store).transaction() as tx:
            fs = SagaFileSystem(tx)
            fs.pipe_file("result", fs.cat_file("a", MIB, MIB + 10))
            if then == "resume":
                tx.detach(ttl=60)
            place.fill({"a": CHANGED})
            if then == "read":
                fs.cat_file("a", 0, 10)
                pytest.fail("it has read two versions")
            elif then == "overwrite":
                fs.touch("a")
            elif then == "move":
                fs.mv("a", "b")
        if then == "resume":
            with store.resume(tx.id):
                pass
    assert place.files() == {"a": CHANGED}


@pytest.mark.variants(quick=None, slow=1)
@pytest.mark.parametrize("then", ["overwrite", "append", "move", "delete", "read"])
@pytest.mark.parametrize("over", ["store", "draft"])
def test_its_own_change_after_a_ranged_read_is_no_conflict(place, over, then):
    place.fill({"a": LARGE})
    with place.open() as store:
        with (target := store.draft("d") if over == "draft" else store).transaction() as tx:
            assert SagaFileSystem(tx).cat_file("a", 5, 10) == LARGE[5:10]
            call, files = {
                "overwrite": (lambda: tx.write("a", b"new"), {"a": b"new"}),
                "append": (lambda: tx.append("a", b"+"), {"a": LARGE + b"+"}),
                "move": (lambda: tx.move("a", "b"), {"b": LARGE}),
                "delete": (lambda: tx.delete("a"), {}),
                "read": (lambda: tx.read("a"), {"a": LARGE}),
            }[then]
            call()
            tx.publish()
        if over == "draft":
            target.commit()
    assert place.files() == files


def test_a_file_on_disk_is_hashed_once_in_a_transaction_and_never_outside(disk, monkeypatch):
    disk.fill({"a": LARGE})
    hashed, hash_file = [], _entries.hash_file
    monkeypatch.setattr(_entries, "is_racy", lambda *_: False)
    monkeypatch.setattr(_entries, "hash_file", lambda *a: hashed.append(1) or hash_file(*a))
    fs = SagaFileSystem(disk.root)
    assert (fs.cat_file("a", 1, 3), hashed) == (LARGE[1:3], [])
    with fs.transaction:
        assert [fs.cat_file("a", n, n + 1)[0] for n in range(9)] == list(LARGE[:9])
    assert hashed == [1]
