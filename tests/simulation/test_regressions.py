"""What the simulation has found, written out so that no change to the generator loses it."""

import pytest

from tests.simulation import schedule
from tests.simulation.bucket import LARGE
from tests.simulation.network import Fault
from tests.simulation.sandbox import sandbox
from tests.simulation.scenarios import FILE, Job, Scenario

WRITE = ("write", "A/a", b"new")
SLOW = ("publish",), ("think", 6)
APPENDED = ("append", "A/a", b"er"), ("publish",)
FAIL = ("publish",), ("fail",)


def owner(*calls, **options):
    return Job("owner", "transact", calls=calls, options=options)


def recoverer(stores="A", start=0.0):
    return Job("recoverer", "recover", start, options={"stores": stores}, cue="fault 1")


def case(jobs, *faults, files=None, **options):
    files = {"A/a": b"old"} if files is None else files
    return Scenario(files, jobs, list(faults), latency=0.01, **options)


CASES = {
    "a write arrives in the second lease after its request broke off": case(
        [owner(WRITE, *FAIL)], Fault("owner", FILE, "twice", 1.7)
    ),
    "a copy for a backup arrives after its retry": case(
        [owner(("write", "A/a", b"new"), *FAIL)],
        Fault("owner", "^COPY", "lose"),
        Fault("owner", "^COPY", "delay", 1.0),
        Fault("owner", FILE, "delay", 1.5),
        files={"A/a": b"old".ljust(LARGE + 8)},
        dialect="gcs",
    ),
    "a restore of the same content gets no reply": case(
        [owner(("write", "A/a", b"old"), *FAIL)], Fault("owner", FILE, "drop", after=1)
    ),
    "a lease record arrives after a commit's cleanup": case(
        [owner(WRITE, ("think", 0.3))], Fault("owner", "^PUT .*owner-", "twice", 1.0)
    ),
    "a lease record arrives after the cleanup of an undoable commit": case(
        [owner(WRITE, undoable=True)], Fault("owner", "^PUT .*owner-", "twice", 1.0)
    ),
    "the cleanup of commit_with deletes the step and not the batch": case(
        [owner(WRITE, ("commit_with", "lands"))],
        Fault("owner", "^DELETE .*record-0", "403"),
        dialect="gcs",
    ),
    "a first record and a renewal arrive after the recovery": case(
        [
            owner(WRITE),
            Job("rival", "transact", 0.1, (("write", "A/a", b"rival"),), cue="fault 1"),
        ],
        Fault("owner", "^PUT .*(record|pack)-", "jam", 1.9),
        Fault("owner", "^PUT .*(record|pack)-", "doom", 0.3),
    ),
    "a first record and a renewal arrive long after the recovery, and their owner lives": case(
        [
            owner(WRITE),
            Job("rival", "transact", 0.1, (("delete", "A/a"),), cue="fault 1"),
        ],
        Fault("owner", "^PUT .*record-0", "jam", 4),
        resolve="restore",
        dialect="gcs",
        regime="lawless",
    ),
    "a first record and a renewal arrive long after the recovery, and their owner is dead": case(
        [owner(WRITE), Job("rival", "transact", 0.1, (("write", "A/a", b"rival"),), cue="fault 1")],
        Fault("owner", "^PUT .*record-0", "delay", 6),
        Fault("owner", "^PUT .*owner-", "delay", 6, after=1),
        Fault("owner", "^PUT .*owner-", "kill", after=1),
        resolve="restore",
        regime="lawless",
    ),
    "a joined store's first record arrives long after its recovery": case(
        [owner(("write", "B/a", b"new")), recoverer("B")],
        Fault("owner", "^PUT B.*record-0", "delay", 6),
        Fault("owner", "^PUT B.*record-0", "kill"),
        stores="AB",
        regime="lawless",
    ),
    "an undoable transaction moves a file away and back": case(
        [owner(("move", "A/a", "A/b"), ("move", "A/b", "A/a"), undoable=True)]
    ),
    "a resumer's first record arrives after another has taken over, and that one commits": case(
        [
            owner(WRITE, ("detach", 200)),
            Job("first", "resume", calls=(("write", "A/b", b"new"), ("think", 2)), cue="detach 1"),
            Job("second", "resume", 0.1, (("write", "A/c", b"new"),), cue="fault 1"),
        ],
        Fault("first", "^PUT .*record-", "jam", 1.9),
        Fault("second", "^PUT .*record-", "delay", 0.8),
    ),
    "a resumer's first record arrives after another has taken over, and that one is slow": case(
        [
            owner(WRITE, ("detach", 200)),
            Job("first", "resume", calls=(("write", "A/b", b"new"),), cue="detach 1"),
            Job("second", "resume", 0.1, (("write", "A/c", b"new"), *SLOW), cue="fault 1"),
        ],
        Fault("first", "^PUT .*record-", "jam", 1.9),
        Fault("second", "^PUT .*record-", "delay", 0.8),
    ),
    "a detach slips out after the rollback": case(
        [owner(WRITE, ("detach", 200)), recoverer()],
        Fault("owner", "^PUT .*record-1", "slip", 4),
        regime="slipped-write",
    ),
    "a write slips out after the lead alone was recovered": case(
        [owner(("write", "B/a", b"new"), ("publish",), WRITE), recoverer()],
        Fault("owner", "^PUT A/a", "slip", 4),
        stores="AB",
        regime="slipped-write",
    ),
    "a delete slips out as its recoverer cleans up": case(
        [owner(("delete", "A/a")), recoverer()],
        Fault("owner", FILE, "slip", 2.8),
        Fault("recoverer", "^PUT .*idle", "delay", 1.5),
        regime="slipped-write",
    ),
    "a restore of an earlier batch's version slips out": case(
        [owner(WRITE, ("publish",), ("delete", "A/a"), *FAIL), recoverer()],
        Fault("owner", FILE, "slip", 4, after=2),
        files={},
        regime="slipped-write",
    ),
    "a restore slips out, and the batch that it undoes had written the original content": case(
        [owner(*APPENDED, ("write", "A/a", b"old"), *FAIL), recoverer()],
        Fault("owner", FILE, "slip", 4, after=2),
        regime="slipped-write",
    ),
    "a restore slips out, and the append that it undoes had completed the original content": case(
        [
            owner(*APPENDED, ("write", "A/a", b"o"), ("publish",), ("append", "A/a", b"ld"), *FAIL),
            recoverer(),
        ],
        Fault("owner", FILE, "slip", 4, after=3),
        regime="slipped-write",
    ),
}


