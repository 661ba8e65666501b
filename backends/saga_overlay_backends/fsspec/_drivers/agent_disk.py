"""Keeps private files private behind a deepagents backend, whose protocol has no modes.

A ``FilesystemBackend`` makes each new file readable by all, so also a backup, a moved file and one
that a rollback puts back. Other backends have no paths on this machine, so they are left alone.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class AgentDisk:
    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def mode_of(self, path: str) -> int | None:
        if (local := self._local(path)) is not None:
            with contextlib.suppress(FileNotFoundError):
                return local.stat().st_mode & 0o777
        return None

    @contextlib.contextmanager
    def with_mode(self, path: str, mode: int | None) -> Iterator[None]:
        """Around an upload, which keeps the mode of a file that is there."""
        if mode is None or (local := self._local(path)) is None:
            yield
            return
        local.parent.mkdir(parents=True, exist_ok=True)
        is_new = not os.path.lexists(local)
        if is_new:
            local.touch(0o600, exist_ok=False)
        elif local.is_file() and self.mode_of(path) != mode:
            local.chmod(0o600)
        try:
            yield
        except BaseException:
            if is_new and not local.stat().st_size:  # The backend has refused it.
                local.unlink()
            raise
        if self.mode_of(path) != mode:
            local.chmod(mode)

    def make_private_directory(self, path: str) -> None:
        if (local := self._local(path)) is not None:
            local.mkdir(0o700, parents=True, exist_ok=True)

    def _local(self, path: str) -> Path | None:
        """Both names are private to deepagents, and a subclass may give either another answer."""
        backend = self._backend
        while hasattr(backend, "_get_backend_and_key"):
            backend, path = backend._get_backend_and_key(path)
        try:
            found = backend._resolve_path(path) if hasattr(backend, "_resolve_path") else None
        except ValueError:  # The backend refuses the path, and will say so itself.
            return None
        return found if isinstance(found, Path) else None
