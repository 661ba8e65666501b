"""The functions that start from a target."""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, Unpack

from saga_overlay._api.base_store import WAIT, BaseStore
from saga_overlay._api.checks import check_transaction_options
from saga_overlay._api.store import Store
from saga_overlay._api.targets import StoreOptions, Target, open_backend, where
from saga_overlay._api.transaction import Transaction
from saga_overlay._commit.store_context import StoreContext
from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError, RecoveryRequiredError, UnsupportedError
from saga_overlay._model.results import Capabilities, OnEvent
from saga_overlay._model.steps import Step
from saga_overlay._private import heads
from saga_overlay._private.folder import parse_ref
from saga_overlay._private.records import Records
from saga_overlay._recovery.callbacks import Registry
from saga_overlay._recovery.recoverer import Recoverer
from saga_overlay._runtime.blocks import block
from saga_overlay._runtime.finalizer import Finalizer
from saga_overlay._runtime.interrupts import io_regardless, is_dropped, look
from saga_overlay._runtime.relay import running_loop
from saga_overlay.backend import Backend, OpenOptions, cancellation


@block
async def open_store(
    target: Target,
    *,
    storage_options: Mapping[str, Any] | None = None,
    steps: Iterable[Step] = (),
    require: str | Iterable[str] = (),
    create: bool = True,
    read_only: bool = False,
    durable: bool = True,
    follow_links: bool = False,
    lease: float = 15.0,
) -> AsyncIterator[Store]:
    """Open a directory or a bucket as a store, for an ``async with`` block.

    The end of the block closes the store, which rolls back what is still open.

    Args:
        target: A path, a URL, or any other ``Target``. A ``Backend`` or ``Store`` is used as it was
            opened, and is left open.
        storage_options: Options for the fsspec filesystem that a URL names, or an adapter's
            ``root``.
        steps: Custom steps to register.
        require: The names of ``Capabilities`` that must hold, or ``UnsupportedError`` is raised.
        create: Whether to create a missing root.
        read_only: Write nothing, and refuse transactions. The storage is not probed, so every
            capability about writing is false.
        durable: ``False`` skips the flushes. That is safe from ``kill -9``, but not from a power
            cut.
        follow_links: Follow the symbolic links that stay inside the root. This can be added to an
            open ``Store`` too.
        lease: The seconds of silence after which a transaction in remote storage counts as dead.
    """
    required = _check_capability_names(require)
    if not (isinstance(lease, int | float) and 0 < lease <= limits.LEASE_SECONDS):
        raise InvalidInputError(f"lease must be positive seconds, at most a day, not {lease!r}")
    if not isinstance(storage_options, Mapping | None):
        raise InvalidInputError("storage_options must be a mapping")
    registry = target._context.recoverer.registry if isinstance(target, BaseStore) else Registry()
    for step in steps if isinstance(steps, Iterable) else [steps]:
        registry.register(step, loop=running_loop())
    folder = None
    if ref := parse_ref(target):
        (folder, target), create = ref, False
    if isinstance(target, BaseStore):
        target._check()
        context = target._context
        store = Store(
            dataclasses.replace(context, follow_links=True) if follow_links else context,
            read_only=read_only or target._read_only,
            owns_backend=False,
            opener=open_store,
            parent=target,
        )
    else:
        options = OpenOptions(
            create=create and not read_only,
            read_only=read_only,
            durable=durable,
            lease=lease,
            storage_options=storage_options or {},
        )
        backend = target if isinstance(target, Backend) else await _open(target, options)
        draft = Records(backend, dataclasses.replace(folder, fold=backend.fold)) if folder else None
        context = StoreContext(Recoverer(backend, registry), bool(follow_links), draft)
        store = Store(
            context, read_only=read_only, owns_backend=backend is not target, opener=open_store
        )
        store._origin = (
            target,
            StoreOptions(storage_options=storage_options, durable=durable, lease=lease),
        )
    finalizer = Finalizer(store.aclose, store._abandon)
    try:
        if lacking := [name for name in required if not getattr(store.capabilities, name)]:
            raise UnsupportedError(
                f"{store.location!r} lacks {', '.join(lacking)}; "
                "use other storage, or see what this one can do with 'saga-overlay doctor'"
            )
        if folder and (draft := context.draft):
            draft.folder = await heads.require(store._backend, draft.folder, WAIT)
        yield store
    except BaseException as error:
        if is_dropped():
            finalizer.rescue()
            raise
        try:
            await store.aclose()
        except BaseException:
            # A cancellation that is noticed while closing must not hide a failed rollback.
            if not BaseExceptionGroup("", [error]).subgroup(RecoveryRequiredError):
                raise
        raise
    await store.aclose()


@block
async def transaction(
    target: Target,
    *,
    label: str | None = None,
    undoable: bool = False,
    wait_timeout: float = 60.0,
    on_event: OnEvent = None,
    **options: Unpack[StoreOptions],
) -> AsyncIterator[Transaction]:
    """Open a store for one transaction, as an ``async with`` block.

    The block commits if it ends normally, and rolls back if it does not. It takes the options of
    ``Store.transaction`` and of ``open_store``. To open a store is to probe it, so keep one open
    for many small transactions.
    """
    check_transaction_options(label, wait_timeout, on_event)
    async with (
        open_store(target, **options) as store,
        store.transaction(
            label=label, undoable=undoable, wait_timeout=wait_timeout, on_event=on_event
        ) as tx,
    ):
        yield tx


async def _open(target: object, options: OpenOptions) -> Backend:
    opened: list[Backend] = []
    # An agent's backend may find its files by the graph that is running.
    context = contextvars.copy_context()

    def open() -> None:
        context.run(cancellation.set, cancellation.get())
        opened.append(context.run(open_backend, target, options))

    try:
        await look(open, at=where(target))
    except BaseException:
        for backend in opened:
            await io_regardless(backend.close)
        raise
    return opened[0]


def _check_capability_names(require: str | Iterable[str]) -> list[str]:
    several = isinstance(require, Iterable) and not isinstance(require, str)
    names: list[Any] = list(require) if several else [require]
    known = [field.name for field in dataclasses.fields(Capabilities)]
    for name in names:
        if name not in known:
            raise InvalidInputError(f"{name!r} is not a capability; choose from {', '.join(known)}")
    return names
