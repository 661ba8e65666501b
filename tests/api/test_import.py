"""The engine is imported when it is first used."""

import subprocess
import sys

SCRIPT = """
import asyncio, atexit, sys
import saga_overlay as so

async def write():
    async with so.transaction(sys.argv[1]) as tx:
        await tx.write("a", b"new")

assert "saga_overlay._api" not in sys.modules and "Store" in dir(so) and not hasattr(so, "Stor")
atexit.register(lambda: asyncio.run(write()))
"""


def test_the_first_use_may_be_in_an_exit_handler(disk):
    result = subprocess.run([sys.executable, "-c", SCRIPT, disk.root], capture_output=True)
    assert (result.returncode, result.stderr, disk.files()) == (0, b"", {"a": b"new"})


def test_the_contract_of_backends_comes_with_the_package():
    code = "import saga_overlay; saga_overlay.backend.Backend"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_an_exit_handler_from_before_the_first_use_may_finish_what_is_open(disk):
    code = """if True:
        import asyncio, atexit, contextlib, sys
        import saga_overlay as so

        loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
        atexit.register(lambda: loop.run_until_complete(stack.aclose()))
        tx = loop.run_until_complete(stack.enter_async_context(so.transaction(sys.argv[1])))
        loop.run_until_complete(tx.write("a", b"new"))
    """
    result = subprocess.run([sys.executable, "-c", code, disk.root], capture_output=True)
    assert (result.returncode, result.stderr, disk.files()) == (0, b"", {"a": b"new"})
