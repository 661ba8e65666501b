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
from typing import Final, Protocol, TypeVar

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
from saga_overlay._history.pinned import Pin, PinnedBase
from saga_overlay._model.errors import TransactionClosedError
from saga_overlay._model.paths import is_within
from saga_overlay._model.results import Commit, OnEvent
from saga_overlay._private import entries
from saga_overlay._runtime.monitor import Monitor
from saga_overlay._runtime.relay import running_loop
from saga_overlay.backend import Kind, Readable
from saga_overlay.deepagents import _threads
from saga_overlay.deepagents._graph import current_task
from saga_overlay.deepagents._runs import current_place, watcher

_T = TypeVar("_T")

#: The innermost scope that the running code is in, for each store. Tasks and tools inherit it.
scopes: ContextVar[Mapping[StoreHandle, Scope]] = ContextVar("scopes", default=MappingProxyType({}))

#: The outermost turn that the running code is in, for each store.
turns: ContextVar[Mapping[StoreHandle, Host]] = ContextVar("turns", default=MappingProxyType({}))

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


class Host(Protocol):
    """A turn, to the calls in it."""

    is_open: bool
    #: What each store that is read-only shows in it.
    pins: dict[StoreHandle, Pin]

    async def target(self) -> BaseStore: ...
    async def note_change(self) -> None: ...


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
        self._options: StoreOptions = {**options, "follow_links": self._follows, "steps": ()}
        self._steps, self._callers_loop = options.get("steps", ()), running_loop()
        self._target, self._terms = target, terms
        self._artifacts: set[tuple[str, str]] = set()
        self._pid = os.getpid()
        self._opening = asyncio.Lock()
        self._exit = contextlib.AsyncExitStack()
        self._store: Store | None = None
        self._closed = False
        self._pinning = asyncio.Lock()
        self._last_pin: Pin | None = None
        #: The directories of artifacts that git is known not to show.
        self.hidden_from_git: set[str] = set()
        #: Held for the one transaction that runs off the loop, until it has ended.
        self.lent = threading.Lock()
        self.location = ""
        #: How many other stores of an agent, before this one, have the same location.
        self.namesakes = 0
        watcher()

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

    @property
    def turn(self) -> Host | None:
        """The caller's, if it is still open."""
        return turn if (turn := turns.get().get(self)) and turn.is_open else None

    @property
    def tag(self) -> str:
        """Stands for the store in a conversation, which is not to show where that is."""
        return entries.digest_of(f"{self.location} {self.namesakes}", 16)

    async def target(self) -> BaseStore:
        """What the caller's changes end up in: the store, or its turn's draft.

        It raises if the caller is in a thread that remembers changes which are not there.
        """
        store, place = await self.store(), current_place()
        if self.turn is not None:
            return await self.turn.target()
        if place is None or (id := place.run.thread) is None or store._read_only:
            return store
        if current_task() and not place.run.counts[self]:
            thread, timeout = _threads.Thread(id), self._terms.wait_timeout
            if found := await _threads.unfinished(store, thread, place.run, timeout):
                draft = await _threads.draft_of(store, thread, found)
                raise TransactionClosedError(
                    f"the turn of thread {id!r} waits in the draft {draft.name!r}; "
                    "resume the thread inside backend.transaction(), which takes that up"
                )
            place.run.counts[self] += 1
        return store

    async def view(self, *, strict: bool = False) -> View:
        """The files as the caller's scopes have them.

        Unless it is ``strict``, a file whose transaction is in doubt shows as it was before.
        """
        await self.target()  # A turn may move to its draft, and its scope end with that.
        scope = next(iter(open_scopes(scopes.get().get(self))), None)
        return View(await self.changes_over(scope, strict=strict))

    async def changes_over(self, scope: Scope | None, *, strict: bool = True) -> ChangeSet:
        """For one call. It sees the store afresh, and only looks, so it leaves nothing to end."""
        target = await self.target()
        base = target._committed_base(self._terms.wait_timeout, strict=strict)
        turn = next((turn for turn in turns.get().values() if turn.is_open), None)
        if target._read_only and turn is not None:
            base = PinnedBase(await self._pin(turn, base), base)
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

    def note_read(
        self, name: str, path: str, digest: str | None, *, continues: bool = False
    ) -> None:
        """A read that ``continues`` an earlier one does not show what has changed further up."""
        if not path or self.is_artifact(path):
            return
        place = current_place()
        if place and not (continues and path in place.sightings.of(self.tag)):
            place.sightings.note(self.tag, {path: digest})
        call = Call(Read(name), digest, current_task(), reach=[path])
        for scope in open_scopes(scopes.get().get(self)):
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

    async def run(
        self, target: BaseStore, work: Callable[[Transaction], Awaitable[_T]], terms: Terms
    ) -> _T:
        attempts: list[Transaction] = []

        def attempt(tx: Transaction) -> Awaitable[_T]:
            attempts.append(tx)
            return work(tx)

        try:
            return await target.run(
                attempt,
                retries=terms.retries,
                label=terms.label,
                undoable=terms.undoable,
                wait_timeout=terms.wait_timeout,
                on_event=terms.on_event,
            )
        finally:
            terms.result = attempts[-1].result if attempts else None

    async def _pin(self, turn: Host, base: Base) -> Pin:
        async with self._pinning:
            if self not in turn.pins:
                pin = Pin(self._last_pin)
                await base.look([""], lambda: pin.take(base.backend))
                turn.pins[self] = pin
                # It saves the next turn its downloads.
                self._last_pin = pin if base.backend.local_root is None else None
            return turn.pins[self]

    async def _open(self) -> Store:
        target, options = self._target, self._options
        if isinstance(target, BaseStore):
            target = target._twin()
        # It serves every run, so it must not be tied to the one that happens to open it.
        opening = self._exit.enter_async_context(open_store(target, **options))
        store = await asyncio.create_task(opening, context=contextvars.Context())
        for step in self._steps:
            store._context.recoverer.registry.register(step, loop=self._callers_loop)
        return store

    def _leave_the_parents_store(self) -> None:
        if self._pid != os.getpid():
            _inherited.append(self._exit)
            self._exit, self._store = contextlib.AsyncExitStack(), None
            self._pid, self._opening, self.lent = os.getpid(), asyncio.Lock(), threading.Lock()
            self._pinning, self._callers_loop = asyncio.Lock(), None

    def is_artifact(self, path: str) -> bool:
        return self.artifacts_at(path) is not None

    def artifacts_at(self, path: str) -> tuple[str, str] | None:
        """The directory that a path is an artifact of, and the pattern of the names there."""
        for directory, names in self._artifacts:
            if is_within(path, directory) and re.fullmatch(
                names, path[len(directory) :].lstrip("/")
            ):
                return directory, names
        return None
