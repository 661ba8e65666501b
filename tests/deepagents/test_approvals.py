"""A turn is whole across a pause, a kill and a failure: all of it is committed, or none."""

import contextlib
import copy
from typing import TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.errors import EmptyInputError
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

import saga_overlay as so
from saga_overlay.deepagents import SagaBackend
from tests.deepagents.support import (
    GO,
    LEASE,
    OLD,
    THREAD,
    agent,
    as_tool,
    backend_on,
    delegate,
    edit,
    run,
    store_on,
    use,
)
from tests.deepagents.test_resuming import cut, once
from tests.support.processes import die, killed_at_write, start, was_killed
from tests.support.sweeps import points
from tests.support.trees import Disk

APPROVE = Command(resume={"decisions": [{"type": "approve"}]})
REJECT = Command(resume={"decisions": [{"type": "reject"}]})
EDITS = [edit("a.md", "old", "old+"), edit("b.md", "old", "old+")]
WRITE = use("write_file", file_path="/new.md", content="new")
AGAIN = use("write_file", file_path="/new.md", content="new")
WHOLE = OLD | {"a.md": b"old+\n", "b.md": b"old+\n", "new.md": b"new"}
BARE = pytest.mark.parametrize("middleware", [None, []], ids=["middleware", "bare"])


def asking(backend, script=(*EDITS, WRITE), **options):
    options.setdefault("checkpointer", InMemorySaver())
    return agent(backend, list(script), interrupt_on={"write_file": True}, **options)


@contextlib.contextmanager
def process(place, folder, **options):
    """An agent that has nothing in memory of an earlier one."""
    with (
        backend_on(place, lease=LEASE) as backend,
        SqliteSaver.from_conn_string(str(folder / "db")) as saver,
    ):
        yield backend, asking(backend, checkpointer=saver, **options)


def drafts(place):
    with store_on(place) as store:
        return {draft.name: [c.path for c in draft.changes()] for draft in store.drafts()}


@pytest.mark.parametrize("ending", ["approve", "rollback", "discard"])
@pytest.mark.variants(quick=3, slow=1)
def test_a_process_is_killed_at_the_pause_and_another_resumes(place, tmp_path, ending):
    def first():
        with process(place, tmp_path) as (backend, graph):
            run(graph, "invoke", turn=backend.transaction())
            die()

    place.fill(OLD)
    assert was_killed(start(first))
    assert place.files() == OLD and drafts(place) == {"7": ["a.md", "b.md"]}
    with process(place, tmp_path) as (backend, graph):
        if ending == "discard":
            with backend.transaction(draft="7") as review:
                assert review.diff().count("+old+") == 2
                review.discard(["/b.md"])
        with backend.transaction(undoable=True) as turn:
            graph.invoke(REJECT if ending == "rollback" else APPROVE, THREAD)
            assert place.files() == OLD
            if ending == "rollback":
                turn.rollback()
        expected = {"approve": WHOLE, "rollback": OLD, "discard": WHOLE | {"b.md": b"old\n"}}
        assert place.files() == expected[ending] and drafts(place) == {} and turn.draft is None
        if turn.result:
            backend.undo(turn.result.id)
    assert place.files() == OLD and (turn.result is None) == (ending == "rollback")


@BARE
def test_each_pause_keeps_the_turn(disk, how, middleware):
    disk.fill(OLD)
    with backend_on(disk) as backend:
        graph = asking(backend, [EDITS[0], WRITE, EDITS[1], AGAIN], middleware=middleware)
        for given in (GO, APPROVE):
            run(graph, how, given, turn=(turn := backend.transaction()))
            assert (disk.files(), turn.draft, turn.result) == (OLD, "7", None)
        assert [change.path for change in turn.changes()] == ["a.md", "b.md", "new.md"]
        run(graph, how, APPROVE, turn=(turn := backend.transaction(label="all")))
    assert disk.files() == WHOLE and (turn.result.label, len(turn.result.changes)) == ("all", 3)
    assert not list(disk.root.glob(".saga/private/*/*"))


