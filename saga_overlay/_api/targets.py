"""Finds the backend for a path or URL, by entry point."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Final

from saga_overlay._model.errors import InvalidInputError, UnsupportedError
from saga_overlay.backend import Backend, OpenOptions

_GROUP: Final = "saga_overlay.backends"
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)(?:::.*)?://")


def open_backend(target: object, options: OpenOptions) -> Backend:
    """Blocks."""
    name = os.fspath(target) if isinstance(target, os.PathLike) else target
    if not isinstance(name, str):
        raise InvalidInputError(
            f"a target is a path, a URL, a Backend or a Store, not {type(target).__name__}"
        )
    if not name or "\0" in name:
        raise InvalidInputError(f"the target {name!r} is not a path; use '.' for this directory")
    url = _SCHEME.match(name)
    return _opener(url[1].lower() if url else "file")(name, options)


def local_path(target: object) -> Path | None:
    """The target, if it is plainly a path."""
    name = os.fspath(target) if isinstance(target, os.PathLike) else target
    plain = isinstance(name, str) and name and "\0" not in name and not _SCHEME.match(name)
    return Path(str(name)) if plain else None


@functools.cache
def _opener(scheme: str) -> Callable[[str, OpenOptions], Backend]:
    from importlib.metadata import entry_points

    installed = entry_points(group=_GROUP)
    if scheme not in installed.names:
        known = ", ".join(f"{name}://" for name in sorted(installed.names))
        raise UnsupportedError(
            f"no backend is installed for {scheme}://; "
            + (f"use a local path or one of {known}" if known else "install saga-overlay with pip")
        )
    opener: Callable[[str, OpenOptions], Backend] = installed[scheme].load()
    return opener
