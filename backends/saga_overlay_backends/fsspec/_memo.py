"""What the journal keeps of each operation, so that another process can undo it."""

from __future__ import annotations

import re
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from saga_overlay.backend import Attributes, Entry, JournalError, Operation, Stat
from saga_overlay_backends.fsspec._drivers.base import PLAIN

#: The key of user metadata that says which operation wrote an object.
NONCE: Final = "saganonce"

_FORMAT: Final = 2
_Count = Annotated[int, Meta(ge=0)]


class Saved(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A version that was displaced, and where its backup is."""

    name: Annotated[str, Meta(pattern=r"\A(pack-[0-9]+(\.\*)?\.tar|backup-[0-9]+(\.\*)?)\Z")]
    #: Where it starts, if it is in a pack.
    offset: _Count | None = None
    size: _Count
    #: A large file is not fetched just for this.
    sha256: str | None = None
    version: str
    #: As :func:`modified` gave it.
    modified: int | None = None
    attributes: Attributes = PLAIN
    #: In place of a digest: the store's location, and the version that the backup had there.
    copy: tuple[str, str] | None = None


class Memo(Struct, frozen=True, kw_only=True, omit_defaults=True):
    #: In format 1 a backup's name was all of its key, and there were no tags.
    format: int = 1
    batch: _Count
    base: Saved | None = None
    #: The base of the path's first operation, if this is a later one.
    origin: Saved | None = None
    #: If it writes a moved file that has no digest: the backup of that file.
    source: Saved | None = None
    #: It removes a directory that the transaction itself made.
    made: bool = False

    def encode(self) -> str:
        return msgspec.json.encode(replace(self, format=_FORMAT)).decode()

    @classmethod
    def of(cls, operation: Operation) -> Memo:
        try:
            memo = msgspec.json.decode(operation.memo, type=cls)
        except (msgspec.DecodeError, RecursionError):
            raise JournalError(f"its entry for {operation.path!r} makes no sense") from None
        if memo.format > _FORMAT:
            raise JournalError(f"its entry for {operation.path!r} has a newer format", newer=True)
        return memo


def nonce(id: str, batch: int, sha256: str | None = None) -> str:
    """A batch writes each key once, so this tells that write from every other.

    That of a blob ends in its digest, which whoever else writes the object drops.
    """
    return f"{id}-{batch}-{sha256}" if sha256 else f"{id}-{batch}"


def batch_of(id: str, stat: Stat) -> int | None:
    """Which batch of a transaction wrote an object, if any did."""
    text = stat.attributes.metadata.get(NONCE, "") if stat.attributes else ""
    writer, batch, *_ = f"{text}-".split("-")
    return int(batch) if writer == id and batch.isdecimal() else None


def modified(stat: Stat) -> int | None:
    """In microseconds. A server may round to seconds, but no write is older than its writer."""
    if stat.modified is None:
        return None
    writer = re.match("[0-9a-f]{14}", (stat.attributes or PLAIN).metadata.get(NONCE, ""))
    return max(int(stat.modified * 1e6), int(writer[0], 16) if writer else 0)


def was_written_as(stat: Stat, entry: Entry) -> bool:
    metadata = {name.lower(): text for name, text in (stat.attributes or PLAIN).metadata.items()}
    return (stat.size, metadata.get(NONCE, "").split("-")[2:]) == (entry.size, [entry.sha256])


def private_like(attributes: Attributes) -> Attributes:
    """A backup has all that decides who may read its original. The journal has the rest.

    It is short-lived, and a cold storage class would be charged for months.
    """
    headers = {k: v for k, v in attributes.headers.items() if k.startswith(("encryption", "acl"))}
    return Attributes(headers=headers, mode=attributes.mode, tags=attributes.tags)
