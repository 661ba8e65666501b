"""One session's hold on the disk: its directories, its slots, and what is still to flush."""

import contextlib
import os
from collections.abc import Iterator

from msgspec import Struct, field

from saga_overlay.backend import Entry, Operation
from saga_overlay_backends.local import _system as system
from saga_overlay_backends.local._renames import Renames
from saga_overlay_backends.local._space import Space
from saga_overlay_backends.local._system import Place
from saga_overlay_backends.local._tree import PinnedTree
from saga_overlay_backends.local._volume import Volume


class Disk(Struct, eq=False):
    tree: PinnedTree
    #: That of the root.
    mount: object
    volume: Volume
    space: Space
    renames: Renames
    durable: bool
    #: It has adopted the transaction in order to end it, and cannot know what was tried.
    recovering: bool
    #: For an owner: the slots of the operations that it has begun to publish.
    tried: set[int] = field(default_factory=set)
    #: The journal was copied here, so inode numbers mean nothing and modes little.
    copied: bool = False
    dirty_directories: set[str] = field(default_factory=set)
    dirty_files: set[str] = field(default_factory=set)
    #: Notes of offsets, and removed directories: unflushed, one can come back with its files in it.
    dirty_slots: list[Place] = field(default_factory=list)
    #: The paths whose names have been removed since the last flush.
    vacated: set[str] = field(default_factory=set)
    #: The directories that have come from their slots since then.
    arrived: set[str] = field(default_factory=set)
    #: By slot: the change time that its spare's link gave the old file.
    linked: dict[int, int] = field(default_factory=dict)
    #: By slot: the signature of the published file, if any write is sure to change that.
    signatures: dict[int, str] = field(default_factory=dict)
    #: By slot: where the tail of an append begins.
    offsets: dict[int, int] = field(default_factory=dict)
    #: The slots in which someone else's version was found, right after the swap.
    swapped_out: set[int] = field(default_factory=set)
    #: By inode: each file that it has moved, as it was then.
    moved: dict[str, Entry] = field(default_factory=dict)
    #: Each path that an operation has taken a file from, with the file's inode.
    displaced: set[tuple[str, str]] = field(default_factory=set)

    @property
    def tears(self) -> bool:
        """Whether torn renames are to be provided for."""
        return self.durable and self.volume.tears

    def never_tried(self, operation: Operation) -> bool:
        return not self.recovering and operation.slot not in self.tried

    def touch(self, path: str) -> None:
        """A name has changed, or is about to."""
        self.dirty_directories.add(path.rpartition("/")[0])

    def before_naming(self, path: str) -> None:
        """Where renames tear, flush what a name depends on before it is made.

        One that is removed and made again could reach the disk twice, or as the wrong one. One in
        a directory that is still in its slot there would pass for someone else's.
        """
        if (path in self.vacated or path.rpartition("/")[0] in self.arrived) and self.tears:
            self.flush()

    def flush(self) -> None:
        """One barrier for every file and directory that has changed."""
        paths = sorted(
            [(path, True) for path in self.dirty_directories]
            + [(path, False) for path in self.dirty_files]
        )
        slots, self.dirty_slots = self.dirty_slots, []
        if self.durable and paths:
            # A rollback may have moved a directory back.
            rest: list[int | Place] = [slot for slot in slots if slot.stat() is not None]
            rest += self.space.directories() if self.dirty_directories or slots else []
            step = 2 * system.THREADS
            while len(paths) > step:
                with self._opened(paths[-step:]) as descriptors:
                    system.send_all(descriptors)
                rest = rest or [self.space.state]
                del paths[-step:]
            with self._opened(paths) as descriptors:
                system.flush_all([*descriptors, *rest])
        self.dirty_directories.clear()
        self.dirty_files.clear()
        self.vacated.clear()
        self.arrived.clear()

    @contextlib.contextmanager
    def _opened(self, paths: list[tuple[str, bool]]) -> Iterator[list[int]]:
        descriptors: list[int] = []
        try:
            for path, is_directory in paths:
                # What is gone has nothing left to flush, and its parent is in the set too.
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    descriptors.append(
                        os.dup(self.tree.directory(path))
                        if is_directory
                        else self.tree.place(path).open()
                    )
            yield descriptors
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
