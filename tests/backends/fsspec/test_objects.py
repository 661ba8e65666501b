"""Keys, listings, metadata and journals, as other clients see and leave them."""

import base64
import gzip
import random
import stat
import tarfile
from io import BytesIO

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.testing import Fault, FaultyBackend
from saga_overlay_backends.fsspec._drivers.gcs import GCS
from tests.campaign.fuzz.framing import edit_payload
from tests.services.proxy import in_a_row
from tests.support.reports import report_of, unsettled
from tests.support.storages import CONDITIONAL, Bucket, on

BIG = random.Random(0).randbytes(9 << 20)


def put(bucket, name, data, content_type, metadata):
    path = f"{bucket.path}/{name}"
    if bucket.name == "gcs":
        bucket.fs.pipe_file(path, data, content_type=content_type, metadata=metadata)
    elif bucket.name == "azurite":
        from azure.storage.blob import BlobClient, ContentSettings

        address = bucket.options["connection_string"], *path.split("/", 1)
        with BlobClient.from_connection_string(*address) as blob:
            blob.upload_blob(
                data, metadata=metadata, content_settings=ContentSettings(content_type)
            )
    else:
        bucket.fs.pipe_file(path, data, ContentType=content_type, Metadata=metadata)


def described(bucket, name):
    path = f"{bucket.path}/{name}"
    if bucket.name in ("gcs", "azurite"):
        bucket.fs.invalidate_cache()
        info = bucket.fs.info(path)
        return info.get("contentType") or info["content_settings"]["content_type"], info["metadata"]
    head = bucket.fs.call_s3("head_object", Bucket="saga", Key=path.partition("/")[2])
    return head["ContentType"], {name.lower(): text for name, text in head["Metadata"].items()}


@on(*CONDITIONAL)
@pytest.mark.parametrize("old", [b"old", BIG], ids=["small", "large"])
@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.variants(slow=4)
def test_content_type_and_metadata_survive(bucket, old):
    names, original = ["replace", "append", "move"], ("text/x-mine", {"owner": "team"})
    for name in names:
        put(bucket, name, old, *original)
    with bucket.open() as store, store.transaction() as tx:
        tx.write("replace", b"new")
        tx.append("append", b"more")
        tx.move("move", "moved")
        tx.write("page.html", b"<p>")
        tx.publish()
        for name in ("replace", "append", "moved"):
            kind, metadata = described(bucket, name)
            assert metadata.pop("saganonce").startswith(tx.id)
            assert (kind, metadata) == original
        assert described(bucket, "page.html")[0] == "text/html"
        tx.rollback()
    assert [described(bucket, name) for name in names] == [original] * 3
    assert bucket.files() == dict.fromkeys(names, old)


@on("minio")
def test_a_gzip_encoding_stays_only_over_gzip(bucket):
    packed, key = gzip.compress(b"text"), {"Bucket": "saga", "Key": f"{bucket.path[5:]}/a"}
    bucket.fs.pipe_file(f"{bucket.path}/a", packed, ContentEncoding="gzip")
    for data, encoding in [(packed, "gzip"), (b"plain", None)]:
        with bucket.open() as store, store.transaction() as tx:
            assert tx.read("a") == packed
            tx.write("a", data)
        assert bucket.fs.call_s3("head_object", **key).get("ContentEncoding") == encoding


@on("seaweedfs")
def test_an_edit_that_keeps_our_metadata_is_still_someone_elses(bucket):
    bucket.fill({"a": b"old"})
    with pytest.raises(so.RollbackError), bucket.open() as store, store.transaction() as tx:
        tx.write("a", b"new")
        tx.publish()
        put(bucket, "a", b"NEW", *described(bucket, "a"))
    assert bucket.files() == {"a": b"NEW"}


