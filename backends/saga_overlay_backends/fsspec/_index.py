"""The digests that were once known, so that no file is downloaded just to be hashed again.

An entry counts only for the version and size that it names, so it is never wrong, only useless.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Mapping
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct

from saga_overlay.backend import STATE_DIRECTORY, Executable, Stat, is_private
from saga_overlay_backends.fsspec._cache import Cache
from saga_overlay_backends.fsspec._executables import bit_of
from saga_overlay_backends.fsspec._remote import SMALL, Remote
from saga_overlay_backends.fsspec._retries import now

_STEM: Final = f"{STATE_DIRECTORY}/cache/digests"
_ENTRIES: Final = 1_000_000
#: Fewer small files than this are cheaper to fetch than the index is.
_WORTH_IT: Final = 3


class Known(Struct, frozen=True, array_like=True, gc=False):
    version: str
    size: int
    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    #: On S3 a version does not stand for the metadata, so the bit holds only for this write.
    written: str
    executable: Executable | None


class Index:
    """It is empty unless the storage has real versions."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._entries: dict[str, Known] = {}
        self._unsaved = False
        self._loaded: str | None = None
        self._looked_at: float | None = None
        self._lock = threading.Lock()

    def __contains__(self, path: str) -> bool:
        return path in self._entries

    def get(self, path: str, stat: Stat) -> Known | None:
        return known if _fits(known := self._entries.get(path), stat) else None

    def bit(self, path: str, stat: Stat) -> Executable | None:
        if not self._remote.driver.versioned:
            return None
        if (told := bit_of(stat)) is not None:
            return told
        known = self.get(path, stat)
        return known.executable if known and known.written == stat.written != "" else None

    def note(self, path: str, stat: Stat, sha256: str, bit: Executable | None = None) -> None:
        if self._remote.driver.versioned and stat.version and not is_private(path):
            bit = self.bit(path, stat) if bit is None else bit
            known = Known(stat.version, stat.size, sha256, stat.written, bit)
            if self._entries.get(path) != known:
                if len(self._entries) >= _ENTRIES:
                    self._entries = {}
                self._entries[path], self._unsaved = known, True

    def size_of(self, path: str) -> int | None:
        """That of whichever version it knows."""
        return known.size if (known := self._entries.get(path)) else None

    def forget(self, path: str) -> None:
        self._entries.pop(path, None)

    def retain(self, prefix: str, keys: Collection[str]) -> None:
        """Forget the files that a listing of all that begins with some text does not show."""
        for path in [p for p in self._entries.copy() if p.startswith(prefix) and p not in keys]:
            self._entries.pop(path, None)

    def load(self, wanted: Mapping[str, Stat]) -> None:
        """Look in the store, or else in one that encloses it, if that could save enough."""
        missed = [
            s.size for path, s in wanted.items() if not (is_private(path) or self.get(path, s))
        ]
        if not (self._remote.driver.versioned and _is_worth_it(missed)):
            return
        with self._lock:
            if self._looked_at is not None and now() - self._looked_at < 1 and len(missed) == 1:
                return
            names = self._remote.driver.root.split("/")
            for level in range(self._remote.driver.depth + 1):
                home = self._remote.at("/".join([".."] * level)) if level else self._remote
                if keys := (cache := Cache(home, _STEM)).keys():
                    below = "".join(f"{name}/" for name in names[len(names) - level :])
                    self._merge(cache, keys, below, wanted)
                    break
            self._looked_at = now()

    def save(self) -> None:
        with self._lock:
            if self._unsaved and _is_worth_it([k.size for k in self._entries.copy().values()]):
                keys = (cache := Cache(self._remote, _STEM)).keys()
                self._merge(cache, keys, "", {})
                self._unsaved = False
                self._loaded = cache.save(msgspec.json.encode(self._entries.copy()), keys)

    def _merge(self, cache: Cache, keys: list[str], below: str, wanted: Mapping[str, Stat]) -> None:
        if not keys or keys[-1] == self._loaded:
            return
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            stored = msgspec.json.decode(cache.load(keys) or b"{}", type=dict[str, Known])
            for name, known in stored.items():
                if name.startswith(below):
                    path = name[len(below) :]
                    if path not in self._entries or _fits(known, wanted.get(path)):
                        self._entries[path] = known
        self._loaded = keys[-1]


def _fits(known: Known | None, stat: Stat | None) -> bool:
    return bool(known and stat and (known.version, known.size) == (stat.version, stat.size))


def _is_worth_it(sizes: Collection[int]) -> bool:
    return len(sizes) >= _WORTH_IT or sum(sizes) > SMALL
