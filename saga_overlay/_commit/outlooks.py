"""Tells a backend what validating and planning a small batch will look at. No I/O."""

from __future__ import annotations

from typing import Final

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._model.paths import with_ancestors
from saga_overlay._private.folder import Folder
from saga_overlay.backend import Outlook

#: A larger batch gains little from one round trip less.
_FEW: Final = 16


def outlook_of(*sets: ChangeSet | None, everything: bool) -> Outlook:
    """``everything`` says that the older reads are validated too."""
    replaced, appended, read = list[str](), list[str](), list[str]()
    for changes in (each for each in sets if each is not None):
        files, reads = changes.staged.files, changes.reads
        if len(files) + len(looked_at := reads.paths(everything=everything)) > 2 * _FEW:
            return Outlook()
        for path, file in files.items():
            (appended if file and file.base == path else replaced).append(path)
        read += [path for path in looked_at if path in reads.entries and path not in files]
    if len(replaced) + len(appended) + len(read) > _FEW:
        return Outlook()
    return Outlook(replaced=replaced, appended=appended, read=read)


def in_a_draft(files: Outlook, private: Outlook, folder: Folder) -> Outlook:
    """What it takes to see ``files`` through a draft, which is likely to have none of them yet."""
    written = [*files.replaced, *files.appended]
    others = sorted(with_ancestors([*written, *files.read]) - {"", *written})
    return Outlook(
        replaced=[folder.head, *private.replaced, *map(folder.record, others), *files.replaced],
        read=[*private.read, *files.appended, *files.read],
        leaves=sorted(with_ancestors(written) - {"", *written}),
        stems=[folder.below(path) for path in written],
    )
