"""The commands about a draft."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

import typer

import saga_overlay as so
from saga_overlay._api.base_store import WAIT
from saga_overlay._api.checks import check_paths
from saga_overlay._cli import arguments, reports
from saga_overlay._cli.help import Command, Group
from saga_overlay._cli.options import Json, Label, Lease, NoHistory, StorageOption, Target
from saga_overlay._cli.output import Report, diff_for
from saga_overlay._cli.runner import Run, execute
from saga_overlay._model.errors import name_paths
from saga_overlay._private.reviewing import review

app = typer.Typer(cls=Group, help="Review, commit or forget changes that wait in a store.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The draft's name.")]
_PATHS = typer.Argument(metavar="[PATH]...", help="Take only these files or directories.")
Paths = Annotated[list[str] | None, _PATHS]


@app.command("list", cls=Command)
def list_drafts(target: Target, storage_option: StorageOption = None, as_json: Json = False) -> int:
    """List the drafts, oldest first."""

    async def command(run: Run) -> Report:
        options = arguments.storage_options(storage_option)
        async with so.open_store(target, storage_options=options, read_only=True) as store:
            drafts = [{"name": draft.name, "ref": draft.ref} for draft in await store.drafts()]
            lines = [draft["name"] for draft in drafts] or [f"{store.location}: no drafts"]
            return Report(lines, {"store": store.location, "drafts": drafts})

    return execute(command, as_json, storage_option)


@app.command(cls=Command)
def diff(
    target: Target,
    name: Name,
    paths: Paths = None,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Show what committing a draft would change."""

    async def command(run: Run) -> Report:
        async with _opened(target, name, storage_option, read_only=True) as (store, draft):
            chosen, show = check_paths(paths or None), diff_for(as_json)
            lines = await review(draft._records, chosen, show, WAIT, digests=True)
            return reports.diff(lines, store=store.location, draft=name)

    return execute(command, as_json, storage_option)


@app.command(cls=Command)
def commit(
    target: Target,
    name: Name,
    paths: Paths = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Replace files that have changed since. Undo brings them back."
        ),
    ] = False,
    label: Label = None,
    no_history: NoHistory = False,
    lease: Lease = 15.0,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Commit a draft's changes, all or nothing.

    With PATH, only those changes are committed, and the rest stays in the draft.
    """

    async def command(run: Run) -> Report:
        if force and no_history:
            raise so.InvalidInputError("--force keeps what it replaces; leave --no-history out")
        async with _opened(target, name, storage_option, lease=lease) as (store, draft):
            run.stores = [store]

            def report(commit: so.Commit) -> Report:
                return reports.drafted(commit, store.location, name, undoable=not no_history)

            done = await draft.commit(
                paths or None,
                force=force,
                label=label,
                undoable=not no_history,
                on_event=run.reporting(report),
            )
            return report(done)

    return execute(command, as_json, storage_option)


@app.command(cls=Command)
def discard(
    target: Target,
    name: Name,
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="The files or directories to forget.")
    ],
    lease: Lease = 15.0,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Forget a draft's changes to some files."""

    async def command(run: Run) -> Report:
        async with _opened(target, name, storage_option, lease=lease) as (store, draft):
            await draft.discard(paths)
            line = f"{store.location}: discarded {name_paths(paths)} from the draft {name!r}"
            fields = {"store": store.location, "draft": name, "paths": paths}
            return Report([line], fields, changes_files=True)

    return execute(command, as_json, storage_option)


@app.command(cls=Command)
def drop(
    target: Target,
    name: Name,
    lease: Lease = 15.0,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Forget a whole draft."""

    async def command(run: Run) -> Report:
        async with _opened(target, name, storage_option, lease=lease) as (store, draft):
            await draft.drop()
            line = f"{store.location}: dropped the draft {name!r}"
            return Report([line], {"store": store.location, "draft": name}, changes_files=True)

    return execute(command, as_json, storage_option)


@contextlib.asynccontextmanager
async def _opened(
    target: str, name: str, pairs: list[str] | None, *, read_only: bool = False, lease: float = 15.0
) -> AsyncIterator[tuple[so.Store, so.Draft]]:
    options = arguments.storage_options(pairs)
    async with so.open_store(
        target, storage_options=options, create=False, read_only=read_only, lease=lease
    ) as store:
        yield store, await store.draft(name, create=False)
