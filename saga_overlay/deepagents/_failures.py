"""Which errors come back as results, and under what code."""

import errno
import re
from typing import Final

from deepagents.backends.protocol import (
    FILE_NOT_FOUND,
    INVALID_PATH,
    IS_DIRECTORY,
    PERMISSION_DENIED,
)

from saga_overlay._agents.paths import TraversalError
from saga_overlay._model.errors import (
    InvalidInputError,
    RecoveryRequiredError,
    SagaError,
    StorageError,
    TransactionClosedError,
    UnsupportedError,
)

FAILURES: Final = (SagaError, OSError, UnicodeError)

_CODES: Final = {
    errno.ENOENT: FILE_NOT_FOUND,
    errno.EACCES: PERMISSION_DENIED,
    errno.EPERM: PERMISSION_DENIED,
    errno.EISDIR: IS_DIRECTORY,
    errno.ENOTDIR: INVALID_PATH,
    errno.EEXIST: INVALID_PATH,
    errno.ELOOP: INVALID_PATH,
}

#: A real path or a URL, in quotes, or any path in the state directory.
_INTERNALS: Final = re.compile(
    r"""(?<!\w)(['"])(?:/|[A-Za-z]:\\|[\w+]+://).*?\1"""
    r"""|[^\s(]*(?<![\w.-])\.saga(?![\w.-])(?:[^\s]*[^\s:;,.)])?"""
)


def is_missing(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError) and not isinstance(error, SagaError)


def for_the_model(error: Exception) -> str:
    """Raises an error that the model can do nothing about."""
    if isinstance(error, RecoveryRequiredError | TransactionClosedError | TraversalError):
        raise error
    return without_internals(error)


def without_internals(error: Exception) -> str:
    if isinstance(error, SagaError) and not isinstance(error, InvalidInputError):
        return _INTERNALS.sub("the storage", str(error))
    return str(error)


def code(error: Exception) -> str:
    """For an upload or a download. Raises an error that has none: it is never "not found"."""
    if isinstance(error, InvalidInputError):
        return INVALID_PATH
    if isinstance(error, UnsupportedError):
        return PERMISSION_DENIED
    if isinstance(error, StorageError) and isinstance(error.__cause__, PermissionError):
        return PERMISSION_DENIED
    if isinstance(error, OSError) and not isinstance(error, SagaError) and error.errno in _CODES:
        return _CODES[error.errno]
    raise error
