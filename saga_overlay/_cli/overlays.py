"""The commands that start from a source."""

import functools
from typing import Annotated, Any, get_args

import typer

import saga_overlay as so
from saga_overlay._api.checks import check_name, check_transaction_options
from saga_overlay._api.overlay_options import OverlayOptions
from saga_overlay._api.overlays import commit_layouts, open_all, review
from saga_overlay._api.targets import directory_of, shown
from saga_overlay._cli import arguments, overlay_reports
from saga_overlay._cli.help import one_of
from saga_overlay._cli.options import Json, Label, Lease, NoHistory, StorageOption, Targets
from saga_overlay._cli.output import Report, diff_for
from saga_overlay._cli.runner import Run, execute
from saga_overlay._history.history import History
from saga_overlay._model.links import LinkPolicy, check_policy
from saga_overlay._runtime.interrupts import io

Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A folder, or a zip or tar file: a path or a URL.")
]
Into = Annotated[
    list[str] | None,
    typer.Option(metavar="PREFIX", help="Put the files in this directory of TARGET. Repeatable."),
]
IntoFor = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TARGET=PREFIX", help="Give one TARGET its own directory, in place of --into."
    ),
]
Links = Annotated[
    str | None,
    typer.Option(
        metavar="KIND",
        help="Choose what becomes of symbolic links in SOURCE: keep, follow, skip or refuse. "
        "The default, auto, keeps those that stay inside it.",
        autocompletion=one_of(get_args(LinkPolicy)),
    ),
]
SourceRef = Annotated[
    str | None,
    typer.Option(metavar="REF", help="Take the folder SOURCE as this git commit has it."),
]
Prune = Annotated[
    bool, typer.Option("--prune", help="Delete what SOURCE lacks, below --into only.")
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB",
        help="Leave out what matches, as in .gitignore. '!GLOB' brings back what is skipped.",
    ),
]
ExpectDigest = Annotated[
    str | None, typer.Option(metavar="DIGEST", help="Refuse a SOURCE with another digest.")
]
ZipEncoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Read a zip file's names in this encoding, such as cp932."),
]


