"""The workflow's side. It is deterministic, and only runs activities."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterable
from datetime import timedelta
from typing import Any, Final, TypeVar, final

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

import saga_overlay as so
from saga_overlay._api.checks import check_ttl
from saga_overlay._api.targets import shown
from saga_overlay.temporal import _messages as messages
from saga_overlay.temporal._messages import TransactionRef

_T = TypeVar("_T")

_TIMEOUTS: Final = {
    "start_to_close_timeout": timedelta(hours=1),
    "heartbeat_timeout": timedelta(seconds=30),
}


@contextlib.asynccontextmanager
async def transaction(
    store: str,
    *,
    ttl: float | timedelta = timedelta(hours=1),
    label: str | None = None,
    undoable: bool = False,
    **activity_options: Any,
) -> AsyncIterator[WorkflowTransaction]:
    """A block of a workflow that commits if it ends normally, and rolls back if it does not.

    Args:
        store: A name that the workers know.
        ttl: How long it may be idle. After that, the next workflow that begins in the store rolls
            it back. A ``run`` that lasts renews it within 10 seconds, and then four times in each
            ``ttl``.
        label: Names the commit in the history.
        undoable: Put the commit in the history. An undo compensates no activity's step.
        **activity_options: Options such as ``task_queue`` and ``retry_policy``, for the ready
            activities. The defaults are a ``start_to_close_timeout`` of an hour and a
            ``heartbeat_timeout`` of 30 seconds. The rollback is retried for as long as the store is
            unreachable, whatever the policy.
    """
    if not isinstance(store, str) or "://" in store:
        raise _refusal("store must be the name that the workers have for it, not a URL")
    try:
        begin = messages.Begin(store_name=store, ttl=check_ttl(ttl), label=label, undoable=undoable)
    except so.InvalidInputError as error:
        raise _refusal(str(error)) from None
    calls = _Calls({**_TIMEOUTS, **activity_options})
    ref = await calls.finish(calls.start(messages.BEGIN, begin, result_type=TransactionRef))
    tx = WorkflowTransaction(calls, ref, begin)
    try:
        if calls.cancelled:
            raise asyncio.CancelledError
        yield tx
        if not tx.committed:
            await tx._commit(None, None)
    except (Exception, asyncio.CancelledError):
        await tx._roll_back()
        raise
    except workflow.ContinueAsNewError:
        if tx.committed:
            raise
        await tx._roll_back()
        raise _refusal("cannot continue as new in a transaction; leave its block first") from None
    if calls.cancelled and (task := asyncio.current_task()):
        # It came too late for the files. The workflow's next await gets it.
        task.cancel()


@final
class WorkflowTransaction:
    """A workflow's view of its transaction. Get one from ``transaction()``."""

    def __init__(self, calls: _Calls, ref: TransactionRef, begin: messages.Begin) -> None:
        self._begin = begin
        self._calls = calls
        self._ref = ref
        self._compensations: list[Callable[[], asyncio.Task[Any]]] = []
        self._outcome: str | None = None

    @property
    def ref(self) -> TransactionRef:
        """What an activity needs for ``SagaActivities.run``."""
        return self._ref

    @property
    def committed(self) -> bool:
        """Whether the transaction has committed."""
        return self._outcome == "committed"

    def on_rollback(self, activity: Any, /, *args: Any, **activity_options: Any) -> None:
        """Run an activity of your own if the transaction rolls back.

        The latest runs first. They run before the compensations of the activities' steps, or after
        them if a commit has failed.
        """
        options = {**self._calls.options, "heartbeat_timeout": None, **activity_options}
        start = functools.partial(workflow.start_activity, activity, args=args, **options)
        self._compensations.append(start)

    async def move(self, src: str, dst: str, *, overwrite: bool = False) -> None:
        """As ``Transaction.move``, with each path a ``str``."""
        request = messages.Move(src=os.fspath(src), dst=os.fspath(dst), overwrite=overwrite)
        await self._calls.start(messages.MOVE, self._ref, request)

    async def delete(
        self,
        path: str,
        *,
        expect: str | None = None,
        recursive: bool = False,
        missing_ok: bool = False,
    ) -> None:
        """As ``Transaction.delete``, with the path and the digest a ``str``."""
        request = messages.Delete(
            path=os.fspath(path), expect=expect, recursive=recursive, missing_ok=missing_ok
        )
        await self._calls.start(messages.DELETE, self._ref, request)

    async def apply_overlay(
        self,
        source: str,
        *,
        into: str | Iterable[str] = "",
        prune: bool = False,
        exclude: str | Iterable[str] = (),
        expect_digest: str | None = None,
        zip_encoding: str | None = None,
    ) -> str:
        """As ``Transaction.apply_overlay``, from a URL or a path that every worker has.

        A URL that shows a user, a password or a query is refused, since it would be in the
        workflow's history.
        """
        if not isinstance(source, str) or shown(source) != source:
            raise _refusal(
                "the workflow's history would keep this source; give a path or a URL "
                "without credentials, and put those in the workers' source_options"
            )
        request = messages.ApplyOverlay(
            source=source,
            into=_several(into),
            prune=prune,
            exclude=_several(exclude),
            expect_digest=expect_digest,
            zip_encoding=zip_encoding,
        )
        digest: str = await self._calls.start(messages.APPLY_OVERLAY, self._ref, request)
        return digest

    async def commit_with(self, step: so.Step | str, args: Any = None, /) -> Any:
        """End on a step that the workers have registered. The files stay only if it landed.

        ``step`` may be its name. If a worker dies before the step has landed, it is run again.
        After a retry the result is ``None``.
        """
        name = step.name if isinstance(step, so.Step) else step
        return await self._commit(name, args)

    async def _commit(self, step: str | None, args: Any) -> Any:
        if self._outcome is not None:
            raise _refusal(f"transaction {self._ref.id} has ended", "TransactionClosedError")
        calls, begin, self._outcome = self._calls, self._begin, "unknown"
        request = messages.Commit(step=step, args=args, label=begin.label, undoable=begin.undoable)
        try:
            result = await calls.finish(calls.start(messages.COMMIT, self._ref, request))
        except ActivityError:
            # It may have committed all the same. Only the store knows.
            await self._settle()
            if not self.committed:
                raise
            return None
        self._outcome = "committed"
        return result

    async def _settle(self) -> None:
        try:
            calls = self._calls
            self._outcome = await calls.finish(calls.start(messages.ROLLBACK, self._ref))
        except ActivityError as error:
            if not isinstance(cause := error.cause, ApplicationError):
                raise
            if cause.type == "CompensationError":
                self._outcome = "rolled-back"
            if not cause.details:
                raise
            if cause.details[0]["transaction_state"] == "rollback-incomplete":
                self._outcome = "rollback-incomplete"
            kind = "InDoubtError" if self._outcome == "unknown" else "RollbackError"
            raise ApplicationError(
                cause.message, *cause.details, type=kind, non_retryable=True
            ) from error

    async def _roll_back(self) -> None:
        """The files go last, since what the other compensations undo may point to them."""
        if self._outcome in ("committed", "unknown"):
            return
        failures = []
        while self._compensations:
            try:
                await self._calls.finish(self._compensations.pop()())
            except ActivityError as error:
                failures.append(error)
        if self._outcome is None:
            await self._settle()
        if failures and self._outcome != "rollback-incomplete":
            names = ", ".join(failure.activity_type for failure in failures)
            message = f"the files of {self._ref.id} are rolled back, but these failed: {names}"
            raise _refusal(message, "CompensationError") from failures[0]


class _Calls:
    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        #: A cancellation arrived while it was held off.
        self.cancelled = False

    def start(self, name: str, *args: Any, result_type: type | None = None) -> asyncio.Task[Any]:
        options = self.options
        if name == messages.ROLLBACK:
            # Until the store answers, nobody knows the outcome, and there is no artifact to give.
            options = {**options, "retry_policy": None, "schedule_to_close_timeout": None}
        return workflow.start_activity(name, args=args, result_type=result_type, **options)

    async def finish(self, running: asyncio.Task[_T]) -> _T:
        """Wait for an activity through any number of cancellations."""
        while not running.done():
            try:
                await asyncio.shield(running)
            except asyncio.CancelledError:
                self.cancelled = True
        return running.result()


def _several(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _refusal(message: str, kind: str = "InvalidInputError") -> ApplicationError:
    """Any other exception would only make Temporal run the workflow's task again, for ever."""
    return ApplicationError(message, type=kind, non_retryable=True)
