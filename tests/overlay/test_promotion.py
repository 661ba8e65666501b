"""Sources and targets as people have them."""

import hashlib
import shutil

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay_backends.memory import MemoryBackend
from tests.overlay.repositories import commit_all, git
from tests.support.processes import cli, cli_json
from tests.support.trees import exactly, plant, planted

SKILLS = {"a/SKILL.md": b"a", "a/run.sh": b"#!/bin/sh\n", "b": "a"}


@pytest.fixture
def project(tmp_path):
    root = plant(tmp_path / "project-main", {"README": b"", "skills-old/x": b""})
    (plant(root / "skills", SKILLS) / "a/run.sh").chmod(0o755)
    return root


@pytest.mark.parametrize("url", ["{archive}/{folder}", "{kind}://{folder}::{archive}"])
def test_a_folder_of_an_archive(project, tmp_path, disk, url):
    archive = shutil.make_archive(tmp_path / "main", "gztar", tmp_path, project.name)
    source = url.format(archive=archive, folder="project-main/skills", kind="tar")
    done = sync.apply_overlay(source, disk.root)
    assert exactly(disk.root) == exactly(project / "skills")
    assert done.digest == sync.overlay_digest(project / "skills")
    for wrong, why in [("skills", "has 'project-main'"), ("project-main/skills/b", "is no folder")]:
        with pytest.raises(so.NotFoundError, match=f"no folder '{wrong}'.*{why}"):
            sync.overlay_digest(url.format(archive=archive, folder=wrong, kind="tar"))


def test_a_commit(project, tmp_path, disk):
    commit, then = commit_all(project), exactly(project / "skills")
    git(tmp_path, "clone", "-q", "--bare", project, "bare.git")
    whole = sync.overlay_digest(project)
    shutil.rmtree(project / "skills")
    (project / "skills").symlink_to("skills-old")
    plan = sync.plan_overlay(project / "skills", disk.root, source_ref="main")
    git(project, "commit", "-qam", "later")
    sync.apply_overlay(project / "skills", disk.root, plan=plan)
    assert (exactly(disk.root), plan.source_commit) == (then, commit)
    assert sync.overlay_digest(tmp_path / "bare.git", source_ref="main") == whole
    assert cli("digest", project, "--source-ref", "HEAD~").stdout.strip() == whole
    for source, ref, error, cause in [
        (project / "skills", "HEAD", so.NotFoundError, "no folder"),
        (project, "nothing", so.NotFoundError, "no commit"),
        (project, "--help", so.InvalidInputError, "must name a commit"),
        (disk.root, "HEAD", so.InvalidInputError, "git cannot read"),
        ({"a": b""}, "HEAD", so.InvalidInputError, "local git repository"),
    ]:
        with pytest.raises(error, match=cause):
            sync.overlay_digest(source, source_ref=ref)


def test_what_a_commit_only_points_to_is_refused(project):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 5\n" % (b"0" * 64)
    first = commit_all(plant(project, {"model.bin": pointer}))
    git(project, "update-index", "--add", "--cacheinfo", f"160000,{first},vendor")
    git(project, "commit", "-qm", "a submodule")
    for exclude, cause in [("vendor", "Git LFS"), ("*.bin", "submodule")]:
        with pytest.raises(so.UnsupportedError, match=cause):
            sync.overlay_digest(project, source_ref="HEAD", exclude=exclude)
    assert sync.overlay_digest(project, source_ref="HEAD", exclude=["vendor", "*.bin"])


def test_an_open_store(storage, project, tmp_path):
    with sync.open_store(storage.target) as store:
        sync.apply_overlay(project / "skills", store, links="skip")
        with store.transaction() as tx:
            tx.write("a/SKILL.md", b"not committed")
            tx.publish()
            sync.apply_overlay(store, tmp_path / "copy")
            tx.rollback()
    assert exactly(tmp_path / "copy/a") == exactly(project / "skills/a")
    with pytest.raises(so.TransactionClosedError):
        sync.overlay_digest(store)


