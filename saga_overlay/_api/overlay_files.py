"""The calls that stage many files at once: an overlay, a draft, or a command's changes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from subprocess import PIPE, CompletedProcess
from typing import Unpack

from saga_overlay._api.checks import check_paths
from saga_overlay._api.edits import Edits
from saga_overlay._api.files import must_be_awaited
from saga_overlay._api.gate import Gate
from saga_overlay._api.layouts import lay_out
from saga_overlay._api.overlay_options import OverlayOptions, check_names
from saga_overlay._api.sources import Source
from saga_overlay._api.targets import OpenTarget
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._commands.process import Command, Options, Process, Stream
from saga_overlay._commands.runner import Isolation, Runner, Terms
from saga_overlay._commit.branch import Branch
from saga_overlay._model.errors import InvalidInputError, UnsupportedError
from saga_overlay._model.paths import PathArg
from saga_overlay._overlay import staging
from saga_overlay._overlay.layout import Layout
from saga_overlay._private.applying import Application
from saga_overlay._private.records import Records
from saga_overlay._private.selection import Selection


class OverlayFiles(Edits):
    def __init__(self, branch: Branch, gate: Gate) -> None:
        super().__init__(branch.changes, gate)
        self._branch = branch
        #: Made for its first command.
        self._commands: Runner | None = None

    @must_be_awaited
    async def apply_overlay(self, source: Source, **options: Unpack[OverlayOptions]) -> str:
        """Stage the files of a source that differ from the store's, and return its digest.

        The options are those that the function ``apply_overlay`` has for the overlay.
        """
        check_names(options, OverlayOptions)
        monitor, id = self._changes.base.monitor.fork(), self._branch.id
        async with (
            self._gate,
            lay_out(source, options, monitor, [self._branch.backend], own=id) as [layout],
        ):
            await self._stage_overlay(layout)
            return layout.overlay.digest

    @must_be_awaited
    async def apply_draft(self, draft: OpenTarget, paths: Iterable[PathArg] | None = None) -> None:
        """Stage a draft's changes, or those at and below ``paths``. They leave it at the commit.

        A file that has changed since the draft first changed it is a conflict.
        """
        async with self._gate:
            if not isinstance(draft, OpenTarget) or (drafted := draft._open_draft()) is None:
                raise InvalidInputError(f"apply_draft takes a Draft, not {type(draft).__name__}")
            if self._branch.context.draft is not None:
                raise UnsupportedError("a draft is applied to its store, and not to a draft")
            source = Records(self._branch.backend, drafted)
            selection = Selection(self._private(), source, check_paths(paths))
            await selection.load(discarding=False)
            await Application(self._changes, selection, force=False).stage(self._gate.check)

    @must_be_awaited
    async def run_process(
        self,
        command: Command,
        *,
        cwd: PathArg | None = "",
        exclude: str | Iterable[str] = (),
        isolation: Isolation = "auto",
        check: bool = True,
        env: Mapping[str, str] | None = None,
        input: bytes | None = None,
        stdin: Stream = None,
        stdout: Stream = PIPE,
        stderr: Stream = PIPE,
        start_new_session: bool = False,
        pass_fds: Sequence[int] = (),
        umask: int = -1,
    ) -> CompletedProcess[bytes]:
        """Run a command on the transaction's files, and stage what it changes below the root.

        It is no sandbox. Nothing is staged if the command is killed or cancelled. A program that
        cannot start raises ``OSError``. The arguments from ``env`` on are those of
        ``anyio.run_process``.

        Args:
            command: One string for ``/bin/sh``, or a list, which no shell reads.
            cwd: A directory in the root.
            exclude: Patterns as in ``.gitignore``. Changes that match are dropped, and the next
                command does not see them.
            isolation: ``"overlay"``, ``"copy"``, or with ``"auto"`` the first of those that works.
            check: Raise ``CalledProcessError``, and stage nothing, unless it exits with 0.
        """
        options = Options(input, stdin, stdout, stderr, start_new_session, pass_fds, umask)
        process = Process(command, env, options)
        return await self._run_process(process, cwd, exclude, isolation, check=check)

    async def _run_process(
        self,
        process: Process,
        cwd: PathArg | None,
        exclude: str | Iterable[str],
        isolation: str,
        *,
        check: bool,
    ) -> CompletedProcess[bytes]:
        async with self._gate:
            terms = Terms(cwd, exclude, isolation, check)
            self._commands = self._commands or Runner()
            return await self._commands.run(self._changes, process, terms, self._gate.check)

    def _private(self) -> ChangeSet:
        self._gate.add(self._branch.private)
        return self._branch.private

    async def _stage_overlay(self, layout: Layout) -> None:
        backend = self._branch.backend
        layout = layout.fitted(backend.capabilities, backend.location)
        await staging.stage(layout, self._changes, self._gate.check)
