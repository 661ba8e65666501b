"""Checks that what a transaction has read still holds. Runs under the claims, and blocks."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.reads import agrees
from saga_overlay._model.errors import InvalidInputError, link_behind
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Entry, Kind, Skip


class Validated(NamedTuple):
    """What was found, so that planning need not look again."""

    entries: dict[str, Entry]
    #: Those of them that can serve as the base of an operation.
    bases: dict[str, Entry]


def validate(
    changes: ChangeSet,
    among: Collection[str],
    monitor: Monitor,
    scan: Callable[[str, Skip | None], dict[str, Kind]],
) -> Validated:
    """Check that what was read of these paths holds."""
    backend, reads, files = changes.backend, changes.reads, changes.staged.files
    seen = {path: reads.entries[path] for path in among if path in reads.entries}
    now: dict[str, Entry] = {}
    hashed: dict[str, Entry] = {}
    if paths := [path for path, entry in seen.items() if entry.sha256 is not None]:
        hashed = backend.inspect(paths, digest=True, known=seen, tick=monitor.tick)
    # One look does for both purposes, unless the content is needed or need not be read at all.
    copied = {file.base for file in files.values() if file}
    if paths := [p for p in seen if p in files and p not in hashed and p not in copied]:
        hashed |= backend.bases(paths, monitor.tick)
    if paths := [path for path in seen if path not in hashed]:
        now = backend.inspect(paths, digest=False, tick=monitor.tick)
    now |= hashed
    drifted = [path for path, entry in seen.items() if not agrees(entry, now[path])]
    drifted += [p for p in seen if p in reads.versions and now[p].version != reads.versions[p]]
    if drifted := [*dict.fromkeys(drifted)]:
        raise reads.conflict(drifted)
    reads.entries |= hashed
    for prefix in among:
        for skip in reads.listings.get(prefix, ()):
            try:
                listing = scan(prefix, skip)
            except InvalidInputError as error:
                if link_behind(error) is None:
                    raise
                listing = {}  # The directory has become a link, which has nothing in it.
            reads.listed(prefix, skip, listing)
    return Validated(now, hashed)
