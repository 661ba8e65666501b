"""The keys of ``run``: each is an entry with the result of the transaction that made it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Final

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.staged import StagedFile
from saga_overlay._model.errors import StorageError
from saga_overlay._model.paths import ENTRY_SUFFIX, PRIVATE
from saga_overlay._private import entries
from saga_overlay._private.folder import Folder
from saga_overlay._protocol.records import FORMAT
from saga_overlay._recovery import journals
from saga_overlay._runtime.monitor import logger
from saga_overlay.backend import Backend, Entry, Kind, Readable

_KEYS: Final = f"{PRIVATE}/keys"


class Key(entries.Header, frozen=True, kw_only=True):
    key: str
    #: Microseconds since the epoch.
    time: int
    #: JSON text. Nested as it is, it could have what this parser refuses, such as half an emoji.
    result: str


def entry_of(key: str, draft: Folder | None) -> str:
    directory = _KEYS if draft is None else f"{draft.root}/keys"
    return f"{directory}/{entries.digest_of(key, 64)}{ENTRY_SUFFIX}"


async def recall(private: ChangeSet, backend: Readable, name: str, key: str) -> str | None:
    """The recorded result, as JSON text. It counts only once the transaction has validated it."""
    found: dict[str, bytes] = {}

    def damaged(why: str) -> StorageError:
        return StorageError(
            f"the key {key!r} is damaged: {why}. Its work was committed; put an intact copy of "
            f"{name!r} back, or delete that to have the work done again"
        )

    seen = await private.base.look(
        [name], lambda: entries.fetch(backend, [name], found.__setitem__)
    )
    private.reads.saw(name, seen[name])
    if name not in found:
        return None
    if (entry := entries.decode(found[name], Key, damaged)[0]).key != key:
        raise damaged("its entry is that of another key")
    return entry.result


def stage(
    private: ChangeSet,
    name: str,
    key: str,
    result: str,
    quoted: Mapping[str, Entry],
    *,
    secret: bool = False,
) -> None:
    """The result may have content of the files in ``quoted``, so it is as closed as they are.

    A ``secret`` one is for this user alone.
    """
    data = entries.encode(Key(format=FORMAT, key=key, time=journals.now(), result=result))
    modes = [entry.mode for entry in quoted.values() if entry.mode is not None]
    modes += [0o600] if secret else []
    readers = functools.reduce(operator.and_, modes) if modes else None
    private.staged.put(name, StagedFile(chain=(data, None), readers=readers, copy_of=tuple(quoted)))


def names(backend: Backend) -> list[str]:
    """Blocks."""
    return sorted(name for name, kind in backend.scan(_KEYS).items() if kind is Kind.FILE)


async def stage_forgetting(
    private: ChangeSet, backend: Backend, among: list[str], older_than: float
) -> list[str]:
    """Returns the keys that are old enough."""
    old, now = dict[str, str](), journals.now()

    def take(name: str, data: bytes) -> None:
        try:
            entry = entries.decode(data, Key)[0]
        except StorageError as error:
            logger.warning("the key in %r stays, since %s", name, error)
        else:
            if not older_than or (now - entry.time) / 1e6 >= older_than:
                old[name] = entry.key

    def fetch(some: list[str]) -> dict[str, Entry]:
        """It passes over those that are closed to this user."""
        try:
            return entries.fetch(backend, some, take)
        except StorageError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
        half = len(some) // 2
        return fetch(some[:half]) | fetch(some[half:]) if half else {}

    seen = await private.base.look(among, lambda: fetch(among))
    for name in old:
        private.reads.saw(name, seen[name])
        private.staged.put(name, None)
    return list(old.values())
