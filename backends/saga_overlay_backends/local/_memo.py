"""What the journal keeps of each operation besides its entries. See docs/format.md."""

from __future__ import annotations

import re

from msgspec import Struct

from saga_overlay.backend import Action, Operation


class Memo(Struct, frozen=True, gc=False):
    """It is read from a journal, so any field may be missing or damaged."""

    #: Where the operation's record begins in the journal.
    offset: int | None
    #: For a removal: the mode of the parent directory.
    parent_mode: int | None = None
    #: For an append: a digest of the base's last bytes, and a short tail itself, in base64.
    anchor: str | None = None
    tail: str | None = None

    @classmethod
    def of(cls, operation: Operation) -> Memo:
        first, *rest = operation.memo.split(":")
        offset = int(first) if first.isdecimal() and len(first) <= 18 else None
        if operation.action is Action.APPEND:
            return cls(offset, None, rest[0] if rest else None, rest[1] if len(rest) == 2 else None)
        has_mode = offset is not None and len(rest) == 1 and re.fullmatch("[0-7]{1,4}", rest[0])
        return cls(offset, int(rest[0], 8) if has_mode else None)

    def encode(self) -> str:
        mode = None if self.parent_mode is None else f"{self.parent_mode:o}"
        fields = (self.offset, mode, self.anchor, self.tail)
        return ":".join([str(field) for field in fields if field is not None])
