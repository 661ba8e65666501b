"""The errors that every source of changes gives alike."""

from __future__ import annotations

from saga_overlay._model import limits
from saga_overlay._model.errors import (
    InvalidInputError,
    NotFoundError,
    UnsupportedError,
    link_in_path,
)
from saga_overlay.backend import Entry, Kind


def too_many_files() -> InvalidInputError:
    return InvalidInputError(f"a transaction can change at most {limits.FILES} files; split it")


def not_a_file(path: str, kind: Kind) -> InvalidInputError:
    if kind is Kind.DIRECTORY:
        return InvalidInputError(f"{path!r} is a directory; name a file, or delete it first")
    if kind is Kind.LINK:
        return link_in_path(path)
    return InvalidInputError(
        f"{path!r} is a FIFO, a socket, a device, or a symbolic link that cannot be handled "
        "here; remove it or leave it out"
    )


def lacks_links(location: str) -> UnsupportedError:
    return UnsupportedError(f"{location!r} cannot hold symbolic links; write a copy instead")


def refuse_if_behind_link(entry: Entry) -> None:
    if entry.behind is not None:
        raise link_in_path(entry.behind)


def require_file(path: str, kind: Kind) -> None:
    if kind is Kind.MISSING:
        raise NotFoundError(f"{path!r} does not exist; check the path")
    if kind is not Kind.FILE:
        raise not_a_file(path, kind)


def not_a_directory(path: str, kind: Kind) -> InvalidInputError:
    if kind is Kind.LINK:
        return link_in_path(path)
    return InvalidInputError(
        f"{path!r} is not a directory, so no file can be put in it; delete it first"
    )
