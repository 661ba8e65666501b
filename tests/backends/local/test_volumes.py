"""Each file system gets the care that it needs, and no other."""

import os

import pytest

from saga_overlay import sync
from saga_overlay_backends.local import _marks
from saga_overlay_backends.local._volume import Volume, volume_of
from tests.support.processes import crash


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ext4", "ext4-without-journal", "xfs", "btrfs", "bindfs"])
def test_what_a_real_file_system_is_taken_for(mounts, kind):
    descriptor = os.open(mounts.bindfs() if kind == "bindfs" else mounts.image(kind), os.O_RDONLY)
    found = volume_of(descriptor)
    os.close(descriptor)
    assert found == Volume(tears=kind == "ext4-without-journal", remote=kind == "bindfs")


@pytest.mark.parametrize("coarse", [True, False])
@pytest.mark.parametrize("ending", ["commit", "rollback", "recovery"])
def test_on_a_coarse_clock_a_mark_is_left_before_the_journal_goes(
    disk, calls, monkeypatch, ending, coarse
):
    def marks():
        return {path.name for path in (disk.root / ".saga").glob("mark-*")}

    def hook(name, args, proceed):
        if name in ("ftruncate", "unlink"):  # The claims go by one of these.
            seen.append(marks())
        return proceed()

    monkeypatch.setattr(_marks, "are_needed", lambda _: coarse)
    with sync.open_store(disk.root) as store:
        store.run(lambda tx: tx.write("a", b"old"))
        first, seen = marks(), []
        store.run(lambda tx: tx.read("a"))
        assert marks() == first
        if ending == "recovery":
            crash(disk.root, lambda tx: tx.write("a", b"new"))
            with calls.hooked(hook):
                store.recover()
        else:
            with calls.hooked(hook), store.transaction() as tx:
                tx.write("a", b"new"), tx.publish()
                if ending == "rollback":
                    tx.rollback()
    assert (len(first), len(seen[-1]), seen[-1] != first) == (coarse, coarse, coarse)


def test_a_directory_that_was_refilled_in_its_draft_comes_back_with_its_files(disk, calls):
    """One cut took its name, and a second left it under the first name that recovery gave it."""
    disk.fill({"d/a": b"old"})
    calls.volume = Volume(tears=True)
    crash(disk.root, lambda tx: tx.delete("d", recursive=True))
    file, directory = (disk.journal().with_suffix(f".{slot}") for slot in (0, 1))
    file.rename(directory / "a")
    directory.rename(f"{directory}.draft")
    with sync.open_store(disk.root) as store:
        assert store.recover().rolled_back
    assert (disk.files(), disk.leftovers()) == ({"d/a": b"old"}, [])


def test_recovery_sweeps_a_half_made_spare_that_outlived_its_journal(disk):
    with sync.open_store(disk.root) as store:
        store.run(lambda tx: tx.write("a", "a"))
        (disk.root / ".saga" / f"{'0' * 24}.0.draft").write_text("old")
        store.recover()
    assert disk.leftovers() == []