@pytest.mark.parametrize("kind", ["breakpoint", "stream", "subagent", "tool", "bare tool"])
def test_every_kind_of_pause(disk, kind):
    def ask(_):
        backend.edit("/b.md", "old", "old+")
        interrupt("?")
        backend.write("/new.md", "new")

    disk.fill(OLD)
    with backend_on(disk) as backend:
        script, answer = [*EDITS, WRITE], APPROVE
        if kind.endswith("tool"):
            script, answer = [EDITS[0], use("ask")], Command(resume="yes")
        graph = asking(
            backend,
            [delegate("sub")] if kind == "subagent" else script,
            scripts={"sub": script},
            tools=[as_tool("ask", ask)],
            middleware=[] if kind == "bare tool" else None,
        )
        with backend.transaction():
            if kind == "stream":
                next(chunk for chunk in graph.stream(GO, THREAD) if "__interrupt__" in chunk)
            else:
                graph.invoke(
                    GO, THREAD, interrupt_after=["tools"] if kind == "breakpoint" else None
                )
        assert disk.files() == OLD and drafts(disk)
        if kind == "breakpoint":
            run(graph, "invoke", None, turn=backend.transaction())
        run(graph, "invoke", answer, turn=backend.transaction())
    assert disk.files() == WHOLE


def test_a_block_inside_a_node_of_the_graph(disk):
    class State(TypedDict):
        messages: str

    def node(_):
        with backend.transaction():
            backend.edit("/d/c.md", "old", "old+")
            inner.invoke(GO)

    disk.fill(OLD)
    with backend_on(disk) as backend:
        inner = asking(backend, checkpointer=None)
        outer = StateGraph(State).add_node("node", node).add_edge(START, "node")
        outer = outer.compile(checkpointer=InMemorySaver())
        assert "__interrupt__" in outer.invoke({"messages": ""}, THREAD) and disk.files() == OLD
        outer.invoke(APPROVE, THREAD)
    assert disk.files() == WHOLE | {"d/c.md": b"old+\n"} and drafts(disk) == {}


def test_a_turn_of_two_threads_waits_for_both(disk):
    other = {"configurable": {"thread_id": "8"}}
    disk.fill(OLD)
    with backend_on(disk) as backend:
        one, two = (asking(backend, [first, WRITE]) for first in EDITS)
        with backend.transaction():
            one.invoke(GO, THREAD), two.invoke(GO, other)
        run(one, "invoke", APPROVE, turn=backend.transaction())
        assert disk.files() == OLD
        with backend.transaction():
            two.invoke(APPROVE, other)
    assert disk.files() == WHOLE


@BARE
@pytest.mark.parametrize("block", [False, True])
@pytest.mark.parametrize("fate", ["fails", "is rolled back", "is dropped"])
@pytest.mark.variants(quick=8)
def test_the_rest_is_never_committed_alone(disk, how, middleware, block, fate):
    disk.fill(OLD)
    with backend_on(disk) as backend:
        fails, given = once(cut if fate == "fails" else list), None if fate == "fails" else APPROVE
        script = [EDITS[0], lambda _: fails(_) or (EDITS[1] if fate == "fails" else WRITE)]
        graph = asking(backend, script, middleware=middleware)
        with contextlib.suppress(ConnectionError):
            run(graph, how, turn=(turn := backend.transaction()))
        if fate == "is rolled back":
            turn.rollback()
        elif fate == "is dropped":
            with store_on(disk) as store:
                store.draft("7").drop()
        with pytest.raises(so.TransactionClosedError, match="must not be committed alone"):
            run(graph, how, given, turn=backend.transaction() if block else None)
    assert disk.files() == OLD


def test_nor_after_a_kill(place, tmp_path):
    def attempt(given, second):
        with process(place, tmp_path, script=[EDITS[0], second]) as (backend, graph):
            with backend.transaction():
                graph.invoke(given, THREAD, durability="sync")

    place.fill(OLD)
    assert was_killed(start(lambda: attempt(GO, lambda _: die())))
    with pytest.raises(so.TransactionClosedError, match="was lost"):
        attempt(None, EDITS[1])
    assert place.files() == OLD


def test_nor_outside_a_block_while_the_draft_waits(disk):
    disk.fill(OLD)
    with backend_on(disk) as backend:
        run(graph := asking(backend), "invoke", turn=backend.transaction())
        with pytest.raises(so.TransactionClosedError, match="waits in the draft '7'"):
            run(graph, "invoke", APPROVE)
        run(graph, "invoke", None, turn=backend.transaction())
    assert disk.files() == WHOLE


