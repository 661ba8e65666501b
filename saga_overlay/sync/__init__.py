"""The same calls, blocking.

Each call runs the async one on an event loop in another thread, so there is only one engine.
Ctrl-C cancels the call, waits for it to end, and is raised after that.
"""

from saga_overlay.sync._generated import (
    Draft,
    Participant,
    Store,
    Transaction,
    apply_overlay,
    freeze_overlay,
    open_store,
    overlay_digest,
    plan_overlay,
    transaction,
)
from saga_overlay.sync._streams import Reader, Writer

__all__ = [
    "Draft",
    "Participant",
    "Reader",
    "Store",
    "Transaction",
    "Writer",
    "apply_overlay",
    "freeze_overlay",
    "open_store",
    "overlay_digest",
    "plan_overlay",
    "transaction",
]
