"""A turn or a tool call in one store: its changes so far, and the calls that made them.

Nothing is claimed or published until the outermost scope ends, so scopes can run side by side for
as long as a model takes. At its end a scope's calls are done again on what is beneath it by then.
If each gives the result that it gave before, the scope might as well have run at that instant.
"""

from __future__ import annotations

import asyncio
import enum
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from saga_overlay._agents.operations import Except, Operation, Read, RefusalError
from saga_overlay._agents.text import MismatchError
from saga_overlay._agents.view import View
from saga_overlay._changes.base import Base
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    SagaError,
    TransactionClosedError,
)
from saga_overlay._model.paths import is_within


@dataclass(frozen=True, slots=True)
class Call:
    operation: Operation
    result: object
    #: The checkpointed task of a graph in which it was made.
    task: str | None
    #: It wrote artifacts, which are in the store already.
    is_stored: bool = False
    #: The real paths that it read or changed, or all below which it did, if that is known.
    reach: Sequence[str] = ("",)


class ScopeState(enum.Enum):
    OPEN = enum.auto()
    KEPT = enum.auto()
    DISCARDED = enum.auto()


class Scope:
    def __init__(self, outer: Scope | None, base: Base, *, follows: bool) -> None:
        """``base`` is never read through: each call forks the changes with one of its own."""
        self.outer = outer
        self.state = ScopeState.OPEN
        inside = open_scopes(outer)
        self.changes: ChangeSet = (
            inside[0].changes.fork() if inside else ChangeSet(base, follows=follows)
        )
        self.calls: list[Call] = []
        #: Held while it is changed, and while it ends.
        self.lock = asyncio.Lock()
        self._pid = os.getpid()

    def is_on_top_of(self, other: Scope) -> bool:
        """Whether the other is just as this one found it."""
        staged = self.changes.staged
        return staged.beneath is other.changes.staged and not staged.is_stale

    def absorb(self, changes: ChangeSet, calls: Sequence[Call]) -> None:
        self.changes.merge(changes)
        self.calls += calls

    def discard(self, paths: Sequence[str]) -> None:
        """Forget its changes at and below these real paths, and what it has read there."""
        calls = []
        for call in self.calls:
            operation = call.operation
            rest = Except(operation, paths)
            if all(map(rest.covers, call.reach)):
                continue
            is_affected = any(map(rest.covers, call.reach)) or any(
                is_within(path, top) for path in paths for top in call.reach
            )
            if is_affected and not isinstance(operation, Read):
                if isinstance(operation, Except):
                    rest = Except(operation.operation, [*operation.discarded, *paths])
                call = replace(call, operation=rest, result=rest.of(call.result))
            calls.append(call)
        self.calls = calls
        self.changes.staged.forget(paths)

    def end(self, state: ScopeState) -> None:
        """A scope that outlives this one then sees through it."""
        self.state = state
        self.changes.staged.clear()


def has_changes(calls: Sequence[Call]) -> bool:
    return not all(isinstance(call.operation, Read) for call in calls)


def open_scopes(scope: Scope | None) -> list[Scope]:
    """From the innermost outwards. What outlives a scope that was kept belongs to the next."""
    return [each for each in _outwards(scope) if each.state is ScopeState.OPEN]


def receiver(scope: Scope | None) -> Scope | None:
    """The scope that takes a change made in this one, or ``None`` if the store does."""
    for each in _outwards(scope):
        if each.state is ScopeState.DISCARDED:
            raise TransactionClosedError(
                "the turn or tool call that this belongs to was rolled back; start a new one"
            )
        if each.state is ScopeState.OPEN and each._pid != os.getpid():
            raise TransactionClosedError(
                "this turn or tool call belongs to the process that this one was forked from; "
                "change the file there"
            )
    return next(iter(open_scopes(scope)), None)


async def replay(calls: Sequence[Call], view: View) -> Sequence[Call]:
    changed = [c.operation for c in calls if not isinstance(c.operation, Read)]
    await view.infos({path for operation in changed for path in operation.paths})
    stored = {path for call in calls if call.is_stored for path in call.operation.paths}

    def relied_on(result: object) -> object:
        """A delete does not conflict with the artifacts that the same scope wrote after it."""
        if isinstance(result, dict):
            return {path: digest for path, digest in result.items() if path not in stored}
        return result

    for call in calls:
        try:
            same = relied_on(await call.operation.apply(view)) == relied_on(call.result)
        except SagaError:
            raise
        except FileNotFoundError:
            same = call.result == {}  # It deleted a directory that had no files left.
        except (OSError, UnicodeError, RefusalError, MismatchError):
            same = False
        if not same:
            detail = "another writer has changed it meanwhile; read it again"
            raise ConflictError(ConflictReason.FAILED_EXPECTATION, call.operation.paths, detail)
    return calls


def _outwards(scope: Scope | None) -> Iterator[Scope]:
    while scope is not None:
        yield scope
        scope = scope.outer