@pytest.mark.parametrize("way", ["an earlier checkpoint", "a new message"])
def test_a_thread_goes_on_after_a_failed_turn_from(disk, way):
    disk.fill(OLD)
    with backend_on(disk) as backend:
        fails = once(cut)
        graph = asking(backend, [EDITS[0], lambda _: fails(_) or EDITS[1], WRITE])
        with pytest.raises(ConnectionError):
            run(graph, "invoke", turn=backend.transaction())
        if way == "a new message":
            run(graph, "invoke")
            run(graph, "invoke", APPROVE)
        else:
            with backend.transaction():
                graph.invoke(None, list(graph.get_state_history(THREAD))[-1].config)
                graph.invoke(APPROVE, THREAD)
    assert disk.files() == (WHOLE | {"a.md": b"old\n"} if way == "a new message" else WHOLE)


def test_a_new_message_commits_nothing_of_a_turn_that_waits(disk):
    disk.fill(OLD)
    with backend_on(disk) as backend:
        graph = asking(backend, [EDITS[0], WRITE, EDITS[1], AGAIN])
        for _ in range(2):
            run(graph, "invoke", turn=backend.transaction())
    assert disk.files() == OLD and drafts(disk) == {"7": ["a.md"], "7-2": ["b.md"]}


def test_a_failure_after_the_approval_loses_nothing(disk):
    disk.fill(OLD)
    with backend_on(disk) as backend:
        fails = once(cut)
        graph = asking(backend, [EDITS[0], WRITE, lambda _: fails(_) or EDITS[1]])
        run(graph, "invoke", turn=backend.transaction())
        with pytest.raises(ConnectionError):
            run(graph, "invoke", APPROVE, turn=backend.transaction())
        assert disk.files() == OLD
        run(graph, "invoke", None, turn=backend.transaction())
    assert disk.files() == WHOLE


@pytest.mark.parametrize("way", ["the old checkpoint", "no checkpoints"])
def test_a_draft_that_is_ahead_of_its_thread_gets_nothing_twice(disk, way):
    disk.fill(OLD)
    with backend_on(disk) as backend:
        fails = once(cut)
        graph = asking(backend, [EDITS[0], WRITE, EDITS[1], lambda _: fails(_)])
        run(graph, "invoke", turn=backend.transaction())
        paused, saved = graph.get_state(THREAD).config, copy.deepcopy(graph.checkpointer)
        with pytest.raises(ConnectionError):
            run(graph, "invoke", APPROVE, turn=backend.transaction())
        if way == "no checkpoints":
            graph, paused = graph.copy({"checkpointer": saved}), THREAD
        with pytest.raises(so.TransactionClosedError, match="twice"), backend.transaction():
            graph.invoke(APPROVE, paused)
    assert disk.files() == OLD and drafts(disk) == {"7": ["a.md", "b.md", "new.md"]}


def test_another_agent_with_a_thread_of_the_same_name(disk):
    disk.fill(OLD)
    with backend_on(disk) as backend:
        run(graph := asking(backend), "invoke", turn=backend.transaction())
        run(asking(backend, [edit("d/c.md")]), "invoke", turn=backend.transaction())
        run(graph, "invoke", APPROVE, turn=backend.transaction())
    assert disk.files() == WHOLE | {"d/c.md": b"new\n"}


@pytest.mark.parametrize("how", ["is broken off", "raises"])
def test_a_run_that_does_not_finish_inside_its_block_is_kept(disk, how):
    disk.fill(OLD)
    with backend_on(disk) as backend:
        fails = once(cut if how == "raises" else list)
        graph = asking(backend, [EDITS[0], lambda _: fails(_) or EDITS[1]])
        with backend.transaction() as turn, contextlib.suppress(ConnectionError):
            for chunk in graph.stream(GO, THREAD):
                if "tools" in chunk and how != "raises":
                    break
        assert (disk.files(), turn.draft) == (OLD, "7")
        run(graph, "invoke", None, turn=backend.transaction())
    assert disk.files() == OLD | {"a.md": b"old+\n", "b.md": b"old+\n"}


def test_what_was_changed_through_a_link_is_discarded_by_its_own_name(disk):
    disk.fill(OLD)
    (disk.root / "link").symlink_to("a.md")
    with backend_on(disk) as backend, backend.transaction() as turn:
        backend.edit("/link", "old", "new"), backend.read("/link"), backend.write("/b.md", "new")
        turn.discard(["a.md"])
    assert [change.path for change in turn.result.changes] == ["b.md"]


