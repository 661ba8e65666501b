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

    ``key`` is the same in every callback of one run of a step, in any process. ``completed`` says
    that the action is known to have returned ``result``; if it is false the action may have done
    all, part or none of its work.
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
    """An action that is journaled by ``name``. Callbacks are async, or plain and run in a thread.

    ``compensate`` undoes the action. It also runs if the action raised or was cut short, and may
    run more than once. ``landed`` says whether the action of ``commit_with`` took effect.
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
