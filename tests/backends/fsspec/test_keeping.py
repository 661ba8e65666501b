"""Whatever an object has besides its content survives each change, or the change is refused."""

import json
import random
import re
import secrets
from contextlib import nullcontext
from hashlib import md5
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.services.dialects import EVERYONE, Acls, EqualParts, Hierarchy, kms_only, query
from tests.services.proxy import AddHeaders, Answer, Reply
from tests.support.rules import writes
from tests.support.storages import Bucket, on, service

MIB = 1 << 20
BIG = random.Random(0).randbytes(6 * MIB)
NAMES = ["replace", "append", "move", "delete"]
sizes = pytest.mark.parametrize("old", [b"old", BIG], ids=["small", "large"])
pytestmark = pytest.mark.slow


def change(tx):
    tx.write("replace", b"new")
    tx.append("append", b"more")
    tx.move("move", "moved")
    tx.delete("delete")


def check_each_change(bucket, store, describe, guards):
    """``guards`` picks from a description what the backups must have too."""
    original, files = describe("replace"), bucket.files()
    with store.transaction() as tx:
        change(tx)
        tx.publish()
        assert [describe(name) for name in ("replace", "append", "moved")] == [original] * 3
        backups = [n for n in bucket.state("data") if ".pack-" in n or ".backup-" in n]
        assert {guards(describe(f".saga/{name}")) for name in backups} == {guards(original)}
        tx.rollback()
    assert [describe(name) for name in NAMES] == [original] * 4
    with store.transaction(undoable=True) as tx:
        change(tx)
    store.undo(tx.id)
    assert ([describe(name) for name in NAMES], bucket.files()) == ([original] * 4, files)


@pytest.mark.variants(slow=1)
@on("seaweedfs", "minio")
@sizes
def test_tags_and_headers_on_s3(bucket, old):
    headers = {"CacheControl": "no-cache", "ContentLanguage": "fr", "Expires": "2031-01-01"}

    def describe(name):
        head = bucket.s3("head_object", name)["ResponseMetadata"]["HTTPHeaders"]
        tags = bucket.s3("get_object_tagging", name)["TagSet"]
        kept = [head.get(name) for name in ("cache-control", "content-language", "expires")]
        return frozenset((tag["Key"], tag["Value"]) for tag in tags), kept

    for name in NAMES:
        bucket.s3("put_object", name, Body=old, Tagging="class=top%20secret&a=b%2Bc", **headers)
    assert describe("move")[0] == {("class", "top secret"), ("a", "b+c")}
    with bucket.open() as store:
        check_each_change(bucket, store, describe, lambda found: found[0])


@on("minio")
def test_any_text_in_a_header_is_sent_again(bucket, proxy):
    odd = {"expires": "never", "x-amz-website-redirect-location": "/elsewhere"}
    bucket.fill({"a": b"old"})
    with bucket.open(proxy) as store:
        proxy.rule = lambda r: AddHeaders(odd) if r.method == "GET" and not query(r) else None
        store.run(lambda tx: tx.write("a", b"new"))
    [sent] = [request.headers for request in proxy.log if writes(request, "a")]
    assert odd.items() <= sent.items()


@pytest.mark.variants(slow=1)
@on("minio")
@sizes
@pytest.mark.parametrize("public", [True, False], ids=["public", "private"])
def test_acls_on_s3(bucket, proxy, old, public):
    """The client's own default is the other way round."""

    def describe(name):
        return sorted(acls.grants[f"/{bucket.path}/{name}"].items())

    proxy.rule = acls = Acls()
    grants = {"FULL_CONTROL": 'id="owner", id="friend"', "READ": EVERYONE} if public else {}
    bucket.fill(dict.fromkeys(NAMES, old))
    acls.grants.update({f"/{bucket.path}/{name}": grants for name in NAMES})
    default = {"s3_additional_kwargs": {"ACL": "private" if public else "public-read"}}
    with sync.open_store(bucket.url, storage_options=bucket.through(proxy) | default) as store:
        check_each_change(bucket, store, describe, str)


@on("minio")
def test_nothing_is_asked_where_there_is_nothing_to_keep(bucket, proxy):
    bucket.fill(dict.fromkeys(NAMES, b"old"))
    with bucket.open(proxy) as store:
        proxy.log.clear()
        store.run(change)
    assert not [r for r in proxy.log if query(r).keys() & {"acl", "tagging"}]


