"""Keeps the cost of many publishes in one transaction in proportion to their number."""

from __future__ import annotations

from typing import Final

#: Each publish may check this many files of earlier publishes again, on average.
_ALLOWANCE: Final = 32


class Rechecks:
    """Says when to check everything again. An early check only finds a conflict sooner.

    The checks that safety rests on are those before a decision, and they leave nothing out.
    """

    def __init__(self) -> None:
        self._credit = 0

    def are_due(self, *, new: int, total: int) -> bool:
        """Call it once for each publish, with how many of all the files are new since the last."""
        self._credit += _ALLOWANCE + new
        if due := self._credit >= total:
            self._credit = 0
        return due
