"""What a store and a draft have alike: files to read, and transactions on them."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Final, Self, TypeAlias, TypeVar, cast

import anyio

from saga_overlay._api.checks import check_transaction_options
from saga_overlay._api.files import file_info, file_names
from saga_overlay._api.once import Once
from saga_overlay._api.retries import Retries
from saga_overlay._api.targets import OpenTarget, StoreOptions, Target
from saga_overlay._api.transaction import Transaction
from saga_overlay._changes.base import Base
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.refusals import refuse_if_behind_link, require_file
from saga_overlay._commit.coordinator import Coordinator, new_id
from saga_overlay._commit.store_context import StoreContext
from saga_overlay._history.committed_files import CommittedBase
from saga_overlay._history.snapshot import snapshot
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    SagaError,
    TransactionClosedError,
    UnsupportedError,
)
from saga_overlay._model.paths import PathArg, check_path, check_prefix
from saga_overlay._model.results import FileInfo, OnEvent
from saga_overlay._private import heads, keys, reviewing
from saga_overlay._private.folder import Folder
from saga_overlay._private.view import DraftView
from saga_overlay._protocol.claims import Footprint
from saga_overlay._protocol.lifecycle import State
from saga_overlay._recovery.recovering_base import RecoveringBase
from saga_overlay._runtime.blocks import block
from saga_overlay._runtime.finalizer import Finalizer
from saga_overlay._runtime.interrupts import is_dropped, look
from saga_overlay._runtime.monitor import Monitor
from saga_overlay._runtime.relay import running_loop
from saga_overlay.backend import Backend, Kind, Readable

_T = TypeVar("_T")
_Paths: TypeAlias = list[str]
#: Seconds for which a call without a ``wait_timeout`` waits for a still moment.
WAIT: Final = 60.0
_S = TypeVar("_S", bound="BaseStore")


class BaseStore(OpenTarget):
    """The calls of a store and of a draft."""

    def __init__(
        self,
        context: StoreContext,
        *,
        read_only: bool,
        owns_backend: bool = False,
        opener: Callable[..., AbstractAsyncContextManager[BaseStore]],
        parent: BaseStore | None = None,
    ) -> None:
        self._opener = opener
        self._context = context
        self._backend = context.recoverer.backend
        #: The store's own, or a draft's.
        self._files: Readable = self._backend if context.draft is None else DraftView(context.draft)
        self._read_only = read_only
        self._owns_backend = owns_backend
        self._open: set[Transaction] = set()
        #: What the storage was opened with, so that a filesystem can open it in another process.
        self._origin: tuple[Target, StoreOptions] | None = parent._origin if parent else None
        self._closed = False
        self._pid = os.getpid()
        self._loop = running_loop()
        #: This store and those it was opened from. Closing any of them ends its transactions.
        self._lineage: list[BaseStore] = [self, *(parent._lineage if parent else ())]

    def transaction(
        self,
        *,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> AbstractAsyncContextManager[Transaction]:
        """An ``async with`` block that commits if it ends normally, and otherwise rolls back.

        Args:
            label: Names the commit in the history.
            undoable: Keep the old versions, and put the commit in the history.
            wait_timeout: The seconds to wait for any one transaction that holds the files, before a
                ``ConflictError``. It does not end the wait in a queue that is moving.
            on_event: A plain function that gets each ``Event``.
        """
        return self._transaction(
            None, label=label, undoable=undoable, wait_timeout=wait_timeout, on_event=on_event
        )

    async def run(
        self,
        fn: Callable[[Transaction], Awaitable[_T]],
        /,
        *,
        key: str | None = None,
        retries: int = 10,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> _T:
        """Return ``await fn(tx)`` from a transaction, and try again after a conflict.

        It takes the options of ``transaction``. A retryable ``ConflictError``, or a group of
        nothing else, is retried with jittered backoff. From the third attempt on, the last
        attempt's files are claimed for up to a second before ``fn`` is called, so that busy rivals
        cannot starve it.

        Args:
            fn: Does the work. It may be called several times.
            key: Makes the run commit exactly once. If a run with this key has committed, ``fn`` is
                not called, and that run's result is returned. So the result must be JSON. The key
                commits in the same instant as the files, even if none has changed. ``commit_with``
                and ``detach`` are refused under a key.
            retries: How often to try again.
        """
        attempts, once = Retries(retries), Once(key)
        try:
            while True:
                try:
                    async with self._transaction(
                        attempts,
                        label=label,
                        undoable=undoable,
                        wait_timeout=wait_timeout,
                        on_event=on_event,
                    ) as tx:
                        if await once.is_done(tx):
                            return cast(_T, once.result)
                        if not inspect.isawaitable(work := fn(tx)):
                            raise InvalidInputError(
                                "run() takes an async function; for a plain one, "
                                "use saga_overlay.sync"
                            )
                        return cast(_T, await once.record(tx, await work))
                except Exception as error:
                    pause = attempts.pause_after(error)
                await anyio.sleep(pause)
        except Exception as error:
            if once.may_have_lost_race(error) and await self._was_done(once, wait_timeout):
                return cast(_T, once.result)
            raise

    async def read(self, path: PathArg) -> bytes:
        """A file's content, outside any transaction."""
        name = await self._locate(check_path(path), Kind.FILE)

        def read() -> bytes:
            file = self._files.open(name)
            if isinstance(file, Kind):
                require_file(name, file)
                raise ConflictError(ConflictReason.DRIFT, [name])
            with file:
                return file.read()

        return await look(read, at=self._backend.location)

    async def stat(self, path: PathArg) -> FileInfo:
        """A file's size and SHA-256, outside any transaction."""
        name, files = await self._locate(check_path(path), Kind.FILE), self._files
        found = await look(lambda: files.inspect([name], digest=True), at=files.location)
        refuse_if_behind_link(found[name])
        return file_info(name, found[name])

    async def list(self, prefix: PathArg = "", *, links: bool = False) -> _Paths:
        """The regular files below a directory, sorted, and relative to the root.

        With ``links``, the symbolic links too. The listing never goes through one.
        """
        real = await self._locate(given := check_prefix(prefix), Kind.DIRECTORY)
        return await look(
            lambda: file_names(self._files.scan(real), real, given, links=links),
            at=self._backend.location,
        )

    async def snapshot(
        self, prefix: PathArg = "", *, wait_timeout: float = 60.0
    ) -> Mapping[str, bytes]:
        """The files below a directory in one committed state, by their path from the root.

        It never shows half a change, nor an uncommitted one: for a transaction that is open or has
        crashed, the backups stand in. It writes nothing, so it works with ``read_only=True``, and
        no writer waits for it. Links are left out. What exceeds 64 MiB is held in ``TMPDIR``. An
        open store remembers its last snapshot of up to four remote directories, and from a bucket
        fetches only what has changed since.

        It waits for a running ``commit_with``. On disk, a user who may not write to the root cannot
        read the journals, and so waits until no transaction is publishing, which after a crash
        means until recovery. Storage without versions, such as SFTP, is compared by content, so
        there a file that is changed and changed back meanwhile can go unnoticed.

        Raises:
            ConflictError: Writers left it no still moment for ``wait_timeout`` seconds. In remote
                storage, deletes elsewhere in the store count too.
            InDoubtError: A ``commit_with`` on these files has died, and needs recovery.
        """
        name, context = check_prefix(prefix), self._context
        self._check()
        check_transaction_options(None, wait_timeout, None)
        if context.draft is not None:
            real = await self._locate(name, Kind.DIRECTORY)
            return await reviewing.snapshot(context.draft, real, name, wait_timeout)
        follows = context.follow_links
        return await snapshot(self._backend, name, wait_timeout, context.snapshots, follows=follows)

    async def _locate(self, path: str, kind: Kind) -> str:
        """For a read outside any transaction."""
        self._check()
        if (folder := self._context.folder) is not None:
            await heads.require(self._backend, folder, WAIT)
        if not self._context.follow_links:
            return path
        changes = ChangeSet(Base(self._files, Monitor("")), follows=True)
        return await (changes.locate_file if kind is Kind.FILE else changes.locate)(path)

    def _committed_base(self, timeout: float, *, strict: bool = False) -> Base:
        """For one short call that only looks, and must show nothing that is not committed."""
        return self._context.files(self._committed_store(timeout, strict=strict))

    def _committed_store(self, timeout: float, *, strict: bool) -> Base:
        base = Base(self._backend, Monitor(id := new_id()))
        # A store that is read-only must not be written in order to recover.
        if not self._read_only:
            base = RecoveringBase(id, self._context.recoverer, base.monitor, timeout)
        return CommittedBase(self._backend, base, timeout, strict=strict)

    async def _recall(self, key: str, timeout: float) -> str | None:
        """The result that a key has been committed with, as JSON text. It only reads."""
        base = self._committed_store(timeout, strict=True)
        name = keys.entry_of(key, self._context.folder)
        return await keys.recall(ChangeSet(base), base.backend, name, key)

    async def _was_done(self, once: Once, wait_timeout: float) -> bool:
        """After a run has failed: whether a rival with its key has committed."""
        with contextlib.suppress(SagaError):
            async with self._transaction(None, wait_timeout=wait_timeout) as tx:
                if not (is_done := await once.is_done(tx)):
                    await tx.rollback()
            return is_done
        return False

    def _derived(self, kind: type[_S], context: StoreContext) -> _S:
        """Another face of this store, which ends with it."""
        return kind(context, read_only=self._read_only, opener=self._opener, parent=self)

    def _open_draft(self) -> Folder | None:
        self._open_backend()
        return self._context.folder

    def _open_backend(self) -> Backend:
        if any(store._closed for store in self._lineage):
            raise TransactionClosedError(
                f"the store {self._backend.location!r} is closed; open it again"
            )
        return self._backend

    def _leave_the_parents_work(self) -> None:
        """In a forked child the parent's transactions are like those of any other process."""
        if self._pid != os.getpid():
            self._pid, self._open, self._context = os.getpid(), set(), self._context.renewed()

    @block
    async def _transaction(
        self,
        attempts: Retries | None,
        *,
        resumes: str | None = None,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> AsyncIterator[Transaction]:
        """Commits if it ends normally. ``resumes`` is the id of a detached one to go on with."""
        self._check("start a transaction")
        check_transaction_options(label, wait_timeout, on_event)
        coordinator = Coordinator(self._context, wait_timeout, on_event, resumes)
        coordinator.label, coordinator.undoable = label, undoable
        stores = _Stores(self)
        tx = Transaction(coordinator, stores.reach)
        finalizer = stores.guard(tx)
        try:
            async with stores.joined:
                if resumes is not None:
                    await _resume(tx)
                try:
                    stores.watch(tx, self)
                    if attempts is not None and attempts.reservation:
                        wanted = {coordinator.lead: attempts.reservation}
                        await coordinator.locks.reserve(wanted, briefly=True)
                    yield tx
                    await tx._finish()
                except BaseException as error:
                    if not is_dropped():
                        await tx._roll_back(error)
                    raise
                finally:
                    stores.forget(tx)
        except BaseException:
            if attempts is not None:
                published = Footprint(writes=coordinator.lead.log.by_path)
                attempts.footprint = coordinator.lead.footprint() | published
            raise
        finally:
            if attempts is not None:
                attempts.committed = tx.result is not None or coordinator.state is State.DETACHED
            if is_dropped():
                finalizer.rescue()
            else:
                finalizer.release()
            await tx._end_commands()

    def _twin(self) -> Self:
        """The same storage and steps, for another event loop."""
        self._check()
        context = self._context.renewed()
        twin = type(self)(context, read_only=self._read_only, opener=self._opener)
        twin._origin = self._origin
        return twin

    def _check(self, writing: str | None = None) -> None:
        self._leave_the_parents_work()
        self._open_backend()
        if writing and self._read_only:
            raise UnsupportedError(
                f"cannot {writing}: {self._backend.location!r} was opened read-only; "
                "open it for writing"
            )


class _Stores:
    """Those that one transaction is open in. Closing any of them rolls it back.

    It keeps no reference to the transaction: in that cycle a large result would wait for the
    collector.
    """

    def __init__(self, first: BaseStore) -> None:
        #: Closes those that were opened for it.
        self.joined = contextlib.AsyncExitStack()
        self._opener = first._opener
        self._watchers: list[BaseStore] = []
        self._reached: list[tuple[object, StoreContext]] = []

    async def reach(self, tx: Transaction, target: Target, options: StoreOptions) -> StoreContext:
        if context := self._known(target, options):
            return context
        store = await self.joined.enter_async_context(self._opener(target, **options))
        store._check("join it")
        self.watch(tx, store)
        self._reached.append(((target, options), store._context))
        # Another task may have opened the same URL meanwhile, and the first one counts.
        return self._known(target, options) or store._context

    def watch(self, tx: Transaction, store: BaseStore) -> None:
        self._watchers += store._lineage
        for watcher in store._lineage:
            watcher._open.add(tx)

    def forget(self, tx: Transaction) -> None:
        for store in self._watchers if tx._coordinator.has_ended else ():
            store._open.discard(tx)

    def guard(self, tx: Transaction) -> Finalizer:
        """Roll the transaction back if its block is never left, or is left with no way to wait."""

        async def end() -> None:
            try:
                await tx._roll_back(_lost())
            finally:
                self.forget(tx)

        finalizer = Finalizer(end, lambda: tx._abandon(_lost()))
        finalizer.watch(is_busy=lambda: tx._running is not None)
        return finalizer

    def _known(self, target: Target, options: StoreOptions) -> StoreContext | None:
        contexts = (context for given, context in self._reached if given == (target, options))
        return next(contexts, None) if isinstance(target, str) else None


async def _resume(tx: Transaction) -> None:
    try:
        await tx._coordinator.resume()
    except BaseException as error:
        if tx._coordinator.lead.session is not None and not is_dropped():
            await tx._roll_back(error)
        raise


def _lost() -> TransactionClosedError:
    return TransactionClosedError("its task, its event loop or the interpreter had ended")
