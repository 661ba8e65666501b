"""A tool call of a real agent is all or nothing."""

import contextlib
import errno
import itertools
import threading

import pytest
from deepagents.backends import CompositeBackend, StateBackend
from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import ToolException
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._recovery import branch_resolver
from saga_overlay.deepagents import SagaBackend, TransactionMiddleware
from saga_overlay.testing import Fault, FaultyBackend
from saga_overlay_backends.memory import MemoryBackend
from tests.deepagents.support import (
    NEW,
    OLD,
    agent,
    answers,
    as_tool,
    backend_on,
    delegate,
    edit,
    run,
    use,
)
from tests.support.faults import WRITES, fail, raising
from tests.support.processes import killed_at_write
from tests.support.sweeps import points
from tests.support.trees import Disk


def refusal(id, content="no"):
    return ToolMessage(content, tool_call_id=id, status="error")


FAILURES = {
    "exception": raising(KeyError("no")),
    "handled": raising(ToolException("no")),
    "message": refusal,
    "blocks": lambda id: refusal(id, [{"type": "text", "text": "no"}]),
    "command": lambda id: Command(update={"messages": [refusal(id)]}),
}


@pytest.mark.parametrize("in_a_turn", [False, True])
def test_a_failed_call_leaves_nothing_and_the_model_is_told(disk, how, in_a_turn):
    """All run in parallel, beside one that succeeds."""

    def failing(name, ending):
        def work(id):
            assert backend.write(f"/{name}/new", "text").error is None
            assert backend.edit("/b.md", "old", name).error is None
            assert backend.delete("/d").error is None
            return ending(id)

        return as_tool(name, work)

    disk.fill(OLD)
    told = []
    with backend_on(disk) as backend:
        calls = [call for name in FAILURES for call in use(name)] + edit("a.md")
        tools = [failing(*failure) for failure in FAILURES.items()]
        graph = agent(backend, [calls, told.extend], tools=tools)
        run(graph, how, turn=backend.transaction() if in_a_turn else None)
    assert disk.files() == OLD | {"a.md": b"new\n"}
    *failed, succeeded = answers({"messages": told})
    assert len(failed) == len(FAILURES) and succeeded.status == "success"
    for message in failed:
        assert message.status == "error" and "no" in message.text and "rolled back" in message.text
        assert "AssertionError" not in message.text


def test_a_call_is_one_commit(place, how):
    place.fill(OLD)
    with backend_on(place, on_event=(events := []).append) as backend:
        work = as_tool("work", lambda _: str([backend.edit(name, "old", "new") for name in OLD]))
        run(agent(backend, [use("work")], tools=[work]), how)
    assert place.files() == NEW
    assert [len(event.commit.changes) for event in events if event.commit] == [3]


def test_an_exception_that_is_not_caught_ends_the_run(disk, how):
    with backend_on(disk) as backend:
        work = as_tool("work", lambda _: (backend.write("/a", "text"), {}["missing"]))
        middleware = [TransactionMiddleware(backend, catch=OSError)]
        with pytest.raises(KeyError):
            run(agent(backend, [use("work")], tools=[work], middleware=middleware), how)
    assert disk.files() == {}


def test_a_subagent_that_fails_leaves_nothing(disk, how):
    disk.fill(OLD)
    scripts = {"bad": [edit("a.md"), raising(ConnectionError())], "good": [edit("b.md")]}
    with backend_on(disk) as backend:
        state = run(agent(backend, [delegate("bad") + delegate("good")], scripts=scripts), how)
    assert [message.status for message in answers(state)] == ["error", "success"]
    assert disk.files() == OLD | {"b.md": b"new\n"}


@pytest.mark.parametrize("in_a_turn", [False, True])
@pytest.mark.parametrize("by", ["edit", "write"])
def test_parallel_calls_lose_no_update(disk, how, in_a_turn, by):
    """Both have made their change before either ends."""
    barrier = threading.Barrier(2, timeout=30)

    def changing(word):
        def work(_):
            if by == "edit":
                backend.edit("/a", word, word.upper())
            else:
                text = backend.read("/a").file_data["content"]
                backend.write("/a", text.replace(word, word.upper()))
            barrier.wait()

        return as_tool(word, work)

    disk.fill({"a": b"one two"})
    with backend_on(disk) as backend:
        graph = agent(backend, [use("one") + use("two")], tools=[changing("one"), changing("two")])
        state = run(graph, how, turn=backend.transaction() if in_a_turn else None)
    landed = [message.name for message in answers(state) if message.status == "success"]
    assert len(landed) == (2 if by == "edit" else 1)
    words = [word.upper() if word in landed else word for word in ("one", "two")]
    assert disk.files() == {"a": " ".join(words).encode()}


