"""A draft is filled, looked at, and committed in parts."""

import json
import pickle

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.processes import start, was_killed
from tests.support.trees import fill

OLD = {"a": b"a\n", "b": b"b\n", "log": b"one\n", "docs/gone": b"gone\n", "docs/kept": b"kept\n"}
LARGE = bytes(range(256)) * 5000


def change(tx):
    tx.write("a", "A\n")
    tx.write("b", "B\n")
    tx.append("log", "two\n")
    tx.delete("docs/gone")
    tx.write("docs/large", LARGE)
    tx.write("notes", "mine\n")


@pytest.fixture
def store(storage):
    storage.fill(OLD)
    with sync.open_store(storage.target) as opened:
        yield opened


@pytest.fixture
def draft(store):
    (made := store.draft("review")).run(change)
    return made


def paths(changes):
    return [change.path for change in changes]


def test_one_process_fills_it_and_another_commits_it_in_parts(place):
    def author():
        with place.open() as store:
            store.draft("review").run(change)

    place.fill(OLD)
    assert not was_killed(start(author))
    with place.open() as store:
        assert (place.files(), dict(store.snapshot()), store.pending()) == (OLD, OLD, [])
        draft = store.draft("review", create=False)
        assert "@@ -1 +1,2 @@\n one\n+two\n" in draft.diff()
        draft.discard(["notes"])
        first = draft.commit(["a", "log"], undoable=True, label="two files")
        half = OLD | {"a": b"A\n", "log": b"one\ntwo\n"}
        assert (place.files(), dict(store.snapshot())) == (half, half)
        assert paths(draft.changes()) == ["b", "docs/gone", "docs/large"]
        second = draft.commit(undoable=True)
        assert place.files() == {
            **{name: data for name, data in half.items() if name != "docs/gone"},
            "b": b"B\n",
            "docs/large": LARGE,
        }
        assert (store.drafts(), place.private()) == ([], [])
        assert (paths(first.changes), store.history()[1].label) == (["a", "log"], "two files")
        store.undo(second.id)
        assert place.files() == half
        store.undo(first.id)
        assert (place.files(), store.drafts()) == (OLD, [])


def test_it_shows_the_present_files_with_its_changes_on_top(storage, draft):
    storage.fill({"docs/kept": b"edited", "log": b"one\ntheirs\n"})
    assert dict(draft.snapshot("docs")) == {"docs/kept": b"edited", "docs/large": LARGE}
    assert draft.read("log") == b"one\ntheirs\ntwo\n"
    draft.commit()
    assert storage.files()["log"] == b"one\ntheirs\ntwo\n"


def test_a_transaction_on_it_is_all_or_nothing(draft):
    before = draft.diff()
    with pytest.raises(ZeroDivisionError), draft.transaction() as tx:
        tx.write("a", "again")
        tx.publish()
        tx.write("docs/large", str(1 / 0))
    assert draft.diff() == before


@pytest.mark.variants(quick=2, slow=1)
def test_an_outside_edit_is_a_conflict_that_names_every_file(storage, store, draft):
    theirs = {"a": b"theirs", "docs/gone": b"revived", "notes": b"also new", "docs/kept": b"x"}
    storage.fill(theirs)
    before = draft.diff()
    with pytest.raises(so.ConflictError) as conflict:
        draft.commit()
    assert sorted(conflict.value.paths) == ["a", "docs/gone", "notes"]
    assert (storage.files(), draft.diff()) == (OLD | theirs, before)
    draft.commit(["b"])
    forced = draft.commit(force=True)
    assert (storage.files()["a"], "docs/gone" in storage.files()) == (b"A\n", False)
    store.undo(forced.id)
    assert storage.files() == OLD | theirs | {"b": b"B\n"}


def test_a_second_change_does_not_hide_an_edit_since_the_first(storage, draft):
    storage.fill({"a": b"theirs"})
    draft.run(lambda tx: tx.write("a", "AA"))
    with pytest.raises(so.ConflictError, match="'a'"):
        draft.commit()


def test_an_edit_that_leaves_the_same_content_is_no_conflict(storage, draft):
    storage.fill(OLD)
    assert "a" in paths(draft.commit().changes)


def test_a_file_that_was_only_read_is_not_checked(storage, store):
    draft = store.draft("copy")
    draft.run(lambda tx: tx.write("copy", tx.read("a")))
    storage.fill({"a": b"theirs"})
    draft.commit()
    assert storage.files()["copy"] == OLD["a"]