def replay(scenario):
    with sandbox():
        results = [schedule.run(seed, scenario, tracing=True) for seed in range(5)]
    for result in results:
        assert result.violations == [], "\n".join(result.trace)
        assert all(result.counts[f"fault: {fault.kind}"] for fault in scenario.faults)
    return [result.ledger for result in results]


def files_of(ledger):
    return {key: found.data for key, found in ledger.objects.items() if "/.saga/" not in key}


@pytest.mark.parametrize("name", CASES)
def test_the_promises_hold_when(name):
    replay(CASES[name])


@pytest.mark.parametrize("undoable", [False, True])
@pytest.mark.parametrize("files", [{}, {"A/a": b"old"}], ids=["create", "replace"])
def test_a_commit_stays_when_copies_of_its_journal_and_lease_arrive_long_after(files, undoable):
    scenario = case(
        [owner(WRITE, undoable=undoable)],
        Fault("owner", "^PUT .*(record-|pack-|owner-)", "twice", 6, times=3),
        files=files,
        regime="lawless",
    )
    for ledger in replay(scenario):
        [report] = ledger.reports
        assert (len(report.swept), report.rolled_back) == (1, ())
        assert (files_of(ledger), len(ledger.history)) == ({"A/a": b"new"}, undoable)
        assert any(".pack-" in key for key in ledger.objects) == bool(files)


#: Its renewals arrive after a rival has ended the transaction, and bring its lease record back.
HELD_UP = Fault("recoverer", "^PUT .*owner-", "jam", 7, after=2)


def test_a_recoverer_that_was_held_up_leaves_later_commits_alone():
    delete = ("delete", "A/a")
    scenario = case(
        [owner(delete), recoverer(), Job("rival", "transact", 2.5, (delete,), cue="fault 1")],
        Fault("owner", FILE, "kill"),
        Fault("owner", FILE, "drop"),
        HELD_UP,
        regime="lawless",
    )
    for ledger in replay(scenario):
        assert files_of(ledger) == {}


