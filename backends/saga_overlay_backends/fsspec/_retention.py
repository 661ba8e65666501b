"""What finished transactions leave in remote storage: history, kept versions and verdicts."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Collection

from saga_overlay.backend import ENTRY_SUFFIX, STATE_DIRECTORY, Kind, Leftover, Retention, Stat
from saga_overlay_backends.fsspec._cache import Cache
from saga_overlay_backends.fsspec._remote import Remote
from saga_overlay_backends.fsspec._state import (
    CLOCK,
    DATA,
    HISTORY,
    OPEN,
    VERDICTS,
    State,
    is_backup,
)

_KEY = re.compile(r"([a-z]+)/([0-9a-f]{24})[./](.*)", re.DOTALL)
_LITTERED = ("data", "verdicts", "recovery", "probes")
#: The older ones are deleted together, so that most commits need no request for it.
_RANKS_KEPT = 16


class RemoteRetention(Retention):
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._summary = Cache(remote, f"{STATE_DIRECTORY}/cache/history")

    def history(self) -> list[str]:
        return [key.removeprefix(HISTORY) for key in self._remote.list(HISTORY)]

    def entry(self, name: str) -> bytes | None:
        found = self._state(name).read(HISTORY + name)
        return found and found[1]

    def forget(self, name: str) -> None:
        state = self._state(name)
        self._remote.discard([HISTORY + name])
        self._remote.discard([key for key in state.keys(DATA) if is_backup(key)])

    def latest(self) -> int | None:
        keys = {
            int(key[len(CLOCK) :]): key
            for key in self._remote.list(CLOCK)
            if re.fullmatch("[0-9]{1,17}", key[len(CLOCK) :])
        }
        if len(keys) > _RANKS_KEPT:
            self._remote.discard([keys[rank] for rank in sorted(keys)[:-1]])
        return max(keys, default=None)

    def erase(self, paths: Collection[str]) -> None:
        remote, found = self._remote, dict[str, Stat]()
        files = [path for path in paths if path.endswith(ENTRY_SUFFIX)]
        folders = [path for path in paths if not path.endswith(ENTRY_SUFFIX)]
        for listing in remote.each(lambda folder: remote.list(f"{folder}/"), folders):
            found |= listing
        remote.discard([*files, *(key for key, stat in found.items() if stat.kind is Kind.FILE)])
        if remote.driver.directories or remote.driver.makes_parents:
            inner = [key for key, stat in found.items() if stat.kind is Kind.DIRECTORY]
            for key in sorted({*folders, *inner}, reverse=True):
                remote.repeat("delete", key, functools.partial(remote.driver.remove_directory, key))

    def load_summary(self) -> bytes | None:
        return self._summary.load(self._summary.keys())

    def save_summary(self, summary: bytes) -> None:
        self._summary.save(summary, self._summary.keys())

    def leftovers(self) -> list[Leftover]:
        keys: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key, stat in self._remote.list(f"{STATE_DIRECTORY}/").items():
            found = _KEY.fullmatch(key.removeprefix(f"{STATE_DIRECTORY}/"))
            if found and stat.kind is Kind.FILE:
                keys[found[2]][found[1]].append(key)
        leftovers = []
        for id, folders in keys.items():
            if kept := folders["kept"]:
                leftovers.append(Leftover(id=id, kept=True, time=_time(id, kept)))
            litter = [key for folder in _LITTERED for key in folders[folder]]
            if litter := [key for key in litter if not (folders["history"] and is_backup(key))]:
                # Backups whose entry is lost are only copies. So is a verdict, to an owner that
                # paused, however long ago: without it, that could take its commit for an abort.
                needed = any(is_backup(key) or ".round-" in key for key in litter)
                time = _time(id, folders["verdicts"])
                leftovers.append(Leftover(id=id, kept=False, time=time, backups=needed))
        return leftovers

    def remove(self, leftover: Leftover) -> None:
        remote, state = self._remote, self._state(leftover.id)
        # Looked at again, in this order: a history entry is written before the lease goes.
        if state.keys(OPEN):
            return
        if leftover.kept:
            folder = state.kept("")
            remote.discard([k for k, s in remote.list(folder).items() if s.kind is Kind.FILE])
            if remote.driver.directories or remote.driver.makes_parents:
                remote.repeat("delete", folder, lambda: remote.driver.remove_directory(folder[:-1]))
            return
        archived, data = bool(state.keys(HISTORY)), state.keys(DATA)
        state.abandon(state.uploads(data))
        others = [*state.keys(f"{STATE_DIRECTORY}/probes/"), *state.artifacts()]
        remote.discard([key for key in data if not (archived and is_backup(key))] + others)
        remote.discard(state.keys(VERDICTS))

    def _state(self, name: str) -> State:
        return State(self._remote, name.partition(".")[0], 0.0)


def _time(id: str, keys: list[str]) -> float:
    """That of the latest key that tells one, or else the transaction's start."""
    told = (re.search(r"[.-]at-([0-9]{1,12})\Z", key) for key in keys)
    return max([int(id[:14], 16) / 1e6, *(float(found[1]) for found in told if found)])
