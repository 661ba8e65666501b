"""Permissions over SFTP. Each user has a server of their own, as sshd would start one."""

import asyncio
import contextlib
import os
import signal
import socket
import stat
import time

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.users import ANN, BOB, ROOT, STRANGER, TEAM, own, reachable_root

pytest.importorskip("asyncssh")
pytest.importorskip("paramiko")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PADDING = pytest.mark.parametrize("padding", ["", " " * (2 << 20)], ids=["small", "streamed"])


@pytest.fixture
def root():
    with reachable_root(acls=False) as root:
        yield own(root, 0, TEAM, 0o2775)


@contextlib.contextmanager
def store_of(user, root):
    from tests.services.sftp import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    if not (server := os.fork()):
        try:
            os.environ.update(SFTP_USERNAME="dummy", SFTP_PASSWORD="dummy")

            async def main():
                serving = asyncio.create_task(serve(port))
                await asyncio.sleep(0)
                os.setgroups(user.groups)
                os.setgid(user.id)
                os.setuid(user.id)
                await serving

            asyncio.run(main())
        finally:
            os._exit(1)
    try:
        for _ in range(500):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.02)
        login = {"username": "dummy", "password": "dummy"}
        options = {**login, "allow_agent": False, "look_for_keys": False}
        with sync.open_store(f"sftp://127.0.0.1:{port}{root}", storage_options=options) as store:
            yield store
    finally:
        os.kill(server, signal.SIGKILL)
        os.waitpid(server, 0)


def file(path, text, *owners):
    path.write_text(text)
    return own(path, *owners)


def access(path):
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


@pytest.mark.parametrize(
    ("owners", "users"),
    [
        ((ANN.id, ANN.id, 0o755), (ROOT, ANN)),
        ((0, TEAM, 0o775), (ANN, BOB)),
        ((0, 0, 0o777), (ANN, STRANGER)),
    ],
)
def test_one_user_does_not_lock_out_the_next(root, owners, users):
    own(root, *owners)
    for user in users:
        with store_of(user, root) as store, store.transaction(undoable=True) as tx:
            tx.write(str(user.id), "x")
    assert {path.stat().st_uid for path in root.glob("[0-9]*")} == {user.id for user in users}


def test_owners_survive_a_replace_a_move_and_a_rollback(root):
    for name in "abc":
        file(root / name, "old", ANN.id, TEAM, 0o640)
    with store_of(ROOT, root) as store:
        with store.transaction() as tx:
            tx.write("a", "new")
            tx.move("b", "moved")
        with store.transaction() as tx:
            tx.delete("c")
            tx.publish()
            tx.rollback()
    assert {access(root / name) for name in ("a", "moved", "c")} == {(ANN.id, TEAM, 0o640)}


@pytest.mark.parametrize(
    ("owners", "call", "cause"),
    [
        ((ANN.id, TEAM, 0o444), ("write", "a", "new"), "Permission denied"),
        ((BOB.id, TEAM, 0o644), ("append", "a", "new"), "Permission denied"),
        ((BOB.id, TEAM, 0o644), ("move", "a", "b"), "someone would lose access"),
        ((ANN.id, STRANGER.id, 0o640), ("write", "a", "new"), "someone would lose access"),
    ],
)
def test_refusals(root, owners, call, cause):
    path = file(root / "a", "old", *owners)
    with (
        store_of(ANN, root) as store,
        pytest.raises(so.StorageError, match=cause),
        store.transaction() as tx,
    ):
        getattr(tx, call[0])(*call[1:])
    assert (path.read_text(), access(path), (root / "b").exists()) == ("old", owners, False)


def test_a_private_source_stays_private_and_replaces_a_read_only_file(root):
    (source := root.parent / "source").mkdir()
    file(source / "key", "secret", 0, 0, 0o600)
    file(source / "locked", "new", 0, 0, 0o644)
    file(root / "locked", "old", ANN.id, TEAM, 0o444)
    with store_of(ANN, root) as store:
        with store.transaction() as tx:
            tx.apply_overlay(source)
        assert (BOB.finds("secret", root), (root / "locked").read_text()) == ([], "new")
        file(source / "locked", "secret", 0, 0, 0o600)
        with pytest.raises(so.InvalidInputError, match="more people"), store.transaction() as tx:
            tx.apply_overlay(source)


@PADDING
@pytest.mark.parametrize("modes", [(0o700, 0o644), (0o755, 0o600), (0o770, 0o660)], ids=str)
@pytest.mark.variants(slow=3)
def test_a_backup_is_as_readable_as_its_original(root, modes, padding):
    (root / "d").mkdir()
    file(own(root / "d", ANN.id, TEAM, modes[0]) / "a", "secret" + padding, ANN.id, TEAM, modes[1])
    readable = bool(BOB.finds("secret", root))
    with store_of(ANN, root) as store, store.transaction(undoable=True) as tx:
        tx.write("d/a", "new")
    assert ANN.finds("secret", root)
    assert bool(BOB.finds("secret", root)) == readable
