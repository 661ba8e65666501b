"""Any fsspec filesystem, through the calls that do not expand globs. It has no conditions."""

from __future__ import annotations

import contextlib
import errno
import re
import secrets
import stat as modes
import threading
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, BinaryIO, Final

from fsspec import AbstractFileSystem
from msgspec.structs import replace

from saga_overlay.backend import (
    STATE_DIRECTORY,
    UNMET,
    VACANT,
    Attributes,
    InvalidInputError,
    Kind,
    RequestError,
    SagaError,
    Stat,
    Upload,
    ancestors,
    cancellation,
    is_private,
)
from saga_overlay_backends.fsspec._drivers import wire
from saga_overlay_backends.fsspec._drivers.base import PLAIN, Driver, Skip

_KINDS: Final = {"file": Kind.FILE, "directory": Kind.DIRECTORY}
_GONE: Final = (FileNotFoundError, NotADirectoryError)
_NETWORK: Final = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EIO, None)
#: In a file's metadata: its user and group, as ``1000:100``.
_OWNERS: Final = "owners"
#: In the metadata of a write: fail if someone loses access, where a rollback would go on.
EXACT: Final = "exact"


def owners(attributes: Attributes) -> tuple[int, int] | None:
    match = re.fullmatch(r"(\d{1,10}):(\d{1,10})", attributes.metadata.get(_OWNERS, ""))
    return (int(match[1]), int(match[2])) if match else None


class _FairLock:
    """A thread that calls in a loop must not keep out the one that renews the lease."""

    def __init__(self) -> None:
        self._next = threading.Lock()
        self._held = threading.Lock()

    def __enter__(self) -> None:
        with self._next:
            self._held.acquire()

    def __exit__(self, *_: object) -> None:
        self._held.release()


