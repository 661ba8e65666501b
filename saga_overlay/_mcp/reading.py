"""The tools that show a file. Their docstrings are what the model is told of them."""

import base64
import errno
import mimetypes
import os
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Final

from mcp.types import (
    AudioContent,
    BlobResourceContents,
    CallToolResult,
    EmbeddedResource,
    ImageContent,
)
from pydantic import Field

from saga_overlay._agents import lines
from saga_overlay._agents.operations import RefusalError
from saga_overlay._agents.paths import os_error
from saga_overlay._mcp import output
from saga_overlay._mcp.calls import FAILURES
from saga_overlay._mcp.workspace import Place, Roots
from saga_overlay._runtime.interrupts import io
from saga_overlay.backend import Kind

_MEDIA_BYTES: Final = 10 << 20
_MOST_FILES: Final = 1000
#: The names that clients know, where Python has another or none.
_MEDIA: Final = {
    ".wav": "audio/wav",
    ".ogg": "audio/ogg",
    ".flac": "audio/flac",
    ".webp": "image/webp",
}

_Count = Annotated[int | None, Field(ge=0)]


class Reading:
    def __init__(self, roots: Roots) -> None:
        self._roots = roots

    async def read_text_file(
        self, path: str, head: _Count = None, tail: _Count = None, offset: _Count = None
    ) -> str:
        """Read a text file, or only its first (head) or last (tail) so many lines.

        offset skips that many lines first. A long result is cut, and says how to go on.
        """
        if tail and (head or offset):
            raise RefusalError("Cannot specify tail together with head or offset")
        place = self._roots.find(path)
        if tail:
            offset = max((await _window(place, 0, 0, output.CHARS))[0].total - tail, 0)
        return await _page(place, offset or 0, head or tail or None, output.CHARS)

    async def read_multiple_files(
        self, paths: Annotated[list[str], Field(min_length=1, max_length=_MOST_FILES)]
    ) -> str:
        """Read several text files. One that cannot be read does not fail the others."""
        parts, room = list[str](), output.CHARS
        for number, path in enumerate(paths):
            if room <= 0:
                left = f"The last {len(paths) - number} files were not read; ask for them again"
                return output.noted("\n---\n".join(parts), left)
            try:
                parts.append(f"{path}:\n{await _page(self._roots.find(path), 0, None, room)}\n")
            except FAILURES as error:
                parts.append(f"{path}: Error - {output.explain(error)}")
            room -= len(parts[-1])
        return "\n---\n".join(parts)

    async def read_media_file(self, path: str) -> CallToolResult:
        """Read an image, a sound or any other binary file of up to 10 MiB."""
        workspace, name = self._roots.find(path)

        def encode(pieces: Iterator[bytes]) -> str:
            data = bytearray()
            for piece in pieces:
                data += piece
                if len(data) > _MEDIA_BYTES:
                    raise RefusalError(f"{path!r} is larger than {output.size(_MEDIA_BYTES)}")
            return base64.b64encode(data).decode()

        data, suffix = await workspace.read(name, encode), os.path.splitext(name)[1].lower()
        kind = _MEDIA.get(suffix) or mimetypes.types_map.get(suffix, "application/octet-stream")
        block: ImageContent | AudioContent | EmbeddedResource
        if kind.startswith("image/"):
            block = ImageContent(data=data, mime_type=kind)
        elif kind.startswith("audio/"):
            block = AudioContent(data=data, mime_type=kind)
        else:
            where = workspace.show(name)
            uri = Path(where).as_uri() if workspace.local_root else where
            block = EmbeddedResource(
                resource=BlobResourceContents(uri=uri, mime_type=kind, blob=data)
            )
        as_json = block.model_dump(mode="json", by_alias=True, exclude_none=True)
        return CallToolResult(content=[block], structured_content={"content": [as_json]})

    async def get_file_info(self, path: str) -> str:
        """The size and kind of a file or directory, and on a disk its times and permissions."""
        workspace, name = self._roots.find(path)
        view = await workspace.view()
        info = await view.info(real := await view.locate(name, new=False))
        if info.kind is Kind.MISSING:
            raise os_error(errno.ENOENT, name)
        facts: dict[str, object] = {"size": info.size}
        status = None
        if (root := workspace.local_root) and workspace.draft is None:
            status = await io((root / real).lstat)
            for key, seconds in [("modified", status.st_mtime), ("accessed", status.st_atime)]:
                facts[key] = datetime.fromtimestamp(seconds).astimezone().isoformat(" ", "seconds")
        for key, kind in [("isDirectory", Kind.DIRECTORY), ("isFile", Kind.FILE)]:
            facts[key] = str(info.kind is kind).lower()
        if status is not None:
            facts["permissions"] = f"{status.st_mode & 0o777:03o}"
        return "\n".join(f"{key}: {value}" for key, value in facts.items())

    async def list_allowed_directories(self) -> str:
        """The directories that these tools can reach. A relative path starts at the first."""
        return "\n".join(["Allowed directories:", *(w.show("") for w in self._roots.workspaces)])


async def _page(place: Place, offset: int, limit: int | None, most: int) -> str:
    window, is_utf8 = await _window(place, offset, sys.maxsize if limit is None else limit, most)
    if offset and offset >= window.total:
        raise RefusalError(f"offset is {offset}, and the file has only {window.total} lines")
    if "\0" in window.text:
        raise RefusalError(f"{place.path!r} is binary, or UTF-16; use read_media_file")
    notes, end = [], offset + window.lines
    if end < window.total and window.lines != limit:
        notes.append(f"Lines {offset + 1} to {end} of {window.total}; go on with offset={end}")
    if len(window.text.rstrip("\r\n")) > most:
        notes.append(f"Line {end} is too long to show, and was cut")
    if not is_utf8:
        notes.append("It is not UTF-8. edit_file keeps the bytes that show as \ufffd")
    return output.noted(window.text.removesuffix("\n") if limit else window.text, *notes)


async def _window(place: Place, offset: int, limit: int, most: int) -> tuple[lines.Window, bool]:
    """And whether the file is UTF-8. Line endings stay, so that a file written back keeps them."""

    async def read(errors: str) -> lines.Window:
        return await place.workspace.read(
            place.path,
            lambda data: lines.window(lines.decoded(data, errors, as_is=True), offset, limit, most),
            # A first page counts too, or a long file could never be read again.
            lambda window: not offset and (window.lines != limit or window.lines == window.total),
        )

    try:
        return await read("strict"), True
    except UnicodeError:
        return await read("replace"), False
