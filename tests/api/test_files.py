import contextlib
import hashlib
import os
from pathlib import PurePosixPath

import anyio
import pytest

import saga_overlay as so
from saga_overlay._commit.planner import Planner
from saga_overlay._model import limits
from saga_overlay_backends.memory import MemoryBackend
from tests.support.loops import on_both_loops
from tests.support.trees import exactly, sha256

LARGE = hashlib.shake_128(b"large").digest(3 << 20)


@on_both_loops
async def test_changes_are_private_until_the_commit(storage):
    old = {"edit": b"old", "log": b"1", "gone": b"x", "from": b"m"}
    storage.fill(old)
    async with so.transaction(storage.target, label="why") as tx:
        await tx.write("edit", "néw\r\n")
        await tx.write(PurePosixPath("./a//b/new"), bytearray(b"n"))
        await tx.append("log", b"2")
        await tx.append("fresh", b"f")
        await tx.delete("gone")
        await tx.move("from", "to")
        assert await tx.read_text("edit") == "néw\r\n"
        assert await tx.stat("log") == so.FileInfo(path="log", size=2, sha256=sha256(b"12"))
        assert [await tx.exists(path) for path in ("gone", "to", "a/b")] == [False, True, True]
        assert await tx.list() == ["a/b/new", "edit", "fresh", "log", "to"]
        assert (storage.files(), tx.result) == (old, None)
    new = {"edit": "néw\r\n".encode(), "a/b/new": b"n", "log": b"12", "fresh": b"f", "to": b"m"}
    assert (storage.files(), storage.leftovers()) == (new, [])
    assert (tx.result.id, tx.result.label) == (tx.id, "why")
    changes = {change.path: change for change in tx.result.changes}
    assert changes["gone"] == so.Change(
        path="gone", kind="delete", size=None, sha256=None, base_sha256=sha256(b"x")
    )
    assert (changes["to"].kind, changes["edit"].kind, changes["log"].size) == ("add", "modify", 2)


@on_both_loops
async def test_the_users_exception_comes_out_unchanged(storage):
    storage.fill({"a": b"old"})
    mine = OSError("mine")
    with pytest.raises(OSError) as caught:
        async with so.transaction(storage.target) as tx:
            await tx.write("a", b"new")
            await tx.write("d/e/f", LARGE)
            await tx.publish()
            assert storage.files() == {"a": b"new", "d/e/f": LARGE}
            raise mine
    assert caught.value is mine
    assert (storage.files(), storage.leftovers(), tx.result) == ({"a": b"old"}, [], None)


@pytest.mark.asyncio
async def test_rollback_ends_the_transaction_without_an_exception(storage):
    async with so.transaction(storage.target) as tx:
        await tx.write("a", b"x")
        await tx.publish()
        await tx.rollback()
        with pytest.raises(so.TransactionClosedError):
            await tx.write("b", b"x")
    assert (storage.files(), tx.result) == ({}, None)


@pytest.mark.parametrize(
    "change", [lambda tx: tx.delete("B"), lambda tx: tx.move("B", "C"), lambda tx: tx.read("B")]
)
@pytest.mark.asyncio
async def test_add_a_then_change_a_missing_b(storage, change):
    with pytest.raises(FileNotFoundError, match="'B'") as caught:
        async with so.transaction(storage.target) as tx:
            await tx.write("A", b"a")
            await tx.publish()
            await change(tx)
    assert isinstance(caught.value, so.NotFoundError)
    assert storage.files() == {}


