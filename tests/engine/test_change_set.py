"""Layers of staged changes agree with one flat layer, and need no transaction."""

import itertools
import random

import pytest

import saga_overlay as so
from saga_overlay._changes.base import Base
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.staged import Staged
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Kind
from saga_overlay_backends.memory import MemoryBackend
from tests.support.loops import on_both_loops
from tests.support.tiers import SEED, amount
from tests.support.trees import sha256

PATHS = ["/".join(names) for n in (1, 2, 3) for names in itertools.product("ab", repeat=n)]
STORED = {"a": Kind.DIRECTORY, "a/a": Kind.FILE, "a/b": Kind.DIRECTORY, "b": Kind.FILE}
SEEDS = range(SEED * 1000, SEED * 1000 + amount(quick=25, campaign=1000))


def change_set(files=None):
    return ChangeSet(Base(MemoryBackend(files or {}), Monitor("")))


def random_call(rng, paths=PATHS):
    path, other = rng.sample(paths, 2)
    data, mode = b"%d" % rng.randrange(1000), rng.choice([None, 0o700])
    return rng.choice(
        [
            ("write", (path, data), {"mode": mode}),
            ("append", (path, data), {}),
            ("put", (path, None), {}),
            ("move", (path, other), {}),
            ("make_directory", (path,), {"like": other}),
            ("set_directory_mode", (path, mode), {}),
            ("move_directory", (path, rng.choice([other, None])), {}),
        ]
    )


def attempt(staged, call):
    """The refusal, if there is one."""
    name, args, options = call
    try:
        getattr(staged, name)(*args, **options)
    except so.InvalidInputError as error:
        return str(error)
    return None


def flat(calls):
    staged = Staged()
    for call in calls:
        attempt(staged, call)
    return staged


def shown(staged, paths=PATHS):
    """All that the layers answer."""
    return {
        "count": len(staged),
        "files": {
            path: file and (file.base, file.parts(), file.like, file.mode, file.force)
            for path, file in staged.files.items()
        },
        "removed": set(staged.removed),
        "made": staged.new_directories(),
        "kinds": {path: staged.kind(path) for path in ["", *paths]},
        "modes": {path: staged.directory_mode(path) for path in paths},
        "below": {path: set(staged.below(path, deep=False)) for path in ["", *paths]},
        "listing": staged.over("", STORED),
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_layers_agree_with_one_flat_layer(seed):
    rng, changes = random.Random(seed), change_set()
    calls, model = [], Staged()
    # For each open layer: the change set that it was forked from, if any, and the calls before it.
    layers = []
    for _ in range(60):
        choice = rng.random()
        if choice < 0.2:
            lower = rng.choice([changes, None])
            layers.append((lower, len(calls)))
            if lower is None:
                changes.push()
            else:
                changes = lower.fork()
        elif choice < 0.4 and layers:
            (lower, before), keep = layers.pop(), rng.random() < 0.6
            if lower is None:
                changes.pop(keep=keep)
            else:
                assert shown(lower.staged) == shown(flat(calls[:before]))
                if keep:
                    lower.merge(changes)
                changes = lower
            if not keep:
                del calls[before:]
                model = flat(calls)
        else:
            calls.append(random_call(rng))
            assert attempt(changes.staged, calls[-1]) == attempt(model, calls[-1]), calls
        assert shown(changes.staged) == shown(model), calls
        if not layers:
            assert list(changes.staged.files) == list(model.files), "the order of publishing"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fork_follows_the_layers_beneath_it(seed):
    """Each layer has paths of its own in shared directories, so the order of calls is no matter."""
    rng, bottom = random.Random(seed), change_set()
    middle = bottom.fork()
    stack, calls = [bottom, middle, middle.fork()], [[], [], []]
    own = [[f"{top}/{n}{path}" for top in ("x", "x/y") for path in PATHS[:4]] for n in range(3)]
    paths = ["x", "x/y", *itertools.chain(*own)]
    for _ in range(25):
        n = rng.randrange(3)
        calls[n].append(random_call(rng, own[n]))
        attempt(stack[n].staged, calls[n][-1])
        # Some go unasked for a while, and must then catch up with several changes at once.
        n = rng.randrange(3)
        expected = flat(itertools.chain(*calls[: n + 1]))
        assert shown(stack[n].staged, paths) == shown(expected, paths), calls


def test_a_fork_hides_what_changes_beneath_its_own_paths():
    lower = change_set()
    lower.staged.write("d/a", b"lower")
    upper = lower.fork().staged
    upper.put("d/a", None)
    upper.write("e/b", b"upper")
    assert not upper.is_stale
    lower.staged.put("d/a", None)
    lower.staged.write("e/b", b"lower")
    assert upper.is_stale
    assert (len(upper), upper.has_below("d"), upper.files["e/b"].parts()) == (2, False, [b"upper"])
    upper.put("e/b", None)
    assert (upper.has_below("e"), lower.staged.has_below("e")) == (False, True)


def test_a_cleared_layer_shows_what_is_beneath_it():
    bottom = change_set()
    bottom.staged.write("kept/a", b"")
    middle = bottom.fork()
    middle.staged.write("dropped/b", b"")
    top = middle.fork().staged
    top.write("own/c", b"")
    middle.staged.clear()
    assert (len(top), set(top.files), top.kind("dropped")) == (2, {"kept/a", "own/c"}, None)


def test_a_tree_that_cannot_be_moved_whole_is_not_moved_at_all():
    changes = change_set()
    with pytest.raises(so.InvalidInputError, match="d/link"):
        changes.move_tree("d", {"d/a": Kind.FILE, "d/link": Kind.OTHER}, "e")
    assert (bool(changes.staged), changes.staged.beneath) == (False, None)


@on_both_loops
async def test_a_change_set_works_without_a_transaction():
    stored = {"log": b"one\n", "old": b"moved", "same": b"same"}
    changes = change_set(stored)
    changes.staged.append("log", b"two\n")
    changes.staged.move("old", "new")
    assert await changes.read("log") == b"one\ntwo\n"
    assert (await changes.entry("new")).sha256 == sha256(b"moved")
    assert await changes.kind("old") is Kind.MISSING
    assert sorted(await changes.listing("")) == ["log", "new", "same"]
    with pytest.raises(so.ConflictError, match="same"):
        await changes.expect("same", so.ABSENT)
    assert set(changes.reads.entries) == {"log", "old", "same"}
    assert (changes.backend.files(), changes.backend.claimants()) == (stored, [])


@on_both_loops
async def test_reads_outlast_their_layer_unless_a_fork_has_its_own():
    changes = change_set({"a": b"old"})
    changes.push()
    assert await changes.read("a") == b"old"
    changes.pop(keep=False)
    changes.backend.put("a", b"new")
    for stale in (changes, changes.fork()):
        with pytest.raises(so.ConflictError) as caught:
            await stale.read("a")
        assert caught.value.reason is so.ConflictReason.DRIFT
    assert await changes.fork(changes.base).read("a") == b"new"
