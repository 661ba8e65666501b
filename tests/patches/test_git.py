"""Diffs that git, GNU diff and the library itself write give the tree that they were made from."""

import random
import re
import shutil
import subprocess
from pathlib import Path

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._changes.git_diff import blob_id
from saga_overlay.backend import no_tick
from tests.drafts import test_diffs as samples
from tests.patches.support import commit, diff, envelope, git, patched, refusal, update
from tests.support.git import as_git_sees
from tests.support.mounts import lacking
from tests.support.storages import on
from tests.support.trees import fill, plant, planted

PROJECT = Path(__file__).parents[2]
NOISE = random.Random(0).randbytes(200_000)


def text(word):
    return b"".join(b"%s %d\n" % (word, n) for n in range(60))


OLD = samples.OLD | {
    "moves/from here": text(b"moved"),
    "renamed": text(b"renamed"),
    "copied": text(b"copied"),
    "becomes-folder": text(b"sinks"),
    "becomes-file/deep/x": text(b"rises"),
    "left": text(b"left"),
    "right": text(b"right"),
    "delta": NOISE,
    "comments": b"-- a/x\n",
}
NEW = samples.NEW | {
    "to thére": text(b"moved"),
    "d/renamed": text(b"renamed") + b"more\n",
    "copied": text(b"copied") + b"original\n",
    "copy": text(b"copied"),
    "copy too": b"first\n" + text(b"copied"),
    "becomes-folder/x": text(b"sinks"),
    "becomes-file": text(b"rises"),
    "left": text(b"right"),
    "right": text(b"left"),
    "delta": NOISE[:150_000] + b"\0new" + NOISE[150_100:],
    "comments": b"++ b/x\n",
    "new-crlf": b"a\r\n",
}
OLD_DISK, NEW_DISK = samples.OLD_DISK | {"link": "a/b"}, samples.NEW_DISK | {"link moved": "a/b"}


def repository(root, *trees, init=()):
    """With a commit for each tree."""
    root.mkdir()
    git(root, "init", "-q", *init)
    for tree in trees:
        git(root, "rm", "-qrf", "--ignore-unmatch", ".")
        plant(root, tree)
        for name in ("run", "d/renamed", "copy", "new-empty") if tree is not trees[0] else ():
            if name in tree:
                (root / name).chmod(0o755)
        commit(root, "a change\n\n- with a list\n+ of points")
    return root


def checkout(root):
    return {name: seen for name, seen in as_git_sees(root).items() if not name.startswith(".git/")}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return repository(tmp_path_factory.mktemp("git") / "source", OLD | OLD_DISK, NEW | NEW_DISK)


@pytest.mark.parametrize(
    "words",
    [
        "show -C -C",
        "show -B --no-renames",
        "show --no-renames -U0",
        "-c core.quotePath=false show --no-prefix -M",
        "format-patch -1 --stdout",
    ],
)
@pytest.mark.parametrize("way", ["store", "following links", "draft"])
def test_what_git_writes(disk, source, words, way):
    plant(disk.root, OLD | OLD_DISK)
    before = as_git_sees(disk.root)
    with sync.open_store(disk.root, follow_links=way == "following links", durable=False) as store:
        target = store.draft("d") if way == "draft" else store
        with target.transaction(undoable=target is store) as tx:
            paths = tx.apply_patch(git(source, *words.split(), "--binary"))
        id = tx.id if target is store else target.commit(undoable=True).id
        assert as_git_sees(disk.root) == (after := checkout(source))
        assert planted(disk.root) == NEW | NEW_DISK
        assert paths == sorted(n for n in before | after if before.get(n) != after.get(n))
        store.undo(id)
    assert as_git_sees(disk.root) == before


def test_two_files_trade_names(storage):
    rename = "diff --git a/{0} b/{1}\nrename from {0}\nrename to {1}\n".format
    storage.fill({"a": b"1", "b": b"2"})
    with sync.transaction(storage.target) as tx:
        tx.apply_patch(rename("a", "b") + rename("b", "a"))
    assert storage.files() == {"a": b"2", "b": b"1"}


@pytest.mark.variants(quick=2, slow=1)
def test_a_series_on_each_storage(storage, tmp_path):
    last = NEW | {"again": NEW["to thére"], "d/renamed": b"last\n", "third": NEW["copied"]}
    del last["to thére"]
    root = repository(tmp_path / "source", OLD, NEW, last, init=["--object-format=sha256"])
    storage.fill(OLD)
    with sync.transaction(storage.target) as tx:
        tx.apply_patch(git(root, "format-patch", "-2", "-C", "-C", "--stdout"))
    assert storage.files() == last


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_what_the_library_writes(disk, source, tmp_path, ending):
    copy = plant(tmp_path / "copy", OLD | OLD_DISK)
    with sync.transaction(copy, durable=False) as tx:
        tx.apply_overlay(source, into=".", prune=True, links="keep")
        patch = tx.diff().replace("\n", ending)
    with sync.transaction(plant(disk.root, OLD | OLD_DISK), durable=False) as tx:
        tx.apply_patch(patch)
    assert as_git_sees(disk.root) == checkout(source)


