"""The tools that list files: ``ls`` and ``glob``."""

from __future__ import annotations

import errno
from collections.abc import Callable, Mapping

from saga_overlay._agents.paths import os_error
from saga_overlay._agents.view import Budget, Info, View
from saga_overlay._model.paths import as_given
from saga_overlay.backend import LEAVES, Kind


async def ls(view: View, directory: str) -> dict[str, Info]:
    """What is directly in a directory, by path. A link shows as what it leads to."""
    real = await view.locate(directory, new=False)
    if (kind := (await view.info(real)).kind) is not Kind.DIRECTORY:
        raise os_error(errno.ENOENT if kind is Kind.MISSING else errno.ENOTDIR, directory)
    found = await _describe(view, await view.listing(real, deep=False))
    return {as_given(path, real, directory): info for path, info in found.items()}


async def glob(
    view: View, directory: str, matches: Callable[[str], bool], budget: Budget
) -> dict[str, Info]:
    """Links to files are found too. Those to directories are not entered."""
    real = await view.locate(directory, new=False)
    found = await _describe(view, await find(view, real, matches, budget, LEAVES))
    files = {path: info for path, info in found.items() if info.kind is Kind.FILE}
    return {as_given(path, real, directory): info for path, info in files.items()}


async def find(
    view: View,
    directory: str,
    matches: Callable[[str], bool],
    budget: Budget,
    kinds: tuple[Kind, ...] = (Kind.FILE,),
) -> dict[str, Kind]:
    """What lies at any depth, and whose path from the directory matches. It is sorted."""
    listing = await view.listing(directory, deep=True, budget=budget)
    return {
        path: kind
        for path, kind in sorted(listing.items())
        if kind in kinds and matches(path[len(directory) :].lstrip("/"))
    }


async def _describe(view: View, listing: Mapping[str, Kind]) -> dict[str, Info]:
    """In remote storage a directory has nothing to tell, so it is not asked."""
    wanted = (Kind.FILE, Kind.DIRECTORY) if view.is_local else (Kind.FILE,)
    infos = await view.infos(path for path, kind in listing.items() if kind in wanted)
    infos |= await view.behind([path for path, kind in listing.items() if kind is Kind.LINK])
    found = {}
    for path, kind in listing.items():
        info = infos.get(path, Info(kind))
        if info.kind in (Kind.FILE, Kind.DIRECTORY) and kind in (info.kind, Kind.LINK):
            found[path] = info
    return found
