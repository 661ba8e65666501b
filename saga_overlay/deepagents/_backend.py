"""A deepagents backend over any target."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Self, TypeVar, Unpack

from deepagents.backends.protocol import (
    BackendProtocol,
    DeleteResult,
    EditResult,
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
    GlobResult,
    GrepResult,
    LsResult,
    ReadResult,
    WriteResult,
)

from saga_overlay._agents.scopes import receiver
from saga_overlay._api.checks import check_name, check_transaction_options
from saga_overlay._api.retries import Retries
from saga_overlay._api.targets import StoreOptions, Target
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import check_prefix, join
from saga_overlay._model.results import Capabilities, Commit, OnEvent
from saga_overlay.deepagents import _reads, _writes
from saga_overlay.deepagents._grep import Grep
from saga_overlay.deepagents._handle import ARTIFACTS, StoreHandle, Terms, scopes
from saga_overlay.deepagents._loop import acall, call
from saga_overlay.deepagents._shell import Shell, with_execute
from saga_overlay.deepagents._tasks import await_checkpoint, wait_for_checkpoint
from saga_overlay.deepagents._turn import Turn

_T = TypeVar("_T")


class SagaBackend(BackendProtocol):
    """A deepagents backend whose every write, edit, delete or batch upload is all or nothing.

    It opens the target at once. It is safe to share between threads, event loops and forked
    processes, and blocking and async calls can be mixed. ``close``, ``aclose`` or the end of a
    ``with`` block lets go of the storage. If the target is an open ``Store``, close the backend
    first.

    It takes the options of ``open_store``, and for each transaction those of ``Store.run``.
    ``on_event`` runs on the library's own event loop. Links are followed unless you pass
    ``follow_links=False``.

    Args:
        target: A path, a URL, a draft, or any other ``Target``.
        artifacts_root: Where in this backend deepagents keeps what it takes out of a conversation,
            or ``None``. Those files are committed at once, and never rolled back.
        max_file_size_mb: ``grep`` passes over a larger file, and says so. The default is 10 in
            remote storage, and no limit on disk. A number turns ripgrep off.
        shell: Give the agent the tool ``execute``, which is no sandbox.
        shell_env: Variables for its commands. Of this process's they get only ``PATH``, ``HOME``,
            ``USER``, ``LANG``, ``LC_ALL``, ``TZ``, ``TMPDIR`` and ``VIRTUAL_ENV``.
    """

    def __init__(
        self,
        target: Target,
        *,
        artifacts_root: str | None = "/",
        max_file_size_mb: float | None = None,
        shell: bool = False,
        shell_env: Mapping[str, str] | None = None,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
        retries: int = 10,
        **options: Unpack[StoreOptions],
    ) -> None:
        check_transaction_options(label, wait_timeout, on_event)
        Retries(retries)
        if unknown := sorted(options.keys() - StoreOptions.__annotations__.keys()):
            raise InvalidInputError(f"SagaBackend has no option {unknown[0]!r}; remove it")
        if not (isinstance(size := max_file_size_mb, int | float | None) and (size or 0) >= 0):
            raise InvalidInputError(f"max_file_size_mb must be 0 or more, not {max_file_size_mb!r}")
        if not isinstance(artifacts_root, str | None):
            raise InvalidInputError("artifacts_root must be a path such as '/', or None")
        steps = options.get("steps", ())
        options["steps"] = list(steps) if isinstance(steps, Iterable) else [steps]
        terms = Terms(
            label=label,
            undoable=undoable,
            wait_timeout=wait_timeout,
            on_event=on_event,
            retries=retries,
        )
        self._max_bytes = size and size * (1 << 20)
        self._handle = StoreHandle(target, options, terms)
        if artifacts_root is not None:
            for name, names in ARTIFACTS.items():
                root = check_prefix(artifacts_root.lstrip("/"))
                self._handle.add_artifacts(join(root, name), names)
        self._shell = Shell(self._handle, shell_env) if shell else None
        self._capabilities = call(self._handle.store).capabilities
        if shell:
            self.__class__ = with_execute(self.__class__)

    def __repr__(self) -> str:
        return f"<SagaBackend {self.location!r}>"

    @property
    def location(self) -> str:
        """The path or URL of the root."""
        return self._handle.location

    @property
    def capabilities(self) -> Capabilities:
        """What a probe found that the storage can do."""
        return self._capabilities

    def transaction(
        self, *, label: str | None = None, undoable: bool | None = None, draft: str | None = None
    ) -> Turn:
        """A ``with`` or ``async with`` block whose changes are committed together at its end.

        An exception discards them all. If the block ends while its thread waits for an approval,
        they are kept as a draft, which the block that resumes the thread takes up. With ``draft``
        they go to that draft as they are made, and stay. Other options default to the backend's.
        """
        check_transaction_options(label, 0, None)
        name = None if draft is None else check_name(draft, "draft's name")
        terms = self._handle.terms()
        terms.label = terms.label if label is None else label
        terms.undoable = terms.undoable if undoable is None else undoable
        return Turn(self._handle, terms, draft=name, must_be_outermost=bool(undoable))

    def undo(self, id: str) -> Commit:
        """Change back what an undoable turn did, unless its files have changed since."""
        return call(lambda: self._undo(id))

    async def aundo(self, id: str) -> Commit:
        return await acall(lambda: self._undo(id))

    def close(self) -> None:
        """Let go of the storage. A turn that is still open can no longer commit."""
        call(self._close)

    async def aclose(self) -> None:
        await acall(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def id(self) -> str:
        return f"saga-{self._handle.tag}"

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return _change(lambda: self._require_shell().execute(command, timeout))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return await _achange(lambda: self._require_shell().execute(command, timeout))

    def ls(self, path: str) -> LsResult:
        return call(lambda: _reads.ls(self._handle, path))

    async def als(self, path: str) -> LsResult:
        return await acall(lambda: _reads.ls(self._handle, path))

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        return call(lambda: _reads.read(self._handle, file_path, offset, limit))

    async def aread(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        return await acall(lambda: _reads.read(self._handle, file_path, offset, limit))

    def glob(self, pattern: str, path: str | None = None) -> GlobResult:
        return call(lambda: _reads.glob(self._handle, pattern, path))

    async def aglob(self, pattern: str, path: str | None = None) -> GlobResult:
        return await acall(lambda: _reads.glob(self._handle, pattern, path))

    def grep(
        self,
        pattern: str,
        path: str | None = None,
        glob: str | None = None,
        *,
        max_count: int | None = None,
        context_lines: int = 0,
    ) -> GrepResult:
        search = Grep(pattern, path, glob, max_count, context_lines, self._max_bytes)
        return call(lambda: search.run(self._handle))

    async def agrep(
        self,
        pattern: str,
        path: str | None = None,
        glob: str | None = None,
        *,
        max_count: int | None = None,
        context_lines: int = 0,
    ) -> GrepResult:
        search = Grep(pattern, path, glob, max_count, context_lines, self._max_bytes)
        return await acall(lambda: search.run(self._handle))

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return call(lambda: _reads.download(self._handle, paths))

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return await acall(lambda: _reads.download(self._handle, paths))

    def write(self, file_path: str, content: str) -> WriteResult:
        return _change(lambda: _writes.write(self._handle, file_path, content))

    async def awrite(self, file_path: str, content: str) -> WriteResult:
        return await _achange(lambda: _writes.write(self._handle, file_path, content))

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> EditResult:
        return _change(
            lambda: _writes.edit(self._handle, file_path, old_string, new_string, replace_all)
        )

    async def aedit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> EditResult:
        return await _achange(
            lambda: _writes.edit(self._handle, file_path, old_string, new_string, replace_all)
        )

    def delete(self, file_path: str) -> DeleteResult:
        return _change(lambda: _writes.delete(self._handle, file_path))

    async def adelete(self, file_path: str) -> DeleteResult:
        return await _achange(lambda: _writes.delete(self._handle, file_path))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return _change(lambda: _writes.upload(self._handle, files))

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return await _achange(lambda: _writes.upload(self._handle, files))

    def _require_shell(self) -> Shell:
        if self._shell is None:
            raise InvalidInputError("this backend runs no commands; pass shell=True")
        return self._shell

    async def _close(self) -> None:
        if self._shell is not None:
            await self._shell.close()
        await self._handle.close()

    async def _undo(self, id: str) -> Commit:
        if receiver(scopes.get().get(self._handle)) is not None or self._handle.turn:
            raise InvalidInputError(
                "an undo cannot be part of a turn or a tool call; make it after that has ended"
            )
        store, terms = await self._handle.store(), self._handle.terms()
        return await store.undo(id, wait_timeout=terms.wait_timeout, on_event=terms.on_event)


def _change(work: Callable[[], Awaitable[_T]]) -> _T:
    wait_for_checkpoint()
    return call(work)


async def _achange(work: Callable[[], Awaitable[_T]]) -> _T:
    await await_checkpoint()
    return await acall(work)
