"""The command that runs another one inside a transaction."""

import contextlib
import errno
import functools
import os
import select
import signal
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import CalledProcessError
from typing import Annotated, Any, Final, get_args

import anyio
import typer

import saga_overlay as so
from saga_overlay._changes.git_diff import diff_lines
from saga_overlay._changes.review import review
from saga_overlay._cli import arguments, reports
from saga_overlay._cli.help import one_of
from saga_overlay._cli.options import Json, Label, Lease, NoHistory, StorageOption, Target
from saga_overlay._cli.output import DiffLine, Report
from saga_overlay._cli.runner import Run, execute
from saga_overlay._cli.signals import Relay, die_of
from saga_overlay._commands.process import Options, Process
from saga_overlay._commands.runner import COPY_MEANS, Isolation, check_isolation, why_not_overlay
from saga_overlay._model.shell import command_line
from saga_overlay._runtime.interrupts import io
from saga_overlay._working_copy.staging import carry_over

# As env and timeout have them.
OWN_FAILURE: Final = 125
_CANNOT_RUN, _NOT_FOUND = 126, 127


def run(
    target: Target,
    words: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="A program and its arguments.")
    ],
    draft: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run on this draft, and keep changes there.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Run COMMAND, list its changes, and drop them.")
    ] = False,
    ask: Annotated[
        bool, typer.Option("--ask", help="Show the diff, and ask before committing.")
    ] = False,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Drop the changes that match, as in .gitignore."),
    ] = None,
    isolation: Annotated[
        str,
        typer.Option(
            metavar="KIND",
            help="Catch its writes by overlay or by copy; auto takes the first that works.",
            autocompletion=one_of(get_args(Isolation)),
        ),
    ] = "auto",
    label: Label = None,
    no_history: NoHistory = False,
    lease: Lease = 15.0,
    storage_option: StorageOption = None,
    as_json: Json = False,
) -> int:
    """Run a program, and commit its changes only if it succeeds.

    Nobody else sees what COMMAND writes in TARGET until it exits with 0. This is no sandbox: its
    writes outside TARGET are real. The exit code is COMMAND's, or 125 if run itself fails.

    \b
    Examples:
      saga-overlay run site -- sh -c 'date > built.txt'
      saga-overlay run site --draft review -- rm built.txt
    """
    attempt = _Attempt(words, draft, dry_run, ask, exclude or (), isolation, not no_history)
    # With --json, standard output is the report's alone.
    streams = Options(stdout=2 if as_json else None, stderr=None, pass_fds=_inherited())
    relay = Relay()

    async def command(run: Run) -> Report:
        run.if_stopped = "nothing was changed"
        # Otherwise an option that was meant for the command, such as --dry-run, would be taken.
        if sys.argv[-len(words) - 1 :] != ["--", *words]:
            raise so.InvalidInputError("put -- between the options and the command")
        if dry_run and ask:
            raise so.InvalidInputError("choose one of --dry-run and --ask")
        check_isolation(isolation)
        process, options = Process(words, None, streams), arguments.storage_options(storage_option)
        relay.send = process.signal
        # A prefix in a bucket cannot be made beforehand, as a directory can.
        create = "://" in target and not target.lower().startswith("file:")
        async with so.open_store(
            target, storage_options=options, create=create, lease=lease
        ) as store:
            run.stores = [store]
            # The arguments may be secret, and the history is not.
            name = ascii(os.path.basename(words[0]))[1:-1][:255] if label is None else label
            return await attempt.make(run, store, process, relay, name or None)

    with contextlib.redirect_stdout(sys.stdout if as_json else sys.stderr):
        code = execute(command, as_json, storage_option, relay=relay, own_failure=OWN_FAILURE)
    if not as_json and code - 128 in (attempt.killed_by, *relay.received):
        die_of(code - 128)
    return code


async def with_isolation(report: Report, store: so.Store) -> Report:
    """For ``doctor``."""
    obstacle = await io(lambda: why_not_overlay(store._backend))
    kind, why = "overlay", "A probe has mounted overlayfs, so a command costs what it changes."
    if obstacle is not None:
        means = COPY_MEANS if store._backend.local_root else "that costs the tree's size"
        kind, why = "copy", f"Commands run in a copy, since {obstacle}; {means}."
    lines = [report.lines[0], f"  {'isolation':<17}{kind:<8}{why}", *report.lines[1:]]
    fields = report.fields | {"isolation": kind, "isolation_reason": why}
    return replace(report, lines=lines, fields=fields)


