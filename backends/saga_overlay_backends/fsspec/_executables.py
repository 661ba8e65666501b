"""The executable bit of an object, which has no mode. It is kept in the user metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from saga_overlay.backend import Attributes, Executable, Staging, Stat

_KEY: Final = "sagaexecutable"
_MEANINGS: Final[dict[str, Executable]] = {"yes": True, "no": False}


def bit_of(stat: Stat) -> Executable | None:
    """``None`` if the request does not tell."""
    metadata = stat.attributes.metadata if stat.attributes else stat.metadata
    return None if metadata is None else _MEANINGS.get(metadata.get(_KEY, ""), "unmarked")


def is_marked(attributes: Attributes | None) -> bool:
    return attributes is not None and attributes.metadata.get(_KEY) == "yes"


def marked(metadata: Mapping[str, str], item: Staging) -> dict[str, str]:
    """With the bit that a write asks for, if it asks for one."""
    wanted = item.executable
    if wanted is None and item.mode is not None and (item.mode & 0o100 or _KEY in metadata):
        wanted = bool(item.mode & 0o100)
    return {**metadata} if wanted is None else {**metadata, _KEY: "yes" if wanted else "no"}
