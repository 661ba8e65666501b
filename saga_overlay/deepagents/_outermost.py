"""A turn that is inside no other: where its changes are, and what becomes of them at its end.

They are in memory until one of its threads pauses. Then they go into a draft. The turn that resumes
the thread takes that draft up, writes to it as it goes, and commits it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from msgspec.structs import replace as with_fields

from saga_overlay._agents.operations import Read
from saga_overlay._agents.scopes import Call, Scope, ScopeState, has_changes, replay
from saga_overlay._api.base_store import BaseStore
from saga_overlay._api.draft import Draft
from saga_overlay._api.store import Store
from saga_overlay._api.transaction import Transaction
from saga_overlay._history.pinned import Pin
from saga_overlay._model.errors import InvalidInputError, NotFoundError, SagaError, UnsupportedError
from saga_overlay._private import heads
from saga_overlay.deepagents import _threads
from saga_overlay.deepagents._graph import current_task
from saga_overlay.deepagents._handle import StoreHandle, Terms
from saga_overlay.deepagents._keys import DoneBeforeError
from saga_overlay.deepagents._landing import Part, land, once_for
from saga_overlay.deepagents._runs import Run, current_place
from saga_overlay.deepagents._threads import Moment, Thread, Unfinished

#: Stands for the runs that have none. They can pause too, but not be resumed.
_NO_THREAD: Final = Thread("")


class Outermost:
    """Its coroutines run on the loop of ``_loop``."""

    def __init__(
        self, handle: StoreHandle, scope: Scope, terms: Terms, runs: list[Run], name: str | None
    ) -> None:
        """``runs`` grows as they begin. ``name`` is that of a draft to write to, and leave."""
        self._handle, self._scope, self._terms = handle, scope, terms
        self._runs, self._name, self._stays = runs, name, name is not None
        #: The run and the task that the block itself is in.
        self._around, self._task = current_place(), current_task()
        self.is_open = True
        self.pins: dict[StoreHandle, Pin] = {}
        self.draft: Draft | None = None
        #: The threads that it has looked up, and what the store now remembers of each.
        self._records: dict[Thread, Unfinished | None] = {}
        self._waiting: set[Thread] = set()
        #: When each last changed a file.
        self._latest: dict[Thread, Moment] = {}
        #: The second places of records, where it has found them.
        self._pauses: set[Thread] = set()
        self._lock = asyncio.Lock()

    async def target(self) -> BaseStore:
        if self._name is not None and self.draft is None:
            async with self._lock:
                if self.draft is None:
                    await self._move_to(await (await self._home()).draft(self._name))
        if (place := current_place()) and current_task():
            await self._meet(place.run)
        return self.draft or await self._handle.store()

    async def note_change(self) -> None:
        """Before a checkpoint can remember a change, the store remembers that it is unfinished."""
        place = current_place()
        if place is None or current_task() in (None, self._task):
            return
        if (thread := self._thread_of(place.run)) is None:
            return
        async with self._lock:
            now = self._latest[thread] = Moment.now(place.run)
            known = self._records.get(thread)
            if known is None or self.draft is not None:
                record = self._record(thread, known or Unfinished(since=now))
                await self._save({**dict.fromkeys(self._pauses), thread: record})

    async def catch_up(self) -> None:
        """With the runs that have resumed or paused a thread, and have not used the backend."""
        await self.target()
        for run in self._last_runs().values():
            if run.resumes or run.paused or not run.returned:
                await self._meet(run)

    async def end(self, parts: Sequence[Part], *, pauses: bool) -> None:
        """The scope is locked. If it ``pauses``, an interrupt is passing through the block."""
        store = await self._handle.store()
        waiting = self._still_waiting(pauses)
        if (pauses or waiting) and isinstance(store, Store):
            self._waiting = waiting - {_NO_THREAD}
            await self._keep(parts if pauses else self._not_repeated())
            return
        ended = dict.fromkeys(thread for thread, record in self._records.items() if record)
        if parts:
            changes = [c.operation for c in self._scope.calls if not isinstance(c.operation, Read)]
            with contextlib.suppress(DoneBeforeError):  # The block is in a task that is run again.
                once = await once_for(changes, lambda: None, self._handle)
                await land(parts, once=once, also=lambda tx: _threads.stage(tx, store, ended))
                return
        if self.draft is not None and not self._stays:
            await self._commit(self.draft)
        await self._save(ended)

    async def roll_back(self) -> None:
        """Its threads stay unfinished, so that none is resumed."""
        if self.draft is not None:
            with contextlib.suppress(NotFoundError):
                await self.draft.drop(wait_timeout=self._terms.wait_timeout)
            self.draft = self._name = None

    def _thread_of(self, run: Run) -> Thread | None:
        is_around = self._around is not None and run is self._around.run
        return None if run.thread is None else Thread(run.thread, self._task if is_around else None)

    def _last_runs(self) -> dict[Thread, Run]:
        """For each thread. A chain around a graph does not count beside that."""
        runs = sorted(self._runs, key=lambda run: run.is_graph)
        return {self._thread_of(run) or _NO_THREAD: run for run in runs}

    def _still_waiting(self, pauses: bool) -> set[Thread]:
        waiting = set(self._waiting)
        for thread, run in self._last_runs().items():
            # One that has raised, or was broken off, is as much half done as one that has paused.
            if run.paused or (run.is_graph and not run.returned and (pauses or run.thread)):
                waiting.add(thread)
            elif run.returned and (run.is_graph or run.resumes):
                waiting.discard(thread)
        if self._around is not None and (own := self._thread_of(self._around.run)):
            waiting = waiting | {own} if pauses else waiting - {own}
        return waiting

    def _not_repeated(self) -> list[Part]:
        """Without the middleware, the scope also has the changes of tasks that will start over."""
        repeated = {task for run in self._last_runs().values() for task in run.paused_tasks}
        return self._parts([call for call in self._scope.calls if call.task not in repeated])

    def _parts(self, calls: Sequence[Call]) -> list[Part]:
        is_due = self._scope.state is ScopeState.OPEN and has_changes(calls)
        work = functools.partial(replay, calls)
        return [Part(self._handle, None, work, self._handle.terms())] if is_due else []

    async def _meet(self, run: Run) -> None:
        """Take up what the run's thread has left unfinished, or refuse to go on with it."""
        if (thread := self._thread_of(run)) is None or thread in self._records:
            return
        async with self._lock:
            if thread in self._records or (store := await self._handle.store())._read_only:
                return
            timeout, found = self._terms.wait_timeout, None
            if run.resumed_at is not None and thread.task is None:
                pause = _threads.pause_at(run.origin or run.resumed_at)
                if found := await _threads.recall(store, pause, timeout):
                    self._pauses.add(pause)
                    self._records[pause] = found
                    # The first place is kept up to date, unless another agent has taken it.
                    first = await _threads.recall(store, thread, timeout)
                    found = None if first and first.draft == found.draft else found
            if found := found or await _threads.unfinished(store, thread, run, timeout):
                await self._take_up(thread, found)
            self._records[thread] = found

    async def _take_up(self, thread: Thread, found: Unfinished) -> None:
        draft = await _threads.draft_of(await self._handle.store(), thread, found)
        if self.draft is None:
            await self._move_to(draft)
        elif _threads.identity(self.draft) != found.draft:
            raise InvalidInputError(
                f"the turn of thread {thread.id!r} waits in the draft {draft.name!r}, and this "
                f"block is in {self.draft.name!r}; resume the thread in a block of its own"
            )
        self._stays |= found.stays
        self._waiting |= found.waiting

    async def _move_to(self, draft: Draft) -> None:
        """From now on each change goes there at once."""
        async with self._scope.lock:
            await self._fill(draft, self._parts(self._scope.calls))
            if self._scope.state is ScopeState.OPEN:
                self._scope.calls = []
                self._scope.end(ScopeState.KEPT)

    async def _keep(self, parts: Sequence[Part]) -> None:
        if (draft := self.draft) is not None:
            await self._fill(draft, parts)
        elif parts:
            draft = await self._new_draft(min((thread.id for thread in self._waiting), default=""))
            try:
                await self._fill(draft, parts)
            except SagaError:
                with contextlib.suppress(SagaError):
                    await draft.drop(wait_timeout=self._terms.wait_timeout)
                raise
        else:
            await self._save(dict.fromkeys(t for t, record in self._records.items() if record))

    async def _fill(self, draft: Draft, parts: Sequence[Part]) -> None:
        """The changes and the records that lead to them commit together."""
        store = await self._handle.store()
        threads = {thread for thread, record in self._records.items() if record} | self._waiting
        records: dict[Thread, Unfinished | None] = dict.fromkeys(self._pauses & threads)
        for thread in threads - self._pauses:
            records[thread] = self._record(thread, self._records.get(thread) or Unfinished(), draft)
        for thread, run in self._last_runs().items():
            if run.paused_at is not None and thread in records:
                self._pauses.add(pause := _threads.pause_at(run.paused_at))
                records[pause] = records[thread]
        if parts:
            parts = [replace(part, terms=self._handle.terms(), target=draft) for part in parts]
            await land(parts, also=lambda tx: _threads.stage(tx, store, records))
            self._records |= records
        else:
            await self._save(records)
        self.draft = draft

    async def _commit(self, draft: Draft) -> None:
        terms = self._terms
        commit = await draft.commit(
            label=terms.label,
            undoable=terms.undoable,
            wait_timeout=terms.wait_timeout,
            on_event=terms.on_event,
        )
        self.draft, terms.result = None, commit if commit.changes else None

    async def _new_draft(self, thread: str) -> Draft:
        """It has the thread's id for a name, unless another draft has that."""
        store, stem = await self._home(), thread.encode(errors="replace").decode()[:1000].strip()

        async def create(tx: Transaction, name: str) -> Draft | None:
            folder = await heads.create(tx._private(), store._backend, name, tx.id)
            return store._draft(folder) if folder.token == tx.id else None

        for number in itertools.count(1):
            name = (stem or "turn") + (f"-{number}" if number > 1 else "")
            work = functools.partial(create, name=name)
            if draft := await store.run(work, wait_timeout=self._terms.wait_timeout):
                break
        assert draft is not None
        return draft

    def _record(
        self, thread: Thread, earlier: Unfinished, draft: Draft | None = None
    ) -> Unfinished:
        draft = draft or self.draft
        return with_fields(
            earlier,
            until=self._latest.get(thread, earlier.until),
            draft=draft and _threads.identity(draft),
            stays=self._stays,
            waiting=frozenset(self._waiting),
        )

    async def _save(self, records: dict[Thread, Unfinished | None]) -> None:
        if changed := {
            t: record for t, record in records.items() if record != self._records.get(t)
        }:
            await _threads.save(await self._handle.store(), changed, self._terms.wait_timeout)
            self._records |= changed

    async def _home(self) -> Store:
        if not isinstance(store := await self._handle.store(), Store):
            raise UnsupportedError(
                "this backend's target is a draft, which has no drafts of its own"
            )
        return store
