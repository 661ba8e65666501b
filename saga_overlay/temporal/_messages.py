"""What passes between a workflow and the ready activities, and so lands in its history.

Running workflows replay these, so names and fields may be added but never changed.
"""

from dataclasses import dataclass, field
from typing import Any, Final, final

BEGIN: Final = "saga_overlay.begin"
MOVE: Final = "saga_overlay.move"
DELETE: Final = "saga_overlay.delete"
APPLY_OVERLAY: Final = "saga_overlay.apply_overlay"
COMMIT: Final = "saga_overlay.commit"
ROLLBACK: Final = "saga_overlay.rollback"


@final
@dataclass(frozen=True, kw_only=True)
class TransactionRef:
    """Names a workflow's transaction. Pass it to the activities that change files."""

    #: The name that the workers know the store by.
    store_name: str
    id: str
    #: The workflow that began it.
    workflow_id: str | None = None
    run_id: str | None = None
    #: Seconds after its last activity from which it may be rolled back.
    ttl: float


@dataclass(frozen=True, kw_only=True)
class Begin:
    store_name: str
    ttl: float
    label: str | None = None
    undoable: bool = False


@dataclass(frozen=True, kw_only=True)
class Move:
    src: str
    dst: str
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class Delete:
    path: str
    expect: str | None = None
    recursive: bool = False
    missing_ok: bool = False


@dataclass(frozen=True, kw_only=True)
class ApplyOverlay:
    source: str
    into: list[str] = field(default_factory=lambda: [""])
    prune: bool = False
    exclude: list[str] = field(default_factory=list)
    expect_digest: str | None = None
    zip_encoding: str | None = None


@dataclass(frozen=True, kw_only=True)
class Commit:
    #: The name of the step for ``commit_with``.
    step: str | None = None
    args: Any = None
    label: str | None = None
    undoable: bool = False
