"""Files before and after a change, whatever holds them: a change set, a draft, the history."""

from __future__ import annotations

import hashlib
import stat
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from saga_overlay._changes.content import chunks, measure
from saga_overlay._model.errors import ConflictError, ConflictReason
from saga_overlay._model.results import Change
from saga_overlay.backend import LEAVES, Entry, Kind


class Version(NamedTuple):
    """A file or a link. ``read`` blocks, and is never called for a link."""

    entry: Entry
    read: Callable[[], Iterator[bytes]] = lambda: iter(())

    def content(self) -> Iterator[bytes]:
        return self.read() if self.entry.link is None else iter([self.entry.link.encode()])


class Delta(NamedTuple):
    """``None`` is no file. At least one side has one."""

    path: str
    old: Version | None
    new: Version | None
    appends: bool = False

    def change(self) -> Change:
        """As a commit would report it. Blocks."""
        old, new = self.old and self.old.entry, self.new and self.new.entry
        appends = self.appends and old is not None
        if self.new and new and new.sha256 is None and not appends:
            new = measure(self.new.read())
        return Change(
            path=self.path,
            kind="delete" if not new else "append" if appends else "modify" if old else "add",
            size=new.size if new else None,
            sha256=new.sha256 if new else None,
            base_sha256=old.sha256 if old else None,
            link=new.link if new else None,
        )


def is_executable(entry: Entry) -> bool | None:
    if entry.mode is not None:
        return bool(entry.mode & stat.S_IXUSR)
    return None if entry.executable is None else entry.executable is True


def bit_to_be(like: Entry, mode: int | None, executable: bool | None) -> bool | None:
    """The executable bit of a file that takes the metadata of ``like``, and has these wishes."""
    if executable is not None:
        return executable
    return is_executable(like) if mode is None else bool(mode & stat.S_IXUSR)


def stored_version(
    path: str, entry: Entry, open: Callable[[str], BinaryIO | Kind]
) -> Version | None:
    """What was seen at a path. Reading it fails if it has changed since."""

    def read() -> Iterator[bytes]:
        digest, left = hashlib.sha256(), entry.size
        if not isinstance(file := open(path), Kind):
            with file:
                for chunk in chunks(file):
                    if (left := left - len(chunk)) < 0:
                        break
                    digest.update(chunk)
                    yield chunk
            if not left and entry.sha256 in (None, digest.hexdigest()):
                return
        raise ConflictError(ConflictReason.DRIFT, [path])

    return Version(entry, read) if entry.kind in LEAVES else None
