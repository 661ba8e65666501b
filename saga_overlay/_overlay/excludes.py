"""Which paths an overlay leaves alone."""

import re
from collections.abc import Iterable
from typing import Final

from pathspec import GitIgnoreSpec

from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import STATE_DIRECTORY

DEFAULTS: Final = (
    ".git",
    STATE_DIRECTORY,
    # macOS and Windows
    ".DS_Store",
    "._*",
    "__MACOSX",
    "Thumbs.db",
    "[Dd]esktop.ini",
    # Editors
    "*.sw[op]",
    ".*.sw[a-p]",
    "*~",
    ".#*",
    r"\#*#",
)


class Excludes:
    """Patterns in the syntax of ``.gitignore``, after the defaults. The last match wins."""

    def __init__(self, patterns: str | Iterable[str], defaults: Iterable[str] = DEFAULTS) -> None:
        given = [patterns] if isinstance(patterns, str) else patterns
        try:
            self.patterns = [_as_meant(pattern) for pattern in given]
            self._spec = GitIgnoreSpec.from_lines([*defaults, *map(_one_line, self.patterns)])
        except (TypeError, ValueError, AttributeError, re.error) as error:
            raise InvalidInputError(f"exclude must be .gitignore patterns: {error}") from None

    def from_root(self, prefix: str) -> "Excludes | None":
        """The patterns that may have been written from the store's root, for pruning a prefix.

        One that names the prefix itself can only have been meant from the source.
        """
        patterns = [
            pattern
            for pattern in self.patterns
            if "/" in pattern.strip("!/")
            and not Excludes(pattern, defaults=()).match(prefix, directory=True)
        ]
        return Excludes(patterns, defaults=()) if prefix and patterns else None

    def match(self, path: str, *, directory: bool) -> bool:
        return bool(self._spec.match_file(_one_line(path) + "/" * directory))


def _as_meant(pattern: str) -> str:
    """In a ``.gitignore`` these two would match nothing, and prune would delete the file."""
    return re.sub(r"^(!?)\./", r"\1/", re.sub("^#", r"\\#", pattern))


def _one_line(text: str) -> str:
    # The patterns become regular expressions, in which a newline is special. No name holds a NUL.
    return text.replace("\n", "\0")
