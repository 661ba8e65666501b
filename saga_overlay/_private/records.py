"""What a draft has to say of one path, and how that is read back."""

from __future__ import annotations

import copy
import hashlib
import io
from collections.abc import Collection, Iterator
from typing import Annotated, BinaryIO, Final, Literal

from msgspec import Meta, Struct

from saga_overlay._changes.content import chunks
from saga_overlay._changes.deltas import bit_to_be
from saga_overlay._model.errors import ConflictError, ConflictReason, SagaError
from saga_overlay._model.links import is_link_target
from saga_overlay._model.paths import ancestors, is_valid, is_within
from saga_overlay._private import entries
from saga_overlay._private.folder import Folder
from saga_overlay.backend import MISSING, Backend, Entry, Kind, Readable, link_entry

#: So much of a file's end is in its record. That spares a small file a second entry.
INLINE_BYTES: Final = 64 << 10

_Mode = Annotated[int, Meta(ge=0, le=0o7777)]


class Piece(Struct, frozen=True, omit_defaults=True, gc=False):
    """Content. It is in a blob, which never changes, or else it follows the record's header."""

    size: Annotated[int, Meta(ge=0, le=1 << 62)]
    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    blob: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")] | None = None


class Record(entries.Header, frozen=True, kw_only=True, omit_defaults=True):
    path: str
    #: What becomes of the file or link. Without one, the record is about a directory alone.
    action: Literal["write", "append", "link", "delete"] | None = None
    #: What the store had when the draft first changed it. An append rests on nothing.
    base: Entry = MISSING
    pieces: tuple[Piece, ...] = ()
    link: str | None = None
    #: The stored file that it was moved from, and what that was then.
    like: str | None = None
    origin: Entry = MISSING
    #: The stored file at this path was moved, so another record may be all that is left of it.
    moved: bool = False
    #: The stored file, or directory above it, that kept others out when this was drafted.
    closed_by: str | None = None
    #: As in :class:`Staging`.
    mode: _Mode | None = None
    executable: bool | None = None
    readers: int | None = None
    group: int | None = None
    force: bool = False
    removes_directory: bool = False
    #: It makes a directory, like this stored one.
    makes_directory: str | None = None
    directory_mode: _Mode | None = None

    @property
    def is_leaf(self) -> bool:
        """Whether the draft has a file or a link here."""
        return self.action not in (None, "delete")

    @property
    def is_there(self) -> bool:
        return self.is_leaf or self.makes_directory is not None

    @property
    def replaces_directory(self) -> bool:
        """Whether another directory, with rights of its own, is moved in place of a stored one."""
        return self.removes_directory and self.makes_directory not in (None, self.path)

    def entry(self, stored: Entry) -> Entry:
        """That of its file or link. It has a digest only if that is known unread."""
        if self.link is not None:
            return link_entry(self.link)
        like = self.origin if self.like else stored if stored.kind is Kind.FILE else MISSING
        start = like.size if self.action == "append" else 0
        bit, mode = bit_to_be(like, self.mode, self.executable), self.mode or like.mode
        if mode is None and self.readers is not None and self.readers & 0o044 != 0o044:
            mode = 0o600
        if mode is not None and bool(bit) != bool(mode & 0o100):
            mode = mode | (mode & 0o444) >> 2 if bit else mode & ~0o111
        return Entry(
            kind=Kind.FILE,
            size=start + sum(piece.size for piece in self.pieces),
            sha256=self.pieces[0].sha256 if len(self.pieces) == 1 and not start else None,
            mode=mode,
            executable=None if mode else bool(bit),
        )


def decode(folder: Folder, data: bytes) -> tuple[Record, bytes]:
    """What is read back is untrusted, and is checked like a user's input."""
    record, tail = entries.decode(data, Record, folder.damaged)
    others = record.like, record.makes_directory, record.closed_by
    named = [name for name in others if name is not None]
    if (
        not all(map(is_valid, [record.path, *named]))
        or (record.action == "link") != (record.link is not None and is_link_target(record.link))
        or (record.action != "link" and record.link is not None)
        or (record.action in ("write", "append")) != bool(record.pieces)
        or any(piece.blob is None for piece in record.pieces[:-1])
    ):
        raise folder.damaged("it makes no sense")
    return record, tail


