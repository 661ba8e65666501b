"""What the model is told: of bounded length, and in the reference server's form."""

from __future__ import annotations

import errno
import re
from collections.abc import Mapping
from typing import Final

from saga_overlay._agents.operations import BatchError
from saga_overlay._agents.seen import StaleError
from saga_overlay._agents.walk import passed_over
from saga_overlay._mcp.workspace import Workspace
from saga_overlay._model.errors import SagaError

#: About 25,000 tokens, which is where clients begin to refuse a result.
CHARS: Final = 100_000


def bounded(text: str, advice: str) -> str:
    """It is cut at the end of a line, if there is one."""
    if len(text) <= CHARS:
        return text
    kept = text[: text.rfind("\n", 0, CHARS) + 1 or CHARS]
    return noted(kept, f"{len(text) - len(kept)} more characters were left out; {advice}")


def noted(text: str, *notes: str) -> str:
    return "\n\n".join(filter(None, [text, *(note and f"[{note}]" for note in notes)]))


def fenced(diff: str) -> str:
    diff = bounded(diff, "read the files to see the rest")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", diff))])
    ending = "" if diff.endswith("\n") or not diff else "\n"
    return f"{fence}diff\n{diff}{ending}{fence}\n\n"


def problems(workspace: Workspace, found: Mapping[str, Exception]) -> str:
    reasons = passed_over({workspace.show(path): explain(why) for path, why in found.items()})
    return reasons and f"These were passed over:\n{reasons}"


def explain(error: Exception) -> str:
    """The agent tools begin a path with a slash, which here would be taken for an absolute one."""
    if isinstance(error, BatchError):
        error = next(iter(error.problems.values()))
    if isinstance(error, StaleError):
        return str(error).replace("'/", "'")
    if not isinstance(error, OSError) or isinstance(error, SagaError):
        return str(error)
    if error.errno is None:
        return f"ENOENT: No such file or directory: {str(error)!r}"
    path = str(error.filename or "").lstrip("/") or "."
    return f"{errno.errorcode.get(error.errno, 'EIO')}: {error.strerror}: {path!r}"


def size(count: int) -> str:
    for power, unit in [(40, "TB"), (30, "GB"), (20, "MB"), (10, "KB")]:
        if count >> power:
            return f"{count / (1 << power):.2f} {unit}"
    return f"{count} B"
