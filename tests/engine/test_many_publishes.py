"""A publish checks earlier ones only now and then. What cannot be undone checks them all."""

import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay_backends.memory import MemoryBackend

PUBLISHES = 300


def publish_many(tx, names):
    for name in names:
        tx.write(f"f{name}", "ours")
        tx.publish()


def assert_caught(error, backend):
    """The rollback leaves the outsider's version for a person, and undoes all else."""
    assert error.__cause__.reason is so.ConflictReason.PARITY
    assert list(error.__cause__.paths) == ["f3"]
    assert backend.files() == {"f3": b"theirs"}


@pytest.mark.parametrize("ending", ["commit", "commit_with", "step"])
def test_an_outside_edit_of_an_early_file_is_caught_at_the_end(ending):
    backend, ran, passed = MemoryBackend(), [], False
    final = so.Step("final", ran.append, landed=lambda ctx: bool(ran))
    with pytest.raises(so.RollbackError) as caught, sync.transaction(backend, steps=[final]) as tx:
        publish_many(tx, range(PUBLISHES))
        backend.put("f3", b"theirs")
        publish_many(tx, ["last"])
        passed = True
        if ending != "commit":
            getattr(tx, ending)(final)
    assert passed, "a publish caught it, so this test shows nothing; change the number of them"
    assert (ran, tx.result) == ([], None)
    assert_caught(caught.value, backend)


def test_further_publishes_catch_it_before_long():
    backend = MemoryBackend()
    with pytest.raises(so.RollbackError) as caught, sync.transaction(backend) as tx:
        publish_many(tx, range(PUBLISHES))
        backend.put("f3", b"theirs")
        publish_many(tx, range(PUBLISHES, PUBLISHES + 20))
        tx.rollback()
    assert_caught(caught.value, backend)


@pytest.mark.asyncio
async def test_an_outside_edit_of_an_early_read_is_caught_by_the_commit(tmp_path):
    for n in range(200):
        (tmp_path / f"in{n}").write_text("old")
    with pytest.raises(so.ConflictError) as caught:
        async with so.transaction(tmp_path, durable=False) as tx:
            for n in range(200):
                await tx.write(f"out{n}", await tx.read(f"in{n}"))
                await tx.publish()
            (tmp_path / "in0").write_text("new")
    assert caught.value.paths == ("in0",)
    assert not list(tmp_path.glob("out*"))
