"""Where a draft keeps its entries. No I/O."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final

from saga_overlay._changes.spelling import Fold
from saga_overlay._model.errors import InvalidInputError, NotFoundError, StorageError
from saga_overlay._model.paths import ENTRY_SUFFIX, PRIVATE, is_private
from saga_overlay._private.entries import digest_of
from saga_overlay._protocol.claims import Footprint

HEADS: Final = f"{PRIVATE}/heads"
DATA: Final = f"{PRIVATE}/data"
REF_SCHEME: Final = "saga-draft://"
ID: Final = "([0-9a-f]{32})-([0-9a-f]{24})"
#: Deeper names share one level, since an object's key has at most 1,024 bytes.
_LEVELS: Final = 32


@dataclass(frozen=True)
class Folder:
    """One draft. A later draft of the same name has another token, and so shares no entry."""

    #: That of its name.
    digest: str
    token: str
    name: str = field(default="", compare=False)
    fold: Fold | None = field(default=None, compare=False)

    @property
    def heads(self) -> str:
        """The directory that has the head of whichever draft has this name."""
        return f"{HEADS}/{self.digest}"

    @property
    def head(self) -> str:
        return f"{self.heads}/{self.token}{ENTRY_SUFFIX}"

    @functools.cached_property
    def root(self) -> str:
        return f"{DATA}/{self.digest}-{self.token}"

    def below(self, path: str) -> str:
        """The directory with the records of all that is below a path.

        It mirrors the user's tree, so that a claim on it covers what one on the path would.
        """
        return "/".join([f"{self.root}/paths", *map(_hashed, self._names(path)[:_LEVELS])])

    def record(self, path: str) -> str:
        rest = "/".join(self._names(path)[_LEVELS:]) if path.count("/") >= _LEVELS else ""
        return self.below(path) + (f"/{_hashed(rest)}" if rest else "") + ENTRY_SUFFIX

    def blob(self, name: str) -> str:
        return f"{self.root}/blobs/{name}{ENTRY_SUFFIX}"

    def entries(self, paths: Iterable[str]) -> list[str]:
        """What to claim in order to have these paths of the draft."""
        found = []
        for path in paths:
            found += [path] if is_private(path) else [self.below(path)]
            found += [self.record(path)] if path and not is_private(path) else []
        return found

    def claims(self, paths: Footprint) -> Footprint:
        """Those of a transaction on the draft. It only ever reads the store's own files."""
        return Footprint(
            reads=[self.head, *paths.paths, *self.entries(paths.reads)],
            writes=self.entries(paths.writes),
        )

    def whole(self) -> Footprint:
        return Footprint(writes=[self.heads, self.root])

    def ref(self, location: str) -> str:
        return f"{REF_SCHEME}{self.digest}-{self.token}::{location}"

    def gone(self) -> NotFoundError:
        return NotFoundError(
            f"the draft {self.name!r} has been committed or dropped, or is in another store"
            if self.name
            else "the draft that this ref names has been committed or dropped"
        )

    def damaged(self, why: str, path: str | None = None) -> StorageError:
        what = "an entry" if path is None else f"its version of {path!r}"
        remedy = "drop it" if path is None else "discard that file"
        return StorageError(
            f"the draft {self.name!r} is damaged in {what}: {why}; put an intact copy of "
            f"{self.root!r} back, or {remedy}"
        )

    def _names(self, path: str) -> list[str]:
        return (path if self.fold is None else self.fold(path)).split("/") if path else []


def parse_ref(target: object) -> tuple[Folder, str] | None:
    """The draft that a ref names, and its store. ``None`` if the target is no ref."""
    if not (isinstance(target, str) and target.startswith(REF_SCHEME)):
        return None
    if not (found := re.fullmatch(f"{REF_SCHEME}{ID}::(.+)", target, re.DOTALL)):
        raise InvalidInputError("this is no draft's ref; pass draft.ref whole and unchanged")
    return Folder(found[1], found[2]), found[3]


@functools.lru_cache(maxsize=4096)
def _hashed(name: str) -> str:
    return digest_of(name, 16)
