"""Writes a transaction's verdicts. For each round, the first to create its key decides."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from saga_overlay.backend import RefusedError, StorageError, Verdict
from saga_overlay_backends.fsspec._lease import Lease, TakenOverError
from saga_overlay_backends.fsspec._life import Role
from saga_overlay_backends.fsspec._remote import UnmetError, WriteStatus
from saga_overlay_backends.fsspec._state import State


class _Proposal(NamedTuple):
    verdict: Verdict
    #: The same bytes are sent each time, so that a copy which has landed is known as ours.
    data: bytes
    status: WriteStatus


class Verdicts:
    def __init__(self, state: State, lease: Lease) -> None:
        self._state = state
        self._lease = lease
        self._proposals: dict[int, _Proposal] = {}
        #: By round, those that are known to stand.
        self.standing: dict[int, Verdict] = {}

    @property
    def rounds_sent(self) -> list[int]:
        return sorted(self._proposals)

    def decide(
        self, round: int, verdict: Verdict, role: Role, *, alongside: Callable[[], None]
    ) -> Verdict:
        if round in self.standing:
            return self.standing[round]
        proposal = self._proposals.get(round)
        unsent = proposal is None or not proposal.status.effect
        # Only an owner can commit, so the creator's own rollback needs no write.
        if verdict is Verdict.ABORT and round == 0 and unsent and role is Role.CREATOR:
            return verdict
        if proposal is None or proposal.verdict is not verdict:
            data = self._state.wrap(self._state.verdict(round), verdict.encode())
            proposal = self._proposals[round] = _Proposal(verdict, data, WriteStatus())
        try:
            self._state.remote.together(lambda: self._write(round, proposal), alongside)
        except TakenOverError:
            if not role.is_owner:
                raise
            verdict = self._concede(round, verdict)
        except UnmetError:
            verdict = self._read(round)
        except RefusedError as error:
            raise StorageError(str(error)) if proposal.status.effect else error from None
        self.standing[round] = verdict
        return verdict

    def is_aborted_by_another(self) -> bool:
        found, own = self._state.read_verdict(0), self._proposals.get(0)
        return found is Verdict.ABORT and (own is None or own.verdict is not found)

    def _write(self, round: int, proposal: _Proposal) -> None:
        state, key = self._state, self._state.verdict(round)
        torn = not state.remote.driver.atomic and state.read_verdict(round) is None
        state.put(
            key, proposal.data, exclusive=not torn, fence=self._lease, write_status=proposal.status
        )

    def _read(self, round: int) -> Verdict:
        if (verdict := self._state.read_verdict(round)) is None:
            raise StorageError(f"the verdict of transaction {self._state.id} vanished; try again")
        return verdict

    def _concede(self, round: int, verdict: Verdict) -> Verdict:
        """Without the lease it cannot commit. An abort settles whether an earlier try did.

        The second round only records what a step did, and so needs no lease.
        """
        key, verdict = self._state.verdict(round), verdict if round else Verdict.ABORT
        try:
            self._state.put(key, self._state.wrap(key, verdict.encode()), exclusive=True)
        except UnmetError:
            return self._read(round)
        except RefusedError as error:
            raise StorageError(str(error)) from None
        return verdict