@pytest.mark.asyncio
async def test_expectations(storage):
    storage.fill({"a": b"old"})
    async with so.transaction(storage.target) as tx:
        for call in (
            lambda: tx.write("a", b"x", expect=so.ABSENT),
            lambda: tx.write("a", b"x", expect=sha256(b"other")),
            lambda: tx.write("b", b"x", expect=sha256(b"old")),
            lambda: tx.delete("a", expect=sha256(b"other")),
        ):
            with pytest.raises(so.ConflictError) as caught:
                await call()
            assert caught.value.reason is so.ConflictReason.FAILED_EXPECTATION
            assert not caught.value.retryable
        await tx.write("a", b"new", expect=sha256(b"old").upper())
        await tx.write("a", b"newer", expect=sha256(b"new"))
        await tx.write("b", b"b", expect=so.ABSENT)
    assert storage.files() == {"a": b"newer", "b": b"b"}


@pytest.mark.asyncio
async def test_a_file_that_appears_after_it_was_seen_missing_is_left_alone(storage):
    with pytest.raises(so.ConflictError) as caught:
        async with so.transaction(storage.target) as tx:
            await tx.write("a", b"ours", expect=so.ABSENT)
            storage.fill({"a": b"theirs"})
    assert caught.value.reason is so.ConflictReason.FAILED_EXPECTATION
    assert storage.files() == {"a": b"theirs"}


@pytest.mark.asyncio
async def test_directories(storage):
    storage.fill({"skills/a/x": b"1", "skills/a/d/y": b"2", "skills/ab": b"3", "old/z": b"4"})
    async with so.transaction(storage.target) as tx:
        assert await tx.list("skills/a/") == ["skills/a/d/y", "skills/a/x"]
        assert await tx.list("skills/ab") == await tx.list("nowhere") == []
        with pytest.raises(so.InvalidInputError, match="recursive"):
            await tx.delete("skills/a")
        with pytest.raises(so.ConflictError, match="overwrite"):
            await tx.move("old/z", "skills/ab")
        with pytest.raises(so.InvalidInputError, match="itself"):
            await tx.move("skills", "skills/a/inside")
        await tx.move("skills/a", "moved")
        await tx.delete("old", recursive=True)
        await tx.write("old", b"now a file")
        await tx.delete("nothing", missing_ok=True)
        assert not await tx.exists("skills/a")
        await tx.move("skills/ab", "aside")
        await tx.move("aside", "skills/ab/now-a-folder")
        assert await tx.list("skills") == ["skills/ab/now-a-folder"]
    expected = {
        "moved/x": b"1",
        "moved/d/y": b"2",
        "skills/ab/now-a-folder": b"3",
        "old": b"now a file",
    }
    assert storage.files() == expected


@pytest.mark.parametrize("path", ["file/inside", "folder"])
@pytest.mark.asyncio
async def test_a_file_and_a_directory_cannot_share_a_name(storage, path):
    old = {"file": b"f", "folder/x": b"x"}
    storage.fill(old)
    with pytest.raises(so.InvalidInputError, match=r"directory"):
        async with so.transaction(storage.target) as tx:
            await tx.write("first", b"x")
            await tx.write(path, b"x")
    assert storage.files() == old


@pytest.mark.parametrize(
    "name",
    ["with space", "100%25", "f[1]*?", "line\nbreak", "日本語/файл/ملف", "-rf", "a\\b", "x" * 255],
)
@pytest.mark.asyncio
@pytest.mark.variants(quick=16, slow=7)
async def test_odd_names(storage, name):
    if "\\" in name and getattr(storage, "name", "") == "seaweedfs":
        pytest.skip("this server alters the name, so it is refused")
    storage.fill({"f1": b"bystander"})
    async with so.open_store(storage.target) as store:
        async with store.transaction() as tx:
            await tx.write(name, b"1")
        async with store.transaction() as tx:
            await tx.delete(name)
            await tx.publish()
            await tx.rollback()
        assert await store.list() == sorted(["f1", name])
        assert await store.read(name) == b"1"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("../out", r"'\.\.'"),
        ("a/../b", r"'\.\.'"),
        ("/etc/passwd", "absolute"),
        (".saga/x", "reserved"),
        ("a/.SAGA/x", "reserved"),
        ("", "root"),
        ("a\0b", "NUL"),
        ("\udcff", "UTF-8"),
        ("x" * 256, "255"),
        ("d/" * 128 + "x", "128"),
        (("x" * 200 + "/") * 21, "4096"),
        (b"bytes", "str"),
    ],
    ids=lambda value: ascii(value)[:20],
)
@pytest.mark.asyncio
async def test_bad_paths(storage, path, cause):
    async with so.open_store(storage.target) as store, store.transaction() as tx:
        for call in (
            lambda: tx.write(path, b"x"),
            lambda: tx.append(path, b"x"),
            lambda: tx.delete(path),
            lambda: tx.move("a", path),
            lambda: tx.read(path),
            lambda: store.read(path),
        ):
            with pytest.raises(so.InvalidInputError, match=cause):
                await call()
    assert storage.files() == {}


