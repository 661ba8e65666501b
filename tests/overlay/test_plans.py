import dataclasses
import json
import os
import pickle
import re

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.overlay.repositories import commit_all
from tests.support.loops import on_both_loops
from tests.support.trees import exactly, fill, sha256

OLD = {"m/edit": b"old", "m/same": b"same", "m/stale": b"old", "m/keep.log": b"log"}
NEW = {"edit": b"new", "same": b"same", "sub/new": b"new"}
AFTER = {f"m/{path}": data for path, data in NEW.items()} | {"m/keep.log": b"log"}
OPTIONS = {"into": "m", "prune": True, "exclude": "*.log"}


@pytest.fixture
def source(tmp_path):
    return fill(tmp_path / "source", NEW)


@pytest.fixture
def plan(disk, source):
    disk.fill(OLD)
    return sync.plan_overlay(source, disk.root, **OPTIONS)


@on_both_loops
async def test_what_is_planned_is_what_lands(storage, source):
    storage.fill(OLD)
    plan = await so.plan_overlay(source, storage.target, **OPTIONS)
    old, same = sha256(b"old"), sha256(b"same")
    assert plan.bases == {"m/edit": old, "m/same": same, "m/stale": old, "m/sub/new": None}
    assert pickle.loads(pickle.dumps(plan)) == so.Plan.from_json(plan.to_json()) == plan
    assert storage.files() == OLD
    commit = await so.apply_overlay(source, storage.target, plan=plan)
    assert (set(commit.changes), commit.unchanged) == (set(plan.changes), plan.unchanged)
    assert storage.files() == AFTER


def test_planning_writes_nothing(disk, source, tmp_path, plan):
    assert os.listdir(disk.root) == ["m"]
    fresh = sync.plan_overlay(source, tmp_path / "no/such", **OPTIONS)
    assert (set(fresh.bases.values()), (tmp_path / "no").exists()) == ({None}, False)


def test_nor_in_a_bucket(bucket, source):
    plan = sync.plan_overlay(source, bucket.url, storage_options=bucket.options)
    assert (len(plan.changes), plan.store, bucket.names()) == (3, bucket.url, [])


def test_a_stale_plan_lists_each_kind_of_path(storage, source):
    storage.fill(OLD)
    plan = sync.plan_overlay(source, storage.target, **OPTIONS)
    with sync.transaction(storage.target) as tx:
        tx.delete("m/stale")
        for path in ("m/same", "m/extra", "m/sub/new", "m/other.log", "outside"):
            tx.write(path, b"theirs")
    before = storage.files()
    with pytest.raises(so.ConflictError) as caught:
        sync.apply_overlay(source, storage.target, plan=plan)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.missing, error.drifted) == (("m/stale",), ("m/same",))
    assert (error.unexpected, len(error.paths)) == (("m/extra", "m/sub/new"), 4)
    assert "missing: 'm/stale'\n  unexpected: 'm/extra', 'm/sub/new'\n  drifted:" in str(error)
    assert (error.retryable, storage.files()) == (False, before)


@pytest.mark.parametrize("path", ["m/stale", "m/edit", "m/same", "m/sub/new", "m/extra"])
def test_an_edit_between_staging_and_commit_is_kept(disk, source, plan, path):
    with pytest.raises(so.ConflictError), sync.transaction(disk.root) as tx:
        tx.apply_overlay(source, plan=plan)
        disk.fill({path: b"theirs"})
    assert disk.files() == OLD | {path: b"theirs"}


def test_a_chmod_or_a_link_in_the_target_is_drift(disk, source, plan):
    (disk.root / "m/same").chmod(0o755)
    (disk.root / "m/edit").unlink()
    (disk.root / "m/edit").symlink_to("same")
    with pytest.raises(so.ConflictError) as caught:
        sync.apply_overlay(source, disk.root, plan=plan)
    assert caught.value.drifted == ("m/edit", "m/same")


@pytest.mark.parametrize("change", [lambda p: p.write_bytes(b"x"), lambda p: p.chmod(0o755)])
def test_a_source_that_moved(disk, source, plan, change):
    change(source / "same")
    with pytest.raises(so.IntegrityError):
        sync.apply_overlay(source, disk.root, plan=plan)
    assert os.listdir(disk.root) == ["m"]


