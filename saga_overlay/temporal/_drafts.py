"""A workflow's transaction is a draft, and a key of the store's says how it has ended.

The commit, the rollback and the expiry all run under that one key, so the first of them stands
and each later one learns the outcome. The draft's own keys have the activities' results and steps.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Final, TypeVar

import anyio
import msgspec

import saga_overlay as so
from saga_overlay._api.once import Once
from saga_overlay._private import entries, heads, keys
from saga_overlay._private.folder import ID, Folder
from saga_overlay._protocol.log import StepRun
from saga_overlay._recovery import artifacts, callbacks, journals
from saga_overlay._recovery.branch_resolver import PAUSES
from saga_overlay._runtime.interrupts import Shield, look
from saga_overlay._runtime.monitor import logger
from saga_overlay.backend import Kind

_T = TypeVar("_T")

_MARK: Final = "saga_overlay.temporal"
_NAME: Final = re.compile(rf"{re.escape(_MARK)} ttl=([0-9.e+-]+) .*", re.DOTALL)
#: Begins the key that has the steps of the transaction whose id follows.
_STEPS: Final = "steps "
#: Seconds after which a running activity first shows itself. The ``ttl`` may be nearly over.
_FIRST_SIGN: Final = 10.0
_ENDINGS: Final = {
    "committed": "has committed",
    "rolled-back": "was rolled back; start a new one",
    "expired": "expired, and was rolled back; start a new one",
}


class CompensationError(Exception):
    """A step could not be compensated. The files are unchanged, and the draft stays."""


async def begin(store: so.Store, name: str, ttl: float) -> str:
    """Returns the transaction's id. The same name gives the same one."""
    return _id_of(await store.draft(f"{_MARK} ttl={ttl} {name}"))


async def expire_idle(store: so.Store, timeout: float) -> None:
    """Roll back those that no activity has run in for their ``ttl``."""
    for draft in await store.drafts():
        if found := _NAME.fullmatch(draft.name):
            try:
                await Drafted(store, _id_of(draft), timeout).expire(float(found[1]))
            except (so.SagaError, CompensationError, ValueError) as error:
                logger.warning("the draft %r could not expire: %s", draft.name, error)


