import contextlib
import json
import os
import pty
import re
import subprocess

import pytest

from tests.support.processes import COMMAND, cli, cli_json
from tests.support.trees import fill


@pytest.fixture
def source(tmp_path):
    return fill(tmp_path / "source", {"a": b"one\n\tnew\n", "b": b"b"})


@pytest.mark.slow
def test_plan_then_apply(disk, source, tmp_path):
    disk.fill({"m/a": b"old", "m/stale": b""})
    saved, words = tmp_path / "plan.json", [source, disk.root, "--into", "m", "--prune"]
    done = cli("plan", *words, "--check", "-o", saved)
    assert (done.returncode, done.stdout.splitlines()[:3]) == (6, ["M m/a", "A m/b", "D m/stale"])
    dry = cli_json("apply", source, disk.root, "--plan", saved, "--dry-run")
    assert (dry["plan"], os.listdir(disk.root)) == (json.loads(saved.read_text()), ["m"])
    saved.write_text(json.dumps(dry))
    answer = cli_json("apply", source, disk.root, "--plan", saved)
    assert answer["undo"] == f"saga-overlay undo {disk.root} --id {answer['commit']['id']}"
    assert cli("plan", *words, "--check").returncode == 0
    assert cli_json("apply", source, disk.root, "--plan", saved)["undo"] is None
    disk.fill({"m/a": b"edited"})
    for more in ([], ["--dry-run"]):
        stale = cli_json("apply", source, disk.root, "--plan", saved, *more)
        lists = [stale["error"][name] for name in ("missing", "unexpected", "drifted")]
        assert (stale["exit_code"], lists) == (3, [["m/stale"], ["m/b"], ["m/a"]])


def test_there_is_no_undo_without_changes_or_history(disk, source):
    assert cli_json("apply", source, disk.root, "--no-history")["undo"] is None
    assert cli_json("apply", source, disk.root)["undo"] is None


@pytest.mark.parametrize("name", ["it's $HOME", "e\x1b[2J%s'\n"])
def test_the_undo_command_survives_the_shell(source, tmp_path, name):
    output = cli("apply", source, tmp_path / name).stdout
    command = output.splitlines()[-1].removeprefix("undo it with: saga-overlay undo ")
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {command}"]).split(b"\0")
    assert ("\x1b" in output, words[0].decode().rstrip("/")) == (False, str(tmp_path / name))


def test_bad_input_does_not_create_the_target(source, tmp_path):
    for more in (["--plan", "nosuch"], ["--plan", source / "a"], ["--label", "x" * 2000]):
        assert cli_json("apply", source, tmp_path / "target", *more)["exit_code"] == 2
    assert not (tmp_path / "target").exists()


def test_a_diff_cannot_drive_the_terminal(disk, source):
    disk.fill({"a": b"one\nold\n", "b": b"b"})
    evil = {"e\x1b]0;x\x07\n": "\x1b[2J\r\x9b\u202e".encode()}
    fill(source, evil | {"binary": b"\0", "huge": b"x\n" * 200_000})
    (source / "b").chmod(0o755)
    plain = cli("plan", source, disk.root, "--diff").stdout
    assert "--- a/a\n+++ b/a\n@@ -1,2 +1,2 @@\n one\n-old\n+\tnew\n" in plain
    assert "old mode 100644\nnew mode 100755\n" in plain
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    command, shown = [*COMMAND, "plan", source, disk.root, "--diff"], b""
    with subprocess.Popen(command, stdout=theirs, env=environment), open(ours, "rb", 0) as terminal:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
    for part in ("\x1b[31m-old\x1b[0m", "binary file", "large file", r"+\x1b[2J\r\x9b\u202e"):
        assert part in shown.decode()
    assert re.sub(r"\x1b\[\d+m|\r\n|\t", "", shown.decode()).isprintable()


def test_freeze_prints_only_the_digest(source, tmp_path):
    assert cli("freeze", source, tmp_path / "frozen").stdout == cli("digest", source).stdout
    assert cli_json("freeze", source, tmp_path / "frozen")["exit_code"] == 2


def test_storage_options_go_to_whichever_is_a_url(bucket, disk, source):
    up = cli("apply", source, bucket.url, "--into", "s", *bucket.flags())
    assert "the storage options that are not shown: key, secret" in up.stdout
    assert bucket.options["secret"] not in up.stdout
    assert cli("apply", f"{bucket.url}/s", disk.root, *bucket.flags()).returncode == 0
    both = cli("plan", f"{bucket.url}/s", bucket.url, "--into=t", "--check", *bucket.flags())
    assert (both.returncode, sorted(disk.files())) == (6, ["a", "b"])
    assert cli("plan", source, disk.root, *bucket.flags()).returncode == 2
    assert cli("plan", source, disk.root / "missing", *bucket.flags()).returncode == 2