def test_each_target_has_its_own_prefixes_and_one_is_undone_alone(project, disk):
    bucket, source = MemoryBackend({"skills/stale": b""}), project / "skills"
    with sync.open_store(bucket) as store:
        into = {str(disk.root): [".claude/skills", ".agents"], store: "skills"}
        plan = sync.plan_overlay(source, [disk.root, store], into=into, prune=True)
        plan = so.Plan.from_json(plan.to_json())
        done = sync.apply_overlay(source, [disk.root, store], plan=plan, undoable=True)
        assert planted(disk.root / ".claude/skills") == planted(disk.root / ".agents") == SKILLS
        assert store.list() == [f"skills/{d}/{n}" for d in "ab" for n in ("SKILL.md", "run.sh")]
        assert store.history()[0].other_stores == (str(disk.root),)
        with pytest.raises(so.InvalidInputError, match="each target as a key"):
            sync.apply_overlay(source, [disk.root, store], into={store: "skills"})
        shutil.rmtree(disk.root)
        with pytest.raises(so.InvalidInputError, match="alone=True"):
            store.undo(done.id)
        store.undo(done.id, alone=True)
    assert bucket.files() == {"skills/stale": b""}


def test_the_same_from_the_command_line(project, tmp_path):
    one, other = tmp_path / "one", tmp_path / "x=y"
    words = ["apply", project / "skills", one, other, "--into", "s", "--into-for"]
    assert cli(*words, "typo=t").returncode == 2
    id = cli_json(*words, f"{other}=day=1")["commit"]["id"]
    assert planted(one / "s") == planted(other / "day=1") == SKILLS
    assert f"also in '{one}'" in cli("history", other).stdout
    assert cli("undo", other, "--id", id, "--alone").returncode == 0
    assert (planted(one / "s"), planted(other)) == (SKILLS, {})


def test_a_plan_can_be_applied_again(project, tmp_path, disk):
    source, mirror = project / "skills", tmp_path / "mirror"
    disk.fill({"s/stale": b"", "s/a/SKILL.md": b"old"})
    plan = sync.plan_overlay(source, [disk.root, mirror], into="s", prune=True)
    sync.apply_overlay(source, [disk.root, mirror], plan=plan)
    after = exactly(disk.root)
    shutil.rmtree(mirror)  # As on the next runner.
    again = sync.apply_overlay(source, [disk.root, mirror], plan=plan)
    assert (again.changes, exactly(disk.root), exactly(mirror)) == ((), after, after)
    for spoil in (
        lambda: (disk.root / "s/a/run.sh").chmod(0o644),
        lambda: (disk.root / "s/extra").touch(),
        lambda: (disk.root / "s/a/SKILL.md").write_text("old"),
    ):
        spoil()
        with pytest.raises(so.ConflictError, match="not as the plan found"):
            sync.apply_overlay(source, [disk.root, mirror], plan=plan)
        sync.apply_overlay(source, disk.root, into="s", prune=True)


def test_expect_bases(disk):
    disk.fill({"a": b"old", "b": b"edited", "c": b""})
    old, source = hashlib.sha256(b"old").hexdigest(), {"a": b"new"}
    with pytest.raises(so.ConflictError, match="expect_bases") as caught:
        sync.apply_overlay(
            source, disk.root, expect_bases={"a": old, "b": old, "c": None, "d": old}
        )
    error = caught.value
    assert (error.drifted, error.unexpected, error.missing) == (("b",), ("c",), ("d",))
    with pytest.raises(so.ConflictError) as caught, sync.transaction(disk.root) as tx:
        tx.apply_overlay(source, expect_bases={"d": so.ABSENT})
        disk.fill({"d": b""})
    assert not caught.value.retryable
    for bad in ({"a": "xyz"}, {"../a": old}, [old]):
        with pytest.raises(so.InvalidInputError):
            sync.apply_overlay(source, disk.root, expect_bases=bad)
    assert disk.files()["a"] == b"old"
    sync.apply_overlay(source, disk.root, expect_bases={"./a": old.upper(), "e": None})
    assert disk.files()["a"] == b"new"


def test_expect_bases_for_each_target_and_through_links(tmp_path):
    one, other = (plant(tmp_path / name, {f"{name}/f": b"old", "l": name}) for name in "ab")
    old, source = hashlib.sha256(b"old").hexdigest(), {"f": b"new"}
    for bases, follow, error in [
        ({"l/f": None}, True, so.ConflictError),
        ({"l/f": None}, False, so.InvalidInputError),
        ({"l/f": old, "a/f": None}, True, so.InvalidInputError),
    ]:
        with pytest.raises(error):
            sync.apply_overlay(source, one, into="a", expect_bases=bases, follow_links=follow)
    into, bases = {one: "a", other: "b"}, {one: {"a/f": old}, other: {"l/f": old}}
    sync.apply_overlay(source, [one, other], into=into, expect_bases=bases, follow_links=True)
    assert (one / "a/f").read_bytes() == (other / "b/f").read_bytes() == b"new"
