"""Keeps an agent from overwriting or deleting what has changed since it saw it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from saga_overlay._agents.operations import Delete, Edit, Operation, RefusalError, Write
from saga_overlay._agents.view import View, digest_of
from saga_overlay._model.errors import name_paths
from saga_overlay._model.paths import is_within

#: By real path, the SHA-256 of what was read or written there. ``None`` is no file.
Seen: TypeAlias = Mapping[str, str | None]


class StaleError(RefusalError):
    def __init__(self, paths: list[str]) -> None:
        super().__init__(
            f"{name_paths([f'/{path}' for path in paths])} changed since you last saw it, and "
            "that change would be lost. Nothing was changed: read it again from its start"
        )


@dataclass(frozen=True)
class Guarded:
    result: object
    #: What the files held that it was checked against.
    relied_on: Seen
    #: What the agent has seen by it.
    seen: Seen
    #: The real paths at and below which it has changed files.
    reach: Sequence[str]


async def apply_guarded(operation: Operation, view: View, seen: Seen) -> Guarded:
    """A file that was never seen is not guarded, and nor is an edit, which keeps other lines."""
    after: dict[str, str | None] = {}
    reach = [""]
    if isinstance(operation, Write):
        real = await view.locate_each(operation.paths)
        after = {
            to: digest_of(data) for p, data in operation.files if isinstance(to := real[p], str)
        }
        reach = list(after)
    elif isinstance(operation, Delete):
        reach = [top := await view.locate(operation.path, new=False, last=False)]
        after = {path: None for path in seen if is_within(path, top)}
    elif isinstance(operation, Edit):
        path = await view.locate(operation.path, new=False)
        was_current = path in seen and await view.digest(path) == seen[path]
        result = await operation.apply(view)
        # Otherwise the file still has lines that the agent does not know of.
        return Guarded(result, {}, {path: await view.digest(path)} if was_current else {}, [path])
    now = await view.digests([path for path in after if path in seen])
    if stale := sorted(path for path in now if now[path] not in (seen[path], after[path])):
        raise StaleError(stale)
    return Guarded(await operation.apply(view), now, after, reach)
