"""SFTP has links, and no conditions but a rename that refuses to replace."""

import pytest

import saga_overlay as so
from saga_overlay_backends.fsspec._drivers.sftp import SFTP
from saga_overlay_backends.fsspec._remote import UnmetError
from saga_overlay_backends.fsspec._state import State
from tests.support.processes import die, start, was_killed
from tests.support.storages import on
from tests.support.trees import exactly, fill

pytestmark = on("sftp")


@pytest.fixture
def outside(bucket, tmp_path):
    fill(tmp_path, {"outside/f": b"old", "outside/deep/f": b"old"})
    before = exactly(folder := tmp_path / "outside")
    yield folder
    assert exactly(folder) == before


def before_renames(monkeypatch, name, act):
    """``act`` runs once, after every check, just before a rename to or from that name."""

    def rename(self, old, new, *, exclusive, real=SFTP._rename):
        if name in (old.rpartition("/")[2], new.rpartition("/")[2]) and acts:
            acts.pop()()
        real(self, old, new, exclusive=exclusive)

    acts = [act]
    monkeypatch.setattr(SFTP, "_rename", rename)


def test_a_link_in_place_of_a_parent_is_never_followed(bucket, outside):
    (bucket.root / "link").symlink_to(outside)
    with bucket.open() as store:
        for path in ("link/f", "link/deep/f", "link/new/f"):
            for call in (
                lambda tx: tx.read(path),  # noqa: B023
                lambda tx: tx.write(path, b"new"),  # noqa: B023
                lambda tx: tx.delete(path),  # noqa: B023
            ):
                with pytest.raises(so.InvalidInputError, match="link"):
                    store.run(call)
        assert store.list("link") == store.list("link/deep") == []
        assert store.snapshot() == store.snapshot("link") == {}


def test_nor_is_one_that_is_swapped_in_before_the_rollback(bucket, outside):
    bucket.fill({"d/f": b"mine"})
    with bucket.open() as store, pytest.raises(so.RollbackError), store.transaction() as tx:
        tx.delete("d/f")
        tx.publish()
        (bucket.root / "d").rmdir()
        (bucket.root / "d").symlink_to(outside)
        tx.rollback()


def test_nor_one_in_place_of_the_state_directory(bucket, outside):
    (bucket.root / ".saga").symlink_to(outside)
    with pytest.raises(so.InvalidInputError, match="link"), bucket.open() as store:
        store.run(lambda tx: tx.write("a", b"new"))


@pytest.mark.parametrize("verb", ["replace", "delete", "create"])
def test_an_outside_write_just_before_the_rename_stays(bucket, monkeypatch, verb):
    bucket.fill({} if verb == "create" else {"f": b"old"})
    before_renames(monkeypatch, "f", lambda: (bucket.root / "f").write_bytes(b"theirs"))
    with bucket.open() as store, pytest.raises(so.ConflictError), store.transaction() as tx:
        tx.delete("f") if verb == "delete" else tx.write("f", b"ours")
    assert (bucket.files(), bucket.leftovers()) == ({"f": b"theirs"}, [])


def test_it_is_kept_if_the_owner_dies_before_it_has_noticed(bucket, monkeypatch):
    def owner():
        before_renames(monkeypatch, "f", lambda: (bucket.root / "f").write_bytes(b"theirs"))
        monkeypatch.setattr("saga_overlay_backends.fsspec._displaced.Displaced.was", die)
        with bucket.open(lease=0.5) as store:
            store.run(lambda tx: tx.write("f", b"ours"))

    bucket.fill({"f": b"old"})
    assert was_killed(start(owner))
    with bucket.open() as store:
        [kept] = store.recover().kept
    assert (kept.path, bucket.read_kept(kept.location)) == ("f", b"theirs")
    assert bucket.files() == {"f": b"old"}


def test_of_two_verdicts_one_stands(bucket, monkeypatch):
    with bucket.open() as store:
        state = State(store._inner._backend._remote, "0" * 24, 1.0)
        key = state.verdict(0)
        before_renames(monkeypatch, key.rpartition("/")[2], lambda: bucket.fill({key: b"theirs"}))
        with pytest.raises(UnmetError):
            state.put(key, b"ours", exclusive=True)
    assert bucket.read(key) == b"theirs"
