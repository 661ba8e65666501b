"""What LangGraph asks for a second time is done once."""

import math
import time
import uuid

import pytest
from langchain.agents.middleware import wrap_tool_call
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command

from saga_overlay.deepagents import SummarizationMiddleware, TransactionMiddleware, _tasks
from tests.deepagents.support import (
    GO,
    LEASE,
    THREAD,
    Scripted,
    agent,
    answers,
    as_tool,
    backend_on,
    delegate,
    edit,
    run,
    use,
)
from tests.deepagents.test_approvals import BARE
from tests.deepagents.test_resuming import cut, once
from tests.support.processes import die, start, was_killed

PAY = edit("ledger", "END", "pay END")


@wrap_tool_call
def dies_after_the_call(request, handler):
    handler(request)
    die()


class SlowSaver(SqliteSaver):
    def put(self, *args, **kwargs):
        time.sleep(0.03)
        return super().put(*args, **kwargs)

    def put_writes(self, *args, **kwargs):
        time.sleep(0.03)
        return super().put_writes(*args, **kwargs)


@pytest.mark.parametrize("named", [False, True], ids=["by thread", "by checkpoint"])
@pytest.mark.parametrize("way", ["tool", "subagent", "command", "bare", "bare block"])
@pytest.mark.variants(quick=6, slow=1)
def test_killed_between_the_commit_and_the_checkpoint(place, tmp_path, way, named):
    def attempt(given, *outer):
        def pay(id):
            with backend.transaction():
                backend.edit("/ledger", "END", "pay END")
            return Command(
                update={"messages": [{"role": "tool", "content": "paid", "tool_call_id": id}]}
            )

        def ask(_):
            """As a model does, it gives another id each time."""
            calls = {"subagent": delegate("sub"), "tool": PAY, "bare": PAY}.get(way, use("pay"))
            return [calls[0] | {"id": uuid.uuid4().hex}]

        with (
            backend_on(place, lease=LEASE) as backend,
            SlowSaver.from_conn_string(str(tmp_path / "db")) as saver,
        ):
            own = [] if "bare" in way else [TransactionMiddleware(backend)]
            options = {"middleware": [*outer, *own], "checkpointer": saver}
            graph = agent(
                backend, [ask], scripts={"sub": [PAY]}, tools=[as_tool("pay", pay)], **options
            )
            return graph.invoke(given, graph.get_state(THREAD).config if named else THREAD)

    place.fill({"ledger": b"END"})
    assert was_killed(start(lambda: attempt(GO, dies_after_the_call)))
    assert place.files() == {"ledger": b"pay END"}
    (reply,) = answers(attempt(None))
    assert place.files() == {"ledger": b"pay END"} and reply.status == "success"
    assert {"subagent": "done", "tool": "replaced 1", "bare": "replaced 1"}.get(
        way, "paid"
    ) in reply.text


def test_a_graph_without_checkpoints_around_the_agent_is_not_waited_for(disk, monkeypatch):
    monkeypatch.setattr(_tasks, "_PATIENCE", math.inf)
    disk.fill({"ledger": b"END"})
    with backend_on(disk) as backend:
        inner = agent(backend, [PAY], checkpointer=InMemorySaver())
        outer = (
            StateGraph(dict).add_node("node", lambda _: inner.invoke(GO)).add_edge(START, "node")
        )
        outer.compile().invoke({}, THREAD)
    assert disk.files() == {"ledger": b"pay END"}


def test_a_call_that_other_middleware_repeats(disk):
    @wrap_tool_call
    def twice(request, handler):
        handler(request)
        return handler(request)

    disk.fill({"ledger": b"END"})
    with backend_on(disk) as backend:
        middleware = [twice, TransactionMiddleware(backend)]
        graph = agent(backend, [PAY], middleware=middleware, checkpointer=InMemorySaver())
        (reply,) = answers(run(graph, "invoke"))
    assert disk.files() == {"ledger": b"pay END"} and reply.status == "success"
    (key,) = disk.root.glob(".saga/private/keys/*")
    assert key.stat().st_mode & 0o077 == 0


@BARE
def test_the_same_call_is_made_again_where_that_is_meant(disk, middleware):
    """Twice in a thread, in a new thread of the same name, and from an earlier checkpoint."""
    disk.fill({"ledger": b"END"})
    with backend_on(disk) as backend:
        for _ in range(2):
            graph = agent(backend, [PAY, PAY], middleware=middleware, checkpointer=InMemorySaver())
            run(graph, "invoke")
        last = next(s for s in graph.get_state_history(THREAD) if s.next == ("tools",))
        for _ in range(2):
            graph.invoke(None, last.config)
            graph.update_state(last.config, {})
            graph.invoke(None, THREAD)
    assert disk.files() == {"ledger": b"pay " * 8 + b"END"}


@pytest.mark.parametrize("then", [None, {"messages": [HumanMessage("f")]}], ids=["retry", "more"])
def test_a_section_is_archived_once(place, how, then):
    fails = once(cut)

    class Failing(Scripted):
        def _generate(self, *args, **kwargs):
            fails(None)
            return super()._generate(*args, **kwargs)

    said = [kind(f"[{n}]") for n, kind in enumerate([HumanMessage, AIMessage] * 2 + [HumanMessage])]
    with backend_on(place) as backend:
        eager = {"trigger": ("messages", 4), "keep": ("messages", 1)}
        middleware = [SummarizationMiddleware(Scripted(), backend, **eager)]
        graph = agent(
            backend, [], model=Failing(), middleware=middleware, checkpointer=InMemorySaver()
        )
        with pytest.raises(ConnectionError):
            run(graph, how, {"messages": said})
        run(graph, how, then)
    (archive,) = place.files().values()
    assert [archive.count(b"[%d]" % n) for n in range(5)] == [1, 1, 1, 1, bool(then)]