@on("sftp")
def test_modes_and_links_over_sftp(bucket):
    bucket.fill({"secret": b"old", "folder/file": b"x"})
    (bucket.root / "secret").chmod(0o600)
    (bucket.root / "folder").chmod(0o750)
    (bucket.root / "link").symlink_to("secret")

    def mode(name):
        return stat.S_IMODE((bucket.root / name).stat().st_mode)

    with bucket.open() as store:
        with store.transaction() as tx:
            tx.write("secret", b"new")
            tx.write("script", b"#!", mode=0o755)
            tx.delete("folder", recursive=True)
            tx.publish()
            assert (mode("secret"), mode("script"), mode(".saga")) == (0o600, 0o755, 0o700)
            tx.rollback()
        assert (mode("secret"), mode("folder")) == (0o600, 0o750)
        with pytest.raises(so.InvalidInputError, match="link"), store.transaction() as tx:
            tx.write("link", b"x")


@on("sftp")
def test_a_dropped_connection_is_made_anew(bucket):
    with bucket.open() as store, store.transaction() as tx:
        tx.write("a", b"1")
        tx.publish()
        store._inner._backend._remote.driver._fs.client.close()
        tx.write("b", b"2")
    assert bucket.files() == {"a": b"1", "b": b"2"}


@on(*CONDITIONAL)
def test_odd_keys_are_the_keys_that_other_clients_see(bucket):
    names = ["f1", "f[1]", "f*", "a#b", "a%41", "aA", "a+b", "a b", "файл/文件", "q?x=1"]
    with bucket.open() as store, store.transaction() as tx:
        for name in names:
            tx.write(name, name)
    assert [key for key in bucket.names() if not key.startswith(".saga")] == sorted(names)


@pytest.mark.parametrize(
    ("bucket", "name"),
    [("seaweedfs", "a\\b"), ("azurite", "a\\b"), ("azurite", "dot."), ("azurite", "dot./x")],
    indirect=["bucket"],
)
def test_names_that_the_server_would_change_are_refused(bucket, name):
    with pytest.raises(so.InvalidInputError, match="another name"):
        with bucket.open() as store, store.transaction() as tx:
            tx.write(name, b"x")
    assert bucket.files() == {}


@on("gcs")
def test_a_key_without_a_path_is_never_taken_for_another(bucket, tmp_path):
    bucket.fill({"in/a//b": b"odd", "in/a/b": b"plain", "in/x/../y": b"odd", "in/surplus": b""})
    (tmp_path / "a").mkdir()
    (tmp_path / "a/b").write_bytes(b"plain")
    sync.apply_overlay(tmp_path, bucket.target, into="in", prune=True)
    with bucket.open() as store:
        assert store.list() == ["in/a/b"]
    assert [key for key in bucket.names() if key.startswith("in")] == [
        "in/a//b",
        "in/a/b",
        "in/x/../y",
    ]


@on("seaweedfs", "minio")
def test_directory_markers(bucket):
    bucket.fs.call_s3("put_object", Bucket="saga", Key=f"{bucket.path[5:]}/d/", Body=b"")
    with bucket.open() as store:
        assert store.list() == []
        for commit in (False, True):
            with store.transaction() as tx:
                assert tx.exists("d")
                tx.delete("d", recursive=True)
                tx.publish()
                if not commit:
                    tx.rollback()
        with store.transaction() as tx:
            assert not tx.exists("d")


@pytest.mark.variants(slow=1)
@on(*CONDITIONAL)
def test_listings_of_over_a_thousand_keys_are_whole(bucket):
    names = [f"many/{n % 7}/{n}" for n in range(1100)]
    bucket.fill(dict.fromkeys([*names, "many-more"], b""))
    with bucket.open() as store, store.transaction() as tx:
        assert tx.list("many") == sorted(names)
        # Too few for a listing of so many to be worth it, so that is given up.
        for name in names[::100]:
            tx.append(name, b"!")
    assert {bucket.read(name) for name in names[::100]} == {b"!"}


