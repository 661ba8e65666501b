"""Turns staged changes into file operations. Runs under the claims, and blocks."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import chunks
from saga_overlay._changes.reads import agrees
from saga_overlay._changes.refusals import not_a_directory, not_a_file
from saga_overlay._changes.staged import Blob, Part, StagedFile
from saga_overlay._commit.validation import Validated
from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    link_in_path,
)
from saga_overlay._model.paths import STATE_DIRECTORY, ancestors, is_private, with_ancestors
from saga_overlay._protocol.log import BranchLog
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import (
    LEAVES,
    MISSING,
    Action,
    Entry,
    Kind,
    Operation,
    Session,
    Staging,
    link_entry,
)

_DIRECTORY = Entry(kind=Kind.DIRECTORY)


class Planner:
    def __init__(
        self,
        changes: ChangeSet,
        log: BranchLog,
        monitor: Monitor,
        next_slot: Callable[[], int],
        session: Session,
        validated: Validated,
    ) -> None:
        self.backend, self.spooler = changes.backend, changes.spooler
        self.staged, self.reads, self._hashed = changes.staged, changes.reads, changes.hashed
        self.log, self.monitor, self.next_slot, self.session = log, monitor, next_slot, session
        #: The base of each path that has been looked at under the claims.
        self.found, self._glimpsed = validated.bases, validated.entries
        #: By new path: the slot of each file that moves as itself.
        self._moves: dict[str, int] = {}
        self._made = self.staged.new_directories()
        #: All the writes share this one, which is filled once they are known.
        self._new_parents: dict[str, int] = {}

    def plan(self) -> list[Staging]:
        """Only what stands in the way of a new file goes before the writes; the rest goes last."""
        files = self.staged.files
        self._plan_moves()
        in_place = self._inspect()
        first: list[Staging] = []
        last: list[Staging] = []
        for removal in self._removals():
            path = removal.operation.path
            blocking = self.staged.has_below(path) or any(map(files.get, (path, *ancestors(path))))
            (first if blocking or self._is_vacated(path) else last).append(removal)
        gone = {removal.operation.path for removal in first}
        writes = [
            write
            for path, file in self.monitor.watch(files.items())
            if file and (write := self._write(path, file, path in in_place, gone))
        ]
        parents = list(self._parents(writes, gone))
        for item in parents:
            if item.like is not None or item.operation.path in gone:
                self._new_parents[item.operation.path] = item.operation.slot
        return [*first, *parents, *writes, *last]

    def _plan_moves(self) -> None:
        """Have the storage move what is only moved. Whatever it will not take is copied."""
        files = self.staged.files
        moves = {
            file.base: path
            for path, file in files.items()
            if file
            and file.base is not None
            and file.base != path
            and file.base in files
            and (file.like, file.chain, file.mode, file.executable) == (file.base, None, None, None)
        }
        seen = self._glimpsed
        if unknown := [source for source in moves if source not in seen]:
            seen = seen | self.backend.inspect(unknown, digest=False, tick=self.monitor.tick)
        for source, target in self.monitor.watch(moves.items()):
            if seen[source].kind is Kind.FILE:
                slot = self.next_slot()
                if entry := self.session.move_to_slot(slot, source, seen[source], target):
                    self.found[source], self._moves[target] = replace(entry, moved=target), slot

    def _inspect(self) -> set[str]:
        """Find each base, and return the paths to append to in place, which are never hashed."""
        files, by_path = self.staged.files, self.log.by_path
        removed = dict.fromkeys(self.staged.removed)
        # Once a path has been swapped, a rollback that is repeated could take the restored file
        # for an appended one and truncate it. So from then on it is always swapped.
        appends = [
            path
            for path, file in files.items()
            if self.backend.capabilities.native_append
            and file is not None
            and file.only_extends(path)
            and (path not in by_path or by_path[path][-1].action is Action.APPEND)
        ]
        unknown = [path for path in appends if path not in self.found]
        bases = (self.backend.inspect(unknown, digest=False) if unknown else {}) | self.found
        in_place = {p for p in appends if bases[p].kind is Kind.FILE and not bases[p].shared}
        self.found |= {path: bases[path] for path in in_place}
        # One that turned out to be missing need not be looked at twice.
        self.found |= {path: MISSING for path in unknown if bases[path].kind is Kind.MISSING}
        copied = {file.base for file in files.values() if file and file.base}
        if rest := [path for path in copied if path not in self.found]:
            self.found |= self.backend.inspect(rest, digest=True, tick=self.monitor.tick)
        if rest := [path for path in self._hashed if path in files and path not in self.found]:
            self.found |= self.backend.inspect(
                rest, digest=True, known=self._hashed, tick=self.monitor.tick
            )
        likes = {file.like: None for file in files.values() if file and file.like}
        if rest := [path for path in {**files, **removed, **likes} if path not in self.found]:
            self.found |= self.backend.bases(rest, self.monitor.tick)
        # These become the bases, so they too must agree with what the transaction relied on.
        seen = self.reads.entries
        drifted = [p for p, entry in self.found.items() if p in seen and not agrees(seen[p], entry)]
        versions = self.reads.versions
        drifted += [p for p in versions if p in files and self.found[p].version != versions[p]]
        drifted += [
            file.base
            for file in files.values()
            if file
            and file.base
            and file.needs_base
            and self.found[file.base].kind is not Kind.FILE
        ]
        if drifted:
            raise self.reads.conflict(drifted)
        return in_place

    def _removals(self) -> Iterator[Staging]:
        for path, file in self.staged.files.items():
            kind = self.found[path].kind
            # A file that was staged over a directory and deleted again has deleted nothing.
            masked = kind is Kind.DIRECTORY and not (file or path in self.staged.removed)
            if kind is Kind.OTHER or masked:
                raise not_a_file(path, kind)
            if kind in LEAVES and (file is None or self._is_vacated(path)):
                yield self._bare(Action.DELETE, path, before=self.found[path])
        for path in sorted(self.staged.removed, reverse=True):
            if self.found[path].kind in (*LEAVES, Kind.OTHER) and path not in self.staged.files:
                raise not_a_directory(path, self.found[path].kind)
            needed = self.staged.has_below(path) and not self._is_vacated(path)
            if self.found[path].kind is Kind.DIRECTORY and not needed:
                yield self._bare(Action.RMDIR, path, before=self.found[path])

    def _is_vacated(self, path: str) -> bool:
        """Whether it is, or is in, a directory that makes way for one that is moved to its name."""
        made, removed = self._made, self.staged.removed
        return bool(made) and any(
            made.get(name, name) != name and name in removed for name in (path, *ancestors(path))
        )

    def _parents(self, writes: list[Staging], gone: set[str]) -> Iterator[Staging]:
        created = (write.operation for write in writes if write.operation.action is Action.CREATE)
        made = self._made
        inside = (operation.path.rpartition("/")[0] for operation in created)
        for parent, entry in self._look_above([*made, *inside]).items():
            if entry.kind is Kind.MISSING or parent in gone:
                yield replace(
                    self._bare(Action.MKDIR, parent, after=_DIRECTORY),
                    like=made.get(parent),
                    mode=self.staged.directory_mode(parent),
                    revives=self.staged.revived.get(parent),
                )
            elif entry.kind is not Kind.DIRECTORY:
                raise not_a_directory(parent, entry.kind)

    def _look_above(self, directories: list[str]) -> dict[str, Entry]:
        """What is at these and above them, outermost first."""
        parents = sorted(with_ancestors(directories) - {"", STATE_DIRECTORY})
        # No file is ever in the way of a private entry, and a bucket has no directories to make.
        if not parents or (is_private(parents[0]) and not self.backend.capabilities.directories):
            return {}
        return self.backend.inspect(parents, digest=False)

    def _bare(
        self, action: Action, path: str, *, before: Entry = MISSING, after: Entry = MISSING
    ) -> Staging:
        slot = self.next_slot()
        return Staging(
            operation=Operation(action=action, path=path, slot=slot, before=before, after=after),
            left=self.staged.left.get(path) if action is Action.DELETE else None,
        )

    def _write(self, path: str, file: StagedFile, in_place: bool, gone: set[str]) -> Staging | None:
        before = MISSING if path in gone or self.found[path].behind else self.found[path]
        if before.kind is Kind.DIRECTORY:
            raise InvalidInputError(
                f"{path!r} is a directory, so no file can take its name; delete it first, "
                "with any excluded or skipped files in it"
            )
        if before.kind is Kind.LINK and not file.displaces:
            raise link_in_path(path)
        exists = before.kind is Kind.FILE
        action = Action.REPLACE if before.kind in LEAVES else Action.CREATE
        if file.link is not None or path in self._moves:
            return self._without_content(action, path, file, before)
        if exists and (file.base, file.chain, file.mode, file.executable) == (path, *[None] * 3):
            return None  # It was moved away and back.
        moved = file.like is not None and self.found[file.like].kind is Kind.FILE
        content = self._content(path, None if in_place else file.base, file.parts())
        if isinstance(content, Blob):
            slot, size, sha256, data = content.slot, content.size, content.sha256, None
        else:
            slot, size, data = self.next_slot(), len(content), content
            sha256 = hashlib.sha256(content).hexdigest()
        if in_place and not size:
            return None
        return Staging(
            operation=Operation(
                action=Action.APPEND if in_place else action,
                path=path,
                slot=slot,
                before=before,
                after=Entry(kind=Kind.FILE, size=size, sha256=sha256),
            ),
            data=data,
            like=file.like if moved else path if exists and not in_place else None,
            mode=file.mode,
            executable=file.executable,
            readers=file.readers,
            group=file.group,
            # As with mv, a file's own permissions do not keep it from being moved or displaced.
            force=file.force or (file.chain is None if moved else file.like is not None),
            revives=self.staged.revived.get(path),
            left=self.staged.left.get(path) if exists else None,
            cuts=path in self.staged.cut,
            copy_of=file.copy_of,
            new_parents=self._new_parents,
        )

    def _without_content(
        self, action: Action, path: str, file: StagedFile, before: Entry
    ) -> Staging:
        """A link, or a file that moves as itself."""
        if file.link is not None:
            slot, after = self.next_slot(), link_entry(file.link)
        else:
            assert file.base is not None
            slot, after = self._moves[path], replace(self.found[file.base], moved=file.base)
        return Staging(
            operation=Operation(action=action, path=path, slot=slot, before=before, after=after),
            like=file.like,
            force=True,
            revives=self.staged.revived.get(path),
            left=self.staged.left.get(path) if before.kind is Kind.FILE else None,
            new_parents=self._new_parents,
        )

    def _content(self, path: str, base: str | None, parts: list[Part]) -> Part:
        if base is not None and self.found[base].kind is not Kind.FILE:
            base = None
        if base is None and len(parts) == 1:
            return parts[0]
        return self.spooler.take(path, self.monitor.watch(self._pieces(base, parts)))

    def _pieces(self, base: str | None, parts: list[Part]) -> Iterator[bytes]:
        if base is not None:
            digest = hashlib.sha256()
            if not isinstance(stored := self.backend.open(base), Kind):
                with stored:
                    for chunk in chunks(stored):
                        digest.update(chunk)
                        yield chunk
            if digest.hexdigest() != self.found[base].sha256:
                raise ConflictError(ConflictReason.DRIFT, [base])
        for part in parts:
            if isinstance(part, bytes):
                yield part
            else:
                with self.spooler.open_slot(part.slot) as slot:
                    yield from chunks(slot)
