"""Runs the async API from blocking code, under the same cancellation contract."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, ParamSpec, TypeVar

import anyio

from saga_overlay._api.gate import savepoints
from saga_overlay._api.streams import Bytes
from saga_overlay._model.errors import RecoveryRequiredError
from saga_overlay._runtime.interrupts import Shield
from saga_overlay._runtime.loop_thread import LoopThread, store_closed

_P = ParamSpec("_P")
_T = TypeVar("_T")


@contextlib.contextmanager
def open_bridge() -> Iterator[Bridge]:
    loop = LoopThread("saga-overlay-sync")
    try:
        yield Bridge(loop)
    except BaseException:
        loop.close(cancel=True)
        raise
    loop.close(cancel=False)


class Bridge:
    def __init__(self, loop: LoopThread) -> None:
        self._loop = loop

    def call(self, work: Callable[_P, Awaitable[_T]], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """What a signal handler raises, as for Ctrl-C, cancels the work and is raised after it."""
        outcome: Future[_T] = Future()
        ended = threading.Event()
        scopes: list[anyio.CancelScope] = []
        interrupt: BaseException | None = None
        claim = threading.Lock()
        # Each call is a task of its own, so the caller's savepoints travel there and back.
        inside = savepoints.get()

        async def run() -> None:
            nonlocal inside
            if not claim.acquire(blocking=False):
                return
            savepoints.set(inside)
            try:
                with anyio.CancelScope() as scope:
                    scopes.append(scope)
                    if interrupt is not None:
                        scope.cancel()
                    outcome.set_result(await work(*args, **kwargs))
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                inside = savepoints.get()

        def cancel() -> None:
            for scope in scopes:
                scope.cancel()

        self._loop.check_caller()
        try:
            self._loop.start(run, ended.set)
        except BaseException as error:
            if claim.acquire(blocking=False):
                raise  # The work has not begun, and now never will.
            interrupt = error
        while not ended.is_set():
            try:
                if interrupt is not None:
                    self._loop.call_soon(cancel)
                ended.wait()
            except BaseException as error:
                interrupt = error
        savepoints.set(inside)
        failure = outcome.exception() if outcome.done() else store_closed()
        if interrupt is not None and not isinstance(failure, RecoveryRequiredError):
            raise interrupt
        if failure is not None:
            raise failure
        return outcome.result()

    @contextlib.contextmanager
    def enter(self, block: AbstractAsyncContextManager[_T]) -> Iterator[_T]:
        """For blocks that hold no cancel scope, since they start and end in different tasks."""
        entered: list[_T] = []

        async def start() -> None:
            entered.append(await block.__aenter__())

        try:
            self.call(start)
            yield entered[0]
        except GeneratorExit:
            # A block that is not left here is rolled back as it is collected.
            if entered and self._loop.may_wait_in_finalizer():
                self.call(block.__aexit__, GeneratorExit, GeneratorExit(), None)
            raise
        except BaseException as error:
            if entered and self._loop.is_alive():
                self.call(block.__aexit__, type(error), error, error.__traceback__)
            raise
        self.call(block.__aexit__, None, None, None)


def iterate(data: Any) -> Any:
    """Make a plain iterable async, without blocking the event loop. Other data passes through."""

    async def pieces(iterator: Iterator[bytes]) -> AsyncIterator[bytes]:
        end = object()
        while True:
            shield = Shield()
            try:
                piece: Any = await shield.thread(lambda: next(iterator, end))
            finally:
                shield.reraise()
            if piece is end:
                return
            yield piece

    if isinstance(data, Bytes | os.PathLike | Mapping) or not isinstance(data, Iterable):
        return data
    return pieces(iter(data))
