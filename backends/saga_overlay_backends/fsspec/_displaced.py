"""Holds on to what a write displaces, where the storage can rename but has no conditions.

Someone else may have changed the file just after it was checked. Then their version goes back, or
after a failure among the kept versions.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from saga_overlay.backend import STATE_DIRECTORY, VACANT, Kept, Kind, Operation
from saga_overlay_backends.fsspec._content import Stored
from saga_overlay_backends.fsspec._drivers import wire
from saga_overlay_backends.fsspec._remote import Fence
from saga_overlay_backends.fsspec._state import DATA, State, unguessable


class Displaced:
    def __init__(self, state: State) -> None:
        self._state = state
        self._remote = state.remote
        self._stem = state.data("held-")

    def link(self, key: str, held: list[str]) -> None:
        """Within the request that is about to replace a file."""
        with wire.aside():
            if self._remote.driver.link(key, name := self._stem + unguessable()):
                held.append(name)

    def remove(self, key: str, held: list[str]) -> None:
        """In place of the request that deletes a file."""
        held.insert(0, self._stem + unguessable())
        self._remote.driver.move(key, held[0], None)

    def was(self, held: str, sha256: str | None) -> bool:
        """Whether nothing but that content was displaced. If so, it is let go."""
        if self._digest(held) not in (None, sha256):
            return False
        self._remote.discard([held])
        return True

    def put_back(self, held: str, key: str, fence: Fence | None, *, replacing: bool) -> None:
        def request() -> str:
            if replacing:
                self.link(key, [])  # They may have changed this one too by now.
            self._remote.driver.move(held, key, None if replacing else VACANT)
            return ""

        self._remote.write(key, request, lambda: None, fence=fence)

    def keep_strays(self, operations: Sequence[Operation]) -> list[Kept]:
        """Keep what is still held, unless it is a version that the journal knows."""
        state, remote, kept = self._state, self._remote, list[Kept]()
        if not (remote.driver.displaces and operations):
            return kept
        known = {entry.sha256 for op in operations for entry in (op.before, op.after)}
        for held in [key for key in state.keys(DATA) if key.startswith(self._stem)]:
            if self._digest(held) not in (None, *known):
                state.mark_kept()
                key = state.kept(held.removeprefix(state.data("")))
                remote.repeat("keep", held, functools.partial(remote.driver.move, held, key, None))
                path = operations[0].path if len(operations) == 1 else STATE_DIRECTORY
                kept.append(Kept(path=path, location=remote.url(key)))
        return kept

    def _digest(self, key: str) -> str | None:
        if (stat := self._remote.head(key)) is None:
            return None
        return Stored(self._remote, key, stat).sha256() if stat.kind is Kind.FILE else ""
