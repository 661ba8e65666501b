"""One transaction's names in the state directory: journal, seal, slots and artifact."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import Final

from msgspec import Struct

from saga_overlay.backend import PRIVATE, STATE_DIRECTORY
from saga_overlay_backends.local import _sharing as sharing
from saga_overlay_backends.local._access import Access, grant
from saga_overlay_backends.local._metadata import log
from saga_overlay_backends.local._moves import move_whole
from saga_overlay_backends.local._system import (
    DIRECTORY,
    UNSUPPORTED,
    Owned,
    Place,
    each,
    flush,
    names_in,
    opened,
)

ARTIFACTS: Final = "recovery"
ENDINGS: Final = "endings"
HISTORY: Final = "history"
KEPT: Final = "kept"
ENTRIES: Final = PRIVATE.rpartition("/")[2]
FOLDERS: Final = (ARTIFACTS, ENDINGS, ENTRIES, HISTORY, KEPT)

#: Further slots go into a directory of their own, so that the state directory stays quick to list.
SLOTS_BESIDE_JOURNAL: Final = 16
#: Added to the number of a slot to move it there. The engine's own numbers do not get that far.
_SHELTERED: Final = 500_000_000
#: What lies beside a slot. The last is the probe of spellings.
_BESIDE: Final = r"\.held|\.spare|\.draft|\.offset|a[^.]+"
_NAME: Final = re.compile(
    r"([0-9a-f]{24})\.(journal|slots|sealed-\d{1,18}-\d{1,18}|\d+(?:" + _BESIDE + ")?)"
)


def is_id(name: str) -> bool:
    return re.fullmatch("[0-9a-f]{24}", name) is not None


def transactions(names: Iterable[str]) -> dict[str, list[str]]:
    """The endings of each transaction's names in the state directory, by its id."""
    found: dict[str, list[str]] = {}
    for name in names:
        if match := _NAME.fullmatch(name):
            found.setdefault(match[1], []).append(match[2])
    return found


class Seal(Struct, frozen=True, order=True):
    """A note outside the journal of how much of it is flushed, and may have been acted on."""

    length: int = 0
    #: Where the last claim in that part ends.
    claims: int = 0

    @classmethod
    def among(cls, endings: Iterable[str]) -> Seal:
        matches = (re.fullmatch(r"sealed-(\d+)-(\d+)", ending) for ending in endings)
        return max((cls(int(match[1]), int(match[2])) for match in matches if match), default=cls())

    @property
    def ending(self) -> str:
        return f"sealed-{self.length}-{self.claims}"


def slot_name(id: str, slot: int) -> tuple[str | None, str]:
    """The directory that a slot is in, if it is not the state directory, and its name there."""
    return (None, f"{id}.{slot}") if slot < SLOTS_BESIDE_JOURNAL else (f"{id}.slots", str(slot))


def slot_path(id: str, slot: int) -> str:
    return "/".join(filter(None, [STATE_DIRECTORY, *slot_name(id, slot)]))


def held(slot: Place) -> Place:
    """A second link to the old file, for file systems that cannot exchange."""
    return Place(slot.directory, slot.name + ".held")


def subdirectory(parent: int, name: str, *, create: bool, durable: bool = False) -> Owned:
    """With ``create``, one for all who may enter its parent."""
    if create:
        _make(Place(parent, name), lambda directory: sharing.share(directory, parent))
        if durable:
            flush(parent)
    return opened(Place(parent, name), DIRECTORY)


def _make(place: Place, give: Callable[[int], object]) -> None:
    if sharing.is_shared(os.fstat(place.directory)):
        sharing.make_directory(place, give)
    else:
        with contextlib.suppress(FileExistsError):
            os.mkdir(place.name, 0o700, dir_fd=place.directory)


