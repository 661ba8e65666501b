"""``execute``: a command sees its turn's files, and its writes belong to its tool call."""

from __future__ import annotations

import dataclasses
import functools
import os
import subprocess
import weakref
from collections.abc import Mapping
from typing import Final, cast

from deepagents.backends.protocol import ExecuteResponse, SandboxBackendProtocol

from saga_overlay._agents.commands import INHERITED as _INHERITED
from saga_overlay._agents.commands import CommandChanges, InMemory
from saga_overlay._agents.scopes import Call, receiver, replay
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._commands.process import Options, Process
from saga_overlay._commands.runner import Runner, Terms, close_all
from saga_overlay._commit.coordinator import new_id
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._recovery.recovering_base import RecoveringBase
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.deepagents._failures import FAILURES, for_the_model
from saga_overlay.deepagents._graph import current_task
from saga_overlay.deepagents._handle import StoreHandle, scopes
from saga_overlay.deepagents._keys import DoneBeforeError
from saga_overlay.deepagents._landing import Part, land, once_for
from saga_overlay.deepagents._runs import current_place

# As deepagents' own shell has them.
_SECONDS: Final = 120
_OUTPUT_BYTES: Final = 100_000
_TIMED_OUT: Final = 124
_DROPPED: Final = "Its file changes were not kept."


@functools.cache
def with_execute(kind: type) -> type:
    """deepagents tells by a backend's class whether to offer the tool."""
    if issubclass(kind, SandboxBackendProtocol):
        return kind
    return type(kind.__name__, (kind, SandboxBackendProtocol), {"__module__": kind.__module__})


class Shell:
    """It keeps a copy from one command to the next, where it needs one."""

    def __init__(self, handle: StoreHandle, env: Mapping[str, str] | None) -> None:
        self._handle = handle
        self._env = Process("true", {} if env is None else env).env
        self._runner = runner = Runner()
        weakref.finalize(self, _clear_up, runner)

    async def close(self) -> None:
        await close_all([self._runner])

    async def execute(self, command: str, timeout: float | None) -> ExecuteResponse:
        seconds = _SECONDS if timeout is None else timeout
        if not (isinstance(seconds, int | float) and seconds > 0):
            raise InvalidInputError(f"timeout must be more than 0 seconds, not {timeout!r}")
        if not (command and isinstance(command, str)):
            return ExecuteResponse("Error: Command must be a non-empty string.", 1)
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | self._env
        options = Options(
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            most=_OUTPUT_BYTES + 1,
            timeout=seconds,
        )
        process, note = None, ""
        try:
            code = await self._run(process := Process(command, env, options))
        except DoneBeforeError as done:
            return ExecuteResponse(*cast("tuple[str, int, bool]", done.result))
        except FAILURES as error:
            code, note = 1, f"Error: {for_the_model(error)}. {_DROPPED}"
        if process is not None and process.has_timed_out:
            code = _TIMED_OUT
            note = f"Error: Command timed out after {seconds:g} seconds. {_DROPPED}"
        elif code < 0:
            note = f"Error: Command was killed by signal {-code}. {_DROPPED}"
        return _response(process, code, note)

    async def _run(self, process: Process) -> int:
        handle, scope = self._handle, scopes.get().get(self._handle)
        (target := await handle.target())._check("run a command")
        # A command reads the real files, so it cannot be shown only what is committed.
        recoverer, timeout = target._context.recoverer, handle.terms().wait_timeout
        base = target._context.files(
            RecoveringBase(id := new_id(), recoverer, Monitor(id), timeout)
        )
        beneath, turn, once = receiver(scope), handle.turn, None

        def recorded() -> object:
            return dataclasses.astuple(_response(process, result.returncode, ""))

        if beneath is None:
            once = await once_for([process.command], recorded, handle)
        changes = ChangeSet(base) if beneath is None else beneath.changes.fork(base)
        changes.spooler = InMemory(changes.spooler)
        result = await self._runner.run(changes, process, Terms(check=False), target._check)
        if not (operation := CommandChanges(changes)).paths:
            return result.returncode
        if turn is not None and beneath is None:
            await turn.note_change()
        call = Call(operation, operation.before, current_task(), reach=operation.paths)
        await land(
            [Part(handle, scope, functools.partial(replay, [call]), handle.terms())], once=once
        )
        if turn is not None and beneath is not None:
            await turn.note_change()
        if place := current_place():
            # The agent may overwrite what its own command has made of a file that it knew.
            seen, before = place.sightings.of(handle.tag), operation.before
            known = [path for path in seen if path in before and seen[path] == before[path]]
            place.sightings.note_change(handle.tag, {path: operation.after(path) for path in known})
        return result.returncode


def _response(process: Process | None, code: int, note: str) -> ExecuteResponse:
    """In the form that deepagents' own shell gives."""
    out, err = (process.stdout or b"", process.stderr or b"") if process else (b"", b"")
    lines = [b"[stderr] " + line for line in err.strip().splitlines()]
    data = b"\n".join(filter(None, [out, *lines]))
    output = data[:_OUTPUT_BYTES].decode(errors="replace") or ("" if note else "<no output>")
    if truncated := max(len(data), len(err)) > _OUTPUT_BYTES:
        output += f"\n\n... Output truncated at {_OUTPUT_BYTES} bytes."
    if code:
        output = f"{output.rstrip()}\n\n{note or f'Exit code: {code}'}".lstrip("\n")
    return ExecuteResponse(output, code, truncated)


def _clear_up(runner: Runner) -> None:
    for workspace in runner.close():
        workspace.remove()
