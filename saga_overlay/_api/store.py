"""A store: a root in some storage, and the transactions on it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import (
    AsyncIterator,
    Callable,
    Iterable,
    Sequence,
)
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Any, Final, TypeAlias, TypeVar, final, get_args

from saga_overlay._api import undoing
from saga_overlay._api.base_store import WAIT, BaseStore
from saga_overlay._api.checks import (
    check_age,
    check_count,
    check_id,
    check_name,
    check_on_event,
    check_transaction_options,
)
from saga_overlay._api.draft import Draft
from saga_overlay._api.targets import Target
from saga_overlay._api.transaction import Transaction, is_same
from saga_overlay._changes.deltas import Delta
from saga_overlay._changes.git_diff import diff_text
from saga_overlay._commit.coordinator import Coordinator
from saga_overlay._history.browsing import deltas_of, read_before
from saga_overlay._history.history import History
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
    GcReport,
    OnEvent,
    Pending,
    RecoveryReport,
    Resolve,
)
from saga_overlay._model.steps import Step
from saga_overlay._private import heads, keys
from saga_overlay._private.folder import Folder
from saga_overlay._private.records import Records
from saga_overlay._runtime.blocks import block
from saga_overlay._runtime.interrupts import io, io_regardless, look
from saga_overlay._runtime.monitor import Monitor
from saga_overlay._working_copy import scratch
from saga_overlay.backend import Kind, Tick

_T = TypeVar("_T")
_KEYS_AT_ONCE: Final = 10_000
_Drafts: TypeAlias = list[Draft]
_Commits: TypeAlias = list[Commit]
_Pendings: TypeAlias = list[Pending]


@final
class Store(BaseStore):
    """Safe to share between the tasks of one event loop. Get one from ``open_store()``."""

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
        self._context.recoverer.registry.register(step, deps, self._loop)

    def resume(
        self, id: str, *, wait_timeout: float = 60.0, on_event: OnEvent = None
    ) -> AbstractAsyncContextManager[Transaction]:
        """Take up a detached transaction. The block commits it, unless it detaches it again.

        If it has ended, ``TransactionClosedError.outcome`` says how.
        """
        return self._resume(id, wait_timeout, on_event)

    async def read(self, path: PathArg, *, before: str | None = None) -> bytes:
        """A file's content, outside any transaction. Or what it was ``before`` a commit.

        If the file has changed outside the history so that this is not known, that is a conflict.
        """
        if before is None:
            return await super().read(path)
        id, name = check_id(before), await self._locate(check_path(path), Kind.FILE)
        return await self._browse(lambda tick: read_before(self._backend, name, id, tick))

    async def draft(self, name: str, *, create: bool = True) -> Draft:
        """Open the draft of this name, or make it. Any process may."""
        name, backend = check_name(name, "draft's name"), self._backend
        self._check_store()
        if (folder := await heads.find(backend, name, WAIT)) is None:
            if not create:
                raise NotFoundError(f"{self.location!r} has no draft {name!r}; check the name")
            self._check("make a draft")
            folder = await self.run(lambda tx: heads.create(tx._private(), backend, name, tx.id))
        return self._draft(folder)

    async def drafts(self) -> _Drafts:
        """Oldest first."""
        self._check_store()
        return list(map(self._draft, await heads.find_all(self._backend, WAIT)))

    async def history(self, prefix: PathArg = "", *, limit: int | None = None) -> _Commits:
        """The undoable transactions that changed something below a directory, newest first."""
        name = check_prefix(prefix)
        self._check_store()
        check_count(limit, "limit")
        return await look(
            lambda: History(self._backend).commits(name, limit), at=self._backend.location
        )

    async def diff(self, id: str) -> str:
        """What a transaction in the history did, as a diff that ``git apply`` takes."""
        return await self._diff(id, diff_text)

    async def undo(
        self,
        id: str,
        *,
        stores: Iterable[Target] = (),
        alone: bool = False,
        force: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> Commit:
        """Change back what a transaction in the history did, unless its files have changed since.

        The undo is an undoable transaction of its own. ``stores`` are the others that it changed.
        With ``alone``, those that are not named keep the change. ``force`` goes past later edits,
        and undoing the undo brings them back.
        """
        self._check_store("undo")
        id = check_id(id)
        async with self._others(stores, "undo") as others:
            return await undoing.undo(
                [self, *others],
                id,
                alone=alone,
                force=force,
                wait_timeout=wait_timeout,
                on_event=on_event,
            )

    async def rewind(
        self,
        id: str,
        *,
        alone: bool = False,
        force: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> Commit:
        """Undo a transaction and every later one in the history, as one undoable transaction.

        A change to their files that the history does not have is a conflict, unless ``force``. A
        transaction that changed other stores too is refused, unless those may stay ``alone``.
        """
        self._check_store("rewind")
        return await undoing.rewind(
            self,
            check_id(id),
            alone=alone,
            force=force,
            wait_timeout=wait_timeout,
            on_event=on_event,
        )

    async def gc(
        self,
        *,
        older_than: float | timedelta | None = None,
        keep_last: int | None = None,
        keys_older_than: float | timedelta | None = None,
    ) -> GcReport:
        """Delete litter, and the history that no given limit protects.

        With neither limit all history stays. Kept versions go only with ``older_than``, and the
        keys of ``run`` only with ``keys_older_than``. No draft is touched, and nothing of a
        pending transaction.
        """
        self._check_store("collect garbage")
        check_count(keep_last, "keep_last")
        age, key_age = (
            check_age(older_than, "older_than"),
            check_age(keys_older_than, "keys_older_than"),
        )
        await io(scratch.sweep)
        backend = self._backend
        report = await io(lambda: History(backend).collect(age, keep_last), at=backend.location)
        ended = [] if age is None else await heads.sweep(backend, age, WAIT)
        forgotten = [] if key_age is None else await self._forget_keys(key_age)
        return dataclasses.replace(
            report, leftovers=(*report.leftovers, *ended), keys=tuple(forgotten)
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

    async def _diff(self, id: str, show: Callable[[Sequence[Delta], Tick], _T]) -> _T:
        id = check_id(id)
        return await self._browse(lambda tick: show(deltas_of(self._backend, id, tick), tick))

    async def _browse(self, work: Callable[[Tick], _T]) -> _T:
        self._check_store()
        monitor = Monitor("")
        return await look(lambda: work(monitor.tick), on_interrupt=monitor.stop, at=self.location)

    async def _forget_keys(self, age: float) -> Sequence[str]:
        backend, forgotten = self._backend, list[str]()
        names = await look(lambda: keys.names(backend), at=self.location)

        async def forget(tx: Transaction) -> Sequence[str]:
            return await keys.stage_forgetting(tx._private(), backend, names[-_KEYS_AT_ONCE:], age)

        while names:
            forgotten += await self.run(forget)
            del names[-_KEYS_AT_ONCE:]
        return sorted(forgotten)

    def _draft(self, folder: Folder) -> Draft:
        return self._derived(
            Draft, dataclasses.replace(self._context, draft=Records(self._backend, folder))
        )

    def _check_store(self, writing: str | None = None) -> None:
        self._check(writing)
        if self._context.draft is not None:
            raise UnsupportedError("a draft has no history and no drafts of its own; ask its store")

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

    @block
    async def _resume(
        self, id: str, wait_timeout: float, on_event: OnEvent
    ) -> AsyncIterator[Transaction]:
        self._check_store("resume a transaction")
        check_transaction_options(None, wait_timeout, on_event)
        coordinator = Coordinator(self._context, wait_timeout, on_event, check_id(id))
        async with self._block(coordinator, coordinator.resume) as tx:
            yield tx

    @block
    async def _others(
        self, stores: Iterable[Target], doing: str
    ) -> AsyncIterator[Sequence[BaseStore]]:
        """Open them for a while, and leave out this store and repeats."""
        if isinstance(stores, str | bytes | os.PathLike) or not isinstance(stores, Iterable):
            raise InvalidInputError("stores must be a list of stores or targets")
        async with contextlib.AsyncExitStack() as stack:
            found: list[BaseStore] = [self]
            for target in stores:
                store = await stack.enter_async_context(self._opener(target, create=False))
                store._check(doing)
                if store._context.draft is not None:
                    raise InvalidInputError(f"cannot {doing} in a draft; name its store")
                if not any(is_same(store._backend, other._backend) for other in found):
                    found.append(store)
            yield found[1:]
