"""Gets a need for recovery to the application, past code that catches every exception."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from saga_overlay._model.errors import needs_recovery

_listeners: ContextVar[tuple[list[BaseException], ...]] = ContextVar("listeners", default=())


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Report an error that needs recovery to each :func:`listening` block, and raise it."""
    try:
        yield
    except BaseException as error:
        for heard in _listeners.get() if needs_recovery(error) else ():
            heard.append(error)
        raise


@contextlib.contextmanager
def listening() -> Iterator[list[BaseException]]:
    """A block that ends with the first such error, whatever became of it inside."""
    heard: list[BaseException] = []
    outer = _listeners.get()
    _listeners.set((*outer, heard))
    try:
        yield heard
    except BaseException as error:
        if not heard or needs_recovery(error):
            raise
        raise heard[0]  # noqa: B904 - it has a cause of its own
    finally:
        _listeners.set(outer)
    if heard:
        raise heard[0]
