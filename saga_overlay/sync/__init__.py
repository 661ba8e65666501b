"""The calls of ``saga_overlay``, for blocking code.

They are the same without ``await``, with ``close`` for ``aclose`` and plain iterables for async
ones. Each runs the async call on an event loop in another thread, so there is only one engine.
Ctrl-C cancels the call, waits for it to end, and is raised after that.

- A store is safe to share between threads.
- ``tx.open`` gives a seekable ``io.BufferedReader`` or ``io.BufferedWriter``, which pandas,
  ``zipfile`` and ``io.TextIOWrapper`` take. A writer that seeks keeps its file in ``TMPDIR`` until
  the block ends.
- Steps and ``on_event`` run in other threads than the caller's. ``on_event`` and async steps run on
  the store's own event loop, where a blocking call on that store raises ``InvalidInputError``.
- A thread belongs to a savepoint only if it runs in a copy of the context, as by
  ``contextvars.copy_context().run``.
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
