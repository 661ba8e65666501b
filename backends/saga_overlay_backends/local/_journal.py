"""A transaction's own file: its lock, claims, records and verdicts. See docs/format.md."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import stat
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from saga_overlay.backend import JOURNAL_BYTES, JournalError, RefusedError, Verdict
from saga_overlay_backends.local import _sharing as sharing
from saga_overlay_backends.local._space import Space
from saga_overlay_backends.local._system import Owned, Place, flush, refresh_open, write_all

FORMAT: Final = 2
CLAIM: Final = b"claim"
RECORD: Final = b"record"
VERDICT: Final = b"verdict"
#: Before the name of a journal that is not ready. Anyone may delete that one.
TEMPORARY: Final = "new-"
_ORIGIN: Final = b"origin"
_HEADER: Final = b"saga-overlay journal, format %d\n" % FORMAT
_ANY_HEADER: Final = re.compile(rb"saga-overlay journal, format (\d{1,9})\n")
_VERDICTS: Final = {verdict.encode(): verdict for verdict in Verdict}

_held: weakref.WeakSet[JournalFile] = weakref.WeakSet()


def _drop_inherited_locks() -> None:
    # A forked child shares the lock, and would keep a dead parent's transaction alive.
    for journal in list(_held):
        with contextlib.suppress(OSError):
            os.close(journal.descriptor)
        journal.descriptor = -1
    _held.clear()


os.register_at_fork(after_in_child=_drop_inherited_locks)


@dataclass
class Contents:
    """The intact lines at the start of a journal."""

    origin: bytes | None = None
    claims: list[bytes] = field(default_factory=list)
    records: list[bytes] = field(default_factory=list)
    #: Each with the offset of its line.
    verdicts: list[tuple[Verdict, int]] = field(default_factory=list)
    last_record: tuple[bytes, int] | None = None
    length: int = 0
    claims_end: int = 0


def _checksum(offset: int, start: bytes, rest: bytes = b"") -> bytes:
    # Seeded with the offset, so that a line that was moved fails too.
    return b"%08x" % zlib.crc32(rest, zlib.crc32(start, offset & 0xFFFFFFFF))


def _line(kind: bytes, payload: bytes, offset: int) -> bytes:
    return b"%s %s %s\n" % (_checksum(offset, kind + b" ", payload), kind, payload)


def _open(place: Place, flags: int) -> int:
    try:
        return place.open(flags)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.EISDIR, errno.ENXIO):
            raise JournalError("it is not a regular file") from None
        raise


def _create(place: Place, *, shared: bool) -> int:
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
    if not shared:
        return place.open(flags)
    # It gets its name last, because a journal that others cannot read stops them all.
    temporary = Place(place.directory, TEMPORARY + place.name)
    while True:
        descriptor = temporary.open(flags, 0o600)
        try:
            sharing.share(descriptor, place.directory)
            temporary.rename(place)
            return descriptor
        except FileNotFoundError:  # Someone took it for what a kill has left.
            os.close(descriptor)
        except BaseException:
            os.close(descriptor)
            temporary.unlink()
            raise


def reading(place: Place) -> Owned:
    return Owned(_open(place, os.O_RDONLY))


def read(descriptor: int) -> bytes:
    refresh_open(descriptor)  # Or a client's cached size could hide another machine's claim.
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise JournalError("it is not a regular file")
    if status.st_size > JOURNAL_BYTES:
        raise JournalError(f"it is larger than {JOURNAL_BYTES} bytes")
    data = b""
    while len(data) < status.st_size and (
        more := os.pread(descriptor, status.st_size - len(data), len(data))
    ):
        data += more
    return data


def parse(data: bytes) -> Contents:
    contents = Contents()
    header = _ANY_HEADER.match(data)
    if header is None:
        return contents
    if not 1 <= (found := int(header[1])) <= FORMAT:
        raise JournalError(
            f"it has format {found}, and this release reads up to {FORMAT}", newer=found > FORMAT
        )
    offset = header.end()
    while (end := data.find(b"\n", offset)) != -1:
        body = data[offset + 9 : end]
        if data[offset : offset + 9] != _checksum(offset, body) + b" ":
            break
        kind, _, payload = body.partition(b" ")
        if kind == CLAIM:
            contents.claims.append(payload)
            contents.claims_end = end + 1
        elif kind == RECORD:
            contents.records.append(payload)
            contents.last_record = payload, offset
        elif kind == VERDICT and payload in _VERDICTS:
            contents.verdicts.append((_VERDICTS[payload], offset))
        elif kind == _ORIGIN:
            contents.origin = payload
        else:
            break
        offset = contents.length = end + 1
    return contents


def check_whole(contents: Contents, size: int, sealed: int) -> None:
    """A crash can only tear what was not flushed yet, and the seal says how much was."""
    if size < sealed:
        raise JournalError(f"it is cut off at byte {size} of at least {sealed}")
    if contents.length < sealed:
        raise JournalError(f"it was edited or damaged at byte {contents.length}")


def origin_of(state: os.stat_result, journal: os.stat_result) -> bytes:
    """Survives a rename of the tree and a reboot, and not a copy."""
    return b"%d:%d" % (state.st_ino, journal.st_ino)


def is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


class JournalFile:
    """A journal, held under its exclusive lock."""

    def __init__(self, descriptor: int, durable: bool) -> None:
        self.descriptor = descriptor
        self.length = 0
        self.claims_end = 0
        #: Those that were written through this object. Each is here before it is in the file.
        self.claims: tuple[bytes, ...] = ()
        self.verdicts: list[tuple[Verdict, int]] = []
        #: With its offset, if it may be a note that was left to the verdict's flush.
        self._last_record: tuple[bytes, int] | None = None
        self._durable = durable
        self._preamble = b""
        self._unsure = False
        _held.add(self)

    @classmethod
    def create(cls, space: Space, durable: bool, *, remote: bool) -> JournalFile:
        while True:
            journal = cls(_create(space.journal, shared=space.shared), durable)
            try:
                fcntl.flock(journal.descriptor, fcntl.LOCK_EX)
                # Until it was locked it looked dead, and someone may have swept it away.
                if status := journal._status_at(space.journal, remote):
                    origin = origin_of(space.status, status)
                    journal._preamble = _HEADER + _line(_ORIGIN, origin, len(_HEADER))
                    return journal
            except BaseException:
                journal.close()
                raise
            journal.close()

    @classmethod
    def take_over(
        cls, place: Place, durable: bool, *, create: bool, remote: bool
    ) -> JournalFile | None:
        try:
            journal = cls(_open(place, os.O_RDWR | os.O_CREAT * create), durable)
        except FileNotFoundError:
            return None
        try:
            if create and sharing.is_shared(os.fstat(place.directory)):
                sharing.share(journal.descriptor, place.directory)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(journal.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if journal._status_at(place, remote):
                    return journal
        except BaseException:
            journal.close()
            raise
        journal.close()
        return None

    def append(self, kind: bytes, payload: bytes) -> int:
        """Write after the last whole line, and return the offset of the new one."""
        lead = b"" if self.length else self._preamble
        offset = self.length + len(lead)
        data = lead + _line(kind, payload, offset)
        if kind == CLAIM:
            self.claims += (payload,)
        write_all(self.descriptor, data, self.length)
        self.length += len(data)
        if kind == CLAIM:
            self.claims_end = self.length
        return offset

    def note(self, payload: bytes) -> None:
        self._last_record = payload, self.append(RECORD, payload)

    def record_verdict(self, round: int, verdict: Verdict, flushed: int) -> Verdict:
        """The first ``flushed`` bytes are known to be on the disk."""
        self.settle()
        if round < len(self.verdicts):
            verdict, offset = self.verdicts[round]
            # After a flush has failed, the next one succeeds without writing. So write it again,
            # if there is room: on a full btrfs there is none even for that.
            with contextlib.suppress(OSError):
                if self._last_record and (at := self._last_record[1]) >= flushed:
                    write_all(self.descriptor, _line(RECORD, self._last_record[0], at), at)
                write_all(self.descriptor, _line(VERDICT, verdict.encode(), offset), offset)
        else:
            self._unsure = True
            try:
                self.verdicts.append((verdict, self.append(VERDICT, verdict.encode())))
                self._unsure = False
            except OSError as error:
                self.settle()
                if round < len(self.verdicts):
                    raise
                raise RefusedError(
                    f"cannot record the decision: {error.strerror}; check the storage"
                ) from error
        self.flush()
        return verdict

    def settle(self) -> None:
        """Find out whether a verdict whose write failed is there all the same."""
        if self._unsure:
            self.adopt(parse(read(self.descriptor)))
            self._unsure = False

    def adopt(self, contents: Contents) -> None:
        self.length, self.verdicts = contents.length, contents.verdicts
        self.claims_end, self._last_record = contents.claims_end, contents.last_record

    def clear(self) -> None:
        os.ftruncate(self.descriptor, 0)
        self.length = self.claims_end = 0
        self.claims, self._last_record = (), None

    def flush(self) -> None:
        if self._durable:
            flush(self.descriptor)

    def close(self, closer: Callable[[int], object] = os.close) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        _held.discard(self)
        if descriptor != -1:
            try:
                # Closing is not enough while a child, between fork and exec, has a copy.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            finally:
                closer(descriptor)

    def _status_at(self, place: Place, remote: bool) -> os.stat_result | None:
        """``None`` unless that is still its name."""
        if remote:  # There a stat is answered from this client's cache, and an open is not.
            try:
                with reading(place) as descriptor:
                    refresh_open(descriptor)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
                return None
        status = place.stat()
        return status if status and os.path.samestat(status, os.fstat(self.descriptor)) else None
