"""A block around a whole run of an agent."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Self, TypeVar, final

from langgraph.errors import GraphBubbleUp, ParentCommand

from saga_overlay._agents.scopes import Scope, ScopeState, receiver
from saga_overlay._api.checks import check_paths
from saga_overlay._api.draft import Draft
from saga_overlay._changes.deltas import Delta
from saga_overlay._changes.git_diff import diff_text
from saga_overlay._changes.review import review
from saga_overlay._model.errors import (
    InvalidInputError,
    NotFoundError,
    TransactionClosedError,
    name_paths,
)
from saga_overlay._model.paths import PathArg
from saga_overlay._model.results import Change, Commit
from saga_overlay.backend import Tick
from saga_overlay.deepagents import _runs
from saga_overlay.deepagents._block import Block, Keeper, block
from saga_overlay.deepagents._handle import StoreHandle, Terms, scopes, turns
from saga_overlay.deepagents._landing import land
from saga_overlay.deepagents._loop import acall, call
from saga_overlay.deepagents._outermost import Outermost
from saga_overlay.deepagents._tasks import await_checkpoint, wait_for_checkpoint

_T = TypeVar("_T")


@final
class Turn:
    """For ``with`` or ``async with``. Get one from ``SagaBackend.transaction()``.

    Each of its methods has a twin for async code, whose name begins with ``a``.
    """

    def __init__(
        self, handle: StoreHandle, terms: Terms, *, draft: str | None, must_be_outermost: bool
    ) -> None:
        self._handle = handle
        self._terms = terms
        self._name = draft
        self._must_be_outermost = must_be_outermost or draft is not None
        self._exit = contextlib.ExitStack()
        self._block: Block | None = None
        self._outermost: Outermost | None = None
        self._is_rolled_back = False

    @property
    def result(self) -> Commit | None:
        """The commit. It has none if it changed nothing, is in a draft, or is inside another."""
        return self._terms.result if self._outermost else None

    @property
    def draft(self) -> str | None:
        """The name of the draft that has its changes, as after a pause for an approval."""
        return self._draft.name if self._draft else self._name

    def changes(self) -> list[Change]:
        """What it has changed and not committed, by path."""
        return call(self._changes)

    async def achanges(self) -> list[Change]:
        return await acall(self._changes)

    def diff(self) -> str:
        """What it has changed and not committed, as a diff that ``git apply`` takes."""
        return call(self._diff)

    async def adiff(self) -> str:
        return await acall(self._diff)

    def discard(self, paths: Iterable[PathArg]) -> None:
        """Forget its changes to these files, and to all below these directories."""
        call(lambda: self._discard(paths))

    async def adiscard(self, paths: Iterable[PathArg]) -> None:
        await acall(lambda: self._discard(paths))

    def rollback(self) -> None:
        """Forget all of it, with its draft, and with no exception. Its thread cannot be resumed."""
        call(self._rollback)

    async def arollback(self) -> None:
        await acall(self._rollback)

    def __enter__(self) -> Self:
        handle = self._handle
        if self._block is not None:
            raise InvalidInputError("a turn is used once; call transaction() again")
        is_inside = receiver(scopes.get().get(handle)) is not None or handle.turn is not None
        if is_inside and self._must_be_outermost:
            raise InvalidInputError(
                "inside another turn or a tool call there is no commit or draft of its own; "
                "pass undoable= and draft= to the outermost"
            )
        self._block = self._exit.enter_context(block({handle: self._terms}))
        if not is_inside:
            runs, outer = self._exit.enter_context(_runs.listening()), turns.get()
            self._outermost = Outermost(handle, self._scope, self._terms, runs, self._name)
            turns.set({**outer, handle: self._outermost})
            self._exit.callback(turns.set, outer)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._ending(error) as ending:
            if (error is None or isinstance(error, GraphBubbleUp)) and not self._is_rolled_back:
                wait_for_checkpoint()
                call(self._catch_up)
                ending.keep(error, self._keeper(error))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._ending(error) as ending:
            if (error is None or isinstance(error, GraphBubbleUp)) and not self._is_rolled_back:
                await await_checkpoint()
                await acall(self._catch_up)
                await ending.akeep(error, self._keeper(error))

    @property
    def _scope(self) -> Scope:
        if self._block is None:
            raise InvalidInputError("this turn has not begun; enter its block first")
        return self._block.scopes[self._handle]

    @property
    def _draft(self) -> Draft | None:
        return self._outermost.draft if self._outermost else None

    def _keeper(self, signal: GraphBubbleUp | None) -> Keeper:
        if self._outermost is None:
            return land
        pauses = signal is not None and not isinstance(signal, ParentCommand)
        return functools.partial(self._outermost.end, pauses=pauses)

    @contextlib.contextmanager
    def _ending(self, error: BaseException | None) -> Iterator[Block]:
        assert self._block is not None
        try:
            yield self._block
        except BaseException as failure:
            error = failure
            raise
        finally:
            if self._outermost is not None:
                self._outermost.is_open = False
                self._outermost.pins.clear()
                if self._draft is not None:  # A change that comes late must not reach the store.
                    self._scope.state = ScopeState.DISCARDED
            if error is None:
                self._exit.close()
            else:
                self._exit.__exit__(type(error), error, error.__traceback__)

    async def _catch_up(self) -> None:
        if self._outermost is not None and self._outermost.is_open and not self._is_rolled_back:
            await self._outermost.catch_up()

    async def _changes(self) -> list[Change]:
        await self._catch_up()
        if self._draft is not None:
            return await self._draft.changes()
        return await self._review(lambda deltas, _: [delta.change() for delta in deltas])

    async def _diff(self) -> str:
        await self._catch_up()
        return await (self._draft.diff() if self._draft else self._review(diff_text))

    async def _review(self, show: Callable[[Sequence[Delta], Tick], _T]) -> _T:
        if self._scope.state is not ScopeState.OPEN:
            return show([], lambda done=1: None)
        async with self._scope.lock:
            return await review(await self._handle.changes_over(self._scope), show)

    async def _discard(self, paths: Iterable[PathArg]) -> None:
        given = [paths] if isinstance(paths, str) else paths
        if isinstance(given, Iterable):  # As the agent has them, or as its diff does.
            given = [path.lstrip("/") if isinstance(path, str) else path for path in given]
        if (names := check_paths(given)) is None:
            raise InvalidInputError("discard needs paths; rollback() forgets the whole turn")
        await self._catch_up()
        if self._draft is not None:
            await self._draft.discard(names, wait_timeout=self._terms.wait_timeout)
            return
        if (scope := self._scope).state is not ScopeState.OPEN:
            raise TransactionClosedError("this turn has ended, and has no changes left to discard")
        async with scope.lock:
            names = [await scope.changes.spell(name, new=False) for name in names]
            if unknown := [n for n in names if n and not scope.changes.staged.decides(n)]:
                raise NotFoundError(
                    f"the turn has no change to {name_paths(unknown)}; name files as its diff does"
                )
            scope.discard(names)

    async def _rollback(self) -> None:
        with contextlib.suppress(TransactionClosedError):  # Then nothing is left to roll back.
            await self._catch_up()
        scope = self._scope
        if self.result or (scope.state is ScopeState.KEPT and self._outermost is None):
            raise TransactionClosedError("this turn has been committed; undo it instead")
        async with scope.lock:
            self._is_rolled_back, self._name = True, None
            scope.end(ScopeState.DISCARDED)
        if self._outermost is not None:
            await self._outermost.roll_back()
