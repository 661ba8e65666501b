"""Says which files the arguments of a call on several files mean, by fsspec's conventions."""

from __future__ import annotations

import glob
import posixpath
from collections.abc import Callable
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import other_paths

from saga_overlay._model.errors import InvalidInputError


def pattern_of(fs: AbstractFileSystem, path: str) -> str | None:
    """``None`` if it is a plain name. What exists under its very name is no pattern."""
    if not glob.has_magic(path):
        return None
    names = path.split("/")
    for count in range(len(names), 0, -1):
        if glob.has_magic(names[count - 1]) and fs.lexists(start := "/".join(names[:count])):
            rest = "/".join(names[count:])
            return f"{glob.escape(start)}/{rest}" if glob.has_magic(rest) else None
    return path


def expand(
    fs: AbstractFileSystem, path: str, *, recursive: bool, maxdepth: int | None, literal: bool
) -> set[str]:
    tops = [path]
    if not literal and (pattern := pattern_of(fs, path)) is not None:
        tops = fs.glob(pattern, maxdepth=maxdepth)
        maxdepth = maxdepth and maxdepth - 1
    elif recursive and not fs.lexists(path):
        return set()
    found = set(tops)
    if recursive and maxdepth != 0:
        for top in tops:
            found.update(fs.find(top, maxdepth=maxdepth, withdirs=True))
    return found


def pairs(
    fs: AbstractFileSystem,
    source: Any,
    target: Any,
    *,
    recursive: bool,
    maxdepth: int | None,
    is_directory: Callable[[str], bool],
) -> list[tuple[str, str]]:
    """What is copied or moved where. ``is_directory`` is asked about the target."""
    if isinstance(target, list):
        if not isinstance(source, list):
            source = fs.expand_path(source, recursive=recursive, maxdepth=maxdepth)
        if len(source) != len(target):
            raise InvalidInputError(f"there are {len(source)} sources for {len(target)} targets")
        return list(zip(fs._strip_protocol(source), target, strict=True))
    paths = fs.expand_path(source, recursive=recursive, maxdepth=maxdepth)
    if isinstance(source, list):
        return [(path, posixpath.join(target, posixpath.basename(path))) for path in paths]
    if not recursive or maxdepth is not None:
        paths = [path for path in paths if not fs.isdir(path)]
    name = fs._strip_protocol(source)
    if pattern_of(fs, name) is not None:
        # fsspec takes a path without any slash for its own parent.
        rooted = [f"/{path.lstrip('/')}" for path in paths]
        below = other_paths(rooted, "/.", exists=len(paths) == 1) if paths else []
        return [(old, _join(target, new[2:])) for old, new in zip(paths, below, strict=True)]
    into = target.endswith("/") or is_directory(target)
    if into and not (source.endswith("/") and fs.isdir(name)):
        target = _join(target, posixpath.basename(name))
    return [(path, _join(target, path[len(name) :])) for path in paths]


def _join(directory: str, rest: str) -> str:
    return posixpath.join(directory, rest.lstrip("/")) if rest.strip("/") else directory
