"""Custom steps: actions outside the store, each with its compensation."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, final

from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class StepContext:
    """The one argument of a step's callbacks.

    Attributes:
        args: The step's arguments, as they come back from JSON, in a live run too.
        key: An idempotency key. It is the same in every callback of one run of a step, in any
            process.
        transaction_id: The transaction that runs the step.
        deps: What the step was registered with.
        completed: The action is known to have returned. If this is false, it may have done all,
            part or none of its work.
        result: What the action returned, as it comes back from JSON.
        recovering: The call is not part of the transaction's own run or rollback.
    """

    args: Any
    key: str
    transaction_id: str
    deps: Any = field(default=None, repr=False)
    completed: bool = False
    result: Any = None
    recovering: bool = False


@final
@dataclass(frozen=True, slots=True)
class Step:
    """An action outside the store, such as a database write, that is part of a transaction.

    Each callback takes a ``StepContext``. It is async, or plain and run in a thread.

    Attributes:
        name: Recovery finds the step by this name, so register it in each process.
        action: Does the work. ``SystemExit`` in it acts as Ctrl-C does.
        compensate: Undoes the action in a rollback. It also runs if the action raised or the
            process died in it, and is tried up to three times, so make it idempotent.
        landed: Says whether the action of ``commit_with`` took effect.
    """

    name: str
    action: Callable[[StepContext], Any]
    _: KW_ONLY
    compensate: Callable[[StepContext], Any] | None = None
    landed: Callable[[StepContext], Any] | None = None

    def __post_init__(self) -> None:
        name = self.name
        if not (
            isinstance(name, str) and name.isprintable() and 0 < len(name) <= limits.LABEL_CHARS
        ):
            raise InvalidInputError(f"a step's name must be short, printable text, not {name!r}")
        optional = [callback for callback in (self.compensate, self.landed) if callback is not None]
        if not all(map(callable, [self.action, *optional])):
            raise InvalidInputError(
                f"step {name!r}: action, compensate and landed must be callable"
            )
