"""Makes ``run`` happen once for a key."""

from __future__ import annotations

import json
from typing import Any

from saga_overlay._api.checks import check_name
from saga_overlay._api.transaction import Transaction
from saga_overlay._model.errors import needs_recovery
from saga_overlay._private import keys
from saga_overlay._protocol.claims import Footprint
from saga_overlay._recovery.callbacks import to_json
from saga_overlay.backend import Entry


class Once:
    """Without a key it does nothing. An attempt calls :meth:`is_done`, then :meth:`record`."""

    def __init__(self, key: str | None) -> None:
        self._key = None if key is None else check_name(key, "key")
        #: What an earlier run recorded. It is certain once the attempt that found it has committed.
        self.result: Any = None

    def may_have_lost_race(self, error: Exception) -> bool:
        """The work can fail just because a rival with this key has done it meanwhile."""
        return self._key is not None and not needs_recovery(error)

    async def is_done(self, tx: Transaction) -> bool:
        if self._key is None:
            return False
        branch, name = tx._branch, keys.entry_of(self._key, tx._branch.context.folder)
        async with tx._gate:
            found = await keys.recall(tx._private(), branch.backend, name, self._key)
        if found is not None:
            self.result = json.loads(found)
            return True
        # From its first publish on, so that a rival waits there and does not publish as well.
        branch.promised, tx._is_keyed = Footprint(writes=[name]), True
        return False

    async def record(self, tx: Transaction, result: Any) -> Any:
        """Returns it as a later run will get it."""
        if self._key is None or tx._coordinator.has_ended:
            return result
        text = to_json(result, "the result of a run with a key")
        async with tx._gate:
            name = keys.entry_of(self._key, tx._branch.context.folder)
            quoted = {} if result is None else _files_read(tx)
            keys.stage(tx._private(), name, self._key, text, quoted)
        return json.loads(text)

    async def record_ahead(self, tx: Transaction, result: Any) -> None:
        """For a result that is known beforehand. The transaction may then use ``commit_with``."""
        await self.record(tx, result)
        tx._is_keyed = False


def _files_read(tx: Transaction) -> dict[str, Entry]:
    seen = (item for b in tx._coordinator.branches for item in b.changes.reads.contents.items())
    return dict(seen)
