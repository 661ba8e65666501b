"""Finds the ``MODULE:NAME`` by which the command can import a step."""

import functools
import sys

from saga_overlay._model.steps import Step
from saga_overlay._protocol.log import BranchLog


def address_of(step: Step) -> str | None:
    """Looks among the globals of the modules that define its callbacks, and imports nothing."""
    for callback in (step.compensate, step.landed, step.action):
        while isinstance(callback, functools.partial):
            callback = callback.func
        module = sys.modules.get(getattr(callback, "__module__", None) or "")
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is step and (home := _importable_name(module)):
                return address if _is_address(address := f"{home}:{name}") else None
    return None


def addresses_in(log: BranchLog) -> list[str]:
    """Those of the steps that a recovery may yet have to call."""
    found = (run.started.address for run in log.steps if not run.compensated)
    return [address for address in dict.fromkeys(found) if address and _is_address(address)]


def _is_address(text: str) -> bool:
    module, _, name = text.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), name))


def _importable_name(module: object) -> str | None:
    """A script has none: to import it could be to run it again."""
    name = getattr(module, "__name__", None)
    return None if name in ("__main__", "__mp_main__") else name
