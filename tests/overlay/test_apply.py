import hashlib
import os
import shutil

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._overlay import source as source_module
from saga_overlay_backends.memory import MemoryBackend
from tests.support.faults import BackendCalls
from tests.support.loops import on_both_loops
from tests.support.trees import exactly, fill

ONE = {"x": b"1", "y": b"1", "a": b"file", "b/inner/file": b"1", "same": b"s"}
TWO = {"x": b"2", "a/child": b"2", "b": b"file", "same": b"s"}


def under(prefix, files):
    return {f"{prefix}/{path}": data for path, data in files.items()}


@pytest.fixture
def source(tmp_path):
    return fill(tmp_path / "source", TWO)


def test_the_digest_follows_its_definition(tmp_path):
    files = {"é": b"accent", "a/b": b"", "a.b": b"dot", "Z": b"upper"}
    expected = hashlib.sha256()
    for path in ("Z", "a.b", "a/b", "é"):
        for piece in (path.encode(), files[path]):
            expected.update(len(piece).to_bytes(8, "big") + piece)
    assert sync.overlay_digest(fill(tmp_path, files)) == expected.hexdigest()


@on_both_loops
async def test_prune_makes_each_mirror_equal_to_the_source(storage, source):
    storage.fill(under("m1", ONE) | under("m2", ONE) | {"m1x": b"outside"})
    commit = await so.apply_overlay(source, storage.target, into=["m1", "m2"], prune=True)
    assert storage.files() == under("m1", TWO) | under("m2", TWO) | {"m1x": b"outside"}
    assert (commit.digest, commit.unchanged) == (await so.overlay_digest(source), 2)
    again = await so.apply_overlay(source, storage.target, into=["m1", "m2"], prune=True)
    assert (again.changes, again.unchanged) == ((), 8)


def test_directories_go_and_a_rollback_gives_version_one_back(disk, source):
    disk.fill(ONE | {"stale/deep/z": b"z"})
    (disk.root / "stale").chmod(0o700)
    before, inode = exactly(disk.root), (disk.root / "same").stat().st_ino
    with sync.transaction(disk.root) as tx:
        tx.apply_overlay(source, into=".", prune=True)
        tx.publish()
        assert exactly(disk.root) == exactly(source)
        assert (disk.root / "same").stat().st_ino == inode
        tx.rollback()
    assert exactly(disk.root) == before


def test_it_composes_with_what_is_staged(storage, source):
    storage.fill({"in/same": b"s"})
    with sync.transaction(storage.target) as tx:
        for path in ("in/same", "in/extra", "in/kept.log", "out"):
            tx.write(path, b"staged")
        tx.apply_overlay(source, into="in", prune=True, exclude="*.log")
        shutil.rmtree(source)
        tx.append("in/x", b"!")
    assert storage.files() == under("in", TWO | {"x": b"2!", "kept.log": b"staged"}) | {
        "out": b"staged"
    }


def test_into_may_be_a_function(storage, source):
    sync.apply_overlay(source, storage.target, into=lambda path: ["1", "2"] if path == "x" else [])
    assert storage.files() == {"1": b"2", "2": b"2"}


def test_of_a_public_file_only_the_executable_bit_travels(disk, tmp_path):
    modes = {
        "new-tool": (0o744, None),
        "new": (0o444, None),
        "gains": (0o777, 0o640),
        "loses": (0o666, 0o755),
    }
    source = fill(tmp_path / "source", dict.fromkeys(modes, b"same"))
    for name, (theirs, ours) in modes.items():
        (source / name).chmod(theirs)
        if ours:
            disk.fill({name: b"same"})
            (disk.root / name).chmod(ours)
    sync.apply_overlay(source, disk.root)
    assert [(disk.root / name).stat().st_mode & 0o777 for name in modes] == [
        0o755,
        0o644,
        0o750,
        0o644,
    ]


