"""``read``, ``glob`` and ``grep`` tell the truth, with ripgrep and without it."""

import os
import random
import shutil
import subprocess
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from deepagents.backends import FilesystemBackend, filesystem

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._agents import grep, ignores, lines, ripgrep
from saga_overlay.deepagents import SagaBackend
from tests.deepagents.support import backend_on
from tests.support.mounts import lacking, need_root
from tests.support.processes import die, start, was_killed
from tests.support.tiers import SEED, amount
from tests.support.trees import fill, plant
from tests.support.users import STRANGER

HIT = b"hit\n"
CHECKOUT = dict.fromkeys(
    [
        *("app.py", "debug.log", "keep.log", "made.py", ".github/ci.yml", ".git/config"),
        *("node_modules/m/index.js", ".venv/lib/six.py", "src/a.py", "src/x.log", "src/gen/b.py"),
        *("build/out", "src/build/in"),
    ],
    HIT,
) | {
    ".gitignore": b"node_modules/\n*.log\n!keep.log\n/build\nmade.py\n",
    ".venv/.gitignore": b"*\n",
    "src/.gitignore": b"gen\n",
}
TRACKED = ["/.github/ci.yml", "/app.py", "/keep.log", "/src/a.py", "/src/build/in"]


@pytest.fixture
def believed(monkeypatch):
    """For each search with ripgrep, whether its answer was used."""
    if shutil.which("rg") is None:
        lacking("ripgrep")
    outcomes, real = [], ripgrep.sift

    async def sift(*args):
        outcomes.append((found := await real(*args)) is not None)
        return found

    monkeypatch.setattr(ripgrep, "sift", sift)
    return outcomes


@pytest.fixture(params=["ripgrep", "alone"])
def either_way(request, monkeypatch):
    if request.param == "alone":
        monkeypatch.setenv("PATH", "")
    else:
        request.getfixturevalue("believed")


def paths(result):
    assert result.error is None and not result.truncated
    return [match["path"] for match in result.matches]


def test_what_git_ignores_is_left_out_unless_it_is_named(place, either_way):
    place.fill(CHECKOUT)
    with backend_on(place) as backend:
        assert paths(backend.grep("hit")) == TRACKED
        assert paths(backend.glob("*")) == TRACKED
        assert paths(backend.glob("**/*.py")) == ["/app.py", "/src/a.py"]
        assert paths(backend.grep("hit", "/src")) == TRACKED[3:]
        for named in ["/node_modules", "/.venv", "/.venv/lib", "/debug.log", "/src/gen", "/.git"]:
            assert len(paths(backend.grep("hit", named))) == 1, named
        assert paths(backend.glob("node_modules/**/*.js")) == ["/node_modules/m/index.js"]
        assert paths(backend.glob("*.log", "/src")) == ["/src/x.log"]
        assert paths(backend.grep("hit", glob="*.py")) == ["/app.py", "/made.py", "/src/a.py"]


def test_artifacts_are_searched_where_they_are(disk, either_way):
    disk.fill({"results/.gitignore": ignores.OURS + b"\n*.md\n", "results/d/a.md": HIT})
    with backend_on(disk) as backend:
        found = [paths(backend.grep("hit", path)) for path in ["/", "/results", "/results/d"]]
    assert found == [[], ["/results/d/a.md"], ["/results/d/a.md"]]


def test_the_stock_backend_with_ripgrep_agrees(disk, believed):
    disk.fill(CHECKOUT)
    filesystem._resolve_ripgrep_path.cache_clear()
    stock = FilesystemBackend(disk.root, virtual_mode=True)
    with backend_on(disk) as backend:
        for args in [(), ("/src",), ("/node_modules",), ("/", "*.log"), ("/", "*.{py,js}")]:
            visible = [path for path in paths(backend.grep("hit", *args)) if "/." not in path]
            assert visible == sorted(paths(stock.grep("hit", *args))), args
    assert believed == [True] * 5


