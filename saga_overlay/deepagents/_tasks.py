"""Names the running task, so that it has the same name if LangGraph runs it again.

By default a checkpoint is saved beside the next step. If that step committed first, and the process
died, the model would be asked anew and its new call be taken for another. So a change waits for it.
"""

from __future__ import annotations

import contextlib
import time
from typing import Final

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.config import get_config

from saga_overlay._runtime.relay import running_loop
from saga_overlay.deepagents._checkpoints import Inquiry, ainquire, inquire, latest, where
from saga_overlay.deepagents._graph import current_task, settings
from saga_overlay.deepagents._runs import current_place

#: Seconds for which a change waits. A checkpointer that has failed ends the run by itself.
_PATIENCE: Final = 10.0


def wait_for_checkpoint() -> None:
    """Not on an event loop, which may be the one that has to save it."""
    if running_loop() is None:
        with contextlib.suppress(NotImplementedError):  # The checkpointer is only async.
            inquire(_saved())


async def await_checkpoint() -> None:
    with contextlib.suppress(NotImplementedError):  # It only blocks.
        await ainquire(_saved())


def task_name() -> tuple[object, ...] | None:
    """``None`` if it will not be run again, or if running it again is the point."""
    place, task = current_place(), current_task()
    if place is None or task is None:
        return None
    checkpoint = settings().get("checkpoint_map", {}).get(task.rpartition("|")[0], task)
    name = place.run.saved.get(checkpoint, checkpoint)
    path = get_config()["metadata"].get("langgraph_path")
    return None if name is None else (place.run.thread, name, path)


def _saved() -> Inquiry[None]:
    place, task = current_place(), current_task()
    if place is None or task is None or settings().get("__pregel_durability") == "exit":
        return
    deadline = time.monotonic() + _PATIENCE
    for graph, checkpoint in settings().get("checkpoint_map", {}).items():
        pause = 0.001
        while checkpoint not in place.run.saved:
            found = yield from latest(graph)
            newest = found.checkpoint["id"] if found else ""
            if newest > checkpoint:
                place.run.saved[checkpoint] = None  # The application has gone back to it.
            elif found and newest == checkpoint:
                place.run.saved[checkpoint] = yield from _unforked(graph, found)
            # A graph around this one may have no checkpointer.
            elif time.monotonic() > deadline or not (found or graph == task.rpartition("|")[0]):
                place.run.saved[checkpoint] = checkpoint
            else:
                yield "sleep", (pause := min(2 * pause, 0.1),)


def _unforked(graph: str, found: CheckpointTuple) -> Inquiry[str]:
    """To resume a thread by naming its last checkpoint only makes a copy of that."""
    while found.metadata.get("source") == "fork" and found.parent_config:
        parent = found.parent_config["configurable"]["checkpoint_id"]
        earlier = yield "previous", (where(graph), found.config)
        if not earlier or earlier[0].checkpoint["id"] != parent:
            break
        found = earlier[0]
    return found.checkpoint["id"]
