"""What a patch says, whatever its format."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Final, NamedTuple

from saga_overlay._model.errors import InvalidInputError

FILE, EXECUTABLE, LINK = "100644", "100755", "120000"
CHANGES: Final = ("-", "+")


class Line(NamedTuple):
    #: A space, ``-`` or ``+``.
    mark: str
    #: With its ending, unless the patch says that it has none.
    text: str


@dataclass
class Hunk:
    #: Its first line in the patch.
    at: int
    lines: list[Line] = field(default_factory=list)
    #: How many lines of the file its header says are before it.
    start: int | None = None
    #: How many more old and new lines its header counts than it has.
    lacks: tuple[int, int] = (0, 0)
    #: Nothing after it shows that it has come to its end.
    is_open: bool = False
    #: Lines above it, such as those that begin its class and its function.
    headings: list[str] = field(default_factory=list)
    #: It reaches the end of the file.
    is_last: bool = False

    def side(self, mark: str) -> list[str]:
        """The old lines for ``-``, and the new ones for ``+``."""
        return [line.text for line in self.lines if line.mark in (" ", mark)]


class Binary(NamedTuple):
    is_delta: bool
    size: int
    deflated: bytes


@dataclass
class FilePatch:
    """``old`` is ``None`` for a new file, and ``new`` for one that is deleted."""

    at: int
    old: str | None = None
    new: str | None = None
    is_copy: bool = False
    old_mode: str | None = None
    new_mode: str | None = None
    #: Git's names for the content, or their first digits. Models make these up.
    old_id: str = ""
    new_id: str = ""
    hunks: list[Hunk] = field(default_factory=list)
    binary: Binary | None = None
    #: It is in the ``*** Begin Patch`` format.
    in_envelope: bool = False
    #: Its line ends may be those of the files, and not those of an editor that saved it.
    has_own_endings: bool = True
    #: Other text comes before it, such as the message of the next commit in a series.
    follows_text: bool = False

    @property
    def path(self) -> str:
        return self.old or self.new or ""


def malformed(at: int, why: str) -> InvalidInputError:
    return InvalidInputError(f"line {at} of the patch: {why}")


def cut_off(at: int, why: str) -> InvalidInputError:
    return InvalidInputError(f"the patch is cut off at line {at}: {why}; give all of it")
