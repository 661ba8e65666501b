"""Google Cloud Storage's JSON API, with the credentials and the connections of gcsfs."""

from __future__ import annotations

import base64
import functools
import hashlib
import io
import itertools
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, Final
from urllib.parse import quote, urlencode

import aiohttp
from google.auth.exceptions import GoogleAuthError, RefreshError
from google.auth.transport.requests import Request
from msgspec.structs import replace
from yarl import URL

from saga_overlay.backend import (
    VACANT,
    Attributes,
    RequestError,
    Stat,
    Upload,
    is_private,
    one_level,
)
from saga_overlay_backends.fsspec._drivers import wire
from saga_overlay_backends.fsspec._drivers.base import (
    NO_BUCKET,
    PLAIN,
    BucketDriver,
    Skip,
    unless_missing,
)

_COMPOSABLE: Final = 32
_STANDARD: Final = {"storage-class": "STANDARD"}
_JSON: Final = {"Content-Type": "application/json"}
_TIMEOUT: Final = aiohttp.ClientTimeout(sock_connect=5, sock_read=30)
_HEADERS: Final = {
    "content-type": "contentType",
    "content-encoding": "contentEncoding",
    "content-language": "contentLanguage",
    "content-disposition": "contentDisposition",
    "cache-control": "cacheControl",
    "storage-class": "storageClass",
    "custom-time": "customTime",
}


