"""The files in which a Python virtual environment keeps absolute paths."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Final

#: Its settings, its scripts, and what an editable install leaves for the import system.
_KEEPS_PATHS: Final = re.compile(
    r"(.*/|)(?:pyvenv\.cfg|bin/[^/]+"
    r"|lib(?:64)?/[^/]+/site-packages/(?:[^/]+\.(?:pth|egg-link)|_+editable[^/]*\.py))",
    re.DOTALL,
)
_FINDER_CACHE: Final = re.compile(r"/site-packages/__pycache__/_+editable[^/]*\.pyc\Z")


def keeps_paths(path: str, tree: Container[str]) -> bool:
    found = _KEEPS_PATHS.fullmatch(path)
    return found is not None and f"{found[1]}pyvenv.cfg" in tree


def is_finder_cache(path: str) -> bool:
    """Whether Python has compiled it from the module that finds an editable install."""
    return _FINDER_CACHE.search(path) is not None
