"""Turns what was typed into what the library takes."""

import contextlib
import importlib
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import saga_overlay as so
from saga_overlay._api.targets import directory_of
from saga_overlay._model import limits
from saga_overlay._model.paths import STATE_DIRECTORY
from saga_overlay._recovery import artifacts

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_REMOTE_ARTIFACT = re.compile(r"(.+://.*)/\.saga/recovery/([0-9a-f]+)(?:\.\w+)?\.json", re.DOTALL)


def storage_options(pairs: Iterable[str] | None) -> dict[str, Any]:
    """A value is text, unless it is ``true``, ``false``, ``null`` or a JSON object or list."""
    options: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise so.InvalidInputError("--storage-option takes KEY=VALUE")
        options[key] = value
        if value in ("true", "false", "null") or value.startswith(("{", "[")):
            with contextlib.suppress(ValueError):
                options[key] = json.loads(value)
    return options


def age(text: str | None, option: str = "--older-than") -> float | None:
    """Seconds. A number without a unit could mean seconds or days, so only 0 may lack one."""
    if text is None:
        return None
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])|0", text.strip().lower())
    if found is None:
        raise so.InvalidInputError(f"{option} takes an age such as 30m or 7d, not {text!r}")
    return float(found[1]) * _SECONDS[found[2]] if found[1] else 0.0


def steps(names: Iterable[str] | None) -> list[so.Step]:
    """Import each ``MODULE:NAME``, which is a step or a collection of steps."""
    found: list[so.Step] = []
    for name in names or ():
        module, _, attribute = name.partition(":")
        if not (module and attribute):
            raise so.InvalidInputError(f"--steps takes MODULE:NAME, not {name!r}")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            value = getattr(importlib.import_module(module), attribute)
        except Exception as error:
            raise so.InvalidInputError(f"cannot load --steps {name!r}: {error!r}") from error
        found += value if isinstance(value, list | tuple | set | frozenset) else [value]
    return found


def artifact(target: str) -> tuple[Sequence[str], str] | None:
    """The stores and transaction of an artifact, or ``None`` if the target is not one."""
    if (path := directory_of(target)) is None:
        remote = _REMOTE_ARTIFACT.fullmatch(target)
        return remote and ([remote[1]], remote[2])
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            recovery = artifacts.parse(file.read(limits.JOURNAL_BYTES), str(path))
    except OSError as error:
        raise so.StorageError(f"cannot read {target!r}: {error.strerror}; check it") from error
    # One that lies in a store is about that store, wherever it has been moved or copied. It may
    # have come with the tree, so no other location is opened on its word.
    if path.parent.parent.name == STATE_DIRECTORY:
        return [str(path.parents[2])], recovery.transaction_id
    return recovery.stores or [recovery.store], recovery.transaction_id


def prefixes(
    common: list[str] | None, own: list[str] | None, targets: list[str]
) -> str | list[str] | dict[object, str | list[str]]:
    """The ``into`` of ``--into`` and ``--into-for``. A URL or a prefix may have a ``=`` too."""
    if not own:
        return common or ""
    found: dict[str, list[str]] = {}
    for pair in own:
        if not (named := [target for target in targets if pair.startswith(f"{target}=")]):
            raise so.InvalidInputError(
                "--into-for takes TARGET=PREFIX, with a TARGET as it is given"
            )
        target = max(named, key=len)
        found.setdefault(target, []).append(pair[len(target) + 1 :])
    return {target: found.get(target) or common or "" for target in targets}
