"""Stages the difference between an overlay and a store."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias

from saga_overlay._changes.change_set import ChangeSet, OverlayInfo
from saga_overlay._changes.refusals import not_a_file
from saga_overlay._changes.staged import Part, Staged
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import ancestors, as_given, is_within
from saga_overlay._model.results import Phase
from saga_overlay._overlay.approval import check_bases
from saga_overlay._overlay.audience import Audience
from saga_overlay._overlay.layout import Layout, obstructing
from saga_overlay._overlay.places import place_of
from saga_overlay._runtime.interrupts import io
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Entry, Kind

_Listings: TypeAlias = dict[str, dict[str, Kind]]


async def stage(layout: Layout, changes: ChangeSet, check_open: Callable[[], None]) -> None:
    """Stage all of it or none."""
    monitor = changes.base.monitor.fork()
    layout, stored, listings = await _locate_and_compare(layout, changes, monitor)
    overlay, targets = layout.overlay, layout.targets

    def take(paths: list[str]) -> dict[str, tuple[Part, Audience] | None]:
        return {
            path: None
            if (file := targets[path]).link
            else (
                changes.spooler.take(path, monitor.watch(overlay.content(file))),
                overlay.readers_of(file),
            )
            for path in monitor.each(Phase.STAGING, paths, len(paths))
        }

    if layout.plan is not None or layout.expected:
        check_bases(layout, stored, layout.unwanted(listings.values()))
        # So that a change between now and the commit is not retryable either.
        changes.reads.expected.update(stored if layout.plan else layout.expected)
    for path, entry in stored.items():
        if entry.kind is Kind.OTHER:
            raise not_a_file(path, entry.kind)
        changes.reads.saw(path, entry)
    differing = {path for path, file in targets.items() if not file.matches(stored[path])}
    parts: dict[str, tuple[Part, Audience] | None] = {}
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
        for path, content in parts.items():
            file = targets[path]
            if content is None:
                staged.symlink(path, file.link or "")
                continue
            if layout.pruned and (staged.kind(path) or stored[path].kind) is Kind.LINK:
                staged.put(path, None)
            part, (readers, group) = content
            bit = file.executable
            staged.write(path, part, executable=bit, readers=readers, group=group, force=True)
        for path in layout.empty:
            if (staged.kind(path) or stored[path].kind) is not Kind.DIRECTORY:
                staged.make_directory(path, like=path)
    unchanged = len(targets) - len(parts)
    changes.overlay = OverlayInfo(overlay.digest, tuple(overlay.tree.skipped), unchanged)


async def _locate_and_compare(
    layout: Layout, changes: ChangeSet, monitor: Monitor
) -> tuple[Layout, dict[str, Entry], _Listings]:
    """The layout in the store's real paths, what is at those, and the listings to prune."""
    backend, follows = changes.backend, changes.follows and layout.plan is None
    if follows:
        layout = await _follow_prefixes(layout, changes)
    if backend.fold is not None:
        layout.check_twins(backend.fold)
        layout = await io(functools.partial(layout.spelt, changes.spelling))
    stored, listings = await _compare(layout, changes, monitor)
    obstructed = layout.obstructed(stored)
    if follows:
        staged = {path: changes.staged_link_at(path) for path in (*layout.targets, *layout.empty)}
        for path, link in staged.items() if not layout.pruned else ():
            if link:
                obstructed[path] = link
    if obstructed and follows:
        real = {}
        for path in obstructed:
            file = layout.targets.get(path)
            is_link = file is not None and file.link is not None
            # From another directory, a link of the source would lead somewhere else.
            if not (is_link and layout.overlay.links == "auto"):
                real[path] = await changes.locate(path, last=not is_link) or path
        layout = layout.renamed(lambda path: real.get(path, path))
        stored, listings = await _compare(layout, changes, monitor)
        obstructed = layout.obstructed(stored)
    for link in obstructed.values():
        if link not in changes.staged.files:
            raise obstructing(link)
    return layout, stored, listings


async def _follow_prefixes(layout: Layout, changes: ChangeSet) -> Layout:
    expected: dict[str, str | None] = {}
    for path, digest in layout.expected.items():
        if expected.setdefault(name := await changes.locate_file(path), digest) != digest:
            raise InvalidInputError(f"expect_bases gives {name!r} two digests, by way of a link")
    real = {prefix: await changes.locate(prefix) for prefix in layout.prefixes}
    for prefix in layout.pruned:
        holds_link = prefix != real[prefix] and is_within(prefix, real[prefix])
        if holds_link or ".git" in real[prefix].split("/"):
            raise InvalidInputError(
                f"{prefix!r} leads to {real[prefix] or '.'!r}, which prune never reaches by a link"
            )
    if any(prefix != real[prefix] for prefix in real):
        layout = layout.renamed(functools.partial(_below_real, real))
    return dataclasses.replace(layout, expected=expected)


async def _compare(
    layout: Layout, changes: ChangeSet, monitor: Monitor
) -> tuple[dict[str, Entry], _Listings]:
    backend, files = changes.backend, layout.plan.bases if layout.plan else layout.targets
    paths = [*dict.fromkeys([*files, *layout.empty, *layout.loose_ends, *layout.expected])]

    def compare() -> tuple[dict[str, Entry], _Listings]:
        layout.check_nesting(place_of(backend))
        with backend.one_look():
            listings = layout.listings(changes.scan, monitor)
            tick = monitor.counter(Phase.COMPARING, len(paths))
            return backend.inspect(paths, digest=True, tick=tick), listings

    looked_at = [*layout.pruned, *layout.expected] if layout.pruned else paths
    return await changes.base.look(looked_at, compare, monitor.stop)


def _below_real(real: Mapping[str, str], path: str) -> str:
    prefix = next((name for name in (path, *ancestors(path)) if name in real), None)
    return path if prefix is None else as_given(path, prefix, real[prefix])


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
