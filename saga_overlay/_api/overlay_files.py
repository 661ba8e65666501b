"""An overlay inside a transaction."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from saga_overlay._api.files import Files, must_be_awaited
from saga_overlay._api.sources import Opener, Source, SourceOptions
from saga_overlay._api.targets import directory_of
from saga_overlay._model.digests import check_digest
from saga_overlay._model.paths import PathArg, check_prefix
from saga_overlay._model.plans import Plan, check_plan
from saga_overlay._overlay import approval, staging
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._overlay.layout import Into, Layout, several
from saga_overlay._overlay.source import vet
from saga_overlay._runtime.interrupts import io, io_regardless
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Backend


@dataclass(frozen=True, kw_only=True, repr=False)
class Request:
    """A source and its options, as they were given."""

    source: Source
    source_options: SourceOptions = None
    zip_encoding: str | None = None
    into: Into = ""
    prune: bool = False
    exclude: str | Iterable[str] = ()
    expect_digest: str | None = None
    plan: Plan | PathArg | None = None


class OverlayFiles(Files):
    @must_be_awaited
    async def apply_overlay(
        self,
        source: Source,
        *,
        into: Into = "",
        prune: bool = False,
        exclude: str | Iterable[str] = (),
        expect_digest: str | None = None,
        plan: Plan | PathArg | None = None,
        source_options: SourceOptions = None,
        zip_encoding: str | None = None,
    ) -> str:
        """Stage the files of a source that differ from the store's. Returns the source's digest."""
        request = Request(
            source=source,
            source_options=source_options,
            zip_encoding=zip_encoding,
            into=into,
            prune=prune,
            exclude=exclude,
            expect_digest=expect_digest,
            plan=plan,
        )
        monitor, id = self._branch.monitor.fork(), self._branch.saga.id
        async with self._gate, lay_out(request, monitor, [self._branch.backend], own=id) as layout:
            await self._stage_overlay(layout)
            return layout.overlay.digest

    async def _stage_overlay(self, layout: Layout) -> None:
        await staging.stage(layout, self._branch, self._gate.check)


@contextlib.asynccontextmanager
async def lay_out(
    request: Request, monitor: Monitor, targets: Sequence[object] = (), own: str | None = None
) -> AsyncIterator[Layout]:
    """Read a source, and check all that can be checked without the store."""
    given, into, expected, plan = request.plan, request.into, request.expect_digest, None
    expected = None if expected is None else check_digest(expected, "expect_digest")
    into = list(into) if isinstance(into, Iterator) else into
    excludes, encoding = Excludes(request.exclude), request.zip_encoding
    if given is not None:
        plan = await io(lambda: check_plan(given))
        approval.check_targets(plan, len(targets))
        approval.check_options(plan, into, request.prune, excludes, expected)
        excludes, expected = approval.approved_excludes(plan), plan.digest
        encoding = plan.zip_encoding if encoding is None else encoding
    stack = contextlib.ExitStack()
    try:
        mirrors = functools.partial(_mirrors, targets, into if plan is None else plan.into)
        opener = Opener(stack, excludes, encoding, monitor, mirrors)
        overlay = await opener.read(request.source, request.source_options, own)
        await io(lambda: vet(overlay, expected))
        if plan is None:
            yield Layout.of(overlay, into, request.prune)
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
