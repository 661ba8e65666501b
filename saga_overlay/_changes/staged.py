"""Staged changes, in layers. No I/O."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any, Final, TypeAlias, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from saga_overlay._changes.refusals import not_a_directory, too_many_files
from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError, link_in_path
from saga_overlay._model.paths import ancestors, is_within
from saga_overlay.backend import Entry, Kind, Operation


# Here and in the backend contract, gc=False keeps a large batch from lengthening every collection.
class Blob(Struct, frozen=True, gc=False):
    """Content that was too large for memory, and is in a slot."""

    slot: int
    size: int
    sha256: str


Part: TypeAlias = bytes | Blob
#: Newest first, and linked, so that an append copies nothing and a savepoint can share the rest.
_Chain: TypeAlias = "tuple[Part, _Chain] | None"


class StagedFile(Struct, frozen=True, eq=False, gc=False):
    """A file to be: the stored file ``base``, if there is one, followed by the parts."""

    base: str | None = None
    chain: _Chain = None
    #: The stored file whose metadata it takes, if it was moved.
    like: str | None = None
    mode: int | None = None
    executable: bool | None = None
    #: As in :class:`Staging`.
    readers: int | None = None
    group: int | None = None
    force: bool = False
    #: A missing base is a conflict, where for an append it is just an empty file.
    needs_base: bool = False
    #: It is a symbolic link to this, and has no content.
    link: str | None = None
    #: It was put in place of whatever had its name. Any other file is not written over a link.
    displaces: bool = False
    #: As in :class:`Staging`.
    copy_of: tuple[str, ...] = ()

    @property
    def kind(self) -> Kind:
        return Kind.FILE if self.link is None else Kind.LINK

    def only_extends(self, path: str) -> bool:
        """Whether it is the stored file at ``path`` with more at its end, and no other change."""
        return (self.base, self.like, self.mode, self.executable) == (path, None, None, None)

    def plus(self, part: Part) -> StagedFile:
        return replace(self, chain=(part, self.chain))

    def parts(self) -> list[Part]:
        parts, link = [], self.chain
        while link is not None:
            part, link = link
            parts.append(part)
        return parts[::-1]


_BLANK: Final = StagedFile()
_V = TypeVar("_V")


class Staged:
    """One layer of changes. It answers for the layers beneath it too, and changes only itself.

    A lower layer may change meanwhile, as a turn does beside a running tool call.
    """

    def __init__(self, beneath: Staged | None = None) -> None:
        self.beneath = beneath
        self._lower: tuple[Staged, ...] = () if beneath is None else (beneath, *beneath._lower)
        #: ``None`` is a deletion. Files are published in the order in which they were last staged.
        self.files: MutableMapping[str, StagedFile | None] = self._stacked("files")
        #: Directories to remove, unless something is staged below them.
        self.removed: MutableMapping[str, None] = self._stacked("removed")
        #: Paths that take their metadata from a backup in the history.
        self.revived: dict[str, tuple[str, Operation]] = {}
        #: What the transaction that is being undone left at each path.
        self.left: dict[str, Entry] = {}
        #: Paths whose appends in place are being undone.
        self.cut: set[str] = set()
        #: Private entries to erase after the commit.
        self.obsolete: list[str] = []
        # In these two, None hides what a lower layer says.
        self._made: MutableMapping[str, str | None] = self._stacked("_made")
        self._modes: MutableMapping[str, int | None] = self._stacked("_modes")
        #: How many files and new directories each directory has directly in it, or is itself.
        #: A directory that has any counts as one in its parent.
        self._filled: MutableMapping[str, int] = self._stacked("_filled")
        #: The names that this layer mentions in each directory, so that a listing need not search.
        self._children: dict[str, dict[str, None]] = {}
        self._count = 0 if beneath is None else len(beneath)
        self._version = 0
        self._counted_on = self._made_on = 0 if beneath is None else self._version_beneath()

    def __len__(self) -> int:
        """The number of files that are written or deleted."""
        self._catch_up()
        return self._count

    def __bool__(self) -> bool:
        return bool(self.files or self.removed or self._made)

    @property
    def is_stale(self) -> bool:
        """Whether a lower layer has changed since this one was made."""
        return self._version_beneath() != self._made_on

    @property
    def has_directory_modes(self) -> bool:
        return bool(self._modes)

    def kind(self, path: str) -> Kind | None:
        """What is at a path, or ``None`` if that is up to the storage."""
        if (file := self.files.get(path)) is not None:
            return file.kind
        if self.has_below(path):
            return Kind.DIRECTORY
        return Kind.MISSING if path in self.files or path in self.removed else None

    def has_below(self, directory: str) -> bool:
        """Whether the changes need this directory."""
        self._catch_up()
        return bool(self._filled.get(directory))

    def is_in_removed_directory(self, path: str) -> bool:
        return bool(self.removed) and any(name in self.removed for name in ancestors(path))

    def decides(self, path: str) -> bool:
        """Whether this very layer says what is at a path, whatever is beneath it."""
        removed = _own(self.removed)
        return (
            path in _own(self.files)
            or path in self._children
            or any(name in removed for name in (path, *ancestors(path)))
        )

    def origin(self, directory: str) -> str | None:
        """If a directory is new or moved here: the stored one whose metadata it takes."""
        return self._made.get(directory)

    def new_directories(self) -> dict[str, str]:
        """Each with its :meth:`origin`."""
        return {path: like for path, like in self._made.items() if like is not None}

    def directory_mode(self, path: str) -> int | None:
        """The mode that a directory gets if it is new, in place of the usual one."""
        return self._modes.get(path)

    def below(self, directory: str, *, deep: bool = True) -> list[str]:
        """The paths that the changes mention below a directory, and the directories between."""
        found: dict[str, None] = {}
        for layer in (self, *self._lower):
            queue = [directory]
            while queue:
                names = list(layer._children.get(queue.pop(), ()))
                found.update(dict.fromkeys(names))
                queue += names if deep else ()
        return list(found)

    def over(self, prefix: str, stored: Mapping[str, Kind]) -> dict[str, Kind]:
        """A stored listing, as it will be after the changes. New parents are left out."""
        merged = {}
        for path, kind in stored.items():
            now = self.kind(path)
            if now is not Kind.MISSING:
                merged[path] = now if now is not None and path in self.files else kind
        for path in self.below(prefix):
            if self.origin(path) is not None:
                merged[path] = Kind.DIRECTORY
            elif (file := self.files.get(path)) is not None:
                merged[path] = file.kind
        return merged

    def put(self, path: str, file: StagedFile | None) -> None:
        if len(self) >= limits.FILES and path not in self.files:
            raise too_many_files()
        if file is not None and self.files.get(path) is None:
            if self._filled.get(path):
                raise InvalidInputError(f"{path!r} is a directory; delete it first")
            self._check_parents(path)
        self._set_file(path, file)

    def write(
        self,
        path: str,
        part: Part,
        *,
        mode: int | None = None,
        executable: bool | None = None,
        readers: int | None = None,
        group: int | None = None,
        force: bool = False,
    ) -> None:
        """Replace the content, and keep whatever metadata is staged already.

        The options are those of :class:`Staging`.
        """
        earlier = self.files.get(path, _BLANK)
        old = earlier or _BLANK
        if old.link is not None:
            raise link_in_path(path)
        if executable is None and mode is None:
            executable = old.executable
        if mode is None:
            mode = old.mode
        force = force or old.force or earlier is None
        fields = None, (part, None), old.like, mode, executable, readers, group, force
        self.put(path, StagedFile(*fields, displaces=earlier is None or old.displaces))

    def symlink(self, path: str, target: str, *, like: str | None = None) -> None:
        self.put(path, StagedFile(link=target, like=like, displaces=True))

    def append(self, path: str, part: Part) -> None:
        gone = self.kind(path) is Kind.MISSING
        file = self.files.get(path) or StagedFile(
            None if gone else path, force=gone, displaces=gone
        )
        if file.link is not None:
            raise link_in_path(path)
        self.put(path, file.plus(part))

    def move(self, source: str, target: str, *, link: str | None = None) -> None:
        """If the source is a stored link, ``link`` is its target."""
        # Both halves must fit, since one alone would be a copy.
        if len(self) + sum(path not in self.files for path in (source, target)) > limits.FILES:
            raise too_many_files()
        stored = StagedFile(base=source, needs_base=True) if link is None else StagedFile(link=link)
        file = self.files.get(source) or stored
        self.put(target, replace(file, like=file.like or source, displaces=True))
        self.put(source, None)

    def make_directory(self, path: str, *, like: str) -> None:
        if self.origin(path) is None:
            self._catch_up()
            if (file := self.files.get(path)) is not None:
                raise not_a_directory(path, file.kind)
            self._check_parents(path)
            self._set_origin(path, like)

    def set_directory_mode(self, path: str, mode: int | None) -> None:
        self._modes[path] = mode

    def move_directory(self, source: str, target: str | None) -> None:
        """Move or remove one directory. What is in it is staged separately."""
        like, mode = self.origin(source), self.directory_mode(source)
        if like is not None:
            self._set_origin(source, None)
        if mode is not None:
            self._modes[source] = None
        self._remove(source)
        if target is not None:
            if mode is not None:
                self._modes[target] = mode
            self.make_directory(target, like=like or source)

    def newest_in_memory(self, among: int) -> list[tuple[str, bytes]]:
        """Of this layer's last so many files, those that have one part, and have it in memory."""
        newest = itertools.islice(reversed(_own(self.files).items()), among)
        return [(path, data) for path, file in newest if (data := _lone_bytes(file))][::-1]

    def swap_for_blob(self, path: str, data: bytes, blob: Blob) -> bool:
        """Let a blob stand for the same content, if the file still has it."""
        file = _own(self.files).get(path)
        if file is None or _lone_bytes(file) is not data:
            return False
        self.files[path] = replace(file, chain=(blob, None))
        return True

    def merge_into(self, lower: Staged) -> None:
        """Make this layer's changes those of one beneath it. It costs what this one holds."""
        for path, file in _own(self.files).items():
            lower._set_file(path, file)
        for path, like in _own(self._made).items():
            lower._set_origin(path, like)
        for path in _own(self.removed):
            lower._remove(path)
        lower._modes.update(_own(self._modes))
        lower.revived |= self.revived
        lower.left |= self.left
        lower.cut |= self.cut
        lower.obsolete += self.obsolete

    def forget(self, tops: Collection[str]) -> None:
        """Take this layer's changes at and below some paths out of it."""

        def stays(path: str) -> bool:
            return not any(is_within(path, top) for top in tops)

        files, made = dict(_own(self.files)), dict(_own(self._made))
        removed, modes = list(_own(self.removed)), dict(_own(self._modes))
        # What comes back needs the directories that it was in.
        back = [path for path in (*files, *removed) if not stays(path)]
        needed = {parent for path in back if not files.get(path) for parent in ancestors(path)}
        self.clear()
        for path in filter(stays, files):
            self._set_file(path, files[path])
        for path in filter(stays, made):
            self._set_origin(path, made[path])
        for path in filter(stays, removed):
            if path not in needed:
                self._remove(path)
        self._modes.update({path: mode for path, mode in modes.items() if stays(path)})

    def clear(self) -> None:
        """Forget this layer's changes. Those above it then show what is beneath it."""
        mappings: list[Any] = [self.files, self.removed, self._made, self._modes, self._filled]
        for mapping in mappings:
            _own(mapping).clear()
        self._children, self._count, self._counted_on = {}, 0, -1
        self._version += 1

    def _set_file(self, path: str, file: StagedFile | None) -> None:
        self._catch_up()
        files = self.files
        self._count += path not in files
        if change := (file is not None) - (files.get(path) is not None):
            self._fill(path.rpartition("/")[0], change)
        files.pop(path, None)
        files[path] = file
        self._mention(path)

    def _set_origin(self, path: str, like: str | None) -> None:
        self._catch_up()
        if change := (like is not None) - (self.origin(path) is not None):
            self._fill(path, change)
        self._made[path] = like
        self._mention(path)

    def _remove(self, directory: str) -> None:
        self.removed[directory] = None
        self._version += 1

    def _fill(self, directory: str, change: int) -> None:
        while True:
            before = self._filled.get(directory, 0)
            self._filled[directory] = before + change
            if not directory or (before and before + change):
                return
            directory = directory.rpartition("/")[0]

    def _mention(self, path: str) -> None:
        self._version += 1
        while path:
            parent = path.rpartition("/")[0]
            if (names := self._children.get(parent)) is not None:
                names[path] = None
                return
            self._children[parent], path = {path: None}, parent

    def _check_parents(self, path: str) -> None:
        for parent in ancestors(path):
            if (file := self.files.get(parent)) is not None:
                if file.link is not None:
                    raise link_in_path(parent)
                raise InvalidInputError(f"{parent!r} is a file, so {path!r} cannot be in it")
            if self._filled.get(parent):
                return  # Those above it were checked when it got its first entry.

    def _catch_up(self) -> None:
        """Count again if a lower layer has changed, since this one's counts build on theirs."""
        if (beneath := self.beneath) is None or self._counted_on == self._version_beneath():
            return
        self._counted_on, self._count = self._version_beneath(), len(beneath)
        _own(self._filled).clear()
        for path, file in list(_own(self.files).items()):
            self._count += path not in beneath.files
            if change := (file is not None) - (beneath.files.get(path) is not None):
                self._fill(path.rpartition("/")[0], change)
        for path, like in list(_own(self._made).items()):
            if change := (like is not None) - (beneath.origin(path) is not None):
                self._fill(path, change)

    def _version_beneath(self) -> int:
        return sum(layer._version for layer in self._lower)

    def _stacked(self, name: str) -> MutableMapping[str, Any]:
        # The lowest layer is a plain dict, because a large commit spends its time there.
        if not self._lower:
            return {}
        return ChainMap({}, *[_own(getattr(layer, name)) for layer in self._lower])


def _own(mapping: MutableMapping[str, _V]) -> dict[str, _V]:
    """One layer's own entries."""
    return cast("dict[str, _V]", mapping.maps[0] if isinstance(mapping, ChainMap) else mapping)


def _lone_bytes(file: StagedFile | None) -> bytes | None:
    part, earlier = (file and file.chain) or (None, None)
    return part if isinstance(part, bytes) and earlier is None else None
