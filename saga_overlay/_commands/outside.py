"""Tells which files of a directory tree others have changed since an instant, without a snapshot.

A change time shows that for a file that is there. One that was deleted looks like one that never
existed, unless its directory is unchanged too, or was listed in time. So a thread lists directories
for as long as the command runs, and nobody waits for it to finish.
"""

from __future__ import annotations

import collections
import contextlib
import os
import stat
import threading
from collections.abc import Iterator

from saga_overlay._model import limits
from saga_overlay._model.paths import STATE_DIRECTORY, join

#: After so many names it rests for so many seconds, so that a short command pays for no more.
_AT_ONCE, _PAUSE = 2000, 0.1


class Outside:
    def __init__(self, root: str, instant: int) -> None:
        """Every later change gets a time of at least ``instant``, and no earlier one has."""
        self._root = root
        self._instant = instant
        #: The inode of each name in a directory, as of the instant.
        self._listings: dict[str, dict[str, int]] = {}
        self._over = threading.Event()

    @contextlib.contextmanager
    def listing(self) -> Iterator[None]:
        thread = threading.Thread(target=self._list, name="saga-overlay-list", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._over.set()
            thread.join()

    def may_have_changed(self, path: str) -> bool:
        """In doubt it has. Blocks."""
        here, status = "", os.lstat(self._root)
        for name in path.split("/"):
            parent, is_same_parent = here, status.st_ctime_ns < self._instant
            now = self._status(here := join(parent, name))
            is_directory = now is not None and stat.S_ISDIR(now.st_mode)
            if now is not None and now.st_ctime_ns >= self._instant and not is_directory:
                return True
            # A rename changes the time of what is renamed, but not of what is in that.
            if not is_same_parent and (now is None or now.st_ctime_ns >= self._instant):
                if parent not in self._listings:
                    return True
                if (then := self._listings[parent].get(name)) is None:
                    return self._status(path) is not None
                if now is None or now.st_ino != then:
                    return True
            if now is None or not is_directory:
                break
            status = now
        return False

    def has_other_names(self, directory: str) -> bool:
        """Whether anything may have come to a directory, or left it. Blocks."""
        return (now := self._status(directory)) is None or now.st_ctime_ns >= self._instant

    def _status(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(os.path.join(self._root, path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _list(self) -> None:
        queue, count = collections.deque([""]), 0
        while queue:
            names, directory = {}, queue.popleft()
            local = os.path.join(self._root, directory)
            with contextlib.suppress(OSError), os.scandir(local) as scan:
                for entry in scan:
                    if (count := count + 1) == _AT_ONCE:
                        self._over.wait(_PAUSE)
                    if self._over.is_set() or count > limits.FILES:
                        return
                    names[entry.name] = entry.inode()
                    if entry.is_dir(follow_symlinks=False) and entry.name != STATE_DIRECTORY:
                        queue.append(join(directory, entry.name))
                if os.lstat(local).st_ctime_ns < self._instant:
                    self._listings[directory] = names
