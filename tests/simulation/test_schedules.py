"""The quick part of the campaign, and the evidence that the simulation can be trusted.

Each runs the command, which fixes the hash seed for itself.
"""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation import guards
from tests.simulation.network import KINDS
from tests.simulation.scenarios import FILE, REGIMES, generate


def simulate(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "tests.simulation", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not done.stderr
    return done.returncode, done.stdout


def traces(output):
    """By seed."""
    _, *parts = re.split(r"(?m)^seed (\d+): ", output)
    return dict(zip(map(int, parts[::2]), parts[1::2], strict=True))


@pytest.mark.slow
def test_the_promises_hold_in_the_first_schedules():
    status, output = simulate("--schedules", 400)
    assert status == 0, output
    reached = [f"fault: {kind}" for kind in KINDS] + [f"regime: {name}" for name in REGIMES]
    reached += ["recovered: committed", "recovered: rolled back", "recovered: versions kept"]
    reached += ["files published by a copy"]
    reached += [
        f"transactions, {kind}: {outcome}"
        for kind in ("plain", "two stores", "resumed", "keyed", "in a draft", "out of a draft")
        for outcome in ("committed", "rolled back")
    ]
    assert [name for name in reached if f"  {name}\n" not in output] == []


@pytest.mark.slow
def test_a_seed_gives_one_trace_in_any_process_and_after_any_other_seed():
    seeds = range(30)
    forwards = traces(simulate("--seed", *seeds, PYTHONHASHSEED="1")[1])
    backwards = traces(simulate("--seed", *reversed(seeds), PYTHONHASHSEED="2")[1])
    assert forwards == backwards
    assert len(set(forwards.values())) == len(seeds)


def strikes(scenario, kind, pattern=None, leases=0):
    return any(
        fault.kind == kind
        and pattern in (None, fault.pattern)
        and fault.seconds >= leases * scenario.lease
        for fault in scenario.faults
    )


#: The schedules in which a guard can matter. Trying only these saves time.
PROMISING = {
    "grace-after-takeover": lambda s: strikes(s, "kill", FILE) and strikes(s, "delay", FILE, 1.5),
    "grace-after-unanswered-write": lambda s: strikes(s, "twice", FILE, 1),
    "lasting-abort": lambda s: s.regime == "slipped-write" and "round" in s.faults[0].pattern,
    "claim-rule": lambda s: sum(j.kind == "transact" and j.start < 0.05 for j in s.jobs) > 2,
    "verdict-deleted-last": lambda s: strikes(s, "kill", r"^DELETE .*\.saga"),
    "journal-deleted-first": lambda s: strikes(s, "kill", r"^DELETE .*\.saga"),
    "lease-check": lambda s: strikes(s, "pause", FILE, 3),
    "nonce-check": lambda s: strikes(s, "drop", FILE),
    "read-after-lost-reply": lambda s: strikes(s, "lose", r"^PUT .*record-") and strikes(s, "kill"),
}


@pytest.mark.variants(slow=1)
@pytest.mark.parametrize("guard", guards.names())
def test_taking_a_guard_out_gives_a_counter_example(guard):
    promising = (seed for seed in itertools.count() if PROMISING[guard](generate(seed)))
    for _ in range(20):
        seeds = itertools.islice(promising, 40)
        status, output = simulate("--without", guard, "--exit-first", "--seed", *seeds)
        if status:
            break
    seed, trace = traces(output).popitem()
    assert re.search(
        "BROKEN: (no serial order|the accounts|the last recovery|the history|.* in place)", trace
    )
    assert simulate("--seed", seed)[0] == 0
