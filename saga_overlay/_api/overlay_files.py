"""An overlay inside a transaction."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Unpack

from saga_overlay._api.files import Files, must_be_awaited
from saga_overlay._api.gate import Gate
from saga_overlay._api.overlay_options import OverlayOptions, check_names
from saga_overlay._api.sources import Opener, Source
from saga_overlay._api.targets import directory_of
from saga_overlay._commit.branch import Branch
from saga_overlay._model.digests import check_digest
from saga_overlay._model.paths import check_prefix
from saga_overlay._model.plans import check_plan
from saga_overlay._overlay import approval, staging
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._overlay.layout import Into, Layout, several
from saga_overlay._overlay.source import vet
from saga_overlay._runtime.interrupts import io, io_regardless
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Backend


class OverlayFiles(Files):
    def __init__(self, branch: Branch, gate: Gate) -> None:
        super().__init__(branch.changes, gate)
        self._branch = branch

    @must_be_awaited
    async def apply_overlay(self, source: Source, **options: Unpack[OverlayOptions]) -> str:
        """Stage the files of a source that differ from the store's. Returns the source's digest."""
        check_names(options, OverlayOptions)
        monitor, id = self._changes.base.monitor.fork(), self._branch.id
        async with (
            self._gate,
            lay_out(source, options, monitor, [self._branch.backend], own=id) as layout,
        ):
            await self._stage_overlay(layout)
            return layout.overlay.digest

    async def _stage_overlay(self, layout: Layout) -> None:
        await staging.stage(layout, self._changes, self._gate.check)


@contextlib.asynccontextmanager
async def lay_out(
    source: Source,
    options: OverlayOptions,
    monitor: Monitor,
    targets: Sequence[object] = (),
    own: str | None = None,
) -> AsyncIterator[Layout]:
    """Read a source, and check all that can be checked without the store."""
    given, into, expected, plan = (
        options.get("plan"),
        options.get("into", ""),
        options.get("expect_digest"),
        None,
    )
    expected = None if expected is None else check_digest(expected, "expect_digest")
    into = list(into) if isinstance(into, Iterator) else into
    excludes, encoding = Excludes(options.get("exclude", ())), options.get("zip_encoding")
    if given is not None:
        plan = await io(lambda: check_plan(given))
        approval.check_targets(plan, len(targets))
        approval.check_options(plan, into, options.get("prune", False), excludes, expected)
        excludes, expected = approval.approved_excludes(plan), plan.digest
        encoding = plan.zip_encoding if encoding is None else encoding
    stack = contextlib.ExitStack()
    try:
        mirrors = functools.partial(_mirrors, targets, into if plan is None else plan.into)
        opener = Opener(stack, excludes, encoding, monitor, mirrors)
        overlay = await opener.read(source, options.get("source_options"), own)
        await io(lambda: vet(overlay, expected))
        if plan is None:
            yield Layout.of(overlay, into, options.get("prune", False))
        else:
            yield approval.approved_layout(plan, overlay, into)
    finally:
        await io_regardless(stack.close)


def _mirrors(targets: Sequence[object], into: Into | Mapping[str, object]) -> list[Path]:
    """The local directories that may have some of the source's files already. Blocks."""
    if callable(into) or isinstance(into, Mapping):
        return []
    backends = [getattr(target, "_backend", target) for target in targets]
    roots = [b.local_root if isinstance(b, Backend) else directory_of(b) for b in backends]
    return [root / check_prefix(prefix) for root in roots if root for prefix in several(into)]
