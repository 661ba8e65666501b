"""Any sequence of file calls does what it would do to a dictionary."""

import contextlib
import tempfile
from pathlib import Path

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import saga_overlay as so
from saga_overlay_backends.memory import MemoryBackend
from tests.support.trees import Disk, Memory, exactly

paths = st.sampled_from(["a", "b", "d/a", "d/b", "d/e/a"])
data = st.sampled_from([b"", b"x", b"xy", b"y"])
calls = st.one_of(
    st.tuples(st.sampled_from(["write", "append"]), paths, data),
    st.tuples(st.just("move"), paths, paths),
    st.tuples(st.just("move-folder"), *[st.sampled_from(["d", "d/e", "f"])] * 2),
    st.tuples(st.just("delete"), paths | st.sampled_from(["d", "d/e"]), st.none()),
    st.tuples(st.sampled_from(["publish", "look"]), st.none(), st.none()),
)


async def apply(tx, model, call, path, argument):
    if call == "write":
        await tx.write(path, argument)
        model[path] = argument
    elif call == "append":
        await tx.append(path, argument)
        model[path] = model.get(path, b"") + argument
    elif call == "move" and path != argument:
        with contextlib.nullcontext() if path in model else pytest.raises(so.NotFoundError):
            await tx.move(path, argument, overwrite=True)
            model[argument] = model.pop(path)
    elif call == "move-folder":
        # Whether an emptied directory still exists is up to the storage.
        with contextlib.suppress(so.NotFoundError, so.ConflictError, so.InvalidInputError):
            await tx.move(path, argument)
            assert not any(name.startswith(f"{argument}/") for name in model)
            for name in [name for name in model if name.startswith(f"{path}/")]:
                model[argument + name.removeprefix(path)] = model.pop(name)
    elif call == "delete":
        await tx.delete(path, recursive=True, missing_ok=True)
        for name in [name for name in model if f"{name}/".startswith(f"{path}/")]:
            del model[name]
    elif call == "publish":
        await tx.publish()
    elif call == "look":
        assert {name: await tx.read(name) for name in await tx.list()} == model


@pytest.mark.parametrize("kind", ["local", "memory"])
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(paths, data), st.lists(calls, min_size=4, max_size=14), st.booleans())
def test_calls_match_a_dictionary(kind, old, script, commit):
    async def main(storage):
        async with so.transaction(storage.target, durable=False) as tx:
            for call in script:
                await apply(tx, model, *call)
            if not commit:
                await tx.publish()
                assert storage.files() == model
                await tx.rollback()

    with tempfile.TemporaryDirectory() as folder:
        storage = Disk(Path(folder)) if kind == "local" else Memory(MemoryBackend())
        storage.fill(old)
        before, model = exactly(Path(folder)), dict(old)
        anyio.run(main, storage)
        assert (storage.files(), storage.leftovers()) == (model if commit else old, [])
        assert commit or exactly(Path(folder)) == before
