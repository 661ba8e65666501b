"""The sections of an archive, in deepagents' own format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from deepagents.backends.protocol import (
    FILE_NOT_FOUND,
    BackendProtocol,
    FileDownloadResponse,
    WriteResult,
)
from deepagents.middleware.summarization import SummarizationMiddleware
from langchain_core.messages import AnyMessage

from saga_overlay._model.errors import UnsupportedError

ANOTHER_WAY: Final = "this version of deepagents archives in another way; install a supported one"


def format_section(messages: Sequence[AnyMessage]) -> str:
    """What deepagents would append to an archive for these messages, for ``offload``."""
    # It needs no model for this, which its constructor would ask for.
    stock = SummarizationMiddleware.__new__(SummarizationMiddleware)
    stock._history_path_prefix = ""
    return section_by(stock, messages)


def section_by(stock: SummarizationMiddleware, messages: Sequence[AnyMessage]) -> str:
    SummarizationMiddleware._offload_to_backend(stock, blank := _Blank(), list(messages), "")
    if blank.section is None:
        raise UnsupportedError(ANOTHER_WAY)
    # One lone surrogate in a message must not keep the rest out of the archive.
    return blank.section.encode(errors="backslashreplace").decode()


class _Blank(BackendProtocol):
    """To an empty archive deepagents writes just the new section."""

    section: str | None = None

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [FileDownloadResponse(path=path, error=FILE_NOT_FOUND) for path in paths]

    def write(self, file_path: str, content: str) -> WriteResult:
        self.section = content
        return WriteResult(path=file_path)
