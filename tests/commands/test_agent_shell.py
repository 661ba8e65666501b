"""An agent's ``execute`` sees its turn, and belongs to it."""

import gc
import os
import sys

import pytest
from deepagents.backends import LocalShellBackend
from deepagents.middleware.filesystem import supports_execution
from langgraph.checkpoint.sqlite import SqliteSaver

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._agents import commands
from saga_overlay.deepagents import SagaBackend, TransactionMiddleware
from saga_overlay_backends.local._backend import LocalBackend
from tests.commands.support import every_way, is_alive, only, pids_in
from tests.deepagents.support import GO, agent, answers, as_tool, backend_on, edit, run, use
from tests.deepagents.test_exactly_once import dies_after_the_call
from tests.support.processes import start, was_killed
from tests.support.trees import planted

PYTHON = f"{sys.executable} -BS"


@pytest.fixture(autouse=True)
def isolation(request, monkeypatch):
    def refuse(backend):
        raise so.UnsupportedError("the test says so")

    if "site" in request.fixturenames and request.getfixturevalue("site").isolation == "copy":
        monkeypatch.setattr(LocalBackend, "overlayfs", refuse)


def execute(command):
    return use("execute", command=command)


@pytest.mark.variants(quick=1, slow=1)
@pytest.mark.parametrize("how", ["invoke", "ainvoke"])
def test_tests_see_the_turn_and_a_formatter_commits_and_undoes_with_it(site, how):
    site.plant(before := {"app.py": b"old = 1\n", "other.py": b"y=2\n"})
    script = [
        edit("app.py", "old = 1", "new = ("),
        execute(f"{PYTHON} -c 'import app'"),
        edit("app.py", " = (", "=1"),
        execute(f"{sys.prefix}/bin/ruff format --no-cache . && exit 3"),
        use("read_file", file_path="/app.py"),
        lambda _: seen.append(site.files()),
    ]
    seen = []
    with SagaBackend(site.root, shell=True, undoable=True) as backend:
        told = answers(run(agent(backend, script), how, turn=(turn := backend.transaction())))
        assert "SyntaxError" in told[1].text
        assert "Exit code: 3" in told[3].text
        assert "new = 1" in told[4].text
        assert (seen, site.files()) == ([before], {"app.py": b"new = 1\n", "other.py": b"y = 2\n"})
        backend.undo(turn.result.id)
    assert site.files() == before


@only("overlay")
def test_its_writes_belong_to_the_tool_call(site):
    def fails(_):
        backend.execute("echo lost > b")
        raise RuntimeError

    site.plant({"a": b"1"})
    script = [
        use("read_file", file_path="/a"),
        execute("echo 2 > a"),
        use("write_file", file_path="/a", content="3"),
        use("fails"),
    ]
    with SagaBackend(site.root, shell=True) as backend:
        run(agent(backend, script, tools=[as_tool("fails", fails)]), "invoke")
    assert site.files() == {"a": b"3"}


@pytest.mark.variants(quick=2, slow=2)
@pytest.mark.parametrize("draft", [None, "d"])
@every_way
def test_a_turn_of_commands_and_calls(site, draft):
    site.plant({"d/a": b"1", "keep": b"k", "theirs": b"t", "link": "keep"})
    with SagaBackend(site.root, shell=True) as backend:
        with backend.transaction(draft=draft) as turn:
            backend.write("/d/b", "2")
            script = (
                "mv d e; ln -sf e/b link; mkdir empty; head -c 2000000 /dev/zero > big; rm keep"
            )
            assert backend.execute(script).exit_code == 0
            assert backend.edit("/link", "2", "3").error is None
            assert backend.execute("cat e/*; chmod +x e/a; rm link").output == "13"
            turn.discard(["keep"])
            site.plant({"theirs": b"edited"})
    if draft:
        with sync.open_store(site.root) as store:
            store.draft(draft).commit()
    rest = {"empty": None, "big": bytes(2_000_000), "keep": b"k", "theirs": b"edited"}
    assert planted(site.root) == {"e/a": b"1", "e/b": b"3", **rest}
    assert os.access(site.root / "e/a", os.X_OK)


def test_an_outside_edit_of_what_a_command_changed_fails_the_turn(storage, folder):
    storage.fill({"a": b"1"})
    with backend_on(storage, shell=True) as backend:
        with pytest.raises(so.ConflictError), backend.transaction():
            assert backend.execute("echo 2 >> a; touch b").exit_code == 0
            storage.fill({"a": b"theirs"})
        assert backend.execute("cp a c").exit_code == 0
    assert storage.files() == {"a": b"theirs", "c": b"theirs"}


@only("copy")
def test_it_answers_as_the_stock_shell_does(site):
    stock = LocalShellBackend(site.folder)
    with SagaBackend(site.root, shell=True) as backend, SagaBackend(site.root) as plain:
        assert (supports_execution(backend), supports_execution(plain)) == (True, False)
        for line in ("true", "echo a; echo b >&2; exit 2", "yes | head -c 200000", "cat", ""):
            assert backend.execute(line) == stock.execute(line)
        with pytest.raises(so.InvalidInputError, match="shell=True"):
            plain.execute("true")


@only("copy")
def test_what_goes_wrong_is_told_and_not_kept(site, monkeypatch):
    monkeypatch.setenv("SECRET", "key")
    monkeypatch.setattr(commands, "COMMAND_BYTES", 5)
    backend, pids = SagaBackend(site.root, shell=True, shell_env={"A": "b"}), site.folder / "pids"
    assert backend.execute("echo $SECRET$A").output == "b\n"
    late = backend.execute(f"touch a; echo so far; sleep 99 & echo $! > {pids}; wait", timeout=1)
    assert (late.exit_code, late.output[:6], is_alive(*pids_in(pids, 1))) == (124, "so far", False)
    for line in ("mkfifo a", "echo too much > a", "touch a; kill -9 $$", "a\0"):
        assert backend.execute(line).output.endswith("not kept.")
    assert site.files() == {}
    del backend  # A backend that nobody closes leaves no copy either.
    gc.collect()


@pytest.mark.variants(slow=1)
@pytest.mark.parametrize("is_bare", [True, False])
def test_a_command_that_has_committed_is_not_run_again_after_a_kill(disk, folder, is_bare):
    def attempt(given, *outer):
        with (
            SagaBackend(disk.root, shell=True) as backend,
            SqliteSaver.from_conn_string(str(folder / "db")) as saver,
        ):
            middleware = [*outer, *([] if is_bare else [TransactionMiddleware(backend)])]
            script = [execute(f"echo paid | tee -a ledger {folder}/outside")]
            graph = agent(backend, script, middleware=middleware, checkpointer=saver)
            return run(graph, "invoke", given)

    assert was_killed(start(lambda: attempt(GO, dies_after_the_call)))
    assert "paid" in answers(attempt(None))[0].text
    assert (disk.files(), (folder / "outside").read_text()) == ({"ledger": b"paid\n"}, "paid\n")
    with sync.open_store(disk.root) as store:
        store.gc()
