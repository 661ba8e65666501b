"""What finished transactions leave in the state directory: history, kept versions, endings."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Collection, Iterator

from saga_overlay.backend import ENTRY_SUFFIX, STATE_DIRECTORY, Archive, Leftover, Retention
from saga_overlay_backends.local import _clock as clock
from saga_overlay_backends.local import _journal as journal_format
from saga_overlay_backends.local import _metadata as metadata
from saga_overlay_backends.local import _sharing as sharing
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local._root import Root
from saga_overlay_backends.local._space import ENDINGS, HISTORY, KEPT, Space, is_id, subdirectory
from saga_overlay_backends.local._system import DIRECTORY, Place, names_in, opened
from saga_overlay_backends.local._tree import Explained, Tree


def store(space: Space, archive: Archive, durable: bool) -> None:
    """Move the backups, and then write the entry. It is all flushed before the journal goes."""
    with (
        subdirectory(space.state, HISTORY, create=True) as history,
        space.folder_in(history, durable=False) as folder,
    ):
        clock.advance(space.state, archive.rank)
        if durable:
            # A backup must not be moved into a folder whose own name could still be lost.
            system.flush_all([space.state, history])
        for operation in archive.operations:
            slot, kept = space.slot(operation.slot), Place(folder, str(operation.slot))
            if slot.stat() is None:
                continue  # An earlier attempt has moved it.
            if operation.before.shared:
                _copy(slot, kept, operation.path, durable)
            else:
                slot.rename(kept)
        temporary = Place(folder, "entry")
        with _new_file(temporary, 0o666) as descriptor:
            if space.shared:
                sharing.share(descriptor, history)
            system.write_all(descriptor, archive.entry)
            if durable:
                system.flush_all([descriptor, folder, *space.directories()])
        temporary.rename(Place(history, f"{archive.name}.json"))
        if durable:
            system.flush_all([history, folder])


def open_archived(state: int, id: str, slot: int) -> int:
    """A descriptor of a file or directory in the history."""
    with (
        subdirectory(state, HISTORY, create=False) as history,
        subdirectory(history, id, create=False) as folder,
    ):
        return Place(folder, str(slot)).open()


@contextlib.contextmanager
def _new_file(place: Place, mode: int) -> Iterator[int]:
    """If it cannot be finished it is deleted, or it would keep a full disk's last blocks."""
    place.unlink()
    descriptor = place.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        yield descriptor
    except BaseException:
        place.unlink()
        raise
    finally:
        os.close(descriptor)


def _copy(slot: Place, kept: Place, path: str, durable: bool) -> None:
    """Its other names can still change the file itself."""
    with (
        open(slot.open(), "rb") as source,
        _new_file(kept, metadata.PRIVATE) as descriptor,
        open(descriptor, "wb", closefd=False) as target,
    ):
        shutil.copyfileobj(source, target)
        target.flush()
        metadata.copy(source.fileno(), target.fileno(), path)
        if durable:
            system.send_all([target.fileno()])


def _own_names(folder: int) -> list[str]:
    """Those of the transactions that this user may clear away. On a read-only disk, all."""
    names = names_in(folder)
    if not (sharing.is_shared(os.fstat(folder)) and sharing.may_use(Place(folder, "."))):
        return names
    closed = {n.partition(".")[0] for n in names if not sharing.may_remove(Place(folder, n))}
    return [name for name in names if name.partition(".")[0] not in closed]


class LocalRetention(Retention):
    def __init__(self, root: Root) -> None:
        self._root = root

    def history(self) -> list[str]:
        """Less the entries whose backups are closed to this user."""
        with self._folder(HISTORY) as history:
            names = [] if history is None else _own_names(history)
        return [name.removesuffix(".json") for name in names if name.endswith(".json")]

    def entry(self, name: str) -> bytes | None:
        with self._folder(HISTORY) as history, contextlib.suppress(FileNotFoundError):
            if history is not None:
                with journal_format.reading(Place(history, f"{name}.json")) as descriptor:
                    return journal_format.read(descriptor)
        return None

    def forget(self, name: str) -> None:
        with self._folder(HISTORY) as history:
            if history is not None:
                Place(history, f"{name}.json").unlink()
                system.flush(history)
                _remove(Place(history, name.partition(".")[0]))

    def latest(self) -> int | None:
        with self._folder(".") as state:
            return None if state is None else max(clock.ranks(state), default=None)

    def erase(self, paths: Collection[str]) -> None:
        with Explained("clean up", STATE_DIRECTORY), Tree(self._root.descriptor()) as tree:
            for place in filter(None, map(tree.find, paths)):
                _erase(place)

    def leftovers(self) -> list[Leftover]:
        found = []
        for where in (KEPT, HISTORY, ENDINGS):
            with self._folder(where) as folder:
                if folder is None:
                    continue
                names = _own_names(folder)
                entered = {name.partition(".")[0] for name in names if name.endswith(".json")}
                for name in names:
                    id = name.removesuffix(".json") if where == ENDINGS else name
                    is_leftover = is_id(id) and (where == ENDINGS or id not in entered)
                    if is_leftover and (status := Place(folder, name).stat()):
                        kept, backups = where == KEPT, where == HISTORY
                        found.append(
                            Leftover(id=id, kept=kept, time=status.st_mtime, backups=backups)
                        )
        return found

    def remove(self, leftover: Leftover) -> None:
        id = leftover.id
        # A transaction that was writing its history when this was listed has finished since.
        if leftover.backups and any(name.startswith(id) for name in self.history()):
            return
        where = KEPT if leftover.kept else HISTORY if leftover.backups else ENDINGS
        with self._folder(where) as folder:
            if folder is not None:
                _remove(Place(folder, f"{id}.json" if where == ENDINGS else id))

    @contextlib.contextmanager
    def _folder(self, name: str) -> Iterator[int | None]:
        with (
            Explained("use", os.path.join(self._root.path, STATE_DIRECTORY, name)),
            contextlib.ExitStack() as stack,
        ):
            folder = state = self._root.state(create=False)
            if state is not None:
                stack.callback(os.close, state)
                try:
                    folder = stack.enter_context(subdirectory(state, name, create=False))
                except FileNotFoundError:
                    folder = None
            yield folder


def _remove(place: Place) -> None:
    """Never through a link. A rival may be removing the same."""
    while (status := place.stat()) is not None:
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(status.st_mode):
                shutil.rmtree(place.name, dir_fd=place.directory)
            else:
                place.unlink()


def _erase(place: Place) -> None:
    """As :func:`_remove`, but many files at once."""
    try:
        place.unlink()
    except (IsADirectoryError, PermissionError):
        with contextlib.suppress(FileNotFoundError), opened(place, DIRECTORY) as directory:
            inside = [Place(directory, name) for name in names_in(directory)]
            system.each(Place.unlink, [file for file in inside if file.name.endswith(ENTRY_SUFFIX)])
            for other in inside:
                if not other.name.endswith(ENTRY_SUFFIX):
                    _erase(other)
            os.rmdir(place.name, dir_fd=place.directory)
