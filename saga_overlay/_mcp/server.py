"""Which tools a client gets, and the server's life on standard input and output."""

from __future__ import annotations

import inspect
import signal
from importlib.metadata import version
from typing import Final

import anyio
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

from saga_overlay._mcp.calls import Calls, Tool
from saga_overlay._mcp.changing import Changing
from saga_overlay._mcp.finding import Finding
from saga_overlay._mcp.history import History
from saga_overlay._mcp.reading import Reading
from saga_overlay._mcp.workspace import Roots

_INSTRUCTIONS: Final = (
    "Each call changes all its files or none. Use apply_patch for changes that belong together. "
    "A write over a file that has changed since you read it is refused: read it again."
)
_DRAFTED: Final = " Your changes go into a draft, which a person reviews and commits."
_LOOKS: Final = ToolAnnotations(read_only_hint=True, open_world_hint=False)


def _changes(*, destroys: bool, repeats: bool, escapes: bool = False) -> ToolAnnotations:
    return ToolAnnotations(
        read_only_hint=False,
        destructive_hint=destroys,
        idempotent_hint=repeats,
        open_world_hint=escapes,
    )


def build(roots: Roots, calls: Calls, *, read_only: bool, allow_run: bool) -> MCPServer[None]:
    """A tool that is not allowed is not offered."""
    is_drafted = roots.workspaces[0].draft is not None
    instructions = None if read_only else _INSTRUCTIONS + _DRAFTED * is_drafted
    server = MCPServer[None](
        "saga-overlay",
        version=version("saga-overlay"),
        instructions=instructions,
        log_level="WARNING",
    )

    def offer(hints: ToolAnnotations, *tools: Tool) -> None:
        for tool in tools:
            server.add_tool(calls.wrap(tool), description=inspect.getdoc(tool), annotations=hints)

    reading, finding = Reading(roots), Finding(roots)
    changing, history = Changing(roots), History(roots)
    offer(_LOOKS, reading.read_text_file, reading.read_multiple_files, reading.read_media_file)
    offer(_LOOKS, reading.get_file_info, reading.list_allowed_directories)
    offer(_LOOKS, finding.list_directory, finding.list_directory_with_sizes, finding.directory_tree)
    offer(_LOOKS, finding.search_files, finding.grep, history.history, history.diff)
    server.add_tool(
        calls.wrap(reading.read_text_file),
        name="read_file",
        description="The old name of read_text_file.",
        annotations=_LOOKS,
    )
    if read_only:
        return server
    offer(_changes(destroys=False, repeats=True), changing.create_directory)
    offer(_changes(destroys=True, repeats=True), changing.write_file, changing.delete_file)
    once = _changes(destroys=True, repeats=False)
    offer(once, changing.edit_file, changing.apply_patch, changing.move_file)
    if not is_drafted:
        offer(once, history.undo)
    if allow_run:
        offer(_changes(destroys=True, repeats=False, escapes=True), changing.run_command)
    return server


async def serve(roots: Roots, *, read_only: bool, allow_run: bool) -> None:
    """Until the client closes its end, or a signal comes. Either cancels the running calls."""
    calls = Calls()
    server = build(roots, calls, read_only=read_only, allow_run=allow_run)
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]

    async def end_at_a_signal() -> None:
        number = await anext(signals)
        await calls.stop()
        # The SDK reads standard input in a thread, which nothing else would end.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with anyio.open_signal_receiver(*numbers) as signals:
        async with anyio.create_task_group() as group:
            group.start_soon(end_at_a_signal)
            await server.run_stdio_async()
            group.cancel_scope.cancel()
