"""One transaction on local disk: the order of its writes and flushes."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Sequence
from typing import BinaryIO, Final

from saga_overlay.backend import (
    LEAVES,
    STATE_DIRECTORY,
    Action,
    Archive,
    ConflictError,
    ConflictReason,
    Entry,
    JournalError,
    Kept,
    Kind,
    Observation,
    Operation,
    Session,
    Staging,
    Tick,
    Verdict,
    ancestors,
)
from saga_overlay_backends.local import _appends as appends
from saga_overlay_backends.local import _backward as backward
from saga_overlay_backends.local import _journal as journal_format
from saga_overlay_backends.local import _marks as marks
from saga_overlay_backends.local import _metadata as metadata
from saga_overlay_backends.local import _retention as retention
from saga_overlay_backends.local import _spares as spares
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local._disk import Disk
from saga_overlay_backends.local._journal import CLAIM, RECORD, JournalFile
from saga_overlay_backends.local._prepare import link_moved_file, prepare
from saga_overlay_backends.local._publish import is_in_place, publish, secure
from saga_overlay_backends.local._renames import Renames
from saga_overlay_backends.local._root import Root
from saga_overlay_backends.local._space import SLOTS_BESIDE_JOURNAL, Seal, slot_path, transactions
from saga_overlay_backends.local._system import Place
from saga_overlay_backends.local._tree import Explained, Tree, failure, identity
from saga_overlay_backends.local._version import Version

_HELD_BYTES: Final = 256 << 10


class LocalSession(Session):
    def __init__(self, root: Root, disk: Disk, journal: JournalFile) -> None:
        self._root = root
        self._disk = disk
        self._space = disk.space
        self._journal = journal
        #: The slots and spares that are yet to be flushed, and whether any name of one is.
        self._prepared: list[Place] = []
        self._named = False
        self._has_new_links = False
        #: Operations that :attr:`Disk.displaced` has yet to take in. Only a move needs that.
        self._published: list[Operation] = []
        #: Descriptors that keep deleted files alive until the reaper closes them.
        self._deleted: list[int] = []
        self._adopted = False
        self._finished = False
        self._closed = False

    def take_over(self) -> None:
        """Go on from where its last owner was. The engine reads the journal, and judges damage."""
        self._adopted = True
        self._space.sealed = Seal.among(self._space.endings())
        with contextlib.suppress(JournalError):
            contents = journal_format.parse(journal_format.read(self._journal.descriptor))
            origin = journal_format.origin_of(
                self._space.status, os.fstat(self._journal.descriptor)
            )
            self._journal.adopt(contents)
            self._disk.copied = contents.origin != origin

    def probe(self) -> Renames:
        slot = self._space.slot
        return Renames.probe(slot(0), slot(1), slot(2), durable=self._disk.durable)

    def claim(self, record: bytes) -> None:
        with Explained("write to", STATE_DIRECTORY):
            self._journal.append(CLAIM, record)
            self._show_journal()

    def withdraw(self) -> None:
        with Explained("write to", STATE_DIRECTORY):
            self._journal.clear()
            self._show_journal()

    def disclaim(self, record: bytes, operations: Sequence[Operation]) -> None:
        with Explained("clean up", STATE_DIRECTORY):
            if operations:
                self._leave_mark()
            if all(verdict is not Verdict.COMMIT for verdict, _ in self._journal.verdicts):
                for operation in operations:
                    spares.drop(self._disk, operation)
        self.claim(record)

    def resume(self, operations: Sequence[Operation]) -> None:
        self._disk.recovering = False
        self._disk.tried = {operation.slot for operation in operations}
        self._published += operations
        for entry in (operation.after for operation in operations if operation.after.moved):
            self._disk.moved.setdefault(Version.of(entry).inode, entry)

    def create_slot(self, slot: int, path: str) -> BinaryIO:
        # Not through the pinned tree: unclaimed, these directories may still come and go.
        try:
            with Tree(os.dup(self._disk.tree.root)) as tree:
                place = self._space.slot(slot, create=True)
                descriptor = metadata.create_in(
                    tree.nearest(path), place, private=self._space.shared
                )
                return (
                    system.EagerWriter(descriptor) if self._disk.durable else open(descriptor, "wb")
                )
        except OSError as error:
            raise self._explain("stage", path, error) from error

    def open_slot(self, slot: int) -> BinaryIO:
        return open(self._space.slot(slot).open(), "rb")

    def move_to_slot(self, slot: int, source: str, seen: Entry, target: str) -> Entry | None:
        while self._published:
            operation = self._published.pop()
            self._disk.displaced.add((operation.path, Version.of(operation.before).inode))
        try:
            return link_moved_file(self._disk, slot, source, target)
        except OSError as error:
            raise self._explain("move", source, error) from error

    def prepare(self, batch: Sequence[Staging], tick: Tick) -> list[Operation]:
        self._check_root()
        prepared = []
        for item in batch:
            try:
                if item.cuts:
                    appends.refuse_if_written(self._disk, item.operation.path)
                operation = prepare(self._disk, item, self._journal.length)
                if self._disk.tears and operation.action in spares.DISPLACING:
                    self._named = True
                    self._prepared += filter(None, [secure(self._disk, operation)])
            except OSError as error:
                raise self._explain("stage", item.operation.path, error) from error
            if _is_staged(operation):
                self._named = True
                self._has_new_links |= operation.after.kind is Kind.LINK
                # As with mv, the content of a moved file is its writer's to flush.
                if operation.after.kind is Kind.FILE and operation.after.moved is None:
                    self._prepared.append(self._space.slot(operation.slot))
            prepared.append(operation)
            tick()
        return prepared

    def log(self, record: bytes) -> None:
        """The first barrier: the staged files, the journal, and the directories that name them."""
        space, journal = self._space, self._journal
        with Explained("write to", STATE_DIRECTORY):
            journal.append(RECORD, record)
            if self._disk.durable:
                names = space.directories() if self._named or not space.sealed.length else []
                if self._prepared:
                    system.start_writeback(journal.descriptor)
                # A file system's journal carries a link along with its name.
                if self._has_new_links and self._disk.tears:
                    system.flush_volume(space.state)
                system.flush_all([*self._prepared, journal.descriptor, *names])
            else:
                self._show_journal()
            self._prepared, self._named, self._has_new_links = [], False, False
            # A recoverer must not vouch for a last batch whose slots may never have been flushed.
            if not self._disk.recovering:
                space.seal(Seal(journal.length, journal.claims_end))

    def note(self, record: bytes) -> None:
        """A verdict's line counts only after whole lines, so its flush does for this one too."""
        with Explained("write to", STATE_DIRECTORY):
            self._journal.note(record)

    def publish(self, batch: Sequence[Operation], tick: Tick) -> None:
        """Ends with the second barrier: the directories, and the files that were appended to."""
        disk = self._disk
        self._published += batch
        for operation in batch:
            try:
                publish(disk, operation)
            except OSError as error:
                raise self._explain("change", operation.path, error) from error
            tick()
        with Explained("flush", ""):
            nested = disk.durable and any(disk.dirty_directories)
            if nested and len(transactions(system.names_in(self._space.state))) > 1:
                # Another transaction may have made one of the parents, and not flushed it yet.
                for directory in list(disk.dirty_directories):
                    disk.dirty_directories.update(ancestors(directory))
            disk.flush()

    def verify(self, operations: Sequence[Operation]) -> None:
        if not operations:
            return
        with Explained("check", ""):
            self._check_root()
            if moved := self._disk.tree.moved(op.path for op in operations):
                raise ConflictError(ConflictReason.PARENT_CHANGED, moved)
            changed = [op.path for op in operations if not is_in_place(self._disk, op)]
        if changed:
            raise ConflictError(ConflictReason.PARITY, changed)

    def decide(self, round: int, verdict: Verdict) -> Verdict:
        """The third barrier. An abort needs no record: only the holder of the lock can commit."""
        journal = self._journal
        with Explained("record the decision in", STATE_DIRECTORY):
            journal.settle()
            if verdict is Verdict.ABORT and round >= len(journal.verdicts):
                # With the record, recovery need not ask the step again.
                if round > 0:
                    with contextlib.suppress(Exception):
                        journal.record_verdict(round, verdict, self._space.sealed.length)
                return verdict
            verdict = journal.record_verdict(round, verdict, self._space.sealed.length)
            if not self._disk.durable:
                self._show_journal()
        # A cleanup that has removed the seal has begun on the slots, so nothing vouches for them.
        if not (verdict is Verdict.COMMIT and self._disk.tears and not self._space.sealed.length):
            with contextlib.suppress(OSError):
                self._space.seal(Seal(journal.length, journal.claims_end))
        return verdict

    def observe(self, operation: Operation) -> Observation:
        self._disk.tree.following = True
        with Explained("check", operation.path):
            return backward.observe(self._disk, operation)

    def revert(self, operation: Operation) -> None:
        with Explained("restore", operation.path):
            backward.revert(self._disk, operation)

    def resolve(self, operation: Operation, *, restore: bool) -> Kept | None:
        with Explained("resolve", operation.path):
            kept = (backward.restore if restore else backward.keep_current)(self._disk, operation)
        return None if kept is None else self._kept(operation.path, kept)

    def flush(self) -> None:
        with Explained("flush", ""):
            self._disk.flush()

    def finish(
        self, operations: Sequence[Operation], *, committed: bool, archive: Archive | None = None
    ) -> list[Kept]:
        disk, space = self._disk, self._space
        published = bool(operations) or space.sealed.length > 0
        with Explained("clean up", STATE_DIRECTORY):
            if published:
                self._leave_mark()
            kept = [
                self._kept(op.path, space.keep(space.slot(op.slot), str(op.slot)))
                for op in operations
                if backward.is_stray(disk, op, committed=committed)
            ]
            if archive is not None:
                for operation in archive.operations if self._adopted else ():
                    spares.mend_archive(disk, operation)
                retention.store(space, archive, disk.durable)
            endings = space.endings()
            if committed and self._frees_later(len(operations)):
                self._hold_small_slots(operations)
            named = committed or self._void_journal(endings, published)
            if committed and published and disk.tears:
                # There names go in any order. Under a seal, a missing journal would count as
                # lost, and a slot that has lost its blocks as someone's version to keep.
                space.unseal(endings)
                system.flush(space.state)
                space.delete_slots(endings, are_held=bool(self._deleted))
            else:
                space.delete_slots(endings, are_held=bool(self._deleted))
                space.unseal(endings)
            if self._adopted:
                space.delete_artifact()
            if named:
                space.journal.unlink()
            self._finished = True
        return kept

    def set_aside(self) -> Kept:
        with Explained("set aside a journal in", STATE_DIRECTORY):
            self._space.delete_artifact()
            return self._kept(STATE_DIRECTORY, self._space.keep_all())

    def locate(self, operation: Operation) -> tuple[str, str | None, str | None]:
        root = self._root.location
        slot = os.path.join(root, slot_path(self._space.id, operation.slot))
        return (
            os.path.join(root, operation.path),
            slot if _is_staged(operation) else None,
            slot if operation.action in (Action.REPLACE, Action.DELETE) else None,
        )

    def close(self) -> None:
        if not self._closed:
            self._closed, self._published = True, []
            try:
                # Whoever has recovered it may need its room at once.
                later = self._finished and not self._adopted and system.reaper.room() > 0
                self._journal.close(self._deleted.append if later else os.close)
            finally:
                self._space.close()
                self._disk.tree.close()
                system.reaper.close(self._deleted)

    def _leave_mark(self) -> None:
        """Before its claims go, so that a snapshot sees the one or the other."""
        if self._root.coarse:
            marks.leave(self._space.state, secrets.token_hex(12))

    def _show_journal(self) -> None:
        """Other machines see nothing of a write that is still in this one's cache."""
        if self._disk.volume.remote:
            system.send_all([self._journal.descriptor])

    def _void_journal(self, endings: list[str], published: bool) -> bool:
        """Empty the journal of a finished rollback, and say whether it still has its name.

        The slots are the evidence that a rollback goes by. None may be repeated on half of it.
        """
        space, journal = self._space, self._journal
        logged = self._disk.durable and published
        space.unseal(endings)
        if logged:
            system.flush(space.state)
        if os.fstat(journal.descriptor).st_nlink > 1:
            # A copy of the tree made of hard links still needs it.
            space.journal.unlink()
            if logged:
                system.flush(space.state)
            return False
        journal.clear()
        if logged:
            journal.flush()
        return True

    def _frees_later(self, count: int) -> bool:
        # NFS gives a deleted file another name for as long as it is open.
        volume = self._disk.volume
        # With a journal, freeing a block does not wait for the disk, and many would gain nothing.
        pays = volume.tears or count <= SLOTS_BESIDE_JOURNAL
        return pays and not volume.remote and count <= system.reaper.room()

    def _hold_small_slots(self, operations: Sequence[Operation]) -> None:
        """A large file is not held, so that its space is free when the commit returns."""
        for operation in operations:
            content = operation.after if operation.action is Action.APPEND else operation.before
            if (
                content.kind is Kind.FILE
                and 0 < content.size <= _HELD_BYTES
                and not appends.is_journaled(operation)
            ):
                with contextlib.suppress(OSError):
                    self._deleted += system.reaper.hold(self._space.slot(operation.slot))

    def _check_root(self) -> None:
        state = Place(self._disk.tree.root, STATE_DIRECTORY).stat()
        if self._root.has_moved():
            raise ConflictError(ConflictReason.ROOT_CHANGED, [self._root.path])
        if state is None or identity(state) != identity(self._space.status):
            raise ConflictError(ConflictReason.PARENT_CHANGED, [STATE_DIRECTORY])

    def _kept(self, path: str, location: str) -> Kept:
        return Kept(path=path, location=os.path.join(self._root.location, location))

    def _explain(self, doing: str, path: str, error: OSError) -> Exception:
        if error.errno == errno.EXDEV:
            return self._disk.tree.crossing(path)
        return failure(doing, path, error)


def _is_staged(operation: Operation) -> bool:
    """Whether its new content is in a slot."""
    return operation.after.kind in LEAVES and not appends.is_journaled(operation)
