"""What each call does, in a transaction and outside one."""

import contextlib
import gc
import gzip
import io
import os
import random
import shutil
import stat
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import fsspec
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.fsspec import SagaFileSystem
from saga_overlay.testing import Fault, FaultyBackend
from saga_overlay_backends.local import LocalBackend
from tests.support.processes import crash
from tests.support.storages import CONDITIONAL, on
from tests.support.tiers import SEED, amount
from tests.support.trees import Disk, plant, planted

LARGE = random.Random(0).randbytes(3 << 20)
OVER = ["transaction", "store", "draft"]


@contextlib.contextmanager
def filesystem(target, over="transaction", **options):
    """What it has done is in the store by the end."""
    with sync.open_store(target, durable=False, **options) as store:
        if over == "transaction":
            with store.transaction() as tx:
                yield SagaFileSystem(tx)
        else:
            yield SagaFileSystem(draft := store.draft("d") if over == "draft" else store)
            if over == "draft":
                draft.commit()


@pytest.mark.variants(quick=6, slow=1)
@pytest.mark.parametrize("over", OVER)
def test_it_reads_its_own_changes(storage, over):
    storage.fill({"d/log": b"0", "d/large": LARGE, "d/sub/gone": b"", "top": b"t"})
    with filesystem(storage.target, over) as fs:
        fs.pipe_file("d/log", b"12", mode="append")
        with fs.open("d/log", "ab") as file:
            assert (file.write(b"3"), file.tell()) == (1, 4)
        fs.mv("d/large", "e/f/large")
        fs.pipe_file("d/new", LARGE[::-1])
        fs.rm("d/sub", recursive=True)
        listing = [(info["name"], info["type"], info["size"]) for info in fs.ls("d")]
        assert listing == [("d/log", "file", 4), ("d/new", "file", len(LARGE))]
        assert fs.ls("", detail=False) == ["d", "e", "top"]
        assert fs.ls("/e", detail=False) == ["/e/f"]
        assert fs.find("e", withdirs=True) == ["e", "e/f", "e/f/large"]
        assert fs.find("", maxdepth=2) == ["d/log", "d/new", "top"]
        assert (fs.glob("*/l*"), fs.du("e")) == (["d/log"], len(LARGE))
        for path, data in {"d/log": b"0123", "e/f/large": LARGE, "d/new": LARGE[::-1]}.items():
            for start, end in [(None, None), (1, 3), (-2, None), (2, -1), (3, 1), (1 << 30, None)]:
                assert fs.cat_file(path, start, end) == data[start:end]
        before = fs.checksum("top")
        fs.pipe_file("top", b"u")
        assert fs.checksum("top") != before or getattr(storage, "name", "") == "sftp"
    assert storage.files() == {
        "d/log": b"0123",
        "d/new": LARGE[::-1],
        "e/f/large": LARGE,
        "top": b"u",
    }


@pytest.mark.parametrize("over", OVER)
def test_random_calls_do_what_they_do_to_a_plain_directory(tmp_path, over):
    def path():
        return "/".join(chance.choices(["a", "b[1]", "~"], k=chance.randint(1, 3)))

    for seed in range(amount(quick=2, campaign=60)):
        chance = random.Random(f"{SEED} {seed}")
        plain, root = plant(tmp_path / f"plain{seed}", {}), plant(tmp_path / str(seed), {})
        for _ in range(2):
            with filesystem(root, over) as fs:
                for n in range(25):
                    one, other = plain / (name := path()), plain / (second := path())
                    is_free = not any(p.is_file() for p in other.parents)
                    verb = chance.choice(["write", "write", "mkdir", "rm", "mv", "cp"])
                    if verb == "write" and is_free and not other.is_dir():
                        plant(plain, {second: b"%d" % n})
                        fs.makedirs(fs._parent(second), exist_ok=True)
                        fs.pipe_file(second, b"%d" % n)
                    elif verb == "mkdir" and is_free and not other.exists():
                        other.mkdir(parents=True)
                        fs.mkdir(second)
                    elif verb == "rm" and one.exists():
                        shutil.rmtree(one) if one.is_dir() else one.unlink()
                        fs.rm(name, recursive=True)
                    elif verb in ("mv", "cp") and one.exists() and other.parent.is_dir():
                        final = other / one.name if other.is_dir() else other
                        if not (final.exists() or one in final.parents):
                            copy = shutil.copytree if one.is_dir() else shutil.copy
                            (shutil.move if verb == "mv" else copy)(one, final)
                            getattr(fs, verb)(name, second, recursive=True)
                    names = sorted(str(p.relative_to(plain)) for p in plain.rglob("*"))
                    assert fs.find("", withdirs=True) == fs.find("", 99, withdirs=True) == names
            assert planted(root) == planted(plain)


