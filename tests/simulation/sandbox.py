"""Puts the library's modules under the simulation, by replacing names in them."""

import contextlib
import logging
import sys
from collections import OrderedDict
from types import ModuleType
from unittest import mock

import saga_overlay
from saga_overlay._private import folding
from saga_overlay._recovery import artifacts
from saga_overlay.backend import Pools
from saga_overlay_backends.fsspec import (
    _backend,
    _blobs,
    _entry_cache,
    _judge,
    _listings,
    _look_ahead,
    _reads,
)
from tests.simulation import standins
from tests.simulation.bucket import LARGE
from tests.simulation.kernel import World

_PACKAGES = ("saga_overlay._", "saga_overlay_backends.fsspec.")


@contextlib.contextmanager
def sandbox():
    logger = logging.getLogger("saga_overlay")
    # A module that is first imported during a schedule would keep the real clock.
    for name in saga_overlay.__all__:
        getattr(saga_overlay, name)
    with contextlib.ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        for module in [m for name, m in sys.modules.items() if name.startswith(_PACKAGES)]:
            for name, value in list(vars(module).items()):
                if (standin := _standin(name, value)) is not None:
                    patch(module, name, standin)
        # So that a file of a hundred bytes takes the path of one of many megabytes.
        for module in (_backend, _blobs, _judge, _look_ahead, _reads):
            patch(module, "SMALL", LARGE)
        patch(_look_ahead, "FIRST", LARGE // 8)
        # So that drafts have blobs, and two small entries are worth a cache.
        patch(folding, "INLINE_BYTES", LARGE // 8)
        patch(_entry_cache, "_WORTH_IT", 1)
        # So that a few paths are looked at by a listing.
        for module in (_listings, _look_ahead):
            patch(module, "MANY", 2)
        patch(artifacts, "_local_path", _LocalArtifact)
        patch(artifacts, "_save_locally", lambda id, artifact: _LocalArtifact(id).save(artifact))
        patch(logger, "handlers", [_ToTrace(logging.WARNING)])
        patch(logger, "propagate", False)
        yield


def _standin(name, value):
    if isinstance(value, ModuleType):
        return standins.MODULES.get(value.__name__)
    if isinstance(value, Pools):
        return standins.Executor()
    if type(value) in (dict, OrderedDict, set) and name.islower() and not name.startswith("__"):
        return _PerProcess(value)
    return None


class _PerProcess:
    """A module's variable, of which each simulated process has its own, empty at first."""

    def __init__(self, original):
        self._key, self._kind = id(original), type(original)

    def _own(self):
        return World.current.process.variables.setdefault(self._key, self._kind())

    def __getattr__(self, name):
        return getattr(self._own(), name)

    def __contains__(self, key):
        return key in self._own()

    def __len__(self):
        return len(self._own())

    def __iter__(self):
        return iter(self._own())

    def __getitem__(self, key):
        return self._own()[key]

    def __setitem__(self, key, value):
        self._own()[key] = value

    def __delitem__(self, key):
        del self._own()[key]


class _LocalArtifact:
    """A file in the state directory of the current process's machine."""

    def __init__(self, id):
        self._name, self._disk = f"/state/{id}.json", World.current.process.variables

    def __str__(self):
        return self._name

    def save(self, artifact):
        self._disk[self._name] = artifact(self._name)
        return self._name

    def read_bytes(self):
        if self._name not in self._disk:
            raise FileNotFoundError(self._name)
        return self._disk[self._name]

    def unlink(self):
        self._disk.pop(self._name, None)


class _ToTrace(logging.Handler):
    def emit(self, record):
        if not World.current.process.dead:
            World.current.note(f"logs: {record.getMessage()}")
