"""Where the server enforces a copy's conditions, a drafted file is published by one request."""

import os

import pytest

import saga_overlay as so
from tests.services.proxy import Answer, DropReply
from tests.support.rules import once, writes
from tests.support.storages import on

LARGE = os.urandom((1 << 20) + 1)
MEDIUM = {f"f{number}.csv": os.urandom(70_000) for number in range(8)}


def draft_of(store, files):
    (draft := store.draft("d")).run(lambda tx: [tx.write(*file) for file in files.items()])
    return draft


def commit(bucket, proxy, files, meanwhile=lambda: None, **options):
    """Returns the requests that were about a file or a blob."""
    with bucket.open(proxy) as store:
        draft = draft_of(store, files)
        meanwhile()
        proxy.log.clear()
        draft.commit(**options)
    return [r for r in proxy.log if "/blobs/" in r.path or r.path.endswith(tuple(files))]


def is_copy(request):
    return "x-amz-copy-source" in request.headers and "uploadId" not in request.target


def test_it_takes_one_request_and_leaves_nothing_of_the_blob(bucket, proxy):
    files = MEDIUM | {"large.html": LARGE}
    log = commit(bucket, proxy, files)
    # So few files are looked at one by one, and not by a listing.
    log = [r for r in log if r.method not in ("GET", "HEAD") or "/blobs/" in r.path]
    assert list(map(is_copy, log)) == [True] * len(files)
    assert (bucket.files(), bucket.leftovers()) == (files, [])
    found = bucket.s3("head_object", "large.html")
    assert found["ContentType"] == "text/html"
    assert [text.count("-") for text in found["Metadata"].values()] == [1]


@pytest.mark.parametrize(
    "late", [{}, {"CacheControl": "no-store"}, {"Tagging": "new=tag"}], ids=str
)
def test_a_replaced_file_keeps_what_it_has_at_the_commit(bucket, proxy, late):
    def put(**more):
        given = {"ContentType": "a/b", "Metadata": {"by": "me"}, "Tagging": "old=tag"}
        bucket.s3("put_object", "a", Body=b"old", **given | more)
        return attributes()

    def attributes():
        found, tags = bucket.s3("head_object", "a"), bucket.s3("get_object_tagging", "a")["TagSet"]
        return found["ContentType"], found.get("CacheControl"), found["Metadata"]["by"], tags

    before = [put()]
    log = commit(bucket, proxy, {"a": LARGE}, lambda: before.append(put(**late)))
    assert (bucket.files(), attributes()) == ({"a": LARGE}, before[-1])
    assert any(map(is_copy, log)) == (not late)


@on("seaweedfs", "minio")
@pytest.mark.parametrize("old", [{}, {"a": b"old"}], ids=["new", "replaced"])
@pytest.mark.variants(slow=4)
def test_an_outside_write_in_the_last_instant_survives(bucket, proxy, old):
    def publishes(request):
        return writes(request, "a") and (is_copy(request) or "?uploadId" in request.target)

    bucket.fill(old)
    proxy.rule = once(
        lambda request: publishes(request) and "partNumber" not in request.target,
        lambda: bucket.fill({"a": b"theirs"}),
    )
    with pytest.raises(so.ConflictError):
        commit(bucket, proxy, {"a": LARGE})
    assert bucket.files() == {"a": b"theirs"}


@pytest.mark.parametrize("fault", [Answer(501), DropReply()], ids=["forbidden", "reply lost"])
def test_a_copy_that_fails_is_made_good(bucket, proxy, fault):
    proxy.rule = once(lambda request: writes(request, "a") and is_copy(request), fault)
    commit(bucket, proxy, {"a": LARGE})
    assert proxy.rule.fired
    assert (bucket.files(), bucket.leftovers(), bucket.uploads()) == ({"a": LARGE}, [], [])


@pytest.mark.parametrize("when", ["before the commit", "in the last instant"])
def test_a_damaged_blob_is_not_copied(bucket, proxy, when):
    def damage():
        blobs = [name for name in bucket.names() if "/blobs/" in name]
        bucket.fill(dict.fromkeys(blobs, bytes(70_000)))

    if when == "in the last instant":
        proxy.rule = once(lambda request: writes(request, "f0.csv"), damage)
    with pytest.raises(so.StorageError, match="damaged"):
        commit(bucket, proxy, MEDIUM, (lambda: None) if proxy.rule else damage)
    assert bucket.files() == {}


def test_the_history_has_the_bit_that_the_file_had_at_the_commit(bucket):
    with bucket.open() as store:
        store.run(lambda tx: tx.write("a", "old"))
        draft = draft_of(store, {"a": b"new"})
        store.run(lambda tx: tx.write("a", "old", mode=0o755))
        assert "mode" not in store.diff(draft.commit(undoable=True).id)
