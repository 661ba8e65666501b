"""Where a filesystem's calls go: into one transaction, or to a store with a transaction each.

Everything here blocks, and any thread may call it.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Final, TypeAlias, TypeVar

from saga_overlay._api.base_store import WAIT
from saga_overlay._api.gate import savepoints
from saga_overlay._api.overlay_files import OverlayFiles
from saga_overlay._api.retries import Retries
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import CHUNK, Sink, chunks
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    NotFoundError,
    TransactionClosedError,
)
from saga_overlay._private import heads
from saga_overlay._runtime.bridge import Bridge
from saga_overlay._runtime.interrupts import as_saga_error
from saga_overlay.backend import Backend, temporary_file
from saga_overlay.fsspec._edits import Edits
from saga_overlay.fsspec._files import Content
from saga_overlay.fsspec._looks import Looks
from saga_overlay.fsspec._opening import Opened, bridge

_T = TypeVar("_T")
Scope: TypeAlias = "InTransaction | OnStore"

_RETRIES: Final = 10


class InTransaction:
    def __init__(self, bridge: Bridge, files: OverlayFiles) -> None:
        self._bridge, self._files = bridge, files
        self.backend = files._branch.backend
        #: A library's threads have no context, so they get the savepoints that this was made in.
        self._savepoints = tuple(point for point in savepoints.get() if point.gate is files._gate)

    def look(self, work: Callable[[Looks], Awaitable[_T]]) -> _T:
        async def look() -> _T:
            async with self._files._gate:
                return await work(Looks(self._files._changes, self.backend, validated=True))

        return self._call(look)

    def edit(self, work: Callable[[Edits], Awaitable[_T]]) -> _T:
        return self._call(lambda: work(Edits(self._files)))

    def together(self, work: Callable[[InTransaction], _T]) -> _T:
        return work(self)

    def content(self, path: str, mode: str) -> Content:
        async def begin() -> Content:
            async with self._files._gate:
                return _Staging(self, self._files, path, mode)

        return self._call(begin)

    @contextlib.contextmanager
    def block(self) -> Iterator[InTransaction]:
        with self._bridge.enter(self._files._gate.savepoint()):
            yield InTransaction(self._bridge, self._files)

    def _call(self, work: Callable[[], Awaitable[_T]]) -> _T:
        async def call() -> _T:
            token = savepoints.set((*self._savepoints, *savepoints.get()))
            try:
                return await work()
            finally:
                savepoints.reset(token)

        return self._bridge.block_on(call)


class _Staging:
    """Content on its way into a transaction, which refuses to commit until it is released."""

    def __init__(self, scope: InTransaction, files: OverlayFiles, path: str, mode: str) -> None:
        self._scope, self._gate, self._path, self._mode = scope, files._gate, path, mode
        self._sink = Sink(files._spooler, path)
        self._gate._writers.append(path)

    def write(self, data: bytes) -> None:
        self._gate.check()
        if self._sink.add(data):
            _explained(self._sink.drain)

    def finish(self) -> None:
        self._gate.check()
        data = self._sink.in_memory()
        part = _explained(self._sink.store) if data is None else data
        self._scope.edit(lambda edits: edits.stage(self._path, part, self._mode))

    def release(self, *, lost: bool) -> None:
        self._sink.discard()
        if not lost:
            self._gate._writers.remove(self._path)


class OnStore:
    """A store or a draft. Its work is done on an event loop of our own, so any caller may block."""

    def __init__(self, opened: Opened, wait_timeout: float) -> None:
        self.opened, self.wait_timeout = opened, wait_timeout

    @property
    def backend(self) -> Backend:
        return self.opened.store()._backend

    def look(self, work: Callable[[Looks], Awaitable[_T]]) -> _T:
        with _not_a_missing_file():
            store = self.opened.store()

        async def look() -> _T:
            store._check()
            base, context = store._committed_base(self.wait_timeout), store._context
            changes = ChangeSet(base, follows=context.follow_links)
            try:
                return await work(Looks(changes, store._backend, validated=False))
            finally:
                # Only now is it known that the draft has lasted throughout the look.
                if context.folder is not None:
                    with _not_a_missing_file():
                        await heads.require(store._backend, context.folder, WAIT)

        return bridge().block_on(look)

    def edit(self, work: Callable[[Edits], Awaitable[_T]]) -> _T:
        return self.together(lambda scope: scope.edit(work))

    def together(self, work: Callable[[InTransaction], _T]) -> _T:
        """One transaction, as in ``store.run``. A wait that has timed out is not tried again."""
        attempts = Retries(_RETRIES)
        while True:
            began = time.monotonic()
            try:
                with self._transaction(attempts) as scope:
                    return work(scope)
            except ConflictError as error:
                waited = time.monotonic() - began
                if error.reason is ConflictReason.BUSY and waited >= self.wait_timeout:
                    raise
                time.sleep(attempts.pause_after(error))

    def content(self, path: str, mode: str) -> Content:
        self.opened.store()._check("write a file")
        return _Spooling(self, path, mode)

    def block(self) -> AbstractContextManager[InTransaction]:
        return self._transaction(None)

    @contextlib.contextmanager
    def _transaction(self, attempts: Retries | None) -> Iterator[InTransaction]:
        block = self.opened.store()._transaction(attempts, wait_timeout=self.wait_timeout)
        with bridge().enter(block) as tx:
            yield InTransaction(bridge(), tx)
            self.opened.store()  # Whoever lent the store may have closed it.


class _Spooling:
    """Content that waits for a transaction of its own, which may take several attempts."""

    def __init__(self, scope: OnStore, path: str, mode: str) -> None:
        self._scope, self._path, self._mode = scope, path, mode
        self._file = temporary_file(8 * CHUNK)

    def write(self, data: bytes) -> None:
        self._file.write(data)

    def finish(self) -> None:
        def stage(scope: InTransaction) -> None:
            self._file.seek(0)
            content = scope.content(self._path, self._mode)
            try:
                for chunk in chunks(self._file):
                    content.write(chunk)
                content.finish()
            finally:
                content.release(lost=False)

        self._scope.together(stage)

    def release(self, *, lost: bool) -> None:
        self._file.close()


def _explained(work: Callable[[], _T]) -> _T:
    try:
        return work()
    except Exception as error:
        raise as_saga_error(error)  # noqa: B904 - it has its cause already


@contextlib.contextmanager
def _not_a_missing_file() -> Iterator[None]:
    """A library would take a draft that has ended for a missing file, and zarr would read zeros."""
    try:
        yield
    except NotFoundError as error:
        raise TransactionClosedError(str(error)) from error
