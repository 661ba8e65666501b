"""``stage_file`` and ``stage_dir`` give what a plain directory gives."""

import contextlib
import os
import random
import shutil
import sqlite3
import stat
import tempfile
import zipfile
from pathlib import Path

import anyio
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._changes import content
from saga_overlay._model import limits
from tests.support.loops import on_both_loops
from tests.support.processes import as_nobody, die, start, was_killed
from tests.support.tiers import SEED, amount
from tests.support.trees import Disk, exactly, fill

LARGE = bytes(range(256)) * 5000


@pytest.fixture(autouse=True)
def tmp(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.glob("saga-overlay-*"))


def changes(tx):
    return {change.path: change.kind for change in tx.result.changes}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@on_both_loops
async def test_a_copy_starts_with_what_the_transaction_sees(storage):
    storage.fill({"d/same": b"s", "d/log": b"1", "d/gone": b"g", "old": LARGE, "d/cut": b"c"})
    async with so.transaction(storage.target) as tx:
        await tx.append("d/log", "2")
        await tx.delete("d/gone")
        await tx.move("old", "d/sub/moved")
        await tx.write("d/new", LARGE)
        async with tx.stage_dir("d") as folder:
            assert {name: data for name, (_, data) in exactly(folder).items() if data} == {
                "same": b"s",
                "log": b"12",
                "cut": b"c",
                "sub/moved": LARGE,
                "new": LARGE,
            }
            (folder / "cut").unlink()
        async with tx.stage_file("d/log") as path:
            await anyio.run_process(["sh", "-c", 'printf 3 >> "$0"', path])
    assert storage.files() == {
        "d/same": b"s",
        "d/log": b"123",
        "d/sub/moved": LARGE,
        "d/new": LARGE,
    }
    assert "d/same" not in changes(tx)


