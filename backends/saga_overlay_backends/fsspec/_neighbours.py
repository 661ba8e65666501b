"""Finds the stores that enclose a root or are nested in it, at no cost where there are none.

A writer may remember that a directory is no store, because a store that is made there later finds
this one by its store id, and raises a flag in it. The flag is in the listing that every
transaction makes anyway. While the flag is set, nothing is remembered.
"""

from __future__ import annotations

import contextlib
import stat
from collections.abc import Callable, Collection
from typing import Final

from saga_overlay.backend import STATE_DIRECTORY, Kind
from saga_overlay_backends.fsspec._listings import Listings
from saga_overlay_backends.fsspec._remote import RejectedError, Remote
from saga_overlay_backends.fsspec._retries import now
from saga_overlay_backends.fsspec._state import FLAG, State

#: Seconds for which that is remembered, since someone may delete the store id.
_GOOD_FOR: Final = 300.0
_REMEMBERED: Final = 100_000
#: How many keys are searched for nested stores, in one that has no flag.
_SEARCHED: Final = 1000
_ABOVE: Final = ".."


class Neighbourhood:
    """A neighbour goes by its path from the root, which for an enclosing one is ``../..``."""

    def __init__(self, remote: Remote, listings: Listings) -> None:
        self._remote = remote
        self._listings = listings
        levels = range(1, remote.driver.depth + 1)
        self._above = ["/".join([_ABOVE] * level) for level in levels]
        self._flagged: set[str] = set()

    def look(self, directories: Collection[str] | None, *, flagged: bool) -> list[str]:
        """Afresh, and writing nothing."""
        if directories is None:
            keys = self._remote.some("", None if flagged else _SEARCHED, _is_state)[0]
            parts = (f"{key}/".partition(f"/{STATE_DIRECTORY}/") for key in keys)
            directories = {root for root, found, _ in parts if found}
        return self._stores([*self._above, *sorted(directories)])

    def meet(
        self, directories: Collection[str], make_store_id: Callable[[], object], *, flagged: bool
    ) -> list[str]:
        """For a writer. Each store that is left out will find this one."""
        plain = self._plain(make_store_id)
        unknown = [
            path for path in (*self._above, *sorted(directories)) if flagged or path not in plain
        ]
        stores = self._stores(unknown)
        plain.update(unknown)
        plain.difference_update(stores)
        for path in [path for path in stores if path not in self._flagged]:
            # Who may not write there can still see its claims, and is found after a while.
            with contextlib.suppress(RejectedError):
                State(self._remote.at(path), "", 0.0).raise_flag()
            self._flagged.add(path)
        return stores

    def _plain(self, make_store_id: Callable[[], object]) -> set[str]:
        """The directories that are known to be no stores."""
        driver = self._remote.driver
        known: dict[object, tuple[float, set[str]]] = driver.memory.setdefault(FLAG, {})
        until, plain = known.get(key := (driver.server, driver.root), (0.0, set()))
        if now() >= until or len(plain) > _REMEMBERED:
            make_store_id()
            for other, (expiry, _) in list(known.items()):
                if now() >= expiry:
                    known.pop(other, None)
            known[key] = now() + _GOOD_FOR, (plain := set())
        return plain

    def _stores(self, paths: list[str]) -> list[str]:
        below = [f"{path}/{STATE_DIRECTORY}" for path in paths if path not in self._above]
        listed = self._listings.survey(below, patience=8)

        def is_store(path: str) -> bool:
            if (key := f"{path}/{STATE_DIRECTORY}") in listed:
                return (found := listed[key]) is not None and found.kind is Kind.DIRECTORY
            try:
                if self._remote.driver.directories and path not in self._above:
                    # From this root, so that no link leads to another's.
                    return (
                        state := self._remote.head(key)
                    ) is not None and state.kind is Kind.DIRECTORY
                return _has_state(self._remote.at(path), enclosing=path in self._above)
            except RejectedError:  # Credentials are often good for one prefix only.
                return False

        found = self._remote.each(is_store, paths)
        return [path for path, yes in zip(paths, found, strict=True) if yes]


def _has_state(remote: Remote, *, enclosing: bool) -> bool:
    if not remote.driver.directories:
        return bool(remote.some(f"{STATE_DIRECTORY}/", 1)[0])
    if (state := remote.head(STATE_DIRECTORY)) is None or state.kind is not Kind.DIRECTORY:
        return False
    # In a place like /tmp, anyone can leave a state directory above files of someone else's.
    root = remote.head("") if enclosing else None
    return not (root and root.attributes and (root.attributes.mode or 0) & stat.S_ISVTX)


def _is_state(path: str, kind: Kind) -> bool:
    return path.rpartition("/")[2] == STATE_DIRECTORY
