"""``SagaFileSystem``: fsspec's calls, each put in terms of a look or an edit."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import posixpath
import secrets
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, BinaryIO, Final, Self, TypeVar, Unpack, final

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.compression import compr
from fsspec.core import get_compression, strip_protocol
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.utils import stringify_path

from saga_overlay._api.checks import check_transaction_options
from saga_overlay._api.overlay_files import OverlayFiles
from saga_overlay._api.targets import StoreOptions
from saga_overlay._changes.refusals import require_file
from saga_overlay._model.errors import InvalidInputError, NotFoundError, UnsupportedError
from saga_overlay._model.paths import ancestors, is_within, with_ancestors
from saga_overlay._runtime.bridge import Bridge
from saga_overlay.backend import Kind
from saga_overlay.fsspec import _names as names
from saga_overlay.fsspec._blocks import Block, Router
from saga_overlay.fsspec._edits import file_path
from saga_overlay.fsspec._files import Compressed, Reader, TextWriter, Writer
from saga_overlay.fsspec._looks import Info, inside, refusal
from saga_overlay.fsspec._opening import Opened
from saga_overlay.fsspec._scopes import InTransaction, OnStore, Scope
from saga_overlay.sync._arguments import Blocking

_T = TypeVar("_T")

_TEXT_OPTIONS: Final = ("encoding", "errors", "newline")


@final
class SagaFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """The files of a transaction, a draft, a store, or any target that ``open_store`` takes.

    Outside a transaction each change is one of its own. Any thread may use it.
    """

    protocol = "saga"
    cachable = False

    def __init__(
        self,
        target: Any = None,
        *,
        wait_timeout: float = 60.0,
        fo: str | None = None,
        target_protocol: str | None = None,
        target_options: Mapping[str, Any] | None = None,
        asynchronous: bool = False,
        **options: Unpack[StoreOptions],
    ) -> None:
        """``options`` are those of ``open_store``. The others are what fsspec and zarr pass."""
        check_transaction_options(None, wait_timeout, None)
        if unknown := options.keys() - StoreOptions.__annotations__.keys():
            raise InvalidInputError(
                f"{min(unknown)!r} is no option of SagaFileSystem; pass the storage's own in "
                "storage_options, or in a chained URL under its protocol, such as s3={...}"
            )
        if (target is None) == (fo is None):
            raise InvalidInputError(
                "give one target: SagaFileSystem(target), a URL such as 'saga::s3://bucket/table', "
                "or 'saga://PATH' with the storage option target="
            )
        if fo is not None:
            target = _chained(fo, target_protocol, target_options or {})
        self._begin(_scope_of(target, wait_timeout, options), secrets.token_hex(16))

    def _begin(self, scope: Scope, id: str, made: set[str] | None = None) -> None:
        super().__init__()
        self._id, self._made = id, set[str]() if made is None else made
        self._router = Router(scope, self._made)
        # The class's own cannot know which store a URL has to name.
        self.__dict__["_strip_protocol"] = functools.partial(_strip_own_url, scope)

    @classmethod
    def _over(cls, scope: Scope, id: str, made: set[str] | None = None) -> Self:
        fs = cls.__new__(cls)
        fs._begin(scope, id, made)
        fs.storage_args, fs.storage_options = (), {}
        return fs

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(scope := self._scope(), OnStore):
            raise InvalidInputError(
                "a transaction stays in its process, so its filesystem cannot be pickled; "
                "for workers, use SagaFileSystem(draft) and commit the draft"
            )
        return self._over, (scope, self._id)

    @property
    def _fs_token(self) -> str:
        return self._id

    @property
    def transaction(self) -> Block:
        """``with fs.transaction:`` commits all that any thread does with ``fs``, or none of it."""
        return self._router.block or Block(self._router)

    def start_transaction(self) -> Block:
        (block := self.transaction).start()
        return block

    def end_transaction(self) -> None:
        self.transaction.complete()

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        text = stringify_path(path).removeprefix("saga://")
        if text.startswith("saga::"):
            return ""
        # Some libraries hand back the whole URL that they have made the filesystem from.
        name, chained, root = text.partition("::")
        text = name if chained and text != stringify_path(path) and "://" in root else text
        return text.rstrip("/") or text[:1]

    def info(self, path: Any, **_: Any) -> Info:
        name = self._strip_protocol(path)
        try:
            return self._scope().look(lambda looks: looks.info(name))
        except NotFoundError:
            if inside(name) not in self._made:
                raise
        return _directory(name)

    def exists(self, path: Any, **_: Any) -> bool:
        """Unlike fsspec's own, it never takes a failure for a missing file."""
        return self._kind(path) is not Kind.MISSING

    def lexists(self, path: Any, **_: Any) -> bool:
        name = self._strip_protocol(path)
        kind = self._scope().look(lambda looks: looks.own_kind(name))
        return kind is not Kind.MISSING or inside(name) in self._made

    def isdir(self, path: Any) -> bool:
        return self._kind(path) is Kind.DIRECTORY

    def isfile(self, path: Any) -> bool:
        return self._kind(path) in (Kind.FILE, Kind.LINK)

    def modified(self, path: Any) -> datetime:
        """The present time for what has none yet, so that no cache takes it for unchanged."""
        time = self._scope().look(lambda looks: looks.modified(self._strip_protocol(path)))
        return datetime.now(UTC) if time is None else datetime.fromtimestamp(time / 1e6, UTC)

    def ls(self, path: Any, detail: bool = True, **_: Any) -> list[Any]:
        if (top := self.info(path))["type"] != "directory":
            return [top if detail else top["name"]]
        found = self._listing(top["name"], deep=False, detail=detail)
        return [found[name] if detail else name for name in sorted(found)]

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **_: Any,
    ) -> Any:
        _check_depth(maxdepth)
        try:
            top = self.info(path)
        except NotFoundError:
            return {} if detail else []
        found = {top["name"]: top} if inside(top["name"]) else {}
        level, depth = [top], 0
        while directories := [info["name"] for info in level if info["type"] == "directory"]:
            level, depth = [], depth + 1
            for name in directories:
                below = self._listing(name, deep=maxdepth is None, detail=detail)
                found |= below
                level += below.values() if maxdepth and depth < maxdepth else ()
        wanted = [name for name in sorted(found) if withdirs or found[name]["type"] != "directory"]
        return {name: found[name] for name in wanted} if detail else wanted

    def expand_path(
        self,
        path: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        assume_literal: bool = False,
        **_: Any,
    ) -> list[str]:
        _check_depth(maxdepth)
        found = set[str]()
        for one in self._several(path):
            found |= names.expand(
                self, one, recursive=recursive, maxdepth=maxdepth, literal=assume_literal
            )
        if not found:
            raise NotFoundError(f"{path!r} matches nothing; check the path")
        return sorted(found)

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        if not start and end is None:
            return self._scope().look(lambda looks: looks.read(self._strip_protocol(path)))
        with self._reader(self._strip_protocol(path)) as file:
            start, end, _step = slice(start, end).indices(file.size)
            file.seek(start)
            return file.read(max(end - start, 0))

    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        binary = mode.replace("t", "").replace("b", "") + "b"
        if binary == "rb":
            return super().open(path, mode, compression=compression, **options)
        name = self._strip_protocol(path)
        with contextlib.ExitStack() as on_failure:
            codec = get_compression(name, compression)
            file = on_failure.enter_context(self._open(name, binary, codec=codec, **options))
            if "b" not in mode:
                text = {key: options[key] for key in _TEXT_OPTIONS if key in options}
                file = TextWriter(file, write_through=True, **text)
            on_failure.pop_all()
        return file

    def _open(
        self,
        path: str,
        mode: str = "rb",
        *,
        autocommit: bool = True,
        codec: str | None = None,
        **_: Any,
    ) -> Any:
        if mode == "rb":
            return self._reader(path)
        if mode not in ("wb", "ab", "xb"):
            raise io.UnsupportedOperation(
                f"cannot open {path!r} with mode {mode!r}; to update a file in place, "
                "use tx.stage_file()"
            )
        scope, name = self._changing(), file_path(path)
        if not autocommit and isinstance(scope, OnStore):
            raise UnsupportedError("autocommit=False is not needed; use 'with fs.transaction:'")
        if mode == "xb" and self.lexists(name):
            raise refusal(errno.EEXIST, path)

        @functools.cache
        def start() -> int:
            """It is looked up only if it is asked for, since appends that read nothing queue."""
            return self.size(name) if mode == "ab" and self.exists(name) else 0

        content = scope.content(name, mode)
        return Writer(path, mode, Compressed(content, compr[codec]) if codec else content, start)

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **_: Any) -> None:
        modes = {"overwrite": "wb", "create": "xb", "append": "ab"}
        if mode not in modes:
            raise InvalidInputError(f"mode must be one of {', '.join(modes)}, not {mode!r}")

        def write(fs: SagaFileSystem) -> None:
            with fs._open(self._strip_protocol(path), modes[mode]) as file:
                file.write(value)

        self._together(write)

    def pipe(self, path: Any, value: Any = None, **options: Any) -> None:
        path = path if isinstance(path, dict) else stringify_path(path)
        self._together(lambda fs: fsspec.AbstractFileSystem.pipe(fs, path, value, **options))

    def put_file(
        self, lpath: Any, rpath: Any, callback: Any = DEFAULT_CALLBACK, mode: str = "", **_: Any
    ) -> None:
        if os.path.isdir(lpath):
            self.makedirs(rpath, exist_ok=True)
            return
        name = file_path(self._strip_protocol(rpath))
        callback.set_size(size := os.path.getsize(lpath))
        self._changing().edit(lambda edits: edits.put(lpath, name, exclusive=mode == "create"))
        callback.relative_update(size)

    def put(self, lpath: Any, rpath: Any, *args: Any, **options: Any) -> None:
        ends = _text(lpath), _text(rpath)
        self._together(lambda fs: fsspec.AbstractFileSystem.put(fs, *ends, *args, **options))

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = None,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        local = _text(lpath)
        if isinstance(local, str):
            local = fsspec.filesystem("file")._strip_protocol(local) + "/" * local.endswith("/")
        pairs = self._pairs(rpath, local, recursive, maxdepth, os.path.isdir)
        sources, targets = [old for old, _ in pairs], [new for _, new in pairs]
        super().get(sources, targets, callback=callback or DEFAULT_CALLBACK, **options)

    def cp_file(self, path1: Any, path2: Any, **_: Any) -> None:
        source, target = self._inside(path1), self._inside(path2)
        if source in self._made and self.isdir(source):
            self.makedirs(target, exist_ok=True)
        else:
            self._changing().edit(lambda edits: edits.copy(source, target))

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **_: Any,
    ) -> None:
        def copy(fs: SagaFileSystem) -> None:
            for source, target in fs._pairs(path1, path2, recursive, maxdepth, fs.isdir):
                if on_error != "ignore" or fs.exists(source):
                    fs.cp_file(source, target)

        self._together(copy)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        """Files move as themselves, and only what has moved is removed."""

        def move(fs: SagaFileSystem) -> list[tuple[str, str]]:
            found = []
            if isinstance(path2, list | tuple):
                found = fs._pairs(path1, path2, recursive, maxdepth, fs.isdir)
            elif isinstance(path1, list | tuple):
                for one in path1:
                    found += fs._moves(one, f"{_text(path2)}/", recursive, maxdepth)
            elif not (self._inside(path1) == self._inside(path2) and fs.lexists(path1)):
                found = fs._moves(path1, path2, recursive, maxdepth)
            pairs = [(self._inside(old), self._inside(new)) for old, new in found]
            whole = recursive and maxdepth is None
            real = [(old, new) for old, new in pairs if not fs._is_only_made(old)]
            fs._scope().edit(lambda edits: edits.move(real, whole=whole))
            return pairs

        pairs = self._together(move)
        made = [new for old, new in pairs if old in self._made]
        self._forget(old for old, _ in pairs)
        self._made |= with_ancestors(made)

    def rm_file(self, path: Any) -> None:
        name = self._inside(path)
        self._changing().edit(lambda edits: edits.remove([name], recursive=False))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        def remove(fs: SagaFileSystem) -> list[str]:
            partly = recursive and maxdepth is not None
            found = [*map(inside, fs.expand_path(path, recursive=partly, maxdepth=maxdepth))]
            real = [name for name in found if not fs._is_only_made(name)]
            if partly:
                fs._scope().edit(lambda edits: edits.remove_listed(real))
            else:
                fs._scope().edit(lambda edits: edits.remove(real, recursive=recursive))
            return found

        if self._several(path):
            self._forget(self._together(remove))

    def rmdir(self, path: Any) -> None:
        def remove(fs: SagaFileSystem) -> None:
            if (kind := fs._kind(path)) is Kind.MISSING:
                require_file(path, kind)
            if kind is not Kind.DIRECTORY:
                raise refusal(errno.ENOTDIR, path)
            if not fs._scope().edit(lambda edits: edits.remove_if_empty(self._inside(path))):
                raise refusal(errno.ENOTEMPTY, path)

        self._together(remove)
        self._forget([self._inside(path)])

    def mkdir(self, path: Any, create_parents: bool = True, **_: Any) -> None:
        if not create_parents and self._has_directories():
            parent = self._parent(path)
            if not self.exists(parent):
                require_file(parent, Kind.MISSING)
        self.makedirs(path)

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        """In an object store only this filesystem knows of it, until it has a file."""
        name = self._inside(path)
        if not self._has_directories():
            self._made |= with_ancestors([name])
            return
        # Most calls find it there, and so need no transaction, which would wait for its writers.
        if (kind := self._kind(name)) is Kind.MISSING:
            self._changing().edit(lambda edits: edits.make_directory(name))
        elif kind is not Kind.DIRECTORY or not exist_ok:
            raise refusal(errno.EEXIST, name)

    def _scope(self) -> Scope:
        return self._router.scope()

    def _changing(self) -> Scope:
        return self._router.scope_to_change()

    def _together(self, work: Callable[[SagaFileSystem], _T]) -> _T:
        """Run several calls as one change. It may be run again after a conflict."""
        return self._changing().together(lambda one: work(self._over(one, self._id, self._made)))

    def _kind(self, path: Any) -> Kind:
        kind = self._stored_kind(path)
        return Kind.DIRECTORY if kind is Kind.MISSING and self._inside(path) in self._made else kind

    def _stored_kind(self, path: Any) -> Kind:
        return self._scope().look(lambda looks: looks.kind(self._strip_protocol(path)))

    def _is_only_made(self, path: Any) -> bool:
        return self._inside(path) in self._made and self._stored_kind(path) is Kind.MISSING

    def _forget(self, paths: Iterable[str]) -> None:
        gone = set(paths)
        self._made -= {p for p in [*self._made] if not gone.isdisjoint((p, *ancestors(p)))}

    def _listing(self, name: str, *, deep: bool, detail: bool) -> dict[str, Info]:
        found = self._scope().look(lambda looks: looks.listing(name, deep=deep, detail=detail))
        top = inside(name)
        for path in [path for path in [*self._made] if path != top and is_within(path, top)]:
            if "/" not in (rest := path[len(top) :].lstrip("/")) or deep:
                found.setdefault(made := posixpath.join(name, rest), _directory(made))
        return found

    def _reader(self, path: str) -> Reader:
        opened: list[BinaryIO] = []
        try:
            # A look that is repeated opens the file again.
            self._scope().look(lambda looks: looks.open(path, opened.append))
            return Reader(path, opened.pop())
        finally:
            for file in opened:
                file.close()

    def _moves(
        self, source: Any, target: Any, recursive: bool, maxdepth: int | None
    ) -> list[tuple[str, str]]:
        if not recursive and self.isdir(source):
            raise refusal(errno.EISDIR, source)
        return self._pairs(source, target, recursive, maxdepth, self.isdir)

    def _has_directories(self) -> bool:
        return self._scope().backend.capabilities.directories

    def _inside(self, path: Any) -> str:
        return inside(self._strip_protocol(path))

    def _several(self, path: Any) -> list[str]:
        found: list[str] = self._strip_protocol(
            [path] if isinstance(path, str | os.PathLike) else list(path)
        )
        return found

    def _pairs(
        self,
        source: Any,
        target: Any,
        recursive: bool,
        maxdepth: int | None,
        is_directory: Callable[[str], bool],
    ) -> list[tuple[str, str]]:
        return names.pairs(
            self,
            _text(source),
            _text(target),
            recursive=recursive,
            maxdepth=maxdepth,
            is_directory=is_directory,
        )


