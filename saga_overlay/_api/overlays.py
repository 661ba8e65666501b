"""The functions that start from a source."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Unpack

from saga_overlay._api.functions import StoreOptions, Target, transaction
from saga_overlay._api.overlay_files import lay_out
from saga_overlay._api.store import OnEvent, check_transaction_options
from saga_overlay._api.targets import local_path
from saga_overlay._engine.interrupts import io
from saga_overlay._engine.monitor import Monitor
from saga_overlay._model.paths import PathArg
from saga_overlay._model.results import Commit
from saga_overlay._overlay.layout import Into


async def apply_overlay(
    source: PathArg,
    target: Target,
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
) -> Commit:
    """Apply a folder's files as one transaction. Files that are the same are not rewritten.

    ``into`` is a prefix, several, or a function from a source path to its target paths. ``prune``
    deletes what the source lacks, below ``into`` only.
    """
    check_transaction_options(label, wait_timeout, on_event)
    layout = await lay_out(source, into, prune, exclude, expect_digest, Monitor("", on_event))
    if (root := local_path(target)) is not None:
        # Before opening it, which would create it.
        await io(lambda: layout.check_nesting(Path(os.path.realpath(os.path.expanduser(root)))))
    async with transaction(
        target,
        label=label,
        undoable=undoable,
        wait_timeout=wait_timeout,
        on_event=on_event,
        **options,
    ) as tx:
        # Claimed before it is compared, so that rival applies queue and do not conflict.
        await tx._driver.reserve(layout.footprint(), briefly=False)
        await tx._stage_overlay(layout)
    assert tx.result is not None
    return tx.result


async def overlay_digest(
    source: PathArg, *, exclude: str | Iterable[str] = (), on_event: OnEvent = None
) -> str:
    """One SHA-256 over the paths and contents of a folder's files."""
    return (await lay_out(source, "", False, exclude, None, Monitor("", on_event))).overlay.digest
