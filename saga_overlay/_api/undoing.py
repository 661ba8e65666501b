"""The transactions that take others back: an undo, and a rewind."""

from __future__ import annotations

from collections.abc import Sequence

from saga_overlay._api.base_store import BaseStore
from saga_overlay._history.history import History, not_in_history
from saga_overlay._history.undo import check_undoable, find_entry, footprint_of, stage_undo
from saga_overlay._model.results import Commit, OnEvent
from saga_overlay._protocol.records import HistoryEntry


async def undo(
    stores: Sequence[BaseStore],
    id: str,
    *,
    alone: bool,
    force: bool,
    wait_timeout: float,
    on_event: OnEvent,
) -> Commit:
    everywhere = [store._context.recoverer for store in stores]
    found = [await find_entry(id, store, everywhere, on_event) for store in everywhere]
    if not (entries := [entry for entry in found if entry is not None]):
        raise not_in_history(id)
    check_undoable(id, entries, alone=alone)
    async with stores[0].transaction(
        label=f"undo {id}", undoable=True, wait_timeout=wait_timeout, on_event=on_event
    ) as tx:
        tx._coordinator.transient = entries[0].note.transient
        branches = [tx._branch, *[(await tx.join(other))._branch for other in stores[1:]]]
        parts = {b: [entry] for b, entry in zip(branches, found, strict=True) if entry}
        for branch in parts:
            branch.undoes = [id]
        wanted = {branch: footprint_of(own) for branch, own in parts.items()}
        await tx._coordinator.locks.reserve(wanted, briefly=False)
        for branch, own in parts.items():
            await stage_undo(branch.changes, branch.backend, own, force=force)
    assert tx.result is not None
    return tx.result


async def rewind(
    store: BaseStore, id: str, *, alone: bool, force: bool, wait_timeout: float, on_event: OnEvent
) -> Commit:
    async with store.transaction(
        label=f"rewind {id}", undoable=True, wait_timeout=wait_timeout, on_event=on_event
    ) as tx:
        branch, history = tx._branch, History(store._backend)
        entries: list[HistoryEntry] = []
        # This look first settles whoever has died, perhaps between a commit and its history.
        while True:
            now = await branch.base.look([""], lambda: history.since(id))
            # Whoever it waited for may have added an entry. One on other paths can as well follow.
            claimed, known = footprint_of(entries), set(branch.undoes)
            newer = [entry for entry in now if entry.id not in known]
            if entries and not footprint_of(newer).contested(claimed):
                break
            entries = now
            for entry in entries:
                check_undoable(entry.id, [entry], alone=alone)
            branch.undoes = [entry.id for entry in reversed(entries)]
            await tx._reserve(footprint_of(entries))
        await stage_undo(branch.changes, branch.backend, entries, force=force)
    assert tx.result is not None
    return tx.result
