"""The blocking transaction and its handles."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Unpack, final, overload

import saga_overlay as so
from saga_overlay._api.files import Expect
from saga_overlay._api.overlay_files import OverlayFiles
from saga_overlay._api.sources import Source, SourceOptions
from saga_overlay._api.streams import Bytes
from saga_overlay._api.targets import StoreOptions
from saga_overlay._model.paths import PathArg
from saga_overlay._overlay.layout import Into
from saga_overlay._runtime.bridge import Bridge, iterate
from saga_overlay.sync._streams import Reader, Writer, reading, writing
from saga_overlay.sync._targets import admit

if TYPE_CHECKING:
    from saga_overlay.sync._store import SyncTarget

_Data: TypeAlias = Bytes | os.PathLike[str] | Iterable[bytes]
_Paths: TypeAlias = list[str]


class Files:
    """``data`` may also be a plain iterable of bytes."""

    def __init__(self, bridge: Bridge, files: OverlayFiles) -> None:
        self._bridge, self._call, self._files = bridge, bridge.call, files

    def read(self, path: PathArg) -> bytes:
        return self._call(self._files.read, path)

    def read_text(self, path: PathArg, *, encoding: str = "utf-8") -> str:
        return self._call(self._files.read_text, path, encoding=encoding)

    def stat(self, path: PathArg) -> so.FileInfo:
        return self._call(self._files.stat, path)

    def exists(self, path: PathArg) -> bool:
        return self._call(self._files.exists, path)

    def list(self, prefix: PathArg = "") -> _Paths:
        return self._call(self._files.list, prefix)

    def write(
        self, path: PathArg, data: _Data, *, expect: Expect = None, mode: int | None = None
    ) -> None:
        self._call(self._files.write, path, iterate(data), expect=expect, mode=mode)

    def append(self, path: PathArg, data: _Data) -> None:
        self._call(self._files.append, path, iterate(data))

    def delete(
        self,
        path: PathArg,
        *,
        expect: Expect = None,
        recursive: bool = False,
        missing_ok: bool = False,
    ) -> None:
        self._call(
            self._files.delete, path, expect=expect, recursive=recursive, missing_ok=missing_ok
        )

    def move(self, src: PathArg, dst: PathArg, *, overwrite: bool = False) -> None:
        self._call(self._files.move, src, dst, overwrite=overwrite)

    @overload
    def open(self, path: PathArg, mode: Literal["rb"] = "rb") -> AbstractContextManager[Reader]: ...
    @overload
    def open(self, path: PathArg, mode: Literal["wb"]) -> AbstractContextManager[Writer]: ...
    def open(self, path: PathArg, mode: Any = "rb") -> AbstractContextManager[Reader | Writer]:
        return self._stream(path, mode)

    def stage_file(self, path: PathArg, *, replace: bool = False) -> AbstractContextManager[Path]:
        return self._bridge.enter(self._files.stage_file(path, replace=replace))

    def stage_dir(self, prefix: PathArg, *, replace: bool = False) -> AbstractContextManager[Path]:
        return self._bridge.enter(self._files.stage_dir(prefix, replace=replace))

    def apply_overlay(
        self,
        source: Source,
        *,
        into: Into = "",
        prune: bool = False,
        exclude: str | Iterable[str] = (),
        expect_digest: str | None = None,
        plan: so.Plan | PathArg | None = None,
        source_options: SourceOptions = None,
        zip_encoding: str | None = None,
    ) -> str:
        return self._call(
            self._files.apply_overlay,
            source,
            into=into,
            prune=prune,
            exclude=exclude,
            expect_digest=expect_digest,
            plan=plan,
            source_options=source_options,
            zip_encoding=zip_encoding,
        )

    @contextlib.contextmanager
    def _stream(self, path: PathArg, mode: Any) -> Iterator[Reader | Writer]:
        wrap: Any = reading if mode == "rb" else writing
        with (
            self._bridge.enter(self._files.open(path, mode)) as handle,
            wrap(self._bridge, handle) as file,
        ):
            yield file


@final
class Participant(Files):
    """See :class:`saga_overlay.Participant`."""


@final
class Transaction(Files):
    """See :class:`saga_overlay.Transaction`."""

    def __init__(self, bridge: Bridge, tx: so.Transaction) -> None:
        super().__init__(bridge, tx)
        self._tx = tx

    @property
    def id(self) -> str:
        return self._tx.id

    @property
    def result(self) -> so.Commit | None:
        return self._tx.result

    def savepoint(self) -> AbstractContextManager[None]:
        return self._bridge.enter(self._tx.savepoint())

    def publish(self) -> None:
        self._call(self._tx.publish)

    def rollback(self) -> None:
        self._call(self._tx.rollback)

    def step(self, step: so.Step, args: Any = None, /) -> Any:
        return self._call(self._tx.step, step, args)

    def commit_with(self, step: so.Step, args: Any = None, /) -> Any:
        return self._call(self._tx.commit_with, step, args)

    def join(self, store: SyncTarget, **options: Unpack[StoreOptions]) -> Participant:
        joined = self._call(self._tx.join, admit(self._bridge, store), **options)
        return Participant(self._bridge, joined)

    def detach(self, *, ttl: float | timedelta) -> str:
        return self._call(self._tx.detach, ttl=ttl)
