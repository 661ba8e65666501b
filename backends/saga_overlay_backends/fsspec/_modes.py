"""Permissions on storage that has modes, such as SFTP. Objects in a bucket have none."""

from __future__ import annotations

import errno
import functools
import os

from saga_overlay.backend import STATE_DIRECTORY, Attributes, Staging, StorageError, ancestors
from saga_overlay_backends.fsspec._drivers.base import PLAIN
from saga_overlay_backends.fsspec._drivers.generic import Generic, owners
from saga_overlay_backends.fsspec._remote import Remote


class Modes:
    """For one transaction: it looks at each directory once."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._directory = functools.cache(functools.partial(_attributes, remote))

    def check_writable(self, item: Staging) -> None:
        driver, path = self._remote.driver, item.like
        if path is None or item.force or not isinstance(driver, Generic):
            return
        if not self._remote.repeat("check", path, lambda: driver.is_writable(path)):
            raise StorageError(
                f"cannot write to {path!r}: {os.strerror(errno.EACCES)}; make it writable, "
                "or delete it first"
            )

    def of_file(self, item: Staging, old: int | None) -> int | None:
        """The mode to write it with. ``None`` leaves that to the server."""
        if not self._remote.driver.directories:
            return old
        if old is None:
            if item.mode is None and not (item.executable or item.restricts):
                return None
            # Which group the server will give it is not known.
            return item.final_mode(0o644, group=-1)
        gates = map(self._directory, ancestors(item.operation.path) if item.restricts else ())
        closed = any(gate.mode is not None and not gate.mode & 0o011 for gate in gates)
        return item.final_mode(old, reach=0 if closed else 0o077)

    def of_copy(self, path: str, attributes: Attributes) -> Attributes:
        """For a copy in the state directory: private, unless all who get in may read the file."""
        if attributes.mode is None:
            return attributes
        state = self._directory(STATE_DIRECTORY)
        gates = [self._directory(parent) for parent in ancestors(path) if parent]
        is_open = _gives(attributes, 0o4, state) and all(_gives(g, 0o5, state) for g in gates)
        return Attributes(mode=0o644 if is_open else 0o600)


def _attributes(remote: Remote, path: str) -> Attributes:
    stat = remote.head(path)
    return (stat and stat.attributes) or PLAIN


def _gives(file: Attributes, rights: int, state: Attributes) -> bool:
    """Whether all who may enter the state directory have these rights."""
    mode, inside = file.mode or 0, state.mode or 0
    by_owner, by_group, by_others = (mode >> shift & rights == rights for shift in (6, 3, 0))
    if by_group and by_others:
        return True
    if (one := owners(file)) is None or (other := owners(state)) is None or inside & 0o001:
        return False
    return by_group and one[1] == other[1] if inside & 0o010 else by_owner and one[0] == other[0]
