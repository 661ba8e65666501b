"""An overlay inside a transaction."""

from __future__ import annotations

from collections.abc import Iterable

from saga_overlay._api.files import Files, must_be_awaited
from saga_overlay._engine.interrupts import io
from saga_overlay._engine.monitor import Monitor
from saga_overlay._model.digests import check_digest
from saga_overlay._model.paths import PathArg
from saga_overlay._overlay import staging
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._overlay.layout import Into, Layout
from saga_overlay._overlay.source import read_overlay


class OverlayFiles(Files):
    @must_be_awaited
    async def apply_overlay(
        self,
        source: PathArg,
        *,
        into: Into = "",
        prune: bool = False,
        exclude: str | Iterable[str] = (),
        expect_digest: str | None = None,
    ) -> str:
        """Stage the files of a folder that differ from the store's. Returns the folder's digest."""
        async with self._gate:
            monitor = self._driver.monitor.fork()
            layout = await lay_out(source, into, prune, exclude, expect_digest, monitor)
            await self._stage_overlay(layout)
            return layout.overlay.digest

    async def _stage_overlay(self, layout: Layout) -> None:
        await staging.stage(layout, self._driver, self._gate.check)


async def lay_out(
    source: PathArg,
    into: Into,
    prune: bool,
    exclude: str | Iterable[str],
    expect_digest: str | None,
    monitor: Monitor,
) -> Layout:
    """Read a source, and check all that can be checked without the store."""
    expected = None if expect_digest is None else check_digest(expect_digest, "expect_digest")
    excludes = Excludes(exclude)
    overlay = await io(
        lambda: read_overlay(source, excludes, monitor, expected), on_interrupt=monitor.stop
    )
    return Layout.of(overlay, into, prune)
