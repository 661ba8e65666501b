"""A transaction's private overlay: what it has staged, and what it has read. No I/O."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from saga_overlay._model import limits
from saga_overlay._model.errors import ConflictError, ConflictReason, InvalidInputError
from saga_overlay._model.paths import ancestors, escaped, is_within
from saga_overlay._protocol.claims import Footprint
from saga_overlay.backend import Entry, Kind, Operation


# Here and in the backend contract, gc=False keeps a large batch from lengthening every collection.
class Blob(Struct, frozen=True, gc=False):
    """Content that was too large for memory, and is in a slot."""

    slot: int
    size: int
    sha256: str


Part: TypeAlias = bytes | Blob
#: Newest first, and linked, so that an append copies nothing and a savepoint can share the rest.
_Chain: TypeAlias = "tuple[Part, _Chain] | None"
Skip: TypeAlias = Callable[[str, Kind], bool]


class StagedFile(Struct, frozen=True, eq=False, gc=False):
    """A file to be: the stored file ``base``, if there is one, followed by the parts."""

    base: str | None = None
    chain: _Chain = None
    #: The stored file whose metadata it takes, if it was moved.
    like: str | None = None
    mode: int | None = None
    executable: bool | None = None
    #: As in :class:`Staging`.
    readers: int | None = None
    group: int | None = None
    force: bool = False
    #: A missing base is a conflict, where for an append it is just an empty file.
    needs_base: bool = False

    def plus(self, part: Part) -> StagedFile:
        return replace(self, chain=(part, self.chain))

    def parts(self) -> list[Part]:
        parts, link = [], self.chain
        while link is not None:
            part, link = link
            parts.append(part)
        return parts[::-1]


@dataclass
class Staged:
    """The changes that the next publish makes. A draft of ``None`` is a deletion."""

    files: dict[str, StagedFile | None] = field(default_factory=dict)
    #: Directories to remove, unless a draft lies below them.
    removed: set[str] = field(default_factory=set)
    #: Directories that were moved here, each with the stored one whose metadata it takes.
    made: dict[str, str] = field(default_factory=dict)
    #: The modes that directories get if they are new, in place of the usual one.
    modes: dict[str, int] = field(default_factory=dict)
    #: How many files lie below each directory, and how many of ``made`` at or below it.
    below: dict[str, int] = field(default_factory=dict)
    #: Paths that take their metadata from a backup in the history.
    revived: dict[str, tuple[str, Operation]] = field(default_factory=dict)
    #: What the transaction that is being undone left at each path.
    left: dict[str, Entry] = field(default_factory=dict)
    #: Paths whose appends in place are being undone.
    cut: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.files or self.removed or self.made)

    def copy(self) -> Staged:
        return Staged(
            self.files.copy(),
            self.removed.copy(),
            self.made.copy(),
            self.modes.copy(),
            self.below.copy(),
            self.revived,
            self.left,
            self.cut,
        )

    def put(self, path: str, draft: StagedFile | None) -> None:
        if len(self.files) >= limits.FILES and path not in self.files:
            raise too_many_files()
        change = (draft is not None) - (self.files.get(path) is not None)
        if change > 0:
            if self.below.get(path):
                raise InvalidInputError(f"{path!r} is a directory; delete it first")
            self._check_parents(path)
        if change:
            self._count(ancestors(path), change)
        # Files are published in the order in which they were last staged.
        self.files.pop(path, None)
        self.files[path] = draft

    def write(
        self,
        path: str,
        part: Part,
        *,
        mode: int | None = None,
        executable: bool | None = None,
        readers: int | None = None,
        group: int | None = None,
        force: bool = False,
    ) -> None:
        """Replace the content, and keep whatever metadata is staged already.

        The options are those of :class:`Staging`.
        """
        old = self.files.get(path) or _BLANK
        if executable is None and mode is None:
            executable = old.executable
        if mode is None:
            mode = old.mode
        force = force or old.force or self._is_deleted(path)
        self.put(
            path, StagedFile(None, (part, None), old.like, mode, executable, readers, group, force)
        )

    def newest_in_memory(self, among: int) -> list[tuple[str, bytes]]:
        """Of the last so many files, those that have one part, and have it in memory."""
        newest = itertools.islice(reversed(self.files.items()), among)
        return [(path, data) for path, draft in newest if (data := _lone_bytes(draft))][::-1]

    def relieve(self, path: str, data: bytes, blob: Blob) -> bool:
        """Let a blob stand for the same content, if the draft still has it."""
        draft = self.files.get(path)
        if draft is None or _lone_bytes(draft) is not data:
            return False
        self.files[path] = replace(draft, chain=(blob, None))
        return True

    def move(self, source: str, target: str) -> None:
        # Both halves or neither, since one alone is a copy.
        if len(self.files) + sum(p not in self.files for p in (source, target)) > limits.FILES:
            raise too_many_files()
        draft = self.files.get(source) or StagedFile(base=source, needs_base=True)
        self.put(target, replace(draft, like=draft.like or source))
        self.put(source, None)

    def append(self, path: str, part: Part) -> None:
        gone = self.kind(path) is Kind.MISSING
        draft = self.files.get(path) or StagedFile(base=None if gone else path, force=gone)
        self.put(path, draft.plus(part))

    def move_directory(self, source: str, target: str | None) -> None:
        """Move or remove one directory. What is in it is staged separately."""
        like = self.made.pop(source, None)
        if like is not None:
            self._count([source, *ancestors(source)], -1)
        self.removed.add(source)
        mode = self.modes.pop(source, None)
        if target is not None:
            self.modes |= {} if mode is None else {target: mode}
            self.make_directory(target, like=like or source)

    def make_directory(self, path: str, *, like: str) -> None:
        if path not in self.made:
            self._check_parents(path)
            self.made[path] = like
            self._count([path, *ancestors(path)], 1)

    def _is_deleted(self, path: str) -> bool:
        return self.files.get(path, _BLANK) is None

    def _count(self, directories: Iterable[str], change: int) -> None:
        for directory in directories:
            self.below[directory] = self.below.get(directory, 0) + change

    def _check_parents(self, path: str) -> None:
        for parent in ancestors(path):
            if self.files.get(parent) is not None:
                raise InvalidInputError(f"{parent!r} is a file, so {path!r} cannot be in it")

    def kind(self, path: str) -> Kind | None:
        """What is at a path, or ``None`` if that is up to the storage."""
        if self.files.get(path) is not None:
            return Kind.FILE
        if self.below.get(path):
            return Kind.DIRECTORY
        return Kind.MISSING if path in self.files or path in self.removed else None

    def over(self, prefix: str, stored: Mapping[str, Kind]) -> dict[str, Kind]:
        """A stored listing, as it will be after the staged changes. New directories are implied."""
        merged = {}
        for path, kind in stored.items():
            now = self.kind(path)
            if now is not Kind.MISSING:
                merged[path] = now if now is not None and path in self.files else kind
        for path, draft in self.files.items():
            if draft is not None and path != prefix and is_within(path, prefix):
                merged[path] = Kind.FILE
        for path in self.made:
            if path != prefix and is_within(path, prefix):
                merged[path] = Kind.DIRECTORY
        return merged


_BLANK = StagedFile()


def _lone_bytes(draft: StagedFile | None) -> bytes | None:
    part, earlier = (draft and draft.chain) or (None, None)
    return part if isinstance(part, bytes) and earlier is None else None


class Reads:
    """What a transaction has seen of the storage, to be checked again under its claims."""

    def __init__(self) -> None:
        #: An entry without a digest says only that the transaction relies on its kind.
        self.entries: dict[str, Entry] = {}
        self.listings: dict[tuple[str, Skip | None], set[str]] = {}
        #: Paths that the user gave an ``expect=`` for.
        self.expected: set[str] = set()

    def saw(self, path: str, entry: Entry) -> None:
        first = self.entries.get(path)
        if first is not None and not agrees(first, entry):
            raise self.conflict([path])
        if first is None or first.sha256 is None:
            self.entries[path] = entry

    def listed(self, prefix: str, skip: Skip | None, found: Mapping[str, Kind]) -> None:
        # A detached transaction journals these names.
        files = {escaped(path) for path, kind in found.items() if kind is Kind.FILE}
        if moved := self.listings.setdefault((prefix, skip), files) ^ files:
            raise ConflictError(ConflictReason.DRIFT, moved)

    def conflict(self, paths: list[str]) -> ConflictError:
        if failed := self.expected.intersection(paths):
            return ConflictError(ConflictReason.FAILED_EXPECTATION, failed)
        return ConflictError(ConflictReason.DRIFT, paths)

    def published(self, operations: Iterable[Operation]) -> None:
        """Account for the transaction's own changes. From now on parity checks guard those."""
        if not (self.entries or self.listings):
            return
        for operation in operations:
            path = operation.path
            for changed in (path, *ancestors(path)):
                self.entries.pop(changed, None)
            self.expected.discard(path)
            for (prefix, skip), files in self.listings.items():
                if operation.after.kind is not Kind.FILE:
                    files.discard(path)
                elif is_listed(path, prefix, skip):
                    files.add(path)


