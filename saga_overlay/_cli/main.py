"""The program, and the commands about a store."""

import contextlib
import sys
from typing import Annotated, NoReturn

import typer

import saga_overlay as so
from saga_overlay._cli import arguments, overlays, reports
from saga_overlay._cli.options import Json, Lease, StorageOption, Target
from saga_overlay._cli.output import Report
from saga_overlay._cli.runner import Run, execute
from saga_overlay._engine.interrupts import io
from saga_overlay._model.results import Resolve

app = typer.Typer(
    name="saga-overlay",
    help="All-or-nothing changes to many files.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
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


for _command in overlays.COMMANDS:
    app.command()(_command)


@app.command()
def status(target: Target, storage_option: StorageOption = None, as_json: Json = False) -> int:
    """List the unfinished transactions. Exits 4 while one needs recovery."""

    async def command(run: Run) -> Report:
        options = arguments.storage_options(storage_option)
        async with so.open_store(target, storage_options=options, read_only=True) as store:
            return reports.status(await store._site.recoverer.pending(run.on_event), store.location)

    return execute(command, as_json)


@app.command()
def recover(
    targets: Annotated[
        list[str],
        typer.Argument(metavar="TARGET...|ARTIFACT", help="Stores, or a recovery artifact."),
    ],
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Only this transaction.")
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
        typer.Option(metavar="MODULE:NAME", help="A Step, or a list of them, to import."),
    ] = None,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Finish or roll back interrupted transactions. Exits 4 while one still needs recovery."""

    async def command(run: Run) -> Report:
        if keep_current and restore:
            raise so.InvalidInputError("choose one of --keep-current and --restore")
        resolve: Resolve | None = "keep-current" if keep_current else "restore" if restore else None
        options, known = arguments.storage_options(storage_option), arguments.steps(steps)
        results = []
        async with contextlib.AsyncExitStack() as stack:
            stores = []
            for target in targets:
                location, wanted = arguments.artifact(target) or (target, id)
                if id not in (None, wanted):
                    raise so.InvalidInputError(f"{target!r} is about {wanted}; leave --id out")
                opening = so.open_store(
                    location, storage_options=options, steps=known, create=False
                )
                stores.append((await stack.enter_async_context(opening), wanted))
            for store, wanted in stores:
                try:
                    results.append(
                        await store.recover(wanted, resolve=resolve, on_event=run.on_event)
                    )
                except so.NotFoundError:
                    # The id need only be in one of the stores.
                    if not results and store is stores[-1][0]:
                        raise
        return reports.recovered(results)

    return execute(command, as_json)


@app.command()
def history(
    target: Target,
    prefix: Annotated[
        str, typer.Option("--prefix", metavar="PREFIX", help="Only what changed files below it.")
    ] = "",
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only the latest.")] = None,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """List the transactions that can be undone, newest first."""

    async def command(run: Run) -> Report:
        options = arguments.storage_options(storage_option)
        async with so.open_store(target, storage_options=options, read_only=True) as store:
            return reports.history(await store.history(prefix, limit=limit), store.location)

    return execute(command, as_json)


@app.command()
def undo(
    target: Target,
    id: Annotated[str, typer.Option("--id", metavar="ID", help="From apply, or from history.")],
    lease: Lease = 15.0,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Change back what a transaction did, unless its files have changed since."""

    async def command(run: Run) -> Report:
        def on_event(event: so.Event) -> None:
            run.on_event(event)
            if event.commit is not None:
                run.report = reports.undone(event.commit, store.location)

        options = arguments.storage_options(storage_option)
        async with so.open_store(
            target, storage_options=options, create=False, lease=lease
        ) as store:
            return reports.undone(await store.undo(id, on_event=on_event), store.location)

    return execute(command, as_json)


@app.command()
def gc(
    target: Target,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Spare what is younger, such as 90s, 30m, 12h or 7d."),
    ] = None,
    keep_last: Annotated[
        int | None, typer.Option(metavar="N", help="Spare the latest history entries.")
    ] = None,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Delete kept versions and litter. With a limit, also the history that it does not spare."""

    async def command(run: Run) -> Report:
        options, age = arguments.storage_options(storage_option), arguments.age(older_than)
        async with so.open_store(target, storage_options=options, create=False) as store:
            report = await store.gc(older_than=age, keep_last=keep_last)
            return reports.collected(report, (age, keep_last) != (None, None), store.location)

    return execute(command, as_json)


@app.command()
def doctor(target: Target, storage_option: StorageOption = None, as_json: Json = False) -> int:
    """Probe TARGET, and say what its storage can do."""

    async def command(run: Run) -> Report:
        options = arguments.storage_options(storage_option)
        # A prefix in a bucket cannot be made beforehand, as a directory can.
        create = "://" in target and not target.lower().startswith("file:")
        async with so.open_store(target, storage_options=options, create=create) as store:
            notes = await io(store._backend.diagnose)
            pending = await store._site.recoverer.pending(run.on_event)
            return reports.diagnosis(store.capabilities, notes, pending, store.location)

    return execute(command, as_json)


def main() -> NoReturn:
    words = sys.argv[1:]
    try:
        code = app(words or ["--help"], prog_name="saga-overlay", standalone_mode=False)
    except typer.TyperException as error:
        message = f"{error.format_message()} See 'saga-overlay --help'."
        code = Report.failure("UsageError", message, 2).show("--json" in words)
    except (KeyboardInterrupt, typer.Abort):
        code = 130
    sys.exit(code)
