"""Keeps what deepagents takes out of a conversation from showing in ``git status``."""

from __future__ import annotations

from dataclasses import replace
from typing import Final

from saga_overlay._api.transaction import Transaction
from saga_overlay._model.paths import join
from saga_overlay._runtime.interrupts import io
from saga_overlay.deepagents._handle import ARTIFACTS, StoreHandle

_HEADING: Final = "# Made by saga-overlay, for what deepagents keeps here.\n"
#: The user may have files of their own in a directory of that name.
_BLOBS: Final = f"/.gitignore\n/{'[0-9a-f]' * 64}\n"


def is_hidden(handle: StoreHandle, path: str) -> bool:
    return (found := handle.artifacts_at(path)) is None or found[0] in handle.hidden_from_git


async def hide(handle: StoreHandle, path: str) -> None:
    """Before an artifact is written in a work tree. A user's own rules there are left alone."""
    if is_hidden(handle, path) or (found := handle.artifacts_at(path)) is None:
        return
    (directory, names), store = found, await handle.store()
    root, rules = store._backend.local_root, join(directory, ".gitignore")

    async def work(tx: Transaction) -> None:
        if not await tx.exists(rules):
            await tx.write(rules, _HEADING + (_BLOBS if names == ARTIFACTS["blobs"] else "*\n"))

    if root is not None and directory:
        above = (root / directory).parents
        if await io(lambda: any((parent / ".git").exists() for parent in above)):
            await handle.run(store, work, replace(handle.terms(), undoable=False))
    handle.hidden_from_git.add(directory)
