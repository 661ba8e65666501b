"""The blocking functions that start from a source."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import saga_overlay as so
from saga_overlay._api.sources import Source, SourceOptions
from saga_overlay._api.targets import StoreOptions
from saga_overlay._model.paths import PathArg
from saga_overlay._model.results import OnEvent
from saga_overlay._overlay.layout import Into
from saga_overlay._runtime.bridge import open_bridge
from saga_overlay.sync._store import SyncTarget
from saga_overlay.sync._targets import reach


def apply_overlay(
    source: Source,
    target: SyncTarget | list[SyncTarget] | tuple[SyncTarget, ...],
    *,
    into: Into = "",
    prune: bool = False,
    exclude: str | Iterable[str] = (),
    expect_digest: str | None = None,
    plan: so.Plan | PathArg | None = None,
    source_options: SourceOptions = None,
    zip_encoding: str | None = None,
    label: str | None = None,
    undoable: bool = False,
    wait_timeout: float = 60.0,
    on_event: OnEvent = None,
    **options: Unpack[StoreOptions],
) -> so.Commit:
    """See :func:`saga_overlay.apply_overlay`."""
    with reach(target) as (bridge, inner):
        return bridge.call(
            so.apply_overlay,
            source,
            inner,
            into=into,
            prune=prune,
            exclude=exclude,
            expect_digest=expect_digest,
            plan=plan,
            source_options=source_options,
            zip_encoding=zip_encoding,
            label=label,
            undoable=undoable,
            wait_timeout=wait_timeout,
            on_event=on_event,
            **options,
        )


def plan_overlay(
    source: Source,
    target: SyncTarget | list[SyncTarget] | tuple[SyncTarget, ...],
    *,
    into: Into = "",
    prune: bool = False,
    exclude: str | Iterable[str] = (),
    expect_digest: str | None = None,
    git_ref: str | None = None,
    source_options: SourceOptions = None,
    zip_encoding: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    on_event: OnEvent = None,
) -> so.Plan:
    """See :func:`saga_overlay.plan_overlay`."""
    with reach(target) as (bridge, inner):
        return bridge.call(
            so.plan_overlay,
            source,
            inner,
            into=into,
            prune=prune,
            exclude=exclude,
            expect_digest=expect_digest,
            git_ref=git_ref,
            source_options=source_options,
            zip_encoding=zip_encoding,
            storage_options=storage_options,
            on_event=on_event,
        )


def overlay_digest(
    source: Source,
    *,
    exclude: str | Iterable[str] = (),
    source_options: SourceOptions = None,
    zip_encoding: str | None = None,
    on_event: OnEvent = None,
) -> str:
    """See :func:`saga_overlay.overlay_digest`."""
    with open_bridge() as bridge:
        return bridge.call(
            so.overlay_digest,
            source,
            exclude=exclude,
            source_options=source_options,
            zip_encoding=zip_encoding,
            on_event=on_event,
        )


def freeze_overlay(
    source: Source,
    destination: PathArg,
    *,
    exclude: str | Iterable[str] = (),
    expect_digest: str | None = None,
    source_options: SourceOptions = None,
    zip_encoding: str | None = None,
    on_event: OnEvent = None,
) -> str:
    """See :func:`saga_overlay.freeze_overlay`."""
    with open_bridge() as bridge:
        return bridge.call(
            so.freeze_overlay,
            source,
            destination,
            exclude=exclude,
            expect_digest=expect_digest,
            source_options=source_options,
            zip_encoding=zip_encoding,
            on_event=on_event,
        )
