"""Copies of a draft's small entries, many to an object, so that its commit need not fetch each.

A copy counts only for the version that it names, so it is never wrong, only useless.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

import msgspec
from msgspec.structs import replace

from saga_overlay.backend import PRIVATE, Action, Attributes, Operation, SagaError, Stat
from saga_overlay_backends.fsspec._cache import Cache
from saga_overlay_backends.fsspec._content import Content, cut, size_of
from saga_overlay_backends.fsspec._remote import Remote

_DRAFTS: Final = f"{PRIVATE}/data/"
#: Fewer entries than this are cheaper to fetch than to look for.
_WORTH_IT: Final = 8
_ENTRY_BYTES: Final = 80 << 10
_OBJECT_BYTES: Final = 4 << 20

_Copies = dict[str, tuple[str, bytes]]


class EntryCache:
    """What one transaction adds to it."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._written: dict[str, tuple[int, Content, Attributes]] = {}

    def note(self, operation: Operation, content: Content, attributes: Attributes) -> None:
        self._written.pop(operation.path, None)
        if operation.path.startswith(_DRAFTS) and size_of(content) <= _ENTRY_BYTES:
            self._written[operation.path] = operation.slot, content, attributes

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
                kind = msgspec.json.encode(replace(attributes, metadata={}), order="sorted")
                groups[_stem(key), kind].append(key)
        with contextlib.suppress(SagaError):
            for stem in {_stem(key) for key in deleted if key.startswith(_DRAFTS)}:
                remote.discard(Cache(remote, stem).keys())
            for (stem, kind), keys in groups.items():
                cache = Cache(remote, stem, msgspec.json.decode(kind, type=Attributes))
                for copies in self._copies(keys, versions) if len(keys) >= _WORTH_IT else ():
                    cache.save(msgspec.json.encode(copies), ())

    def _copies(self, keys: list[str], versions: Mapping[int, str]) -> Iterator[_Copies]:
        copies, size = _Copies(), 0
        for key in keys:
            slot, content, _ = self._written[key]
            copies[key] = versions[slot], cut(content, 0, _ENTRY_BYTES)
            if (size := size + size_of(content)) >= _OBJECT_BYTES or key == keys[-1]:
                yield copies
                copies, size = {}, 0


def cached_entries(
    remote: Remote, listed: Mapping[str, Stat | None]
) -> Iterator[tuple[str, bytes]]:
    """The content of those listed entries that have a copy."""
    drafts = defaultdict[str, dict[str, Stat]](dict)
    for key, stat in listed.items():
        if stat and key.startswith(_DRAFTS) and stat.size <= _ENTRY_BYTES:
            drafts[_stem(key)][key] = stat
    for stem, wanted in drafts.items():
        if len(wanted) < _WORTH_IT or not remote.driver.versioned:
            continue
        # Copies of what is not wanted, or was replaced, must not cost more than they save.
        cache, credit = Cache(remote, stem), 2 * _WORTH_IT
        for name in reversed(cache.keys()):
            copies = _Copies()
            with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                copies = msgspec.json.decode(cache.load([name]) or b"{}", type=_Copies)
            for key, (version, data) in copies.items():
                if key in wanted and (version, len(data)) == (
                    wanted[key].version,
                    wanted[key].size,
                ):
                    del wanted[key]
                    credit += 1
                    yield key, data
            if not wanted or (credit := credit - _WORTH_IT) <= 0:
                break


def _stem(key: str) -> str:
    """It is in the draft's directory, and so is erased with that."""
    return f"{_DRAFTS}{key.removeprefix(_DRAFTS).partition('/')[0]}/cache/entries"
