"""One spelling for each file, where the storage ignores letter case or Unicode form."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeAlias

from saga_overlay._changes.reads import Reads
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import is_private, join
from saga_overlay.backend import Kind, Readable

Fold: TypeAlias = Callable[[str], str]


class Spelling:
    """A name that is stored keeps its spelling. A new one is spelt as it was first written."""

    def __init__(self, backend: Readable) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        #: The names in each directory that has been listed, by their folded form.
        self._stored: dict[str, dict[str, str]] = {}
        self._new: dict[str, str] = {}
        self._spelt: dict[str, str] = {"": ""}

    def of(self, paths: Iterable[str], *, new: bool = True) -> dict[str, str]:
        """Unless they may be ``new``, they do not decide how a later one is spelt. Blocks."""
        if self._backend.fold is None:
            return {path: path for path in paths}
        with self._lock:
            return {path: path if is_private(path) else self._spell(path, new) for path in paths}

    def update(self, reads: Reads) -> None:
        """A name that was found missing may have been written since, in another spelling."""
        if self._backend.fold is not None:
            of = self.of([*reads.entries, *reads.listings], new=False)
            reads.entries = {of[path]: entry for path, entry in reads.entries.items()}
            reads.expected = {of.get(path, path) for path in reads.expected}
            reads.recent = {of.get(path, path) for path in reads.recent}
            listings, reads.listings = reads.listings, {}
            for prefix, found in listings.items():
                reads.listings.setdefault(of[prefix], {}).update(found)

    def _spell(self, given: str, new: bool) -> str:
        if (spelt := self._spelt.get(given)) is None:
            parent, _, name = given.rpartition("/")
            spelt = self._choose(self._spell(parent, new), name, new)
            if new:
                self._spelt[given] = spelt
        return spelt

    def _choose(self, directory: str, name: str, new: bool) -> str:
        backend, path = self._backend, join(directory, name)
        fold = backend.fold
        assert fold is not None
        if directory not in self._stored:
            try:
                listing = backend.scan(directory, lambda *_: True)
            except InvalidInputError:  # It is a link, which whoever uses the path will be told.
                listing = {}
            self._stored[directory] = {fold(found): found for found in listing}
        if (stored := self._stored[directory].get(fold(path))) is None:
            return (self._new.setdefault if new else self._new.get)(fold(path), path)
        # No folding agrees with every file system on every letter, so the storage decides.
        if stored != path:
            found = backend.inspect([path, stored], digest=False)
            if found[path].kind is Kind.MISSING and found[stored].kind is not Kind.MISSING:
                return path
        return stored
