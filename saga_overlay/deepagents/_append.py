"""An append to an archive, which on a quiet local store does without the event loop.

The way through the loop takes four thread hops, which are a quarter of its time.
"""

from __future__ import annotations

from dataclasses import replace

from saga_overlay._commit.coordinator import Coordinator
from saga_overlay._model.errors import ConflictError, InvalidInputError, SagaError
from saga_overlay._model.paths import is_valid
from saga_overlay._runtime.interrupts import Shield, as_saga_error
from saga_overlay.deepagents._handle import StoreHandle


class Append:
    """It is made at once, whatever scope the caller is in."""

    def __init__(self, handle: StoreHandle, path: str, data: bytes) -> None:
        self._handle, self._path, self._data = handle, path, data
        self._coordinator: Coordinator | None = None
        self._error: SagaError | None = None
        self._stopped = False

    def attempt(self) -> bool:
        """Try in this thread. Unless that commits it, :meth:`run` must follow."""
        if (store := self._handle.quiet_store()) is None or not is_valid(self._path):
            return False
        coordinator = Coordinator(store._context, wait_timeout=0, on_event=None)
        coordinator.lead.changes.staged.append(self._path, self._data)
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
            if not (isinstance(error, ConflictError) and error.retryable and terms.retries):
                raise error
            terms.retries -= 1
        await self._handle.run(lambda tx: tx.append(self._path, self._data), terms)
