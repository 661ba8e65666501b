"""The lines of a patch, and the part of a hunk that all formats have alike."""

from __future__ import annotations

from saga_overlay._patches.model import Hunk, Line, malformed


class Cursor:
    def __init__(self, lines: list[str]) -> None:
        #: Without their line feeds.
        self.lines = lines
        #: How many have been taken, which is also the number of the last of those.
        self.taken = 0

    def __bool__(self) -> bool:
        return self.taken < len(self.lines)

    def peek(self, ahead: int = 0) -> str:
        """Past the end, lines are empty."""
        index = self.taken + ahead
        return self.lines[index] if index < len(self.lines) else ""

    def take(self) -> str:
        line = self.peek()
        self.taken += bool(self)
        return line

    def next_text(self, ahead: int = 0) -> str:
        """The next line that is not blank."""
        rest = (self.lines[index] for index in range(self.taken + ahead, len(self.lines)))
        return next((line for line in rest if line.strip()), "")

    def take_body(self, hunk: Hunk, count: int) -> None:
        """Take this many lines into a hunk."""
        ended: set[str] = set()
        for _ in range(count):
            line = self.take()
            if line.startswith("\\"):
                if not (hunk.lines and (last := hunk.lines[-1]).text.endswith("\n")):
                    raise malformed(self.taken, "no line comes before this '\\'; remove it")
                hunk.lines[-1], hunk.is_last = Line(last.mark, last.text[:-1]), True
                ended |= {" ", "-", "+"} if last.mark == " " else {" ", last.mark}
                continue
            # Editors and models drop the space that marks an empty line as context.
            mark, text = (" ", line) if is_empty(line) else (line[0], line[1:])
            if mark in ended:
                raise malformed(self.taken, "it comes after the end of the file; remove the '\\'")
            hunk.lines.append(Line(mark, text + "\n"))


def is_empty(line: str) -> bool:
    return line in ("", "\r")


def is_body(line: str) -> bool:
    return is_empty(line) or line.startswith((" ", "-", "+", "\\ "))
