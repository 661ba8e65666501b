"""Opens a filesystem's store, in this process and in those that it is pickled to or forked into."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import secrets
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import fsspec

from saga_overlay._api.base_store import WAIT, BaseStore
from saga_overlay._api.functions import open_store
from saga_overlay._api.targets import StoreOptions
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._private import heads
from saga_overlay._private.folder import Folder
from saga_overlay._runtime.bridge import SharedBridge
from saga_overlay._runtime.interrupts import start_in_background

bridge = SharedBridge("saga-overlay-fsspec").get


@dataclass(frozen=True, repr=False)
class Origin:
    """What opens a store or a draft again. It has the credentials that its options have."""

    target: Any
    options: StoreOptions
    draft: Folder | None

    @classmethod
    def of(cls, store: BaseStore) -> Origin:
        assert store._origin is not None
        target, options = store._origin
        if (root := store._backend.local_root) and isinstance(target, str | os.PathLike):
            target = root  # The other process may be in another directory.
        settings = StoreOptions(
            create=False, read_only=store._read_only, follow_links=store._context.follow_links
        )
        folder = store._context.folder
        return cls(target, options | settings, folder and dataclasses.replace(folder, fold=None))


class Opened:
    """A store on the shared event loop. If it is not the user's, it is closed with this object."""

    def __init__(self, origin: Origin, id: str) -> None:
        self._origin, self._id = origin, id
        self._lender: BaseStore | None = None
        #: By process. What a forked child has inherited is its parent's to close.
        self._stores: dict[int, BaseStore] = {}
        self._locks: dict[int, threading.Lock] = {}

    @classmethod
    def of(cls, target: Any, options: StoreOptions) -> Opened:
        lender = target if isinstance(target, BaseStore) else None
        opened = cls(
            Origin(lender._twin() if lender else target, options, None), secrets.token_hex()
        )
        opened._origin, opened._lender = Origin.of(opened.store()), lender
        return opened

    def store(self) -> BaseStore:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            if pid not in self._stores:
                self._lender, self._stores[pid] = None, self._open()
        if self._lender is not None:
            self._lender._open_backend()
        return self._stores[pid]

    def is_same_place(self, other: Opened) -> bool:
        """Two URLs can be alike and lead to different servers."""

        def place(opened: Opened) -> object:
            backend, origin = opened.store()._backend, opened._origin
            client = getattr(origin.target, "fs", origin.target)
            options = getattr(client, "storage_options", origin.options.get("storage_options"))
            return backend.local_root or (backend.location, options or {}), origin.draft

        return place(self) == place(other)

    def __reduce__(self) -> tuple[Any, ...]:
        target = self._origin.target
        if not isinstance(target, str | os.PathLike | fsspec.AbstractFileSystem) or (
            isinstance(target, str) and target.startswith(("memory:", "saga-memory:"))
        ):
            raise InvalidInputError(
                "no other process can open this store; open it by a path or a URL"
            )
        return _unpickle, (self._id, self._origin)

    def _open(self) -> BaseStore:
        origin = self._origin
        with contextlib.ExitStack() as stack:
            store = stack.enter_context(bridge().enter(open_store(origin.target, **origin.options)))
            found: BaseStore = store
            if origin.draft is not None:
                folder = dataclasses.replace(origin.draft, fold=store._backend.fold)
                found = store._draft(bridge().call(heads.require, store._backend, folder, WAIT))
            # The collector runs in any thread, and this one might be needed for the close.
            closing = weakref.finalize(self, _close, stack.pop_all(), os.getpid())
            closing.atexit = False
        return found


def _close(stack: contextlib.ExitStack, pid: int) -> None:
    if os.getpid() == pid:
        start_in_background(stack.close)


@functools.lru_cache(maxsize=8)
def _slot(id: str) -> dict[None, Opened]:
    return {}


def _unpickle(id: str, origin: Origin) -> Opened:
    """Each task brings its own pickle, and a worker's tasks share the store. This opens nothing."""
    return _slot(id).setdefault(None, Opened(origin, id))
