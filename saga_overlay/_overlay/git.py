"""A directory as a git commit has it, with its blobs as git stores them. Everything here blocks."""

from __future__ import annotations

import contextlib
import os
import stat
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Final, TypeAlias, final

from saga_overlay._changes.content import CHUNK, measure
from saga_overlay._changes.spelling import Fold
from saga_overlay._model import limits
from saga_overlay._model.errors import (
    InvalidInputError,
    NotFoundError,
    SagaError,
    StorageError,
    UnsupportedError,
    redact,
)
from saga_overlay._model.links import is_link_target
from saga_overlay._model.paths import is_reserved, join
from saga_overlay.backend import LEAVES, MISSING, Entry, Kind, Tick, link_entry

#: A mode and an object id.
_Node: TypeAlias = tuple[int, str]
#: A hook sets these for its own repository, which need not be the target's.
_LOCATORS: Final = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


@contextlib.contextmanager
def open_commit(
    root: Path, ref: str, fold: Fold | None, *, bare: bool = False
) -> Iterator[GitTree]:
    if not (isinstance(ref, str) and ref and ref.isprintable() and not ref.startswith("-")):
        raise InvalidInputError(f"a git ref must name a commit, a branch or a tag, not {ref!r}")
    # The ref goes to its standard input, where it cannot be taken for an option.
    with run_git(root, "cat-file", "--batch") as git:
        yield GitTree(git, ref, fold, bare=bare)


@dataclass(frozen=True)
class Git:
    """A running command."""

    root: Path
    #: The root, or if that does not exist the nearest directory above it.
    cwd: Path
    process: subprocess.Popen[bytes]
    complaints: BinaryIO

    def output(self) -> Iterator[bytes]:
        assert self.process.stdout is not None
        while chunk := self.process.stdout.read(CHUNK):
            yield chunk
        if self.process.wait():
            raise self.failure()

    def failure(self) -> SagaError:
        self.complaints.seek(0)
        said = redact(self.complaints.read(500).decode(errors="replace").strip())
        return InvalidInputError(
            f"git cannot read {str(self.root)!r}: {said!r}; "
            "check the git ref, and that this is in the work tree of a sound repository"
        )


