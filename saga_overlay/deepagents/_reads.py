"""The calls of the protocol that only look, answering as ``FilesystemBackend`` does."""

from __future__ import annotations

import base64
import errno
import time
from collections.abc import Iterator, Mapping
from typing import Final

from deepagents.backends import utils
from deepagents.backends.protocol import (
    FileData,
    FileDownloadResponse,
    FileInfo,
    GlobResult,
    LsResult,
    ReadResult,
)

from saga_overlay._agents import lines, listings
from saga_overlay._agents.paths import SPECIAL, not_regular, os_error, resolve
from saga_overlay._agents.view import Budget, Info
from saga_overlay._agents.walk import Pattern
from saga_overlay.backend import Kind
from saga_overlay.deepagents._failures import FAILURES, code, for_the_model, is_missing
from saga_overlay.deepagents._handle import StoreHandle

#: Less than the time after which the glob tool stops waiting.
_GLOB_SECONDS: Final = 5.0


async def ls(handle: StoreHandle, given: str) -> LsResult:
    try:
        path, view = await handle.spell(resolve(given)), await handle.view()
        return LsResult(entries=_entries(await listings.ls(view, path)))
    except NotADirectoryError:
        return LsResult(error=f"Path '{given}': not_a_directory")
    except FAILURES as error:
        if is_missing(error):
            return LsResult(error=f"Path '{given}': path_not_found")
        return LsResult(error=f"Cannot list '{given}': {for_the_model(error)}")


async def glob(handle: StoreHandle, pattern: str, given: str | None) -> GlobResult:
    try:
        matches = utils.compile_grep_include_glob(pattern)
    except utils.InvalidGlobPatternError as error:
        return GlobResult(error=str(error))
    budget = Budget(time.monotonic() + _GLOB_SECONDS)
    try:
        path, view = await handle.spell(resolve(given or "/")), await handle.view()
        files, problems = await listings.glob(view, path, Pattern(pattern, matches), budget)
        for why in problems.values():
            for_the_model(why)  # It raises what is for the application.
        return GlobResult(
            matches=_entries(files),
            truncated=budget.spent or bool(problems),
            truncation_reason="unreadable" if problems else "budget" if budget.spent else None,
        )
    except FAILURES as error:
        if is_missing(error):
            return GlobResult(matches=[])
        problem = f"Error globbing path '{given or '<default>'}': {for_the_model(error)}"
        return GlobResult(error=problem, matches=[])


async def read(handle: StoreHandle, given: str, offset: int, limit: int) -> ReadResult:
    try:
        name, view = await handle.spell(resolve(given)), await handle.view(strict=True)
        path = await view.locate(name, new=False)
        medium, most = utils._get_backend_read_file_type(given), utils.MAX_VIDEO_INPUT_BYTES
        if medium == "video" and (await view.info(path)).size > most:
            return ReadResult(error=f"Video file exceeds maximum input size of {most} bytes")
        offset, limit = utils.normalize_read_bounds(offset, limit)

        def take(data: Iterator[bytes]) -> ReadResult:
            if medium == "text":
                return _page(lines.window(lines.decoded(data), offset, limit), offset, limit)
            encoded = base64.standard_b64encode(b"".join(data)).decode()
            return ReadResult(file_data=FileData(content=encoded, encoding="base64"))

        found, digest = await view.stream(path, take)
        handle.note_read(name, path, digest, continues=offset > 0 and digest is not None)
        if isinstance(found, Kind):
            raise not_regular(path) if found in SPECIAL else FileNotFoundError(path)
        if isinstance(found, UnicodeError):
            raise found
        return found
    except FAILURES as error:
        if is_missing(error):
            return ReadResult(error=f"File '{given}' not found")
        return ReadResult(error=f"Error reading file '{given}': {for_the_model(error)}")


def _page(window: lines.Window, offset: int, limit: int) -> ReadResult:
    if window.is_blank:
        return ReadResult(file_data=FileData(content=utils.EMPTY_CONTENT_WARNING, encoding="utf-8"))
    data, end = FileData(content=window.text, encoding="utf-8"), offset + window.lines
    if not limit:
        return ReadResult(file_data=data, no_lines_requested=True)
    if offset >= window.total:
        return ReadResult(error=f"Line offset {offset} exceeds file length ({window.total} lines)")
    return ReadResult(
        file_data=data,
        total_lines=window.total,
        start_line=offset + 1,
        end_line=end,
        next_offset=end if end < window.total else None,
    )


async def download(handle: StoreHandle, givens: list[str]) -> list[FileDownloadResponse]:
    view = await handle.view(strict=True)
    outcomes: dict[str, bytes | Exception] = {}
    paths: dict[str, str] = {}
    for given in givens:
        try:
            paths[given] = await handle.spell(resolve(given))
        except FAILURES as error:
            outcomes[given] = error

    async def fetch(name: str) -> bytes | OSError:
        path = await view.locate(name, new=False)
        if not isinstance(found := await handle.read(view, name, path), Kind):
            return found
        if found is not Kind.MISSING:
            return os_error(errno.EISDIR, path) if found is Kind.DIRECTORY else not_regular(path)
        return os_error(errno.ENOTDIR if await view.obstacle(path) else errno.ENOENT, path)

    outcomes.update(zip(paths, await view.each(fetch, list(paths.values())), strict=True))
    return [
        FileDownloadResponse(path=given, content=outcome)
        if isinstance(outcome := outcomes[given], bytes)
        else FileDownloadResponse(path=given, error=code(outcome))
        for given in givens
    ]


def _entries(found: Mapping[str, Info]) -> list[FileInfo]:
    entries = []
    for path, info in found.items():
        is_dir = info.kind is Kind.DIRECTORY
        entry = FileInfo(path=f"/{path}{'/' * is_dir}", is_dir=is_dir, size=info.size)
        if info.modified:
            entry["modified_at"] = info.modified
        entries.append(entry)
    return sorted(entries, key=lambda entry: entry["path"])