def apply(
    source: Source,
    targets: Targets,
    into: Into = None,
    into_for: IntoFor = None,
    prune: Prune = False,
    exclude: Exclude = None,
    label: Label = None,
    expect_digest: ExpectDigest = None,
    plan: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Apply exactly what this saved plan says, or nothing."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would change, and write nothing.")
    ] = False,
    draft: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Put the changes in this draft, to commit later."),
    ] = None,
    no_history: NoHistory = False,
    lease: Lease = 15.0,
    links: Links = None,
    source_ref: SourceRef = None,
    zip_encoding: ZipEncoding = None,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Copy a folder or an archive into a store, all or nothing.

    Files that are the same are not rewritten. It prints the command that undoes the change.

    \b
    Example:
      saga-overlay apply build site --into docs --prune
    """

    async def command(run: Run) -> Report:
        check_transaction_options(label, 0, None)
        if draft is not None:
            check_name(draft, "draft's name")
        source_options, options = _share(storage_option, source, targets)
        overlay = OverlayOptions(
            source_options=source_options,
            zip_encoding=zip_encoding,
            links=check_policy("auto" if links is None else links),
            source_ref=source_ref,
            into=arguments.prefixes(into, into_for, targets),
            prune=prune,
            exclude=exclude or (),
            expect_digest=expect_digest,
            plan=plan,
        )
        if dry_run:
            made, _ = await review(source, overlay, [*targets], options, run.on_event, draft=draft)
            return overlay_reports.planned(made, None)
        opening = open_all(
            source, overlay, [*targets], run.on_event, draft, storage_options=options, lease=lease
        )
        async with opening as parts:
            run.stores = [store for _, store in parts]
            names = list(map(shown, targets))
            drafted = next(filter(None, (store._open_draft() for _, store in parts)), None)
            undoable, name = not (no_history or drafted), drafted.name if drafted else None
            locations = [store.location for _, store in parts]

            def report(commit: so.Commit) -> Report:
                return overlay_reports.applied(
                    commit, names, locations, undoable=undoable, draft=name
                )

            commit = await commit_layouts(
                parts,
                label=label,
                undoable=undoable,
                transient=True,
                on_event=run.reporting(report),
            )
            run.report = done = report(commit)
            for store in run.stores if undoable else ():
                await io(
                    functools.partial(History(store._backend).trim, commit.id), at=store.location
                )
            return done

    return execute(command, as_json, storage_option)


def plan(
    source: Source,
    targets: Targets,
    into: Into = None,
    into_for: IntoFor = None,
    prune: Prune = False,
    exclude: Exclude = None,
    git_ref: Annotated[
        str | None,
        typer.Option(metavar="REF", help="Compare with this commit, not with the files on disk."),
    ] = None,
    diff: Annotated[bool, typer.Option("--diff", help="Show the changed lines.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit 6 if anything differs.")] = False,
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="FILE", help="Save the plan, for apply --plan."),
    ] = None,
    expect_digest: ExpectDigest = None,
    links: Links = None,
    source_ref: SourceRef = None,
    zip_encoding: ZipEncoding = None,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Show what apply would change, and write nothing to the store.

    \b
    Examples:
      saga-overlay plan build site --into docs --prune --diff -o plan.json
      saga-overlay apply build site --plan plan.json
    """

    async def command(run: Run) -> Report:
        source_options, options = _share(storage_option, source, targets)
        overlay = OverlayOptions(
            source_options=source_options,
            zip_encoding=zip_encoding,
            links=check_policy("auto" if links is None else links),
            source_ref=source_ref,
            into=arguments.prefixes(into, into_for, targets),
            prune=prune,
            exclude=exclude or (),
            expect_digest=expect_digest,
        )
        made, lines = await review(
            source,
            overlay,
            [*targets],
            options,
            run.on_event,
            git_ref=git_ref,
            diff=diff_for(as_json) if diff else None,
            saved_at=output,
        )
        if output is not None:
            await io(lambda: made.save(output))
        return overlay_reports.planned(made, lines if diff else None, check=check)

    return execute(command, as_json)


def digest(
    source: Source,
    exclude: Exclude = None,
    links: Links = None,
    source_ref: SourceRef = None,
    zip_encoding: ZipEncoding = None,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Print a source's digest, for apply --expect-digest."""

    async def command(run: Run) -> Report:
        value = await so.overlay_digest(
            source,
            exclude=exclude or (),
            source_options=arguments.storage_options(storage_option),
            zip_encoding=zip_encoding,
            links=check_policy("auto" if links is None else links),
            source_ref=source_ref,
            on_event=run.on_event,
        )
        return Report([value], {"digest": value})

    return execute(command, as_json)


def freeze(
    source: Source,
    destination: Annotated[
        str, typer.Argument(metavar="DESTINATION", help="A local folder that does not exist yet.")
    ],
    exclude: Exclude = None,
    expect_digest: ExpectDigest = None,
    links: Links = None,
    source_ref: SourceRef = None,
    zip_encoding: ZipEncoding = None,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Make a read-only copy of a source, and print its digest."""

    async def command(run: Run) -> Report:
        value = await so.freeze_overlay(
            source,
            destination,
            exclude=exclude or (),
            expect_digest=expect_digest,
            source_options=arguments.storage_options(storage_option),
            zip_encoding=zip_encoding,
            links=check_policy("auto" if links is None else links),
            source_ref=source_ref,
            on_event=run.on_event,
        )
        return Report([value], {"digest": value}, changes_files=True)

    return execute(command, as_json)


def _share(
    pairs: list[str] | None, source: str, targets: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of the source and of the targets. If none is a URL, the targets refuse them."""
    options = arguments.storage_options(pairs)
    if directory_of(source) is not None:
        return {}, options
    return options, {} if all(map(directory_of, targets)) else options
