"""The code that wrote format 1 meets a store of today's. It is taken from this repository."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.processes import die, start, was_killed
from tests.support.trees import fill

RELEASE = "1e5b0e9"
OLD = {"a": b"old", "log": b"one\n"}
LARGE = b"large\n" * 20_000


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs its command line."""
    folder, command = tmp_path_factory.mktemp("released"), ["git", "archive", RELEASE]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if done.returncode:
        pytest.skip(f"needs a git checkout whose history reaches the commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")

    def run(*words, program=("-m", "saga_overlay")):
        path = {"PYTHONPATH": os.pathsep.join([str(folder), str(folder / "backends")])}
        command = [sys.executable, *program, *map(str, words)]
        return subprocess.run(
            command, cwd=folder, env=os.environ | path, capture_output=True, text=True
        )

    assert "No such command" in run("rewind").stderr
    return run


def prepare(place):
    place.fill(OLD)
    with place.open() as store:
        store.run(lambda tx: tx.write("a", "new"), key="k", undoable=True)
        store.draft("d").run(lambda tx: (tx.write("large", LARGE), tx.append("log", "two\n")))
        return store.history()[0].id


def check_all_is_there(place, id):
    with place.open() as store:
        store.recover()
        store.run(lambda tx: 1 / 0, key="k")
        store.draft("d", create=False).commit()
        store.undo(id)
    assert place.files() == OLD | {"large": LARGE, "log": b"one\ntwo\n"}


@pytest.mark.slow
@pytest.mark.variants(slow=1)
def test_it_is_refused_by_a_crashed_commit_of_a_draft(released, place, tmp_path):
    def crash():
        with place.open() as store, store.transaction() as tx:
            tx.apply_draft(store.draft("d"))
            tx.publish()
            die()

    id = prepare(place)
    assert was_killed(start(crash))
    files, source = place.files(), fill(tmp_path / "source", {"log": b"theirs"})
    for words in (["recover"], ["recover", "--restore"], ["apply", source], ["undo", "--id", id]):
        done = released(*words, place.target, *place.flags)
        assert done.returncode != 0
        assert "format" in done.stdout + done.stderr, words
    released("gc", place.target, "--older-than=0s", "--keep-last=1", *place.flags)
    assert place.files() == files
    check_all_is_there(place, id)


@pytest.mark.slow
@pytest.mark.variants(slow=1)
def test_its_cleaning_leaves_drafts_keys_and_history_alone(released, place):
    id = prepare(place)
    for words in (["recover"], ["gc", "--older-than=0s", "--keep-last=1"]):
        assert released(*words, place.target, *place.flags).returncode == 0
    assert released("undo", place.target, "--id", id, *place.flags).returncode != 0
    check_all_is_there(place, id)


#: What an activity of that release did: one turn finishes, one fails, and the last may be killed.
TURNS = """
import asyncio, contextlib, json, os, sys
import saga_overlay as so

async def main(target, options, last):
    async with so.open_store(target, **json.loads(options)) as store:
        async with store.transaction() as tx:
            print(id := await tx.detach(ttl=600), flush=True)
        for turn in ["finished", "failed", *["killed"] * (last == "killed")]:
            with contextlib.suppress(KeyError):
                async with store._resume(id, 60, None, revocable=True, patient=True) as tx:
                    await tx.append("log", turn)
                    await tx.write(turn, "")
                    await tx.publish()
                    if turn == "killed":
                        os.kill(os.getpid(), 9)
                    await tx._detach(600, ({"finished": turn}[turn], "null"))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.variants(slow=2)
@pytest.mark.parametrize("last", ["failed", "killed"])
def test_the_revocable_turns_of_its_workflows_are_settled(released, place, last):
    place.fill(OLD)
    done = released(place.target, json.dumps(place.options), last, program=("-c", TURNS))
    assert done.returncode == (-9 if last == "killed" else 0), done.stderr
    id = done.stdout.strip()
    with place.open() as store:
        if last == "killed":
            assert "killed" in place.files()
            assert (store.recover().rolled_back, place.files()) == ((id,), OLD)
        else:
            assert store.recover().rolled_back == ()
            with store.resume(id):
                pass
            assert place.files() == OLD | {"log": b"one\nfinished", "finished": b""}
        assert store.pending() == []
