"""A transaction: its file calls, its steps, and the one way in which it ends."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Final, TypeAlias, Unpack, final

import anyio

from saga_overlay._api.checks import check_ttl
from saga_overlay._api.files import must_be_awaited
from saga_overlay._api.gate import Gate, leave
from saga_overlay._api.overlay_files import OverlayFiles
from saga_overlay._api.targets import StoreOptions
from saga_overlay._commit import resuming
from saga_overlay._commit.coordinator import Coordinator
from saga_overlay._commit.lock_manager import Branch, StoreContext
from saga_overlay._model.errors import (
    InvalidInputError,
    RecoveryRequiredError,
    TransactionClosedError,
    UnsupportedError,
)
from saga_overlay._model.results import Commit, Phase
from saga_overlay._model.steps import Step
from saga_overlay._protocol.history import time_of
from saga_overlay._recovery.callbacks import to_json
from saga_overlay._runtime.interrupts import Shield, io_regardless, is_dropped
from saga_overlay.backend import Backend

if TYPE_CHECKING:
    from saga_overlay._api.store import Target

#: Opens a target for as long as the transaction's block lasts.
Reach: TypeAlias = Callable[["Transaction", "Target", StoreOptions], Awaitable[StoreContext]]

#: The turns that the running task is inside, as it is in a step's callback.
_turns: ContextVar[tuple[_Turn, ...]] = ContextVar("turns", default=())

#: Stands in for a ``wait_timeout`` of 0, which is about other transactions, and not its own tasks.
_SAVEPOINT_WAIT: Final = 60.0


class _Turn:
    """Publishing, a step, or the end. A transaction does one of these at a time."""

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.over = anyio.Event()


@final
class Participant(OverlayFiles):
    """The file calls of a transaction, for a store that it has joined."""

    def __init__(self, branch: Branch, gate: Gate) -> None:
        super().__init__(branch, gate)
        gate.workspaces.append(branch.workspace)


@final
class Transaction(OverlayFiles):
    """All-or-nothing changes to a store. Get one from ``transaction()``."""

    def __init__(self, coordinator: Coordinator, reach: Reach) -> None:
        patience = coordinator.waiter.timeout or _SAVEPOINT_WAIT
        super().__init__(
            coordinator.lead, Gate(coordinator.id, coordinator.lead.workspace, patience)
        )
        self._coordinator = coordinator
        self._reach = reach
        self._participants: list[Participant] = []
        self._turn: _Turn | None = None
        self._ended = False
        self._doomed = False
        self._detached = False
        #: It is in the hands of a workflow's activity, which only changes files.
        self._lent = False
        self._stuck: RecoveryRequiredError | None = None
        self._result: Commit | None = None
        self._forsaking = threading.Lock()

    @property
    def id(self) -> str:
        """Names the transaction in logs, errors and ``pending()``."""
        return self._coordinator.id

    @property
    def result(self) -> Commit | None:
        """The commit, once there is one. It is set even if a late cancellation is then raised."""
        return self._result

    def savepoint(self) -> AbstractAsyncContextManager[None]:
        """A block whose staged changes are discarded if it raises."""
        return self._gate.savepoint()

    @must_be_awaited
    async def publish(self) -> None:
        """Make the staged changes visible. They are still undone if anything later fails."""
        await self._take_turn("publish", self._coordinator.publish)

    @must_be_awaited
    async def rollback(self) -> None:
        """Undo everything and end the transaction, with no exception."""
        self._gate.check_process()
        self._refuse_in_step("roll back")
        self._refuse_if_lent("roll back")
        await self._abandon(None)
        if self._result is not None:
            raise TransactionClosedError(
                f"transaction {self.id} has committed; undo it in a new one"
            )
        if self._detached:
            raise TransactionClosedError(f"transaction {self.id} is detached; resume it first")
        self._doomed = False

    @must_be_awaited
    async def join(self, store: Target, **options: Unpack[StoreOptions]) -> Participant:
        """The file calls of this transaction, for another store. All commit, or none does.

        A target that is not open yet is opened with ``options``, until the block ends.
        """
        self._refuse_if_lent("join a store")
        async with self._gate:
            context = await self._reach(self, store, options)
            self._gate.check()
            if is_same(context.recoverer.backend, self._branch.backend):
                raise InvalidInputError(
                    f"this transaction began in {self._branch.backend.location!r}; "
                    "use its own calls there"
                )
            for participant in self._participants:
                if is_same(context.recoverer.backend, participant._branch.backend):
                    return participant
            self._participants.append(Participant(self._coordinator.join(context), self._gate))
            return self._participants[-1]

    @must_be_awaited
    async def detach(self, *, ttl: float | timedelta) -> str:
        """Publish, and leave the transaction open for ``store.resume``. Returns its id.

        Its files stay claimed. If ``ttl`` seconds pass first, recovery rolls it back.
        """
        self._refuse_if_lent("detach")
        return await self._detach(check_ttl(ttl), None)

    async def _detach(self, ttl: float, work: tuple[str, str] | None) -> str:
        async def detach() -> None:
            if self._participants:
                raise _not_both()
            self._seal()
            await resuming.detach(self._coordinator, ttl, work)
            self._ended = self._detached = True
            try:
                await io_regardless(self._branch.saga.rest, at=self._branch.backend.location)
            finally:
                self._coordinator.waiter.release()
                self._coordinator.monitor.emit(Phase.DETACHED)

        if self._participants:
            raise _not_both()
        await self._take_turn("detach", detach)
        return self.id

    @must_be_awaited
    async def step(self, step: Step, args: Any = None, /) -> Any:
        """Publish the staged changes, run a custom step, and return its result."""
        text = self._check_step(step, args)
        if step.compensate is None:
            # A failed attempt is undone and made again, so the step would take effect twice.
            self._refuse_if_lent(f"run step {step.name!r}, which has no compensation,")

        async def work() -> Any:
            await self._coordinator.start(step, text, final=False)
            self._gate.thaw()
            return await self._coordinator.act(step, final=False)

        return await self._take_turn("run a step", work)

    @must_be_awaited
    async def commit_with(self, step: Step, args: Any = None, /) -> Any:
        """End on an action that cannot be undone. The files stay if and only if it landed.

        Returns the action's result, or ``None`` if it raised and had landed all the same.
        """
        text = self._check_step(step, args)
        self._refuse_if_lent("commit")
        if step.landed is None:
            raise InvalidInputError(f"step {step.name!r} needs landed= to be used in commit_with")

        async def work() -> Any:
            self._seal()
            await self._coordinator.start(step, text, final=True)
            result = await self._coordinator.act(step, final=True)
            await self._end(None, Shield())
            return result

        return await self._take_turn("commit", work)

    async def _finish(self) -> None:
        """The block ended without an exception."""

        async def commit() -> None:
            self._seal()
            if await self._coordinator.commit():
                self._coordinator.waiter.release()
                self._report(committed=True)
            else:
                await self._end(None, Shield())

        while self._turn is not None:
            await self._turn.over.wait()
        if not self._ended:
            await self._take_turn("commit", commit)
        elif self._stuck is not None:
            raise self._stuck
        elif self._doomed:
            self._gate.check()

    async def _abandon(self, cause: BaseException | None) -> None:
        """Roll back, after stopping whatever another task is doing with the transaction."""
        shield = Shield(cause)
        self._gate.close(None if self._ended else cause)
        while self._turn is not None:
            self._turn.scope.cancel()
            await shield.wait(self._turn.over)
        if not self._ended:
            with self._holding_turn():
                await self._end(cause, shield)
        elif self._stuck is not None and not _contains(cause, self._stuck):
            raise self._stuck
        shield.reraise()

    def _forsake(self, cause: BaseException) -> None:
        """Roll back when the event loop is gone. Blocks."""
        with self._forsaking:
            if not self._ended:
                with contextlib.suppress(RuntimeError):  # It cannot wake tasks of that loop.
                    self._gate.close(cause)
                self._turn, self._ended, self._doomed = None, True, True
                self._coordinator.forsake()

    async def _take_turn(self, what: str, work: Callable[[], Awaitable[Any]]) -> Any:
        self._gate.check()
        self._gate.refuse_to_wait_for_itself(what)
        self._refuse_in_step(what)
        while self._turn is not None:
            await self._turn.over.wait()
        with self._holding_turn() as turn, turn.scope:
            await self._gate.freeze(what)
            try:
                return await work()
            except BaseException as error:
                if not (self._ended or is_dropped()):
                    await self._end(error, Shield(error))
                    if self._result is not None:
                        return None
                raise
        # Only the end of the transaction cancels a turn, and that may have come too late.
        if self._result is None:
            self._gate.check()
        return None

    @contextlib.contextmanager
    def _holding_turn(self) -> Iterator[_Turn]:
        turn = self._turn = _Turn()
        _turns.set((*_turns.get(), turn))
        try:
            yield turn
        finally:
            leave(_turns, turn)
            self._gate.thaw()
            self._turn = None
            turn.over.set()

    async def _end(self, cause: BaseException | None, shield: Shield) -> None:
        self._gate.close(cause)
        try:
            committed = await self._coordinator.settle(cause, shield)
        except RecoveryRequiredError as error:
            self._ended, self._stuck = True, error
            raise
        self._doomed = cause is not None and not committed
        self._report(committed=committed)
        shield.reraise()

    def _seal(self) -> None:
        self._gate.calls.check()
        self._gate.close(None)

    def _report(self, *, committed: bool) -> None:
        self._ended = True
        if committed:
            branches = self._coordinator.branches
            notes = [note for branch in branches if (note := branch.saga.history.note)]
            time = time_of(notes[0].time) if notes else datetime.now(UTC)
            joined = tuple(_commit_of(self._coordinator, branch, time) for branch in branches[1:])
            self._result = _commit_of(self._coordinator, self._branch, time, joined)
        self._coordinator.monitor.emit(
            Phase.COMMITTED if committed else Phase.ROLLED_BACK, commit=self._result
        )

    def _check_step(self, step: Step, args: Any) -> str:
        self._gate.check()
        self._coordinator.registry.require(step)
        return to_json(args, f"the arguments of step {step.name!r}")

    def _refuse_if_lent(self, what: str) -> None:
        if self._lent:
            raise InvalidInputError(f"cannot {what} from an activity; leave that to the workflow")

    def _refuse_in_step(self, what: str) -> None:
        if self._turn in _turns.get():
            raise InvalidInputError(f"cannot {what} from inside a step; return from the step first")


def _not_both() -> UnsupportedError:
    return UnsupportedError(
        "a transaction cannot be detached with other stores joined; join them after the last resume"
    )


def is_same(one: Backend, other: Backend) -> bool:
    """Two URLs can be alike and lead to different servers. The claims find those out."""
    return one is other or (one.local_root is not None and one.local_root == other.local_root)


def _commit_of(
    coordinator: Coordinator, branch: Branch, time: datetime, joined: tuple[Commit, ...] = ()
) -> Commit:
    digest, skipped, unchanged = branch.workspace.overlay
    return Commit(
        id=coordinator.id,
        label=coordinator.label,
        time=time,
        changes=branch.saga.take_changes(),
        digest=digest,
        skipped=skipped,
        unchanged=unchanged,
        undoes=branch.saga.undoes,
        joined=joined,
    )


def _contains(raised: BaseException | None, error: BaseException) -> bool:
    if isinstance(raised, BaseExceptionGroup):
        return any(_contains(inner, error) for inner in raised.exceptions)
    return raised is error
