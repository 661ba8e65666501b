"""Puts what an overlay changes into words."""

from collections import Counter

import saga_overlay as so
from saga_overlay._cli.output import Report
from saga_overlay._model.errors import name_paths


def applied(commit: so.Commit, store: str) -> Report:
    kinds = Counter(change.kind for change in commit.changes)
    counts = {
        "added": kinds["add"],
        "modified": kinds["modify"],
        "deleted": kinds["delete"],
        "unchanged": commit.unchanged,
        "skipped": len(commit.skipped),
    }
    summary = ", ".join(f"{number:,} {what}" for what, number in counts.items())
    lines = [f"{store}: {summary}"]
    if commit.skipped:
        lines.append(f"skipped: {name_paths(commit.skipped)}")
    lines.append(f"digest: {commit.digest}")
    return Report(lines, {"store": store, "counts": counts, "commit": commit}, changes_files=True)
