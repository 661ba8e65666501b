"""Runs one schedule to its end, and judges it. Call it inside ``sandbox()``."""

import itertools
import traceback
from collections import Counter
from dataclasses import dataclass

from saga_overlay_backends.fsspec._drivers.base import PLAIN
from tests.simulation import checks
from tests.simulation.actors import Actor
from tests.simulation.bucket import DIALECTS, Bucket
from tests.simulation.driver import probed
from tests.simulation.kernel import StuckError, World
from tests.simulation.ledger import Ledger
from tests.simulation.network import Network
from tests.simulation.scenarios import REGIMES, Job, generate

_PAST_ANY_SKEW = 400.0


@dataclass
class Result:
    violations: list
    #: How often each thing happened, to show what the schedules reach.
    counts: Counter
    trace: list | None
    ledger: Ledger


def run(seed, scenario=None, *, tracing=False):
    """The seed chooses the timing, and the scenario too unless one is given."""
    scenario = scenario or generate(seed)
    memory = probed(dialect := DIALECTS[scenario.dialect])
    world, ledger = World(seed, tracing=tracing), Ledger()
    bucket = Bucket(world, dialect)
    for path, data in scenario.files.items():
        bucket.put(path, data, PLAIN)
    network = Network(
        world,
        bucket,
        lease=scenario.lease,
        faults=scenario.faults,
        latency=scenario.latency,
        unbounded=REGIMES[scenario.regime],
    )
    actors, faults, detaches = {}, itertools.count(1), itertools.count(1)

    def start(job):
        if job.process not in actors:
            actors[job.process] = Actor(job.process, network, ledger, memory)
            actors[job.process].on_detach = lambda: cue(f"detach {next(detaches)}")
        actors[job.process].start(job)

    def cue(event):
        for job in scenario.jobs:
            if job.cue == event:
                start(job)

    network.on_cancel = lambda process: actors[process.name].cancel()
    network.on_fault = lambda: cue(f"fault {next(faults)}")

    def play():
        world.run()
        if stuck := [process.name for process in world.processes if process.busy]:
            raise StuckError(f"{stuck} wait for ever")

    try:
        cue(None)
        play()
        needs_a_person = ledger.outside or scenario.regime == "lawless"
        options = {"stores": scenario.stores, "resolve": needs_a_person and scenario.resolve}
        start(Job("operator", "tidy", _PAST_ANY_SKEW, options=options))
        play()
        violations = list(checks.violations(scenario, ledger, bucket))
    except StuckError as error:
        violations = [f"the schedule does not end: {error}"]
        for process in world.processes:
            process.kill()
        world.run()
    violations += ["".join(traceback.format_exception(error)) for error in world.crashes]
    return Result(violations, _count(scenario, network, ledger), world.trace, ledger)


def _count(scenario, network, ledger):
    counts = Counter({f"fault: {kind}": n for kind, n in network.counts.items()})
    counts["requests"] = counts.pop("fault: requests", 0)
    counts["files published by a copy"] = network.copies
    counts.update([f"regime: {scenario.regime}", f"server: {scenario.dialect}"])
    counts.update(f"error: {type(error).__name__}" for error in ledger.errors)
    for attempt in ledger.attempts:
        said = {committed for _, committed in attempt.told}
        told = "committed" if True in said else "rolled back" if said else "outcome never told"
        stores = {path[0] for turn in attempt.turns for _, path, _ in turn.calls}
        kind = "resumed" if attempt.turns[1:] else "two stores" if len(stores) > 1 else "plain"
        verbs = {verb for turn in attempt.turns for verb, _, _ in turn.calls}
        kind = "keyed" if "key" in verbs else "in a draft" if "D" in stores else kind
        kind = "out of a draft" if verbs & {"apply", "discard"} else kind
        counts["snapshots" if attempt.id == "snapshot" else f"transactions, {kind}: {told}"] += 1
    for report in ledger.reports:
        counts["recovered: committed"] += len(report.committed)
        counts["recovered: rolled back"] += len(report.rolled_back)
        counts["recovered: versions kept"] += len(report.kept)
    return counts
