"""An object store in memory, with conditional requests. Each method is one atomic request."""

import hashlib
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from saga_overlay.backend import UNMET, VACANT, Attributes, RequestError, Stat

#: Past this size a file is backed up by a copy, and appended to by an upload in parts.
LARGE = 64


@dataclass(frozen=True)
class Dialect:
    #: A version is a hash of the content, so that it comes back when the content does.
    hashes: bool
    conditional_delete: bool = True
    #: The most keys that one request deletes, and that one lists.
    deletable: int = 1
    page: int = 1000
    #: What a copy with a condition does: "obeys", "inherits" its source's attributes as on
    #: SeaweedFS, "ignores" the condition as on MinIO, or "" if there is no such request.
    copies: str = ""


DIALECTS = {
    "s3": Dialect(hashes=True, deletable=1000, copies="obeys"),
    "s3-short-pages": Dialect(hashes=True, deletable=1000, page=3, copies="inherits"),
    "minio": Dialect(hashes=True, deletable=1000, conditional_delete=False, copies="ignores"),
    "gcs": Dialect(hashes=False),
}


class Object(NamedTuple):
    data: bytes
    stat: Stat
    time: float


class Bucket:
    def __init__(self, world, dialect):
        self.dialect = dialect
        self.objects = {}
        self.uploads = {}
        #: Each key, with what it held and what it came to hold, in order.
        self.changes = []
        self._world = world
        self._numbers = itertools.count(1)

    def files(self):
        return {key: found.data for key, found in self.objects.items() if "/.saga/" not in key}

    def head(self, key):
        return (found := self.objects.get(key)) and found.stat

    def get(self, key, start, end):
        return (found := self.objects.get(key)) and (found.stat, found.data[start:end])

    def page(self, prefix, most, after):
        most, page = min(most, self.dialect.page), {}
        keys = sorted(key for key in self.objects if key.startswith(prefix) and key > (after or ""))
        for key in keys[:most]:
            _, stat, time = self.objects[key]
            page[key] = Stat(size=stat.size, version=stat.version)
            if self.dialect.hashes:
                written, recent = str(int(time)), self._world.now - time < 2
                page[key] = Stat(
                    size=stat.size, version=stat.version, written=written, recent=recent
                )
        return page, keys[most - 1] if len(keys) > most else None

    def put(self, key, data, attributes, expect=None, suffix=""):
        self._require(key, expect)
        if self.dialect.hashes:
            version = hashlib.md5(data).hexdigest()[:12] + suffix
        else:
            version = str(next(self._numbers))
        stat = Stat(size=len(data), version=version, attributes=attributes)
        self.changes.append(
            (key, self.objects.get(key), new := Object(data, stat, self._world.now))
        )
        self.objects[key] = new
        return version

    def delete(self, key, expect=None):
        if key in self.objects:
            self._require(key, expect if self.dialect.conditional_delete else None)
            self.changes.append((key, self.objects.pop(key), None))

    def copy(self, source, version, key):
        self._require(source, version)
        return self.put(key, self.objects[source].data, self.objects[source].stat.attributes)

    def publish_copy(self, source, version, key, attributes, expect):
        self._require(source, version)
        data, stat, _ = self.objects[source]
        if self.dialect.copies == "inherits":
            metadata = stat.attributes.metadata | attributes.metadata
            attributes = Attributes(headers=stat.attributes.headers, metadata=metadata)
        return self.put(key, data, attributes, None if self.dialect.copies == "ignores" else expect)

    def start(self, attributes):
        self.uploads[token := f"upload-{next(self._numbers)}"] = attributes, {}
        return token

    def add(self, token, number, data):
        self._upload(token)[1][number] = data

    def borrow(self, token, source, version):
        self._require(source, version)
        self.add(token, -1, self.objects[source].data)

    def complete(self, token, key, expect):
        attributes, parts = self._upload(token)
        data = b"".join(part for _, part in sorted(parts.items()))
        version = self.put(key, data, attributes, expect, f"-{len(parts)}")
        del self.uploads[token]
        return version

    def abandon(self, token):
        self.uploads.pop(token, None)

    def _upload(self, token):
        if token not in self.uploads:
            raise RequestError(404, "404 NoSuchUpload")
        return self.uploads[token]

    def _require(self, key, expect):
        found = self.objects.get(key)
        if expect is not None and expect != (found.stat.version if found else VACANT):
            raise RequestError(UNMET, "412 PreconditionFailed")