@pytest.mark.variants(quick=None, slow=1)
@pytest.mark.parametrize("over", OVER)
def test_a_block_is_rolled_back_when_the_second_of_three_files_fails(place, over):
    place.fill(old := {"1": b"old", "2": b"old"})
    with filesystem(place.target, over, **place.options) as fs:
        with pytest.raises(KeyError), fs.transaction:
            for name in "123":
                with fs.open(name, "wb") as file:
                    file.write({"1": b"new", "3": b"new"}[name])
        assert fs.cat("*") == old
        with fs.transaction, ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: fs.pipe_file(f"d/{n}", b"x"), range(16)))
            assert place.files() == old
    assert place.files() == old | {f"d/{n}": b"x" for n in range(16)}


def test_a_block_is_rolled_back_when_the_storage_refuses_the_second_file(place):
    place.fill(old := {"1": b"old", "2/in-the-way": b"old"})
    fs = SagaFileSystem(place.target, **place.options)
    with pytest.raises(so.InvalidInputError, match="directory"), fs.transaction:
        fs.pipe({"1": b"new", "2": b"new", "3": b"new"})
    assert place.files() == old


def test_a_block_is_rolled_back_when_it_fails_after_its_files_are_in_place(disk):
    disk.fill(old := {"1": b"old", "2": b"old"})
    with contextlib.closing(LocalBackend(disk.root)) as backend:
        fs = SagaFileSystem(FaultyBackend(backend, Fault(call="publish", after=True)))
        with pytest.raises(so.StorageError), fs.transaction:
            fs.pipe({"1": b"new", "2": b"new", "3": b"new"})
    assert disk.files() == old


@pytest.mark.variants(quick=1, slow=1)
@pytest.mark.parametrize("writer", ["running", "killed"])
def test_outside_a_transaction_it_shows_only_what_is_committed(place, writer):
    def change(tx):
        tx.write("d/large", LARGE[::-1])
        tx.append("d/log", b"more")
        tx.write("d/new", b"")

    place.fill(old := {"d/large": LARGE, "d/log": b"log"})
    with place.open() as store, store.transaction() as tx:
        if writer == "killed":
            crash(place.target, change, **place.options)
        else:
            change(tx)
            tx.publish()
        fs = SagaFileSystem(store)
        assert (fs.cat_file("d/large", 0, 9), fs.cat_file("d/log", -2)) == (LARGE[:9], b"og")
        assert (fs.ls("d", detail=False), fs.size("d/log"), fs.cat("d/*")) == ([*old], 3, old)


def test_fsspecs_other_ways_to_begin_and_end(disk):
    fs = fsspec.filesystem("saga", target=disk.root)
    fs.start_transaction()
    fs.touch("dropped")
    with pytest.raises(so.InvalidInputError, match="already"), fs.transaction:
        pass
    fs.transaction.complete(commit=False)
    fs.start_transaction()
    fs.touch("kept")
    assert disk.files() == {}
    fs.end_transaction()
    assert disk.files() == {"kept": b""}


def test_a_call_on_several_files_is_one_change(disk):
    disk.fill(old := {"a": b"a", "d/x": b"x"})
    fs = SagaFileSystem(disk.root)
    for call in (
        lambda: fs.pipe({"b": b"", "d": b""}),
        lambda: fs.rm(["a", "missing"]),
        lambda: fs.copy(["a", "missing"], ["b", "c"]),
        lambda: fs.put([__file__, "missing"], ["b", "c"]),
    ):
        with pytest.raises((so.SagaError, FileNotFoundError)):
            call()
        assert disk.files() == old


