import os
import pty
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import typer

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._cli.main import app
from tests.support.processes import COMMAND, cli, cli_json, crash
from tests.support.trees import Disk, fill


@pytest.fixture
def source(tmp_path):
    return fill(tmp_path / "source", {"a": b"new", "d/b": b"new", ".DS_Store": b""})


def test_digest_then_apply(disk, source):
    disk.fill({"m/a": b"old", "m/stale": b"old"})
    digest = cli("digest", source).stdout
    assert digest == sync.overlay_digest(source) + "\n"
    done = cli("apply", "--prune", source, disk.root, "--into", "m", "--expect-digest", digest)
    assert (done.returncode, done.stderr) == (0, "")
    assert "1 added, 1 modified, 1 deleted, 0 unchanged, 1 skipped" in done.stdout
    answer = cli_json("apply", source, disk.root, "--into", "m", "--into", "n", "--label", "why")
    assert (answer["ok"], answer["counts"]["unchanged"], answer["commit"]["label"]) == (
        True,
        2,
        "why",
    )
    assert [change["path"] for change in answer["commit"]["changes"]] == ["n/a", "n/d/b"]


@pytest.mark.variants(quick=2, slow=2)
@pytest.mark.parametrize(
    ("words", "code", "kind"),
    [
        (["apply", "missing", "root"], 2, "NotFoundError"),
        (["apply", "source", "root", "--prune"], 2, "InvalidInputError"),
        (["apply", "source", "root", "--storage-option", "oops"], 2, "InvalidInputError"),
        (["apply", "source", "nosuch://bucket"], 2, "UnsupportedError"),
        (["apply", "source", "root", "--expect-digest", "0" * 64], 5, "IntegrityError"),
        (["apply", "source"], 2, "UsageError"),
        (["frobnicate"], 2, "UsageError"),
        (["status", "missing"], 2, "NotFoundError"),
        (["doctor", "missing"], 2, "NotFoundError"),
        (["recover", "source/a"], 2, "InvalidInputError"),
        (["recover", "root", "--keep-current", "--restore"], 2, "InvalidInputError"),
        (["recover", "root", "--steps", "nosuch:step"], 2, "InvalidInputError"),
    ],
)
def test_an_expected_failure_has_its_code_and_no_traceback(
    disk, source, tmp_path, words, code, kind
):
    done = cli(*words, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (code, "", 1)
    assert done.stderr.startswith("error: ")
    answer = cli_json(*words, cwd=tmp_path)
    assert (answer["ok"], answer["exit_code"], answer["error"]["type"]) == (False, code, kind)
    assert (os.listdir(disk.root), sorted(os.listdir(tmp_path))) == ([], ["root", "source"])


def test_status_and_recover(disk, tmp_path):
    other = Disk(tmp_path / "other")
    for root in (disk.root, other.root):
        crash(root, lambda tx: tx.write("evil\x1b[2J\n", b"x"))
    done = cli("status", disk.root)
    assert (done.returncode, "interrupted" in done.stdout, "\x1b" in done.stdout) == (
        4,
        True,
        False,
    )
    [pending] = cli_json("status", disk.root)["pending"]
    answer = cli_json("recover", disk.root, other.root)
    assert (answer["rolled_back"][0], len(answer["rolled_back"])) == (pending["id"], 2)
    assert (cli("status", disk.root).returncode, disk.files(), other.files()) == (0, {}, {})


def test_recover_imports_only_the_steps_that_it_is_given(disk, source, tmp_path):
    (tmp_path / "jobs.py").write_text(
        "import pathlib, saga_overlay as so\n"
        "book = so.Step('jobs:book', id, compensate=lambda c: pathlib.Path(c.args).touch())\n"
    )
    step = so.Step("jobs:book", id, compensate=id)
    crash(disk.root, lambda tx: (tx.write("a", b"x"), tx.step(step, "undone")), steps=[step])
    assert cli("recover", disk.root, cwd=tmp_path).returncode == 4
    blocked = cli_json("apply", source, disk.root, cwd=tmp_path)
    assert (blocked["exit_code"], (tmp_path / "undone").exists()) == (4, False)
    artifact = blocked["error"]["recovery"]["location"]
    assert cli("recover", artifact, "--steps", "jobs:book", cwd=tmp_path).returncode == 0
    assert ((tmp_path / "undone").exists(), disk.files()) == (True, {})


def test_what_a_compensation_leaves_in_a_buffer_is_written(disk, tmp_path):
    (tmp_path / "jobs.py").write_text(
        "import saga_overlay as so\n"
        "audit = open('audit', 'w')\n"
        "book = so.Step('jobs:book', id, compensate=lambda c: audit.write(c.args))\n"
    )
    step = so.Step("jobs:book", id, compensate=id)
    crash(disk.root, lambda tx: tx.step(step, "undone"), steps=[step])
    assert cli("recover", disk.root, "--steps", "jobs:book", cwd=tmp_path).returncode == 0
    assert (tmp_path / "audit").read_text() == "undone"


def test_an_artifact_in_a_copy_repairs_the_copy(disk, tmp_path):
    disk.fill({"a": b"old"})
    with pytest.raises(so.RollbackError), sync.transaction(disk.root) as tx:
        tx.write("a", b"new")
        tx.publish()
        disk.fill({"a": b"theirs"})
    copy = Disk(shutil.copytree(disk.root, tmp_path / "copy"))
    answer = cli_json("recover", copy.root / f".saga/recovery/{tx.id}.json", "--restore")
    assert copy.read_kept(answer["kept"][0]["location"]) == b"theirs"
    assert (copy.files(), disk.files()) == ({"a": b"old"}, {"a": b"theirs"})


def test_the_manual_shows_each_command_with_its_flags():
    synopsis = (Path(__file__).parents[2] / "docs/cli.md").read_text().split("```")[1]
    shown = {
        re.match("[a-z ]+", usage)[0].strip(): set(re.findall(r"(?<![\w-])-[\w-]*\w", usage))
        for usage in synopsis.split("\nsaga-overlay ")[1:-1]
    }
    commands = dict(typer.main.get_command(app).commands)
    commands |= {f"draft {name}": own for name, own in commands.pop("draft").commands.items()}
    assert shown == {
        name: {p.opts[0] for p in command.params if p.opts[0].startswith("-")}
        - {"--json", "--storage-option"}
        for name, command in commands.items()
    }


def test_doctor(disk):
    assert cli_json("doctor", disk.root)["capabilities"]["atomic_write"] is True
    assert "never a part of either" in cli("doctor", disk.root).stdout


@pytest.mark.variants(quick=1)
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_while_publishing_rolls_back(disk, tmp_path, number, code):
    names = [f"{n:05}" for n in range(4000)]
    source = fill(tmp_path / "many", dict.fromkeys(names, b"new"))
    with subprocess.Popen(
        [*COMMAND, "apply", source, disk.root], stderr=subprocess.PIPE
    ) as process:
        while process.poll() is None and not (disk.root / names[0]).exists():
            time.sleep(0.001)
        process.send_signal(number)
        time.sleep(0.02)
        process.send_signal(number)
        complaint = process.stderr.read()
    assert (process.returncode, disk.files(), disk.leftovers()) == (code, {}, [])
    assert b"Traceback" not in complaint


def test_a_terminal_shows_progress_on_long_work(disk, source):
    ours, theirs = pty.openpty()
    with sync.transaction(disk.root) as holder:
        holder.write("a", b"held")
        holder.publish()
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
        process = subprocess.Popen(
            [*COMMAND, "apply", source, disk.root], stderr=theirs, env=environment
        )
        os.close(theirs)
        shown = b""
        while f"waiting {holder.id}".encode() not in shown:
            shown += os.read(ours, 4096)
    assert (process.wait(), disk.files()["a"]) == (0, b"new")
    os.close(ours)


@pytest.mark.variants(quick=1, slow=1)
@pytest.mark.parametrize("redirection", [">/dev/full", ">/dev/full 2>&1", ">&-", "2>&-"])
def test_output_that_fails_does_not_change_the_exit_code(disk, source, redirection):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, "apply", source, disk.root]
    done = subprocess.run(command, capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr, len(disk.files())) == (0, False, 2)


def test_a_usage_error_does_not_repeat_a_credential(disk):
    done = cli("status", disk.root, "secret=HUSH")
    assert (done.returncode, "secret=***" in done.stderr, "HUSH" in done.stderr) == (2, True, False)