def test_a_read_beside_an_edit_does_not_spoil_the_turn(disk):
    has_read, has_edited = threading.Event(), threading.Event()

    def read(_):
        backend.read("/a.md")
        has_read.set()
        assert has_edited.wait(30)

    class After(AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            if request.tool_call["name"] == "look":
                return handler(request)
            assert has_read.wait(30)
            result = handler(request)
            has_edited.set()
            return result

    disk.fill(OLD)
    with backend_on(disk) as backend:
        middleware = [After(), TransactionMiddleware(backend)]
        script, tools = [use("look") + edit("a.md")], [as_tool("look", read)]
        graph = agent(backend, script, tools=tools, middleware=middleware)
        state = run(graph, "invoke", turn=backend.transaction())
    assert [message.status for message in answers(state)] == ["success"] * 2
    assert disk.files() == OLD | {"a.md": b"new\n"}


@pytest.mark.parametrize("where", ["agent", "general-purpose", "guarded"])
def test_a_tool_that_asks_after_editing_edits_once(disk, how, where):
    """It runs again from its start for each answer. A subagent's earlier calls do not."""

    def ask(_):
        backend.edit("/b.md", "old", "old+")
        interrupt("first?")
        backend.edit("/d/c.md", "old", "old+")
        interrupt("second?")

    disk.fill(OLD)
    with backend_on(disk) as backend:
        own = [edit("a.md", "old", "old+"), use("ask")]
        guarded = {"name": "guarded", "description": "", "system_prompt": "Go on."}
        graph = agent(
            backend,
            own if where == "agent" else [delegate("sub", where)],
            scripts={"sub": own},
            tools=[as_tool("ask", ask)],
            subagents=[guarded | {"middleware": [TransactionMiddleware(backend)]}],
            checkpointer=InMemorySaver(),
        )
        run(graph, how)
        assert "__interrupt__" in run(graph, how, Command(resume="yes"))
        assert disk.files() == OLD | {"a.md": b"old+\n"}
        assert "__interrupt__" not in run(graph, how, Command(resume="yes"))
    assert disk.files() == dict.fromkeys(OLD, b"old+\n")


def test_a_failed_commit_is_told_to_the_model(how):
    memory = MemoryBackend(OLD)
    with SagaBackend(FaultyBackend(memory, Fault(call="publish", after=True))) as backend:
        state = run(agent(backend, [edit("a.md"), edit("b.md")]), how)
    first, second = answers(state)
    assert (first.status, second.status) == ("error", "success") and "rolled back" in first.text
    assert memory.files() == OLD | {"b.md": b"new\n"}


def stuck(memory):
    """A publish fails after it has landed, and so does its compensation."""

    def hook(name, args, proceed):
        if name == "revert":
            fail()
        result = proceed()
        return fail() if name == "publish" else result

    return FaultyBackend(memory, hook)


@pytest.mark.parametrize("guard", ["none", "middleware", "turn"])
def test_a_need_for_recovery_reaches_the_application(how, guard, monkeypatch):
    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))
    with SagaBackend(stuck(MemoryBackend(OLD))) as backend:
        graph = agent(backend, [edit("a.md")], middleware=None if guard == "middleware" else [])
        with pytest.raises(so.RollbackError):
            run(graph, how, turn=backend.transaction() if guard == "turn" else None)


@pytest.mark.parametrize("guard", ["middleware", "turn"])
def test_it_does_so_from_a_tool_that_swallows_it(how, guard, monkeypatch):
    def careless(_):
        backend.write("/new", "text")
        with contextlib.suppress(Exception):
            backend.write("/large_tool_results/r", "text")

    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))
    with SagaBackend(stuck(memory := MemoryBackend())) as backend:
        middleware, tools = None if guard == "middleware" else [], [as_tool("work", careless)]
        graph = agent(backend, [use("work")], tools=tools, middleware=middleware)
        with pytest.raises(so.RollbackError, match="large_tool_results"):
            run(graph, how, turn=backend.transaction() if guard == "turn" else None)
    assert "new" not in memory.files()


