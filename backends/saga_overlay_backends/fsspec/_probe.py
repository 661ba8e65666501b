"""Learns what a server does, by sending it conditions that must fail."""

from __future__ import annotations

import contextlib
import hashlib
import secrets
import time
from collections.abc import Callable
from typing import Final

import msgspec
from msgspec import Struct

from saga_overlay.backend import (
    STATE_DIRECTORY,
    UNMET,
    VACANT,
    Attributes,
    InvalidInputError,
    RequestError,
    SagaError,
    Stat,
    StorageError,
    Upload,
)
from saga_overlay_backends.fsspec._memo import NONCE
from saga_overlay_backends.fsspec._remote import (
    Features,
    RejectedError,
    Remote,
    UnmetError,
    WriteStatus,
)

_FORMAT: Final = 2
#: Seconds for which a result is believed. Servers get upgraded, and replaced.
_GOOD_FOR: Final = 86_400
_TRIES: Final = 4
_FOLDER: Final = f"{STATE_DIRECTORY}/probes/"
_UNSUPPORTED: Final = (400, 405, 501)


class _Result(Struct, frozen=True, kw_only=True):
    format: int = _FORMAT
    time: float
    features: Features

    @property
    def usable(self) -> bool:
        return self.format == _FORMAT and abs(time.time() - self.time) < _GOOD_FOR


def features(remote: Remote, *, fresh: bool = False) -> Features:
    """From this process's memory, or else from the store, or else from a probe."""
    driver = remote.driver
    server = remote.repeat("open", "", lambda: driver.server)
    key = f"{_FOLDER}{hashlib.sha256(server.encode()).hexdigest()[:16]}-{_FORMAT}.json"
    result: _Result | None = None if fresh else driver.memory.get(key)
    if not (fresh or (result and result.usable)) and (found := remote.get(key)):
        with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
            result = msgspec.json.decode(found[1], type=_Result)
    if not (result and result.usable):
        driver.backslashes = True
        for _ in range(_TRIES):
            probe = _Probe(remote)
            result = _Result(time=time.time(), features=probe.run())
            if not (probe.disturbed and result.features.notes):
                break
        else:
            # A request that arrived out of turn can look like a condition that was ignored.
            raise StorageError(
                f"cannot probe {remote.location!r}: requests keep getting lost; check the network"
            )
        driver.atomic = result.features.atomic
        # A refusal may be due to this client's own settings, and must not weaken other clients.
        if not result.features.refused:
            with contextlib.suppress(SagaError):  # Many may be storing theirs at once.
                probe.put(key, None, msgspec.json.encode(result))
    driver.memory[key], driver.atomic = result, result.features.atomic
    driver.backslashes = result.features.backslashes
    driver.traits = result.features.traits
    return result.features


def ignores_case(remote: Remote) -> bool:
    """Only a server with real directories can, such as a Mac that is reached over SFTP."""
    driver = remote.driver
    if not driver.directories or "://" in driver.root:
        return False
    if (known := driver.memory.get(key := f"case {driver.server}")) is not None:
        return bool(known)
    with contextlib.suppress(RejectedError):
        if remote.head(STATE_DIRECTORY) is not None:
            driver.memory[key] = remote.head(STATE_DIRECTORY.upper()) is not None
    return bool(driver.memory.get(key))


