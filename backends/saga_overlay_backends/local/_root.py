"""The root directory, held by descriptor, and the state directory in it."""

import contextlib
import os
import threading
import weakref
from pathlib import Path

from saga_overlay.backend import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    NotFoundError,
    StorageError,
    local_location,
)
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local._state import open_state
from saga_overlay_backends.local._system import DIRECTORY, Place
from saga_overlay_backends.local._tree import failure, identity
from saga_overlay_backends.local._volume import volume_of

_roots: "weakref.WeakSet[Root]" = weakref.WeakSet()


def _new_locks() -> None:
    # A forked child lacks the thread that was holding one.
    for root in _roots:
        root._lock = threading.Lock()


os.register_at_fork(after_in_child=_new_locks)


class Root:
    def __init__(self, path: str, *, create: bool, durable: bool) -> None:
        self.path = os.path.realpath(os.path.expanduser(path))
        self._durable = durable
        self._lock = threading.Lock()
        _roots.add(self)
        try:
            if create and not os.path.lexists(self.path):
                self._create()
            self._descriptor = os.open(self.path, DIRECTORY)
        except FileNotFoundError:
            raise NotFoundError(f"the store {path!r} does not exist; check the path") from None
        except NotADirectoryError:
            if os.path.isdir(self.path):  # It has become a link since it was resolved.
                raise self._changed() from None
            raise InvalidInputError(
                f"the target {path!r} is not a directory; name the directory that holds the files"
            ) from None
        self._identity = identity(os.fstat(self._descriptor))
        self.mount = system.mount_of(self._descriptor)
        self.volume = volume_of(self._descriptor)
        #: Two changes of a file can get one timestamp. Until a probe has run, that is assumed.
        self.coarse = True

    @property
    def location(self) -> str:
        """Where the root is now."""
        with contextlib.suppress(OSError):
            if not self.has_moved():
                return local_location(self.path)
        with self._lock:
            return local_location(system.path_of(self._descriptor) or self.path)

    def check(self) -> None:
        """Refuse to go on in a directory that the root's path no longer leads to."""
        try:
            moved = self.has_moved()
        except OSError as error:
            raise failure("open", self.path, error) from error
        if moved:
            raise self._changed()

    def has_moved(self) -> bool:
        try:
            return identity(os.stat(self.path)) != self._identity
        except (FileNotFoundError, NotADirectoryError):
            return True

    def descriptor(self) -> int:
        """One for the caller to close, so that closing the store cannot pull it away."""
        with self._lock:
            if self.volume.remote:  # Only an open has the client ask the server again.
                return Place(self._own(), ".").open(DIRECTORY)
            return os.dup(self._own())

    def state(self, *, create: bool) -> int | None:
        """Open the state directory by name each time, since ``git clean`` may have removed it."""
        with self._lock:
            return open_state(self._own(), self.path, create=create, durable=self._durable)

    def close(self) -> None:
        system.reaper.wait()
        with self._lock:
            descriptor, self._descriptor = self._descriptor, -1
        if descriptor != -1:
            os.close(descriptor)

    def _changed(self) -> ConflictError:
        return ConflictError(ConflictReason.ROOT_CHANGED, [self.path])

    def _own(self) -> int:
        if self._descriptor == -1:
            raise StorageError(f"the store {self.path!r} is closed; open it again")
        return self._descriptor

    def _create(self) -> None:
        missing = [path for path in Path(self.path, "x").parents if not path.exists()]
        os.makedirs(self.path, exist_ok=True)
        for path in missing if self._durable else ():
            descriptor = os.open(path.parent, os.O_RDONLY)
            try:
                system.flush(descriptor)
            finally:
                os.close(descriptor)
