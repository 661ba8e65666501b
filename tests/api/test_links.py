"""Links and directories in a transaction."""

import itertools
import os
import random
import shutil

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay_backends.memory import MemoryBackend
from tests.support.processes import killed_at_write
from tests.support.trees import exactly, plant, planted

KINDS = {
    "nothing": {},
    "file": {"p": b"file"},
    "link": {"p": "elsewhere"},
    "directory": {"p/x": b"inner", "p/l": "x", "p/empty": None},
}
OTHERS = {"elsewhere/x": b"not through the link"}


@pytest.fixture
def root(tmp_path):
    return plant(tmp_path / "root", {})


def make(tx, entries):
    for path, entry in entries.items():
        if entry is None:
            tx.mkdir(path)
        else:
            (tx.symlink if isinstance(entry, str) else tx.write)(path, entry)


def swap(tx, new):
    tx.delete("p", recursive=True, missing_ok=True)
    make(tx, new)


def changed(entries):
    return {path: entry and entry * 2 for path, entry in entries.items()}


swaps = pytest.mark.parametrize(("old", "new"), [*itertools.product(KINDS, repeat=2)][1:])


@swaps
def test_each_swap_commits_rolls_back_and_is_undone(root, old, new):
    before, wanted = exactly(plant(root, OTHERS | KINDS[old])), changed(KINDS[new])
    with sync.open_store(root) as store:
        with store.transaction() as tx:
            swap(tx, wanted)
            assert tx.exists("p") == bool(wanted)
            assert tx.list(links=True) == sorted(p for p, e in (OTHERS | wanted).items() if e)
            tx.publish()
            assert planted(root) == OTHERS | wanted
            assert store.snapshot() == {
                p: e for p, e in (OTHERS | KINDS[old]).items() if type(e) is bytes
            }
            tx.rollback()
        assert exactly(root) == before
        with store.transaction(undoable=True) as tx:
            swap(tx, wanted)
        after = exactly(root)
        assert planted(root) == OTHERS | wanted
        undo = store.undo(tx.id)
        assert exactly(root) == before
        store.undo(undo.id)
        assert (exactly(root), store.pending()) == (after, [])


@pytest.mark.variants(quick=2, slow=1)
@swaps
def test_each_swap_is_whole_after_a_kill_at_any_write(root, calls, old, new):
    wanted = changed(KINDS[new])

    def work():
        with sync.transaction(root, undoable=True, durable=False) as tx:
            swap(tx, wanted)

    for n in itertools.count():
        shutil.rmtree(root)
        plant(root, OTHERS | KINDS[old])
        killed = killed_at_write(calls, n, work)
        with sync.open_store(root) as store:
            assert not store.recover().kept
        assert planted(root) in (OTHERS | KINDS[old], OTHERS | wanted), n
        if not killed:
            break
    assert planted(root) == OTHERS | wanted


def test_a_link_is_read_moved_and_reported_as_itself(root):
    plant(root, {"d/link": "../no such\nfile", "d/a": b"a"})
    with sync.transaction(root) as tx:
        assert (tx.list(), tx.list(links=True)) == (["d/a"], ["d/a", "d/link"])
        tx.move("d", "e")
        tx.move("e/link", "top")
        assert tx.readlink("top") == "../no such\nfile"
        tx.symlink("new", "/etc")
        tx.write("twin", b"/etc")
    assert planted(root) == {"e/a": b"a", "top": "../no such\nfile", "new": "/etc", "twin": b"/etc"}
    changes = {change.path: change for change in tx.result.changes}
    assert (changes["new"].link, changes["twin"].link) == ("/etc", None)
    assert changes["new"].sha256 != changes["twin"].sha256


