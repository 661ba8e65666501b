"""An archive section and the link to it, together or not at all."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any, overload

from saga_overlay import sync
from saga_overlay._api.store import Store
from saga_overlay._api.transaction import Transaction
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import PathArg
from saga_overlay._model.steps import Step


@overload
def offload(
    store: Store, path: PathArg, section: str | bytes, *, link: Step, args: Any = None
) -> Coroutine[Any, Any, Any]: ...
@overload
def offload(
    store: sync.Store, path: PathArg, section: str | bytes, *, link: Step, args: Any = None
) -> Any: ...
def offload(
    store: Store | sync.Store, path: PathArg, section: str | bytes, *, link: Step, args: Any = None
) -> Any:
    """Append ``section`` to an archive and end on ``link``: both take effect, or neither does.

    Await it, unless the store is a blocking one. Returns what ``commit_with(link, args)`` does.
    ``link`` needs ``landed``, and is registered with the store. ``path`` may start with a slash.
    """
    if not isinstance(store, Store | sync.Store):
        raise InvalidInputError(f"offload takes an open Store, not {type(store).__name__}")
    if not isinstance(section, str | bytes):
        raise InvalidInputError(f"a section is text or bytes, not {type(section).__name__}")
    name = path.lstrip("/") if isinstance(path, str) else path
    store.register(link)

    async def work(tx: Transaction) -> Any:
        await tx.append(name, section)
        return await tx.commit_with(link, args)

    if isinstance(store, sync.Store):
        return store._bridge.call(store._inner.run, work)
    return store.run(work)
