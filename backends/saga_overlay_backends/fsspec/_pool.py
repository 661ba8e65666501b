"""Keeps many requests in flight."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from saga_overlay.backend import Pools
from saga_overlay_backends.fsspec._drivers import wire

_T = TypeVar("_T")
_R = TypeVar("_R")

_helpers = Pools(64, "saga-overlay-request")


def fan_out(work: Callable[[_T], _R], items: Sequence[_T], width: int, location: str) -> list[_R]:
    """``work`` on each item. After a failure no more begin, and those begun are waited for.

    The caller works too, and never waits for a helper to start. So calls may nest.
    """
    if width == 1 or len(items) <= 1:
        return [work(item) for item in items]
    results: dict[int, _R] = {}
    errors: list[BaseException] = []
    queue, running, changed = enumerate(items), 0, threading.Condition()
    context = contextvars.copy_context()

    def drain() -> None:
        nonlocal running
        while True:
            with changed:
                if errors or (taken := next(queue, None)) is None:
                    return
                running += 1
            try:
                results[taken[0]] = work(taken[1])
            except BaseException as error:
                errors.append(error)
            with changed:
                running -= 1
                changed.notify_all()

    def help() -> None:
        with wire.aside():
            drain()

    with contextlib.suppress(RuntimeError):  # No thread is to be had, as the interpreter exits.
        for _ in range(min(width, len(items)) - 1):
            _helpers.at(location).submit(lambda: context.copy().run(help))
    drain()
    with changed:
        changed.wait_for(lambda: not running)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
