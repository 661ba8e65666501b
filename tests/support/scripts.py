"""Random mixes of files and directories on a few names."""

import contextlib

import saga_overlay as so
from tests.support.trees import Disk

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


def script(tx, disk, chance):
    """Three batches, each checked against what the transaction showed before it."""
    calls = [
        lambda tx, path: tx.write(path, chance.choice(DATA)),
        lambda tx, path: tx.append(path, chance.choice(DATA)),
        lambda tx, path: tx.delete(path, recursive=True),
        *[lambda tx, path: tx.move(path, chance.choice(NAMES), overwrite=True)] * 3,
    ]
    for _ in range(3):
        for _ in range(chance.randint(1, 6)):
            with contextlib.suppress(so.InvalidInputError, so.NotFoundError):
                chance.choice(calls)(tx, chance.choice(NAMES))
        promised = {path: tx.read(path) for path in tx.list()}
        tx.publish()
        assert disk.files() == promised
