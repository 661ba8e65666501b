"""A store in memory, for tests of code that uses saga-overlay.

Like an object store it has keys and no directories. Nothing in it outlives the process.
"""

from __future__ import annotations

import hashlib
import io
import itertools
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, final

from msgspec.structs import replace

from saga_overlay.backend import (
    MISSING,
    Action,
    Archive,
    Backend,
    Capabilities,
    Claimant,
    ConflictError,
    ConflictReason,
    Entry,
    InvalidInputError,
    Journal,
    Kept,
    Kind,
    Leftover,
    NotFoundError,
    Observation,
    OpenOptions,
    Operation,
    Retention,
    Session,
    Staging,
    Tick,
    Verdict,
    ancestors,
    is_private,
    is_reserved,
    is_within,
    no_tick,
)

__all__ = ["MemoryBackend", "open_backend"]

_named: dict[str, MemoryBackend] = {}


def open_backend(target: str, options: OpenOptions) -> MemoryBackend:
    """The entry point for ``saga-memory://name``. A name means one store all over the process."""
    if options.storage_options:
        raise InvalidInputError("a store in memory takes no storage options; remove them")
    name = target.partition("://")[2].strip("/")
    if name not in _named and not options.create:
        raise NotFoundError(f"the store {target!r} does not exist; check the name")
    return _named.setdefault(name, MemoryBackend(name=name))


