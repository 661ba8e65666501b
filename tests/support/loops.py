import functools
import inspect

import anyio
import pytest


def on_both_loops(test):
    """Run an async test on asyncio and on trio."""

    @functools.wraps(test)
    def run(*, loop, **fixtures):
        anyio.run(functools.partial(test, **fixtures), backend=loop)

    parameters = [*inspect.signature(test).parameters, "loop"]
    run.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in parameters]
    )
    del run.__wrapped__
    return pytest.mark.parametrize("loop", ["asyncio", "trio"])(run)
