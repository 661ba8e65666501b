"""Life beside a daemon that appends, a watcher, and make."""

import contextlib
import ctypes
import os
import struct
import subprocess
import sys
import time

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.processes import cli, crash, die, start, was_killed
from tests.support.reports import unsettled

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs leases or inotify")
tails = pytest.mark.parametrize("ours", [b"ours\n", b"long" * 20_000], ids=["journal", "slot"])

DAEMON = """
import itertools, sys, time
with open(sys.argv[1], "ab", buffering=0) as log:
    for n in itertools.count():
        log.write(b"daemon %d\\n" % n)
        if n == 0:
            print(flush=True)
        time.sleep(0.0005)
"""


@pytest.fixture
def store(disk, calls):
    disk.fill({"log": b"old\n", "d/a": b"old"})
    with sync.open_store(disk.root) as store:
        yield store


@pytest.fixture
def log(disk):
    return disk.root / "log"


def they_append(path):
    with path.open("ab") as file:
        file.write(b"theirs\n")


def test_appends_commit_beside_a_busy_daemon(store, log):
    with subprocess.Popen([sys.executable, "-c", DAEMON, log], stdout=subprocess.PIPE) as daemon:
        try:
            daemon.stdout.readline()
            for n in range(30):
                with store.transaction() as tx:
                    tx.append("log", f"ours {n}\n")
        finally:
            daemon.kill()
    lines = log.read_text().splitlines()[1:]
    theirs = [line for line in lines if not line.startswith("ours")]
    assert [line for line in lines if line.startswith("ours")] == [f"ours {n}" for n in range(30)]
    assert theirs == [f"daemon {n}" for n in range(len(theirs))]


@tails
def test_an_append_commits_between_two_of_theirs(store, disk, log, calls, ours):
    def meddle():
        they_append(log)

    with calls.once("write", before=meddle, after=meddle), store.transaction() as tx:
        tx.append("log", ours)
    assert (log.read_bytes(), disk.leftovers()) == (b"old\ntheirs\n" + ours + b"theirs\n", [])


@tails
@pytest.mark.parametrize("crashes", [False, True])
def test_ours_is_cut_off_after_theirs(store, disk, log, calls, ours, crashes):
    with calls.once("write", before=lambda: they_append(log)):
        if crashes:
            crash(disk.root, lambda tx: tx.append("log", ours))
            assert store.recover().rolled_back
        else:
            with store.transaction() as tx:
                tx.append("log", ours), tx.publish(), tx.rollback()
    assert (log.read_bytes(), disk.leftovers()) == (b"old\ntheirs\n", [])


@pytest.mark.parametrize("crashes", [False, True])
def test_ours_is_not_cut_from_under_theirs(store, disk, log, crashes):
    if crashes:
        crash(disk.root, lambda tx: tx.append("log", b"ours\n"))
        they_append(log)
    else:
        with pytest.raises(so.RollbackError), store.transaction() as tx:
            tx.append("log", b"ours\n"), tx.publish(), they_append(log), tx.rollback()
    assert unsettled(store)
    assert store.recover(resolve="keep-current").rolled_back
    assert log.read_bytes() == b"old\nours\ntheirs\n"


@pytest.mark.parametrize("found", [b"ours\ntheirs\n", b"\0\0\0\0\0theirs\n", b"theirs\nou"])
def test_a_tail_among_theirs_is_reported_even_if_a_power_cut_took_the_seal(store, disk, log, found):
    crash(disk.root, lambda tx: tx.append("log", b"ours\n"))
    next((disk.root / ".saga").glob("*.sealed-*")).unlink()
    log.write_bytes(b"old\n" + found)
    assert unsettled(store)
    assert log.read_bytes() == b"old\n" + found


def test_a_crash_before_the_seal_leaves_a_live_log_free(store, disk, log, calls):
    def child():
        with sync.open_store(disk.root) as own, calls.once("fsync", before=die):
            own.run(lambda tx: tx.append("log", b"ours\n"))

    assert was_killed(start(child))
    they_append(log)
    assert store.recover().rolled_back
    assert log.read_bytes() == b"old\ntheirs\n"


@linux
def test_an_append_that_arrives_during_the_cut_waits_for_it(store, log, calls):
    def race():
        command = ["sh", "-c", 'echo; echo theirs >> "$0"', log]
        rivals.append(rival := subprocess.Popen(command, stdout=subprocess.PIPE))
        rival.stdout.readline()
        with contextlib.suppress(subprocess.TimeoutExpired):
            rival.wait(0.1)

    rivals = []
    with store.transaction() as tx:
        tx.append("log", b"ours\n"), tx.publish()
        with calls.once("ftruncate", before=race):
            tx.rollback()
    rivals[0].communicate()
    assert log.read_bytes() == b"old\ntheirs\n"


