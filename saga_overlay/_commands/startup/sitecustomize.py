"""Has a Python program that runs in a copy import from that copy, and not from the real root.

An editable install in an environment outside the root keeps the root's path. The interpreter
imports this module through ``PYTHONPATH`` once it has set those installs up. It may be any Python
from 3.8.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec


def _in_copy(path: str) -> str:
    real = os.path.join(os.path.realpath(path), "")
    # The copy may itself be in the root.
    if not os.path.isabs(path) or not real.startswith(_ROOT) or real.startswith(_COPY):
        return path
    return os.path.normpath(_COPY + real[len(_ROOT) :])


class _Finder:
    """Stands before a finder that an install has added, and which has the paths itself."""

    def __init__(self, finder: object) -> None:
        self._finder = finder

    def __getattr__(self, name: str) -> object:
        return getattr(self._finder, name)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec: ModuleSpec | None = self._finder.find_spec(name, path, target)  # type: ignore[attr-defined]
        if spec is None or not spec.origin or (origin := _in_copy(spec.origin)) == spec.origin:
            return spec
        return (
            importlib.util.spec_from_file_location(name, origin) if os.path.exists(origin) else None
        )


def _run_the_next() -> None:
    """The environment may have a module of this name too."""
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


_ROOT, _COPY = (os.path.join(os.environ.get(f"SAGA_OVERLAY_{n}", ""), "") for n in ("ROOT", "COPY"))
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
if _ROOT and _COPY:
    sys.path[:] = map(_in_copy, sys.path)
    sys.meta_path[:] = [
        _Finder(finder) if "editable" in getattr(finder, "__module__", "") else finder
        for finder in sys.meta_path
    ]
_run_the_next()
