"""The base of the classes that show a store's files as they were, or as they would be."""

from __future__ import annotations

from pathlib import Path

from saga_overlay._changes.spelling import Fold
from saga_overlay.backend import Readable


class Wrapper(Readable):
    """It forwards only what describes the storage. No read gets past a subclass by default."""

    def __init__(self, store: Readable) -> None:
        self._store = store
        self.capabilities = store.capabilities

    @property
    def location(self) -> str:
        return self._store.location

    @property
    def local_root(self) -> Path | None:
        return self._store.local_root

    @property
    def fold(self) -> Fold | None:
        return self._store.fold
