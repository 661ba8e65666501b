"""Puts results into words."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Final

import saga_overlay as so
from saga_overlay._cli.output import DiffLine, Report, count
from saga_overlay._model.errors import name_paths
from saga_overlay._model.shell import command_line

_STATES: Final = {
    "active": "running",
    "detached": "detached",
    "expired": "detached and expired; it needs a rollback",
    "interrupted": "interrupted; it needs a rollback",
    "committed": "committed; recovery will clean up after it",
    "rollback-incomplete": "not fully rolled back",
    "in-doubt": "in doubt",
    "damaged": "its journal cannot be used",
}

# What it means to have each capability, and to lack it.
_CAPABILITIES: Final = {
    "atomic_exchange": (
        "A file and its replacement trade places in one step.",
        "A file is replaced without an exchange. Where writes are conditional, that loses nothing.",
    ),
    "atomic_write": (
        "A reader sees the old file or the new one, never a part of either.",
        "A reader may see a file half written.",
    ),
    "conditional_write": (
        "A change by someone else is noticed and is not overwritten.",
        "A change that someone else makes at the same moment may be overwritten.",
    ),
    "conditional_delete": (
        "A file that someone else has changed is not deleted.",
        "A file that someone else changes at the same moment may be deleted.",
    ),
    "native_append": (
        "An append does not move the file's old content through this machine.",
        "An append rewrites the whole file.",
    ),
    "durable": (
        "Commits survive a power cut, if the storage keeps what it has acknowledged.",
        "Commits are not known to be flushed, so a power cut can lose them.",
    ),
    "links": (
        "Symbolic links are kept as links.",
        "It holds no symbolic links, so an overlay's links become copies.",
    ),
    "directories": (
        "Empty directories are kept.",
        "A directory is only a prefix of its files, so an empty one is dropped.",
    ),
}


def status(pending: Sequence[so.Pending], store: str, drafts: Sequence[str] = ()) -> Report:
    stuck = [item for item in pending if item.state not in ("active", "detached")]
    lines = [line for item in pending for line in _pending(item)]
    commands = _repairs(pending)
    if stuck:
        lines.append(f"{store}: {count(len(stuck), 'transaction')} to recover")
        if any(item.recovery is None for item in stuck):
            commands.append(command_line("recover", [store]))
            lines.append(f"run: {commands[-1]}")
    else:
        lines.append(f"{store}: nothing needs recovery")
    if drafts:
        lines.append(f"{store}: {count(len(drafts), 'draft')}: {name_paths(drafts)}")
    fields = {"store": store, "pending": pending, "drafts": drafts}
    return Report(lines, fields, 4 if stuck else 0, commands=commands)


def recovered(report: so.RecoveryReport) -> Report:
    lines = [
        *(f"{id}: committed" for id in report.committed),
        *(f"{id}: rolled back" for id in report.rolled_back),
        *(f"{id}: cleaned up; there was nothing to undo" for id in report.swept),
        *(f"what was set aside of {k.path!r} is kept at {k.location}" for k in report.kept),
        *(line for item in report.unresolved for line in _pending(item)),
    ]
    fields, code = dataclasses.asdict(report), 4 if report.unresolved else 0
    repairs = _repairs(report.unresolved)
    return Report(
        lines or ["nothing to recover"], fields, code, changes_files=True, commands=repairs
    )


def history(commits: Sequence[so.Commit], store: str) -> Report:
    lines = [
        f"{commit.id}  {_time(commit.time)}  {_summary(commit)}"
        + (f"  {commit.label}" if commit.label else "")
        + (f"  (undone by {commit.undone_by})" if commit.undone_by else "")
        + (f"  (also in {name_paths(commit.other_stores)})" if commit.other_stores else "")
        for commit in commits
    ]
    return Report(lines or [f"{store}: no history"], {"store": store, "history": commits})


def diff(lines: list[str], **fields: str) -> Report:
    return Report([*map(DiffLine, lines)], {**fields, "diff": lines})


def drafted(commit: so.Commit, store: str, draft: str, *, undoable: bool) -> Report:
    lines, undo = [f"{store}: committed from the draft {draft!r}: {_summary(commit)}"], None
    if undoable and commit.changes:
        undo = command_line("undo", [store], "--id", commit.id)
        lines.append(f"undo it with: {undo}")
    fields = {"store": store, "draft": draft, "commit": commit, "undo": undo}
    return Report(lines, fields, changes_files=True, commands=[undo] if undo else [])


def patched(commit: so.Commit, store: str, draft: str | None, *, undoable: bool) -> Report:
    where = "" if draft is None else f" (in the draft {draft!r})"
    lines, undo, commands = [f"{store}: {_summary(commit)}{where}"], None, list[str]()
    if undoable and commit.changes:
        commands.append(undo := command_line("undo", [store], "--id", commit.id))
        lines.append(f"undo it with: {undo}")
    if draft is not None and draft.isprintable() and not draft.startswith("-"):
        commands.append(command_line("draft commit", [store], draft))
        lines.append(f"commit it with: {commands[-1]}")
    fields = {"store": store, "draft": draft, "commit": commit, "undo": undo}
    return Report(lines, fields, changes_files=True, commands=commands)


def undone(commit: so.Commit, stores: Sequence[str], verb: str = "undid") -> Report:
    parts = [commit, *commit.joined]
    undid = next(part.undoes for part in parts if part.undoes)
    lines = [
        f"{store}: {verb} {undid}: {_summary(part)}"
        for store, part in zip(stores, parts, strict=True)
    ]
    redo = command_line("undo", stores, "--id", commit.id)
    if any(part.changes for part in parts):
        lines.append(f"undo this with: {redo}")
    fields = {"store": stores[0], "stores": stores, "commit": commit}
    return Report(lines, fields, changes_files=True, commands=[redo])


def collected(report: so.GcReport, age: float | None, keep_last: int | None, store: str) -> Report:
    lines = [
        f"{store}: removed the history of {count(len(report.history), 'transaction')}, the kept "
        f"versions of {len(report.kept):,} and the leftovers of {len(report.leftovers):,}"
    ]
    if report.keys:
        lines.append(f"{store}: forgot {count(len(report.keys), 'key')}")
    if age is None and keep_last is None:
        lines.append("to remove history, give --keep-last or --older-than")
    if age is None:
        lines.append("to remove kept versions, give --older-than")
    return Report(lines, {"store": store, **dataclasses.asdict(report)}, changes_files=True)


def diagnosis(
    capabilities: so.Capabilities, notes: Sequence[str], pending: Sequence[so.Pending], store: str
) -> Report:
    lines = [store]
    for name, (having, lacking) in _CAPABILITIES.items():
        has = getattr(capabilities, name)
        lines.append(f"  {name:<20}{'yes' if has else 'no':<5}{having if has else lacking}")
    if notes:
        lines += ["what the probe saw:", *(f"  {note}" for note in notes)]
    state = status(pending, store)
    fields = {"store": store, "capabilities": capabilities, "notes": notes, "pending": pending}
    return Report(lines + state.lines, fields, commands=state.commands)


def _repairs(pending: Sequence[so.Pending]) -> list[str]:
    return [item.recovery.command for item in pending if item.recovery]


def _time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S %z}"


def _summary(commit: so.Commit) -> str:
    return summary(commit.changes)


def summary(changes: Sequence[so.Change]) -> str:
    kinds = Counter(change.kind for change in changes)
    words = {"add": "added", "modify": "modified", "append": "appended to", "delete": "deleted"}
    told = [f"{number:,} {words[kind]}" for kind, number in sorted(kinds.items())]
    return ", ".join(told) or "no files changed"


def _pending(item: so.Pending) -> list[str]:
    state = _STATES[item.state]
    if item.expires and item.state == "interrupted":
        state = "detached; recovery or its next activity will undo an activity that died"
    lines = [f"{item.id}: {state}"]
    if item.expires:
        tense = "expired" if item.state == "expired" else "expires"
        lines.append(f"  {tense}: {_time(item.expires)}")
    if item.paths:
        lines.append(f"  paths: {name_paths(item.paths)}")
    if recovery := item.recovery:
        problems = recovery.rollback_failures or (recovery.failure,)
        lines += [f"  {problem.message}" for problem in problems[:10]]
        if len(problems) > 10:
            lines.append(f"  and {len(problems) - 10:,} more")
        lines.append(f"  repair it with: {recovery.command}")
        if recovery.location:
            lines.append(f"  recovery: {recovery.location}")
    return lines
