"""The tools that list files: ``ls`` and ``glob``."""

from __future__ import annotations

import errno
from collections.abc import Callable, Mapping

from saga_overlay._agents.paths import os_error
from saga_overlay._agents.view import Budget, Info, View
from saga_overlay.backend import Kind


async def ls(view: View, directory: str) -> dict[str, Info]:
    """The files and directories that are directly in one, by path."""
    if (kind := (await view.info(directory)).kind) is not Kind.DIRECTORY:
        raise os_error(errno.ENOENT if kind is Kind.MISSING else errno.ENOTDIR, directory)
    return await _describe(view, await view.listing(directory, deep=False))


async def glob(
    view: View, directory: str, matches: Callable[[str], bool], budget: Budget
) -> dict[str, Info]:
    files = await find(view, directory, matches, budget)
    return await _describe(view, dict.fromkeys(files, Kind.FILE))


async def find(
    view: View, directory: str, matches: Callable[[str], bool], budget: Budget
) -> list[str]:
    """The files at any depth whose path from the directory matches, sorted."""
    listing = await view.listing(directory, deep=True, budget=budget)
    files = (path for path, kind in listing.items() if kind is Kind.FILE)
    return sorted(path for path in files if matches(path[len(directory) :].lstrip("/")))


async def _describe(view: View, listing: Mapping[str, Kind]) -> dict[str, Info]:
    """In remote storage a directory has nothing to tell, so it is not asked."""
    wanted = (Kind.FILE, Kind.DIRECTORY) if view.is_local else (Kind.FILE,)
    infos = await view.infos(path for path, kind in listing.items() if kind in wanted)
    return {
        path: info
        for path, kind in listing.items()
        if kind in (Kind.FILE, Kind.DIRECTORY)
        and (info := infos.get(path, Info(kind))).kind is kind
    }