class Generic(Driver):
    versioned = False
    directories = True
    upload_width = 1

    def __init__(self, fs: Any, root: str) -> None:
        super().__init__(fs, root)
        self._lock: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        self.width = 16
        self._state_attributes: Attributes | None = None
        if not fs.async_impl:
            # Few blocking clients can be shared between threads, so the lease waits its turn.
            self.part = self.whole = 1 << 20
            self._lock, self.width = self.memory.setdefault("lock", _FairLock()), 1
        # The inherited move is a copy and a delete, which would gain nothing.
        self.atomic = type(fs).mv is not AbstractFileSystem.mv

    @property
    def server(self) -> str:
        return f"{type(self._fs).__name__} {self.root}"

    def head(self, key: str) -> Stat | None:
        with self.calling():
            return self._head(key)

    def get(self, key: str, start: int, end: int) -> tuple[Stat, bytes] | None:
        with self.calling():
            if (stat := self._head(key)) is None or stat.kind is not Kind.FILE:
                return stat and (stat, b"")
            try:
                # One byte more shows whether it has grown since its size was read.
                data = self._read(self.path(key), start, min(end, stat.size + 1))
            except _GONE:
                return None
        if len(data) != max(min(stat.size, end) - start, 0):
            raise RequestError(503, "it changed while it was read")
        return stat, data

    def page(
        self, prefix: str, most: int, token: str | None, skip: Skip | None
    ) -> tuple[dict[str, Stat], str | None]:
        found: dict[str, Stat] = {}
        with self.calling():
            queue = [] if self._link_above(prefix) else [prefix.rpartition("/")[0]]
        while queue:
            directory = queue.pop()
            for key, stat in self._children(directory):
                if key.startswith(prefix):
                    found[key] = stat
                    if stat.kind is Kind.DIRECTORY and not (skip and skip(key, stat.kind)):
                        queue.append(key)
        return found, None

    def put(
        self, key: str, data: bytes, attributes: Attributes, expect: str | None, scratch: str
    ) -> str:
        if not self.atomic:
            with self._changing(key):
                path = self.path(key)
                self._with_parents(path, lambda: self._write(path, data))
                self.set_metadata(path, attributes)
            return ""
        temporary = scratch + secrets.token_hex(16)
        with self.calling():
            self._refuse_links(temporary)
            path = self.path(temporary)
            attributes = self.make_private(temporary, key, attributes)
            self._with_parents(path, lambda: self._write(path, data))
        return self.promote(temporary, key, attributes, expect)

    def start(self, key: str, attributes: Attributes, scratch: str) -> Upload:
        return _Stream(self, key, attributes, scratch + secrets.token_hex(16))

    def copy(self, source: str, stat: Stat, key: str, attributes: Attributes) -> str | None:
        # One long call would keep a blocking client from renewing its lease.
        if self._fs.async_impl:
            with self.calling(), contextlib.suppress(NotImplementedError):
                target = self.path(key)
                self._with_parents(target, lambda: self._fs.cp_file(self.path(source), target))
                return ""
        return None

    def delete(self, key: str, expect: str | None) -> None:
        with self._changing(key), contextlib.suppress(*_GONE):
            self._remove(self.path(key))

    def move(self, source: str, key: str, expect: str | None) -> None:
        old, new = self.path(source), self.path(key)
        with self._changing(source, key):
            self._with_parents(new, lambda: self._rename(old, new, exclusive=expect == VACANT))

    def is_writable(self, key: str) -> bool:
        """Who is asking is not known, so only a file that nobody may write to is not."""
        stat = self.head(key)
        mode = ((stat and stat.attributes) or PLAIN).mode
        return mode is None or bool(mode & 0o222)

    def make_directory(self, key: str, mode: int | None) -> None:
        with self._changing(key):
            if is_private(key):
                self._make_parent(self.path(key))
                return
            self._fs.makedirs(self.path(key), exist_ok=True)
            self.chmod(self.path(key), mode)

    def remove_directory(self, key: str) -> None:
        if self._children(key):
            raise RequestError(UNMET, "it is not empty")
        with self._changing(key), contextlib.suppress(*_GONE):
            self._fs.rmdir(self.path(key))

    def make_root(self) -> None:
        if self.head(STATE_DIRECTORY) is None:
            self.make_directory("", None)
            root = ((stat := self.head("")) and stat.attributes) or PLAIN
            mode = root.mode or 0
            # It holds copies of files, so only those who may write to the root get in.
            shared = mode & 0o2070 if mode & modes.S_IWGRP else 0
            shared |= mode & 0o1007 if mode & modes.S_IWOTH else 0
            self.make_directory(STATE_DIRECTORY, 0o700)
            with self._changing():
                self.set_metadata(self.path(STATE_DIRECTORY), replace(root, mode=0o700 | shared))
            self.put(
                f"{STATE_DIRECTORY}/.gitignore", b"*\n", PLAIN, None, f"{STATE_DIRECTORY}/new-"
            )

    def writer(self, key: str) -> BinaryIO:
        path, opened = self.path(key), list[BinaryIO]()
        self._with_parents(path, lambda: opened.append(self._open(path)))
        return opened[0]

    def make_private(self, temporary: str, key: str, attributes: Attributes) -> Attributes:
        """Keep others from a file that is about to be written. Return what it is to get then."""
        state = self._state()
        if state.mode is None or not state.mode & 0o011:
            return attributes
        if attributes.mode is None and key.startswith(f"{STATE_DIRECTORY}/"):
            return replace(attributes, mode=0o644)  # A record, which all who get in must read.
        path = self.path(temporary)
        self._with_parents(path, lambda: self._write(path, b""))
        if attributes.mode is None:
            attributes = replace(
                attributes, mode=(_stat(self._info(path)).attributes or PLAIN).mode
            )
        self.chmod(path, 0o600)
        return attributes

    def set_metadata(self, path: str, attributes: Attributes) -> None:
        self.chmod(path, attributes.mode)

    def promote(self, temporary: str, key: str, attributes: Attributes, expect: str | None) -> str:
        source, target = self.path(temporary), self.path(key)
        if self.atomic:
            with self.calling():
                self.set_metadata(source, attributes)
            self.move(temporary, key, expect)
            return ""
        with self._changing(key):
            file = self.writer(key)
        start = 0
        while (found := self.get(temporary, start, start + self.part)) and found[1]:
            with self._changing():
                file.write(found[1])
            start += len(found[1])
        with self._changing():
            file.close()
            self.set_metadata(target, attributes)
        return ""

    def path(self, key: str) -> str:
        path = f"{self.root.rstrip('/')}/{key}" if self.root and key else self.root or key
        if self._fs._strip_protocol(path) not in (path, f"/{path}"):
            raise InvalidInputError(f"this storage would take {key!r} for another name; rename it")
        return path

    def chmod(self, path: str, mode: int | None) -> None:
        if mode is not None and hasattr(self._fs, "chmod"):
            self._fs.chmod(path, mode)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        wire.current().watched = True
        try:
            with self._lock:
                cancellation.get().check()
                self._connect()
                yield
            return
        except (RequestError, SagaError):
            raise
        except Exception as error:
            failure = _translate(error)
        raise failure from None

    @contextlib.contextmanager
    def _changing(self, *keys: str) -> Iterator[None]:
        attempt, sent = wire.current(), False
        try:
            with self.calling():
                for key in keys:
                    self._refuse_links(key)
                attempt.sending()
                sent = True
                yield
        except RequestError as error:
            attempt.answered += sent and error.status is not None
            if sent and not self.atomic and error.status is not None:
                # It may have left a part of the content, so this is no plain refusal.
                raise RequestError(500, str(error), transient=False) from None
            raise
        attempt.answered += 1

    def _with_parents(self, path: str, work: Callable[[], object]) -> None:
        try:
            work()
        except FileNotFoundError:
            self._make_parent(path.rpartition("/")[0])
            work()

    def _make_parent(self, path: str) -> None:
        """One in the state directory is for the same users, whatever the server's umask."""
        self._fs.makedirs(path, exist_ok=True)
        inside = self.path(STATE_DIRECTORY) + "/"
        while path.startswith(inside):
            with contextlib.suppress(PermissionError):  # Another user has made it.
                self.set_metadata(path, self._state())
            path = path.rpartition("/")[0]

    def _state(self) -> Attributes:
        if self._state_attributes is None and (stat := self._head(STATE_DIRECTORY)):
            self._state_attributes = stat.attributes
        return self._state_attributes or PLAIN

    def _link_above(self, key: str) -> str | None:
        """The parent that is a link, if the storage has any. It could lead out of the root."""
        return None

    def _refuse_links(self, key: str) -> None:
        if (link := self._link_above(key)) is not None:
            raise InvalidInputError(
                f"{link!r} is a symbolic link, and is never followed; remove it or leave it out"
            )

    def _head(self, key: str) -> Stat | None:
        if self._link_above(key) is not None:
            return Stat(kind=Kind.OTHER)
        try:
            return _stat(self._info(self.path(key)))
        except _GONE:
            return None
        except OSError:
            # Some servers have no code for "a parent is a file".
            parent = next(ancestors(key), "")
            if parent and ((above := self._head(parent)) is None or above.kind is Kind.FILE):
                return None
            raise

    def _children(self, directory: str) -> list[tuple[str, Stat]]:
        path = self.path(directory)
        with self.calling():
            try:
                listing = self._ls(path)
            except _GONE:
                return []
            except Exception:
                if (stat := self._head(directory)) and stat.kind is Kind.DIRECTORY:
                    raise
                return []
        return [
            (f"{directory}/{name}" if directory else name, _stat(info))
            for info in listing
            if (full := info["name"].rstrip("/")).strip("/") != path.strip("/")
            and (name := full.rpartition("/")[2]) not in (".", "..")
        ]

    def _connect(self) -> None:
        self._fs.invalidate_cache()

    def _info(self, path: str) -> Mapping[str, Any]:
        info: Mapping[str, Any] = self._fs.info(path)
        return info

    def _ls(self, path: str) -> list[Mapping[str, Any]]:
        return list(self._fs.ls(path, detail=True))

    def _read(self, path: str, start: int, end: int) -> bytes:
        return bytes(self._fs.cat_file(path, start=start, end=end))

    def _write(self, path: str, data: bytes) -> None:
        self._fs.pipe_file(path, data)

    def _open(self, path: str) -> BinaryIO:
        file: BinaryIO = self._fs.open(path, "wb")
        return file

    def _rename(self, old: str, new: str, *, exclusive: bool) -> None:
        self._fs.mv(old, new)

    def _remove(self, path: str) -> None:
        self._fs.rm_file(path)


