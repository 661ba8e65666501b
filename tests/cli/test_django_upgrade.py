"""The main job on real input: two mirrors of Django 4.2.16 become 5.2.1.

Set DJANGO_WHEELS to a folder that holds the two wheels, as .ci/run does.
"""

import itertools
import os
import random
import subprocess
import time
import zipfile
from collections import Counter
from pathlib import Path

import pytest

from tests.support.mounts import lacking
from tests.support.processes import COMMAND
from tests.support.trees import Disk, exactly

KILLS = int(os.environ.get("DJANGO_KILLS", "50"))
LIMITED = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *COMMAND]


@pytest.fixture
def trees(tmp_path):
    for name, version in [("old", "4.2.16"), ("new", "5.2.1")]:
        folder = os.environ.get("DJANGO_WHEELS")
        wheel = folder and next(Path(folder).glob(f"[Dd]jango-{version}-*.whl"), None)
        if not wheel:
            lacking("DJANGO_WHEELS, a folder with the wheels of Django 4.2.16 and 5.2.1")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(tmp_path / name)
    return {name: exactly(tmp_path / name) for name in ("old", "new")}


@pytest.mark.timeout(1100)
def test_killed_at_random_moments(tmp_path, trees):
    repo, chance = Disk(tmp_path / "repo"), random.Random(0)

    def apply(version):
        words = ["apply", version, "repo", "--into", "a", "--into", "b", "--prune"]
        return subprocess.Popen([*LIMITED, *words], cwd=tmp_path, stdout=subprocess.DEVNULL)

    def phases(process):
        """Yields as staging, publishing and cleanup begin. Until the first it only reads."""

        def wait_for(pattern, other_than=None):
            while process.poll() is None:
                if found := [
                    path for path in (repo.root / ".saga").glob(pattern) if path != other_than
                ]:
                    return found[0]
                time.sleep(0.002)
            return None

        yield wait_for("*.slots")
        yield (seal := wait_for("*.sealed-*"))
        yield wait_for("*.sealed-*", other_than=seal)

    def state():
        assert (sorted(os.listdir(repo.root)), repo.leftovers()) == ([".saga", "a", "b"], [])
        a, b = exactly(repo.root / "a"), exactly(repo.root / "b")
        [version] = [name for name, tree in trees.items() if a == b == tree]
        return version

    assert (apply("old").wait(), state()) == (0, "old")
    process = apply("new")
    starts = [time.monotonic() for _ in phases(process)]
    assert process.wait() == 0
    durations = [end - start for start, end in itertools.pairwise([*starts, time.monotonic()])]
    assert state() == "new"

    outcomes, now = Counter(), "new"
    while outcomes.total() < KILLS:
        if now == "new":
            assert apply("old").wait() == 0
        process, phase = apply("new"), chance.choice([0, 1, 1, 2])
        next(itertools.islice(phases(process), phase, None))
        time.sleep(chance.uniform(0, durations[phase]))
        process.kill()
        killed = process.wait() != 0
        publishing = any((repo.root / ".saga").glob("*.sealed-*"))
        recovery = subprocess.run([*LIMITED, "recover", repo.root], capture_output=True, text=True)
        assert recovery.returncode == 0, recovery.stdout + recovery.stderr
        now = state()
        if killed:
            outcomes["rolled back" if publishing and now == "old" else now] += 1
    print(f"after a kill: {dict(outcomes)}")
    assert KILLS < 50 or set(outcomes) == {"old", "rolled back", "new"}
