"""A source that is a folder as a git commit has it. Everything here blocks."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import Final

from saga_overlay._model.errors import NotFoundError, UnsupportedError
from saga_overlay._model.paths import escaped
from saga_overlay._model.results import Phase
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._overlay.git import open_commit, run_git
from saga_overlay._overlay.spool import Spool
from saga_overlay._overlay.tree import Names
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Kind

#: From the specification of Git LFS: how a pointer begins, and a size that it stays below.
_LFS_POINTER: Final = b"version https://git-lfs.github.com/spec/v1\noid sha256:"
_LFS_POINTER_BYTES: Final = 1024


def read_commit(folder: Path, ref: str, spool: Spool, excludes: Excludes, monitor: Monitor) -> None:
    """The blobs are taken as git stores them, so every clone gives the same digest."""
    source, names, (top, inner) = str(folder), Names(str(folder), excludes), _split(folder)
    with run_git(top, "rev-parse", "--is-bare-repository") as git:
        bare = b"".join(git.output()).strip() == b"true"
    with open_commit(top, ref, None, bare=bare) as commit:
        commit.descend(inner)
        if not stat.S_ISDIR(commit.mode("")):
            raise NotFoundError(f"the commit {ref!r} has no folder {source!r}; check both")
        listing = commit.scan("", excludes.skip)
        for path, kind in monitor.each(Phase.SCANNING, listing.items(), len(listing)):
            if kind is Kind.OTHER:
                raise _elsewhere(path, source, "a submodule")
            if kind is not Kind.SKIPPED:
                names.add(path, kind, commit.target(path) if kind is Kind.LINK else "")
            if kind is Kind.FILE:
                spool.add(path, monitor.watch(commit.content(path)))
                spool.modes[path] = commit.mode(path), None
                size, _, content = spool.read(path)
                if size < _LFS_POINTER_BYTES and b"".join(content).startswith(_LFS_POINTER):
                    raise _elsewhere(path, source, "in Git LFS")
        spool.commit, spool.tree = commit.commit, names.tree()
        spool.tree.skipped.extend(sorted(escaped(p) for p in listing if listing[p] is Kind.SKIPPED))


def _split(folder: Path) -> tuple[Path, str]:
    """The top of its repository, and the rest. What the work tree has there does not count."""
    folder = Path(os.path.abspath(folder))
    for top in (folder, *folder.parents):
        if (top / ".git").exists() or ((top / "HEAD").is_file() and (top / "objects").is_dir()):
            return Path(os.path.realpath(top)), "/".join(folder.relative_to(top).parts)
    return Path(os.path.realpath(folder)), ""


def _elsewhere(path: str, source: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path!r} in {source!r} is {what}, so the commit does not hold its content; "
        "exclude it, or check the commit out and name the folder"
    )
