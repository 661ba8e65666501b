"""Runs every ``SagaBackend``'s work on one event loop of its own.

One run of an agent calls its backend from threads and from tasks, and may block its own event loop
while it does.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

from saga_overlay._runtime.bridge import SharedBridge, Shortcut
from saga_overlay.deepagents import _alarms

_T = TypeVar("_T")

_shared = SharedBridge("saga-overlay-agents")


def call(work: Callable[[], Awaitable[_T]], shortcut: Shortcut | None = None) -> _T:
    with _alarms.reporting():
        return _shared.get().block_on(work, shortcut)


async def acall(work: Callable[[], Awaitable[_T]], shortcut: Shortcut | None = None) -> _T:
    with _alarms.reporting():
        return await _shared.get().wait_for(work, shortcut)
