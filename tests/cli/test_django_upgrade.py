"""The main job on real input: Django 4.2.16 becomes 5.2.1, on disk and in buckets.

DJANGO_WHEELS names a folder that holds the two wheels. ``python -m tests.services.run`` sets it.
"""

import itertools
import os
import random
import signal
import subprocess
import time
import zipfile
from collections import Counter
from hashlib import md5
from pathlib import Path

import pytest

from tests.support.mounts import lacking
from tests.support.processes import COMMAND, cli_json
from tests.support.storages import on
from tests.support.tiers import amount
from tests.support.trees import Disk, exactly

KILLS = amount(quick=1, campaign=50)
BUCKET_KILLS = 20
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


@pytest.mark.slow
@pytest.mark.timeout(amount(quick=600, campaign=3600))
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
        leftovers = [name for name in repo.leftovers() if not name.startswith("history")]
        assert (sorted(os.listdir(repo.root)), leftovers) == ([".saga", "a", "b"], [])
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


@on("seaweedfs", "azurite")
@pytest.mark.campaign
@pytest.mark.timeout(3600)
def test_killed_at_random_moments_in_a_bucket(tmp_path, trees, bucket):
    contents = {
        version: {
            name: md5(data).hexdigest() for name, (_, data) in tree.items() if data is not None
        }
        for version, tree in trees.items()
    }
    chance = random.Random(BUCKET_KILLS)

    def apply(version):
        words = ["apply", tmp_path / version, bucket.url, "--into", ".", "--prune", "--lease=3"]
        return subprocess.Popen([*LIMITED, *words, *bucket.flags()], stdout=subprocess.DEVNULL)

    def phases(process):
        """Yields as the claim, the journal and the verdict appear."""
        for folder, mark in [("open", ".claim-"), ("data", ".record-"), ("verdicts", ".round-")]:
            while process.poll() is None:
                if any(mark in name and name not in before for name in bucket.state(folder)):
                    break
                time.sleep(0.3)
            yield

    def state():
        found = bucket.md5s()
        [version] = [name for name, files in contents.items() if files == found]
        assert bucket.state("open") == []
        return version

    assert (apply("old").wait(), state()) == (0, "old")
    before, process = set(), apply("new")
    starts = [time.monotonic() for _ in phases(process)]
    assert process.wait() == 0
    durations = [end - start for start, end in itertools.pairwise([*starts, time.monotonic()])]
    assert state() == "new"

    # After a kill that came too late, the next one is in the way back.
    outcomes, now = Counter(), "new"
    while outcomes.total() < BUCKET_KILLS:
        before, goal = set(bucket.state("verdicts")), "old" if now == "new" else "new"
        process, phase = apply(goal), [1, 0, 1, 2][outcomes.total() % 4]
        next(itertools.islice(phases(process), phase, None))
        time.sleep(chance.uniform(0, durations[phase]) * (phase < 2))
        process.kill()
        killed = process.wait() == -signal.SIGKILL
        publishing = any(".record-" in name for name in bucket.state("data"))
        elsewhere = os.environ | {"XDG_STATE_HOME": str(tmp_path / "elsewhere")}
        assert cli_json("recover", bucket.url, *bucket.flags(), env=elsewhere)["ok"]
        now = state()
        if killed:
            outcomes[
                "committed" if now == goal else "rolled back" if publishing else "unchanged"
            ] += 1
            print(dict(outcomes), flush=True)
    assert {"unchanged", "rolled back"} <= set(outcomes)
