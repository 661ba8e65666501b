"""The script of docs/skills.md."""

import os
import shlex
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
def promote(tmp_path, repository):
    for name, words in {"saga-overlay": COMMAND, "python": [sys.executable]}.items():
        fill(tmp_path / "bin", {name: f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n'.encode()})
        (tmp_path / "bin" / name).chmod(0o755)
    return lambda *served: subprocess.run(
        ["sh", EXAMPLES / "promote.sh", EXAMPLES / "skills", repository, *served],
        env=os.environ | {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )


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


def test_an_uncommitted_edit_stops_it(tmp_path, repository, promote):
    fill(repository, {"skills/review/SKILL.md": b"mine"})
    before, done = exactly(repository), promote(tmp_path / "served")
    assert (done.returncode, '"drifted"' in done.stderr) == (3, True)
    assert (exactly(repository), (tmp_path / "served").exists()) == (before, False)
