"""The values that describe objects and requests, for adapters and the built-in drivers alike."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Final, final

from msgspec import Struct

from saga_overlay.backend._values import Kind

#: As ``expect``: the key must not exist. Any other text is the version that it must have.
VACANT: Final = "<vacant>"


#: The status for an ``expect`` that does not hold.
UNMET: Final = 412


class Attributes(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that an object has besides its content."""

    #: ``content-type`` and its like. Storage ignores the names that it does not know.
    headers: dict[str, str] = {}
    metadata: dict[str, str] = {}
    mode: int | None = None
    tags: dict[str, str] = {}


@final
class Stat(Struct, frozen=True, kw_only=True, gc=False):
    """An object. An adapter gives its ``size``, ``version`` and ``attributes``.

    With ``modified`` too, ``Store.read(before=...)`` can vouch for a file that the history does not
    know. The other fields are for the built-in drivers.
    """

    kind: Kind = Kind.FILE
    size: int = 0
    version: str = ""
    #: ``None`` if the request does not tell them.
    attributes: Attributes | None = None
    #: When it was written, in seconds since the epoch, if the storage tells.
    modified: float | None = None
    #: If false, ``attributes`` is partial, and the rest takes another request.
    complete: bool = True
    tagged: bool = False
    #: The user metadata, from a listing that tells it.
    metadata: dict[str, str] | None = None
    #: Where a version can recur: when it was written, and from a listing whether that was so
    #: lately that another write could still get the same time.
    written: str = ""
    recent: bool = False
    #: Why it could not be put back as it is, and what to do.
    obstacle: str = ""


class RequestError(Exception):
    """A request failed. ``status`` is in HTTP's terms, and ``None`` if there was no reply."""

    def __init__(
        self, status: int | None, cause: str, *, transient: bool | None = None, advice: str = ""
    ) -> None:
        super().__init__(cause)
        self.status = status
        self.advice = advice
        if transient is None:
            transient = status in (None, 408, 429, 500, 502, 503, 504)
        self.transient = transient


class Upload(abc.ABC):
    """A large object in the making. Nothing of it shows until it is completed."""

    #: What ``Adapter.abandon`` needs, if the storage would keep the parts otherwise.
    token: str | None = None
    #: How many bytes ``borrow`` has taken, and the size of each further part, if it matters.
    borrowed = 0
    part = 0

    def borrow(self, source: str, stat: Stat, more: int) -> Sequence[Callable[[], None]] | None:
        """The requests that make a stored object the first parts, if the server can do that.

        ``more`` is the number of bytes that will follow the object's.
        """
        return None

    def gather(self) -> Sequence[Callable[[], None]]:
        """Requests between the last part and ``complete``. Called until it returns none."""
        return ()

    @abc.abstractmethod
    def add(self, index: int, data: bytes) -> None:
        """Send a part. They are numbered from 0, after whatever was borrowed."""

    @abc.abstractmethod
    def complete(self, expect: str | None) -> str:
        """Make the object, and return its version."""