def test_an_edit_during_the_pause_is_a_conflict_that_loses_nothing(disk):
    disk.fill(OLD)
    with backend_on(disk) as backend:
        run(graph := asking(backend), "invoke", turn=backend.transaction())
        disk.fill(theirs := {"b.md": b"theirs"})
        with pytest.raises(so.ConflictError, match=r"b\.md"):
            run(graph, "invoke", APPROVE, turn=(turn := backend.transaction()))
        assert disk.files() == OLD | theirs
        turn.discard(["b.md"])
        run(graph, "invoke", None, turn=backend.transaction())
    assert disk.files() == WHOLE | theirs


@pytest.mark.campaign
@pytest.mark.parametrize("block", [0, 1])
def test_killed_at_each_write(tmp_path, calls, block):
    def attempt(given):
        with process(disk, folder) as (backend, graph), backend.transaction():
            return graph.invoke(given, THREAD, durability="sync")

    outcomes = set()
    for n in points():
        (folder := tmp_path / str(n)).mkdir()
        # In one store, the drafts that earlier kills have left would add writes without end.
        (disk := Disk(folder / "root")).fill(OLD)
        if block:
            attempt(GO)
        killed = killed_at_write(calls, n, lambda: attempt(APPROVE if block else GO))
        # A thread that has no checkpoint yet cannot be resumed at all.
        with contextlib.suppress(so.TransactionClosedError, EmptyInputError):
            if "__interrupt__" in attempt(None):
                attempt(APPROVE)
        with store_on(disk) as store:
            store.recover()
        assert disk.files() == WHOLE or (disk.files() == OLD and not block)
        outcomes.add(disk.files() == WHOLE)
        if not killed:
            break
    assert n > 3 and True in outcomes


def test_a_turn_in_a_named_draft_stays_there(place, how):
    place.fill(OLD)
    with backend_on(place) as backend:
        seen = []
        graph = asking(backend, [*EDITS, lambda _: seen.append(drafts(place)) or WRITE])
        run(graph, how, turn=backend.transaction(draft="review"))
        run(graph, how, APPROVE, turn=(turn := backend.transaction()))
        assert seen == [{"review": ["a.md", "b.md"]}] and turn.draft == "review"
    assert place.files() == OLD
    with store_on(place) as store:
        store.draft("review").commit()
    assert place.files() == WHOLE


@pytest.mark.asyncio
async def test_a_turn_in_memory_is_reviewed(disk):
    disk.fill(OLD | {"d/e.md": b"e"})
    async with SagaBackend(disk.root) as backend, backend.transaction() as turn:
        await backend.aupload_files([("/x", b"x\n"), ("/y", b"y\n")])
        await backend.aedit("/a.md", "old", "new")
        await backend.aread("/a.md")
        await backend.adelete("/d")
        disk.fill({"a.md": b"theirs"})
        await turn.adiscard(["/a.md", "y", "d/c.md"])
        changes = [(change.path, change.kind) for change in await turn.achanges()]
        assert changes == [("d/e.md", "delete"), ("x", "add")] and "+x\n" in await turn.adiff()
        assert [e["path"] for e in (await backend.als("/d")).entries] == ["/d/c.md"]
        with pytest.raises(so.NotFoundError, match=r"b\.md"):
            await turn.adiscard(["b.md"])
    assert disk.files() == OLD | {"a.md": b"theirs", "x": b"x\n"}
    with pytest.raises(so.TransactionClosedError, match="committed"):
        await turn.arollback()


def test_a_rollback_needs_no_exception(disk):
    with backend_on(disk) as backend, backend.transaction() as turn:
        backend.write("/a", "a")
        turn.rollback()
        assert turn.changes() == []
        with pytest.raises(so.TransactionClosedError):
            backend.write("/b", "b")
    assert disk.files() == {} and turn.result is None


def test_bad_drafts(disk):
    with backend_on(disk) as backend:
        with pytest.raises(so.InvalidInputError, match="name"):
            backend.transaction(draft=" ")
        with backend.transaction(draft="d"), pytest.raises(so.InvalidInputError, match="outermost"):
            backend.transaction(draft="e").__enter__()
        graph = asking(backend, [WRITE, AGAIN])
        with backend.transaction():
            graph.invoke(GO, THREAD), graph.invoke(APPROVE, THREAD)
        with pytest.raises(so.InvalidInputError, match="block of its own"):
            run(graph, "invoke", APPROVE, turn=backend.transaction(draft="d"))
        run(graph, "invoke", None, turn=backend.transaction())
    assert disk.files() == {"new.md": b"new"}
