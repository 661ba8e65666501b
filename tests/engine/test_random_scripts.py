"""Random mixes of files and directories on a few names, checked at each publish and then undone."""

import contextlib
import itertools
import random

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.faults import WRITES
from tests.support.processes import killed_at_write
from tests.support.trees import Disk, exactly

NAMES = ["a", "a/x", "b", "d", "d/x", "d/e", "d/e/x", "f", "f/x"]
DATA = [b"", b"x", b"xx"]


def plant(root, chance):
    disk = Disk(root)
    for name in chance.sample(NAMES, 5):
        with contextlib.suppress(OSError):
            disk.fill({name: chance.choice(DATA)})
    for folder in sorted(root.rglob("*/")):
        if folder.is_dir():
            folder.chmod(chance.choice([0o700, 0o750, 0o755]))
    return disk


def play(disk, chance):
    calls = [
        lambda tx, path: tx.write(path, chance.choice(DATA)),
        lambda tx, path: tx.append(path, chance.choice(DATA)),
        lambda tx, path: tx.delete(path, recursive=True),
        *[lambda tx, path: tx.move(path, chance.choice(NAMES), overwrite=True)] * 3,
    ]
    # A script may put a file where it cannot go, which only the publish finds out.
    with (
        contextlib.suppress(so.InvalidInputError),
        sync.transaction(disk.root, durable=False) as tx,
    ):
        for _ in range(3):
            for _ in range(chance.randint(1, 6)):
                with contextlib.suppress(so.InvalidInputError, so.NotFoundError):
                    chance.choice(calls)(tx, chance.choice(NAMES))
            promised = {path: tx.read(path) for path in tx.list()}
            tx.publish()
            assert disk.files() == promised
        tx.rollback()


@pytest.mark.parametrize("exchange", [True, False], ids=["exchange", "links"])
def test_rollback_and_recovery_restore_the_tree_exactly(tmp_path, calls, exchange):
    def count(name, _, proceed):
        writes.append(name in WRITES)
        return proceed()

    calls.flags_work, writes = exchange, []
    for seed, killed in itertools.product(range(150), [False, True]):
        chance = random.Random(seed)
        disk = plant(tmp_path / f"{seed}-{killed}", chance)
        before = exactly(disk.root)
        if killed:
            n = random.Random(seed).randrange(sum(writes))
            assert killed_at_write(calls, n, lambda: play(disk, chance))  # noqa: B023
            with sync.open_store(disk.root, durable=False) as store:
                assert not store.recover().unresolved, seed
        else:
            writes.clear()
            with calls.hooked(count):
                play(disk, chance)
        assert (exactly(disk.root), disk.leftovers()) == (before, []), seed
