"""Puts changes into the scope around them, or into the store if there is none."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from saga_overlay._agents.operations import Delete, Operation, Read, Write
from saga_overlay._agents.scopes import Call, Scope, open_scopes, receiver
from saga_overlay._agents.seen import Guarded, Seen, apply_guarded
from saga_overlay._agents.view import View
from saga_overlay._api.base_store import BaseStore
from saga_overlay._api.files import Files
from saga_overlay._api.transaction import Transaction, is_same
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay.deepagents import _git
from saga_overlay.deepagents._graph import current_task
from saga_overlay.deepagents._handle import StoreHandle, Terms, scopes
from saga_overlay.deepagents._keys import ChangeKey, DoneBeforeError, key_of
from saga_overlay.deepagents._runs import current_place
from saga_overlay.deepagents._tasks import task_name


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
    #: Where it goes if no scope takes it, if not where the caller's other changes go.
    target: BaseStore | None = None


async def change(handle: StoreHandle, operation: Operation) -> object:
    (await handle.store())._check("change a file")
    await handle.target()
    if not isinstance(operation, Delete) and all(map(handle.is_artifact, operation.paths)):
        return await _change_artifacts(handle, operation)
    turn, is_final = handle.turn, receiver(scopes.get().get(handle)) is None
    if turn is not None and is_final:
        await turn.note_change()
    place, task, outcomes = current_place(), current_task(), list[Guarded]()
    seen = place.sightings.of(handle.tag) if place else {}

    async def work(view: View) -> list[Call]:
        outcomes.append(done := await apply_guarded(operation, view, seen))
        checks = [
            Call(Read(path), digest, task, reach=[path]) for path, digest in done.relied_on.items()
        ]
        return [*checks, Call(operation, done.result, task, reach=done.reach)]

    def recorded() -> object:
        """The result of a delete names every file, and only the replay of a turn needs it."""
        return None if isinstance(operation, Delete) else outcomes[-1].result, outcomes[-1].seen

    part = Part(handle, scopes.get().get(handle), work, handle.terms())
    try:
        once = await once_for([operation], recorded, handle) if is_final else None
        await land([part], once=once)
        result, after = outcomes[-1].result, outcomes[-1].seen
    except DoneBeforeError as done:
        result, after = cast("tuple[object, Seen]", done.result)
    if turn is not None and not is_final:
        await turn.note_change()
    if place:
        place.sightings.note_change(handle.tag, after)
    return result


async def once_for(
    operations: Sequence[object], result: Callable[[], object], handle: StoreHandle
) -> ChangeKey | None:
    """A task that starts over asks for the same changes, in the same order.

    Raises :class:`DoneBeforeError` if it is resumed, and has made these.
    """
    if (place := current_place()) is None or (task := task_name()) is None:
        return None
    place.run.counts[change := key_of("change", task, operations)] += 1
    once = ChangeKey(f"{change} {place.run.counts[change]}", result)
    if place.run.resumes:
        await once.check(await handle.target(), handle.terms().wait_timeout)
    return once


async def _change_artifacts(handle: StoreHandle, operation: Operation) -> object:
    is_stored = isinstance(operation, Write)

    async def work(view: View) -> list[Call]:
        return [Call(operation, await operation.apply(view), current_task(), is_stored)]

    for path in operation.paths:
        await _git.hide(handle, path)
    part = Part(handle, scopes.get().get(handle), work, handle.terms())
    terms = replace(part.terms, undoable=False)
    at_once = Part(handle, None, work, terms, target=await handle.store())
    inside = open_scopes(part.scope)
    if not any(scope.changes.staged.decides(path) for scope in inside for path in operation.paths):
        await land([at_once])
        return at_once.calls[0].result
    # What the turn has done to these paths would hide the artifact, and then replace it.
    if is_stored:
        await land([at_once])
    await land([part])
    return part.calls[0].result


async def land(
    parts: Sequence[Part],
    *,
    once: ChangeKey | None = None,
    also: Callable[[Transaction], None] | None = None,
) -> None:
    """All of them, or none. Those that go to a store are one transaction.

    That has the key of ``once``, and whatever ``also`` stages in it.
    """
    handed: list[tuple[Scope, ChangeSet, Part]] = []
    stored: list[Part] = []

    async def work(tx: Transaction) -> None:
        if once is not None:
            await once.begin(await _target(stored[0]), stored[0].terms.wait_timeout)
        await _stage(tx, stored)
        if once is not None:
            once.stage(tx)
        if also is not None:
            also(tx)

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
                await stored[0].handle.run(await _target(stored[0]), work, stored[0].terms)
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


async def _target(part: Part) -> BaseStore:
    return part.target or await part.handle.target()


async def _stage(tx: Transaction, parts: Sequence[Part]) -> None:
    for part in parts:
        store = await _target(part)
        store._check("start a transaction")
        lead = tx._branch
        is_lead = (
            is_same(store._backend, lead.backend) and store._open_draft() == lead.context.folder
        )
        files: Files = tx if is_lead else await tx.join(store)
        part.calls = await part.work(View(files._changes))
