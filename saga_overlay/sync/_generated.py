"""Generated from the async API by ``python -m tests.codegen.blocking``. Do not edit."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from subprocess import PIPE, CompletedProcess
from typing import Any, Literal, TypeAlias, TypeVar, Unpack, final, overload

import saga_overlay as so
from saga_overlay._api.base_store import BaseStore
from saga_overlay._api.files import Expect
from saga_overlay._api.overlay_files import OverlayFiles
from saga_overlay._api.overlay_options import (
    ApplyOptions,
    FreezeOptions,
    OverlayOptions,
    PlanOptions,
    SourceOptions,
)
from saga_overlay._api.overlays import Targets
from saga_overlay._api.sources import Source
from saga_overlay._api.targets import OpenTarget, StoreOptions, Target
from saga_overlay._commands.process import Command, Stream
from saga_overlay._commands.runner import Isolation
from saga_overlay._model.paths import PathArg
from saga_overlay._model.plans import Plan
from saga_overlay._model.results import (
    Capabilities,
    Change,
    Commit,
    FileInfo,
    GcReport,
    OnEvent,
    Pending,
    RecoveryReport,
    Resolve,
)
from saga_overlay._model.steps import Step
from saga_overlay.sync import _by_hand
from saga_overlay.sync._arguments import (
    Blocking,
    Data,
    admit,
    admit_each,
    admit_source,
    bridge_for,
    iterate,
)
from saga_overlay.sync._streams import Reader, Writer

_T = TypeVar("_T")
_F = TypeVar("_F", bound=OverlayFiles)
_S = TypeVar("_S", bound=BaseStore)

_Changes: TypeAlias = "list[Change]"
_Commits: TypeAlias = "list[Commit]"
_Drafts: TypeAlias = "list[Draft]"
_Paths: TypeAlias = "list[str]"
_Pendings: TypeAlias = "list[Pending]"


class _Files(Blocking[_F]):
    """Reads see the staged changes. Every call is safe from concurrent tasks."""

    def read(self, path: PathArg) -> bytes:
        """A file's content."""
        return self._bridge.call(self._inner.read, path)

    def read_text(self, path: PathArg, *, encoding: str = "utf-8") -> str:
        """A file's text, with its newlines untouched."""
        return self._bridge.call(self._inner.read_text, path, encoding=encoding)

    def stat(self, path: PathArg) -> FileInfo:
        """A file's size and SHA-256."""
        return self._bridge.call(self._inner.stat, path)

    def exists(self, path: PathArg) -> bool:
        """Whether there is a file, a directory or a link at a path."""
        return self._bridge.call(self._inner.exists, path)

    def list(self, prefix: PathArg = "", *, links: bool = False) -> _Paths:
        """The regular files below a directory, sorted, and relative to the root.

        With ``links``, the symbolic links too. The listing never goes through one.
        """
        return self._bridge.call(self._inner.list, prefix, links=links)

    def readlink(self, path: PathArg) -> str:
        """A symbolic link's target."""
        return self._bridge.call(self._inner.readlink, path)

    def changes(self) -> _Changes:
        """What is staged and not yet published, by path."""
        return self._bridge.call(self._inner.changes)

    def diff(self) -> str:
        """The same, as a diff that ``git apply`` takes."""
        return self._bridge.call(self._inner.diff)

    def symlink(self, path: PathArg, target: PathArg) -> None:
        """Make a symbolic link, in place of any file or link. Its target may be any text."""
        self._bridge.call(self._inner.symlink, path, target)

    def mkdir(self, path: PathArg) -> None:
        """Make a directory and its parents, unless it is there. Object stores have none to make."""
        self._bridge.call(self._inner.mkdir, path)

    def write(
        self, path: PathArg, data: Data, *, expect: Expect = None, mode: int | None = None
    ) -> None:
        """Create or replace a file. A ``str`` is its text; a ``PathLike`` is a file to copy."""
        self._bridge.call(self._inner.write, path, iterate(data), expect=expect, mode=mode)

    def append(self, path: PathArg, data: Data) -> None:
        """Add to the end of a file, or create it. Appends of different transactions queue."""
        self._bridge.call(self._inner.append, path, iterate(data))

    def delete(
        self,
        path: PathArg,
        *,
        expect: Expect = None,
        recursive: bool = False,
        missing_ok: bool = False,
    ) -> None:
        """Delete a file or a link, or with ``recursive`` a directory and all that is in it."""
        self._bridge.call(
            self._inner.delete, path, expect=expect, recursive=recursive, missing_ok=missing_ok
        )

    def move(self, src: PathArg, dst: PathArg, *, overwrite: bool = False) -> None:
        """Move a file with its metadata, a link, or a directory to a new name."""
        self._bridge.call(self._inner.move, src, dst, overwrite=overwrite)

    @overload
    def open(self, path: PathArg, mode: Literal["rb"] = "rb") -> AbstractContextManager[Reader]: ...
    @overload
    def open(self, path: PathArg, mode: Literal["wb"]) -> AbstractContextManager[Writer]: ...
    def open(self, path: PathArg, mode: str = "rb") -> AbstractContextManager[Reader | Writer]:
        """Stream a file in bounded memory. An exception in the block discards what was written."""
        return _by_hand.open(self, path, mode)

    @contextlib.contextmanager
    def stage_file(self, path: PathArg, *, replace: bool = False) -> Iterator[Path]:
        """A private copy of a file, for other code to work on. Its changes are staged at the end.

        With ``replace`` nothing is copied, and the file is deleted unless it is written.
        """
        with self._bridge.enter(self._inner.stage_file(path, replace=replace)) as entered:
            yield entered

    @contextlib.contextmanager
    def stage_dir(self, prefix: PathArg, *, replace: bool = False) -> Iterator[Path]:
        """A private copy of a directory. Its changes are staged at the end, deletes included.

        With ``replace`` it starts empty, and what is not written is deleted.
        """
        with self._bridge.enter(self._inner.stage_dir(prefix, replace=replace)) as entered:
            yield entered

    def edit(self, path: PathArg, old: str, new: str, *, replace_all: bool = False) -> int:
        """Replace text that is in a file once, or with ``replace_all`` wherever it is.

        Any line ending matches any other, and the file keeps its own. Returns the number replaced.
        """
        return self._bridge.call(self._inner.edit, path, old, new, replace_all=replace_all)

    def apply_patch(self, text: str | bytes) -> _Paths:
        """Stage a unified diff, a git diff or a ``*** Begin Patch``: every file of it, or none.

        Returns the paths that it changes, sorted.
        """
        return self._bridge.call(self._inner.apply_patch, text)

    def apply_overlay(self, source: Source, **options: Unpack[OverlayOptions]) -> str:
        """Stage the files of a source that differ from the store's. Returns the source's digest."""
        return self._bridge.call(self._inner.apply_overlay, admit_source(source), **options)

    def apply_draft(self, draft: OpenTarget, paths: Iterable[PathArg] | None = None) -> None:
        """Stage a draft's changes, or those at and below ``paths``. They leave it at the commit.

        A file that has changed since the draft first changed it is a conflict.
        """
        self._bridge.call(self._inner.apply_draft, admit_source(draft), paths)

    def run_process(
        self,
        command: Command,
        *,
        cwd: PathArg | None = "",
        exclude: str | Iterable[str] = (),
        isolation: Isolation = "auto",
        check: bool = True,
        env: Mapping[str, str] | None = None,
        input: bytes | None = None,
        stdin: Stream = None,
        stdout: Stream = PIPE,
        stderr: Stream = PIPE,
        start_new_session: bool = False,
        pass_fds: Sequence[int] = (),
        umask: int = -1,
    ) -> CompletedProcess[bytes]:
        """Run a command on the transaction's files, and stage what it changes below the root.

        Nothing is staged if it is killed or cancelled, or fails under ``check``. It is no sandbox.
        """
        return self._bridge.call(
            self._inner.run_process,
            command,
            cwd=cwd,
            exclude=exclude,
            isolation=isolation,
            check=check,
            env=env,
            input=input,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=start_new_session,
            pass_fds=pass_fds,
            umask=umask,
        )