def test_litter_is_skipped_reported_and_can_be_brought_back(storage, source):
    clean = sync.overlay_digest(source)
    litter = [".DS_Store", ".x.swp", "a/._child", "new\nline/Thumbs.db", "x~"]
    fill(source, dict.fromkeys([*litter, ".git/HEAD", ".saga/x"], b"litter"))
    (source / ".#x").symlink_to("lock")
    commit = sync.apply_overlay(source, storage.target)
    assert (commit.digest, storage.files()) == (clean, TWO)
    assert commit.skipped == tuple(sorted([*litter, ".git", ".saga", ".#x"]))
    sync.apply_overlay(source, storage.target, exclude=["!*~"])
    assert storage.files() == TWO | {"x~": b"litter"}


def test_prune_spares_what_is_excluded_git_and_other_stores(storage, source):
    spared = ["in/.git/HEAD", "in/sub/.git", "in/sub/.saga/x", "in/cache/y", "in/old/k.log"]
    storage.fill(dict.fromkeys([*spared, "in/old/z", "in/sub/cache/y"], b"k"))
    patterns = ["/cache/", "*.log", "!.git"]
    sync.apply_overlay(source, storage.target, into="in", prune=True, exclude=patterns)
    left = {path: data for path, data in storage.files().items() if "/neighbours" not in path}
    assert left == under("in", TWO) | dict.fromkeys(spared, b"k")


def test_bad_input_is_refused_before_the_target_is_touched(tmp_path, source):
    empty = fill(tmp_path / "empty", {".DS_Store": b""})
    (linked := fill(tmp_path / "linked", TWO)).joinpath("link").symlink_to("../x")
    os.mkfifo(fill(tmp_path / "piped", TWO) / "pipe")
    for folder, options, error, cause in [
        (tmp_path / "missing", {}, so.NotFoundError, "missing"),
        (source / "x", {}, so.InvalidInputError, "not a folder"),
        (linked, {}, so.InvalidInputError, "'link'.*leads out of the source"),
        (tmp_path / "piped", {}, so.InvalidInputError, "pipe' is a .*FIFO"),
        (source, {"prune": True}, so.InvalidInputError, "needs into"),
        (source, {"prune": True, "into": ["a", ""]}, so.InvalidInputError, "needs into"),
        (source, {"prune": True, "into": str.upper}, so.InvalidInputError, "needs into"),
        (empty, {"prune": True, "into": "."}, so.InvalidInputError, "no files"),
        (source, {"into": "../out"}, so.InvalidInputError, r"'\.\.'"),
        (source, {"into": lambda _: "one"}, so.InvalidInputError, "both go to"),
        (source, {"into": map(str, range(125_001))}, so.InvalidInputError, "500000 files"),
        (source, {"exclude": [3]}, so.InvalidInputError, "exclude"),
        (source, {"expect_digest": "0" * 64}, so.IntegrityError, "digest"),
        (source, {"expect_digest": "0"}, so.InvalidInputError, "64 hex"),
    ]:
        with pytest.raises(error, match=cause):
            sync.apply_overlay(folder, tmp_path / "target", **options)
    assert not (tmp_path / "target").exists()


def test_a_source_is_neither_pruned_away_nor_copied_into_itself(disk):
    source = fill(disk.root / "incoming", TWO)
    with pytest.raises(so.InvalidInputError, match="delete the source"):
        sync.apply_overlay(source, disk.root, into=".", prune=True)
    with pytest.raises(so.InvalidInputError, match="inside the source"):
        sync.apply_overlay(source, disk.root, into="incoming/copy")
    sync.apply_overlay(source, disk.root, into=".", prune=True, exclude="/incoming")
    assert disk.files() == TWO | under("incoming", TWO)


@pytest.mark.parametrize("change", [lambda path: path.write_bytes(b"X"), os.unlink])
def test_a_source_that_changes_after_it_was_hashed(storage, source, monkeypatch, change):
    content = source_module.Overlay.content

    def changing(overlay, file):
        if file.path == "x":
            change(source / "x")
        return content(overlay, file)

    approved = " SHA256:" + sync.overlay_digest(source).upper()
    monkeypatch.setattr(source_module.Overlay, "content", changing)
    with pytest.raises(so.IntegrityError, match="'x'"):
        sync.apply_overlay(source, storage.target, expect_digest=approved)
    assert storage.files() == {}


