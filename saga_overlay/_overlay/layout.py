"""Where an overlay's files go, and what pruning may remove."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TypeAlias

from saga_overlay._changes.reads import is_listed
from saga_overlay._changes.refusals import not_a_file, too_many_files
from saga_overlay._changes.spelling import Fold, Spelling
from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError, UnsupportedError
from saga_overlay._model.paths import (
    PathArg,
    ancestors,
    check_path,
    check_prefix,
    is_within,
    join,
    loosely,
)
from saga_overlay._model.plans import Plan
from saga_overlay._overlay import links
from saga_overlay._overlay.folder import SHORT
from saga_overlay._overlay.source import Overlay, SourceFile
from saga_overlay._protocol.claims import Footprint
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import LEAVES, Capabilities, Entry, Kind, Skip

Into: TypeAlias = PathArg | Iterable[PathArg] | Callable[[str], PathArg | Iterable[PathArg]]
Scan: TypeAlias = Callable[[str, Skip], dict[str, Kind]]


@dataclass(frozen=True)
class Layout:
    overlay: Overlay
    #: The source of each target path.
    targets: dict[str, SourceFile]
    prefixes: list[str]
    #: The prefixes to prune, each with what to pass over in it.
    pruned: dict[str, Skip]
    #: Those that pruning leaves: of every mirror, since one may lie inside another.
    directories: set[str]
    #: The source's empty directories, at each prefix.
    empty: list[str]
    #: Where the source's dangling links end, at each prefix.
    loose_ends: list[str]
    into: Into
    #: For each prefix, all the names that it has had. A pattern may use any of them.
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: What was approved, if anything.
    plan: Plan | None = None
    #: The digests that the caller expects the store's files to have. ``None`` is no file.
    expected: Mapping[str, str | None] = field(default_factory=dict)
    #: The storage has no links, so the source's have become copies.
    copies_links: bool = False

    @classmethod
    def of(cls, overlay: Overlay, into: Into, prune: bool) -> Layout:
        given = [] if callable(into) else several(into)
        prefixes = list(dict.fromkeys(map(check_prefix, given)))
        if not (given or callable(into)):
            raise InvalidInputError("into names no prefix; give one, or '.' for the root")
        if prune and (not given or "" in given):
            raise InvalidInputError(
                "prune needs into, to name the directories it may delete from ('.' for the root)"
            )
        if prune and any(".git" in prefix.split("/") for prefix in prefixes):
            raise InvalidInputError("prune never deletes from .git; choose another prefix")
        if prune and not overlay.files:
            raise InvalidInputError(
                f"the source {overlay.origin.name!r} has no files, "
                "so prune would delete everything; check the path"
            )
        if len(prefixes) * len(overlay.files) > limits.FILES:
            raise too_many_files()
        targets: dict[str, SourceFile] = {}
        if callable(into):
            pairs = (
                (check_path(path, new=path != file.path), file)
                for file in overlay.files
                for path in several(into(file.path))
            )
        else:
            pairs = (
                (join(prefix, file.path), file) for prefix in prefixes for file in overlay.files
            )
        for path, file in pairs:
            if len(path) > SHORT:
                check_path(path)
            if (first := targets.setdefault(path, file)) is not file:
                raise InvalidInputError(
                    f"{first.path!r} and {file.path!r} would both go to {path!r}; change into"
                )
        pruned = (
            {prefix: _skipper(overlay, prefix, [prefix]) for prefix in prefixes} if prune else {}
        )
        inner = overlay.tree.directories
        directories = {
            path
            for prefix in pruned
            for path in (prefix, *ancestors(prefix), *(join(prefix, name) for name in inner))
        }
        if callable(into) and overlay.links == "auto" and overlay.tree.links:
            links.check_routed(overlay, targets)
        empty = below_each(prefixes, overlay.tree.empty_directories())
        ends = below_each(prefixes, links.loose_ends(overlay))
        return cls(overlay, targets, prefixes, pruned, directories, empty, ends, into)

    def fitted(self, capabilities: Capabilities, location: str) -> Layout:
        """For a storage that may have no links or no directories."""
        layout, overlay = self, self.overlay
        if overlay.tree.links and not capabilities.links:
            if overlay.links == "keep" or self.plan is not None:
                raise UnsupportedError(
                    f"{location!r} cannot hold symbolic links such as {min(overlay.tree.links)!r}; "
                    "with links='auto' (--links), and a plan that is made for it, they are copied"
                )
            layout = Layout.of(links.with_copies(overlay), self.into, bool(self.pruned))
            layout = dataclasses.replace(layout, expected=self.expected, copies_links=True)
        return layout if capabilities.directories else dataclasses.replace(layout, empty=[])

    def footprint(self) -> Footprint:
        return Footprint(reads=self.expected, writes=self.pruned or [*self.targets, *self.empty])

    def is_in_place(self, stored: Mapping[str, Entry], unwanted: Collection[str]) -> bool:
        """Whether the store's files are already what applying it would make them."""
        return not unwanted and all(file.matches(stored[p]) for p, file in self.targets.items())

    def obstructed(self, stored: Mapping[str, Entry]) -> dict[str, str]:
        """The paths that only following a link would lead to, each with the link.

        Below a prefix that is pruned there are none, as such a link is replaced or deleted.
        """
        found = {}
        for path in () if self.pruned else (*self.targets, *self.empty, *self.loose_ends):
            entry, file = stored[path], self.targets.get(path)
            if entry.behind or (entry.kind is Kind.LINK and not (file and file.link)):
                found[path] = entry.behind or path
        return found

    def check_nesting(self, root: PurePath) -> None:
        """Refuse to copy a source into itself, to prune it away, or to misread an exclusion."""
        origin = self.overlay.origin
        source = origin.place
        for pattern in self.overlay.excludes.patterns:
            if any(
                base
                and base.is_absolute()
                and len(base.parts) > 2
                and pattern.startswith(f"{base}/")
                for base in (source, root)
            ):
                raise InvalidInputError(
                    f"the exclude pattern {pattern!r} is an absolute path; "
                    f"make it relative to the source"
                )
        if source is None:
            return
        if source != root and source.is_relative_to(root):
            inner = source.relative_to(root).as_posix()
            for path, file in self.targets.items():
                if is_within(path, inner) and path != join(inner, file.path):
                    raise InvalidInputError(
                        f"the target {path!r} is inside the source; move the source"
                    )
        for prefix in self.prefixes:
            destination = root / prefix
            if destination == source:
                continue
            if self.overlay.takes_in(destination):
                raise InvalidInputError(
                    f"the target {str(destination)!r} is inside the source; "
                    "exclude it, or choose another"
                )
            if prefix in self.pruned and source.is_relative_to(destination):
                inner = source.relative_to(root).as_posix()
                names = (join(inner, path) for path in ("x", *self.overlay.tree.files))
                for path in [inner] if origin.is_file else names:
                    if is_listed(path, prefix, self.pruned[prefix]):
                        raise InvalidInputError(
                            f"prune would delete the source {origin.name!r}; exclude it, or move it"
                        )

    def listings(self, scan: Scan, monitor: Monitor) -> dict[str, dict[str, Kind]]:
        """What is stored below each prefix to prune. Blocks."""

        def listing(prefix: str, skip: Skip) -> dict[str, Kind]:
            def watchful(path: str, kind: Kind) -> bool:
                monitor.check()
                if not (skipped := skip(path, kind)) and path.count("/") >= limits.PATH_DEPTH:
                    check_path(path)  # It could not be pruned, so go no deeper.
                return skipped

            return scan(prefix, watchful)

        return {prefix: listing(prefix, skip) for prefix, skip in self.pruned.items()}

    def unwanted(self, listings: Iterable[Mapping[str, Kind]]) -> set[str]:
        """The stored files and links that pruning deletes."""
        return {
            check_path(path)
            for listing in listings
            for path in listing.keys() - self.targets.keys()
            if listing[path] in LEAVES and not self._spared(path)
        }

    def check_spelling(self, listing: Mapping[str, Kind], stored: Mapping[str, Entry]) -> None:
        """One directory can ignore case where the root does not. Prune must not fall for that."""
        unlisted = {
            loosely(path): path
            for path, entry in stored.items()
            if entry.kind in LEAVES and path not in listing
        }
        for path in listing if unlisted else ():
            if path not in self.targets and (twin := unlisted.get(loosely(path))):
                raise InvalidInputError(
                    f"this storage takes {path!r} and {twin!r} for one file; rename it first"
                )

    def check_twins(self, fold: Fold) -> None:
        seen: dict[str, str] = {}
        for path in self.targets:
            if (twin := seen.setdefault(fold(path), path)) != path:
                raise InvalidInputError(
                    f"this storage takes {twin!r} and {path!r} for one file; rename or exclude one"
                )

    def spelt(self, spelling: Spelling) -> Layout:
        """With each path as the store has it. Blocks."""
        bases = self.plan.bases if self.plan else ()
        paths = [*self.prefixes, *self.targets, *self.directories, *self.empty, *self.loose_ends]
        return self.renamed(spelling.of([*paths, *self.expected, *bases]).__getitem__)

    def renamed(self, of: Callable[[str], str]) -> Layout:
        targets: dict[str, SourceFile] = {}
        for path, file in self.targets.items():
            first = targets.setdefault(of(path), file)
            if (first.sha256, first.executable) != (file.sha256, file.executable):
                raise InvalidInputError(
                    f"{first.path!r} and {file.path!r} would both go to {of(path)!r}; exclude one"
                )
        aliases: dict[str, tuple[str, ...]] = {}
        for prefix in self.prefixes:
            known = aliases.get(of(prefix), (of(prefix),))
            aliases[of(prefix)] = (*known, *self.aliases.get(prefix, (prefix,)))
        plan = self.plan and dataclasses.replace(
            self.plan,
            bases={of(path): base for path, base in self.plan.bases.items()},
            executable_bases=tuple(map(of, self.plan.executable_bases)),
        )
        return dataclasses.replace(
            self,
            targets=targets,
            prefixes=list(map(of, self.prefixes)),
            pruned={p: _skipper(self.overlay, p, aliases[p]) for p in map(of, self.pruned)},
            aliases=aliases,
            loose_ends=list(map(of, self.loose_ends)),
            directories=set(map(of, self.directories)),
            empty=list(map(of, self.empty)),
            plan=plan,
            expected={of(path): digest for path, digest in self.expected.items()},
        )

    def as_given(self, listing: Mapping[str, Kind], fold: Fold) -> dict[str, Kind]:
        """A listing in which whatever the layout names is spelt as it is there."""
        given = {fold(path): path for path in (*self.directories, *self.targets)}

        def spell(path: str) -> str:
            parent, _, name = path.rpartition("/")
            return given.get(fold(path)) or join(parent and spell(parent), name)

        return {spell(path): kind for path, kind in listing.items()}

    def surplus(self, listing: Mapping[str, Kind]) -> tuple[list[str], list[str]]:
        """The files and the directories of a listing that the source lacks."""
        files: list[str] = []
        needed: set[str] = set()
        for path, kind in listing.items():
            if kind is Kind.DIRECTORY:
                continue
            if kind is Kind.OTHER:
                raise not_a_file(path, kind)
            if path not in self.targets and kind in LEAVES and not self._spared(path):
                files.append(check_path(path))
            elif path not in self.targets:
                needed.update(ancestors(path))
        directories = [
            check_path(path)
            for path, kind in listing.items()
            if kind is Kind.DIRECTORY and path not in needed and path not in self.directories
        ]
        return sorted(files), directories

    def _spared(self, path: str) -> bool:
        """Staged files are in a listing whether excluded or not, and prefixes may nest."""
        return any(
            is_within(path, prefix) and path != prefix and not is_listed(path, prefix, skip)
            for prefix, skip in self.pruned.items()
        )


