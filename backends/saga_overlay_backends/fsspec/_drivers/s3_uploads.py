"""A multipart upload. Its parts are equal, and the last is no larger, as Cloudflare R2 demands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Protocol

from saga_overlay.backend import RequestError, Stat, Upload

#: The most that one request copies, so that it is answered before the client gives up.
COPY: Final = 64 << 20
_MOST_PARTS: Final = 10_000


class _Requests(Protocol):
    """The part of the S3 driver that an upload uses."""

    part: int

    def call(self, method: str, key: str | None, **arguments: Any) -> Any: ...
    def copying(self, method: str, key: str, source: str, stat: Stat, **arguments: Any) -> Any: ...
    def write(self, method: str, key: str, expect: str | None, **arguments: Any) -> str: ...
    def receipt(self, part: Mapping[str, Any]) -> dict[str, str]: ...


class Multipart(Upload):
    def __init__(self, driver: _Requests, key: str, token: str) -> None:
        self._driver = driver
        self._key = key
        self.token = token
        self._copied = 0
        self._parts: dict[int, dict[str, str]] = {}

    def borrow(self, source: str, stat: Stat, more: int) -> Sequence[Callable[[], None]] | None:
        """The few bytes that are left over from equal parts go through the client."""
        if more <= self._driver.part:
            count = min(-(-stat.size // COPY), 1000)
        else:  # What follows is held in memory a part at a time.
            count = max(stat.size // max(self._driver.part, (stat.size + more) // 8000), 1)
        if (stat.size + more) // (part := stat.size // count) >= _MOST_PARTS:
            return None
        self._copied, self.part, self.borrowed = count, part, count * part

        def copy(index: int) -> None:
            span = f"bytes={index * part}-{(index + 1) * part - 1}"
            reply = self._driver.copying(
                "upload_part_copy",
                self._key,
                source,
                stat,
                UploadId=self.token,
                PartNumber=index + 1,
                **({"CopySourceRange": span} if count > 1 else {}),
            )
            if not (result := reply.get("CopyPartResult", {})).get("ETag"):
                raise RequestError(501, "the server does not copy parts")
            self._parts[index + 1] = self._driver.receipt(result)

        return [functools.partial(copy, index) for index in range(count)]

    def add(self, index: int, data: bytes) -> None:
        number = self._copied + index + 1
        reply = self._driver.call(
            "upload_part", self._key, UploadId=self.token, PartNumber=number, Body=data
        )
        self._parts[number] = self._driver.receipt(reply)

    def complete(self, expect: str | None) -> str:
        parts = [{"PartNumber": n, **part} for n, part in sorted(self._parts.items())]
        return self._driver.write(
            "complete_multipart_upload",
            self._key,
            expect,
            UploadId=self.token,
            MultipartUpload={"Parts": parts},
        )