class _Stream(Upload):
    """One temporary file, written in order."""

    def __init__(self, driver: Generic, key: str, attributes: Attributes, temporary: str) -> None:
        self._driver = driver
        self._key = key
        self._temporary = temporary
        self._failure: RequestError | None = None
        with driver.calling():
            self._attributes = driver.make_private(temporary, key, attributes)
            self._file = driver.writer(temporary)

    def add(self, index: int, data: bytes) -> None:
        self._use(lambda: self._file.write(data))

    def complete(self, expect: str | None) -> str:
        self._use(self._file.close)
        return self._driver.promote(self._temporary, self._key, self._attributes, expect)

    def _use(self, work: Callable[[], object]) -> None:
        """After a failure nobody knows how much was written, so there is no second try."""
        if self._failure is None:
            try:
                with self._driver.calling():
                    work()
                return
            except RequestError as error:
                self._failure = RequestError(error.status, str(error), transient=False)
        raise self._failure


def _stat(info: Mapping[str, Any]) -> Stat:
    kind = Kind.OTHER if info.get("islink") else _KINDS.get(info["type"], Kind.OTHER)
    size = int(info.get("size") or 0) if kind is Kind.FILE else 0
    mode, uid, gid = info.get("mode", info.get("permissions")), info.get("uid"), info.get("gid")
    written = info.get("mtime") or info.get("created")
    seconds = written.timestamp() if isinstance(written, datetime) else written
    return Stat(
        kind=kind,
        size=size,
        version=f"{size} {written or ''}",
        modified=seconds if isinstance(seconds, int | float) else None,
        attributes=Attributes(
            mode=modes.S_IMODE(mode) if isinstance(mode, int) else None,
            metadata={_OWNERS: f"{uid}:{gid}"} if type(uid) is type(gid) is int else {},
        ),
    )


def _translate(error: Exception) -> RequestError:
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, PermissionError):
        return RequestError(403, cause)
    if isinstance(error, NotImplementedError):
        return RequestError(501, cause)
    if isinstance(error, ConnectionError | TimeoutError | EOFError):
        return RequestError(None, cause)
    if isinstance(error, OSError) and (error.errno not in _NETWORK or type(error) is not OSError):
        return RequestError(400, cause)
    return RequestError(None, cause)
