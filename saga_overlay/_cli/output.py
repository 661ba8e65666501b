"""What the command prints: text for people or one JSON object, and progress on a terminal."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Final, TextIO

import msgspec

import saga_overlay as so
from saga_overlay._changes.deltas import Delta
from saga_overlay._changes.git_diff import diff_lines
from saga_overlay._model.errors import public_name
from saga_overlay._model.shell import quote
from saga_overlay.backend import Tick

if TYPE_CHECKING:
    from rich.progress import Progress

JSON_FORMAT: Final = 1
_QUIET_SECONDS: Final = 0.3
_DIFF_COLOURS: Final = {"+": "green", "-": "red", "@": "cyan"}

_EXIT_CODES: Final = {
    so.InvalidInputError: 2,
    so.NotFoundError: 2,
    so.UnsupportedError: 2,
    so.TransactionClosedError: 2,
    so.ConflictError: 3,
    so.RecoveryRequiredError: 4,
    so.IntegrityError: 5,
}


class DiffLine(str):
    """On a terminal it is escaped and coloured. Anywhere else it is kept as it is, for git."""


@dataclass(frozen=True)
class Report:
    """The result of a command, in both forms."""

    lines: list[str]
    fields: dict[str, Any] = field(default_factory=dict)
    exit_code: int = 0
    changes_files: bool = False
    #: Those that it suggests. Each is at the end of a line.
    commands: Sequence[str] = ()

    @classmethod
    def failure(
        cls, type: str, message: str, exit_code: int, commands: Sequence[str] = (), **details: Any
    ) -> Report:
        error = {"type": type, "message": message, **details}
        return cls(f"error: {message}".split("\n"), {"error": error}, exit_code, commands=commands)

    @classmethod
    def of_error(cls, error: so.SagaError) -> Report:
        code = next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), 1)
        names = ("reason", "paths", "retryable", "missing", "unexpected", "drifted", "recovery")
        details = {name: vars(error)[name] for name in names if name in vars(error)}
        commands = [error.recovery.command] if isinstance(error, so.RecoveryRequiredError) else []
        return cls.failure(public_name(error), str(error), code, commands, **details)

    def with_options(self, shown: Sequence[str], secret: Sequence[str]) -> Report:
        """Complete the commands that name remote storage. ``secret`` are names, without values."""
        remote = tuple(text for text in self.commands if "://" in text.replace("file://", ""))
        if not (remote and (shown or secret)):
            return self
        words = "".join(f" --storage-option {quote(pair)}" for pair in shown)
        lines = [line + words if line.endswith(remote) else line for line in self.lines]
        if secret:
            lines.append(f"add the storage options that are not shown: {', '.join(secret)}")
        return replace(self, lines=lines)

    def show(self, as_json: bool) -> int:
        """Print it, and return the exit code."""
        lines, stream = self.lines, sys.stderr if "error" in self.fields else sys.stdout
        if as_json:
            head = {"format": JSON_FORMAT, "ok": self.exit_code == 0, "exit_code": self.exit_code}
            lines = json.dumps(msgspec.to_builtins(head | self.fields), indent=2).split("\n")
            stream = sys.stdout
        if _print(lines, stream):
            return self.exit_code
        warn("the output could not be written")
        # Exit code 1 would say that the files are unchanged.
        return self.exit_code or (0 if self.changes_files else 1)


def diff_for(as_json: bool) -> Callable[[Sequence[Delta], Tick], list[str]]:
    """On a terminal, binary and large files are summed up."""
    return functools.partial(diff_lines, brief=not as_json and os.isatty(1))


def warn(message: str) -> None:
    _print([f"warning: {message}"], sys.stderr)


def _print(lines: list[str], stream: TextIO | None) -> bool:
    if stream is None:
        return False
    try:
        colours = any(isinstance(line, DiffLine) for line in lines) and _has_colours(stream)
        is_terminal = stream.isatty()
        for is_diff, run in itertools.groupby(lines, lambda line: isinstance(line, DiffLine)):
            if is_diff and not is_terminal:
                stream.flush()
                stream.buffer.writelines(f"{line}\n".encode() for line in run)
            else:
                stream.writelines(f"{_render(line, stream.encoding, colours)}\n" for line in run)
        stream.flush()
    except OSError as error:
        # Python flushes once more as it exits, and would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return isinstance(error, BrokenPipeError)
    return True


def _has_colours(stream: TextIO) -> bool:
    from rich.console import Console

    console = Console(file=stream)
    return stream.isatty() and console.color_system is not None and not console.no_color


def _render(line: str, encoding: str, colours: bool) -> str:
    if not isinstance(line, DiffLine):
        return printable(line, encoding)
    text = "\t".join(printable(part, encoding) for part in line.split("\t"))
    if not colours:
        return text
    from rich.style import Style

    # Not through a console, which would expand the tabs.
    return Style(color=_DIFF_COLOURS.get(line[:1])).render(text)


def printable(line: str, encoding: str) -> str:
    """A file's name must not be able to drive the terminal, nor to break the output's encoding."""
    if not line.isprintable():
        line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    return line.encode(encoding, "backslashreplace").decode(encoding)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


class ProgressBar:
    """Appears on a terminal, once the work has turned out to be long."""

    def __init__(self, enabled: bool) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS if enabled else None
        self._bar: Progress | None = None
        self._latest: so.Event | None = None

    def update(self, event: so.Event) -> None:
        self._latest = event
        self.refresh()

    def refresh(self) -> None:
        event = self._latest
        if event is None or self._due is None or time.monotonic() < self._due:
            return
        try:
            self._draw(event)
        except OSError:  # The terminal is gone.
            self.close()

    def _draw(self, event: so.Event) -> None:
        if self._bar is None:
            self._bar = _start_bar()
        what = f"{event.phase.replace('-', ' ')} {event.subject or ''}".strip()
        what = printable(what, self._bar.console.encoding)
        task = self._bar.tasks[0] if self._bar.tasks else None
        if task is None or task.description != what:
            if task is not None:
                self._bar.remove_task(task.id)
            self._bar.add_task(what, total=event.total or None)
        self._bar.update(self._bar.tasks[0].id, completed=event.done)

    def close(self) -> None:
        self._due = None
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()


def _start_bar() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
    )
    bar.start()
    return bar
