"""A transaction: its file calls, its steps, and the one way in which it ends."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Final, TypeAlias, Unpack, final

import anyio

from saga_overlay._api.checks import check_ttl
from saga_overlay._api.files import must_be_awaited
from saga_overlay._api.gate import Gate, leave
from saga_overlay._api.overlay_files import OverlayFiles
from saga_overlay._api.targets import StoreOptions, Target
from saga_overlay._commands.runner import Runner, close_all
from saga_overlay._commit.coordinator import Coordinator
from saga_overlay._commit.store_context import StoreContext
from saga_overlay._model.errors import (
    InvalidInputError,
    TransactionClosedError,
    UnsupportedError,
)
from saga_overlay._model.results import Commit
from saga_overlay._model.steps import Step
from saga_overlay._protocol.claims import Footprint
from saga_overlay._protocol.lifecycle import State
from saga_overlay._recovery.callbacks import to_json
from saga_overlay._runtime.interrupts import Shield, is_dropped
from saga_overlay.backend import Backend

#: Opens a target for as long as the transaction's block lasts.
Reach: TypeAlias = Callable[["Transaction", Target, StoreOptions], Awaitable[StoreContext]]

#: The exclusive sections that the running task is inside, as it is in a step's callback.
_inside: ContextVar[tuple[_Exclusive, ...]] = ContextVar("inside", default=())

#: Stands in for a ``wait_timeout`` of 0, which is about other transactions, and not its own tasks.
_SAVEPOINT_WAIT: Final = 60.0


class _Exclusive:
    """Publishing, a step, or the end. A transaction does one of these at a time."""

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self._over: anyio.Event | None = None

    @property
    def over(self) -> anyio.Event:
        """It is made for the first that waits, since mostly none does."""
        self._over = self._over or anyio.Event()
        return self._over

    def end(self) -> None:
        if self._over is not None:
            self._over.set()


@final
class Participant(OverlayFiles):
    """The file calls of a transaction, for a store that it has joined."""


@final
class Transaction(OverlayFiles):
    """All-or-nothing changes to a store. Get one from ``transaction`` or ``Store.run``.

    Changes are *staged* where only this transaction sees them. They are *published* as one batch by
    ``publish``, before each custom step, and at the end of the block. If anything later fails, all
    that was published is taken back, newest first. Reads see the staged changes, and are checked
    again before each step and at the commit, even if nothing is staged.

    - File calls are safe from concurrent tasks. Publishing waits for those in flight, and is
      refused while a file is open for writing.
    - A failed publish, step or compensation rolls the transaction back at once. If you catch the
      error, later calls and the end of the block raise ``TransactionClosedError``, unless you call
      ``rollback``.
    - A change that was never awaited fails the commit.
    - A block that is never left is rolled back when it is collected, its event loop is closed, or
      the interpreter exits.
    - In a forked child its calls raise ``TransactionClosedError``, and leaving its block ends
      nothing.
    """

    def __init__(self, coordinator: Coordinator, reach: Reach) -> None:
        patience = coordinator.locks.timeout or _SAVEPOINT_WAIT
        super().__init__(coordinator.lead, Gate(coordinator.check_active, patience))
        self._coordinator = coordinator
        self._reach = reach
        self._participants: list[Participant] = []
        self._running: _Exclusive | None = None
        self._lent = False
        #: It has a key, which has to be the last thing that it stages.
        self._is_keyed = False
        self._abandoning = threading.Lock()

    @property
    def id(self) -> str:
        """Names the transaction in logs, errors and the history.

        A small transaction may commit in a group with others. ``pending`` and a recovery then show
        the group's id.
        """
        return self._coordinator.id

    @property
    def result(self) -> Commit | None:
        """The commit, once there is one. It is set even if a late cancellation is then raised."""
        return self._coordinator.result

    def savepoint(self) -> AbstractAsyncContextManager[None]:
        """An ``async with`` block whose staged changes are discarded if it raises.

        Publishing inside it is refused. Tasks that are started inside belong to it. Others wait,
        and get ``InvalidInputError`` once it has made no call for ``wait_timeout``.
        """
        return self._gate.savepoint()

    @must_be_awaited
    async def publish(self) -> None:
        """Make the staged changes visible. They are still undone if anything later fails."""
        await self._exclusively("publish", self._coordinator.publish)

    @must_be_awaited
    async def rollback(self) -> None:
        """Undo everything and end the transaction, with no exception."""
        self._gate.check_process()
        self._refuse_in_step("roll back")
        self._refuse_if_lent("roll back")
        await self._roll_back(None)
        if self._coordinator.state is State.COMMITTED:
            raise TransactionClosedError(
                f"transaction {self.id} has committed; undo it in a new one"
            )
        if self._coordinator.state is State.DETACHED:
            raise TransactionClosedError(f"transaction {self.id} is detached; resume it first")
        self._coordinator.accept_rollback()

    @must_be_awaited
    async def join(self, store: Target, **options: Unpack[StoreOptions]) -> Participant:
        """The file calls of this transaction, for another store. All commit, or none does.

        A target that is not open yet is opened with the ``options`` of ``open_store``, until the
        block ends. Publishing, steps, savepoints and rollback stay with this transaction, and cover
        every store.
        """
        self._refuse_if_lent("join a store")
        async with self._gate:
            context = await self._reach(self, store, options)
            self._gate.check()
            for files in (self, *self._participants):
                if is_same(context.recoverer.backend, files._branch.backend):
                    if context.folder != files._branch.context.folder:
                        raise InvalidInputError(
                            "a transaction changes either a store or one of its drafts; "
                            "to commit a draft with other changes, use apply_draft"
                        )
                    if isinstance(files, Participant):
                        return files
                    raise InvalidInputError(
                        f"this transaction began in {self._branch.backend.location!r}; "
                        "use its own calls there"
                    )
            self._participants.append(Participant(self._coordinator.join(context), self._gate))
            return self._participants[-1]

    @must_be_awaited
    async def detach(self, *, ttl: float | timedelta) -> str:
        """Publish, and leave the transaction open for ``Store.resume``. Returns its id.

        Its files stay claimed, so other transactions wait for them. Once ``ttl`` has passed, in
        seconds or as a ``timedelta``, the next ``resume``, ``recover`` or transaction on its files
        rolls it back, going by its own clock. A transaction that has joined other stores cannot be
        detached, so join them after the last resume.
        """
        self._refuse_if_lent("detach")
        seconds = check_ttl(ttl)

        async def detach() -> None:
            if self._participants:
                raise _not_both()
            self._stop_taking_changes()
            await self._coordinator.detach(seconds)

        self._refuse_if_keyed("detach")
        if self._branch.context.draft is not None:
            raise UnsupportedError("a transaction on a draft cannot be detached; the draft lasts")
        if self._participants:
            raise _not_both()
        await self._exclusively("detach", detach)
        return self.id

    @must_be_awaited
    async def step(self, step: Step, args: Any = None, /) -> Any:
        """Publish the staged changes, run a custom step, and return its result.

        The step must be registered with the store. ``args`` and the result must be JSON.
        """
        text = self._check_step(step, args)
        if step.compensate is None:
            # A failed attempt is undone and made again, so the step would take effect twice.
            self._refuse_if_lent(f"run step {step.name!r}, which has no compensation,")

        async def work() -> Any:
            await self._coordinator.start_step(step, text)
            self._gate.thaw()
            return await self._coordinator.run_step(step)

        return await self._exclusively("run a step", work)

    @must_be_awaited
    async def commit_with(self, step: Step, args: Any = None, /) -> Any:
        """End on an action that cannot be undone. The files stay if and only if it landed.

        It returns the action's result. If the action fails or its process dies, the step's
        ``landed`` is asked:

        - True commits the transaction, and this call returns ``None``.
        - False, which must mean that the action never can land, rolls it back. The action's
          exception comes out.
        - ``None`` or an exception raises ``InDoubtError``, and recovery asks again.
        """
        text = self._check_step(step, args)
        self._refuse_if_lent("commit")
        self._refuse_if_keyed("use commit_with")
        if step.landed is None:
            raise InvalidInputError(f"step {step.name!r} needs landed= to be used in commit_with")

        async def work() -> Any:
            self._stop_taking_changes()
            return await self._coordinator.commit_with(step, text)

        return await self._exclusively("commit", work)

    def _lend(self) -> None:
        """Hand it to a workflow's activity, which may change files but not end it."""
        self._lent = True

    async def _reserve(self, paths: Footprint) -> None:
        """Claim paths of its own store before they are read, and hold them to the end."""
        await self._coordinator.locks.reserve({self._branch: paths}, briefly=False)

    async def _finish(self) -> None:
        """The block ended without an exception."""
        coordinator = self._coordinator

        async def commit() -> None:
            self._stop_taking_changes()
            await coordinator.commit_when_free()

        while self._running is not None:
            await self._running.over.wait()
        if not coordinator.has_ended:
            await self._exclusively("commit", commit)
        elif coordinator.unresolved is not None:
            raise coordinator.unresolved
        elif coordinator.state in (State.FAILED, State.ABANDONED):
            self._gate.check()

    async def _roll_back(self, cause: BaseException | None) -> None:
        """Roll back, after stopping whatever another task is doing with the transaction."""
        coordinator, shield = self._coordinator, Shield(cause)
        self._close(cause)
        while self._running is not None:
            self._running.scope.cancel()
            await shield.wait(self._running.over)
        if not coordinator.has_ended:
            with self._holding():
                await coordinator.resolve(cause, shield)
        elif coordinator.unresolved is not None and not _contains(cause, coordinator.unresolved):
            raise coordinator.unresolved
        shield.reraise()

    def _abandon(self, cause: BaseException) -> None:
        """Roll back when the event loop is gone. Blocks."""
        with self._abandoning:
            if not self._coordinator.has_ended:
                with contextlib.suppress(RuntimeError):  # It cannot wake tasks of that loop.
                    self._close(cause)
                self._running = None
                self._coordinator.abandon(cause)

    async def _exclusively(self, what: str, work: Callable[[], Awaitable[Any]]) -> Any:
        """Run ``work`` with no file call beside it. If it fails, the transaction ends."""
        self._gate.check()
        self._gate.refuse_to_wait_for_itself(what)
        self._refuse_in_step(what)
        while self._running is not None:
            await self._running.over.wait()
        with self._holding() as exclusive, exclusive.scope:
            await self._gate.freeze(what)
            try:
                return await work()
            except BaseException as error:
                if not (self._coordinator.has_ended or is_dropped()):
                    self._close(error)
                    await self._coordinator.resolve(error, Shield(error))
                    if self.result is not None:
                        return None
                raise
        # Only the end of the transaction cancels the scope, and that may have come too late.
        if self.result is None:
            self._gate.check()
        return None

    @contextlib.contextmanager
    def _holding(self) -> Iterator[_Exclusive]:
        exclusive = self._running = _Exclusive()
        _inside.set((*_inside.get(), exclusive))
        try:
            yield exclusive
        finally:
            leave(_inside, exclusive)
            self._gate.thaw()
            self._running = None
            exclusive.end()

    def _stop_taking_changes(self) -> None:
        self._gate.calls.check()
        self._close(None)

    def _close(self, cause: BaseException | None) -> None:
        self._coordinator.close(cause)
        self._gate.wake()  # The calls that wait there now fail.
        for runner in self._runners():
            runner.stop()

    async def _end_commands(self) -> None:
        if runners := self._runners():
            await close_all(runners)

    def _runners(self) -> list[Runner]:
        return [files._commands for files in (self, *self._participants) if files._commands]

    def _check_step(self, step: Step, args: Any) -> str:
        self._gate.check()
        self._coordinator.registry.require(step)
        return to_json(args, f"the arguments of step {step.name!r}")

    def _refuse_if_lent(self, what: str) -> None:
        if self._lent:
            raise InvalidInputError(f"cannot {what} from an activity; leave that to the workflow")

    def _refuse_if_keyed(self, what: str) -> None:
        if self._is_keyed:
            raise InvalidInputError(
                f"cannot {what} under a key, which commits with the function's result; "
                "leave the key out"
            )

    def _refuse_in_step(self, what: str) -> None:
        if self._running in _inside.get():
            raise InvalidInputError(f"cannot {what} from inside a step; return from the step first")


def _not_both() -> UnsupportedError:
    return UnsupportedError(
        "a transaction cannot be detached with other stores joined; join them after the last resume"
    )


def is_same(one: Backend, other: Backend) -> bool:
    """Two URLs can be alike and lead to different servers. The claims find those out."""
    return one is other or (one.local_root is not None and one.local_root == other.local_root)


def _contains(raised: BaseException | None, error: BaseException) -> bool:
    if isinstance(raised, BaseExceptionGroup):
        return any(_contains(inner, error) for inner in raised.exceptions)
    return raised is error
