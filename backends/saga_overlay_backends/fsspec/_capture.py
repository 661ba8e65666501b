"""Copies a directory for a snapshot, and tells afterwards whether any of it was rewritten."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from saga_overlay.backend import Copy, Kind, is_valid
from saga_overlay_backends.fsspec._adapters.base import Stat
from saga_overlay_backends.fsspec._memo import NONCE
from saga_overlay_backends.fsspec._reads import Reader, Seen
from saga_overlay_backends.fsspec._remote import Remote


class _Stamp(NamedTuple):
    version: str
    written: str
    #: Set where the two above could come back after a rewrite: a nonce, or else a digest.
    proof: str | None = None


class Capture:
    def __init__(self, remote: Remote, reader: Reader) -> None:
        self._remote = remote
        self._reader = reader

    def capture(self, prefix: str, earlier: Mapping[str, Copy]) -> dict[str, Copy]:
        listing = self._files(prefix)

        def copy(path: str) -> Copy | None:
            stat = listing[path]
            stamp = _Stamp(stat.version, stat.written)
            if self._remote.adapter.versioned and not stat.recent:
                if (old := earlier.get(path)) and old.stamp == stamp:
                    return old
                if (data := self._reader.cached(path, stat.version)) is not None:
                    return Copy(data=data, stamp=stamp)
            if (found := self._reader.read(path)) is None:
                return None
            seen, data = found
            weak = stat.recent or not self._remote.adapter.versioned
            proof = self._proof(seen) if weak else None
            return Copy(data=data, stamp=_Stamp(seen.stat.version, stat.written, proof))

        copies = self._remote.each(copy, list(listing))
        return {path: found for path, found in zip(listing, copies, strict=True) if found}

    def changed(
        self, prefix: str, copies: Mapping[str, Copy], ignore: Collection[str]
    ) -> list[str]:
        listing, versioned = self._files(prefix), self._remote.adapter.versioned
        stamps = {path: c.stamp for path, c in copies.items() if isinstance(c.stamp, _Stamp)}
        if changed := [
            path
            for path in {*listing, *stamps}
            if path not in ignore
            and not (
                (stat := listing.get(path))
                and (stamp := stamps.get(path))
                and (not versioned or stamp[:2] == (stat.version, stat.written))
            )
        ]:
            return changed

        def holds(path: str) -> bool:
            if not versioned:
                seen = self._reader.fetch(path)
            else:
                seen = (stat := self._remote.head(path)) and Seen(stat)
            return seen is not None and self._proof(seen) == stamps[path].proof

        weak = [path for path, stamp in stamps.items() if stamp.proof and path not in ignore]
        results = self._remote.each(holds, weak)
        return [path for path, same in zip(weak, results, strict=True) if not same]

    def _files(self, prefix: str) -> dict[str, Stat]:
        listing = self._remote.list(prefix and f"{prefix}/", lambda path, _: not is_valid(path))
        return {key: s for key, s in listing.items() if s.kind is Kind.FILE and is_valid(key)}

    def _proof(self, seen: Seen) -> str | None:
        if not self._remote.adapter.versioned:
            return seen.sha256
        attributes = seen.stat.attributes
        return f"{seen.stat.version} {attributes and attributes.metadata.get(NONCE)}"
