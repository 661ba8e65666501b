"""Real libraries rewrite a dataset in a transaction. A plain filesystem reads what is left."""

import asyncio
import json
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest

import saga_overlay as so
from saga_overlay.fsspec import SagaFileSystem
from tests.fsspec.libraries import LIBRARIES, NEW, OLD, rows_of, table_of
from tests.support.extras import need_library

# The others are in the extra test-libraries, which CI does not install.
EACH = [
    name if name in ("pandas", "pyarrow") else pytest.param(name, marks=pytest.mark.campaign)
    for name in LIBRARIES
]


def load(name):
    need_library(name)
    return LIBRARIES[name]


def stored_rows(place, name, folder):
    """From a copy of the store's files, so that nothing of ours takes part in the reading."""
    for path, data in place.files().items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    if name == "zarr":
        arrays = need_library("zarr").open_group(folder / "sales", mode="r").arrays()
        return sorted((day, int(total)) for day, array in arrays for total in array[:])
    import pandas as pd

    return rows_of(pd.read_parquet(folder / "sales"))


@pytest.mark.variants(quick=2, slow=1)
@pytest.mark.parametrize("name", EACH)
def test_a_dataset_is_rewritten_whole_or_not_at_all(place, name, tmp_path):
    library = load(name)
    with place.open() as store:
        store.run(lambda tx: library.write(SagaFileSystem(tx), OLD))
        before = place.files()
        with pytest.raises(KeyError), store.transaction() as tx:
            library.write(fs := SagaFileSystem(tx), NEW)
            assert library.read(fs) == NEW
            raise KeyError
        assert place.files() == before
        with store.transaction() as tx:
            fs = SagaFileSystem(tx)
            assert library.read(fs) == OLD
            library.write(fs, NEW)
            assert (library.read(fs), place.files()) == (NEW, before)
        assert library.read(SagaFileSystem(store)) == NEW
    assert stored_rows(place, name, tmp_path / "copy") == NEW
    assert not any("wed" in path for path in place.files())


@pytest.mark.variants(slow=1)
@pytest.mark.parametrize("moment", ["staged", "publishing"])
@pytest.mark.parametrize("name", EACH)
def test_a_dataset_is_whole_after_a_kill(place, name, moment):
    library = load(name)
    with place.open() as store:
        store.run(lambda tx: library.write(SagaFileSystem(tx), OLD))
        before = place.files()
        words = [name, place.target, json.dumps(place.options), moment]
        command = [sys.executable, "-m", "tests.fsspec.libraries", *words]
        assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
        assert (place.files() == before) == (moment == "staged")
        assert library.read(SagaFileSystem(store)) == OLD
        store.recover()
    assert place.files() == before


@pytest.mark.variants(quick=1)
@pytest.mark.parametrize("over", ["async", "store", "draft", "block"])
@pytest.mark.parametrize("name", EACH)
def test_each_kind_of_target(place, name, over, tmp_path):
    library = load(name)

    def rewrite(fs):
        for rows in (OLD, NEW):
            library.write(fs, rows)
            assert library.read(fs) == rows

    async def in_a_thread():
        async with so.transaction(place.target, **place.options) as tx:
            await asyncio.to_thread(rewrite, SagaFileSystem(tx))

    with place.open() as store:
        if over == "async":
            asyncio.run(in_a_thread())
        elif over == "draft":
            rewrite(SagaFileSystem(draft := store.draft("d")))
            assert place.files() == {}
            draft.commit()
        elif over == "block":
            with (fs := SagaFileSystem(store)).transaction:
                rewrite(fs)
                assert place.files() == {}
        else:
            rewrite(SagaFileSystem(store))
    assert stored_rows(place, name, tmp_path / "copy") == NEW


def chained(place, path=""):
    root = f"file://{place.target}" if place.is_disk else place.target
    options = {} if place.is_disk else {"s3": place.storage.options}
    return f"saga://{path}::{root}" if path else f"saga::{root}", options


@pytest.mark.variants(quick=1, slow=1)
def test_pandas_by_url_joins_the_transaction_of_the_callers_filesystem(place):
    import pandas as pd

    url, options = chained(place)
    frame, (fs, root) = table_of(OLD).to_pandas(), fsspec.url_to_fs(url, **options)
    assert (type(fs), root) == (SagaFileSystem, "")
    with fs.transaction:
        frame.to_parquet(
            chained(place, "sales")[0], partition_cols=["day"], storage_options=options
        )
        frame.to_csv(chained(place, "a.csv.gz")[0], storage_options=options)
        assert place.files() == {}
    assert rows_of(pd.read_parquet(chained(place, "sales")[0], storage_options=options)) == OLD
    assert rows_of(pd.read_csv(chained(place, "a.csv.gz")[0], storage_options=options)) == OLD
    with pytest.raises(so.InvalidInputError, match="saga://NAME::ROOT"):
        frame.to_csv(url, storage_options=options)


@pytest.mark.variants(quick=1)
def test_a_dataset_at_the_root_of_a_url(place):
    import pandas as pd

    url, options = chained(place)
    table_of(OLD).to_pandas().to_parquet(url, partition_cols=["day"], storage_options=options)
    assert {path.partition("/")[0] for path in place.files()} == {"day=mon", "day=tue", "day=wed"}
    assert rows_of(pd.read_parquet(url, storage_options=options)) == OLD


@pytest.mark.campaign
def test_zarr_by_url(place):
    zarr, (url, options) = need_library("zarr"), chained(place)
    group = zarr.open_group(url, mode="w", storage_options=options).create_group("g")
    group.create_array("a", shape=2, dtype="i8")[:] = [1, 2]
    before = place.files()
    with place.open() as store, store.transaction() as tx:
        array = zarr.open_array("saga://g/a", mode="r+", storage_options={"target": tx})
        array[1] = 5
        assert (list(array[:]), place.files()) == ([1, 5], before)
    [(name, found)] = zarr.open_group(url, mode="r", storage_options=options)["g"].arrays()
    assert (name, list(found[:])) == ("a", [1, 5])
