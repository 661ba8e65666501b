"""What one look under a transaction's claims has found, so that it asks nothing twice."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from contextvars import ContextVar

from saga_overlay.backend import Entry, Stat, ancestors

_running: ContextVar[tuple[object, Sightings] | None] = ContextVar("sightings", default=None)


class Sightings:
    def __init__(self) -> None:
        #: By key, what a request for it has shown.
        self.objects: dict[str, Stat | None] = {}
        #: By path, whether it is a directory.
        self.directories: dict[str, Entry] = {}
        self._names: dict[str, set[str]] = {}

    def listed(self, prefix: str, keys: Collection[str]) -> None:
        """These are all the keys that begin with some text."""
        self._names[prefix] = {*keys, *(parent for key in keys for parent in ancestors(key))}

    def rules_out(self, path: str) -> bool:
        """Whether a listing has shown that there is neither a file nor a directory."""
        listings = list(self._names.items())
        return any(path.startswith(prefix) and path not in names for prefix, names in listings)

    def has_seen(self, key: str) -> bool:
        return key in self.objects or self.rules_out(key)


@contextlib.contextmanager
def sighting(reader: object) -> Iterator[None]:
    token = _running.set((reader, Sightings()))
    try:
        yield
    finally:
        _running.reset(token)


def sightings_of(reader: object) -> Sightings:
    """Those of the look that this thread works for. Outside one, nothing is remembered."""
    running = _running.get()
    return running[1] if running and running[0] is reader else Sightings()
