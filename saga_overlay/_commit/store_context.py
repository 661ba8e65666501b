"""What the transactions of one open store share."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from saga_overlay._commit.wait_queue import WaitQueue
from saga_overlay._history.captures import Captured
from saga_overlay._recovery.recoverer import Recoverer
from saga_overlay._recovery.rivals import KnownRivals
from saga_overlay._runtime.throttle import Throttle


@dataclass(frozen=True)
class StoreContext:
    recoverer: Recoverer
    follow_links: bool = False
    wait_queue: WaitQueue = field(default_factory=WaitQueue)
    throttle: Throttle = field(default_factory=Throttle)
    snapshots: dict[str, Captured] = field(default_factory=dict)

    def renewed(self) -> StoreContext:
        """For another event loop or process."""
        return StoreContext(self.recoverer, self.follow_links)

    @functools.cached_property
    def rivals(self) -> KnownRivals:
        return KnownRivals(self.recoverer.backend)
