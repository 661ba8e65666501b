"""Sources and targets with links and empty directories."""

import io
import os
import shutil
import stat
import subprocess
import sys
import tarfile
import zipfile

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay_backends.memory import MemoryBackend
from tests.overlay.repositories import commit_all
from tests.support.processes import cli, crash
from tests.support.trees import exactly, plant, planted

TREE = {"AGENTS.md": b"rules", "CLAUDE.md": "AGENTS.md", "lib/a": b"a", "lib64": "lib"}
TREE |= {"lib/up": "../CLAUDE.md", "empty/inner": None}
FILES = {"AGENTS.md": b"rules", "lib/a": b"a"}
COPIES = FILES | {"CLAUDE.md": b"rules", "lib/up": b"rules", "lib64/a": b"a", "lib64/up": b"rules"}


def as_tar(path, entries):
    """A tuple is a hard link."""
    with tarfile.open(path, "w:gz") as archive:
        for name, entry in entries.items() if isinstance(entries, dict) else entries:
            info, content = tarfile.TarInfo(name), None
            if isinstance(entry, bytes):
                info.size, content = len(entry), io.BytesIO(entry)
            elif entry is None:
                info.type, info.mode = tarfile.DIRTYPE, 0o755
            elif isinstance(entry, str):
                info.type, info.linkname = tarfile.SYMTYPE, entry
            else:
                info.type, info.linkname = tarfile.LNKTYPE, entry[0]
            archive.addfile(info, content)
    return path


def as_zip(path, entries):
    kinds = {bytes: stat.S_IFREG | 0o644, str: stat.S_IFLNK | 0o777}
    with zipfile.ZipFile(path, "w") as archive:
        for name, entry in entries.items():
            info = zipfile.ZipInfo(name + "/" * (entry is None))
            info.create_system = 3
            info.external_attr = kinds.get(type(entry), stat.S_IFDIR | 0o755) << 16
            archive.writestr(info, entry or b"")
    return path


@pytest.fixture(params=[plant, as_tar, as_zip])
def pack(request, tmp_path):
    return lambda entries: request.param(tmp_path / "source", entries)


@pytest.mark.parametrize(
    ("links", "result"),
    [
        ("auto", TREE),
        ("keep", TREE),
        ("follow", COPIES | {"empty/inner": None}),
        ("skip", FILES | {"empty/inner": None}),
    ],
)
def test_each_policy(pack, tmp_path, links, result):
    source, target = pack(TREE), tmp_path / "target"
    plan = sync.plan_overlay(source, target, links=links)
    plan.save(tmp_path / "plan.json")
    done = sync.apply_overlay(source, target, plan=tmp_path / "plan.json")
    assert planted(target) == result
    assert set(done.changes) == set(plan.changes)
    assert not sync.apply_overlay(source, target, links=links).changes
    frozen = sync.freeze_overlay(source, tmp_path / "frozen", links=links)
    assert planted(tmp_path / "frozen") == result
    assert (
        frozen
        == done.digest
        == sync.overlay_digest(target)
        == sync.overlay_digest(tmp_path / "frozen")
    )


def test_digests(tmp_path):
    def digest(entries):
        shutil.rmtree(tmp_path)
        return sync.overlay_digest(plant(tmp_path, entries))

    assert digest(FILES | {"empty": None}) == sync.overlay_digest(FILES)
    variants = [{}, {"l": "lib"}, {"l": b"lib"}, {"l": "lib/a"}, {"m": "lib"}]
    assert len({digest(FILES | more) for more in variants}) == len(variants)


def test_a_storage_without_links_gets_copies_in_the_same_transaction(pack, disk):
    source, bucket = pack(TREE), MemoryBackend()
    plan = sync.plan_overlay(source, [bucket, disk.root], into="s", prune=True)
    done = sync.apply_overlay(source, [bucket, disk.root], plan=plan)
    assert bucket.files() == {f"s/{path}": data for path, data in COPIES.items()}
    assert planted(disk.root / "s") == TREE
    assert done.digest == sync.overlay_digest(source)
    assert not sync.apply_overlay(source, bucket, into="s", prune=True).changes
    with pytest.raises(so.UnsupportedError, match="cannot hold symbolic links"):
        sync.apply_overlay(source, bucket, links="keep")


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ({"l": "../secret"}, "leads out of the source"),
        ({"l": "/etc/passwd"}, "leads out of the source"),
        ({"l": "d/top/..", "d/top": ".."}, "leads out of the source"),
        ({"l": "unknown/../AGENTS.md"}, "not a directory"),
        ({"l": ".saga/history"}, "state directory"),
        ({"l": "m", "m": "l"}, "circle"),
    ],
)
def test_a_link_that_strays_is_refused_or_kept_but_never_followed(pack, tmp_path, more, why):
    plant(tmp_path, {"secret": b"secret"})
    source, target = pack(FILES | more), tmp_path / "target"
    for links in ("auto", "follow"):
        with pytest.raises(so.InvalidInputError, match=why):
            sync.apply_overlay(source, target, links=links)
    assert not target.exists()
    sync.apply_overlay(source, target, links="keep")
    assert planted(target) == FILES | more


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ({"l": "nothing"}, "leads to nothing"),
        ({"l": ".env", ".env": b"secret"}, "what is excluded"),
        ({"l": ".git/config"}, "what is excluded"),
        ({"lib/l": ".."}, "circle"),
    ],
)
def test_a_link_that_cannot_be_copied(pack, more, why):
    with pytest.raises(so.InvalidInputError, match=why):
        sync.apply_overlay(pack(FILES | more), bucket := MemoryBackend())
    assert bucket.files() == {}


