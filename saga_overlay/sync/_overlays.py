"""The blocking functions that start from a source."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Unpack

import saga_overlay as so
from saga_overlay._api.functions import StoreOptions
from saga_overlay._api.portal import open_portal
from saga_overlay._api.store import OnEvent
from saga_overlay._model.paths import PathArg
from saga_overlay._overlay.layout import Into
from saga_overlay.sync._store import SyncTarget, reach


def apply_overlay(
    source: PathArg,
    target: SyncTarget,
    *,
    into: Into = "",
    prune: bool = False,
    exclude: str | Iterable[str] = (),
    expect_digest: str | None = None,
    label: str | None = None,
    undoable: bool = False,
    wait_timeout: float = 60.0,
    on_event: OnEvent = None,
    **options: Unpack[StoreOptions],
) -> so.Commit:
    """See :func:`saga_overlay.apply_overlay`."""
    with reach(target) as (portal, inner):
        return portal.call(
            so.apply_overlay,
            source,
            inner,
            into=into,
            prune=prune,
            exclude=exclude,
            expect_digest=expect_digest,
            label=label,
            undoable=undoable,
            wait_timeout=wait_timeout,
            on_event=on_event,
            **options,
        )


def overlay_digest(
    source: PathArg, *, exclude: str | Iterable[str] = (), on_event: OnEvent = None
) -> str:
    """See :func:`saga_overlay.overlay_digest`."""
    with open_portal() as portal:
        return portal.call(so.overlay_digest, source, exclude=exclude, on_event=on_event)
