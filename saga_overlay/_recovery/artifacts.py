"""Writes and reads recovery artifacts."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Final

import msgspec
import platformdirs

from saga_overlay._model.errors import InvalidInputError, redact
from saga_overlay._model.paths import escaped
from saga_overlay._model.results import Failure, Recovery
from saga_overlay._model.shell import command_line
from saga_overlay._runtime.monitor import logger
from saga_overlay.backend import Backend

FORMAT: Final = 1


class _Version(msgspec.Struct):
    format: int


def describe(
    error: BaseException, *, target: str | None = None, step: str | None = None
) -> Failure:
    try:
        text = redact(str(error))[:2000]
    except Exception:
        text = ""
    text = escaped(text) or type(error).__name__
    if step is not None:
        text = f"step {step!r}: {text}"
    elif target is not None and repr(target) not in text:
        text = f"{target!r}: {text}"
    return Failure(type=type(error).__name__, message=text, target=target, step=step)


def command(
    stores: Sequence[str], id: str, *, keep_current: bool = False, steps: Sequence[str] = ()
) -> str:
    """The repair. ``steps`` are the addresses of those that it has to call."""
    options = [word for address in steps for word in ("--steps", address)]
    return command_line("recover", stores, "--id", id, *options, *["--keep-current"] * keep_current)


def is_contested(failures: Sequence[Failure]) -> bool:
    """Whether only a person's choice can settle it."""
    return any(failure.type == "Conflict" for failure in failures)


def save(recovery: Recovery, backend: Backend | None) -> Recovery:
    """Save to the store, or else to the user's state directory. This never raises."""

    def encode(location: str) -> bytes:
        located = dataclasses.replace(recovery, location=location)
        return msgspec.json.format(msgspec.json.encode(located)) + b"\n"

    id = recovery.transaction_id
    for write in [backend.save_artifact, _save_locally] if backend else [_save_locally]:
        try:
            return dataclasses.replace(recovery, location=write(id, encode))
        except Exception as error:
            logger.warning("transaction %s: cannot save its artifact: %s", id, redact(str(error)))
    return recovery


def load(id: str, backend: Backend) -> Recovery | None:
    """A transaction's artifact, if one can be read. The journal, not this, drives recovery."""
    with contextlib.suppress(Exception):
        path = _local_path(id)
        location, data = backend.load_artifact(id) or (str(path), path.read_bytes())
        return parse(data, location)
    return None


def parse(data: bytes, location: str) -> Recovery:
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        found = msgspec.json.decode(data, type=_Version).format
        if found == FORMAT:
            return dataclasses.replace(msgspec.json.decode(data, type=Recovery), location=location)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InvalidInputError(
            f"{location!r} is not a recovery artifact: {error}; name the store instead"
        ) from None
    raise InvalidInputError(
        f"the artifact {location!r} has format {found}, and this release reads format {FORMAT}; "
        "upgrade saga-overlay"
    )


def forget(id: str) -> None:
    """Delete a settled transaction's artifact from the user's state directory."""
    with contextlib.suppress(OSError, RuntimeError):
        _local_path(id).unlink()


def _local_path(id: str) -> Path:
    return platformdirs.user_state_path("saga-overlay") / "recovery" / f"{id}.json"


def _save_locally(id: str, artifact: Callable[[str], bytes]) -> str:
    path = _local_path(id)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(artifact(str(path)))
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
    return str(path)
