"""The backend for a root in any fsspec filesystem."""

from __future__ import annotations

import contextlib
import io
import logging
import math
import secrets
import time
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import BinaryIO, final

from saga_overlay.backend import (
    Backend,
    Capabilities,
    Claimant,
    Entry,
    Journal,
    JournalError,
    Keep,
    Kind,
    Neighbour,
    NotFoundError,
    OpenOptions,
    Operation,
    Outlook,
    Retention,
    SagaError,
    Session,
    Skip,
    Tick,
    no_tick,
)
from saga_overlay_backends.fsspec import _probe
from saga_overlay_backends.fsspec._backups import is_unchanged, unpack
from saga_overlay_backends.fsspec._capture import Capture
from saga_overlay_backends.fsspec._lease import Lease
from saga_overlay_backends.fsspec._life import Role
from saga_overlay_backends.fsspec._look_ahead import look_ahead
from saga_overlay_backends.fsspec._marks import marks
from saga_overlay_backends.fsspec._memo import Memo, modified
from saga_overlay_backends.fsspec._neighbours import Neighbourhood
from saga_overlay_backends.fsspec._reads import Reader, serialized
from saga_overlay_backends.fsspec._remote import SMALL, Remote
from saga_overlay_backends.fsspec._retention import RemoteRetention
from saga_overlay_backends.fsspec._session import RemoteSession
from saga_overlay_backends.fsspec._sightings import sighting
from saga_overlay_backends.fsspec._state import ARTIFACTS, STORE_IDS, State, unguessable
from saga_overlay_backends.fsspec._watch import Watch

_warned: set[str] = set()


