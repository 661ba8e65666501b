"""``saga-overlay run`` behaves as ``env`` does, and commits."""

import contextlib
import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest

from saga_overlay import sync
from tests.commands.support import is_alive, only, pids_in
from tests.support.mounts import Mounts
from tests.support.processes import COMMAND, cli, cli_json, paste
from tests.support.trees import planted

pytestmark = pytest.mark.slow


def words(site, script, *options):
    return [
        "run",
        str(site.root),
        "--isolation",
        site.isolation,
        *options,
        "--",
        "sh",
        "-c",
        script,
    ]


@pytest.mark.variants(slow=1)
def test_it_commits_undoably_and_leaves_the_command_its_streams(site):
    site.plant({"sub/a": b"old"})
    line = shlex.join([*COMMAND, *words(site, "cat - /dev/fd/3 | tee a; echo said >&2")])
    (site.folder / "third").write_text("3")
    done = subprocess.run(
        f"printf in | {line} 3<../../third",
        shell=True,
        cwd=site.root / "sub",
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, site.files()) == (0, "in3", {"sub/a": b"in3"})
    assert done.stderr.startswith(f"said\n{site.root}: 1 modified\n")
    assert (paste(done.stderr).returncode, site.files()) == (0, {"sub/a": b"old"})


@pytest.mark.variants(slow=3)
@pytest.mark.parametrize(
    ("tail", "code"),
    [
        (["--", "sh", "-c", "touch a; exit 3"], 3),
        (["--", "sh", "-c", "touch a; kill -TERM $$"], -signal.SIGTERM),
        (["--", "touch a"], 127),
        (["--", "./plain"], 126),
        (["--", "mkfifo", "a"], 125),
        (["touch", "a", "--dry-run"], 125),
        (["--nonsense", "--", "touch", "a"], 125),
        (["--isolation", "chroot", "--", "touch", "a"], 125),
    ],
)
@only("copy")
def test_exit_codes(site, tail, code):
    site.plant({"plain": b"touch a"})
    done = cli("run", site.root, *tail)
    assert (done.returncode, done.stdout, site.files()) == (code, "", {"plain": b"touch a"})
    assert done.stderr.startswith(("error: ", "warning: "))


@only("copy")
def test_a_dry_run_and_a_draft(site):
    site.plant({"a": b"1"})
    kept = cli(*words(site, "echo 2 >> a; touch x.log", "--draft", "d", "--exclude", "*.log"))
    assert "kept in the draft 'd': 1 modified" in kept.stderr
    tried = cli(*words(site, "cat a; mv a b", "--draft", "d", "--dry-run"))
    assert (tried.stdout, tried.stderr.split("\n")[:2]) == ("12\n", ["delete a", "add    b"])
    assert site.files() == {"a": b"1"}
    with sync.open_store(site.root) as store:
        store.draft("d").commit()
    assert site.files() == {"a": b"12\n"}


@pytest.mark.variants(slow=1)
def test_a_new_draft_is_made_only_for_what_is_kept(site):
    site.plant({"d/a": b"1", "b": b"2"})
    script = "mv d e; mkdir empty; ln -s b link; head -c 3000000 /dev/zero > big"
    assert cli(*words(site, "touch a; exit 3", "--draft", "d")).returncode == 3
    declined = cli(
        *words(site, "touch a", "--draft", "d", "--ask"), input="n", start_new_session=True
    )
    with sync.open_store(site.root) as store:
        assert (declined.returncode, store.drafts()) == (125, [])
        assert cli(*words(site, script, "--draft", "d")).returncode == 0
        by_ref = cli("run", store.draft("d").ref, "--", "rm", "link")
        assert "kept in the draft" in by_ref.stderr and "undo" not in by_ref.stderr
        assert site.files() == {"d/a": b"1", "b": b"2"}
        store.draft("d").commit()
    assert planted(site.root) == {"e/a": b"1", "b": b"2", "empty": None, "big": bytes(3000000)}