def test_the_approved_bits_land_from_a_copy_without_modes(disk, source):
    disk.fill({"same": b"same"})
    (source / "same").chmod(0o755)
    plan = sync.plan_overlay(source, disk.root)
    assert len(sync.apply_overlay(NEW, disk.root, plan=plan).changes) == len(plan.changes) == 3
    assert exactly(disk.root) == exactly(source)


def test_options_may_be_repeated_but_not_contradicted(disk, source, plan):
    for option in ({"into": "n"}, {"into": str}, {"exclude": "x"}, {"expect_digest": "0" * 64}):
        with pytest.raises(so.InvalidInputError, match=f"{next(iter(option))} contradicts"):
            sync.apply_overlay(source, disk.root, plan=plan, **option)
    gentle = sync.plan_overlay(source, disk.root, into="m")
    with pytest.raises(so.InvalidInputError, match="prune contradicts"):
        sync.apply_overlay(source, disk.root, plan=gentle, prune=True)
    sync.apply_overlay(source, disk.root, plan=plan, **OPTIONS)
    assert disk.files() == AFTER


def test_a_function_is_saved_as_what_it_gave(disk, source, tmp_path):
    plan = sync.plan_overlay(source, disk.root, into=lambda p: ["1", "2"] * (p == "edit"))
    plan.save(tmp_path / "plan.json")
    sync.apply_overlay(source, disk.root, plan=tmp_path / "plan.json")
    assert disk.files() == {"1": b"new", "2": b"new"}


def test_files_and_directories_that_trade_places(disk):
    disk.fill({"a": b"", "b/c": b""})
    for files in ({"a/x": b""}, {"b": b""}):
        with pytest.raises(so.InvalidInputError, match="directory"):
            sync.plan_overlay(files, disk.root)
    files = {"a/x": b"", "b": b""}
    plan = sync.plan_overlay(files, disk.root, into=".", prune=True)
    sync.apply_overlay(files, disk.root, plan=plan)
    assert disk.files() == files


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_plan_that_an_editor_saved_again(plan, tmp_path, encoding):
    text = json.dumps(json.loads(plan.to_json()), indent="\t", sort_keys=True)
    text = re.sub("[0-9a-f]{64}", lambda m: f"SHA256: {m[0][:9].upper()} {m[0][9:]} ", text)
    fill(tmp_path, {"plan.json": text.replace("\n", "\r\n").encode(encoding)})
    assert so.Plan.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize(
    ("damage", "field"),
    [
        (lambda p, t: p.pop("digest"), "`digest`"),
        (lambda p, t: p.update(digest="abc"), "$.digest"),
        (lambda p, t: p.update(targets=[]), "$.targets"),
        (lambda p, t: p["options"].update(prune="yes"), "$.options.prune"),
        (lambda p, t: p["options"].update(prune=False), "$.options"),
        (lambda p, t: p["options"].update(into=["../out"]), "$.options.into"),
        (lambda p, t: p["options"].update(exclude=["*.log", "!"]), "exclude"),
        (lambda p, t: t["bases"].update({"m/edit": 1}), "bases['m/edit']"),
        (lambda p, t: t["bases"].update({"/etc/x": None}), "$.targets[0].bases"),
        (lambda p, t: t["bases"].update({".saga/x": None}), "$.targets[0].bases"),
        (lambda p, t: t["bases"].update({"m/keep.log": sha256(b"log")}), "$.targets[0].bases"),
        (lambda p, t: t["bases"].pop("m/same"), "$.targets[0].bases"),
        (lambda p, t: t["changes"].pop(1), "$.targets[0].changes"),
        (lambda p, t: t["changes"][0].update(kind="eat"), "$.targets[0].changes[0].kind"),
    ],
)
def test_a_damaged_plan_names_the_field(source, plan, tmp_path, damage, field):
    document = json.loads(plan.to_json())
    damage(document, document["targets"][0])
    (tmp_path / "plan.json").write_text(json.dumps(document))
    with pytest.raises(so.InvalidInputError, match=re.escape(field)):
        sync.apply_overlay(source, tmp_path / "target", plan=tmp_path / "plan.json")
    assert not (tmp_path / "target").exists()


