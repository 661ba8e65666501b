"""What LangGraph asks for a second time is done once."""

import pytest
from langchain.agents.middleware import wrap_tool_call
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver

from saga_overlay.deepagents import SummarizationMiddleware, TransactionMiddleware
from tests.deepagents.support import (
    GO,
    LEASE,
    THREAD,
    Scripted,
    agent,
    answers,
    backend_on,
    delegate,
    edit,
    run,
)
from tests.deepagents.test_approvals import BARE
from tests.deepagents.test_resuming import cut, once
from tests.support.processes import die, start, was_killed

PAY = edit("ledger", "END", "pay END")


@wrap_tool_call
def dies_after_the_call(request, handler):
    handler(request)
    die()


@pytest.mark.parametrize("way", ["tool", "subagent", "bare"])
def test_killed_between_the_commit_and_the_checkpoint(place, tmp_path, way):
    script = [delegate("sub") if way == "subagent" else PAY]

    def attempt(given, *outer):
        with (
            backend_on(place, lease=LEASE) as backend,
            SqliteSaver.from_conn_string(str(tmp_path / "db")) as saver,
        ):
            own = [] if way == "bare" else [TransactionMiddleware(backend)]
            options = {"middleware": [*outer, *own], "checkpointer": saver}
            graph = agent(backend, script, scripts={"sub": [PAY]}, **options)
            return graph.invoke(given, THREAD, durability="sync")

    place.fill({"ledger": b"END"})
    assert was_killed(start(lambda: attempt(GO, dies_after_the_call)))
    assert place.files() == {"ledger": b"pay END"}
    (reply,) = answers(attempt(None))
    assert place.files() == {"ledger": b"pay END"} and reply.status == "success"
    assert ("done" if way == "subagent" else "replaced 1") in reply.text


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
    assert disk.files() == {"ledger": b"pay " * 6 + b"END"}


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
