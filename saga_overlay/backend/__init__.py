"""The contract between the engine and a storage.

For an object store, implement ``Adapter`` alone. The rest is for storage of another kind.

A ``Backend`` reads files and finds transactions. A ``Session`` is one transaction's
private space: its claim, journal, decision and numbered *slots* for staged and displaced content.
The engine decides what happens and in which order; a backend only carries it out.

A path below ``PRIVATE`` is a *private entry*, such as a part of a draft. It is read and changed
like any other file, but no scan of the root shows it.

Every method blocks, and is called from a worker thread. Methods take whole batches, so that a
backend can overlap its I/O. A backend is called from many threads at once, a session from one at
a time unless it overrides ``Session.overlap``. A method may fail before or after it has taken
effect; the engine copes with both.
"""

from saga_overlay._model.errors import (
    ConflictError,
    ConflictReason,
    InvalidInputError,
    JournalError,
    NotFoundError,
    RefusedError,
    SagaError,
    StorageError,
    UnsupportedError,
    link_behind,
    link_in_path,
    redact,
)
from saga_overlay._model.limits import JOURNAL_BYTES, PATH_DEPTH
from saga_overlay._model.paths import (
    ENTRY_SUFFIX,
    PRIVATE,
    STATE_DIRECTORY,
    ancestors,
    is_blob,
    is_private,
    is_reserved,
    is_valid,
    is_within,
    local_location,
    with_ancestors,
)
from saga_overlay._model.results import Capabilities, Kept
from saga_overlay._model.shell import command_line
from saga_overlay.backend._adapter import Adapter
from saga_overlay.backend._backend import (
    Backend,
    Keep,
    Neighbour,
    Readable,
    Retention,
    Skip,
    one_level,
)
from saga_overlay.backend._cancellation import Cancellation, cancellation
from saga_overlay.backend._objects import UNMET, VACANT, Attributes, RequestError, Stat, Upload
from saga_overlay.backend._pools import Pools
from saga_overlay.backend._session import Session
from saga_overlay.backend._temporary import temporary_file
from saga_overlay.backend._values import (
    LEAVES,
    MISSING,
    Action,
    Archive,
    Claimant,
    Entry,
    Executable,
    Journal,
    Kind,
    Leftover,
    Observation,
    OpenOptions,
    Operation,
    Outlook,
    PrivateStateError,
    Staging,
    Tick,
    Verdict,
    changed_since_move,
    link_entry,
    no_tick,
    sample_of,
    waves,
)

__all__ = [
    "ENTRY_SUFFIX",
    "JOURNAL_BYTES",
    "LEAVES",
    "MISSING",
    "PATH_DEPTH",
    "PRIVATE",
    "STATE_DIRECTORY",
    "UNMET",
    "VACANT",
    "Action",
    "Adapter",
    "Archive",
    "Attributes",
    "Backend",
    "Cancellation",
    "Capabilities",
    "Claimant",
    "ConflictError",
    "ConflictReason",
    "Entry",
    "Executable",
    "InvalidInputError",
    "Journal",
    "JournalError",
    "Keep",
    "Kept",
    "Kind",
    "Leftover",
    "Neighbour",
    "NotFoundError",
    "Observation",
    "OpenOptions",
    "Operation",
    "Outlook",
    "Pools",
    "PrivateStateError",
    "Readable",
    "RefusedError",
    "RequestError",
    "Retention",
    "SagaError",
    "Session",
    "Skip",
    "Staging",
    "Stat",
    "StorageError",
    "Tick",
    "UnsupportedError",
    "Upload",
    "Verdict",
    "ancestors",
    "cancellation",
    "changed_since_move",
    "command_line",
    "is_blob",
    "is_private",
    "is_reserved",
    "is_valid",
    "is_within",
    "link_behind",
    "link_entry",
    "link_in_path",
    "local_location",
    "no_tick",
    "one_level",
    "redact",
    "sample_of",
    "temporary_file",
    "waves",
    "with_ancestors",
]
