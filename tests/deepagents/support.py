"""Real agents, with a model that follows a script."""

import asyncio
import itertools
import os

from deepagents import create_deep_agent
from langchain.tools import ToolRuntime
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool

from saga_overlay import sync
from saga_overlay.deepagents import SagaBackend, TransactionMiddleware
from tests.support.storages import Bucket

# Nothing here may reach a tracing service, whatever the developer's shell has set.
for _name in ("LANGSMITH", "LANGCHAIN"):
    os.environ[f"{_name}_TRACING"] = os.environ[f"{_name}_TRACING_V2"] = "false"

LEASE = 0.6
OLD = dict.fromkeys(("a.md", "b.md", "d/c.md"), b"old\n")
NEW = dict.fromkeys(OLD, b"new\n")
SKILL = b"---\nname: review\ndescription: Reviews a diff with care\n---\nRead it twice.\n"

_ids = itertools.count()


class Scripted(BaseChatModel):
    """A conversation's first message picks its script. Each line is tool calls, or a function.

    It has no memory, so it serves subagents, resumed runs and forked processes alike.
    """

    scripts: dict = {}  # noqa: RUF012

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        first = next(message for message in messages if message.type == "human")
        script = self.scripts.get(first.text, [])
        position = sum(message.type == "ai" for message in messages)
        line = script[position] if position < len(script) else None
        calls = (line(messages) if callable(line) else line) or []
        message = AIMessage("" if calls else "done", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


def use(tool, **args):
    return [{"name": tool, "args": args, "id": f"call-{next(_ids)}"}]


def as_tool(name, work):
    def function(runtime: ToolRuntime):
        return work(runtime.tool_call_id) or "fine"

    return StructuredTool.from_function(function, None, name, name, handle_tool_error=True)


def edit(name, old="old", new="new"):
    return use("edit_file", file_path=f"/{name}", old_string=old, new_string=new)


def delegate(script, to="general-purpose"):
    return use("task", description=script, subagent_type=to)


def agent(backend, script, *, scripts=None, middleware=None, model=None, **options):
    return create_deep_agent(
        model or Scripted(scripts={"go": script, **(scripts or {})}),
        backend=backend,
        middleware=[TransactionMiddleware(backend)] if middleware is None else middleware,
        **options,
    )


GO = {"messages": [{"role": "user", "content": "go"}]}
THREAD = {"configurable": {"thread_id": "7"}}


def run(graph, how, given=GO, *, turn=None):
    """One call of an agent, inside ``turn`` if there is one."""

    async def arun():
        if turn is None:
            return await graph.ainvoke(given, THREAD)
        async with turn:
            return await graph.ainvoke(given, THREAD)

    if how == "ainvoke":
        return asyncio.run(arun())
    if turn is None:
        return graph.invoke(given, THREAD)
    with turn:
        return graph.invoke(given, THREAD)


def answers(state):
    return [message for message in state["messages"] if isinstance(message, ToolMessage)]


def backend_on(place, proxy=None, **options):
    if not isinstance(place, Bucket):
        return SagaBackend(place.target, **options)
    reach = place.through(proxy) if proxy else place.options
    return SagaBackend(place.url, storage_options=reach, **options)


def store_on(place, **options):
    is_bucket = isinstance(place, Bucket)
    return place.open(**options) if is_bucket else sync.open_store(place.target, **options)
