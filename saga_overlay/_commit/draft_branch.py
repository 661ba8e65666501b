"""A transaction as it is in a draft: its changes become records, and no file of the store's."""

from __future__ import annotations

import functools

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._commit.branch import Branch
from saga_overlay._commit.outlooks import in_a_draft, outlook_of
from saga_overlay._commit.planner import Planner
from saga_overlay._commit.store_context import StoreContext
from saga_overlay._commit.validation import Validated, validate
from saga_overlay._model.paths import with_ancestors
from saga_overlay._model.results import Change
from saga_overlay._private import heads
from saga_overlay._private.folding import Folding
from saga_overlay._private.records import Records
from saga_overlay._private.view import DraftBase, DraftView
from saga_overlay._protocol.claims import Footprint
from saga_overlay._protocol.history import changes_of
from saga_overlay._protocol.log import BranchLog
from saga_overlay._recovery.recovering_base import RecoveringBase
from saga_overlay.backend import MISSING, Entry, Operation, Outlook, Staging, is_blob


class DraftBranch(Branch):
    def __init__(
        self, id: str, context: StoreContext, base: RecoveringBase, draft: Records
    ) -> None:
        super().__init__(id, context, base)
        self._folder, beneath = draft.folder, DraftBase(draft, base)
        self._view = beneath.backend
        self.changes = ChangeSet(beneath, self, follows=context.follow_links)
        #: What it has done to the draft's files, and where the latest batch begins in that.
        self._drafted: list[Operation] = []
        self._latest = 0

    def footprint(self, *, everything: bool = True) -> Footprint:
        return self.claims_for(super().footprint(everything=everything))

    def claims_for(self, paths: Footprint) -> Footprint:
        return self._folder.claims(paths)

    def take_changes(self) -> tuple[Change, ...]:
        drafted, self._drafted = self._drafted, []
        return super().take_changes() or changes_of(drafted)

    def _outlook(self, *, everything: bool) -> Outlook:
        files = outlook_of(self.changes, everything=everything)
        return in_a_draft(files, outlook_of(self._private, everything=everything), self._folder)

    def _plan_files(self, *, everything: bool) -> list[Staging]:
        changes, view, self._latest = self.changes, self._view, len(self._drafted)
        heads.check(self.backend, self._folder)
        with view.claimed():
            with view.one_look():
                paths = changes.reads.paths(everything=everything)
                scan = functools.partial(view.scan, through=self._claims.scan)
                found = validate(changes, paths, self._monitor, scan)
            if changes.staged:
                next_slot, session = self._slots.__next__, self._session()
                planner = _DraftPlanner(
                    changes, BranchLog(), self._monitor, next_slot, session, found
                )
                plan = planner.plan()
                Folding(view, changes.staged.files, planner.found, self.private).stage(plan)
                self._drafted += [item.operation for item in plan]
        return []

    def _plan(self, changes: ChangeSet, found: Validated) -> list[Staging]:
        """A blob's name has only just been made up, so there is no base to look for."""
        found.bases.update((name, MISSING) for name in changes.staged.files if is_blob(name))
        return super()._plan(changes, found)

    def _published(self, batch: list[Operation]) -> None:
        super()._published([*batch, *self._drafted[self._latest :]])


class _DraftPlanner(Planner):
    backend: DraftView

    def _plan_moves(self) -> None:
        """The stored file stays where it is, so the draft needs a copy."""

    def _look_above(self, directories: list[str]) -> dict[str, Entry]:
        """A directory that only the draft's files imply would take a listing to find."""
        paths = with_ancestors(directories) - {""}
        # Of a directory that the draft does not make, it only matters that no file is in its place.
        return dict(sorted(self.backend.parents(paths, leaves_only=not self._made).items()))
