"""Copies of a draft's small entries, many to an object, so that its commit need not fetch each.

Of a blob there is a note of what it was written with, so that it need not be looked at.
Either counts only for the version that it names, so it is never wrong, only useless.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, TypeAlias

import msgspec
from msgspec import Struct

from saga_overlay.backend import (
    ENTRY_SUFFIX,
    PRIVATE,
    Action,
    Attributes,
    Operation,
    SagaError,
    Stat,
    is_blob,
)
from saga_overlay_backends.fsspec._cache import Cache
from saga_overlay_backends.fsspec._content import Content, cut, size_of
from saga_overlay_backends.fsspec._memo import private_like
from saga_overlay_backends.fsspec._remote import Remote

_DRAFTS: Final = f"{PRIVATE}/data/"
#: Fewer entries than this are cheaper to fetch than to look for.
_WORTH_IT: Final = 8
_ENTRY_BYTES: Final = 80 << 10
_OBJECT_BYTES: Final = 4 << 20
#: To fetch so many bytes costs about as much as a request.
_REQUEST_BYTES: Final = 512 << 10
#: How many objects are fetched side by side.
_AT_ONCE: Final = 8
#: For how many drafts a process keeps copies that are too few to be stored yet.
_DRAFTS_IN_MEMORY: Final = 16
_NOTES_IN_MEMORY: Final = 100_000


class _Copy(Struct, frozen=True, array_like=True, omit_defaults=True):
    version: str
    data: bytes
    #: In place of the data: a blob's size and attributes.
    note: tuple[int, Attributes] | None = None


_Copies: TypeAlias = dict[str, _Copy]
#: By store, draft, version of its head, and who may read them.
_Waiting: TypeAlias = dict[tuple[str, str, str, bytes], _Copies]


class EntryCache:
    """What one transaction adds to it."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._written: dict[str, tuple[int, Content, Attributes]] = {}
        #: By draft, the version of its head under this transaction's claims.
        self._heads: dict[str, str] = {}

    def note(
        self,
        operation: Operation,
        content: Content,
        attributes: Attributes,
        seen: Mapping[str, Stat | None],
    ) -> None:
        """``seen`` has what the transaction has just looked at."""
        self._written.pop(key := operation.path, None)
        if key.startswith(_DRAFTS) and (size_of(content) <= _ENTRY_BYTES or is_blob(key)):
            self._written[key] = operation.slot, content, attributes
            if head := seen.get(_head(key)):
                self._heads[_stem(key)] = head.version

    def save(self, operations: Sequence[Operation], versions: Mapping[int, str]) -> None:
        """After the commit, and under its claims. What leaves a draft takes all copies with it."""
        remote = self._remote
        if not remote.driver.versioned:
            return
        deleted = {op.path for op in operations if op.action is Action.DELETE}
        # A copy is as closed as its entry.
        groups = defaultdict[tuple[str, bytes], list[str]](list)
        for key, (slot, _, attributes) in self._written.items():
            if key not in deleted and slot in versions:
                kind = msgspec.json.encode(private_like(attributes), order="sorted")
                groups[_stem(key), kind].append(key)
        with contextlib.suppress(SagaError):
            for stem in {_stem(key) for key in deleted if key.startswith(_DRAFTS)}:
                for name in [name for name in self._waiting.copy() if name[1] == stem]:
                    self._waiting.pop(name, None)
                remote.discard(Cache(remote, stem).keys())
            for (stem, kind), keys in groups.items():
                cache = Cache(remote, stem, msgspec.json.decode(kind, type=Attributes))
                for copies in self._copies(keys, versions):
                    if (
                        enough := copies
                        if len(keys) >= _WORTH_IT
                        else self._add(stem, kind, copies)
                    ):
                        cache.save(msgspec.json.encode(enough), ())

    @property
    def _waiting(self) -> _Waiting:
        """It is the client's, since a worker may open the store anew for each file."""
        waiting: _Waiting = self._remote.driver.memory.setdefault(_DRAFTS, {})
        return waiting

    def _add(self, stem: str, kind: bytes, copies: _Copies) -> _Copies:
        """Put them with those of earlier transactions. Returns them all, once there are enough.

        A discard changes the head, so nothing that it has taken out of the draft is stored again.
        """
        if not (head := self._heads.get(stem)):
            return {}
        waiting, name = self._waiting, (self._remote.location, stem, head, kind)
        (gathered := waiting.setdefault(name, {})).update(copies)
        for oldest in list(waiting)[:-_DRAFTS_IN_MEMORY]:
            waiting.pop(oldest, None)
        return waiting.pop(name, {}).copy() if len(gathered) >= 2 * _WORTH_IT else {}

    def _copies(self, keys: list[str], versions: Mapping[int, str]) -> Iterator[_Copies]:
        copies, size = _Copies(), 0
        for key in keys:
            slot, content, attributes = self._written[key]
            if is_blob(key):
                copies[key] = _Copy(versions[slot], b"", (size_of(content), attributes))
            else:
                copies[key] = _Copy(versions[slot], cut(content, 0, _ENTRY_BYTES))
            if (size := size + len(copies[key].data)) >= _OBJECT_BYTES or key == keys[-1]:
                yield copies
                copies, size = {}, 0


class CachedEntries:
    """Reads it."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        #: The blobs that it has come across, as they were written.
        self.blobs: dict[str, Stat] = {}

    def among(self, listed: Mapping[str, Stat | None]) -> Iterator[tuple[str, bytes]]:
        """The content of those listed entries that have a copy."""
        drafts = defaultdict[str, dict[str, Stat]](dict)
        for key, stat in listed.items():
            if stat and key.startswith(_DRAFTS) and stat.size <= _ENTRY_BYTES and not is_blob(key):
                drafts[_stem(key)][key] = stat
        if len(self.blobs) > _NOTES_IN_MEMORY:
            self.blobs = {}
        for stem, wanted in drafts.items():
            if len(wanted) >= _WORTH_IT and self._remote.driver.versioned:
                yield from self._search(Cache(self._remote, stem), wanted)

    def _search(self, cache: Cache, wanted: dict[str, Stat]) -> Iterator[tuple[str, bytes]]:
        """Copies of what is not wanted, or was replaced, must not cost more than they save."""
        sizes, credit = cache.sizes(), 2 * _WORTH_IT
        names = sorted(sizes)
        while names and wanted and credit > 0:
            some: list[str] = []
            while names and credit > 0 and len(some) < min(_AT_ONCE, len(wanted)):
                some.append(name := names.pop())
                credit -= 2 + sizes[name] // _REQUEST_BYTES
            for data in self._remote.each(lambda name: cache.load([name]), some):
                for key, copy in _decode(data).items():
                    stat = wanted.get(key)
                    if copy.note is not None:
                        size, attributes = copy.note
                        self.blobs[key] = Stat(
                            size=size, version=copy.version, attributes=attributes
                        )
                    elif stat and (stat.version, stat.size) == (copy.version, len(copy.data)):
                        del wanted[key]
                        credit += 1
                        yield key, copy.data


def _decode(data: bytes | None) -> _Copies:
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(data or b"{}", type=_Copies)
    return {}


def _draft(key: str) -> str:
    return key.removeprefix(_DRAFTS).partition("/")[0]


def _head(key: str) -> str:
    return f"{PRIVATE}/heads/{_draft(key).replace('-', '/')}{ENTRY_SUFFIX}"


def _stem(key: str) -> str:
    """It is in the draft's directory, and so is erased with that."""
    return f"{_DRAFTS}{_draft(key)}/cache/entries"
