"""What transactions that have not committed have done to some paths. It blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import BinaryIO

from saga_overlay._changes.spelling import Spelling
from saga_overlay._history.originals import find_original, from_start
from saga_overlay._history.stillness import Again, visible_claimants, visible_journal
from saga_overlay._model.errors import NotFoundError
from saga_overlay._model.paths import is_private, with_ancestors
from saga_overlay._protocol import history, lifecycle
from saga_overlay._protocol.claims import Footprint
from saga_overlay._protocol.history import Trace
from saga_overlay._recovery.rivals import Paths
from saga_overlay.backend import Backend, Claimant, Entry, Kind, Neighbour, Verdict, temporary_file

_IN_MEMORY = 1 << 20


@dataclass(frozen=True)
class Original:
    """What a path held before one of them changed it."""

    claimant: Claimant
    neighbour: Neighbour | None
    trace: Trace

    @property
    def entry(self) -> Entry:
        return self.trace.operations[0].before


class Undecided:
    """For one short call, since it looks for each neighbouring store only once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._searched: set[str] = set()
        self._neighbours: set[Neighbour] = set()

    def neighbours(self, directories: Collection[str]) -> set[Neighbour]:
        """All that it has met so far, among them those at and above these directories."""
        public = {"", *with_ancestors(path for path in directories if not is_private(path))}
        if new := public - self._searched:
            self._neighbours = self._neighbours.union(self._backend.neighbours(new - {""}))
            self._searched |= new
        return self._neighbours

    def claims_any(self, paths: Collection[str]) -> bool:
        """In this store itself."""
        return bool(self._claimants(self._backend, None, paths))

    def originals(
        self, paths: Collection[str], directories: Collection[str]
    ) -> dict[str, Original]:
        """Those at, above and below the paths, and perhaps others."""
        found: dict[str, Original] = {}
        for neighbour in (None, *self.neighbours(directories)):
            with contextlib.suppress(NotFoundError), self._store(neighbour) as store:
                for claimant in self._claimants(store, neighbour, paths):
                    found |= self._read(store, neighbour, claimant)
        if not (found and self._backend.fold):
            return found
        spelling = Spelling(self._backend)
        spelling.of(paths)
        return {spelt: found[path] for path, spelt in spelling.of(found).items()}

    def open(self, path: str, original: Original, present: BinaryIO | Kind) -> BinaryIO | Kind:
        """``present`` was opened before the original was looked up."""
        if original.entry.kind is not Kind.FILE:
            return original.entry.kind
        read = None if isinstance(present, Kind) else lambda: from_start(present)
        with contextlib.ExitStack() as on_failure, self._store(original.neighbour) as store:
            copy = on_failure.enter_context(temporary_file(_IN_MEMORY))
            if not find_original(
                store, original.claimant.id, original.trace, read, copy.writelines
            ):
                why = f"the committed version of {path!r} is not to be found"
                raise Again(why, original.claimant, original.neighbour)
            on_failure.pop_all()
        copy.seek(0)
        return copy

    def _claimants(
        self, store: Backend, neighbour: Neighbour | None, paths: Collection[str]
    ) -> list[Claimant]:
        if not (claimants := visible_claimants(store)):
            return []
        fold = self._backend.fold
        wanted = Footprint(reads=paths).renamed(fold)
        ours = Paths(neighbour, fold).ours if neighbour else None
        return [
            c for c in claimants if wanted.contested(Footprint.of(c).renamed(ours).renamed(fold))
        ]

    def _read(
        self, store: Backend, neighbour: Neighbour | None, claimant: Claimant
    ) -> dict[str, Original]:
        """One that is in doubt counts as undecided, since what it replaced did commit."""
        journal, log = visible_journal(store, claimant, neighbour)
        if lifecycle.outcome(journal.verdicts) is Verdict.COMMIT:
            return {}
        ours = Paths(neighbour, self._backend.fold).ours if neighbour else str
        return {
            path: Original(claimant, neighbour, trace)
            for trace in history.traces(log)
            if (path := ours(trace.path))
        }

    def _store(self, neighbour: Neighbour | None) -> contextlib.AbstractContextManager[Backend]:
        if neighbour is None:
            return contextlib.nullcontext(self._backend)
        return contextlib.closing(neighbour.open(False))
