"""A fresh store on any kind of storage, seen through clients other than the library's own."""

import fnmatch
import functools
import json
import os
import secrets
import warnings
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem

from saga_overlay import sync
from saga_overlay_backends.memory import MemoryBackend
from tests.services.servers import BUCKET
from tests.support.mounts import lacking
from tests.support.trees import Disk, Memory

CONDITIONAL = ["seaweedfs", "minio", "azurite", "gcs"]
#: What a finished transaction may leave.
_LASTING = (
    ".gitignore",
    "probes/",
    "marks/",
    "verdicts/",
    "badges/",
    "open/neighbours",
    "cache/",
    "clock/",
    "open/cache-",
)


def make_storage(kind, folder):
    if kind == "local":
        return Disk(folder / "root")
    if kind == "memory":
        return Memory(MemoryBackend())
    return Sftp(kind) if kind == "sftp" else Bucket(kind)


def on(*servers):
    return pytest.mark.parametrize("bucket", servers, indirect=True)


def service(name):
    services = json.loads(os.environ.get("SAGA_SERVICES", "{}"))
    if name not in services:
        lacking(f"the {name} server; run the tests through 'python -m tests.services.run'")
    return services[name]


@functools.cache
def client(name, pid):
    found = service(name)
    if name == "gcs":
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**found["options"], use_listings_cache=False)
    more = {} if name == "sftp" else {"use_listings_cache": False}
    return fsspec.core.url_to_fs(found["url"], **found["options"], **more)[0]


class Served:
    def __init__(self, name, bucket=BUCKET):
        found = service(name)
        self.name, self.port, self.options = name, found["port"], found["options"]
        self.url = f"{found['url'].replace(f'://{BUCKET}', f'://{bucket}')}/{secrets.token_hex(6)}"
        self.path = self.fs._strip_protocol(self.url)

    @property
    def fs(self):
        return client(self.name, os.getpid())

    @property
    def target(self):
        return DirFileSystem(self.path, self.fs, skip_instance_cache=True)

    def through(self, proxy):
        """The storage options that reach the server by way of a proxy."""
        text = json.dumps(self.options)
        return json.loads(text.replace(f"127.0.0.1:{self.port}", f"127.0.0.1:{proxy.port}"))

    def open(self, proxy=None, **options):
        reach = self.through(proxy) if proxy else self.options
        return sync.open_store(self.url, storage_options=reach, **options)

    def flags(self, options=None):
        return [
            f"--storage-option={key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in (options or self.options).items()
        ]

    def key(self, pattern):
        """The one object in the state directory whose name fits."""
        [name] = fnmatch.filter(self.state(), pattern)
        return f".saga/{name}"

    def leftovers(self):
        return [name for name in self.state() if not name.startswith(_LASTING)]


class Bucket(Served):
    def environment(self):
        """The storage options of an S3 server, as the variables that fsspec reads."""
        return {f"FSSPEC_S3_{name.upper()}": value for name, value in self.options.items()}

    def names(self, folder=""):
        self.fs.invalidate_cache()
        found = self.fs.find(f"{self.path}/{folder}".rstrip("/"), detail=True)
        return sorted(
            key.removeprefix(f"{self.path}/")
            for key, info in found.items()
            if info["type"] == "file" and not key.endswith("/")
        )

    def fill(self, files):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending a large body")  # As adlfs and gcsfs do.
            self._all(self.fs._pipe_file(f"{self.path}/{n}", data) for n, data in files.items())

    def read(self, name):
        return self.fs.cat_file(f"{self.path}/{name}")

    def remove(self, name):
        self.fs.rm_file(f"{self.path}/{name}")

    def files(self):
        names = [name for name in self.names() if not name.startswith(".saga/")]
        contents = self._all(self.fs._cat_file(f"{self.path}/{name}") for name in names)
        return dict(zip(names, contents, strict=True))

    def md5s(self):
        """The server's own digest of each file, on S3 or Azure. It saves downloading them."""

        def md5(info):
            return info.get("ETag", "").strip('"') or info["content_settings"]["content_md5"].hex()

        self.fs.invalidate_cache()
        return {
            name: md5(info)
            for key, info in self.fs.find(self.path, detail=True).items()
            if not (name := key.removeprefix(f"{self.path}/")).startswith(".saga/")
        }

    def state(self, folder=""):
        return [name.removeprefix(".saga/") for name in self.names(f".saga/{folder}")]

    def s3(self, method, name, **arguments):
        """One call of S3's API about a file."""
        bucket, key = f"{self.path}/{name}".split("/", 1)
        return self.fs.call_s3(method, Bucket=bucket, Key=key, **arguments)

    def blob(self, name):
        from azure.storage.blob import BlobClient

        address = self.options["connection_string"], *f"{self.path}/{name}".split("/", 1)
        return BlobClient.from_connection_string(*address)

    def uploads(self):
        """S3's unfinished multipart uploads."""
        name, _, prefix = self.path.partition("/")
        found = self.fs.call_s3("list_multipart_uploads", Bucket=name).get("Uploads", [])
        return [upload["Key"] for upload in found if upload["Key"].startswith(prefix)]

    def read_kept(self, location):
        return self.fs.cat_file(location.partition("://")[2])

    def _all(self, calls):
        run = fsspec.asyn._run_coros_in_chunks
        return fsspec.asyn.sync(self.fs.loop, run, list(calls), batch_size=16, nofiles=True)


class Sftp(Served):
    """The server is on this machine, so its directory can be looked at directly."""

    def __init__(self, name):
        super().__init__(name)
        self._disk = Disk(Path(self.path))
        self.root, self.fill, self.files = self._disk.root, self._disk.fill, self._disk.files

    def read(self, name):
        return (self.root / name).read_bytes()

    def remove(self, name):
        (self.root / name).unlink()

    def state(self):
        folder = self.root / ".saga"
        return sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file())

    def read_kept(self, location):
        return Path(self.fs._strip_protocol(location)).read_bytes()
