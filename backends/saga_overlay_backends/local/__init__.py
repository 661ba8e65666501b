"""A directory of a POSIX file system."""

import os

from saga_overlay.backend import UnsupportedError

if os.name != "posix":
    raise UnsupportedError("the local backend needs a POSIX system; on Windows, use WSL")

from saga_overlay_backends.local._backend import LocalBackend, open_backend

__all__ = ["LocalBackend", "open_backend"]
