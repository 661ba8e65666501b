"""What a process knows of the leases and claims in a store, so that it fetches each only once.

A claim never changes, and a lease is known by its version. So a copy of them is never wrong, and
those of detached transactions are also cached in the store, for the processes that come later.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Final, TypeAlias

import msgspec

from saga_overlay.backend import JournalError, SagaError, Stat
from saga_overlay_backends.fsspec._cache import Cache
from saga_overlay_backends.fsspec._remote import Remote
from saga_overlay_backends.fsspec._state import OPEN, Header, State

#: ``None`` stands for one that cannot be read.
Record: TypeAlias = tuple[Header, bytes] | None
_Cached: TypeAlias = dict[str, tuple[str, Header, str]]

#: From so many records on, the cache is cheaper than a request for each.
_MANY: Final = 6
_LARGEST: Final = 64 << 10
_STORES: Final = 256

#: A process may open the store anew for each transaction.
_claim_caches: OrderedDict[tuple[str, str], ClaimCache] = OrderedDict()
os.register_at_fork(after_in_child=_claim_caches.clear)


def claim_cache_of(remote: Remote) -> ClaimCache:
    key = remote.driver.server, remote.driver.root
    claim_cache = _claim_caches.pop(key, None) or ClaimCache()
    _claim_caches[key] = claim_cache
    if len(_claim_caches) > _STORES:
        _claim_caches.popitem(last=False)
    return claim_cache


class ClaimCache:
    def __init__(self) -> None:
        #: By key, with the version that the listing showed.
        self._records: dict[str, tuple[str, Record]] = {}
        #: By transaction: its heartbeat, and when that was first seen.
        self._heartbeats: dict[str, tuple[str, float]] = {}
        self._fetching: dict[str, threading.Event] = {}
        self._cached: set[tuple[str, str]] = set()
        self._loaded: set[str] = set()
        self._lock = threading.Lock()

    def first_seen(self, id: str, heartbeat: str, time: float) -> float:
        with self._lock:
            if (known := self._heartbeats.get(id)) is None or known[0] != heartbeat:
                known = self._heartbeats[id] = heartbeat, time
        return known[1]

    def records(
        self, remote: Remote, listing: Mapping[str, Stat], keys: Collection[str]
    ) -> dict[str, Record]:
        """Those of the keys that still exist."""
        state, found = State(remote, "", 0.0), dict[str, Record]()

        def is_known(key: str) -> bool:
            version, record = self._records.get(key, (None, None))
            lasting = (remote.driver.versioned and version) or ".claim-" in key
            if known := bool(record and lasting and version == listing[key].version):
                found[key] = record
            return known

        def fetch(key: str) -> None:
            done = threading.Event()
            if (other := self._fetching.setdefault(key, done)) is not done:
                other.wait(1.0)
            try:
                if not is_known(key) and (record := state.read(key)) is not None:
                    found[key] = record
                    self._records[key] = listing[key].version, record
            except JournalError:
                found[key] = None
            finally:
                if other is done:
                    del self._fetching[key]
                    done.set()

        if len(unknown := [key for key in keys if not is_known(key)]) >= _MANY:
            self._load(_cache(remote), listing)
        remote.each(fetch, [key for key in unknown if not is_known(key)])
        return found

    def tidy(self, listing: Mapping[str, Stat], ids: Collection[str]) -> None:
        """Forget those that have ended. A late listing may lack new ones, so it is in no hurry."""
        with self._lock:
            if len(self._records) + len(self._heartbeats) > 4 * len(listing) + 1000:
                self._records = {k: v for k, v in self._records.copy().items() if k in listing}
                self._heartbeats = {id: v for id, v in self._heartbeats.items() if id in ids}

    def share(self, remote: Remote, listing: Mapping[str, Stat], detached: Collection[str]) -> None:
        """Cache these records in the store, if enough of them are new to it."""
        cache = _cache(remote)
        entries: _Cached = {
            key: (known[0], known[1][0], known[1][1].decode("latin-1"))
            for key in detached
            if (known := self._records.get(key)) and known[1] and len(known[1][1]) < _LARGEST
        }
        versions = {(key, entry[0]) for key, entry in entries.items()}
        with contextlib.suppress(SagaError):
            if len(versions - self._cached) >= _MANY and remote.driver.versioned:
                self._cached = versions
                self._loaded = {cache.save(msgspec.json.encode(entries), cache.among(listing))}
            elif not detached:
                remote.discard(cache.among(listing))

    def _load(self, cache: Cache, listing: Mapping[str, Stat]) -> None:
        if (keys := cache.among(listing)) and keys[-1] not in self._loaded:
            self._loaded = {keys[-1]}
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                entries = msgspec.json.decode(cache.load(keys) or b"{}", type=_Cached)
                self._cached = {(key, entry[0]) for key, entry in entries.items()}
                for key, (version, header, payload) in entries.items():
                    if key in listing and listing[key].version == version:
                        self._records[key] = version, (header, payload.encode("latin-1"))


def _cache(remote: Remote) -> Cache:
    return Cache(remote, f"{OPEN}cache")
