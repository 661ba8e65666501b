"""Compares what a change set has staged with what is stored."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import chunks
from saga_overlay._changes.deltas import Delta, Version, bit_to_be, stored_version
from saga_overlay._changes.refusals import require_file
from saga_overlay._changes.staged import StagedFile
from saga_overlay.backend import MISSING, Entry, Kind, Tick, link_entry

_T = TypeVar("_T")


async def review(changes: ChangeSet, show: Callable[[list[Delta], Tick], _T]) -> _T:
    """Call ``show`` in a thread. The old versions count as read, so what was shown is what lands.

    An append still queues: it rests on nothing in the file.
    """
    files, monitor = dict(changes.staged.files), changes.base.monitor.fork()
    others = {name for file in files.values() if file for name in (file.base, file.like) if name}
    paths = sorted({*files, *others})

    def work() -> tuple[dict[str, Entry], _T]:
        stored = changes.backend.inspect(paths, digest=True, tick=monitor.tick)
        deltas = (_delta(changes, path, files[path], stored) for path in sorted(files))
        return stored, show([delta for delta in deltas if delta.old or delta.new], monitor.tick)

    stored, shown = await changes.base.look(paths, work, monitor.stop)
    for path, entry in stored.items():
        if not _appends(path, files.get(path)):
            changes.reads.saw(path, entry)
    return shown


def _appends(path: str, file: StagedFile | None) -> bool:
    return file is not None and (file.base, file.like) == (path, None)


def _delta(
    changes: ChangeSet, path: str, file: StagedFile | None, stored: Mapping[str, Entry]
) -> Delta:
    old = stored_version(path, stored[path], changes.backend.open)
    if file is None:
        return Delta(path, old, None)
    if file.link is not None:
        return Delta(path, old, Version(link_entry(file.link)))
    start, parts = stored[file.base] if file.base else MISSING, file.parts()
    if file.base and start.kind is not Kind.MISSING:
        require_file(file.base, start.kind)
    base = stored_version(file.base or "", start, changes.backend.open)

    def read() -> Iterator[bytes]:
        yield from base.read() if base else ()
        for part in parts:
            if isinstance(part, bytes):
                yield part
            else:
                with changes.spooler.open_slot(part.slot) as slot:
                    yield from chunks(slot)

    sha256 = None if parts else start.sha256
    if base is None and len(parts) == 1:
        [part] = parts
        sha256 = hashlib.sha256(part).hexdigest() if isinstance(part, bytes) else part.sha256
    like = next(
        (stored[p] for p in (file.like, path) if p and stored[p].kind is Kind.FILE), MISSING
    )
    entry = Entry(
        kind=Kind.FILE,
        size=start.size + sum(len(p) if isinstance(p, bytes) else p.size for p in parts),
        sha256=sha256,
        executable=bit_to_be(like, file.mode, file.executable),
    )
    return Delta(path, old, Version(entry, read), _appends(path, file))
