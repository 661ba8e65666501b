"""Content that outgrows a transaction's memory."""

import hashlib
import threading
import tracemalloc

import anyio
import pytest

import saga_overlay as so
from saga_overlay._changes import content
from saga_overlay.testing import FaultyBackend
from saga_overlay_backends.memory import MemoryBackend
from tests.support.loops import on_both_loops
from tests.support.trees import sha256

FILES = {f"d{n % 3}/f{n}": b"%03d" % n * 100 for n in range(40)}


@pytest.fixture(autouse=True)
def room_for_ten_files(monkeypatch):
    monkeypatch.setattr(content, "_MEMORY", 3000)


@on_both_loops
async def test_every_kind_of_change_survives_a_move_to_the_storage(storage):
    storage.fill({"log": b"1", "old": b"old"})
    async with so.transaction(storage.target) as tx:
        await tx.append("log", b"2")
        await tx.write("old", b"new")
        await tx.write("from", b"moved")
        await tx.move("from", "deep/to")
        await tx.write("two", b"a")
        await tx.append("two", b"b")
        await tx.write("empty", b"")
        for path, data in FILES.items():
            await tx.write(path, data)
        await tx.append("old", b"er")
        new = {"log": b"12", "old": b"newer", "deep/to": b"moved", "two": b"ab", "empty": b""}
        assert {path: await tx.read(path) for path in await tx.list()} == new | FILES
    assert storage.files() == new | FILES


@pytest.mark.asyncio
async def test_a_file_that_is_written_again_during_the_move_keeps_its_last_content():
    moving, rewritten = threading.Event(), threading.Event()

    def hook(name, args, proceed):
        if name == "create_slot" and not moving.is_set():
            moving.set()
            rewritten.wait(10)
        return proceed()

    async def rewrite():
        await anyio.to_thread.run_sync(moving.wait)
        await tx.write("d0/f0", b"")
        await tx.delete("d1/f1")
        rewritten.set()

    backend = MemoryBackend()
    async with so.transaction(FaultyBackend(backend, hook)) as tx:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(rewrite)
            for path, data in FILES.items():
                await tx.write(path, data)
    expected = FILES | {"d0/f0": b""}
    del expected["d1/f1"]
    assert backend.files() == expected


@pytest.mark.asyncio
async def test_a_move_that_fails_loses_nothing_that_was_staged():
    calls = []

    def hook(name, args, proceed):
        calls.append(name)
        if name == "create_slot" and calls.count(name) == 4:
            raise OSError("full")
        return proceed()

    backend, refused = MemoryBackend(), []
    async with so.transaction(FaultyBackend(backend, hook)) as tx:
        for path, data in FILES.items():
            try:
                await tx.write(path, data)
            except so.StorageError:
                refused.append(path)
    assert len(refused) == 1
    assert backend.files() == {path: data for path, data in FILES.items() if path not in refused}


@pytest.mark.parametrize("with_savepoints", [False, True])
@pytest.mark.asyncio
async def test_memory_stays_bounded(tmp_path, monkeypatch, with_savepoints):
    monkeypatch.setattr(content, "_MEMORY", 1 << 20)
    async with so.transaction(tmp_path, durable=False) as tx:
        tracemalloc.start()
        try:
            for n in range(200):
                await tx.write(f"f{n}", bytes([n]) * 60_000)
                if with_savepoints and n % 12 == 11:
                    with pytest.raises(KeyError):
                        async with tx.savepoint():
                            for more in range(6):
                                await tx.write(f"discarded{more}", bytes(60_000))
                            raise KeyError
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 3 << 20
    assert [(tmp_path / f"f{n}").read_bytes() for n in range(200)] == [
        bytes([n]) * 60_000 for n in range(200)
    ]


@pytest.mark.parametrize("threads", [True, False])
@pytest.mark.asyncio
async def test_a_large_write_has_the_right_digest(tmp_path, monkeypatch, threads):
    data, start = hashlib.shake_128(b"large").digest(9 << 20), threading.Thread.start

    def refuse(thread):
        if "hash" in thread.name:
            raise RuntimeError("can't start new thread")
        start(thread)

    if not threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    async with so.transaction(tmp_path) as tx, tx.open("large", "wb") as file:
        for piece in (b"head", data, b"tail"):
            await file.write(piece)
    assert tx.result.changes[0].sha256 == sha256(b"head" + data + b"tail")
    assert (tmp_path / "large").read_bytes() == b"head" + data + b"tail"