@pytest.mark.parametrize("failing", [None, 0, 1])
def test_a_call_across_two_routes(failing):
    stores = [MemoryBackend(), MemoryBackend()]
    one, two = (
        SagaBackend(
            FaultyBackend(store, Fault(call="publish", after=True)) if n == failing else store
        )
        for n, store in enumerate(stores)
    )
    backend = CompositeBackend(StateBackend(), {"/one/": one, "/two/": two})
    work = as_tool("work", lambda _: str([backend.write(p, "x") for p in ("/one/a", "/two/a")]))
    (message,) = answers(run(agent(backend, [use("work")], tools=[work]), "ainvoke"))
    assert message.status == ("success" if failing is None else "error")
    assert [store.files() for store in stores] == [{"a": b"x"} if failing is None else {}] * 2


def test_a_call_across_two_routes_is_killed_at_each_write(tmp_path, calls):
    disks, outcomes = [Disk(tmp_path / name) for name in ("one", "two")], []
    one, two = (SagaBackend(disk.root, durable=False) for disk in disks)
    backend = CompositeBackend(one, {"/two/": two})
    work = as_tool("work", lambda _: str([backend.write(p, "new") for p in ("/a", "/two/a")]))
    graph = agent(backend, [use("work")], tools=[work])
    for n in points():
        for disk in disks:
            disk.fill({"a": b"old"})
        killed = killed_at_write(calls, n, lambda: run(graph, "invoke"))
        with sync.open_store(disks[0].root) as store:
            assert store.recover(stores=[disks[1].root]).unresolved == ()
        assert disks[0].files() == disks[1].files()
        outcomes.append(disks[0].files()["a"])
        if not killed:
            break
    assert set(outcomes) == {b"old", b"new"}


def test_two_backends_on_one_root(disk):
    backend = CompositeBackend(SagaBackend(disk.root), {"/again/": SagaBackend(disk.root)})
    work = as_tool("work", lambda _: str([backend.write(p, "x") for p in ("/a", "/again/b")]))
    run(agent(backend, [use("work")], tools=[work]), "invoke")
    assert disk.files() == {"a": b"x", "b": b"x"}


def test_bad_arguments(disk):
    with pytest.raises(so.InvalidInputError, match="needs a SagaBackend"):
        TransactionMiddleware(CompositeBackend(StateBackend(), {}))
    with backend_on(disk) as backend, pytest.raises(so.InvalidInputError, match="catch"):
        TransactionMiddleware(backend, catch=KeyboardInterrupt)


def test_a_read_only_route_refuses_a_write_at_once(disk, how):
    """So the rest of the subagent's work is not lost with it at the end."""
    disk.fill(OLD)
    told = []
    with backend_on(disk) as own, SagaBackend(MemoryBackend(), read_only=True) as skills:
        backend = CompositeBackend(own, {"/skills/": skills})
        steps = [edit("a.md"), use("write_file", file_path="/skills/a", content="a"), told.extend]
        run(agent(backend, [delegate("sub")], scripts={"sub": steps}), how)
    assert [message.status for message in answers({"messages": told})] == ["success", "error"]
    assert disk.files() == OLD | {"a.md": b"new\n"}


@pytest.mark.parametrize("middleware", [None, []], ids=["with-middleware", "without"])
def test_a_full_disk_shows_the_model_neither_the_root_nor_its_state(disk, calls, middleware):
    told = []
    with backend_on(disk) as backend:
        script = [use("write_file", file_path="/a", content="text")]
        graph = agent(backend, script, middleware=middleware)
        for n in range(10):
            counter = itertools.count()

            def hook(name, args, proceed, n=n, counter=counter):
                if name in WRITES and next(counter) == n:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return proceed()

            with calls.hooked(hook):
                told += [message.text for message in answers(run(graph, "invoke"))]
    assert any("No space left" in text for text in told)
    assert [text for text in told if ".saga" in text or str(disk.root) in text] == []
