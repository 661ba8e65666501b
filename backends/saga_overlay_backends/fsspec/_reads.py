"""Looks at the user's files, in as few requests as it can."""

from __future__ import annotations

import hashlib
import io
import math
import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO, Final, final

from msgspec.structs import replace

from saga_overlay.backend import (
    ENTRY_SUFFIX,
    MISSING,
    ConflictError,
    Entry,
    Keep,
    Kind,
    Stat,
    Tick,
    is_private,
    temporary_file,
)
from saga_overlay_backends.fsspec._content import Stored
from saga_overlay_backends.fsspec._entry_cache import CachedEntries
from saga_overlay_backends.fsspec._index import Index
from saga_overlay_backends.fsspec._listings import IMPLIED, MANY, Listings
from saga_overlay_backends.fsspec._ranges import FIRST, Ranges
from saga_overlay_backends.fsspec._remote import SMALL, Remote
from saga_overlay_backends.fsspec._retries import now
from saga_overlay_backends.fsspec._sightings import sightings_of

_CACHE_BYTES: Final = 32 << 20
_ENTRY_BYTES: Final = 1024
_DOWNLOAD_ATTEMPTS: Final = 4


@final
@dataclass(frozen=True, slots=True)
class Seen:
    """An object, with its digest and content if those were fetched."""

    stat: Stat
    sha256: str | None = None
    data: bytes | None = None
    time: float = field(default_factory=now)


