"""Lets a snapshot notice that a file was deleted, where no version is left to show it.

A transaction that deleted leaves a mark before it ends, and removes those that it saw before it
wrote its own. So after any such transaction there is a mark that was not there before, and there
are never many. Marks are grouped by the path's first name, so that others' deletes matter less.
"""

from __future__ import annotations

import secrets
import zlib
from collections.abc import Iterable
from typing import Final

from saga_overlay.backend import STATE_DIRECTORY, Action, Operation
from saga_overlay_backends.fsspec._remote import Remote
from saga_overlay_backends.fsspec._state import State

_MARKS: Final = f"{STATE_DIRECTORY}/marks/"


def _group(path: str) -> str:
    return f"{_MARKS}{zlib.crc32(path.partition('/')[0].encode()) % 16:x}-"


def marks(remote: Remote, prefix: str) -> frozenset[str]:
    return frozenset(remote.list(_group(prefix) if prefix else _MARKS))


class Marker:
    """Each step may be taken early, beside another request, and is taken once."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._groups: set[str] = set()
        self._seen: list[str] | None = None
        #: The marks that its own have replaced.
        self.stale: list[str] = []

    def note(self, operations: Iterable[Operation]) -> None:
        self._groups.update(_group(op.path) for op in operations if op.action is Action.DELETE)

    def look(self) -> None:
        if self._groups and self._seen is None:
            self._seen = list(self._state.remote.list(_MARKS))

    def leave(self) -> None:
        self.look()
        state, groups = self._state, tuple(self._groups)
        own = [f"{group}{state.id}-{secrets.token_hex(4)}" for group in groups]
        state.remote.each(lambda key: state.put(key, key.encode()), own)
        self.stale += [key for key in self._seen or () if key.startswith(groups)]
        self._groups.clear()
