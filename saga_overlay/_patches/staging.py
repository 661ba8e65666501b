"""Stages a patch in a change set: every file of it, or none."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from typing import BinaryIO, NamedTuple

from msgspec.structs import replace

from saga_overlay._changes import lines
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import chunks
from saga_overlay._changes.git_diff import blob_id
from saga_overlay._changes.refusals import lacks_links, not_a_directory, require_file
from saga_overlay._changes.rewriting import Watch, read_whole
from saga_overlay._changes.staged import Part, StagedFile
from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.links import check_link_target
from saga_overlay._model.paths import ancestors, with_ancestors
from saga_overlay._patches import binary
from saga_overlay._patches.fitting import Fitter, algorithms_for, creates, other_base
from saga_overlay._patches.model import EXECUTABLE, LINK, FilePatch
from saga_overlay._patches.names import outside_git
from saga_overlay._patches.parsing import parse
from saga_overlay._patches.placing import misfit
from saga_overlay._patches.prefetching import prefetch
from saga_overlay._runtime.interrupts import io
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import LEAVES, Kind, Readable


async def stage(text: str | bytes, changes: ChangeSet, check_open: Callable[[], None]) -> list[str]:
    """Returns the paths that it changes."""
    monitor = changes.base.monitor.fork()
    patches = await io(lambda: parse(text, monitor.tick), on_interrupt=monitor.stop)
    files = await prefetch(patches, changes)
    while True:
        attempt = _Attempt(changes, files, monitor)
        for patch in patches:
            await attempt.add(patch)
        await attempt.end_round()
        check_open()
        if not attempt.watch.has_changed():
            return attempt.stage()


class _Result(NamedTuple):
    """What a file's patch leaves at its new path."""

    #: The real path, if the file stays where it is.
    in_place: str | None
    #: What is moved or copied there, or a link.
    file: StagedFile | None = None
    content: Part | None = None
    executable: bool | None = None


