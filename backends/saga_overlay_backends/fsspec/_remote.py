"""A root in a remote storage: its requests, retried, and with their outcome settled."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, Protocol, TypeVar

from msgspec import Struct

from saga_overlay.backend import (
    UNMET,
    InvalidInputError,
    NotFoundError,
    RefusedError,
    RequestError,
    Stat,
    StorageError,
)
from saga_overlay_backends.fsspec._drivers import wire
from saga_overlay_backends.fsspec._drivers.base import BAD_INPUT, NO_BUCKET, REFUSED, Driver, Skip
from saga_overlay_backends.fsspec._pool import fan_out
from saga_overlay_backends.fsspec._retries import Link, now

_T = TypeVar("_T")
_R = TypeVar("_R")

#: An object up to this size is handled in memory.
SMALL: Final = 1 << 20

_ADVICE: Final = {
    None: "check the endpoint, the credentials and the network",
    401: "check the credentials",
    501: "this storage cannot do that, so choose another",
    403: "check the credentials and their permissions",
}


class Features(Struct, frozen=True, kw_only=True):
    """What the probe saw the server do."""

    creates: bool = False
    #: It does so for what is written in one request, as a record is.
    creates_whole: bool = False
    swaps: bool = False
    deletes: bool = False
    metadata: bool = False
    joins: bool = False
    #: It enforces the conditions of a copy, on its source and on its target.
    copies: bool = False
    #: Such a copy keeps its source's headers and metadata, even if it is given others.
    copies_inherit: bool = False
    atomic: bool = False
    backslashes: bool = True
    #: The conditions that it turns down, of create, swap and delete. The others are sent even if
    #: it was seen to ignore them, since it may do so for large uploads only.
    refused: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class Fence(Protocol):
    """A lease, as a write sees it."""

    def holds(self) -> bool: ...
    def ensure(self) -> None: ...


class UnmetError(Exception):
    """The key is not as the write expected, and does not hold what the write sent."""


class RejectedError(RefusedError):
    """The server turned a request down for good."""

    status: int | None = None


@dataclass
class WriteStatus:
    """What became of one write, as far as its sender can know."""

    #: It did take effect, or it may have.
    effect: bool = False
    #: Copies of it that were never answered, and may yet arrive.
    in_flight: int = 0
    #: When its latest copy left.
    sent_at: float = 0.0
    #: The lease ran out while it was under way.
    late: bool = False


class Remote:
    def __init__(
        self, driver: Driver, location: str, scrub: Callable[[str], str], patience: float
    ) -> None:
        """``patience`` is the seconds of an outage that it sits out."""
        self.driver = driver
        self.location = location
        self.features = Features()
        self._scrub = scrub
        self._buffers = threading.BoundedSemaphore(4)
        #: The keys that were found for the names of backups.
        self.hidden: dict[str, str] = {}
        self.link = Link(patience, driver.memory)

    def at(self, path: str) -> Remote:
        """The same storage from another root, which is below this one or at ``..``."""
        location = self.location.removesuffix("/")
        for name in path.split("/"):
            location = location.rpartition("/")[0] if name == ".." else f"{location}/{name}"
        other = copy.copy(self)
        other.driver, other.location, other.hidden = self.driver.at(path), location, {}
        return other

    def url(self, key: str) -> str:
        return f"{self.location.removesuffix('/')}/{key}"

    def each(self, work: Callable[[_T], _R], items: Sequence[_T], width: int = 0) -> list[_R]:
        return fan_out(work, items, width or self.driver.width, self.location)

    def together(self, *calls: Callable[[], object]) -> None:
        self.each(lambda call: call(), calls)

    def buffer(self, size: int) -> contextlib.AbstractContextManager[object]:
        """Hold it around a request with a large body. That is what bounds the memory."""
        return self._buffers if size > SMALL else contextlib.nullcontext()

    def head(self, key: str) -> Stat | None:
        return self.repeat("read", key, lambda: self.driver.head(key))

    def describe(self, key: str, stat: Stat | None) -> Stat | None:
        """With all of its attributes. It may be of a later version."""
        if stat is not None and stat.attributes is None:
            stat = self.head(key)
        if (partial := stat) is None or partial.complete:
            return stat
        return self.repeat("read", key, lambda: self.driver.describe(key, partial))

    def get(self, key: str, start: int = 0, end: int = SMALL) -> tuple[Stat, bytes] | None:
        def request() -> tuple[Stat, bytes] | None:
            try:
                return self.driver.get(key, start, end)
            except RequestError as error:
                if error.status != 416:
                    raise
            # There is nothing in the range, as with any range of an empty object.
            if (stat := self.driver.head(key)) and stat.size > start:
                raise RequestError(503, "it changed while it was read")
            return stat and (stat, b"")

        found = self.repeat("read", key, request)
        self.link.note_answer()
        return found

    def list(self, prefix: str, skip: Skip | None = None) -> dict[str, Stat]:
        return self.some(prefix, None, skip)[0]

    def some(
        self, prefix: str, most: int | None, skip: Skip | None = None
    ) -> tuple[dict[str, Stat], bool]:
        """At least ``most`` keys, if there are so many, and whether those are all."""
        found: dict[str, Stat] = {}
        token: str | None = None

        def page() -> tuple[dict[str, Stat], str | None]:
            return self.driver.page(prefix, min(1000, most or 1000), token, skip)

        while True:
            keys, token = self.repeat("list", prefix, page)
            self.link.note_answer()
            for key, stat in keys.items():
                if not (key in found and found[key].version):
                    found[key] = stat
            if token is None or (most is not None and len(found) >= most):
                return found, token is None

    def discard(self, keys: Sequence[str]) -> None:
        """Delete private objects, in any order."""
        size = self.driver.deletable
        self.each(
            lambda some: self.repeat("delete", some[0], lambda: self.driver.delete_all(some)),
            [keys[start : start + size] for start in range(0, len(keys), size)],
        )

    def repeat(self, verb: str, key: str, request: Callable[[], _T]) -> _T:
        """For a request that does no harm if it takes effect twice, or late."""
        again = self.link.retries()
        while True:
            try:
                return self.link.send(request)
            except RequestError as error:
                failure = error
            if not again(failure):
                break
        raise self._explain(verb, key, failure, certain=not failure.transient)

    def write(
        self,
        key: str,
        request: Callable[[], str],
        landed: Callable[[], Stat | None],
        *,
        fence: Fence | None = None,
        write_status: WriteStatus | None = None,
        verb: str = "write",
        unchanged: Callable[[], bool] = lambda: True,
    ) -> str:
        """Make a request take effect once, and return the version that it made.

        A retry fails against its own first copy, so after any doubt ``landed`` is asked whether
        the key holds what was sent, and if not, ``unchanged`` whether it was written at all.
        Raises :class:`UnmetError` for a rival's write, and :class:`RefusedError` only if nothing
        can have been written.
        """
        write_status, again = write_status or WriteStatus(), self.link.retries()
        while True:
            if fence is not None:
                fence.ensure()
            began = now()
            with wire.attempt(fence.holds if fence else lambda: True) as attempt:
                try:
                    version = self.link.send(request)
                    write_status.effect = True
                    return version
                except RequestError as error:
                    failure = error
                finally:
                    write_status.in_flight += max(attempt.sent - attempt.answered, 0)
                    write_status.sent_at = (
                        began if attempt.sent or not attempt.watched else write_status.sent_at
                    )
                    write_status.late |= bool(attempt.sent and fence and not fence.holds())
            status = failure.status
            # A reply can break off after its head, while the server is still at work.
            cut_off = status is None and 0 < attempt.sent == attempt.answered
            # If nothing watched it leave, it may be on its way whenever no answer came.
            unanswered = status in (None, *wire.GATEWAY_FAILURES) and failure.transient
            write_status.in_flight += cut_off or (unanswered and not attempt.watched)
            broke = (status or 0) >= 500
            doubtful = write_status.effect or bool(write_status.in_flight) or broke or status == 409
            if doubtful or status == UNMET:
                earlier, write_status.effect = write_status.effect, doubtful
                if (stat := landed()) is not None and (doubtful or attempt.sent):
                    write_status.effect = True
                    write_status.in_flight -= (
                        bool(write_status.in_flight) and not broke and status != 409
                    )
                    return stat.version
                # It may have landed, and been overwritten since.
                write_status.effect = (
                    earlier or bool(write_status.in_flight) or (broke and not unchanged())
                )
            if failure.status == UNMET:
                raise UnmetError(key)
            if not again(failure):
                break
        raise self._explain(verb, key, failure, certain=not write_status.effect)

    def _explain(self, verb: str, key: str, failure: RequestError, *, certain: bool) -> Exception:
        cause = self._scrub(str(failure))
        if failure.status == NO_BUCKET:
            return NotFoundError(
                f"the bucket of {self.location!r} does not exist ({cause}); "
                "check its name, or create it"
            )
        if failure.status == BAD_INPUT:
            return InvalidInputError(
                f"cannot {verb} {self.url(key)!r}: {cause}; check the URL and the storage options"
            )
        if failure.status == 401:
            self.driver.memory[REFUSED] = True
        advice = failure.advice or _ADVICE.get(failure.status, "check the storage and try again")
        message = f"cannot {verb} {self.url(key)!r}: {cause}; {advice}"
        if not certain:
            return StorageError(message)
        if failure.status is None or failure.transient:
            return RefusedError(message)  # It says nothing of what this client may do.
        rejection = RejectedError(message)
        rejection.status = failure.status
        return rejection
