"""Reads damaged input in each way that a user can, and accepts only the documented errors."""

import contextlib
import io
import json
import sys

import anyio
import pytest

import saga_overlay as so
from saga_overlay._cli.main import main
from saga_overlay._cli.signals import Watchdog
from tests.campaign.fuzz import seeds

DOCUMENTED = (
    so.StorageError,
    so.InvalidInputError,
    so.NotFoundError,
    so.UnsupportedError,
    so.ConflictError,
    so.RecoveryRequiredError,
    so.IntegrityError,
    so.TransactionClosedError,
)
BUGS = {"AssertionError", "AttributeError", "IndexError", "KeyError", "MemoryError", "TypeError"}
BUGS |= {"JSONDecodeError", "OverflowError", "RecursionError", "UnicodeEncodeError", "ValueError"}
STEPS = ["--steps", f"{seeds.__name__}:STEPS"]


async def attempt(awaitable):
    """The result, or ``None`` after a documented error."""
    try:
        result = await awaitable
    except DOCUMENTED as error:
        # The library wraps whatever a backend raises, and a bug must not hide in that.
        if not isinstance(error.__cause__, OSError | so.SagaError | None):
            raise
        check_failures(getattr(error, "recovery", None))
        for pending in getattr(getattr(error, "report", None), "unresolved", ()):
            check_failures(pending.recovery)
        return None
    return result


def check_failures(recovery):
    """Nor may one hide in the report of a failed rollback."""
    for failure in recovery.rollback_failures if recovery else ():
        assert failure.type not in BUGS, failure


def command(*words):
    """Runs the command line in this process. Returns its exit code."""
    output, words = io.TextIOWrapper(io.BytesIO(), "utf-8"), [*map(str, words)]
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(io.TextIOWrapper(io.BytesIO(), "utf-8")),
        pytest.raises(SystemExit) as ended,
    ):
        patch.setattr(sys, "argv", ["saga-overlay", *words])
        patch.setattr(sys, "path", sys.path.copy())
        patch.setattr(Watchdog, "start", lambda *_: None)  # The signals stay pytest's.
        main()
    text = output.buffer.getvalue()
    assert ended.value.code in range(6)
    assert b"\x1b" not in text
    if "--json" in words:
        answer = json.loads(text)
        assert answer["exit_code"] == ended.value.code
        assert answer.get("error", {}).get("type") != "SagaError", answer
    return ended.value.code


async def use_the_store(sandbox, chance, id):
    """Whether all was settled in the end."""

    async def write(tx):
        await tx.append("log", await tx.read("a"))

    async def resume(store):
        async with store.resume(id, wait_timeout=0.2) as tx:
            await write(tx)

    async def use():
        target, other = chance.sample(sandbox.targets, 2) if turned else sandbox.targets
        async with so.open_store(target, steps=seeds.STEPS) as store:
            await attempt(store.pending())
            await attempt(store.snapshot(wait_timeout=0.05))
            if chance.random() < 0.3:
                await attempt(store.run(write, retries=0, wait_timeout=0.02))
            if chance.random() < 0.5:
                await attempt(resume(store))
            await attempt(store.recover(resolve=resolve, stores=[other]))
            for commit in await attempt(store.history()) or ():
                if not await attempt(store.undo(commit.id, wait_timeout=0.2)):
                    await attempt(store.undo(commit.id, stores=[other], wait_timeout=0.2))
            await attempt(store.recover(id, resolve="keep-current", stores=[other]))
            await attempt(store.gc(keep_last=0, older_than=0))
            return await store.pending() == []

    resolve, turned = chance.choice([None, "restore", "keep-current"]), chance.random() < 0.1
    with anyio.fail_after(30):
        return await attempt(use())


def use_the_commands(sandbox, chance, id):
    form, target = chance.choice([[], ["--json"]]), sandbox.target
    targets = chance.choice([[target], sandbox.targets])
    command("status", target, *form)
    command("recover", *targets, *STEPS, *chance.choice([[], ["--restore"]]), *form)
    command("history", target, *form)
    command("undo", *targets, "--id", id, *form)
    command("recover", *targets, *STEPS, "--id", id, "--keep-current", *form)
    command("gc", target, "--keep-last", 0, *form)
