"""The functions that start from a source."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, TypeAlias, Unpack

from saga_overlay._api.checks import check_on_event, check_transaction_options
from saga_overlay._api.functions import open_store
from saga_overlay._api.layouts import lay_out
from saga_overlay._api.overlay_options import (
    ApplyOptions,
    FreezeOptions,
    OverlayOptions,
    PlanOptions,
    SourceOptions,
    check_names,
)
from saga_overlay._api.sources import Source
from saga_overlay._api.store import Store
from saga_overlay._api.targets import (
    StoreOptions,
    Target,
    directory_of,
    local_path,
    share_options,
    shown,
)
from saga_overlay._changes.deltas import Delta
from saga_overlay._changes.reads import Reads
from saga_overlay._commit.lock_manager import remote_of
from saga_overlay._model.errors import InvalidInputError, NotFoundError, SagaError
from saga_overlay._model.paths import PathArg, expand_home
from saga_overlay._model.plans import Plan
from saga_overlay._model.results import Capabilities, Commit, OnEvent
from saga_overlay._overlay.checkout import Checkout
from saga_overlay._overlay.diffs import deltas_of
from saga_overlay._overlay.freezing import Freezer
from saga_overlay._overlay.git import open_commit
from saga_overlay._overlay.layout import Layout
from saga_overlay._overlay.places import place_of
from saga_overlay._overlay.planning import Baseline, Nothing, make_plan
from saga_overlay._private.folder import parse_ref
from saga_overlay._protocol.claims import Footprint
from saga_overlay._runtime.interrupts import io, io_regardless, look
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Readable, Tick

Targets: TypeAlias = Target | list[Target] | tuple[Target, ...]


async def apply_overlay(
    source: Source,
    target: Targets,
    *,
    label: str | None = None,
    undoable: bool = False,
    wait_timeout: float = 60.0,
    on_event: OnEvent = None,
    **options: Unpack[ApplyOptions],
) -> Commit:
    """Copy a tree of files into a store, as one transaction.

    Unchanged files are not rewritten, and read-only ones are replaced, as by rsync. Besides the
    options below, it takes those of ``transaction``.

    Args:
        source: A folder or a zip or tar file at a path or URL, an open store, an fsspec filesystem,
            or a mapping from paths to bytes.
        target: A target, or a list of them that change together. ``storage_options`` go to each
            that is not a directory; if they differ, pass open stores.

    Other Parameters:
        into: Where the files go: a prefix, several, or a function from a source path to its target
            paths. The default is the root. A mapping gives each target its own.
        prune: Delete what the source lacks, below ``into`` only. It needs prefixes that you gave
            (``"."`` for the root) and a source with files. It spares ``.git``, ``.saga``, what is
            excluded, and under a plan the directories that were empty already.
        exclude: Patterns as in ``.gitignore``, relative to the source and to each prefix. ``prune``
            also spares what one names from the store's root.
        expect_digest: Raise ``IntegrityError`` unless the source has this digest.
        expect_bases: Raise ``ConflictError`` unless these paths of the target have these SHA-256
            digests. ``None`` or ``ABSENT`` means no file. Like ``into``, it can map each target to
            its own.
        plan: A ``Plan``, or the path of one. It supplies the options, and is refused if the source
            or the target has changed.
        links: What becomes of symbolic links: ``"keep"``, ``"follow"``, ``"skip"`` or ``"refuse"``.
            The default, ``"auto"``, keeps those that stay inside the source.
        source_ref: Take a folder as this git commit, branch or tag has it.
        source_options: The storage options of a source at a URL.
        zip_encoding: The encoding of a zip file's names, such as ``"cp932"``, if not UTF-8.
    """
    check_transaction_options(label, wait_timeout, on_event)
    own = check_names(options, ApplyOptions)
    opening: dict[str, Any] = {name: value for name, value in options.items() if name not in own}
    async with open_all(source, own, target, on_event, **opening) as parts:
        return await commit_layouts(
            parts,
            label=label,
            undoable=undoable,
            wait_timeout=wait_timeout,
            on_event=on_event,
        )


async def plan_overlay(
    source: Source,
    target: Targets,
    *,
    git_ref: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    on_event: OnEvent = None,
    **options: Unpack[PlanOptions],
) -> Plan:
    """What ``apply_overlay`` would change. It writes nothing, and a missing store counts as empty.

    It takes that function's options for the overlay, except ``plan`` and ``expect_bases``. With
    ``git_ref`` the source is compared with the files of that commit, and not with those on disk. If
    a crash has left some of the files half changed, it raises ``RecoveryRequiredError``.
    """
    own = check_names(options, PlanOptions)
    return (await review(source, own, target, storage_options, on_event, git_ref=git_ref))[0]


async def overlay_digest(
    source: Source,
    *,
    on_event: OnEvent = None,
    **options: Unpack[SourceOptions],
) -> str:
    """One SHA-256 over the paths and contents of a source's files and links.

    The same files give the same digest from each kind of source. It takes ``exclude``, ``links``,
    ``source_ref``, ``source_options`` and ``zip_encoding``, as ``apply_overlay`` does.
    """
    own = check_names(options, SourceOptions)
    async with lay_out(source, own, _monitor(on_event)) as [layout]:
        return layout.overlay.digest


async def freeze_overlay(
    source: Source,
    destination: PathArg,
    *,
    on_event: OnEvent = None,
    **options: Unpack[FreezeOptions],
) -> str:
    """Copy a source to a new read-only local folder, whole or not at all, and return its digest.

    It takes ``expect_digest`` and the options of ``overlay_digest``. The copy is flushed, read back
    and then renamed into place, and never overwrites. It keeps executable bits, and lets in no more
    readers than the source does. ``kill -9`` can leave a ``.freeze-*.partial`` folder beside the
    destination. To delete a copy, ``chmod -R u+w`` it first.
    """
    if (path := await io(lambda: local_path(destination))) is None:
        raise InvalidInputError(f"the destination {shown(destination)!r} must be a local path")
    freezer, monitor = await io(lambda: Freezer(path)), _monitor(on_event)
    own = check_names(options, FreezeOptions)
    async with lay_out(source, own, monitor) as [layout]:
        try:
            await io(lambda: freezer.build(layout.overlay, monitor), on_interrupt=monitor.stop)
            await io(freezer.reveal)
        except BaseException:
            await io_regardless(freezer.discard)
            raise
        return layout.overlay.digest


@contextlib.asynccontextmanager
async def open_all(
    source: Source,
    overlay: OverlayOptions,
    target: Targets,
    on_event: OnEvent,
    draft: str | None = None,
    /,
    **options: Unpack[StoreOptions],
) -> AsyncIterator[list[tuple[Layout, Store]]]:
    """The source comes first, since opening a target creates it. Each may stand for a ``draft``."""
    targets, stores = _several(target), []
    # An iterator would be used up by the first target.
    common: dict[str, Any] = {
        name: list(value) if isinstance(value, Iterator) else value
        for name, value in options.items()
    }
    given = common.pop("storage_options", None)
    async with (
        lay_out(source, overlay, _monitor(on_event), targets) as layouts,
        contextlib.AsyncExitStack() as stack,
    ):
        roots = await io(lambda: _check_roots(layouts, targets))
        for one, own in zip(targets, share_options(roots, given), strict=True):
            opening = open_store(one, storage_options=own, **common)
            stores.append(await stack.enter_async_context(opening))
        _check_apart([place_of(store._backend) for store in stores])
        if draft is not None:
            stores = [
                await stack.enter_async_context(open_store(await s.draft(draft))) for s in stores
            ]
        yield list(zip(layouts, stores, strict=True))


async def commit_layouts(
    parts: Sequence[tuple[Layout, Store]], *, transient: bool = False, **options: Any
) -> Commit:
    async with parts[0][1].transaction(**options) as tx:
        tx._coordinator.transient = transient
        views = [tx, *[await tx.join(store) for _, store in parts[1:]]]
        layouts = {
            view: layout.fitted(store.capabilities, store.location)
            for view, (layout, store) in zip(views, parts, strict=True)
        }
        # Claimed before it is compared, so that rival applies queue and do not conflict.
        wanted = {
            v._branch: v._branch.claims_for(layout.footprint()) for v, layout in layouts.items()
        }
        await tx._coordinator.locks.reserve(wanted, briefly=False)
        for view, layout in layouts.items():
            await view._stage_overlay(layout)
        if not any(branch.changes.staged for branch in wanted):
            for branch in wanted:
                # It was compared under the claims, and nothing is built on that.
                if branch.backend.local_root is None and not branch.base.nested:
                    branch.changes.reads = Reads()
    for _, store in parts:
        if store._backend.local_root is None:
            with contextlib.suppress(SagaError):  # It is only a cache.
                await look(store._backend.save_index, at=store.location)
    assert tx.result is not None
    return tx.result


async def review(
    source: Source,
    overlay: OverlayOptions,
    target: Targets,
    storage_options: Mapping[str, Any] | None,
    on_event: OnEvent,
    *,
    git_ref: str | None = None,
    diff: Callable[[list[Delta], Tick], list[str]] | None = None,
    saved_at: str | None = None,
    draft: str | None = None,
) -> tuple[Plan, list[list[str]]]:
    """The plan, and if it is wanted each target's diff, of those very bytes."""
    monitor, targets = _monitor(on_event), _several(target)

    def compare(
        layout: Layout, target: Target, root: Path | None, backend: Readable | None
    ) -> tuple[Plan, list[str]]:
        store = shown(root or (target if backend is None else backend.location))
        if backend is not None:
            layout.check_nesting(place_of(backend))
        new = Capabilities(links=root is not None, directories=root is not None)
        layout = layout.fitted(new if backend is None else backend.capabilities, store)
        with contextlib.ExitStack() as stack:
            baseline: Baseline = Nothing() if backend is None else backend
            commit = None
            if backend is not None:
                stack.enter_context(backend.one_look())
            if git_ref is not None and root is not None:
                tree = stack.enter_context(open_commit(root, git_ref, baseline.fold))
                baseline, commit = Checkout(tree, baseline), tree.commit
            plan = make_plan(layout, baseline, monitor, store, commit)
            if diff is None:
                return plan, []
            return plan, diff(deltas_of(plan, layout, baseline, monitor.tick), monitor.tick)

    def compare_all() -> tuple[Plan, list[list[str]]]:
        source = layouts[0].overlay
        if saved_at and source.takes_in_file(Path(os.path.realpath(expand_home(saved_at)))):
            raise InvalidInputError(
                f"saving the plan at {saved_at!r} would change the source; save it elsewhere"
            )
        _check_apart([place_of(backend) for backend in backends if backend is not None])
        places = [b.local_root if b else root for b, root in zip(backends, roots, strict=True)]
        if git_ref is not None and not any(places):
            names = ", ".join(
                repr(b.location if b else shown(t)) for b, t in zip(backends, targets, strict=True)
            )
            raise InvalidInputError(f"git_ref needs a local target, not {names}")
        made = list(map(compare, layouts, targets, places, backends))
        first, *others = [plan for plan, _ in made]
        return dataclasses.replace(first, joined=tuple(others)), [lines for _, lines in made]

    async with (
        lay_out(source, overlay, monitor, targets) as layouts,
        contextlib.AsyncExitStack() as stack,
    ):
        roots, backends = await io(lambda: _check_roots(layouts, targets)), list[Readable | None]()
        shared = share_options(roots, storage_options)
        for one, options, layout in zip(targets, shared, layouts, strict=True):
            backends.append(None)
            # A store that is missing is an empty one, but a draft that has ended is not.
            with contextlib.suppress(*() if parse_ref(one) else [NotFoundError]):
                opening = open_store(one, storage_options=options, read_only=True)
                backends[-1] = (store := await stack.enter_async_context(opening))._files
                with contextlib.suppress(NotFoundError):
                    if draft is not None:
                        backends[-1] = (await store.draft(draft, create=False))._files
                if git_ref is None or store._backend.local_root is None:
                    await store._context.recoverer.refuse_if_crashed(
                        Footprint(reads=layout.footprint().paths)
                    )
        return await look(
            compare_all,
            on_interrupt=monitor.stop,
            at=remote_of(filter(None, backends)),
        )


def _monitor(on_event: OnEvent) -> Monitor:
    """For work outside a transaction, so its events have no id."""
    check_on_event(on_event)
    return Monitor("", on_event)


def _several(target: Targets) -> list[Target]:
    targets = list(target) if isinstance(target, list | tuple) else [target]
    if not targets:
        raise InvalidInputError("the list of targets is empty; name one")
    return targets


def _check_roots(layouts: Sequence[Layout], targets: Sequence[Target]) -> list[Path | None]:
    """The directory of each target that is plainly one. Blocks."""
    roots = list(map(directory_of, targets))
    for layout, root in zip(layouts, roots, strict=True):
        if root is not None:
            layout.check_nesting(root)
    _check_apart(list(filter(None, roots)))
    return roots


def _check_apart(places: Sequence[PurePath]) -> None:
    for one, other in itertools.permutations(places, 2):
        # Equal URLs may lead to different servers. If they do not, the transaction finds out.
        if one.is_relative_to(other) and (one != other or one.is_absolute()):
            raise InvalidInputError(
                f"the targets {str(one)!r} and {str(other)!r} overlap; "
                "name one target, and give into for each place in it"
            )
