"""Turns the library's errors into Temporal's failures."""

import json
from typing import Any, Final

import msgspec
from temporalio import activity
from temporalio.exceptions import ApplicationError

import saga_overlay as so
from saga_overlay._model.errors import public_name

#: A decision that cannot be learnt in so many attempts is left to a person.
_ATTEMPTS_IN_DOUBT: Final = 5
#: Temporal refuses a payload of 2 MB, and a failure has the artifact once for each cause.
_ARTIFACT_BYTES: Final = 128 << 10


def failure_of(error: so.SagaError) -> ApplicationError:
    """Raise it ``from None``: a client's error below it may hold credentials."""
    details = []
    if isinstance(error, so.RecoveryRequiredError):
        details = [_detail(error.recovery)]
        in_doubt = error.recovery.transaction_state == "in-doubt"
        retryable = in_doubt and activity.info().attempt < _ATTEMPTS_IN_DOUBT
    elif isinstance(error, so.ConflictError):
        retryable = error.retryable and error.reason is not so.ConflictReason.PARITY
    else:
        retryable = isinstance(error, so.StorageError)
    return ApplicationError(
        str(error), *details, type=public_name(error), non_retryable=not retryable
    )


def failure_among(group: ExceptionGroup[Exception]) -> ApplicationError | None:
    """The gravest of the library's errors in a group, as from a task group."""
    failures: list[ApplicationError | None] = []
    for error in group.exceptions:
        if isinstance(error, ExceptionGroup):
            failures.append(failure_among(error))
        elif isinstance(error, so.SagaError):
            failures.append(failure_of(error))
    return max(filter(None, failures), key=lambda failure: failure.non_retryable, default=None)


def _detail(recovery: so.Recovery) -> dict[str, Any]:
    """The artifact, or the start of each of its long lists. ``omitted`` then counts the rest."""
    whole: dict[str, Any] = msgspec.to_builtins(recovery)
    detail, lists = whole, ("rollback_failures", "backups")
    kept = max(len(whole[name]) for name in lists)
    # The standard library's encoder is the one that Temporal uses, and it escapes more.
    while kept and len(json.dumps(detail)) > _ARTIFACT_BYTES:
        kept //= 2
        omitted = {name: len(whole[name][kept:]) for name in lists}
        detail = whole | {name: whole[name][:kept] for name in lists} | {"omitted": omitted}
    return detail