def test_what_gnu_diff_writes(tmp_path):
    if shutil.which("diff") is None:
        lacking("diff")
    old = {"d/a b": b"1\n2", "gone": b"x\n", "crlf": b"a\r\nb\r\n"}
    new = {"d/a b": b"1\n3\n", "new": b"y\n", "crlf": b"a\r\nc\r\n"}
    fill(tmp_path / "v1", old), fill(tmp_path / "v2", new)
    made = subprocess.run(["diff", "-ruN", "v1", "v2"], cwd=tmp_path, capture_output=True)
    assert patched(old, made.stdout) == new
    made = subprocess.run(["diff", "-ru", "v1", "v2"], cwd=tmp_path, capture_output=True)
    assert "one side only" in refusal(old, made.stdout)
    fill(tmp_path / "v1", {"x": b"1"}), fill(tmp_path / "v2", {"x/y": b"1"})
    made = subprocess.run(["diff", "-ruN", "v1", "v2"], cwd=tmp_path, capture_output=True)
    assert "changes its kind" in refusal(old, made.stdout)


@pytest.mark.slow
@on("minio")
def test_in_a_bucket_the_files_are_read_together(bucket, monkeypatch):
    names, calls = [f"d{n % 2}/f{n}" for n in range(6)], []
    patch = "".join(diff("@@\n-a\n+b\n", name) for name in names)
    patch += envelope("".join(f"*** Add File: e/{name}\n+c\n" for name in names))
    bucket.fill(dict.fromkeys(names, b"a\n"))
    with (
        pytest.raises(so.ConflictError),
        sync.transaction(bucket.url, storage_options=bucket.options) as tx,
    ):
        tx.apply_patch(patch)
        bucket.fill({names[0]: b"a\ntheirs\n"})

    def counted(name, call):
        return lambda *words, **options: calls.append(name) or call(*words, **options)

    async def main():
        async with so.transaction(bucket.url, storage_options=bucket.options) as tx:
            with monkeypatch.context() as patching:
                for name in ("open", "inspect", "fetch"):
                    backend = tx._changes.backend
                    patching.setattr(backend, name, counted(name, getattr(backend, name)))
                await tx.apply_patch(patch)

    anyio.run(main)
    assert calls == ["inspect", "fetch"]
    after = dict.fromkeys(names, b"b\n") | {f"e/{name}": b"c\n" for name in names}
    assert bucket.files() == after | {names[0]: b"b\ntheirs\n"}


def test_a_git_diff_that_is_cut_anywhere_changes_no_file_in_part(tmp_path):
    old = {"a": text(b"a"), "b": b"\0old", "c": text(b"c"), "e": b"gone\n"}
    new = {"a": text(b"a").replace(b"a 5", b"five"), "b": b"\0new", "d": text(b"c") + b"+\n"}
    new["f"] = b"new\nfile\n"
    patch = git(repository(tmp_path / "r", old, new), "show", "--format=", "--binary", "-M")
    whole = [found.start() for found in re.finditer(b"diff --git", patch)]
    for end in sorted({n + k for n in range(len(patch)) if patch[n] == 10 for k in (-1, 1, 4)}):
        try:
            files = patched(old, patch[:end])
        except so.SagaError:
            assert end not in whole
        else:
            assert all(files.get(n) in (old.get(n), new.get(n)) for n in old | new), patch[:end]
    assert patched(old, patch) == new
    assert "already has" in refusal(new, patch)
    assert "other content" in refusal(old | {"b": b"\0theirs"}, patch)
    assert "cut off or altered" in refusal(old, patch.replace(b"+five", b"+six"))


def test_a_plain_diff_that_is_cut_inside_a_hunk_is_refused():
    body = "".join(f"-a {n}\n+b\n" if n in (4, 9, 15) else f" a {n}\n" for n in range(1, 19))
    lines = diff("@@ -2,18 +2,18 @@\n" + body).splitlines(keepends=True)
    for end in range(2, len(lines)):
        assert "cut off" in refusal({"f": text(b"a")}, "".join(lines[:end]))
    assert patched({"f": text(b"a")}, "".join(lines))["f"].count(b"b") == 3


@pytest.mark.parametrize("way", ["store", "draft"])
@pytest.mark.parametrize("verb", ["copy", "rename"])
@pytest.mark.parametrize("hunk", ["", "--- a/f\n+++ b/g\n@@\n-a\n+b\n"])
def test_a_private_file_stays_private(disk, verb, hunk, way):
    disk.fill({"f": b"a\n"})
    (disk.root / "f").chmod(0o600)
    with sync.open_store(disk.root) as store:
        with (store if way == "store" else store.draft("d")).transaction() as tx:
            tx.apply_patch(f"diff --git a/f b/g\n{verb} from f\n{verb} to g\n{hunk}")
        if way == "draft":
            store.draft("d").commit()
    assert (disk.root / "g").stat().st_mode & 0o777 == 0o600
    assert disk.files() == {"g": b"b\n" if hunk else b"a\n"} | (
        {"f": b"a\n"} if verb == "copy" else {}
    )


