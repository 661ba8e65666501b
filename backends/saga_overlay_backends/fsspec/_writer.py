"""Writes whole objects for one transaction, under its lease and in bounded memory."""

from __future__ import annotations

import functools
import secrets
import time
from collections.abc import Callable
from typing import Final, TypeAlias

import msgspec

from saga_overlay.backend import (
    UNMET,
    VACANT,
    Attributes,
    ConflictError,
    ConflictReason,
    RequestError,
    Stat,
    Tick,
    Upload,
    no_tick,
)
from saga_overlay_backends.fsspec._blobs import source_of_copy
from saga_overlay_backends.fsspec._content import Content, Stored, cut, size_of
from saga_overlay_backends.fsspec._displaced import Displaced
from saga_overlay_backends.fsspec._drivers import wire
from saga_overlay_backends.fsspec._remote import (
    SMALL,
    Fence,
    RejectedError,
    UnmetError,
    WriteStatus,
)
from saga_overlay_backends.fsspec._retries import now
from saga_overlay_backends.fsspec._state import State

_MOST_PARTS: Final = 8000
_FORBIDDEN: Final = (400, 403, 405, 501)

#: The one request that makes a staged write visible. It takes the condition to send.
Send: TypeAlias = Callable[[str | None], str]


class Writer:
    def __init__(self, state: State, fence: Fence) -> None:
        self.state = state
        self.remote = state.remote
        self.fence: Fence | None = fence
        #: Until then a write that was never answered may still arrive.
        self.quiet_at = 0.0
        #: Only a listing can tell what it has left in the state directory.
        self.untidy = not self.remote.driver.versioned
        #: The key and token of each upload that it began, unless that is known to be complete.
        self.unfinished: set[tuple[str, str]] = set()
        #: The keys of the records that it has left of its uploads.
        self.upload_records: set[str] = set()
        self.displaced = Displaced(state)
        #: When the storage's clock has moved on from all writes so far, once that is needed.
        self.ticked_at: float | None = None

    def outlast_tick(self) -> None:
        """Before a write that gives or takes an executable bit.

        With the same content it gets the same version, so only its time can tell it from the
        write before, to an index.
        """
        self.ticked_at = until = self.ticked_at or now() + self.remote.driver.tick
        time.sleep(max(until - now(), 0))

    def wait_for_quiet(self) -> None:
        time.sleep(max(self.quiet_at - now(), 0))

    def account(self, write_status: WriteStatus) -> None:
        """A request has the lease that it left under, and then the grace period, to arrive in."""
        if write_status.in_flight:
            lease = self.state.lease
            self.quiet_at = max(self.quiet_at, max(write_status.sent_at + lease, now()) + lease)

    def stage(
        self, key: str, content: Content, attributes: Attributes, tick: Tick = no_tick
    ) -> Send:
        """Do all of a write that does not show."""
        if (blob := source_of_copy(self.remote, content, attributes)) is None:
            return self._stage_content(key, content, attributes, tick)
        otherwise: Send | None = None

        def copy(expect: str | None) -> str:
            nonlocal otherwise
            if otherwise is None:
                try:
                    # A few long copies at a time, so that each is over well within a lease.
                    with self.remote.buffer(
                        len(blob) if len(blob) > self.remote.driver.whole else 0
                    ):
                        return self.remote.driver.publish_copy(
                            blob.key, blob.stat, key, attributes, expect
                        )
                except RequestError as error:
                    # A bucket's policy can forbid a copy here that it allows where the probe ran.
                    if error.transient or error.status not in _FORBIDDEN:
                        raise
                with wire.aside():
                    otherwise = self._stage_content(key, content, attributes, tick)
            return otherwise(expect)

        return copy

    def _stage_content(
        self, key: str, content: Content, attributes: Attributes, tick: Tick
    ) -> Send:
        remote, size = self.remote, size_of(content)
        if size <= remote.driver.whole and not self._is_joinable(content):

            def put(expect: str | None) -> str:
                with remote.buffer(size):
                    with wire.aside():
                        data = cut(content, 0, size)
                    return remote.driver.put(key, data, attributes, expect, self.state.scratch)

            return put
        upload, spoiled = self._upload(key, content, attributes, tick), False

        def complete(expect: str | None) -> str:
            nonlocal upload, spoiled
            if spoiled:
                with wire.aside():
                    upload, spoiled = self._upload(key, content, attributes, tick), False
            try:
                version = upload.complete(expect)
            except RequestError as error:
                # S3 wants a new upload after it has turned one down for a rival's request.
                spoiled = error.status == 409 and upload.token is not None
                raise
            self.unfinished.discard((key, upload.token or ""))
            return version

        return complete

    def swap(
        self,
        key: str,
        send: Send | None,
        expect: str,
        *,
        unchanged: Callable[[], bool],
        landed: Callable[[], Stat | None],
        write_status: WriteStatus,
        sha256: str | None,
    ) -> str:
        """Write a key, or with no ``send`` delete it, if it is still as expected.

        Where the server would ignore the condition, ``unchanged`` is asked just before. Where it
        can keep what is displaced, that must turn out to have the digest ``sha256``.
        """
        remote, features = self.remote, self.remote.features
        kind = "delete" if send is None else "create" if expect == VACANT else "swap"
        enforced = {"delete": features.deletes, "create": features.creates, "swap": features.swaps}
        condition = None if kind in features.refused else expect
        held: list[str] = []
        holds = remote.driver.displaces and sha256 is not None

        def request() -> str:
            with wire.aside():
                if not (enforced[kind] or unchanged()):
                    raise RequestError(UNMET, "it has changed")
            if send is not None:
                if holds:
                    self.displaced.link(key, held)
                return send(condition)
            if holds:
                self.displaced.remove(key, held)
            else:
                remote.driver.delete(key, condition)
            return ""

        try:
            verb = "delete" if send is None else "write"
            version = remote.write(
                key,
                request,
                landed,
                fence=self.fence,
                write_status=write_status,
                verb=verb,
                unchanged=unchanged,
            )
            if held and not self.displaced.was(held[0], sha256):
                self.displaced.put_back(held[0], key, self.fence, replacing=send is not None)
                write_status.effect = bool(write_status.in_flight)
                raise UnmetError(key)
            return version
        except UnmetError:
            raise ConflictError(ConflictReason.DRIFT, [key]) from None
        finally:
            self.account(write_status)

    def save(
        self, key: str, content: Content, attributes: Attributes, tick: Tick = no_tick
    ) -> str | None:
        """Write a private key. A whole object is copied on the server, if it can be.

        Returns its version, or "" if no reply told that. ``None`` says that it is not final: a
        request that got no answer may yet arrive, and give the same content another version.
        """
        remote, source = self.remote, content[0] if len(content) == 1 else None
        status = WriteStatus()

        def copy(source: Stored) -> str | None:
            status.in_flight += 1
            copied = remote.driver.copy(source.key, source.stat, key, attributes)
            status.in_flight -= 1
            return copied

        try:
            if isinstance(source, Stored):
                version = remote.repeat("copy", source.key, functools.partial(copy, source))
                if version is not None:
                    return None if status.in_flight else version
        except RejectedError as error:
            status.in_flight -= 1
            # A server that will not copy may still let the bytes through the client.
            if error.status == UNMET and isinstance(source, Stored):
                raise ConflictError(ConflictReason.DRIFT, [source.key]) from None
        send = self.stage(key, content, attributes, tick)

        def landed() -> Stat | None:
            stat = remote.head(key)
            return stat if stat and stat.size == size_of(content) else None

        try:
            remote.write(key, lambda: send(None), landed, write_status=status)
        except UnmetError:
            raise ConflictError(ConflictReason.DRIFT, [getattr(source, "key", key)]) from None
        return None if status.in_flight else ""

    def _is_joinable(self, content: Content) -> bool:
        first = content[0] if content else None
        return (
            isinstance(first, Stored)
            and self.remote.features.joins
            # The least size of a part does not hold for the last one.
            and len(first) >= (self.remote.driver.joinable if len(content) > 1 else SMALL + 1)
        )

    def _upload(self, key: str, content: Content, attributes: Attributes, tick: Tick) -> Upload:
        remote, state, self.untidy = self.remote, self.state, True
        width = remote.driver.upload_width
        upload = remote.repeat(
            "write", key, lambda: remote.driver.start(key, attributes, state.scratch)
        )
        if (token := upload.token) is not None:
            self.unfinished.add((key, token))
            self.upload_records.add(marker := state.data(f"upload-{secrets.token_hex(6)}"))
            state.put(marker, state.wrap(marker, msgspec.json.encode([key, token])))

        def deliver(request: Callable[[], None]) -> None:
            tick(0)
            remote.repeat("write", key, request)

        first, size = content[0], size_of(content)
        if self._is_joinable(content) and isinstance(first, Stored):
            try:
                requests = upload.borrow(first.key, first.stat, size - len(first))
                remote.each(deliver, requests or (), remote.driver.width // 4)
            except RejectedError as error:
                if error.status == UNMET:
                    raise ConflictError(ConflictReason.DRIFT, [first.key]) from None
                raise
        step = upload.part or max(remote.driver.part, -(-size // _MOST_PARTS))

        def add(start: int) -> None:
            with remote.buffer(step):
                data = cut(content, start, start + step)
                deliver(functools.partial(upload.add, (start - upload.borrowed) // step, data))

        remote.each(add, range(upload.borrowed, size, step), width)
        while requests := upload.gather():
            try:
                remote.each(deliver, requests, width)
            except RejectedError as error:
                if error.status == UNMET:
                    raise ConflictError(ConflictReason.DRIFT, [key]) from None
                raise
        return upload