def test_a_recoverer_that_was_held_up_does_not_begin_the_journal_again():
    rival = Job("rival", "recover", 2.5, options={"stores": "A"}, cue="fault 1")
    scenario = case(
        [owner(("step",), ("step",)), recoverer(), rival],
        Fault("owner", "^PUT .*record-3", "kill"),
        HELD_UP,
        Fault("recoverer", "^PUT .*record-", "kill"),
        regime="lawless",
    )
    for ledger in replay(scenario):
        assert [report.unresolved for report in ledger.reports] == [(), ()]


def test_a_resumer_that_is_paused_and_taken_over_as_it_begins_is_told_the_outcome():
    scenario = case(
        [
            owner(WRITE, ("detach", 200)),
            Job("resumer", "resume", cue="detach 1"),
            Job("recoverer", "recover", options={"stores": "A"}, cue="fault 2"),
        ],
        Fault("owner", FILE, "twice", 0.5),
        Fault("resumer", "^LIST A/.saga/data/", "pause", 5, after=2),
        regime="long-pauses",
    )
    for ledger in replay(scenario):
        assert ("resume in resumer", False) in ledger.detached.told


def test_a_draft_whose_entry_arrives_long_after_its_rollback_can_be_mended():
    write = ("write", "D/a", b"new".ljust(LARGE + 8)), ("write", "D/b", b"new")
    scenario = case(
        [owner(*write, lead="D"), recoverer(start=0.5)],
        Fault("owner", "^PUT .*/paths/", "delay", 6),
        Fault("owner", "^PUT .*/paths/", "doom", 0.1),
        regime="lawless",
    )
    for ledger in replay(scenario):
        assert ["discard that file" in str(error) for error in ledger.errors] == [True]
        assert files_of(ledger) == {"A/a": b"old"}


#: Paused for a whole sweep, or again just after it has looked for a verdict.
PAUSES = {
    "once": [Fault("owner", "^PUT .*claim-1", "freeze", 1.9)],
    "twice": [
        Fault("owner", "^PUT .*claim-1", "freeze", 1.0),
        Fault("owner", "^GET .*round-0", "freeze", 0.9),
    ],
}


@pytest.mark.parametrize("pauses", PAUSES)
def test_an_owner_does_not_go_on_after_its_late_claim_was_swept(pauses):
    """A late renewal brings its lease back. Half a batch without a claim counts as settled."""
    first = ("write", "A/a", b"old"), ("publish",), ("think", 0.3)
    rival = ("write", "A/x", b"x"), ("publish",), ("think", 1.02), ("write", "A/y", b"y")
    scenario = case(
        [
            Job("first", "transact", 0, first),
            Job("owner", "transact", 0.15, (WRITE, ("write", "A/b", b"new"))),
            Job("rival", "transact", 0.05, rival, cue="fault 2"),
        ],
        Fault("owner", "^PUT .*owner-", "twice", 1.75, after=1),
        Fault("owner", "^PUT .*claim-1", "delay", 1.3),
        *PAUSES[pauses],
        Fault("owner", "^PUT A/b", "drop"),
        Fault("owner", "^PUT A/b", "kill"),
        files={"A/a": b"old", "A/b": b"old"},
    )
    with sandbox():
        results = [schedule.run(seed, scenario) for seed in range(10)]
    assert [result.violations for result in results] == [[]] * 10
    assert any(result.counts["error: TakenOverError"] for result in results)


def test_any_transaction_sweeps_a_journal_that_arrived_after_its_cleanup():
    calls = ("write", "A/x", b"x"), ("publish",), ("think", 1.2), ("write", "A/y", b"y")
    scenario = case(
        [owner(WRITE), Job("rival", "transact", 8, calls)],
        Fault("owner", "^PUT .*(record-|pack-|owner-)", "twice", 6, times=3),
        regime="lawless",
    )
    for ledger in replay(scenario):
        assert (ledger.reports[-1].swept, files_of(ledger)["A/a"]) == ((), b"new")
