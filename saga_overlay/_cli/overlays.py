"""The commands that start from a source."""

from typing import Annotated

import typer

import saga_overlay as so
from saga_overlay._cli import arguments, overlay_reports
from saga_overlay._cli.options import Json, Lease, StorageOption, Target
from saga_overlay._cli.output import Report
from saga_overlay._cli.runner import Run, execute
from saga_overlay._model.errors import redact

Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A folder.")]
Exclude = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB",
        help="Leave out what matches, as in .gitignore. '!GLOB' brings back what is skipped.",
    ),
]


def apply(
    source: Source,
    target: Target,
    into: Annotated[
        list[str] | None,
        typer.Option(metavar="PREFIX", help="Where in TARGET the files go. Repeat it for mirrors."),
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete what SOURCE lacks, below --into only.")
    ] = False,
    exclude: Exclude = None,
    label: Annotated[str | None, typer.Option(metavar="TEXT", help="Names the commit.")] = None,
    expect_digest: Annotated[
        str | None, typer.Option(metavar="D", help="Refuse a SOURCE with another digest.")
    ] = None,
    lease: Lease = 15.0,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Put the files of SOURCE into TARGET: all of them, or none."""

    async def command(run: Run) -> Report:
        def on_event(event: so.Event) -> None:
            run.on_event(event)
            if event.commit is not None:
                run.report = overlay_reports.applied(event.commit, redact(target))

        commit = await so.apply_overlay(
            source,
            target,
            into=into or "",
            prune=prune,
            exclude=exclude or (),
            expect_digest=expect_digest,
            label=label,
            on_event=on_event,
            lease=lease,
            storage_options=arguments.storage_options(storage_option),
        )
        return overlay_reports.applied(commit, redact(target))

    return execute(command, as_json)


def digest(
    source: Source,
    exclude: Exclude = None,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Print the digest of SOURCE, for apply --expect-digest."""

    async def command(run: Run) -> Report:
        if arguments.storage_options(storage_option):
            raise so.InvalidInputError("a folder takes no storage options; remove them")
        value = await so.overlay_digest(source, exclude=exclude or (), on_event=run.on_event)
        return Report([value], {"digest": value})

    return execute(command, as_json)


COMMANDS = (apply, digest)
