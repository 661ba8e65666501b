"""What a backend does for a store."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Protocol, TypeAlias

from saga_overlay._model.errors import UnsupportedError
from saga_overlay._model.results import Capabilities
from saga_overlay.backend._session import Session
from saga_overlay.backend._values import (
    Claimant,
    Entry,
    Journal,
    Kind,
    Leftover,
    Operation,
    Outlook,
    Tick,
    no_tick,
)

#: Picks the paths to pass over.
Skip: TypeAlias = Callable[[str, Kind], bool]
#: Reads a captured file to its end. Several threads may call it.
Keep: TypeAlias = Callable[[str, BinaryIO], object]


def one_level(path: str, kind: Kind) -> bool:
    """The :data:`Skip` that enters no directory. A backend may know it by its identity."""
    return kind is Kind.DIRECTORY


class Retention(abc.ABC):
    """What finished transactions have left. The engine spares those that are pending."""

    @abc.abstractmethod
    def history(self) -> list[str]:
        """The name of each :class:`Archive`."""

    @abc.abstractmethod
    def entry(self, name: str) -> bytes | None:
        """An archive's entry, unless it is gone."""

    @abc.abstractmethod
    def forget(self, name: str) -> None:
        """Delete an archive's entry, and after it the backups."""

    def latest(self) -> int | None:
        """The highest :attr:`Archive.rank` so far, if that is known without a listing."""
        return None

    def erase(self, paths: Collection[str]) -> None:
        """Delete private entries, and all below them, outside any journal. Some may be gone."""
        raise UnsupportedError("this backend cannot erase private entries")

    def load_summary(self) -> bytes | None:
        """What :meth:`save_summary` was given, if that is still at hand."""
        return None

    def save_summary(self, summary: bytes) -> None:  # noqa: B027
        """Cache what was learned from the entries, where they are dear to read."""

    @abc.abstractmethod
    def leftovers(self) -> list[Leftover]: ...

    @abc.abstractmethod
    def remove(self, leftover: Leftover) -> None:
        """Delete it. It may be gone already."""


@dataclass(frozen=True, kw_only=True)
class Neighbour:
    """Another store with some of the same files: it encloses this one, or is nested in it."""

    #: If it encloses this store: the path of this root in it.
    above: str = ""
    #: If it is nested: the path of its root in this store.
    below: str = ""
    #: Its location, if it is in remote storage.
    location: str = ""
    #: Opens it, for writing or not. The caller closes it.
    open: Callable[[bool], Backend] = field(compare=False)


class Overlayfs(Protocol):
    """Shows one command a folder, the *upper*, on top of the root. The methods block."""

    def entrance(self, upper: str, work: str) -> tuple[str, tuple[object, ...]]:
        """A script whose ``enter`` mounts it for the calling process, and that one's arguments."""

    def hide(self, local: str) -> None:
        """Make a whiteout at this place in the upper."""

    def is_whiteout(self, status: os.stat_result) -> bool: ...

    def flatten(self, upper: str, tick: Tick) -> set[str]:
        """Make its directories plain. Returns those that hid all that the root has there."""


