"""The keys by which a change that LangGraph asks for a second time is made only once."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass

from saga_overlay._api.base_store import BaseStore
from saga_overlay._api.transaction import Transaction
from saga_overlay._private import keys
from saga_overlay.backend import MISSING


def key_of(kind: str, *parts: object) -> str:
    """It shows nothing of the parts, which may be a conversation's text."""
    return f"deepagents {kind} {hashlib.sha256(ascii(parts).encode()).hexdigest()}"


class DoneBeforeError(Exception):
    def __init__(self, result: object) -> None:
        self.result = result


@dataclass
class ChangeKey:
    key: str
    #: What a later attempt is to get, as JSON. It is asked for once the changes are staged.
    result: Callable[[], object]
    _attempts: int = 0

    async def check(self, store: BaseStore, timeout: float) -> None:
        """Raises :class:`DoneBeforeError` if it has been committed."""
        if (found := await store._recall(self.key, timeout)) is not None:
            raise DoneBeforeError(json.loads(found))

    async def begin(self, store: BaseStore, timeout: float) -> None:
        """The first attempt takes it that there is no key. If there is, its commit conflicts."""
        self._attempts += 1
        if self._attempts > 1:
            await self.check(store, timeout)

    def stage(self, tx: Transaction) -> None:
        name, private = keys.entry_of(self.key, tx._branch.context.folder), tx._private()
        private.reads.saw(name, MISSING)
        # A tool may answer with anything, and only the checkpointer is meant to keep that.
        quoted = tx._changes.reads.contents
        keys.stage(private, name, self.key, json.dumps(self.result()), quoted, secret=True)
