"""Runs commands: chooses the isolation, and keeps the workspaces."""

from __future__ import annotations

import contextlib
import errno
import os
import subprocess
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Final, Literal, NamedTuple, TypeAlias, get_args

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._commands.environments import has_project, importing_from
from saga_overlay._commands.harvest import Harvest
from saga_overlay._commands.outside import Outside
from saga_overlay._commands.process import Launch, NoEntranceError, Process
from saga_overlay._commands.scene import Scene, store_of
from saga_overlay._commands.workspace import Workspace
from saga_overlay._model.errors import InvalidInputError, NotFoundError, UnsupportedError
from saga_overlay._model.paths import STATE_DIRECTORY, PathArg, check_prefix
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._runtime.interrupts import Shield, as_saga_error, io, io_regardless
from saga_overlay._runtime.monitor import logger
from saga_overlay.backend import Backend

Isolation: TypeAlias = Literal["auto", "overlay", "copy"]

COPY_MEANS: Final = (
    "that costs the tree's size, and an absolute path to the root that is kept in a file, as by "
    "a CMake build directory, still reaches the real files"
)


class Terms(NamedTuple):
    """As given to ``run_process``."""

    cwd: PathArg | None = ""
    exclude: str | Iterable[str] = ()
    isolation: str = "auto"
    check: bool = True


def check_isolation(given: object) -> str:
    if isinstance(given, str) and given.lower() in get_args(Isolation):
        return given.lower()
    raise InvalidInputError(f"isolation must be auto, overlay or copy, not {given!r}")


def why_not_overlay(store: Backend) -> str | None:
    """Mount it for no command, and say what is in the way if that fails. Blocks."""
    try:
        workspace = Workspace(store.local_root, store.overlayfs())
        try:
            os.mkdir(workspace.top)
            workspace.hide(STATE_DIRECTORY)
            Process("", {}).run(Launch([], "", {}, workspace.entrance()))
        finally:
            workspace.remove()
    except UnsupportedError as error:
        return str(error)
    return None