def test_a_root_inside_a_repository_has_its_rules(tmp_path, either_way):
    names = ["app/a", "app/b.log", "app/dist/c", "app/mine", "scratch/d.log"]
    rules = {".gitignore": b"*.log\n/app/dist\nscratch\n", ".git/info/exclude": b"mine\n"}
    fill(tmp_path / "repo", dict.fromkeys(names, HIT) | rules)
    fill(tmp_path, {".gitignore": b"a\n"})
    for root, found in [("app", "/a"), ("scratch", "/d.log")]:
        with SagaBackend(tmp_path / "repo" / root) as backend:
            assert paths(backend.grep("hit")) == paths(backend.glob("*")) == [found]


@pytest.mark.parametrize(
    "rules", [b"\xef\xbb\xbfa\r\n\r\n{b,c}  \r\n", b"a\n{b,c}\n", b"\xff\na", b"a\nb\t\n", b"a\n[b"]
)
def test_rules_as_people_save_them(disk, rules, either_way):
    disk.fill({"d/.gitignore": rules, "d/a": HIT, "d/b": HIT, "e/b": HIT, "list": b"b\n"})
    (disk.root / "e/.gitignore").symlink_to("../list")
    with backend_on(disk) as backend:
        assert paths(backend.grep("hit", "/d")) == ["/d/b"]
        assert paths(backend.grep("hit", "/e")) == ["/e/b"]


@pytest.mark.parametrize("seed", range(amount(quick=1, campaign=60)))
def test_random_rules_mean_what_they_do_to_git(seed, tmp_path, believed, monkeypatch):
    chance = random.Random(seed + SEED)
    names = ["a", "b", "ab", "a.x", "é", "a b", "#a", "!a"]
    parts = [*names, "*", "*", "**", "*.x", "?", "??", "a*", "[ab]", "[a-b]*", "\\#a", "\\!a"]
    # Not "a**/b", which git takes to match "ab", against its own manual.
    odd = ["[!a]", "[^a]", "{a,b}", "a\\ b", "**a", "\\*"]

    def rule():
        pick = chance.choice
        words = chance.choices(parts * 12 + odd, k=pick([1, 1, 1, 2, 3]))
        return pick(["", "", "", "!", "!", "/", "!/"]) + "/".join(words) + pick(["", "", "/", " "])

    root, files = tmp_path / "root", {}
    folders = ["", *(f"{a}/" for a in names[:3]), "a/a/", "a/b/", "a/a/b/", "b/é/"]
    for folder in folders:
        files |= {folder + name: HIT for name in names if f"{folder}{name}/" not in folders}
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "XDG_CONFIG_HOME": str(tmp_path)}
    subprocess.run(["git", "init", "-q", fill(root, files)], check=True, env=environment)
    with SagaBackend(root) as backend:
        for _ in range(15):
            rules = {f"{f}.gitignore": f"{rule()}\n{rule()}\nz\n".encode() for f in folders[:5]}
            fill(root, rules)
            command = ["git", "ls-files", "-z", "--others", "--exclude-standard"]
            listed = subprocess.check_output(command, cwd=root, env=environment).decode()
            expected = sorted(f"/{name}" for name in listed.split("\0") if name in files)
            assert paths(backend.grep("hit")) == expected, str(rules)
            inner = paths(backend.grep("hit", "/a/a"))
            with monkeypatch.context() as patch:
                patch.setenv("PATH", "")
                assert inner == paths(backend.grep("hit", "/a/a")), rules
    assert any(believed)


def test_staged_and_drafted_changes_are_searched(disk, believed):
    disk.fill({"gone": HIT, "lost": HIT, "won": b"", "x.log": HIT, ".gitignore": b"*.log\n"})

    def change(backend):
        backend.delete("/gone"), backend.write("/lost", ""), backend.write("/won", "hit")
        backend.write("/new/file", "hit"), backend.write("/new/y.log", "hit")
        assert paths(backend.grep("hit")) == ["/new/file", "/won"] and believed.pop()
        backend.delete("/.gitignore")
        assert paths(backend.grep("hit")) == ["/new/file", "/new/y.log", "/won", "/x.log"]

    with sync.open_store(disk.root) as store, SagaBackend(store) as backend:
        with SagaBackend(store.draft("review")) as drafted:
            change(drafted)
        assert paths(backend.grep("hit")) == ["/gone", "/lost"]
        with backend.transaction():
            change(backend)


