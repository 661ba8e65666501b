"""Runs a user's async callback on the user's own event loop, from another."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeVar

_A = TypeVar("_A")

#: Seconds for which the loop may fail to begin. Then it is blocked in a call that waits for this.
PATIENCE: Final = 5.0


def running_loop() -> asyncio.AbstractEventLoop | None:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


def on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[_A], Any]) -> Callable[[_A], Any]:
    """A plain callback stays one, and only an awaitable that it returns goes to the loop."""

    async def relayed(argument: _A) -> Any:
        return await _relay(loop, callback(argument))

    def plain(argument: _A) -> Any:
        result = callback(argument)
        return _relay(loop, result) if inspect.isawaitable(result) else result

    return relayed if inspect.iscoroutinefunction(callback) else plain


async def _relay(loop: asyncio.AbstractEventLoop, work: Awaitable[Any]) -> Any:
    if running_loop() in (None, loop) or not loop.is_running():
        return await work
    taken, tasks = threading.Lock(), list[asyncio.Task[Any] | None]()

    async def run() -> Any:
        tasks.append(asyncio.current_task())
        return await work if taken.acquire(blocking=False) else None

    ended = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), loop))
    try:
        await asyncio.wait([ended], timeout=PATIENCE)
        if taken.acquire(blocking=False):
            ended.cancel()
            return await work
        await asyncio.wait([ended])
    except asyncio.CancelledError:
        # It must have ended before anyone asks whether it landed.
        if taken.acquire(blocking=False):
            ended.cancel()
            getattr(work, "close", lambda: None)()
        elif not ended.done() and (task := tasks[0]) is not None:
            loop.call_soon_threadsafe(task.cancel)
            while not ended.done() and loop.is_running():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([ended], timeout=0.1)
        raise
    return ended.result()
