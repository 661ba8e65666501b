"""A store: a root in some storage, and the transactions on it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar, final, get_args

import anyio

from saga_overlay._api.checks import (
    check_count,
    check_id,
    check_on_event,
    check_transaction_options,
)
from saga_overlay._api.files import file_info, file_names
from saga_overlay._api.retries import Retries
from saga_overlay._api.targets import OpenTarget, StoreOptions, Target
from saga_overlay._api.transaction import Transaction, is_same
from saga_overlay._changes.base import Base
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.refusals import refuse_if_behind_link, require_file
from saga_overlay._commit.coordinator import Coordinator
from saga_overlay._commit.store_context import StoreContext
from saga_overlay._history.history import History
from saga_overlay._history.snapshot import snapshot
from saga_overlay._history.undo import check_undoable, find_entry, footprint_of, stage_undo
from saga_overlay._model.errors import (
    InvalidInputError,
    NotFoundError,
    TransactionClosedError,
    UnsupportedError,
)
from saga_overlay._model.paths import PathArg, check_path, check_prefix
from saga_overlay._model.results import (
    Capabilities,
    Commit,
    FileInfo,
    GcReport,
    OnEvent,
    Pending,
    RecoveryReport,
    Resolve,
)
from saga_overlay._model.steps import Step
from saga_overlay._protocol.claims import Footprint
from saga_overlay._protocol.lifecycle import State
from saga_overlay._runtime.blocks import block
from saga_overlay._runtime.finalizer import Finalizer
from saga_overlay._runtime.interrupts import io, io_regardless, is_dropped, look
from saga_overlay._runtime.monitor import Monitor
from saga_overlay._working_copy import scratch
from saga_overlay.backend import Backend, Kind

_T = TypeVar("_T")
_Paths: TypeAlias = list[str]
_Commits: TypeAlias = list[Commit]
_Pendings: TypeAlias = list[Pending]


@final
class Store(OpenTarget):
    """Safe to share between the tasks of one event loop. Get one from ``open_store()``."""

    def __init__(
        self,
        context: StoreContext,
        *,
        read_only: bool,
        owns_backend: bool,
        opener: Callable[..., AbstractAsyncContextManager[Store]],
        parent: Store | None = None,
    ) -> None:
        self._opener = opener
        self._context = context
        self._backend = context.recoverer.backend
        self._read_only = read_only
        self._owns_backend = owns_backend
        self._open: set[Transaction] = set()
        self._closed = False
        self._pid = os.getpid()
        #: This store and those it was opened from. Closing any of them ends its transactions.
        self._lineage: list[Store] = [self, *(parent._lineage if parent else ())]

    def __repr__(self) -> str:
        return f"<Store {self.location!r}>"

    @property
    def location(self) -> str:
        """The path or URL of the root."""
        return self._backend.location

    @property
    def capabilities(self) -> Capabilities:
        """What a probe found that the storage can do."""
        return self._backend.capabilities

    def register(self, step: Step, *, deps: Any = None) -> None:
        """Make a step known. Its callbacks get ``deps``, which is never journaled."""
        self._context.recoverer.registry.register(step, deps)

    def transaction(
        self,
        *,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> AbstractAsyncContextManager[Transaction]:
        """A block that commits if it ends normally, and rolls back if it does not."""
        return self._transaction(
            None, label=label, undoable=undoable, wait_timeout=wait_timeout, on_event=on_event
        )

    def resume(
        self, id: str, *, wait_timeout: float = 60.0, on_event: OnEvent = None
    ) -> AbstractAsyncContextManager[Transaction]:
        """Take up a detached transaction. The block commits it, unless it detaches it again.

        If it has ended, ``TransactionClosedError.outcome`` says how.
        """
        return self._resume(id, wait_timeout, on_event)

    async def run(
        self,
        fn: Callable[[Transaction], Awaitable[_T]],
        /,
        *,
        retries: int = 10,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> _T:
        """Return ``await fn(tx)``, running it again after a retryable conflict."""
        attempts = Retries(retries)
        while True:
            try:
                async with self._transaction(
                    attempts,
                    label=label,
                    undoable=undoable,
                    wait_timeout=wait_timeout,
                    on_event=on_event,
                ) as tx:
                    if not inspect.isawaitable(work := fn(tx)):
                        raise InvalidInputError(
                            "run() takes an async function; for a plain one, use saga_overlay.sync"
                        )
                    return await work
            except Exception as error:
                pause = attempts.pause_after(error)
            await anyio.sleep(pause)

    async def read(self, path: PathArg) -> bytes:
        """A file's content, outside any transaction."""
        name = await self._locate(check_path(path), Kind.FILE)

        def read() -> bytes:
            file = self._backend.open(name)
            if isinstance(file, Kind):
                require_file(name, file)
                raise AssertionError(f"the backend would not open the file {name!r}")
            with file:
                return file.read()

        return await look(read, at=self._backend.location)

    async def stat(self, path: PathArg) -> FileInfo:
        """A file's size and SHA-256, outside any transaction."""
        name, backend = await self._locate(check_path(path), Kind.FILE), self._backend
        found = await look(lambda: backend.inspect([name], digest=True), at=backend.location)
        refuse_if_behind_link(found[name])
        return file_info(name, found[name])

    async def list(self, prefix: PathArg = "", *, links: bool = False) -> _Paths:
        """The regular files below a directory, sorted, and relative to the root.

        With ``links``, the symbolic links too. The listing never goes through one.
        """
        real = await self._locate(given := check_prefix(prefix), Kind.DIRECTORY)
        return await look(
            lambda: file_names(self._backend.scan(real), real, given, links=links),
            at=self._backend.location,
        )

    async def snapshot(
        self, prefix: PathArg = "", *, wait_timeout: float = 60.0
    ) -> Mapping[str, bytes]:
        """The files below a directory in one committed state, never a mix. It only reads."""
        name, context = check_prefix(prefix), self._context
        self._check()
        check_transaction_options(None, wait_timeout, None)
        follows = context.follow_links
        return await snapshot(self._backend, name, wait_timeout, context.snapshots, follows=follows)

    async def history(self, prefix: PathArg = "", *, limit: int | None = None) -> _Commits:
        """The undoable transactions that changed something below a directory, newest first."""
        name = check_prefix(prefix)
        self._check()
        check_count(limit, "limit")
        return await look(
            lambda: History(self._backend).commits(name, limit), at=self._backend.location
        )

    async def undo(
        self,
        id: str,
        *,
        stores: Iterable[Target] = (),
        alone: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> Commit:
        """Change back what a transaction in the history did, unless its files have changed since.

        The undo is an undoable transaction of its own. ``stores`` are the others that it changed.
        With ``alone``, those that are not named keep the change.
        """
        self._check("undo")
        id = check_id(id)
        async with self._others(stores, "undo") as others:
            everywhere = [store._context.recoverer for store in (self, *others)]
            found = [await find_entry(id, store, everywhere, on_event) for store in everywhere]
            if not (entries := [entry for entry in found if entry is not None]):
                raise NotFoundError(
                    f"no transaction {id!r} is in the history; "
                    "it was not undoable, or gc has removed it"
                )
            check_undoable(id, entries, alone=alone)
            async with self.transaction(
                label=f"undo {id}", undoable=True, wait_timeout=wait_timeout, on_event=on_event
            ) as tx:
                tx._coordinator.transient = entries[0].note.transient
                branches = [tx._branch, *[(await tx.join(other))._branch for other in others]]
                parts = {b: entry for b, entry in zip(branches, found, strict=True) if entry}
                for branch in parts:
                    branch.undoes = id
                wanted = {branch: footprint_of(entry) for branch, entry in parts.items()}
                await tx._coordinator.locks.reserve(wanted, briefly=False)
                for branch, entry in parts.items():
                    await stage_undo(branch.changes, entry)
        assert tx.result is not None
        return tx.result

    async def gc(
        self, *, older_than: float | timedelta | None = None, keep_last: int | None = None
    ) -> GcReport:
        """Delete litter, and the history that no given limit protects.

        With neither limit all history stays. Kept versions go only with ``older_than``. Nothing of
        a pending transaction is touched.
        """
        self._check("collect garbage")
        check_count(keep_last, "keep_last")
        age = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        if age is not None and not (type(age) in (int, float) and age >= 0):
            raise InvalidInputError(
                f"older_than must be seconds or a timedelta, 0 or more, not {older_than!r}"
            )
        await io(scratch.sweep)
        return await io(
            lambda: History(self._backend).collect(age, keep_last), at=self._backend.location
        )

    async def pending(self) -> _Pendings:
        """The transactions that have not finished, oldest first. Changes nothing.

        On an object store it can take a lease to learn that an owner is dead.
        """
        self._check()
        return await self._context.recoverer.pending()

    async def recover(
        self,
        id: str | None = None,
        *,
        resolve: Resolve | None = None,
        stores: Iterable[Target] = (),
        on_event: OnEvent = None,
    ) -> RecoveryReport:
        """Settle the transactions whose owner is gone, or the one named, here and in ``stores``.

        ``resolve`` says whose version stays where someone else changed a file; the other is kept.
        Raises ``RecoveryRequiredError``, with the report, if any is left.
        """
        self._check("recover")
        check_on_event(on_event)
        if resolve not in (None, *get_args(Resolve)):
            raise InvalidInputError(f"resolve must be 'keep-current' or 'restore', not {resolve!r}")
        await io(scratch.sweep)
        async with self._others(stores, "recover") as others:
            recoverers = [other._context.recoverer for other in others]
            return await self._context.recoverer.recover(id, resolve, on_event, recoverers)

    async def aclose(self) -> None:
        """Roll back the transactions that are still open, and let go of the storage."""
        self._leave_the_parents_work()
        for tx in self._open:
            tx._refuse_in_step("close the store")
        self._closed = True
        if len(self._lineage) == 1:
            self._context.snapshots.clear()
        async with contextlib.AsyncExitStack() as stack:
            if self._owns_backend:
                stack.push_async_callback(io_regardless, self._backend.close)
            for tx in self._open:
                stack.push_async_callback(tx._roll_back, self._closing())

    async def _locate(self, path: str, kind: Kind) -> str:
        """For a read outside any transaction."""
        self._check()
        if not self._context.follow_links:
            return path
        changes = ChangeSet(Base(self._backend, Monitor("")), follows=True)
        return await (changes.locate_file if kind is Kind.FILE else changes.locate)(path)

    def _open_backend(self) -> Backend:
        if any(store._closed for store in self._lineage):
            raise TransactionClosedError(f"the store {self.location!r} is closed; open it again")
        return self._backend

    def _abandon(self) -> None:
        """Close it when the event loop is gone. Blocks."""
        self._closed = True
        with contextlib.ExitStack() as stack:
            if self._owns_backend:
                stack.callback(self._backend.close)
            for tx in list(self._open):
                stack.callback(tx._abandon, self._closing())

    def _closing(self) -> TransactionClosedError:
        return TransactionClosedError(f"its store {self.location!r} was closed")

    def _leave_the_parents_work(self) -> None:
        """In a forked child the parent's transactions are like those of any other process."""
        if self._pid != os.getpid():
            self._pid, self._open, self._context = (
                os.getpid(),
                set(),
                self._context.renewed(),
            )

    @block
    async def _transaction(
        self,
        attempts: Retries | None,
        *,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> AsyncIterator[Transaction]:
        self._check("start a transaction")
        check_transaction_options(label, wait_timeout, on_event)
        coordinator = Coordinator(self._context, wait_timeout, on_event)
        coordinator.label, coordinator.undoable = label, undoable
        tx = None
        try:
            async with self._block(coordinator) as tx:
                if attempts is not None and attempts.reservation:
                    await coordinator.locks.reserve(
                        {coordinator.lead: attempts.reservation}, briefly=True
                    )
                yield tx
        except BaseException:
            if attempts is not None and tx is not None:
                published = Footprint(writes=coordinator.lead.log.by_path)
                attempts.footprint = coordinator.lead.changes.footprint() | published
                attempts.committed = tx.result is not None or coordinator.state is State.DETACHED
            raise

    @block
    async def _resume(
        self,
        id: str,
        wait_timeout: float,
        on_event: OnEvent,
        *,
        revocable: bool = False,
        patient: bool = False,
        abort: bool = False,
    ) -> AsyncIterator[Transaction]:
        self._check("resume a transaction")
        check_transaction_options(None, wait_timeout, on_event)
        coordinator = Coordinator(self._context, wait_timeout, on_event, check_id(id))
        start = functools.partial(
            coordinator.resume, revocable=revocable, patient=patient, abort=abort
        )
        async with self._block(coordinator, start) as tx:
            yield tx

    @block
    async def _block(
        self, coordinator: Coordinator, start: Callable[[], Awaitable[None]] | None = None
    ) -> AsyncIterator[Transaction]:
        """Commits if it ends normally. Closing any store of the transaction rolls it back."""
        watchers, reached = list(self._lineage), list[tuple[object, StoreContext]]()

        def known(target: Target, options: StoreOptions) -> StoreContext | None:
            contexts = (context for given, context in reached if given == (target, options))
            return next(contexts, None) if isinstance(target, str) else None

        # Not a closure over tx: in that cycle a large result would wait for the collector.
        async def reach(tx: Transaction, target: Target, options: StoreOptions) -> StoreContext:
            if context := known(target, options):
                return context
            store = await joined.enter_async_context(self._opener(target, **options))
            store._check("join it")
            for watcher in store._lineage:
                watcher._open.add(tx)
                watchers.append(watcher)
            reached.append(((target, options), store._context))
            # Another task may have opened the same URL meanwhile, and the first one counts.
            return known(target, options) or store._context

        tx = Transaction(coordinator, reach)
        async with contextlib.AsyncExitStack() as joined:
            joined.enter_context(_guarding(tx, watchers))
            if start is not None:
                try:
                    await start()
                except BaseException as error:
                    if coordinator.lead.session is not None and not is_dropped():
                        await tx._roll_back(error)
                    raise
            for store in watchers:
                store._open.add(tx)
            try:
                yield tx
                await tx._finish()
            except BaseException as error:
                if not is_dropped():
                    await tx._roll_back(error)
                raise
            finally:
                _forget(tx, watchers)

    @block
    async def _others(self, stores: Iterable[Target], doing: str) -> AsyncIterator[Sequence[Store]]:
        """Open them for a while, and leave out this store and repeats."""
        if isinstance(stores, str | bytes | os.PathLike) or not isinstance(stores, Iterable):
            raise InvalidInputError("stores must be a list of stores or targets")
        async with contextlib.AsyncExitStack() as stack:
            found = [self]
            for target in stores:
                store = await stack.enter_async_context(self._opener(target, create=False))
                store._check(doing)
                if not any(is_same(store._backend, other._backend) for other in found):
                    found.append(store)
            yield found[1:]

    def _twin(self) -> Store:
        """The same storage and steps, for another event loop."""
        self._check()
        context = self._context.renewed()
        return Store(context, read_only=self._read_only, owns_backend=False, opener=self._opener)

    def _check(self, writing: str | None = None) -> None:
        self._leave_the_parents_work()
        self._open_backend()
        if writing and self._read_only:
            raise UnsupportedError(
                f"cannot {writing}: {self.location!r} was opened read-only; open it for writing"
            )


@contextlib.contextmanager
def _guarding(tx: Transaction, watchers: Sequence[Store]) -> Iterator[None]:
    """Roll the transaction back if its block is never left, or is left with no way to wait."""

    def lost() -> TransactionClosedError:
        return TransactionClosedError("its task, its event loop or the interpreter had ended")

    async def end() -> None:
        try:
            await tx._roll_back(lost())
        finally:
            _forget(tx, watchers)

    finalizer = Finalizer(end, lambda: tx._abandon(lost()))
    finalizer.watch(is_busy=lambda: tx._running is not None)
    try:
        yield
    finally:
        if is_dropped():
            finalizer.rescue()
        else:
            finalizer.release()


def _forget(tx: Transaction, watchers: Sequence[Store]) -> None:
    for store in watchers if tx._coordinator.has_ended else ():
        store._open.discard(tx)