@pytest.mark.parametrize("store_at", ["top/root", "top/root/d", "top"])
@pytest.mark.parametrize("fate", ["rolled back", "crashed"])
def test_ripgrep_cannot_miss_what_a_transaction_hid_from_it(
    tmp_path, store_at, fate, believed, monkeypatch
):
    root = fill(tmp_path / "top/root", {"d/a": HIT, "d/b": b""})
    begin = ripgrep._Run.begin

    def publish(tx):
        tx.write((root / "d/a").relative_to(tmp_path / store_at), "")
        tx.write((root / "d/b").relative_to(tmp_path / store_at), HIT)
        tx.publish()

    def crash():
        with sync.open_store(tmp_path / store_at) as store, store.transaction() as tx:
            publish(tx)
            die()

    def meanwhile(run, *args):
        """ripgrep sees the published files, though all is as it was before and after."""
        popen = subprocess.Popen

        def hidden(*args, **options):
            with other.transaction() as tx:
                publish(tx)
                (process := popen(*args, **options)).wait()
                tx.rollback()
            return process

        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "Popen", hidden)
            begin(run, *args)

    with SagaBackend(root) as backend, sync.open_store(tmp_path / store_at) as other:
        if fate == "crashed":
            assert was_killed(start(crash))
        else:
            monkeypatch.setattr(ripgrep._Run, "begin", meanwhile)
        assert paths(backend.grep("hit")) == ["/d/a"]


def test_ripgrep_is_not_believed_beside_a_writer(disk, believed):
    disk.fill({"d/a": HIT, "e/a": HIT})
    with sync.open_store(disk.root) as store, backend_on(disk, wait_timeout=1) as backend:
        with store.transaction() as tx:
            tx.write("d/a", ""), tx.write("d/b", HIT)
            tx.publish()
            assert paths(backend.grep("hit", "/d")) == ["/d/a"]
            assert paths(backend.grep("hit", "/e")) == ["/e/a"]
    assert believed == [False, True]


def test_a_ripgrep_that_fails_changes_nothing(disk, tmp_path, monkeypatch):
    disk.fill({"a": HIT})
    (fill(tmp_path / "bin", {"rg": b"#!/bin/sh\nexit 2\n"}) / "rg").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    with backend_on(disk) as backend:
        assert paths(backend.grep("hit")) == ["/a"]


def test_the_text_stays_text(disk, either_way):
    texts = ["--files", "-e", "a.*b", "$(x) 'y", "é\t", "a\0"]
    disk.fill({f"{n}": b"." * 9000 + text.encode() for n, text in enumerate(texts)})
    with backend_on(disk) as backend:
        assert [paths(backend.grep(text)) for text in texts] == [[f"/{n}"] for n in range(6)]


def test_what_cannot_be_read_is_reported_and_the_rest_is_found(either_way):
    need_root()

    def search(root):
        with SagaBackend(root, read_only=True) as backend:
            return (
                backend.grep("hit"),
                backend.glob("*"),
                backend.ls("/"),
                backend.grep("", "/shut"),
            )

    with tempfile.TemporaryDirectory() as folder:
        names = ["a", "secret", "shut/b", "names/c", "z/d"]
        root = plant(Path(folder), dict.fromkeys(names, HIT) | {"link": "shut/b"})
        search(root)  # It imports what the other user may not read.
        for name, mode in [("", 0o755), ("secret", 0o600), ("shut", 0o700), ("names", 0o744)]:
            (root / name).chmod(mode)
        found, globbed, listed, inside = STRANGER.run(search, root)
    assert [match["path"] for match in found.matches] == ["/a", "/z/d"]
    reported = [line.partition(":")[0] for line in found.error.splitlines()[1:]]
    assert {"- /names/c", "- /secret", "- /shut"} <= set(reported) and folder not in found.error
    assert [match["path"] for match in globbed.matches] == ["/a", "/secret", "/z/d"]
    assert (globbed.truncated, globbed.truncation_reason) == (True, "unreadable")
    assert len(listed.entries) == 6 and "Permission denied" in inside.error


