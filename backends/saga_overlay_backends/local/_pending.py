"""Looks at transactions without adopting them: their claims, journals and backups."""

from __future__ import annotations

import contextlib
import errno
import os
from typing import BinaryIO, Final

from saga_overlay.backend import Claimant, Journal, JournalError, Operation
from saga_overlay_backends.local import _entries as entries
from saga_overlay_backends.local import _journal as journal_format
from saga_overlay_backends.local._journal import Contents
from saga_overlay_backends.local._retention import open_archived
from saga_overlay_backends.local._space import Seal, held, slot_name, subdirectory, transactions
from saga_overlay_backends.local._system import Place

#: On NFS, a file that another client deletes while it is open here is stale.
_GONE: Final = (errno.ENOENT, errno.ESTALE)


def claimant(state: int, id: str, endings: list[str]) -> Claimant | None:
    live, contents = False, Contents()
    try:
        with journal_format.reading(Place(state, f"{id}.journal")) as descriptor:
            live = journal_format.is_locked(descriptor)
            # A live owner may be half way through a claim. It looks at ours once it has finished.
            contents = journal_format.parse(journal_format.read(descriptor))
            if not live and os.fstat(descriptor).st_nlink == 0:
                return None
    except OSError as error:
        if error.errno not in _GONE:
            raise
        if all(Place(state, f"{id}.{ending}").stat() is None for ending in endings):
            return None
    except JournalError:
        return Claimant(id=id, live=live, claims=None)
    lost = not live and contents.length < Seal.among(endings).claims
    return Claimant(id=id, live=live, claims=None if lost else contents.claims)


def journal(state: int, id: str) -> Journal:
    sealed = Seal.among(transactions(os.listdir(state)).get(id, ())).length
    data, origin = b"", b""
    try:
        with journal_format.reading(Place(state, f"{id}.journal")) as descriptor:
            data = journal_format.read(descriptor)
            origin = journal_format.origin_of(os.fstat(state), os.fstat(descriptor))
    except OSError as error:
        if error.errno not in _GONE:
            raise
    contents = journal_format.parse(data)
    journal_format.check_whole(contents, len(data), sealed)
    return Journal(
        records=contents.records,
        verdicts=[verdict for verdict, _ in contents.verdicts],
        copied=bool(contents.records) and contents.origin != origin,
    )


def open_backup(state: int, id: str, operation: Operation) -> BinaryIO | None:
    """A slot holds the new file before the swap, so the digest picks among the places."""

    def find(where: str) -> int:
        if where == "history":
            return open_archived(state, id, operation.slot)
        folder, name = slot_name(id, operation.slot)
        with subdirectory(state, folder or ".", create=False) as directory:
            slot = Place(directory, name)
            if (place := held(slot) if where == "link" else slot).read_link() is not None:
                raise FileNotFoundError
            return place.open()

    for where in ("link", "slot", "history"):
        with (
            contextlib.suppress(FileNotFoundError, PermissionError),
            contextlib.ExitStack() as stack,
        ):
            stack.callback(os.close, descriptor := find(where))
            # The history's copy of a moved file has another inode, and perhaps no digest.
            is_copy = where == "history" and operation.before.moved is not None
            if is_copy or entries.is_content(descriptor, operation.before):
                stack.pop_all()
                return open(descriptor, "rb")
    return None
