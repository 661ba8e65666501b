"""Opens and probes a local root, and finds, starts and adopts its transactions."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import BinaryIO, final

from saga_overlay.backend import (
    STATE_DIRECTORY,
    Backend,
    Capabilities,
    Claimant,
    InvalidInputError,
    Journal,
    Keep,
    Neighbour,
    NotFoundError,
    OpenOptions,
    Operation,
    PrivateStateError,
    Retention,
    Session,
    Skip,
    StorageError,
    UnsupportedError,
)
from saga_overlay_backends.local import _folding as folding
from saga_overlay_backends.local import _journal as journal_format
from saga_overlay_backends.local import _marks as marks
from saga_overlay_backends.local import _pending as pending
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local._capture import Capture
from saga_overlay_backends.local._disk import Disk
from saga_overlay_backends.local._files import LocalFiles
from saga_overlay_backends.local._journal import JournalFile
from saga_overlay_backends.local._neighbours import Neighbourhood
from saga_overlay_backends.local._overlayfs import Overlayfs
from saga_overlay_backends.local._renames import Renames
from saga_overlay_backends.local._retention import LocalRetention
from saga_overlay_backends.local._root import Root
from saga_overlay_backends.local._session import LocalSession
from saga_overlay_backends.local._space import (
    ARTIFACTS,
    ENDINGS,
    Seal,
    Space,
    subdirectory,
    transactions,
)
from saga_overlay_backends.local._state import save, store_ids
from saga_overlay_backends.local._system import Owned, Place, opened
from saga_overlay_backends.local._tree import Explained, PinnedTree, Tree
from saga_overlay_backends.local._version import Version


def open_backend(target: str, options: OpenOptions) -> LocalBackend:
    """The entry point for local paths."""
    if options.storage_options:
        names = ", ".join(map(repr, options.storage_options))
        raise InvalidInputError(f"a local directory takes no storage options; remove {names}")
    return LocalBackend(
        target, create=options.create, read_only=options.read_only, durable=options.durable
    )


@final
class LocalBackend(LocalFiles, Backend):
    """Making one blocks: it opens the root and probes the file system. Close it when done."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        create: bool = True,
        read_only: bool = False,
        durable: bool = True,
    ) -> None:
        path = os.fspath(root)
        with Explained("open", path):
            directory = Root(path, create=create and not read_only, durable=durable)
        super().__init__(directory, read_only=read_only)
        self._state_path = os.path.join(self._root.path, STATE_DIRECTORY)
        self._durable = durable
        self._renames = Renames(durable)
        self.capabilities = Capabilities(links=True, directories=True)
        self._neighbourhood = Neighbourhood(self._root.path)
        #: The journals that it has created, so that it need not read those that it still holds.
        self._journals: dict[str, JournalFile] = {}
        if read_only:
            self._guess_folding()
            return
        self.capabilities = replace(
            self.capabilities,
            atomic_write=True,
            conditional_write=True,
            conditional_delete=True,
            native_append=True,
            durable=durable,
        )
        with contextlib.ExitStack() as on_failure, self._writing():
            on_failure.callback(self.close)
            try:
                self._probe()
            except OSError as error:
                self._root.check()
                if error.errno not in system.NO_SPACE:
                    raise
                self._guess_folding()
            self._root.check()
            on_failure.pop_all()

    @property
    def retention(self) -> Retention:
        self._root.check()
        return LocalRetention(self._root)

    def modified(self, path: str, displacer: Operation | None = None) -> int | None:
        entry = displacer.before if displacer else self.inspect([path], digest=False)[path]
        # To move a file, a transaction first gives it another name, and with that a change time.
        return Version.of(entry).modified if entry.moved else Version.of(entry).changed

    def open_backup(self, id: str, operation: Operation) -> BinaryIO | None:
        with self._state() as state:
            return None if state is None else pending.open_backup(state, id, operation)

    def capture(
        self,
        prefix: str,
        earlier: Mapping[str, object],
        keep: Keep = lambda _, file: file.read(),
        skip: Skip | None = None,
    ) -> dict[str, object]:
        with self._capture(prefix, skip) as capture:
            return capture.copy(earlier, keep)

    def changed(
        self,
        prefix: str,
        stamps: Mapping[str, object],
        ignore: Collection[str],
        skip: Skip | None = None,
    ) -> list[str]:
        with self._capture(prefix, skip) as capture:
            return capture.changed(stamps, ignore)

    def deletions(self, prefix: str, skip: Skip | None = None) -> object:
        with self._state() as state:
            left = marks.Marks() if state is None else marks.found_in(state)
        with self._capture(prefix, skip) as capture:
            return capture.deletions(left)

    def endings(self) -> object:
        """A journal leaves the state directory, and where the clock is coarse a mark is renamed."""
        with self._state() as state:
            return marks.Marks() if state is None else marks.found_in(state)

    def begin(self, id: str) -> Session:
        self._root.check()
        with self._writing():
            if not self._renames.probed:
                self._probe()
            session = self._session(id, adopting=False)
        assert session is not None
        return session

    def adopt(self, id: str) -> Session | None:
        with self._writing():
            return self._session(id, adopting=True)

    def claimants(self, *, besides: str | None = None) -> list[Claimant]:
        self._root.check()
        with self._state() as state:
            if state is None:
                return []
            own = self._own_claimants()
            names = transactions([name for name in os.listdir(state) if name[:24] not in own])
            own.pop(besides or "", None)
            try:
                found = [
                    pending.claimant(state, id, ends) for id, ends in names.items() if id != besides
                ]
            except PermissionError as error:
                private = PrivateStateError(
                    f"this user may not read the journals in {self.location!r}; "
                    "run as one who may write there"
                )
                private.pending = list(names)
                private.publishing = [id for id, ends in names.items() if Seal.among(ends).length]
                raise private from error
            return [*own.values(), *filter(None, found)]

    def neighbours(
        self, directories: Collection[str] | None, *, claiming: bool = False
    ) -> list[Neighbour]:
        def opener(root: str) -> Callable[[bool], Backend]:
            return functools.partial(_open_neighbour, root)

        with Explained("list", self._root.path):
            above, below = self._neighbourhood.enclosing(), self._neighbourhood.nested(directories)
            return [
                *(Neighbour(above=path, open=opener(root)) for root, path in above),
                *(Neighbour(below=path, open=opener(root)) for root, path in below),
            ]

    def journal(self, id: str) -> Journal:
        with self._state() as state:
            return Journal() if state is None else pending.journal(state, id)

    def save_artifact(self, id: str, artifact: Callable[[str], bytes]) -> str:
        self._save(ARTIFACTS, id, artifact(location := self._artifact_location(id)), 0o600)
        return location

    def load_artifact(self, id: str) -> tuple[str, bytes] | None:
        data = self._load(ARTIFACTS, id)
        return None if data is None else (self._artifact_location(id), data)

    def save_ending(self, id: str, record: bytes) -> None:
        self._save(ENDINGS, id, record, 0o666)

    def load_ending(self, id: str) -> bytes | None:
        return self._load(ENDINGS, id)

    def store_ids(self, *, create: bool) -> list[str]:
        with self._state() as state:
            return [] if state is None else store_ids(state, create=create, durable=self._durable)

    def overlayfs(self) -> Overlayfs:
        self._root.check()
        if self._root.volume.remote:
            raise UnsupportedError("the root is on a network or FUSE file system")
        if self._fold is not None:
            raise UnsupportedError("the root's file system ignores letter case or Unicode form")
        with Explained("open", self._root.path):
            return Overlayfs(self._root.path)

    def close(self) -> None:
        self._root.close()

    def _own_claimants(self) -> dict[str, Claimant]:
        found = {}
        for id, journal in self._journals.copy().items():
            if journal.descriptor == -1:
                self._journals.pop(id, None)
            else:
                found[id] = Claimant(id=id, live=True, claims=journal.claims)
        return found

    def _save(self, folder: str, id: str, data: bytes, mode: int) -> None:
        with self._state() as state:
            if state is None:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            save(state, folder, id, data, mode, durable=self._durable)

    def _load(self, folder: str, id: str) -> bytes | None:
        with self._state() as state, contextlib.suppress(FileNotFoundError):
            if state is not None:
                with (
                    subdirectory(state, folder, create=False) as directory,
                    opened(Place(directory, f"{id}.json")) as descriptor,
                ):
                    return journal_format.read(descriptor)
        return None

    def _artifact_location(self, id: str) -> str:
        return os.path.join(self.location, STATE_DIRECTORY, ARTIFACTS, f"{id}.json")

    def _probe(self) -> None:
        """Runs as a transaction, so that a crash leaves nothing that recovery does not sweep."""
        session = self._session(id := secrets.token_hex(12), adopting=False)
        assert session is not None
        with contextlib.closing(session):
            try:
                renames = session.probe()
                self._probe_names_and_clock(id)
                self._renames = renames
            finally:
                with contextlib.suppress(StorageError):
                    session.finish((), committed=True)
        self.capabilities = replace(self.capabilities, atomic_exchange=self._renames.exchanges)

    def _probe_names_and_clock(self, id: str) -> None:
        if (state := self._root.state(create=False)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        try:
            self._fold = folding.probe(Place(state, f"{id}.3"))
            links = _can_link(Place(state, f"{id}.4"))
            self.capabilities = replace(self.capabilities, links=links)
            with opened(Place(state, f"{id}.journal")) as journal:
                self._root.coarse = marks.are_needed(journal)
        finally:
            os.close(state)

    @contextlib.contextmanager
    def _capture(self, prefix: str, skip: Skip | None) -> Iterator[Capture]:
        with Explained("list", prefix), self._tree() as tree:
            yield Capture(tree, prefix, skip, cached=self._root.volume.remote)

    def _session(self, id: str, *, adopting: bool) -> LocalSession | None:
        if self._read_only:
            raise UnsupportedError(f"{self.location!r} was opened read-only; open it for writing")
        state = self._root.state(create=not adopting)
        if state is None:
            return None
        parts: list[Owned | Space | Tree | JournalFile] = [Owned(state)]
        try:
            predictable = self._renames.exchanges and not adopting
            parts[0] = space = Space(state, id, self._durable, predictable=predictable)
            parts.append(tree := PinnedTree(self._root.descriptor()))
            journal = self._lock(space, adopting)
            if journal is None:
                return None
            parts.append(journal)
            root = self._root
            disk = Disk(
                tree, root.mount, root.volume, space, self._renames, self._durable, adopting
            )
            session = LocalSession(self._root, disk, journal)
            if adopting:
                session.take_over()
            parts.clear()
            return session
        finally:
            for part in reversed(parts):
                part.close()

    def _lock(self, space: Space, adopting: bool) -> JournalFile | None:
        remote = self._root.volume.remote
        if not adopting:
            journal = JournalFile.create(space, self._durable, remote=remote)
            self._journals[space.id] = journal
            return journal
        # Slots that have lost their journal get an empty one, for the sake of its lock.
        orphaned = space.journal.stat() is None and bool(space.endings())
        return JournalFile.take_over(space.journal, self._durable, create=orphaned, remote=remote)

    def _writing(self) -> Explained:
        return Explained("write to", self._root.path)

    @contextlib.contextmanager
    def _state(self) -> Iterator[int | None]:
        with Explained("use", self._state_path):
            state = self._root.state(create=False)
            try:
                yield state
            finally:
                if state is not None:
                    os.close(state)


def _can_link(place: Place) -> bool:
    try:
        place.symlink("probe")
    except OSError as error:
        if error.errno not in {*system.UNSUPPORTED, errno.EPERM}:
            raise
        return False
    place.unlink()
    return True


def _open_neighbour(root: str, writing: bool) -> Backend:
    try:
        return LocalBackend(root, create=False, read_only=not writing)
    except InvalidInputError:
        raise NotFoundError(f"the store {root!r} has just been replaced") from None
