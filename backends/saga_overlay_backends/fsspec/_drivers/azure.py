"""Azure Blob Storage, through the client that adlfs sets up."""

from __future__ import annotations

import asyncio
import base64
import io
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from types import SimpleNamespace
from typing import Any, Final, TypeVar

from azure.core import MatchConditions
from azure.core.exceptions import HttpResponseError
from azure.storage.blob import BlobBlock, BlockState, ContentSettings
from msgspec.structs import replace

from saga_overlay.backend import (
    UNMET,
    VACANT,
    Attributes,
    InvalidInputError,
    Kind,
    RequestError,
    Stat,
    Upload,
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

_T = TypeVar("_T")

_HEADERS: Final = (
    "content-type",
    "content-encoding",
    "content-language",
    "content-disposition",
    "cache-control",
)
#: The ids of one blob's blocks must be of one length. This is that of Microsoft's own client.
_ID_LENGTH: Final = 44
#: Each append adds a block. Past this many, the blob is written anew, to keep its list short.
_SMALL_BLOCKS: Final = 2000
#: The codes of a 409 that no retry mends.
_SETTLED: Final = (
    "InvalidBlobType",
    "SnapshotsPresent",
    "BlobArchived",
    "BlobBeingRehydrated",
    "BlobImmutableDueToPolicy",
    "BlobImmutableDueToLegalHold",
    "BlobUsesCustomerSpecifiedEncryption",
    "BlobDoesNotUseCustomerSpecifiedEncryption",
    "BlobOperationNotSupported",
    "PathConflict",
)


class Azure(BucketDriver):
    # Only a blob that is made of blocks can be appended to on the server.
    whole = 1 << 20
    # With a hierarchical namespace. Asking is no cheaper than looking for them in a rollback.
    makes_parents = True

    def __init__(self, fs: Any, root: str) -> None:
        super().__init__(fs, root)
        self._container = fs.service_client.get_container_client(self.bucket)
        timeouts = {"connection_timeout": 5, "read_timeout": 30}
        self.options = timeouts | getattr(fs, "_timeout_kwargs", {}) | {"retry_total": 0}

    @property
    def server(self) -> str:
        return str(self._container.url).partition("?")[0]

    def head(self, key: str) -> Stat | None:
        found = self._unless_missing(key, lambda blob: blob.get_blob_properties(**self.options))
        return None if found is None else _stat(found, found.size)

    def describe(self, key: str, stat: Stat) -> Stat | None:
        """A download does not tell whether the tier is the blob's own."""
        if (found := self.head(key)) is None or found.complete:
            return found
        tags = self._unless_missing(key, lambda blob: blob.get_blob_tags(**self.options))
        attributes = replace(found.attributes or PLAIN, tags=dict(tags or {}))
        return replace(found, attributes=attributes, complete=True)

    def get(self, key: str, start: int, end: int) -> tuple[Stat, bytes] | None:
        async def download(blob: Any) -> tuple[Stat, bytes]:
            reply = await blob.download_blob(start, end - start, decompress=False, **self.options)
            size = int(reply.properties.content_range.rpartition("/")[2])
            return replace(_stat(reply.properties, size), complete=False), await reply.readall()

        return self._unless_missing(key, download)

    def page(
        self, prefix: str, most: int, token: str | None, skip: Skip | None
    ) -> tuple[dict[str, Stat], str | None]:
        async def request() -> tuple[dict[str, Stat], str | None]:
            await self._watch()
            lister = self._container.walk_blobs if skip is one_level else self._container.list_blobs
            pages = lister(
                self.prefix + prefix or None, ["metadata"], results_per_page=most, **self.options
            ).by_page(token)
            found: dict[str, Stat] = {}
            folders = []
            async for blob in await anext(pages):
                if not hasattr(blob, "etag"):
                    folders.append(blob.name)
                    continue
                key, stat = self.listed(blob.name, blob.size, blob.etag.strip('"'))
                stat = replace(stat, metadata=dict(blob.metadata or {}))
                found.setdefault(key, _stat(blob, 0) if _is_folder(blob) else stat)
            found = self.unentered(folders) | found
            return found, pages.continuation_token or None

        return wire.run(self._fs.loop, request, _translate)

    def put(
        self, key: str, data: bytes, attributes: Attributes, expect: str | None, scratch: str
    ) -> str:
        arguments = _arguments(attributes, expect) | self.options
        reply = self.call(key, lambda blob: blob.upload_blob(data, overwrite=True, **arguments))
        return str(reply["etag"]).strip('"')

    def start(self, key: str, attributes: Attributes, scratch: str) -> Upload:
        upload = _Blocks(self, key, attributes)
        replies: list[Any] = []
        options = self.options | {"raw_response_hook": replies.append}
        listed = self._unless_missing(key, lambda blob: blob.get_block_list("all", **options))
        if listed is not None:
            # The client cannot send back an id that is not text, and misreports its length.
            names = re.findall("<Name>([^<]*)</Name>", replies[-1].http_response.text())
            ids = list(map(base64.b64decode, names))
            upload.committed = listed[0] if all(id.isascii() for id in ids) else ()
            upload.id_length = len(ids[-1]) if ids else _ID_LENGTH
        return upload

    def copy(self, source: str, stat: Stat, key: str, attributes: Attributes) -> str | None:
        if "encryption-scope" in attributes.headers:
            return None  # This kind of copy would be under the container's key.
        unchanged = {
            "source_etag": f'"{stat.version}"',
            "source_match_condition": MatchConditions.IfNotModified,
        }

        async def copy(blob: Any) -> bool:
            url = self._blob(source).url
            reply = await blob.start_copy_from_url(
                url, tags=attributes.tags or None, **unchanged, **self.options
            )
            state = reply["copy_status"]
            while state == "pending":
                await asyncio.sleep(0.2)
                state = (await blob.get_blob_properties(**self.options)).copy.status
            return bool(state == "success")

        return "" if self.call(key, copy) else None

    def delete(self, key: str, expect: str | None) -> None:
        self._unless_missing(
            key, lambda blob: blob.delete_blob(**_condition(expect), **self.options)
        )

    def make_directory(self, key: str, mode: int | None) -> None:
        self.put(key, b"", Attributes(metadata={"hdi_isfolder": "true"}), VACANT, "")

    def remove_directory(self, key: str) -> None:
        if (stat := self.head(key)) and stat.kind is Kind.DIRECTORY:
            self.delete(key, stat.version)
        else:
            super().remove_directory(key)

    def call(self, key: str, request: Callable[[Any], Awaitable[_T]]) -> _T:
        blob = self._blob(key)

        async def watched() -> _T:
            await self._watch()
            return await request(blob)

        return wire.run(self._fs.loop, watched, _translate)

    def _unless_missing(self, key: str, request: Callable[[Any], Awaitable[_T]]) -> _T | None:
        return unless_missing(lambda: self.call(key, request))

    def _blob(self, key: str) -> Any:
        name = self.prefix + key
        if "\\" in name or any(part.endswith(".") for part in name.split("/")):
            raise InvalidInputError(
                f"Azure may take {key!r} for another name, because of a backslash or a dot at the "
                "end of a part; rename it"
            )
        return self._container.get_blob_client(name)

    async def _watch(self) -> None:
        transport = self._fs.service_client._pipeline._transport
        await transport.open()
        wire.watch(transport.session)


class _Blocks(Upload):
    """Azure has no call that drops staged blocks. The next write does, or a week's wait."""

    def __init__(self, driver: Azure, key: str, attributes: Attributes) -> None:
        self._driver = driver
        self._key = key
        self._attributes = attributes
        self._borrowed: list[BlobBlock] = []
        self._added: dict[int, BlobBlock] = {}
        self.committed: Sequence[BlobBlock] = ()
        self.id_length = _ID_LENGTH

    def borrow(self, source: str, stat: Stat, more: int) -> Sequence[Callable[[], None]] | None:
        """A block list can only name the blob's own blocks, and one small write leaves none."""
        blocks = self.committed
        if (
            source != self._key
            or sum(block.size for block in blocks) != stat.size
            or len(blocks) > _SMALL_BLOCKS + (stat.size >> 22)
        ):
            return None
        self._borrowed = [BlobBlock(block.id, BlockState.COMMITTED) for block in blocks]
        self.borrowed = stat.size
        return ()

    def add(self, index: int, data: bytes) -> None:
        id = secrets.token_hex(self.id_length)[: self.id_length]
        options = self._driver.options | _scope(self._attributes)
        self._driver.call(
            self._key, lambda blob: blob.stage_block(id, io.BytesIO(data), len(data), **options)
        )
        self._added[index] = BlobBlock(id, BlockState.LATEST)

    def complete(self, expect: str | None) -> str:
        blocks = self._borrowed + [block for _, block in sorted(self._added.items())]
        arguments = _arguments(self._attributes, expect) | self._driver.options
        reply = self._driver.call(
            self._key, lambda blob: blob.commit_block_list(blocks, **arguments)
        )
        return str(reply["etag"]).strip('"')


def _condition(expect: str | None) -> dict[str, Any]:
    if expect is None:
        return {}
    if expect == VACANT:
        return {"match_condition": MatchConditions.IfMissing}
    return {"etag": f'"{expect}"', "match_condition": MatchConditions.IfNotModified}


def _arguments(attributes: Attributes, expect: str | None) -> dict[str, Any]:
    headers: dict[str, Any] = {
        name.replace("-", "_"): attributes.headers.get(name) for name in _HEADERS
    }
    if md5 := attributes.headers.get("content-md5"):
        headers["content_md5"] = bytearray.fromhex(md5)
    settings = {
        "content_settings": ContentSettings(**headers),
        "metadata": attributes.metadata,
        "tags": attributes.tags or None,
    }
    if tier := attributes.headers.get("tier"):
        # The client takes one of its own enum, which lacks the newer tiers.
        settings["standard_blob_tier"] = SimpleNamespace(value=tier)
    return settings | _scope(attributes) | _condition(expect)


def _scope(attributes: Attributes) -> dict[str, Any]:
    scope = attributes.headers.get("encryption-scope")
    return {"encryption_scope": scope} if scope else {}


def _obstacle(blob: Any) -> str:
    elsewhere = "change it with another tool"
    if (kind := getattr(blob.blob_type, "value", blob.blob_type)) not in (None, "BlockBlob"):
        return (
            f"it is of the type {kind}, which Azure cannot put back in one step; "
            f"copy it into a block blob, or {elsewhere}"
        )
    if blob.blob_tier == "Archive":
        return f"it is archived; move it to another tier, or {elsewhere}"
    return ""


def _is_folder(blob: Any) -> bool:
    marks = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    return not blob.size and "true" in (marks.get("hdi_isfolder"), marks.get("is_directory"))


def _stat(blob: Any, size: int) -> Stat:
    values = {name: blob.content_settings.get(name.replace("-", "_")) for name in _HEADERS}
    values |= {
        "content-md5": (blob.content_settings.content_md5 or b"").hex(),
        "tier": None
        if blob.blob_tier_inferred
        else getattr(blob.blob_tier, "value", blob.blob_tier),
        "encryption-scope": blob.encryption_scope,
    }
    return Stat(
        complete=not blob.tag_count,
        obstacle=_obstacle(blob),
        kind=Kind.DIRECTORY if _is_folder(blob) else Kind.FILE,
        size=size,
        version=blob.etag.strip('"'),
        modified=blob.last_modified and blob.last_modified.timestamp(),
        attributes=Attributes(
            headers={name: value for name, value in values.items() if value},
            metadata=dict(blob.metadata or {}),
        ),
    )


def _translate(error: Exception) -> RequestError:
    if not isinstance(error, HttpResponseError) or (error.status_code or 0) < 300:
        return wire.no_reply(error)
    code = getattr(error, "error_code", None) or ""
    code = getattr(code, "value", code)
    cause = f"{error.status_code} {code}: {error.reason}"
    if code == "ContainerNotFound":
        return RequestError(NO_BUCKET, cause)
    # Someone else's write to a blob also drops the blocks that were staged for it.
    if code in ("BlobAlreadyExists", "InvalidBlockList", "DirectoryIsNotEmpty"):
        return RequestError(UNMET, cause)
    if code == "AuthenticationFailed":
        return RequestError(401, cause)
    if error.status_code == 409 and code in _SETTLED:
        # Not as 409, which would leave it in doubt whether the request took effect.
        return RequestError(423, cause, advice="the blob's state forbids that; change it in Azure")
    if error.status_code == 409:
        return RequestError(409, cause, transient=True)
    if error.status_code == 412 and code.startswith("Lease"):
        return RequestError(423, cause)
    return RequestError(error.status_code, cause)
