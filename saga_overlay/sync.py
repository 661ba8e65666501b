"""The same calls, blocking.

Each call runs the async one on an event loop in another thread, so there is only one engine.
Ctrl-C cancels the call, waits for it to end, and is raised after that.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, Unpack, final, overload

import saga_overlay as so
from saga_overlay._api.files import Expect
from saga_overlay._api.functions import StoreOptions, Target
from saga_overlay._api.portal import Portal, iterate, open_portal
from saga_overlay._api.retries import Retries
from saga_overlay._api.store import OnEvent, check_transaction_options
from saga_overlay._api.streams import Bytes
from saga_overlay._model.paths import PathArg
from saga_overlay._model.results import Resolve
from saga_overlay._overlay.layout import Into
from saga_overlay.backend import Backend

__all__ = [
    "Reader",
    "Store",
    "Transaction",
    "Writer",
    "apply_overlay",
    "open_store",
    "overlay_digest",
    "transaction",
]

_T = TypeVar("_T")
if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_Target: TypeAlias = "PathArg | AbstractFileSystem | Backend | Store"
_Data: TypeAlias = Bytes | os.PathLike[str] | Iterable[bytes]
_Paths: TypeAlias = list[str]
_Pendings: TypeAlias = list[so.Pending]


@final
class Reader:
    """See :class:`saga_overlay.Reader`."""

    def __init__(self, portal: Portal, reader: so.Reader) -> None:
        self._call, self._reader = portal.call, reader

    def read(self, size: int = -1) -> bytes:
        return self._call(self._reader.read, size)

    def readline(self) -> bytes:
        return self._call(self._reader.readline)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._call(self._reader.seek, offset, whence)

    def tell(self) -> int:
        return self._call(self._reader.tell)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")


@final
class Writer:
    """See :class:`saga_overlay.Writer`."""

    def __init__(self, portal: Portal, writer: so.Writer) -> None:
        self._call, self._writer = portal.call, writer

    def write(self, data: Bytes) -> int:
        return self._call(self._writer.write, data)


@final
class Transaction:
    """See :class:`saga_overlay.Transaction`. ``data`` may also be a plain iterable of bytes."""

    def __init__(self, portal: Portal, tx: so.Transaction) -> None:
        self._portal, self._call, self._tx = portal, portal.call, tx
        # A new thread does not inherit a savepoint, so joining one inside it would hang for ever.
        tx._gate.patience = tx._driver.wait_timeout

    @property
    def id(self) -> str:
        return self._tx.id

    @property
    def result(self) -> so.Commit | None:
        return self._tx.result

    def read(self, path: PathArg) -> bytes:
        return self._call(self._tx.read, path)

    def read_text(self, path: PathArg, *, encoding: str = "utf-8") -> str:
        return self._call(self._tx.read_text, path, encoding=encoding)

    def stat(self, path: PathArg) -> so.FileInfo:
        return self._call(self._tx.stat, path)

    def exists(self, path: PathArg) -> bool:
        return self._call(self._tx.exists, path)

    def list(self, prefix: PathArg = "") -> _Paths:
        return self._call(self._tx.list, prefix)

    def write(
        self, path: PathArg, data: _Data, *, expect: Expect = None, mode: int | None = None
    ) -> None:
        self._call(self._tx.write, path, iterate(data), expect=expect, mode=mode)

    def append(self, path: PathArg, data: _Data) -> None:
        self._call(self._tx.append, path, iterate(data))

    def delete(
        self,
        path: PathArg,
        *,
        expect: Expect = None,
        recursive: bool = False,
        missing_ok: bool = False,
    ) -> None:
        self._call(self._tx.delete, path, expect=expect, recursive=recursive, missing_ok=missing_ok)

    def move(self, src: PathArg, dst: PathArg, *, overwrite: bool = False) -> None:
        self._call(self._tx.move, src, dst, overwrite=overwrite)

    @overload
    def open(self, path: PathArg, mode: Literal["rb"] = "rb") -> AbstractContextManager[Reader]: ...
    @overload
    def open(self, path: PathArg, mode: Literal["wb"]) -> AbstractContextManager[Writer]: ...
    def open(self, path: PathArg, mode: Any = "rb") -> AbstractContextManager[Reader | Writer]:
        return self._stream(path, mode)

    def stage_file(self, path: PathArg) -> AbstractContextManager[Path]:
        return self._portal.enter(self._tx.stage_file(path))

    def stage_dir(self, prefix: PathArg) -> AbstractContextManager[Path]:
        return self._portal.enter(self._tx.stage_dir(prefix))

    def savepoint(self) -> AbstractContextManager[None]:
        return self._portal.enter(self._tx.savepoint())

    def publish(self) -> None:
        self._call(self._tx.publish)

    def rollback(self) -> None:
        self._call(self._tx.rollback)

    def step(self, step: so.Step, args: Any = None, /) -> Any:
        return self._call(self._tx.step, step, args)

    def commit_with(self, step: so.Step, args: Any = None, /) -> Any:
        return self._call(self._tx.commit_with, step, args)

    def apply_overlay(
        self,
        source: PathArg,
        *,
        into: Into = "",
        prune: bool = False,
        exclude: str | Iterable[str] = (),
        expect_digest: str | None = None,
    ) -> str:
        return self._call(
            self._tx.apply_overlay,
            source,
            into=into,
            prune=prune,
            exclude=exclude,
            expect_digest=expect_digest,
        )

    @contextlib.contextmanager
    def _stream(self, path: PathArg, mode: Any) -> Iterator[Reader | Writer]:
        with self._portal.enter(self._tx.open(path, mode)) as file:
            yield Reader(self._portal, file) if mode == "rb" else Writer(self._portal, file)


@final
class Store:
    """See :class:`saga_overlay.Store`. Safe to share between threads."""

    def __init__(self, portal: Portal, store: so.Store) -> None:
        self._portal, self._call, self._store = portal, portal.call, store

    @property
    def location(self) -> str:
        return self._store.location

    @property
    def capabilities(self) -> so.Capabilities:
        return self._store.capabilities

    def register(self, step: so.Step, *, deps: Any = None) -> None:
        self._store.register(step, deps=deps)

    @contextlib.contextmanager
    def transaction(
        self, *, label: str | None = None, wait_timeout: float = 60.0, on_event: OnEvent = None
    ) -> Iterator[Transaction]:
        block = self._store.transaction(label=label, wait_timeout=wait_timeout, on_event=on_event)
        with self._portal.enter(block) as tx:
            yield Transaction(self._portal, tx)

    def run(
        self,
        fn: Callable[[Transaction], _T],
        /,
        *,
        retries: int = 10,
        label: str | None = None,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> _T:
        """``fn`` runs in the calling thread."""
        if inspect.iscoroutinefunction(fn):
            raise so.InvalidInputError("run() here takes a plain function, not an async one")
        attempts = Retries(retries)
        while True:
            block = self._store._transaction(
                attempts, label=label, wait_timeout=wait_timeout, on_event=on_event
            )
            try:
                with self._portal.enter(block) as tx:
                    return fn(Transaction(self._portal, tx))
            except Exception as error:
                time.sleep(attempts.pause_after(error))

    def read(self, path: PathArg) -> bytes:
        return self._call(self._store.read, path)

    def stat(self, path: PathArg) -> so.FileInfo:
        return self._call(self._store.stat, path)

    def list(self, prefix: PathArg = "") -> _Paths:
        return self._call(self._store.list, prefix)

    def pending(self) -> _Pendings:
        return self._call(self._store.pending)

    def recover(
        self, id: str | None = None, *, resolve: Resolve | None = None, on_event: OnEvent = None
    ) -> so.RecoveryReport:
        return self._call(self._store.recover, id, resolve=resolve, on_event=on_event)

    def close(self) -> None:
        self._call(self._store.aclose)


@contextlib.contextmanager
def open_store(target: _Target, **options: Unpack[StoreOptions]) -> Iterator[Store]:
    """See :func:`saga_overlay.open_store`."""
    with _reach(target) as (portal, inner), portal.enter(so.open_store(inner, **options)) as store:
        yield Store(portal, store)


@contextlib.contextmanager
def transaction(
    target: _Target,
    *,
    label: str | None = None,
    wait_timeout: float = 60.0,
    on_event: OnEvent = None,
    **options: Unpack[StoreOptions],
) -> Iterator[Transaction]:
    """See :func:`saga_overlay.transaction`."""
    check_transaction_options(label, wait_timeout, on_event)
    with (
        open_store(target, **options) as store,
        store.transaction(label=label, wait_timeout=wait_timeout, on_event=on_event) as tx,
    ):
        yield tx


def apply_overlay(
    source: PathArg,
    target: _Target,
    *,
    into: Into = "",
    prune: bool = False,
    exclude: str | Iterable[str] = (),
    expect_digest: str | None = None,
    label: str | None = None,
    wait_timeout: float = 60.0,
    on_event: OnEvent = None,
    **options: Unpack[StoreOptions],
) -> so.Commit:
    """See :func:`saga_overlay.apply_overlay`."""
    with _reach(target) as (portal, inner):
        return portal.call(
            so.apply_overlay,
            source,
            inner,
            into=into,
            prune=prune,
            exclude=exclude,
            expect_digest=expect_digest,
            label=label,
            wait_timeout=wait_timeout,
            on_event=on_event,
            **options,
        )


def overlay_digest(
    source: PathArg, *, exclude: str | Iterable[str] = (), on_event: OnEvent = None
) -> str:
    """See :func:`saga_overlay.overlay_digest`."""
    with open_portal() as portal:
        return portal.call(so.overlay_digest, source, exclude=exclude, on_event=on_event)


@contextlib.contextmanager
def _reach(target: _Target) -> Iterator[tuple[Portal, Target]]:
    """An open store is used on its own event loop."""
    if isinstance(target, Store):
        yield target._portal, target._store
    elif isinstance(target, so.Store):
        raise so.InvalidInputError("an async Store belongs to its event loop; pass its location")
    else:
        with open_portal() as portal:
            yield portal, target