@dataclass
class _Attempt:
    words: list[str]
    draft: str | None
    dry_run: bool
    ask: bool
    exclude: Iterable[str]
    isolation: str
    keeps_history: bool
    killed_by: int | None = None

    async def make(
        self, run: Run, store: so.Store, process: Process, relay: Relay, label: str | None
    ) -> Report:
        committed = functools.partial(self._committed, store.location)
        reporting, is_committing = run.reporting(committed), False

        def on_event(event: so.Event) -> None:
            if is_committing:  # Until then the terminal is not free for a progress bar.
                reporting(event)

        place: so.Store | so.Draft = store
        if self.draft is not None:
            with contextlib.suppress(so.NotFoundError):
                place = await store.draft(self.draft, create=False)
        elif folder := store._open_draft():  # The target is a draft's ref.
            self.draft = folder.name
        undoable = self.keeps_history and self.draft is None
        async with place.transaction(label=label, undoable=undoable, on_event=on_event) as tx:
            report = await self._run(tx, store, process, relay) or await self._review(tx, store)
            is_committing = report is None
            if report is None and self.draft is not None and not place._open_draft():
                # It is made only now, since dropping it after a failure could lose others' work.
                draft = await store.draft(self.draft)
                async with draft.transaction(label=label, on_event=on_event) as kept:
                    await carry_over(tx._changes, kept._changes)
                assert kept.result is not None
                report, is_committing = committed(kept.result), False
            if report is not None:
                await tx.rollback()
                return report
        assert tx.result is not None
        return committed(tx.result)

    async def _run(
        self, tx: so.Transaction, store: so.Store, process: Process, relay: Relay
    ) -> Report | None:
        """A report, if the command has failed."""
        program, cwd, code = self.words[0], "", 0
        with contextlib.suppress(OSError):
            if (root := store._backend.local_root) and Path.cwd().is_relative_to(root):
                cwd = os.getcwd()
        try:
            await tx._run_process(process, cwd, self.exclude, self.isolation, check=True)
        except CalledProcessError as error:
            code = error.returncode
        except so.SagaError:
            raise
        except OSError as error:
            hint = "; for a line of shell, use sh -c" * (" " in program)
            exit_code = _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_RUN
            message = f"cannot run {program!r}: {error.strerror}{hint}"
            return Report.failure("CommandFailed", message, exit_code)
        if code > 0:
            message = f"{program!r} exited with {code}; nothing was changed"
            return Report.failure("CommandFailed", message, code)
        # One that was told to stop may exit with 0, and its work is half done all the same.
        if number := -code or next(iter(relay.received), 0):
            self.killed_by = number
            message = f"{program!r} was stopped ({signal.strsignal(number)}); nothing was changed"
            return Report.failure("Interrupted", message, 128 + number)
        return None

    async def _review(self, tx: so.Transaction, store: so.Store) -> Report | None:
        """A report, if the changes are to be dropped."""
        if self.dry_run:
            changes = await tx.changes()
            lines = [f"{change.kind:<7}{change.path}" for change in changes]
            lines.append(f"{store.location}: dry run, so dropped: {reports.summary(changes)}")
            return Report(lines, {"store": store.location, "changes": changes})
        if self.ask and tx._changes.staged:
            lines = await review(tx._changes, functools.partial(diff_lines, brief=os.isatty(2)))
            lines = lines or ["only empty directories, or modes, have changed"]
            with contextlib.redirect_stdout(sys.stderr):
                Report([*map(DiffLine, lines)]).show(as_json=False)
            if not await _agrees("Keep these changes? [y/N] "):
                return Report.failure("Declined", "declined; nothing was changed", OWN_FAILURE)
        return None

    def _committed(self, store: str, commit: so.Commit) -> Report:
        summary, commands = reports.summary(commit.changes), list[str]()
        fields: dict[str, Any] = {"store": store, "commit": commit, "undo": None}
        if self.draft is not None:
            lines = [f"{store}: kept in the draft {self.draft!r}: {summary}"]
            fields["draft"] = self.draft
        else:
            lines = [f"{store}: {summary}"]
            if self.keeps_history and commit.changes:
                commands.append(undo := command_line("undo", [store], "--id", commit.id))
                lines.append(f"undo it with: {undo}")
                fields["undo"] = undo
        return Report(lines, fields, changes_files=True, commands=commands)


async def _agrees(question: str) -> bool:
    """The terminal answers if there is one, since standard input may be the command's data."""
    with contextlib.ExitStack() as stack:
        source, answer = 0, b""
        with contextlib.suppress(OSError):
            stack.callback(os.close, source := os.open("/dev/tty", os.O_RDONLY))
        with contextlib.suppress(OSError):
            os.write(2, question.encode())
            while not answer.endswith(b"\n") and len(answer) < 100:
                while not select.select([source], [], [], 0)[0]:
                    await anyio.sleep(0.05)
                if not (byte := os.read(source, 1)):
                    break
                answer += byte
            if not (os.isatty(source) and answer.endswith(b"\n")):
                os.write(2, b"\n")  # No echo has ended the line.
    return answer.strip().lower() in (b"y", b"yes")


def _inherited() -> list[int]:
    """As from ``3<file``, ``<(...)`` or make's job server. Python's own are not inheritable."""
    found = []
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with contextlib.suppress(OSError):
            if int(name) > 2 and os.get_inheritable(int(name)):
                found.append(int(name))
    return found