def obstructing(link: str) -> InvalidInputError:
    return InvalidInputError(
        f"{link!r} is a symbolic link in the target, which is not followed; name what it points "
        "to, prune a directory above it, or from Python and without a plan pass follow_links=True"
    )


def below_each(prefixes: Sequence[str], paths: Sequence[str]) -> list[str]:
    if len(prefixes) * len(paths) > limits.FILES:
        raise too_many_files()
    return [check_path(join(prefix, path)) for prefix in prefixes for path in paths]


def several(value: PathArg | Iterable[PathArg]) -> list[PathArg]:
    if isinstance(value, str | os.PathLike):
        return [value]
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(value)
    raise InvalidInputError(f"into must give a path or several, not {type(value).__name__}")


def _skipper(overlay: Overlay, prefix: str, aliases: Iterable[str]) -> Skip:
    start, excludes = len(prefix) + bool(prefix), overlay.excludes
    from_root = [(name, found) for name in set(aliases) if (found := excludes.from_root(name))]

    def skip(path: str, kind: Kind) -> bool:
        directory = kind is Kind.DIRECTORY
        if path.endswith("/.git") or path == ".git":
            return True
        if excludes.match(inner := path[start:], directory=directory):
            return True
        return bool(from_root) and any(
            patterns.match(join(name, inner), directory=directory) for name, patterns in from_root
        )

    return skip
