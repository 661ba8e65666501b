"""One target as one client sees it, and what that client has seen of its files."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import anyio

from saga_overlay._agents.operations import Operation, RefusalError
from saga_overlay._agents.paths import SPECIAL, not_regular, os_error
from saga_overlay._agents.seen import apply_guarded
from saga_overlay._agents.view import View
from saga_overlay._api.base_store import WAIT, BaseStore
from saga_overlay._api.store import Store
from saga_overlay._api.transaction import Transaction
from saga_overlay._changes.base import Base
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._model import limits
from saga_overlay._model.errors import ConflictError, InvalidInputError, NotFoundError
from saga_overlay._model.paths import escaped, normal_form
from saga_overlay._model.results import Commit
from saga_overlay.backend import Kind

_T = TypeVar("_T")


class Workspace:
    """No transaction outlasts a call, so a client that goes away leaves none open."""

    def __init__(self, store: Store, given: str, draft: str | None) -> None:
        self.store, self.draft = store, draft
        self.local_root = store._backend.local_root
        #: Its absolute path or its URL, and any other name that the client may have for it.
        self.names = [str(self.local_root or store.location)]
        if self.local_root is not None and "://" not in given:
            self.names.append(os.path.abspath(os.path.expanduser(given)))
        #: By real path, the SHA-256 of what the client has read or written there.
        self.seen: dict[str, str | None] = {}
        #: The client's own commits that it has not undone, oldest first.
        self.commits: list[str] = []
        # So that what the client has seen changes in the order of its commits.
        self._changing = anyio.Lock()

    def show(self, path: str) -> str:
        return f"{self.names[0].rstrip('/')}/{escaped(path)}" if path else self.names[0]

    async def target(self) -> BaseStore:
        """Once a person has committed or dropped the draft, the client goes on in a new one."""
        if self.draft is None:
            return self.store
        return await self.store.draft(self.draft, create=not self.store._read_only)

    async def view(self, *, strict: bool = False) -> View:
        base = (await self.target())._committed_base(WAIT, strict=strict)
        return View(ChangeSet(base, follows=True))

    async def read(
        self,
        name: str,
        work: Callable[[Iterator[bytes]], _T],
        is_full: Callable[[_T], bool] = lambda _: True,
    ) -> _T:
        """Hand a file to ``work`` in pieces. From then on the client counts as having seen it.

        A look at some lines, such as the next page, does not show what has changed in the others.
        So a read takes the place of an earlier one only if ``is_full`` says so of its result.
        """
        view = await self.view(strict=True)
        found, digest = await view.stream(path := await view.locate(name, new=False), work)
        if isinstance(found, Kind):
            self.seen[path] = digest
            code = errno.EISDIR if found is Kind.DIRECTORY else errno.ENOENT
            raise not_regular(name) if found in SPECIAL else os_error(code, name)
        if isinstance(found, UnicodeError):
            raise found
        if path not in self.seen or is_full(found):
            self.seen[path] = digest
        return found

    async def apply(
        self,
        label: str,
        operation: Operation,
        check: Callable[[View], Awaitable[None]] | None = None,
    ) -> None:
        """Commit a write or a delete, unless it would lose a change that was not seen."""
        # A read that ends while this waits was no part of the model's decision.
        seen = dict(self.seen)

        async def work(tx: Transaction) -> dict[str, str | None]:
            view = View(tx._changes)
            if check is not None:
                await check(view)
            return dict((await apply_guarded(operation, view, seen)).seen)

        await self.change(label, work, then=self.seen.update)

    async def edit(
        self, label: str, stage: Callable[[Transaction], Awaitable[None]], *, is_dry_run: bool
    ) -> str:
        """Commit what ``stage`` stages, and return the diff.

        A transaction also reads what others have published and may yet take back. A commit checks
        that, but a dry run or a refusal would show it. So those come from the committed files,
        which take longer to read.
        """

        async def quickly(tx: Transaction) -> str | None:
            with contextlib.suppress(ConflictError, InvalidInputError, NotFoundError, RefusalError):
                await stage(tx)
                return await tx.diff()
            await tx.rollback()
            return None

        async def on_committed_files(tx: Transaction) -> str:
            with _lying_on(tx._changes, (await self.target())._committed_base(WAIT, strict=True)):
                await stage(tx)
                diff = await tx.diff()
            if is_dry_run:
                await tx.rollback()
            return diff

        diff = None if is_dry_run else await self.change(label, quickly)
        return await self.change(label, on_committed_files) if diff is None else diff

    async def change(
        self,
        label: str,
        work: Callable[[Transaction], Awaitable[_T]],
        *,
        then: Callable[[_T], None] | None = None,
    ) -> _T:
        """Run ``work`` as one transaction, again after a conflict. ``then`` follows its commit."""

        async def attempt(tx: Transaction) -> tuple[Transaction, _T]:
            return tx, await work(tx)

        async with self._changing:
            target, label = await self.target(), label[: limits.LABEL_CHARS]
            tx, result = await target.run(attempt, label=label, undoable=self.draft is None)
            self.committed(tx.result)
            if then is not None:
                then(result)
            return result

    def committed(self, commit: Commit | None) -> None:
        """The client knows the outcome of its own change, unless it had missed an earlier one."""
        if commit is None or not commit.changes:
            return
        for change in commit.changes:
            if change.path not in self.seen:
                if change.sha256 is not None:
                    self.seen[change.path] = change.sha256
            elif self.seen[change.path] == change.base_sha256:
                self.seen[change.path] = change.sha256
        if commit.undoes is None:
            self.commits.append(commit.id)
        elif commit.undoes in self.commits:
            self.commits.remove(commit.undoes)


@contextlib.contextmanager
def _lying_on(changes: ChangeSet, base: Base) -> Iterator[None]:
    """Unlike a fork's, its reads are still those that the commit checks."""
    before = changes.base, changes.backend
    changes.base, changes.backend = base, base.backend
    try:
        yield
    finally:
        changes.base, changes.backend = before


class Place(NamedTuple):
    workspace: Workspace
    #: From its root.
    path: str


class Roots:
    """The allowed directories. Those that a client offers as its own roots never add to them."""

    def __init__(self, workspaces: Sequence[Workspace]) -> None:
        self.workspaces = workspaces
        names = [(name.rstrip("/"), own) for own in workspaces for name in own.names]
        self._innermost_first = sorted(names, key=lambda pair: -len(pair[0]))

    def find(self, given: str) -> Place:
        """A relative path starts at the first. Its workspace refuses a link that leads out."""
        first, whole = self.workspaces[0], given
        if "://" not in given:
            whole = os.path.expanduser(given) if given.partition("/")[0] == "~" else given
            if first.local_root is not None:
                whole = os.path.normpath(first.local_root / whole)
        for name, workspace in self._innermost_first:
            if f"{whole}/".startswith(f"{name}/"):
                return Place(workspace, normal_form(whole[len(name) :].lstrip("/")))
        if first.local_root is None and "://" not in given:
            return Place(first, normal_form(whole.lstrip("/")))
        allowed = ", ".join(workspace.show("") for workspace in self.workspaces)
        raise RefusalError(
            f"Access denied - path outside allowed directories: {whole} not in {allowed}"
        )

    def whole(self, given: str) -> Workspace:
        """For a tool that takes an allowed directory itself."""
        workspace, path = self.find(given)
        if path:
            raise RefusalError(f"root must be an allowed directory, such as {workspace.show('')}")
        return workspace
