"""Several workers on one draft, and whoever ends it."""

import contextlib
import itertools
import os
import time

import anyio
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay_backends.local import LocalBackend
from tests.support.faults import BackendCalls
from tests.support.processes import start, was_killed
from tests.support.users import ANN, BOB, STRANGER, TEAM, own, reachable_root


@pytest.mark.parametrize("ending", ["commit", "drop"])
def test_a_worker_that_began_before_the_end_is_told(storage, ending):
    with sync.open_store(storage.target) as store:
        draft = store.draft("d")
        with pytest.raises(so.NotFoundError, match="committed or dropped"):
            with draft.transaction() as tx:
                tx.write("late", "late")
                getattr(draft, ending)()
                store.draft("d")
        assert (storage.files(), store.draft("d").changes()) == ({}, [])


def test_each_worker_that_races_the_commit_is_in_it_or_told(place, tmp_path):
    receipts = tmp_path / "receipts"
    out = os.open(receipts, os.O_CREAT | os.O_WRONLY | os.O_APPEND)

    def work(worker):
        with place.open(ref) as draft, pytest.raises(so.NotFoundError):
            for name in (f"{worker}/{n}" for n in itertools.count()):
                draft.run(lambda tx, name=name: tx.write(name, name))
                os.write(out, f"{name}\n".encode())

    with place.open() as store:
        ref = (draft := store.draft("d")).ref
        workers = [start(lambda worker=worker: work(worker)) for worker in range(3)]
        deadline = time.monotonic() + 60
        while len({name[0] for name in receipts.read_text().split()}) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        draft.commit(["0"])
        draft.commit()
    assert [was_killed(pid) for pid in workers] == [False] * 3
    os.close(out)
    assert place.files() == {name: name.encode() for name in receipts.read_text().split()}
    assert place.private() == []


def test_workers_on_different_paths_do_not_wait(storage):
    with sync.open_store(storage.target) as store:
        draft = store.draft("d")
        with draft.transaction() as one:
            one.write("folder/one", "1")
            one.publish()
            with draft.transaction(wait_timeout=0) as two:
                two.write("folder/two", "2")
            with store.transaction(wait_timeout=0) as plain:
                plain.write("other", "3")
            assert [change.path for change in draft.changes()] == ["folder/two"]
        assert draft.list() == ["folder/one", "folder/two", "other"]


@pytest.mark.parametrize(("first", "second"), [("a", "a/b/c"), ("a/b/c", "a")])
def test_two_workers_cannot_draft_a_file_and_a_path_below_it(storage, first, second):
    with sync.open_store(storage.target) as store:
        draft = store.draft("d")
        with pytest.raises((so.ConflictError, so.InvalidInputError)), draft.transaction() as tx:
            tx.write(second, "second")
            draft.run(lambda other: other.write(first, "first"))
        assert draft.list() == [first]


@pytest.mark.asyncio
async def test_no_update_is_lost_and_one_draft_has_the_name(storage):
    async def count(tx):
        await tx.write("n", str(int(await tx.read("n")) + 1))

    async def work(store):
        await (await store.draft("d")).run(count, retries=50)

    storage.fill({"n": b"0"})
    async with so.open_store(storage.target) as store:
        async with anyio.create_task_group() as group:
            for _ in range(5):
                group.start_soon(work, store)
        [draft] = await store.drafts()
        await draft.commit()
    assert storage.files() == {"n": b"5"}


@pytest.mark.parametrize("acls", [True, False])
def test_a_team_shares_a_draft_and_it_shows_no_secret(acls):
    def write(path, text):
        with sync.open_store(root) as store:
            store.draft("d").run(lambda tx: tx.write(path, text), key=path)

    def commit(paths):
        with sync.open_store(root) as store:
            store.draft("d").commit(paths)

    with reachable_root(acls=acls) as root:
        own(root, 0, TEAM, 0o2775)
        (root / "secret").write_text("old")
        own(root / "secret", ANN.id, TEAM, 0o660)
        ANN.run(write, "secret", "hush" * 20_000, umask=0o002)
        BOB.run(write, "folder/open", "for all", umask=0o002)
        ANN.run(write, "folder/more", "for all", umask=0o002)
        assert STRANGER.finds("hush", root) == []
        ANN.run(commit, None, umask=0o002)
        assert (STRANGER.finds("hush", root), len(BOB.finds("hush", root))) == ([], 1)
        assert len(STRANGER.finds("for all", root)) == 2
        assert not list(root.glob(".saga/private/*/*"))


