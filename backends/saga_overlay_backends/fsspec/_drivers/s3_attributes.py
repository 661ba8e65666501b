"""All that an S3 object has besides its content: as replies tell it, and as requests take it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Final
from urllib.parse import quote, urlencode

from saga_overlay.backend import Attributes, Stat

_HEADERS: Final = {
    "content-type": "ContentType",
    "content-encoding": "ContentEncoding",
    "content-language": "ContentLanguage",
    "content-disposition": "ContentDisposition",
    "cache-control": "CacheControl",
    "redirect": "WebsiteRedirectLocation",
    "storage-class": "StorageClass",
    "encryption": "ServerSideEncryption",
    "encryption-key": "SSEKMSKeyId",
}
#: An argument of our own. botocore's takes only a date, and the header may be any text.
EXPIRES: Final = "RawExpires"
_GRANTS: Final = {
    "READ": "GrantRead",
    "READ_ACP": "GrantReadACP",
    "WRITE_ACP": "GrantWriteACP",
    "FULL_CONTROL": "GrantFullControl",
}
_GRANTEES: Final = {"ID": "id", "URI": "uri", "EmailAddress": "emailAddress"}
_OPEN: Final = ("public-read", "public-read-write", "authenticated-read")
ARCHIVED: Final = (
    "restore it and copy it into another storage class, or change it with another tool"
)


def stat_of(reply: Mapping[str, Any], size: int, *, complete: bool) -> Stat:
    headers = {name: reply[field] for name, field in _HEADERS.items() if reply.get(field)}
    if expires := reply.get("ExpiresString"):
        headers["expires"] = expires
    if reply.get("BucketKeyEnabled"):
        headers["encryption-bucket-key"] = "true"
    if (tier := headers.get("storage-class")) == "STANDARD":
        del headers["storage-class"]
    metadata = {name.lower(): value for name, value in reply.get("Metadata", {}).items()}
    # A version in an archive class could not be read back, not even to roll it back.
    archived = tier in ("GLACIER", "DEEP_ARCHIVE")
    return Stat(
        size=size,
        version=reply.get("ETag", "").strip('"'),
        attributes=Attributes(headers=headers, metadata=metadata),
        complete=complete and not reply.get("TagCount"),
        tagged=bool(reply.get("TagCount")),
        modified=time.timestamp() if (time := reply.get("LastModified")) else None,
        written=written(time),
        obstacle=f"it is in the archive class {tier}; {ARCHIVED}" if archived else "",
    )


def written(time: datetime | None) -> str:
    """In seconds, since some listings are finer than the header is."""
    return str(int(time.timestamp())) if time else ""


def acl_headers(reply: Mapping[str, Any]) -> dict[str, str]:
    """From the reply to ``GetObjectAcl``."""
    grantees = defaultdict(list)
    for grant in reply.get("Grants", ()):
        who = grant["Grantee"]
        field = next((field for field in _GRANTEES if who.get(field)), None)
        if field and grant["Permission"] in _GRANTS:
            grantees[grant["Permission"]].append(f'{_GRANTEES[field]}="{who[field]}"')
    if grantees in ({}, {"FULL_CONTROL": [f'id="{reply.get("Owner", {}).get("ID")}"']}):
        return {"acl": "private"}
    return {f"acl-{right}": ", ".join(names) for right, names in grantees.items()}


def arguments(attributes: Attributes, *, encrypts: bool) -> dict[str, Any]:
    """``encrypts`` says that the bucket has a default, over which no weaker way may be chosen."""
    headers = attributes.headers
    found: dict[str, Any] = {_HEADERS[n]: text for n, text in headers.items() if n in _HEADERS}
    found |= {field: headers[f"acl-{r}"] for r, field in _GRANTS.items() if f"acl-{r}" in headers}
    if encrypts and headers.get("encryption") == "AES256":
        del found["ServerSideEncryption"]
    optional = {
        "ACL": headers.get("acl"),
        "BucketKeyEnabled": "encryption-bucket-key" in headers,
        "Tagging": urlencode(attributes.tags, quote_via=quote),
        EXPIRES: headers.get("expires"),
    }
    return found | {k: v for k, v in optional.items() if v} | {"Metadata": attributes.metadata}


def over(defaults: Mapping[str, Any], own: Mapping[str, Any], *, private: bool) -> dict[str, Any]:
    """The user's ``s3_additional_kwargs``, under the arguments of one request."""
    defaults, own = dict(defaults), dict(own)
    if defaults.keys() & {"ServerSideEncryption", "SSECustomerKey"}:
        for name in ("ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled"):
            own.pop(name, None)
    # That is the default, and to name it takes a further permission.
    private |= own.pop("ACL", None) is not None
    granted = bool(own.keys() & _GRANTS.values())
    if granted or (private and defaults.get("ACL") in _OPEN):
        defaults.pop("ACL", None)
    for name in _GRANTS.values() if granted or private else ():
        if granted or "uri=" in defaults.get(name, ""):
            defaults.pop(name, None)
    if "Metadata" in own:
        own["Metadata"] = defaults.get("Metadata", {}) | own["Metadata"]
    return defaults | own
