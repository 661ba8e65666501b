"""The stored files beneath a change set."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from saga_overlay._runtime import interrupts
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Kind, Readable, Skip

_T = TypeVar("_T")


class Base:
    """Reads them as they are. Where the store may be written, a subclass first recovers crashes."""

    def __init__(self, backend: Readable, monitor: Monitor) -> None:
        self.backend = backend
        self.monitor = monitor

    async def look(
        self, paths: list[str], work: Callable[[], _T], stop: Callable[[], None] | None = None
    ) -> _T:
        """Run ``work``, which reads these paths, in a thread. A cancellation calls ``stop``."""
        return await interrupts.look(work, on_interrupt=stop, at=self.backend.location)

    def refresh(self) -> None:
        """Have the next look find the crashes that have happened since the last."""

    def scan(self, prefix: str, skip: Skip | None = None) -> dict[str, Kind]:
        """For the work of :meth:`look`: a listing. Blocks."""
        return self.backend.scan(prefix, skip)