@only("copy")
@pytest.mark.campaign
def test_an_edit_while_it_asks_about_a_new_draft_is_a_conflict(site):
    site.plant({"a": b"1"})
    with Terminal(words(site, "echo 2 >> a", "--ask", "--draft", "d")) as tty:
        tty.answer(b"[y/N]", b"")
        site.plant({"a": b"theirs"})
        os.write(tty.ours, b"y\n")
        assert tty.process.wait() == 125


@pytest.mark.slow
def test_a_forgotten_separator_and_a_piped_answer(disk):
    disk.fill({"a": b"1"})
    done = cli("run", disk.root, "ls", "-l")
    assert done.returncode == 125 and "-l. Put -- before the command." in done.stderr
    done = cli("run", disk.root, "--ask", "--", "rm", "a", input="n\n", start_new_session=True)
    assert "[y/N] \nerror: declined" in done.stderr and disk.files() == {"a": b"1"}


@only("overlay")
def test_json_and_doctor(site):
    done = cli(*words(site, "echo noise; touch a", "--json"))
    assert [change["path"] for change in json.loads(done.stdout)["commit"]["changes"]] == ["a"]
    assert done.stderr == "noise\n"
    assert cli_json("doctor", site.root)["isolation"] == "overlay"
    with Mounts(site.folder) as mounts:
        mounts.tmpfs(site.root / "a b")
        told = cli("doctor", site.root).stdout
    assert f"copy, since '{site.root}/a b' is a mount below the root" in told


class Terminal(contextlib.ExitStack):
    def __init__(self, arguments):
        super().__init__()
        self.ours, theirs = pty.openpty()
        self.callback(os.close, self.ours)
        login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
        command = [sys.executable, "-Sc", login, *COMMAND, *arguments]
        self.process = self.enter_context(subprocess.Popen(command, stdin=theirs))
        self.callback(self.process.kill)
        os.close(theirs)

    def answer(self, prompt, keys):
        shown = b""
        while prompt not in shown:
            shown += os.read(self.ours, 4096)
        os.write(self.ours, keys)
        return shown


@pytest.mark.variants(slow=2)
@pytest.mark.parametrize(("keys", "code"), [(b"Y\n", 0), (b"\n", 125), (b"\x03", -signal.SIGINT)])
def test_ask(site, keys, code):
    with Terminal(words(site, "printf name?; read name </dev/tty; echo $name > a", "--ask")) as tty:
        tty.answer(b"name?", b"typed\n")
        assert b"+typed" in tty.answer(b"[y/N]", keys)
        assert tty.process.wait() == code
    assert site.files() == ({} if code else {"a": b"typed\n"})


@pytest.mark.variants(slow=2)
@pytest.mark.parametrize("is_caught", [True, False])
def test_ctrl_c_is_the_commands(site, is_caught):
    trap = "trap 'echo once >> a; printf caught' INT; " * is_caught
    script = f"{trap}touch a; printf ready; until read line; do :; done"
    with Terminal(words(site, script)) as tty:
        tty.answer(b"ready", b"\x03")
        if is_caught:
            tty.answer(b"caught", b"go on\n")
        assert tty.process.wait() == (0 if is_caught else -signal.SIGINT)
    assert site.files() == ({"a": b"once\n"} if is_caught else {})


@pytest.mark.variants(slow=1)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_command_that_is_told_to_stop_commits_nothing(site, number):
    told, pids = site.folder / "told", site.folder / "pids"
    script = f"trap 'touch {told}; exit 0' {int(number)}; touch a; sleep 99 & echo $! >{pids}; wait"
    with subprocess.Popen([*COMMAND, *words(site, script)]) as process:
        [sleeper] = pids_in(pids, 1)
        process.send_signal(number)
    assert (process.returncode, told.exists(), site.files()) == (-number, True, {})
    assert not is_alive(sleeper)


@only("copy")
def test_a_closed_pipe_ends_it_as_it_would_the_command(site):
    with subprocess.Popen(
        [*COMMAND, *words(site, "touch a; exec yes")], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
    assert (process.returncode, site.files()) == (-signal.SIGPIPE, {})