def test_links_that_multiply_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("saga_overlay._model.limits.FILES", 1000)
    doubling = {f"d{n}/{name}": f"../d{n + 1}" for n in range(30) for name in "ab"}
    with pytest.raises(so.InvalidInputError, match="1000 files"):
        sync.overlay_digest(plant(tmp_path, doubling | {"d30/x": b""}), links="follow")


def test_bad_policies(tmp_path):
    with pytest.raises(so.InvalidInputError, match=r"'CLAUDE\.md'.*not allowed"):
        sync.overlay_digest(plant(tmp_path, TREE), links="refuse")
    with pytest.raises(so.InvalidInputError, match="one of auto, keep"):
        sync.overlay_digest(tmp_path, links=True)


def test_a_copy_of_a_private_file_stays_private(tmp_path, disk):
    source = plant(tmp_path / "source", {"private/key": b"key", "public": "private/key"})
    (source / "private").chmod(0o700)
    sync.apply_overlay(source, disk.root, links="follow")
    assert (disk.root / "public").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("order", [1, -1])
def test_an_archive_cannot_write_through_its_own_link(tmp_path, order):
    outside = plant(tmp_path / "outside", {})
    archive = as_tar(tmp_path / "a.tgz", [("l", str(outside)), ("l/x", b"x")][::order])
    with pytest.raises(so.InvalidInputError, match=r"both a .* and a directory"):
        sync.apply_overlay(archive, tmp_path / "target", links="keep")
    assert planted(outside) == {}


def test_hard_links_unpack_as_files(tmp_path, disk):
    entries = {"top/other/a": b"1", "top/s/b": ("top/other/a",), "top/s/c": ("./top/other/a",)}
    entries |= {"top/s/d": b"2", "top/s/e": ("top/s/d",), "top/s/l": "d", "top/s/m": ("top/s/l",)}
    sync.apply_overlay(as_tar(tmp_path / "a.tgz", entries) / "top/s", disk.root)
    assert planted(disk.root) == {"b": b"1", "c": b"1", "d": b"2", "e": b"2", "l": "d", "m": "d"}
    with pytest.raises(so.InvalidInputError, match="hard link to no file"):
        sync.overlay_digest(as_tar(tmp_path / "b.tgz", {"x": ("/etc/passwd",)}))


def test_a_directory_of_the_source_that_becomes_a_link_is_not_read(tmp_path, monkeypatch):
    from saga_overlay._overlay.folder import Folder

    source, read = plant(tmp_path / "source", {"a": b"", "d/x": b"x"}), Folder.read
    outside, seen = plant(tmp_path / "outside", {"x": b"secret"}), []

    def swap_first(self, path):
        if path == "d/x":
            (source / "d").rename(source / "aside")
            (source / "d").symlink_to(outside)
        seen.append(found := read(self, path))
        return found

    monkeypatch.setattr(Folder, "read", swap_first)
    with pytest.raises(so.IntegrityError):
        sync.overlay_digest(source)
    assert [content for *_, content in seen] == [b""]


def test_a_function_must_not_part_a_link_from_its_target(tmp_path, disk):
    source = plant(tmp_path / "source", {"a": b"a", "d/l": "../a"})
    with pytest.raises(so.InvalidInputError, match="would not lead to 'a'"):
        sync.apply_overlay(source, disk.root, into=os.path.basename)
    sync.apply_overlay(source, disk.root, into=lambda path: f"in/{path}")
    assert planted(disk.root) == {"in/a": b"a", "in/d/l": "../a"}


def test_a_link_in_the_target_is_replaced_only_by_prune_and_followed_only_on_request(disk):
    old = {"real/a": b"old", "s": "real", "top": b"old", "alias": "top"}
    plant(disk.root, old)
    for source in ({"s/a": b"new"}, {"alias": b"new"}):
        for call in (sync.plan_overlay, sync.apply_overlay):
            with pytest.raises(so.InvalidInputError, match="symbolic link in the target"):
                call(source, disk.root)
        sync.apply_overlay(source, disk.root, follow_links=True)
    assert planted(disk.root) == old | {"real/a": b"new", "top": b"new"}
    sync.apply_overlay({"b": b"b"}, disk.root, into="s", prune=True, follow_links=True)
    assert planted(disk.root / "real") == {"b": b"b"}
    sync.apply_overlay(new := {"s/a": b"1", "alias": b"2"}, disk.root, into=".", prune=True)
    assert planted(disk.root) == new


