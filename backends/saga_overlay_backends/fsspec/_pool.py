"""Keeps many requests in flight."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")

_helpers: ThreadPoolExecutor


def _new_helpers() -> None:
    global _helpers
    _helpers = ThreadPoolExecutor(64, thread_name_prefix="saga-overlay-request")


_new_helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_helpers)


def fan_out(work: Callable[[_T], _R], items: Sequence[_T], width: int) -> list[_R]:
    """``work`` on each item. After a failure no more begin, and those begun are waited for.

    The caller works too, and never waits for a helper to start. So calls may nest.
    """
    if width == 1 or len(items) <= 1:
        return [work(item) for item in items]
    results: dict[int, _R] = {}
    errors: list[BaseException] = []
    queue, running, changed = enumerate(items), 0, threading.Condition()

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

    with contextlib.suppress(RuntimeError):  # No thread is to be had, as the interpreter exits.
        for _ in range(min(width, len(items)) - 1):
            _helpers.submit(drain)
    drain()
    with changed:
        changed.wait_for(lambda: not running)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
