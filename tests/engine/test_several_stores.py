"""Whatever fails or dies, the stores of one transaction end all old or all new."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._recovery import branch_resolver
from saga_overlay.backend import Verdict
from tests.services.proxy import Answer, Proxy
from tests.support.faults import Fault, fail
from tests.support.mirrors import NEW, OLD, Mirrors
from tests.support.processes import cli_json, die, killed_at_write, start, was_killed
from tests.support.reports import report_of, unsettled
from tests.support.sweeps import STRIDE, points
from tests.support.trees import Disk

with_a_bucket = pytest.mark.parametrize("kinds", ["local+s3", "s3+local"])
endings = pytest.mark.parametrize("ending", ["commit", "commit_with", "rollback"])


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(branch_resolver, "PAUSES", (0, 0, 0))


def survive(mirrors, side, fault):
    """Run with a fault in one store. What the caller is told must be what recovery ends with."""
    with mirrors.open() as stores:
        mirrors.hooks[side] = fault
        try:
            mirrors.transact(stores)
            told = "old" if mirrors.ending == "rollback" else "new"
        except so.StorageError:
            told = "old"
        except so.RecoveryRequiredError as error:
            assert fault.for_good, "one failure must not defeat the retries"
            assert list(error.recovery.stores) == mirrors.locations
            told = type(error).__name__
    if told in ("old", "new"):
        assert mirrors.state() == told, fault.fired
    state = mirrors.recover(first=random.Random(fault.fired).randrange(2))
    assert told == "InDoubtError" or state == ("new" if told == "new" else "old"), fault.fired
    assert [storage.leftovers() for storage in mirrors.storages] == [[], []], fault.fired
    return told


def sweep(tmp_path, kinds, ending, side, **how):
    outcomes = set()
    for n in points():
        mirrors, fault = Mirrors(tmp_path, kinds, ending=ending, lease=15), Fault(n, **how)
        outcomes.add(survive(mirrors, side, fault))
        if not fault.fired:
            break
    assert n > 15
    stuck = {"RollbackError"} | ({"InDoubtError"} if side == 0 and ending != "rollback" else set())
    expected = {"old"} | ({"new"} if ending != "rollback" else set())
    expected |= stuck if how["for_good"] else set()
    assert outcomes == expected if STRIDE == 1 else outcomes <= expected


faults = pytest.mark.parametrize(
    "how",
    [{"after": after, "for_good": good} for after in (False, True) for good in (False, True)],
    ids=["before-once", "before-for-good", "after-once", "after-for-good"],
)
sides = pytest.mark.parametrize("side", [0, 1], ids=["lead", "joined"])


@pytest.mark.variants(quick=8, slow=4)
@faults
@sides
@endings
def test_each_call_fails(tmp_path, ending, side, how):
    sweep(tmp_path, "local+local", ending, side, **how)


@pytest.mark.variants(slow=4)
@faults
@sides
@with_a_bucket
def test_each_call_fails_with_a_bucket(tmp_path, kinds, side, how):
    sweep(tmp_path, kinds, "commit", side, **how)


@pytest.mark.variants(slow=1)
@endings
def test_death_at_each_write_and_again_all_through_recovery(tmp_path, calls, ending):
    states = []
    for n in points():
        mirrors = Mirrors(tmp_path, "local+local", ending=ending)
        killed = killed_at_write(calls, n, mirrors.run)
        for m in itertools.count(n % 3, 7):
            if not killed_at_write(calls, m, lambda: mirrors.recover(m % 2)):  # noqa: B023
                break
        states.append(mirrors.recover())
        if not killed:
            break
    assert n > 60
    assert states == sorted(states, reverse=True)
    assert set(states) == ({"old"} if ending == "rollback" else {"old", "new"})


@sides
def test_one_store_alone_never_guesses(tmp_path, calls, side):
    """Wherever it dies, what one store settles by itself agrees with what both settle later."""
    seen = set()
    for n in points():
        mirrors = Mirrors(tmp_path, "local+local")
        killed = killed_at_write(calls, n, mirrors.run)
        with mirrors.open_one(side) as store:
            unresolved = report_of(store).unresolved
        alone = mirrors.storages[side].files()
        state = mirrors.recover()
        in_doubt = any(pending.state == "in-doubt" for pending in unresolved)
        assert alone == (NEW if in_doubt or state == "new" else OLD)
        seen.add((state, in_doubt))
        if not killed:
            break
    if STRIDE == 1:
        assert seen == set(itertools.product(["old", "new"], {False, side == 1}))


@pytest.mark.variants(quick=1, slow=1)
@with_a_bucket
def test_sigkill_at_random_moments(tmp_path, kinds):
    began = time.monotonic()
    assert not was_killed(start(Mirrors(tmp_path, kinds).run))
    span, rounds = time.monotonic() - began, max(48 // STRIDE, 8)
    everything = [Mirrors(tmp_path, kinds) for _ in range(rounds)]
    for mirrors in everything:
        pid = start(mirrors.run)
        time.sleep(random.uniform(0.2, 1) * span)
        os.kill(pid, signal.SIGKILL)
        was_killed(pid)
        mirrors.lease = 15
    with ThreadPoolExecutor(4) as pool:
        states = list(pool.map(lambda m: m.recover(random.randrange(2)), everything))
    assert "old" in states


def die_at_the_decision(mirrors, *, after, **options):
    def hook(name, args, proceed):
        if name == "decide" and args[1] is Verdict.COMMIT:
            proceed() if after else None
            die()
        return proceed()

    mirrors.hooks[0] = hook
    assert was_killed(start(lambda: mirrors.run(**options)))
    mirrors.hooks[0], mirrors.lease = None, 15


decided = pytest.mark.parametrize("committed", [False, True], ids=["undecided", "committed"])


@pytest.mark.variants(slow=1)
@decided
@with_a_bucket
def test_while_the_bucket_is_unreachable_the_disk_does_not_guess(tmp_path, kinds, committed):
    mirrors = Mirrors(tmp_path, kinds)
    die_at_the_decision(mirrors, after=committed)
    leads, final = kinds.startswith("local"), NEW if committed else OLD
    disk, bucket = mirrors.storages if leads else mirrors.storages[::-1]
    with Proxy(bucket.port) as proxy, bucket.open(proxy) as remote:
        proxy.rule = lambda request: Answer(403)
        with sync.open_store(disk.root) as store:
            [pending] = unsettled(store, stores=[remote])
            assert "403" in pending.recovery.rollback_failures[-1].message
            assert (disk.files(), bucket.files()) == (final if leads else NEW, NEW)
            # The lead's own files are free again. Those of a store in doubt are not.
            with contextlib.nullcontext() if leads else pytest.raises(so.RecoveryRequiredError):
                with store.transaction() as tx:
                    tx.append("log", b"4")
            with contextlib.nullcontext() if leads else pytest.raises(so.InDoubtError):
                assert store.snapshot() == final | {"log": final["log"] + b"4"}
    assert cli_json("status", disk.root)["exit_code"] == 4
    words = pending.recovery.command.split()[1:]
    answer = cli_json(*words, *bucket.flags())
    assert answer["committed" if committed else "rolled_back"] == [pending.id]
    assert bucket.files() == final
    assert disk.files() == final | ({"log": final["log"] + b"4"} if leads else {})
    assert (disk.leftovers(), bucket.leftovers()) == ([], [])


@decided
def test_the_same_job_run_again_heals_both(tmp_path, committed):
    mirrors = Mirrors(tmp_path, "local+local")
    die_at_the_decision(mirrors, after=committed)
    with mirrors.open() as (lead, other), lead.transaction() as tx:
        tx.append("log", b"!")
        tx.join(other).append("log", b"!")
    final = NEW if committed else OLD
    for storage in mirrors.storages:
        assert (storage.files(), storage.leftovers()) == (final | {"log": final["log"] + b"!"}, [])


@decided
def test_stores_that_were_moved_are_known_by_their_journals(tmp_path, committed):
    mirrors = Mirrors(tmp_path, "local+local")
    die_at_the_decision(mirrors, after=committed)
    for storage in mirrors.storages:
        storage.root = storage.root.rename(storage.root.with_suffix(".moved"))
    assert mirrors.recover(first=1) == ("new" if committed else "old")


@pytest.mark.parametrize(("resolve", "final"), [("keep-current", NEW), ("restore", OLD)])
def test_a_missing_decision_is_not_an_abort_and_only_a_person_supplies_one(
    tmp_path, resolve, final
):
    mirrors = Mirrors(tmp_path, "local+local")
    die_at_the_decision(mirrors, after=True)
    shutil.rmtree(mirrors.storages[0].root / ".saga")
    with mirrors.open() as (lead, other):
        [pending] = unsettled(other, stores=[lead])
        assert "has no decision" in pending.recovery.rollback_failures[-1].message
        assert unsettled(other, resolve=resolve, stores=[lead])
        assert unsettled(other, pending.id, resolve=resolve)
        assert mirrors.storages[1].files() == NEW
        assert not other.recover(pending.id, resolve=resolve, stores=[lead]).unresolved
    assert (mirrors.storages[1].files(), mirrors.storages[1].leftovers()) == (final, [])


def test_the_lead_keeps_its_decision_until_a_person_gives_the_other_store_up(tmp_path):
    mirrors = Mirrors(tmp_path, "local+local")
    die_at_the_decision(mirrors, after=True)
    with mirrors.open_one(0) as lead:
        [pending] = lead.pending()
        assert unsettled(lead, pending.id, resolve="keep-current")
        lead.gc(older_than=0, keep_last=0)
        # Another store does not stand in for the one that the journal names.
        assert unsettled(lead, stores=[Disk(tmp_path / "another").root])
        assert lead.recover(pending.id, resolve="keep-current").committed == (pending.id,)
    assert (mirrors.storages[0].files(), mirrors.storages[0].leftovers()) == (NEW, [])


def test_an_empty_mount_point_does_not_pass_for_a_store_that_has_ended(tmp_path):
    mirrors = Mirrors(tmp_path, "local+local")
    die_at_the_decision(mirrors, after=True)
    root = mirrors.storages[1].root
    away = root.rename(tmp_path / "unmounted")
    with mirrors.open() as (lead, empty):
        with lead.transaction() as tx:
            tx.write("replace", NEW["replace"])
            tx.join(empty).write("stray", b"")
        size = mirrors.storages[0].journal().stat().st_size
        [pending] = unsettled(lead, stores=[empty])
        assert "mounted" in pending.recovery.rollback_failures[0].message
        assert mirrors.storages[0].journal().stat().st_size == size
    shutil.rmtree(root)
    away.rename(root)
    assert mirrors.recover() == "new"


def test_a_copy_does_not_take_the_place_of_its_original(tmp_path):
    mirrors = Mirrors(tmp_path, "local+local")
    die_at_the_decision(mirrors, after=True)
    copy = shutil.copytree(mirrors.storages[1].root, tmp_path / "copy")
    with mirrors.open() as (lead, other):
        [pending] = unsettled(lead, stores=[copy, other])
        assert pending.recovery.store == str(copy)
        assert other.pending() == []


def test_a_store_that_was_only_read_does_not_report_a_rollback(tmp_path):
    mirrors = Mirrors(tmp_path, "local+local")
    mirrors.hooks[1] = lambda name, _, proceed: fail() if name == "finish" else proceed()
    with mirrors.open() as (lead, other):
        with lead.transaction() as tx:
            tx.write("copy", tx.join(other).read("log"))
        mirrors.hooks[1] = None
        assert other.recover() == so.RecoveryReport(swept=(tx.id,))
        assert (other.pending(), lead.read("copy")) == ([], b"1")


def test_a_lead_that_changes_nothing_keeps_its_decision_too(tmp_path):
    mirrors = Mirrors(tmp_path, "local+local")
    mirrors.hooks[1] = lambda name, args, go: die() if (name, *args[:1]) == ("decide", 1) else go()

    def child():
        with mirrors.open() as (lead, other), lead.transaction() as tx:
            tx.join(other).write("replace", b"new")

    assert was_killed(start(child))
    mirrors.hooks[1] = None
    with mirrors.open() as (lead, other):
        lead.run(lambda tx: tx.write("unrelated", b""))
        assert len(other.recover(stores=[lead]).committed) == 1
    assert mirrors.storages[1].files() == OLD | {"replace": b"new"}


def test_an_outside_edit_in_one_store_leaves_one_command_for_both(tmp_path):
    mirrors = Mirrors(tmp_path, "local+local")
    first, second = mirrors.storages
    with pytest.raises(so.RollbackError) as caught, sync.transaction(first.root) as tx:
        for files in (tx, tx.join(second.root)):
            files.write("replace", b"ours")
        tx.publish()
        second.fill({"replace": b"theirs"})
    recovery = caught.value.recovery
    assert (first.files(), recovery.store) == (OLD, str(second.root))
    assert [backup.destination for backup in recovery.backups] == [f"{second.root}/replace"]
    answer = cli_json(*recovery.command.split()[1:])
    assert answer["rolled_back"] == [tx.id]
    assert second.read_kept(answer["kept"][0]["location"]) == b"old"
    assert (second.files()["replace"], first.leftovers()) == (b"theirs", [])


def test_an_undo_finds_a_commit_that_died_before_its_history(tmp_path):
    mirrors = Mirrors(tmp_path, "local+local")
    die_at_the_decision(mirrors, after=True, undoable=True)
    with mirrors.open() as (lead, other):
        lead.undo(lead.pending()[0].id, stores=[other])
    assert mirrors.state() == "old"