def test_requests_are_few(bucket, proxy):
    def count(work):
        proxy.log.clear()
        with store.transaction() as tx:
            work(tx)
        return len(proxy.log), in_a_row(proxy.log), sum(r.sent + r.received for r in proxy.log)

    bucket.fill({f"f{n}": b"old" for n in range(50)} | {"big": BIG})
    with bucket.open(proxy, lease=600) as store:
        assert count(lambda tx: [tx.write(f"f{n}", b"new") for n in range(50)])[0] <= 2 * 50 + 20
        proxy.latency = 0.1
        assert count(lambda tx: tx.write("f0", tx.read("f0") + b"!"))[1] <= 10
        assert count(lambda tx: tx.write("in/a/folder", b"new"))[1] <= 10
        assert count(lambda tx: tx.delete("f1"))[1] <= 10
        proxy.latency = 0
        assert count(lambda tx: tx.append("big", b"!"))[2] < 100_000
        assert count(lambda tx: tx.write("big", b"small"))[2] < 1_200_000


def abandon(bucket):
    """Leave a transaction with two batches behind, as a crash would."""
    bucket.fill({"a": b"old"})
    with bucket.open() as store:
        faulty = FaultyBackend(store._inner._backend)
        with pytest.raises(so.RollbackError), sync.transaction(faulty) as tx:
            for data in (b"1", b"2", b"3"):
                tx.write("a", data)
                tx.publish()
            faulty.hook = Fault(for_good=True)
            tx.rollback()
    return f".saga/data/{tx.id}"


@pytest.mark.parametrize("damage", ["edited", "cut", "gone", "newer"])
@pytest.mark.variants(slow=2)
def test_a_damaged_journal_is_not_acted_on(bucket, damage):
    name = f"{abandon(bucket)}.record-1"
    record = bucket.read(name)
    changed = {
        "edited": record.replace(b'"path":"a"', b'"path":"b"'),
        "cut": record[:-9],
        "newer": record.replace(b'"format":1', b'"format":2', 1),
    }.get(damage)
    assert changed != record
    bucket.fill({name: changed}) if changed else bucket.remove(name)
    with bucket.open() as store:
        [pending] = unsettled(store)
        assert (pending.state, bucket.files()) == ("damaged", {"a": b"3"})
        with pytest.raises(so.RecoveryRequiredError), store.transaction() as tx:
            tx.write("a", b"x")
        report = report_of(store, pending.id, resolve="keep-current")
    if damage == "newer":
        assert "upgrade" in report.unresolved[0].recovery.failure.message
    else:
        assert b"old" in bucket.read(bucket.key("kept/*/pack-0.*"))
        assert all(name.startswith("kept/") for name in bucket.leftovers())


@on("seaweedfs", "sftp")
@pytest.mark.parametrize("damage", [(b"pack-1.*.tar", b"../../etc"), (b"batch", b"other")])
@pytest.mark.variants(slow=2)
def test_a_memo_that_makes_no_sense_is_settled_by_keep_current(bucket, damage):
    """The record's checksum is right, so it shows only when its operation is to be undone."""
    key = f"{bucket.path}/{abandon(bucket)}.record-1"
    edit_payload(bucket.fs, key, lambda p: p.replace(damage[0] + b"\\", damage[1] + b"\\"))
    with bucket.open() as store:
        [pending] = unsettled(store)
        assert unsettled(store, pending.id, resolve="restore")
        report = store.recover(pending.id, resolve="keep-current")
    assert (report.unresolved, bucket.files()) == ((), {"a": b"2"})
    kept = bucket.read(bucket.key("kept/*/pack-1.*"))
    with tarfile.open(fileobj=BytesIO(kept)) as pack:
        assert pack.extractfile("a").read() == b"1"
    assert bucket.read_kept(report.kept[1].location) == b"old"
    assert all(name.startswith("kept/") for name in bucket.leftovers())


