"""Takes in the content that is given to a file call: into memory while there is room, or a slot."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable
from typing import Final, TypeAlias

from saga_overlay._api.gate import Gate
from saga_overlay._api.streams import Bytes, Writer, to_bytes
from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.content import beside, chunks, open_local
from saga_overlay._changes.staged import Part
from saga_overlay._overlay.audience import Audience, may_read, permissions_of
from saga_overlay._runtime.interrupts import io

Data: TypeAlias = Bytes | os.PathLike[str] | AsyncIterable[bytes]

#: Up to this size, a thread hop costs more than writing the file.
_SMALL: Final = 64 << 10
_SPILLED_AT_ONCE: Final = 256


class Intake:
    """The caller is inside the gate."""

    def __init__(self, changes: ChangeSet, gate: Gate) -> None:
        self._changes, self._spooler, self._gate = changes, changes.spooler, gate
        self._spilling = False

    async def take(self, path: str, data: Data) -> tuple[Part, Audience | None]:
        """The content, and who may read its original if that is a file."""
        if type(data) is bytes:  # Spares the usual case two slow checks.
            return await self.keep(path, data), None
        if isinstance(data, os.PathLike):
            return await self._copy(path, data)
        if isinstance(data, AsyncIterable):
            writer = Writer(path, self._spooler, self._gate.check)
            try:
                async with self._gate.streaming():
                    async for piece in data:
                        await writer.write(piece)
                    return await writer._finish(), None
            finally:
                await writer._discard()
        return await self.keep(path, to_bytes(data, path)), None

    async def take_large(self, path: str, content: bytes) -> Part:
        """On disk, the version that it replaces is hashed meanwhile."""
        changes = self._changes
        if changes.backend.local_root is None or path in changes.reads.entries:
            return await self.keep(path, content)
        monitor = changes.base.monitor.fork()

        def work() -> Part:
            with beside(lambda: changes.hash_early(path, monitor.tick)):
                return self._spooler.spill(path, content)

        return await io(work, on_interrupt=monitor.stop)

    async def keep(self, path: str, content: bytes) -> Part:
        if self._spooler.hold(len(content)):
            return content
        # A savepoint would keep the spilled content in memory all the same.
        if len(content) <= _SMALL and not (self._spilling or self._gate.has_savepoint):
            await self._spill()
            if self._spooler.hold(len(content)):
                return content
        return await io(lambda: self._spooler.spill(path, content))

    async def _copy(self, path: str, original: os.PathLike[str]) -> tuple[Part, Audience]:
        """The content of a local file, and who may read it."""
        monitor = self._changes.base.monitor.fork()

        def copy() -> tuple[Part, Audience]:
            with open_local(os.fspath(original), follow=True) as file:
                audience = may_read(*permissions_of(file.fileno()))
                return self._spooler.take(path, monitor.watch(chunks(file))), audience

        return await io(copy, on_interrupt=monitor.stop)

    async def _spill(self) -> None:
        """Move many files from memory to slots in one thread hop, where each would cost its own."""
        monitor = self._changes.base.monitor.fork()
        if not (held := self._changes.staged.newest_in_memory(_SPILLED_AT_ONCE)):
            return
        self._spilling = True
        try:
            blobs = await io(
                lambda: [self._spooler.spill(path, data) for path, data in monitor.watch(held)],
                on_interrupt=monitor.stop,
            )
        finally:
            self._spilling = False
        for (path, data), blob in zip(held, blobs, strict=True):
            if self._changes.staged.swap_for_blob(path, data, blob):
                self._spooler.release(len(data))