class _Probe:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._driver = remote.driver
        # Named like a transaction, so that gc finds what a crash leaves.
        self._stem = f"{_FOLDER}{time.time_ns() // 1000:014x}{secrets.token_hex(5)}."
        self._found: dict[str, bool] = {}
        self._notes: list[str] = []
        self._refused: set[str] = set()
        self._traits: tuple[str, ...] = ()
        #: A request of its own may have arrived out of turn.
        self.disturbed = False

    def run(self) -> Features:
        try:
            if self._driver.versioned:
                self._remote.together(
                    self._try_writes,
                    self._try_deletes,
                    self._try_uploads,
                    self._try_copies,
                    self._try_names,
                    self._explore,
                )
            else:
                self._try_renames()
        finally:
            with contextlib.suppress(SagaError):
                self._remote.discard(list(self._remote.list(self._stem)))
        found = self._found.get
        return Features(
            creates=all([found("create"), found("create in parts")]),
            creates_whole=found("create", False),
            traits=self._traits,
            swaps=all([found("swap"), found("swap in parts")]),
            deletes=found("delete", False),
            metadata=found("metadata", False),
            joins=found("join", False),
            copies=found("copy", False),
            copies_inherit=found("copies inherit", False),
            atomic=found("rename", self._driver.versioned),
            backslashes=found("backslash", True),
            refused=tuple(sorted(self._refused)),
            notes=tuple(sorted(self._notes)),
        )

    def put(self, key: str, expect: str | None, data: bytes | None = None) -> str:
        data = data or secrets.token_hex(8).encode()
        attributes, scratch = Attributes(metadata={NONCE: "probe"}), self._stem
        return self._write(
            key, data, lambda: self._driver.put(key, data, attributes, expect, scratch)
        )

    def _try_writes(self) -> None:
        key = self._stem + "write"
        first = self.put(key, None)
        stat = self._remote.head(key)
        kept = bool(stat and stat.attributes and NONCE in stat.attributes.metadata)
        self._record("metadata", kept, "It drops user metadata, so writes are known by content.")
        self._refuses("create", "a write only if the key is absent", lambda: self.put(key, VACANT))
        latest = self.put(key, None)
        self._refuses("swap", "a write only if the key is unchanged", lambda: self.put(key, first))
        if self._found["swap"]:
            self._allows("swap", lambda: self.put(key, latest))
        if self._found["create"]:
            self._allows("create", lambda: self.put(self._stem + "new", VACANT))
        with contextlib.suppress(UnmetError, RejectedError):
            if self._found["swap"]:
                self.put(self._stem + "gone", latest)
                self._notes.append(
                    "It lets a conditional write through if the key is gone, so a file that "
                    "someone else deletes at that moment comes back."
                )

    def _explore(self) -> None:
        key = self._stem + "traits"
        self._traits = tuple(self._remote.repeat("probe", key, lambda: self._driver.explore(key)))

    def _try_deletes(self) -> None:
        key = self._stem + "delete"
        first, latest = self.put(key, None), self.put(key, None)

        def delete(expect: str) -> None:
            self._send(
                key,
                lambda: self._driver.delete(key, expect) or "",
                lambda: None if self._remote.head(key) else Stat(),
            )

        self._refuses("delete", "a delete only if the key is unchanged", lambda: delete(first))
        if self._found["delete"]:
            self._allows("delete", lambda: delete(latest))

    def _try_uploads(self) -> None:
        key, data = self._stem + "parts", secrets.token_hex(8).encode()
        stale, _ = self.put(key, None), self.put(key, None)

        def upload(expect: str | None, fill: Callable[[Upload], object] | None = None) -> str:
            remote = self._remote
            started = remote.repeat(
                "write", key, lambda: self._driver.start(key, Attributes(), self._stem)
            )
            try:
                remote.repeat("write", key, lambda: fill(started) if fill else started.add(0, data))
                while requests := started.gather():
                    for request in requests:
                        remote.repeat("write", key, request)
                return self._write(key, data, lambda: started.complete(expect))
            finally:
                if (token := started.token) is not None:
                    with contextlib.suppress(SagaError):
                        remote.repeat("clean up", key, lambda: self._driver.abandon(key, token))

        for name, expect in [("create in parts", VACANT), ("swap in parts", stale)]:
            self._refuses(name, "a condition on a large upload", lambda: upload(expect))  # noqa: B023
            data = secrets.token_hex(8).encode()

        def borrow(started: Upload) -> None:
            if (requests := started.borrow(key, stat, 0)) is None:
                raise UnmetError(key)
            for request in requests:
                request()

        joined = False
        with contextlib.suppress(UnmetError, RejectedError):
            version = upload(None)
            stat = self._remote.head(key) or Stat(size=len(data), version=version)
            upload(None, borrow)
            joined = (self._remote.get(key) or [None, None])[1] == data
        self._record("join", joined, "It cannot make a stored object a part of a new one.")

    def _try_copies(self) -> None:
        """Each copy is sent once, and any doubt counts against it: that only costs requests."""
        remote, driver = self._remote, self._driver
        if not driver.copyable:
            return
        source, key, data = (
            self._stem + "source",
            self._stem + "copy",
            secrets.token_hex(8).encode(),
        )
        old = Attributes(headers={"content-type": "text/css"}, metadata={NONCE: "old", "old": "1"})
        new = Attributes(headers={"content-type": "text/csv"}, metadata={NONCE: "probe"})
        version = self._write(source, data, lambda: driver.put(source, data, old, None, self._stem))
        latest = self.put(key, None)

        def copy(of: str, expect: str) -> str | None:
            try:
                return driver.publish_copy(
                    source, Stat(size=len(data), version=of), key, new, expect
                )
            except RequestError as error:
                if error.status != UNMET:
                    raise
                return None

        with contextlib.suppress(RequestError):
            unmet = [(version, VACANT), (version, version), (latest, latest)]
            if all(copy(*pair) is None for pair in unmet) and (copied := copy(version, latest)):
                stat = remote.head(key) or Stat()
                has = stat.attributes or old
                self._found["copy"] = (stat.version, has.metadata.get(NONCE)) == (copied, "probe")
                self._found["copies inherit"] = (
                    "old" in has.metadata or has.headers.get("content-type") != "text/csv"
                )

    def _try_names(self) -> None:
        key = f"{self._stem}back\\slash"
        with contextlib.suppress(InvalidInputError, RejectedError):
            self.put(key, None)
            kept = key in self._remote.list(f"{self._stem}back")
            self._record(
                "backslash", kept, "It takes a backslash for a slash, so those are refused."
            )

    def _try_renames(self) -> None:
        key, renames = self._stem + "write", self._driver.atomic
        try:
            self.put(key, None)
            self.put(key, None)
        except SagaError:
            if not renames:
                raise
            self._driver.atomic = renames = False
            self.put(key, None)
        self._record("rename", renames, "It cannot rename one file over another.")
        if renames and self._driver.displaces:
            self._refuses(
                "create", "a rename only if the name is free", lambda: self.put(key, VACANT)
            )
            if self._found["create"]:
                self._allows("create", lambda: self.put(self._stem + "new", VACANT))
        self._notes.append("fsspec has no conditional calls for this kind of storage.")

    def _write(self, key: str, data: bytes, request: Callable[[], str]) -> str:
        def landed() -> Stat | None:
            found = self._remote.get(key)
            return found[0] if found and found[1] == data else None

        return self._send(key, request, landed)

    def _send(self, key: str, request: Callable[[], str], landed: Callable[[], Stat | None]) -> str:
        write_status = WriteStatus()
        try:
            return self._remote.write(key, request, landed, write_status=write_status)
        finally:
            if write_status.in_flight:
                self.disturbed = True

    def _refuses(self, name: str, what: str, request: Callable[[], object]) -> None:
        try:
            request()
            self._record(name, False, f"Sent {what}, it ignored the condition.")
        except UnmetError:
            self._found[name] = True
        except RejectedError as error:
            if error.status not in _UNSUPPORTED:
                raise
            self._refused.add(name.split()[0])
            self._record(name, False, f"Sent {what}, it answered {error.status}.")

    def _allows(self, name: str, request: Callable[[], object]) -> None:
        try:
            request()
        except UnmetError:
            self._refused.add(name)
            self._record(name, False, "It refused a request whose condition held.")

    def _record(self, name: str, found: bool, otherwise: str) -> None:
        self._found[name] = found
        if not found and otherwise not in self._notes:
            self._notes.append(otherwise)
