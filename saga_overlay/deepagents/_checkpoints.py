"""What LangGraph remembers of the graphs, such as subagents, that a task has run.

A resumed graph goes on after its last finished step, whether or not that step's changes were kept.
So when they are kept, a note of it goes into the graph's checkpoint.
"""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import time
import uuid
from collections.abc import Generator, Iterable, Set
from typing import Any, Final, TypeAlias, TypeVar

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import CONFIG_KEY_CHECKPOINTER

from saga_overlay.deepagents._graph import current_task, settings

_T = TypeVar("_T")

#: Yields the name and the arguments of each call of the checkpointer, and is sent its result.
Inquiry: TypeAlias = Generator[tuple[str, tuple[Any, ...]], Any, _T]

_RESUMING: Final = "__pregel_resuming"
_INTERRUPT: Final = "__interrupt__"
_KEPT: Final = "saga_overlay_kept"
_NO_PROGRESS: Final = (_INTERRUPT, "__resume__", _KEPT)


def inquire(inquiry: Inquiry[_T]) -> _T:
    answer = None
    while True:
        try:
            name, arguments = inquiry.send(answer)
        except StopIteration as end:
            result: _T = end.value
            return result
        saver = settings()[CONFIG_KEY_CHECKPOINTER]
        if name == "sleep":
            time.sleep(*arguments)
        elif name == "previous":
            answer = [*saver.list(arguments[0], before=arguments[1], limit=1)]
        else:
            answer = getattr(saver, name)(*arguments)


async def ainquire(inquiry: Inquiry[_T]) -> _T:
    answer = None
    while True:
        try:
            name, arguments = inquiry.send(answer)
        except StopIteration as end:
            result: _T = end.value
            return result
        saver = settings()[CONFIG_KEY_CHECKPOINTER]
        if name == "sleep":
            await asyncio.sleep(*arguments)
        elif name == "previous":
            answer = [
                each async for each in saver.alist(arguments[0], before=arguments[1], limit=1)
            ]
        else:
            answer = await getattr(saver, f"a{name}")(*arguments)


def note_kept() -> Inquiry[None]:
    """The changes of every step so far of the running task's graphs have been kept."""
    for saved in (yield from _graphs()):
        yield "put_writes", (saved.config, [(_KEPT, True)], _progress(saved))


def resumed_graphs() -> Inquiry[list[bool]]:
    """For each graph that the running task will go on with, whether its changes were kept."""
    found = []
    for saved in (yield from _graphs()) if settings().get(_RESUMING) else ():
        # An application may have edited the state since the pause.
        while saved.metadata.get("source") in ("update", "fork") and saved.parent_config:
            if _is_kept(saved) or not (parent := (yield "get_tuple", (saved.parent_config,))):
                break
            saved = parent
        found.append(_is_kept(saved))
    return found


def waiting(tasks: Iterable[str], asked: Set[str]) -> Inquiry[set[str]]:
    """Those of the tasks that have passed on one of these interrupts, also from a graph within."""
    by_graph: dict[str, dict[str, str]] = {}
    for task in tasks if asked and current_task() else ():
        by_graph.setdefault(task.rpartition("|")[0], {})[task.rpartition(":")[2]] = task
    found = set()
    for graph, by_id in by_graph.items():
        saved = yield from latest(graph)
        for id, channel, value in (saved and saved.pending_writes) or ():
            if channel == _INTERRUPT and id in by_id:
                interrupts = value if isinstance(value, list | tuple) else [value]
                if any(getattr(each, "id", None) in asked for each in interrupts):
                    found.add(by_id[id])
    return found


def _graphs() -> Inquiry[list[CheckpointTuple]]:
    found = []
    if task := current_task():
        for number in itertools.count():
            if (saved := (yield from latest(f"{task}|{number}" if number else task))) is None:
                break
            found.append(saved)
    return found


def latest(graph: str) -> Inquiry[CheckpointTuple | None]:
    saved: CheckpointTuple | None = yield "get_tuple", (where(graph),)
    return saved


def where(graph: str) -> dict[str, Any]:
    return {"configurable": {**settings(), "checkpoint_ns": graph, "checkpoint_id": None}}


def _is_kept(saved: CheckpointTuple) -> bool:
    return (_progress(saved), _KEPT) in [write[:2] for write in saved.pending_writes or ()]


def _progress(saved: CheckpointTuple) -> str:
    """In the form of a task's id, and of no task. It changes when a task ends or fails."""
    ended = {write[:2] for write in saved.pending_writes or () if write[1] not in _NO_PROGRESS}
    return str(uuid.UUID(bytes=hashlib.sha256(repr(sorted(ended)).encode()).digest()[:16]))
