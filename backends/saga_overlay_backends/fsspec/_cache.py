"""An object that only saves requests. It may be lost or damaged at any time."""

from __future__ import annotations

import contextlib
import time
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from saga_overlay.backend import JOURNAL_BYTES, Attributes, ConflictError, JournalError
from saga_overlay_backends.fsspec._drivers.base import PLAIN
from saga_overlay_backends.fsspec._remote import RejectedError, Remote
from saga_overlay_backends.fsspec._state import State, unguessable


@dataclass(frozen=True)
class Cache:
    """It names files, so each version has a key that only a listing shows."""

    remote: Remote
    stem: str
    attributes: Attributes = PLAIN

    def keys(self) -> list[str]:
        return self.among(self.sizes())

    def sizes(self) -> dict[str, int]:
        with contextlib.suppress(RejectedError):
            return {key: stat.size for key, stat in self.remote.list(f"{self.stem}-").items()}
        return {}

    def among(self, keys: Iterable[str]) -> list[str]:
        """Oldest first."""
        return sorted(key for key in keys if key.startswith(f"{self.stem}-"))

    def load(self, keys: Sequence[str]) -> bytes | None:
        with contextlib.suppress(JournalError, RejectedError, ConflictError, zlib.error):
            if keys and (found := State(self.remote, "", 0.0).read(keys[-1])):
                unpacker = zlib.decompressobj()
                data = unpacker.decompress(found[1], JOURNAL_BYTES)
                return data if unpacker.eof else None
        return None

    def save(self, data: bytes, earlier: Sequence[str]) -> str:
        state = State(self.remote, "", 0.0)
        key = f"{self.stem}-{time.time_ns() // 1000:014x}-{unguessable()}"
        state.put(key, state.wrap(key, zlib.compress(data)), attributes=self.attributes)
        self.remote.discard(earlier)
        return key