def is_listed(path: str, prefix: str, skip: Skip | None) -> bool:
    """Whether a scan of ``prefix`` would show a file at ``path``."""
    if path == prefix or not is_within(path, prefix):
        return False
    inner = (parent for parent in ancestors(path) if len(parent) > len(prefix))
    return skip is None or not (
        skip(path, Kind.FILE) or any(skip(parent, Kind.DIRECTORY) for parent in inner)
    )


@dataclass
class Workspace:
    staged: Staged = field(default_factory=Staged)
    reads: Reads = field(default_factory=Reads)
    #: The digest, skipped paths and number of unchanged files of the last overlay.
    overlay: tuple[str | None, tuple[str, ...], int] = (None, (), 0)

    def footprint(self) -> Footprint:
        return Footprint(
            reads=[*self.reads.entries, *(prefix for prefix, _ in self.reads.listings)],
            writes=itertools.chain(self.staged.files, self.staged.removed, self.staged.made),
        )


def agrees(seen: Entry, now: Entry) -> bool:
    """Whether two looks at a path could have been at the same content."""
    unknown = seen.sha256 is None or now.sha256 is None
    return seen.kind is now.kind and (unknown or seen.sha256 == now.sha256)


def too_many_files() -> InvalidInputError:
    return InvalidInputError(f"a transaction can change at most {limits.FILES} files; split it")


def not_a_file(path: str, kind: Kind) -> InvalidInputError:
    if kind is Kind.DIRECTORY:
        return InvalidInputError(f"{path!r} is a directory; name a file, or delete it first")
    return InvalidInputError(
        f"{path!r} is a symbolic link, FIFO, socket or device, not a regular file; "
        "remove it or leave it out"
    )