@on("azurite")
@sizes
def test_tags_and_tier_on_azure(bucket, old):
    from azure.storage.blob import StandardBlobTier

    def describe(name):
        with bucket.blob(name) as blob:
            return str(blob.get_blob_tags()), blob.get_blob_properties().blob_tier

    for name in NAMES:
        with bucket.blob(name) as blob:
            blob.upload_blob(
                old, tags={"class": "secret"}, standard_blob_tier=StandardBlobTier.COOL
            )
    assert describe("move") == ("{'class': 'secret'}", "Cool")
    with bucket.open() as store:
        check_each_change(bucket, store, describe, lambda found: found[0])


@on("azurite")
@sizes
def test_an_encryption_scope_on_azure(bucket, proxy, old):
    scope = {"x-ms-encryption-scope": "own"}
    bucket.fill({"a": old})
    with bucket.open(proxy) as store, store.transaction() as tx:
        proxy.rule = lambda r: AddHeaders(scope) if r.method in ("GET", "HEAD") else None
        tx.write("a", old + b"!")
        tx.publish()
        tx.rollback()
    sent = [r for r in proxy.log if r.method == "PUT" and re.search("/a$|pack-|backup-", r.path)]
    assert len(sent) >= 3
    assert all(scope.items() <= request.headers.items() for request in sent)


def gcs(path, body=None, method="POST"):
    url = service("gcs")["options"]["endpoint_url"] + path
    with build_opener(ProxyHandler({})).open(Request(url, body, method=method)) as reply:
        return json.load(reply)


def gcs_bucket(**settings):
    name = secrets.token_hex(6)
    gcs("/storage/v1/b?project=saga", json.dumps({"name": name, **settings}).encode())
    return Bucket("gcs", name)


def resource(bucket, name):
    top, key = f"{bucket.path}/{name}".split("/", 1)
    return f"/storage/v1/b/{top}/o/{quote(key, safe='')}"


@sizes
@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_acl_class_and_key_on_gcs(old):
    """New objects in this bucket are public, and in the coldest class."""
    public = [{"entity": "allUsers", "role": "READER"}]
    bucket = gcs_bucket(storageClass="ARCHIVE", defaultObjectAcl=public)
    own = {"acl": [{"entity": "user-ann", "role": "OWNER"}], "storageClass": "NEARLINE"}
    own |= {"customTime": "2031-01-01T00:00:00Z"}

    def describe(name):
        found = gcs(resource(bucket, name) + "?projection=full", method="GET")
        assert found["storageClass"] == "STANDARD" or not name.startswith(".saga/")
        return [str(found.get(field)) for field in ("kmsKeyName", *own)]

    bucket.fill({"seed": old})
    for name in NAMES:
        target = resource(bucket, name).removeprefix("/storage/v1")
        path = (
            f"{resource(bucket, 'seed')}/rewriteTo{target}?destinationKmsKeyName=k&rewriteToken=1"
        )
        gcs(path, json.dumps(own).encode())
    assert describe("move") == ["k/cryptoKeyVersions/1", *map(str, own.values())]
    with bucket.open() as store:
        check_each_change(bucket, store, describe, lambda found: tuple(found[:2]))
        store.run(lambda tx: tx.write("fresh", BIG * 2))
    assert describe("fresh")[1:3] == [str(public), "ARCHIVE"]


def test_cold_files_under_autoclass():
    bucket = gcs_bucket(autoclass={"enabled": True})
    bucket.fill(dict.fromkeys(NAMES, BIG))
    for ending in ("rollback", "commit"):
        for name in NAMES:
            gcs(resource(bucket, name) + "/cool")
        with bucket.open() as store, store.transaction() as tx:
            change(tx)
            tx.publish()
            if ending == "rollback":
                tx.rollback()
    assert bucket.files() == {"replace": b"new", "append": BIG + b"more", "moved": BIG}


@on("gcs")
def test_each_byte_is_composed_only_a_few_times(bucket, monkeypatch):
    from saga_overlay_backends.fsspec._drivers.gcs import GCS

    def compose(self, key, *more, real=GCS.compose):
        version = real(self, key, *more)
        composed.append(self.head(key).size)
        return version

    data, composed = BIG[: 400 * 100], []
    with bucket.open() as store:
        for name, value in [("part", 100), ("whole", 100), ("compose", compose)]:
            monkeypatch.setattr(GCS, name, value)
        store.run(lambda tx: tx.write("a", data))
    assert bucket.read("a") == data
    assert sum(composed) <= 3 * len(data)


