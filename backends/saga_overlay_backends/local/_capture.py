"""Copies a directory for a snapshot, and tells afterwards whether any of it was rewritten."""

import os
import stat
import time
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from saga_overlay.backend import InvalidInputError, Keep, Kind, Skip, link_behind
from saga_overlay_backends.local import _entries as entries
from saga_overlay_backends.local import _marks as marks
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local._system import Place
from saga_overlay_backends.local._tree import Explained, Tree
from saga_overlay_backends.local._version import signature


class _Stamp(NamedTuple):
    version: str
    #: It was read within a tick of its last change, so a later file may have the same version.
    racy: bool


class Capture:
    def __init__(self, tree: Tree, prefix: str, skip: Skip | None, *, cached: bool) -> None:
        """``cached`` says that ``stat`` may answer from a client's cache."""
        self._tree = tree
        self._prefix = prefix
        self._cached = cached
        try:
            self._listing = tree.scan(prefix, skip)
        except InvalidInputError as error:
            if link_behind(error) is None:
                raise
            self._listing = {}  # A link has taken its place, which the journals may yet undo.

    def copy(self, earlier: Mapping[str, object], keep: Keep) -> dict[str, object]:
        stamps, now = dict[str, object](), time.time_ns()
        for path, place, status in self._files():
            if earlier.get(path) == _Stamp(_version(status), racy=False):
                stamps[path] = earlier[path]
                continue
            with Explained("read", path):
                try:
                    descriptor = place.open()
                except FileNotFoundError:
                    continue
                with open(descriptor, "rb") as file:
                    keep(path, file)
                    whole = file.tell() == status.st_size
            stamp = _Stamp(_version(status), entries.is_racy(status.st_ctime_ns, now))
            stamps[path] = stamp if whole else None
        return stamps

    def changed(self, stamps: Mapping[str, object], ignore: Collection[str]) -> list[str]:
        now = {path: _version(status) for path, _, status in self._files()}
        then = {path: s.version if isinstance(s, _Stamp) else "" for path, s in stamps.items()}
        return [
            path for path in {*now, *then} if path not in ignore and now.get(path) != then.get(path)
        ]

    def deletions(self, left: marks.Marks) -> object:
        """The change times of the directories, or of the nearest one above if there are none.

        Until the clock has moved on from the latest change, the marks count too.
        """
        inner = [path for path, kind in self._listing.items() if kind is Kind.DIRECTORY]
        found = [
            os.fstat(self._tree.nearest(f"{path}/_")) for path in sorted([self._prefix, *inner])
        ]
        stamps = [(status.st_ino, status.st_ctime_ns) for status in found]
        if not left.names:
            return stamps
        latest = max(s.st_ctime_ns for s in [*found, *(status for *_, status in self._files())])
        return stamps, latest, left.names if latest >= left.time else None

    def _files(self) -> Iterator[tuple[str, Place, os.stat_result]]:
        for path, kind in self._listing.items():
            if kind is Kind.FILE:
                with Explained("read", path):
                    if (place := self._tree.find(path)) is None:
                        continue
                    if self._cached:
                        system.refresh(place)
                    status = place.stat()
                if status is not None and stat.S_ISREG(status.st_mode):
                    yield path, place, status


def _version(status: os.stat_result) -> str:
    return f"{signature(status)}{status.st_ctime_ns}"