def test_threads_are_inside_the_savepoint_that_the_filesystem_was_made_in(disk):
    with sync.transaction(disk.root, wait_timeout=2) as tx, ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), tx.savepoint():
            pool.submit(SagaFileSystem(tx).touch, "dropped").result()
            raise KeyError
        pool.submit(SagaFileSystem(tx).touch, "kept").result()
    assert disk.files() == {"kept": b""}


@pytest.mark.parametrize("over", OVER[:2])
@pytest.mark.parametrize(
    "mode", [{"mode": "wb"}, {"mode": "w"}, {"mode": "w", "compression": "gzip"}], ids=str
)
def test_a_file_is_written_when_it_is_closed_and_not_if_its_block_raises(disk, over, mode):
    disk.fill({"old": b"old"})
    data = b"new" if "b" in mode["mode"] else "new"
    with filesystem(disk.root, over) as fs:
        with pytest.raises(KeyError), fs.open("old", **mode) as file:
            file.write(data)
            raise KeyError
        with fs.open("closed", **mode) as file:
            file.write(data)
        with pytest.raises(ValueError, match="closed file"):
            file.write(data)
    files, unpack = disk.files(), gzip.decompress if "compression" in mode else bytes
    assert files.pop("old") == b"old"
    assert unpack(files["closed"]) == b"new"


@pytest.mark.parametrize("mode", [{"mode": "wb"}, {"mode": "w", "compression": "gzip"}], ids=str)
def test_a_failed_attempts_file_that_is_collected_does_not_replace_the_retrys(disk, mode, caplog):
    fs = SagaFileSystem(disk.root)
    (circle := [fs.open("a", **mode)])[0].write(b"half" if "b" in mode["mode"] else "half")
    circle.append(circle)
    fs.pipe_file("a", b"whole")
    del circle
    gc.collect()
    assert disk.files() == {"a": b"whole"} and "never closed" in caplog.text


def test_a_librarys_block_that_raises_does_not_write_its_file(disk):
    disk.fill({"old": b"old"})
    with pytest.raises(KeyError), fsspec.open(f"saga://old::file://{disk.root}", "w") as file:
        file.write("half")
        raise KeyError
    assert disk.files() == {"old": b"old"}


@pytest.mark.parametrize("mode", [{"mode": "wb"}, {"mode": "w", "compression": "gzip"}], ids=str)
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_file_that_is_closed_in_a_finally_after_an_error_is_not_written(disk, mode, error):
    disk.fill({"old": b"old"})
    file = SagaFileSystem(disk.root).open("old", **mode)
    with pytest.raises(error, match="'old' is not written"):
        try:
            file.write(b"half" if "b" in mode["mode"] else "half")
            raise error
        finally:
            file.close()
    assert disk.files() == {"old": b"old"} and file.closed


def test_a_handler_that_closes_a_file_is_told_that_it_is_not_written(disk):
    file = SagaFileSystem(disk.root).open("a", "wb")
    try:
        raise EOFError
    except EOFError:
        with pytest.raises(EOFError, match="close it after the except block"):
            file.close()
        file.close()
    assert disk.files() == {}


def test_errors_that_have_not_cut_a_file_short(disk):
    class Reporting(contextlib.nullcontext):
        def __exit__(self, *error):
            with contextlib.closing(fs.open("report", "wb")) as report:
                report.write(b"failed")

    fs = SagaFileSystem(disk.root)
    file = fs.open("whole", "wb")
    try:
        with Reporting():
            next(iter(()))
    except StopIteration:
        file.write(b"all")
        file.close()
    assert disk.files() == {"report": b"failed", "whole": b"all"}


@pytest.mark.parametrize("over", OVER[:2])
def test_a_thread_that_outlives_a_block_that_was_rolled_back_changes_nothing(disk, over):
    disk.fill({"old": b"old"})
    with filesystem(disk.root, over) as fs, ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), fs.transaction:
            joined = SagaFileSystem(disk.root) if over == "store" else fs
            raise KeyError
        for call in (fs.touch, fs.rm, fs.rm_file, joined.touch):
            with pytest.raises(so.TransactionClosedError, match="rolled back"):
                pool.submit(call, "old").result()
        assert pool.submit(fs.cat, "old").result() == b"old"
        fs.touch("own")
        with fs.transaction:
            pool.submit(fs.touch, "inside").result()
        pool.submit(fs.touch, "after").result()
    assert disk.files() == {"old": b"old", "own": b"", "inside": b"", "after": b""}