def test_only_what_differs_is_written(disk):
    disk.fill({"same": b"1", "rewritten": b"2", "sly": b"3"})
    with sync.transaction(disk.root) as tx, tx.stage_dir("") as folder:
        times = (folder / "sly").stat()
        assert times.st_mtime_ns == (disk.root / "sly").stat().st_mtime_ns
        (folder / "rewritten").write_bytes(b"2")
        (folder / "sly").write_bytes(b"4")
        os.utime(folder / "sly", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert changes(tx) == {"sly": "modify"}


def test_replace_starts_empty_and_deletes_the_rest(storage):
    storage.fill({"d/a": b"1", "d/sub/b": b"2", "dd": b"3", "f": b"4", "g": b"5"})
    with sync.transaction(storage.target) as tx:
        tx.write("d/staged", "6")
        with tx.stage_dir("d", replace=True) as folder:
            assert not os.listdir(folder)
            (folder / "a").write_bytes(b"new")
        with tx.stage_file("f", replace=True) as path, path.open("ab") as file:
            file.write(b"new")
        with tx.stage_file("g", replace=True):
            pass
        assert not tx.exists("d/sub")
    assert storage.files() == {"d/a": b"new", "dd": b"3", "f": b"new"}


def test_a_copy_past_the_limit_is_refused(storage, monkeypatch):
    monkeypatch.setattr(limits, "COPY_BYTES", 5)
    storage.fill({"d/a": b"123", "d/b": b"456"})
    with sync.transaction(storage.target) as tx:
        with pytest.raises(so.InvalidInputError, match="replace=True"), tx.stage_dir("d"):
            pass
        tx.append("d/a", "456")
        with pytest.raises(so.InvalidInputError, match="replace=True"), tx.stage_file("d/a"):
            pass
        with tx.stage_dir("d", replace=True) as folder:
            (folder / "c").write_bytes(b"1234567")
    assert storage.files() == {"d/c": b"1234567"}


def _step(root, dice):
    """One thing that a program might do in a directory. Many fail, and must fail alike."""
    a, b = (root.joinpath(*dice.choices("abc", k=dice.randint(1, 2))) for _ in range(2))
    text, bits = str(dice.randint(0, 3)), dice.choice([0o600, 0o640, 0o755, 0o644])

    def append():
        with a.open("a") as file:
            file.write(text)

    actions = [append, append, a.mkdir, a.mkdir, a.unlink, lambda: a.rename(b), lambda: a.rename(b)]
    actions += [lambda: shutil.rmtree(a), lambda: a.is_file() and a.chmod(bits)]
    with contextlib.suppress(OSError):
        dice.choice(actions)()


@pytest.mark.parametrize("seed", range(SEED, SEED + amount(quick=8, campaign=400)))
def test_random_work_gives_what_a_plain_directory_does(disk, tmp_path, seed):
    (plain := tmp_path / "plain").mkdir()
    (disk.root / "d").mkdir()
    ours, theirs = random.Random(seed), random.Random(seed)
    for _ in range(4):
        with sync.transaction(disk.root, durable=False) as tx:
            for _ in range(3):
                with tx.stage_dir("d") as folder:
                    assert exactly(folder) == exactly(plain)
                    for _ in range(8):
                        _step(folder, ours)
                        _step(plain, theirs)
        assert exactly(disk.root / "d") == exactly(plain)


@pytest.mark.parametrize("how", ["delete_matching", "overwrite_or_ignore"])
def test_a_pyarrow_dataset(storage, tmp_path, how):
    for rows, days in [(500, ["mon", "tue"]), (300, ["mon"])]:
        table = pa.table({"day": days * rows, "n": range(rows * len(days))})
        pq.write_to_dataset(table, tmp_path / "plain", ["day"], existing_data_behavior=how)
        with sync.transaction(storage.target) as tx, tx.stage_dir("sales") as folder:
            pq.write_to_dataset(table, folder, ["day"], existing_data_behavior=how)
    staged = fill(tmp_path / "read", storage.files()) / "sales"
    ours, theirs = (pq.read_table(p).to_pandas() for p in (staged, tmp_path / "plain"))
    assert sorted(ours.itertuples(index=False)) == sorted(theirs.itertuples(index=False))
    assert len(ours) == (800 if how == "delete_matching" else 1300)


def test_pandas_and_zipfile_append(storage, tmp_path):
    for n in range(2):
        with sync.transaction(storage.target) as tx:
            with tx.stage_file("t.csv") as path:
                pd.DataFrame({"n": [n]}).to_csv(path, mode="a", header=not path.exists())
            with tx.stage_file("t.zip") as path, zipfile.ZipFile(path, "a") as archive:
                archive.writestr(str(n), "x")
    read = fill(tmp_path / "read", storage.files())
    assert list(pd.read_csv(read / "t.csv")["n"]) == [0, 1]
    with zipfile.ZipFile(read / "t.zip") as archive:
        assert archive.namelist() == ["0", "1"]


def insert(path, row, journal="wal"):
    database = sqlite3.connect(path)
    database.execute(f"pragma journal_mode={journal}")
    with database:
        database.execute("create table if not exists t(x)")
        database.execute("insert into t values (?)", [row])
    return database


def rows(storage, folder):
    with contextlib.closing(sqlite3.connect(fill(folder, storage.files()) / "app.db")) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        return [x for (x,) in database.execute("select x from t")]


@pytest.mark.parametrize("journal", ["delete", "persist", "wal"])
@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.variants(quick=12, slow=4)
def test_sqlite(storage, tmp_path, journal, closed):
    for row in range(3):
        with contextlib.ExitStack() as later:
            with sync.transaction(storage.target) as tx, tx.stage_file("app.db") as path:
                later.callback((database := insert(path, row, journal)).close)
                if closed:
                    database.close()
    assert rows(storage, tmp_path / "read") == [0, 1, 2]


@pytest.mark.parametrize("replace", [True, False])
def test_the_log_of_a_database_goes_with_it(storage, tmp_path, replace):
    (plain := tmp_path / "plain").mkdir()
    with contextlib.closing(insert(plain / "app.db", "only in the log")):
        storage.fill({path.name: path.read_bytes() for path in plain.iterdir()})
    storage.fill({"notes": b"1", "notes-journal": b"not a database's"})
    with sync.transaction(storage.target) as tx:
        with tx.stage_file("app.db", replace=replace) as path:
            insert(path, "new").close()
        with tx.stage_file("notes", replace=replace) as path:
            path.write_text("2")
    assert sorted(storage.files()) == ["app.db", "notes", "notes-journal"]
    assert rows(storage, tmp_path / "read") == (["new"] if replace else ["only in the log", "new"])


def test_files_beside_the_path(storage):
    storage.fill({"d/a": b"1", "d/taken": b"2"})
    with sync.transaction(storage.target) as tx:
        with tx.stage_file("d/a") as path:
            path.rename(path.with_suffix(".bak"))
        with pytest.raises(so.InvalidInputError, match="stage_dir"), tx.stage_file("d/b") as path:
            path.write_text("3")
            path.with_name("taken").write_text("4")
        with pytest.raises(so.InvalidInputError, match="outside"), tx.stage_dir("") as folder:
            folder.rename(folder.with_name("elsewhere"))
    assert storage.files() == {"d/a.bak": b"1", "d/taken": b"2"}


@pytest.mark.parametrize(
    ("call", "path", "other"),
    [
        ("stage_file", "d/a", "d/a"),
        ("stage_file", "d/new", "d/new"),
        ("stage_dir", "d", "d/b"),
        ("stage_dir", "d", "d/new"),
    ],
)
def test_another_writer_meanwhile_is_a_conflict(storage, call, path, other):
    storage.fill(before := {"d/a": b"1", "d/b": b"2"})
    with pytest.raises(so.ConflictError) as caught, sync.transaction(storage.target) as tx:
        with getattr(tx, call)(path) as local:
            (local / "a" if local.is_dir() else local).write_text("ours")
            storage.fill({other: b"theirs"})
    assert caught.value.retryable
    assert storage.files() == before | {other: b"theirs"}


@pytest.mark.parametrize("replace", [True, False])
def test_a_change_by_another_call_is_never_lost(disk, replace):
    disk.fill({"d/a": b"1"})
    with sync.transaction(disk.root) as tx:
        with pytest.raises(so.ConflictError, match="another call"):
            with tx.stage_dir("d", replace=replace) as folder:
                tx.append("d/a", "2")
                fill(folder, {"a": b"copy", "b": b"copy"})
        with tx.stage_dir("d", replace=replace) as folder:
            tx.write("d/c", "call")
            fill(folder, {"a": b"12", "e": b"copy"})
    assert disk.files() == {"d/a": b"12", "d/c": b"call", "d/e": b"copy"}


def test_content_that_leaves_memory_meanwhile_is_no_conflict(disk, monkeypatch):
    monkeypatch.setattr(content, "_MEMORY", 10)
    with sync.transaction(disk.root) as tx:
        tx.write("a", "123456")
        with tx.stage_file("a") as path:
            tx.write("b", "123456")
            path.write_text("new")
    assert disk.files() == {"a": b"new", "b": b"123456"}


def test_modes(disk):
    disk.fill({"secret": b"1", "script": b"2", "locked": b"3", "vault/key": b"4"})
    for name, bits in {"secret": 0o600, "locked": 0o444, "vault": 0o700}.items():
        (disk.root / name).chmod(bits)
    with sync.transaction(disk.root) as tx:
        with tx.stage_file("secret", replace=True) as path:
            path.write_text("new")
        with tx.stage_dir("") as folder:
            assert mode(folder / "secret") == 0o600
            (folder / "script").chmod(0o755)
            (folder / "locked").unlink()
            (folder / "locked").write_text("new")
            (folder / "vault").rename(folder / "safe")
            (folder / "closed").mkdir(0o700)
            (folder / "closed/x").write_text("x")
    expected = {"secret": 0o600, "script": 0o755, "locked": 0o644, "safe": 0o700, "closed/x": 0o600}
    assert {name: mode(disk.root / name) for name in expected} == expected


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a file another group")
def test_a_renamed_file_keeps_its_group(disk):
    disk.fill({"log": b"1"})
    os.chown(disk.root / "log", -1, 12345)
    (disk.root / "log").chmod(0o640)
    with sync.transaction(disk.root) as tx, tx.stage_dir("") as folder:
        (folder / "log").rename(folder / "log.1")
        (folder / "log.1").write_text("12")
        (folder / "log").write_text("")
    assert ((disk.root / "log.1").stat().st_gid, mode(disk.root / "log.1")) == (12345, 0o640)
    assert disk.files() == {"log": b"", "log.1": b"12"}


def test_a_copy_of_a_local_file_is_no_more_readable(disk, tmp_path):
    disk.fill({"public": b"old", "chosen": b"old"})
    (secret := fill(tmp_path, {"secret": b"key"}) / "secret").chmod(0o600)
    (link := tmp_path / "link").symlink_to(secret)
    with sync.transaction(disk.root) as tx:
        tx.write("new", link)
        tx.write("edited", secret)
        with tx.stage_file("edited") as path:
            path.write_text("key!")
        tx.write("chosen", secret, mode=0o644)
        tx.write("plain", disk.root / "public")
        tx.append("appended", secret)
    found = [mode(disk.root / name) for name in ("new", "edited", "appended", "chosen", "plain")]
    assert found == [0o600, 0o600, 0o600, 0o644, 0o644]
    with (
        pytest.raises(so.InvalidInputError, match="more people"),
        sync.transaction(disk.root) as tx,
    ):
        tx.write("public", secret)
    assert disk.files()["public"] == b"old"


def test_what_cannot_be_copied_or_staged_is_refused(disk):
    disk.fill({"d/a": b"1", "e/a": b"2"})
    (disk.root / "d/link").symlink_to("../e/a")
    with sync.transaction(disk.root) as tx:
        for block in (tx.stage_dir("d"), tx.stage_dir("e/a"), tx.stage_file("e")):
            with pytest.raises(so.InvalidInputError), block:
                pytest.fail("it was entered")
        with pytest.raises(so.InvalidInputError, match="FIFO"), tx.stage_dir("e") as folder:
            (folder / "a").unlink()
            os.mkfifo(folder / "pipe")
    (disk.root / "d/link").unlink()
    assert (changes(tx), disk.files()) == ({}, {"d/a": b"1", "e/a": b"2"})


def test_two_spellings_in_a_copy_of_storage_that_ignores_case(mounts):
    (disk := Disk(mounts.ignoring_case())).fill({"Data/A": b"1"})
    with sync.transaction(disk.root) as tx:
        with tx.stage_file("data/a") as path, path.open("a") as file:
            file.write("2")
        with pytest.raises(so.InvalidInputError, match="one name"), tx.stage_dir("DATA") as folder:
            if (folder / "a").exists():
                pytest.skip("the temporary directory ignores case too")
            (folder / "a").write_text("over")
        assert tx.read("Data/A") == b"12"
        with tx.stage_dir("data", replace=True) as folder:
            (folder / "a").write_text("3")
    assert disk.files() == {"Data/A": b"3"}


def test_a_nested_store_keeps_its_state(disk):
    with sync.transaction(disk.root / "d/inner", undoable=True) as inner:
        inner.write("a", "1")
    with sync.transaction(disk.root) as tx, tx.stage_dir("d", replace=True):
        pass
    assert changes(tx) == {"d/inner/a": "delete"}
    assert (disk.root / "d/inner/.saga").is_dir()


def test_a_cleaned_temporary_directory_deletes_nothing(disk, tmp):
    disk.fill({"d/a": b"1"})
    with sync.transaction(disk.root) as tx:
        with pytest.raises(so.StorageError, match="TMPDIR"), tx.stage_dir("d"):
            for path in [path for path in tmp.rglob("*") if path.is_file()]:
                path.unlink()
    assert disk.files() == {"d/a": b"1"}
    with sync.open_store(disk.root) as store:
        store.gc()


def test_a_full_temporary_directory(disk, mounts, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(small := mounts.tmpfs(size="64k")))
    disk.fill({"a": LARGE})
    with sync.transaction(disk.root) as tx:
        with pytest.raises(so.StorageError, match="TMPDIR"), tx.stage_file("a"):
            pass
    assert (os.listdir(small), disk.files()) == ([], {"a": LARGE})


@pytest.mark.asyncio
async def test_many_copies_are_private_and_share_one_descriptor(disk, tmp):
    async with so.transaction(disk.root) as tx, contextlib.AsyncExitStack() as stack:
        for n in range(20):
            (await stack.enter_async_context(tx.stage_file(str(n)))).write_text("x")
        assert [mode(area) for area in tmp.iterdir()] == [0o700]
    assert len(disk.files()) == 20


@pytest.mark.parametrize("sweeper", ["recover", "gc", "process"])
def test_what_a_kill_leaves_is_swept(disk, tmp, tmp_path, sweeper):
    def killed():
        with sync.transaction(disk.root) as tx, tx.stage_dir("d") as folder:
            fill(folder, {"sub/dead": b"x"})
            die()

    def sweep():
        with sync.open_store(disk.root) as store:
            if sweeper == "process":
                with store.transaction() as tx, tx.stage_file("other"):
                    pass
            else:
                getattr(store, sweeper)()

    with sync.transaction(disk.root) as tx, tx.stage_file("alive") as path:
        path.write_text("x")
        assert was_killed(start(killed))
        assert list(tmp.rglob("dead"))
        assert not was_killed(start(sweep))
        assert not list(tmp.rglob("dead"))
    assert disk.files() == {"alive": b"x"}


def test_a_kill_leaves_nothing_of_a_source_or_a_seeking_writer(disk, tmp, tmp_path):
    def killed():
        with sync.transaction(disk.root, on_event=die_at_staging) as tx:
            with tx.open("a", "wb") as file:
                file.write(LARGE)
                file.seek(0)
                tx.apply_overlay(archive)

    def die_at_staging(event):
        if event.phase == "staging":
            die()

    source = fill(tmp_path / "source", {str(n): LARGE for n in range(9)})
    archive = shutil.make_archive(source, "tar", source)
    assert was_killed(start(killed))
    assert not os.listdir(tmp)


@on_both_loops
async def test_a_cancellation_stages_nothing_and_leaves_nothing(disk, tmp):
    disk.fill({"d/a": b"1"})
    async with so.transaction(disk.root) as tx:
        with anyio.CancelScope() as scope:
            async with tx.stage_dir("d") as folder:
                (folder / "a").unlink()
                scope.cancel()
        assert (scope.cancelled_caught, os.listdir(tmp)) == (True, [])
    assert disk.files() == {"d/a": b"1"}


def test_a_read_only_directory_in_a_copy_is_cleaned_up(monkeypatch):
    def work():
        with sync.transaction(root / "store") as tx, tx.stage_dir("d") as folder:
            fill(folder, {"sub/a": b"x"})
            (folder / "sub").chmod(0o555)

    monkeypatch.setattr(tempfile, "tempdir", None)
    with tempfile.TemporaryDirectory() as name:
        (root := Path(name)).chmod(0o777)
        monkeypatch.setattr(tempfile, "tempdir", name)
        as_nobody(root, work)
        assert (os.listdir(root), os.listdir(root / "store/d/sub")) == (["store"], ["a"])


def test_a_directory_that_is_closed_in_the_copy_is_not_open_in_the_store(disk):
    disk.fill({"d/private/key": b"old"})
    (disk.root / "d/private").chmod(0o700)
    with sync.transaction(disk.root) as tx, tx.stage_dir("d") as copy:
        (copy / "private").rename(copy / "private.old")
        for name in ("private", "empty"):
            (copy / name).mkdir(0o700)
    modes = {path.name: path.stat().st_mode & 0o777 for path in (disk.root / "d").iterdir()}
    assert modes == dict.fromkeys(["private", "private.old", "empty"], 0o700)
