"""Which calls LangGraph will make again when a paused run is resumed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any, Final

from langgraph.config import get_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Interrupt

from saga_overlay._agents.operations import Read
from saga_overlay._agents.scopes import Call
from saga_overlay._model.paths import is_within

#: The most times that one task is taken to ask a question.
_QUESTIONS: Final = 100


def settings() -> Mapping[str, Any]:
    try:
        return get_config().get("configurable", {})
    except RuntimeError:
        return {}


def current_task() -> str | None:
    """The namespace of the running task, if its graph will remember that it has finished."""
    found = settings()
    return found.get("checkpoint_ns") if found.get(CONFIG_KEY_CHECKPOINTER) else None


def is_replay() -> bool:
    """Whether the application has gone back to an earlier checkpoint, to run on from it anew."""
    return settings().get("__pregel_replay_state") is not None


def questions(pause: GraphBubbleUp) -> set[str]:
    return {each.id for each in pause.args[0]} if isinstance(pause, GraphInterrupt) else set()


def not_repeated(
    calls: Sequence[Call], own: str | None, pause: GraphBubbleUp, waiting: Set[str]
) -> list[Call]:
    """A paused task starts over, but a subagent in it goes on after its last finished task."""
    asked = questions(pause)
    tasks = {call.task for call in calls if call.task is not None}
    paused = {task for task in tasks if not asked.isdisjoint(_interrupt_ids(task))} | waiting
    finished = {t for t in tasks - {own} if not any(f"{p}|".startswith(f"{t}|") for p in paused)}
    undone = {
        path
        for call in calls
        if call.task not in finished and not isinstance(call.operation, Read)
        for path in call.operation.paths
    }

    def saw_undone(call: Call) -> bool:
        operation = call.operation
        return isinstance(operation, Read) and any(is_within(operation.path, p) for p in undone)

    return [call for call in calls if call.task in finished and not saw_undone(call)]


def _interrupt_ids(task: str) -> list[str]:
    names = [task, *(f"{task}|{number}" for number in range(1, _QUESTIONS))]
    return [Interrupt.from_ns(None, name).id for name in names]
