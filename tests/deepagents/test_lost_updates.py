"""An agent does not overwrite or delete what has changed since it saw it."""

import pytest

import saga_overlay as so
from tests.deepagents.support import GO, OLD, agent, answers, backend_on, delegate, edit, run, use
from tests.deepagents.test_approvals import APPROVE, BARE, process

READ = use("read_file", file_path="/d/c.md")
WRITE = use("write_file", file_path="/d/c.md", content="mine")
THEIRS = {"d/c.md": b"OLD\n"}


def meanwhile(place, calls, files=THEIRS):
    return lambda _: place.fill(files) or calls


@BARE
@pytest.mark.parametrize("in_a_turn", [False, True])
@pytest.mark.parametrize("change", [WRITE, use("delete", file_path="/d")], ids=["write", "delete"])
@pytest.mark.variants(quick=4, slow=3)
def test_it_is_refused_until_it_has_read_again(place, middleware, in_a_turn, change):
    place.fill(OLD)
    with backend_on(place) as backend:
        graph = agent(backend, [READ, meanwhile(place, change)], middleware=middleware)
        state = run(graph, "invoke", turn=backend.transaction() if in_a_turn else None)
        assert place.files() == OLD | THEIRS and "read it again" in answers(state)[-1].text
        again = [[calls[0] | {"id": f"again-{calls[0]['id']}"}] for calls in (READ, change)]
        graph = agent(backend, [None] * 3 + again, middleware=middleware)
        run(graph, "invoke", {"messages": state["messages"]})
    assert place.files().get("d/c.md") == (b"mine" if change is WRITE else None)


@pytest.mark.parametrize(
    ("before", "theirs", "between", "refused"),
    [
        ([use("write_file", file_path="/d/c.md", content="first")], THEIRS, [], True),
        ([READ], {"d/c.md": b"old\nmore\n"}, [edit("d/c.md")], True),
        ([READ], OLD, [edit("d/c.md")], False),
        (
            [READ],
            {"d/c.md": b"OLD\nmore\n"},
            [use("read_file", file_path="/d/c.md", offset=1)],
            True,
        ),
        ([], THEIRS, [], False),
        ([READ], {"d/c.md": b"mine"}, [], False),
    ],
    ids=[
        "its own write",
        "an edit",
        "its own edit",
        "a later page",
        "never seen",
        "the same content",
    ],
)
def test_what_counts_as_seen(disk, before, theirs, between, refused):
    disk.fill(OLD)
    first, *rest = [*between, WRITE]
    with backend_on(disk) as backend:
        state = run(agent(backend, [*before, meanwhile(disk, first, theirs), *rest]), "ainvoke")
    assert (answers(state)[-1].status == "error") == (disk.files()["d/c.md"] != b"mine") == refused


def test_a_subagent_is_held_to_what_its_parent_read(disk):
    disk.fill(OLD)
    with backend_on(disk) as backend:
        script = [READ, meanwhile(disk, delegate("sub"))]
        run(agent(backend, script, scripts={"sub": [WRITE]}), "invoke")
    assert disk.files() == OLD | THEIRS


def test_an_edit_while_another_process_waits_for_the_approval(place, tmp_path):
    place.fill(OLD)
    for given in (GO, APPROVE):
        with process(place, tmp_path, script=[READ, WRITE]) as (_, graph):
            state = run(graph, "invoke", given)
        if given is GO:
            place.fill(THEIRS)
    assert place.files() == OLD | THEIRS and "read it again" in answers(state)[-1].text


def test_an_edit_of_its_memory_since_that_was_loaded(disk, tmp_path):
    disk.fill(OLD)
    for given in (GO, APPROVE):
        with process(disk, tmp_path, script=[WRITE], memory=["/d/c.md"]) as (_, graph):
            run(graph, "invoke", given)
        if given is GO:
            disk.fill(THEIRS)
    assert disk.files() == OLD | THEIRS


def test_a_turns_delete_compares_content(place):
    place.fill(OLD)
    with backend_on(place) as backend, pytest.raises(so.ConflictError), backend.transaction():
        backend.delete("/d")
        place.fill(THEIRS)
    assert place.files() == OLD | THEIRS