def test_a_transaction_does_not_commit_without_a_file_that_is_open_or_was_lost(disk, caplog):
    with pytest.raises(so.InvalidInputError, match="open for writing"), filesystem(disk.root) as fs:
        file = fs.open("a", "wb")
    with pytest.raises(so.TransactionClosedError):
        file.close()
    with pytest.raises(so.InvalidInputError, match="open for writing"), filesystem(disk.root) as fs:
        fs.touch("file")
        fs.open("collected", "wb").write(b"half")
    assert "never closed" in caplog.text and disk.files() == {}


def test_a_file_with_a_failed_write_is_not_written(disk):
    with contextlib.closing(LocalBackend(disk.root)) as backend:
        with filesystem(FaultyBackend(backend, Fault(call="create_slot"))) as fs:
            file = fs.open("a", "wb")
            with pytest.raises(so.StorageError):
                file.write(LARGE)
            file.write(b"more")
            with pytest.raises(so.StorageError, match="did not finish"):
                file.close()
    assert disk.files() == {}


def test_file_objects_serve_the_standard_library(disk):
    with filesystem(disk.root) as fs:
        with fs.open("a.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("inner", LARGE)
        with fs.open("a.zip") as file:
            assert (file.size, file.read1(2), file.tell()) == (fs.size("a.zip"), b"PK", 2)
            assert zipfile.ZipFile(file).read("inner") == LARGE
        fs.write_text("text", "é\n", encoding="latin-1")
        assert (fs.cat("text"), fs.read_text("text", "latin-1")) == (b"\xe9\n", "é\n")
        with fs.open("text") as file:
            assert not zipfile.is_zipfile(file)


@pytest.mark.parametrize("path", ["../outside", "a/../../outside", "/../outside", ".saga/x", "a\0"])
def test_a_path_that_leaves_the_root_is_refused(disk, tmp_path, path):
    (tmp_path / "outside").write_bytes(b"theirs")
    disk.fill({"a/file": b""})
    fs = SagaFileSystem(disk.root)
    for call in (
        *(fs.cat, fs.cat_file, fs.info, fs.exists, fs.ls, fs.find, fs.open, fs.rm, fs.rm_file),
        *(fs.touch, fs.mkdir, fs.rmdir, fs.modified, fs.glob),
        lambda path: fs.mv("a/file", path),
        lambda path: fs.cp("a/file", path),
        lambda path: fs.cp(path, "copy"),
        lambda path: fs.put(__file__, path),
    ):
        with pytest.raises(so.InvalidInputError):
            call(path)
    assert (disk.files(), (tmp_path / "outside").read_bytes()) == ({"a/file": b""}, b"theirs")


@pytest.mark.variants(quick=None, slow=1)
@pytest.mark.parametrize("name", ["r[1]", "r*", "r?"])
def test_a_name_that_exists_is_no_pattern(place, name, tmp_path):
    place.fill(other := {"r1/a": b"other", "r1/b": b"other"})
    with filesystem(place.target, **place.options) as fs:
        assert not fs.exists(name)
        fs.pipe({f"{name}/a": b"a", f"{name}/{name}": b"own"})
        assert (fs.cat(f"{name}/{name}"), fs.cat(f"{name}/[a]")) == (b"own", {f"{name}/a": b"a"})
        assert "r1" in fs.glob(name)
        with pytest.raises(FileNotFoundError):
            fs.rm(f"{name}/b")
        fs.cp(f"{name}/{name}", "copy")
        fs.get(name, tmp_path / "got", recursive=True)
        fs.mv(f"{name}/{name}", "moved")
        fs.rm(name, recursive=True)
    assert place.files() == other | {"copy": b"own", "moved": b"own"}
    assert Disk(tmp_path / "got").files() == {"a": b"a", name: b"own"}


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_a_url_with_another_root_is_not_taken_for_this_one(tmp_path, protocol):
    root = f"{protocol}://{tmp_path}/lake"
    fs, _ = fsspec.url_to_fs(f"saga::{root}")
    fs.pipe({"sales/a": b"a", "other": b"o"})
    for url in (f"saga::{root}/sales", f"saga://other::{root}2"):
        with pytest.raises(so.InvalidInputError, match="another root"):
            fs.rm(url, recursive=True)
    fs.rm(f"saga://sales::{root}/", recursive=True)
    assert fs.find(f"saga::{root}") == ["other"]


def test_a_move_never_removes_what_it_has_not_moved(disk):
    disk.fill(old := {"a/b/deep": b"1", "a/f": b"2", "c/f": b"3"})
    fs = SagaFileSystem(disk.root)
    fs.mv("a/f", "a")
    fs.mv("a", "./a/", recursive=True)
    for source, target in [("a", "a/b"), (["a/f", "c/f"], "d"), (["a/f", "c/f"], ["c/f", "g"])]:
        with pytest.raises(so.InvalidInputError):
            fs.mv(source, target, recursive=True)
    assert disk.files() == old
    fs.mv("a", "d", recursive=True, maxdepth=1)
    assert disk.files() == {"a/b/deep": b"1", "d/f": b"2", "c/f": b"3"}
    fs.mv("a/", "c", recursive=True)
    fs.mv("d/*", "")
    assert planted(disk.root) == {"c/b/deep": b"1", "c/f": b"3", "d": None, "f": b"2"}


def test_errors_are_those_that_libraries_catch(disk):
    disk.fill({"d/f": b""})
    fs = SagaFileSystem(disk.root)
    for error, calls, path in [
        (FileNotFoundError, [fs.cat_file, fs.open, fs.info, fs.ls, fs.rm, fs.modified], "none"),
        (FileNotFoundError, [lambda path: fs.mkdir(path, create_parents=False)], "none/d"),
        (IsADirectoryError, [fs.cat_file, fs.open, fs.rm, lambda path: fs.mv(path, "e")], "d"),
        (FileExistsError, [fs.mkdir, fs.makedirs, lambda path: fs.open(path, "xb")], "d"),
        (NotADirectoryError, [fs.rmdir], "d/f"),
        (OSError, [fs.rmdir], "d"),
        (io.UnsupportedOperation, [lambda path: fs.open(path, "r+b")], "d/f"),
    ]:
        for call in calls:
            with pytest.raises(error):
                call(path)
    with fs.open("new", "xb") as late:
        fs.pipe_file("new", b"first")
        with pytest.raises(FileExistsError):
            late.close()
    assert disk.files() == {"d/f": b"", "new": b"first"}


def test_a_failure_is_never_taken_for_a_missing_file(disk):
    with contextlib.closing(LocalBackend(disk.root)) as backend:
        fs = SagaFileSystem(faulty := FaultyBackend(backend))
        faulty.hook = Fault(for_good=True)
        for call in (fs.exists, fs.isfile, fs.isdir, fs.find, fs.glob, lambda p: [*fs.walk(p)]):
            with pytest.raises(so.StorageError):
                call("a")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda root: SagaFileSystem(), "one target"),
        (lambda root: fsspec.open(f"saga://a::file://{root}", key="k"), "no option"),
        (lambda root: SagaFileSystem(root, wait_timeout=-1), "wait_timeout"),
        (lambda root: SagaFileSystem(root, read_only=True).open("a", "wb"), "read-only"),
        (lambda root: SagaFileSystem(root).open("a", "wb", autocommit=False), "fs.transaction"),
    ],
)
def test_bad_arguments(disk, make, message):
    with pytest.raises(so.SagaError, match=message):
        make(disk.root)


