"""The state directory itself, and the files in it that belong to no pending transaction."""

import contextlib
import errno
import os
import secrets
import stat
from typing import Final

from saga_overlay.backend import STATE_DIRECTORY, InvalidInputError, StorageError, command_line
from saga_overlay_backends.local import _sharing as sharing
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local._access import ALL, SEARCH, Access, grant
from saga_overlay_backends.local._clock import CLOCK
from saga_overlay_backends.local._journal import TEMPORARY
from saga_overlay_backends.local._space import ENTRIES, FOLDERS, is_id, subdirectory
from saga_overlay_backends.local._system import DIRECTORY, Place, names_in, opened

_IGNORE: Final = f"{STATE_DIRECTORY}/.gitignore"
_STORE_ID: Final = "badge-"
#: How the names of files that hold nothing of a user's begin.
_PUBLIC: Final = (".gitignore", _STORE_ID, "mark-", CLOCK, TEMPORARY)


def open_state(root: int, path: str, *, create: bool, durable: bool) -> int | None:
    """A descriptor of the state directory of the root at ``path``, if it has one."""
    place = Place(root, STATE_DIRECTORY)
    try:
        if create:
            if not _is_initialised(root):
                _initialise(place, path, durable)
            _follow_root(place)
        return place.open(DIRECTORY)
    except OSError as error:
        if error.errno == errno.ENOENT and not create:
            return None
        if error.errno not in (errno.ENOTDIR, errno.ELOOP):
            raise
    raise InvalidInputError(
        f"{STATE_DIRECTORY!r} in {path!r} is not a real directory; move it away"
    )


def save(state: int, folder: str, name: str, data: bytes, mode: int, *, durable: bool) -> None:
    """Write ``<folder>/<name>.json``, whole or not at all."""
    with subdirectory(state, folder, create=True, durable=durable) as directory:
        temporary = Place(directory, f"{name}.new")
        try:
            temporary.unlink()
            with open(temporary.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                if sharing.is_shared(os.fstat(state)):
                    sharing.share(file.fileno(), directory)
                file.write(data)
                file.flush()
                system.flush(file.fileno())
            temporary.rename(Place(directory, f"{name}.json"))
        finally:
            temporary.unlink()
        system.flush(directory)


def store_ids(state: int, *, create: bool, durable: bool) -> list[str]:
    found = [
        name.removeprefix(_STORE_ID) for name in os.listdir(state) if name.startswith(_STORE_ID)
    ]
    if create and not found:
        found = [secrets.token_hex(12)]
        os.close(Place(state, _STORE_ID + found[0]).open(os.O_WRONLY | os.O_CREAT))
        if durable:
            system.flush(state)
    return found


def _is_initialised(root: int) -> bool:
    try:
        return Place(root, _IGNORE).stat() is not None
    except PermissionError:
        return False


def _initialise(place: Place, path: str, durable: bool) -> None:
    """The .gitignore comes last, and so marks a directory that is flushed."""
    root = Access.of(place.directory)

    def give(state: int) -> None:
        with contextlib.suppress(PermissionError):  # The file system has no modes.
            if not (grant(state, sharing.for_state(root)) or _serves(Access.of(state), root)):
                os.rmdir(place.name, dir_fd=place.directory)
                raise StorageError(
                    f"without ACLs, this user cannot make a {STATE_DIRECTORY!r} that all who may "
                    f"write to {path!r} can use; run `{_repair(path)}` once as root"
                )

    sharing.make_directory(place, give)
    status = place.stat()
    closed = status and stat.S_ISDIR(status.st_mode) and not sharing.may_use(place)
    if status and closed and sharing.may_use(Place(place.directory, ".")):
        raise StorageError(
            f"user {status.st_uid} has made {STATE_DIRECTORY!r} in {path!r}, and this user may "
            f"not use it; run `{_repair(path)}` once as that user or as root"
        )
    with opened(place, DIRECTORY) as state:
        if durable:
            system.flush(place.directory)
        temporary = Place(state, f".gitignore.{os.geteuid()}")
        with opened(temporary, os.O_WRONLY | os.O_CREAT) as ignore:
            if sharing.is_shared(os.fstat(state)):
                os.fchmod(ignore, 0o644)
            system.write_all(ignore, b"*\n")
            if durable:
                system.flush(ignore)
        try:
            temporary.rename(Place(state, ".gitignore"))
        except (FileNotFoundError, PermissionError):  # Another process was quicker.
            temporary.unlink()


def _repair(path: str) -> str:
    return command_line("doctor", [path])


def _serves(state: Access, root: Access) -> bool:
    return state.gives(ALL, to_all_who_have=sharing.CHANGE, at=root)


def _follow_root(place: Place) -> None:
    """Mend a state directory that is not for those who may write to the root now.

    The root's permissions may have changed, or an earlier release may have gone by the umask.
    """
    outer, inner, user = os.fstat(place.directory), place.stat(), os.geteuid()
    if inner is None or user not in (0, inner.st_uid):
        return
    if outer.st_uid == inner.st_uid == user and not (
        outer.st_mode & 0o022 or inner.st_mode & 0o011
    ):
        return  # Nobody else may write to the one, or enter the other.
    with opened(place, DIRECTORY) as state, contextlib.suppress(PermissionError, FileNotFoundError):
        root, old = Access.of(place.directory), Access.of(state)
        wanted, names = sharing.for_state(root), names_in(state)
        for name in names:
            if name.startswith(TEMPORARY) and name.endswith(".journal"):
                Place(state, name).unlink()
        widens = not _serves(old, root)
        # The slots of a pending transaction, for one, have nothing else to protect them.
        if widens and not all(name in FOLDERS or name.startswith(_PUBLIC) for name in names):
            return
        folders = [Place(state, name) for name in FOLDERS if name in names]
        for folder in folders:
            with opened(folder, DIRECTORY) as directory:
                if widens or not Access.of(directory).gives(ALL, to_all_who_have=SEARCH, at=old):
                    if folder.name == ENTRIES:
                        _mend_entries(directory, wanted)
                    else:
                        _mend_folder(directory, old, wanted)
        if widens or not wanted.gives(ALL, to_all_who_have=SEARCH, at=old):
            grant(state, wanted)


def _mend_folder(folder: int, old: Access, wanted: Access) -> None:
    """Let in all who are ``wanted``, but show no copy to anyone who could not see it before."""
    places = [Place(folder, name) for name in names_in(folder)]
    found = [(place, status) for place in places if (status := place.stat())]
    for place, status in found:
        if stat.S_ISDIR(status.st_mode):
            with opened(place, DIRECTORY) as copies:
                grant(copies, sharing.for_copies(wanted, [old, Access.of(copies)]))
    grant(folder, sharing.for_folder(wanted))
    for place, status in found:
        if stat.S_ISREG(status.st_mode):
            with opened(place) as record:
                # Any file may have been moved here. A record begins with its own id.
                id = place.name.partition(".")[0]
                if is_id(id) and id.encode() in os.read(record, 1 << 14):
                    sharing.share(record, folder)


def _mend_entries(folder: int, wanted: Access) -> None:
    """Only the directories, so the content of a draft stays as closed as it was."""
    grant(folder, sharing.for_folder(wanted))
    for place in [Place(folder, name) for name in names_in(folder)]:
        if (status := place.stat()) and stat.S_ISDIR(status.st_mode):
            with opened(place, DIRECTORY) as inner:
                _mend_entries(inner, wanted)