def test_bad_input(root):
    plant(root, {"file": b"x", "d/x": b"x", "link": "d"})
    before = exactly(root)
    for call, error, cause in [
        (lambda tx: tx.symlink("l", ""), so.InvalidInputError, "target"),
        (lambda tx: tx.symlink("l", "a\0b"), so.InvalidInputError, "target"),
        (lambda tx: tx.symlink("l", "\ud800"), so.InvalidInputError, "target"),
        (lambda tx: tx.symlink("l", "x" * 4096), so.InvalidInputError, "target"),
        (lambda tx: tx.symlink("d", "file"), so.InvalidInputError, "directory"),
        (lambda tx: tx.readlink("file"), so.InvalidInputError, "not a symbolic link"),
        (lambda tx: tx.readlink("nothing"), so.NotFoundError, "nothing"),
        (lambda tx: tx.mkdir("file"), so.InvalidInputError, "not a directory"),
        (lambda tx: tx.mkdir("file/below"), so.InvalidInputError, "not a directory"),
        (lambda tx: tx.mkdir("link/below"), so.InvalidInputError, "follow_links"),
        (lambda tx: tx.list("link"), so.InvalidInputError, "follow_links"),
        (lambda tx: tx.exists("link/x"), so.InvalidInputError, "follow_links"),
        (lambda tx: tx.delete("link/", recursive=True), so.InvalidInputError, "final '/'"),
        (lambda tx: (tx.symlink("l", "d"), tx.write("l/x", b"")), so.InvalidInputError, "follow"),
        (lambda tx: (tx.symlink("l", "d"), tx.read("l/x")), so.InvalidInputError, "follow"),
        (lambda tx: (tx.symlink("l", "file"), tx.append("l", b"")), so.InvalidInputError, "follow"),
    ]:
        with pytest.raises(error, match=cause), sync.transaction(root) as tx:
            call(tx)
    assert exactly(root) == before


def test_a_storage_without_links_refuses_them_and_drops_directories():
    backend = MemoryBackend()
    with sync.transaction(backend) as tx:
        tx.mkdir("d/e")
        assert not tx.exists("d")
        with pytest.raises(so.UnsupportedError, match="cannot hold symbolic links"):
            tx.symlink("l", "x")
    assert (backend.files(), tx.result.changes) == ({}, ())


def test_mkdir_outlasts_the_files_that_implied_it(root):
    with sync.transaction(root) as tx:
        tx.write("d/x", b"")
        tx.mkdir("d")
        tx.mkdir("d")
        tx.mkdir(".")
        tx.delete("d/x")
    assert planted(root) == {"d": None}


def test_an_outside_change_of_a_link_is_a_conflict_and_survives(root):
    def retarget():
        (root / "link").unlink()
        (root / "link").symlink_to("theirs")

    for look in (lambda tx: tx.readlink("link"), lambda tx: tx.delete("link")):
        shutil.rmtree(root)
        plant(root, {"link": "old"})
        with pytest.raises(so.ConflictError), sync.transaction(root) as tx:
            look(tx)
            retarget()
            tx.write("a", b"")
        assert planted(root) == {"link": "theirs"}
    with pytest.raises(so.ConflictError), sync.transaction(root) as tx:
        tx.list(links=True)
        (root / "phantom").symlink_to("x")
    with sync.open_store(root) as store:
        with store.transaction(undoable=True) as tx:
            tx.symlink("link", "ours")
        retarget()
        with pytest.raises(so.ConflictError):
            store.undo(tx.id)


def test_links_inside_the_root_are_followed_on_request(root):
    links = {"CLAUDE.md": "AGENTS.md", ".claude/skills": "../skills", "chain": "CLAUDE.md"}
    links |= {"absolute": str(root / "skills"), "dangling": "later/on", "top": "."}
    plant(root, {"AGENTS.md": b"1", "skills/a": b"a"} | links)
    with sync.open_store(root, follow_links=True) as store:
        assert store.read("chain") == store.read("top/top/AGENTS.md") == b"1"
        assert store.stat("absolute/a").size == 1
        assert store.list(".claude/skills") == [".claude/skills/a"]
        assert store.snapshot(".claude/skills") == {".claude/skills/a": b"a"}
        with store.transaction() as tx:
            tx.append("chain", b"2")
            tx.write(".claude/skills/b", b"b")
            assert not tx.exists("dangling")
            tx.write("dangling", b"made")
            tx.symlink("staged", ".claude/skills/b")
            assert tx.read("staged") == b"b"
            tx.move("absolute/a", "absolute/c")
            tx.delete("chain")
            with pytest.raises(so.InvalidInputError, match="directory"):
                tx.read("top")
    del links["chain"]
    files = {"AGENTS.md": b"12", "skills/b": b"b", "skills/c": b"a", "later/on": b"made"}
    assert planted(root) == files | links | {"staged": ".claude/skills/b"}