def test_a_filesystem_ends_with_its_transaction_or_store(disk):
    with sync.open_store(disk.root) as store, store.transaction() as tx:
        both = SagaFileSystem(store), SagaFileSystem(tx)
    for fs in both:
        for call in (fs.exists, fs.touch):
            with pytest.raises(so.TransactionClosedError):
                call("a")


def test_a_filesystem_that_is_dropped_closes_the_store_that_it_opened(disk, monkeypatch):
    def watched(backend):
        close(backend)
        if backend.local_root == disk.root:
            closed.set()

    closed, close = threading.Event(), LocalBackend.close
    monkeypatch.setattr(LocalBackend, "close", watched)
    with (fs := SagaFileSystem(disk.root)).transaction:
        fs.touch("a")
    assert not closed.is_set()
    del fs
    assert closed.wait(30)


def test_links(disk):
    tree = {
        "real/f": b"f",
        "d/folder": "../real",
        "d/file": "../real/f",
        "d/up": "..",
        "d/out": "/",
    }
    plant(disk.root, tree)
    fs = SagaFileSystem(disk.root)
    assert fs.find("d") == ["d/file", "d/folder", "d/out", "d/up"]
    for path in ("d/file", "d/folder/f"):
        with pytest.raises(so.InvalidInputError, match="follow_links"):
            fs.open(path)
    fs = SagaFileSystem(disk.root, follow_links=True)
    assert fs.find("d") == fs.find("d", 9) == ["d/file", "d/folder/f", "d/out", "d/up"]
    assert fs.cat_file("d/folder/f", 0, 1) == b"f"
    fs.mv("d/folder", "d/other", recursive=True)
    assert os.readlink(disk.root / "d/other") == "../real"
    fs.rm("d", recursive=True, maxdepth=5)
    assert planted(disk.root) == {"real/f": b"f"}


