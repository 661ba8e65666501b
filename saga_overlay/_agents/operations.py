"""What an agent does to files, in a form that can be done again on their latest state."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from saga_overlay._agents import text
from saga_overlay._agents.paths import SPECIAL, not_regular, os_error
from saga_overlay._agents.view import View
from saga_overlay._model.paths import is_within
from saga_overlay.backend import LEAVES, Kind


class Operation(Protocol):
    @property
    def paths(self) -> Sequence[str]: ...

    async def apply(self, view: View) -> object:
        """Make its changes in the view. The result is all that the caller relies on.

        It is refused by an ``OSError``, a ``UnicodeError`` or a :class:`RefusalError`, and an edit
        also by a ``MismatchError``.
        """


class RefusalError(Exception):
    """Its text is for the model."""


class BatchError(RefusalError):
    def __init__(self, problems: dict[int, OSError]) -> None:
        super().__init__(str(next(iter(problems.values()))))
        #: By position in the batch.
        self.problems = problems


@dataclass(frozen=True)
class Read:
    """Changes nothing. It is recorded because what came after it may depend on it."""

    path: str

    @property
    def paths(self) -> Sequence[str]:
        return [self.path]

    async def apply(self, view: View) -> str | None:
        return await view.digest(await view.locate(self.path, new=False))


@dataclass(frozen=True)
class Write:
    files: Sequence[tuple[str, bytes]]

    @property
    def paths(self) -> Sequence[str]:
        return [path for path, _ in self.files]

    async def apply(self, view: View) -> None:
        problems: dict[int, OSError] = {}
        real, files = await view.locate_each(self.paths), []
        for index, (path, data) in enumerate(self.files):
            if isinstance(found := real[path], str):
                files.append((found, data))
            else:
                files.append(("", data))
                problems[index] = os_error(errno.ELOOP, path, str(found))
        await view.infos(path for path, _ in files)
        for index, (path, data) in enumerate(files):
            if problem := problems.get(index) or await _in_the_way(view, path):
                problems[index] = problem
            else:
                view.write(path, data)
        if problems:
            raise BatchError(problems)


@dataclass(frozen=True)
class Edit:
    path: str
    old: str
    new: str
    everywhere: bool

    @property
    def paths(self) -> Sequence[str]:
        return [self.path]

    async def apply(self, view: View) -> int:
        found = await view.content(path := await view.locate(self.path, new=False))
        if isinstance(found, Kind):
            raise not_regular(path) if found in SPECIAL else FileNotFoundError(path)
        edited, count = text.replace(found.decode(), self.old, self.new, self.everywhere)
        if problem := await _in_the_way(view, path):
            raise problem
        view.write(path, edited.encode())
        return count


@dataclass(frozen=True)
class Delete:
    path: str

    @property
    def paths(self) -> Sequence[str]:
        return [self.path]

    async def apply(self, view: View) -> dict[str, str | None]:
        """The digest of each file. One that is added or changed later is not deleted unseen."""
        top = await view.locate(self.path, new=False, last=False)
        kind = (await view.info(top)).kind
        if kind is Kind.MISSING:
            raise FileNotFoundError(top)
        found: dict[str, Kind] = {top: kind}
        if kind is Kind.DIRECTORY:
            found = await view.listing(top, deep=True)
        for path, kind in found.items():
            if kind is Kind.OTHER:
                raise not_regular(path)
            if kind is Kind.SKIPPED:
                raise os_error(errno.EACCES, path.rpartition("/")[0])
        digests = await view.digests([path for path, kind in found.items() if kind in LEAVES])
        for path in [top] if top else [path for path in found if "/" not in path]:
            await view.remove(path, found.get(path, Kind.DIRECTORY))
        return digests


@dataclass(frozen=True)
class Except:
    """An operation of which a person has discarded a part."""

    operation: Operation
    discarded: Sequence[str]

    @property
    def paths(self) -> Sequence[str]:
        return self.operation.paths

    async def apply(self, view: View) -> object:
        result = await view.apply_except(lambda: self.operation.apply(view), self.discarded)
        return self.of(result)

    def of(self, result: object) -> object:
        """The part of the operation's result that is still relied on."""
        if not isinstance(result, dict):
            return result
        return {path: digest for path, digest in result.items() if not self.covers(path)}

    def covers(self, path: str) -> bool:
        return any(is_within(path, top) for top in self.discarded)


async def _in_the_way(view: View, path: str) -> OSError | None:
    info = await view.info(path)
    if info.kind is Kind.FILE:
        # A swap needs no permission on the file itself, but a user may have protected it so.
        return None if info.writable else os_error(errno.EACCES, path)
    if info.kind is not Kind.MISSING:
        return os_error(errno.EISDIR, path) if info.kind is Kind.DIRECTORY else not_regular(path)
    if (obstacle := await view.obstacle(path)) is None:
        return None
    if obstacle[1] is not Kind.FILE:
        return not_regular(obstacle[0])
    parent = path.rpartition("/")[0]
    return os_error(errno.EEXIST if obstacle[0] == parent else errno.ENOTDIR, parent)