def test_the_appends_of_two_drafts_queue(storage, store):
    for name in "xy":
        store.draft(name).run(lambda tx, name=name: [tx.append(p, name) for p in ("log", "new")])
    for draft in store.drafts():
        draft.commit()
    assert (storage.files()["log"], storage.files()["new"]) == (b"one\nxy", b"xy")


@pytest.mark.variants(quick=2, slow=1)
def test_apply_draft_is_a_part_of_its_transaction(storage, store, draft, tmp_path):
    before = draft.diff()
    with store.transaction() as tx:
        tx.apply_draft(draft)
        assert tx.read("a") == b"A\n"
        tx.publish()
        tx.rollback()
    assert (storage.files(), draft.diff()) == (OLD, before)
    with store.transaction() as tx:
        tx.apply_draft(draft, ["docs"])
        tx.join(tmp_path / "other").write("told", "yes")
    assert paths(draft.changes()) == ["a", "b", "log", "notes"]
    assert (tmp_path / "other/told").read_text() == "yes"


@pytest.mark.parametrize("lands", [True, False])
def test_it_stays_unless_the_deciding_step_lands(storage, store, draft, lands):
    def send(_):
        if not lands:
            raise ValueError("refused")

    store.register(step := so.Step("send", send, landed=lambda _: lands))
    try:
        with store.transaction() as tx:
            tx.apply_draft(draft)
            tx.commit_with(step)
    except ValueError:
        assert not lands
    assert (storage.files() == OLD, len(store.drafts())) == (not lands, not lands)


def test_a_ref_opens_that_draft_and_no_later_one(place):
    with place.open() as store:
        ref = pickle.loads(pickle.dumps(json.loads(json.dumps(store.draft("job").ref))))
        assert "secret" not in ref
        with sync.transaction(ref, **place.options) as tx:
            tx.write("part", "1")
        with place.open(ref) as held:
            store.draft("job").commit()
            again = store.draft("job")
            for late in (lambda: held.run(lambda tx: tx.write("late", "2")), held.list):
                with pytest.raises(so.NotFoundError, match="committed or dropped"):
                    late()
        with pytest.raises(so.NotFoundError, match="committed or dropped"), place.open(ref):
            pass
        assert (again.changes(), place.files()) == ([], {"part": b"1"})


def test_an_overlay_and_a_real_directory_go_into_it(storage, store, tmp_path):
    draft = store.draft("skills")
    sync.apply_overlay(fill(tmp_path / "source", {"new": b"new"}), draft, into="docs", prune=True)
    with draft.transaction() as tx, tx.stage_dir("docs") as folder:
        (folder / "copy").write_bytes((folder / "new").read_bytes())
    assert (storage.files(), draft.list("docs")) == (OLD, ["docs/copy", "docs/new"])
    draft.commit()
    assert store.list("docs") == ["docs/copy", "docs/new"]


@pytest.mark.parametrize("name", ["a/../b", " spaced ", "Thread:1\n", "ü" * 200, ".saga", "CON"])
def test_any_short_text_is_a_name(disk, name):
    with sync.open_store(disk.root) as store:
        store.draft(name).run(lambda tx: tx.write("a", "a"))
        assert store.draft(name.swapcase()).changes() == []
        assert [draft.name for draft in store.drafts()] == [name, name.swapcase()]


def test_no_loader_finds_a_drafted_file_by_its_name(place):
    with place.open() as store:
        store.draft("d").run(lambda tx: tx.write("skill/SKILL.md", LARGE))
    assert len(place.private()) == 3
    assert all(name.endswith(".entry") and "SKILL" not in name for name in place.private())


def test_gc_leaves_a_live_draft_whole(store, draft):
    before = draft.diff()
    store.gc(older_than=0, keep_last=0, keys_older_than=0)
    store.recover()
    assert draft.diff() == before


def test_what_is_replaced_or_dropped_is_erased(place):
    with place.open() as store:
        draft = store.draft("d")
        for number in range(3):
            draft.run(lambda tx, number=number: tx.write("large", LARGE + b"%d" % number))
        assert len(place.private()) == 3
        draft.discard(["large"])
        assert len(place.private()) == 1
        draft.drop()
    assert (place.private(), place.files()) == ([], {})


def test_a_read_only_store_reviews_and_changes_nothing(place):
    with place.open() as store:
        store.draft("d").run(lambda tx: tx.write("a", "a"))
    with place.open(read_only=True) as store:
        [draft] = store.drafts()
        assert (paths(draft.changes()), draft.read("a")) == (["a"], b"a")
        for refused in (draft.commit, draft.drop, lambda: store.draft("new")):
            with pytest.raises(so.UnsupportedError, match="read-only"):
                refused()


