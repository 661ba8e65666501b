"""The cancellation contract: work that has started is waited for, never abandoned.

An anyio shield does not stop ``Task.cancel()`` or ``asyncio.timeout()``. They would leave a worker
thread running, and its write could land after the rollback. So all I/O goes through
:class:`Shield`, which absorbs cancellations and Ctrl-C while it waits and raises them afterwards.
This is the only module that tells asyncio from trio.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import math
import sys
import threading
import traceback
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Final, TypeAlias, TypeVar

import anyio
import anyio.lowlevel

from saga_overlay._model.errors import SagaError, StorageError, redact
from saga_overlay.backend import Cancellation, Pools, cancellation

_T = TypeVar("_T")
_Start: TypeAlias = Callable[[Callable[[], None]], Any]

#: Seconds that async compensations get to finish once the rollback has been interrupted.
PATIENCE: Final = 30.0

_tasks: set[asyncio.Task[None]] = set()
_workers = Pools(32, "saga-overlay")
_worker = threading.local()


class Dropped(GeneratorExit):
    """Unwinds a block that was collected before it was left."""


def is_dropped(error: BaseException | None = None) -> bool:
    """Whether the running code is being destroyed, and so cannot await anything any more.

    That is so in a coroutine that is closed, and not in an async generator's ``aclose()``.
    """
    error = error or sys.exception()
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, GeneratorExit):
            thrown_in = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
            return isinstance(error, Dropped) or any(
                frame.f_code.co_flags & inspect.CO_COROUTINE for frame in thrown_in
            )
        seen.add(id(error))
        error = error.__context__
    return False


def on_asyncio() -> bool:
    return _asyncio_loop() is not None


def _asyncio_loop() -> asyncio.AbstractEventLoop | None:
    """Outside its tasks a running loop does not count, since it may be a host to trio."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return None
    return None if asyncio.current_task(loop) is None else loop


def loop_caller() -> Callable[[Callable[[], object]], object]:
    """A function that any thread can use to run a callback on this event loop."""
    if (loop := _asyncio_loop()) is not None:
        return loop.call_soon_threadsafe
    import trio

    return trio.lowlevel.current_trio_token().run_sync_soon


class _WhenFreed:
    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        self._then()


class EventLoop:
    """The running event loop, for other threads to refer to."""

    def __init__(self) -> None:
        self._asyncio = loop = _asyncio_loop()
        self._call = loop_caller() if loop is None else loop.call_soon_threadsafe

    def spawn(
        self, work: Callable[[], Coroutine[Any, Any, None]], then: Callable[[], None] = lambda: None
    ) -> None:
        """As :func:`spawn`, from any thread. Raises :class:`RuntimeError` if the loop is closed."""
        # A callback is in no task, so it cannot tell which library runs it.
        start = _spawn_on_trio if self._asyncio is None else _spawn_on_asyncio
        self._call(lambda: start(work, then))

    def call_soon(self, callback: Callable[[], object]) -> None:
        """From any thread. Raises :class:`RuntimeError` if the loop is closed."""
        self._call(callback)

    def is_running(self) -> bool:
        return self._asyncio is None or self._asyncio.is_running()

    def when_over(
        self, before: Callable[[], Awaitable[None]], after: Callable[[], None]
    ) -> Callable[[], None]:
        """Run ``before`` as trio ends, or ``after`` once asyncio is closed.

        Returns a function that ends the watch. On asyncio that calls ``after`` too.
        """
        if self._asyncio is not None:
            # asyncio has no hook for it. But it lets go of its timers as it closes.
            timer = weakref.ref(self._asyncio.call_later(math.inf, _WhenFreed(after)))

            def cancel() -> None:
                if handle := timer():
                    handle.cancel()

            return cancel
        import trio

        async def watch() -> None:
            try:
                await off.wait()
            finally:
                if not off.is_set():
                    await before()

        off = trio.Event()
        with contextlib.suppress(RuntimeError):  # It is ending already.
            trio.lowlevel.spawn_system_task(watch)
        return off.set


