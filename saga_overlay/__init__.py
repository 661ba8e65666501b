"""All-or-nothing changes to many files, from async Python.

Start with ``transaction``, or with ``open_store`` for several transactions. They work on asyncio
and on trio, and ``saga_overlay.sync`` has the same calls for blocking code.

A *path* is relative to the store's root and uses ``/``. A leading ``/``, ``..`` and the name
``.saga`` are refused. A *prefix* is a directory, so ``skills/a`` does not match ``skills/ab``, and
a path that ends in ``/`` names one too. A prefix, or the path of a file to write, cannot start with
``~``; write ``./~`` for a folder of that name.

Results are frozen, keyword-only dataclasses. The logger ``saga_overlay`` reports phases at
``DEBUG``, outcomes at ``INFO``, a failed cleanup at ``WARNING`` and a need for recovery at
``ERROR``.
"""

import concurrent.futures.thread as _threads  # noqa: F401 (an atexit function could not import it)
import importlib as _importlib
import typing as _typing

from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InDoubtError,
    IntegrityError,
    InvalidInputError,
    NotFoundError,
    RecoveryRequiredError,
    RollbackError,
    SagaError,
    StorageError,
    TransactionClosedError,
    UnsupportedError,
)
from saga_overlay._model.results import (
    ABSENT,
    Absent,
    Backup,
    Capabilities,
    Change,
    Commit,
    Event,
    Failure,
    FileInfo,
    GcReport,
    Kept,
    OnEvent,
    Pending,
    Phase,
    Recovery,
    RecoveryReport,
)
from saga_overlay._model.steps import Step, StepContext
from saga_overlay._runtime import exiting as _exiting  # noqa: F401 (it must not wait for the engine)

if _typing.TYPE_CHECKING:
    from saga_overlay._api.draft import Draft
    from saga_overlay._api.functions import open_store, transaction
    from saga_overlay._api.overlays import (
        apply_overlay,
        freeze_overlay,
        overlay_digest,
        plan_overlay,
    )
    from saga_overlay._api.store import Store
    from saga_overlay._api.streams import Reader, Writer
    from saga_overlay._api.targets import Target
    from saga_overlay._api.transaction import Participant, Transaction
    from saga_overlay._model.plans import Plan

__all__ = [
    "ABSENT",
    "Absent",
    "Backup",
    "Capabilities",
    "Change",
    "Commit",
    "ConflictError",
    "ConflictReason",
    "Draft",
    "Event",
    "Failure",
    "FileInfo",
    "GcReport",
    "InDoubtError",
    "IntegrityError",
    "InvalidInputError",
    "Kept",
    "NotFoundError",
    "OnEvent",
    "Participant",
    "Pending",
    "Phase",
    "Plan",
    "Reader",
    "Recovery",
    "RecoveryReport",
    "RecoveryRequiredError",
    "RollbackError",
    "SagaError",
    "Step",
    "StepContext",
    "StorageError",
    "Store",
    "Target",
    "Transaction",
    "TransactionClosedError",
    "UnsupportedError",
    "Writer",
    "apply_overlay",
    "freeze_overlay",
    "open_store",
    "overlay_digest",
    "plan_overlay",
    "transaction",
]

#: These are imported when they are first used, since the engine is most of the time to start.
_DEFERRED = {
    "_api.draft": ["Draft"],
    "_api.functions": ["open_store", "transaction"],
    "_api.overlays": ["apply_overlay", "freeze_overlay", "overlay_digest", "plan_overlay"],
    "_api.store": ["Store"],
    "_api.streams": ["Reader", "Writer"],
    "_api.targets": ["Target"],
    "_api.transaction": ["Participant", "Transaction"],
    "_model.plans": ["Plan"],
}

if not _typing.TYPE_CHECKING:  # A type checker would take any name for one of these.

    def __getattr__(name: str) -> object:
        if name == "backend":
            return _importlib.import_module(f"{__name__}.{name}")
        for module, names in _DEFERRED.items():
            if name in names:
                found = getattr(_importlib.import_module(f"{__name__}.{module}"), name)
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Tracebacks and pickles should name the public module, which will not move.
for _name in __all__:
    if isinstance(_public := globals().get(_name), type) and issubclass(_public, SagaError):
        _public.__module__ = __name__
