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


class Unfinished(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    #: The checkpoint from which the first change was made.
    since: str = ""
    #: The name and the token of the draft that has the changes. Without one, they are in memory.
    draft: tuple[str, str] | None = None
    #: The application has named the draft, and so commits it itself.
    stays: bool = False
    #: The turn's threads that wait for an answer.
    waiting: frozenset[Thread] = frozenset()


def present_checkpoint() -> str:
    return str(settings().get("checkpoint_map", {}).get("", ""))


async def unfinished(
    store: BaseStore, thread: Thread, run: Run, timeout: float
) -> Unfinished | None:
    """The turn that a run goes on with. One that the run leaves behind is forgotten."""
    if (text := await store._recall(thread.key, timeout)) is None:
        return None
    try:
        found = msgspec.json.decode(text, type=Unfinished)
    except msgspec.DecodeError as error:
        raise StorageError(f"the record of thread {thread.id!r} cannot be used: {error}") from None
    origin = run.origin
    is_earlier = origin and (origin <= found.since if is_replay() else origin < found.since)
    if thread.task is not None or (run.resumes and not is_earlier):
        return found
    await save(store, {thread: None}, timeout)
    return None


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
        "send the thread a new message, or go on from a checkpoint before that turn"
    )