@pytest.mark.asyncio
async def test_the_deepest_and_longest_path_works(disk):
    path = "/".join(["d" * 31] * limits.PATH_DEPTH) + "x"
    assert len(path) == limits.PATH_BYTES
    async with so.open_store(disk.root) as store:
        async with store.transaction() as tx:
            await tx.write(path, b"deep")
        assert (await store.list(), await store.read(path)) == ([path], b"deep")
        async with store.transaction() as tx:
            await tx.delete("d" * 31, recursive=True)
    assert os.listdir(disk.root) == [".saga"]


@pytest.mark.asyncio
async def test_the_limits_on_files_and_on_the_journal(storage, monkeypatch):
    monkeypatch.setattr(limits, "FILES", 3)
    for publish in (False, True):
        with pytest.raises(so.InvalidInputError, match="at most 3 files"):
            async with so.transaction(storage.target) as tx:
                for n in range(4):
                    await tx.write(str(n), b"x")
                    if publish:
                        await tx.publish()
    monkeypatch.setattr(limits, "JOURNAL_BYTES", 5000)
    with pytest.raises(so.InvalidInputError, match="5000 bytes"):
        async with so.transaction(storage.target) as tx:
            for _ in range(20):
                await tx.write("a", b"x")
                await tx.publish()
    assert (storage.files(), storage.leftovers()) == ({}, [])


@pytest.mark.asyncio
async def test_bad_data_leaves_the_file_intact(storage, tmp_path):
    storage.fill({"a": b"\xff"})
    os.mkfifo(tmp_path / "fifo")
    async with so.transaction(storage.target) as tx:
        for data, options, cause in [
            ("lone \ud800", {}, "surrogate"),
            (42, {}, "int"),
            (tmp_path / "fifo", {}, "FIFO"),
            (tmp_path, {}, "directory"),
            (b"", {"mode": 0o10644}, "mode"),
            (b"", {"expect": "abc"}, "SHA-256"),
        ]:
            with pytest.raises(so.InvalidInputError, match=cause):
                await tx.write("a", data, **options)
        with pytest.raises(so.NotFoundError):
            await tx.write("a", tmp_path / "missing")
        with pytest.raises(so.InvalidInputError, match="decode"):
            await tx.read_text("a")
    assert storage.files() == {"a": b"\xff"}


@pytest.mark.parametrize("old", [b"a\r\nb\r\n", b"\xef\xbb\xbfbom", b"\xff\xfe\x00", b""])
@pytest.mark.asyncio
async def test_an_append_keeps_the_old_bytes_exactly(storage, old):
    storage.fill({"log": old})
    async with so.transaction(storage.target) as tx:
        await tx.append("log", "é\n")
        await tx.append("log", LARGE)
    assert storage.files() == {"log": old + b"\xc3\xa9\n" + LARGE}


@on_both_loops
async def test_every_kind_of_data(storage, tmp_path):
    async def pieces():
        buffer = bytearray(1 << 19)
        for start in range(0, len(LARGE), len(buffer)):
            buffer[:] = LARGE[start : start + len(buffer)]
            yield buffer

    (source := tmp_path / "source").write_bytes(LARGE)
    async with so.transaction(storage.target) as tx:
        await tx.write("iterable", pieces())
        await tx.write("copy", source)
        source.unlink()
        assert await tx.read("copy") == LARGE
    assert storage.files() == {"iterable": LARGE, "copy": LARGE}


