"""Turns a blocking caller's arguments into those that the async API takes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import saga_overlay as so
from saga_overlay._api.streams import Bytes
from saga_overlay._runtime.bridge import Bridge
from saga_overlay._runtime.interrupts import Shield

_Inner = TypeVar("_Inner")

Data: TypeAlias = Bytes | os.PathLike[str] | Iterable[bytes]


class Blocking(Generic[_Inner]):
    """An object of the async API, and the bridge to the event loop that it belongs to."""

    def __init__(self, bridge: Bridge, inner: _Inner) -> None:
        self._bridge, self._inner = bridge, inner


@contextlib.contextmanager
def bridge_for(target: object = None) -> Iterator[Bridge]:
    """An open store is used on its own event loop, and so are the targets listed with it."""
    targets = target if isinstance(target, list | tuple) else [target]
    own = next((one._bridge for one in targets if isinstance(one, Blocking)), None)
    with Bridge("saga-overlay-sync") if own is None else contextlib.nullcontext(own) as bridge:
        yield bridge


def admit(bridge: Bridge, target: Any) -> Any:
    """A target, or a list of them, as async code behind the bridge can use it."""
    if isinstance(target, list | tuple):
        return [admit(bridge, one) for one in target]
    if isinstance(target, Blocking):
        return target._inner if target._bridge is bridge else target._inner._twin()
    if isinstance(target, so.Store):
        raise so.InvalidInputError("an async Store belongs to its event loop; pass its location")
    if isinstance(target, so.Draft):
        raise so.InvalidInputError("an async Draft belongs to its event loop; pass its ref")
    return target


def admit_source(source: Any) -> Any:
    """Only a store's backend is read, and that belongs to no event loop."""
    return source._inner if isinstance(source, Blocking) else source


def admit_each(bridge: Bridge, stores: Any) -> Any:
    """What is not a collection is left for the async call to refuse."""
    if isinstance(stores, str | bytes) or not isinstance(stores, Iterable):
        return stores
    return admit(bridge, list(stores))


def iterate(data: Any) -> Any:
    """Make a plain iterable async, without blocking the event loop. Other data passes through."""

    async def pieces(iterator: Iterator[bytes]) -> AsyncIterator[bytes]:
        end = object()
        while True:
            shield = Shield()
            try:
                piece: Any = await shield.thread(lambda: next(iterator, end))
            finally:
                shield.reraise()
            if piece is end:
                return
            yield piece

    if isinstance(data, Bytes | os.PathLike | Mapping) or not isinstance(data, Iterable):
        return data
    return pieces(iter(data))
