"""An agent's paths, which start with a slash, as paths of a store."""

import errno
import os
from typing import Final

from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import check_prefix, is_reserved
from saga_overlay.backend import Kind

#: What a tool cannot read. A link is among them only where it is not followed.
SPECIAL: Final = (Kind.LINK, Kind.OTHER)


class TraversalError(InvalidInputError):
    """The path could lead out of the root. A framework may treat that apart from other faults."""


def resolve(given: str) -> str:
    """The root is the empty string. The state directory is not found, as if it were not there."""
    if not isinstance(given, str):
        raise InvalidInputError(f"a path must be a str, not {type(given).__name__}")
    if ".." in given:
        raise TraversalError("Path traversal not allowed")
    if any(map(is_reserved, given.split("/"))):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), given)
    return check_prefix(given.lstrip("/"))


def os_error(code: int, path: str, why: str | None = None) -> OSError:
    """What the operating system would raise, but with the path as the agent knows it."""
    return OSError(code, why or os.strerror(code), f"/{path}")


def not_regular(path: str) -> OSError:
    return os_error(errno.ELOOP, path, "Symbolic links and special files are not supported")