class Reader:
    """Remembers what it fetched last, so that a base is not fetched again for its backup."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._flat = not remote.driver.directories
        self.listings = Listings(remote)
        self.index = Index(remote)
        self.entries = CachedEntries(remote)
        self._cache: OrderedDict[str, Seen] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def inspect(
        self,
        paths: Collection[str],
        hash_up_to: float,
        known: Mapping[str, Entry],
        tick: Tick,
    ) -> dict[str, Entry]:
        listed = self.survey(paths, shallow=hash_up_to < 0)
        versioned, few = self._remote.driver.versioned, len(paths) < MANY
        # A base is fetched for its backup anyway.
        indexed = versioned and hash_up_to == math.inf
        if indexed:
            unknown = ((p, stat) for p, stat in listed.items() if p not in known)
            self.index.load({p: stat for p, stat in unknown if stat and stat.kind is Kind.FILE})

        def file(path: str) -> Entry:
            stat, hint = listed.get(path), known.get(path)
            if path not in listed:
                old = self._cache.get(path)
                familiar = old is not None and (old.sha256 or old.stat.size > hash_up_to)
                familiar = familiar or (hint and hint.version) or (indexed and path in self.index)
                if hash_up_to < 0 or (versioned and familiar):
                    stat = self.head(path)
                elif (seen := self.fetch(path, SMALL if indexed else hash_up_to)) is None:
                    return MISSING
                elif seen.sha256 or not indexed:
                    return self._entry(path, seen.stat, seen.sha256, ask=indexed)
                else:
                    self.index.load({path: (stat := seen.stat)})
            if stat is None:
                return MISSING
            seen = self._note(path, stat)
            if stat.kind is not Kind.FILE or stat.size > hash_up_to:
                return self._entry(path, stat, seen.sha256, ask=False)
            if versioned and hint and hint.sha256 and hint.version == stat.version:
                return hint
            entry = self.index.get(path, stat) if indexed else None
            if sha256 := seen.sha256 or (entry and entry.sha256):
                return self._entry(path, stat, sha256, ask=indexed)
            if (seen := self.fetch(path, hash_up_to)) is None:
                return MISSING
            # A listing can tell more than a download does.
            same = versioned and seen.stat.version == stat.version and not seen.stat.attributes
            return self._entry(path, stat if same else seen.stat, seen.sha256, ask=indexed)

        def look(path: str) -> Entry:
            if (
                path in listed
                or not self._flat
                or (is_private(path) and path.endswith(ENTRY_SUFFIX))
            ):
                entry = file(path)
            elif few and path not in self._cache and not sightings_of(self).has_seen(path):
                # Asking both at once costs a request and saves a round trip.
                entry, below = self._remote.each(lambda ask: ask(path), [file, self.directory])
                entry = below if entry.kind is Kind.MISSING else entry
            elif (entry := file(path)).kind is Kind.MISSING:
                entry = self.directory(path)
            tick()
            return entry

        return dict(zip(paths, self._remote.each(look, list(paths)), strict=True))

    def leaves(self, paths: Collection[str]) -> dict[str, Entry]:
        listed = self.survey(paths, shallow=True)

        def look(path: str) -> Entry:
            stat = listed[path] if path in listed else self.head(path)
            return entry_of(stat and Seen(stat))

        return dict(zip(paths, self._remote.each(look, list(paths)), strict=True))

    def survey(self, paths: Collection[str], *, shallow: bool = False) -> dict[str, Stat | None]:
        """What listings tell of those that the running look has not asked for."""
        has_seen = sightings_of(self).has_seen
        return self.listings.survey([path for path in paths if not has_seen(path)], shallow=shallow)

    def head(self, key: str) -> Stat | None:
        if not (sightings := sightings_of(self)).has_seen(key):
            sightings.objects[key] = self._remote.head(key)
        return sightings.objects.get(key)

    def directory(self, path: str) -> Entry:
        if (sightings := sightings_of(self)).rules_out(path):
            return MISSING
        if path not in sightings.directories:
            keys, _ = self._remote.some(f"{path}/", 1)
            sightings.directories[path] = entry_of(Seen(keys.get(path, IMPLIED)) if keys else None)
        return sightings.directories[path]

    def has_met(self, key: str) -> bool:
        """Whether it was a file when this reader last looked."""
        return key in self._cache or key in self.index

    def glimpse(self, key: str, most: int) -> None:
        """Look at an object, with its content if that is needed and likely to be small.

        Of one that it has not met, it fetches no more than ``most`` bytes.
        """
        old = self._cache.get(key)
        size = old.stat.size if old else self.index.size_of(key)
        if (old and old.data is not None) or (size or 0) > SMALL:
            self.head(key)
        elif size is not None or most >= SMALL:
            self.fetch(key, SMALL)
        else:
            stat, data = self._remote.get(key, 0, most) or (None, b"")
            sightings_of(self).objects[key] = stat
            if stat is not None and stat.size == len(data):
                self._keep(key, Seen(stat, hashlib.sha256(data).hexdigest(), data))

    def fetch(
        self, key: str, hash_up_to: float = float("inf"), into: BinaryIO | None = None
    ) -> Seen | None:
        """Read an object. Its version, digest and content are all of one moment."""
        if (sightings := sightings_of(self)).has_seen(key):
            if (stat := sightings.objects.get(key)) is None:
                return None
            known = self._note(key, stat)
            if into is not None and known.data is not None:
                into.write(known.data)
            if known.data is not None or stat.size > max(hash_up_to, SMALL):
                return known
        seen = self._download(key, hash_up_to, into)
        sightings.objects[key] = seen and seen.stat
        return seen

    def _download(self, key: str, hash_up_to: float, into: BinaryIO | None) -> Seen | None:
        for left in reversed(range(_DOWNLOAD_ATTEMPTS)):
            if (found := self._remote.get(key)) is None:
                return None
            stat, data = found
            if stat.kind is not Kind.FILE:
                return Seen(stat)
            if stat.size > max(hash_up_to, SMALL):
                return self._note(key, stat)
            digest = hashlib.sha256(data)
            if into is not None:
                into.truncate(into.seek(0))
                into.write(data)
            try:
                for chunk in Stored(self._remote, key, stat).chunks(len(data)):
                    digest.update(chunk)
                    if into is not None:
                        into.write(chunk)
            except ConflictError:
                if left:
                    continue
                raise
            self.index.note(key, stat, digest.hexdigest())
            return self._keep(
                key, Seen(stat, digest.hexdigest(), data if stat.size <= SMALL else None)
            )
        raise AssertionError("the last attempt returns or raises")

    def base(self, key: str, since: float) -> Seen | None:
        """An object with its attributes as of some time after ``since``, and if small its bytes."""
        if (seen := self._base(key, since)) is None:
            return None
        if (stat := self._remote.describe(key, seen.stat)) is None:
            return None
        return (
            Seen(stat, seen.sha256, seen.data) if stat.version == seen.stat.version else Seen(stat)
        )

    def _base(self, key: str, since: float) -> Seen | None:
        seen = self._cache.get(key)
        if seen is None or (seen.data is None and seen.stat.size <= SMALL):
            seen = self.fetch(key, SMALL)
        if seen is None or (seen.stat.attributes is not None and seen.time >= since):
            return seen
        stat = self._remote.head(key) if self._remote.driver.versioned else None
        if stat is not None and stat.version == seen.stat.version:
            return Seen(stat, seen.sha256, seen.data)
        seen = self.fetch(key, SMALL)
        if seen is not None and seen.stat.attributes is None:
            stat = self._remote.head(key)
            same = stat is not None and stat.version == seen.stat.version
            return stat and (Seen(stat, seen.sha256, seen.data) if same else Seen(stat))
        return seen

    def cached(self, key: str, stat: Stat) -> bytes | None:
        """Its content, if a download would tell nothing new."""
        seen = self._cache.get(key)
        same = seen and stat.version and seen.stat.version == stat.version
        return seen.data if seen and same and self.index.bit(key, stat) is not None else None

    def forget(self, key: str) -> None:
        with self._lock:
            if (seen := self._cache.pop(key, None)) is not None:
                self._cached_bytes -= _weight(seen)

    def open(self, path: str) -> BinaryIO | Kind:
        """A private copy, so that it stays whole whatever happens to the object."""
        file = temporary_file(SMALL)
        try:
            seen = self.fetch(path, into=file)
        except BaseException:
            file.close()
            raise
        if seen is not None and seen.stat.kind is Kind.FILE:
            file.seek(0)
            return file
        file.close()
        return (self.directory(path) if seen is None and self._flat else entry_of(seen)).kind

    def open_ranged(self, path: str) -> tuple[Entry, BinaryIO] | None:
        """Only a version that proves the content can stand in for its digest."""
        found = self._remote.get(path, 0, FIRST) if self._remote.driver.versioned else None
        if found is None or (stat := found[0]).kind is not Kind.FILE or not stat.version:
            return None
        if stat.size == len(data := found[1]):
            return entry_of(Seen(stat, hashlib.sha256(data).hexdigest())), io.BytesIO(data)
        return entry_of(Seen(stat)), io.BufferedReader(
            Ranges(Stored(self._remote, path, stat), data)
        )

    def fetch_each(self, paths: Collection[str], keep: Keep) -> dict[str, str]:
        listed = self.survey(paths)

        def fetch(path: str) -> str | None:
            with temporary_file(SMALL) as file:
                if (seen := self.fetch(path, into=file)) is None or seen.stat.kind is not Kind.FILE:
                    return None
                file.seek(0)
                keep(path, file)
            return seen.stat.version if self._remote.driver.versioned else ""

        found = {}
        for path, data in self.entries.among(listed):
            keep(path, io.BytesIO(data))
            found[path] = (listed[path] or IMPLIED).version
        wanted = [path for path in paths if listed.get(path, True) and path not in found]
        versions = zip(wanted, self._remote.each(fetch, wanted), strict=True)
        return found | {path: version for path, version in versions if version is not None}

    def _entry(self, path: str, stat: Stat, sha256: str | None, *, ask: bool) -> Entry:
        """With ``ask``, a request is worth it to learn the executable bit."""
        entry = entry_of(Seen(stat, sha256))
        if stat.kind is not Kind.FILE:
            return entry
        if (bit := self.index.bit(path, stat)) is None and ask and not is_private(path):
            head = self._remote.head(path)
            if head is not None and head.version == stat.version:
                stat, bit = head, self.index.bit(path, head)
        if sha256 is not None:
            self.index.note(path, stat, sha256, bit)
        features = self._remote.features
        # Only a store that was opened for writing has probed whether the server keeps metadata.
        return (
            entry if features.atomic and not features.metadata else replace(entry, executable=bit)
        )

    def _note(self, key: str, stat: Stat) -> Seen:
        """Take in a look that fetched no content."""
        old = self._cache.get(key)
        if old is None or old.stat.version != stat.version or not self._remote.driver.versioned:
            return self._keep(key, Seen(stat))
        return old if stat.attributes is None else self._keep(key, Seen(stat, old.sha256, old.data))

    def _keep(self, key: str, seen: Seen) -> Seen:
        self.forget(key)
        with self._lock:
            if seen.stat.kind is Kind.FILE and self._cache.setdefault(key, seen) is seen:
                self._cached_bytes += _weight(seen)
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= _weight(self._cache.popitem(last=False)[1])
        return seen


def entry_of(seen: Seen | None) -> Entry:
    if seen is None:
        return MISSING
    stat = seen.stat
    mode = stat.attributes.mode if stat.attributes else None
    return Entry(
        kind=stat.kind, size=stat.size, sha256=seen.sha256, mode=mode, version=stat.version
    )


def serialized(tick: Tick) -> Tick:
    """A tick that many threads may call."""
    lock = threading.Lock()

    def locked(done: int = 1, /) -> None:
        with lock:
            tick(done)

    return locked


def _weight(seen: Seen) -> int:
    return _ENTRY_BYTES + len(seen.data or b"")
