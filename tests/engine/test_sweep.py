"""Fails every operation of a mixed transaction in turn, and of its recovery."""

import contextlib
import itertools
import os

import anyio
import pytest

import saga_overlay as so
from saga_overlay._recovery import branch_resolver
from saga_overlay_backends.local import LocalBackend
from tests.support.faults import BackendCalls, Fault
from tests.support.processes import die, killed_at_write, start, was_killed
from tests.support.scenario import Scenario
from tests.support.sweeps import STRIDE, points

when = pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
how_long = pytest.mark.parametrize("for_good", [False, True], ids=["once", "for-good"])
endings = pytest.mark.parametrize("ending", ["commit", "commit_with", "rollback"])
renames = pytest.mark.parametrize("exchange", [True, False], ids=["exchange", "links"])


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))


async def survive(scenario, target, hooks, fault):
    """Run under a fault, check what the caller was told, recover, and return the final state."""
    told = error = None
    async with scenario.open(target) as store:
        with hooks.hooked(fault):
            try:
                await scenario.transact(store)
                told = "old" if scenario.ending == "rollback" else "new"
            except so.RecoveryRequiredError as stuck:
                error = stuck
            except so.StorageError:
                told = "old"
    if told:
        assert scenario.state() == told, fault.fired
        await scenario.recover()
        assert scenario.state() == told, fault.fired
    else:
        assert fault.for_good, "one failure must not defeat the retries"
        assert os.path.isfile(error.recovery.location)
        await scenario.recover(error.recovery.transaction_id)
        assert not os.path.exists(error.recovery.location)
        assert scenario.state() == "old" or isinstance(error, so.InDoubtError), fault.fired
    assert scenario.storage.leftovers() == [], fault.fired
    return scenario.state() if told else type(error).__name__


@contextlib.contextmanager
def backend_of(scenario, hooks):
    backend = scenario.target
    if isinstance(backend, os.PathLike):
        backend = LocalBackend(backend)
    with contextlib.closing(backend):
        yield hooks.wrap(backend)


def expected_outcomes(ending, for_good):
    outcomes = {"old"} if ending == "rollback" else {"old", "new"}
    if for_good:
        outcomes |= {"RollbackError"} if ending == "rollback" else {"RollbackError", "InDoubtError"}
    return outcomes


@pytest.mark.variants(quick=3, slow=2)
@when
@how_long
@endings
@pytest.mark.parametrize("kind", ["local", "memory"])
@pytest.mark.asyncio
async def test_each_backend_call_fails(tmp_path, kind, ending, after, for_good):
    hooks, outcomes = BackendCalls(), set()
    for n in itertools.count():
        scenario, fault = (
            Scenario(tmp_path, kind, ending=ending),
            Fault(n, after=after, for_good=for_good),
        )
        with backend_of(scenario, hooks) as backend:
            outcomes.add(await survive(scenario, backend, hooks, fault))
        if not fault.fired:
            break
    assert n > 20
    assert outcomes == expected_outcomes(ending, for_good)


@pytest.mark.variants(quick=1, slow=1)
@when
@how_long
@pytest.mark.parametrize(
    ("ending", "exchange"), [("commit_with", True), ("rollback", True), ("rollback", False)]
)
@pytest.mark.asyncio
async def test_each_system_call_fails(tmp_path, calls, exchange, ending, after, for_good):
    calls.flags_work, outcomes = exchange, set()
    for n in points():
        scenario, fault = (
            Scenario(tmp_path, ending=ending),
            Fault(n, after=after, for_good=for_good),
        )
        outcomes.add(await survive(scenario, None, calls, fault))
        if not fault.fired:
            break
    assert n > 300
    expected = expected_outcomes(ending, for_good)
    assert outcomes == expected if STRIDE == 1 else outcomes <= expected


def settle(scenario):
    anyio.run(scenario.recover)
    assert scenario.storage.leftovers() == []
    return scenario.state()


@pytest.mark.variants(quick=1)
@renames
@endings
def test_death_at_each_write_and_again_all_through_recovery(tmp_path, calls, exchange, ending):
    calls.flags_work, states = exchange, []
    for n in points():
        scenario = Scenario(tmp_path, ending=ending)
        killed = killed_at_write(calls, n, lambda: anyio.run(scenario.run))  # noqa: B023
        # Each recoverer takes over from the last, and gets a little further before it dies.
        for m in itertools.count(n // STRIDE % 3, 3):
            if not killed_at_write(calls, m, lambda: anyio.run(scenario.recover)):  # noqa: B023
                break
        states.append(settle(scenario))
        if not killed:
            break
    assert n > 50
    # There is one commit instant: old up to it, and new from it on.
    assert states == sorted(states, reverse=True)
    assert set(states) == ({"old"} if ending == "rollback" else {"old", "new"})


def die_at_decision(scenario, *, after):
    hooks = BackendCalls()

    async def run():
        with backend_of(scenario, hooks) as backend:
            async with scenario.open(backend) as store:
                with hooks.once("decide", **{"after" if after else "before": die}):
                    await scenario.transact(store)

    assert was_killed(start(lambda: anyio.run(run)))


@renames
@pytest.mark.parametrize("decided", [False, True], ids=["undecided", "committed"])
def test_death_at_each_write_of_recovery(tmp_path, calls, exchange, decided):
    calls.flags_work = exchange
    for n in points():
        scenario = Scenario(tmp_path)
        die_at_decision(scenario, after=decided)
        killed = killed_at_write(calls, n, lambda: anyio.run(scenario.recover))  # noqa: B023
        assert settle(scenario) == ("new" if decided else "old")
        if not killed:
            break
    assert n > 20


@pytest.mark.variants(quick=1)
@when
@how_long
@pytest.mark.parametrize("decided", [False, True], ids=["undecided", "committed"])
def test_each_system_call_of_recovery_fails(tmp_path, calls, decided, after, for_good):
    async def recover(scenario, fault):
        async with scenario.open() as store:
            with (
                calls.hooked(fault),
                contextlib.suppress(so.StorageError, so.RecoveryRequiredError),
            ):
                await store.recover()
                assert scenario.state() == ("new" if decided else "old")

    for n in points():
        scenario, fault = Scenario(tmp_path), Fault(n, after=after, for_good=for_good)
        die_at_decision(scenario, after=decided)
        anyio.run(recover, scenario, fault)
        assert settle(scenario) == ("new" if decided else "old"), fault.fired
        if not fault.fired:
            break
    assert n > 50