@on_both_loops
async def test_streams(storage):
    storage.fill({"log": b"one\ntw"})
    async with so.transaction(storage.target) as tx:
        async with tx.open("big", "wb") as file:
            assert await file.write(LARGE) == len(LARGE)
            await file.write("end")
            with pytest.raises(so.InvalidInputError, match="'big' is open"):
                await tx.publish()
        with pytest.raises(so.TransactionClosedError):
            await file.write(b"late")
        with pytest.raises(KeyError):
            async with tx.open("discarded", "wb") as file:
                await file.write(LARGE)
                raise KeyError
        await tx.append("log", b"o\nthree")
        async with tx.open("log", "rb") as file:
            assert [line async for line in file] == [b"one\n", b"two\n", b"three"]
        async with tx.open("big", "rb") as file:
            await file.seek(-5, os.SEEK_END)
            assert (await file.read(4), await file.tell()) == (LARGE[-2:] + b"en", len(LARGE) + 2)
    assert storage.files() == {"big": LARGE + b"end", "log": b"one\ntwo\nthree"}


@pytest.mark.asyncio
async def test_a_call_that_was_never_awaited_is_an_error(storage):
    storage.fill({"a": b"old"})
    with pytest.raises(so.InvalidInputError, match="never awaited"):
        async with so.transaction(storage.target) as tx, tx.open("a", "wb") as file:
            file.write(b"new")
    with pytest.raises(so.InvalidInputError, match=r"delete\(\) was called but never awaited"):
        async with so.transaction(storage.target) as tx:
            await tx.write("b", b"half")
            tx.delete("a")
    assert storage.files() == {"a": b"old"}


@on_both_loops
async def test_staging_through_real_paths(storage):
    async with so.transaction(storage.target) as tx:
        async with tx.stage_file("out/table.csv") as path:
            assert path.name == "table.csv"
            await anyio.run_process(["sh", "-c", 'echo 1,2 > "$0"', path])
        async with tx.stage_dir("parts") as folder:
            (folder / "day=1").mkdir()
            (folder / "day=1/0").write_bytes(LARGE)
        with pytest.raises(KeyError):
            async with tx.stage_dir("discarded") as other:
                (other / "x").write_bytes(b"x")
                raise KeyError
        async with tx.stage_file("forgotten"), tx.stage_dir("unused"):
            pass
        assert not (path.parent.exists() or folder.exists() or other.exists())
    assert storage.files() == {"out/table.csv": b"1,2\n", "parts/day=1/0": LARGE}


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.asyncio
async def test_a_reader_keeps_its_content_across_a_publish(storage, exists):
    storage.fill({"big": bytes(len(LARGE))} if exists else {})
    async with so.transaction(storage.target) as tx:
        await tx.write("big", LARGE)
        async with tx.open("big") as file:
            start = await file.read(10)
            await tx.publish()
            assert start + await file.read() == LARGE


@pytest.mark.asyncio
async def test_a_staged_file_cannot_mask_a_directory_from_its_deletion(storage):
    storage.fill({"d/x": b"x"})
    with pytest.raises(so.InvalidInputError, match="'d' is a directory"):
        async with so.transaction(storage.target) as tx:
            await tx.write("d", b"z")
            await tx.delete("d", recursive=True)
    async with so.transaction(storage.target) as tx:
        await tx.delete("d", recursive=True)
        await tx.append("d", b"z")
        assert await tx.read("d") == b"z"
    assert storage.files() == {"d": b"z"}


