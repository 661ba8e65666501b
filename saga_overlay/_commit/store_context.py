"""What the transactions of one open store share."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from saga_overlay._changes.base import Base
from saga_overlay._commit.groups import Member
from saga_overlay._commit.wait_queue import WaitQueue
from saga_overlay._history.captures import Captured
from saga_overlay._private.folder import Folder
from saga_overlay._private.records import Records
from saga_overlay._private.view import DraftBase
from saga_overlay._recovery.recoverer import Recoverer
from saga_overlay._recovery.rivals import KnownRivals
from saga_overlay._runtime.throttle import Throttle


@dataclass(frozen=True)
class StoreContext:
    recoverer: Recoverer
    follow_links: bool = False
    #: If set, the files are those of this draft.
    draft: Records | None = None
    wait_queue: WaitQueue = field(default_factory=WaitQueue)
    throttle: Throttle = field(default_factory=Throttle)
    #: The small transactions in those two queues, by id. A group may take them along.
    waiting: dict[str, Member] = field(default_factory=dict)
    snapshots: dict[str, Captured] = field(default_factory=dict)

    def renewed(self) -> StoreContext:
        """For another event loop or process."""
        return StoreContext(self.recoverer, self.follow_links, self.draft)

    @property
    def folder(self) -> Folder | None:
        return None if self.draft is None else self.draft.folder

    def files(self, store: Base) -> Base:
        """What its change sets lie on, given what reads the store."""
        draft = self.draft
        return store if draft is None else DraftBase(draft.through(store.backend), store)

    @functools.cached_property
    def rivals(self) -> KnownRivals:
        return KnownRivals(self.recoverer.backend)
