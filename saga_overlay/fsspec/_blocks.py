"""``fs.transaction``, and the scope that a filesystem's calls go to at any moment."""

from __future__ import annotations

import contextlib
import functools
import threading
from contextvars import ContextVar
from typing import Any, Self

from saga_overlay._api.gate import leave
from saga_overlay._model.errors import InvalidInputError, TransactionClosedError
from saga_overlay.fsspec._scopes import InTransaction, OnStore, Scope

#: The blocks that the running code is inside.
_inside: ContextVar[tuple[Block, ...]] = ContextVar("blocks", default=())


class Router:
    def __init__(self, own: Scope, made: set[str]) -> None:
        self.own = own
        #: The directories that it was asked to make in an object store. DuckDB then lists them.
        self.made = made
        self.block: Block | None = None
        self.in_block = threading.Lock()
        #: The thread whose block was the last, if that was rolled back.
        self.rolled_back_by: int | None = None
        #: A library that is given a URL makes its own filesystem, which must join the caller's.
        self._joined = [block for block in _inside.get() if _is_same_place(block.router.own, own)]

    def scope(self) -> Scope:
        scopes = (block.scope for block in (self.block, *reversed(self._joined)) if block)
        return next(filter(None, scopes), self.own)

    def scope_to_change(self) -> Scope:
        """Dask and zarr raise while their other threads go on, whose files would now commit."""
        if (scope := self.scope()) is self.own:
            for router in (self, *(block.router for block in self._joined)):
                if router.rolled_back_by not in (None, threading.get_ident()):
                    raise TransactionClosedError(
                        "another thread's fs.transaction was rolled back, and this change may be "
                        "a part of it; begin a new one, or make another filesystem"
                    )
        return scope


class Block:
    """A real transaction, or inside one a savepoint. It has the calls of fsspec's own."""

    def __init__(self, router: Router) -> None:
        self.router = router
        #: Set while it is open.
        self.scope: InTransaction | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def start(self) -> None:
        router = self.router
        if not router.in_block.acquire(blocking=False):
            raise InvalidInputError(
                "this filesystem is in a transaction already; make another for each transaction"
            )
        with contextlib.ExitStack() as stack:
            stack.push(functools.partial(self._end, set(router.made)))
            self.scope = stack.enter_context(router.scope().block())
            router.block = self
            _inside.set((*_inside.get(), self))
            self._stack = stack.pop_all()

    def complete(self, commit: bool = True) -> None:
        cause = None if commit else InvalidInputError("the transaction was discarded")
        self.__exit__(cause and type(cause), cause, None)

    def _end(self, made: set[str], failure: object, *_: object) -> None:
        if failure is not None:
            self.router.made &= made
        if self.scope is not None:
            self.router.rolled_back_by = None if failure is None else threading.get_ident()
        self.scope = self.router.block = None
        leave(_inside, self)
        self.router.in_block.release()


def _is_same_place(one: Scope, other: Scope) -> bool:
    if isinstance(one, OnStore) and isinstance(other, OnStore):
        return one.opened.is_same_place(other.opened)
    return False
