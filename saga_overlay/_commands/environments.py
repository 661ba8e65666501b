"""How a Python environment keeps absolute paths, and how they are led to a copy."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterable, Mapping
from typing import Final

#: Its settings, its scripts, and what an editable install leaves for the import system.
_KEEPS_PATHS: Final = re.compile(
    r"(.*/|)(?:pyvenv\.cfg|bin/[^/]+"
    r"|lib(?:64)?/[^/]+/site-packages/(?:[^/]+\.(?:pth|egg-link)|_+editable[^/]*\.py))",
    re.DOTALL,
)
_FINDER_CACHE: Final = re.compile(r"/site-packages/__pycache__/_+editable[^/]*\.pyc\Z")
_PROJECT_FILES: Final = ("pyproject.toml", "setup.py")
_STARTUP: Final = os.path.join(os.path.dirname(__file__), "startup")


def keeps_paths(path: str, tree: Container[str]) -> bool:
    found = _KEEPS_PATHS.fullmatch(path)
    return found is not None and f"{found[1]}pyvenv.cfg" in tree


def is_finder_cache(path: str) -> bool:
    """Whether Python has compiled it from the module that finds an editable install."""
    return _FINDER_CACHE.search(path) is not None


def has_project(tree: Iterable[str]) -> bool:
    """Whether an environment elsewhere can have an editable install of something in it."""
    return any(path.endswith(_PROJECT_FILES) for path in tree)


def importing_from(copy: str, root: str, env: Mapping[str, str]) -> dict[str, str]:
    """The variables with which any Python imports from the copy what it would from the root."""
    search = os.pathsep.join(filter(None, [_STARTUP, env.get("PYTHONPATH")]))
    return {**env, "PYTHONPATH": search, "SAGA_OVERLAY_ROOT": root, "SAGA_OVERLAY_COPY": copy}