@dataclass(frozen=True, eq=False)
class _File:
    """Compared by identity, which makes each write a version of its own."""

    data: bytes
    mode: int = 0o644
    serial: int = field(default_factory=itertools.count().__next__)
    time: int = field(default_factory=lambda: time.time_ns() // 1000)

    def entry(self) -> Entry:
        sha256 = hashlib.sha256(self.data).hexdigest()
        return Entry(
            kind=Kind.FILE,
            size=len(self.data),
            sha256=sha256,
            mode=self.mode,
            version=f"{self.serial}:{self.time}",
        )


@dataclass
class _State:
    """What a transaction leaves in the store."""

    live: bool = True
    claims: list[bytes] = field(default_factory=list)
    records: list[bytes] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    staged: dict[int, _File] = field(default_factory=dict)
    #: For each operation that is in effect, what it displaced.
    displaced: dict[int, _File | None] = field(default_factory=dict)
    artifact: bytes | None = None


@final
class MemoryBackend(Backend):
    """Pass it as a target. ``files`` is what it starts with."""

    capabilities = Capabilities(
        atomic_exchange=True, atomic_write=True, conditional_write=True, conditional_delete=True
    )

    def __init__(self, files: Mapping[str, bytes] | None = None, *, name: str = "") -> None:
        self._name = name
        self._store_id = secrets.token_hex(12)
        self._lock = threading.RLock()
        self._files: dict[str, _File] = {}
        self._below: Counter[str] = Counter()
        self._deletions: Counter[str] = Counter()
        self._transactions: dict[str, _State] = {}
        self._retention = _Retention(self)
        #: The versions that lost a conflict, by the location that the report gave.
        self.kept = self._retention.kept
        for path, data in (files or {}).items():
            self.put(path, data)

    def files(self) -> dict[str, bytes]:
        """A copy of what the store holds."""
        with self._lock:
            files = sorted(self._files.items())
        return {path: file.data for path, file in files if not is_private(path)}

    def put(self, path: str, data: bytes | None) -> None:
        """Write a file, or with ``None`` delete it, as an outside writer would."""
        with self._lock:
            self._set(path, None if data is None else _File(bytes(data)))

    @property
    def location(self) -> str:
        return f"saga-memory://{self._name}"

    @property
    def retention(self) -> Retention:
        return self._retention

    def inspect(
        self,
        paths: Collection[str],
        *,
        digest: bool,
        known: Mapping[str, Entry] | None = None,
        tick: Tick = no_tick,
    ) -> dict[str, Entry]:
        tick(len(paths))
        return {path: self._entry(path) for path in paths}

    def modified(self, path: str, displacer: Operation | None = None) -> int | None:
        entry = displacer.before if displacer else self._entry(path)
        return int(entry.version.partition(":")[2]) if entry.kind is Kind.FILE else None

    def scan(self, prefix: str, skip: Callable[[str, Kind], bool] | None = None) -> dict[str, Kind]:
        found: dict[str, Kind] = {}
        with self._lock:
            paths = sorted(self._files)
        for path in paths:
            if path == prefix or not is_within(path, prefix):
                continue
            for name in reversed([path, *(p for p in ancestors(path) if len(p) > len(prefix))]):
                kind = Kind.FILE if name == path else Kind.DIRECTORY
                if is_reserved(name.rpartition("/")[2]) or (skip and skip(name, kind)):
                    found[name] = Kind.SKIPPED
                    break
                found[name] = kind
        return found

    def open(self, path: str) -> BinaryIO | Kind:
        with self._lock:
            file = self._files.get(path)
            return self._entry(path).kind if file is None else io.BytesIO(file.data)

    def open_backup(self, id: str, operation: Operation) -> BinaryIO | None:
        with self._lock:
            state = self._transactions.get(id)
            backups = state.displaced if state else self._retention.backups.get(id, {})
            file = backups.get(operation.slot)
        return None if file is None else io.BytesIO(file.data)

    def deletions(self, prefix: str, skip: Callable[[str, Kind], bool] | None = None) -> object:
        return self._deletions[prefix]

    def begin(self, id: str) -> Session:
        with self._lock:
            self._transactions[id] = _State()
            return _Session(self, id)

    def claimants(self, *, besides: str | None = None) -> list[Claimant]:
        with self._lock:
            return [
                Claimant(id=id, live=state.live, claims=list(state.claims))
                for id, state in self._transactions.items()
                if id != besides
            ]

    def adopt(self, id: str) -> Session | None:
        with self._lock:
            state = self._transactions.get(id)
            if state is None or state.live:
                return None
            state.live = True
            return _Session(self, id)

    def journal(self, id: str) -> Journal:
        state = self._transactions.get(id) or _State()
        return Journal(records=list(state.records), verdicts=list(state.verdicts))

    def save_artifact(self, id: str, artifact: Callable[[str], bytes]) -> str:
        location = self._private(id, "artifact")
        self._transactions[id].artifact = artifact(location)
        return location

    def load_artifact(self, id: str) -> tuple[str, bytes] | None:
        data = (self._transactions.get(id) or _State()).artifact
        return None if data is None else (self._private(id, "artifact"), data)

    def save_ending(self, id: str, record: bytes) -> None:
        self._retention.endings[id] = record, time.time()

    def load_ending(self, id: str) -> bytes | None:
        return self._retention.endings.get(id, (None,))[0]

    def store_ids(self, *, create: bool) -> list[str]:
        return [self._store_id]

    def _private(self, id: str, name: str) -> str:
        return f"{self.location}/.saga/{id}/{name}"

    def _entry(self, path: str) -> Entry:
        with self._lock:
            if file := self._files.get(path):
                return file.entry()
            return Entry(kind=Kind.DIRECTORY) if self._below[path] else MISSING

    def _set(self, path: str, file: _File | None) -> None:
        change = (file is not None) - (self._files.pop(path, None) is not None)
        for parent in ancestors(path):
            self._below[parent] += change
            self._deletions[parent] += change < 0
        if file is not None:
            self._files[path] = file


class _Retention(Retention):
    def __init__(self, backend: MemoryBackend) -> None:
        self._backend = backend
        self.entries: dict[str, bytes] = {}
        self.backups: dict[str, dict[int, _File | None]] = {}
        self.kept: dict[str, bytes] = {}
        self.endings: dict[str, tuple[bytes, float]] = {}
        self._kept_at: dict[str, float] = {}

    def keep(self, id: str, location: str, data: bytes) -> None:
        self.kept[location], self._kept_at[id] = data, time.time()

    def history(self) -> list[str]:
        return list(self.entries)

    def entry(self, name: str) -> bytes | None:
        return self.entries.get(name)

    def forget(self, name: str) -> None:
        self.entries.pop(name, None)
        self.backups.pop(name.partition(".")[0], None)

    def erase(self, paths: Collection[str]) -> None:
        going = set(paths)
        with self._backend._lock:
            for path in list(self._backend._files):
                if not going.isdisjoint((path, *ancestors(path))):
                    self._backend._set(path, None)

    def leftovers(self) -> list[Leftover]:
        return [
            *(Leftover(id=id, kept=True, time=when) for id, when in self._kept_at.copy().items()),
            *(Leftover(id=id, kept=False, time=end[1]) for id, end in self.endings.copy().items()),
        ]

    def remove(self, leftover: Leftover) -> None:
        if not leftover.kept:
            self.endings.pop(leftover.id, None)
            return
        self._kept_at.pop(leftover.id, None)
        for location in [location for location in list(self.kept) if leftover.id in location]:
            self.kept.pop(location, None)


class _Slot(io.BytesIO):
    def __init__(self, store: Callable[[bytes], None]) -> None:
        super().__init__()
        self._store = store

    def close(self) -> None:
        if not self.closed:
            self._store(self.getvalue())
        super().close()


class _Session(Session):
    def __init__(self, backend: MemoryBackend, id: str) -> None:
        self._backend = backend
        self._files = backend._files
        self._id = id
        self._state = backend._transactions[id]

    def claim(self, record: bytes) -> None:
        self._state.claims.append(record)

    def withdraw(self) -> None:
        self._state.claims.clear()

    def create_slot(self, slot: int, path: str) -> BinaryIO:
        return _Slot(lambda data: self._state.staged.update({slot: _File(data)}))

    def open_slot(self, slot: int) -> BinaryIO:
        return io.BytesIO(self._state.staged[slot].data)

    def prepare(self, batch: Sequence[Staging], tick: Tick) -> list[Operation]:
        prepared = []
        for item in batch:
            operation, staged = item.operation, self._state.staged
            if operation.after.kind is Kind.FILE:
                mode = item.final_mode(self._files.get(item.like or "", _File(b"")).mode)
                data = staged[operation.slot].data if item.data is None else item.data
                staged[operation.slot] = _File(data, mode)
                operation = replace(operation, after=replace(operation.after, mode=mode))
            prepared.append(operation)
            tick()
        return prepared

    def log(self, record: bytes) -> None:
        self._state.records.append(record)

    def publish(self, batch: Sequence[Operation], tick: Tick) -> None:
        for operation in batch:
            if operation.action not in (Action.MKDIR, Action.RMDIR):
                with self._backend._lock:
                    if self._backend._entry(operation.path) != operation.before:
                        raise ConflictError(ConflictReason.DRIFT, [operation.path])
                    self._state.displaced[operation.slot] = self._files.get(operation.path)
                    self._backend._set(operation.path, self._state.staged.get(operation.slot))
            tick()

    def verify(self, operations: Sequence[Operation]) -> None:
        published = [op for op in operations if op.slot in self._state.displaced]
        if changed := [op.path for op in published if not self._is_ours(op)]:
            raise ConflictError(ConflictReason.PARITY, changed)

    def decide(self, round: int, verdict: Verdict) -> Verdict:
        if round == len(self._state.verdicts):
            self._state.verdicts.append(verdict)
        return self._state.verdicts[round]

    def observe(self, operation: Operation) -> Observation:
        backup = self._state.displaced.get(operation.slot)
        return Observation(
            landed=operation.slot in self._state.displaced,
            ours=self._is_ours(operation),
            current=self._backend._entry(operation.path),
            backup=MISSING if backup is None else backup.entry(),
            staged=operation.slot in self._state.staged,
        )

    def revert(self, operation: Operation) -> None:
        with self._backend._lock:
            if not self._is_ours(operation):
                raise ConflictError(ConflictReason.DRIFT, [operation.path])
            self._backend._set(operation.path, self._state.displaced.pop(operation.slot))

    def resolve(self, operation: Operation, *, restore: bool) -> Kept | None:
        with self._backend._lock:
            loser = self._state.displaced.get(operation.slot)
            if restore:
                winner, loser = loser, self._files.get(operation.path)
                self._backend._set(operation.path, winner)
            self._state.displaced.pop(operation.slot, None)
        if loser is None:
            return None
        location = self._backend._private(self._id, f"kept/{operation.slot}")
        self._backend._retention.keep(self._id, location, loser.data)
        return Kept(path=operation.path, location=location)

    def flush(self) -> None:
        """There is nowhere to flush to."""

    def finish(
        self, operations: Sequence[Operation], *, committed: bool, archive: Archive | None = None
    ) -> list[Kept]:
        with self._backend._lock:
            if archive is not None:
                retention, displaced = self._backend._retention, self._state.displaced
                retention.backups[self._id] = {
                    o.slot: displaced.get(o.slot) for o in archive.operations
                }
                retention.entries[archive.name] = archive.entry
            self._backend._transactions.pop(self._id, None)
        return []

    def set_aside(self) -> Kept:
        location = self._backend._private(self._id, "kept/journal")
        self._backend._retention.keep(self._id, location, b"\n".join(self._state.records))
        self.finish((), committed=False)
        return Kept(path=".saga", location=location)

    def locate(self, operation: Operation) -> tuple[str, str | None, str | None]:
        slot = self._backend._private(self._id, str(operation.slot))
        return f"{self._backend.location}/{operation.path}", slot, slot

    def close(self) -> None:
        self._state.live = False

    def _is_ours(self, operation: Operation) -> bool:
        return self._files.get(operation.path) is self._state.staged.get(operation.slot)