@on("seaweedfs")
def test_a_backup_that_is_set_aside_stays_encrypted(bucket):
    stem, fs = f"{bucket.path}/{abandon(bucket)}", bucket.fs
    pack = f"{bucket.path}/{bucket.key('*.pack-0.*')}"
    fs.pipe_file(pack, fs.cat_file(pack), ServerSideEncryption="AES256")
    fs.pipe_file(f"{stem}.record-1", b"damaged")
    with bucket.open() as store:
        [pending] = store.pending()
        store.recover(pending.id, resolve="keep-current")
    kept = bucket.s3("head_object", bucket.key("kept/*/pack-0.*"))
    assert kept["ServerSideEncryption"] == "AES256"


@pytest.mark.parametrize("damage", ["gone", "edited"])
def test_a_backup_that_is_lost_is_reported(bucket, damage):
    abandon(bucket)
    name = bucket.key("*.pack-0.*")
    if damage == "gone":
        bucket.remove(name)
    else:
        bucket.fill({name: bucket.read(name).replace(b"old", b"bad")})
    with bucket.open() as store:
        [pending] = unsettled(store)
        assert "backup" in pending.recovery.rollback_failures[0].message
        assert not store.recover(resolve="keep-current").unresolved
    assert bucket.files() == {"a": b"1"}


def test_a_copy_of_a_crashed_store_that_lacks_the_claims_is_rolled_back(bucket):
    abandon(bucket)
    copy = Bucket("azurite")
    copy.fill({key: bucket.read(key) for key in bucket.names() if ".claim-" not in key})
    with copy.open() as store:
        assert len(store.recover().rolled_back) == 1
    assert copy.files() == {"a": b"old"}


def test_a_crashed_store_that_was_copied_recovers_when_asked(bucket):
    abandon(bucket)
    copy = Bucket("azurite")
    copy.fill({key: bucket.read(key) for key in bucket.names()})
    with copy.open() as store:
        with pytest.raises(so.RecoveryRequiredError, match="copied"), store.transaction() as tx:
            tx.write("a", b"x")
        assert len(store.recover().rolled_back) == 1
    assert copy.files() == {"a": b"old"}


@on("azurite")
def test_a_blob_whose_block_ids_are_not_text(bucket):
    from azure.storage.blob import BlobClient
    from azure.storage.blob._generated.models import BlockLookupList

    address = bucket.options["connection_string"], *f"{bucket.path}/a".split("/", 1)
    id = base64.b64encode(b"\xff" * 64).decode()
    with BlobClient.from_connection_string(*address) as blob:
        blob._client.block_blob.stage_block(block_id=id, content_length=len(BIG), body=BIG)
        blob._client.block_blob.commit_block_list(blocks=BlockLookupList(latest=[id]))
    with bucket.open() as store:
        for tail in (b"1", b"2"):
            store.run(lambda tx: tx.append("a", tail), retries=0)  # noqa: B023
    assert bucket.read("a") == BIG + b"12"


@on("gcs")
def test_a_public_object_is_not_read_from_a_cache(bucket, monkeypatch):
    cache, request = {}, GCS._unless_missing

    def cached(self, method, path, query, **more):
        reply = request(self, method, path, query, **more)
        if reply and path.endswith("%2Fa") and "alt" in query:
            headers = reply[0].copy()
            headers["Cache-Control"] = "public, max-age=3600"
            return cache.setdefault(str(query), (headers, reply[1]))
        return reply

    monkeypatch.setattr(GCS, "_unless_missing", cached)
    bucket.fill({"a": b"0"})
    with bucket.open() as store:
        for _ in range(2):
            store.run(lambda tx: tx.write("a", tx.read("a") + b"+"), retries=0)
        assert (store.read("a"), len(cache) > 1) == (b"0++", True)


@on("minio")
def test_a_client_that_asks_for_checksums(bucket):
    options = bucket.options | {"s3_additional_kwargs": {"ChecksumAlgorithm": "SHA256"}}
    with sync.transaction(bucket.url, storage_options=options, require="conditional_write") as tx:
        tx.write("a", BIG * 2)
    assert bucket.read("a") == BIG * 2
