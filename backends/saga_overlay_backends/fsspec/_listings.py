"""Lists the user's files, and within one look lists none of them twice."""

from __future__ import annotations

import contextlib
import os.path
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Final

from saga_overlay.backend import (
    Kind,
    Stat,
    ancestors,
    is_private,
    is_reserved,
    is_valid,
    is_within,
    one_level,
)
from saga_overlay_backends.fsspec._drivers.base import Skip
from saga_overlay_backends.fsspec._remote import Remote

#: From this many paths on, a listing is tried in place of a request for each.
MANY: Final = 8
#: How many listed keys cost about as much as one request.
KEYS_PER_REQUEST: Final = 8
#: A directory that is there only because keys begin with its name. It has no version.
IMPLIED: Final = Stat(kind=Kind.DIRECTORY)

#: The whole listings of the running look, by prefix.
_look: ContextVar[tuple[Listings, dict[str, dict[str, Stat]]] | None]
_look = ContextVar("look", default=None)


def are_siblings(paths: Iterable[str]) -> bool:
    """If so, one short listing is likely to show them all."""
    return len({path.rpartition("/")[0] for path in paths}) == 1


class Listings:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._flat = not remote.driver.directories

    @contextlib.contextmanager
    def one_look(self) -> Iterator[dict[str, dict[str, Stat]]]:
        token = _look.set((self, made := dict[str, dict[str, Stat]]()))
        try:
            yield made
        finally:
            _look.reset(token)

    def some(
        self, prefix: str, most: int | None, skip: Skip | None = None
    ) -> tuple[dict[str, Stat], bool]:
        """As :meth:`Remote.some`."""
        if (known := self._known(prefix)) is not None:
            return known, True
        keys, whole = self._remote.some(prefix, most, skip)
        if skip is one_level and self._remote.driver.lists_hollows:
            folders = [key for key, stat in keys.items() if stat.kind is Kind.DIRECTORY]
            filled = self._remote.each(lambda key: self._remote.some(f"{key}/", 1)[0], folders)
            for key in [key for key, some in zip(folders, filled, strict=True) if not some]:
                del keys[key]
        if (made := self._made()) is not None and whole and skip is not one_level:
            made[prefix] = keys
        return keys, whole

    def survey(
        self, paths: list[str], splits: int = 2, *, shallow: bool = False, patience: int = 1
    ) -> dict[str, Stat | None]:
        """What listings tell of some of the paths. One that turns out too long is given up.

        If ``shallow`` will do, a directory may come without the version of its marker. Paths that
        stand for whole directories are worth more ``patience``.
        """
        if not (paths and self._flat):
            return {}
        prefix = os.path.commonprefix(paths)  # noqa: RUF071 - a listing's prefix is plain text
        # A listing of "a/" says nothing of "a" itself.
        keys, whole = self._known(prefix), True
        if keys is None:
            if len(paths) < MANY:
                return {}
            siblings = shallow and not any("/" in path[len(prefix) :] for path in paths)
            most = len(paths) * KEYS_PER_REQUEST * patience
            keys, whole = self.some(prefix, most, one_level if siblings else None)
        if whole:
            implied = {parent for key in keys for parent in ancestors(key)}
            return {p: keys.get(p) or (IMPLIED if p in implied else None) for p in paths}
        groups = defaultdict(list)
        for path in paths if splits else ():
            groups[path[len(prefix) :].partition("/")[0]].append(path)
        found: dict[str, Stat | None] = {}
        for part in self._remote.each(lambda g: self.survey(g, splits - 1), list(groups.values())):
            found |= part
        return found

    def scan(self, prefix: str, skip: Skip | None) -> dict[str, Kind]:
        def passed_over(path: str, kind: Kind) -> bool:
            # A key such as "a//b" has no path of its own: its normal form is another key.
            return not (is_private(prefix) or is_valid(path)) or (
                skip is not None and skip(path, kind)
            )

        found: dict[str, Kind] = {}
        how = one_level if skip is one_level else passed_over
        for key, stat in self.some(prefix and f"{prefix}/", None, how)[0].items():
            is_state = not prefix and is_reserved(key.partition("/")[0])
            if key == prefix or not is_within(key, prefix) or is_state:
                continue
            parents = [parent for parent in ancestors(key) if len(parent) > len(prefix)]
            for parent in reversed(parents):
                if parent not in found:
                    hidden = passed_over(parent, Kind.DIRECTORY)
                    found[parent] = Kind.SKIPPED if hidden else Kind.DIRECTORY
                if found[parent] is Kind.SKIPPED:
                    break
            else:
                if stat.kind is not Kind.DIRECTORY or key not in found:
                    found[key] = Kind.SKIPPED if passed_over(key, stat.kind) else stat.kind
        return found

    def _made(self) -> dict[str, dict[str, Stat]] | None:
        """Only a bucket's listing is whole whatever it was told to skip."""
        look = _look.get()
        return look[1] if look and look[0] is self and self._remote.driver.versioned else None

    def _known(self, prefix: str) -> dict[str, Stat] | None:
        for start, keys in list((self._made() or {}).items()):
            if prefix.startswith(start):
                return {key: stat for key, stat in keys.items() if key.startswith(prefix)}
        return None
