"""A journal is untrusted input."""

import contextlib
import itertools
import os

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._model import limits
from tests.campaign.fuzz.framing import frame
from tests.support.processes import cli, crash, die, killed_at_write, start, was_killed
from tests.support.reports import report_of, unsettled
from tests.support.trees import Disk, exactly

OLD = {"aaaa": b"old a", "bbbb": b"old b"}


@pytest.fixture
def crashed(disk):
    disk.fill(OLD)
    crash(disk.root, lambda tx: [tx.write(path, b"new") for path in OLD])
    return disk


def forge(old, new):
    """An edit by someone who gets the checksums right."""

    def edit(data):
        assert old in data and len(old) == len(new)
        header, *lines = data.replace(old, new).splitlines()
        return frame(header, [line[9:] for line in lines])

    return edit


DAMAGE = {
    "cut-in-half": (lambda data: data[: len(data) // 2], "cut off"),
    "cut-at-a-line": (lambda data: data[: data.rindex(b"\n", 0, -1) + 1], "cut off"),
    "emptied": (lambda data: b"", "cut off"),
    "edited": (lambda data: data.replace(b'"path":"aaaa"', b'"path":"bbbb"'), "edited"),
    "crlf": (lambda data: data.replace(b"\n", b"\r\n"), "edited"),
    "newer": (lambda data: data.replace(b"format 2", b"format 3"), "format 3.*upgrade"),
    "newer-record": (forge(b'"batch","format":2', b'"batch","format":7'), "format 7.*upgrade"),
    "escapes": (forge(b'"path":"aaaa"', b'"path":"../a"'), r"'\.\.'"),
    "absolute": (forge(b'"path":"aaaa"', b'"path":"/a/a"'), "absolute"),
    "shared-slot": (forge(b'"slot":1', b'"slot":0'), "no sense"),
    "impossible-mode": (forge(b'"mode":420', b'"mode":-42'), "no sense"),
    "unknown-action": (forge(b'"replace"', b'"execute"'), "malformed"),
}


def assert_refused(disk, cause):
    before = exactly(disk.root), exactly(disk.root / ".saga")
    with sync.open_store(disk.root) as store:
        with pytest.raises(so.RecoveryRequiredError, match=cause), store.transaction() as tx:
            tx.write("aaaa", b"x")
        assert [item.state for item in store.pending()] == ["damaged"]
        assert [item.state for item in unsettled(store, resolve="keep-current")] == ["damaged"]
    assert (exactly(disk.root), exactly(disk.root / ".saga")) == before


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_journal_is_refused_and_nothing_changes(crashed, damage):
    edit, cause = DAMAGE[damage]
    journal = crashed.journal()
    intact = journal.read_bytes()
    journal.write_bytes(edit(intact))
    assert_refused(crashed, cause)
    journal.write_bytes(intact)
    with sync.open_store(crashed.root) as store:
        assert len(store.recover().rolled_back) == 1
    assert crashed.files() == OLD


@pytest.mark.parametrize("field", [b"args", b"result"])
def test_a_step_whose_json_is_malformed_is_damage(disk, field):
    step = so.Step("book", lambda _: 1, compensate=lambda _: None)
    crash(disk.root, lambda tx: (tx.write("aaaa", b"new"), tx.step(step, 1)), steps=[step])
    edit = forge(b'"%s":"1"' % field, b'"%s":"["' % field)
    disk.journal().write_bytes(edit(disk.journal().read_bytes()))
    assert_refused(disk, "malformed")


@pytest.mark.slow
def test_no_cut_and_no_flipped_bit_goes_unnoticed(crashed):
    journal = crashed.journal()
    intact = journal.read_bytes()
    with sync.open_store(crashed.root) as store:
        for n in range(len(intact)):
            for data in (intact[:n], intact[:n] + bytes([intact[n] ^ 1]) + intact[n + 1 :]):
                journal.write_bytes(data)
                assert [item.state for item in store.pending()] == ["damaged"], n


def test_an_oversized_journal_is_refused_without_being_read(crashed):
    os.truncate(crashed.journal(), limits.JOURNAL_BYTES + 1)
    done = cli("recover", crashed.root)
    assert (done.returncode, "larger than" in done.stdout) == (4, True)


@pytest.mark.parametrize("instead", [None, os.mkfifo, os.mkdir, lambda path: os.symlink("x", path)])
def test_backups_whose_journal_is_gone_are_not_swept(crashed, instead):
    journal = crashed.journal()
    journal.unlink()
    if instead:
        instead(journal)
    with sync.open_store(crashed.root) as store:
        assert [item.state for item in unsettled(store)] == ["damaged"]
    assert set(OLD.values()) <= set(Disk(crashed.root / ".saga").files().values())


def test_a_torn_tail_is_what_a_crash_leaves_and_is_ignored(crashed):
    with crashed.journal().open("ab") as file:
        file.write(b"0badf00d verdict comm")
    with sync.open_store(crashed.root) as store:
        assert len(store.recover().rolled_back) == 1
    assert crashed.files() == OLD


@pytest.mark.parametrize(("damage", "settled"), [("edited", True), ("newer", False)])
def test_a_person_can_set_a_damaged_journal_aside_but_not_a_newer_one(crashed, damage, settled):
    journal = crashed.journal()
    journal.write_bytes(DAMAGE[damage][0](journal.read_bytes()))
    done = cli("recover", crashed.root, "--id", journal.stem, "--keep-current")
    assert (done.returncode == 0, cli("status", crashed.root).returncode == 0) == (settled, settled)
    assert "rolled back" not in done.stdout
    assert set(crashed.files().values()) == {b"new"}
    assert set(OLD.values()) <= set(Disk(crashed.root / ".saga").files().values())


def test_a_tail_that_a_power_cut_zeroed_is_still_ours(disk):
    disk.fill({"log": b"1\n"})
    crash(disk.root, lambda tx: tx.append("log", b"section\n"))
    disk.fill({"log": b"1\nse\0\0\0"})
    with sync.open_store(disk.root) as store:
        assert len(store.recover().rolled_back) == 1
    assert disk.files() == {"log": b"1\n"}


@pytest.mark.parametrize("batch", [0, 1])
def test_damage_blocks_every_path_if_and_only_if_a_claim_is_lost(disk, batch):
    crash(disk.root, lambda tx: (tx.write("a", b"1"), tx.publish(), tx.write("b", b"1")))
    path = b'"path":"%c"' % b"ab"[batch]
    disk.journal().write_bytes(disk.journal().read_bytes().replace(path, path.upper()))
    with sync.open_store(disk.root) as store:
        with pytest.raises(so.RecoveryRequiredError):
            store.run(lambda tx: tx.read("b"))
        with contextlib.suppress(so.RecoveryRequiredError):
            store.run(lambda tx: tx.write("unrelated", b"x"))
    assert ("unrelated" in disk.files()) == (batch == 1)


def test_a_journal_that_is_half_set_aside_is_still_damaged(crashed, calls):
    def set_aside():
        with sync.open_store(crashed.root) as store:
            for item in store.pending():
                store.recover(item.id, resolve="keep-current")

    journal = crashed.journal()
    journal.write_bytes(DAMAGE["cut-at-a-line"][0](journal.read_bytes()))
    for n in itertools.count():
        if not killed_at_write(calls, n, set_aside):
            break
        with sync.open_store(crashed.root) as store:
            assert journal.stem not in report_of(store).rolled_back
    assert set(OLD.values()) <= set(Disk(crashed.root / ".saga").files().values())


def test_a_directory_left_in_a_slot_with_something_in_it_is_kept(disk):
    """Without a journal of its own, ext4 can leave one after a power cut."""
    with sync.open_store(disk.root) as store:
        disk.fill({f".saga/{'0' * 24}.1/file": b"someone's"})
        assert not store.recover().unresolved
        assert store.pending() == []
    assert list(Disk(disk.root / ".saga/kept").files().values()) == [b"someone's"]


def test_a_recoverer_does_not_vouch_for_a_batch_that_was_never_flushed(disk, calls):
    def work():
        with sync.transaction(disk.root, steps=[step]) as tx:
            tx.step(step)
            tx.write("a", b"new")
            with calls.once("fsync", before=die):
                tx.publish()

    step = so.Step("book", lambda _: None, compensate=lambda _: None)
    assert was_killed(start(work))
    (slot,) = (disk.root / ".saga").glob("*.0")
    slot.write_bytes(b"")  # As a power cut can leave it.
    with sync.open_store(disk.root, steps=[step]) as store:
        report = store.recover()
    assert (len(report.rolled_back), report.kept, disk.leftovers()) == (1, (), [])
