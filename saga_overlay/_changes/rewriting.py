"""For calls that make a file's new content from its old, while other tasks may stage it too."""

from __future__ import annotations

import os
from typing import BinaryIO

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.staged import StagedFile
from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError
from saga_overlay.backend import Kind


class Watch:
    """Add a path before reading it. If any has changed after the last ``await``, start again."""

    def __init__(self, changes: ChangeSet) -> None:
        self._changes = changes
        self._seen: dict[str, tuple[Kind | None, StagedFile | None]] = {}

    def add(self, path: str) -> str:
        self._seen.setdefault(path, self._now(path))
        return path

    def has_changed(self) -> bool:
        return any(self._now(path) != seen for path, seen in self._seen.items())

    def _now(self, path: str) -> tuple[Kind | None, StagedFile | None]:
        staged = self._changes.staged
        return staged.kind(path), staged.files.get(path)


def read_whole(path: str, file: BinaryIO) -> bytes:
    """Blocks."""
    if file.seek(0, os.SEEK_END) > limits.EDIT_BYTES:
        raise InvalidInputError(
            f"{path!r} is too large to edit, past {limits.EDIT_BYTES} bytes; stream it with open()"
        )
    file.seek(0)
    return file.read()
