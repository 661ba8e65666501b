"""A block around a whole run of an agent."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import TracebackType
from typing import Self, final

from langgraph.errors import GraphBubbleUp

from saga_overlay._agents.scopes import receiver
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.results import Commit
from saga_overlay.deepagents._block import Block, block
from saga_overlay.deepagents._handle import StoreHandle, Terms, scopes


@final
class Turn:
    """For ``with`` or ``async with``. Get one from ``SagaBackend.transaction()``."""

    def __init__(self, handle: StoreHandle, terms: Terms, *, must_be_outermost: bool) -> None:
        self._handle = handle
        self._terms = terms
        self._must_be_outermost = must_be_outermost
        self._exit = contextlib.ExitStack()
        self._block: Block | None = None

    @property
    def result(self) -> Commit | None:
        """The commit. A turn that changed nothing, or is inside another, has none."""
        return self._terms.result

    def __enter__(self) -> Self:
        if self._block is not None:
            raise InvalidInputError("a turn is used once; call transaction() again")
        if receiver(scopes.get().get(self._handle)) is not None and self._must_be_outermost:
            raise InvalidInputError(
                "inside another turn or a tool call there is no commit of its own to undo; "
                "pass undoable=True to the outermost"
            )
        self._block = self._exit.enter_context(block({self._handle: self._terms}))
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._ending(error) as ending:
            if error is None or isinstance(error, GraphBubbleUp):
                ending.keep(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._ending(error) as ending:
            if error is None or isinstance(error, GraphBubbleUp):
                await ending.akeep(error)

    @contextlib.contextmanager
    def _ending(self, error: BaseException | None) -> Iterator[Block]:
        assert self._block is not None
        try:
            yield self._block
        except BaseException as failure:
            error = failure
            raise
        finally:
            if error is None:
                self._exit.close()
            else:
                self._exit.__exit__(type(error), error, error.__traceback__)
