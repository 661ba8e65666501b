"""The same calls give the same results, but for the differences in docs/deepagents.md."""

import asyncio
import contextlib
import dataclasses
import random
import re
import shutil

import pytest
from deepagents.backends import FilesystemBackend, filesystem

from saga_overlay.deepagents import SagaBackend
from tests.deepagents.support import backend_on
from tests.support.tiers import amount
from tests.support.trees import Disk

NAMES = ["a", "b.md", "d", ".h", "é f[1].txt", "p.png"]
PIECES = ["one", "two", "one two", "\n", "\n", " ", "é", "\r\n", "\r", "\ufeff"]
GLOBS = ["*", "*.md", "**/*", "d/*", "/*", ".h", "{a,d}", "**/a", "../*", "[ab]*", ""]


@pytest.fixture(autouse=True)
def without_ripgrep(monkeypatch):
    monkeypatch.setattr(filesystem, "_resolve_ripgrep_path", lambda: None)


class Calls:
    def __init__(self, seed, stock):
        self.random, self.stock = random.Random(seed), stock

    def path(self):
        pick, there = self.random.choice, sorted(self.stock.root.rglob("*"))
        if there and self.random.random() < 0.6:
            path = f"/{pick(there).relative_to(self.stock.root)}"
            return path + pick(["", "", "", "", "/", f"/{pick(NAMES)}", "/a/b.md"])
        names = self.random.choices(NAMES, k=pick([1, 1, 2, 3]))
        return pick(["/"] * 8 + ["", "//", "/./", "/../", "/x..y/"]) + "/".join(names)

    def text(self, most=8):
        return "".join(self.random.choices(PIECES, k=self.random.randint(0, most)))

    def draw(self):
        pick, path = self.random.choice, self.path()
        file = pick(sorted(self.stock.files()) or [path])
        where = pick([None, "/", path])
        data = [self.text().encode() + pick([b"", b"", b"\xff"]) for _ in range(3)]
        return pick(
            [
                ("write", path, self.text()),
                ("write", path, self.text()),
                ("edit", path, self.text(1), self.text(2), pick([True, False])),
                ("edit", file, pick(["one", "two", "\n"]), self.text(2), pick([True, False])),
                ("write", file, self.text(16)),
                ("delete", path),
                ("upload_files", [(self.path(), d) for d in data[: pick([0, 1, 2, 3])]]),
                ("read", path, pick([0, 0, 1, -1, 9]), pick([2000, 2000, 1, 0])),
                ("ls", where or "/"),
                ("glob", pick(GLOBS), where),
                ("grep", pick(["one", "o t", "", "é"]), where, pick([None, None, *GLOBS])),
                ("download_files", [self.path(), path]),
            ]
        )


def outcome(backend, name, args, options, root=None, *, use_async=False):
    try:
        if use_async:
            result = asyncio.run(getattr(backend, f"a{name}")(*args, **options))
        else:
            result = getattr(backend, name)(*args, **options)
    except ValueError as error:
        return {"raised": str(error)}
    if isinstance(result, list):
        return [dataclasses.asdict(item) for item in result]
    found = dataclasses.asdict(result)
    if root and found["error"]:
        found["error"] = found["error"].replace(str(root), "")  # It names the real path.
    for entry in found.get("entries") or found.get("matches") or []:
        entry.pop("modified_at", None)
    if name == "grep" and root:
        found["matches"].sort(key=lambda match: (match["path"], match["line"]))
    return found


def line_feeds(data):
    return re.sub(rb"\r\n?", b"\n", data)


def compare(seed, ours, place, stock, *, in_a_turn, steps):
    theirs, calls = FilesystemBackend(stock.root, virtual_mode=True), Calls(seed, stock)
    on_disk = isinstance(place, Disk)
    for tree in (place, stock):
        tree.fill({"a": b"one\r\ntwo\r\n", "d/b.md": b"one two\none\n", "d/d/.h": b"two"})
    succeeded = set()
    with ours.transaction() if in_a_turn else contextlib.nullcontext():
        for step in range(steps):
            name, *args = calls.draw()
            options = {"context_lines": step % 3} if name == "grep" else {}
            if name == "grep" and (stock.root / (args[1] or "").lstrip("/")).is_file():
                continue  # Without ripgrep, it would search that file's whole directory.
            got = outcome(ours, name, args, options, use_async=step % 2)
            if name == "upload_files" and any(item["error"] for item in got):
                # It writes the files that it can, so it gets a copy to do that to.
                copy = shutil.copytree(stock.root, stock.root.with_name(f"copy-{seed}-{step}"))
                expected = outcome(FilesystemBackend(copy), name, args, options)
                assert any(item["error"] for item in expected)
                for mine, other in zip(got, expected, strict=True):
                    assert mine["error"] == other["error"] or "another file" in mine["error"]
                continue
            if name == "grep":  # It passes over a file that is not UTF-8, and does not say so.
                texts = {f"/{p}" for p, data in stock.files().items() if b"\xff" not in data}
                got["matches"] = [match for match in got["matches"] if match["path"] in texts]
            assert got == outcome(theirs, name, args, options, stock.root), (seed, step, name, args)
            if isinstance(got, dict) and (got.get("error") or got.get("raised")):
                continue
            succeeded.add(name)
            if name == "edit":
                # It turns every line ending of the file into a line feed.
                (mine,), (other,) = ours.download_files(args[:1]), theirs.download_files(args[:1])
                assert line_feeds(mine.content) == other.content
                theirs.upload_files([(args[0], mine.content)])
            if name == "delete" and not on_disk:
                # It has no empty directories.
                for path in sorted(stock.root.rglob("*"), reverse=True):
                    if path.is_dir() and not any(path.iterdir()):
                        path.rmdir()
    assert place.files() == stock.files()
    return succeeded


@pytest.mark.parametrize("in_a_turn", [False, True])
@pytest.mark.parametrize("seed", range(amount(quick=2, campaign=40)))
def test_on_disk(seed, in_a_turn, disk, tmp_path):
    with SagaBackend(disk.root, durable=False) as ours:
        stock = Disk(tmp_path / "stock")
        assert len(compare(seed, ours, disk, stock, in_a_turn=in_a_turn, steps=250)) == 9


def test_in_a_bucket(bucket, tmp_path):
    with backend_on(bucket) as ours:
        stock = Disk(tmp_path / "stock")
        assert len(compare(100, ours, bucket, stock, in_a_turn=False, steps=120)) >= 8
