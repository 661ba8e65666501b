"""The tools that change files. Their docstrings are what the model is told of them."""

import os
import re
import subprocess
from typing import Annotated

from pydantic import BaseModel, Field

from saga_overlay._agents.commands import INHERITED
from saga_overlay._agents.listings import locate_directory
from saga_overlay._agents.operations import Delete, RefusalError, Write
from saga_overlay._agents.seen import StaleError
from saga_overlay._agents.view import View
from saga_overlay._api.transaction import Transaction
from saga_overlay._commands.process import Options, Process
from saga_overlay._mcp import output
from saga_overlay._mcp.workspace import Roots
from saga_overlay._model import limits
from saga_overlay._model.errors import name_paths
from saga_overlay._model.paths import is_within
from saga_overlay._patches.parsing import parse
from saga_overlay._runtime.interrupts import io
from saga_overlay.backend import Kind

Root = Annotated[str, Field(description="Which allowed directory, if there are several.")]


class Replacement(BaseModel):
    oldText: str = Field(description="It must be there exactly, and once. Line endings aside.")
    newText: str
    replaceAll: bool = Field(default=False, description="Replace it wherever it is.")


class Changing:
    """Each call is one transaction. In its paths a leading ``./`` keeps a ``~`` a plain name."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots

    async def write_file(self, path: str, content: str) -> str:
        """Create a file and its directories, or replace a file's whole content.

        It is refused if the file has changed since you last read it: read it again.
        """
        workspace, name = self._roots.find(path)
        await workspace.apply(f"write_file {name}", Write([(name, content.encode())]))
        return f"Successfully wrote to {path}"

    async def edit_file(self, path: str, edits: list[Replacement], dryRun: bool = False) -> str:
        """Replace pieces of text in a file, one after the other: all of them, or none.

        Returns the diff. With dryRun nothing is changed. The file keeps its own line endings.
        """
        workspace, name = self._roots.find(path)

        async def work(tx: Transaction) -> None:
            for edit in edits:
                await tx.edit(f"./{name}", edit.oldText, edit.newText, replace_all=edit.replaceAll)

        return output.fenced(await workspace.edit(f"edit_file {name}", work, is_dry_run=dryRun))

    async def apply_patch(self, patch: str, dryRun: bool = False, root: Root = ".") -> str:
        """Change, add, move and delete several files at once: all of them, or none.

        patch is a unified or git diff, or in the *** Begin Patch format, with paths relative to
        the allowed directory. Returns the diff. With dryRun nothing is changed.
        """
        workspace = self._roots.whole(root)
        seen = dict(workspace.seen)
        # The other tools show absolute paths, and so models write those.
        roots = "|".join(re.escape(name.rstrip("/")) for name in workspace.names)
        text = re.sub(rf"(?m)^(\*\*\* (?:\w+ File|Move to): *)(?:{roots})/", r"\1./", patch)
        # A patch need not say what a file holds in order to delete it, and may then make it anew.
        files = await io(lambda: parse(text))
        gone = [f.old for f in files if f.old and f.new != f.old and not f.is_copy]

        async def work(tx: Transaction) -> None:
            view = View(tx._changes)
            real = {await view.locate(path, new=False, last=False) for path in gone}
            now = await view.digests(real & seen.keys())
            if stale := sorted(path for path in now if now[path] != seen[path]):
                raise StaleError(stale)
            await tx.apply_patch(text)

        return output.fenced(await workspace.edit("apply_patch", work, is_dry_run=dryRun))

    async def create_directory(self, path: str) -> str:
        """Make a directory and its parents, unless it is there. A bucket needs none."""
        workspace, name = self._roots.find(path)
        await workspace.change(f"create_directory {name}", lambda tx: tx.mkdir(f"./{name}"))
        return f"Successfully created directory {path}"

    async def move_file(self, source: str, destination: str) -> str:
        """Move or rename a file or a directory. The destination must not exist."""
        (workspace, old), (other, new) = map(self._roots.find, (source, destination))
        if other is not workspace:
            raise RefusalError("cannot move from one allowed directory to another")

        async def work(tx: Transaction) -> dict[str, str | None]:
            view = View(tx._changes)
            start, end = [await view.locate(p, new=False, last=False) for p in (old, new)]
            if (await view.info(end)).kind is not Kind.MISSING:
                raise RefusalError(f"Destination already exists: {destination}")
            await tx.move(f"./{old}", f"./{new}")
            # What the client has seen of a file goes with it.
            moved = {p: digest for p, digest in workspace.seen.items() if is_within(p, start)}
            return dict.fromkeys(moved) | {end + p[len(start) :]: d for p, d in moved.items()}

        await workspace.change(f"move_file {old} {new}", work, then=workspace.seen.update)
        return f"Successfully moved {source} to {destination}"

    async def delete_file(self, path: str, recursive: bool = False) -> str:
        """Delete a file, or with recursive a directory and all that is in it.

        It is refused if a file has changed since you last read it.
        """
        workspace, name = self._roots.find(path)
        if not name:
            raise RefusalError("an allowed directory itself cannot be deleted")

        async def check(view: View) -> None:
            info = await view.info(await view.locate(name, new=False, last=False))
            if info.kind is Kind.DIRECTORY and not recursive:
                raise RefusalError(f"{path!r} is a directory; set recursive to delete it")

        await workspace.apply(f"delete_file {name}", Delete(name), check)
        return f"Successfully deleted {path}"

    async def run_command(
        self,
        command: str,
        cwd: str = ".",
        timeout: Annotated[float, Field(gt=0, le=3600, description="In seconds.")] = 120,
    ) -> str:
        """Run a shell command, and return its output.

        What it changes in the allowed directory is kept if it exits with 0, and dropped if not.
        """
        workspace, name = self._roots.find(cwd)
        name = await locate_directory(await workspace.view(), name)
        options = Options(
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            most=output.CHARS + 1,
            timeout=timeout,
        )
        env = {key: os.environ[key] for key in INHERITED if key in os.environ}
        process, target = Process(command, env, options), await workspace.target()
        label = f"run_command {command}"[: limits.LABEL_CHARS]
        # Unlike the other tools it is not run again after a conflict.
        async with target.transaction(label=label, undoable=workspace.draft is None) as tx:
            done = await tx._run_process(process, f"./{name}", (), "auto", check=False)
            text = output.noted(
                done.stdout[: output.CHARS].decode(errors="replace"),
                "The rest of the output was left out" * (len(done.stdout) > output.CHARS),
            )
            if done.returncode:
                end = f"exited with {done.returncode}"
                end = f"timed out after {timeout:g} s" if process.has_timed_out else end
                raise RefusalError(output.noted(text, f"It {end}. No file change was kept"))
        workspace.committed(tx.result)
        changed = [change.path for change in tx.result.changes] if tx.result else []
        return output.noted(text, f"It changed {name_paths(changed) if changed else 'no file'}")