@pytest.mark.parametrize("over", OVER)
def test_no_copy_is_more_readable_than_its_original(disk, over):
    disk.fill({"secret": b"s", "open": b"o"})
    (disk.root / "secret").chmod(0o600)
    with filesystem(disk.root, over) as fs:
        fs.cp("secret", "first")
        fs.mv("first", "second")
        fs.cp("second", "third")
        fs.cp("open", "fourth")
    modes = [stat.S_IMODE((disk.root / n).stat().st_mode) for n in ("second", "third", "fourth")]
    assert modes == [0o600, 0o600, 0o644]


def test_the_time_of_a_file_on_disk(disk):
    disk.fill({"a": b""})
    with filesystem(disk.root) as fs:
        stored = fs.modified("a")
        assert stored.timestamp() == pytest.approx((disk.root / "a").stat().st_mtime, abs=0.1)
        assert fs.modified("a") == stored
        fs.touch("a")
        assert stored < fs.modified("a") <= datetime.now(UTC)


@pytest.mark.variants(slow=1)
@on(*CONDITIONAL, "sftp")
def test_the_time_of_a_remote_file(bucket):
    bucket.fill({"a": b""})
    fs = SagaFileSystem(bucket.target)
    assert fs.modified("a") == fs.modified("a")
    assert abs(datetime.now(UTC) - fs.modified("a")) < timedelta(minutes=1)


def test_an_object_store_keeps_no_directory_but_the_filesystem_remembers_it():
    fs = SagaFileSystem(url := f"saga-memory://{os.urandom(4).hex()}")
    fs.mkdir("a/b")
    assert (fs.isdir("a"), fs.ls("a/b"), SagaFileSystem(url).exists("a")) == (True, [], False)
    with pytest.raises(KeyError), fs.transaction:
        fs.mkdir("dropped")
        raise KeyError
    fs.cp("a", "c", recursive=True)
    fs.mv("a", "d", recursive=True)
    fs.rm("c/b", recursive=True)
    assert fs.find("", withdirs=True) == ["c", "d", "d/b"]


@pytest.mark.variants(quick=None, slow=1)
@pytest.mark.parametrize("change", ["d/file", "d/new/file", "d/sub/file"])
def test_a_listing_of_one_level_is_checked_at_the_commit(place, change):
    place.fill({"d/sub/old": b""})
    is_seen = change != "d/sub/file"
    with pytest.raises(so.ConflictError) if is_seen else contextlib.nullcontext():
        with filesystem(place.target, **place.options) as fs:
            fs.pipe_file("index", " ".join(fs.ls("d", detail=False)).encode())
            place.fill({change: b""})
    assert ("index" in place.files()) != is_seen
