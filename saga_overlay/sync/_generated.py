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
    """Reads see the staged changes. Every call is safe from several threads."""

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
        """What is staged and not yet published, as a diff that ``git apply`` takes."""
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
        """Create or replace a file, with its parent directories.

        A write does not look at the storage. It replaces whatever is there when it is published,
        unless the transaction has read the file or you pass ``expect``. A link or a directory in
        its way is reported only then.

        Args:
            path: The file.
            data: Bytes, a ``str`` to write as UTF-8 with its newlines untouched, an iterable
                of bytes, or a ``PathLike`` to copy now. A copy is no more readable than its
                original, so one over a more readable file is refused unless you pass ``mode``.
            expect: The SHA-256 that the file must have, or ``ABSENT`` if it must not exist.
            mode: Permission bits, which must let the owner read.
        """
        self._bridge.call(self._inner.write, path, iterate(data), expect=expect, mode=mode)

    def append(self, path: PathArg, data: Data) -> None:
        """Add to the end of a file, or create it. ``data`` is as for ``write``.

        Appends of different transactions queue, and do not conflict.
        """
        self._bridge.call(self._inner.append, path, iterate(data))

    def delete(
        self,
        path: PathArg,
        *,
        expect: Expect = None,
        recursive: bool = False,
        missing_ok: bool = False,
    ) -> None:
        """Delete a file or a link, or with ``recursive`` a directory and all that is in it.

        ``expect`` is as for ``write``. A missing file is an error unless you pass ``missing_ok``.
        """
        self._bridge.call(
            self._inner.delete, path, expect=expect, recursive=recursive, missing_ok=missing_ok
        )

    def move(self, src: PathArg, dst: PathArg, *, overwrite: bool = False) -> None:
        """Move a file with its metadata, a link, or a directory to a new name.

        An existing ``dst`` is a ``ConflictError``, unless you pass ``overwrite``. Where the storage
        ignores letter case or Unicode form, a name keeps its spelling. To change that, move it to a
        third name in one transaction, and on in the next.
        """
        self._bridge.call(self._inner.move, src, dst, overwrite=overwrite)

    @overload
    def open(self, path: PathArg, mode: Literal["rb"] = "rb") -> AbstractContextManager[Reader]: ...
    @overload
    def open(self, path: PathArg, mode: Literal["wb"]) -> AbstractContextManager[Writer]: ...
    def open(self, path: PathArg, mode: str = "rb") -> AbstractContextManager[Reader | Writer]:
        """Stream a file in bounded memory, as a ``with`` block.

        ``"rb"`` gives a ``Reader``, and ``"wb"`` a ``Writer``. An exception in the block discards
        what was written.
        """
        return _by_hand.open(self, path, mode)

    @contextlib.contextmanager
    def stage_file(self, path: PathArg, *, replace: bool = False) -> Iterator[Path]:
        """A ``with`` block that gives a real path, for code that needs one.

        The path is a private copy of the file, and its changes are staged at the end of the block,
        as for ``stage_dir``. With ``replace`` nothing is copied, and the file is deleted unless it
        is written.

        SQLite's ``-wal``, ``-shm`` and ``-journal`` files, and DuckDB's ``.wal``, come and go with
        their database. Other new files beside the path are staged too. One that exists in the store
        was not copied, so to write it is refused: use ``stage_dir``.
        """
        with self._bridge.enter(self._inner.stage_file(path, replace=replace)) as entered:
            yield entered

    @contextlib.contextmanager
    def stage_dir(self, prefix: PathArg, *, replace: bool = False) -> Iterator[Path]:
        """A ``with`` block that gives a real directory, for code that needs one.

        It is a copy of what the transaction sees, in a folder of ``TMPDIR`` that only you can
        enter. At the end of the block the differences are staged: new and changed files, links,
        deletes, renames and modes. An exception discards them. With ``replace`` it starts empty,
        and what is not written is deleted.

        - What was copied counts as read, so another writer's change is a ``ConflictError``. So is a
          file that you change both in the copy and by another call.
        - A copy of more than 4 GiB or 500,000 files is refused. So are special files, and a stored
          link that leads out of the directory.
        - A new or renamed directory keeps its mode, within the umask, and an existing one keeps its
          stored mode. If you close a directory to others, its files are closed to them too.
        - After a kill, the same user's next ``recover``, ``gc`` or process that stages a path
          deletes the copy.
        """
        with self._bridge.enter(self._inner.stage_dir(prefix, replace=replace)) as entered:
            yield entered

    def edit(self, path: PathArg, old: str, new: str, *, replace_all: bool = False) -> int:
        """Replace text in a file, and return the number of replacements.

        ``old`` must be in the file exactly once, or with ``replace_all`` at least once. LF, CRLF
        and CR match each other, new lines end as those that they replace, and a BOM stays. A file
        that is not UTF-8 takes only ASCII, and one with a NUL byte is refused.
        """
        return self._bridge.call(self._inner.edit, path, old, new, replace_all=replace_all)

    def apply_patch(self, text: str | bytes) -> _Paths:
        """Stage a unified diff, a git diff or a ``*** Begin Patch``: every file of it, or none.

        It returns the paths that it changes, sorted. The transaction can go on after a refusal.

        Raises:
            ConflictError: A hunk does not fit, or a file that the patch makes exists already.
            NotFoundError: A file to change does not exist.
            InvalidInputError: A hunk fits in several places, the patch is malformed, cut off or of
                another kind, or a path leaves the root or is in ``.git``.
        """
        return self._bridge.call(self._inner.apply_patch, text)

    def apply_overlay(self, source: Source, **options: Unpack[OverlayOptions]) -> str:
        """Stage the files of a source that differ from the store's, and return its digest.

        The options are those that the function ``apply_overlay`` has for the overlay.
        """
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

        It is no sandbox. Nothing is staged if the command is killed or cancelled. A program that
        cannot start raises ``OSError``. The arguments from ``env`` on are those of
        ``anyio.run_process``.

        Args:
            command: One string for ``/bin/sh``, or a list, which no shell reads.
            cwd: A directory in the root.
            exclude: Patterns as in ``.gitignore``. Changes that match are dropped, and the next
                command does not see them.
            isolation: ``"overlay"``, ``"copy"``, or with ``"auto"`` the first of those that works.
            check: Raise ``CalledProcessError``, and stage nothing, unless it exits with 0.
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
    """All-or-nothing changes to a store. Get one from ``transaction`` or ``Store.run``.

    Changes are *staged* where only this transaction sees them. They are *published* as one batch by
    ``publish``, before each custom step, and at the end of the block. If anything later fails, all
    that was published is taken back, newest first. Reads see the staged changes, and are checked
    again before each step and at the commit, even if nothing is staged.

    - File calls are safe from several threads. Publishing waits for those in flight, and is
      refused while a file is open for writing.
    - A failed publish, step or compensation rolls the transaction back at once. If you catch the
      error, later calls and the end of the block raise ``TransactionClosedError``, unless you call
      ``rollback``.
    - A block that is never left is rolled back when it is collected, its event loop is closed, or
      the interpreter exits.
    - In a forked child its calls raise ``TransactionClosedError``, and leaving its block ends
      nothing.
    """

    @property
    def id(self) -> str:
        """Names the transaction in logs, errors and the history.

        A small transaction may commit in a group with others. ``pending`` and a recovery then show
        the group's id.
        """
        return self._inner.id

    @property
    def result(self) -> Commit | None:
        """The commit, once there is one. It is set even if a late cancellation is then raised."""
        return self._inner.result

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        """A ``with`` block whose staged changes are discarded if it raises.

        Publishing inside it is refused. Threads that copy its context belong to it. Others wait,
        and get ``InvalidInputError`` once it has made no call for ``wait_timeout``.
        """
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

        A target that is not open yet is opened with the ``options`` of ``open_store``, until the
        block ends. Publishing, steps, savepoints and rollback stay with this transaction, and cover
        every store.
        """
        return Participant(
            self._bridge, self._bridge.call(self._inner.join, admit(self._bridge, store), **options)
        )

    def detach(self, *, ttl: float | timedelta) -> str:
        """Publish, and leave the transaction open for ``Store.resume``. Returns its id.

        Its files stay claimed, so other transactions wait for them. Once ``ttl`` has passed, in
        seconds or as a ``timedelta``, the next ``resume``, ``recover`` or transaction on its files
        rolls it back, going by its own clock. A transaction that has joined other stores cannot be
        detached, so join them after the last resume.
        """
        return self._bridge.call(self._inner.detach, ttl=ttl)

    def step(self, step: Step, args: Any = None, /) -> Any:
        """Publish the staged changes, run a custom step, and return its result.

        The step must be registered with the store. ``args`` and the result must be JSON.
        """
        return self._bridge.call(self._inner.step, step, args)

    def commit_with(self, step: Step, args: Any = None, /) -> Any:
        """End on an action that cannot be undone. The files stay if and only if it landed.

        It returns the action's result. If the action fails or its process dies, the step's
        ``landed`` is asked:

        - True commits the transaction, and this call returns ``None``.
        - False, which must mean that the action never can land, rolls it back. The action's
          exception comes out.
        - ``None`` or an exception raises ``InDoubtError``, and recovery asks again.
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
        """A ``with`` block that commits if it ends normally, and otherwise rolls back.

        Args:
            label: Names the commit in the history.
            undoable: Keep the old versions, and put the commit in the history.
            wait_timeout: The seconds to wait for any one transaction that holds the files, before a
                ``ConflictError``. It does not end the wait in a queue that is moving.
            on_event: A plain function that gets each ``Event``.
        """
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
        """Return ``fn(tx)`` from a transaction, and try again after a conflict.

        It takes the options of ``transaction``. A retryable ``ConflictError``, or a group of
        nothing else, is retried with jittered backoff. From the third attempt on, the last
        attempt's files are claimed for up to a second before ``fn`` is called, so that busy rivals
        cannot starve it.

        Args:
            fn: Does the work. It may be called several times.
            key: Makes the run commit exactly once. If a run with this key has committed, ``fn`` is
                not called, and that run's result is returned. So the result must be JSON. The key
                commits in the same instant as the files, even if none has changed. ``commit_with``
                and ``detach`` are refused under a key.
            retries: How often to try again.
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
        """The files below a directory in one committed state, by their path from the root.

        It never shows half a change, nor an uncommitted one: for a transaction that is open or has
        crashed, the backups stand in. It writes nothing, so it works with ``read_only=True``, and
        no writer waits for it. Links are left out. What exceeds 64 MiB is held in ``TMPDIR``. An
        open store remembers its last snapshot of up to four remote directories, and from a bucket
        fetches only what has changed since.

        It waits for a running ``commit_with``. On disk, a user who may not write to the root cannot
        read the journals, and so waits until no transaction is publishing, which after a crash
        means until recovery. Storage without versions, such as SFTP, is compared by content, so
        there a file that is changed and changed back meanwhile can go unnoticed.

        Raises:
            ConflictError: Writers left it no still moment for ``wait_timeout`` seconds. In remote
                storage, deletes elsewhere in the store count too.
            InDoubtError: A ``commit_with`` on these files has died, and needs recovery.
        """
        return self._bridge.call(self._inner.snapshot, prefix, wait_timeout=wait_timeout)


@final
class Draft(_BaseStore[so.Draft]):
    """The store's present files, with changes on top that no reader of the store sees.

    Get one from ``Store.draft``. It outlives the process, claims nothing and has no time limit. It
    is a target, so ``transaction``, ``apply_overlay`` and ``SagaBackend`` can write into it. It has
    no history of its own, so ``undoable`` means nothing to a transaction on it.

    Once it has ended, any use of it raises ``NotFoundError``, even if a new draft has its name.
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

        The other options are those of ``Store.transaction``.

        Args:
            paths: Commit only these files and directories, and keep the rest. Without them the
                draft ends.
            force: Overwrite files that have changed in the store. The commit is then undoable,
                which keeps the versions that lose.

        Raises:
            ConflictError: Files have changed in the store since the draft first changed them. The
                draft stays whole.
            NotFoundError: One of ``paths`` is not in the draft.
            InvalidInputError: ``paths`` has only one side of a trade between a directory and
                another entry, or the half of a move that would delete the file.
            StorageError: A part of the draft is damaged. You can still discard it.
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
    """A directory or a bucket's prefix, and the transactions on it. Get one from ``open_store``.

    It is safe to share between threads. Its ``read``, ``stat`` and ``list`` are
    plain reads, which can see a transaction half published. ``snapshot`` cannot.
    """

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
        """Take up a detached transaction, as a ``with`` block.

        The block commits it, unless it rolls it back or detaches it again. If the block fails or
        its process dies, all of the transaction is rolled back.

        Raises:
            ConflictError: Another process has resumed it. Of those that try at once, one wins.
            TransactionClosedError: It has ended, and the error's ``outcome`` says how.
            NotFoundError: It was never detached here, or ``gc`` has removed its outcome.
            InvalidInputError: A step that its rollback needs is not registered. It stays detached.
        """
        with self._bridge.enter(
            self._inner.resume(id, wait_timeout=wait_timeout, on_event=on_event)
        ) as entered:
            yield Transaction(self._bridge, entered)

    def read(self, path: PathArg, *, before: str | None = None) -> bytes:
        """A file's content, outside any transaction.

        With ``before``, the id of a commit in the history, it is the content from before that
        commit. If a change that the history lacks may hide the answer, that is a ``ConflictError``.

        A file that no commit up to ``before`` has changed is judged by its time, which must be
        earlier than that commit. A later ``chmod``, or a failed transaction on it, is enough for a
        refusal. Remote storage may tell the time only to the second, and no time shows that a file
        was deleted or that a directory above it was renamed.
        """
        return self._bridge.call(self._inner.read, path, before=before)

    def draft(self, name: str, *, create: bool = True) -> Draft:
        """Open the draft of this name, or make it. Any process may.

        The name is any text of up to 1,024 characters. With ``create=False`` a missing draft raises
        ``NotFoundError``.
        """
        return Draft(self._bridge, self._bridge.call(self._inner.draft, name, create=create))

    def drafts(self) -> _Drafts:
        """The store's drafts, oldest first."""
        return [Draft(self._bridge, draft) for draft in self._bridge.call(self._inner.drafts)]

    def history(self, prefix: PathArg = "", *, limit: int | None = None) -> _Commits:
        """The undoable commits that changed something below a directory, newest first.

        Commits of the same file are in their true order, whatever the clocks say.
        """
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
        """Take back a commit in the history, as an undoable transaction of its own.

        Files and directories get their old content and metadata back, with a new modification time.
        Directories that the commit made are removed if they are empty. For an append, only the
        length and the appended bytes are compared.

        Args:
            id: The commit.
            stores: The other stores that it changed.
            alone: Let the stores that are not given keep the change.
            force: Overwrite later edits. Undoing the undo brings them back.

        Raises:
            ConflictError: One of its files has another content, mode or owner now.
            InvalidInputError: It ran custom steps, or changed a store that is not given.
            NotFoundError: It is not in the history.
            StorageError: Its entry or one of its backups is damaged.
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
        """Undo a commit and every later one in the history, as one undoable transaction.

        For each file, what a commit found must be what the one before it left. If a change that the
        history lacks came between, that is a ``ConflictError``, unless you pass ``force``. It is
        also refused wherever an ``undo`` of one of the commits would be. It works in one store, so
        it passes a commit of several stores only with ``alone``.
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
        """Delete litter, and the history that no given limit spares.

        Without arguments it never deletes the only copy of a file. It never touches a draft, or
        anything that a pending transaction needs. An age is seconds or a ``timedelta``.

        Args:
            older_than: Spare the history that is younger. Only past this age does it delete kept
                versions, backups that have lost their entry, what a crash left of a draft that had
                ended, and what a takeover left. An owner that was only paused learns its outcome
                from the last, so give an age that no process sleeps through. Other litter, and the
                outcome of a detached transaction, go past this age or else after an hour.
            keep_last: Spare this many of the latest commits.
            keys_older_than: Forget the keys of ``run`` that are this old.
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
        """Finish or roll back the transactions whose owner is gone.

        Register your steps first. It never touches a running transaction, and can itself be killed
        and run again. In remote storage it takes up to two leases.

        Args:
            id: Recover only this transaction.
            resolve: Whose version stays where someone else has changed a file: theirs with
                ``"keep-current"``, or the old one with ``"restore"``. The other is kept, and the
                report says where.
            stores: The other stores of transactions that span several.

        Raises:
            RecoveryRequiredError: Something is left after it has settled all that it could. The
                error has the ``report``.
        """
        return self._bridge.call(
            self._inner.recover,
            id,
            resolve=resolve,
            stores=admit_each(self._bridge, stores),
            on_event=on_event,
        )

    def close(self) -> None:
        """Roll back the transactions that are still open, and let go of the storage.

        The end of the ``open_store`` block calls it. A step may not.
        """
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
    """Open a directory or a bucket as a store, for a ``with`` block.

    The end of the block closes the store, which rolls back what is still open.

    Args:
        target: A path, a URL, or any other ``Target``. A ``Backend`` or ``Store`` is used as it was
            opened, and is left open.
        storage_options: Options for the fsspec filesystem that a URL names, or an adapter's
            ``root``.
        steps: Custom steps to register.
        require: The names of ``Capabilities`` that must hold, or ``UnsupportedError`` is raised.
        create: Whether to create a missing root.
        read_only: Write nothing, and refuse transactions. The storage is not probed, so every
            capability about writing is false.
        durable: ``False`` skips the flushes. That is safe from ``kill -9``, but not from a power
            cut.
        follow_links: Follow the symbolic links that stay inside the root. This can be added to an
            open ``Store`` too.
        lease: The seconds of silence after which a transaction in remote storage counts as dead.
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
    """Open a store for one transaction, as a ``with`` block.

    The block commits if it ends normally, and rolls back if it does not. It takes the options of
    ``Store.transaction`` and of ``open_store``. To open a store is to probe it, so keep one open
    for many small transactions.
    """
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
    """Copy a tree of files into a store, as one transaction.

    Unchanged files are not rewritten, and read-only ones are replaced, as by rsync. Besides the
    options below, it takes those of ``transaction``.

    Args:
        source: A folder or a zip or tar file at a path or URL, an open store, an fsspec filesystem,
            or a mapping from paths to bytes.
        target: A target, or a list of them that change together. ``storage_options`` go to each
            that is not a directory; if they differ, pass open stores.

    Other Parameters:
        into: Where the files go: a prefix, several, or a function from a source path to its target
            paths. The default is the root. A mapping gives each target its own.
        prune: Delete what the source lacks, below ``into`` only. It needs prefixes that you gave
            (``"."`` for the root) and a source with files. It spares ``.git``, ``.saga``, what is
            excluded, and under a plan the directories that were empty already.
        exclude: Patterns as in ``.gitignore``, relative to the source and to each prefix. ``prune``
            also spares what one names from the store's root.
        expect_digest: Raise ``IntegrityError`` unless the source has this digest.
        expect_bases: Raise ``ConflictError`` unless these paths of the target have these SHA-256
            digests. ``None`` or ``ABSENT`` means no file. Like ``into``, it can map each target to
            its own.
        plan: A ``Plan``, or the path of one. It supplies the options, and is refused if the source
            or the target has changed.
        links: What becomes of symbolic links: ``"keep"``, ``"follow"``, ``"skip"`` or ``"refuse"``.
            The default, ``"auto"``, keeps those that stay inside the source.
        source_ref: Take a folder as this git commit, branch or tag has it.
        source_options: The storage options of a source at a URL.
        zip_encoding: The encoding of a zip file's names, such as ``"cp932"``, if not UTF-8.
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
    """What ``apply_overlay`` would change. It writes nothing, and a missing store counts as empty.

    It takes that function's options for the overlay, except ``plan`` and ``expect_bases``. With
    ``git_ref`` the source is compared with the files of that commit, and not with those on disk. If
    a crash has left some of the files half changed, it raises ``RecoveryRequiredError``.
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
    """One SHA-256 over the paths and contents of a source's files and links.

    The same files give the same digest from each kind of source. It takes ``exclude``, ``links``,
    ``source_ref``, ``source_options`` and ``zip_encoding``, as ``apply_overlay`` does.
    """
    with bridge_for() as bridge:
        return bridge.call(so.overlay_digest, admit_source(source), on_event=on_event, **options)


def freeze_overlay(
    source: Source,
    destination: PathArg,
    *,
    on_event: OnEvent = None,
    **options: Unpack[FreezeOptions],
) -> str:
    """Copy a source to a new read-only local folder, whole or not at all, and return its digest.

    It takes ``expect_digest`` and the options of ``overlay_digest``. The copy is flushed, read back
    and then renamed into place, and never overwrites. It keeps executable bits, and lets in no more
    readers than the source does. ``kill -9`` can leave a ``.freeze-*.partial`` folder beside the
    destination. To delete a copy, ``chmod -R u+w`` it first.
    """
    with bridge_for() as bridge:
        return bridge.call(
            so.freeze_overlay, admit_source(source), destination, on_event=on_event, **options
        )
