"""The errors that every source of changes gives alike."""

from __future__ import annotations

from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError, NotFoundError
from saga_overlay.backend import Kind


def too_many_files() -> InvalidInputError:
    return InvalidInputError(f"a transaction can change at most {limits.FILES} files; split it")


def not_a_file(path: str, kind: Kind) -> InvalidInputError:
    if kind is Kind.DIRECTORY:
        return InvalidInputError(f"{path!r} is a directory; name a file, or delete it first")
    return InvalidInputError(
        f"{path!r} is a symbolic link, FIFO, socket or device, not a regular file; "
        "remove it or leave it out"
    )


def require_file(path: str, kind: Kind) -> None:
    if kind is Kind.MISSING:
        raise NotFoundError(f"{path!r} does not exist; check the path")
    if kind is not Kind.FILE:
        raise not_a_file(path, kind)
