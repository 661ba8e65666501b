"""The worker's side. Each activity changes the workflow's draft in a transaction of its own.

That has the activity's name for its key. So however often Temporal runs an activity, its changes
are made once.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import math
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any, Final, TypeVar, final

import msgspec
from temporalio import activity
from temporalio.exceptions import ApplicationError

import saga_overlay as so
from saga_overlay._api.checks import check_transaction_options, check_ttl
from saga_overlay._api.targets import directory_of
from saga_overlay._private.entries import digest_of
from saga_overlay._recovery import artifacts
from saga_overlay._runtime.interrupts import io
from saga_overlay._runtime.monitor import logger
from saga_overlay.temporal import _drafts as drafts
from saga_overlay.temporal import _heartbeats as heartbeats
from saga_overlay.temporal import _messages as messages
from saga_overlay.temporal._failures import failure_among, failure_of
from saga_overlay.temporal._messages import TransactionRef

_T = TypeVar("_T")

#: A worker looks for idle transactions at most this often, in seconds, unless a ``ttl`` is shorter.
_SWEEP: Final = 60.0

_inside = ContextVar("inside", default=False)


@final
class SagaActivities:
    """The stores of one worker, by the names that workflows use for them.

    ``source_options`` are the storage options for overlay sources at URLs. ``wait_timeout`` bounds
    each wait for another activity's or another transaction's files.
    """

    def __init__(
        self,
        stores: Mapping[str, so.Store],
        *,
        source_options: Mapping[str, Any] | None = None,
        wait_timeout: float = 60.0,
    ) -> None:
        if not (isinstance(stores, Mapping) and all(type(s) is so.Store for s in stores.values())):
            raise so.InvalidInputError("stores must map names to stores from so.open_store()")
        self._stores = dict(stores)
        self._source_options = source_options
        self._wait_timeout = wait_timeout
        #: When it last looked for idle transactions in each store.
        self._swept: dict[str, float] = {}
        #: The keys that each running attempt has used.
        self._keys: dict[int, set[str]] = {}
        heartbeats.watch()

    @property
    def activities(self) -> list[Callable[..., Any]]:
        """The ready activities. Give them to the ``Worker``, beside your own."""
        changes: list[Callable[..., Any]] = [self._move, self._delete, self._apply_overlay]
        return [self._begin, *changes, self._commit, self._rollback]

    async def run(
        self,
        ref: TransactionRef,
        fn: Callable[[so.Transaction], Awaitable[_T]],
        /,
        *,
        key: str = "",
    ) -> _T:
        """In an activity: return ``await fn(tx)``, and add its changes to the draft, exactly once.

        ``fn`` has the file calls, ``publish``, savepoints, and steps that have a compensation. If
        it fails or its worker dies, its changes alone are undone. If another activity changes what
        it has read, it is called again. Once it has finished its changes stay, and a later attempt
        gets its recorded result, which must be JSON. Several calls in one activity need a ``key``
        each.

        It sends heartbeats, which repeat the details of your own latest one.
        """
        if not activity.in_activity():
            raise so.InvalidInputError("run() is for a Temporal activity; use a draft's run() here")
        async with self._attempt():
            drafted, name = self._drafted(ref := _checked(ref)), self._name(key)
            if _inside.get():
                raise so.InvalidInputError(
                    "run() was called inside run(); use the tx that you have"
                )
            async with drafted.kept_alive(ref.ttl):
                return await drafted.run(lambda tx: _call(fn, tx), name)

    @activity.defn(name=messages.BEGIN)
    async def _begin(self, request: messages.Begin) -> TransactionRef:
        info = activity.info()
        async with self._attempt():
            store, ttl = self._store(request.store_name), check_ttl(request.ttl)
            check_transaction_options(request.label, self._wait_timeout, None)
            await self._sweep(request.store_name, ttl)
            # The workflow's id is there for whoever lists the store's drafts.
            name = f"{info.workflow_id!s:.200} {digest_of(self._name(''))}"
            id = await drafts.begin(store, name, ttl)
        return TransactionRef(
            store_name=request.store_name,
            id=id,
            workflow_id=info.workflow_id,
            run_id=info.workflow_run_id,
            ttl=request.ttl,
        )

    @activity.defn(name=messages.MOVE)
    async def _move(self, ref: TransactionRef, request: messages.Move) -> None:
        await self.run(ref, lambda tx: tx.move(**vars(request)))

    @activity.defn(name=messages.DELETE)
    async def _delete(self, ref: TransactionRef, request: messages.Delete) -> None:
        await self.run(ref, lambda tx: tx.delete(**vars(request)))

    @activity.defn(name=messages.APPLY_OVERLAY)
    async def _apply_overlay(self, ref: TransactionRef, request: messages.ApplyOverlay) -> str:
        async def apply(tx: so.Transaction) -> str:
            local = await io(lambda: directory_of(request.source))
            options = None if local else self._source_options
            return await tx.apply_overlay(**vars(request), source_options=options)

        return await self.run(ref, apply)

    @activity.defn(name=messages.COMMIT)
    async def _commit(self, ref: TransactionRef, request: messages.Commit) -> Any:
        async with self._attempt():
            drafted = self._drafted(ref := _checked(ref))
            step = None if request.step is None else self._step(ref, request.step)
            try:
                return await drafted.commit(
                    step, request.args, label=request.label, undoable=request.undoable
                )
            except so.SagaError:
                raise
            except Exception as error:
                # The step has failed without landing, and the workflow is to hear of that.
                failure = artifacts.describe(error, step=request.step)
                raise ApplicationError(
                    failure.message, type=failure.type, non_retryable=True
                ) from None

    @activity.defn(name=messages.ROLLBACK)
    async def _rollback(self, ref: TransactionRef) -> str:
        """Returns the outcome, which is ``committed`` if it comes too late."""
        async with self._attempt():
            try:
                return await self._drafted(ref).roll_back()
            except drafts.CompensationError as error:
                raise ApplicationError(
                    str(error), type="CompensationError", non_retryable=True
                ) from None

    @contextlib.asynccontextmanager
    async def _attempt(self) -> AsyncIterator[None]:
        """Sends heartbeats, and tells Temporal which of the library's errors are worth a retry."""
        try:
            with heartbeats.beating():
                yield
        except so.SagaError as error:
            raise failure_of(error) from None
        except ExceptionGroup as group:
            if (failure := failure_among(group)) is None:
                raise
            raise failure from None

    async def _sweep(self, name: str, ttl: float) -> None:
        """A workflow that was terminated has left its draft, and only a later one can remove it."""
        if (now := time.monotonic()) - self._swept.get(name, -math.inf) >= min(ttl, _SWEEP):
            self._swept[name] = now
            try:
                await drafts.expire_idle(self._store(name), self._wait_timeout)
            except so.SagaError as error:
                logger.warning("cannot look for idle transactions in %r: %s", name, error)

    def _drafted(self, ref: TransactionRef) -> drafts.Drafted:
        return drafts.Drafted(self._store(ref.store_name), ref.id, self._wait_timeout)

    def _name(self, key: str) -> str:
        """The same in every attempt. A second use would be taken for a retry, and skipped."""
        info = activity.info()
        if id(info) not in self._keys:
            weakref.finalize(info, self._keys.pop, id(info))
        used = self._keys.setdefault(id(info), set())
        if key in used:
            raise so.InvalidInputError("run() was called twice in one activity; give each a key=")
        used.add(key)
        # The SDK numbers a run's activities. An id that a user gave can be given again.
        given = not (info.activity_id.isdecimal() or info.is_local)
        when = info.scheduled_time.isoformat() if given else None
        return json.dumps([info.workflow_run_id, info.activity_id, when, key])

    def _store(self, name: str) -> so.Store:
        if name not in self._stores:
            known = ", ".join(map(repr, self._stores)) or "none"
            raise so.InvalidInputError(f"this worker has no store {name!r}; it has {known}")
        return self._stores[name]

    def _step(self, ref: TransactionRef, name: str) -> so.Step:
        if (step := self._store(ref.store_name)._context.recoverer.registry.get(name)) is None:
            raise so.InvalidInputError(f"step {name!r} is not registered on this worker's store")
        return step


def _checked(ref: object) -> TransactionRef:
    """Temporal passes a dict if the activity has no annotation, or an argument was left out."""
    try:
        checked, info = msgspec.convert(ref, TransactionRef), activity.info()
    except msgspec.ValidationError as error:
        raise so.InvalidInputError(f"the first argument must be tx.ref: {error}") from None
    if info.workflow_id == checked.workflow_id and info.workflow_run_id != checked.run_id:
        # After a reset the workflow has forgotten activities whose changes the draft still has.
        raise so.InvalidInputError(
            f"transaction {checked.id} belongs to an earlier run of this workflow; "
            "reset it to before the transaction began"
        )
    return checked


async def _call(fn: Callable[[so.Transaction], Awaitable[_T]], tx: so.Transaction) -> _T:
    token = _inside.set(True)
    try:
        if not inspect.isawaitable(call := fn(tx)):
            raise so.InvalidInputError("run() takes an async function")
        return await call
    finally:
        _inside.reset(token)
