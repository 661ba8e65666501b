"""The part of a commit on disk that no faster interpreter or tighter code would save."""

import contextlib
import importlib
import os
import pkgutil
import threading
import time
from unittest import mock

from saga_overlay_backends import local
from saga_overlay_backends.local import _system

PURE = {"fsencode", "fsdecode", "strerror"}


class Stopwatch:
    """Sums the time in the local backend's system calls. Those that overlap count once."""

    def __init__(self):
        self.seconds = 0.0
        self._lock, self._inside, self._since = threading.Lock(), 0, 0.0

    def timed(self, function):
        def call(*args, **kwargs):
            if threading.current_thread().name == "saga-overlay-reaper":
                return function(*args, **kwargs)
            with self._lock:
                self._inside += 1
                if self._inside == 1:
                    self._since = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                ended = time.perf_counter()
                with self._lock:
                    self._inside -= 1
                    if not self._inside:
                        self.seconds += ended - self._since

        return call


@contextlib.contextmanager
def system_calls():
    """Yields a stopwatch. It slows the code between the calls, so time nothing else meanwhile."""
    watch, timed_os = Stopwatch(), type(os)("os")
    for name, value in vars(os).items():
        is_call = isinstance(value, type(len)) and name not in PURE
        setattr(timed_os, name, watch.timed(value) if is_call else value)
    with contextlib.ExitStack() as stack:
        for info in pkgutil.iter_modules(local.__path__, f"{local.__name__}."):
            if hasattr(module := importlib.import_module(info.name), "os"):
                stack.enter_context(mock.patch.object(module, "os", timed_os))
        for name in ("_rename", "_sync_file_range"):
            if function := getattr(_system, name):
                stack.enter_context(mock.patch.object(_system, name, watch.timed(function)))
        yield watch
