"""What describes a transaction as a whole: records and the result. The lead is the first branch."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from saga_overlay._commit.branch import Branch
from saga_overlay._history.history import History
from saga_overlay._model.paths import escaped
from saga_overlay._model.results import Commit
from saga_overlay._protocol.history import time_of
from saga_overlay._protocol.records import Follows, Joined, Note
from saga_overlay._recovery import journals


def enlist(branches: Sequence[Branch], new: Branch) -> None:
    """Have the lead name a joined store before that store publishes anything. Blocks."""
    lead, others = branches[0], tuple(branch.backend.location for branch in branches[1:])
    for branch in branches:
        if (follows := branch.log.follows) and follows.others != others:
            branch.append(replace(follows, others=others))
    lead.ensure_claim()
    store_id = new.backend.store_ids(create=True)[0]
    lead.append(Joined(store=new.backend.location, store_id=store_id))
    new.append(Follows(lead=lead.backend.location, place=len(lead.log.joined), others=others))


def log_notes(branches: Sequence[Branch], label: str | None, *, transient: bool) -> None:
    """Log what the history needs, so that a recoverer can write it too. Blocks."""
    changed, time = [branch for branch in branches if branch.log.public()], journals.now()
    for place, branch in enumerate(changed):
        digest, skipped, unchanged = branch.changes.overlay
        branch.append(
            Note(
                time=time,
                rank=History(branch.backend).next_rank(time),
                transient=transient,
                label=label,
                digest=digest,
                skipped=tuple(map(escaped, skipped)),
                unchanged=unchanged,
                undoes=next(iter(branch.undoes), None),
                also_undoes=branch.undoes[1:],
                stores=[each.backend.location for each in changed] if changed[1:] else (),
                place=place,
                steps=bool(branches[0].log.steps),
            )
        )


def commit_of_branches(branches: Sequence[Branch], label: str | None) -> Commit:
    notes = [note for branch in branches if (note := branch.log.note)]
    time = time_of(notes[0].time) if notes else datetime.now(UTC)

    def commit_of(branch: Branch, joined: tuple[Commit, ...] = ()) -> Commit:
        digest, skipped, unchanged = branch.changes.overlay
        return Commit(
            id=branch.id,
            label=label,
            time=time,
            changes=branch.take_changes(),
            digest=digest,
            skipped=skipped,
            unchanged=unchanged,
            undoes=next(iter(branch.undoes), None),
            joined=joined,
        )

    return commit_of(branches[0], tuple(map(commit_of, branches[1:])))