class _Attempt:
    """Works in a fork, in rounds.

    All files of one git diff start from the same tree, so two can trade names, and a file can take
    the place of a directory. That is a round. The next begins where a patch builds on an earlier.
    """

    def __init__(self, changes: ChangeSet, files: Readable, monitor: Monitor) -> None:
        self._changes, self._fork, self._monitor = changes, changes.fork(), monitor
        self._fork.backend = files
        self._fitter = Fitter(monitor.tick)
        self.watch = Watch(changes)
        self._changed: set[str] = set()
        self._emptied: list[str] = []
        #: The stored names in each directory that it deletes from, less some that are gone.
        self._left: dict[str, list[str]] = {}
        self._room = limits.COPY_BYTES
        # This round: the real paths that it deletes and that it edits, and its results.
        self._gone: set[str] = set()
        self._edited: set[str] = set()
        self._results: dict[str, _Result] = {}

    async def add(self, patch: FilePatch) -> None:
        if patch.follows_text or await self._builds_on_round(patch):
            await self.end_round()
        source = await self._source(patch) if patch.old else None
        if source in self._edited and not patch.is_copy:  # By another name, through a link.
            await self.end_round()
        kind = Kind.FILE if source else Kind.MISSING
        # Reading a file finds out what it is, so the usual case needs no request for that.
        if source and (_takes_link(patch) or creates(patch)):
            kind = await self._fork.kind(source)
        if kind is Kind.MISSING and patch.old == patch.new and creates(patch):
            source = None
        if source and not (kind is Kind.LINK and _takes_link(patch)):
            require_file(source, kind)
            if patch.old_mode == LINK:
                raise misfit(source, "the patch is for a symbolic link, and this is a file")
        result = await self._result(patch, source, kind)
        if source and not patch.is_copy:
            (self._edited if patch.old == patch.new else self._gone).add(source)
        if patch.new:
            self._results[patch.new] = result

    async def end_round(self) -> None:
        fork = self._fork
        for path in self._gone:
            fork.staged.put(path, None)
        await self._remove_emptied_directories()
        for name, (in_place, file, content, executable) in self._results.items():
            path = in_place or await self._vacant(name)
            if file is not None:
                fork.staged.put(path, file)
            if content is not None:
                fork.staged.write(path, content, executable=executable)
            self._changed.add(path)
        self._changed |= self._gone
        self._gone, self._edited, self._results = set(), set(), {}

    def stage(self) -> list[str]:
        """Not a merge, since other tasks may have staged what is in the way of these files."""
        files = {path: self._fork.staged.files[path] for path in sorted(self._changed)}
        with self._changes.all_or_nothing() as staged:
            for path in self._emptied:
                staged.move_directory(path, None)
            for path in sorted(files, key=lambda path: files[path] is not None):
                staged.put(path, files[path])
        return list(files)

    async def _builds_on_round(self, patch: FilePatch) -> bool:
        if patch.new in self._results or (patch.old in self._gone and not patch.is_copy):
            return True
        if patch.old not in self._results:
            return False
        if patch.in_envelope or patch.new is None:
            return True
        return await self._fork.kind(await self._source(patch)) is Kind.MISSING

    async def _source(self, patch: FilePatch) -> str:
        follows = patch.old == patch.new and patch.old_mode != LINK
        path = await self._fork.locate(patch.path, new=False, last=follows)
        return self.watch.add(outside_git(path or "."))

    async def _vacant(self, name: str) -> str:
        fork = self._fork
        path = self.watch.add(outside_git(await fork.locate(name, last=False)))
        if path in self._gone and path.rpartition("/")[2] != name.rpartition("/")[2]:
            raise InvalidInputError(
                f"{path!r} and {name!r} are one name in this storage; to change its spelling, "
                "move it to a third name, and from there in another transaction"
            )
        if (kind := await fork.kind(path)) is not Kind.MISSING:
            raise misfit(
                path, f"the patch makes it, and a {kind.value} is there; delete that first"
            )
        for parent in ancestors(path):
            if (kind := await fork.kind(parent)) is Kind.DIRECTORY:
                break
            if kind in LEAVES:
                raise not_a_directory(parent, kind)
        return path

    async def _result(self, patch: FilePatch, source: str | None, kind: Kind) -> _Result:
        in_place = source if patch.old == patch.new else None
        like = None if in_place else source
        if kind is Kind.LINK or patch.new_mode == LINK:
            target = await self._link_target(patch, source, kind)
            return _Result(in_place, StagedFile(link=target, like=like, displaces=True))
        file, executable = None, None
        if patch.new_mode and patch.new_mode != patch.old_mode:
            executable = patch.new_mode == EXECUTABLE
        if like:
            # A copy too takes the metadata, so that no more people can read it than the original.
            file = self._fork.staged.files.get(like) or StagedFile(base=like, needs_base=True)
            file = replace(file, like=file.like or like, displaces=True)
        if not source or patch.hunks or patch.binary or not (patch.new or patch.in_envelope):
            return _Result(in_place, file, await self._patched(patch, source), executable)
        if patch.is_copy or executable is not None or in_place:
            copy = await self._fork.use(source, lambda old: self._keep(source, chunks(old)))
            return _Result(in_place, file, copy, executable)
        return _Result(in_place, file)

    async def _patched(self, patch: FilePatch, source: str | None) -> Part | None:
        tick = self._monitor.tick

        def work(file: BinaryIO | None) -> Part | None:
            if file and patch.binary and not patch.binary.is_delta:
                # The old content is not needed, so it may be of any size.
                size = file.seek(0, os.SEEK_END)
                file.seek(0)
                if (
                    blob_id(size, chunks(file), tick, algorithms_for(patch.old_id)[0])
                    != patch.old_id
                ):
                    raise other_base(patch)
                new = binary.content(patch.binary, b"", patch.at, tick)
            else:
                new = self._fitter.content(patch, read_whole(patch.path, file) if file else b"")
            if patch.new:
                return self._keep(patch.new, [new])
            _check_nothing_left(patch, new)
            return None

        if source is None:
            return await io(lambda: work(None), on_interrupt=self._monitor.stop)
        return await self._fork.use(source, work)

    async def _link_target(self, patch: FilePatch, source: str | None, kind: Kind) -> str:
        backend = self._fork.backend
        if not backend.capabilities.links:
            raise lacks_links(backend.location)
        if source and patch.new_mode and (patch.new_mode == LINK) != (kind is Kind.LINK):
            raise misfit(source, "a file and a link cannot turn into each other; delete it first")
        target = (await self._fork.link_targets({source: kind}))[source] if source else ""
        if patch.hunks or patch.binary:
            new = await io(functools.partial(self._fitter.content, patch, target.encode()))
            if patch.new is None:
                _check_nothing_left(patch, new)
            else:
                target = lines.decode(new)
        return check_link_target(target)

    def _keep(self, path: str, pieces: Iterable[bytes]) -> Part:
        """Blocks."""
        part = self._fork.spooler.take(path, self._monitor.watch(pieces))
        self._room -= len(part) if isinstance(part, bytes) else part.size
        if self._room < 0:
            raise InvalidInputError(f"a patch writes at most {limits.COPY_BYTES} bytes; split it")
        return part

    async def _remove_emptied_directories(self) -> None:
        """As git does. One that is only a prefix matters if a file takes its name."""
        fork = self._fork
        needed = with_ancestors(name.rpartition("/")[0] for name in self._results) | {""}
        above = with_ancestors(path.rpartition("/")[0] for path in self._gone) - needed
        if not fork.backend.capabilities.directories:
            above = {d for d in above if any(n in self._results for n in (d, *ancestors(d)))}
        for directory in sorted(above, reverse=True):
            if await self._seems_empty(directory) and not await fork.listing(directory, links=True):
                fork.staged.move_directory(self.watch.add(directory), None)
                self._emptied.append(directory)

    async def _seems_empty(self, directory: str) -> bool:
        """This look is not recorded, so files that others add beside these are no conflict."""
        fork = self._fork
        if (left := self._left.get(directory)) is None:
            look = functools.partial(fork.scan, directory, lambda *_: True)
            left = self._left[directory] = list(await fork.base.look([directory], look))
        while left and fork.staged.kind(left[-1]) is Kind.MISSING:
            left.pop()
        return not (left or fork.staged.has_below(directory))


def _takes_link(patch: FilePatch) -> bool:
    """A rename, a copy, and a deletion that shows no lines do not say what they are for."""
    return patch.old_mode == LINK or not (patch.old_mode or patch.hunks or patch.binary)


def _check_nothing_left(patch: FilePatch, left: bytes) -> None:
    if left:
        first = lines.shown(lines.decode(left[:1000]).partition("\n")[0])
        raise misfit(patch.path, f"the patch deletes it, but does not show its line {first}")
