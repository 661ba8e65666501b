"""Opens a file of a change set in order to read parts of it, without going through all of it."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import BinaryIO, TypeVar

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import Joined
from saga_overlay._changes.staged import StagedFile
from saga_overlay.backend import Entry, Kind

_T = TypeVar("_T")


async def open_ranged(
    changes: ChangeSet, path: str, take: Callable[[BinaryIO], _T], *, validated: bool
) -> _T:
    """As :meth:`ChangeSet.open`. Unless the reads will be ``validated``, nothing is hashed."""
    staged, reads = changes.staged, changes.reads
    content = staged.files.get(path) or StagedFile(base=path if staged.kind(path) is None else None)
    if (base := content.base) is None or changes.staged_link_at(path):
        return await changes.open(path, take)
    known = reads.entries.get(base)

    def work() -> tuple[Entry, _T] | None:
        found = changes.backend.open_ranged(base)
        if found is None and changes.backend.local_root is not None:
            found = _open_on_disk(changes, base, known, digest=validated)
        if found is None:
            return None
        entry, file = found
        raw = Joined(path, file, entry.size, content.parts(), changes.spooler.open_slot)
        return entry, take(io.BufferedReader(raw))

    if (opened := await changes.base.look([base], work)) is None:
        return await changes.open(path, take)
    entry, taken = opened
    reads.saw(base, entry)
    if entry.sha256 is None and reads.versions.setdefault(base, entry.version) != entry.version:
        raise reads.conflict([base])
    return taken


def _open_on_disk(
    changes: ChangeSet, path: str, known: Entry | None, *, digest: bool
) -> tuple[Entry, BinaryIO] | None:
    """A file's times prove too little, so it is hashed: once, for as long as they stay the same."""
    backend = changes.backend
    before = backend.inspect([path], digest=False)[path]
    if before.kind is not Kind.FILE or not before.version:
        return None
    if isinstance(file := backend.open(path), Kind):
        return None
    try:
        entry = backend.inspect([path], digest=digest, known={path: known} if known else None)[path]
        if backend.inspect([path], digest=False)[path] == before:
            return entry, file
    except BaseException:
        file.close()
        raise
    file.close()
    return None
