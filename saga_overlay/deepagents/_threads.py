"""What a store remembers of a thread whose turn has changed files, and has not ended.

The thread's checkpoints remember those changes too. So it may be resumed only by a turn that has
them: the one that made them, or one that finds them in a draft.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Literal

import msgspec

from saga_overlay._api.base_store import BaseStore
from saga_overlay._api.draft import Draft
from saga_overlay._api.store import Store
from saga_overlay._api.transaction import Transaction
from saga_overlay._model.errors import NotFoundError, StorageError, TransactionClosedError
from saga_overlay._private import keys
from saga_overlay.deepagents._graph import is_replay, settings
from saga_overlay.deepagents._keys import key_of
from saga_overlay.deepagents._runs import Run


class Thread(msgspec.Struct, frozen=True, array_like=True):
    id: str
    #: If the turn's block is inside a task of the thread's graph: that task.
    task: str | None = None

    @property
    def key(self) -> str:
        return key_of("turn", self.id, self.task)


class Moment(msgspec.Struct, frozen=True, array_like=True):
    """A step of a thread, and the checkpoint that it ran from."""

    checkpoint: str = ""
    step: int = -1

    @classmethod
    def now(cls, run: Run) -> Moment:
        return cls(
            settings().get("checkpoint_map", {}).get("", ""), run.steps[1] if run.steps else -1
        )

    def is_run_again_by(self, run: Run) -> bool:
        """Whether the run has gone back to before what was done in it."""
        if run.steps and run.steps[0] < self.step:
            return True
        origin = run.origin
        return bool(
            origin and (origin <= self.checkpoint if is_replay() else origin < self.checkpoint)
        )


class Unfinished(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    #: When the first change was made, and the last that is in the draft.
    since: Moment = Moment()
    until: Moment = Moment()
    #: The name and the token of the draft that has the changes. Without one, they are in memory.
    draft: tuple[str, str] | None = None
    #: The application has named the draft, and so commits it itself.
    stays: bool = False
    #: The turn's threads that wait for an answer.
    waiting: frozenset[Thread] = frozenset()


def pause_at(checkpoint: str) -> Thread:
    """A second place for a paused thread's record. Another agent may have a thread of its name."""
    return Thread(checkpoint, "paused")


async def recall(store: BaseStore, thread: Thread, timeout: float) -> Unfinished | None:
    if (text := await store._recall(thread.key, timeout)) is None:
        return None
    try:
        return msgspec.json.decode(text, type=Unfinished)
    except msgspec.DecodeError as error:
        raise StorageError(f"the record of thread {thread.id!r} cannot be used: {error}") from None


async def unfinished(
    store: BaseStore, thread: Thread, run: Run, timeout: float
) -> Unfinished | None:
    """The turn that a run goes on with. One that the run leaves behind is forgotten."""
    if (found := await recall(store, thread, timeout)) is None or thread.task is not None:
        return found
    if not run.resumes or found.since.is_run_again_by(run):
        await save(store, {thread: None}, timeout)
        return None
    if found.draft and found.until.is_run_again_by(run):
        raise TransactionClosedError(
            f"the draft {found.draft[0]!r} has changes that thread {thread.id!r} made after this "
            "checkpoint, and would get them twice; resume the thread by its id alone, "
            "or send it a new message"
        )
    return found


async def save(
    store: BaseStore, records: Mapping[Thread, Unfinished | None], timeout: float
) -> None:
    async def work(tx: Transaction) -> None:
        stage(tx, store, records)

    await store.run(work, wait_timeout=timeout)


def stage(tx: Transaction, store: BaseStore, records: Mapping[Thread, Unfinished | None]) -> None:
    """The transaction may be one on a draft of the store."""
    for thread, record in records.items():
        name = keys.entry_of(thread.key, store._context.folder)
        if record is None:
            tx._private().staged.put(name, None)
        else:
            keys.stage(tx._private(), name, thread.key, msgspec.json.encode(record).decode(), {})


def identity(draft: Draft) -> tuple[str, str]:
    return draft.name, draft._records.folder.token


async def draft_of(store: BaseStore, thread: Thread, found: Unfinished) -> Draft:
    """Raises if the turn's changes are gone."""
    if found.draft is not None and isinstance(store, Store):
        with contextlib.suppress(NotFoundError):
            if identity(draft := await store.draft(found.draft[0], create=False)) == found.draft:
                return draft
    why = "failed, was lost or was rolled back"
    if found.draft:
        why = f"was in the draft {found.draft[0]!r}, which has been committed or dropped"
    raise TransactionClosedError(
        f"the turn of thread {thread.id!r} {why}, and its rest must not be committed alone; "
        "in a new turn, send the thread a message, or go on from a checkpoint before that one"
    )