def test_a_private_file_stays_private_in_a_draft():
    def work():
        with sync.open_store(root) as store, (draft := store.draft("d")).transaction() as tx:
            tx.write("secret", "hush")
            tx.move("moves", "moved")
            tx.write("closed/new", "hush")
            tx.write("asked", "hush", mode=0o600)
        return draft.ref

    with reachable_root(acls=False) as root:
        own(root, ANN.id, TEAM, 0o755)
        (root / "closed").mkdir()
        own(root / "closed", ANN.id, TEAM, 0o700)
        for name in ("secret", "moves"):
            (root / name).write_text("hush")
            own(root / name, ANN.id, TEAM, 0o600)
        ANN.run(work)
        assert (STRANGER.finds("hush", root), len(ANN.finds("hush", root))) == ([], 6)


def test_a_file_that_appears_while_it_is_opened_is_not_taken_for_missing(disk):
    hooks = BackendCalls()
    with (
        contextlib.closing(LocalBackend(disk.root)) as backend,
        sync.open_store(hooks.wrap(backend)) as store,
        store.draft("d").transaction() as tx,
    ):

        def appear(name, args, proceed):
            found = proceed()
            if (name, args[:1]) == ("open", ("a",)) and not disk.files():
                disk.fill({"a": b"a"})
            return found

        with hooks.hooked(appear):
            assert tx.read("a") == b"a"


def test_a_commit_waits_for_a_worker_who_has_published(disk):
    with sync.open_store(disk.root) as store:
        (draft := store.draft("d")).run(lambda tx: tx.write("a", "a"))
        with draft.transaction() as worker:
            worker.write("b", "b")
            worker.publish()
            with pytest.raises(so.ConflictError) as caught:
                store.run(lambda tx: tx.apply_draft(draft, ["a"]), wait_timeout=0.05, retries=0)
        assert caught.value.reason is so.ConflictReason.BUSY
        assert [change.path for change in draft.commit().changes] == ["a", "b"]


@pytest.mark.parametrize("how", ["move, write", "write, move", "key", "key, changed"])
def test_a_teammate_reads_no_more_than_in_the_files(how):
    def work():
        with sync.open_store(root) as store:
            draft = store.draft("d")
            draft.run(lambda tx: tx.write("open", "public"))
            store.run(lambda tx: "public", key="open")
            if how == "move, write":
                draft.run(lambda tx: tx.move("closed", "moved"))
                draft.run(lambda tx: tx.write("moved/new", "hush"))
            elif how == "write, move":
                draft.run(lambda tx: tx.write("closed/new", "hush"))
                draft.run(lambda tx: tx.move("closed", "moved"))
            else:
                store.run(quote, key="closed")

    def quote(tx):
        text = tx.read_text("closed/old")
        if how == "key, changed":
            tx.delete("closed/old")
            tx.publish()
        return text

    def collect():
        with sync.open_store(root) as store:
            return store.gc(keys_older_than=0).keys

    with reachable_root(acls=True) as root:
        own(root, ANN.id, TEAM, 0o2775)
        (root / "closed").mkdir()
        (root / "closed/old").write_text("hush")
        own(root / "closed/old", ANN.id, TEAM, 0o644)
        own(root / "closed", ANN.id, STRANGER.id, 0o750)
        ANN.run(work)
        assert ANN.finds("hush", root / ".saga")
        assert (BOB.finds("hush", root), len(BOB.finds("public", root))) == ([], 2)
        assert BOB.run(collect) == ("open",)


def test_a_shared_store_drafts_a_file_below_a_link_that_it_replaces():
    def work():
        with sync.open_store(root) as store, (draft := store.draft("d")).transaction() as tx:
            tx.delete("link")
            tx.write("link/new", "new")
        with sync.open_store(root) as store:
            assert store.draft("d").run(lambda tx: tx.read_text("link/new"), key="k") == "new"
            return [change.path for change in store.draft(draft.name).commit().changes]

    with reachable_root(acls=True) as root:
        own(root, ANN.id, TEAM, 0o2775)
        (root / "link").symlink_to("elsewhere")
        assert ANN.run(work) == ["link", "link/new"]


@pytest.mark.parametrize("drafted", [False, True])
def test_a_published_delete_of_nothing_notices_a_file_that_comes_later(disk, drafted):
    def work(tx):
        tx.write("b", "mine")
        tx.delete("b")
        tx.publish()
        disk.fill({"b": b"theirs"})
        tx.write("c", "c")

    with sync.open_store(disk.root) as store, pytest.raises(so.ConflictError, match="'b'"):
        (store.draft("d") if drafted else store).run(work, retries=0)
    assert disk.files() == {"b": b"theirs"}
