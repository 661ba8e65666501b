"""Stages the difference between an overlay and a store."""

import functools
from collections.abc import Callable, Mapping

from saga_overlay._changes.change_set import ChangeSet, OverlayInfo
from saga_overlay._changes.refusals import not_a_file
from saga_overlay._changes.staged import Part, Staged
from saga_overlay._model.paths import ancestors
from saga_overlay._model.results import Phase
from saga_overlay._overlay.approval import check_bases
from saga_overlay._overlay.audience import Audience
from saga_overlay._overlay.layout import Layout
from saga_overlay._overlay.places import place_of
from saga_overlay._runtime.interrupts import io
from saga_overlay.backend import Entry, Kind


async def stage(layout: Layout, changes: ChangeSet, check_open: Callable[[], None]) -> None:
    """Stage all of it or none."""
    backend, monitor = changes.backend, changes.base.monitor.fork()
    if backend.fold is not None:
        layout.check_twins(backend.fold)
        layout = await io(functools.partial(layout.spelt, changes.spelling))
    overlay, targets, plan = layout.overlay, layout.targets, layout.plan

    def compare() -> tuple[dict[str, Entry], dict[str, dict[str, Kind]]]:
        layout.check_nesting(place_of(backend))
        with backend.one_look():
            listings = layout.listings(changes.base.scan, monitor)
            paths = targets.keys() if plan is None else plan.bases.keys()
            tick = monitor.counter(Phase.COMPARING, len(paths))
            return backend.inspect(paths, digest=True, tick=tick), listings

    def take(paths: list[str]) -> dict[str, tuple[Part, Audience]]:
        return {
            path: (
                changes.spooler.take(path, monitor.watch(overlay.content(targets[path]))),
                overlay.audience(targets[path].path),
            )
            for path in monitor.each(Phase.STAGING, paths, len(paths))
        }

    stored, listings = await changes.base.look([*(layout.pruned or targets)], compare, monitor.stop)
    if plan is not None:
        check_bases(plan, stored, layout.unwanted(listings.values()))
        # So that a change between now and the commit is not retryable either.
        changes.reads.expected.update(stored)
    for path, entry in stored.items():
        if entry.kind is Kind.OTHER:
            raise not_a_file(path, entry.kind)
        changes.reads.saw(path, entry)
    differing = {path for path, file in targets.items() if not file.matches(stored[path])}
    parts: dict[str, tuple[Part, Audience]] = {}
    # Other tasks may stage more of these paths while this one waits.
    while rest := [
        path
        for path in targets
        if path not in parts and (path in differing or path in changes.staged.files)
    ]:
        parts |= await io(functools.partial(take, rest), on_interrupt=monitor.stop)
    check_open()
    with changes.all_or_nothing() as staged:
        for prefix, listing in listings.items():
            changes.reads.listed(prefix, layout.pruned[prefix], listing)
            layout.check_spelling(listing, stored)
            _prune(layout, staged, staged.over(prefix, listing))
        for path, (part, (readers, group)) in parts.items():
            bit = targets[path].executable
            staged.write(path, part, executable=bit, readers=readers, group=group, force=True)
    unchanged = len(targets) - len(parts)
    changes.overlay = OverlayInfo(overlay.digest, tuple(overlay.tree.skipped), unchanged)


def _prune(layout: Layout, staged: Staged, listing: Mapping[str, Kind]) -> None:
    files, directories = layout.surplus(listing)
    for path in files:
        staged.put(path, None)
    if layout.plan is not None:
        # A plan shows no directories, so only those go that it empties or needs the place of.
        emptied = {parent for path in files for parent in ancestors(path)}
        going = {
            path
            for path in directories
            if path in emptied or any(name in layout.targets for name in (path, *ancestors(path)))
        }
        staying = {above for path in {*directories} - going for above in ancestors(path)}
        directories = sorted(going - staying)
    for path in directories:
        staged.move_directory(path, None)
