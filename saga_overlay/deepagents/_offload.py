"""An archive section and the link to it, together or not at all."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, overload

from deepagents.backends import BackendProtocol

from saga_overlay import sync
from saga_overlay._api.store import Store
from saga_overlay._api.transaction import Transaction
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import PathArg
from saga_overlay._model.steps import Step
from saga_overlay._runtime.relay import running_loop
from saga_overlay.deepagents import _git, _routes
from saga_overlay.deepagents._handle import StoreHandle
from saga_overlay.deepagents._loop import acall


@overload
def offload(
    store: Store | BackendProtocol,
    path: PathArg,
    section: str | bytes,
    *,
    link: Step,
    args: Any = None,
    deps: Any = None,
) -> Coroutine[Any, Any, Any]: ...
@overload
def offload(
    store: sync.Store,
    path: PathArg,
    section: str | bytes,
    *,
    link: Step,
    args: Any = None,
    deps: Any = None,
) -> Any: ...
def offload(
    store: Store | sync.Store | BackendProtocol,
    path: PathArg,
    section: str | bytes,
    *,
    link: Step,
    args: Any = None,
    deps: Any = None,
) -> Any:
    """Append ``section`` to an archive and end on ``link``: both take effect, or neither does.

    ``store`` is the agent's backend, with ``path`` as the agent knows it, or an open store. Await
    it, unless that is a blocking one. Returns what ``commit_with(link, args)`` does. ``link`` needs
    ``landed``, and is registered. In this call its callbacks get ``deps``, which is not journaled.
    """
    if not isinstance(section, str | bytes):
        raise InvalidInputError(f"a section is text or bytes, not {type(section).__name__}")
    if isinstance(store, BackendProtocol):
        handle, name = _route(store, path)
        return _through_backend(handle, _Work(name, section, link, args, deps))
    if not isinstance(store, Store | sync.Store):
        raise InvalidInputError(
            f"offload takes an agent's backend or an open Store, not {type(store).__name__}"
        )
    store.register(link)
    work = _Work(path.lstrip("/") if isinstance(path, str) else path, section, link, args, deps)
    if isinstance(store, sync.Store):
        return store._bridge.call(store._inner.run, work)
    return store.run(work)


class _Work:
    def __init__(
        self, path: PathArg, section: str | bytes, link: Step, args: Any, deps: Any
    ) -> None:
        self.path, self._section, self.link, self._args = path, section, link, args
        self._deps = deps
        #: The caller's, if the work runs on another.
        self.loop: asyncio.AbstractEventLoop | None = None

    async def __call__(self, tx: Transaction) -> Any:
        coordinator = tx._coordinator
        coordinator.registry = coordinator.registry.for_one_call(self.link, self._deps, self.loop)
        await tx.append(self.path, self._section)
        return await tx.commit_with(self.link, self._args)


def _route(backend: BackendProtocol, path: PathArg) -> tuple[StoreHandle, str]:
    if not isinstance(path, str | os.PathLike):
        raise InvalidInputError(f"a path must be a str, not {type(path).__name__}")
    _routes.mark_artifacts(backend)
    if (found := _routes.route(backend, f"/{os.fspath(path).lstrip('/')}")) is None:
        raise InvalidInputError(
            f"{path!r} must be in a SagaBackend, to be appended to; "
            "pass one, or a CompositeBackend that routes this path to one"
        )
    return found


async def _through_backend(handle: StoreHandle, work: _Work) -> Any:
    """Like any artifact, it is no part of the caller's turn."""

    async def run() -> Any:
        store = await handle.store()
        store._context.recoverer.registry.register(work.link, loop=work.loop)
        await _git.hide(handle, os.fspath(work.path))
        return await handle.run(store, work, replace(handle.terms(), undoable=False))

    work.loop = running_loop()
    return await acall(run)
