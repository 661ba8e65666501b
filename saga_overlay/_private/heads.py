"""A draft exists while its head does. Every worker reads the head, and every commit changes it."""

from __future__ import annotations

import dataclasses
import re
import secrets

from saga_overlay._changes.change_set import ChangeSet
from saga_overlay._changes.staged import StagedFile
from saga_overlay._history.captures import Capture, Captured
from saga_overlay._history.snapshot import committed
from saga_overlay._model.errors import StorageError
from saga_overlay._model.paths import ENTRY_SUFFIX
from saga_overlay._private import entries
from saga_overlay._private.folder import DATA, HEADS, ID, Folder
from saga_overlay._protocol.records import FORMAT
from saga_overlay._recovery import journals
from saga_overlay._runtime.interrupts import io, look
from saga_overlay._runtime.monitor import logger
from saga_overlay.backend import Backend, Kind, one_level

_HEAD = re.compile(f"{HEADS}/{ID.replace(')-(', ')/(')}{re.escape(ENTRY_SUFFIX)}")


class Head(entries.Header, frozen=True, kw_only=True):
    name: str
    #: Another whenever a part of the draft is committed or discarded.
    stamp: str


def new_head(name: str) -> StagedFile:
    head = Head(format=FORMAT, name=name, stamp=secrets.token_hex(12))
    return StagedFile(chain=(entries.encode(head), None), force=True)


async def committed_entries(backend: Backend, directory: str, timeout: float) -> Capture:
    """Those below a private directory, in one committed state. It only reads."""
    await committed(backend, directory, copies := Capture(backend, directory, Captured()), timeout)
    return copies


async def committed_heads(backend: Backend, directory: str, timeout: float) -> dict[Folder, bytes]:
    copies = await committed_entries(backend, directory, timeout)
    return {
        folder: b"".join(copies.committed(path))
        for path in copies.paths()
        if (folder := _folder_at(backend, path))
    }


async def find(backend: Backend, name: str, timeout: float) -> Folder | None:
    """It does not read the head, so a damaged draft can be opened, and dropped."""
    found = await committed_heads(backend, f"{HEADS}/{entries.digest_of(name)}", timeout)
    return next((dataclasses.replace(folder, name=name) for folder in found), None)


async def find_all(backend: Backend, timeout: float) -> list[Folder]:
    """Oldest first."""
    found = []
    for folder, data in (await committed_heads(backend, HEADS, timeout)).items():
        try:
            found.append(named(folder, data))
        except StorageError:
            logger.warning("a draft is left out, since %r is damaged", folder.head)
    return sorted(found, key=lambda folder: folder.token)


async def head_of(backend: Backend, folder: Folder, timeout: float) -> bytes:
    """The committed one. Raises if the draft has ended."""
    if (data := (await committed_heads(backend, folder.heads, timeout)).get(folder)) is None:
        raise folder.gone()
    return data


async def require(backend: Backend, folder: Folder, timeout: float) -> Folder:
    """The folder with its name, if the draft lasts. It costs one look if it does."""
    data = await look(lambda: _read(backend, folder), at=backend.location)
    return named(folder, await head_of(backend, folder, timeout) if data is None else data)


def check(backend: Backend, folder: Folder) -> None:
    """Under a claim on the head. Blocks."""
    if (data := _read(backend, folder)) is None:
        raise folder.gone()
    named(folder, data)


def named(folder: Folder, data: bytes) -> Folder:
    name = entries.decode(data, Head, folder.damaged)[0].name
    if entries.digest_of(name) != folder.digest:
        raise folder.damaged("its head is that of another draft")
    return dataclasses.replace(folder, name=name)


async def create(private: ChangeSet, backend: Backend, name: str, token: str) -> Folder:
    """Stage a new draft, unless there is one of this name by now."""
    folder = Folder(entries.digest_of(name), token, name, backend.fold)
    for path in await private.listing(folder.heads):
        if found := _folder_at(backend, path):
            return dataclasses.replace(found, name=name)
    private.staged.put(folder.head, new_head(name))
    return folder


def stage_end(private: ChangeSet, folder: Folder) -> None:
    """All but the head is erased afterwards, so ending a draft costs no journal per file."""
    private.staged.put(folder.head, None)
    private.staged.move_directory(folder.heads, None)
    private.staged.obsolete.append(folder.root)


async def stage_drop(private: ChangeSet, folder: Folder) -> None:
    """It reads no entry, so it also ends a draft that is damaged."""
    if await private.kind(folder.head) is not Kind.FILE:
        raise folder.gone()
    stage_end(private, folder)


async def sweep(backend: Backend, older_than: float, timeout: float) -> list[str]:
    """Erase what ended drafts have left, if they were made long enough ago. Returns their tokens.

    It needs an age, as this may be the only copy of a draft whose head someone has deleted.
    """

    def is_due(token: str) -> bool:
        return not older_than or (journals.now() - int(token[:14], 16)) / 1e6 >= older_than

    def headless() -> list[Folder]:
        found = (re.fullmatch(f"{DATA}/{ID}", path) for path in backend.scan(DATA, one_level))
        folders = [Folder(match[1], match[2]) for match in found if match and is_due(match[2])]
        heads = backend.inspect([folder.head for folder in folders], digest=False)
        return [folder for folder in folders if heads[folder.head].kind is Kind.MISSING]

    # A draft has data only after its head was committed, and no token is used twice. So if no head
    # is committed after this listing, none ever will be.
    if not (folders := await look(headless, at=backend.location)):
        return []
    live = await committed_heads(backend, HEADS, timeout)
    ended = [folder for folder in folders if folder not in live]
    await io(lambda: backend.retention.erase([f.root for f in ended]), at=backend.location)
    return [folder.token for folder in ended]


def _read(backend: Backend, folder: Folder) -> bytes | None:
    found: dict[str, bytes] = {}
    entries.fetch(backend, [folder.head], found.__setitem__)
    return found.get(folder.head)


def _folder_at(backend: Backend, path: str) -> Folder | None:
    match = _HEAD.fullmatch(path)
    return match and Folder(match[1], match[2], fold=backend.fold)