def test_a_link_that_was_passed_and_has_changed_is_a_conflict(root):
    plant(root, {"current": "v1", "v1/a": b"1", "v2/a": b"2"})
    with pytest.raises(so.ConflictError, match="current"):
        with sync.transaction(root, follow_links=True) as tx:
            tx.write("current/a", b"new")
            (root / "current").unlink()
            (root / "current").symlink_to("v2")
    assert planted(root) == {"current": "v2", "v1/a": b"1", "v2/a": b"2"}


STRAY = {
    "relative": {"l": "../outside"},
    "absolute": {"l": "{outside}"},
    "lookalike": {"l": "{root}-twin"},
    "chain": {"l": "d/m", "d/m": "../../outside"},
    "up-from-a-link": {"l": "d/top/../outside", "d/top": ".."},
    "state": {"l": ".saga"},
    "state-in-capitals": {"l": "d/../.SAGA", "d/x": b""},
    "loop": {"l": "m", "m": "l"},
}


@pytest.mark.parametrize("staged", [False, True], ids=["stored", "staged"])
@pytest.mark.parametrize("name", STRAY)
def test_nothing_is_reached_through_a_link_that_strays(root, tmp_path, name, staged):
    outside = plant(tmp_path / "outside", {"x": b"secret"})
    places = {"outside": outside, "root": root}
    entries = {p: e and e.format(**places) for p, e in STRAY[name].items()}
    before = exactly(plant(root, {"a": b"a"} | ({} if staged else entries)))
    for call in (
        lambda tx: tx.read("l/x"),
        lambda tx: tx.list("l"),
        lambda tx: tx.write("l/x", b"new"),
        lambda tx: tx.append("l", b"new"),
        lambda tx: tx.delete("l/x"),
        lambda tx: tx.mkdir("l/new"),
        lambda tx: tx.symlink("l/new", "x"),
        lambda tx: tx.move("a", "l/new"),
        lambda tx: tx.move("l/x", "stolen"),
        lambda tx: tx.stage_dir("l").__enter__(),
        lambda tx: tx.apply_overlay({"x": b"new"}, into="l"),
        lambda tx: tx.apply_overlay({"l/x": b"new"}),
    ):
        for follow in (True, False):
            with pytest.raises(so.InvalidInputError, match="symbolic link"):
                with sync.transaction(root, follow_links=follow, durable=False) as tx:
                    make(tx, entries if staged else {})
                    call(tx)
    assert (exactly(root), planted(outside)) == (before, {"x": b"secret"})


@pytest.mark.parametrize("follow", [False, True])
def test_a_directory_that_becomes_a_link_meanwhile_is_not_written_through(root, tmp_path, follow):
    outside = plant(tmp_path / "outside", {"x": b"secret"})
    plant(root, {"d/x": b"old"})
    with pytest.raises(so.SagaError), sync.transaction(root, follow_links=follow) as tx:
        tx.write("d/x", b"new")
        (root / "d").rename(root / "aside")
        (root / "d").symlink_to(outside)
    assert (planted(outside), (root / "aside/x").read_bytes()) == ({"x": b"secret"}, b"old")


