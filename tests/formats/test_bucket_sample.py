"""``2/bucket.json``, in Base64: memos of format 2, hidden backups, and each kind of cache."""

import base64
import json
from pathlib import Path

from saga_overlay_backends.fsspec._cache import Cache
from tests.support.storages import on

SAMPLE = json.loads((Path(__file__).with_name("2") / "bucket.json").read_text())


@on("minio")
def test_it_opens(bucket, proxy):
    bucket.fill({name: base64.b64decode(text) for name, text in SAMPLE["files"].items()})
    with bucket.open(proxy) as store:
        backend = store._inner._backend
        assert len(backend.inspect([f"s/{n}" for n in "abcdefgh"], digest=True)) == 8
        assert store.stat("s/b").size == 1
        assert not [r for r in proxy.log if r.method == "GET" and r.path.endswith("/s/c")]
        assert list(json.loads(backend.retention.load_summary()).values()) == [False]
        claims = Cache(backend._remote, ".saga/open/cache")
        assert len(json.loads(claims.load(claims.keys()))) == 2

        assert store.recover().rolled_back == (SAMPLE["ids"]["detached"],)
        store.undo(SAMPLE["ids"]["history"])
    assert bucket.files() == {"tagged": b"old", "s/a": b"a", "s/b": b"b", "s/c": b"c"}
    assert bucket.s3("get_object_tagging", "tagged")["TagSet"] == [
        {"Key": "class", "Value": "secret"}
    ]


@on("minio")
def test_a_draft_is_committed_from_the_copies_of_its_entries(bucket, proxy):
    sample = json.loads((Path(__file__).with_name("2") / "bucket_draft.json").read_text())
    bucket.fill({name: base64.b64decode(text) for name, text in sample["files"].items()})
    with bucket.open(proxy) as store:
        store.draft("d", create=False).commit()
    assert not [r for r in proxy.log if "/paths/" in r.path.partition("?")[0]]
    assert bucket.files() == {name: name.encode() for name in "abcdefgh"}


def test_a_drafts_blobs_are_copied_unread_by_the_notes_of_how_they_were_written(bucket, proxy):
    sample = json.loads((Path(__file__).with_name("2") / "bucket_blobs.json").read_text())
    bucket.fill({name: base64.b64decode(text) for name, text in sample["files"].items()})
    with bucket.open(proxy) as store:
        store.draft("d", create=False).commit()
    assert not [r for r in proxy.log if "/blobs/" in r.path]
    assert bucket.files() == {name: name.encode() for name in "abcdefgh"}