@pytest.mark.asyncio
@pytest.mark.variants(quick=2, slow=1)
async def test_rival_applies_queue(storage, tmp_path):
    async def apply(folder):
        for _ in range(5):
            await so.apply_overlay(folder, storage.target, into=".", prune=True)

    async with anyio.create_task_group() as group:
        group.start_soon(apply, fill(tmp_path / "one", ONE))
        group.start_soon(apply, fill(tmp_path / "two", TWO))
    assert storage.files() in (ONE, TWO)


@pytest.mark.parametrize(
    "pattern", ["./#local", "#local", "in/#local", "/in/#local", "*/#local", "**/in/#*"]
)
def test_prune_spares_a_file_however_its_exclusion_is_spelled(disk, source, pattern):
    disk.fill({"in/#local": b"mine"})
    with pytest.raises(so.InvalidInputError, match="absolute"):
        sync.apply_overlay(
            source, disk.root, into="in", prune=True, exclude=f"{disk.root}/in/#local"
        )
    with pytest.raises(so.InvalidInputError, match=r"\.git"):
        sync.apply_overlay(source, disk.root, into=".git", prune=True)
    sync.apply_overlay(source, disk.root, into="in", prune=True, exclude=pattern)
    assert disk.files()["in/#local"] == b"mine"


def test_where_case_is_ignored_prune_does_not_delete_the_wanted_file(tmp_path):
    def ignoring_case(name, args, proceed):
        if name != "inspect":
            return proceed()
        return {
            path: backend.inspect([path.upper()], digest=True)[path.upper()] for path in args[0]
        }

    hooks, backend = BackendCalls(), MemoryBackend({"README": b"same"})
    source = fill(tmp_path, {"Readme": b"same"})
    with hooks.hooked(ignoring_case), pytest.raises(so.InvalidInputError, match="one file"):
        sync.apply_overlay(source, hooks.wrap(backend), into=".", prune=True)
    assert backend.files() == {"README": b"same"}


def test_a_discarded_overlay_is_not_in_the_commit(storage, source):
    with sync.transaction(storage.target) as tx, pytest.raises(KeyError), tx.savepoint():
        tx.apply_overlay(source)
        raise KeyError
    assert (tx.result.digest, storage.files()) == (None, {})


@pytest.mark.parametrize("into", [["in", "in/x/mirror"], ["in/d", "in"]], ids=str)
def test_a_mirror_inside_another_is_pruned_again_and_again(storage, into):
    files = {"d/e/same": b"s", "edited": b"1", "old/file": b"o"}
    sync.apply_overlay(files, storage.target, into=into, prune=True)
    assert sync.apply_overlay(files, storage.target, into=into, prune=True).changes == ()
    files = {"d/e/same": b"s", "edited": b"2"}
    sync.apply_overlay(files, storage.target, into=into, prune=True)
    assert storage.files() == under(into[0], files) | under(into[1], files)


def test_what_is_required_holds_for_each_target(disk):
    with pytest.raises(so.UnsupportedError, match="lacks durable"):
        sync.apply_overlay(TWO, [disk.root, MemoryBackend()], require=iter(["durable"]))
    assert disk.files() == {}


def test_each_call_refuses_an_async_on_event(tmp_path):
    async def on_event(event):
        raise AssertionError(event)

    for call in (sync.apply_overlay, sync.plan_overlay, sync.freeze_overlay):
        with pytest.raises(so.InvalidInputError, match="on_event"):
            call(TWO, tmp_path / "target", on_event=on_event)
    with pytest.raises(so.InvalidInputError, match="on_event"):
        sync.overlay_digest(TWO, on_event=on_event)
    assert not (tmp_path / "target").exists()
