"""The two sides of each of a plan's changes. Everything here blocks."""

import functools

from saga_overlay._changes.deltas import Delta, Version, bit_to_be, stored_version
from saga_overlay._model.errors import ConflictError, ConflictReason
from saga_overlay._model.plans import Plan
from saga_overlay._overlay.layout import Layout
from saga_overlay._overlay.planning import Baseline
from saga_overlay.backend import Entry, Kind, Tick, link_entry


def deltas_of(plan: Plan, layout: Layout, baseline: Baseline, tick: Tick) -> list[Delta]:
    bases = baseline.inspect([change.path for change in plan.changes], digest=True, tick=tick)
    deltas = []
    for change in plan.changes:
        path, base, new = change.path, bases[change.path], None
        if base.sha256 != change.base_sha256:
            raise ConflictError(ConflictReason.DRIFT, [path])
        if change.link is not None:
            new = Version(link_entry(change.link))
        elif change.kind != "delete":
            file = layout.targets[path]
            bit = bit_to_be(base, None, file.executable)
            entry = Entry(kind=Kind.FILE, size=file.size, sha256=file.sha256, executable=bit)
            new = Version(entry, functools.partial(layout.overlay.content, file))
        deltas.append(Delta(path, stored_version(path, base, baseline.open), new))
    return deltas