@pytest.mark.parametrize("commit", [True, False])
@pytest.mark.asyncio
async def test_a_moved_directory_keeps_its_permissions_and_empty_folders(disk, commit):
    disk.fill({"private/key": b"k"})
    (disk.root / "private/empty").mkdir(0o750)
    (disk.root / "private").chmod(0o700)
    before = exactly(disk.root)
    async with so.transaction(disk.root) as tx:
        await tx.move("private", "via")
        await tx.move("via", "moved")
        assert await tx.exists("moved/empty")
        await tx.publish()
        if not commit:
            await tx.rollback()
    moved = {path.replace("private", "moved"): state for path, state in before.items()}
    assert (exactly(disk.root), disk.leftovers()) == (moved if commit else before, [])


@pytest.mark.parametrize(
    ("call", "theirs"),
    [
        (lambda tx: tx.write("n", b"ours", expect=so.ABSENT), {"n": b"theirs"}),
        (lambda tx: tx.move("d/a", "n"), {"n": b"theirs"}),
        (lambda tx: tx.move("d/a", "b", overwrite=True), {"d/a": None}),
        (lambda tx: tx.move("d", "e"), {"d/a": None}),
    ],
)
@pytest.mark.asyncio
async def test_a_change_between_validating_and_planning_is_a_conflict(monkeypatch, call, theirs):
    def plan(self):
        for path, data in theirs.items():
            backend.put(path, data)
        return real(self)

    backend, real = MemoryBackend({"d/a": b"a", "b": b"b"}), Planner.plan
    expected = {path: data for path, data in (backend.files() | theirs).items() if data}
    monkeypatch.setattr(Planner, "plan", plan)
    with pytest.raises(so.ConflictError):
        async with so.transaction(backend) as tx:
            await call(tx)
    assert backend.files() == expected


@pytest.mark.parametrize("commit", [True, False])
@pytest.mark.asyncio
async def test_a_directory_moved_to_a_name_just_freed_brings_its_permissions(disk, commit):
    disk.fill(
        {"live/both": b"old", "live/sub/old": b"old", "next/both": b"new", "next/sub/n": b"n"}
    )
    (disk.root / "next").chmod(0o700)
    before, live, next = (exactly(disk.root / name) for name in ("", "live", "next"))
    async with so.transaction(disk.root) as tx:
        await tx.move("live", "previous")
        await tx.move("next", "live")
        await tx.publish()
        assert (exactly(disk.root / "previous"), exactly(disk.root / "live")) == (live, next)
        assert (disk.root / "live").stat().st_mode & 0o777 == 0o700
        if not commit:
            await tx.rollback()
    assert commit or exactly(disk.root) == before


@pytest.mark.asyncio
async def test_a_move_past_the_limit_on_files_stages_neither_half(disk, monkeypatch):
    monkeypatch.setattr(limits, "FILES", 2)
    disk.fill({"from": b"moved"})
    async with so.transaction(disk.root) as tx:
        await tx.write("a", b"")
        with pytest.raises(so.InvalidInputError, match="at most 2 files"):
            await tx.move("from", "to")
        await tx.move("a", "b")
    assert disk.files() == {"from": b"moved", "b": b""}


@pytest.mark.asyncio
async def test_a_reader_that_outlasts_its_savepoint_never_reads_the_displaced_file(storage):
    storage.fill({"large": bytes(len(LARGE))})
    async with so.transaction(storage.target) as tx, contextlib.AsyncExitStack() as stack:
        await tx.write("large", LARGE)
        with pytest.raises(KeyError):
            async with tx.savepoint():
                await tx.append("large", b"tail")
                file = await stack.enter_async_context(tx.open("large"))
                raise KeyError
        await tx.publish()
        assert sha256(await file.read()) == sha256(LARGE + b"tail")


@pytest.mark.asyncio
async def test_a_reader_of_content_that_went_with_its_transaction_says_so(bucket):
    async with so.transaction(bucket.target) as tx:
        await tx.write("large", LARGE)
        async with tx.open("large") as file:
            await tx.rollback()
            with pytest.raises(so.TransactionClosedError, match="large"):
                await file.read()