def test_large_binary_and_oddly_named_files_are_reported(disk, either_way):
    disk.fill({"large": HIT + b"." * 2000, "binary": b"\0hit only", "latin": b"caf\xe9 hit\n"})
    with backend_on(disk) as backend, backend_on(disk, max_file_size_mb=0.001) as limited:
        assert [m["text"] for m in backend.grep("hit").matches] == ["hit", "caf\ufffd hit"]
        assert "/binary: it holds the text" in backend.grep("only").error
        assert "/large: its 2004 bytes are over the limit" in limited.grep("hit").error
        assert paths(limited.grep("hit", "/large")) == ["/large"]
        disk.fill({os.fsdecode(b"\xff%02d" % n): HIT for n in range(30)})
        assert backend.grep("hit").error.endswith("rename it\n- and 10 more")
        assert backend.glob("*").truncation_reason == "unreadable"


def test_a_bucket_s_large_file_is_reported_and_not_downloaded(bucket, monkeypatch):
    monkeypatch.setattr(grep, "_REMOTE_BYTES", 5)
    bucket.fill({"large": HIT * 2, "small": HIT})
    with backend_on(bucket) as backend:
        found = backend.grep("hit")
        assert len(found.matches) == 1 and "/large: its 8 bytes" in found.error
        assert len(paths(backend.grep("hit", "/large"))) == 2


@pytest.mark.parametrize("piece", [1, 3, 1 << 18])
def test_read_and_grep_count_the_same_lines(disk, piece, monkeypatch):
    monkeypatch.setattr(lines, "_PIECE", piece)
    expected = ["a\fb\vc\x1cd\x85e\u2028f", "é hit", "", "x", "hit hit", "y", "z", "hit"]
    endings = ["\n", "\r\n", "\r", "\r", "\r\n", "\n", "\r", ""]
    disk.fill({"f": "".join(map(str.__add__, expected, endings)).encode()})
    with backend_on(disk) as backend:
        found = backend.grep("hit", context_lines=2).matches
        assert [(m["line"], m["text"]) for m in found] == [(2, "é hit"), (5, "hit hit"), (8, "hit")]
        assert [line["line"] for line in found[1]["context_before"]] == [3, 4]
        assert [line["line"] for line in found[1]["context_after"]] == [6, 7]
        assert [m["line"] for m in backend.grep("hit").matches] == [2, 5, 8]
        for offset, text in enumerate(expected):
            page = backend.read("/f", offset, 1)
            assert (page.file_data["content"].removesuffix("\n"), page.total_lines) == (text, 8)
        disk.fill({"f": "aé\n".encode() * 3 + b"\xff"})
        assert "byte 0xff in position 12" in backend.read("/f").error


@pytest.mark.parametrize("ending", [b"\n", b" "])
def test_memory_does_not_grow_with_a_file(disk, ending, monkeypatch):
    monkeypatch.setattr(lines, "WINDOW_CHARS", 100_000)
    half = (b"." * 999 + ending) * 20_000
    disk.fill({"log": half + b"hit" + half})
    with backend_on(disk) as backend:
        tracemalloc.start()
        try:
            [match], page = backend.grep("hit").matches, backend.read("/log")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 8 << 20
    assert "hit" in match["text"] and match["line"] == half.count(b"\n") + 1
    if ending == b" ":
        assert page.file_data["content"] == half[:100_000].decode() + lines.GAP
    else:
        assert (page.next_offset, page.total_lines) == (100, 40_000)


def test_a_read_of_one_line_depends_on_the_whole_file(disk):
    disk.fill({"f": HIT * 200_000})
    with backend_on(disk) as backend:
        with backend.transaction():
            backend.read("/f", 0, 1), backend.write("/first", "")
        with pytest.raises(so.ConflictError), backend.transaction():
            backend.read("/f", 0, 1), backend.write("/second", "")
            disk.fill({"f": HIT * 199_999 + b"end\n"})
    assert sorted(disk.files()) == ["f", "first"]
