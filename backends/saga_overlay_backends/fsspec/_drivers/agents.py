"""A deepagents backend. It moves whole files, and has no conditions, renames or versions.

Some such backends have directories and some do not, and none can make one. So all are treated as
buckets are: a directory is there while a file is below it.
"""

from __future__ import annotations

import contextlib
import contextvars
import errno
from collections.abc import Callable, Iterator
from typing import Any, Final

from fsspec import AbstractFileSystem

from saga_overlay.backend import (
    STATE_DIRECTORY,
    Attributes,
    InvalidInputError,
    Kind,
    RequestError,
    Stat,
    Upload,
    ancestors,
)
from saga_overlay_backends.fsspec._drivers.agent_disk import AgentDisk
from saga_overlay_backends.fsspec._drivers.base import Skip, WholeUpload
from saga_overlay_backends.fsspec._drivers.generic import Generic

SCHEME: Final = "deepagents"

_STATUSES: Final = {"permission_denied": 403, "is_directory": 400, "invalid_path": 400}


class _Client(AbstractFileSystem):  # type: ignore[misc]
    cachable = False

    def __init__(self, backend: Any) -> None:
        super().__init__()
        self.backend = backend
        # A backend may find its files by the graph that is running, and other threads call it.
        self._context = contextvars.copy_context()

    def call(self, name: str, argument: object) -> Any:
        try:
            return self._context.copy().run(getattr(self.backend, name), argument)
        except NotImplementedError:
            raise NotImplementedError(f"{type(self.backend).__name__} has no {name}()") from None
        except (RuntimeError, ValueError, TypeError) as error:
            # This is how they turn down a call. Their connections fail in other ways.
            raise OSError(errno.EINVAL, f"{type(error).__name__}: {error}") from None


class Agents(Generic):
    directories = False

    def __init__(self, backend: Any, root: str | None) -> None:
        if root is None:
            # Without virtual paths, a slash would be the root of the whole machine.
            root = "/" if getattr(backend, "virtual_mode", True) else str(backend.cwd)
        if not (isinstance(root, str) and root.startswith("/")) or ".." in root.split("/"):
            raise InvalidInputError(f"root must be a path such as '/workspace', not {root!r}")
        super().__init__(_Client(backend), "/".join(["", *filter(None, root.split("/"))]))
        self.part = self.whole = 256 << 20
        self._disk = AgentDisk(backend)

    @property
    def location(self) -> str:
        return f"{SCHEME}://{type(self._fs.backend).__name__}{self.root}"

    @property
    def depth(self) -> int:
        """Without virtual paths, what is above the root is not the agent's to read."""
        return super().depth if getattr(self._fs.backend, "virtual_mode", True) else 0

    @property
    def server(self) -> str:
        return self.location

    def head(self, key: str) -> Stat | None:
        found = self.get(key, 0, 0)
        return found and found[0]

    def get(self, key: str, start: int, end: int) -> tuple[Stat, bytes] | None:
        with self.calling():
            if (data := self._download(key)) is None:
                return None
            return _stat(len(data), self._disk.mode_of(self.path(key))), data[start:end]

    def page(
        self, prefix: str, most: int, token: str | None, skip: Skip | None
    ) -> tuple[dict[str, Stat], str | None]:
        return dict(self._walk(prefix, self.calling)), None

    def put(
        self, key: str, data: bytes, attributes: Attributes, expect: str | None, scratch: str
    ) -> str:
        with self._changing(), self._disk.with_mode(self.path(key), attributes.mode):
            (response,) = self._fs.call("upload_files", [(self.path(key), data)])
            if response.error == "is_directory" and not self._has_files_below(key):
                self._delete(key)
                (response,) = self._fs.call("upload_files", [(self.path(key), data)])
            _check(response.error)
        return ""

    def start(self, key: str, attributes: Attributes, scratch: str) -> Upload:
        return WholeUpload(lambda data, _: self.put(key, data, attributes, None, scratch))

    def delete(self, key: str, expect: str | None) -> None:
        with self.calling():
            if self._download(key) is None:
                return
            # The protocol's delete is recursive, also where a file and a directory share a name.
            if self._has_files_below(key):
                raise RequestError(400, "deleting it would delete the files below that name too")
        with self._changing():
            self._delete(key)

    def make_root(self) -> None:
        """Writing a file makes its parents, but would leave the copies of files open to all."""
        with self._changing():
            self._disk.make_private_directory(self.path(STATE_DIRECTORY))

    def path(self, key: str) -> str:
        return f"{self.root}/{key}"

    def _download(self, key: str) -> bytes | None:
        (response,) = self._fs.call("download_files", [self.path(key)])
        if response.error in ("file_not_found", "is_directory"):
            return None
        if response.error == "invalid_path":
            parent = next(ancestors(key), "")
            if parent and (self._download(parent) is not None or not self._ls_of(parent)):
                return None
        _check(response.error)
        return bytes(response.content)

    def _delete(self, key: str) -> None:
        error = self._fs.call("delete", self.path(key)).error
        if error is not None and not error.endswith("not found"):
            _check(error)

    def _has_files_below(self, key: str) -> bool:
        return any(self._walk(f"{key}/", contextlib.nullcontext))

    def _walk(
        self, prefix: str, turn: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> Iterator[tuple[str, Stat]]:
        queue = [prefix.rpartition("/")[0]]
        while queue:
            directory = queue.pop()
            with turn():
                entries = self._ls_of(directory)
            for entry in entries:
                parent, _, name = entry["path"].rstrip("/").rpartition("/")
                key = f"{directory}/{name}" if directory else name
                # A link is listed by the name of what it points to.
                if parent != self.path(directory).rstrip("/") or not key.startswith(prefix):
                    continue
                if entry.get("is_dir"):
                    queue.append(key)
                else:
                    yield key, _stat(entry.get("size") or 0)

    def _ls_of(self, directory: str) -> list[Any]:
        result = self._fs.call("ls", self.path(directory).rstrip("/") or "/")
        if result.error and result.error.endswith(("path_not_found", "not_a_directory")):
            return []
        _check(result.error)
        return list(result.entries or ())


def _stat(size: int, mode: int | None = None) -> Stat:
    return Stat(kind=Kind.FILE, size=size, version=str(size), attributes=Attributes(mode=mode))


def _check(error: str | None) -> None:
    if error is not None:
        raise RequestError(_STATUSES.get(error, 500), error)
