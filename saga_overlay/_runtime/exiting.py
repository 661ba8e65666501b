"""Holds the library's place among the handlers that run as the interpreter exits.

The last to be registered runs first. This is imported with the package, and the engine only when it
is used. So a handler that a program registers after its imports can still finish what it has open.
"""

import atexit
from collections.abc import Callable

handlers: list[Callable[[], None]] = []


@atexit.register
def _run() -> None:
    for handler in handlers:
        handler()
