"""Puts what an overlay changes into words."""

from collections import Counter
from collections.abc import Sequence
from typing import Final

import saga_overlay as so
from saga_overlay._cli.output import DiffLine, Report
from saga_overlay._model import plans
from saga_overlay._model.errors import name_paths
from saga_overlay._model.shell import command_line

_MARKS: Final = {"add": "A", "modify": "M", "delete": "D"}


def applied(
    commit: so.Commit,
    stores: Sequence[str],
    locations: Sequence[str],
    *,
    undoable: bool,
    draft: str | None,
) -> Report:
    parts = [commit, *commit.joined]
    where = "" if draft is None else f" (in the draft {draft!r})"
    lines = [*(summary + where for summary in map(_summary, stores, parts)), *_source(commit)]
    undo, commands = None, list[str]()
    if undoable and any(part.changes for part in parts):
        commands.append(undo := command_line("undo", locations, "--id", commit.id))
        lines.append(f"undo it with: {undo}")
    if draft is not None and draft.isprintable() and not draft.startswith("-"):
        commands += [command_line("draft commit", [location], draft) for location in locations]
        lines += [f"commit it with: {command}" for command in commands]
    fields = {"store": stores[0], "stores": stores, "counts": _counts(parts), "commit": commit}
    fields |= {"undo": undo} | ({} if draft is None else {"draft": draft})
    return Report(lines, fields, changes_files=True, commands=commands)


def planned(plan: so.Plan, diffs: list[list[str]] | None, *, check: bool = False) -> Report:
    parts, lines = [plan, *plan.joined], list[str]()
    fields: dict[str, object] = {
        "store": plan.store,
        "stores": [part.store for part in parts],
        "counts": _counts(parts),
        "plan": plans.to_builtins(plan),
    }
    for n, part in enumerate(parts):
        if diffs is None:
            lines += map(_line, part.changes)
        else:
            lines += map(DiffLine, diffs[n])
        lines.append(f"{_summary(part.store, part)} (planned; nothing was written to it)")
    if diffs is not None:
        fields["diff"] = [line for diff in diffs for line in diff]
    lines += _source(plan)
    lines += [f"source: commit {plan.source_commit}"] if plan.source_commit else []
    lines += [f"bases: commit {part.git_commit}" for part in parts if part.git_commit]
    return Report(lines, fields, 6 if check and any(part.changes for part in parts) else 0)


def _line(change: so.Change) -> str:
    return f"{_MARKS[change.kind]} {change.path}" + (f" -> {change.link}" if change.link else "")


def _counts(parts: Sequence[so.Commit | so.Plan]) -> dict[str, int]:
    kinds = Counter(change.kind for part in parts for change in part.changes)
    return {
        "added": kinds["add"],
        "modified": kinds["modify"],
        "deleted": kinds["delete"],
        "unchanged": sum(part.unchanged for part in parts),
        "skipped": len(parts[0].skipped),
    }


def _summary(store: str, part: so.Commit | so.Plan) -> str:
    return f"{store}: " + ", ".join(f"{n:,} {what}" for what, n in _counts([part]).items())


def _source(result: so.Commit | so.Plan) -> list[str]:
    skipped = [f"skipped: {name_paths(result.skipped)}"] if result.skipped else []
    return [*skipped, f"digest: {result.digest}"]
