"""Reads a source from a directory. Of a store's files it gives one committed version."""

import contextlib
import os
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Final, NoReturn, final

from saga_overlay._changes.content import CHUNK, chunks
from saga_overlay._history.snapshot import Copies, committed
from saga_overlay._model.errors import ConflictError, IntegrityError, NotFoundError
from saga_overlay._model.paths import STATE_DIRECTORY
from saga_overlay._overlay.download import Download, Mirrors
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._overlay.folder import Folder
from saga_overlay._overlay.source import Overlay, read_overlay
from saga_overlay._overlay.spool import Spool
from saga_overlay._overlay.tree import changed
from saga_overlay._runtime.interrupts import io, look
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Backend, Entry, Kind

#: Seconds for which it waits for a still moment in a store.
_PATIENCE: Final = 60.0


async def read_directory(
    backend: Backend,
    new_spool: Callable[[], Spool],
    excludes: Excludes,
    monitor: Monitor,
    own: str | None,
    mirrors: Mirrors,
    *,
    is_store: bool,
) -> Overlay:
    """``own`` is the transaction that it is read for, which may see what it has published."""

    def read() -> Overlay:
        if (root := backend.local_root) is not None:
            return read_overlay(Folder(root, excludes, monitor), excludes, monitor)
        return read_overlay(
            Download(backend, new_spool(), excludes, monitor, mirrors).once(), excludes, monitor
        )

    def read_if_plain() -> Overlay | None:
        if is_store or _is_in_a_store(backend, ()):
            return None
        try:
            overlay = read()
        except IntegrityError:
            if _is_in_a_store(backend, None):
                return None
            raise
        # A store may be nested in it, or have been made while it was read.
        return None if _is_in_a_store(backend, overlay.tree.directories) else overlay

    async def fill(copies: Copies, timeout: float) -> None:
        await committed(
            backend, "", copies, timeout, skip=excludes.skip, stop=monitor.stop, own=own
        )

    if overlay := await look(read_if_plain, on_interrupt=monitor.stop, at=backend.location):
        return overlay
    if backend.local_root is not None:
        with contextlib.suppress(ConflictError, IntegrityError):
            await fill(in_place := _InPlace(read), 0)
            return in_place.overlay
    download = Download(backend, await io(new_spool), excludes, monitor, mirrors)
    await fill(download, _PATIENCE)
    return await io(
        lambda: read_overlay(download.finish(), excludes, monitor), on_interrupt=monitor.stop
    )


async def committed_copy(
    directory: Backend,
    name: str,
    new_file: Callable[[], BinaryIO],
    monitor: Monitor,
    own: str | None,
) -> BinaryIO | None:
    """The committed version of one file, or ``None`` if no store holds it."""
    if not await look(lambda: _is_in_a_store(directory, ()), at=directory.location):
        return None
    one = _OneFile(directory, name, copy := await io(new_file), monitor)
    await committed(directory, "", one, _PATIENCE, skip=one.skip, stop=monitor.stop, own=own)
    if not one.exists:
        raise NotFoundError(f"the source {name!r} does not exist, or is not committed yet")
    return copy


def _is_in_a_store(backend: Backend, directories: Collection[str] | None) -> bool:
    if backend.neighbours(directories):
        return True
    state = backend.inspect([STATE_DIRECTORY], digest=False)[STATE_DIRECTORY]
    return state.kind is Kind.DIRECTORY and not _is_a_strangers(backend.local_root)


def _is_a_strangers(root: Path | None) -> bool:
    """In a place like /tmp anyone can leave a journal, whose backups would stand in for files."""
    if root is None or not (parent := root.stat()).st_mode & stat.S_ISVTX:
        return False
    return (root / STATE_DIRECTORY).lstat().st_uid not in (0, os.geteuid(), parent.st_uid)


@final
class _InPlace:
    """A folder that no transaction is changing needs no copy. Any other is given up."""

    overlay: Overlay

    def __init__(self, read: Callable[[], Overlay]) -> None:
        self._read = read

    def capture(self) -> Collection[str]:
        self.overlay = self._read()
        return set(self.overlay.tree.files)

    def changed(self, ignore: Collection[str]) -> Sequence[str]:
        self.overlay.reader.check_unchanged()
        return ()

    def read(self, path: str) -> NoReturn:
        raise changed(path)

    def restore(self, path: str, was: Entry, content: Iterator[bytes]) -> NoReturn:
        raise changed(path)


@final
class _OneFile:
    def __init__(self, directory: Backend, name: str, copy: BinaryIO, monitor: Monitor) -> None:
        self._directory = directory
        self._name = name
        self._copy = copy
        self._monitor = monitor
        self._stamps: dict[str, object] = {}
        self.exists = False

    def skip(self, path: str, kind: Kind) -> bool:
        fold = self._directory.fold or str
        return fold(path) != fold(self._name)

    def capture(self) -> Collection[str]:
        def keep(path: str, file: BinaryIO) -> None:
            self.restore(path, Entry(kind=Kind.FILE), chunks(file))

        self.exists = False
        self._stamps = self._directory.capture("", {}, keep, self.skip)
        return self._stamps.keys()

    def changed(self, ignore: Collection[str]) -> Sequence[str]:
        return self._directory.changed("", self._stamps, ignore, self.skip)

    def read(self, path: str) -> Iterator[bytes]:
        """At offsets of its own, since :meth:`restore` may write what it gives."""
        size = os.fstat(descriptor := self._copy.fileno()).st_size
        return (os.pread(descriptor, CHUNK, offset) for offset in range(0, size, CHUNK))

    def restore(self, path: str, was: Entry, content: Iterator[bytes]) -> None:
        self._copy.seek(0)
        self._copy.writelines(self._monitor.watch(content))
        self._copy.truncate()
        self._copy.seek(0)
        self.exists = was.kind is Kind.FILE
