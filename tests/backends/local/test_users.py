"""Several real users on one root, with and without ACLs."""

import base64
import os
import pwd
import random
import shutil

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay_backends.local._access import Access, grant
from saga_overlay_backends.local._sharing import for_copies
from tests.backends.local.test_metadata import metadata
from tests.support.mounts import run
from tests.support.processes import die, killed_at_write
from tests.support.sweeps import points
from tests.support.users import ANN, BOB, ROOT, STRANGER, TEAM, User, own, reachable_root

PADDING = pytest.mark.parametrize("padding", ["", " " * (2 << 20)], ids=["small", "spooled"])
ONLY_WITH_ACLS = pytest.mark.parametrize("acls", [True], ids=["acls"])


@pytest.fixture(params=[True, False], ids=["acls", "no-acls"])
def acls(request):
    return request.param


@pytest.fixture
def root(acls):
    with reachable_root(acls=acls) as root:
        yield own(root, 0, TEAM, 0o2775)


def file(path, text, user, group, mode):
    path.write_text(text)
    return own(path, user, group, mode)


def folder(path, user, group, mode):
    path.mkdir()
    return own(path, user, group, mode)


def change(root, *calls, killed=False, **options):
    with sync.transaction(root, wait_timeout=2, **options) as tx:
        for name, *arguments in calls:
            getattr(tx, name)(*arguments)
        if killed:
            die()
    return tx.id


def call(root, name, *arguments, **options):
    with sync.open_store(root) as store:
        return getattr(store, name)(*arguments, **options)


def history(root):
    return [entry.id for entry in call(root, "history")]


def write(root, name, text="new", **options):
    return change(root, ("write", name, text), **options)


@pytest.mark.variants(quick=4, slow=4)
@pytest.mark.parametrize(
    ("owners", "first", "second"),
    [
        ((ANN.id, ANN.id, 0o755), ROOT, ANN),
        ((ANN.id, ANN.id, 0o700), ROOT, ANN),
        ((0, TEAM, 0o2775), ANN, BOB),
        ((0, TEAM, 0o770), ANN, BOB),
        ((0, TEAM, 0o775), ROOT, BOB),
        ((0, 0, 0o777), ANN, STRANGER),
        ((0, 0, 0o1777), ANN, STRANGER),
        ((STRANGER.id, TEAM, 0o2770), ROOT, STRANGER),
    ],
)
def test_one_user_does_not_lock_out_the_next(root, owners, first, second):
    own(root, *owners)
    first.run(write, root, "first", undoable=True, umask=0o077)
    first.run(change, root, ("write", "dead", "x"), ("publish",), killed=True, umask=0o077)
    id = second.run(write, root, "second", undoable=True, umask=0o077)
    second.run(call, root, "undo", id)
    first.run(call, root, "recover")
    assert sorted(os.listdir(root)) == [".saga", "first"]
    assert second.run(call, root, "pending") == []
    if not owners[2] & 0o002:
        assert not User(61020).may(root / ".saga") & 3


@ONLY_WITH_ACLS
def test_those_whom_the_roots_acl_names_get_in(root):
    own(root, ANN.id, ANN.id, 0o755)
    run("setfacl", "-m", f"u:{STRANGER.id}:rwx", root)
    for user in (STRANGER, ANN, STRANGER):
        user.run(write, root, str(user.id), undoable=True, umask=0o077)
    assert len(ANN.run(history, root)) == 3
    assert BOB.may(root / ".saga") == 4


def test_a_first_run_that_would_lock_out_the_roots_owner_is_refused(root, acls):
    own(root, STRANGER.id, TEAM, 0o2770)
    if not acls:
        with pytest.raises(so.StorageError, match="once as root"):
            ANN.run(write, root, "a")
        assert os.listdir(root) == []
        ROOT.run(call, root, "pending")
    for user in (ANN, STRANGER, BOB):
        user.run(write, root, str(user.id), undoable=True, umask=0o077)
    assert len(STRANGER.run(history, root)) == 3


