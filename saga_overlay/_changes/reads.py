"""What a change set has seen of the store, for a commit to check again. No I/O."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from saga_overlay._model.errors import ConflictError, ConflictReason
from saga_overlay._model.paths import ancestors, escaped, is_within
from saga_overlay.backend import LEAVES, Entry, Kind, Operation, Skip


class Reads:
    def __init__(self) -> None:
        #: An entry without a digest says only that the changes rely on its kind.
        self.entries: dict[str, Entry] = {}
        #: The files whose content it has seen, also those that it has changed since.
        self.contents: dict[str, Entry] = {}
        #: The files that were found below each prefix, by what the listing passed over.
        self.listings: dict[str, dict[Skip | None, set[str]]] = {}
        #: Paths that the user gave an ``expect=`` for.
        self.expected: set[str] = set()
        #: For an entry without a digest whose content matters: its version, which stands for that.
        self.versions: dict[str, str] = {}
        #: The paths and prefixes that have been looked at since the last publish.
        self.recent: set[str] = set()

    def __len__(self) -> int:
        return len(self.entries) + len(self.listings)

    def paths(self, *, everything: bool) -> Collection[str]:
        """Those of its entries and listings, or only the recent ones."""
        if everything:
            return {**self.entries, **self.listings}
        return [path for path in self.recent if path in self.entries or path in self.listings]

    def saw(self, path: str, entry: Entry) -> None:
        self.recent.add(path)
        first = self.entries.get(path)
        if first is not None and not agrees(first, entry):
            raise self.conflict([path])
        if first is None or first.sha256 is None:
            self.entries[path] = entry
            if entry.kind is Kind.FILE and entry.sha256:
                self.contents[path] = entry

    def listed(self, prefix: str, skip: Skip | None, found: Mapping[str, Kind]) -> None:
        self.recent.add(prefix)
        # A detached transaction journals these names.
        kinds = _counted(skip)
        files = {escaped(path) for path, kind in found.items() if kind in kinds}
        if moved := self.listings.setdefault(prefix, {}).setdefault(skip, files) ^ files:
            raise ConflictError(ConflictReason.DRIFT, moved)

    def conflict(self, paths: list[str]) -> ConflictError:
        if failed := self.expected.intersection(paths):
            return ConflictError(ConflictReason.FAILED_EXPECTATION, failed)
        return ConflictError(ConflictReason.DRIFT, paths)

    def published(self, operations: Iterable[Operation]) -> None:
        """Take in changes that have reached the store. They are no conflict with these reads."""
        self.recent.clear()
        if not self:
            return
        above: dict[str, list[str]] = {}
        for operation in operations:
            path, parent = operation.path, operation.path.rpartition("/")[0]
            self.entries.pop(path, None)
            self.expected.discard(path)
            self.versions.pop(path, None)
            for prefix in self._forget_directory(parent, above):
                for skip, files in self.listings[prefix].items():
                    kind = operation.after.kind
                    if kind in _counted(skip) and is_listed(path, prefix, skip, kind):
                        files.add(path)
                    else:
                        files.discard(path)

    def _forget_directory(self, path: str, done: dict[str, list[str]]) -> list[str]:
        """Drop its entry and those above it, once. Returns the ones among them that were listed."""
        if path not in done:
            self.entries.pop(path, None)
            outer = self._forget_directory(path.rpartition("/")[0], done) if path else []
            done[path] = [*outer, path] if path in self.listings else outer
        return done[path]


def all_but_files(path: str, kind: Kind) -> bool:
    """The ``skip`` under which a listing's links are recorded."""
    return kind is Kind.FILE


def _counted(skip: Skip | None) -> tuple[Kind, ...]:
    """A plain listing shows no links, so one that comes or goes is no conflict with it."""
    return (Kind.FILE,) if skip is None else LEAVES


def is_listed(path: str, prefix: str, skip: Skip | None, kind: Kind = Kind.FILE) -> bool:
    """Whether a scan of ``prefix`` would show a file at ``path``."""
    if path == prefix or not is_within(path, prefix):
        return False
    inner = (parent for parent in ancestors(path) if len(parent) > len(prefix))
    return skip is None or not (
        skip(path, kind) or any(skip(parent, Kind.DIRECTORY) for parent in inner)
    )


def agrees(seen: Entry, now: Entry) -> bool:
    """Whether two looks at a path could have been at the same content."""
    unknown = seen.sha256 is None or now.sha256 is None
    return seen.kind is now.kind and (unknown or seen.sha256 == now.sha256)