class GCS(BucketDriver):
    def __init__(self, fs: Any, root: str) -> None:
        super().__init__(fs, root)
        self._objects = f"/storage/v1/b/{quote(self.bucket, safe='')}/o"

    @property
    def server(self) -> str:
        return f"{self._fs._location} {self.bucket}"

    def head(self, key: str) -> Stat | None:
        reply = self._unless_missing("GET", self._path(key), {"projection": "full"})
        if reply is None:
            return None
        found = json.loads(reply[1])
        headers = {name: found[field] for name, field in _HEADERS.items() if found.get(field)}
        # There is none if the bucket has uniform access, or if this account may not read it.
        if acl := [{"entity": e["entity"], "role": e["role"]} for e in found.get("acl", ())]:
            headers["acl"] = json.dumps(acl)
        if kms := found.get("kmsKeyName"):
            headers["encryption-key"] = kms.partition("/cryptoKeyVersions/")[0]
        return Stat(
            size=int(found["size"]),
            version=str(found["generation"]),
            attributes=Attributes(headers=headers, metadata=found.get("metadata") or {}),
            modified=datetime.fromisoformat(found["timeCreated"]).timestamp(),
        )

    def get(self, key: str, start: int, end: int) -> tuple[Stat, bytes] | None:
        def download(**query: str) -> Any:
            # Unless gzip is accepted, an object that is stored so is unpacked on the way.
            wanted = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "gzip"}
            path = f"/download{self._path(key)}"
            return self._unless_missing("GET", path, {"alt": "media", **query}, headers=wanted)

        if (reply := download()) is None:
            return None
        # Google may serve a public object from a cache, whatever the request asks for.
        if "public" in reply[0].get("Cache-Control", ""):
            if (stat := self.head(key)) is None:
                return None
            stale = stat.version != reply[0]["x-goog-generation"]
            if stale and (reply := download(generation=stat.version)) is None:
                raise RequestError(503, "it changed while it was read")
        headers, data = reply
        version = headers["x-goog-generation"]
        if whole := headers.get("Content-Range"):
            return Stat(size=int(whole.rpartition("/")[2]), version=version), data
        return Stat(size=len(data), version=version), data[start:end]

    def page(
        self, prefix: str, most: int, token: str | None, skip: Skip | None
    ) -> tuple[dict[str, Stat], str | None]:
        query = {"prefix": self.prefix + prefix, "maxResults": most, "pageToken": token}
        query["delimiter"] = "/" if skip is one_level else None
        reply = json.loads(self._call("GET", self._objects, query)[1])
        found: dict[str, Stat] = {}
        for item in reply.get("items", ()):
            key, stat = self.listed(item["name"], int(item["size"]), str(item["generation"]))
            found.setdefault(key, replace(stat, metadata=item.get("metadata") or {}))
        return self.unentered(reply.get("prefixes", ())) | found, reply.get("nextPageToken")

    def put(
        self, key: str, data: bytes, attributes: Attributes, expect: str | None, scratch: str
    ) -> str:
        resource = _resource(key, attributes) | {
            "name": self.prefix + key,
            "md5Hash": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode(),
        }
        boundary = secrets.token_hex(16)
        head = (
            f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n"
            f"{json.dumps(resource)}\r\n"
            f"--{boundary}\r\nContent-Type: {resource['contentType']}\r\n\r\n"
        )
        reply = self._call(
            "POST",
            f"/upload{self._objects}",
            {"uploadType": "multipart", "kmsKeyName": _key_of(attributes), **_condition(expect)},
            headers={"Content-Type": f"multipart/related; boundary={boundary}"},
            body=b"".join([head.encode(), data, f"\r\n--{boundary}--\r\n".encode()]),
        )
        return str(json.loads(reply[1])["generation"])

    def start(self, key: str, attributes: Attributes, scratch: str) -> Upload:
        return _Composition(self, key, attributes, scratch)

    def copy(self, source: str, stat: Stat, key: str, attributes: Attributes) -> str | None:
        return self.rewrite(key, (source, stat.version), attributes, None)

    def rewrite(
        self, key: str, source: tuple[str, str], attributes: Attributes, expect: str | None
    ) -> str:
        """Unlike a compose it can change the storage class. Only its last request shows."""
        query = {
            "ifSourceGenerationMatch": source[1],
            "destinationKmsKeyName": _key_of(attributes),
            **_condition(expect),
        }
        path = f"{self._path(source[0])}/rewriteTo{self._path(key).removeprefix('/storage/v1')}"
        body, headers = json.dumps(_resource(key, attributes)).encode(), _JSON
        while not (
            reply := json.loads(self._call("POST", path, query, headers=headers, body=body)[1])
        )["done"]:
            query["rewriteToken"] = reply["rewriteToken"]
        return str(reply["resource"]["generation"])

    def delete(self, key: str, expect: str | None) -> None:
        self._unless_missing("DELETE", self._path(key), _condition(expect))

    def compose(
        self,
        key: str,
        sources: Sequence[tuple[str, str]],
        attributes: Attributes,
        expect: str | None,
    ) -> str:
        listed = [
            {"name": self.prefix + name, "objectPreconditions": {"ifGenerationMatch": version}}
            for name, version in sources
        ]
        reply = self._call(
            "POST",
            f"{self._path(key)}/compose",
            {"kmsKeyName": _key_of(attributes), **_condition(expect)},
            headers=_JSON,
            body=json.dumps(
                {"sourceObjects": listed, "destination": _resource(key, attributes)}
            ).encode(),
        )
        return str(json.loads(reply[1])["generation"])

    def _path(self, key: str) -> str:
        return f"{self._objects}/{quote(self.prefix + key, safe='')}"

    def _unless_missing(
        self, method: str, path: str, query: Mapping[str, Any], **more: Any
    ) -> tuple[Mapping[str, str], bytes] | None:
        return unless_missing(lambda: self._call(method, path, query, **more))

    def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any],
        *,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
    ) -> tuple[Mapping[str, str], bytes]:
        async def request() -> tuple[Mapping[str, str], bytes]:
            session = await self._fs._set_session()
            wire.watch(session)
            parameters = urlencode(self._fs._get_params(query), quote_via=quote)
            async with session.request(
                method,
                URL(f"{self._fs._location.rstrip('/')}{path}?{parameters}", encoded=True),
                headers=self._fs._get_headers({"Accept-Encoding": "identity", **(headers or {})}),
                data=body and io.BytesIO(body),
                timeout=_TIMEOUT,
                auto_decompress=False,
            ) as reply:
                content = await reply.read()
                if reply.status >= 300:
                    raise _refusal(reply.status, content)
                return reply.headers, content

        token = getattr(self._fs.credentials.credentials, "token", None)
        try:
            return wire.run(self._fs.loop, request, _translate)
        except RequestError as error:
            error.transient |= error.status == 401 and self._replace_token(token)
            raise

    def _replace_token(self, refused: str | None) -> bool:
        """gcsfs refreshes a token only as it expires. False if there is no other to be had."""
        holder = self._fs.credentials
        if holder.credentials is None:
            return False
        try:
            with holder.lock:
                if holder.credentials.token == refused:
                    holder.credentials.refresh(Request())
        except GoogleAuthError:
            return False
        return True