def test_a_user_who_died_before_sharing_the_state_stops_nobody(root, monkeypatch):
    monkeypatch.setattr("saga_overlay_backends.local._sharing._PATIENCE", 0.02)
    folder(root / ".saga", ANN.id, TEAM, 0o700)
    BOB.run(write, root, "a")
    assert (root / "a").read_text() == "new"


@PADDING
def test_a_colleague_recovers_and_undoes(root, acls, padding):
    folder(root / "team", 0, TEAM, 0o2770)
    path = file(root / "team/a", "old", 0, TEAM, 0o660)
    calls = ("write", "team/a", "new" + padding), ("publish",)
    ANN.run(change, root, *calls, killed=True, umask=0o077)
    BOB.run(call, root, "recover")
    assert path.read_text() == "old"
    id = ANN.run(write, root, "b", undoable=True, umask=0o002)
    BOB.run(call, root, "undo", id)
    assert not (root / "b").exists()


@pytest.mark.slow
@pytest.mark.variants(slow=1)
def test_a_colleague_carries_on_after_a_kill_at_any_write(root, calls, monkeypatch):
    """The directory is closed to a third member, so that the slots need their own."""
    monkeypatch.setattr("saga_overlay_backends.local._sharing._PATIENCE", 0.0)
    pair = 61101
    ann, bob = User(ANN.id, (TEAM, pair)), User(BOB.id, (TEAM, pair))
    third = User(61003, (TEAM,))

    def killed_at(n):
        changes = ("write", "pair/a", "new secret"), ("delete", "pair/b")
        return killed_at_write(calls, n, lambda: change(root, *changes, undoable=True))

    own(root, 0, TEAM, 0o2775)
    for n in points(densely=2):
        for path in root.iterdir():
            shutil.rmtree(path)
        folder(root / "pair", 0, pair, 0o2770)
        for name in "ab":
            file(root / "pair" / name, "old secret", 0, pair, 0o664)
        if not ann.run(killed_at, n, umask=0o077):
            break
        assert third.finds("secret", root) == [], n
        bob.run(call, root, "recover")
        found = {path.name: path.read_text() for path in (root / "pair").iterdir()}
        assert found in ({"a": "old secret", "b": "old secret"}, {"a": "new secret"}), n
        bob.run(change, root, ("delete", "pair/a"), undoable=True)
        assert call(root, "pending") == [], n
        assert list((root / ".saga").glob("*.journal")) == [], n
    assert n > 20


def as_the_release_left_it(root, user):
    """It went by the umask, here 022, and by who ran it."""
    for path in (root / ".saga").rglob("*"):
        if path.is_dir() or path.suffix == ".json":
            if shutil.which("setfacl"):
                run("setfacl", "-b", path, accept=(0, 1))
            own(path, user.id, user.id, 0o755 if path.is_dir() else 0o644)
    own(root / ".saga", user.id, user.id, 0o744)


@pytest.mark.variants(quick=1, slow=None)
def test_a_state_directory_that_the_release_made_as_root_is_mended(root):
    own(root, ANN.id, ANN.id, 0o755)
    file(folder(root / "private", 0, 0, 0o700) / "a", "secret", 0, 0, 0o644)
    id = write(root, "private/a", undoable=True)
    as_the_release_left_it(root, ROOT)
    with pytest.raises(so.StorageError, match=f"saga-overlay doctor {root}"):
        ANN.run(write, root, "b")
    call(root, "pending")
    ANN.run(call, root, "undo", ANN.run(write, root, "b", undoable=True))
    assert ANN.finds("secret", root) == []
    call(root, "undo", id)
    assert (root / "private/a").read_text() == "secret"


