"""The tools that list files: ``ls`` and ``glob``."""

from __future__ import annotations

import errno
from collections.abc import Mapping
from typing import NamedTuple

from saga_overlay._agents.paths import os_error
from saga_overlay._agents.view import Budget, Info, View
from saga_overlay._agents.walk import Pattern, Walk
from saga_overlay._model.errors import StorageError
from saga_overlay._model.paths import as_given
from saga_overlay.backend import LEAVES, Kind


class Globbed(NamedTuple):
    files: dict[str, Info]
    #: The files and directories that were passed over, and why.
    problems: dict[str, Exception]


async def locate_directory(view: View, directory: str) -> str:
    real = await view.locate(directory, new=False)
    if (kind := (await view.info(real)).kind) is not Kind.DIRECTORY:
        raise os_error(errno.ENOENT if kind is Kind.MISSING else errno.ENOTDIR, directory)
    return real


async def ls(view: View, directory: str) -> dict[str, Info]:
    """What is directly in a directory, by path. A link shows as what it leads to."""
    real = await locate_directory(view, directory)
    listing = await view.listing(real, deep=False)
    found, denied = await _describe_permitted(view, listing)
    found |= {path: Info(listing[path]) for path in denied}
    return {as_given(path, real, directory): info for path, info in found.items()}


async def glob(view: View, directory: str, pattern: Pattern, budget: Budget) -> Globbed:
    """Links to files are found too. Those to directories are not entered."""
    real = await view.locate(directory, new=False)
    walk = await Walk.begin(view, real, pattern, budget)
    await walk.run()
    paths = walk.files(LEAVES)
    if not paths and pattern.name:
        paths = walk.files(LEAVES, ignored=True)  # Such as "*.log", which can only mean those.
    found, denied = await _describe_permitted(view, paths)
    return Globbed(
        {as_given(p, real, directory): i for p, i in found.items() if i.kind is Kind.FILE},
        {as_given(p, real, directory): why for p, why in (walk.problems | denied).items()},
    )


async def _describe_permitted(
    view: View, listing: Mapping[str, Kind]
) -> tuple[dict[str, Info], dict[str, Exception]]:
    """A directory may give its names and no more, and a link may lead into a closed one."""
    try:
        return await _describe(view, listing), {}
    except StorageError as error:
        if not isinstance(error.__cause__, PermissionError):
            raise
        if len(entries := list(listing.items())) == 1:
            return {}, dict.fromkeys(listing, error)
    first = await _describe_permitted(view, dict(entries[: len(entries) // 2]))
    second = await _describe_permitted(view, dict(entries[len(entries) // 2 :]))
    return first[0] | second[0], first[1] | second[1]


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