class _Composition(Upload):
    """Each part is an object of its own. All are Standard, since a compose takes only one class.

    A colder one would be charged for months, and under Autoclass cannot be chosen.
    """

    def __init__(self, driver: GCS, key: str, attributes: Attributes, scratch: str) -> None:
        self._driver = driver
        self._key = key
        self._attributes = attributes
        guards = {
            n: text for n, text in attributes.headers.items() if n in ("acl", "encryption-key")
        }
        self._plain = Attributes(headers=guards | _STANDARD)
        self._stem = f"{scratch}{secrets.token_hex(16)}"
        self._numbers = itertools.count()
        self._parts: dict[int, tuple[str, str]] = {}
        chosen = attributes.headers.get("storage-class")
        self._standard = chosen == "STANDARD" or (chosen is None and is_private(key))

    def borrow(self, source: str, stat: Stat, more: int) -> Sequence[Callable[[], None]]:
        def warm() -> None:
            name, whole = self._name(), (source, stat.version)
            self._parts[-1] = name, self._driver.rewrite(name, whole, self._plain, None)

        self._parts[-1], self.borrowed = (source, stat.version), stat.size
        tier = (stat.attributes or PLAIN).headers.get("storage-class")
        return () if tier == "STANDARD" else [warm]

    def add(self, index: int, data: bytes) -> None:
        name = self._name()
        self._parts[index] = name, self._driver.put(name, data, self._plain, None, "")

    def gather(self) -> Sequence[Callable[[], None]]:
        """One level of a tree, so that each byte is composed only a few times."""

        def merge(group: list[tuple[int, tuple[str, str]]]) -> None:
            name, sources = self._name(), [part for _, part in group]
            self._parts[group[0][0]] = name, self._driver.compose(name, sources, self._plain, None)
            for index, _ in group[1:]:
                del self._parts[index]

        if len(parts := sorted(self._parts.items())) <= (_COMPOSABLE if self._standard else 1):
            return ()
        groups = [parts[start : start + _COMPOSABLE] for start in range(0, len(parts), _COMPOSABLE)]
        return [functools.partial(merge, group) for group in groups if len(group) > 1]

    def complete(self, expect: str | None) -> str:
        parts = [part for _, part in sorted(self._parts.items())]
        if self._standard:
            return self._driver.compose(self._key, parts, self._attributes, expect)
        return self._driver.rewrite(self._key, parts[0], self._attributes, expect)

    def _name(self) -> str:
        return f"{self._stem}-{next(self._numbers)}"


def _condition(expect: str | None) -> dict[str, str]:
    return {} if expect is None else {"ifGenerationMatch": "0" if expect == VACANT else expect}


def _resource(key: str, attributes: Attributes) -> dict[str, Any]:
    headers = (_STANDARD if is_private(key) else {}) | attributes.headers
    fields: dict[str, Any] = {_HEADERS[n]: text for n, text in headers.items() if n in _HEADERS}
    if "acl" in headers:
        fields["acl"] = json.loads(headers["acl"])
    return {"contentType": "application/octet-stream", **fields, "metadata": attributes.metadata}


def _key_of(attributes: Attributes) -> str | None:
    return attributes.headers.get("encryption-key")


def _translate(error: Exception) -> RequestError:
    if isinstance(error, RefreshError):
        return RequestError(401, f"RefreshError: {error}", transient=bool(error.retryable))
    return wire.no_reply(error)


def _refusal(status: int, content: bytes) -> RequestError:
    try:
        message = str(json.loads(content)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = content[:200].decode(errors="replace")
    if status == 404 and "bucket does not exist" in message:
        return RequestError(NO_BUCKET, f"{status} {message}")
    return RequestError(status, f"{status} {message}", transient=True if status == 409 else None)