@final
class FsspecBackend(Backend):
    def __init__(self, remote: Remote, options: OpenOptions) -> None:
        self._remote = remote
        self._lease = options.lease
        self._reader = Reader(remote)
        self._watch = Watch(remote, options.lease, read_only=options.read_only)
        self._neighbourhood = Neighbourhood(remote, self._reader.listings)
        self.capabilities = Capabilities(directories=remote.driver.directories)
        if not options.create:
            self._require_root()
        if not options.read_only:
            remote.repeat("create", "", remote.driver.make_root)
            self._learn(fresh=False)
        self._ignores_case = _probe.ignores_case(remote)

    @property
    def location(self) -> str:
        return self._remote.location

    @property
    def retention(self) -> Retention:
        return RemoteRetention(self._remote)

    @property
    def fold(self) -> Callable[[str], str] | None:
        return _fold if self._ignores_case else None

    def diagnose(self) -> list[str]:
        self._learn(fresh=True)
        return list(self._remote.features.notes)

    def inspect(
        self,
        paths: Collection[str],
        *,
        digest: bool,
        known: Mapping[str, Entry] | None = None,
        tick: Tick = no_tick,
    ) -> dict[str, Entry]:
        most = math.inf if digest else -1
        return self._reader.inspect(paths, most, known or {}, serialized(tick))

    def modified(self, path: str, displacer: Operation | None = None) -> int | None:
        if displacer is not None:
            return base.modified if (base := Memo.of(displacer).base) else None
        return modified(stat) if (stat := self._remote.head(path)) else None

    def bases(self, paths: Collection[str], tick: Tick) -> dict[str, Entry]:
        most = SMALL if self._remote.driver.versioned else math.inf
        return self._reader.inspect(paths, most, {}, serialized(tick))

    def leaves(self, paths: Collection[str]) -> dict[str, Entry]:
        return self._reader.leaves(paths)

    def scan(self, prefix: str, skip: Skip | None = None) -> dict[str, Kind]:
        return self._reader.listings.scan(prefix, skip)

    @contextlib.contextmanager
    def one_look(self) -> Iterator[None]:
        with self._reader.listings.one_look() as listings:
            yield
        for prefix, keys in listings.items():
            self._reader.index.retain(prefix, keys)

    @contextlib.contextmanager
    def look_ahead(self, outlook: Outlook) -> Iterator[None]:
        if not self._remote.driver.versioned:  # Then nothing shows that a copy is current.
            yield
            return
        with sighting(self._reader):
            look_ahead(self._remote, self._reader, outlook)
            yield

    def indexed(
        self, prefix: str, skip: Skip | None = None
    ) -> Mapping[str, tuple[object, Entry]] | None:
        if not self._remote.driver.versioned:
            return None
        return Capture(self._remote, self._reader, prefix, skip).indexed()

    def save_index(self) -> None:
        self._reader.index.save()

    def open(self, path: str) -> BinaryIO | Kind:
        return self._reader.open(path)

    def open_ranged(self, path: str) -> tuple[Entry, BinaryIO] | None:
        return self._reader.open_ranged(path)

    def fetch(self, paths: Collection[str], keep: Keep) -> dict[str, str]:
        return self._reader.fetch_each(paths, keep)

    def open_backup(self, id: str, operation: Operation) -> BinaryIO | None:
        try:
            state, saved = self._state(id), Memo.of(operation).base
        except JournalError:
            return None
        if saved is None:
            return None
        if saved.offset is not None:
            data = unpack(state, saved)
            return None if data is None else io.BytesIO(data)
        stat = self._remote.head(key := state.backup(saved.name))
        if stat is None or not is_unchanged(state, saved, stat):
            return None
        file = self._reader.open(key)
        return None if isinstance(file, Kind) else file

    def capture(
        self,
        prefix: str,
        earlier: Mapping[str, object],
        keep: Keep = lambda _, file: file.read(),
        skip: Skip | None = None,
    ) -> dict[str, object]:
        return Capture(self._remote, self._reader, prefix, skip).copy(earlier, keep)

    def changed(
        self,
        prefix: str,
        stamps: Mapping[str, object],
        ignore: Collection[str],
        skip: Skip | None = None,
    ) -> list[str]:
        return Capture(self._remote, self._reader, prefix, skip).changed(stamps, ignore)

    def deletions(self, prefix: str, skip: Skip | None = None) -> object:
        return marks(self._remote, prefix)

    def begin(self, id: str) -> Session:
        state = self._state(id)
        return RemoteSession(state, self._reader, Lease(state), Role.CREATOR)

    def claimants(self, *, besides: str | None = None) -> list[Claimant]:
        return [holder.claimant for holder in self._watch.look(besides=besides)]

    def neighbours(
        self, directories: Collection[str] | None, *, claiming: bool = False
    ) -> list[Neighbour]:
        around, flagged = self._neighbourhood, self._watch.flagged
        if claiming and directories is not None:
            found = around.meet(directories, lambda: self.store_ids(create=True), flagged=flagged)
        else:
            found = around.look(directories, flagged=flagged)
        return list(map(self._neighbour, found))

    def adopt(self, id: str) -> Session | None:
        last = next(iter(self._watch.look(only=id)), None)
        if last is None or last.claimant.live:
            return None
        state, lease_state = self._state(id), last.lease_state
        lease = Lease(state, has_zombie=lease_state.has_zombie or not lease_state.released)
        if (others := lease.take(max(last.epoch, 0) + 1)) is None:
            return None
        session = RemoteSession(state, self._reader, lease, Role.RECOVERER)
        session.allow_for_late_writes(last.quiet_at)
        # One that waits for a person is adopted by everyone who runs into it.
        with contextlib.suppress(SagaError):
            self._remote.discard([key for key in others if ".owner-" in key])
        return session

    def journal(self, id: str) -> Journal:
        return self._state(id).journal()

    def save_artifact(self, id: str, artifact: Callable[[str], bytes]) -> str:
        """It says where the backups are, so its name is as hidden as theirs."""
        state = self._state(id)
        key = next(iter(state.artifacts()), None) or f"{ARTIFACTS}{id}.{unguessable()}.json"
        state.put(key, artifact(location := self._remote.url(key)))
        return location

    def load_artifact(self, id: str) -> tuple[str, bytes] | None:
        state = self._state(id)
        found = state.download(keys[0]) if (keys := state.artifacts()) else None
        return found and (self._remote.url(keys[0]), found[1])

    def save_ending(self, id: str, record: bytes) -> None:
        state = self._state(id)
        state.put(key := f"{state.ending}{int(time.time())}", state.wrap(key, record))

    def load_ending(self, id: str) -> bytes | None:
        state = self._state(id)
        found = state.read(max(keys)) if (keys := self._remote.list(state.ending)) else None
        return found and found[1]

    def store_ids(self, *, create: bool) -> list[str]:
        found = [key.removeprefix(STORE_IDS) for key in self._remote.list(STORE_IDS)]
        if create and not found:
            found = [secrets.token_hex(12)]
            self._state(found[0]).put(STORE_IDS + found[0], b"")
        return found

    def _neighbour(self, path: str) -> Neighbour:
        def open(writing: bool) -> Backend:
            options = OpenOptions(read_only=not writing, lease=self._lease)
            return FsspecBackend(self._remote.at(path), options)

        location = self._remote.at(path).location
        if levels := path.split("/").count(".."):
            above = "/".join(self._remote.driver.root.rstrip("/").split("/")[-levels:])
            return Neighbour(above=above, location=location, open=open)
        return Neighbour(below=path, location=location, open=open)

    def _state(self, id: str) -> State:
        return State(self._remote, id, self._lease)

    def _require_root(self) -> None:
        driver = self._remote.driver
        if driver.directories:
            stat = self._remote.head("")
            exists = stat is not None and stat.kind is not Kind.FILE
        else:
            exists = bool(self._remote.some("", 1)[0]) or "/" not in driver.root
        if not exists:
            raise NotFoundError(f"the store {self.location!r} does not exist; check the name")

    def _learn(self, *, fresh: bool) -> None:
        remote = self._remote
        features = remote.features = _probe.features(remote, fresh=fresh)
        self.capabilities = Capabilities(
            atomic_write=features.atomic,
            conditional_write=features.creates and features.swaps,
            conditional_delete=features.deletes,
            native_append=features.joins,
            durable=remote.driver.versioned,
            directories=remote.driver.directories,
        )
        if not self.capabilities.conditional_write and remote.driver.server not in _warned:
            _warned.add(remote.driver.server)
            logging.getLogger("saga_overlay").warning(
                "%r has no conditional writes, so each file is checked just before it is written; "
                "a change that someone else makes at that moment can be lost",
                self.location,
            )


def _fold(path: str) -> str:
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", path).casefold())
