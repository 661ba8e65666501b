"""Stages what has been done to a folder of copies."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from typing import Final

from msgspec.structs import replace

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import chunks
from saga_overlay._changes.refusals import lacks_links
from saga_overlay._changes.staged import Blob, Staged, StagedFile
from saga_overlay._model.errors import ConflictError, ConflictReason, InvalidInputError
from saga_overlay._runtime.interrupts import io
from saga_overlay._working_copy.checkout import Difference, Item
from saga_overlay.backend import LEAVES, Kind

_UNSTAGED: Final = StagedFile()


class Staging:
    def __init__(
        self,
        changes: ChangeSet,
        given: Mapping[str, Item],
        staged_files: Mapping[str, StagedFile | None],
        *,
        replace: bool = False,
    ) -> None:
        """The folder started with ``given``, at a time when ``staged_files`` were staged."""
        self._changes = changes
        self._given = given
        self._staged_files = staged_files
        self._replace = replace

    async def respell(self, difference: Difference) -> Difference:
        """The copy may tell names apart that are one in the store."""
        if self._changes.backend.fold is None:
            return difference
        now, given = difference.now, self._given
        spelt = await io(lambda: self._changes.spelling.of(now))
        for path, other in spelt.items():
            if other != path and (other in now or (other in given and not self._replace)):
                raise InvalidInputError(
                    f"{path!r} and {other!r} are one name in this storage; spell it one way"
                )
        return Difference(
            {spelt[path]: item for path, item in now.items()},
            {spelt[path]: file for path, file in difference.written.items()},
            {spelt[path]: source for path, source in difference.renamed.items()},
            {spelt[path]: mode for path, mode in difference.modes.items()},
        )

    def gone(self, difference: Difference) -> list[str]:
        """What was given, and is not there any more, or not as that kind of thing."""
        now = difference.now
        return [
            path
            for path, item in self._given.items()
            if path not in now or now[path].kind is not item.kind
        ]

    def links(self, difference: Difference) -> dict[str, str]:
        """Those that are new, or lead elsewhere."""
        return {
            path: item.link
            for path, item in difference.now.items()
            if item.link is not None and item != self._given.get(path)
        }

    def stage(self, difference: Difference, *, spared: Collection[str]) -> None:
        """All of it, or nothing. The ``spared`` directories are never removed."""
        changes, gone, links = self._changes, self.gone(difference), self.links(difference)
        if links and not changes.backend.capabilities.links:
            raise lacks_links(changes.backend.location)
        self._check_undisturbed(changes.staged, [*gone, *difference.written, *links])
        with changes.all_or_nothing() as staged:
            self._stage_removals(staged, gone, difference.renamed, spared)
            self._stage_writes(staged, difference)
            for path, target in links.items():
                staged.symlink(path, target)
            self._stage_empty_directories(staged, difference.now, gone)
            for path, mode in difference.modes.items():
                staged.set_directory_mode(path, mode)

    def _check_undisturbed(self, staged: Staged, paths: Collection[str]) -> None:
        if clashing := [
            path
            for path in paths
            if not _is_same(
                self._staged_files.get(path, _UNSTAGED), staged.files.get(path, _UNSTAGED)
            )
        ]:
            detail = "this transaction changed it both in a copy and by another call"
            raise ConflictError(ConflictReason.FAILED_EXPECTATION, clashing, detail)

    def _stage_removals(
        self, staged: Staged, gone: list[str], renamed: dict[str, str], spared: Collection[str]
    ) -> None:
        targets = {source: path for path, source in renamed.items()}
        for path in sorted(gone):
            if self._given[path].kind in LEAVES:
                staged.put(path, None)
        for path in sorted(gone):
            if self._given[path].kind is Kind.DIRECTORY and path and path not in spared:
                staged.move_directory(path, targets.get(path))

    def _stage_writes(self, staged: Staged, difference: Difference) -> None:
        for path, (part, origin, mode, executable, force) in difference.written.items():
            old = (origin and self._staged_files.get(origin)) or _UNSTAGED
            if origin not in (None, path):
                staged.put(path, replace(old, like=old.like or origin, displaces=True))
                is_another = old is not _UNSTAGED and old.readers is None
            else:
                is_another = not self._replace and self._staged_files.get(path, _UNSTAGED) is None
            if is_another:  # It must not take the mode of a stored file of this name.
                mode = mode or difference.now[path].mode
            staged.write(
                path,
                part,
                mode=mode,
                executable=executable,
                readers=old.readers,
                group=old.group,
                force=force,
            )

    def _stage_empty_directories(
        self, staged: Staged, now: dict[str, Item], gone: list[str]
    ) -> None:
        """Any other is implied by its files. So may one have been that has lost them."""
        filled, emptied = ({path.rpartition("/")[0] for path in paths} for paths in (now, gone))
        for path, item in now.items():
            if path and item.kind is Kind.DIRECTORY and path not in filled:
                old = self._given.get(path)
                if old is None or old.kind is not Kind.DIRECTORY or path in emptied:
                    staged.make_directory(path, like=path)


async def carry_over(source: ChangeSet, target: ChangeSet) -> None:
    """Stage in another transaction what one has staged from a folder, and what that rests on."""
    monitor, files = target.base.monitor.fork(), dict(source.staged.files)

    def respool() -> None:
        for path, file in files.items():
            if file is not None and file.chain and isinstance(blob := file.chain[0], Blob):
                with source.spooler.open_slot(blob.slot) as content:
                    part = target.spooler.take(path, monitor.watch(chunks(content)))
                files[path] = replace(file, chain=(part, None))

    await io(respool, at=target.backend.location, on_interrupt=monitor.stop)
    for path, entry in source.reads.entries.items():
        target.reads.saw(path, entry)
    source.staged.merge_into(target.staged)
    for path, file in files.items():
        target.staged.put(path, file)


def _is_same(old: StagedFile | None, new: StagedFile | None) -> bool:
    """Content can move from memory to a slot at any time, and that is no change."""
    if old is new or old is None or new is None:
        return old is new
    match old.parts(), new.parts():
        case [bytes() as data], [Blob() as blob]:
            return hashlib.sha256(data).hexdigest() == blob.sha256
    return False
