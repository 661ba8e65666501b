"""Watches requests where they leave the process.

The cloud clients queue requests and send some twice. Only here can one tell whether a request was
sent at all, whether each copy was answered, and whether the lease still held when it left.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final, TypeVar

from saga_overlay.backend import RequestError, cancellation
from saga_overlay_backends.fsspec._drivers.base import BAD_INPUT

if TYPE_CHECKING:
    import aiohttp

_T = TypeVar("_T")
_current: ContextVar[Attempt | None] = ContextVar("attempt", default=None)

#: A gateway that gives up says nothing about the server behind it.
GATEWAY_FAILURES: Final = (502, 504)


class HeldBackError(RequestError):
    """It says nothing about the server."""


@dataclass
class Attempt:
    allowed: Callable[[], bool]
    #: Seconds after which to give the request up, where the client lets us.
    timeout: float | None = None
    #: Whether the client's requests pass this module. If not, the counts say nothing.
    watched: bool = False
    sent: int = 0
    answered: int = 0

    def check(self) -> None:
        if not self.allowed():
            raise HeldBackError(None, "the lease ran out before the request was sent")

    def sending(self) -> None:
        self.check()
        self.sent += 1


@contextlib.contextmanager
def attempt(allowed: Callable[[], bool], timeout: float | None = None) -> Iterator[Attempt]:
    """Counts the requests that this thread makes, and holds back those that are not allowed."""
    token = _current.set(watch := Attempt(allowed, timeout))
    try:
        yield watch
    finally:
        _current.reset(token)


def aside() -> contextlib.AbstractContextManager[Attempt]:
    """For requests made on the way to the one that is being counted."""
    return attempt(lambda: True)


def current() -> Attempt:
    return _current.get() or Attempt(lambda: True)


def run(
    loop: asyncio.AbstractEventLoop,
    request: Callable[[], Awaitable[_T]],
    translate: Callable[[Exception], RequestError],
) -> _T:
    """Make a request on fsspec's own event loop, whichever loop the user runs."""
    watch = _current.get()

    async def task() -> _T:
        _current.set(watch)
        async with asyncio.timeout(watch.timeout if watch else None):
            return await request()

    reply = asyncio.run_coroutine_threadsafe(task(), loop)
    try:
        with cancellation.get().calling(reply.cancel):
            return reply.result()
    except RequestError:
        raise
    except Exception as error:
        failure = translate(error)
    cancellation.get().check()
    raise failure  # Without the client's error, which holds the signed request.


def watch(session: aiohttp.ClientSession) -> None:
    if _tracer() not in session.trace_configs:
        session.trace_configs.append(_tracer())


def no_reply(error: Exception) -> RequestError:
    """For an error that carries no status. Only the network's are worth a retry."""
    import aiohttp

    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, RequestError):
            return cause
        if isinstance(cause, aiohttp.ClientError | OSError):
            return RequestError(None, f"{type(cause).__name__}: {cause}".removesuffix(": "))
        cause = cause.__cause__ or cause.__context__
    status = BAD_INPUT if isinstance(error, TypeError) and not current().sent else None
    return RequestError(status, f"{type(error).__name__}: {error}", transient=False)


@functools.cache
def _tracer() -> aiohttp.TraceConfig:
    import aiohttp

    async def started(*_: Any) -> None:
        current().watched = True

    async def headers(*_: Any) -> None:
        current().sending()

    async def chunk(*_: Any) -> None:
        current().check()

    async def ended(_session: Any, _context: Any, reply: Any) -> None:
        current().answered += reply.response.status not in GATEWAY_FAILURES

    tracer = aiohttp.TraceConfig()
    tracer.on_request_start.append(started)
    tracer.on_request_headers_sent.append(headers)
    tracer.on_request_chunk_sent.append(chunk)
    tracer.on_request_end.append(ended)
    tracer.on_request_redirect.append(ended)
    tracer.freeze()
    return tracer
