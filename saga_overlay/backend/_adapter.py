"""The small contract, for an object store. The library builds a whole backend on it."""

from __future__ import annotations

import abc

from saga_overlay.backend._objects import Attributes, Stat, Upload


class Adapter(abc.ABC):
    """Makes single requests to one bucket. Pass an instance as a target.

    Each method blocks, and is called from many threads at once. It sends its request once, so
    switch your client's retries off: the library does those. A failure is a ``RequestError``. Any
    other exception counts as a request without a reply, which may still take effect.

    The storage must read and list what was just written, and write an object whole or not at all. A
    probe finds out which conditions it enforces, and whether it keeps metadata.

    Attributes:
        unique_versions: Set it to true if no two writes of a key ever get the same version. A hash
            of the content can recur.
    """

    unique_versions = False

    @property
    @abc.abstractmethod
    def location(self) -> str:
        """A URL that tells this bucket from every other, without credentials: ``acme://bucket``."""

    @abc.abstractmethod
    def head(self, key: str) -> Stat | None:
        """An object's size, version and attributes, or ``None`` if there is no such key."""

    @abc.abstractmethod
    def get(self, key: str, start: int, end: int) -> tuple[Stat, bytes] | None:
        """A range of an object, cut off at its end, and what ``head`` says of that version."""

    @abc.abstractmethod
    def page(self, prefix: str, most: int, token: str | None) -> tuple[dict[str, Stat], str | None]:
        """Up to ``most`` keys that start with some text, and the token for the next page, if any.

        The attributes may be left out.
        """

    @abc.abstractmethod
    def put(self, key: str, data: bytes, attributes: Attributes, expect: str | None) -> str:
        """Write an object, and return its version.

        ``expect`` is the version that the key must have, ``VACANT``, or ``None`` for no
        condition. If it does not hold, raise ``RequestError`` with the status ``UNMET``.
        """

    @abc.abstractmethod
    def delete(self, key: str, expect: str | None) -> None:
        """Delete an object, under a condition as in ``put``. A missing key is no error."""

    def copy(self, source: str, version: str, key: str, attributes: Attributes) -> bool:
        """Optional: copy that version on the server. If false, the bytes go through the client."""
        return False

    def start(self, key: str, attributes: Attributes) -> Upload | None:
        """Optional: begin an upload in parts. Without it, each file is held in memory whole."""
        return None

    def abandon(self, key: str, token: str) -> None:  # noqa: B027
        """With ``start``: drop the parts of the upload with this token. It may be over."""