def test_a_history_that_the_release_made_as_root_is_mended(root):
    own(root, ANN.id, ANN.id, 0o755)
    id = write(root, "a", undoable=True)
    as_the_release_left_it(root, ROOT)
    own(root / ".saga", ANN.id, ANN.id, 0o744)
    call(root, "pending")
    ANN.run(call, root, "undo", id)
    assert not (root / "a").exists()


def test_the_state_follows_the_root_and_shows_no_old_copy(root):
    own(root, ANN.id, TEAM, 0o750)
    file(folder(root / "private", ANN.id, TEAM, 0o700) / "a", "secret", ANN.id, TEAM, 0o644)
    ANN.run(write, root, "private/a", undoable=True)
    as_the_release_left_it(root, ANN)
    root.chmod(0o770)
    ANN.run(write, root, "a")
    BOB.run(write, root, "b", undoable=True)
    assert BOB.finds("secret", root) == []
    root.chmod(0o750)
    ANN.run(write, root, "a")
    assert BOB.may(root / ".saga") == 4


def test_another_directory_under_that_name_is_not_given_away(root):
    own(root, ANN.id, ANN.id, 0o755)
    file(folder(root / ".saga", 0, 0, 0o700) / "notes", "secret", 0, 0, 0o644)
    write(root, "a")
    assert ANN.may(root / ".saga") == 0


@pytest.mark.variants(quick=3, slow=1)
@PADDING
@pytest.mark.parametrize("writer", [ANN, ROOT], ids=["owner", "root"])
@pytest.mark.parametrize("closed", ["directory", "file"])
def test_no_copy_is_readable_by_more_people(root, closed, writer, padding):
    """Staged, displaced, kept or in the history."""
    modes = (0o700, 0o644) if closed == "directory" else (0o755, 0o600)
    private = folder(root / "private", ANN.id, TEAM, modes[0])
    for name in ("replaced", "deleted", "moved", "log"):
        file(private / name, "old secret", ANN.id, TEAM, modes[1])
    text = "secret" + padding
    calls = [
        ("write", "public", "x"),
        ("write", "private/replaced", text),
        ("delete", "private/deleted"),
        ("move", "private/moved", "private/there"),
    ]
    calls.insert(0, ("append", "private/log", text))

    def check():
        assert ANN.finds("secret", root)
        assert BOB.finds("secret", root) == []
        assert BOB.finds(base64.b64encode(b"secret").decode(), root) == []

    writer.run(change, root, *calls, killed=True)
    check()
    writer.run(change, root, *calls, ("publish",), killed=True)
    check()
    (private / "replaced").write_text("an outsider's")
    [pending] = [p for p in ANN.run(call, root, "pending") if p.paths]
    assert ANN.run(call, root, "recover", pending.id, resolve="keep-current").kept
    check()
    id = writer.run(change, root, *calls, undoable=True)
    check()
    assert BOB.run(history, root) == ([] if closed == "directory" else [id])
    ANN.run(call, root, "undo", id)
    assert (private / "deleted").read_text() == "old secret"


def test_copies_stay_closed_when_a_detached_transaction_goes_on(root):
    for name, user in (("ann", ANN), ("bob", BOB)):
        file(folder(root / name, user.id, TEAM, 0o700) / "a", f"{name}'s secret", 0, 0, 0o644)
    with sync.open_store(root) as store:
        with store.transaction(undoable=True) as tx:
            tx.write("ann/a", "new")
            tx.detach(ttl=60)
        with store.resume(tx.id) as tx:
            tx.write("bob/a", "new")
    assert (len(ROOT.finds("secret", root)), ANN.finds("bob's", root)) == (2, [])
    assert BOB.finds("ann's", root) == []


@ONLY_WITH_ACLS
def test_a_tail_is_not_shown_to_one_whom_an_acl_bars(root):
    run("setfacl", "-m", f"u:{BOB.id}:-", file(root / "log", "", ANN.id, TEAM, 0o644))
    ANN.run(change, root, ("append", "log", "secret"), ("publish",), killed=True)
    assert BOB.finds("secret", root) == BOB.finds("c2VjcmV0", root) == []


