"""The program, and the commands about a store."""

import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Annotated, Any, Final, NoReturn

import typer

import saga_overlay as so
from saga_overlay._api.targets import directory_of, share_options
from saga_overlay._cli import arguments, drafts, mcp, overlays, patch, reports
from saga_overlay._cli.help import Command, Group
from saga_overlay._cli.options import Json, Lease, StorageOption, Target, Targets
from saga_overlay._cli.output import Report, diff_for
from saga_overlay._cli.run import OWN_FAILURE, run, with_isolation
from saga_overlay._cli.runner import Run, execute
from saga_overlay._model.errors import redact
from saga_overlay._model.results import Resolve
from saga_overlay._private import heads
from saga_overlay._runtime.interrupts import io

#: Seconds for which ``status`` waits to see the drafts.
_GLANCE: Final = 2.0

Id = Annotated[str, typer.Option("--id", metavar="ID", help="The commit, as history lists it.")]
Alone = Annotated[
    bool,
    typer.Option("--alone", help="Leave the other stores that the commit changed as they are."),
]
Force = Annotated[
    bool, typer.Option("--force", help="Overwrite later edits. Undoing this brings them back.")
]

app = typer.Typer(
    name="saga-overlay",
    help="All-or-nothing changes to many files, on disk or in a bucket.",
    epilog="'saga-overlay COMMAND --help' describes a command.",
    cls=Group,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(context: typer.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        from importlib.metadata import version

        print(version("saga-overlay"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def status(target: Target, storage_option: StorageOption = None, as_json: Json = False) -> int:
    """List the unfinished transactions and the drafts.

    It writes nothing, and exits with 4 if a transaction needs recovery.
    """

    async def command(run: Run) -> Report:
        options = arguments.storage_options(storage_option)
        async with so.open_store(target, storage_options=options, read_only=True) as store:
            pending, names = await store._context.recoverer.pending(run.on_event), list[str]()
            # What is in the way of this listing is what the rest of the report is about.
            with contextlib.suppress(so.SagaError):
                names = [draft.name for draft in await heads.find_all(store._backend, _GLANCE)]
            return reports.status(pending, store.location, names)

    return execute(command, as_json, storage_option)


def recover(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="TARGET...|ARTIFACT", help="The stores, or the artifact that an error named."
        ),
    ],
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Recover only this transaction.")
    ] = None,
    keep_current: Annotated[
        bool,
        typer.Option("--keep-current", help="Where someone else changed a file, leave theirs."),
    ] = False,
    restore: Annotated[
        bool,
        typer.Option("--restore", help="Where someone else changed a file, put the old one back."),
    ] = False,
    steps: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:NAME", help="Import this Step, or list of steps. Repeatable."),
    ] = None,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Finish or roll back what a crash has interrupted.

    It leaves running transactions alone, and exits with 4 if one still needs recovery. A version
    that loses to --keep-current or --restore is kept, and the output says where.
    """

    async def command(run: Run) -> Report:
        run.if_stopped = "run it again to settle what is left"
        if keep_current and restore:
            raise so.InvalidInputError("choose one of --keep-current and --restore")
        resolve: Resolve | None = "keep-current" if keep_current else "restore" if restore else None
        known, wanted, locations = arguments.steps(steps), id, list[str]()
        for target in targets:
            stores, about = arguments.artifact(target) or ([target], wanted)
            if wanted not in (None, about):
                raise so.InvalidInputError(f"{target!r} is about {about}; leave --id out")
            wanted = about
            locations += stores
        async with _opened(locations, storage_option, steps=known) as (first, *others):
            try:
                report = await first.recover(
                    wanted, resolve=resolve, stores=others, on_event=run.on_event
                )
            except so.RecoveryRequiredError as error:
                if error.report is None:
                    raise
                report = error.report
            return reports.recovered(report)

    return execute(command, as_json, storage_option)


def history(
    target: Target,
    prefix: Annotated[
        str,
        typer.Option(
            "--prefix", metavar="PREFIX", help="List only what changed files below this directory."
        ),
    ] = "",
    limit: Annotated[int | None, typer.Option(metavar="N", help="List only the latest N.")] = None,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """List the commits that can be undone, newest first."""

    async def command(run: Run) -> Report:
        options = arguments.storage_options(storage_option)
        async with so.open_store(target, storage_options=options, read_only=True) as store:
            return reports.history(await store.history(prefix, limit=limit), store.location)

    return execute(command, as_json, storage_option)


def diff(
    target: Target, id: Id, storage_option: StorageOption = None, as_json: Json = False
) -> int:
    """Show what a commit did, as a diff that git apply takes."""

    async def command(run: Run) -> Report:
        options = arguments.storage_options(storage_option)
        async with so.open_store(target, storage_options=options, read_only=True) as store:
            lines = await store._diff(id, diff_for(as_json))
            return reports.diff(lines, store=store.location, id=id)

    return execute(command, as_json, storage_option)


def undo(
    targets: Targets,
    id: Id,
    alone: Alone = False,
    force: Force = False,
    lease: Lease = 15.0,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Take one commit back.

    It is refused if the commit's files have changed since. An undo can itself be undone.
    """

    async def command(run: Run) -> Report:
        async with _opened(targets, storage_option, lease=lease) as stores:
            run.stores = stores
            report = functools.partial(reports.undone, stores=[store.location for store in stores])
            commit = await stores[0].undo(
                id, stores=stores[1:], alone=alone, force=force, on_event=run.reporting(report)
            )
            return report(commit)

    return execute(command, as_json, storage_option)


def rewind(
    target: Target,
    id: Id,
    alone: Alone = False,
    force: Force = False,
    lease: Lease = 15.0,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Take back a commit and every later one, all or nothing.

    It is refused if their files have changed in a way that the history does not have.
    """

    async def command(run: Run) -> Report:
        async with _opened([target], storage_option, lease=lease) as [store]:
            run.stores = [store]
            report = functools.partial(
                reports.undone, stores=[store.location], verb="rewound to before"
            )
            return report(
                await store.rewind(id, alone=alone, force=force, on_event=run.reporting(report))
            )

    return execute(command, as_json, storage_option)


def gc(
    target: Target,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE", help="Spare what is younger than AGE, such as 90s, 30m, 12h or 7d."
        ),
    ] = None,
    keep_last: Annotated[
        int | None, typer.Option(metavar="N", help="Spare the latest N commits.")
    ] = None,
    keys_older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Forget the exactly-once keys that are this old."),
    ] = None,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Delete old history, and what crashes have left behind.

    History goes only if you give a limit, and only if neither limit spares it. Versions that lost a
    conflict go only with --older-than.

    \b
    Example:
      saga-overlay gc site --older-than 30d --keep-last 10
    """

    async def command(run: Run) -> Report:
        options, age = arguments.storage_options(storage_option), arguments.age(older_than)
        key_age = arguments.age(keys_older_than, "--keys-older-than")
        async with so.open_store(target, storage_options=options, create=False) as store:
            report = await store.gc(older_than=age, keep_last=keep_last, keys_older_than=key_age)
            return reports.collected(report, age, keep_last, store.location)

    return execute(command, as_json, storage_option)


def doctor(target: Target, storage_option: StorageOption = None, as_json: Json = False) -> int:
    """Probe a store's storage, and say what it can promise."""

    async def command(run: Run) -> Report:
        options = arguments.storage_options(storage_option)
        # A prefix in a bucket cannot be made beforehand, as a directory can.
        create = "://" in target and not target.lower().startswith("file:")
        async with so.open_store(target, storage_options=options, create=create) as store:
            notes = await io(store._backend.diagnose)
            pending = await store._context.recoverer.pending(run.on_event)
            report = reports.diagnosis(store.capabilities, notes, pending, store.location)
            return await with_isolation(report, store)

    return execute(command, as_json, storage_option)


@contextlib.asynccontextmanager
async def _opened(
    targets: Sequence[str], pairs: list[str] | None, **more: Any
) -> AsyncIterator[list[so.Store]]:
    """Existing stores, each once. They have the same options, so equal URLs are one store."""
    stores: dict[str, so.Store] = {}
    shares = share_options(list(map(directory_of, targets)), arguments.storage_options(pairs))
    async with contextlib.AsyncExitStack() as stack:
        for target, options in zip(targets, shares, strict=True):
            opening = so.open_store(target, storage_options=options, create=False, **more)
            store = await stack.enter_async_context(opening)
            stores.setdefault(store.location, store)
        yield list(stores.values())


_COMMANDS: Final[dict[str, list[Callable[..., int]]]] = {
    "Change files": [run, overlays.apply, patch.patch, mcp.mcp],
    "Take changes back": [history, diff, undo, rewind],
    "Look after a store": [status, recover, gc, doctor],
    "Review first": [overlays.plan, overlays.digest, overlays.freeze],
}
for _heading, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(cls=Command, rich_help_panel=_heading)(_command)
app.add_typer(drafts.app, name="draft", rich_help_panel="Review first")


def main() -> NoReturn:
    words = sys.argv[1:]
    try:
        code = app(words or ["--help"], prog_name="saga-overlay", standalone_mode=False)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "saga-overlay"
        message, is_run = redact(error.format_message()), words[:1] == ["run"]
        message += "" if message.endswith((".", "?", "?)")) else "."
        if is_run and "--" not in words:
            message += " Put -- before the command."
        message += f" See '{command} --help'."
        code = OWN_FAILURE if is_run else 2
        code = Report.failure("UsageError", message, code).show("--json" in words)
    except (KeyboardInterrupt, typer.Abort):
        code = 130
    sys.exit(code)
