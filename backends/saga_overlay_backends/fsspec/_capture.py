"""Copies a directory for a snapshot, and tells afterwards whether any of it was rewritten."""

from __future__ import annotations

import io
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from saga_overlay.backend import (
    Entry,
    Keep,
    Kind,
    Skip,
    Stat,
    ancestors,
    is_private,
    is_valid,
    no_tick,
    temporary_file,
)
from saga_overlay_backends.fsspec._memo import NONCE
from saga_overlay_backends.fsspec._reads import Reader, Seen
from saga_overlay_backends.fsspec._remote import SMALL, Remote


class _Stamp(NamedTuple):
    version: str
    written: str
    #: Set where the two above could come back after a rewrite: a nonce, or else a digest.
    proof: str | None = None


class Capture:
    def __init__(self, remote: Remote, reader: Reader, prefix: str, skip: Skip | None) -> None:
        self._remote = remote
        self._reader = reader
        self._prefix = prefix
        self._skip = skip

    def copy(self, earlier: Mapping[str, object], keep: Keep) -> dict[str, object]:
        listing, versioned = self._files(), self._remote.driver.versioned

        def copy(path: str) -> _Stamp | None:
            stat = listing[path]
            stamp, weak = _Stamp(stat.version, stat.written), stat.recent or not versioned
            if not weak and earlier.get(path) == stamp:
                return stamp
            if not weak and (data := self._reader.cached(path, stat)) is not None:
                keep(path, io.BytesIO(data))
                return stamp
            with temporary_file(SMALL) as file:
                seen = self._reader.fetch(path, into=file)
                if seen is None or seen.stat.kind is not Kind.FILE:
                    return None
                file.seek(0)
                keep(path, file)
            return _Stamp(seen.stat.version, stat.written, self._proof(seen) if weak else None)

        stamps = self._remote.each(copy, list(listing))
        return {path: stamp for path, stamp in zip(listing, stamps, strict=True) if stamp}

    def indexed(self) -> dict[str, tuple[object, Entry]]:
        index, listing = self._reader.index, self._files()
        index.load(listing)
        known = [
            path for path, stat in listing.items() if index.get(path, stat) and not stat.recent
        ]
        entries = self._reader.inspect(known, math.inf, {}, no_tick)
        return {
            path: (_Stamp(entry.version, listing[path].written), entry)
            for path, entry in entries.items()
            if entry.sha256 and entry.version == listing[path].version
        }

    def changed(self, captured: Mapping[str, object], ignore: Collection[str]) -> list[str]:
        listing, versioned = self._files(), self._remote.driver.versioned
        stamps = {path: stamp for path, stamp in captured.items() if isinstance(stamp, _Stamp)}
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

    def _files(self) -> dict[str, Stat]:
        prefix, skip = self._prefix, self._skip

        def passed_over(path: str, kind: Kind) -> bool:
            return not (is_private(prefix) or is_valid(path)) or (
                skip is not None and skip(path, kind)
            )

        def is_wanted(key: str) -> bool:
            parents = (above for above in ancestors(key) if len(above) > len(prefix))
            hidden = skip is not None and any(skip(above, Kind.DIRECTORY) for above in parents)
            return not (hidden or passed_over(key, Kind.FILE))

        listing = self._reader.listings.some(prefix and f"{prefix}/", None, passed_over)[0]
        return {key: s for key, s in listing.items() if s.kind is Kind.FILE and is_wanted(key)}

    def _proof(self, seen: Seen) -> str | None:
        if not self._remote.driver.versioned:
            return seen.sha256
        attributes = seen.stat.attributes
        return f"{seen.stat.version} {attributes and attributes.metadata.get(NONCE)}"
