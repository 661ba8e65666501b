"""SHA-256 digests as people pass them."""

import re

from saga_overlay._model.errors import InvalidInputError


def check_digest(given: object, argument: str) -> str:
    """Accept a digest as it is pasted: in capitals, with spaces, or with ``sha256:`` in front."""
    if isinstance(given, str):
        text = "".join(given.split()).lower().removeprefix("sha256:")
        if re.fullmatch("[0-9a-f]{64}", text):
            return text
    raise InvalidInputError(f"{argument} must be a SHA-256 digest of 64 hex digits, not {given!r}")