def spawn(work: Callable[[], Coroutine[Any, Any, None]], then: Callable[[], None]) -> None:
    """Run ``work``, which must not raise, where the caller's cancellation does not reach."""
    (_spawn_on_asyncio if on_asyncio() else _spawn_on_trio)(work, then)


def _spawn_on_asyncio(
    work: Callable[[], Coroutine[Any, Any, None]], then: Callable[[], None]
) -> None:
    task = asyncio.get_running_loop().create_task(work())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    task.add_done_callback(lambda _: then())


def _spawn_on_trio(work: Callable[[], Coroutine[Any, Any, None]], then: Callable[[], None]) -> None:
    import trio

    async def run() -> None:
        try:
            with trio.CancelScope(shield=True):  # From the end of the run, too.
                await work()
        finally:
            then()

    trio.lowlevel.spawn_system_task(run, context=contextvars.copy_context())


def start_in_worker(work: Callable[[], None]) -> None:
    """For a caller that waits for ``work`` in its own way."""
    _start(work, _workers.at("").submit)


def start_in_background(work: Callable[[], None]) -> None:
    """For work that nobody waits for. Unlike the workers' queue, this is safe in a finalizer."""
    _start(work, lambda run: threading.Thread(target=run, name="saga-overlay", daemon=True).start())


def waiting_shield() -> Shield | None:
    """In a worker thread: the shield that waits for its work."""
    return getattr(_worker, "shield", None)


def _start(work: Callable[[], None], start: _Start) -> None:
    job = [work]

    def once() -> None:
        try:
            mine = job.pop()
        except IndexError:
            return
        mine()

    try:
        start(once)
    except RuntimeError:
        # No thread is to be had, as when the interpreter exits. A rollback must still run.
        once()


def as_saga_error(error: Exception) -> SagaError:
    """Whatever else a backend raises is a failure of the storage."""
    if isinstance(error, SagaError):
        return error
    wrapped = StorageError(
        f"the storage failed: {redact(str(error)) or type(error).__name__}; check it and try again"
    )
    wrapped.__cause__ = error
    return wrapped