def _scope_of(target: Any, wait_timeout: float, options: StoreOptions) -> Scope:
    inner = target._inner if isinstance(target, Blocking) else target
    if not isinstance(inner, OverlayFiles):
        return OnStore(Opened.of(inner, options), wait_timeout)
    if options:
        raise InvalidInputError(f"a transaction's store is open already; remove {min(options)}")
    return InTransaction(Bridge(inner._loop) if inner is target else target._bridge, inner)


def _chained(path: str, protocol: str | None, options: Mapping[str, Any]) -> Any:
    """The target that the rest of a chained URL names."""
    if protocol is None:
        return path
    if protocol in ("file", "local"):
        return os.path.abspath(path)
    return DirFileSystem(path, fsspec.filesystem(protocol, **options), skip_instance_cache=True)


def _strip_own_url(scope: Scope, path: Any) -> Any:
    """A URL with another root, even one below this, would be taken to start at this root."""
    if isinstance(path, list):
        return [_strip_own_url(scope, one) for one in path]
    name, text = SagaFileSystem._strip_protocol(path), stringify_path(path)
    if text.startswith(("saga::", "saga://")) and "::" in text and "::" not in name:
        root, backend = strip_protocol(url := text.rpartition("::")[2]), scope.backend
        if backend.local_root is not None:
            is_own = os.path.realpath(root) == os.path.realpath(backend.local_root)
        else:
            is_own = backend.location.endswith((f"/{root.strip('/')}", url.rstrip("/")))
        if not is_own:
            raise InvalidInputError(
                f"that URL names another root than this filesystem's, {backend.location!r}; "
                "give a path from this root"
            )
    return name


def _directory(name: str) -> Info:
    return {"name": name, "size": 0, "type": "directory"}


def _text(path: Any) -> Any:
    return [*map(stringify_path, path)] if isinstance(path, list | tuple) else stringify_path(path)


def _check_depth(maxdepth: int | None) -> None:
    if maxdepth is not None and maxdepth < 1:
        raise InvalidInputError("maxdepth must be at least 1")
