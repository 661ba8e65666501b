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
)
from saga_overlay._api.draft import Draft
from saga_overlay._api.targets import Target
from saga_overlay._api.transaction import Transaction, is_same
from saga_overlay._changes.deltas import Delta
from saga_overlay._changes.git_diff import diff_text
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
    """A directory or a bucket's prefix, and the transactions on it. Get one from ``open_store``.

    It is safe to share between the tasks of one event loop. Its ``read``, ``stat`` and ``list`` are
    plain reads, which can see a transaction half published. ``snapshot`` cannot.
    """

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
        """Take up a detached transaction, as an ``async with`` block.

        The block commits it, unless it rolls it back or detaches it again. If the block fails or
        its process dies, all of the transaction is rolled back.

        Raises:
            ConflictError: Another process has resumed it. Of those that try at once, one wins.
            TransactionClosedError: It has ended, and the error's ``outcome`` says how.
            NotFoundError: It was never detached here, or ``gc`` has removed its outcome.
            InvalidInputError: A step that its rollback needs is not registered. It stays detached.
        """
        return self._resume(id, wait_timeout, on_event)

    async def read(self, path: PathArg, *, before: str | None = None) -> bytes:
        """A file's content, outside any transaction.

        With ``before``, the id of a commit in the history, it is the content from before that
        commit. If a change that the history lacks may hide the answer, that is a ``ConflictError``.

        A file that no commit up to ``before`` has changed is judged by its time, which must be
        earlier than that commit. A later ``chmod``, or a failed transaction on it, is enough for a
        refusal. Remote storage may tell the time only to the second, and no time shows that a file
        was deleted or that a directory above it was renamed.
        """
        if before is None:
            return await super().read(path)
        id, name = check_id(before), await self._locate(check_path(path), Kind.FILE)
        return await self._browse(lambda tick: read_before(self._backend, name, id, tick))

    async def draft(self, name: str, *, create: bool = True) -> Draft:
        """Open the draft of this name, or make it. Any process may.

        The name is any text of up to 1,024 characters. With ``create=False`` a missing draft raises
        ``NotFoundError``.
        """
        name, backend = check_name(name, "draft's name"), self._backend
        self._check_store()
        if (folder := await heads.find(backend, name, WAIT)) is None:
            if not create:
                raise NotFoundError(f"{self.location!r} has no draft {name!r}; check the name")
            self._check("make a draft")
            folder = await self.run(lambda tx: heads.create(tx._private(), backend, name, tx.id))
        return self._draft(folder)

    async def drafts(self) -> _Drafts:
        """The store's drafts, oldest first."""
        self._check_store()
        return list(map(self._draft, await heads.find_all(self._backend, WAIT)))

    async def history(self, prefix: PathArg = "", *, limit: int | None = None) -> _Commits:
        """The undoable commits that changed something below a directory, newest first.

        Commits of the same file are in their true order, whatever the clocks say.
        """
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
        """Take back a commit in the history, as an undoable transaction of its own.

        Files and directories get their old content and metadata back, with a new modification time.
        Directories that the commit made are removed if they are empty. For an append, only the
        length and the appended bytes are compared.

        Args:
            id: The commit.
            stores: The other stores that it changed.
            alone: Let the stores that are not given keep the change.
            force: Overwrite later edits. Undoing the undo brings them back.

        Raises:
            ConflictError: One of its files has another content, mode or owner now.
            InvalidInputError: It ran custom steps, or changed a store that is not given.
            NotFoundError: It is not in the history.
            StorageError: Its entry or one of its backups is damaged.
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
        """Undo a commit and every later one in the history, as one undoable transaction.

        For each file, what a commit found must be what the one before it left. If a change that the
        history lacks came between, that is a ``ConflictError``, unless you pass ``force``. It is
        also refused wherever an ``undo`` of one of the commits would be. It works in one store, so
        it passes a commit of several stores only with ``alone``.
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
        """Delete litter, and the history that no given limit spares.

        Without arguments it never deletes the only copy of a file. It never touches a draft, or
        anything that a pending transaction needs. An age is seconds or a ``timedelta``.

        Args:
            older_than: Spare the history that is younger. Only past this age does it delete kept
                versions, backups that have lost their entry, what a crash left of a draft that had
                ended, and what a takeover left. An owner that was only paused learns its outcome
                from the last, so give an age that no process sleeps through. Other litter, and the
                outcome of a detached transaction, go past this age or else after an hour.
            keep_last: Spare this many of the latest commits.
            keys_older_than: Forget the keys of ``run`` that are this old.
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
        """Finish or roll back the transactions whose owner is gone.

        Register your steps first. It never touches a running transaction, and can itself be killed
        and run again. In remote storage it takes up to two leases.

        Args:
            id: Recover only this transaction.
            resolve: Whose version stays where someone else has changed a file: theirs with
                ``"keep-current"``, or the old one with ``"restore"``. The other is kept, and the
                report says where.
            stores: The other stores of transactions that span several.

        Raises:
            RecoveryRequiredError: Something is left after it has settled all that it could. The
                error has the ``report``.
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
        """Roll back the transactions that are still open, and let go of the storage.

        The end of the ``open_store`` block calls it. A step may not.
        """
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
        async with self._transaction(
            None, resumes=check_id(id), wait_timeout=wait_timeout, on_event=on_event
        ) as tx:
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
