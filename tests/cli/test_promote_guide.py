"""The script and the commands of docs/skills.md."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from saga_overlay import sync
from tests.overlay.repositories import commit_all
from tests.support.processes import COMMAND
from tests.support.trees import Disk, exactly, fill

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
OLD = {"skills/review/SKILL.md": b"old", "skills/retired/run.sh": b"old"}


@pytest.fixture
def repository(disk):
    disk.fill(OLD | {f".claude/{path}": data for path, data in OLD.items()})
    (disk.root / "skills/retired/run.sh").chmod(0o755)
    commit_all(disk.root)
    return disk.root


@pytest.fixture
def environment(tmp_path):
    for name, words in {"saga-overlay": COMMAND, "python": [sys.executable]}.items():
        fill(tmp_path / "bin", {name: f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n'.encode()})
        (tmp_path / "bin" / name).chmod(0o755)
    return os.environ | {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture
def promote(repository, environment):
    return lambda *served: subprocess.run(
        ["sh", EXAMPLES / "promote.sh", EXAMPLES / "skills", repository, *served],
        env=environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.variants(slow=1)
@pytest.mark.parametrize("where", ["local", "seaweedfs"])
def test_promote_serve_and_undo(request, tmp_path, repository, promote, where):
    served = Disk(tmp_path / "served") if where == "local" else request.getfixturevalue("bucket")
    words = [served.root] if where == "local" else [served.url, *served.flags()]
    served.fill(OLD)
    before, digest = exactly(repository), sync.overlay_digest(EXAMPLES / "skills")
    done = promote(*words)
    assert f"planned: 14 changes\npromoted: {digest}\n" in done.stdout, done.stderr
    assert done.stdout.endswith(f"served: {digest}\nundone\n"), done.stderr
    assert (done.returncode, exactly(repository), served.files()) == (0, before, OLD)


@pytest.mark.slow
def test_the_commands_of_the_guide_in_order(examples, tmp_path, repository, environment):
    """A directory stands in for the bucket."""
    script = re.sub(r"(?m)^\$ ", "", "".join(example.code for example in examples))
    script = script.replace(" --storage-option=profile=ci", "").replace("s3://bucket/", "")
    script = script.replace("--id ID", "--id $(saga-overlay history repo | head -c 24)")
    shutil.make_archive(tmp_path / "candidate", "zip", EXAMPLES / "skills")
    (tmp_path / "repo").symlink_to(repository)
    (tmp_path / "docs").symlink_to(EXAMPLES.parent)
    before = exactly(repository)
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "repo: 10 added, 2 modified, 2 deleted" in done.stdout
    assert sync.overlay_digest(tmp_path / "agent/skills") == sync.overlay_digest(
        EXAMPLES / "skills"
    )
    assert exactly(repository) == before


@pytest.mark.slow
def test_an_uncommitted_edit_stops_it(tmp_path, repository, promote):
    fill(repository, {"skills/review/SKILL.md": b"mine"})
    before, done = exactly(repository), promote(tmp_path / "served")
    assert (done.returncode, '"drifted"' in done.stderr) == (3, True)
    assert (exactly(repository), (tmp_path / "served").exists()) == (before, False)