@contextlib.contextmanager
def run_git(root: Path, *words: str) -> Iterator[Git]:
    cwd = next(path for path in (root, *root.parents) if path.is_dir())
    environment = {name: value for name, value in os.environ.items() if name not in _LOCATORS}
    with tempfile.TemporaryFile() as complaints:
        try:
            process = subprocess.Popen(
                ["git", *words],
                cwd=cwd,
                env=environment | {"GIT_NO_LAZY_FETCH": "1", "GIT_LFS_SKIP_SMUDGE": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=complaints,
                start_new_session=True,  # Ctrl-C is for us to act on.
            )
        except FileNotFoundError:
            raise UnsupportedError("a git ref needs the git command; install it") from None
        with process:
            try:
                yield Git(root, cwd, process, complaints)
            finally:
                process.kill()
                assert process.stdin is not None
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.close()


@final
class GitTree:
    def __init__(self, git: Git, ref: str, fold: Fold | None, *, bare: bool) -> None:
        assert git.process.stdin is not None and git.process.stdout is not None
        self._requests, self._replies = git.process.stdin, git.process.stdout
        self._failure = git.failure
        self.root, self.fold, root, cwd = git.root, fold, git.root, git.cwd
        self._trees: dict[str, dict[str, _Node]] = {}
        self._cwd = cwd
        self._spelt: dict[str, str] = {}
        self._folded: dict[str, dict[str, str]] = {}
        self._blobs: dict[str, Entry] = {}
        if (commit := self._resolve(f"{ref}^{{commit}}")) is None:
            raise NotFoundError(
                f"the repository of {str(root)!r} has no commit {ref!r}; "
                "check the name, or fetch it"
            )
        self.commit = commit
        here = self._resolve(f"{commit}:" if bare else f"{commit}:./", "tree")
        self._nodes: dict[str, _Node | None] = {"": (stat.S_IFDIR, here) if here else None}
        if root != cwd:
            self.descend(root.relative_to(cwd).as_posix())

    def descend(self, directory: str) -> None:
        """Make paths relative to this one."""
        self._nodes = {"": self._node(directory)}
        self._spelt, self._folded = {}, {}

    def inspect(self, paths: Collection[str], *, digest: bool, tick: Tick) -> dict[str, Entry]:
        found = {}
        for path in paths:
            if (node := self._node(path)) is None:
                found[path] = MISSING
            elif (kind := _kind(node)) is Kind.LINK:
                target = self.target(path)
                found[path] = (
                    link_entry(target) if is_link_target(target) else Entry(kind=Kind.OTHER)
                )
            elif kind is not Kind.FILE or not digest:
                found[path] = Entry(kind=kind)
            else:
                if (blob := self._blobs.get(node[1])) is None:
                    blob = self._blobs[node[1]] = measure(self._content(node[1]))
                mode = stat.S_IMODE(node[0])
                found[path] = Entry(kind=kind, size=blob.size, sha256=blob.sha256, mode=mode)
            tick()
        return found

    def scan(self, prefix: str, skip: Callable[[str, Kind], bool]) -> dict[str, Kind]:
        found, queue = {}, [prefix]
        while queue:
            directory = queue.pop()
            for name, node in self._children(self._node(directory)).items():
                path, kind = join(directory, name), _kind(node)
                # A submodule is a directory to an exclude pattern.
                looks = kind if kind in LEAVES else Kind.DIRECTORY
                found[path] = Kind.SKIPPED if is_reserved(name) or skip(path, looks) else kind
                if found[path] is Kind.DIRECTORY:
                    queue.append(path)
        return found

    def blob(self, path: str) -> str:
        """The object id of a file."""
        node = self._node(path)
        assert node is not None
        return node[1]

    def mode(self, path: str) -> int:
        """0 if there is nothing."""
        return (self._node(path) or (0,))[0]

    def content(self, path: str) -> Iterator[bytes]:
        return self._content(self.blob(path))

    def target(self, link: str) -> str:
        """Cut off if it is too long for one."""
        head = b""
        for chunk in self.content(link):
            head = (head + chunk)[: limits.LINK_BYTES + 1]
        return head.decode(errors="surrogateescape")

    def name(self, path: str) -> str:
        """What a command calls a file of the commit."""
        return f"{self.commit}:./{(self.root / self._spelt.get(path, path)).relative_to(self._cwd)}"

    def _node(self, path: str) -> _Node | None:
        if path not in self._nodes:
            parent, _, name = path.rpartition("/")
            children, fold = self._children(self._node(parent)), self.fold
            if fold and name not in children:
                if parent not in self._folded:
                    self._folded[parent] = {fold(child): child for child in children}
                name = self._folded[parent].get(fold(name), name)
            self._spelt[path] = join(self._spelt.get(parent, parent), name)
            self._nodes[path] = children.get(name)
        return self._nodes[path]

    def _children(self, node: _Node | None) -> dict[str, _Node]:
        if node is None or _kind(node) is not Kind.DIRECTORY:
            return {}
        if (id := node[1]) not in self._trees:
            data, start, children = b"".join(self._content(id)), 0, {}
            while start < len(data):
                end = data.index(b"\0", start)
                mode, _, name = data[start:end].partition(b" ")
                start = end + 1 + len(id) // 2
                children[os.fsdecode(name)] = int(mode, 8), data[end + 1 : start].hex()
            self._trees[id] = children
        return self._trees[id]

    def _resolve(self, name: str, type: str = "commit") -> str | None:
        if (header := self._ask(name)) is None:
            return None
        measure(self._body(header[2]))
        return header[0] if header[1] == type else None

    def _content(self, id: str) -> Iterator[bytes]:
        if (header := self._ask(id)) is None:
            raise StorageError(
                f"the repository of {str(self.root)!r} lacks the object {id}; fetch it"
            )
        return self._body(header[2])

    def _ask(self, name: str) -> tuple[str, str, int] | None:
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(name.encode() + b"\n")
            self._requests.flush()
        if not (words := self._replies.readline().decode().split()):
            raise self._failure()
        if words[-1] in ("missing", "ambiguous"):
            return None
        return words[0], words[1], int(words[2])

    def _body(self, size: int) -> Iterator[bytes]:
        while size:
            if not (chunk := self._replies.read(min(size, CHUNK))):
                raise self._failure()
            size -= len(chunk)
            yield chunk
        self._replies.read(1)


def _kind(node: _Node) -> Kind:
    kinds = {stat.S_IFREG: Kind.FILE, stat.S_IFDIR: Kind.DIRECTORY, stat.S_IFLNK: Kind.LINK}
    return kinds.get(stat.S_IFMT(node[0]), Kind.OTHER)
