"""The conformance suite for an adapter, with the requests and replies that a network loses."""

from __future__ import annotations

import contextlib
import itertools
import secrets
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._api.targets import open_backend
from saga_overlay.backend import Adapter, Attributes, Backend, OpenOptions, RequestError, Stat
from saga_overlay.testing._conformance import Conformance

_OLD: Final = {"a": b"old", "b": b"old", "gone": b"old"}
_NEW: Final = {"a": b"new", "b": b"new", "made": b"new"}
#: A write that got no answer holds its transaction up for two of these.
_LEASE: Final = 0.25


class AdapterConformance(Conformance):
    """Subclass it as ``Test...``, and define ``make_adapter``."""

    def make_adapter(self, tmp_path: Path) -> Adapter:
        """An adapter for a bucket that the tests may fill. Each test uses a prefix of its own."""
        raise NotImplementedError("define make_adapter(self, tmp_path)")

    def make_backend(self, tmp_path: Path) -> Backend:
        return _open(self.make_adapter(tmp_path), OpenOptions().lease)

    @pytest.mark.parametrize("commit", [True, False], ids=["commit", "rollback"])
    @pytest.mark.parametrize("loss", ["reply", "request", "late"])
    def test_each_write_gets_no_answer(self, tmp_path: Path, loss: str, commit: bool) -> None:
        """It took effect, never arrived, or arrives late. The outcome is whole, and is as told."""
        lossy = _Lossy(self.make_adapter(tmp_path))
        for n in self.sweep():
            backend = _open(lossy, _LEASE)
            with contextlib.closing(backend), sync.open_store(backend) as store:
                sync.apply_overlay(_OLD, store)
                lossy.lose(n, loss)
                with store.transaction() as tx:
                    for name, data in _NEW.items():
                        tx.write(name, data)
                    tx.delete("gone")
                    if not commit:
                        tx.publish()
                        tx.rollback()
                lost = lossy.deliver()
                assert store.recover().unresolved == ()
                assert dict(store.snapshot()) == (_NEW if commit else _OLD), lost
            if lost is None:
                break

    def test_a_write_that_lands_unanswered_is_rolled_back(self, tmp_path: Path) -> None:
        lossy = _Lossy(self.make_adapter(tmp_path))
        with contextlib.closing(_open(lossy, _LEASE)) as backend, sync.open_store(backend) as store:
            sync.apply_overlay(_OLD, store)
            lossy.lose(0, "reply", ending="/a", transient=False)
            with contextlib.suppress(so.StorageError), store.transaction() as tx:
                tx.write("a", b"new")
                tx.write("b", b"new")
            expected = b"old" if tx.result is None else b"new"
            assert (store.read("a"), store.read("b"), store.pending()) == (expected, expected, [])
            assert lossy.deliver() is not None


def _open(adapter: Adapter, lease: float) -> Backend:
    options = OpenOptions(lease=lease, storage_options={"root": secrets.token_hex(6)})
    return open_backend(adapter, options)


class _Lossy(Adapter):
    """Stands in front of an adapter, and leaves one of its writes without an answer."""

    def __init__(self, inner: Adapter) -> None:
        self._inner = inner
        self.unique_versions = inner.unique_versions
        self._plan: tuple[Iterator[int], str, str, bool] | None = None
        self._lost: str | None = None
        self._late: threading.Timer | None = None

    def lose(self, n: int, loss: str, *, ending: str = "", transient: bool = True) -> None:
        """Strike write number ``n``, among those whose key has this ending."""
        self._plan, self._lost = (itertools.count(-n), loss, ending, transient), None

    def deliver(self) -> str | None:
        """Wait for a late write, lose no more, and return the key that was struck."""
        self._plan = None
        if self._late is not None:
            self._late.join()
        return self._lost

    @property
    def location(self) -> str:
        return self._inner.location

    def head(self, key: str) -> Stat | None:
        return self._inner.head(key)

    def get(self, key: str, start: int, end: int) -> tuple[Stat, bytes] | None:
        return self._inner.get(key, start, end)

    def page(self, prefix: str, most: int, token: str | None) -> tuple[dict[str, Stat], str | None]:
        return self._inner.page(prefix, most, token)

    def put(self, key: str, data: bytes, attributes: Attributes, expect: str | None) -> str:
        self._strike(key, lambda: self._inner.put(key, data, attributes, expect))
        return self._inner.put(key, data, attributes, expect)

    def delete(self, key: str, expect: str | None) -> None:
        self._strike(key, lambda: self._inner.delete(key, expect))
        self._inner.delete(key, expect)

    def _strike(self, key: str, write: Callable[[], object]) -> None:
        def arrive() -> None:
            with contextlib.suppress(RequestError):
                write()

        if self._plan is None:
            return
        counter, loss, ending, transient = self._plan
        if key.endswith(ending) and next(counter) == 0:
            self._lost = key
            if loss == "reply":
                arrive()
            elif loss == "late":
                self._late = threading.Timer(_LEASE / 2, arrive)
                self._late.start()
            raise RequestError(None, "the connection broke", transient=transient)