def test_the_manual_shows_a_plan_as_it_is_saved(examples, tmp_path):
    [shown] = [example.code for example in examples]
    source = fill(tmp_path / "source", {"a.md": b"# Review\n"})
    plan = sync.plan_overlay(source, tmp_path / "agent", into="skills", prune=True)
    saved = dataclasses.replace(plan, store="/srv/agent").to_json()
    assert json.loads(re.sub("[0-9a-f]{64}", "…", saved)) == json.loads(re.sub(r"\w+…", "…", shown))


def test_what_is_no_plan_at_all(disk, source, plan):
    twice = plan.to_json().replace('"prune"', '"prune": false, "prune"')
    for text in ("", "[]", plan.to_json()[:99], "[" * 100_000, b"\xff\xfe\xff", twice):
        with pytest.raises(so.InvalidInputError, match="damaged"):
            so.Plan.from_json(text)
    with pytest.raises(so.UnsupportedError, match="format 3"):
        so.Plan.from_json('{"format": 3}')
    for given in (3, dataclasses.replace(plan, into=("..",)), dataclasses.replace(plan, bases=3)):
        with pytest.raises(so.InvalidInputError):
            sync.apply_overlay(source, disk.root, plan=given)


@pytest.mark.parametrize("format", ["sha1", "sha256"])
@pytest.mark.parametrize("inner", ["", "deep/er"])
def test_against_git_an_uncommitted_edit_is_kept(disk, source, inner, format):
    root = fill(disk.root / inner, OLD)
    head = commit_all(disk.root, f"--object-format={format}")
    clean = sync.plan_overlay(source, root, **OPTIONS)
    fill(root, {"m/edit": b"uncommitted", "m/untracked": b"mine"})
    plan, before = sync.plan_overlay(source, root, git_ref="main", **OPTIONS), exactly(root)
    assert plan == dataclasses.replace(clean, git_commit=head)
    with pytest.raises(so.ConflictError) as caught:
        sync.apply_overlay(source, root, plan=plan)
    assert (caught.value.drifted, caught.value.unexpected) == (("m/edit",), ("m/untracked",))
    assert exactly(root) == before


def test_a_target_that_the_commit_or_the_disk_lacks(disk, source):
    disk.fill({"gone/edit": b"old"})
    commit_all(disk.root)
    (disk.root / "gone").rename(disk.root / "new")
    for name, base in [("gone", sha256(b"old")), ("new", None)]:
        assert sync.plan_overlay(source, disk.root / name, git_ref="HEAD").bases["edit"] == base


def test_bad_refs(disk, source, tmp_path):
    disk.fill(OLD)
    with pytest.raises(so.InvalidInputError, match="not a git repository"):
        sync.plan_overlay(source, disk.root, git_ref="HEAD")
    commit_all(disk.root)
    for ref in ("--output=x", "HEAD\nHEAD", ""):
        with pytest.raises(so.InvalidInputError, match=r"git.ref"):
            sync.plan_overlay(source, disk.root, git_ref=ref)
    for ref in ("nosuch", "HEAD:m", "HEAD^{tree}", "a b"):
        with pytest.raises(so.NotFoundError, match="no commit"):
            sync.plan_overlay(source, disk.root, git_ref=ref)
    with pytest.raises(so.InvalidInputError, match="local target"):
        sync.plan_overlay(source, f"memory://{tmp_path}", git_ref="HEAD")


def test_a_plan_prunes_no_directory_that_it_did_not_empty(disk):
    disk.fill({"k/a": b"a", "k/old/x": b"x", "k/mixed/y": b"y"})
    for name in ("k/empty/sub", "k/mixed/empty"):
        (disk.root / name).mkdir(parents=True)
    plan = sync.plan_overlay({"a": b"a"}, disk.root, into="k", prune=True)
    sync.apply_overlay({"a": b"a"}, disk.root, plan=plan)
    left = sorted(str(path.relative_to(disk.root / "k")) for path in (disk.root / "k").rglob("*"))
    assert left == ["a", "empty", "empty/sub", "mixed", "mixed/empty"]