class Shield:
    """Waits for work through any number of interruptions, and remembers them for later."""

    def __init__(
        self, cause: BaseException | None = None, *, on_interrupt: Callable[[], None] | None = None
    ) -> None:
        self._on_interrupt = on_interrupt
        self._interrupt: BaseException | None = None
        self._deadline = math.inf
        #: Held while its latest work is in a thread.
        self._busy: threading.Lock | None = None
        if cause is not None:
            self.absorb(cause)

    @property
    def interrupted(self) -> bool:
        return self._interrupt is not None

    def reraise(self) -> None:
        """Raise the interruption that was absorbed, if there was one."""
        if self._interrupt is not None:
            raise self._interrupt

    async def wait(self, done: anyio.Event, *, patient: bool = True) -> None:
        """Wait for ``done``; if not ``patient``, only until the deadline after an interruption."""
        cancelled = anyio.get_cancelled_exc_class()
        while not done.is_set() and (patient or anyio.current_time() < self._deadline):
            if self._interrupt is not None and self._deadline == math.inf:
                self._deadline = anyio.current_time() + PATIENCE
            try:
                if self._interrupt is None:
                    await done.wait()
                else:
                    deadline = math.inf if patient else self._deadline
                    with anyio.CancelScope(shield=True, deadline=deadline):
                        await done.wait()
            except (cancelled, KeyboardInterrupt, SystemExit) as interrupt:
                self.absorb(interrupt)

    def join(self) -> None:
        """Block until its work has left its thread. For when the event loop is gone."""
        if self._busy is not None:
            with self._busy:
                pass

    async def io(self, work: Callable[[], _T], *, at: str = "", start: _Start | None = None) -> _T:
        """Run the library's own blocking work in a worker thread. ``at`` is where it may wait."""
        if is_dropped():

            def clean_up() -> None:
                self.join()
                with contextlib.suppress(Exception):
                    work()

            start_in_background(clean_up)
            raise Dropped
        try:
            return await self._in_thread(work, start or _workers.at(at).submit)
        except SagaError:
            raise
        except Exception as error:
            raise as_saga_error(error) from error

    async def thread(self, work: Callable[[], _T]) -> _T:
        """Run a user's blocking code. It gets its own thread, since it may need the workers."""
        context = contextvars.copy_context()
        return await self._in_thread(
            work, lambda run: threading.Thread(target=context.run, args=[run]).start()
        )

    async def task(self, work: Callable[[], Awaitable[_T]]) -> _T:
        """Run a user's async code to its end, or to the deadline after an interruption."""
        done, scope = anyio.Event(), anyio.CancelScope()
        result: Future[_T] = Future()

        async def run() -> None:
            try:
                with scope:
                    result.set_result(await work())
            except anyio.get_cancelled_exc_class():
                pass
            except BaseException as error:
                result.set_exception(error)

        spawn(run, done.set)
        await self.wait(done, patient=False)
        scope.cancel()
        await self.wait(done)
        if not result.done():
            raise TimeoutError("it was cancelled before it could finish")
        return result.result()

    async def _in_thread(self, work: Callable[[], _T], start: _Start) -> _T:
        done, call = anyio.Event(), loop_caller()
        results: list[_T] = []
        errors: list[BaseException] = []
        busy = self._busy = threading.Lock()
        busy.acquire()

        def run() -> None:
            outer, _worker.shield = waiting_shield(), self
            try:
                results.append(work())
            except BaseException as error:
                errors.append(error)
            _worker.shield = outer
            busy.release()
            with contextlib.suppress(RuntimeError):  # The loop is gone, and the waiter with it.
                call(done.set)

        _start(run, start)
        await self.wait(done)
        if errors:
            raise errors.pop()
        return results[0]

    def absorb(self, interrupt: BaseException) -> None:
        """Hold an interruption back until :meth:`reraise`. An ordinary exception is not one."""
        if isinstance(interrupt, Exception):
            return
        if is_dropped(interrupt):
            raise interrupt
        # A later interruption came through the shield, so it outranks a cancel scope's, which
        # will be raised again anyway. Nothing outranks Ctrl-C or an exit.
        if not isinstance(self._interrupt, KeyboardInterrupt | SystemExit):
            self._interrupt = interrupt
        if self._on_interrupt is not None:
            self._on_interrupt()


async def io(
    work: Callable[[], _T], *, at: str = "", on_interrupt: Callable[[], None] | None = None
) -> _T:
    """Run blocking work in a thread. An interruption is raised once the work has ended."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    shield = Shield(on_interrupt=on_interrupt)
    try:
        return await shield.io(work, at=at)
    finally:
        shield.reraise()


async def look(
    work: Callable[[], _T], *, at: str, on_interrupt: Callable[[], None] | None = None
) -> _T:
    """Like :func:`io`, for work that changes no file. An interruption ends its requests."""
    token, queued = Cancellation(), list[Callable[[], None]]()

    def run() -> _T:
        token.check()
        before = cancellation.set(token)
        try:
            return work()
        finally:
            cancellation.reset(before)

    def start(job: Callable[[], None]) -> None:
        queued.append(job)
        _workers.at(at).submit(job)

    def stop() -> None:
        token.cancel()
        if on_interrupt is not None:
            on_interrupt()
        for job in queued:
            job()  # If it is still waiting for a thread, it fails here at once.

    await anyio.lowlevel.checkpoint_if_cancelled()
    shield = Shield(on_interrupt=stop)
    try:
        return await shield.io(run, start=start)
    finally:
        queued.clear()
        shield.reraise()


async def io_regardless(work: Callable[[], object], *, at: str = "") -> None:
    """Like :func:`io`, for cleanup: the work is done even if the task is cancelled already."""
    shield = Shield()
    try:
        await shield.io(work, at=at)
    finally:
        shield.reraise()