@on("minio")
@pytest.mark.parametrize(
    ("size", "tail"), [(64 * MIB + 1, 5), (6 * MIB, 7 * MIB), (17 * MIB, 9 * MIB)]
)
@pytest.mark.variants(slow=1)
def test_parts_are_equal_as_r2_wants_them(bucket, proxy, size, tail):
    old, more = (BIG * 11)[:size], (BIG * 2)[1 : tail + 1]
    bucket.s3("put_object", "a", Body=old)
    with bucket.open(proxy) as store:
        proxy.rule = r2 = EqualParts(bucket)
        store.run(lambda tx: tx.append("a", more), retries=0)
    assert r2.completed
    assert bucket.read("a") == old + more
    assert sum(request.sent + request.received for request in proxy.log) < tail + MIB


def test_an_old_way_of_encrypting_is_not_sent_over_the_buckets_own(bucket, proxy):
    bucket.s3("put_object", "a", Body=b"old", ServerSideEncryption="AES256")
    proxy.rule = kms_only
    with bucket.open(proxy) as store:
        store.run(lambda tx: tx.write("a", b"new"))
    assert bucket.files() == {"a": b"new"}


@on("minio")
def test_records_keep_their_condition_where_only_large_uploads_ignore_it(bucket, proxy):
    def rule(request):
        if request.method == "POST" and "if-none-match" in request.headers:
            return Reply(
                "<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>"
            )
        return None

    proxy.rule = rule
    with bucket.open(proxy) as store:
        assert not store.capabilities.conditional_write
        store.run(lambda tx: tx.write("a", b"new"))
    records = [r for r in proxy.log if r.method == "PUT" and re.search("record-|round-", r.path)]
    assert [request.headers.get("if-none-match") for request in records] == ["*", "*"]


@on("minio")
@pytest.mark.parametrize("restored", [False, True])
def test_an_archived_object_is_refused_with_the_cause(bucket, proxy, restored):
    def rule(request):
        if not request.path.endswith("/a"):
            return None
        if request.method == "GET" and not restored:
            return Answer(403, code="InvalidObjectState")
        return AddHeaders({"x-amz-storage-class": "GLACIER"})

    bucket.fill({"a": b"old"})
    proxy.rule = rule
    with bucket.open(proxy) as store, pytest.raises(so.SagaError, match="another storage class"):
        store.run(lambda tx: tx.delete("a"))
    assert (bucket.files(), bucket.leftovers()) == ({"a": b"old"}, [])


@on("azurite")
@pytest.mark.parametrize("verb", ["append", "write", "delete"])
def test_an_append_blob_is_refused_before_anything_changes(bucket, verb):
    with bucket.blob("a") as blob:
        blob.upload_blob(b"old", blob_type="AppendBlob")
        with bucket.open() as store, pytest.raises(so.UnsupportedError, match="AppendBlob"):
            store.run(lambda tx: getattr(tx, verb)("a", *[b"new"] * (verb != "delete")))
        assert blob.get_blob_properties().blob_type == "AppendBlob"
    assert bucket.files() == {"a": b"old"}


@on("azurite")
def test_a_legal_hold_is_not_tried_again(bucket, proxy):
    bucket.fill({"a": b"old"})
    with bucket.open(proxy) as store, pytest.raises(so.StorageError, match="LegalHold"):
        held = Answer(409, code="BlobImmutableDueToLegalHold")
        proxy.rule = lambda request: held if writes(request, "a") else None
        store.run(lambda tx: tx.write("a", b"new"))
    assert sum(writes(request, "a") for request in proxy.log) == 1


@on("azurite")
def test_a_rollback_removes_the_directories_of_a_hierarchical_namespace(bucket, proxy):
    bucket.fill({"x": b"old"})
    proxy.rule = azure = Hierarchy(bucket)
    with bucket.open(proxy) as store, store.transaction() as tx:
        tx.delete("x")
        tx.write("x/y", b"new")
        tx.write("deep/er/z", b"new")
        tx.publish()
        assert azure.directories == {"x", "deep", "deep/er"}
        tx.rollback()
    assert (bucket.files(), azure.directories) == ({"x": b"old"}, set())


