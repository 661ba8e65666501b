"""Drives a user's :class:`Adapter`, which knows nothing of roots, leases or requests in flight."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from saga_overlay.backend import Adapter, Attributes, Kind, RequestError, SagaError, Stat, Upload
from saga_overlay_backends.fsspec._drivers import wire
from saga_overlay_backends.fsspec._drivers.base import PLAIN, BucketDriver, Skip, WholeUpload

_T = TypeVar("_T")


class Adapted(BucketDriver):
    def __init__(self, adapter: Adapter, root: str) -> None:
        super().__init__(adapter, f"bucket/{root}".rstrip("/"))
        self._adapter = adapter

    @property
    def server(self) -> str:
        return self._adapter.location

    def head(self, key: str) -> Stat | None:
        stat = _request(lambda: self._adapter.head(self.prefix + key))
        return stat and _described(stat)

    def get(self, key: str, start: int, end: int) -> tuple[Stat, bytes] | None:
        found = _request(lambda: self._adapter.get(self.prefix + key, start, end))
        return found and (_described(found[0]), found[1])

    def page(
        self, prefix: str, most: int, token: str | None, skip: Skip | None
    ) -> tuple[dict[str, Stat], str | None]:
        keys, token = _request(lambda: self._adapter.page(self.prefix + prefix, most, token))
        listed = [self.listed(name, stat.size, stat.version) for name, stat in keys.items()]
        # If a name is both a directory and a file, the file is what counts.
        listed.sort(key=lambda item: item[1].kind is Kind.FILE)
        # Where a version can recur, a listing never proves that an object was not rewritten.
        recent = not self._adapter.unique_versions
        return {key: replace(stat, recent=recent) for key, stat in listed}, token

    def put(
        self, key: str, data: bytes, attributes: Attributes, expect: str | None, scratch: str
    ) -> str:
        return _write(lambda: self._adapter.put(self.prefix + key, data, attributes, expect))

    def delete(self, key: str, expect: str | None) -> None:
        _write(lambda: self._adapter.delete(self.prefix + key, expect))

    def copy(self, source: str, stat: Stat, key: str, attributes: Attributes) -> str | None:
        source, key = self.prefix + source, self.prefix + key
        copied = _request(lambda: self._adapter.copy(source, stat.version, key, attributes))
        return "" if copied else None

    def start(self, key: str, attributes: Attributes, scratch: str) -> Upload:
        if upload := _request(lambda: self._adapter.start(self.prefix + key, attributes)):
            return _Upload(upload)
        return WholeUpload(lambda data, expect: self.put(key, data, attributes, expect, scratch))

    def abandon(self, key: str, token: str) -> None:
        _request(lambda: self._adapter.abandon(self.prefix + key, token))


class _Upload(Upload):
    def __init__(self, upload: Upload) -> None:
        self._upload = upload
        self.token, self.part = upload.token, upload.part

    def add(self, index: int, data: bytes) -> None:
        _request(lambda: self._upload.add(index, data))

    def complete(self, expect: str | None) -> str:
        return _write(lambda: self._upload.complete(expect))


def _described(stat: Stat) -> Stat:
    return stat if stat.attributes else replace(stat, attributes=PLAIN)


def _request(send: Callable[[], _T]) -> _T:
    try:
        return send()
    except (RequestError, SagaError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        failure = RequestError(None, cause, transient=isinstance(error, OSError))
    raise failure  # The client's own error is left out, since it may hold a signed request.


def _write(send: Callable[[], _T]) -> _T:
    """A write counts as sent from the moment that the adapter is called, until it is answered."""
    attempt = wire.current()
    attempt.watched = True
    attempt.sending()
    try:
        result = _request(send)
    except RequestError as error:
        attempt.answered += error.status not in (None, *wire.GATEWAY_FAILURES)
        raise
    attempt.answered += 1
    return result
