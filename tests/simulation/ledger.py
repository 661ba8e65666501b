"""What the users of the library saw during a schedule, and what they did outside the store."""

import math
from dataclasses import dataclass, field


@dataclass
class Turn:
    """What one owner did: from the start or a resume, to the end or a detach."""

    #: Each is a verb, a path, and what was read or written.
    calls: list = field(default_factory=list)
    #: ``"commit"`` or ``"detach"``, once it has made all its calls.
    asks: str | None = None
    #: Its detach returned.
    detached: bool = False


@dataclass(eq=False)
class Attempt:
    """One transaction, or one snapshot."""

    id: str
    began: float
    undoable: bool = False
    turns: list = field(default_factory=list)
    #: Who was told whether it committed, and what.
    told: list = field(default_factory=list)
    #: When one of its owners was first told.
    ended: float = math.inf
    #: The keys of its steps, each with the process that ran it, and that of its ``commit_with``.
    steps: dict = field(default_factory=dict)
    final: str | None = None


@dataclass
class Ledger:
    attempts: list = field(default_factory=list)
    reports: list = field(default_factory=list)
    errors: list = field(default_factory=list)
    #: Broken promises that showed while the schedule ran.
    violations: list = field(default_factory=list)
    #: By a step's key: what the service that it calls was told, in order.
    service: dict = field(default_factory=dict)
    #: The path, content and time of the outside write, if there was one.
    outside: tuple | None = None
    #: The transaction that was detached, if one was.
    detached: Attempt | None = None
    #: As they were after the last recovery.
    objects: dict | None = None
    history: set = field(default_factory=set)
