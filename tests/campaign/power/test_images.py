"""Power cuts on real file systems."""

import functools
import itertools

import anyio
import pytest

from saga_overlay_backends.local import _system
from tests.campaign.effort import LONG, amount, chance_for, figures
from tests.campaign.power.cases import CASES, QUICK, TORN, World
from tests.campaign.power.machine import NEIGHBOURS, Machine
from tests.support.mounts import Mounts
from tests.support.processes import killed_at_write

KINDS = ["ext4", "xfs", "btrfs", "ext4-without-journal"]

TEARING = ["commit", "rollback", "undoable", "contested", "refilled-rollback", "torn-no-links"]
TEARING += ["links", "rotated"]


@pytest.fixture
def boot(scratch, calls):
    def make(kind, name):
        return Machine(mounts, calls, kind, mounts.image(kind), (CASES | TORN)[name])

    with Mounts(scratch) as mounts:
        yield make


def survives(machine, world, when="in a transaction"):
    machine.case.survives(machine.top, world)
    figures[f"{machine.kind}: cuts {when}"] += 1


def act(machine, check, **options):
    machine.prepare()
    with machine.cutting(world := World(), check, **options):
        anyio.run(machine.case.act, machine.top, world)


def recover(machine, world, when, **options):
    with machine.cutting(world, functools.partial(survives, when=when), **options):
        machine.case.survives(machine.top, world)


@pytest.mark.variants(quick=1, slow=None)
@pytest.mark.parametrize(
    ("kind", "name"),
    list(
        itertools.product(KINDS, CASES) if LONG else zip(KINDS, [*QUICK[1:], "commit"], strict=True)
    ),
)
def test_a_cut_after_each_step(boot, kind, name):
    machine, chance = boot(kind, name), chance_for(kind, name)
    # On btrfs a flush takes along only what belongs to the file or directory.
    busy = NEIGHBOURS["state" if kind == "btrfs" else "log"]
    act(machine, survives, chosen=lambda: LONG or chance.random() < 0.4)
    if name in [*QUICK, "rollback", "first-append", "undo"]:
        act(machine, survives, neighbour=busy, chosen=lambda: LONG or chance.random() < 0.1)


@pytest.mark.parametrize("name", QUICK[1:] if LONG else ["commit"])
@pytest.mark.parametrize("kind", KINDS if LONG else ["xfs"])
def test_a_cut_after_each_step_of_the_recovery_from_a_cut(boot, kind, name):
    """The first cut comes after every eighth flush."""
    machine, chance, flushes = boot(kind, name), chance_for(kind, name), itertools.count()

    def check(again, world):
        when, busy = "in the recovery from a cut", NEIGHBOURS["state"]
        recover(again, world, when, neighbour=busy, chosen=lambda: LONG or chance.random() < 0.1)

    act(machine, check, chosen=lambda: next(flushes) % 8 == 6)


@pytest.mark.parametrize("name", ["rollback", "undoable"] if LONG else ["undoable"])
@pytest.mark.parametrize("kind", KINDS if LONG else ["ext4"])
def test_a_cut_in_the_recovery_from_a_kill(boot, calls, kind, name):
    """What the dead process did not flush can still be lost."""
    machine, chance = boot(kind, name), chance_for(kind, name)
    work, stride = functools.partial(anyio.run, machine.case.act), amount(quick=25, long=9)
    for n in itertools.count(chance.randrange(stride), stride):
        machine.prepare()
        if not killed_at_write(calls, n, functools.partial(work, machine.top, World())):
            break
        recover(
            machine,
            World(),
            "in the recovery from a kill",
            chosen=lambda: LONG or chance.random() < 0.5,
        )


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_cut_does_lose_what_was_not_flushed(boot, monkeypatch, kind):
    def told_new(machine, world):
        if "new" in world:
            machine.case.survives(machine.top, world)

    machine = boot(kind, "commit")
    monkeypatch.setattr(_system, "flush", lambda _: None)
    monkeypatch.setattr(_system, "send_all", lambda _: None)
    with pytest.raises(AssertionError):
        for _ in range(5):  # Now and then the kernel writes everything out by itself.
            act(machine, told_new)


@pytest.mark.parametrize("neighbour", NEIGHBOURS if LONG else ["root"])
@pytest.mark.parametrize("name", TEARING if LONG else ["commit"])
def test_without_a_journal_whichever_half_of_a_rename_is_flushed(boot, name, neighbour):
    machine, chance = boot("ext4-without-journal", name), chance_for(name)
    check = functools.partial(survives, when="beside each kind of neighbour")
    act(
        machine,
        check,
        neighbour=NEIGHBOURS[neighbour],
        chosen=lambda: LONG or chance.random() < 0.25,
    )
