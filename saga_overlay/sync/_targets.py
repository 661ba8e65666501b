"""Takes a blocking caller's targets to the event loop that is to use them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import saga_overlay as so
from saga_overlay._runtime.bridge import Bridge, open_bridge


class Opened:
    """A store, and the event loop that it belongs to."""

    def __init__(self, bridge: Bridge, store: so.Store) -> None:
        self._bridge, self._call, self._store = bridge, bridge.call, store


@contextlib.contextmanager
def reach(target: Any) -> Iterator[tuple[Bridge, Any]]:
    """An open store is used on its own event loop, and so are the targets listed with it."""
    targets = target if isinstance(target, list | tuple) else [target]
    own = next((one._bridge for one in targets if isinstance(one, Opened)), None)
    with open_bridge() if own is None else contextlib.nullcontext(own) as bridge:
        admitted = [admit(bridge, one) for one in targets]
        yield bridge, admitted if targets is target else admitted[0]


def admit(bridge: Bridge, target: Any) -> Any:
    """A target as async code behind ``bridge`` can use it."""
    if isinstance(target, Opened):
        return target._store if target._bridge is bridge else target._store._twin()
    if isinstance(target, so.Store):
        raise so.InvalidInputError("an async Store belongs to its event loop; pass its location")
    return target


def admit_each(bridge: Bridge, stores: Any) -> Any:
    """What is not a collection is left for the async call to refuse."""
    if isinstance(stores, str | bytes) or not isinstance(stores, Iterable):
        return stores
    return [admit(bridge, one) for one in stores]
