"""Stages the difference between an overlay and a store in a transaction."""

import functools
from collections.abc import Callable

from saga_overlay._changes.staged import Part, not_a_file
from saga_overlay._commit.lock_manager import Branch
from saga_overlay._model.paths import ancestors
from saga_overlay._model.results import Phase
from saga_overlay._overlay.approval import check_bases
from saga_overlay._overlay.audience import Audience
from saga_overlay._overlay.layout import Layout
from saga_overlay._overlay.places import place_of
from saga_overlay._runtime.interrupts import io
from saga_overlay.backend import Entry, Kind


async def stage(layout: Layout, branch: Branch, check_open: Callable[[], None]) -> None:
    """Stage all of it or none."""
    backend, workspace, monitor = branch.backend, branch.workspace, branch.monitor.fork()
    if backend.fold is not None:
        layout.check_twins(backend.fold)
        layout = await io(functools.partial(layout.spelt, branch.spelling))
    overlay, targets, plan = layout.overlay, layout.targets, layout.plan

    def compare() -> tuple[dict[str, Entry], dict[str, dict[str, Kind]]]:
        layout.check_nesting(place_of(backend))
        with backend.one_look():
            listings = layout.listings(branch.scan, monitor)
            paths = targets.keys() if plan is None else plan.bases.keys()
            tick = monitor.counter(Phase.COMPARING, len(paths))
            return backend.inspect(paths, digest=True, tick=tick), listings

    def take(paths: list[str]) -> dict[str, tuple[Part, Audience]]:
        return {
            path: (
                branch.saga.spooler.take(path, monitor.watch(overlay.content(targets[path]))),
                overlay.audience(targets[path].path),
            )
            for path in monitor.each(Phase.STAGING, paths, len(paths))
        }

    stored, listings = await branch.look([*(layout.pruned or targets)], compare, monitor.stop)
    if plan is not None:
        check_bases(plan, stored, layout.unwanted(listings.values()))
        # So that a change between now and the commit is not retryable either.
        workspace.reads.expected.update(stored)
    for path, entry in stored.items():
        if entry.kind is Kind.OTHER:
            raise not_a_file(path, entry.kind)
        workspace.reads.saw(path, entry)
    differing = {path for path, file in targets.items() if not file.matches(stored[path])}
    parts: dict[str, tuple[Part, Audience]] = {}
    # Other tasks may stage more of these paths while this one waits.
    while rest := [
        path
        for path in targets
        if path not in parts and (path in differing or path in workspace.staged.files)
    ]:
        parts |= await io(functools.partial(take, rest), on_interrupt=monitor.stop)
    check_open()
    staged = workspace.staged.copy()
    for prefix, listing in listings.items():
        workspace.reads.listed(prefix, layout.pruned[prefix], listing)
        layout.check_spelling(listing, stored)
        files, directories = layout.surplus(staged.over(prefix, listing))
        for path in files:
            staged.put(path, None)
        if plan is not None:
            # A plan shows no directories, so only those go that it empties or needs the place of.
            emptied = {parent for path in files for parent in ancestors(path)}
            going = {
                path
                for path in directories
                if path in emptied or any(name in targets for name in (path, *ancestors(path)))
            }
            staying = {above for path in {*directories} - going for above in ancestors(path)}
            directories = sorted(going - staying)
        for path in directories:
            staged.move_directory(path, None)
    for path, (part, (readers, group)) in parts.items():
        executable = targets[path].executable
        staged.write(path, part, executable=executable, readers=readers, group=group, force=True)
    workspace.staged = staged
    workspace.overlay = overlay.digest, tuple(overlay.tree.skipped), len(targets) - len(parts)