@final
class Participant(_Files[so.Participant]):
    """The file calls of a transaction, for a store that it has joined."""


@final
class Transaction(_Files[so.Transaction]):
    """All-or-nothing changes to a store. Get one from ``transaction()``."""

    @property
    def id(self) -> str:
        """Names the transaction in logs, errors and ``pending()``."""
        return self._inner.id

    @property
    def result(self) -> Commit | None:
        """The commit, once there is one. It is set even if a late cancellation is then raised."""
        return self._inner.result

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        """A block whose staged changes are discarded if it raises."""
        with self._bridge.enter(self._inner.savepoint()) as entered:
            yield entered

    def publish(self) -> None:
        """Make the staged changes visible. They are still undone if anything later fails."""
        self._bridge.call(self._inner.publish)

    def rollback(self) -> None:
        """Undo everything and end the transaction, with no exception."""
        self._bridge.call(self._inner.rollback)

    def join(self, store: Target, **options: Unpack[StoreOptions]) -> Participant:
        """The file calls of this transaction, for another store. All commit, or none does.

        A target that is not open yet is opened with ``options``, until the block ends.
        """
        return Participant(
            self._bridge, self._bridge.call(self._inner.join, admit(self._bridge, store), **options)
        )

    def detach(self, *, ttl: float | timedelta) -> str:
        """Publish, and leave the transaction open for ``store.resume``. Returns its id.

        Its files stay claimed. If ``ttl`` seconds pass first, recovery rolls it back.
        """
        return self._bridge.call(self._inner.detach, ttl=ttl)

    def step(self, step: Step, args: Any = None, /) -> Any:
        """Publish the staged changes, run a custom step, and return its result."""
        return self._bridge.call(self._inner.step, step, args)

    def commit_with(self, step: Step, args: Any = None, /) -> Any:
        """End on an action that cannot be undone. The files stay if and only if it landed.

        Returns the action's result, or ``None`` if it raised and had landed all the same.
        """
        return self._bridge.call(self._inner.commit_with, step, args)