def test_a_drafted_file_can_be_made_private(storage, draft):
    draft.run(lambda tx: tx.write("new", "open"))
    draft.run(lambda tx: tx.write("new", "closed", mode=0o600))
    draft.commit()
    assert storage.files()["new"] == b"closed"


def test_gc_spares_a_draft_whose_commit_may_yet_roll_back(store, draft):
    before = draft.diff()
    with store.transaction() as tx:
        tx.apply_draft(draft)
        tx.publish()
        store.gc(older_than=0)
        tx.rollback()
    assert draft.diff() == before


@pytest.mark.parametrize("where", ["store", "draft"])
def test_a_change_after_apply_draft_is_not_lost(store, draft, where):
    target = {"store": store, "draft": draft}[where]
    with pytest.raises(so.ConflictError), store.transaction() as tx:
        tx.apply_draft(draft)
        target.run(lambda other: other.write("a", "later"))
    assert target.read("a") == b"later"


def test_a_moved_file_stays_private_when_its_original_has_gone(disk):
    disk.fill({"secret": b"hush"})
    (disk.root / "secret").chmod(0o600)
    with sync.open_store(disk.root) as store:
        (draft := store.draft("d")).run(lambda tx: tx.move("secret", "moved"))
        (disk.root / "secret").unlink()
        draft.commit(force=True)
    assert (disk.root / "moved").stat().st_mode & 0o777 == 0o600


def test_a_directory_that_it_removes_can_come_back(disk):
    disk.fill({"out/x": b"x", "live/x": b"old", "next/key": b"key"})
    (disk.root / "next").chmod(0o700)
    with sync.open_store(disk.root) as store:
        draft = store.draft("d")
        draft.run(lambda tx: (tx.delete("out", recursive=True), tx.move("live", "old")))
        draft.run(lambda tx: (tx.mkdir("out"), tx.move("next", "live")))
        draft.commit()
    assert disk.files() == {"old/x": b"old", "live/key": b"key"}
    assert (disk.root / "out").is_dir()
    assert (disk.root / "live").stat().st_mode & 0o777 == 0o700


def test_content_stays_private_when_what_guarded_it_has_gone(disk):
    disk.fill(dict.fromkeys(["a", "log", "gone/x", "stays/x"], b"x"))
    for name in ("a", "log", "gone", "stays"):
        (disk.root / name).chmod(0o700)
    with sync.open_store(disk.root) as store:
        with (draft := store.draft("d")).transaction() as tx:
            tx.append("log", "hush")
            for name in ("a", "gone/y", "stays/y", "open"):
                tx.write(name, "hush")
        for name in ("a", "log", "gone"):
            (disk.root / name).rename(disk.root / f"{name}.1")
        modes = {
            c.path: (disk.root / c.path).stat().st_mode for c in draft.commit(force=True).changes
        }
    assert {path for path in modes if not modes[path] & 0o077} == {"a", "log", "gone/y"}


def test_the_review_shows_what_a_forced_commit_would_delete(disk):
    with sync.open_store(disk.root) as store:
        (draft := store.draft("d")).run(lambda tx: (tx.write("a", "a"), tx.write("x/y", "y")))
        disk.fill({"a/precious": b"theirs", "x": b"theirs"})
        assert draft.list() == sorted(draft.snapshot()) == ["a", "x/y"]
        assert draft.diff().count("-theirs") == 2
        assert set(draft.changes()) == set(draft.commit(force=True).changes)


def test_a_private_directory_is_never_merged_into_the_one_that_it_replaces(disk):
    disk.fill({"live/x": b"old", "next/key": b"key"})
    (disk.root / "next").chmod(0o700)
    with sync.open_store(disk.root) as store:
        draft = store.draft("d")
        draft.run(lambda tx: (tx.delete("live", recursive=True), tx.move("next", "live")))
        with pytest.raises(so.InvalidInputError, match="name 'live'"):
            draft.commit(["live/key"])
        disk.fill({"live/theirs": b"theirs"})
        with pytest.raises(so.ConflictError, match="'live'"):
            draft.commit()
        shown, commit = draft.changes(), draft.commit(force=True)
        assert set(paths(shown)) == set(paths(commit.changes))
        assert disk.files() == {"live/key": b"key"}
        assert (disk.root / "live").stat().st_mode & 0o777 == 0o700
        store.undo(commit.id)
    assert disk.files() == {"live/x": b"old", "live/theirs": b"theirs", "next/key": b"key"}