class Space:
    """Owns a descriptor of the state directory."""

    def __init__(self, state: int, id: str, durable: bool, *, predictable: bool) -> None:
        self.state = state
        self.id = id
        self.journal = Place(state, f"{id}.journal")
        self.sealed = Seal()
        self.status = os.fstat(state)
        #: Whether other users may get into the state directory.
        self.shared = sharing.is_shared(self.status)
        self._durable = durable
        #: The endings of its slots, if they are known without a listing.
        self._known: set[str] | None = set() if predictable else None
        self._many = Place(state, f"{id}.slots")
        self._many_descriptor: int | None = None
        #: The directories that :meth:`guard` has seen, by path or, for a new one, by slot.
        self.guarded: set[str | int] = set()
        self._gates: set[Access] = set()
        self._sheltered: set[int] = set()

    @functools.cached_property
    def _access(self) -> Access:
        return Access.of(self.state)

    def guard(self, gate: Access) -> None:
        """Keep the directory of slots from those who may not look into this one."""
        if gate not in self._gates and not sharing.lets_in(gate, self._access):
            slots = self._open_many(create=True)
            assert slots is not None
            gates = {gate, *self._gates}
            if not self._gates and not sharing.lets_in(earlier := Access.of(slots), self._access):
                gates.add(earlier)  # From before it was detached.
            grant(slots, sharing.for_copies(self._access, gates))
            self._gates = gates

    def shelter(self, number: int, *, always: bool = False) -> int:
        """Move a slot into the directory of slots if it needs that, and return its number."""
        # In a sticky directory, a displaced file of another's could not be deleted.
        needed = always or self._gates or self._access.mode & stat.S_ISVTX
        if number >= SLOTS_BESIDE_JOURNAL or not needed:
            return number
        with contextlib.suppress(FileNotFoundError):
            self.slot(number).rename(self.slot(number + _SHELTERED, create=True))
        self._sheltered.add(number)
        return number + _SHELTERED

    @contextlib.contextmanager
    def folder_in(self, parent: int, *, durable: bool) -> Iterator[int]:
        """Its directory in the history or among the kept versions, as closed as its slots are."""

        def give(directory: int) -> None:
            if (slots := self._open_many(create=False)) is None:
                self._share_copies(directory)
            else:
                sharing.try_to_grant(directory, Access.of(slots))

        _make(place := Place(parent, self.id), give)
        if durable:
            flush(parent)
        with opened(place, DIRECTORY) as directory:
            yield directory

    def slot(self, number: int, *, create: bool = False) -> Place:
        """With ``create``, also make the directory that the slot belongs in."""
        if number in self._sheltered:
            number += _SHELTERED
        if number < SLOTS_BESIDE_JOURNAL:
            if create and self._known is not None:
                self._known.add(str(number))
            return Place(self.state, f"{self.id}.{number}")
        if (directory := self._many_descriptor or self._open_many(create=create)) is None:
            return Place(self.state, f"{self.id}.{number}")
        return Place(directory, str(number))

    def beside(self, number: int, suffix: str, *, create: bool = False) -> Place:
        """A file that belongs to a slot, and is deleted with it."""
        slot = self.slot(number, create=create)
        if create and self._known is not None:
            self._known.add(f"{number}{suffix}")
        return Place(slot.directory, slot.name + suffix)

    def directories(self) -> list[int]:
        return [self.state, *([] if self._many_descriptor is None else [self._many_descriptor])]

    def seal(self, seal: Seal) -> None:
        new, known, self._known = self._named(seal.ending), self._known, None
        try:
            # A second name for the journal, because a new inode costs several times as much.
            if self.sealed.length:
                self._named(self.sealed.ending).rename(new)
            else:
                self.journal.link(new)
            self._known = known
        except OSError as error:
            if error.errno not in {*UNSUPPORTED, errno.EPERM, errno.ENOENT}:
                raise
            os.close(new.open(os.O_WRONLY | os.O_CREAT))
        self.sealed = seal

    def endings(self) -> list[str]:
        if self._known is not None:
            return [*self._known, *[self.sealed.ending] * bool(self.sealed.length)]
        start = f"{self.id}."
        return [name[len(start) :] for name in names_in(self.state) if name.startswith(start)]

    def unseal(self, endings: Iterable[str]) -> None:
        for ending in endings:
            if ending.startswith("sealed-"):
                self._named(ending).unlink()

    def keep(self, place: Place, name: str) -> str:
        """Move something to where no cleanup deletes it. Return its path from the root."""
        with (
            subdirectory(self.state, KEPT, create=True, durable=self._durable) as kept,
            self.folder_in(kept, durable=self._durable) as directory,
        ):
            names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
            free = next(name for name in names if Place(directory, name).stat() is None)
            (move_whole if self._durable else Place.rename)(place, Place(directory, free))
        return f"{STATE_DIRECTORY}/{KEPT}/{self.id}/{free}"

    def keep_all(self) -> str:
        # The seal goes last, so that until then the damage stays visible.
        for ending in sorted(
            self.endings(), key=lambda e: (e.startswith("sealed"), e == "journal")
        ):
            self.keep(self._named(ending), ending)
        return f"{STATE_DIRECTORY}/{KEPT}/{self.id}"

    def delete_slots(self, endings: Iterable[str], *, are_held: bool) -> None:
        """To free a file's blocks takes long, and is not done yet if it is held open."""
        endings = list(endings)
        slots = [self._named(ending) for ending in endings if ending[:1].isdigit()]
        each(self._delete, slots, overlap=not are_held)
        if "slots" in endings and (directory := self._open_many(create=False)) is not None:
            # In the order they were made in, which is their order on the disk.
            names = sorted(names_in(directory), key=lambda n: int(n) if n.isdecimal() else 0)
            each(lambda name: self._delete(Place(directory, name)), names, overlap=not are_held)
            os.rmdir(self._many.name, dir_fd=self.state)

    def delete_artifact(self) -> None:
        with (
            contextlib.suppress(FileNotFoundError),
            subdirectory(self.state, ARTIFACTS, create=False) as directory,
        ):
            for name in (f"{self.id}.json", f"{self.id}.new"):
                Place(directory, name).unlink()

    def close(self) -> None:
        for descriptor in self.directories():
            os.close(descriptor)

    def _open_many(self, *, create: bool) -> int | None:
        if self._many_descriptor is None:
            if create:
                self._known = None
                _make(self._many, self._share_copies)
            try:
                self._many_descriptor = self._many.open(DIRECTORY)
            except FileNotFoundError:
                pass
            except PermissionError as closed:
                try:  # Another user may have died between making it and sharing it.
                    os.rmdir(self._many.name, dir_fd=self.state)
                except OSError:
                    raise closed from None
        return self._many_descriptor

    def _share_copies(self, directory: int) -> None:
        if self._access.mode & stat.S_ISVTX:
            sharing.try_to_grant(directory, sharing.for_copies(self._access))
        else:
            sharing.share(directory, self.state)

    def _named(self, ending: str) -> Place:
        return Place(self.state, f"{self.id}.{ending}")

    def _delete(self, place: Place) -> None:
        try:
            place.unlink()
        except OSError as error:
            status = place.stat() if error.errno in (errno.EISDIR, errno.EPERM) else None
            if status is None or not stat.S_ISDIR(status.st_mode):
                raise
            with opened(place, DIRECTORY) as directory:
                filled = bool(os.listdir(directory))
            if filled:
                # No journal says whose that is, and left here it would fail every recovery.
                kept = self.keep(place, place.name.rpartition(".")[2])
                log.warning("a removed directory is not empty, and is kept at %r", kept)
            else:
                os.rmdir(place.name, dir_fd=place.directory)