class Runner:
    """Commands that run side by side each get a workspace. It ends in :func:`close_all`."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._idle: list[Workspace] = []
        self._running: set[Process] = set()
        self._is_closed = False
        #: Why "auto" has turned to copies.
        self._obstacle: str | None = None

    async def run(
        self, changes: ChangeSet, process: Process, terms: Terms, check_open: Callable[[], None]
    ) -> subprocess.CompletedProcess[bytes]:
        self._leave_the_parents_work()
        isolation = check_isolation(terms.isolation)
        # An iterator would be empty at a second attempt.
        terms = terms._replace(exclude=Excludes(terms.exclude, defaults=()).patterns)
        if isolation == "overlay" or (isolation == "auto" and self._obstacle is None):
            try:
                return await self._attempt(changes, process, terms, check_open, overlay=True)
            except NoEntranceError as error:
                if isolation == "overlay":
                    raise UnsupportedError(
                        f"overlayfs cannot serve here: {error}; choose the isolation 'copy'"
                    ) from None
                self._obstacle = str(error)
            if changes.backend.local_root is not None:
                logger.warning("commands run in a copy, since %s; %s", self._obstacle, COPY_MEANS)
        return await self._attempt(changes, process, terms, check_open, overlay=False)

    def stop(self) -> None:
        """Kill the commands that are running."""
        self._leave_the_parents_work()
        for process in self._running.copy():
            process.stop()

    def close(self) -> list[Workspace]:
        """Returns what is left to remove."""
        self.stop()
        with self._lock:
            self._is_closed, idle, self._idle = True, self._idle, []
        return idle

    async def _attempt(
        self,
        changes: ChangeSet,
        process: Process,
        terms: Terms,
        check_open: Callable[[], None],
        *,
        overlay: bool,
    ) -> subprocess.CompletedProcess[bytes]:
        store, excludes = store_of(changes), Excludes(terms.exclude, defaults=())
        taken, job = list[Workspace](), None

        def begin() -> str:
            directory = _directory(terms.cwd, store)
            taken.append(self._take(store, overlay=overlay))
            return directory

        self._running.add(process)
        try:
            directory = await io(begin)
            job = _Job(changes, process, taken[0], excludes)
            result = process.result(await job.run(directory))
            check_open()
            if terms.check:
                result.check_returncode()
            if result.returncode >= 0:  # One that was killed may have stopped anywhere.
                await job.stage(check_open)
            return result
        finally:
            self._running.discard(process)
            with self._lock:
                if job is not None and job.is_filled and not self._is_closed:
                    self._idle.append(taken.pop())
            if taken:
                await io_regardless(taken[0].remove)

    def _leave_the_parents_work(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._lock = os.getpid(), threading.Lock()
            self._idle, self._running = [], set()

    def _take(self, store: Backend, *, overlay: bool) -> Workspace:
        try:
            overlayfs = store.overlayfs() if overlay else None
        except UnsupportedError as error:
            raise NoEntranceError(str(error)) from None
        with self._lock:
            for workspace in self._idle:
                if (workspace.overlayfs is not None) == overlay and workspace.is_intact():
                    self._idle.remove(workspace)
                    return workspace
        return Workspace(store.local_root, overlayfs)


async def close_all(runners: Iterable[Runner]) -> None:
    def remove() -> None:
        for workspace in idle:
            workspace.remove()

    if idle := [workspace for runner in runners for workspace in runner.close()]:
        await io_regardless(remove)


class _Job:
    """One command in one workspace."""

    def __init__(
        self, changes: ChangeSet, process: Process, workspace: Workspace, excludes: Excludes
    ) -> None:
        self._changes, self._process, self._workspace = changes, process, workspace
        self._excludes = excludes
        self._monitor = changes.base.monitor.fork()
        self._scene = Scene(changes, self._monitor)
        self._outside: Outside | None = None
        #: The workspace is in a known state, so another command can use it.
        self.is_filled = False

    async def run(self, directory: str) -> int:
        self._changes.base.refresh()
        await self._changes.base.look([""], self._fill, self._monitor.stop)
        shield = Shield(on_interrupt=self._process.stop)
        try:
            return await shield.thread(lambda: self._launch(directory))
        except NoEntranceError:
            self.is_filled = False
            raise
        finally:
            shield.reraise()

    async def stage(self, check_open: Callable[[], None]) -> None:
        changes, workspace, monitor = self._changes, self._workspace, self._monitor
        harvest = Harvest(changes, self._scene, workspace, self._outside, self._excludes, monitor)

        def gather() -> None:
            self.is_filled = False
            harvest.gather(workspace.checkout(changes, monitor))
            self.is_filled = True

        await io(gather, at=changes.backend.location, on_interrupt=monitor.stop)
        await harvest.stage(check_open)

    def _fill(self) -> None:
        scene, workspace = self._scene, self._workspace
        (scene.look_at_changes if workspace.overlayfs else scene.look_at_everything)()
        workspace.fill(scene, workspace.checkout(self._changes, self._monitor), self._monitor)
        self.is_filled = True

    def _launch(self, directory: str) -> int:
        try:
            launch = self._prepare(directory)
        except OSError as error:  # It must not pass for one of the command's.
            raise as_saga_error(error) from error
        try:
            with self._outside.listing() if self._outside else contextlib.nullcontext():
                return self._process.run(launch)
        except OSError as error:
            if error.filename == launch.cwd and error.errno in (errno.ENOENT, errno.ENOTDIR):
                raise NotFoundError(f"cwd {directory!r} is no directory; check the path") from None
            raise

    def _prepare(self, directory: str) -> Launch:
        workspace, words, env = self._workspace, self._process.words, self._process.env
        top, entrance = workspace.top, workspace.entrance()
        if workspace.relocation is not None:
            texts = workspace.relocation.texts([*words, *env.values()], env.get("HOME"))
            words, env = texts[: len(words)], dict(zip(env, texts[len(words) :], strict=True))
            if has_project(workspace.placed):
                env = importing_from(top, str(self._scene.store.local_root), env)
        instant = workspace.hand_over()
        if workspace.overlayfs is not None:
            top = str(self._scene.store.local_root)
            self._outside = Outside(top, instant)
        cwd = os.path.join(top, directory) if directory else top
        if "PWD" in env and os.path.realpath(env["PWD"]) != cwd:
            env = env | {"PWD": cwd}
        return Launch(words, cwd, env, entrance)


def _directory(cwd: PathArg | None, store: Backend) -> str:
    """Relative to the root, as which it may also be given. Blocks."""
    if isinstance(cwd, str | os.PathLike) and os.path.isabs(cwd) and (root := store.local_root):
        with contextlib.suppress(ValueError):
            cwd = Path(cwd).resolve().relative_to(root)
    return check_prefix("" if cwd is None else cwd)
