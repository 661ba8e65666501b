"""A draft: a named set of changes that is kept in a store, and not yet applied."""

from __future__ import annotations

import dataclasses
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar, final

import anyio

from saga_overlay._api.base_store import WAIT, BaseStore
from saga_overlay._api.checks import check_paths
from saga_overlay._api.retries import Retries
from saga_overlay._api.transaction import Transaction
from saga_overlay._changes.deltas import Delta
from saga_overlay._changes.git_diff import diff_text
from saga_overlay._model.errors import ConflictError, ConflictReason, InvalidInputError
from saga_overlay._model.paths import PathArg
from saga_overlay._model.results import Change, Commit, OnEvent
from saga_overlay._private import heads, reviewing
from saga_overlay._private.applying import Application
from saga_overlay._private.records import Records
from saga_overlay._private.selection import Selection
from saga_overlay.backend import Tick

_T = TypeVar("_T")
_Changes: TypeAlias = list[Change]


@final
class Draft(BaseStore):
    """The store's present files, with changes on top that no reader of the store sees.

    Get one from ``Store.draft``. It outlives the process, claims nothing and has no time limit. It
    is a target, so ``transaction``, ``apply_overlay`` and ``SagaBackend`` can write into it. It has
    no history of its own, so ``undoable`` means nothing to a transaction on it.

    Once it has ended, any use of it raises ``NotFoundError``, even if a new draft has its name.
    """

    def __repr__(self) -> str:
        return f"<Draft {self.name!r} of {self._backend.location!r}>"

    @property
    def name(self) -> str:
        """What it was opened by."""
        return self._records.folder.name

    @property
    def ref(self) -> str:
        """A target that opens this very draft in another process. It holds no credentials."""
        return self._records.folder.ref(self._backend.location)

    async def changes(self) -> _Changes:
        """What a commit would do to the store's present files, by path."""

        def show(deltas: Sequence[Delta], tick: Tick) -> _Changes:
            return [delta.change() for delta in deltas]

        self._check()
        return await reviewing.review(self._records, None, show, WAIT, digests=False)

    async def diff(self, paths: Iterable[PathArg] | None = None) -> str:
        """Its changes, or those at and below ``paths``, as a diff that ``git apply`` takes."""
        self._check()
        return await reviewing.review(
            self._records, check_paths(paths), diff_text, WAIT, digests=True
        )

    async def commit(
        self,
        paths: Iterable[PathArg] | None = None,
        *,
        force: bool = False,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> Commit:
        """Apply its changes to the store, as one transaction. They leave the draft as that commits.

        The other options are those of ``Store.transaction``.

        Args:
            paths: Commit only these files and directories, and keep the rest. Without them the
                draft ends.
            force: Overwrite files that have changed in the store. The commit is then undoable,
                which keeps the versions that lose.

        Raises:
            ConflictError: Files have changed in the store since the draft first changed them. The
                draft stays whole.
            NotFoundError: One of ``paths`` is not in the draft.
            InvalidInputError: ``paths`` has only one side of a trade between a directory and
                another entry, or the half of a move that would delete the file.
            StorageError: A part of the draft is damaged. You can still discard it.
        """
        chosen = check_paths(paths)

        async def work(tx: Transaction) -> Transaction:
            await self._stage(tx, chosen, force=force)
            return tx

        tx = await self._run(work, wait_timeout, label, undoable or force, on_event)
        assert tx.result is not None
        return tx.result

    async def discard(self, paths: Iterable[PathArg], *, wait_timeout: float = 60.0) -> None:
        """Forget its changes to these files, and to all below these directories."""
        if (chosen := check_paths(paths)) is None:
            raise InvalidInputError("discard needs paths; drop() forgets the whole draft")

        async def work(tx: Transaction) -> None:
            (await self._select(tx, chosen, discarding=True)).stage_removal()

        await self._run(work, wait_timeout)

    async def drop(self, *, wait_timeout: float = 60.0) -> None:
        """Forget the whole draft. A worker who comes later gets ``NotFoundError``."""
        folder = self._records.folder

        async def work(tx: Transaction) -> None:
            await tx._reserve(folder.whole())
            await heads.stage_drop(tx._private(), folder)

        await self._run(work, wait_timeout)

    @property
    def _records(self) -> Records:
        assert self._context.draft is not None
        return self._context.draft

    async def _run(
        self,
        work: Callable[[Transaction], Awaitable[_T]],
        wait_timeout: float,
        label: str | None = None,
        undoable: bool = False,
        on_event: OnEvent = None,
    ) -> _T:
        """As the store's ``run``, but a wait that has timed out is not tried again."""
        self._check("change a draft")
        store = self._derived(BaseStore, dataclasses.replace(self._context, draft=None))
        attempts = Retries(10)
        while True:
            began = anyio.current_time()
            try:
                async with store.transaction(
                    label=label, undoable=undoable, wait_timeout=wait_timeout, on_event=on_event
                ) as tx:
                    return await work(tx)
            except ConflictError as error:
                waited = anyio.current_time() - began
                if error.reason is ConflictReason.BUSY and waited >= wait_timeout:
                    raise
                await anyio.sleep(attempts.pause_after(error))

    async def _stage(self, tx: Transaction, paths: Sequence[str] | None, *, force: bool) -> None:
        selection = await self._select(tx, paths, discarding=False)
        application = Application(tx._changes, selection, force=force)
        # So that what a rival has published, and may yet take back, is no conflict.
        await tx._reserve(application.footprint())
        await application.stage(tx._gate.check)

    async def _select(
        self, tx: Transaction, paths: Sequence[str] | None, *, discarding: bool
    ) -> Selection:
        """Under a claim on the whole draft, so that busy workers cannot starve it."""
        await tx._reserve(self._records.folder.whole())
        selection = Selection(tx._private(), self._records, paths)
        await selection.load(discarding=discarding)
        return selection
