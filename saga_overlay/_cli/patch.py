"""The command that applies a patch."""

import contextlib
import os
from typing import Annotated

import typer

import saga_overlay as so
from saga_overlay._api.checks import check_name, check_transaction_options
from saga_overlay._cli import arguments, reports
from saga_overlay._cli.options import Json, Label, Lease, NoHistory, StorageOption, Target
from saga_overlay._cli.output import Report
from saga_overlay._cli.runner import Run, execute
from saga_overlay._model import limits
from saga_overlay._runtime.interrupts import io


def patch(
    target: Target,
    file: Annotated[
        str, typer.Argument(metavar="[FILE]", help="The patch. The default is standard input.")
    ] = "-",
    draft: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Put the changes in this draft, to commit later."),
    ] = None,
    label: Label = None,
    no_history: NoHistory = False,
    lease: Lease = 15.0,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Apply a patch to all of its files, or to none.

    The patch is a unified diff, a git diff, or begins with '*** Begin Patch'.

    \b
    Example:
      saga-overlay patch site fix.diff
    """

    async def command(run: Run) -> Report:
        check_transaction_options(label, 0, None)
        name = None if draft is None else check_name(draft, "draft's name")
        options, text = arguments.storage_options(storage_option), await io(lambda: _read(file))
        async with so.open_store(
            target, storage_options=options, create=False, lease=lease
        ) as store:
            run.stores = [store]
            place = store if name is None else await _draft_for(text, store, name)
            folder = place._open_draft()
            undoable = not (no_history or folder)

            def report(commit: so.Commit) -> Report:
                drafted = folder.name if folder else None
                return reports.patched(commit, store.location, drafted, undoable=undoable)

            async def apply(tx: so.Transaction) -> so.Transaction:
                await tx.apply_patch(text)
                return tx

            on_event = run.reporting(report)
            tx = await place.run(apply, label=label, undoable=undoable, on_event=on_event)
            assert tx.result is not None
            return report(tx.result)

    return execute(command, as_json, storage_option)


async def _draft_for(text: bytes, store: so.Store, name: str) -> so.Draft:
    """A new one is made only for a patch that fits. Dropping it later could lose others' work."""
    with contextlib.suppress(so.NotFoundError):
        return await store.draft(name, create=False)

    async def rehearse(tx: so.Transaction) -> None:
        await tx.apply_patch(text)
        await tx.rollback()

    await store.run(rehearse)
    return await store.draft(name)


def _read(file: str) -> bytes:
    if file == "-" and os.isatty(0):
        raise so.InvalidInputError("name the patch's file, or send it to standard input")
    try:
        with open(0 if file == "-" else file, "rb", closefd=file != "-") as stream:
            return stream.read(limits.PATCH_BYTES + 1)
    except FileNotFoundError:
        raise so.NotFoundError(f"the patch {file!r} does not exist; check the path") from None
    except OSError as error:
        raise so.InvalidInputError(f"cannot read the patch {file!r}: {error.strerror}") from error
