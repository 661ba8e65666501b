"""Waits for a moment at which a reader, who holds nobody up, sees one state of a store."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import anyio

from saga_overlay._model.errors import ConflictError, ConflictReason, JournalError, SagaError
from saga_overlay._protocol.log import BranchLog
from saga_overlay._recovery import journals
from saga_overlay._recovery.rivals import visit
from saga_overlay._runtime import interrupts
from saga_overlay.backend import Backend, Claimant, Journal, Neighbour, PrivateStateError

_T = TypeVar("_T")


async def until_still(
    backend: Backend,
    prefix: str,
    work: Callable[[], _T],
    timeout: float,
    stop: Callable[[], None] | None = None,
) -> _T:
    """Run ``work`` in a thread until it no longer raises :class:`Again`."""
    began, dead = anyio.current_time(), set[str]()
    while True:
        found = await interrupts.look(lambda: attempt(work), on_interrupt=stop, at=backend.location)
        if not isinstance(found, Again):
            return found
        if (culprit := found.culprit) is not None and not culprit.live:
            # It may have died in the middle of this attempt, so it gets one more.
            if culprit.id in dead:
                raise await _stuck(backend, found, culprit)
            dead.add(culprit.id)
        if (waited := anyio.current_time() - began) >= timeout:
            detail = f"no still moment in {timeout:g} s: {found.why}"
            raise ConflictError(ConflictReason.BUSY, [prefix], detail)
        await anyio.sleep(min(0.001 + waited / 16, 0.25) * random.random())


def attempt(work: Callable[[], _T]) -> _T | Again:
    """Raised out of a worker thread, :class:`Again` would be taken for a failure of the storage."""
    try:
        return work()
    except Again as again:
        return again


async def _stuck(own: Backend, again: Again, culprit: Claimant) -> SagaError:
    store = again.neighbour
    async with visit(store, writing=False) if store else contextlib.nullcontext(own) as backend:
        return await interrupts.look(
            lambda: journals.stuck(backend, culprit, again.why), at=backend.location
        )


@dataclass
class Again(Exception):
    """This attempt saw no single state. If its ``culprit`` is dead, no later one will."""

    why: str
    culprit: Claimant | None = None
    #: Where that is, if not in the store itself.
    neighbour: Neighbour | None = None


def visible_claimants(backend: Backend) -> list[Claimant]:
    try:
        return backend.claimants()
    except PrivateStateError as error:
        if error.publishing:
            raise Again(
                f"transaction {error.publishing[0]} is publishing or needs recovery, and this "
                "user may not read its journal"
            ) from None
        return []


def visible_journal(
    backend: Backend, claimant: Claimant, neighbour: Neighbour | None = None
) -> tuple[Journal, BranchLog]:
    """If ``backend`` is that of a ``neighbour``, the culprit is looked for there."""
    try:
        return journals.read(backend, claimant.id)
    except JournalError as error:
        raise Again(f"its journal cannot be used: {error}", claimant, neighbour) from None