@pytest.mark.parametrize("follows", [False, True])
def test_no_link_leads_a_patch_out_of_the_root_or_into_git(disk, tmp_path, follows):
    outside = fill(tmp_path / "outside", {"f": b"a\n"})
    tree = {"out": "../outside", "f": "../outside/f", "hooks": ".git/hooks", ".git/hooks/f": b"a\n"}
    link = "diff --git a/l b/l\nnew file mode 120000\n@@ -0,0 +1 @@\n+../outside\n\\ No newline\n"
    patches = [update("-a\n", name) for name in ("f", "out/f", "hooks/f")]
    patches += [link + envelope(f"*** Add File: {name}/new\n") for name in ("l", "out", "hooks")]
    with sync.transaction(plant(disk.root, tree), follow_links=follows) as tx:
        for patch in patches:
            with pytest.raises(so.InvalidInputError, match=r"link|git's own"):
                tx.apply_patch(patch)
    assert (planted(disk.root), planted(outside)) == (tree, {"f": b"a\n"})


def test_two_names_of_one_file_lose_no_hunk(disk):
    with sync.transaction(plant(disk.root, {"f": b"a\nb\n", "l": "f"}), follow_links=True) as tx:
        assert tx.apply_patch(diff("@@\n-a\n+A\n") + diff("@@\n-b\n+B\n", "l")) == ["f"]
    assert planted(disk.root) == {"f": b"A\nB\n", "l": "f"}


@pytest.mark.slow
def test_a_rename_that_the_storage_cannot_make_is_refused(mounts):
    root = fill(mounts.ignoring_case() / "root", {"readme": b"a"})
    with sync.transaction(root) as tx, pytest.raises(so.InvalidInputError, match="one name"):
        tx.apply_patch(update("*** Move to: README\n", "readme"))


def test_only_the_directories_that_it_empties_go(disk):
    plant(disk.root, {"a/b/f": b"", "c/f": b"", "c/empty": None, "d/f": b"", "d/g": b""})
    with sync.transaction(disk.root) as tx:
        tx.apply_patch(envelope("".join(f"*** Delete File: {d}/f\n" for d in ("a/b", "c", "d"))))
        disk.fill({"d/theirs": b""})
    assert planted(disk.root) == {"c/empty": None, "d/g": b"", "d/theirs": b""}


@pytest.mark.parametrize(
    ("patch", "theirs"),
    [
        (update("-a\n+b\n", "d/f"), "d/f"),
        (envelope("*** Add File: new\n"), "new"),
        (envelope("*** Delete File: d/f\n"), "d/new"),
        ("--- a/d/f\n+++ /dev/null\n@@\n-a\n", "d/f"),
    ],
)
def test_a_change_since_the_patch_is_a_conflict(disk, patch, theirs):
    disk.fill({"d/f": b"a\n"})
    with pytest.raises(so.ConflictError), sync.transaction(disk.root) as tx:
        tx.apply_patch(patch)
        disk.fill({theirs: b"theirs\n"})
    assert disk.files() == {"d/f": b"a\n", theirs: b"theirs\n"}


@pytest.mark.parametrize(
    "count",
    [pytest.param(8, marks=pytest.mark.slow), pytest.param(None, marks=pytest.mark.campaign)],
)
def test_the_history_of_this_repository(disk, count):
    """Each commit is one patch, from the commit that was applied before it."""
    if not (PROJECT / ".git").exists() or b"true" in git(
        PROJECT, "rev-parse", "--is-shallow-repository"
    ):
        pytest.skip("needs a clone with its history")
    commits = git(PROJECT, "rev-list", "--reverse", "--topo-order", "HEAD").decode().split()
    previous = git(PROJECT, "hash-object", "-t", "tree", "/dev/null").decode().strip()
    with sync.open_store(disk.root, durable=False) as store:
        for id in commits[:count]:
            if patch := git(PROJECT, "diff-tree", "-p", "--binary", "-C", previous, id):
                with store.transaction() as tx:
                    tx.apply_patch(patch)
            rows = git(PROJECT, "ls-tree", "-rz", id).decode().split("\0")[:-1]
            assert {
                f"{'120000' if link else '100755' if runs else '100644'} blob "
                f"{blob_id(len(data), [data], no_tick)}\t{name}"
                for name, (link, runs, data) in as_git_sees(disk.root).items()
            } == set(rows), id
            previous = id
    assert None not in planted(disk.root).values()
