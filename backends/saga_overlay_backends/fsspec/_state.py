"""The objects in the state directory: their names, and the envelope around each record."""

from __future__ import annotations

import contextlib
import hashlib
import re
import secrets
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

import msgspec
from msgspec import Struct

from saga_overlay.backend import (
    JOURNAL_BYTES,
    STATE_DIRECTORY,
    VACANT,
    Attributes,
    Journal,
    JournalError,
    Kind,
    Stat,
    Verdict,
)
from saga_overlay_backends.fsspec._content import Stored
from saga_overlay_backends.fsspec._drivers.base import PLAIN
from saga_overlay_backends.fsspec._remote import Fence, Remote, UnmetError, WriteStatus

FORMAT: Final = 1
#: Leases and claims. Every transaction lists this, so only the flag and their cache join them.
OPEN: Final = f"{STATE_DIRECTORY}/open/"
#: Says that the store has a neighbour.
FLAG: Final = f"{OPEN}neighbours"
DATA: Final = f"{STATE_DIRECTORY}/data/"
VERDICTS: Final = f"{STATE_DIRECTORY}/verdicts/"
STORE_IDS: Final = f"{STATE_DIRECTORY}/badges/"
ARTIFACTS: Final = f"{STATE_DIRECTORY}/recovery/"
HISTORY: Final = f"{STATE_DIRECTORY}/history/"
#: Empty objects, named after the ranks of the latest history entries.
CLOCK: Final = f"{STATE_DIRECTORY}/clock/"

#: Records that are read side by side.
_AT_ONCE: Final = 16
_HIDDEN: Final = 50_000
_SECRET = re.compile(r"(?<=\.)[0-9a-f]{32}(?=\.tar\Z|\Z)")
_NAME = re.compile(r"([0-9a-f]{24})\.([a-z]+)-([0-9]{1,18})")


