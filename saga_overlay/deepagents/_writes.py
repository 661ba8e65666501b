"""The calls of the protocol that change files, answering as ``FilesystemBackend`` does."""

from __future__ import annotations

import errno
import os
from dataclasses import dataclass
from typing import Final, cast

from deepagents.backends.protocol import DeleteResult, EditResult, FileUploadResponse, WriteResult
from deepagents.backends.utils import perform_string_replacement

from saga_overlay._agents.operations import (
    BatchError,
    Delete,
    Edit,
    RefusalError,
    Write,
)
from saga_overlay._agents.paths import resolve
from saga_overlay._agents.seen import StaleError
from saga_overlay._agents.text import MismatchError
from saga_overlay._agents.view import View
from saga_overlay._model.errors import InvalidInputError
from saga_overlay.deepagents._failures import FAILURES, code, for_the_model, is_missing
from saga_overlay.deepagents._handle import StoreHandle
from saga_overlay.deepagents._landing import change

_WITH_THE_REST: Final = "not uploaded, because another file of the batch was refused"
_SECTION: Final = "## Summarized at "


@dataclass(frozen=True)
class _StartArchive(Write):
    """deepagents' own summarizer makes this write when it finds no archive, or fails to read it."""

    async def apply(self, view: View) -> None:
        ((path, data),) = self.files
        if isinstance(found := await view.content(path), bytes) and not data.startswith(found):
            raise RefusalError("it would replace an archive's history; edit it, or delete it first")
        await super().apply(view)


async def write(handle: StoreHandle, given: str, content: str) -> WriteResult:
    _require(str, content=content)
    try:
        path = await _to_create(handle, given)
        kind = (
            _StartArchive if content.startswith(_SECTION) and _is_archive(handle, path) else Write
        )
        await change(handle, kind([(path, content.encode())]))
    except (*FAILURES, RefusalError) as error:
        return WriteResult(error=f"Error writing file '{given}': {for_the_model(error)}")
    return WriteResult(path=given)


async def edit(handle: StoreHandle, given: str, old: str, new: str, everywhere: bool) -> EditResult:
    _require(str, old_string=old, new_string=new)
    try:
        count = await change(handle, Edit(await handle.spell(resolve(given)), old, new, everywhere))
    except MismatchError as error:
        # The model gets the words that the stock backend has for it.
        words = perform_string_replacement(error.text, error.old, new, everywhere)
        return EditResult(error=str(words))
    except FAILURES as error:
        if is_missing(error):
            return EditResult(error=f"Error: File '{given}' not found")
        return EditResult(error=f"Error editing file '{given}': {for_the_model(error)}")
    return EditResult(path=given, occurrences=cast(int, count))


async def delete(handle: StoreHandle, given: str) -> DeleteResult:
    try:
        await change(handle, Delete(await handle.spell(resolve(given))))
    except (*FAILURES, RefusalError) as error:
        if is_missing(error):
            return DeleteResult(error=f"Error: '{given}' not found")
        return DeleteResult(error=f"Error deleting '{given}': {for_the_model(error)}")
    return DeleteResult(path=given)


async def upload(handle: StoreHandle, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
    codes: dict[int, str] = {}
    batch = []
    for index, (given, content) in enumerate(files):
        _require(bytes, bytearray, memoryview, content=content)
        try:
            batch.append((await _to_create(handle, given), bytes(content)))
        except FAILURES as error:
            codes[index] = code(error)
    if batch and not codes:
        try:
            await change(handle, Write(batch))
        except BatchError as error:
            codes = {index: code(problem) for index, problem in error.problems.items()}
        except StaleError as error:
            codes = dict.fromkeys(range(len(files)), str(error))
        except FAILURES as error:
            codes = dict.fromkeys(range(len(files)), code(error))
    return [
        FileUploadResponse(path=given, error=codes.get(index, _WITH_THE_REST) if codes else None)
        for index, (given, _) in enumerate(files)
    ]


def _is_archive(handle: StoreHandle, path: str) -> bool:
    return path.endswith(".md") and handle.is_artifact(path)


async def _to_create(handle: StoreHandle, given: str) -> str:
    try:
        return await handle.spell(resolve(given), new=True)
    except FileNotFoundError:
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), given) from None


def _require(*kinds: type, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, kinds):
            raise InvalidInputError(
                f"{name} must be {kinds[0].__name__}, not {type(value).__name__}"
            )