@pytest.mark.variants(quick=3, slow=2)
@pytest.mark.parametrize("calls", [("write", "a", "new"), ("move", "a", "b")], ids=lambda c: c[0])
@pytest.mark.parametrize("owners", [(STRANGER.id, TEAM, 0o660), (ANN.id, STRANGER.id, 0o640)])
def test_nobody_loses_or_gains_access_or_else_it_is_refused(root, acls, owners, calls):
    path, users = file(root / "a", "old", *owners), (ANN, BOB, STRANGER, User(61020))
    before = [user.may(path) for user in users]
    # A file that its mover owns or may write is linked, and so keeps its owners.
    if acls or calls[0] == "move":
        ANN.run(change, root, calls)
        path = root / "b" if calls[0] == "move" else path
    else:
        with pytest.raises(so.StorageError, match="someone would lose access"):
            ANN.run(change, root, calls)
        assert path.read_text() == "old"
    assert [user.may(path) for user in users] == before


def test_a_moved_directory_stays_open_to_its_owner_or_is_refused(root, acls):
    own(root, 0, 0, 0o777)
    file(folder(root / "d", STRANGER.id, TEAM, 0o2770) / "a", "old", ANN.id, TEAM, 0o664)
    if acls:
        ANN.run(change, root, ("move", "d", "e"))
    else:
        with pytest.raises(so.StorageError, match="someone would lose access"):
            ANN.run(change, root, ("move", "d", "e"))
    path = root / ("e" if acls else "d")
    assert (STRANGER.may(path), BOB.may(path), metadata(path)[0]) == (7, 7, 0o2770)


def test_an_owner_who_is_known_to_be_in_the_group_needs_no_acl(root):
    owner = pwd.getpwnam("nobody")
    path = file(own(root, 0, 0, 0o777) / "a", "old", owner.pw_uid, owner.pw_gid, 0o660)
    User(ANN.id, (owner.pw_gid,)).run(write, root, "a")
    assert metadata(path) == (0o660, ANN.id, owner.pw_gid, {})


def test_a_group_that_the_directory_hands_down_is_kept(root):
    own(root, STRANGER.id, STRANGER.id, 0o755)
    path = file(folder(root / "d", STRANGER.id, TEAM, 0o2750) / "a", "", STRANGER.id, TEAM, 0o640)
    before = metadata(path)
    STRANGER.run(write, root, "d/a")
    assert metadata(path) == before


@pytest.mark.parametrize("name", ["write", "append"])
@pytest.mark.parametrize("owners", [(ANN.id, TEAM, 0o444), (BOB.id, TEAM, 0o644)])
def test_what_open_refuses_is_refused(root, owners, name):
    path = file(root / "a", "old", *owners)
    with pytest.raises(so.StorageError, match="Permission denied"):
        ANN.run(change, root, (name, "a", "new"))
    assert path.read_text() == "old"


@pytest.mark.parametrize("existed", [True, False])
@pytest.mark.parametrize("later", ["chown", "chgrp", "setfacl"])
@ONLY_WITH_ACLS
def test_undo_notices_a_later_change_of_access(root, later, existed):
    if existed:
        file(root / "a", "old", ANN.id, TEAM, 0o644)
    run("setfacl", "-m", f"u:{BOB.id}:r", root / "a", accept=(0, 1))
    run("setfacl", "-d", "-m", f"u:{BOB.id}:r", root)
    id = write(root, "a", undoable=True)
    run(later, *(["-nm", f"u:{BOB.id}:-"] if later == "setfacl" else [BOB.id]), root / "a")
    with pytest.raises(so.ConflictError, match="owner, group or ACL"):
        call(root, "undo", id)
    assert (root / "a").read_text() == "new"


