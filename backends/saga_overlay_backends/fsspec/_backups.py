"""Keeps what a transaction displaces: small files packed together, large ones as copies."""

from __future__ import annotations

import functools
import hashlib
import itertools
import tarfile
import threading
from dataclasses import dataclass, field
from typing import Final

import msgspec

from saga_overlay.backend import Attributes, Stat, Tick
from saga_overlay_backends.fsspec._content import Content, Stored
from saga_overlay_backends.fsspec._drivers.base import PLAIN
from saga_overlay_backends.fsspec._memo import Saved, modified, private_like
from saga_overlay_backends.fsspec._modes import Modes
from saga_overlay_backends.fsspec._reads import Seen
from saga_overlay_backends.fsspec._remote import SMALL
from saga_overlay_backends.fsspec._state import State
from saga_overlay_backends.fsspec._writer import Writer

_PACK_BYTES: Final = 4 << 20
_MEMBERS_AT_HAND: Final = 32


@dataclass
class _Pack:
    name: str
    attributes: Attributes
    data: bytearray = field(default_factory=bytearray)


class Backups:
    """A pack is a plain tar file, so that a person can get at it without this library."""

    def __init__(self, writer: Writer, first: int) -> None:
        self._writer = writer
        self._state = writer.state
        self._remote = writer.remote
        self.modes = Modes(writer.remote)
        #: Every key that it has written, or tried to.
        self.keys: list[str] = []
        self._lock = threading.Lock()
        self._numbers = itertools.count(first)
        #: One for each mode, ACL, set of tags and way of encrypting.
        self._packs: dict[object, _Pack] = {}
        self._stats: dict[str, Stat] = {}
        self._damaged: dict[str, bool] = {}
        #: A member is checked, and then restored.
        self._read = functools.lru_cache(_MEMBERS_AT_HAND)(functools.partial(_read, self._state))

    def add(self, path: str, slot: int, seen: Seen, tick: Tick) -> Saved:
        """A small file is safe only after :meth:`flush`."""
        stat, data, sha256, offset, copy = seen.stat, seen.data, seen.sha256, None, None
        attributes = stat.attributes or PLAIN
        private = private_like(self.modes.of_copy(path, attributes))
        if data is None:
            name = f"backup-{slot}.*"
            self.keys.append(key := self._state.hide(name))
            original = Stored(self._remote, path, stat)
            if (version := self._writer.save(key, [original], private, tick)) is None:
                sha256 = sha256 or original.sha256()  # Its version may change, so is no proof.
            if sha256 is None and self._remote.driver.versioned:
                # The probe has seen that a reply tells the version that a look would.
                if not (version and self._remote.features.copies):
                    version = written.version if (written := self._remote.head(key)) else None
                copy = None if version is None else (self._remote.location, version)
        else:
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(data), attributes.mode or 0o644
            with self._lock:
                kind = msgspec.json.encode(private, order="sorted")
                if (pack := self._packs.get(kind)) is None:
                    pack = self._packs[kind] = _Pack(f"pack-{next(self._numbers)}.*.tar", private)
                pack.data += member.tobuf(tarfile.PAX_FORMAT, "utf-8")
                name, offset = pack.name, len(pack.data)
                pack.data += data + bytes(-len(data) % tarfile.BLOCKSIZE)
                full = len(pack.data) >= _PACK_BYTES and self._packs.pop(kind)
            if full:
                self._write(pack)
        return Saved(
            name=name,
            offset=offset,
            size=stat.size,
            sha256=sha256,
            version=stat.version,
            modified=modified(stat),
            attributes=attributes,
            copy=copy,
        )

    def flush(self) -> None:
        with self._lock:
            rest, self._packs = list(self._packs.values()), {}
        self._remote.each(self._write, rest)

    def find(self, saved: Saved) -> Stat | None:
        """The object that holds a backup, whatever has become of it."""
        key = self._state.backup(saved.name)
        if (stat := self._stats.get(key) or self._remote.head(key)) is not None:
            self._stats[key] = stat
        return stat

    def is_damaged(self, saved: Saved) -> bool:
        """Whether a backup that is there is not what was saved. It may take a download."""
        if (stat := self.find(saved)) is None:
            return False
        if saved.offset is not None:
            return hashlib.sha256(self._member(saved, stat)).hexdigest() != saved.sha256
        if saved.name not in self._damaged:
            whole = Stored(self._remote, self._state.backup(saved.name), stat)
            self._damaged[saved.name] = not is_unchanged(self._state, saved, stat) or (
                saved.sha256 is not None and saved.sha256 != whole.sha256()
            )
        return self._damaged[saved.name]

    def content(self, saved: Saved) -> Content | None:
        """What is there, if anything, damaged or not."""
        if (stat := self.find(saved)) is None:
            return None
        if saved.offset is None:
            return [Stored(self._remote, self._state.backup(saved.name), stat)]
        return [self._member(saved, stat)]

    def sha256(self, saved: Saved) -> str | None:
        stat = None if saved.sha256 else self.find(saved)
        if stat is not None and is_unchanged(self._state, saved, stat):
            return Stored(self._remote, self._state.backup(saved.name), stat).sha256()
        return saved.sha256

    def _member(self, saved: Saved, pack: Stat) -> bytes:
        start = saved.offset or 0
        return self._read(saved.name, start, saved.size) if start < pack.size else b""

    def _write(self, pack: _Pack) -> None:
        self.keys.append(key := self._state.hide(pack.name))
        self._writer.save(key, [bytes(pack.data), bytes(2 * tarfile.BLOCKSIZE)], pack.attributes)


def unpack(state: State, saved: Saved) -> bytes | None:
    """A backup from its pack, unless that is gone or damaged."""
    data = _read(state, saved.name, saved.offset or 0, saved.size)
    return data if hashlib.sha256(data).hexdigest() == saved.sha256 else None


def is_unchanged(state: State, saved: Saved, stat: Stat) -> bool:
    """Whether nothing short of its digest speaks against a backup that is an object of its own."""
    # A copy of the whole store has other versions throughout.
    if saved.copy is not None and saved.copy[0] == state.remote.location:
        return stat.size == saved.size and stat.version in (saved.copy[1], saved.version)
    return stat.size == saved.size


def _read(state: State, pack: str, start: int, size: int) -> bytes:
    found = state.remote.get(state.backup(pack), start, start + min(size, SMALL) + 1)
    return found[1][:size] if found else b""
