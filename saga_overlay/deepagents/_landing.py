"""Puts changes into the scope around them, or into the store if there is none."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from saga_overlay._agents.operations import Delete, Operation, Write
from saga_overlay._agents.scopes import Call, Scope, open_scopes, receiver
from saga_overlay._agents.view import View
from saga_overlay._api.files import Files
from saga_overlay._api.transaction import Transaction, is_same
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay.deepagents._graph import current_task
from saga_overlay.deepagents._handle import StoreHandle, Terms, scopes


@dataclass
class Part:
    """The changes for one store."""

    handle: StoreHandle
    scope: Scope | None
    #: Makes them in a view, and returns the calls that made them.
    work: Callable[[View], Awaitable[Sequence[Call]]]
    terms: Terms
    #: A scope that has done the work already.
    done: Scope | None = None
    calls: Sequence[Call] = ()


async def change(handle: StoreHandle, operation: Operation) -> object:
    is_artifact = not isinstance(operation, Delete) and all(
        map(handle.is_artifact, operation.paths)
    )
    is_stored = is_artifact and isinstance(operation, Write)

    async def work(view: View) -> list[Call]:
        return [Call(operation, await operation.apply(view), current_task(), is_stored)]

    part = Part(handle, scopes.get().get(handle), work, handle.terms())
    (await handle.store())._check("change a file")
    if not is_artifact:
        await land([part])
        return part.calls[0].result
    at_once = Part(handle, None, work, replace(part.terms, undoable=False))
    inside = open_scopes(part.scope)
    if not any(scope.changes.staged.decides(path) for scope in inside for path in operation.paths):
        await land([at_once])
        return at_once.calls[0].result
    # What the turn has done to these paths would hide the artifact, and then replace it.
    if is_stored:
        await land([at_once])
    await land([part])
    return part.calls[0].result


async def land(parts: Sequence[Part]) -> None:
    """All of them, or none. Those that go to a store are one transaction."""
    handed: list[tuple[Scope, ChangeSet, Part]] = []
    stored: list[Part] = []
    async with contextlib.AsyncExitStack() as locks:
        for part in parts:
            if (into := await _lock_receiver(part.scope, locks)) is None:
                stored.append(part)
            elif part.done is not None and part.done.is_on_top_of(into):
                part.calls = part.done.calls
                handed.append((into, part.done.changes, part))
            else:
                changes = await part.handle.changes_over(into)
                part.calls = await part.work(View(changes))
                handed.append((into, changes, part))
        for into, _, _ in handed:
            receiver(into)  # It may have been rolled back meanwhile.
        try:
            if stored:
                await stored[0].handle.run(lambda tx: _stage(tx, stored), stored[0].terms)
        finally:
            # A cancellation can come out of a transaction that has committed.
            if not stored or stored[0].terms.result is not None:
                for into, changes, part in handed:
                    into.absorb(changes, part.calls)


async def _lock_receiver(scope: Scope | None, locks: contextlib.AsyncExitStack) -> Scope | None:
    while (into := receiver(scope)) is not None:
        await locks.enter_async_context(into.lock)
        if receiver(scope) is into:
            break
    return into


async def _stage(tx: Transaction, parts: Sequence[Part]) -> None:
    for part in parts:
        store = await part.handle.store()
        store._check("start a transaction")
        lead = tx._branch
        is_lead = (
            is_same(store._backend, lead.backend) and store._open_draft() == lead.context.folder
        )
        files: Files = tx if is_lead else await tx.join(store)
        part.calls = await part.work(View(files._changes))
