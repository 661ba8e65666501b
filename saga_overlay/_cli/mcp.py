"""The command that serves stores to an agent."""

import contextlib
from importlib.util import find_spec
from typing import Annotated

import anyio
import typer

import saga_overlay as so
from saga_overlay._api.targets import directory_of, share_options
from saga_overlay._cli import arguments
from saga_overlay._cli.options import Lease, StorageOption
from saga_overlay._cli.output import Report
from saga_overlay._private.folder import parse_ref


def mcp(
    targets: Annotated[
        list[str],
        typer.Argument(metavar="TARGET...", help="The directories or URLs that it may use."),
    ],
    draft: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Keep all changes in this draft, for a person to commit."
        ),
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Offer no tool that changes anything.")
    ] = False,
    allow_run: Annotated[
        bool, typer.Option("--allow-run", help="Let the agent run commands. It is no sandbox.")
    ] = False,
    lease: Lease = 15.0,
    storage_option: StorageOption = None,
) -> int:
    """Serve file tools to an agent over MCP.

    Name this command in the configuration of an MCP client, which talks to it on standard input and
    output. Each tool call is all or nothing, and can be undone.
    """

    async def run() -> None:
        if read_only and allow_run:
            raise so.InvalidInputError("choose one of --read-only and --allow-run")
        if any(map(parse_ref, targets)):
            raise so.InvalidInputError("give the draft's store as TARGET, and its name as --draft")
        if not (find_spec("mcp") and find_spec("wcmatch")):
            raise so.UnsupportedError("this needs an extra: pip install 'saga-overlay[mcp]'")
        # These take a second to load, which the other commands should not pay.
        from saga_overlay._mcp.server import serve
        from saga_overlay._mcp.workspace import Roots, Workspace

        options = arguments.storage_options(storage_option)
        shares = share_options(list(map(directory_of, targets)), options)
        workspaces: dict[str, Workspace] = {}
        async with contextlib.AsyncExitStack() as stack:
            for target, own in zip(targets, shares, strict=True):
                opening = so.open_store(
                    target,
                    storage_options=own,
                    # A prefix in a bucket cannot be made beforehand, as a directory can.
                    create="://" in target and not target.lower().startswith("file:"),
                    read_only=read_only,
                    follow_links=True,
                    lease=lease,
                )
                workspace = Workspace(await stack.enter_async_context(opening), target, draft)
                await workspace.target()
                first = workspaces.setdefault(workspace.store.location, workspace)
                first.names = [*dict.fromkeys(first.names + workspace.names)]
            await serve(Roots([*workspaces.values()]), read_only=read_only, allow_run=allow_run)

    try:
        anyio.run(run)
    except so.SagaError as error:
        return Report.of_error(error).show(as_json=False)
    return 0
