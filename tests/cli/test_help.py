"""What --help says, and what Tab completes."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from saga_overlay._cli.main import app, main
from tests.support.processes import cli, start, was_killed
from tests.support.trees import Disk, fill

PROGRAM = typer.main.get_command(app)
COMMANDS = {"": PROGRAM, **PROGRAM.commands}
COMMANDS |= {f"draft {name}": own for name, own in PROGRAM.commands["draft"].commands.items()}


@pytest.fixture(scope="module")
def helps():
    return {name: CliRunner().invoke(app, [*name.split(), "--help"]).output for name in COMMANDS}


def test_each_help_shows_all_that_can_be_typed_and_no_python(helps):
    for name, text in helps.items():
        assert not re.search(r"[<{]|\.\.\.\]?\.\.\.|\[\[|None|True", text), text
        assert max(map(len, text.splitlines())) <= 80
        for param in COMMANDS[name].params:
            assert param.help.endswith(".")
            assert all(flag in text for flag in param.opts if flag.startswith("-"))
    assert all(re.search(rf"(?m)^  {name}  +\w", helps[""]) for name in PROGRAM.commands)


@pytest.mark.parametrize(
    "usage",
    [
        "run TARGET [OPTIONS] -- COMMAND...",
        "apply SOURCE TARGET... [OPTIONS]",
        "undo TARGET... --id ID [OPTIONS]",
        "draft commit TARGET NAME [PATH]... [OPTIONS]",
    ],
)
def test_usage(helps, usage):
    assert helps[re.match("[a-z ]+", usage)[0].strip()].startswith(f"Usage: saga-overlay {usage}\n")


def test_a_wrong_command_line_points_to_its_own_help():
    assert cli("draft", "commit").stderr.endswith("See 'saga-overlay draft commit --help'.\n")


@pytest.mark.slow
def test_the_examples_run(helps, tmp_path):
    patch = b"--- /dev/null\n+++ b/fixed\n@@ -0,0 +1 @@\n+yes\n"
    fill(tmp_path, {"build/a": b"new", "site/docs/stale": b"", "fix.diff": patch})
    for line in re.findall("(?m)^    (saga-overlay .*)", "".join(helps.values())):

        def child(line=line):
            os.chdir(tmp_path)
            sys.argv = shlex.split(line)
            with pytest.raises(SystemExit, match=r"^0$"):
                main()

        assert not was_killed(start(child))
    assert Disk(tmp_path / "site").files().keys() == {"built.txt", "docs/a", "fixed"}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("re", ["rewind", "recover"]),
        ("draft d", ["diff", "discard", "drop"]),
        ("apply a b --pr", ["--prune"]),
        ("apply a b --links k", ["keep"]),
        ("run . --isolation ", ["auto", "overlay", "copy"]),
        ("--version st", ["status"]),
        ("status ", []),  # So the shell offers paths.
    ],
)
def test_completions(typed, offered):
    words = f"saga-overlay {typed}"
    env = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    done = CliRunner().invoke(app, env=env | {"_SAGA_OVERLAY_COMPLETE": "complete_bash"})
    assert done.output.split() == offered


@pytest.mark.slow
def test_completion_once_it_is_installed_in_bash(tmp_path):
    script = """
        saga-overlay --install-completion >&2 && . ~/.bashrc
        COMP_WORDS=(saga-overlay draft co) COMP_CWORD=2
        $(complete -p saga-overlay | grep -o '_saga\\w*') saga-overlay
        echo "${COMPREPLY[@]}"
    """
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    env = os.environ | {"HOME": str(tmp_path), "PATH": path}
    assert subprocess.check_output(["bash", "-c", script], env=env) == b"commit\n"
