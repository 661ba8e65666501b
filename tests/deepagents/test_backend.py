"""What ``SagaBackend`` does that the stock backend does not."""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import time

import pytest
import trio
from deepagents.backends import CompositeBackend, FilesystemBackend, StateBackend

import saga_overlay as so
from saga_overlay import deepagents
from saga_overlay.deepagents import SagaBackend, _grep, _reads
from saga_overlay.testing import Fault, FaultyBackend
from saga_overlay_backends.memory import MemoryBackend
from tests.deepagents.support import LEASE, SKILL, agent, answers, backend_on, run, store_on, use
from tests.support.faults import fail
from tests.support.processes import die, start, was_killed
from tests.support.trees import exactly


def test_the_public_names():
    assert deepagents.__all__ == [
        "SagaBackend",
        "SummarizationMiddleware",
        "TransactionMiddleware",
        "Turn",
        "format_section",
        "offload",
    ]


def test_the_library_loads_no_agent_package_and_says_what_to_install():
    code = """
import sys, saga_overlay, saga_overlay.sync, saga_overlay_backends.fsspec
assert not [name for name in sys.modules if name.startswith(("deepagents", "lang"))]
sys.modules["deepagents"] = None
import saga_overlay.deepagents
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith("pip install 'saga-overlay[deepagents]'\n")


def test_skills_come_from_a_bucket_behind_a_route(bucket, how):
    bucket.fill({"review/SKILL.md": SKILL, "review/notes.md": b"notes"})
    prompts = []
    with backend_on(bucket, read_only=True) as skills:
        script = [
            use("read_file", file_path="/skills/review/SKILL.md")
            + use("grep", pattern="twice")
            + use("write_file", file_path="/skills/review/SKILL.md", content=""),
            lambda messages: prompts.append(messages[0].text),
        ]
        backend = CompositeBackend(StateBackend(), {"/skills/": skills})
        read, found, written = answers(run(agent(backend, script, skills=["/skills/"]), how))
    assert "Reviews a diff with care" in prompts[0] and "Read it twice" in read.text
    assert "/skills/review/SKILL.md" in found.text
    assert written.status == "error" and "read-only" in written.text
    assert bucket.names() == ["review/SKILL.md", "review/notes.md"]


def test_a_read_only_backend_leaves_a_crash_alone(place):
    def child():
        with store_on(place, lease=LEASE) as store, store.transaction() as tx:
            tx.write("a", "new")
            tx.publish()
            die()

    assert was_killed(start(child))
    before = place.leftovers()
    with backend_on(place, read_only=True, lease=LEASE) as backend:
        assert "not found" in backend.read("/a").error
    assert place.leftovers() == before != []


def test_the_state_directory_is_invisible(place):
    with backend_on(place, undoable=True) as backend:
        backend.write("/a", "secret"), backend.write("/a", "text")
        assert place.leftovers()
        assert [entry["path"] for entry in backend.ls("/").entries] == ["/a"]
        assert backend.grep("secret").matches == backend.grep("", "/.saga").matches == []
        assert backend.glob(".saga/**").matches == backend.glob("*", "/.saga").matches == []
        for path in ["/.saga", "/.SAGA/.gitignore", "//./.saga/.gitignore"]:
            for call in [backend.read, backend.delete, lambda p: backend.edit(p, "*", "x")]:
                assert call(path).error == call("/nothing").error.replace("/nothing", path)
            assert backend.ls(path).error.endswith("path_not_found")
            assert backend.download_files([path])[0].error == "file_not_found"
            assert backend.upload_files([(path, b"")])[0].error == "permission_denied"
            assert "Permission denied" in backend.write(path, "").error
        assert backend.delete("/").error is None
    assert place.files() == {} and place.leftovers()


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\n", "a\nb", "x\ny\nz", b"\xef\xbb\xbfx\r\ny\r\nz\r\n"),
        (b"a\r\nb\nc\rd", "b", "x\r\ny", b"a\r\nx\ny\nc\rd"),
        (b"a\r\nb", "b", "b\n\\1", b"a\r\nb\r\n\\1"),
    ],
)
def test_an_edit_keeps_the_line_endings(disk, before, old, new, after):
    disk.fill({"f": before})
    with backend_on(disk) as backend:
        assert backend.edit("/f", old, new).occurrences == 1
    assert disk.files() == {"f": after}


def test_what_is_refused_leaves_the_files_intact(disk):
    disk.fill({"a": b"old", "d/real": b"old", "nested/.saga/x": b"theirs"})
    (disk.root / "d/link").symlink_to("real")
    (disk.root / "dir").symlink_to("d")
    before = exactly(disk.root)
    with backend_on(disk, follow_links=False) as backend:
        assert "surrogate" in backend.write("/a", "\ud800").error
        assert "surrogate" in backend.edit("/a", "old", "\ud800").error
        assert "longer than" in backend.write("/" + "n" * 300, "").error
        assert "NUL" in backend.write("/a\0", "").error
        assert "Permission denied" in backend.delete("/nested").error
        for result in [
            backend.read("/d/link"),
            backend.write("/d/link", ""),
            backend.write("/dir/real", ""),
            backend.edit("/d/link", "old", "new"),
        ]:
            assert "symbolic link" in result.error.lower()
        assert [entry["path"] for entry in backend.ls("/d").entries] == ["/d/real"]
        batch = backend.upload_files([("/a", b"new"), ("/d", b"new")])
        assert "another file" in batch[0].error and batch[1].error == "is_directory"
        with pytest.raises(so.InvalidInputError, match="content must be str"):
            backend.write("/a", b"new")
        with pytest.raises(so.InvalidInputError, match="pattern must be str"):
            backend.grep(b"old")
    assert exactly(disk.root) == before


def test_a_file_that_may_not_be_written_is_not_replaced(disk, monkeypatch):
    disk.fill({"a": b"old"})
    (disk.root / "a").chmod(0o444)
    if os.geteuid() == 0:  # It may write to anything.
        monkeypatch.setattr(os, "access", lambda _, wanted, **__: not wanted & os.W_OK)
    with backend_on(disk) as backend:
        assert "Permission denied" in backend.write("/a", "new").error
        assert "Permission denied" in backend.edit("/a", "old", "new").error
    assert disk.files() == {"a": b"old"}


def test_listings_on_disk_have_the_stock_times(disk):
    disk.fill({"w/a": b"text", "w/d/b": b""})
    with backend_on(disk) as backend:
        stock = FilesystemBackend(disk.root)
        assert (backend.ls("/w"), backend.glob("*", "/w")) == (
            stock.ls("/w"),
            stock.glob("*", "/w"),
        )


def test_a_failed_read_is_not_a_missing_file():
    faulty = FaultyBackend(MemoryBackend({"a": b"text"}), Fault(call="open", for_good=True))
    with SagaBackend(faulty) as backend:
        for result in [backend.read("/a"), backend.edit("/a", "t", "x"), backend.grep("t")]:
            assert "the storage failed" in result.error
        with pytest.raises(so.StorageError):
            backend.download_files(["/a"])


def test_a_batch_upload_that_fails_halfway_leaves_nothing(disk, calls):
    with backend_on(disk) as backend, pytest.raises(so.StorageError):
        with calls.once("rename_with", nth=2, before=fail):
            backend.upload_files([(f"/{n}", b"new") for n in range(3)])
    assert disk.files() == {}


@pytest.mark.asyncio
async def test_concurrent_edits_of_one_file_all_land(disk):
    disk.fill({"a": "".join(f"<{n}>" for n in range(20)).encode()})
    async with backend_on(disk) as one, backend_on(disk) as other:
        edits = [(one, other)[n % 2].aedit("/a", f"<{n}>", f"[{n}]") for n in range(20)]
        assert {result.error for result in await asyncio.gather(*edits)} == {None}
    assert disk.files() == {"a": "".join(f"[{n}]" for n in range(20)).encode()}


def test_a_bucket_is_not_downloaded_to_be_searched(bucket, proxy):
    small = {f"src/{n:02}.py": b"hit\n" for n in range(40)}
    bucket.fill(small | {"big.py": b"hit\n" * 300_000, "other.txt": b"hit\n"})

    def downloads(work):
        seen = []
        proxy.rule = lambda request: seen.append(request)
        work()
        paths = [request.path for request in seen if request.method == "GET"]
        return [path for path in paths if path.endswith((".py", ".txt"))]

    with backend_on(bucket, proxy, max_file_size_mb=1) as backend:
        assert downloads(lambda: (backend.ls("/"), backend.ls("/src"), backend.glob("*"))) == []
        assert len(downloads(lambda: backend.grep("hit", glob="*.py"))) == 40
        assert len(downloads(lambda: backend.grep("hit", "/src", max_count=2))) <= 16
        assert len(downloads(lambda: backend.grep("hit", "/other.txt"))) == 1
        assert backend.ls("/").entries[0] == {"path": "/big.py", "is_dir": False, "size": 1_200_000}


def test_the_bounds_of_a_search(disk, monkeypatch):
    disk.fill({"d/a": b"hit\nhit\n", "d/b": b"hit\n" + b"\n" * 9000 + b"\xff"})
    with backend_on(disk) as backend:
        for most, truncated in [(2, True), (3, False)]:
            result = backend.grep("hit", max_count=most)
            assert (len(result.matches), result.truncated) == (most, truncated)
        assert result.error is None
        monkeypatch.setattr(_grep, "DEFAULT_GREP_TIMEOUT", -1)
        monkeypatch.setattr(_reads, "_GLOB_SECONDS", -1)
        assert backend.grep("hit").truncated and backend.glob("*").truncation_reason == "budget"


@pytest.mark.asyncio
async def test_an_open_store_is_a_target_and_stays_open(disk):
    async with so.open_store(disk.root) as store:
        async with SagaBackend(store) as backend:
            backend.write("/a", "text")
        assert await store.read("a") == b"text"
        backend = SagaBackend(store)
    with pytest.raises(so.TransactionClosedError):
        await backend.aread("/a")


def test_it_serves_trio(disk):
    async def turn():
        async with backend.transaction():
            await backend.awrite("/a", "text")
            assert disk.files() == {}

    with backend_on(disk) as backend:
        trio.run(turn)
    assert disk.files() == {"a": b"text"}


def test_a_forked_child_has_its_own_store_and_no_part_in_a_turn(place):
    def refused():
        with pytest.raises(so.TransactionClosedError, match="forked"):
            backend.write("/lost", "text")

    with backend_on(place) as backend:
        assert not was_killed(start(lambda: (backend.write("/child", "text"), backend.close())))
        with backend.transaction():
            assert not was_killed(start(refused))
            backend.write("/parent", "text")
    assert sorted(place.files()) == ["child", "parent"]


def test_closing(disk):
    backend = backend_on(disk)
    with pytest.raises(so.TransactionClosedError), backend.transaction():
        backend.write("/a", "text")
        backend.close()
    backend.close()
    with pytest.raises(so.TransactionClosedError):
        backend.ls("/")
    assert disk.files() == {}


def test_one_that_is_dropped_lets_go_of_its_root(disk):
    def is_held():
        held = []
        for descriptor in os.listdir("/dev/fd"):
            with contextlib.suppress(OSError):
                held.append(os.path.samestat(os.fstat(int(descriptor)), disk.root.stat()))
        return any(held)

    backend = backend_on(disk)
    assert backend.write("/a", "text").error is None and is_held()
    del backend
    deadline = time.monotonic() + 10
    while is_held() and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    assert not is_held()


def test_a_blocking_call_from_an_event_is_refused(disk, caplog):
    with SagaBackend(disk.root, on_event=lambda _: backend.ls("/")) as backend:
        assert backend.write("/a", "text").error is None
    assert "would wait for itself" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"virtual_mode": True},
        {"retries": -1},
        {"max_file_size_mb": "10"},
        {"artifacts_root": "/../x"},
        {"wait_timeout": -1},
        {"lease": 0},
    ],
)
def test_bad_options(options, disk):
    with pytest.raises(so.InvalidInputError):
        SagaBackend(disk.root, **options)