def test_a_working_copy_has_the_links_and_stages_their_changes(root):
    plant(root, {"d/a": b"a", "d/same": "a", "d/gone": "a", "d/other": "a", "d/file": "a"})
    with sync.transaction(root) as tx, tx.stage_dir("d") as folder:
        (folder / "same").write_bytes(b"through")
        for name in ("gone", "other", "file"):
            (folder / name).unlink()
        plant(folder, {"other": "same", "file": b"file", "new": "/anywhere"})
    links = {"d/same": "a", "d/other": "same", "d/new": "/anywhere"}
    assert planted(root) == {"d/a": b"through", "d/file": b"file"} | links
    with sync.transaction(root) as tx, tx.stage_dir("d", replace=True) as folder:
        plant(folder, {"same": b"file"})
    assert planted(root) == {"d/same": b"file"}


@pytest.mark.parametrize("seed", range(12))
def test_random_scripts_do_what_the_system_calls_do(root, tmp_path, seed):
    chance, twin = random.Random(seed), tmp_path / "twin"
    paths = ["a", "b", "c", "a/x", "b/x", "a/x/y"]
    for top in (root, twin):
        plant(top, {"a/x": b"1", "b": "a", "c": b"2"})

    def is_free(path):
        parents = [twin / parent for parent in (twin / path).relative_to(twin).parents]
        return not any(p.is_symlink() or p.is_file() for p in parents)

    def remove(path):
        (shutil.rmtree if path.is_dir() and not path.is_symlink() else os.unlink)(path)

    def step(tx):
        one, other = chance.sample(paths, 2)
        if not is_free(one):
            return
        if not os.path.lexists(twin / one):
            entries = {one: chance.choice([b"%d" % chance.randrange(99), other, None])}
            tx.mkdir(os.path.dirname(one))
            make(tx, entries)
            plant(twin, entries)
        elif is_free(other) and not os.path.lexists(twin / other) and not other.startswith(one):
            tx.mkdir(os.path.dirname(other))
            tx.move(one, other)
            (twin / other).parent.mkdir(parents=True, exist_ok=True)
            (twin / one).rename(twin / other)
        else:
            tx.delete(one, recursive=True)
            remove(twin / one)
        if chance.random() < 0.2:
            tx.publish()

    with sync.open_store(root, durable=False) as store:
        for keep in (True, False, True, True):
            before = exactly(root)
            with store.transaction(undoable=True) as tx:
                for _ in range(12):
                    step(tx)
                tx.publish()
                assert planted(root) == planted(twin)
                if not keep:
                    tx.rollback()
            if keep and store.history(limit=1)[0].id == tx.id:
                undo = store.undo(tx.id)
                assert exactly(root) == before
                store.undo(undo.id)
            elif not keep:
                assert exactly(root) == before
                shutil.rmtree(twin)
                plant(twin, planted(root))
            assert planted(root) == planted(twin)


def test_a_link_may_come_back_to_the_root_by_any_name(root, tmp_path):
    (tmp_path / "alias").symlink_to(root)
    links = {"absolute": f"{tmp_path}/alias/a", "d/round": "../../root/a", "odd": "a/../a"}
    with sync.open_store(plant(root, {"a": b"a"} | links), follow_links=True) as store:
        assert store.read("absolute") == store.read("d/round") == b"a"
        with pytest.raises(so.InvalidInputError, match="not a directory"):
            store.read("odd")


def test_a_snapshot_goes_by_the_committed_links(root):
    plant(root, {"v1/f": b"1", "current": "v1", "d/f": b"1"})
    with sync.open_store(root, follow_links=True) as store, sync.open_store(root) as plain:
        with store.transaction() as tx:
            tx.write("v2/f", b"2")
            tx.symlink("current", "v2")
            tx.move("d", "e")
            tx.symlink("d", "e")
            tx.publish()
            assert store.snapshot("current") == {"current/f": b"1"}
            assert store.snapshot("d") == plain.snapshot("d") == {"d/f": b"1"}
        assert store.snapshot("current") == {"current/f": b"2"}
        with pytest.raises(so.InvalidInputError, match="follow_links"):
            plain.snapshot("d")
