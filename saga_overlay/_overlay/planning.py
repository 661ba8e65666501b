"""Works out what an overlay would change. Everything here blocks, and nothing writes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import BinaryIO, Protocol, final

from saga_overlay._changes.deltas import is_executable
from saga_overlay._changes.refusals import not_a_file
from saga_overlay._changes.spelling import Fold
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import with_ancestors
from saga_overlay._model.plans import Plan
from saga_overlay._model.results import Change, Phase
from saga_overlay._overlay.approval import check_bases
from saga_overlay._overlay.layout import Layout, obstructing
from saga_overlay._overlay.source import SourceFile
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import LEAVES, MISSING, Entry, Kind, Tick


class Baseline(Protocol):
    """The part of a backend that a plan needs."""

    @property
    def fold(self) -> Fold | None: ...
    def inspect(self, paths: Collection[str], *, digest: bool, tick: Tick) -> dict[str, Entry]: ...
    def scan(self, prefix: str, skip: Callable[[str, Kind], bool]) -> dict[str, Kind]: ...
    def open(self, path: str) -> BinaryIO | Kind: ...


@final
class Nothing:
    """A store that does not exist yet."""

    fold = None

    def inspect(self, paths: Collection[str], *, digest: bool, tick: Tick) -> dict[str, Entry]:
        return dict.fromkeys(paths, MISSING)

    def scan(self, prefix: str, skip: Callable[[str, Kind], bool]) -> dict[str, Kind]:
        return {}

    def open(self, path: str) -> Kind:
        return Kind.MISSING


def make_plan(
    layout: Layout, baseline: Baseline, monitor: Monitor, store: str, git_commit: str | None
) -> Plan:
    """If the layout has a plan already, refuse as applying it would."""
    overlay, targets = layout.overlay, layout.targets
    listings = layout.listings(baseline.scan, monitor)
    if (fold := baseline.fold) is not None:
        layout.check_twins(fold)
        listings = {prefix: layout.as_given(found, fold) for prefix, found in listings.items()}
    unwanted = layout.unwanted(listings.values())
    paths = sorted({*targets, *unwanted, *(layout.plan.bases if layout.plan else ())})
    stored = baseline.inspect(paths, digest=True, tick=monitor.counter(Phase.COMPARING, len(paths)))
    others = [
        path for path in (*layout.empty, *layout.loose_ends, *layout.expected) if path not in stored
    ]
    looked = stored | (baseline.inspect(others, digest=True, tick=monitor.tick) if others else {})
    check_bases(layout, looked, unwanted)
    for link in layout.obstructed(looked).values():
        raise obstructing(link)
    changes = []
    for path, entry in stored.items():
        if (file := targets.get(path)) is None:
            if entry.kind in LEAVES:
                changes.append(_change(path, None, entry))
        elif not file.matches(entry):
            changes.append(_change(path, file, entry))
    removed = set(unwanted)
    for listing in listings.values():
        layout.check_spelling(listing, stored)
        removed.update(layout.surplus(listing)[1])
    added = {change.path: stored[change.path] for change in changes if change.kind == "add"}
    _check_room(layout, baseline, added, removed, monitor)
    return Plan(
        digest=overlay.digest,
        bases={path: entry.sha256 for path, entry in stored.items()},
        changes=tuple(changes),
        into=tuple(prefix or "." for prefix in layout.prefixes) or _routes(layout),
        prune=bool(layout.pruned),
        exclude=tuple(overlay.excludes.patterns),
        zip_encoding=overlay.reader.zip_encoding,
        links=overlay.links,
        copies_links=layout.copies_links,
        source_commit=overlay.reader.commit,
        directories=tuple(overlay.tree.empty_directories() if layout.empty else ()),
        executable={f.path: f.executable for f in overlay.files if f.executable is not None},
        executable_bases=tuple(p for p, e in stored.items() if e.sha256 and is_executable(e)),
        store=store,
        git_commit=git_commit,
        skipped=tuple(overlay.tree.skipped),
        unchanged=len(targets) - sum(change.kind != "delete" for change in changes),
    )


def _change(path: str, file: SourceFile | None, base: Entry) -> Change:
    return Change(
        path=path,
        kind="delete" if file is None else "modify" if base.kind in LEAVES else "add",
        size=file.size if file else None,
        sha256=file.sha256 if file else None,
        base_sha256=base.sha256,
        link=file.link if file else None,
    )


def _check_room(
    layout: Layout,
    baseline: Baseline,
    added: Mapping[str, Entry],
    removed: set[str],
    monitor: Monitor,
) -> None:
    """Nobody should review a plan that cannot be applied."""
    for path, entry in added.items():
        if entry.kind is not Kind.MISSING and path not in removed:
            raise not_a_file(path, entry.kind)
    parents = sorted(with_ancestors([*(p.rpartition("/")[0] for p in added), *layout.empty]) - {""})
    for path, entry in baseline.inspect(parents, digest=False, tick=monitor.tick).items():
        in_the_way = entry.kind in (*LEAVES, Kind.OTHER) and path not in removed
        if in_the_way or path in layout.targets:
            raise InvalidInputError(
                f"{path!r} is not a directory, so no file can be put in it; delete it first"
            )


def _routes(layout: Layout) -> dict[str, tuple[str, ...]]:
    routes: dict[str, list[str]] = {}
    for path, file in layout.targets.items():
        routes.setdefault(file.path, []).append(path)
    return {source: tuple(paths) for source, paths in routes.items()}