def test_undo_works_in_a_copy_that_has_another_owner(root):
    file(root / "a", "old", 0, TEAM, 0o644)
    id = change(root, ("write", "a", "new"), ("write", "b", "new"), undoable=True)
    run("cp", "-r", root, copy := root.parent / "copy")
    run("chown", "-R", f"{ANN.id}:{ANN.id}", copy)
    ANN.run(call, copy, "undo", id)
    assert ((copy / "a").read_text(), (copy / "b").exists()) == ("old", False)


@PADDING
@pytest.mark.parametrize("mode", [0o755, 0o775], ids=["alone", "shared"])
def test_new_files_in_moved_and_new_directories_get_what_open_gives(root, acls, mode, padding):
    own(root, ANN.id, ANN.id, mode)
    folder(root / "team", ANN.id, TEAM, 0o2770)
    if acls:
        run("setfacl", "-d", "-m", f"u:{STRANGER.id}:rw", root / "team")
    names = ["moved/a", "moved/new/a", "team/a", "fresh/a"]
    calls = [("write", name, "x" + padding) for name in names]
    ANN.run(change, root, ("move", "team", "moved"), *calls, umask=0o027)
    for path in (root / name for name in names):
        ANN.run(path.with_name("by-open").touch, umask=0o027)
        assert metadata(path) == metadata(path.with_name("by-open")), path
    assert (root / "moved/new/a").stat().st_gid == TEAM


@ONLY_WITH_ACLS
def test_an_inherited_acl_does_not_open_a_copy_of_a_private_source(root):
    source = folder(root.parent / "source", 0, TEAM, 0o755)
    file(source / "a", "secret", 0, TEAM, 0o640)
    run("setfacl", "-d", "-m", f"u:{STRANGER.id}:r", root)
    change(root, ("apply_overlay", source))
    assert (STRANGER.finds("secret", root), (root / "a").read_text()) == ([], "secret")


@pytest.mark.slow
@pytest.mark.variants(slow=1)
def test_the_rules_agree_with_the_kernel(root, acls):
    """Of random directories: a copy by another user is no more open, and alike if it says so."""
    users = [ANN, BOB, STRANGER, User(61003, (TEAM, 61101)), User(61004, (61101,))]
    chance, cases = random.Random(1), []
    own(root, 0, 0, 0o777)

    def access_of(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return Access.of(descriptor)
        finally:
            os.close(descriptor)

    def rights():
        return chance.choice([0, 5, 5, 7])

    for number in range(300):
        mode = 0o700 | rights() << 3 | rights()
        path = folder(root / str(number), chance.choice(users).id, TEAM + number % 2, mode)
        if acls and chance.random() < 0.5:
            rules = f"u:{chance.choice(users).id}:{rights()},g:{TEAM + 1}:{rights()}"
            run("setfacl", "-m", rules, path)
        cases.append(access_of(path))

    def make(name, access):
        os.mkdir(root / name, 0o700)
        descriptor = os.open(root / name, os.O_RDONLY)
        try:
            return grant(descriptor, access)
        finally:
            os.close(descriptor)

    def copy_all():
        for n, access in enumerate(cases):
            make(f"{n}-behind", for_copies(access_of(root), [access, cases[n - 1]]))
        return [make(f"{n}-copy", access) for n, access in enumerate(cases)]

    def survey(ending):
        paths = [root / f"{n}{ending}" for n in range(len(cases))]
        return [sum(right for right in (4, 2, 1) if os.access(path, right)) for path in paths]

    whole = ANN.run(copy_all)
    assert any(whole)
    assert not all(whole)
    for user in users[1:]:
        original, copy, behind = (user.run(survey, end) for end in ("", "-copy", "-behind"))
        assert any(behind)
        for n, access in enumerate(cases):
            assert not copy[n] & ~original[n], (user, access)
            assert copy[n] == original[n] or not whole[n], (user, access)
            assert not behind[n] or (original[n] and original[n - 1]), (user, access, cases[n - 1])
