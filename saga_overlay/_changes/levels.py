"""Lists one directory of a change set, without entering those below it."""

from __future__ import annotations

from dataclasses import dataclass

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._model.paths import is_valid
from saga_overlay.backend import Entry, Kind, one_level

_DIRECTORY = Entry(kind=Kind.DIRECTORY)


@dataclass(frozen=True)
class _Seen:
    """The commit lists again and passes over these, so a new directory shows by its files."""

    directories: frozenset[str]

    def __call__(self, path: str, kind: Kind) -> bool:
        return kind is Kind.DIRECTORY and path in self.directories


async def children(changes: ChangeSet, directory: str) -> dict[str, Kind]:
    changes.refuse_staged_link(directory)
    listed = await changes.base.look([directory], lambda: changes.scan(directory, one_level))
    found: dict[str, Kind] = {
        path: Kind.DIRECTORY if kind is Kind.SKIPPED else kind
        for path, kind in listed.items()
        if is_valid(path)
    }
    directories = frozenset(path for path, kind in found.items() if kind is Kind.DIRECTORY)
    changes.reads.listed(directory, _Seen(directories), listed)
    for path in directories:
        changes.reads.saw(path, _DIRECTORY)
    staged = changes.staged
    for path in {*found, *staged.below(directory, deep=False)}:
        found[path] = staged.kind(path) or found.get(path, Kind.MISSING)
    return {path: kind for path, kind in found.items() if kind is not Kind.MISSING}