class Header(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    #: Makes each write's bytes its own.
    nonce: str = ""
    #: A digest of the root that it was written under.
    origin: str = ""
    lease: float = 0.0
    #: A CRC-32 of the record's name and payload.
    checksum: int = 0


class _Version(Struct):
    format: int


def parse_name(key: str) -> tuple[str, str, int] | None:
    """The transaction, kind and number in a key such as ``<id>.claim-0``."""
    found = _NAME.fullmatch(key.rpartition("/")[2])
    return found and (found[1], found[2], int(found[3]))


def unguessable() -> str:
    """For the name of what holds content. Where reading is public and listing is not, it hides."""
    return secrets.token_hex(16)


def is_claim(key: str) -> bool:
    return (name := parse_name(key)) is not None and name[1] == "claim"


def is_backup(key: str) -> bool:
    return key.startswith(DATA) and key.rpartition("/")[2][25:].startswith(("pack-", "backup-"))


@dataclass(frozen=True)
class State:
    """The private objects of one transaction."""

    remote: Remote
    id: str
    lease: float

    @property
    def scratch(self) -> str:
        return f"{DATA}{self.id}.scratch-"

    @property
    def ending(self) -> str:
        """The time follows."""
        return f"{VERDICTS}{self.id}.ending-at-"

    def owner(self, epoch: int) -> str:
        return f"{OPEN}{self.id}.owner-{epoch}"

    def claim(self, number: int) -> str:
        return f"{OPEN}{self.id}.claim-{number}"

    def record(self, number: int) -> str:
        return self.data(f"record-{number}")

    def verdict(self, round: int) -> str:
        return f"{VERDICTS}{self.id}.round-{round}"

    def data(self, name: str) -> str:
        return f"{DATA}{self.id}.{name}"

    def hide(self, name: str) -> str:
        """A new key for a name of a backup, whose ``*`` stands for what no record tells."""
        self._remember({self.data(name): (key := self.data(name.replace("*", unguessable())))})
        return key

    def backup(self, name: str) -> str:
        """The key of such a name. If there is none, one that nothing is at."""
        if "*" not in name:
            return self.data(name)
        if (key := self.remote.hidden.get(self.data(name))) is None:
            self._remember(found := {_SECRET.sub("*", key): key for key in self.keys(DATA)})
            key = found.get(self.data(name))
        return key or self.data(name.replace("*", "gone"))

    def artifacts(self) -> list[str]:
        return sorted(self.keys(ARTIFACTS))

    def _remember(self, keys: dict[str, str]) -> None:
        if len(self.remote.hidden) > max(_HIDDEN, 2 * len(keys)):
            self.remote.hidden.clear()
        self.remote.hidden.update(keys)

    def kept(self, name: str) -> str:
        return f"{STATE_DIRECTORY}/kept/{self.id}/{name}"

    def mark_kept(self) -> None:
        """Say when versions were kept, which may be long after the transaction began."""
        self.put(self.kept(f"kept-at-{int(time.time())}"), b"")

    def raise_flag(self) -> None:
        if self.remote.head(FLAG) is None:
            self.put(FLAG, self.wrap(FLAG, b""))

    def keys(self, folder: str) -> list[str]:
        listing = self.remote.list(f"{folder}{self.id}.")
        return [key for key, stat in listing.items() if stat.kind is Kind.FILE]

    def record_numbers(self) -> list[int]:
        names = filter(None, map(parse_name, self.keys(DATA)))
        return sorted(number for _, kind, number in names if kind == "record")

    def wrap(self, key: str, payload: bytes) -> bytes:
        header = Header(
            nonce=secrets.token_hex(8),
            origin=self.origin,
            lease=self.lease,
            checksum=_checksum(key, payload),
        )
        return msgspec.json.encode(header) + b"\n" + payload

    def read(self, key: str) -> tuple[Header, bytes] | None:
        """A record's header and payload, or :class:`JournalError`."""
        if (found := self.download(key)) is None:
            return None
        line, _, payload = found[1].partition(b"\n")
        name = key.rpartition("/")[2]
        try:
            if (format := msgspec.json.decode(line, type=_Version).format) != FORMAT:
                raise JournalError(
                    f"{name} has format {format}, and this release reads format {FORMAT}",
                    newer=format > FORMAT,
                )
            header = msgspec.json.decode(line, type=Header)
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise JournalError(f"{name} is malformed") from None
        if header.checksum != _checksum(key, payload):
            raise JournalError(f"{name} does not match its checksum")
        return header, payload

    def download(self, key: str) -> tuple[Stat, bytes] | None:
        if (found := self.remote.get(key)) is None or found[0].kind is not Kind.FILE:
            return None
        stat, data = found
        if stat.size > JOURNAL_BYTES:
            raise JournalError(f"{key} is larger than {JOURNAL_BYTES} bytes")
        return stat, b"".join([data, *Stored(self.remote, key, stat).chunks(len(data))])

    def put(
        self,
        key: str,
        data: bytes,
        *,
        attributes: Attributes = PLAIN,
        exclusive: bool = False,
        fence: Fence | None = None,
        write_status: WriteStatus | None = None,
    ) -> None:
        """With ``exclusive``, raises :class:`UnmetError` if someone else wrote the key first."""
        remote = self.remote
        expect = VACANT if exclusive and remote.features.creates_whole else None
        if exclusive and expect is None and remote.head(key) is not None:
            raise UnmetError(key)

        def landed() -> Stat | None:
            found = self.download(key)
            return found[0] if found and found[1] == data else None

        remote.write(
            key,
            lambda: remote.driver.put(key, data, attributes, expect, self.scratch),
            landed,
            fence=fence,
            write_status=write_status,
        )

    def read_verdict(self, round: int) -> Verdict | None:
        try:
            found = self.read(self.verdict(round))
            return found and Verdict(found[1].decode())
        except ValueError:
            raise JournalError("its verdict is not one") from None
        except JournalError as error:
            # Where a write can be cut short, this one was, and so was never acted on.
            if error.newer or self.remote.driver.atomic:
                raise
            return None

    def journal(self) -> Journal:
        """The verdicts are read first: they are deleted last, so they cover the records."""
        verdicts = [v for v in self.remote.each(self.read_verdict, [0, 1]) if v is not None]
        numbers = self.record_numbers()
        if committed := verdicts[-1:] == [Verdict.COMMIT]:
            # Its records are deleted in any order, once its history is written.
            verdicts = [Verdict.COMMIT]
        if 0 not in numbers:
            return Journal(verdicts=[v for v in verdicts if v is not Verdict.ASK])
        records, copied, size = [], False, 0
        for number, found in self._records(numbers[-1] + 1):
            if isinstance(found, JournalError):
                torn = number == numbers[-1] and not self.remote.driver.atomic
                if found.newer or not (committed or torn):
                    raise found
                break
            if (size := size + len(found[1])) > JOURNAL_BYTES:
                raise JournalError(f"it is larger than {JOURNAL_BYTES} bytes")
            records.append(found[1])
            copied |= found[0].origin != self.origin
        # A copy of a bucket is not made in one instant, so a claim that it lacks proves nothing.
        unclaimed = not (committed or copied or any(map(is_claim, self.keys(OPEN))))
        return Journal(records=records, verdicts=verdicts, copied=copied, unclaimed=unclaimed)

    def _records(self, count: int) -> Iterator[tuple[int, tuple[Header, bytes] | JournalError]]:
        def read(number: int) -> tuple[Header, bytes] | JournalError:
            try:
                found = self.read(self.record(number))
            except JournalError as error:
                return error
            return found or JournalError(f"its record {number} is gone")

        for start in range(0, count, _AT_ONCE):
            numbers = range(start, min(start + _AT_ONCE, count))
            yield from zip(numbers, self.remote.each(read, numbers), strict=True)

    def uploads(self, keys: list[str]) -> list[tuple[str, str]]:
        """The key and token of each upload that has a record among these keys."""

        def read(key: str) -> list[tuple[str, str]]:
            with contextlib.suppress(JournalError, ValueError, msgspec.DecodeError):
                if found := self.read(key):
                    target, token = msgspec.json.decode(found[1], type=tuple[str, str])
                    return [(target, token)] if ".." not in target.split("/") else []
            return []

        marked = [key for key in keys if key.startswith(self.data("upload-"))]
        return [upload for found in self.remote.each(read, marked) for upload in found]

    def abandon(self, uploads: list[tuple[str, str]]) -> None:
        remote = self.remote
        remote.each(
            lambda up: remote.repeat("clean up", up[0], lambda: remote.driver.abandon(*up)),
            uploads,
        )

    @property
    def origin(self) -> str:
        return hashlib.sha256(self.remote.driver.root.encode()).hexdigest()[:16]


def _checksum(key: str, payload: bytes) -> int:
    return zlib.crc32(payload, zlib.crc32(key.rpartition("/")[2].encode()))
