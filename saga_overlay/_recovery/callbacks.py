"""The custom steps that a store knows, and how their callbacks are run."""

from __future__ import annotations

import asyncio
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.steps import Step, StepContext
from saga_overlay._protocol.log import StepRun
from saga_overlay._runtime.interrupts import Shield
from saga_overlay._runtime.relay import on_loop, running_loop


class Registry:
    """Steps by name. A journal can name a step, but only the program can supply one."""

    def __init__(self) -> None:
        self._steps: dict[str, Step] = {}
        self._deps: dict[str, Any] = {}
        #: The event loop of whoever registered each step. What its callbacks use may be tied to it.
        self._loops: dict[str, asyncio.AbstractEventLoop] = {}

    def register(
        self, step: Step, deps: Any = None, loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        if not isinstance(step, Step):
            raise InvalidInputError(f"expected a Step, not {type(step).__name__}")
        if self._steps.setdefault(step.name, step) != step:
            raise InvalidInputError(f"another step is already named {step.name!r}; rename one")
        if deps is not None:
            self._deps[step.name] = deps
        known = self._loops.get(step.name)
        if loop is not None and (deps is not None or known is None or not known.is_running()):
            self._loops[step.name] = loop

    def for_one_call(
        self, step: Step, deps: Any, loop: asyncio.AbstractEventLoop | None
    ) -> Registry:
        """A copy in which a step has these, if they are given."""
        other = Registry()
        other._steps, other._deps = self._steps, self._deps.copy()
        other._loops = self._loops | ({} if loop is None else {step.name: loop})
        other.register(step, deps)
        return other

    def get(self, name: str) -> Step | None:
        """Its async callbacks run on the event loop that registered it, while that runs."""
        step, loop = self._steps.get(name), self._loops.get(name)
        if step is None or loop is None or loop is running_loop():
            return step
        return Step(
            name,
            on_loop(loop, step.action),
            compensate=step.compensate and on_loop(loop, step.compensate),
            landed=step.landed and on_loop(loop, step.landed),
        )

    def require(self, step: Step) -> None:
        if not isinstance(step, Step):
            raise InvalidInputError(f"expected a Step, not {type(step).__name__}")
        if self._steps.get(step.name) != step:
            raise InvalidInputError(
                f"step {step.name!r} is not registered, so recovery could not find it; "
                "pass it in steps= or to store.register()"
            )

    def context(self, id: str, run: StepRun, *, recovering: bool) -> StepContext:
        return StepContext(
            args=json.loads(run.started.args),
            key=f"{id}-{run.started.index}",
            transaction_id=id,
            deps=self._deps.get(run.started.name),
            completed=run.result is not None,
            result=None if run.result is None else json.loads(run.result),
            recovering=recovering,
        )


def to_json(value: Any, what: str) -> str:
    try:
        fits = _may_fit(value, limits.STEP_JSON_BYTES)
        text = json.dumps(value, allow_nan=False, separators=(",", ":")) if fits else ""
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{what} must be JSON: {error}") from None
    if not fits or len(text) > limits.STEP_JSON_BYTES:
        raise InvalidInputError(
            f"{what} must be at most {limits.STEP_JSON_BYTES} bytes of JSON; put the rest in a file"
        )
    return text


def _may_fit(value: Any, room: int) -> bool:
    """False if its JSON is certainly larger. Shared parts can make that vast, or endless."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str | list | tuple | dict):
            room -= len(item) + 1
        elif isinstance(item, int):
            room -= item.bit_length() // 4
        if room < 0:
            return False
        if isinstance(item, list | tuple | dict):
            waiting += item
        if isinstance(item, dict):
            waiting += item.values()
    return True


async def call(
    callback: Callable[[StepContext], Any],
    context: StepContext,
    shield: Shield,
    *,
    cancellable: bool = False,
) -> Any:
    """Run a callback. A plain one is always waited for; an async one may be ``cancellable``."""
    if inspect.iscoroutinefunction(callback):
        work = functools.partial(callback, context)
        return await (work() if cancellable else shield.task(work))
    result = await shield.thread(lambda: callback(context))
    if not inspect.isawaitable(result):
        return result
    # A lambda or callable object that turned out to be async.
    return await (result if cancellable and not shield.interrupted else shield.task(lambda: result))
