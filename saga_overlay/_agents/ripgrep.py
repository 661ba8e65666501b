"""Asks ripgrep which files hold a text, so that a search need not open the others.

Nothing that it prints is shown: the files that it names are read like any other. But it reads the
disk as it is, and so could miss a file whose committed content is elsewhere for the moment. So it
is believed only if no transaction can have changed the directory while it ran.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import time
from collections.abc import Collection
from pathlib import Path
from typing import Final

from saga_overlay._agents import ignores
from saga_overlay._agents.view import Budget, View
from saga_overlay._agents.walk import Pattern, Walk
from saga_overlay._history.committed_files import CommittedFiles
from saga_overlay._model.errors import SagaError
from saga_overlay._model.paths import STATE_DIRECTORY, ancestors, join
from saga_overlay._private.view import DraftView
from saga_overlay._protocol.claims import Footprint
from saga_overlay._recovery.rivals import rivals_at_home
from saga_overlay._runtime.interrupts import io_regardless, look
from saga_overlay.backend import Backend, Readable, cancellation, temporary_file

_OPTIONS: Final = (
    *("--no-config", "--files-with-matches", "--null", "--fixed-strings"),
    *("--binary", "--encoding=none", "--no-mmap", "--hidden"),
    # It is to read the .gitignore files at and below the directory, and no others.
    *("--no-require-git", "--no-ignore-parent", "--no-ignore-dot"),
    *("--no-ignore-global", "--no-ignore-exclude"),
)
_NEVER: Final = ("--glob=!.git", f"--glob=!{STATE_DIRECTORY}")
#: A pattern for a file's name that means the same to ripgrep as to any other matcher.
_PLAIN_NAME: Final = re.compile(r"(?:[\w.-]|\*(?!\*)|\{\w+(?:,\w+)+\})*", re.ASCII)


async def sift(
    view: View, walk: Walk, text: str, pattern: Pattern, budget: Budget
) -> Collection[str] | None:
    """Run the walk with ripgrep beside it. Returns the files that may hold the text, if known."""
    files, start = view.files, walk.start
    store, root = _on_disk(files), files.local_root
    fits = text and text.isprintable() and _PLAIN_NAME.fullmatch(pattern.name)
    if not (store and root and fits and walk.is_plain) or start is None:
        await walk.run()
        return None
    run = _Run(store, root, start)
    try:
        await look(lambda: run.begin(text, pattern, walk.rules), at=files.location)
        await walk.run()
        changed = await view.changed_below(start)
        # It has gone by the rules on the disk.
        if not walk.is_plain or any(path.rpartition("/")[2] == ignores.NAME for path in changed):
            return None
        named = await look(lambda: run.finish(budget), at=files.location)
        return None if named is None else {*named, *changed}
    finally:
        if run.is_running:
            await io_regardless(run.end)


def _on_disk(files: Readable) -> Backend | None:
    """The store, if these are its present files, or those with a draft's on top."""
    if isinstance(files, DraftView):
        files = files.records.backend
    if isinstance(files, CommittedFiles):
        files = files.store
    return files if isinstance(files, Backend) else None


class _Run:
    """Its methods block."""

    def __init__(self, store: Backend, root: Path, start: str) -> None:
        self._store, self._root, self._start = store, root, start
        self._process: subprocess.Popen[bytes] | None = None
        self._before: object = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def begin(self, text: str, pattern: Pattern, rules: ignores.Rules) -> None:
        if (program := shutil.which("rg")) is None:
            return
        picks = [f"--glob={pattern.name}"] if pattern.name else []
        command = [os.path.abspath(program), *_OPTIONS, *picks, *_NEVER]
        with contextlib.suppress(OSError, ValueError, SagaError), temporary_file() as outer:
            outer.write(b"\n".join(rules.loosened()))
            outer.seek(0)
            self._before = self._store.endings()
            self._process = subprocess.Popen(
                [*command, "--ignore-file=/dev/stdin", b"--regexp=" + text.encode(), "."],
                cwd=self._root / self._start,
                stdin=outer,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )

    def finish(self, budget: Budget) -> list[str] | None:
        """The files that it names."""
        if (process := self._process) is None:
            return None
        # If it is too slow, the rest of the time goes to a search that has something to show.
        patience = min((budget.deadline - time.monotonic()) / 2, 3600)
        with (
            contextlib.suppress(subprocess.TimeoutExpired, OSError, SagaError),
            cancellation.get().calling(process.kill),
        ):
            output, _ = process.communicate(timeout=patience)
            self._process = None
            if process.returncode in (0, 1) and self._was_still():
                names = output.decode(errors="surrogateescape").split("\0")[:-1]
                return [join(self._start, name.removeprefix("./")) for name in names]
        return None

    def end(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()

    def _was_still(self) -> bool:
        """A transaction that has written is either still among the claimants, or has ended."""
        store, start = self._store, self._start
        searched = Footprint(reads=[start]).renamed(store.fold)
        if store.neighbours({start, *ancestors(start)} - {""}):
            return False
        rivals = rivals_at_home(store, store.claimants())
        is_claimed = any(searched.contested(rival.footprint) for rival in rivals)
        return not is_claimed and self._before is not None and store.endings() == self._before
