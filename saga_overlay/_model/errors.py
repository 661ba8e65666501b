"""The library's exceptions."""

from __future__ import annotations

import enum
import errno
import re
from collections.abc import Iterable, Sequence
from typing import Any, final

from saga_overlay._model.results import Ended, Recovery, RecoveryReport

_SECRETS = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?:(?<=sig=)|(?<=signature=)|(?<=token=)|(?<=password=)"
    r"|(?<=secret=)|(?<=accountkey=))[^\s&;'\"]+",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """Remove what looks like a credential from text that came from elsewhere."""
    return _SECRETS.sub("***", text)


def name_paths(paths: Sequence[str]) -> str:
    """The first few paths, quoted so that no control character reaches a terminal."""
    rest = f" and {len(paths) - 5} more" if len(paths) > 5 else ""
    return ", ".join(repr(path or ".") for path in paths[:5]) + rest


def _rebuild(cls: type[SagaError], args: tuple[object, ...]) -> SagaError:
    error = cls.__new__(cls)
    SagaError.__init__(error, *args)
    return error


class SagaError(Exception):
    """The base of every error that the library raises. They all survive pickling.

    If one ends a transaction, the files are as they were, unless it is a ``RecoveryRequiredError``.
    Your own exception comes out unchanged after a clean rollback.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.args), self.__dict__


def public_name(error: SagaError) -> str:
    """The name of its nearest class that ``saga_overlay`` exports."""
    return next(cls.__name__ for cls in type(error).__mro__ if cls.__module__ == "saga_overlay")


class StorageError(SagaError):
    """The storage failed. The files are unchanged or rolled back."""


class InvalidInputError(SagaError, ValueError):
    """An argument, a path or the order of calls is wrong."""


class NotFoundError(SagaError, FileNotFoundError):
    """A file, source, store, draft or transaction does not exist."""

    errno = errno.ENOENT


class UnsupportedError(SagaError):
    """The storage, or the way it was opened, cannot do what was asked."""


class TransactionClosedError(SagaError):
    """The store is closed, or the transaction had ended before the call.

    It may have committed, which its ``result`` tells. If it failed, ``__cause__`` says why.

    Attributes:
        outcome: From ``resume``, how it ended: ``"committed"``, ``"rolled-back"`` or ``"expired"``.
    """

    outcome: Ended | None = None


class IntegrityError(SagaError):
    """The overlay is not the one approved, or changed while it was read."""


@final
class ConflictReason(enum.StrEnum):
    """Why a transaction conflicted. All but the first two are retryable.

    Attributes:
        FAILED_EXPECTATION: ``expect`` does not hold, a move's destination exists, or the files are
            not as a plan, a patch or an undo needs them.
        ROOT_CHANGED: The root was moved or replaced. Open the store again.
        DRIFT: A file changed after it was read, or as it was being swapped.
        PARITY: A file changed after it was published.
        PARENT_CHANGED: A directory was moved or removed.
        BUSY: The wait timed out, or waiting could have deadlocked.
    """

    FAILED_EXPECTATION = "failed-expectation"
    DRIFT = "drift"
    PARITY = "parity"
    ROOT_CHANGED = "root-changed"
    PARENT_CHANGED = "parent-changed"
    BUSY = "busy"


# What happened, and whether running the same transaction on the same store again can help.
_CONFLICTS = {
    ConflictReason.FAILED_EXPECTATION: ("not as expected; read it again before changing it", False),
    ConflictReason.DRIFT: ("changed by another writer; run the transaction again", True),
    ConflictReason.PARITY: ("changed just after it was published; run the transaction again", True),
    ConflictReason.ROOT_CHANGED: ("the root was moved or replaced; open the store again", False),
    ConflictReason.PARENT_CHANGED: ("moved or replaced meanwhile; run the transaction again", True),
    ConflictReason.BUSY: ("in use by another transaction; try again when it has ended", True),
}


class ConflictError(SagaError):
    """Someone else got there first. The files are unchanged or rolled back.

    Attributes:
        paths (tuple[str, ...]): The files in question.
        reason (ConflictReason): What happened to them.
        retryable (bool): Whether running the same transaction again can help.
        missing: If a plan or ``expect_bases`` was refused, the files that are gone.
        unexpected: The files that it does not know, and would overwrite or prune.
        drifted: The files that have other content or another executable bit.
    """

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    drifted: tuple[str, ...] = ()

    def __init__(self, reason: ConflictReason, paths: Iterable[str], detail: str = "") -> None:
        self.reason = reason
        self.paths = tuple(sorted(paths))
        advice, self.retryable = _CONFLICTS[reason]
        if detail and reason is ConflictReason.FAILED_EXPECTATION:
            advice, detail = detail, ""  # What helps depends on what was expected.
        super().__init__(f"{name_paths(self.paths)}: {advice}" + (f" ({detail})" if detail else ""))


def link_in_path(link: str) -> InvalidInputError:
    error = InvalidInputError(
        f"{link!r} is a symbolic link, which is not followed; open the store with "
        "follow_links=True, or name what the link points to"
    )
    vars(error)["_link"] = link
    return error


def link_behind(error: InvalidInputError) -> str | None:
    """The link, if it is a :func:`link_in_path`."""
    return vars(error).get("_link")


def stale_bases(
    head: str, missing: Iterable[str], unexpected: Iterable[str], drifted: Iterable[str]
) -> ConflictError:
    groups = {
        "missing": tuple(sorted(missing)),
        "unexpected": tuple(sorted(unexpected)),
        "drifted": tuple(sorted(drifted)),
    }
    error = ConflictError(ConflictReason.FAILED_EXPECTATION, sum(groups.values(), ()))
    vars(error).update(groups)
    lines = [f"  {name}: {name_paths(paths)}" for name, paths in groups.items() if paths]
    error.args = ("\n".join([head, *lines]),)
    return error


class RecoveryRequiredError(SagaError):
    """A transaction on these files could not be settled. The message says how to repair it.

    Attributes:
        recovery (Recovery): What is where, and the command that repairs it.
        report: From ``recover``, what it settled and all that it could not.
    """

    report: RecoveryReport | None = None

    def __init__(self, summary: str, recovery: Recovery) -> None:
        self.recovery = recovery
        problems = recovery.rollback_failures or (recovery.failure,)
        lines = [f"{summary}:", *(f"  {problem.message}" for problem in problems[:5])]
        if len(problems) > 5:
            lines.append(f"  and {len(problems) - 5} more")
        lines.append(f"repair it with: {recovery.command}")
        lines.append(f"recovery: {recovery.location or 'not saved; see the error object'}")
        super().__init__("\n".join(lines))


class RollbackError(RecoveryRequiredError):
    """A compensation failed, so some changes are still in place."""


class InDoubtError(RecoveryRequiredError):
    """The transaction may or may not have committed."""


def needs_recovery(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(needs_recovery, error.exceptions))
    return isinstance(error, RecoveryRequiredError)


class JournalError(SagaError):
    """A journal cannot be trusted. ``newer`` is true if a later release wrote it."""

    def __init__(self, message: str, *, newer: bool = False) -> None:
        self.newer = newer
        super().__init__(message)


class RefusedError(StorageError):
    """The storage turned a request down, and it certainly had no effect."""
