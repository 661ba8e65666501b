"""Fetches a patch's files together, since in remote storage each would take a round trip."""

from __future__ import annotations

import io
from collections.abc import Collection, Mapping, Sequence
from typing import BinaryIO, Final

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.wrapper import Wrapper
from saga_overlay._model.paths import with_ancestors
from saga_overlay._patches.model import FilePatch
from saga_overlay.backend import Entry, Kind, Readable, Skip, Tick, no_tick

#: What does not fit in so much memory is read when its turn comes.
_HELD_BYTES: Final = 64 << 20


async def prefetch(patches: Sequence[FilePatch], changes: ChangeSet) -> Readable:
    """The files beneath ``changes``, for one patch. The commit checks what is read of them."""
    store = changes.backend
    if store.local_root is not None or len(patches) < 2:
        return store
    read = {patch.old for patch in patches if patch.old and (patch.hunks or patch.binary)}
    named = {patch.old for patch in patches if patch.old}
    named |= with_ancestors(patch.new for patch in patches if patch.new and patch.new != patch.old)
    paths = sorted(path for path in named if path and changes.staged.kind(path) is None)

    def fetch() -> Readable:
        entries, wanted, room = store.inspect(paths, digest=False), [], _HELD_BYTES
        for path, entry in entries.items():
            if path in read and entry.kind is Kind.FILE and entry.size <= room:
                wanted.append(path)
                room -= entry.size
        held: dict[str, bytes] = {}
        store.fetch(wanted, lambda path, file: held.update({path: file.read()}))
        return _Prefetched(store, entries, held)

    return await changes.base.look(paths, fetch) if paths else store


class _Prefetched(Wrapper):
    def __init__(self, store: Readable, entries: dict[str, Entry], held: dict[str, bytes]) -> None:
        super().__init__(store)
        self._entries, self._held = entries, held

    def inspect(
        self,
        paths: Collection[str],
        *,
        digest: bool,
        known: Mapping[str, Entry] | None = None,
        tick: Tick = no_tick,
    ) -> dict[str, Entry]:
        if digest or not all(path in self._entries for path in paths):
            return self._store.inspect(paths, digest=digest, known=known, tick=tick)
        return {path: self._entries[path] for path in paths}

    def scan(self, prefix: str, skip: Skip | None = None) -> dict[str, Kind]:
        return self._store.scan(prefix, skip)

    def open(self, path: str) -> BinaryIO | Kind:
        return io.BytesIO(self._held[path]) if path in self._held else self._store.open(path)