class _BaseStore(Blocking[_S], OpenTarget):
    """The calls of a store and of a draft."""

    @contextlib.contextmanager
    def transaction(
        self,
        *,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> Iterator[Transaction]:
        """A block that commits if it ends normally, and rolls back if it does not."""
        with self._bridge.enter(
            self._inner.transaction(
                label=label, undoable=undoable, wait_timeout=wait_timeout, on_event=on_event
            )
        ) as entered:
            yield Transaction(self._bridge, entered)

    def run(
        self,
        fn: Callable[[Transaction], _T],
        /,
        *,
        key: str | None = None,
        retries: int = 10,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> _T:
        """Return ``fn(tx)``, running it again after a retryable conflict.

        If a run with this ``key`` has committed, ``fn`` is not called, and that run's result is
        returned. So it has to be JSON. The key commits in the same instant as the files.
        """
        return _by_hand.run(
            self,
            Transaction,
            fn,
            key=key,
            retries=retries,
            label=label,
            undoable=undoable,
            wait_timeout=wait_timeout,
            on_event=on_event,
        )

    def read(self, path: PathArg) -> bytes:
        """A file's content, outside any transaction."""
        return self._bridge.call(self._inner.read, path)

    def stat(self, path: PathArg) -> FileInfo:
        """A file's size and SHA-256, outside any transaction."""
        return self._bridge.call(self._inner.stat, path)

    def list(self, prefix: PathArg = "", *, links: bool = False) -> _Paths:
        """The regular files below a directory, sorted, and relative to the root.

        With ``links``, the symbolic links too. The listing never goes through one.
        """
        return self._bridge.call(self._inner.list, prefix, links=links)

    def snapshot(self, prefix: PathArg = "", *, wait_timeout: float = 60.0) -> Mapping[str, bytes]:
        """The files below a directory in one committed state, never a mix. It only reads."""
        return self._bridge.call(self._inner.snapshot, prefix, wait_timeout=wait_timeout)


@final
class Draft(_BaseStore[so.Draft]):
    """The store's present files, with changes on top that no reader of the store sees.

    It outlives the process, and claims nothing. Get one from ``store.draft()``.
    """

    @property
    def name(self) -> str:
        """What it was opened by."""
        return self._inner.name

    @property
    def ref(self) -> str:
        """A target that opens this very draft in another process. It holds no credentials."""
        return self._inner.ref

    def changes(self) -> _Changes:
        """What a commit would do to the store's present files, by path."""
        return self._bridge.call(self._inner.changes)

    def diff(self, paths: Iterable[PathArg] | None = None) -> str:
        """Its changes, or those at and below ``paths``, as a diff that ``git apply`` takes."""
        return self._bridge.call(self._inner.diff, paths)

    def commit(
        self,
        paths: Iterable[PathArg] | None = None,
        *,
        force: bool = False,
        label: str | None = None,
        undoable: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> Commit:
        """Apply its changes to the store, as one transaction. They leave the draft as that commits.

        With ``paths``, which are files or directories, the rest stays. Without, the draft ends.
        A file that has changed in the store since the draft first changed it is a conflict.
        ``force`` goes ahead, and makes the commit undoable, which keeps the version that loses.
        """
        return self._bridge.call(
            self._inner.commit,
            paths,
            force=force,
            label=label,
            undoable=undoable,
            wait_timeout=wait_timeout,
            on_event=on_event,
        )

    def discard(self, paths: Iterable[PathArg], *, wait_timeout: float = 60.0) -> None:
        """Forget its changes to these files, and to all below these directories."""
        self._bridge.call(self._inner.discard, paths, wait_timeout=wait_timeout)

    def drop(self, *, wait_timeout: float = 60.0) -> None:
        """Forget the whole draft. A worker who comes later gets ``NotFoundError``."""
        self._bridge.call(self._inner.drop, wait_timeout=wait_timeout)


@final
class Store(_BaseStore[so.Store]):
    """Safe to share between threads. Get one from ``open_store()``."""

    @property
    def location(self) -> str:
        """The path or URL of the root."""
        return self._inner.location

    @property
    def capabilities(self) -> Capabilities:
        """What a probe found that the storage can do."""
        return self._inner.capabilities

    def register(self, step: Step, *, deps: Any = None) -> None:
        """Make a step known. Its callbacks get ``deps``, which is never journaled."""
        self._inner.register(step, deps=deps)

    @contextlib.contextmanager
    def resume(
        self, id: str, *, wait_timeout: float = 60.0, on_event: OnEvent = None
    ) -> Iterator[Transaction]:
        """Take up a detached transaction. The block commits it, unless it detaches it again.

        If it has ended, ``TransactionClosedError.outcome`` says how.
        """
        with self._bridge.enter(
            self._inner.resume(id, wait_timeout=wait_timeout, on_event=on_event)
        ) as entered:
            yield Transaction(self._bridge, entered)

    def read(self, path: PathArg, *, before: str | None = None) -> bytes:
        """A file's content, outside any transaction. Or what it was ``before`` a commit.

        If the file has changed outside the history so that this is not known, that is a conflict.
        """
        return self._bridge.call(self._inner.read, path, before=before)

    def draft(self, name: str, *, create: bool = True) -> Draft:
        """Open the draft of this name, or make it. Any process may."""
        return Draft(self._bridge, self._bridge.call(self._inner.draft, name, create=create))

    def drafts(self) -> _Drafts:
        """Oldest first."""
        return [Draft(self._bridge, draft) for draft in self._bridge.call(self._inner.drafts)]

    def history(self, prefix: PathArg = "", *, limit: int | None = None) -> _Commits:
        """The undoable transactions that changed something below a directory, newest first."""
        return self._bridge.call(self._inner.history, prefix, limit=limit)

    def diff(self, id: str) -> str:
        """What a transaction in the history did, as a diff that ``git apply`` takes."""
        return self._bridge.call(self._inner.diff, id)

    def undo(
        self,
        id: str,
        *,
        stores: Iterable[Target] = (),
        alone: bool = False,
        force: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> Commit:
        """Change back what a transaction in the history did, unless its files have changed since.

        The undo is an undoable transaction of its own. ``stores`` are the others that it changed.
        With ``alone``, those that are not named keep the change. ``force`` goes past later edits,
        and undoing the undo brings them back.
        """
        return self._bridge.call(
            self._inner.undo,
            id,
            stores=admit_each(self._bridge, stores),
            alone=alone,
            force=force,
            wait_timeout=wait_timeout,
            on_event=on_event,
        )

    def rewind(
        self,
        id: str,
        *,
        alone: bool = False,
        force: bool = False,
        wait_timeout: float = 60.0,
        on_event: OnEvent = None,
    ) -> Commit:
        """Undo a transaction and every later one in the history, as one undoable transaction.

        A change to their files that the history does not have is a conflict, unless ``force``. A
        transaction that changed other stores too is refused, unless those may stay ``alone``.
        """
        return self._bridge.call(
            self._inner.rewind,
            id,
            alone=alone,
            force=force,
            wait_timeout=wait_timeout,
            on_event=on_event,
        )

    def gc(
        self,
        *,
        older_than: float | timedelta | None = None,
        keep_last: int | None = None,
        keys_older_than: float | timedelta | None = None,
    ) -> GcReport:
        """Delete litter, and the history that no given limit protects.

        With neither limit all history stays. Kept versions go only with ``older_than``, and the
        keys of ``run`` only with ``keys_older_than``. No draft is touched, and nothing of a
        pending transaction.
        """
        return self._bridge.call(
            self._inner.gc,
            older_than=older_than,
            keep_last=keep_last,
            keys_older_than=keys_older_than,
        )

    def pending(self) -> _Pendings:
        """The transactions that have not finished, oldest first. Changes nothing.

        On an object store it can take a lease to learn that an owner is dead.
        """
        return self._bridge.call(self._inner.pending)

    def recover(
        self,
        id: str | None = None,
        *,
        resolve: Resolve | None = None,
        stores: Iterable[Target] = (),
        on_event: OnEvent = None,
    ) -> RecoveryReport:
        """Settle the transactions whose owner is gone, or the one named, here and in ``stores``.

        ``resolve`` says whose version stays where someone else changed a file; the other is kept.
        Raises ``RecoveryRequiredError``, with the report, if any is left.
        """
        return self._bridge.call(
            self._inner.recover,
            id,
            resolve=resolve,
            stores=admit_each(self._bridge, stores),
            on_event=on_event,
        )

    def close(self) -> None:
        """Roll back the transactions that are still open, and let go of the storage."""
        self._bridge.call(self._inner.aclose)


@contextlib.contextmanager
def open_store(
    target: Target,
    *,
    storage_options: Mapping[str, Any] | None = None,
    steps: Iterable[Step] = (),
    require: str | Iterable[str] = (),
    create: bool = True,
    read_only: bool = False,
    durable: bool = True,
    follow_links: bool = False,
    lease: float = 15.0,
) -> Iterator[Store]:
    """Open a root. ``require`` names capabilities that must hold.

    ``durable=False`` skips the flushes: still safe from ``kill -9``, but not from a power cut. A
    ``Backend`` or ``Store`` is used as it was opened, and is left open. With ``follow_links`` a
    path may pass through, or end in, symbolic links that stay inside the root.
    """
    with (
        bridge_for(target) as bridge,
        bridge.enter(
            so.open_store(
                admit(bridge, target),
                storage_options=storage_options,
                steps=steps,
                require=require,
                create=create,
                read_only=read_only,
                durable=durable,
                follow_links=follow_links,
                lease=lease,
            )
        ) as entered,
    ):
        yield Store(bridge, entered)


@contextlib.contextmanager
def transaction(
    target: Target,
    *,
    label: str | None = None,
    undoable: bool = False,
    wait_timeout: float = 60.0,
    on_event: OnEvent = None,
    **options: Unpack[StoreOptions],
) -> Iterator[Transaction]:
    """Open a store for one transaction. Takes the options of both."""
    with (
        bridge_for(target) as bridge,
        bridge.enter(
            so.transaction(
                admit(bridge, target),
                label=label,
                undoable=undoable,
                wait_timeout=wait_timeout,
                on_event=on_event,
                **options,
            )
        ) as entered,
    ):
        yield Transaction(bridge, entered)


def apply_overlay(
    source: Source,
    target: Targets,
    *,
    label: str | None = None,
    undoable: bool = False,
    wait_timeout: float = 60.0,
    on_event: OnEvent = None,
    **options: Unpack[ApplyOptions],
) -> Commit:
    """Apply a source's files as one transaction. Files that are the same are not rewritten.

    ``into`` is a prefix, several, or a function from a source path to its target paths. ``prune``
    deletes what the source lacks, below ``into`` only. A ``plan`` supplies the options, and is
    refused if the source or the target is no longer as it was. A list of targets commits together.
    """
    with bridge_for(target) as bridge:
        return bridge.call(
            so.apply_overlay,
            admit_source(source),
            admit(bridge, target),
            label=label,
            undoable=undoable,
            wait_timeout=wait_timeout,
            on_event=on_event,
            **options,
        )


def plan_overlay(
    source: Source,
    target: Targets,
    *,
    git_ref: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    on_event: OnEvent = None,
    **options: Unpack[PlanOptions],
) -> Plan:
    """What :func:`apply_overlay` would change. Writes nothing; a missing store is an empty one.

    With ``git_ref`` the bases are the files of that commit, not those on disk.
    """
    with bridge_for(target) as bridge:
        return bridge.call(
            so.plan_overlay,
            admit_source(source),
            admit(bridge, target),
            git_ref=git_ref,
            storage_options=storage_options,
            on_event=on_event,
            **options,
        )


def overlay_digest(
    source: Source, *, on_event: OnEvent = None, **options: Unpack[SourceOptions]
) -> str:
    """One SHA-256 over the paths and contents of a source's files and links."""
    with bridge_for() as bridge:
        return bridge.call(so.overlay_digest, admit_source(source), on_event=on_event, **options)


def freeze_overlay(
    source: Source,
    destination: PathArg,
    *,
    on_event: OnEvent = None,
    **options: Unpack[FreezeOptions],
) -> str:
    """Copy a source to a new read-only folder, whole or not at all. Returns the digest."""
    with bridge_for() as bridge:
        return bridge.call(
            so.freeze_overlay, admit_source(source), destination, on_event=on_event, **options
        )
