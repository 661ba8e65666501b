"""The blocking store, and the functions that open one."""

from __future__ import annotations

import contextlib
import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack, final

import saga_overlay as so
from saga_overlay._api.checks import check_transaction_options
from saga_overlay._api.retries import Retries
from saga_overlay._api.targets import StoreOptions
from saga_overlay._model.paths import PathArg
from saga_overlay._model.results import OnEvent, Resolve
from saga_overlay.backend import Backend
from saga_overlay.sync._targets import Opened, admit_each, reach
from saga_overlay.sync._transaction import Transaction

_T = TypeVar("_T")
if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

SyncTarget: TypeAlias = "PathArg | AbstractFileSystem | Backend | Store"
_Paths: TypeAlias = list[str]
_Commits: TypeAlias = list[so.Commit]
_Pendings: TypeAlias = list[so.Pending]


@final
class Store(Opened):
    """See :class:`saga_overlay.Store`. Safe to share between threads."""

    @property
    def location(self) -> str:
        return self._store.location

    @property
    def capabilities(self) -> so.Capabilities:
        return self._store.capabilities

    def register(self, step: so.Step, *, deps: Any = None) -> None:
        self._store.register(step, deps=deps)

    @contextlib.contextmanager
    def transaction(
        self,
        *,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> Iterator[Transaction]:
        block = self._store.transaction(
            label=label, undoable=undoable, wait_timeout=wait_timeout, on_event=on_event
        )
        with self._bridge.enter(block) as tx:
            yield Transaction(self._bridge, tx)

    @contextlib.contextmanager
    def resume(
        self, id: str, *, wait_timeout: float = 60.0, on_event: OnEvent = None
    ) -> Iterator[Transaction]:
        block = self._store.resume(id, wait_timeout=wait_timeout, on_event=on_event)
        with self._bridge.enter(block) as tx:
            yield Transaction(self._bridge, tx)

    def run(
        self,
        fn: Callable[[Transaction], _T],
        /,
        *,
        retries: int = 10,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> _T:
        """``fn`` runs in the calling thread."""
        if inspect.iscoroutinefunction(fn):
            raise so.InvalidInputError("run() here takes a plain function, not an async one")
        attempts = Retries(retries)
        while True:
            block = self._store._transaction(
                attempts,
                label=label,
                undoable=undoable,
                wait_timeout=wait_timeout,
                on_event=on_event,
            )
            try:
                with self._bridge.enter(block) as tx:
                    return fn(Transaction(self._bridge, tx))
            except Exception as error:
                time.sleep(attempts.pause_after(error))

    def read(self, path: PathArg) -> bytes:
        return self._call(self._store.read, path)

    def stat(self, path: PathArg) -> so.FileInfo:
        return self._call(self._store.stat, path)

    def list(self, prefix: PathArg = "") -> _Paths:
        return self._call(self._store.list, prefix)

    def snapshot(self, prefix: PathArg = "", *, wait_timeout: float = 60.0) -> Mapping[str, bytes]:
        return self._call(self._store.snapshot, prefix, wait_timeout=wait_timeout)

    def history(self, prefix: PathArg = "", *, limit: int | None = None) -> _Commits:
        return self._call(self._store.history, prefix, limit=limit)

    def undo(
        self,
        id: str,
        *,
        stores: Iterable[SyncTarget] = (),
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> so.Commit:
        return self._call(
            self._store.undo,
            id,
            stores=admit_each(self._bridge, stores),
            wait_timeout=wait_timeout,
            on_event=on_event,
        )

    def gc(
        self, *, older_than: float | timedelta | None = None, keep_last: int | None = None
    ) -> so.GcReport:
        return self._call(self._store.gc, older_than=older_than, keep_last=keep_last)

    def pending(self) -> _Pendings:
        return self._call(self._store.pending)

    def recover(
        self,
        id: str | None = None,
        *,
        resolve: Resolve | None = None,
        stores: Iterable[SyncTarget] = (),
        on_event: OnEvent = None,
    ) -> so.RecoveryReport:
        return self._call(
            self._store.recover,
            id,
            resolve=resolve,
            stores=admit_each(self._bridge, stores),
            on_event=on_event,
        )

    def close(self) -> None:
        self._call(self._store.aclose)


@contextlib.contextmanager
def open_store(target: SyncTarget, **options: Unpack[StoreOptions]) -> Iterator[Store]:
    """See :func:`saga_overlay.open_store`."""
    with reach(target) as (bridge, inner), bridge.enter(so.open_store(inner, **options)) as store:
        yield Store(bridge, store)


@contextlib.contextmanager
def transaction(
    target: SyncTarget,
    *,
    label: str | None = None,
    undoable: bool = False,
    wait_timeout: float = 60.0,
    on_event: OnEvent = None,
    **options: Unpack[StoreOptions],
) -> Iterator[Transaction]:
    """See :func:`saga_overlay.transaction`."""
    check_transaction_options(label, wait_timeout, on_event)
    with (
        open_store(target, **options) as store,
        store.transaction(
            label=label, undoable=undoable, wait_timeout=wait_timeout, on_event=on_event
        ) as tx,
    ):
        yield tx
