import os
import stat
import sys
import tempfile
from pathlib import Path

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.mounts import need_root, run
from tests.support.processes import as_nobody
from tests.support.trees import Disk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux attributes")
SIZES = pytest.mark.parametrize("data", [b"small", bytes(2 << 20)], ids=["small", "spooled"])


def metadata(path):
    status = path.stat()
    attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, attributes


def test_modes(disk):
    disk.fill({"tool": b"old", "secret": b"old"})
    (tool := disk.root / "tool").chmod(0o755)
    before = tool.stat()
    with sync.transaction(disk.root) as tx:
        tx.write("tool", b"old")
        tx.publish()
        tx.rollback()
    after = tool.stat()
    assert (after.st_ino, after.st_mode, after.st_mtime) == (
        before.st_ino,
        0o100755,
        before.st_mtime,
    )
    with sync.transaction(disk.root) as tx:
        tx.write("tool", b"new")
        tx.write("folder/new", b"new")
        tx.write("secret", b"new", mode=0o400)
    names = ["tool", "folder", "folder/new", "secret", ".saga"]
    assert [metadata(disk.root / name)[0] for name in names] == [0o755, 0o755, 0o644, 0o400, 0o744]


@SIZES
def test_owner_attributes_and_acl_survive_a_replace_and_a_move(disk, data):
    need_root()
    disk.fill({"a": b"old", "plain": b"old"})
    path = disk.root / "a"
    os.chown(path, 1234, 5678)
    path.chmod(0o6750)
    os.setxattr(path, "user.origin", b"here")
    run("setfacl", "-m", "u:4321:r", path)
    run("setfacl", "-d", "-m", "u:999:rwx", disk.root)
    before, plain = metadata(path), metadata(disk.root / "plain")
    with sync.transaction(disk.root) as tx:
        tx.write("a", data)
        tx.write("plain", data)
    assert (metadata(path), metadata(disk.root / "plain")) == (before, plain)
    os.utime(path, (1, 1))
    with sync.transaction(disk.root) as tx:
        tx.move("a", "d/b")
    assert metadata(disk.root / "d/b") == before
    assert (disk.root / "d/b").stat().st_mtime == 1


@SIZES
@pytest.mark.parametrize("tmpfile", [True, False])
def test_a_new_file_gets_what_open_would_give_it(disk, data, calls, tmpfile):
    def hook(name, args, proceed):
        if not tmpfile and name == "open" and args[1] & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(95, "not supported")
        return proceed()

    need_root()
    (shared := disk.root / "shared").mkdir()
    os.chown(shared, 0, 5678)
    shared.chmod(0o2775)
    run("setfacl", "-d", "-m", "u:4321:rwx", shared)
    disk.fill({"shared/by-open": b"x"})
    with calls.hooked(hook), sync.transaction(disk.root) as tx:
        tx.write("shared/ours", data)
        tx.write("shared/below/ours", data)
    expected = metadata(shared / "by-open")
    assert metadata(shared / "ours") == metadata(shared / "below/ours") == expected


def test_an_append_is_in_place_unless_the_file_has_other_names(disk, tmp_path):
    disk.fill({"alone": b"1", "linked": b"1"})
    os.link(disk.root / "linked", tmp_path / "snapshot")
    os.link(disk.root / "linked", disk.root / "twin")
    inode = (disk.root / "alone").stat().st_ino
    with sync.transaction(disk.root) as tx:
        for name in ("alone", "linked", "twin"):
            tx.append(name, b"2")
    assert (disk.root / "alone").stat().st_ino == inode
    assert (set(disk.files().values()), (tmp_path / "snapshot").read_bytes()) == ({b"12"}, b"1")


@pytest.fixture
def public():
    """A root that any user can reach."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Disk(Path(folder, "root"))


def test_a_root_that_the_user_may_not_write_to(public):
    def work():
        with (
            pytest.raises(so.StorageError, match="Permission denied"),
            sync.open_store(public.root),
        ):
            pass
        with sync.open_store(public.root, read_only=True) as store:
            assert store.read("a") == b"old"

    public.fill({"a": b"old"})
    public.root.chmod(0o555)
    as_nobody(public.root, work)
    assert os.listdir(public.root) == ["a"]


def test_an_ordinary_user(public):
    def work():
        with sync.open_store(public.root) as store:
            with pytest.raises(so.StorageError, match="locked/a"), store.transaction() as tx:
                tx.write("theirs", b"half")
                tx.write("locked/a", b"new")
            assert store.read("theirs") == b"old"
            with store.transaction() as tx:
                tx.write("theirs", b"new")

    need_root()
    public.fill({"theirs": b"old", "locked/a": b"old"})
    (public.root / "theirs").chmod(0o6777)
    (public.root / "locked/a").chmod(0o666)
    os.chown(public.root, 65534, 65534)
    as_nobody(public.root, work)
    assert (public.files(), public.leftovers()) == ({"theirs": b"new", "locked/a": b"old"}, [])
    assert metadata(public.root / "theirs")[:3] == (0o777, 65534, 65534)


@SIZES
def test_an_append_needs_no_right_to_the_directory(public, data):
    def work():
        with sync.transaction(public.root) as tx:
            tx.append("locked/log", data)

    need_root()
    public.fill({"locked/log": b"old"})
    for path in (public.root, public.root / "locked/log"):
        os.chown(path, 65534, 65534)
    as_nobody(public.root, work)
    assert (public.files(), public.leftovers()) == ({"locked/log": b"old" + data}, [])
