"""Puts what an overlay changes into words."""

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Final

import saga_overlay as so
from saga_overlay._cli.output import Report, Styled, quote
from saga_overlay._model import plans
from saga_overlay._model.errors import name_paths

_COLOURS: Final = {"+": "32", "-": "31", "@": "36"}
_MARKS: Final = {"add": "A", "modify": "M", "delete": "D"}


def applied(commit: so.Commit, store: str, undo_at: str | None, had_options: bool) -> Report:
    counts, lines = _summary(commit, store)
    undo = None
    if undo_at is not None and commit.changes:
        undo = f"saga-overlay undo {quote(undo_at)} --id {shlex.quote(commit.id)}"
        lines.append(f"undo it{', adding the same storage options,' * had_options} with: {undo}")
    fields = {"store": store, "counts": counts, "commit": commit, "undo": undo}
    return Report(lines, fields, changes_files=True)


def planned(plan: so.Plan, diff: list[str] | None, *, check: bool = False) -> Report:
    counts, summary = _summary(plan, plan.store)
    fields = {"store": plan.store, "counts": counts, "plan": plans.to_builtins(plan)}
    if diff is None:
        lines = [f"{_MARKS[change.kind]} {change.path}" for change in plan.changes]
    else:
        lines = [Styled(line, _COLOURS.get(line[:1])) for line in diff]
        fields["diff"] = diff
    summary[0] += " (planned; nothing was written to it)"
    if plan.git_commit:
        summary.append(f"bases: commit {plan.git_commit}")
    return Report([*lines, *summary], fields, 6 if check and plan.changes else 0)


def _summary(result: so.Commit | so.Plan, store: str) -> tuple[dict[str, int], list[str]]:
    changes: Sequence[so.Change] = result.changes
    kinds = Counter(change.kind for change in changes)
    counts = {
        "added": kinds["add"],
        "modified": kinds["modify"],
        "deleted": kinds["delete"],
        "unchanged": result.unchanged,
        "skipped": len(result.skipped),
    }
    summary = ", ".join(f"{number:,} {what}" for what, number in counts.items())
    lines = [f"{store}: {summary}"]
    if result.skipped:
        lines.append(f"skipped: {name_paths(result.skipped)}")
    lines.append(f"digest: {result.digest}")
    return counts, lines
