"""Follows the links in a path, staged or stored, as far as they stay inside the root."""

from __future__ import annotations

from saga_overlay._changes.base import Base
from saga_overlay._changes.reads import Reads
from saga_overlay._changes.spelling import Spelling
from saga_overlay._changes.staged import Staged
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.links import StrayLinkError, follow
from saga_overlay._model.paths import normal_form, with_ancestors
from saga_overlay.backend import Entry, Kind


class _UnknownError(Exception):
    """The walk has come to a path that the store has yet to be asked about."""

    def __init__(self, path: str) -> None:
        self.path = path


class Follower:
    """For one path. The result has no link in it, so the backend never has to follow one."""

    def __init__(self, base: Base, spelling: Spelling, path: str) -> None:
        self._base = base
        self._spelling = spelling
        self._path = self._wanted = path
        #: By each spelling that was met: the one that counts, and what is stored there.
        self._known: dict[str, tuple[str, Entry]] = {}

    def attempt(self, staged: Staged, reads: Reads, *, last: bool) -> str | None:
        """The real path, or ``None`` if :meth:`learn` must come first. Each link is a read."""
        passed: dict[str, Entry] = {}

        def target_of(path: str) -> str | None:
            if path not in self._known:
                raise _UnknownError(path)
            name, entry = self._known[path]
            if name in staged.files:
                return None if (file := staged.files[name]) is None else file.link
            if entry.kind is Kind.LINK:
                passed[name] = entry
            return entry.link

        root = self._base.backend.local_root
        try:
            real = follow(self._path, target_of, last=last, root=str(root) if root else None)
        except _UnknownError as unknown:
            self._wanted = normal_form(unknown.path)
            return None
        except StrayLinkError as error:
            raise InvalidInputError(f"{error}; name a path inside the store") from None
        for name, entry in passed.items():
            reads.saw(name, entry)
        return normal_form(real)

    async def learn(self) -> None:
        """The first look takes in the whole path, since most have no link in them."""
        deepest = self._wanted if self._known else self._path
        paths = sorted(with_ancestors([deepest]) - {""} - self._known.keys())

        def look() -> dict[str, tuple[str, Entry]]:
            spelt = self._spelling.of(paths, new=False)
            found = self._base.backend.inspect([*spelt.values()], digest=False)
            return {path: (name, found[name]) for path, name in spelt.items()}

        self._known |= await self._base.look([deepest], look)
