"""Cuts on the worst disk that the guarantees allow for. There, each flush can be seen to matter."""

import ast
import contextlib
import itertools
import re
import sys

import anyio
import pytest

import saga_overlay as so
from tests.campaign.effort import LONG, amount, chance_for, figures
from tests.campaign.power import cases
from tests.campaign.power.cases import QUICK, TORN, World, explained
from tests.campaign.power.weak_disk import LIBRARY, WeakDisk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fsync to be the flush")

CASES = cases.CASES | TORN
_FLUSHES = {
    "flush",
    "os.fsync",
    *(f"system.{name}" for name in ("flush", "flush_place", "flush_all", "send_all")),
}
#: Functions that only pass a flush on, so that it is their caller's.
_HELPER = re.compile("flush|subdirectory")


class Bench(contextlib.ExitStack):
    def __init__(self, folder, calls):
        super().__init__()
        self._calls, self._top = calls, folder / "top"

    def record(self, case):
        top, world = self._top, World()
        top.mkdir()
        anyio.run(case.prepare, top)
        disk = self.enter_context(WeakDisk(top, self._calls))
        with disk.running(case, world, record=True):
            anyio.run(case.act, top, world)
        return disk

    @contextlib.contextmanager
    def recovery(self, case, moment, *, record):
        """Recover and check what a process that died at ``moment`` has left."""
        world = World(moment.facts)
        with WeakDisk(self._top, self._calls, moment) as disk:
            with disk.running(case, world, record=record):
                case.survives(disk.top, world)
            yield disk

    def check(self, case, outcome):
        with explained(outcome), self.recovery(case, outcome.after_reboot(), record=False):
            pass


@pytest.fixture
def bench(scratch, calls):
    with Bench(scratch, calls) as made:
        yield made


def some(chance, items, *, quick, long):
    return chance.sample(items, min(len(items), amount(quick=quick, long=long)))


def label(case):
    return "weak disk, with torn renames" if case.tears else "weak disk"


def is_in_order(moment):
    """A store's journal and its files never both have changes that could be lost.

    So each record is on the disk before what it announces, and that before the next record.
    Not asked where renames tear: there the half of one that nothing depends on stays unflushed.
    """

    def is_evidence(change):
        unseals = ".sealed-" in change.paths[0] and not any(change.values.values())
        return unseals or change.paths[0].endswith(".journal")

    def mixes(root):
        changes = [c for c in moment.pending if any(path.startswith(root) for path in c.paths)]
        paths = [path for change in changes for path in change.paths]
        return any(".saga" not in path for path in paths) and any(map(is_evidence, changes))

    return not (mixes("/store/") or mixes("/mirror/"))


@pytest.mark.variants(quick=10, slow=8)
@pytest.mark.parametrize("name", CASES)
def test_a_cut_at_any_instant(bench, name):
    case, chance = CASES[name], chance_for(name)
    disk = bench.record(case)
    for moment in () if case.tears else disk.moments():
        assert is_in_order(moment), [*map(str, moment.pending)]
    for outcome in some(chance, disk.outcomes(chance), quick=10, long=200):
        bench.check(case, outcome)
        figures[f"{label(case)}: cuts in a transaction"] += 1


@pytest.mark.variants(quick=3, slow=3)
@pytest.mark.parametrize("first", ["kill", "cut"])
@pytest.mark.parametrize("name", CASES if LONG else [*QUICK, "torn-rollback", "torn-undoable"])
def test_a_cut_in_the_recovery(bench, name, first):
    """After a kill, what the dead process did not flush can still be lost."""
    case, chance = CASES[name], chance_for(name, first)
    disk = bench.record(case)
    if first == "kill":
        starts = list(disk.moments())
    else:
        starts = [outcome.after_reboot() for outcome in disk.outcomes(chance)]
    for start in some(chance, starts, quick=2, long=5):
        with bench.recovery(case, start, record=True) as recovered:
            for outcome in some(chance, recovered.outcomes(chance), quick=4, long=10):
                bench.check(case, outcome)
                figures[f"{label(case)}: cuts in the recovery from a {first}"] += 1


def flushing_lines():
    """Each line of the local backend that names one of the functions that flush."""
    return {
        (file.name, node.lineno)
        for file in LIBRARY.glob("*.py")
        if file.name != "_system.py"
        for function in ast.walk(ast.parse(file.read_text()))
        # That one is for other machines to see, and has its test in test_network.py.
        if isinstance(function, ast.FunctionDef) and function.name != "_show_journal"
        for node in ast.walk(function)
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in _FLUSHES
    }


@pytest.mark.campaign
def test_each_flush_matters(bench):
    """A flush is a line of the source, for one kind of file or directory."""

    def kind(flush):
        helpers = [*itertools.takewhile(lambda call: _HELPER.search(call[1]), flush.stack)]
        return flush.stack[: len(helpers) + 1], flush.what

    def loses_data(name, flushes):
        opened = disks[name].outcomes_without(flushes, chance_for(name))
        for outcome in chance_for(name).sample(opened, len(opened)):
            try:
                bench.check(CASES[name], outcome)
            except (AssertionError, so.SagaError):
                return True
        return False

    def breaks_order(name, flushes):
        return not (CASES[name].tears or all(map(is_in_order, disks[name].moments(flushes))))

    def prevents_twins(stack, what):
        """Two entries of one name, in two blocks of a directory. The weak disk has no blocks."""
        return (stack[-1][1], what) == ("before_naming", "a directory")

    def matters(uses):
        # The order is cheaper to check, and the damage is the better proof.
        for check in [loses_data, breaks_order] if LONG else [breaks_order, loses_data]:
            if any(check(*use) for use in uses.items()):
                figures[f"weak disk: flushes whose removal {check.__name__.replace('_', ' ')}"] += 1
                return True
        return False

    disks = {name: bench.record(case) for name, case in CASES.items()}
    found = {}
    for name, disk in sorted(disks.items(), key=lambda item: len(item[1].flushes)):
        for flush in disk.flushes:
            found.setdefault(kind(flush), {}).setdefault(name, set()).add(flush)
    reached = {(file, line) for stack, _ in found for file, _, line in stack}
    assert flushing_lines() - reached == set(), "no case gets to these flushes"
    idle = [key for key, uses in found.items() if not (prevents_twins(*key) or matters(uses))]
    assert idle == [], "nothing fails without these flushes"
