"""Real signals to real commands, in each phase that can take long."""

import contextlib
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time

import pytest

from saga_overlay import sync
from tests.support.processes import COMMAND, cli
from tests.support.trees import fill

SIGNALS = [signal.SIGHUP, signal.SIGINT, signal.SIGTERM]
#: Seconds. Each wait that a test brings about would last far longer.
HUNG = 25

#: The command, which signals itself once it has published, and then goes on in its own time.
SIGNALLING = """
import os, sys, time
from saga_overlay._cli.main import main
from saga_overlay_backends.local._session import LocalSession

name, number, pause = sys.argv.pop(1), int(sys.argv.pop(1)), float(sys.argv.pop(1))
real = getattr(LocalSession, name)

def signalling(*args, **options):
    result = real(*args, **options)
    os.kill(os.getpid(), number)
    time.sleep(pause)
    return result

setattr(LocalSession, name, signalling)
main()
"""


@pytest.fixture
def source(tmp_path, disk):
    disk.fill({"a": b"old"})
    return fill(tmp_path / "source", {"a": b"new", "b": b"new"})


@contextlib.contextmanager
def running(*words, command=COMMAND, hangup=signal.SIG_DFL, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    before = signal.signal(signal.SIGHUP, hangup)
    try:
        process = subprocess.Popen([*command, *map(str, words)], **options)
    finally:
        signal.signal(signal.SIGHUP, before)
    with process:
        try:
            yield process
        finally:
            process.kill()


def signalled_after(call, number, *words, pause=0.2, **options):
    command = [sys.executable, "-c", SIGNALLING, call, str(int(number)), str(pause)]
    with running(*words, command=command, **options) as process:
        return process.wait(HUNG)


def until(condition, process):
    deadline = time.monotonic() + HUNG
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stop(process, number=signal.SIGTERM):
    """For a command with --json. Returns its message."""
    process.send_signal(number)
    output, complaints = process.communicate(timeout=HUNG)
    answer = json.loads(output)
    assert (process.returncode, answer["exit_code"]) == (128 + number, 128 + number)
    assert (answer["error"]["type"], complaints) == ("Interrupted", b"")
    return answer["error"]["message"]


def has_open(process, path):
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    folder = f"/proc/{process.pid}/fd"
    with contextlib.suppress(FileNotFoundError):  # It has just closed one.
        return str(path) in {os.readlink(f"{folder}/{n}") for n in os.listdir(folder)}
    return False


def read_until(terminal, text):
    shown = b""
    while text not in shown:
        shown += os.read(terminal, 4096)


@pytest.mark.variants(quick=1, slow=3)
@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_what_is_published_is_rolled_back(disk, source, number):
    assert signalled_after("publish", number, "apply", source, disk.root) == 128 + number
    assert (disk.files(), disk.leftovers()) == ({"a": b"old"}, [])


def test_nohup_is_respected(disk, source):
    words = ["apply", source, disk.root]
    assert signalled_after("publish", signal.SIGHUP, *words, hangup=signal.SIG_IGN) == 0
    assert disk.files() == {"a": b"new", "b": b"new"}


@pytest.mark.variants(slow=1)
@pytest.mark.parametrize("verb", ["apply", "undo"])
def test_a_slow_disk_is_waited_for(disk, source, verb):
    words = ["apply", source, disk.root]
    if verb == "undo":
        done = sync.apply_overlay(source, disk.root, undoable=True)
        words = ["undo", disk.root, "--id", done.id]
    before = disk.files()
    assert signalled_after("publish", signal.SIGTERM, *words, pause=4) == 143
    assert (disk.files(), cli("status", disk.root).returncode) == (before, 0)


@pytest.mark.slow
def test_after_the_commit_no_signal_changes_the_exit_code(disk, source):
    with running("apply", source, disk.root) as process:
        assert process.stdout.readline()
        while process.poll() is None:
            process.send_signal(signal.SIGTERM)
            time.sleep(0.001)
    assert (process.returncode, disk.files()["a"]) == (0, b"new")


@pytest.mark.slow
def test_a_terminal_that_closes_while_a_lock_is_waited_for(disk, source):
    ours, theirs = pty.openpty()
    terminal = {"stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    with sync.transaction(disk.root) as holder:
        holder.write("a", b"held")
        holder.publish()
        with running("apply", source, disk.root, **terminal) as process:
            os.close(theirs)
            read_until(ours, b"waiting")
            os.close(ours)
            time.sleep(0.3)  # The bar is drawn again meanwhile.
            process.send_signal(signal.SIGHUP)
            assert process.wait(HUNG) == 129
    assert (disk.files(), disk.leftovers()) == ({"a": b"held"}, [])


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["digest", "freeze", "plan", "apply", "prune"])
def test_while_a_huge_file_is_hashed(disk, source, tmp_path, verb):
    huge = (disk.root if verb == "prune" else source) / "huge"
    with huge.open("wb") as file:
        file.truncate(200 << 30 if verb == "prune" else 15 << 30)
    words = {
        "digest": ["digest", source],
        "freeze": ["freeze", source, tmp_path / "frozen"],
        "prune": ["apply", source, disk.root, "--prune", "--into=."],
    }.get(verb, [verb, source, disk.root])
    with running(*words, "--json") as process:
        until(lambda: has_open(process, huge), process)
        stop(process)
    huge.unlink()
    assert (disk.files(), disk.leftovers()) == ({"a": b"old"}, [])
    assert sorted(os.listdir(tmp_path)) == ["root", "source"]


@pytest.mark.slow
@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
@pytest.mark.variants(slow=1)
def test_while_a_plan_is_read_from_standard_input(disk, source, number):
    words = ["apply", source, disk.root, "--plan", "/dev/stdin", "--json"]
    with running(*words, stdin=subprocess.PIPE) as process:
        with os.fdopen(os.dup(process.stdin.fileno()), "wb") as pipe:
            pipe.write(b" " * (1 << 20))  # More than a pipe holds, so it is being read.
            pipe.flush()
            stop(process, number)
    assert disk.files() == {"a": b"old"}


@pytest.mark.slow
def test_while_git_does_not_answer(disk, source, tmp_path):
    git = fill(tmp_path, {"bin/git": b'#!/bin/sh\n: >"$0.ran"\nwhile read -r _; do :; done\n'})
    (git := git / "bin/git").chmod(0o755)
    environment = os.environ | {"PATH": str(git.parent)}
    with running("plan", source, disk.root, "--git-ref=HEAD", "--json", env=environment) as process:
        until(git.with_suffix(".ran").exists, process)
        stop(process)


@pytest.mark.slow
def test_while_a_module_of_steps_is_imported(disk, tmp_path):
    # The signal misses the sleep, as one does that comes just before it or goes to another thread.
    deaf = b"import signal, time; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); "
    fill(tmp_path, {"slow.py": deaf + b"open('began', 'w'); time.sleep(600)"})
    with running("recover", disk.root, "--steps=slow:step", "--json", cwd=tmp_path) as process:
        until((tmp_path / "began").exists, process)
        assert "run it again" in stop(process)


@pytest.mark.slow
def test_signals_that_a_module_of_steps_uses_for_itself(disk, tmp_path):
    source = b"""
import os, signal, time
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.raise_signal(signal.SIGUSR1)
if os.fork() == 0:
    signal.raise_signal(signal.SIGTERM)
    os._exit(0)
time.sleep(1.5)
steps = []
"""
    fill(tmp_path, {"own.py": source})
    disk.fill({"a": b"old"})
    assert cli("recover", disk.root, "--steps=own:steps", cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_while_nobody_reads_the_output(disk, source):
    fill(source, {f"long-{n}": b"a line of text\n" * 1000 for n in range(40)})
    with running("plan", source, disk.root, "--diff") as process:
        assert process.stdout.read(1)
        process.terminate()
        assert process.wait(HUNG) == 143


@pytest.mark.variants(slow=1)
@pytest.mark.parametrize(
    "verb", ["apply", "plan", "digest", "status", "recover", "history", "undo", "gc", "doctor"]
)
def test_while_a_bucket_is_silent(source, verb):
    pytest.importorskip("s3fs")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(HUNG)
        options = {"endpoint_url": f"http://127.0.0.1:{server.getsockname()[1]}"}
        options |= {"key": "dummy", "secret": "dummy"}
        words = [source] * (verb in ("apply", "plan")) + ["s3://bucket/x", "--json"]
        words += [f"--id={'0' * 24}"] * (verb == "undo")
        words += [f"--storage-option={name}={value}" for name, value in options.items()]
        with running(verb, *words) as process, server.accept()[0]:
            stop(process)
