"""Ways to name a store, and to name it wrongly."""

import logging
import pickle
import socket
import sys
import traceback

import fsspec
import pytest
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

import saga_overlay as so
from saga_overlay import sync
from tests.support.loops import on_both_loops
from tests.support.processes import cli
from tests.support.storages import CONDITIONAL, on


@on(*CONDITIONAL, "sftp")
@on_both_loops
async def test_a_url_on_either_loop(bucket):
    async with so.open_store(bucket.url + "/", storage_options=bucket.options) as store:
        async with store.transaction() as tx:
            await tx.write("a/b", b"x")
        assert (store.location, await store.list()) == (bucket.url, ["a/b"])
    assert (bucket.files(), bucket.leftovers()) == ({"a/b": b"x"}, [])


@pytest.mark.parametrize("how", ["asynchronous", "nested", "cache", "url", "flat options"])
@pytest.mark.asyncio
async def test_a_wrapped_filesystem_keeps_its_conditions(bucket, tmp_path, how):
    target, options = bucket.target, None
    if how == "asynchronous":
        fs = fsspec.filesystem("s3", asynchronous=True, skip_instance_cache=True, **bucket.options)
        target = DirFileSystem(bucket.path, fs, asynchronous=True)
    elif how == "nested":
        target = DirFileSystem(bucket.path.partition("/")[2], DirFileSystem("saga", bucket.fs))
    elif how == "cache":
        cache = fsspec.filesystem("simplecache", fs=bucket.fs, cache_storage=str(tmp_path))
        target = DirFileSystem(bucket.path, cache)
    else:
        target, options = f"simplecache::{bucket.url}", bucket.options
        options = {"s3": options} if how == "url" else options
    async with so.open_store(target, storage_options=options, require="conditional_write") as store:
        for data in (b"first", b"second"):
            bucket.fill({"a": data})
            async with store.transaction() as tx:
                await tx.write("b", await tx.read("a"))
    assert bucket.files() == {"a": b"second", "b": b"second"}


@pytest.mark.parametrize("wrap", [lambda fs: fs, AsyncFileSystemWrapper], ids=["plain", "async"])
def test_a_local_directory_gets_the_local_backend(disk, wrap):
    fs = wrap(LocalFileSystem())
    target = DirFileSystem(str(disk.root), fs, asynchronous=getattr(fs, "asynchronous", False))
    with sync.open_store(target, require="native_append") as store:
        assert store.location == str(disk.root)
    with sync.open_store(f"simplecache::{disk.root}") as store:
        assert store.location == str(disk.root)


def test_memory_is_the_filesystem_of_fsspec(tmp_path):
    with sync.transaction(f"memory://{tmp_path.name}") as tx:
        tx.write("a", b"x")
    assert fsspec.filesystem("memory").cat_file(f"/{tmp_path.name}/a") == b"x"


def test_targets_that_name_no_store(bucket):
    for target, cause in [
        (bucket.fs, "no bucket"),
        ("s3://", "no bucket"),
        (LocalFileSystem(), "no directory"),
        (f"{bucket.url}/../other", r"\.\."),
        (f"{bucket.url}?versionId=1", "storage options"),
        ("s3://key:se/cret@saga/x", r"\Athe URL seems to hold a password [^:]*\Z"),
        (f"sftp://me:se#cret@127.0.0.1:{bucket.port}/x", r"\Athe URL seems to hold a password"),
        ("s3://no good/x", "not a valid name"),
    ]:
        options = bucket.options if isinstance(target, str) else None
        with pytest.raises(so.InvalidInputError, match=cause):
            sync.open_store(target, storage_options=options).__enter__()
    with pytest.raises(so.InvalidInputError, match="secert"):
        sync.open_store(bucket.url, storage_options=bucket.options | {"secert": "x"}).__enter__()
    assert cli("recover", bucket.url, *bucket.flags()).returncode == 2
    assert bucket.names() == []


@pytest.mark.parametrize(
    ("url", "package", "extra"),
    [("s3://b", "s3fs", "s3"), ("abfs://b", "adlfs", "azure"), ("gs://b", "gcsfs", "gcs")],
)
def test_a_missing_extra_names_the_install_command(monkeypatch, url, package, extra):
    for name in [package, f"{package}.core", f"{package}.spec"]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(so.UnsupportedError, match=rf"pip install 'saga-overlay\[{extra}\]'"):
        sync.open_store(url).__enter__()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def secret_of(options):
    text = options.get("connection_string", "").partition("AccountKey=")[2].partition(";")[0]
    return text or options.get("secret") or options.get("password")


@pytest.mark.variants(slow=2)
@on(*CONDITIONAL, "sftp")
@pytest.mark.parametrize("wrong", ["bucket", "keys", "endpoint"])
def test_what_is_wrong_is_named_and_no_secret_is(bucket, closed_port, caplog, wrong):
    url, options, secret = bucket.url, bucket.options, secret_of(bucket.options)
    if (bucket.name, wrong) in [("sftp", "bucket"), ("gcs", "keys")]:
        pytest.skip("this server has no such thing")
    if wrong == "bucket":
        url, expected = url.replace("saga", "no-such-bucket"), (so.NotFoundError, "does not exist")
    elif wrong == "keys":
        real, secret = secret, "d3Jvbmctc2VjcmV0LTEyMzQ1Njc4"
        options = {
            k: v.replace(real, secret) if isinstance(v, str) else v for k, v in options.items()
        }
        expected = so.StorageError, "403|Authentication"
    else:
        url = url.replace(f":{bucket.port}", f":{closed_port}")
        options = bucket.through(type("Closed", (), {"port": closed_port}))
        expected = so.StorageError, f"connect.*{closed_port}"
    with caplog.at_level(logging.DEBUG, "saga_overlay"):
        with pytest.raises(expected[0], match=expected[1]) as caught:
            with sync.transaction(url, storage_options=options) as tx:
                tx.write("a", b"x")
    told = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert not secret or secret not in told + repr(pickle.dumps(caught.value))


@on("sftp")
def test_a_password_in_the_url_goes_nowhere(bucket, caplog):
    options = dict(bucket.options)
    user, password = options.pop("username"), options.pop("password")
    url = bucket.url.replace("://", f"://{user}:{password}@")
    bucket.fill({"a": b"old"})
    with caplog.at_level(logging.DEBUG, "saga_overlay"), pytest.raises(so.RollbackError) as caught:
        with sync.transaction(url, storage_options=options) as tx:
            tx.write("a", b"new")
            tx.publish()
            bucket.fill({"a": b"theirs"})
    assert caught.value.recovery.store == bucket.url.replace("://", f"://{user}@")
    stored = b"".join(bucket.read(f".saga/{name}") for name in bucket.state()).decode()
    assert password not in stored + str(caught.value) + caplog.text


@on("sftp")
def test_the_command_does_not_print_a_password(bucket, tmp_path):
    options = dict(bucket.options)
    user, password = options.pop("username"), options.pop("password")
    (tmp_path / "a").write_text("x")
    url = bucket.url.replace("://", f"://{user}:{password}@")
    for more in ([], ["--json"]):
        done = cli("apply", tmp_path, url, *bucket.flags(options), *more, check=True)
        assert password not in done.stdout + done.stderr
