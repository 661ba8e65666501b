"""The ``version`` of a local file's entry, as the journal has it. See docs/format.md."""

from __future__ import annotations

import os
from typing import Final

from msgspec import Struct

from saga_overlay.backend import Entry

BARE: Final = "-"
RACY: Final = "?"


def signature(status: os.stat_result) -> str:
    """What a write, chmod or chown changes, and a rename does not."""
    return (
        f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:"
        f"{status.st_mode}:{status.st_uid}:{status.st_gid}:"
    )


def has_signature(entry: Entry, status: os.stat_result) -> bool:
    return entry.version.startswith(signature(status))


def has_stamp(entry: Entry, status: os.stat_result) -> bool:
    """Whether it has the change time too."""
    return entry.version.rstrip(BARE + RACY) == f"{signature(status)}{status.st_ctime_ns}"


class Version(Struct, frozen=True, gc=False):
    """It is read from a journal, so it may be damaged. Then it matches no file."""

    #: As :func:`signature` gave it.
    signature: str
    #: A stored file's change time. Of a new file, the mark of its ACL if it has one.
    stamp: str
    #: The file had no extended attributes.
    bare: bool

    @classmethod
    def of(cls, entry: Entry) -> Version:
        fields, colon, last = entry.version.rpartition(":")
        return cls(fields + colon, last.rstrip(BARE + RACY), BARE in last[1:])

    @property
    def inode(self) -> str:
        return self.signature.partition(":")[0]

    @property
    def modified(self) -> int | None:
        """In microseconds."""
        return _microseconds("".join(self.signature.split(":")[2:3]))

    @property
    def changed(self) -> int | None:
        """In microseconds. A rename or ``cp -p`` leaves the modification time, but not this."""
        return _microseconds(self.stamp)

    @property
    def owners(self) -> tuple[int, ...]:
        """The user and the group."""
        ids = self.signature.split(":")[4:6]
        return tuple([int(id) for id in ids if id.isdecimal() and len(id) < 11])

    def has_group(self, group: int) -> bool:
        return self.signature.endswith(f":{group}:")

    def has_access_of(self, status: os.stat_result) -> bool:
        """Whether it had this mode, user and group."""
        return self.signature.endswith(f":{status.st_mode}:{status.st_uid}:{status.st_gid}:")


def _microseconds(nanoseconds: str) -> int | None:
    return int(nanoseconds) // 1000 if nanoseconds.isdecimal() and len(nanoseconds) < 21 else None
