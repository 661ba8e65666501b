"""What an agent's command has changed, as an operation that can be done again."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Final

from saga_overlay._agents.operations import RefusalError
from saga_overlay._agents.view import View
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import Spooler
from saga_overlay._changes.staged import Part, Staged, StagedFile
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import ancestors
from saga_overlay.backend import link_entry

#: A turn keeps its changes in memory.
COMMAND_BYTES: Final = 1 << 30
#: The variables that a command gets. The others may hold keys, which the model could print.
INHERITED: Final = ("PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR", "VIRTUAL_ENV")


class InMemory(Spooler):
    """For one command."""

    def take(self, path: str, pieces: Iterator[bytes]) -> Part:
        kept = []
        for piece in pieces:
            kept.append(piece)
            self._held += len(piece)
            if self._held > COMMAND_BYTES:
                raise InvalidInputError(
                    f"one command can write at most {COMMAND_BYTES} bytes here; write large "
                    "files outside the working directory"
                )
        return b"".join(kept)


class CommandChanges:
    """The command never runs again. Its changes apply only to the files that it began with."""

    def __init__(self, changes: ChangeSet) -> None:
        """``changes`` is a fork in which a command has just staged its own, and nothing else."""
        self._layer = layer = Staged()
        changes.staged.merge_into(layer)
        lower = changes.staged.beneath or Staged()
        #: What :meth:`apply` gives if nobody else has changed these files.
        self.before = {
            path: _digest(lower.files[path])
            if path in lower.files
            else changes.reads.entries[path].sha256
            for path in layer.files
        }

    @property
    def paths(self) -> Sequence[str]:
        return [*self._layer.files, *self._layer.removed, *self._layer.new_directories()]

    def after(self, path: str) -> str | None:
        return _digest(self._layer.files[path])

    async def apply(self, view: View) -> dict[str, str | None]:
        changes, files = view._changes, self._layer.files
        found = await view.digests([path for path in files if path not in changes.staged.files])
        with changes.all_or_nothing() as staged:
            found |= {path: _digest(staged.files[path]) for path in files if path in staged.files}
            self._layer.merge_into(staged)
            for path in filter(files.get, files):
                if staged.has_below(path) or any(map(staged.files.get, ancestors(path))):
                    raise RefusalError(f"another call has put something in the way of {path!r}")
        return found


def _digest(file: StagedFile | None) -> str | None:
    if file is None:
        return None
    if file.link is not None:
        return link_entry(file.link).sha256
    [data] = file.parts()
    assert isinstance(data, bytes)
    return hashlib.sha256(data).hexdigest()
