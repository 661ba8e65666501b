"""``async with`` blocks that stay sound when their owner does not leave them in good order."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Generic, ParamSpec, TypeVar, cast

from saga_overlay._model.errors import TransactionClosedError
from saga_overlay._runtime.interrupts import Dropped

_P = ParamSpec("_P")
_T = TypeVar("_T")


def block(
    function: Callable[_P, AsyncIterator[_T]],
) -> Callable[_P, AbstractAsyncContextManager[_T]]:
    """As :func:`contextlib.asynccontextmanager`, but the block is left only by its owner.

    An event loop that shuts down closes all the async generators that it knows at once, so nested
    blocks would end in any order, and twice. And a forked child would end its parent's.
    """

    @functools.wraps(function)
    def make(*args: _P.args, **kwargs: _P.kwargs) -> AbstractAsyncContextManager[_T]:
        return _Block(cast(AsyncGenerator[_T, None], function(*args, **kwargs)))

    return make


def forked() -> TransactionClosedError:
    return TransactionClosedError(
        "this was opened by the process that this one was forked from; "
        "open the store again here, or hand the data to that process"
    )


class _Block(Generic[_T]):
    def __init__(self, generator: AsyncGenerator[_T, None]) -> None:
        self._generator = generator
        self._pid = os.getpid()

    async def __aenter__(self) -> _T:
        self._pid, hooks = os.getpid(), sys.get_asyncgen_hooks()
        # A generator takes the thread's hooks as its first step is made, before that runs.
        sys.set_asyncgen_hooks(None, functools.partial(_drop, self._pid))
        try:
            entering = anext(self._generator)
        finally:
            sys.set_asyncgen_hooks(*hooks)
        return await _Step(entering)

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if os.getpid() != self._pid:
            if error is None:
                raise forked()
            return
        try:
            await _Step(anext(self._generator) if error is None else self._generator.athrow(error))
        except StopAsyncIteration:
            pass
        except BaseException as raised:
            # A generator turns a StopIteration that passes through it into a RuntimeError.
            stop = isinstance(error, StopIteration | StopAsyncIteration)
            if raised is not error and not (stop and raised.__cause__ is error):
                raise
        if error is not None:
            error.__traceback__ = traceback


class _Step(Generator[Any, Any, _T]):
    """Runs a generator to its next ``yield``. Before Python 3.13 a close would not reach it."""

    def __init__(self, step: Coroutine[Any, Any, _T]) -> None:
        self._step = step

    def __await__(self) -> Generator[Any, Any, _T]:
        return self

    def send(self, value: Any, /) -> Any:
        return self._step.send(value)

    def throw(self, *error: Any) -> Any:
        return self._step.throw(*error)

    def close(self) -> None:
        with contextlib.suppress(GeneratorExit, StopAsyncIteration, StopIteration):
            self._step.throw(Dropped())


def _drop(pid: int, generator: AsyncGenerator[Any, Any]) -> None:
    """Unwind a block that is being collected."""
    if os.getpid() == pid and not sys.is_finalizing():
        with contextlib.suppress(GeneratorExit, StopAsyncIteration, RuntimeError):
            generator.athrow(Dropped()).send(None)
