"""The keys of ``run``: each is an entry with the result of the transaction that made it."""

from __future__ import annotations

from typing import Final

import msgspec

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.staged import StagedFile
from saga_overlay._model.errors import StorageError
from saga_overlay._model.paths import ENTRY_SUFFIX, PRIVATE
from saga_overlay._private import entries
from saga_overlay._private.folder import Folder
from saga_overlay._protocol.records import FORMAT
from saga_overlay._recovery import journals
from saga_overlay._runtime.monitor import logger
from saga_overlay.backend import Backend, Kind

_KEYS: Final = f"{PRIVATE}/keys"


class Key(entries.Header, frozen=True, kw_only=True):
    key: str
    #: Microseconds since the epoch.
    time: int
    result: msgspec.Raw


def entry_of(key: str, draft: Folder | None) -> str:
    directory = _KEYS if draft is None else f"{draft.root}/keys"
    return f"{directory}/{entries.digest_of(key, 64)}{ENTRY_SUFFIX}"


async def recall(private: ChangeSet, backend: Backend, name: str, key: str) -> str | None:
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
    return bytes(entry.result).decode(errors="replace")


def stage(private: ChangeSet, name: str, key: str, result: str) -> None:
    entry = Key(format=FORMAT, key=key, time=journals.now(), result=msgspec.Raw(result))
    private.staged.put(name, StagedFile(chain=(entries.encode(entry), None)))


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

    seen = await private.base.look(among, lambda: entries.fetch(backend, among, take))
    for name in old:
        private.reads.saw(name, seen[name])
        private.staged.put(name, None)
    return list(old.values())