def test_a_plan_holds_links_and_empty_directories_to_what_was_reviewed(tmp_path, disk):
    source = plant(tmp_path / "source", TREE)
    plant(disk.root, {"CLAUDE.md": "old"})
    plan = sync.plan_overlay(source, disk.root)
    forged = so.Plan.from_json(plan.to_json().replace('"link": "lib"', '"link": "harmless"'))
    with pytest.raises(so.InvalidInputError, match="damaged"):
        sync.apply_overlay(source, disk.root, plan=forged)
    (source / "unreviewed").mkdir()
    shown = cli("plan", source, disk.root, "--diff").stdout
    assert "-old\n\\ No newline at end of file\n+AGENTS.md\n" in shown
    assert "A lib64 -> lib\n" in cli("plan", source, disk.root).stdout
    sync.apply_overlay(source, disk.root, plan=plan)
    assert planted(disk.root) == TREE


def test_a_git_ref_has_links_as_bases(tmp_path, disk):
    commit_all(plant(disk.root, TREE))
    source = plant(tmp_path / "source", TREE | {"CLAUDE.md": "lib/a", "lib64": b"file"})
    plan = sync.plan_overlay(source, disk.root, into=".", prune=True, git_ref="HEAD")
    assert [(c.path, c.kind) for c in plan.changes] == [
        ("CLAUDE.md", "modify"),
        ("lib64", "modify"),
    ]
    sync.apply_overlay(source, disk.root, plan=plan)
    assert sync.overlay_digest(disk.root) == plan.digest


def test_a_store_gives_its_committed_links(disk):
    def change(tx):
        tx.symlink("CLAUDE.md", "lib/a")
        tx.delete("lib64")
        tx.write("lib64/x", b"")
        tx.symlink("new", "lib")

    digest = sync.overlay_digest(plant(disk.root, TREE))
    crash(disk.root, change)
    assert sync.overlay_digest(disk.root) == digest


def test_a_virtual_environment_over_another_tree_and_back(tmp_path, disk):
    source = plant(tmp_path / "source", {"src/a.py": b"", "empty": None})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", source / ".venv"], check=True)
    # conda's scripts are writable by the group, which an overlay does not carry over.
    subprocess.run(["chmod", "-R", "g-w", source], check=True)
    old = {".venv/lib64/x": b"", ".venv/bin": "/usr/bin", "empty": "src", "stale/empty": None}
    before = exactly(plant(disk.root, old))
    assert "leads out of the source" in cli("apply", source, disk.root).stderr
    done = cli("apply", source, disk.root, "--into", ".", "--prune", "--links", "keep")
    assert (done.returncode, exactly(disk.root)) == (0, exactly(source))
    with sync.open_store(disk.root) as store:
        store.undo(store.history()[0].id)
    assert exactly(disk.root) == before


def test_prune_through_a_link_spares_what_it_would_spare_without(disk):
    old = {"skills/local/n": b"", ".claude/skills": "../skills", ".git/HEAD": b"", "g": ".git"}
    plant(disk.root, old := old | {"top": "."})
    options = {"prune": True, "follow_links": True}
    for into in (".claude/skills", ["skills", ".claude/skills"]):
        for exclude in ("skills/local", ".claude/skills/local"):
            sync.apply_overlay({"f": b""}, disk.root, into=into, exclude=exclude, **options)
    for into in ("g", "top"):
        with pytest.raises(so.InvalidInputError, match="prune never"):
            sync.apply_overlay({"f": b""}, disk.root, into=into, **options)
    assert planted(disk.root) == old | {"skills/f": b""}


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ({"l": "out/x"}, {"out": "/"}),
        ({"x": b"", "a/b/l": "../../x"}, {"a/b": "../top", "top": None}),
    ],
)
def test_a_link_that_would_lead_out_once_applied_is_refused(tmp_path, disk, source, target):
    plant(disk.root, target)
    for follow in (False, True):
        with pytest.raises(so.InvalidInputError, match="symbolic link"):
            folder = plant(tmp_path / f"{follow}", source)
            sync.apply_overlay(folder, disk.root, follow_links=follow)
    assert planted(disk.root) == target


def test_an_overlay_follows_a_staged_link(disk):
    with sync.transaction(disk.root, follow_links=True) as tx:
        tx.symlink("l", "real")
        tx.apply_overlay({"l/g": b"x"})
    assert planted(disk.root) == {"l": "real", "real/g": b"x"}
