"""The tools for what has been changed. Their docstrings are what the model is told of them."""

from typing import Annotated

from pydantic import Field

from saga_overlay._agents.operations import RefusalError
from saga_overlay._api.draft import Draft
from saga_overlay._mcp import output
from saga_overlay._mcp.changing import Root
from saga_overlay._mcp.workspace import Roots, Workspace
from saga_overlay._model.errors import name_paths
from saga_overlay._model.results import Commit


class History:
    def __init__(self, roots: Roots) -> None:
        self._roots = roots

    async def history(self, path: str = ".", limit: Annotated[int, Field(ge=1)] = 20) -> str:
        """The changes at or below a path that can be undone, newest first, each with its id."""
        workspace, name = self._roots.find(path)
        commits = await workspace.store.history(f"./{name}", limit=limit)
        return output.bounded("\n".join(map(_line, commits)) or "No changes", "lower the limit")

    async def diff(self, id: str | None = None, root: Root = ".") -> str:
        """What a change in the history did. Without id: your latest change, or the whole draft."""
        workspace = self._roots.whole(root)
        if id is None and isinstance(draft := await workspace.target(), Draft):
            return output.fenced(await draft.diff())
        return output.fenced(await workspace.store.diff(id or _latest(workspace)))

    async def undo(self, id: str | None = None, root: Root = ".") -> str:
        """Take back a change in the history, unless its files have changed since.

        Without id it is your latest change that is not undone yet. An undo can be undone by its id.
        """
        workspace = self._roots.whole(root)
        commit = await workspace.store.undo(id or _latest(workspace))
        workspace.committed(commit)
        return f"Successfully undid {commit.undoes}\n{_line(commit)}"


def _latest(workspace: Workspace) -> str:
    if not workspace.commits:
        raise RefusalError(f"you have no change in {workspace.show('')}; give an id from history")
    return workspace.commits[-1]


def _line(commit: Commit) -> str:
    paths = name_paths([change.path for change in commit.changes])
    undone = f" (undone by {commit.undone_by})" if commit.undone_by else ""
    return f"{commit.id} {commit.time:%Y-%m-%d %H:%M:%S%z} {commit.label or ''!r}: {paths}{undone}"
