"""The right to write for a transaction. It runs out unless a thread keeps renewing it.

The holder counts from before it sent a renewal, and a rival from after it saw one. So the holder
has stopped by the time that the rival takes over, and neither reads the other's clock.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct

from saga_overlay.backend import RequestError, SagaError, StorageError
from saga_overlay_backends.fsspec._drivers import wire
from saga_overlay_backends.fsspec._drivers.base import PLAIN
from saga_overlay_backends.fsspec._remote import UnmetError
from saga_overlay_backends.fsspec._retries import now
from saga_overlay_backends.fsspec._state import OPEN, State, is_claim, parse_name

_RENEWALS_PER_LEASE: Final = 5
_NUMBERS_PER_EPOCH: Final = 10**9
#: The longest wait that a record can ask for, in seconds.
LONGEST: Final = 86_400.0
#: A smaller record has no room for any field of LeaseState, so its size shows that it is held.
BARE: Final = 130

#: The leases of this process, by server, location and transaction. They are known to be live.
held: dict[tuple[str, str, str], Lease] = {}
os.register_at_fork(after_in_child=held.clear)
#: Releases that could not be written to the store, and when. Keyed like ``held``, plus the epoch.
unreported: OrderedDict[tuple[str, str, str, int], tuple[LeaseState, float]] = OrderedDict()
_UNREPORTED: Final = 100_000


class LeaseState(Struct, frozen=True, kw_only=True):
    """The payload of an owner record."""

    released: bool = False
    #: With ``released``: the seconds for which a write of the transaction could still arrive.
    grace: Annotated[float, Meta(ge=0, le=LONGEST)] = 0.0
    #: An earlier holder never let go, so it may only be paused.
    has_zombie: bool = msgspec.field(default=False, name="haunted")
    #: With ``released``: it was detached, and expires then.
    detached_until: int = msgspec.field(default=0, name="rests_until")


class TakenOverError(StorageError):
    """The lease ran out, and someone else has it."""


class Lease:
    """Each holder has a number, its epoch, which it wins by creating the record of that name."""

    def __init__(self, state: State, *, has_zombie: bool = False) -> None:
        self._state = state
        self.has_zombie = has_zombie
        self.lost = False
        #: The records that this holder made, or may have made, oldest first.
        self.keys: list[str] = []
        #: The claims that it has sent, by key.
        self.claims: dict[str, bytes] = {}
        #: The transaction had claims when this holder adopted it.
        self.inherits_claims = False
        #: Says whether the store shows any other sign of a takeover.
        self.is_taken_over: Callable[[], bool] = lambda: False
        #: Done after each renewal.
        self.after_renewal: Callable[[], None] = lambda: None
        self._epoch: int | None = None
        self._until = 0.0
        self._throttled = False
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._bid: tuple[str, bytes, float] | None = None

    @property
    def first_number(self) -> int:
        """Where a new holder starts to count its objects, above all of an earlier one's."""
        return (self._epoch or 0) * _NUMBERS_PER_EPOCH

    @property
    def next_number(self) -> int:
        """Where the next holder starts."""
        return self.first_number + _NUMBERS_PER_EPOCH

    def holds(self) -> bool:
        return now() < self._until

    def begin(self, alongside: Callable[[], None]) -> None:
        """Take the first epoch. Nobody else knows the id yet, so there is no race to lose."""
        sent, key = now(), self._state.owner(0)
        self.keys.append(key)
        held[self._name()] = self
        self._state.remote.together(lambda: self._state.put(key, self._encode(key)), alongside)
        self._start(0, sent)

    def take(self, epoch: int, *, after: str | None = None) -> list[str] | None:
        """Race for an epoch. The winner gets the transaction's other leases and its claims."""
        state, key = self._state, self._state.owner(epoch)
        # After a failure the same bytes are sent again, in case the first copy landed.
        if self._bid is None or self._bid[0] != key:
            self._bid = key, self._encode(key), now()
            self.keys.append(key)
        _, data, sent = self._bid
        try:
            state.put(key, data, exclusive=True)
        except UnmetError:
            if (found := state.download(key)) is None or found[1] != data:
                self.keys.remove(key)
                return None
        others = [other for other in state.keys(OPEN) if other != key]
        # The name may have been free only because its holder has been and gone. A late renewal
        # then brings the earlier record back, but not the claims.
        claimed = any(map(is_claim, others))
        if after is None:
            intact, self.inherits_claims = bool(others), claimed
        else:
            intact = after in others and (claimed or not self.inherits_claims)
        # It may have been paused for a whole takeover since it last looked for a sign of one.
        if not intact or any(_epoch(other) > epoch for other in others) or self.is_taken_over():
            state.remote.discard([key])
            return None
        self._start(epoch, sent)
        return others

    def ensure(self) -> None:
        """Return with the lease in hand. One that ran out is won back, if nobody took it."""
        if self.holds():
            return
        with self._lock:
            for _ in range(3):
                if self.holds():
                    return
                if self.lost or self._epoch is None or not self._win_back(self._epoch):
                    self.lost = True
                    self.stop()
                    self.forget()
                    raise TakenOverError(
                        f"transaction {self._state.id} lost its lease and was taken over; "
                        "run it again, with a longer lease= if it is slow"
                    )
        raise StorageError(
            f"a request outlasts the lease of {self._state.lease:g} s; pass a longer lease="
        )

    def stop(self) -> None:
        """Renew no more. Returns once no renewal is under way."""
        self._stopped.set()
        with self._lock:
            pass

    def forget(self) -> None:
        """From now on this process judges the transaction as any other process does."""
        if self.keys and held.get(name := self._name()) is self:
            del held[name]

    def release(self, *, grace: float, detached_until: int) -> None:
        """Spare the next holder the wait. If the store cannot be told, only this process knows."""
        self.stop()
        self._until = 0.0
        if not self.keys or self.lost:
            return
        lease_state = LeaseState(
            released=True, grace=grace, has_zombie=self.has_zombie, detached_until=detached_until
        )
        since, told = now(), self._epoch is not None and self._rewrite(lease_state, lambda: True)
        if not told and self._throttled:
            time.sleep(1)  # GCS takes one write to a name in a second.
            told = self._rewrite(lease_state, lambda: True)
        if not told:
            # If it never heard that it had the lease, its claim may be there with or without it.
            for epoch in [-1, 0] if self._epoch is None else [self._epoch]:
                unreported[*self._name(), epoch] = lease_state, since
            while len(unreported) > _UNREPORTED:
                unreported.popitem(last=False)

    def _win_back(self, epoch: int) -> bool:
        before = self._state.owner(epoch)
        return not self.is_taken_over() and self.take(epoch + 1, after=before) is not None

    def _start(self, epoch: int, sent: float) -> None:
        first, self._epoch, self._until = self._epoch is None, epoch, sent + self._state.lease
        if first:
            held[self._name()] = self
            with contextlib.suppress(RuntimeError):  # Then it is won back as it is needed.
                threading.Thread(target=self._renew, name="saga-overlay-lease", daemon=True).start()

    def _renew(self) -> None:
        pause = interval = self._state.lease / _RENEWALS_PER_LEASE
        while not self._stopped.wait(pause):
            pause = interval / 4
            with self._lock, contextlib.suppress(SagaError):
                if self._stopped.is_set():
                    return
                self.ensure()
                sent = now()
                # A reply that comes too late may be to a renewal that landed too late.
                if (
                    self._rewrite(LeaseState(has_zombie=self.has_zombie), self.holds)
                    and self.holds()
                ):
                    self._until, pause = sent + self._state.lease, interval
                    self.after_renewal()

    def _rewrite(self, lease_state: LeaseState, allowed: Callable[[], bool]) -> bool:
        assert self._epoch is not None
        state, key = self._state, self._state.owner(self._epoch)
        try:
            # One dead connection must leave time for another try.
            with wire.attempt(allowed, timeout=state.lease / 2):
                state.remote.driver.put(
                    key, self._encode(key, lease_state), PLAIN, None, state.scratch
                )
        except RequestError as error:
            self._throttled = error.status == 429
            return False
        return True

    def _encode(self, key: str, lease_state: LeaseState | None = None) -> bytes:
        lease_state = lease_state or LeaseState(has_zombie=self.has_zombie)
        return self._state.wrap(
            key, b"{}" if lease_state == LeaseState() else msgspec.json.encode(lease_state)
        )

    def _name(self) -> tuple[str, str, str]:
        remote = self._state.remote
        return remote.driver.server, remote.location, self._state.id


def _epoch(key: str) -> int:
    name = parse_name(key)
    return name[2] if name and name[1] == "owner" else -1
