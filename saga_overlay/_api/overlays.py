"""The functions that start from a source."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

from saga_overlay._api.functions import StoreOptions, Target, open_store
from saga_overlay._api.overlay_files import Request, lay_out
from saga_overlay._api.sources import Source, SourceOptions, directory_of, shown
from saga_overlay._api.store import OnEvent, Store, check_transaction_options
from saga_overlay._api.targets import local_path
from saga_overlay._engine.interrupts import io, io_regardless
from saga_overlay._engine.monitor import Monitor
from saga_overlay._model.errors import InvalidInputError, NotFoundError
from saga_overlay._model.paths import PathArg
from saga_overlay._model.plans import Plan
from saga_overlay._model.results import Commit
from saga_overlay._overlay import diffs
from saga_overlay._overlay.freezing import Freezer
from saga_overlay._overlay.git import open_commit
from saga_overlay._overlay.layout import Into, Layout
from saga_overlay._overlay.places import place_of
from saga_overlay._overlay.planning import Baseline, Nothing, make_plan
from saga_overlay.backend import Backend


async def apply_overlay(
    source: Source,
    target: Target,
    *,
    into: Into = "",
    prune: bool = False,
    exclude: str | Iterable[str] = (),
    expect_digest: str | None = None,
    plan: Plan | PathArg | None = None,
    source_options: SourceOptions = None,
    label: str | None = None,
    undoable: bool = False,
    wait_timeout: float = 60.0,
    on_event: OnEvent = None,
    **options: Unpack[StoreOptions],
) -> Commit:
    """Apply a source's files as one transaction. Files that are the same are not rewritten.

    ``into`` is a prefix, several, or a function from a source path to its target paths. ``prune``
    deletes what the source lacks, below ``into`` only. A ``plan`` supplies the options, and is
    refused if the source or the target is no longer as it was.
    """
    check_transaction_options(label, wait_timeout, on_event)
    request = Request(
        source=source,
        source_options=source_options,
        into=into,
        prune=prune,
        exclude=exclude,
        expect_digest=expect_digest,
        plan=plan,
    )
    async with open_both(request, target, on_event, **options) as (layout, store):
        return await commit_layout(
            layout,
            store,
            label=label,
            undoable=undoable,
            wait_timeout=wait_timeout,
            on_event=on_event,
        )


async def plan_overlay(
    source: Source,
    target: Target,
    *,
    into: Into = "",
    prune: bool = False,
    exclude: str | Iterable[str] = (),
    expect_digest: str | None = None,
    git_ref: str | None = None,
    source_options: SourceOptions = None,
    storage_options: Mapping[str, Any] | None = None,
    on_event: OnEvent = None,
) -> Plan:
    """What :func:`apply_overlay` would change. Writes nothing; a missing store is an empty one.

    With ``git_ref`` the bases are the files of that commit, not those on disk.
    """
    request = Request(
        source=source,
        source_options=source_options,
        into=into,
        prune=prune,
        exclude=exclude,
        expect_digest=expect_digest,
    )
    return (await review(request, target, storage_options, on_event, git_ref=git_ref))[0]


async def overlay_digest(
    source: Source,
    *,
    exclude: str | Iterable[str] = (),
    source_options: SourceOptions = None,
    on_event: OnEvent = None,
) -> str:
    """One SHA-256 over the paths and contents of a source's files."""
    request = Request(source=source, source_options=source_options, exclude=exclude)
    async with lay_out(request, Monitor("", on_event)) as layout:
        return layout.overlay.digest


async def freeze_overlay(
    source: Source,
    destination: PathArg,
    *,
    exclude: str | Iterable[str] = (),
    expect_digest: str | None = None,
    source_options: SourceOptions = None,
    on_event: OnEvent = None,
) -> str:
    """Copy a source to a new read-only folder, whole or not at all. Returns the digest."""
    if (path := local_path(destination)) is None:
        raise InvalidInputError(f"the destination {shown(destination)!r} must be a local path")
    freezer, monitor = await io(lambda: Freezer(path)), Monitor("", on_event)
    request = Request(
        source=source, source_options=source_options, exclude=exclude, expect_digest=expect_digest
    )
    async with lay_out(request, monitor) as layout:
        try:
            await io(lambda: freezer.build(layout.overlay, monitor), on_interrupt=monitor.stop)
            await io(freezer.reveal)
        except BaseException:
            await io_regardless(freezer.discard)
            raise
        return layout.overlay.digest


@contextlib.asynccontextmanager
async def open_both(
    request: Request, target: Target, on_event: OnEvent, **options: Unpack[StoreOptions]
) -> AsyncIterator[tuple[Layout, Store]]:
    """The source comes first, since opening the target creates it."""
    async with lay_out(request, Monitor("", on_event)) as layout:
        if (root := await io(lambda: directory_of(target))) is not None:
            await io(lambda: layout.check_nesting(root))
        async with open_store(target, **options) as store:
            yield layout, store


async def commit_layout(
    layout: Layout, store: Store, *, transient: bool = False, **options: Any
) -> Commit:
    async with store.transaction(**options) as tx:
        tx._driver.transient = transient
        # Claimed before it is compared, so that rival applies queue and do not conflict.
        await tx._driver.reserve(layout.footprint(), briefly=False)
        await tx._stage_overlay(layout)
    assert tx.result is not None
    return tx.result


async def review(
    request: Request,
    target: Target,
    storage_options: Mapping[str, Any] | None,
    on_event: OnEvent,
    *,
    git_ref: str | None = None,
    diff: bool = False,
    saved_at: str | None = None,
) -> tuple[Plan, list[str]]:
    """The plan, and if it is wanted the diff of those very bytes."""
    monitor = Monitor("", on_event)

    def compare(layout: Layout, backend: Backend | None) -> tuple[Plan, list[str]]:
        root = directory_of(target) if backend is None else backend.local_root
        if place := root if backend is None else place_of(backend):
            layout.check_nesting(place)
        if saved_at is not None and layout.overlay.takes_in_file(Path(os.path.realpath(saved_at))):
            raise InvalidInputError(
                f"saving the plan at {saved_at!r} would change the source; save it elsewhere"
            )
        store = shown(root or (target if backend is None else backend.location))
        with contextlib.ExitStack() as stack:
            baseline: Baseline = Nothing() if backend is None else backend
            commit = None
            if git_ref is not None:
                if root is None:
                    raise InvalidInputError(f"git_ref needs a local target, not {store!r}")
                baseline = tree = stack.enter_context(open_commit(root, git_ref))
                commit = tree.commit
            plan = make_plan(layout, baseline, monitor, store, commit)
            return plan, diffs.diff(plan, layout, baseline, monitor) if diff else []

    async with lay_out(request, monitor) as layout, contextlib.AsyncExitStack() as stack:
        opening, backend = open_store(target, storage_options=storage_options, read_only=True), None
        with contextlib.suppress(NotFoundError):
            backend = (await stack.enter_async_context(opening))._backend
        return await io(lambda: compare(layout, backend), on_interrupt=monitor.stop)
