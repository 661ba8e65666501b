"""The store behind a ``SagaBackend``, opened once in each process."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
import re
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Final, TypeVar

import anyio

from saga_overlay import sync
from saga_overlay._agents.operations import Read
from saga_overlay._agents.scopes import Call, Scope, open_scopes
from saga_overlay._agents.view import View, digest_of
from saga_overlay._api.base_store import BaseStore
from saga_overlay._api.functions import open_store
from saga_overlay._api.store import Store
from saga_overlay._api.targets import StoreOptions, Target, local_path
from saga_overlay._api.transaction import Transaction
from saga_overlay._changes.base import Base
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._commit.coordinator import new_id
from saga_overlay._model.errors import TransactionClosedError
from saga_overlay._model.paths import is_within
from saga_overlay._model.results import Commit, OnEvent
from saga_overlay._recovery.recovering_base import RecoveringBase
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Kind, Readable
from saga_overlay.deepagents._graph import current_task

_T = TypeVar("_T")

#: The innermost scope that the running code is in, for each store. Tasks and tools inherit it.
scopes: ContextVar[Mapping[StoreHandle, Scope]] = ContextVar("scopes", default=MappingProxyType({}))

#: Where deepagents puts what it takes out of a conversation. It names each blob by its digest.
ARTIFACTS: Final = {
    "conversation_history": ".+",
    "large_tool_results": ".+",
    "blobs": "[0-9a-f]{64}",
}

_inherited: list[object] = []


@dataclass(kw_only=True)
class Terms:
    """The options of the transaction that a change ends up in, and what came of it."""

    label: str | None
    undoable: bool
    wait_timeout: float
    on_event: OnEvent
    retries: int
    result: Commit | None = None


class StoreHandle:
    """Its coroutines run on the loop of ``_loop``."""

    _files: Readable

    def __init__(self, target: Target, options: StoreOptions, terms: Terms) -> None:
        if isinstance(target, sync.Store | sync.Draft):
            target = target._inner
        if (path := local_path(target)) is not None:
            target = path.expanduser().absolute()  # A forked child opens it again.
        # As deepagents' own backend does.
        self._follows = options.get("follow_links", True)
        self._options: StoreOptions = {**options, "follow_links": self._follows}
        self._target, self._terms = target, terms
        self._artifacts: set[tuple[str, str]] = set()
        self._pid = os.getpid()
        self._opening = asyncio.Lock()
        self._exit = contextlib.AsyncExitStack()
        self._store: Store | None = None
        self._closed = False
        #: Held for the one transaction that runs off the loop, until it has ended.
        self.lent = threading.Lock()
        self.location = ""

    def terms(self) -> Terms:
        return replace(self._terms)

    def add_artifacts(self, directory: str, names: str) -> None:
        self._artifacts = self._artifacts | {(directory, names)}

    async def store(self) -> Store:
        self._leave_the_parents_store()
        async with self._opening:
            if self._closed:
                raise TransactionClosedError(f"the backend for {self.location!r} is closed")
            if isinstance(self._target, BaseStore):
                self._target._check()
            if self._store is None:
                self._store = await self._open()
                self.location, self._files = self._store.location, self._store._files
            return self._store

    async def close(self) -> None:
        self._leave_the_parents_store()
        async with self._opening:
            was_open, self._closed = not self._closed, True
            # The store does not know of what runs off the loop. The lock is never given back.
            with anyio.CancelScope(shield=True):
                while was_open and not self.lent.acquire(blocking=False):
                    await anyio.sleep(0.002)
            await self._exit.aclose()

    async def view(self) -> View:
        """The files as the caller's scopes have them."""
        return View(await self.changes_over(next(iter(open_scopes(scopes.get().get(self))), None)))

    async def changes_over(self, scope: Scope | None) -> ChangeSet:
        """For one call. It sees the store afresh, and only looks, so it leaves nothing to end."""
        store, id = await self.store(), new_id()
        # A store that is read-only must not be written in order to recover.
        base = Base(store._backend, Monitor(id))
        if not store._read_only:
            timeout = self._terms.wait_timeout
            base = RecoveringBase(id, store._context.recoverer, base.monitor, timeout)
        base = store._context.files(base)
        return ChangeSet(base, follows=self._follows) if scope is None else scope.changes.fork(base)

    def new_scope(self) -> Scope:
        """A scope inside the caller's. Any thread may call it."""
        return Scope(scopes.get().get(self), Base(self._files, Monitor("")), follows=self._follows)

    async def spell(self, path: str, *, new: bool = False) -> str:
        """The one spelling that the caller's scopes have for a path."""
        inside = open_scopes(scopes.get().get(self))
        return await inside[0].changes.spell(path, new=new) if inside else path

    async def read(self, view: View, name: str, path: str) -> bytes | Kind:
        """The content at ``path``, which ``name`` leads to. Later changes may depend on it."""
        found = await view.content(path)
        self.note_read(name, path, digest_of(found))
        return found

    def note_read(self, name: str, path: str, digest: str | None) -> None:
        inside = open_scopes(scopes.get().get(self))
        if inside and path and not self.is_artifact(path):
            call = Call(Read(name), digest, current_task())
            for scope in inside:
                scope.calls.append(call)
                if scope.changes.staged.decides(path):
                    break

    def quiet_store(self) -> Store | None:
        """For any thread: the store, if it is local, open, idle and not being watched."""
        store = None if self._closed or self._pid != os.getpid() else self._store
        given = self._target._lineage if isinstance(self._target, BaseStore) else ()
        if (
            store is None
            or store._backend.local_root is None
            or store._read_only
            or store._context.wait_queue
            or any(owner._closed for owner in given)
            or self._terms.on_event is not None
        ):
            return None
        return store

    async def run(self, work: Callable[[Transaction], Awaitable[_T]], terms: Terms) -> _T:
        attempts: list[Transaction] = []

        def attempt(tx: Transaction) -> Awaitable[_T]:
            attempts.append(tx)
            return work(tx)

        try:
            return await (await self.store()).run(
                attempt,
                retries=terms.retries,
                label=terms.label,
                undoable=terms.undoable,
                wait_timeout=terms.wait_timeout,
                on_event=terms.on_event,
            )
        finally:
            terms.result = attempts[-1].result if attempts else None

    async def _open(self) -> Store:
        target, options = self._target, self._options
        if isinstance(target, BaseStore):
            target = target._twin()
        # It serves every run, so it must not be tied to the one that happens to open it.
        opening = self._exit.enter_async_context(open_store(target, **options))
        return await asyncio.create_task(opening, context=contextvars.Context())

    def _leave_the_parents_store(self) -> None:
        if self._pid != os.getpid():
            _inherited.append(self._exit)
            self._exit, self._store = contextlib.AsyncExitStack(), None
            self._pid, self._opening, self.lent = os.getpid(), asyncio.Lock(), threading.Lock()

    def is_artifact(self, path: str) -> bool:
        return any(
            is_within(path, directory) and re.fullmatch(names, path[len(directory) :].lstrip("/"))
            for directory, names in self._artifacts
        )