@pytest.mark.parametrize("how", ["file to directory", "directory to file", "afterwards"])
def test_what_the_cleaner_of_seaweedfs_would_delete_is_refused(bucket, proxy, how):
    def trade(tx):
        tx.delete("a", recursive=True, missing_ok=True)
        tx.write(new, b"new")

    old, new = ("a", "a/b") if how == "file to directory" else ("a/b", "a")
    bucket.fill({old: b"old"})
    if how == "afterwards":
        bucket.remove(old)
    before = bucket.files()
    with bucket.open(proxy) as store:
        proxy.rule = lambda r: Answer(404, code="NoSuchTagSet") if "tagging" in query(r) else None
        with pytest.raises(so.StorageError, match="saga-overlay-cleaner=off"):
            store.run(trade)
        assert (bucket.files(), bucket.leftovers()) == (before, [])
        proxy.rule = None  # The bucket has that tag.
        store.run(trade)
    assert bucket.files() == {new: b"new"}


@on("minio", "sftp")
def test_no_name_that_holds_content_can_be_worked_out(bucket):
    def exposed():
        """What the objects with a name that can be guessed hold, and what else there is."""
        hidden = {name: re.search("[0-9a-f]{32}", name) for name in bucket.state()}
        text = b"".join(bucket.read(f".saga/{name}") for name in hidden if not hidden[name])
        assert b"SECRET" not in text
        assert not [name for name, found in hidden.items() if found and found[0].encode() in text]
        return {re.search(r"pack|backup|kept|recovery|$", n)[0] for n in hidden if hidden[n]}

    bucket.fill({"small": b"SECRET", "large": b"SECRET" * 200_000, "fought": b"SECRET"})
    with bucket.open() as store:
        store.run(lambda tx: (tx.delete("small"), tx.delete("large")), undoable=True)
        with pytest.raises(so.RollbackError), store.transaction() as tx:
            tx.write("fought", b"new")
            tx.publish()
            bucket.fill({"fought": b"their SECRET"})
        assert exposed() == {"pack", "backup", "recovery"}
        store.recover(tx.id, resolve="restore")
        assert exposed() == {"pack", "backup", "kept"}
    with bucket.open() as store:
        store.undo(store.history()[0].id)
    assert sorted(bucket.files()) == ["fought", "large", "small"]


@on("minio")
@pytest.mark.parametrize("closed", ["one", "all"])
def test_an_acl_that_may_not_be_read(bucket, proxy, closed):
    def rule(request):
        denied = "acl" in query(request) and (closed == "all" or request.path.endswith("/foreign"))
        return Answer(403) if denied else acls(request)

    bucket.fill({"foreign": b"old", "mine": b"old"})
    acls, proxy.rule = Acls(), rule
    acls.grants[f"/{bucket.path}/mine"] = public = {"READ": EVERYONE}
    with bucket.open(proxy) as store:
        with pytest.raises(so.StorageError, match="ACL") if closed == "one" else nullcontext():
            store.run(lambda tx: tx.write("foreign", b"new"))
        proxy.log.clear()
        store.run(lambda tx: tx.write("mine", b"new"))
    if closed == "one":
        assert (acls.grants[f"/{bucket.path}/mine"], bucket.read("foreign")) == (public, b"old")
    else:
        assert not [request for request in proxy.log if "acl" in query(request)]


@on("azurite")
def test_the_md5_of_a_large_blob_stays_true(bucket):
    from azure.storage.blob import ContentSettings

    with bucket.blob("a") as blob:
        blob.upload_blob(BIG, content_settings=ContentSettings(content_md5=md5(BIG).digest()))
    with bucket.open() as store:
        store.run(lambda tx: tx.move("a", "b"))
        assert bucket.md5s() == {"b": md5(BIG).hexdigest()}
        store.run(lambda tx: tx.write("b", BIG[1:]))
        assert bucket.md5s() == {"b": md5(BIG[1:]).hexdigest()}


@on("minio")
def test_backups_are_found_however_little_is_remembered(bucket):
    class Forgetful(dict):
        def update(self, keys):
            pass

    bucket.fill({"a": b"old", "b": BIG})
    with bucket.open() as store:
        store._inner._backend._remote.hidden = Forgetful()
        with store.transaction(undoable=True) as tx:
            tx.delete("a")
            tx.delete("b")
        store.undo(tx.id)
    assert bucket.files() == {"a": b"old", "b": BIG}


@on("gcs")
def test_an_undo_notices_a_later_change_of_the_executable_bit(bucket):
    with bucket.open() as store:
        with store.transaction(undoable=True) as first:
            first.write("a", b"#!")
        with store.transaction(undoable=True) as second:
            second.write("a", b"#!", mode=0o755)
        with pytest.raises(so.ConflictError):
            store.undo(first.id)
        store.undo(second.id)
        store.undo(first.id)
    assert bucket.files() == {}