class Readable(abc.ABC):
    """Files to look at. The paths it is given are checked and in normal form."""

    capabilities: Capabilities

    @property
    @abc.abstractmethod
    def location(self) -> str:
        """The path or URL that opens this root again, without credentials."""

    @property
    def local_root(self) -> Path | None:
        """The root as a directory of this machine, if it is one."""
        return None

    @property
    def fold(self) -> Callable[[str], str] | None:
        """Set if the storage ignores case or Unicode form. It maps all spellings of a path to one.

        It must leave slashes as they are. It does not block.
        """
        return None

    @abc.abstractmethod
    def inspect(
        self,
        paths: Collection[str],
        *,
        digest: bool,
        known: Mapping[str, Entry] | None = None,
        tick: Tick = no_tick,
    ) -> dict[str, Entry]:
        """The state of each path. A path below a file is missing; a failure is never "missing".

        A path below a link is missing too, and its entry says which link it is ``behind``.
        An entry of ``known`` may be returned, to save hashing, if it is certainly still true.
        """

    def bases(self, paths: Collection[str], tick: Tick) -> dict[str, Entry]:
        """The state of paths that are about to be overwritten or deleted, unread.

        A digest may be left out where it is dear, if the entry's version stands for the content.
        """
        return self.inspect(paths, digest=True, tick=tick)

    def leaves(self, paths: Collection[str]) -> dict[str, Entry]:
        """As :meth:`inspect` without digests, but a directory may be taken for missing."""
        return self.inspect(paths, digest=False)

    def one_look(self) -> contextlib.AbstractContextManager[object]:
        """Within it, what this thread is told of files may be as old as the block is."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def scan(self, prefix: str, skip: Skip | None = None) -> dict[str, Kind]:
        """Everything below a directory, except the root's state directory.

        What ``skip`` picks, and any nested state directory, is ``SKIPPED`` and not entered.
        A prefix that is a link or is behind one raises :func:`link_in_path`, as in :meth:`open`.
        """

    @abc.abstractmethod
    def open(self, path: str) -> BinaryIO | Kind:
        """A seekable reader, or what is there instead of a file."""

    def open_ranged(self, path: str) -> tuple[Entry, BinaryIO] | None:
        """A file's entry, and a seekable reader that fetches little more than is read from it.

        The entry's digest or version stands for the content, and the reader raises a conflict
        rather than give any other. ``None`` leaves the path to :meth:`open`.
        """
        return None

    def fetch(self, paths: Collection[str], keep: Keep) -> dict[str, str]:
        """Give ``keep`` each of these that is a file, in as few round trips as can be.

        Returns those, each with its version if no other content can have that, or else "".
        """
        found = {}
        for path in paths:
            if not isinstance(file := self.open(path), Kind):
                with file:
                    keep(path, file)
                found[path] = ""
        return found


class Backend(Readable):
    """A root in some storage."""

    @property
    @abc.abstractmethod
    def retention(self) -> Retention: ...

    def look_ahead(self, outlook: Outlook) -> contextlib.AbstractContextManager[object]:
        """Around preparing a batch, under its claims. What is told within may be as old as it is.

        Where a look takes a round trip, a backend can make those of the outlook all at once.
        """
        return contextlib.nullcontext()

    def modified(self, path: str, displacer: Operation | None = None) -> int | None:
        """When a file was last changed or moved, in microseconds, if the storage tells.

        With an operation from the history, it is about the version which that one found.
        """
        return None

    def indexed(
        self, prefix: str, skip: Skip | None = None
    ) -> Mapping[str, tuple[object, Entry]] | None:
        """The files whose digest is known unread, each with its stamp for :meth:`capture`.

        ``None`` if the backend keeps no index.
        """
        return None

    def save_index(self) -> None:
        """Cache the digests that were learned, where reading a file is dear."""

    @abc.abstractmethod
    def open_backup(self, id: str, operation: Operation) -> BinaryIO | None:
        """A seekable reader for what a replace or delete displaced, pending or in the history."""

    def capture(
        self,
        prefix: str,
        earlier: Mapping[str, object],
        keep: Keep = lambda _, file: file.read(),
        skip: Skip | None = None,
    ) -> dict[str, object]:
        """Give ``keep`` each file below a directory, and return proof of which write each is from.

        One that its ``earlier`` stamp shows to be unchanged need not be given again. As written,
        this and :meth:`changed` need a version that no later write has again.
        """
        stamps: dict[str, object] = {}
        for path, stamp in self._stamps(prefix, skip).items():
            if earlier.get(path) == stamp:
                stamps[path] = stamp
            elif not isinstance(file := self.open(path), Kind):
                with file:
                    keep(path, file)
                    stamps[path] = stamp if file.tell() == stamp.size else None
        return stamps

    def changed(
        self,
        prefix: str,
        stamps: Mapping[str, object],
        ignore: Collection[str],
        skip: Skip | None = None,
    ) -> list[str]:
        """Some of the files that have been written, made or deleted since they were captured."""
        now = self._stamps(prefix, skip)
        return [
            path
            for path in {*now, *stamps}
            if path not in ignore and (path not in now or stamps.get(path) != now[path])
        ]

    @abc.abstractmethod
    def deletions(self, prefix: str, skip: Skip | None = None) -> object:
        """A value that is another once a transaction that deleted a file below it has ended.

        A file that is missing at two looks has no version to show that it was there in between.
        Where a version can recur, the value also changes with any transaction that could do that.
        What ``skip`` picks need not count.
        """

    def endings(self) -> object:
        """A value that is another once any transaction has ended, or ``None`` if there is none."""
        return None

    def _stamps(self, prefix: str, skip: Skip | None) -> dict[str, Entry]:
        files = [path for path, kind in self.scan(prefix, skip).items() if kind is Kind.FILE]
        found = self.inspect(files, digest=False)
        return {path: entry for path, entry in found.items() if entry.kind is Kind.FILE}

    @abc.abstractmethod
    def begin(self, id: str) -> Session:
        """Start a transaction. It is live until its session is closed or its process dies.

        It need not show among the claimants before its first claim.
        """

    @abc.abstractmethod
    def claimants(self, *, besides: str | None = None) -> list[Claimant]:
        """The unfinished transactions, with every claim that was made before this call."""

    def neighbours(
        self, directories: Collection[str] | None, *, claiming: bool = False
    ) -> Sequence[Neighbour]:
        """The stores that enclose this one, and those whose root is one of these directories.

        ``None`` asks for every nested store. Nothing is written, unless the caller is
        ``claiming``: it has just called :meth:`claimants`, and a store that is left out must be
        certain to find this one.
        """
        return ()

    @abc.abstractmethod
    def adopt(self, id: str) -> Session | None:
        """Become the only owner of a dead transaction. ``None`` if it is live or gone."""

    @abc.abstractmethod
    def journal(self, id: str) -> Journal:
        """Read a journal back exactly as it was logged, or raise :class:`JournalError`."""

    @abc.abstractmethod
    def save_artifact(self, id: str, artifact: Callable[[str], bytes]) -> str:
        """Store ``artifact(location)``, private to its owner, and return the location."""

    @abc.abstractmethod
    def load_artifact(self, id: str) -> tuple[str, bytes] | None:
        """The location and content of a transaction's artifact, if it has one."""

    @abc.abstractmethod
    def save_ending(self, id: str, record: bytes) -> None:
        """Durably store how a transaction ended. It is a :class:`Leftover` from then on."""

    @abc.abstractmethod
    def load_ending(self, id: str) -> bytes | None: ...

    @abc.abstractmethod
    def store_ids(self, *, create: bool) -> Sequence[str]:
        """Lasting random names, which tell this store from another one at the same location.

        With ``create``, one is made durably if there is none. Rivals may each make one.
        """

    def overlayfs(self) -> Overlayfs:
        """Raises :class:`UnsupportedError` with the reason, if it is known not to work here."""
        raise UnsupportedError("the store is not a directory of this machine")

    def diagnose(self) -> Sequence[str]:
        """Probe the storage afresh, and say in sentences why it lacks what it lacks."""
        return ()

    def close(self) -> None:
        """Release what the backend holds."""
