"""Another program changes something at the worst moment."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.faults import WRITES, fail, raising
from tests.support.processes import crash
from tests.support.trees import Disk, exactly

OLD = {"d/a": b"old a", "d/b": b"old b", "d/c": b"old c"}


@pytest.fixture
def store(disk, calls):
    disk.fill(OLD)
    with sync.open_store(disk.root) as store:
        yield store


def replace_all(store, then=lambda: None):
    with store.transaction() as tx:
        for path in OLD:
            tx.write(path, b"new")
        tx.publish()
        then()


def edit_in_place(path):
    """With the same size and modification time, so that only the content shows it."""
    before = path.stat()
    path.write_bytes(b"their")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_by_rename(path):
    path.with_name("tmp").write_bytes(b"their")
    path.with_name("tmp").rename(path)


def turn_into_folder(path):
    path.unlink()
    path.mkdir()
    (path / "x").write_bytes(b"their")


def turn_into_link(path):
    path.unlink()
    path.symlink_to("a")


EDITS = [
    edit_in_place,
    edit_by_rename,
    turn_into_folder,
    turn_into_link,
    Path.unlink,
    lambda path: path.chmod(0o600),
]


def expected_after(edit, disk, tmp_path):
    twin = shutil.copytree(disk.root, tmp_path / "twin")
    edit(twin / "d/b")
    return exactly(twin)


def test_the_second_of_three_swaps_fails_and_a_later_write_lands(store, disk, calls):
    with calls.once("rename_with", nth=2, before=fail), pytest.raises(so.StorageError, match="d/b"):
        replace_all(store)
    assert (disk.files(), disk.leftovers()) == (OLD, [])
    with store.transaction() as tx:
        tx.write("unrelated", b"x")
    assert disk.files() == OLD | {"unrelated": b"x"}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("nth", [1, 2], ids=["before-the-check", "between-check-and-swap"])
def test_an_edit_just_before_the_swap_stays_live(store, disk, calls, tmp_path, edit, nth):
    expected = expected_after(edit, disk, tmp_path)
    with (
        calls.once("rename_with", nth=nth, before=lambda: edit(disk.root / "d/b")),
        pytest.raises(so.ConflictError) as caught,
    ):
        replace_all(store)
    assert (caught.value.reason, caught.value.paths) == (so.ConflictReason.DRIFT, ("d/b",))
    assert (exactly(disk.root), disk.leftovers()) == (expected, [])


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_just_before_a_delete_stays_live(store, disk, calls, tmp_path, edit):
    expected = expected_after(edit, disk, tmp_path)
    with (
        calls.once("rename", before=lambda: edit(disk.root / "d/b")),
        pytest.raises(so.ConflictError),
        store.transaction() as tx,
    ):
        tx.delete("d/b")
    assert (exactly(disk.root), disk.leftovers()) == (expected, [])


@pytest.mark.parametrize("edit", EDITS[1:])
@pytest.mark.parametrize("when", ["after-the-swap", "during-the-undo"])
def test_a_later_edit_stays_live_with_the_old_version_in_the_artifact(
    store, disk, calls, tmp_path, edit, when
):
    expected = expected_after(edit, disk, tmp_path)
    if edit is EDITS[-1]:
        expected["d/b"] = expected["d/b"][0], b"new"
    nth, then = (3, lambda: None) if when == "after-the-swap" else (5, raising(KeyError()))
    with (
        calls.once("rename_with", nth=nth, before=lambda: edit(disk.root / "d/b")),
        pytest.raises(so.RollbackError) as caught,
    ):
        replace_all(store, then)
    [backup] = caught.value.recovery.backups
    assert Path(backup.backup).read_bytes() == b"old b"
    assert exactly(disk.root) == expected


@pytest.mark.parametrize("error", [OSError(errno.EIO, "lost"), KeyboardInterrupt()])
def test_a_swap_that_lands_and_then_raises_is_undone(store, disk, calls, error):
    with (
        calls.once("rename_with", nth=2, after=raising(error)),
        pytest.raises(so.StorageError if isinstance(error, OSError) else KeyboardInterrupt),
    ):
        replace_all(store)
    assert (disk.files(), disk.leftovers()) == (OLD, [])


def test_a_file_created_just_before_ours_is_never_deleted(store, disk, calls):
    with (
        calls.once("rename_with", before=lambda: disk.fill({"new": b"same"})),
        pytest.raises(so.ConflictError),
        store.transaction() as tx,
    ):
        tx.write("new", b"same")
    assert disk.files() == OLD | {"new": b"same"}


def test_an_append_just_before_ours_stays_and_ours_goes_if_we_had_read_the_file(store, disk, calls):
    def append():
        with (disk.root / "d/a").open("ab") as file:
            file.write(b" theirs")

    with calls.once("write", before=append), pytest.raises(so.ConflictError):
        with store.transaction() as tx:
            tx.append("d/a", b" after %d bytes" % len(tx.read("d/a")))
    assert (disk.files(), disk.leftovers()) == (OLD | {"d/a": b"old a theirs"}, [])


def test_a_file_put_into_a_directory_that_is_being_removed_stays(store, disk, calls):
    with (
        calls.once("rename", nth=4, before=lambda: disk.fill({"d/theirs": b"x"})),
        pytest.raises(so.ConflictError),
        store.transaction() as tx,
    ):
        tx.delete("d", recursive=True)
    assert (disk.files(), disk.leftovers()) == (OLD | {"d/theirs": b"x"}, [])


def test_a_write_through_an_open_descriptor_is_kept_and_not_deleted(store, disk, caplog):
    with (disk.root / "d/a").open("ab", buffering=0) as file:
        replace_all(store, lambda: file.write(b" and theirs"))
    [kept] = (disk.root / ".saga/kept").glob("*/*")
    assert kept.read_bytes() == b"old a and theirs"
    assert str(kept) in caplog.text


def swap_away(path, to):
    path.rename(to)
    path.mkdir()
    (path / "b").write_bytes(b"impostor")


@pytest.mark.parametrize(
    ("what", "reason"),
    [("", so.ConflictReason.ROOT_CHANGED), ("d", so.ConflictReason.PARENT_CHANGED)],
)
def test_the_root_or_a_parent_is_renamed_away_halfway(store, disk, calls, tmp_path, what, reason):
    before, away = exactly(disk.root / what), tmp_path / "away"
    with (
        calls.once("rename_with", after=lambda: swap_away(disk.root / what, away)),
        pytest.raises(so.ConflictError) as caught,
    ):
        replace_all(store)
    assert caught.value.reason is reason
    assert exactly(away) == before
    assert Disk(disk.root / what).files() == {"b": b"impostor"}


def test_a_renamed_parent_is_found_again_after_its_descriptor_was_closed(store, disk):
    with pytest.raises(so.ConflictError), store.transaction() as tx:
        tx.write("d/a", b"new")
        tx.write("d/added", b"new")
        for n in range(40):
            tx.write(f"other/{n}/x", b"x")
        tx.publish()
        swap_away(disk.root / "d", disk.root / "away")
    moved = {path.replace("d/", "away/"): data for path, data in OLD.items()}
    assert (disk.files(), disk.leftovers()) == (moved | {"d/b": b"impostor"}, [])


def test_the_artifact_goes_to_the_moved_root(store, disk, tmp_path):
    def interfere():
        disk.fill({"d/b": b"theirs"})
        swap_away(disk.root, tmp_path / "away")

    with pytest.raises(so.RollbackError) as caught:
        replace_all(store, interfere)
    recovery = caught.value.recovery
    assert recovery.store == str(tmp_path / "away")
    assert Path(recovery.location).is_relative_to(recovery.store)
    assert Path(recovery.location).is_file()
    assert os.listdir(disk.root) == ["b"]


@pytest.mark.parametrize("path", ["link", "folder-link/x", "folder-link/new/y", "dangling", "fifo"])
def test_links_and_special_files_are_refused_by_name(store, disk, tmp_path, path):
    outside = Disk(tmp_path / "outside")
    outside.fill({"x": b"outside"})
    (disk.root / "link").symlink_to(outside.root / "x")
    (disk.root / "folder-link").symlink_to(outside.root)
    (disk.root / "dangling").symlink_to(outside.root / "nothing")
    os.mkfifo(disk.root / "fifo")
    on_the_name_itself = [
        lambda tx: tx.delete(path),
        lambda tx: tx.move("d/a", path, overwrite=True),
    ]
    before = exactly(disk.root)
    for call in (
        lambda tx: tx.write(path, b"x"),
        lambda tx: tx.write(path, bytes(2 << 20)),
        lambda tx: tx.append(path, b"x"),
        lambda tx: tx.read(path),
        lambda tx: tx.stat(path),
        *([] if path in ("link", "dangling") else on_the_name_itself),
    ):
        name = path.partition("/")[0]
        why = "FIFO" if name == "fifo" else "symbolic link.*follow_links"
        with pytest.raises(so.InvalidInputError, match=f"'{name}' is a {why}"):
            with store.transaction() as tx:
                tx.write("first", b"x")
                call(tx)
    assert (exactly(disk.root), outside.files()) == (before, {"x": b"outside"})
    assert store.list() == sorted(OLD)


def test_a_link_on_the_way_to_the_root_is_resolved_once(disk, tmp_path):
    (link := tmp_path / "link").symlink_to(disk.root)
    with sync.transaction(link) as tx:
        link.unlink()
        tx.write("a", b"x")
    assert disk.files() == {"a": b"x"}


def test_a_state_directory_that_is_a_link_is_refused(disk, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (disk.root / ".saga").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(so.InvalidInputError, match=r"\.saga"), sync.open_store(disk.root):
        pass
    assert os.listdir(tmp_path / "elsewhere") == []


def test_the_state_directory_is_made_again_after_a_git_clean(store, disk):
    shutil.rmtree(disk.root / ".saga")
    replace_all(store)
    assert (disk.root / ".saga/.gitignore").read_text() == "*\n"
    assert set(disk.files().values()) == {b"new"}


def test_when_the_very_first_write_fails_the_error_is_plain(store, disk, calls):
    with (
        calls.hooked(lambda name, _, proceed: fail() if name in WRITES else proceed()),
        pytest.raises(so.StorageError, match="Input/output error"),
    ):
        replace_all(store)
    assert (disk.files(), disk.leftovers()) == (OLD, [])


def test_a_failed_read_is_never_missing(store, calls):
    with (
        store.transaction() as tx,
        calls.hooked(lambda name, _, proceed: fail() if name == "stat" else proceed()),
    ):
        for call in (tx.read, tx.exists, tx.stat):
            with pytest.raises(so.StorageError):
                call("d/a")


def test_a_failed_cleanup_is_a_warning_and_the_next_recovery_sweeps_up(store, disk, calls, caplog):
    with calls.hooked(lambda name, _, proceed: fail() if name == "unlink" else proceed()):
        replace_all(store)
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert [item.state for item in store.pending()] == ["committed"]
    assert len(store.recover().committed) == 1
    assert (set(disk.files().values()), disk.leftovers()) == ({b"new"}, [])


def test_a_crash_leaves_no_second_skill_for_a_loader_to_find(disk):
    def work(tx):
        tx.delete("review", recursive=True)
        tx.write("other/SKILL.md", b"new")

    disk.fill({"review/SKILL.md": b"old", "other/SKILL.md": b"old"})
    crash(disk.root, work)
    assert list(disk.root.rglob("*.md")) == [disk.root / "other/SKILL.md"]


def test_a_new_directory_with_a_reused_inode_is_not_taken_for_the_parent(mounts):
    disk = Disk(mounts.image("ext4") / "root")
    disk.fill({"d/x": b"old"} | {f"other/{n}/x": b"old" for n in range(40)})
    inode = (disk.root / "d").stat().st_ino
    with pytest.raises(so.RollbackError), sync.transaction(disk.root) as tx:
        tx.delete("d/x")
        tx.publish()
        tx.delete("other", recursive=True)
        tx.publish()
        (disk.root / "d").rmdir()
        (disk.root / "unrelated").mkdir()
        assert (disk.root / "unrelated").stat().st_ino == inode
    with sync.open_store(disk.root) as store:
        assert len(store.recover().rolled_back) == 1
    assert (disk.files()["d/x"], os.listdir(disk.root / "unrelated")) == (b"old", [])
