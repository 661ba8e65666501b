"""S3, through the client that s3fs sets up. The calls of s3fs itself drop conditions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from email.utils import parsedate_to_datetime
from typing import Any, Final

from aiobotocore.httpsession import AIOHTTPSession
from aiobotocore.session import AioSession
from botocore import handlers
from botocore.exceptions import (
    ClientError,
    IncompleteReadError,
    NoCredentialsError,
    ParamValidationError,
)
from msgspec.structs import replace

from saga_overlay.backend import (
    STATE_DIRECTORY,
    UNMET,
    VACANT,
    Attributes,
    InvalidInputError,
    RequestError,
    Stat,
    Upload,
    one_level,
)
from saga_overlay_backends.fsspec._drivers import s3_attributes, wire
from saga_overlay_backends.fsspec._drivers.base import (
    BAD_INPUT,
    NO_BUCKET,
    PLAIN,
    BucketDriver,
    Skip,
    unless_missing,
)
from saga_overlay_backends.fsspec._drivers.s3_attributes import (
    ARCHIVED,
    EXPIRES,
    acl_headers,
    over,
    stat_of,
    written,
)
from saga_overlay_backends.fsspec._drivers.s3_uploads import COPY, Multipart

#: The grain of the server's timestamps, with room for its machines to disagree.
_TICK: Final = timedelta(seconds=2)
#: Some servers send the checksum of the whole object with a range of it.
_CHECKSUMS: Final = {"response_checksum_validation": "when_required"}
_BAD_KEYS: Final = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
#: By this tag of a bucket, the user says that SeaweedFS's cleaner of empty folders is off.
_CLEANER_IS_OFF: Final = {"Key": "saga-overlay-cleaner", "Value": "off"}
_TRANSIENT: Final = {"RequestTimeout", "InternalError", "SlowDown", "IncompleteBody"}


class _WatchedSession(AIOHTTPSession):  # type: ignore[misc]
    async def _get_session(self, *args: Any, **kwargs: Any) -> Any:
        session = await super()._get_session(*args, **kwargs)
        wire.watch(session)
        return session


class S3(BucketDriver):
    joinable = 5 << 20
    deletable = 1000
    copyable = COPY
    tick = 1.25
    #: An object that this client has just written.
    _own_key = STATE_DIRECTORY

    @staticmethod
    def configure(options: Mapping[str, Any]) -> dict[str, Any]:
        config = {"max_pool_connections": 128, **_CHECKSUMS, **(options.get("config_kwargs") or {})}
        config |= {"retries": {"total_max_attempts": 1}, "http_session_cls": _WatchedSession}
        return {**options, "config_kwargs": config}

    @functools.cached_property
    def server(self) -> str:
        return (
            f"{wire.run(self._fs.loop, self._client, _translate).meta.endpoint_url} {self.bucket}"
        )

    @property
    def lists_hollows(self) -> bool:
        return bool(self.memory.get("software", "").startswith("SeaweedFS"))

    def explore(self, key: str) -> list[str]:
        """Whether objects can have ACLs, and tags that no reply counts. Nothing is made public."""

        def has_acls() -> bool:
            self.call("put_object", key)
            own = f'id="{self.call("get_object_acl", key).get("Owner", {}).get("ID")}"'
            self.call("put_object", key, GrantFullControl=own, GrantReadACP=own)
            return "acl-READ_ACP" in acl_headers(self.call("get_object_acl", key))

        def hides_tags() -> bool:
            self.call("put_object", key, Tagging="probe=yes")
            counted = self.call("head_object", key).get("TagCount")
            return not counted and bool(self.call("get_object_tagging", key).get("TagSet"))

        def ask(question: Callable[[], bool], *, if_denied: bool) -> bool:
            for _ in range(3):  # Some servers answer 500 for what they lack.
                try:
                    return question()
                except RequestError as error:
                    if not error.transient:
                        return if_denied and error.status == 403
                    if error.status != 500:
                        raise
            return False

        # The result is shared with clients that may be allowed more.
        found = {"acls": ask(has_acls, if_denied=True), "tags": ask(hides_tags, if_denied=False)}
        return [trait for trait, present in found.items() if present]

    def check_trade(self, key: str) -> None:
        if self.lists_hollows:
            self._require_no_cleaner()

    def head(self, key: str) -> Stat | None:
        reply = unless_missing(lambda: self.call("head_object", key))
        if reply is None or _is_hollow(reply):
            return None
        return self._stat(reply, reply["ContentLength"])

    def describe(self, key: str, stat: Stat) -> Stat | None:
        def read() -> Stat:
            attributes = stat.attributes or PLAIN
            if stat.tagged or "tags" in self.traits:
                tags = self.call("get_object_tagging", key)["TagSet"]
                attributes = replace(attributes, tags={tag["Key"]: tag["Value"] for tag in tags})
            if self._has_acls():
                attributes = replace(attributes, headers=attributes.headers | self._acl(key))
            return replace(stat, attributes=attributes, complete=True)

        return unless_missing(read)

    def get(self, key: str, start: int, end: int) -> tuple[Stat, bytes] | None:
        reply = unless_missing(
            lambda: self.call("get_object", key, Range=f"bytes={start}-{end - 1}")
        )
        if reply is None or _is_hollow(reply):
            return None
        data, whole = reply["Body"], reply.get("ContentRange")
        if not whole:
            return self._stat(reply, len(data)), data[start:end]
        return self._stat(reply, int(whole.rpartition("/")[2])), data

    def page(
        self, prefix: str, most: int, token: str | None, skip: Skip | None
    ) -> tuple[dict[str, Stat], str | None]:
        more = {"ContinuationToken": token} if token else {}
        more |= {"Delimiter": "/"} if skip is one_level else {}
        reply = self.call(
            "list_objects_v2", None, Prefix=self.prefix + prefix, MaxKeys=most, **more
        )
        headers = reply["ResponseMetadata"]["HTTPHeaders"]
        date, self.memory["software"] = headers.get("date"), headers.get("server", "")
        settled = parsedate_to_datetime(date) - _TICK if date else None
        found = [*self.unentered(p["Prefix"] for p in reply.get("CommonPrefixes", ())).items()]
        for item in reply.get("Contents", ()):
            key, stat = self.listed(item["Key"], item["Size"], item.get("ETag", "").strip('"'))
            time = item.get("LastModified")
            recent = settled is None or time is None or time >= settled
            found.append((key, replace(stat, written=written(time), recent=recent)))
        # If a name is both, the file is what counts.
        files_last = sorted(found, key=lambda item: item[1].kind.value)
        return dict(files_last), reply["NextContinuationToken"] if reply["IsTruncated"] else None

    def put(
        self, key: str, data: bytes, attributes: Attributes, expect: str | None, scratch: str
    ) -> str:
        return self.write("put_object", key, expect, Body=data, **self._arguments(attributes))

    def start(self, key: str, attributes: Attributes, scratch: str) -> Upload:
        reply = self.call("create_multipart_upload", key, **self._arguments(attributes))
        return Multipart(self, key, reply["UploadId"])

    def abandon(self, key: str, token: str) -> None:
        unless_missing(lambda: self.call("abort_multipart_upload", key, UploadId=token))

    def copy(self, source: str, stat: Stat, key: str, attributes: Attributes) -> str | None:
        """Headers, metadata and tags come along by themselves."""
        if stat.size > COPY:
            return None
        given = self._arguments(attributes)
        guards = ("ACL", "Grant", "ServerSide", "SSE", "BucketKey")
        kept = {name: value for name, value in given.items() if name.startswith(guards)}
        return _version(self.copying("copy_object", key, source, stat, **kept))

    def publish_copy(
        self, source: str, stat: Stat, key: str, attributes: Attributes, expect: str | None
    ) -> str:
        def is_source_intact() -> bool:
            with wire.aside():
                return (now := self.head(source)) is not None and now.version == stat.version

        return self.write(
            "copy_object",
            key,
            expect,
            blames_key=is_source_intact,
            CopySource={"Bucket": self.bucket, "Key": self.prefix + source},
            CopySourceIfMatch=f'"{stat.version}"',
            MetadataDirective="REPLACE",
            TaggingDirective="REPLACE",
            **self._arguments(attributes),
        )

    def delete(self, key: str, expect: str | None) -> None:
        unless_missing(lambda: self.call("delete_object", key, **_condition(expect)))

    def delete_all(self, keys: Sequence[str]) -> None:
        listed = {"Objects": [{"Key": self.prefix + key} for key in keys], "Quiet": True}
        try:
            if len(keys) > 1 and not self.call("delete_objects", None, Delete=listed).get("Errors"):
                return
        except RequestError as error:
            if error.status not in (400, 405, 501):
                raise
        super().delete_all(keys)

    def copying(self, method: str, key: str, source: str, stat: Stat, **arguments: Any) -> Any:
        def unchanged() -> bool:
            return (now := self.head(source)) is not None and now.version == stat.version

        arguments["CopySource"] = {"Bucket": self.bucket, "Key": self.prefix + source}
        try:
            return self.call(method, key, CopySourceIfMatch=f'"{stat.version}"', **arguments)
        except RequestError as error:
            # SeaweedFS never matches the ETag of an object that was uploaded in parts.
            if error.status != UNMET or not unchanged():
                raise
        reply = self.call(method, key, **arguments)
        if not unchanged():
            raise RequestError(UNMET, "it changed while it was copied")
        return reply

    def write(
        self,
        method: str,
        key: str,
        expect: str | None,
        *,
        blames_key: Callable[[], bool] = lambda: True,
        **arguments: Any,
    ) -> str:
        """``blames_key`` says whether a condition that has failed can only be ``expect``."""
        try:
            reply = self.call(method, key, **_condition(expect), **arguments)
        except RequestError as error:
            if expect is not None and str(error).startswith("404 NoSuchKey"):
                raise RequestError(UNMET, str(error)) from None
            if expect == VACANT and error.status == UNMET and blames_key() and self._clear(key):
                raise RequestError(429, "an empty directory was in the way") from None
            raise
        if key.startswith(f"{STATE_DIRECTORY}/open/"):
            self._own_key = key
        if method == "put_object" and "ServerSideEncryption" not in arguments:
            self.memory[f"encrypts {self.bucket}"] = "ServerSideEncryption" in reply
        return _version(reply)

    def call(self, method: str, key: str | None, **arguments: Any) -> Any:
        if key is not None and "\\" in self.prefix + key and not self.backslashes:
            raise InvalidInputError(
                f"this server would take {key!r} for another name, for its backslash; rename it"
            )

        async def request() -> Any:
            function = getattr(client := await self._client(), method)
            keys = client._request_signer._credentials
            # Only the user's own extras are filtered: a condition must fail, not be dropped.
            extras = self._fs._get_s3_method_kwargs(function)
            own = arguments if key is None else arguments | {"Key": self.prefix + key}
            private = key is not None and key.startswith(f"{STATE_DIRECTORY}/")
            try:
                reply = await function(**over(extras, own, private=private), Bucket=self.bucket)
            except (ClientError, NoCredentialsError) as error:
                if _may_blame_the_keys(error) and await self._renew(client, keys):
                    raise RequestError(401, "its keys were renewed", transient=True) from None
                raise
            if "Body" in reply:
                async with reply["Body"] as _:
                    reply["Body"] = await reply["Body"].read()
            return reply

        return wire.run(self._fs.loop, request, _translate)

    def receipt(self, part: Mapping[str, Any]) -> dict[str, str]:
        """What names a part when its upload is completed."""
        checksum = f"Checksum{self._fs.s3_additional_kwargs.get('ChecksumAlgorithm', '').upper()}"
        return {name: part[name] for name in ("ETag", checksum) if name in part}

    def _clear(self, key: str) -> bool:
        """SeaweedFS keeps directories that it does not list, and takes one for an existing key.

        This goes by the symptom, since a reverse proxy hides the server's name. Any other server
        shows it only if a rival's object came and went, and then there is nothing to remove.
        """

        def remove(prefix: str) -> None:
            reply = self.call("list_objects_v2", None, Prefix=prefix, Delimiter="/")
            for inner in reply.get("CommonPrefixes", ()):
                remove(inner["Prefix"])
            self.delete(prefix.removeprefix(self.prefix), None)

        with wire.aside():
            reply = unless_missing(lambda: self.call("head_object", key))
            if (reply and not _is_hollow(reply)) or self.page(f"{key}/", 1, None, None)[0]:
                return False
            if reply or (self.lists_hollows and not key.startswith(f"{STATE_DIRECTORY}/")):
                self._require_no_cleaner()
            remove(f"{self.prefix}{key}/")
        return True

    def _require_no_cleaner(self) -> None:
        try:
            if _CLEANER_IS_OFF in self.call("get_bucket_tagging", None)["TagSet"]:
                return
        except RequestError as error:
            if error.transient:
                raise
        raise RequestError(
            400,
            "SeaweedFS's cleaner of empty folders would delete a file that has a directory's name",
            advice="delete the directory first and wait until the cleaner has removed it, or turn "
            "the cleaner off and say so with the bucket tag saga-overlay-cleaner=off",
        )

    def _stat(self, reply: Mapping[str, Any], size: int) -> Stat:
        return stat_of(reply, size, complete=not ("tags" in self.traits or self._has_acls()))

    def _has_acls(self) -> bool:
        return "acls" in self.traits and f"no acls {self.root}" not in self.memory

    def _acl(self, key: str) -> dict[str, str]:
        try:
            return acl_headers(self.call("get_object_acl", key))
        except RequestError as error:
            if error.status != 403:
                raise
        # Most buckets have no ACLs, and most policies no permission to find that out.
        try:
            self.call("get_object_acl", self._own_key)
        except RequestError as error:
            if error.transient:
                raise
            if error.status == 403:
                self.memory[f"no acls {self.root}"] = True
            return {}
        raise RequestError(403, "its ACL may not be read, and would be lost")

    async def _renew(self, client: Any, refused: Any) -> bool:
        """Read again the keys that came from a file or the environment. Others renew themselves."""
        fs, signer = self._fs, client._request_signer
        if signer._credentials is not refused:
            return True
        given = fs.key or fs.anon or "aws_access_key_id" in fs.client_kwargs
        if given or not fs._session_is_owned or hasattr(refused, "refresh_needed"):
            return False
        if (keys := await AioSession(**fs.kwargs).get_credentials()) is None:
            return False
        if (
            refused
            and await keys.get_frozen_credentials() == await refused.get_frozen_credentials()
        ):
            return False
        signer._credentials = keys
        return True

    async def _client(self) -> Any:
        await self._fs.set_session()
        client = await self._fs.get_s3(self.bucket)
        if not vars(client).get("_saga_ready"):
            # The first costs each write a round trip. The second refuses metadata that was read.
            client.meta.events.unregister("before-call.s3", handlers.add_expect_header)
            for operation in ("PutObject", "CopyObject", "CreateMultipartUpload"):
                client.meta.events.unregister(
                    f"before-parameter-build.s3.{operation}", handlers.validate_ascii_metadata
                )
                client.meta.events.register(f"before-parameter-build.s3.{operation}", _take_expires)
                client.meta.events.register(f"before-call.s3.{operation}", _send_expires)
            client._saga_ready = True
        return client

    def _arguments(self, attributes: Attributes) -> dict[str, Any]:
        return s3_attributes.arguments(
            attributes, encrypts=self.memory.get(f"encrypts {self.bucket}", False)
        )


def _condition(expect: str | None) -> dict[str, str]:
    if expect is None:
        return {}
    return {"IfNoneMatch": "*"} if expect == VACANT else {"IfMatch": f'"{expect}"'}


def _version(reply: Mapping[str, Any]) -> str:
    return str(reply.get("CopyObjectResult", reply).get("ETag", "")).strip('"')


def _is_hollow(reply: Mapping[str, Any]) -> bool:
    """How SeaweedFS answers for a directory."""
    return reply.get("ETag") == '""' and not reply.get("ContentLength")


def _take_expires(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    if EXPIRES in params:
        context[EXPIRES] = params.pop(EXPIRES)


def _send_expires(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    if EXPIRES in context:
        params["headers"]["Expires"] = context[EXPIRES]


def _may_blame_the_keys(error: Exception) -> bool:
    """The reply to a ``HEAD`` has no code but its status."""
    code = error.response.get("Error", {}).get("Code") if isinstance(error, ClientError) else "403"
    return code in (*_BAD_KEYS, "400", "403")


def _translate(error: Exception) -> RequestError:
    if isinstance(error, ParamValidationError):
        if "Invalid bucket name" in str(error):
            return RequestError(BAD_INPUT, "that is not a valid name for a bucket")
        return RequestError(400, str(error))
    if isinstance(error, IncompleteReadError):
        return RequestError(None, str(error))
    if not isinstance(error, ClientError):
        return wire.no_reply(error)
    detail = error.response.get("Error", {})
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    code = detail.get("Code", "")
    cause = f"{status} {'' if code.isdigit() else f'{code}: '}{detail.get('Message', '')}"
    if code == "NoSuchBucket":
        return RequestError(NO_BUCKET, cause)
    if code == "InvalidObjectState":
        return RequestError(400, cause, advice=f"it is archived: {ARCHIVED}")
    if code == "PreconditionFailed":
        return RequestError(UNMET, cause)
    racing = status == 409 and code in ("ConditionalRequestConflict", "OperationAborted", "409")
    return RequestError(status, cause, transient=True if racing or code in _TRANSIENT else None)