class Records:
    """Reads them as they are now, committed or not. Everything here blocks."""

    def __init__(self, backend: Backend, folder: Folder) -> None:
        self.backend = backend
        #: What it reads the store through.
        self.files: Readable = backend
        self.folder = folder
        #: By entry, with its version, where that proves a record to be unchanged.
        self._known: dict[str, tuple[str, Record]] = {}

    def through(self, files: Readable) -> Records:
        """The same, as another view of the store shows them."""
        other = copy.copy(self)
        other.files = files
        return other

    def at(self, paths: Collection[str]) -> dict[str, Record]:
        names = {path: self.folder.record(path) for path in paths if path}
        found = self._fetch(names.values())
        return {path: found[name] for path, name in names.items() if name in found}

    def names_below(self, prefix: str) -> list[str]:
        listing = self.files.scan(self.folder.below(prefix))
        return [name for name, kind in listing.items() if kind is Kind.FILE]

    def below(self, prefix: str) -> list[Record]:
        with self.files.one_look():
            names, known = self.names_below(prefix), self._known.copy()
            familiar = [name for name in names if name in known]
            now = self.files.inspect(familiar, digest=False) if familiar else {}
            same = {n: known[n][1] for n, entry in now.items() if entry.version == known[n][0]}
            found = same | self._fetch([name for name in names if name not in same])
        return [record for record in found.values() if self.is_below(record.path, prefix)]

    def has_below(self, prefix: str) -> bool:
        """Whether the draft has a file, link or directory of its own below a path."""
        names, start, step = self.names_below(prefix), 0, 1
        while some := names[start : start + step]:
            records = self._fetch(some).values()
            if any(record.is_there and self.is_below(record.path, prefix) for record in records):
                return True
            start, step = start + step, 4 * step
        return False

    def is_below(self, path: str, prefix: str) -> bool:
        fold = self.folder.fold or str
        return is_within(fold(path), fold(prefix)) and fold(path) != fold(prefix)

    def tail(self, record: Record) -> bytes:
        """The piece that is in the record itself."""
        found: list[bytes] = []
        if record.pieces and record.pieces[-1].blob is None:
            name = self.folder.record(record.path)
            entries.fetch(self.files, [name], lambda _, data: found.append(data))
            now, tail = decode(self.folder, found[0]) if found else (None, b"")
            if now != record:
                raise ConflictError(ConflictReason.DRIFT, [record.path])
            return b"".join(self.checked(record, record.pieces[-1], io.BytesIO(tail)))
        return b""

    def content(self, record: Record, tail: bytes | None = None) -> Iterator[bytes]:
        """All its pieces. A conflict means that the record has been replaced meanwhile."""
        for piece in record.pieces:
            if piece.blob is None and tail is None:
                yield self.tail(record)
            elif piece.blob is None:
                yield from self.checked(record, piece, io.BytesIO(tail or b""))
            elif isinstance(file := self.files.open(self.folder.blob(piece.blob)), Kind):
                raise self.lacks_blob(record)
            else:
                with file:
                    yield from self.checked(record, piece, file)

    def checked(self, record: Record, piece: Piece, file: BinaryIO) -> Iterator[bytes]:
        digest, size = hashlib.sha256(), 0
        for chunk in chunks(file):
            digest.update(chunk)
            size += len(chunk)
            yield chunk
        if (size, digest.hexdigest()) != (piece.size, piece.sha256):
            raise self.folder.damaged("the content does not match its digest", record.path)

    def lacks_blob(self, record: Record) -> SagaError:
        """A blob is erased only after its record has changed, or the draft has ended."""
        head = self.files.inspect([self.folder.head], digest=False)[self.folder.head]
        if head.kind is Kind.FILE and self.at([record.path]).get(record.path) == record:
            return self.folder.damaged("the content is missing", record.path)
        return ConflictError(ConflictReason.DRIFT, [record.path])

    def _fetch(self, names: Collection[str]) -> dict[str, Record]:
        found: dict[str, Record] = {}

        def take(name: str, data: bytes) -> None:
            found[name] = decode(self.folder, data)[0]

        for name, entry in entries.fetch(self.files, names, take).items():
            if entry.version:
                self._known[name] = entry.version, found[name]
            else:
                self._known.pop(name, None)
        return found


def above(path: str, records: dict[str, Record]) -> Record | None:
    """The nearest record that makes or deletes a file or link where a path has a parent."""
    found = (records.get(parent) for parent in ancestors(path))
    return next((record for record in found if record and record.action), None)
