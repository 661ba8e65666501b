"""For deepagents: archives that lose nothing, and tool calls and turns that are all or nothing."""

try:
    import deepagents as _deepagents  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "deepagents":
        raise
    raise ModuleNotFoundError(
        "saga_overlay.deepagents needs deepagents; "
        "install it with: pip install 'saga-overlay[deepagents]'",
        name="deepagents",
    ) from None

from saga_overlay.deepagents._backend import SagaBackend
from saga_overlay.deepagents._offload import offload
from saga_overlay.deepagents._sections import format_section
from saga_overlay.deepagents._summarization import SummarizationMiddleware
from saga_overlay.deepagents._tool_calls import TransactionMiddleware
from saga_overlay.deepagents._turn import Turn

__all__ = [
    "SagaBackend",
    "SummarizationMiddleware",
    "TransactionMiddleware",
    "Turn",
    "format_section",
    "offload",
]
