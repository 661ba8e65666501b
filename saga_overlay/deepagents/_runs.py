"""Watches the runs of graphs: whose thread each is, whether it resumes, and whether it pauses.

Nothing else tells a block, or a backend, what became of a graph that was invoked inside it. The
callbacks run on the application's event loop, so they only take notes.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent, GraphResumeEvent
from langgraph.errors import GraphInterrupt
from langgraph.types import Command

from saga_overlay.deepagents._graph import settings
from saga_overlay.deepagents._sightings import Sightings

#: Each list gets the runs that begin in this context.
_listeners: ContextVar[tuple[list[Run], ...]] = ContextVar("listeners", default=())


@dataclass(eq=False)
class Run:
    """One call of an outermost graph, or of a chain that may turn out to be one."""

    thread: str | None
    #: It goes on from a checkpoint, and has no new input.
    resumes: bool
    #: That checkpoint, if the caller has named one.
    origin: str | None
    is_graph: bool = False
    #: The numbers of its first step, and of its latest.
    steps: tuple[int, int] | None = None
    #: The checkpoints at which it began and paused, as far as it has told.
    resumed_at: str | None = None
    paused_at: str | None = None
    #: Those that are known to be saved, each with what stands for it in a key.
    saved: dict[str, str | None] = field(default_factory=dict)
    paused: bool = False
    #: It has neither raised nor been broken off.
    returned: bool = False
    #: The tasks that have asked a question, and so will start over.
    paused_tasks: set[str] = field(default_factory=set)
    #: For whoever must do a thing once in a run, or count how often it is done.
    counts: Counter[object] = field(default_factory=Counter)


class Place(NamedTuple):
    """Where in a run some code is."""

    run: Run
    sightings: Sightings
    #: The namespace of its task. That of the run itself is ``None``.
    task: str | None
    is_node: bool = False


class _Watcher(GraphCallbackHandler):
    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self) -> None:
        self.places: dict[UUID | None, Place] = {}

    def on_chain_start(
        self,
        serialized: object,
        inputs: object,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        metadata: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> None:
        metadata, outer = metadata or {}, self.places.get(parent_run_id)
        thread = str(metadata["thread_id"]) if "thread_id" in metadata else None
        task = metadata.get("langgraph_checkpoint_ns")
        if run_id in self.places:
            return
        if outer is not None and task is not None and thread == outer.run.thread:
            outer.run.is_graph = True
            self.places[run_id] = outer._replace(task=task, is_node=task != outer.task)
            if outer.task is None and (step := metadata.get("langgraph_step")) is not None:
                outer.run.steps = (outer.run.steps or (step,))[0], step
            return
        run = Run(
            thread, inputs is None or isinstance(inputs, Command), metadata.get("checkpoint_id")
        )
        self.places[run_id] = Place(run, Sightings(), None)
        for runs in _listeners.get() if thread is not None or task is None else ():
            runs.append(run)

    def on_chain_end(self, outputs: object, *, run_id: UUID, **_: Any) -> None:
        if (place := self.places.pop(run_id, None)) is None:
            return
        if place.task is None:
            place.run.returned = True
        elif place.is_node:
            place.sightings.leave_in_update(outputs)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        place = self.places.pop(run_id, None)
        if place and place.task is not None and isinstance(error, GraphInterrupt):
            place.run.paused = True
            place.run.paused_tasks.add(place.task)

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        """This alone tells of a breakpoint between two steps."""
        if place := self.places.get(event.run_id):
            place.run.paused = place.run.is_graph = True
            place.run.paused_at = event.checkpoint_id

    def on_resume(self, event: GraphResumeEvent) -> None:
        if (place := self.places.get(event.run_id)) and place.task is None:
            place.run.resumed_at = event.checkpoint_id

    def on_tool_start(
        self,
        serialized: object,
        input_str: str,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        **_: Any,
    ) -> None:
        if (outer := self.places.get(parent_run_id)) and run_id not in self.places:
            self.places[run_id] = outer._replace(sightings=outer.sightings.for_tool(settings()))

    def on_tool_end(self, output: object, *, run_id: UUID, **_: Any) -> None:
        if place := self.places.pop(run_id, None):
            place.sightings.leave_in_reply(output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self.places.pop(run_id, None)


@functools.cache
def watcher() -> _Watcher:
    """From the first call on, it is among the callbacks of every run in this process."""
    made = _Watcher()
    register_configure_hook(ContextVar("saga_overlay", default=made), inheritable=True)
    return made


def current_place() -> Place | None:
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return watcher().places.get(getattr(callbacks, "parent_run_id", None))


@contextlib.contextmanager
def listening() -> Iterator[list[Run]]:
    """The runs that begin in the block, in order."""
    runs: list[Run] = []
    outer, config = _listeners.get(), var_child_runnable_config.get()
    _listeners.set((*outer, runs))
    # A graph tells of its breakpoints only to the callbacks that are in its configuration.
    var_child_runnable_config.set(config or {"callbacks": [watcher()]})
    try:
        yield runs
    finally:
        _listeners.set(outer)
        var_child_runnable_config.set(config)
