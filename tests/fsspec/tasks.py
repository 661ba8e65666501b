"""What the workers of a pool or a cluster run."""

import contextlib
import os
from pathlib import Path

from saga_overlay._commit.branch import Branch
from tests.support.processes import die

ROWS = 100


def set_traps(folder):
    """A file named after a step of the commit kills the one worker that takes it away."""

    def trap(name, method):
        def call(*args, **kwargs):
            result = method(*args, **kwargs)
            with contextlib.suppress(FileNotFoundError):
                Path(folder, name).unlink()
                die()
            return result

        return call

    for name in ("prepare", "publish", "decide"):
        setattr(Branch, name, trap(name, getattr(Branch, name)))


def frame(part):
    import pandas as pd

    ids = range(ROWS * part, ROWS * (part + 1))
    return pd.DataFrame({"id": ids, "odd": [n % 2 for n in ids], "pid": os.getpid()})


def write_part(fs, part):
    with fs.open(f"out/{part}.csv", "w") as file:
        file.writelines(f"{n}\n" for n in range(ROWS * part, ROWS * (part + 1)))
    return os.getpid()
