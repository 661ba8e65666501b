"""The calls whose blocking form is more than the async one behind the bridge."""

from __future__ import annotations

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import saga_overlay as so
from saga_overlay._api.once import Once
from saga_overlay._api.retries import Retries
from saga_overlay._model.paths import PathArg
from saga_overlay._runtime.bridge import Bridge
from saga_overlay.sync._arguments import Blocking
from saga_overlay.sync._streams import reading, writing

_T = TypeVar("_T")


def run(
    store: Blocking[Any],
    wrap: Callable[[Bridge, so.Transaction], Any],
    fn: Callable[[Any], _T],
    *,
    key: str | None,
    retries: int,
    **options: Any,
) -> _T:
    """``fn`` runs in the calling thread."""
    if inspect.iscoroutinefunction(fn):
        raise so.InvalidInputError("run() here takes a plain function, not an async one")
    attempts, once, bridge = Retries(retries), Once(key), store._bridge
    try:
        while True:
            try:
                with bridge.enter(store._inner._transaction(attempts, **options)) as tx:
                    if key is None:
                        return fn(wrap(bridge, tx))
                    if bridge.call(once.is_done, tx):
                        return cast(_T, once.result)
                    return cast(_T, bridge.call(once.record, tx, fn(wrap(bridge, tx))))
            except Exception as error:
                time.sleep(attempts.pause_after(error))
    except Exception as error:
        was_done = store._inner._was_done
        if once.may_have_lost_race(error) and bridge.call(was_done, once, options["wait_timeout"]):
            return cast(_T, once.result)
        raise


@contextlib.contextmanager
def open(files: Blocking[Any], path: PathArg, mode: str) -> Iterator[Any]:
    """It gives the standard library's file objects."""
    wrap: Any = reading if mode == "rb" else writing
    bridge = files._bridge
    with bridge.enter(files._inner.open(path, mode)) as handle, wrap(bridge, handle) as file:
        yield file
