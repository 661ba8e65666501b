"""A plan's changes as a unified diff, for people to read. Everything here blocks."""

import hashlib

from saga_overlay._model import limits
from saga_overlay._model.errors import ConflictError, ConflictReason
from saga_overlay._model.plans import Plan
from saga_overlay._model.results import Change
from saga_overlay._overlay.hunks import hunks
from saga_overlay._overlay.layout import Layout
from saga_overlay._overlay.planning import Baseline
from saga_overlay._overlay.source import is_executable
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Entry, Kind


def diff(plan: Plan, layout: Layout, baseline: Baseline, monitor: Monitor) -> list[str]:
    """The lines still hold whatever control characters the names and the files do."""
    lines: list[str] = []
    bases = baseline.inspect([c.path for c in plan.changes], digest=True, tick=monitor.tick)
    for change in monitor.watch(plan.changes):
        path, base = change.path, bases[change.path]
        lines.append(f"--- {f'a/{path}' if change.base_sha256 else '/dev/null'}")
        lines.append(f"+++ {f'b/{path}' if change.sha256 else '/dev/null'}")
        wanted = layout.targets[path].executable if change.sha256 else None
        had = is_executable(base) if change.base_sha256 else False
        if wanted is not None and had not in (None, wanted):
            lines.append("becomes executable" if wanted else "is no longer executable")
        if change.sha256 == change.base_sha256:
            continue
        lines += [f"was a link to {base.link}"] if base.link and change.base_sha256 else []
        lines += [f"becomes a link to {change.link}"] if change.link else []
        sizes = f"{base.size:,} -> {change.size or 0:,} bytes"
        if max(base.size, change.size or 0) > limits.DIFF_FILE_BYTES:
            lines.append(f"large file, not shown: {sizes}")
        elif len(lines) > limits.DIFF_LINES:
            lines.append(f"not shown, since the diff is too long: {sizes}")
        else:
            is_file = change.sha256 and not change.link
            new = b"".join(layout.overlay.content(layout.targets[path])) if is_file else b""
            before, after = _text(_old(change, base, baseline)), _text(new)
            if before is None or after is None:
                lines.append(f"binary file, not shown: {sizes}")
            else:
                lines += hunks(before, after, monitor.tick)
    return lines


def _old(change: Change, base: Entry, baseline: Baseline) -> bytes:
    if change.base_sha256 is None or base.link is not None:
        return b""
    if not isinstance(file := baseline.open(change.path), Kind):
        with file:
            data = file.read(base.size + 1)
        if hashlib.sha256(data).hexdigest() == change.base_sha256:
            return data
    raise ConflictError(ConflictReason.DRIFT, [change.path])


def _text(data: bytes) -> list[str] | None:
    if b"\0" in data:
        return None
    # Not splitlines(), which would hide a form feed or a lone carriage return.
    *whole, rest = data.decode(errors="surrogateescape").split("\n")
    return [f"{line}\n" for line in whole] + [rest] * bool(rest)
