"""The highest rank in the history, kept in the name of an empty file.

The next commit goes by that, whatever the wall clock says. Without it, the history is listed.
"""

import contextlib
import os
import re

from saga_overlay_backends.local._system import Place, names_in

CLOCK = "clock-"


def ranks(state: int) -> list[int]:
    """Ascending. Rivals may each have left one."""
    names = (name for name in names_in(state) if name.startswith(CLOCK))
    return sorted(
        int(name[len(CLOCK) :]) for name in names if re.fullmatch(r"\D+[0-9]{1,17}", name)
    )


def advance(state: int, rank: int) -> None:
    """The caller flushes the state directory."""
    *lower, highest = ranks(state) or [-1]
    if highest < rank:
        new = Place(state, f"{CLOCK}{rank}")
        try:
            Place(state, f"{CLOCK}{highest}").rename(new)
        except (FileNotFoundError, PermissionError):
            os.close(new.open(os.O_RDONLY | os.O_CREAT, 0o444))
    for old in lower:
        with contextlib.suppress(PermissionError):  # In a sticky directory it is another's.
            Place(state, f"{CLOCK}{old}").unlink()
