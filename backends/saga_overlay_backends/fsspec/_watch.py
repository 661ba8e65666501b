"""Finds the open transactions, and tells the live from the dead by watching their leases."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from saga_overlay.backend import Claimant
from saga_overlay_backends.fsspec._claim_cache import ClaimCache, Record, claim_cache_of
from saga_overlay_backends.fsspec._lease import BARE, LONGEST, LeaseState, held, unreported
from saga_overlay_backends.fsspec._remote import Remote
from saga_overlay_backends.fsspec._retries import now
from saga_overlay_backends.fsspec._state import FLAG, OPEN, State, parse_name


@dataclass(frozen=True)
class Holder:
    claimant: Claimant
    #: The epoch of the latest holder, or -1 if its record is gone.
    epoch: int = -1
    lease_state: LeaseState = LeaseState()  # noqa: RUF009 - it is frozen
    #: If it is dead: until when one of its writes could still arrive.
    quiet_at: float = 0.0


class _OwnerRecord(NamedTuple):
    id: str
    epoch: int
    record: Record
    #: The version that the listing showed, if the record was not worth fetching.
    version: str


class Watch:
    def __init__(self, remote: Remote, lease: float, *, read_only: bool) -> None:
        self._remote = remote
        self._lease = lease
        self._read_only = read_only
        #: A listing has shown the flag of a neighbour.
        self.flagged = False

    def look(self, *, only: str | None = None, besides: str | None = None) -> list[Holder]:
        remote, began, versioned = self._remote, now(), self._remote.driver.versioned
        listing = remote.list(f"{OPEN}{only}." if only else OPEN)
        self.flagged |= FLAG in listing
        owners: dict[str, tuple[int, str]] = {}
        claims: dict[str, list[str]] = defaultdict(list)
        for key in listing:
            if (name := parse_name(key)) is None or name[0] == besides:
                continue
            id, kind, number = name
            if kind == "claim":
                claims[id].append(key)
            elif kind == "owner":
                owners[id] = max(owners.get(id, (-1, "")), (number, key))
        ids, claim_cache = {*owners, *claims}, claim_cache_of(remote)
        # What this process has written itself need not be fetched.
        own = {id: lease for id in ids if (lease := held.get(self._name(id)))}
        records = {key: data for lease in own.values() for key, data in lease.claims.copy().items()}
        # The first holder's claims tell the length of its lease too.
        bare = {
            id
            for id, (epoch, key) in owners.items()
            if versioned
            and epoch == 0
            and claims[id]
            and listing[key].version
            and listing[key].size < BARE
        }
        wanted = [key for id, (_, key) in owners.items() if id not in own and id not in bare]
        wanted += [key for keys in claims.values() for key in keys if key not in records]
        fetched = claim_cache.records(remote, listing, wanted)
        mute = {id for id in bare - own.keys() if not any(map(fetched.get, claims[id]))}
        fetched |= claim_cache.records(remote, listing, [owners[id][1] for id in sorted(mute)])
        holders, released = [], list[str]()
        for id in sorted(ids):
            epoch, owner = owners.get(id, (-1, ""))
            # What was listed and is gone now was withdrawn, or its transaction is ending.
            theirs = [fetched[key] for key in sorted(claims[id]) if key in fetched]
            if id in own:
                known = [records[key] for key in sorted(claims[id]) if key in records]
                payloads = [*(record[1] for record in theirs if record), *known]
                readable = payloads if all(theirs) else None
                holders.append(Holder(Claimant(id=id, live=True, claims=readable)))
            elif theirs or owner in fetched:
                version = listing[owner].version if id in bare else ""
                latest = _OwnerRecord(id, epoch, fetched.get(owner), version)
                holders.append(self._judge(claim_cache, latest, theirs, began))
                released += [owner, *claims[id]] if holders[-1].lease_state.released else ()
        if only is None:
            claim_cache.tidy(listing, ids)
            if not self._read_only:
                claim_cache.share(remote, listing, released)
        return holders

    def _judge(
        self, claim_cache: ClaimCache, latest: _OwnerRecord, claims: list[Record], began: float
    ) -> Holder:
        id, epoch, owner, version = latest
        readable = [record for record in claims if record is not None]
        headers = [header for header, _ in ([owner] if owner else readable)]
        lease = next((h.lease for h in headers if 0 < h.lease < math.inf), self._lease)
        lease = min(lease, LONGEST)
        try:
            lease_state = msgspec.json.decode(owner[1], type=LeaseState) if owner else LeaseState()
        except (ValueError, msgspec.DecodeError, RecursionError):
            lease_state = LeaseState()
        heartbeat = f"{epoch} {version or ' '.join(header.nonce for header in headers)}"
        since = claim_cache.first_seen(id, heartbeat, now())
        if (ended := unreported.get((*self._name(id), epoch))) is not None:
            lease_state, since = ended
        if lease_state.released:
            live, quiet_at = False, since + lease_state.grace
        else:
            # Its holder may have sat out the same outage, and be about to renew it.
            live = began < max(since, self._remote.link.back_at) + lease
            quiet_at = since + 2 * lease
        copied = bool(owner) and headers[0].origin != State(self._remote, id, lease).origin
        claimant = Claimant(
            id=id,
            live=live,
            claims=[payload for _, payload in readable] if len(readable) == len(claims) else None,
            heartbeat=heartbeat if live else None,
            detached_until=0 if copied else lease_state.detached_until,
        )
        return Holder(claimant, epoch, lease_state, quiet_at)

    def _name(self, id: str) -> tuple[str, str, str]:
        return self._remote.driver.server, self._remote.location, id
