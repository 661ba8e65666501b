"""Makes a read-only copy of an overlay beside its destination, then renames it. All blocks."""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import final

from saga_overlay._model.errors import IntegrityError, InvalidInputError, StorageError
from saga_overlay._model.results import Phase
from saga_overlay._overlay.audience import EVERYONE, Audience
from saga_overlay._overlay.folder import Folder
from saga_overlay._overlay.links import apply_policy
from saga_overlay._overlay.source import Overlay, read_overlay
from saga_overlay._runtime.monitor import Monitor


@final
class Freezer:
    """Call :meth:`build` and :meth:`reveal`, and after any failure :meth:`discard`."""

    def __init__(self, destination: Path) -> None:
        self._destination = Path(os.path.realpath(destination))
        if os.path.lexists(destination) or os.path.lexists(self._destination):
            raise self._taken()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._made: list[Path] = []
        self._revealed = False
        self._audience = EVERYONE

    @property
    def _temporary(self) -> Path:
        """In a private directory, so that nobody opens a file before it has its mode."""
        assert self._scratch is not None
        return Path(self._scratch.name, "copy")

    def build(self, overlay: Overlay, monitor: Monitor) -> None:
        if overlay.takes_in(self._destination):
            raise InvalidInputError(
                f"the destination {str(self._destination)!r} is inside the source; "
                "exclude it, or choose another"
            )
        files = [file for file in overlay.files if file.link is None]
        directories = ["", *overlay.tree.directories]
        with self._explained():
            for parent in reversed(self._destination.parents):
                if not parent.exists():
                    with contextlib.suppress(FileExistsError):
                        parent.mkdir()
                        self._made.append(parent)
            self._scratch = tempfile.TemporaryDirectory(
                ".partial", ".freeze-", self._destination.parent, ignore_cleanup_errors=True
            )
            temporary = self._temporary
            for directory in monitor.watch(directories):
                (temporary / directory).mkdir()
            for file in monitor.each(Phase.STAGING, files, len(files)):
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                mode = 0o555 if file.executable else 0o444
                with open(os.open(temporary / file.path, flags, mode), "wb") as writer:
                    writer.writelines(monitor.watch(overlay.content(file)))
                    writer.flush()
                    _narrow(temporary / file.path, overlay.readers_of(file))
                    os.fsync(writer.fileno())
            # Last, so that nothing is written through one, however this disk folds its names.
            for path, target in monitor.watch(overlay.tree.links.items()):
                os.symlink(target.encode(), temporary / path)
            copy = read_overlay(Folder(temporary, None, monitor), overlay.excludes, monitor)
            if apply_policy(copy, "keep", monitor).digest != overlay.digest:
                raise IntegrityError(
                    f"the copy for {str(self._destination)!r} does not read back as it was "
                    "written; choose another file system"
                )
            for directory in monitor.watch(directories[:0:-1]):
                _make_read_only(temporary / directory, overlay.audience(directory))
            self._audience = overlay.audience("")
            _narrow(temporary, self._audience, 0o755)
            _flush(temporary)

    def reveal(self) -> None:
        with self._explained():
            # A rename can replace nothing but an empty directory that appears after this look.
            if os.path.lexists(self._destination):
                raise self._taken()
            try:
                os.rename(self._temporary, self._destination)
            except OSError as error:
                if error.errno in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                    raise self._taken() from None
                raise
            self._revealed = True
            # Not sooner: only a writable directory can move.
            _make_read_only(self._destination, self._audience)
            assert self._scratch is not None
            self._scratch.cleanup()
            for path in (self._destination, *self._made):
                _flush(path.parent)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            if self._revealed:
                self._destination.chmod(0o700)
                self._temporary.parent.mkdir(0o700, exist_ok=True)
                os.rename(self._destination, self._temporary)
        if self._scratch is not None:
            # Otherwise Python before 3.11.8 would change the mode of what a link points to.
            for directory, _, _ in os.walk(self._scratch.name):
                with contextlib.suppress(OSError):
                    os.chmod(directory, 0o700)
            self._scratch.cleanup()
        with contextlib.suppress(OSError):
            for parent in reversed(self._made):
                parent.rmdir()

    def _taken(self) -> InvalidInputError:
        return InvalidInputError(
            f"the destination {str(self._destination)!r} exists, and is never overwritten; "
            "choose another"
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot write {str(self._destination)!r}: {error.strerror}; check it and try again"
            ) from error


def _narrow(path: Path, audience: Audience, most: int = 0o555) -> None:
    status = path.stat()
    if (mode := status.st_mode & most & audience.limit(status)) != stat.S_IMODE(status.st_mode):
        path.chmod(mode)


def _make_read_only(directory: Path, audience: Audience) -> None:
    _narrow(directory, audience)
    _flush(directory)


def _flush(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not every file system can.
            raise
    finally:
        os.close(descriptor)
