"""An append to an archive, which on a quiet local store does without the event loop.

The way through the loop takes four thread hops, which are a quarter of its time.
"""

from __future__ import annotations

import functools
import itertools
import json
import operator
from collections.abc import Callable
from dataclasses import replace

from saga_overlay._api.base_store import BaseStore
from saga_overlay._api.transaction import Transaction
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._commit.coordinator import Coordinator
from saga_overlay._model.errors import ConflictError, InvalidInputError, SagaError
from saga_overlay._model.paths import is_valid
from saga_overlay._private import keys
from saga_overlay._runtime.interrupts import Shield, as_saga_error
from saga_overlay.backend import MISSING
from saga_overlay.deepagents import _git
from saga_overlay.deepagents._handle import StoreHandle
from saga_overlay.deepagents._keys import key_of


class Append:
    """It is made at once, whatever scope the caller is in.

    A section has a key, by its first message, which records the marks of all its messages. So one
    that begins as an earlier one did, as after a failed call of the model, gets only what is new.
    """

    def __init__(
        self, handle: StoreHandle, path: str, section: Callable[[int], bytes], marks: list[str]
    ) -> None:
        """``section`` leaves out so many messages. Without ids they have no ``marks``, or key."""
        self._handle, self._path, self._section, self._marks = handle, path, section, marks
        self._data = section(0)
        self._coordinator: Coordinator | None = None
        self._error: SagaError | None = None
        self._stopped = False

    def attempt(self) -> bool:
        """Try in this thread. Unless that commits it, :meth:`run` must follow."""
        store = self._handle.quiet_store()
        if store is None or not (is_valid(self._path) and _git.is_hidden(self._handle, self._path)):
            return False
        coordinator = Coordinator(store._context, wait_timeout=0, on_event=None)
        coordinator.lead.changes.staged.append(self._path, self._data)
        if self._marks:
            coordinator.lead.private.reads.saw(self._entry(store, 0), MISSING)
            self._stage_key(store, coordinator.lead.private, 0)
        if not self._handle.lent.acquire(blocking=False):
            return False
        self._coordinator = coordinator
        try:
            if self._stopped or not coordinator.commit_if_free():
                return False
        except Exception as error:
            self._error = as_saga_error(error)
            return False
        self._handle.lent.release()
        return True

    def stop(self) -> None:
        self._stopped = True
        if self._coordinator is not None:
            self._coordinator.monitor.stop()

    async def run(self) -> None:
        error, terms = self._error, replace(self._handle.terms(), undoable=False)
        if self._coordinator is not None:
            try:
                await self._coordinator.resolve(error, Shield())
            finally:
                self._handle.lent.release()
            if self._coordinator.result is not None:
                return
        # This way follows no link, and the other says what is wrong if it is more than that.
        if error is not None and not isinstance(error, InvalidInputError):
            if not (isinstance(error, ConflictError) and error.retryable):
                raise error
            terms.retries = max(terms.retries - 1, 0)
        await _git.hide(self._handle, self._path)
        store = await self._handle.store()
        await self._handle.run(store, functools.partial(self._append, store), terms)

    async def _append(self, store: BaseStore, tx: Transaction) -> None:
        marks, done = self._marks, 0
        while done < len(marks):
            name, key = self._entry(store, done), self._key(done)
            if (found := await keys.recall(tx._private(), store._backend, name, key)) is None:
                self._stage_key(store, tx._private(), done)
                break
            same = map(operator.eq, json.loads(found), marks[done:])
            done += max(sum(itertools.takewhile(bool, same)), 1)
        if not marks or done < len(marks):
            await tx.append(self._path, self._section(done) if done else self._data)

    def _key(self, start: int) -> str:
        return key_of("section", self._path, self._marks[start])

    def _entry(self, store: BaseStore, start: int) -> str:
        return keys.entry_of(self._key(start), store._context.folder)

    def _stage_key(self, store: BaseStore, private: ChangeSet, start: int) -> None:
        result = json.dumps(self._marks[start:])
        keys.stage(private, self._entry(store, start), self._key(start), result, {})