class Drafted:
    def __init__(self, store: so.Store, id: str, timeout: float) -> None:
        if not (found := re.fullmatch(ID, id)):
            raise so.InvalidInputError(
                f"{id!r} is no transaction of this release; finish the workflow on workers of the "
                "release that began it, or roll it back with 'saga-overlay recover --restore --id'"
            )
        self._store, self._id, self._timeout = store, id, timeout
        self._folder = Folder(found[1], found[2], fold=store._backend.fold)
        self._draft = store._draft(self._folder)
        self._key = f"{_MARK} {id}"

    async def run(self, fn: Callable[[so.Transaction], Awaitable[_T]], key: str) -> _T:
        async def work(tx: so.Transaction) -> _T:
            # Before fn, which may be slow or run steps. The commit checks it again.
            await heads.require(self._store._backend, self._folder, self._timeout)
            tx._lend()
            result = await fn(tx)
            if steps := tx._branch.log.steps:
                await Once(_STEPS + tx.id).record(tx, msgspec.to_builtins(steps))
            return result

        try:
            return await self._draft.run(
                work, key=entries.digest_of(key), wait_timeout=self._timeout
            )
        except so.NotFoundError:
            if (outcome := await self._store._recall(self._key, self._timeout)) is None:
                raise
            raise self._closed(msgspec.json.decode(outcome, type=str)) from None

    @contextlib.asynccontextmanager
    async def kept_alive(self, ttl: float) -> AsyncIterator[None]:
        """The expiry goes by the draft's newest key, so a slow activity adds one now and then."""

        async def renew() -> None:
            pause = min(ttl / 4, _FIRST_SIGN)
            while not task.cancelling():  # A failure may have taken the cancellation's place.
                await asyncio.sleep(pause)
                pause, key = ttl / 4, f"alive {secrets.token_hex(12)}"
                # If the storage fails or the draft has ended, the activity finds out by itself.
                with contextlib.suppress(so.SagaError):
                    await self._draft.run(
                        lambda _: asyncio.sleep(0), key=key, wait_timeout=self._timeout
                    )

        task = asyncio.create_task(renew())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def commit(self, step: so.Step | None, args: Any, **options: Any) -> Any:
        """Returns the step's result, unless an earlier attempt has committed."""
        results = [None]

        async def work(tx: so.Transaction) -> str:
            await self._draft._stage(tx, None, force=False)
            if step is not None:
                await Once(self._key).record_ahead(tx, "committed")
                results.append(await tx.commit_with(step, args))
            return "committed"

        outcome = await self._store.run(work, key=self._key, wait_timeout=self._timeout, **options)
        if outcome != "committed":
            raise self._closed(outcome)
        return results[-1]

    async def roll_back(self, outcome: str = "rolled-back") -> str:
        """Returns the outcome that stands."""
        store, folder = self._store, self._folder

        async def decide(_: so.Transaction) -> str:
            await heads.require(store._backend, folder, self._timeout)
            return outcome

        async def drop(tx: so.Transaction) -> None:
            # Under this claim no late activity can add a step.
            await tx._reserve(folder.whole())
            await self._compensate()
            await heads.stage_drop(tx._private(), folder)

        # The decision comes first, or a late commit could follow a compensation.
        outcome = await store.run(decide, key=self._key, wait_timeout=self._timeout)
        if outcome != "committed":
            with contextlib.suppress(so.NotFoundError):
                await store.run(drop, wait_timeout=self._timeout)
        return outcome

    async def expire(self, ttl: float) -> None:
        since = journals.now() - ttl * 1e6
        began = int(self._folder.token[:14], 16)
        if began <= since and all(key.time <= since for key in await self._keys()):
            await self.roll_back("expired")

    async def _keys(self) -> list[keys.Key]:
        """Those of finished runs, of their steps, and of signs of life. Oldest first."""
        backend, found = self._store._backend, list[keys.Key]()

        def read() -> None:
            listing = backend.scan(keys.entry_of("", self._folder).rpartition("/")[0])
            names = [name for name, kind in listing.items() if kind is Kind.FILE]
            entries.fetch(
                backend, names, lambda _, data: found.append(entries.decode(data, keys.Key)[0])
            )

        await look(read, at=backend.location)
        return sorted(found, key=lambda key: key.time)

    async def _compensate(self) -> None:
        """Newest first, and on past failures."""
        failures = []
        for key in reversed(await self._keys()):
            if key.key.startswith(_STEPS):
                for run in reversed(msgspec.json.decode(key.result, type=list[StepRun])):
                    failures.append(await self._undo(key.key.removeprefix(_STEPS), run))
        if failed := [*filter(None, failures)]:
            raise CompensationError(
                f"transaction {self._id} has changed no file, but {failed[0]}; "
                "it is tried again when the transaction expires"
            )

    async def _undo(self, id: str, run: StepRun) -> str | None:
        """Returns what went wrong."""
        registry, name = self._store._context.recoverer.registry, run.started.name
        if (step := registry.get(name)) is None or step.compensate is None:
            return f"step {name!r} is not registered on this worker's store"
        for pause in PAUSES:
            await anyio.sleep(pause)
            shield = Shield()
            try:
                context = registry.context(id, run, recovering=True)
                await callbacks.call(step.compensate, context, shield)
                return None
            except Exception as error:
                failure = artifacts.describe(error, step=name)
            finally:
                shield.reraise()
        return failure.message

    def _closed(self, outcome: Any) -> so.TransactionClosedError:
        error = so.TransactionClosedError(f"transaction {self._id} {_ENDINGS[outcome]}")
        error.outcome = outcome
        return error


def _id_of(draft: so.Draft) -> str:
    folder = draft._records.folder
    return f"{folder.digest}-{folder.token}"