@linux
def test_nothing_is_cut_while_a_program_could_append_at_any_instant(store, log):
    with log.open("ab"), pytest.raises(so.RollbackError), store.transaction() as tx:
        tx.append("log", b"ours\n"), tx.publish(), tx.rollback()
    assert log.read_bytes() == b"old\nours\n"
    with log.open("rb"):  # A reader is no reason to refuse.
        assert store.recover().rolled_back
    assert log.read_bytes() == b"old\n"


@pytest.mark.parametrize("when", ["before", "after"])
def test_undo_never_takes_their_append_along(store, log, calls, when):
    with calls.once("write", **{when: lambda: they_append(log)}):
        with store.transaction(undoable=True) as tx:
            tx.append("log", b"ours\n")
    found = log.read_bytes()
    with pytest.raises(so.ConflictError):
        store.undo(tx.id)
    assert log.read_bytes() == found


@linux
def test_undo_does_not_leave_a_daemon_writing_to_a_deleted_file(store, log):
    with log.open("ab"):
        with store.transaction(undoable=True) as tx:
            tx.append("log", b"ours\n")
        with pytest.raises(so.ConflictError, match="open for writing"):
            store.undo(tx.id)
    store.undo(tx.id)
    assert log.read_bytes() == b"old\n"


def commit(store, disk, look):
    with store.transaction() as tx:
        # Streamed, so that the file is made well before it comes into view.
        with tx.open("d/a", "wb") as file:
            file.write(b"new" * 1_000_000)
        look()


def rollback(store, disk, look):
    with store.transaction() as tx:
        tx.write("d/a", b"new"), tx.publish(), look(), tx.rollback()


def undelete(store, disk, look):
    with store.transaction() as tx:
        tx.delete("d/a"), tx.publish(), look(), tx.rollback()


def recovery(store, disk, look):
    crash(disk.root, lambda tx: tx.write("d/a", b"new"))
    look()
    store.recover()


def restore(store, disk, look):
    crash(disk.root, lambda tx: tx.write("d/a", b"new"))
    disk.fill({"d/a": b"theirs"})
    look()
    store.recover(resolve="restore")


def undo(store, disk, look):
    with store.transaction(undoable=True) as tx:
        tx.write("d/a", b"new")
    look()
    store.undo(tx.id)


changes = pytest.mark.parametrize("change", [commit, rollback, undelete, recovery, restore, undo])


@linux
@changes
@pytest.mark.parametrize("exchanges", [True, False])
def test_a_watchers_last_event_is_that_the_file_has_arrived(disk, calls, change, exchanges):
    moved_from, moved_to, created, deleted = 0x40, 0x80, 0x100, 0x200
    disk.fill({"log": b"old\n", "d/a": b"old"})
    libc, calls.flags_work = ctypes.CDLL(None), exchanges
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as watch:
        mask = moved_from | moved_to | created | deleted
        assert libc.inotify_add_watch(watch.fileno(), bytes(disk.root / "d"), mask) > 0
        with sync.open_store(disk.root) as store:
            change(store, disk, lambda: None)
        # Each is for "a", whose name is padded to 16 bytes.
        *_, (_, last, _, _, name) = struct.iter_unpack("iIII16s", watch.read(1 << 16))
    assert (name.rstrip(b"\0"), last in (moved_to, created)) == (b"a", True)


@changes
def test_a_file_is_newer_than_what_was_built_from_its_predecessor(store, disk, tmp_path, change):
    def build():
        time.sleep(0.02)  # Past a tick of the kernel's clock.
        (tmp_path / "built").touch()

    change(store, disk, build)
    assert (disk.root / "d/a").stat().st_mtime_ns > (tmp_path / "built").stat().st_mtime_ns


def test_a_rollback_leaves_the_time_of_what_never_looked_different(store, disk, log):
    for path in (log, disk.root / "d/a"):
        os.utime(path, (1, 1))
    with store.transaction() as tx:
        tx.write("d/a", b"old"), tx.publish(), tx.write("log", b"new"), tx.rollback()
    assert log.stat().st_mtime == (disk.root / "d/a").stat().st_mtime == 1


def test_the_repair_for_a_log_that_is_only_open_does_not_keep_the_line(disk):
    disk.fill({"log": b"old\n"})
    with open(disk.root / "log", "a"):
        with pytest.raises(so.RollbackError, match="close it") as caught:
            with sync.transaction(disk.root) as tx:
                tx.append("log", "aborted\n")
                tx.publish()
                raise KeyError
        repair = caught.value.recovery.command.split()[1:]
        assert cli(*repair).returncode == 4
    assert cli(*repair).returncode == 0
    assert disk.files() == {"log": b"old\n"}
