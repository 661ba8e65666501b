"""Each library writes a partitioned dataset through a filesystem, and reads it back.

python -m tests.fsspec.libraries LIBRARY TARGET OPTIONS MOMENT

That rewrites the dataset, and is killed at the moment: ``staged``, or else amid the commit.
"""

import json
import sys

from saga_overlay import sync
from saga_overlay.backend import OpenOptions
from saga_overlay.fsspec import SagaFileSystem

OLD = [("mon", 1), ("mon", 2), ("tue", 3), ("wed", 4)]
NEW = [("mon", 10), ("thu", 40), ("thu", 50), ("tue", 30)]


def table_of(rows):
    import pyarrow as pa

    return pa.table({"day": [day for day, _ in rows], "total": [total for _, total in rows]})


def rows_of(columns):
    return sorted(zip(map(str, columns["day"]), columns["total"], strict=True))


def clear(fs):
    if fs.exists("sales"):
        fs.rm("sales", recursive=True)


class Pandas:
    def write(self, fs, rows):
        clear(fs)
        table_of(rows).to_pandas().to_parquet("sales", partition_cols=["day"], filesystem=fs)

    def read(self, fs):
        import pandas as pd

        return rows_of(pd.read_parquet("sales", filesystem=fs))


class Pyarrow:
    def write(self, fs, rows):
        """The files get other names each time, so the old ones go only if they are deleted."""
        import pyarrow.dataset as ds

        ds.write_dataset(
            table_of(rows),
            "sales",
            basename_template=f"{rows[0][1]}-{{i}}.parquet",
            format="parquet",
            partitioning=["day"],
            partitioning_flavor="hive",
            existing_data_behavior="delete_matching",
            filesystem=fs,
        )
        if rows == NEW:
            fs.rm("sales/day=wed", recursive=True)

    def read(self, fs):
        import pyarrow.dataset as ds

        found = ds.dataset("sales", partitioning="hive", filesystem=fs)
        return rows_of(found.to_table().to_pydict())


class Duckdb:
    def connect(self, fs):
        import duckdb

        offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        database = duckdb.connect(config={"threads": 8, **offline})
        database.register_filesystem(fs)
        return database

    def write(self, fs, rows):
        with self.connect(fs) as database:
            database.register("source", table_of(rows))
            database.sql(
                "COPY source TO 'saga://sales' (FORMAT parquet, PARTITION_BY (day), OVERWRITE)"
            )

    def read(self, fs):
        with self.connect(fs) as database:
            files = "read_parquet('saga://sales/*/*.parquet', hive_partitioning = true)"
            return sorted(database.sql(f"SELECT day, total FROM {files}").fetchall())


class Zarr:
    def write(self, fs, rows):
        """An array for each day, in shards. It is made, and then filled in place."""
        import zarr

        group = zarr.open_group(fs.get_mapper("sales"), mode="w")
        for day in sorted({day for day, _ in rows}):
            totals = [total for one, total in rows if one == day]
            group.create_array(day, shape=len(totals), dtype="i8", chunks=(1,), shards=(2,))[:] = -1
            array = zarr.open_array(fs.get_mapper(f"sales/{day}"), mode="r+")
            for index, total in enumerate(totals):
                array[index] = total

    def read(self, fs):
        import zarr

        arrays = zarr.open_group(fs.get_mapper("sales"), mode="r").arrays()
        return sorted((day, int(one[n])) for day, one in arrays for n in range(one.shape[0]))


class Polars:
    def write(self, fs, rows):
        import polars as pl

        clear(fs)
        for (day,), part in pl.from_arrow(table_of(rows)).group_by("day"):
            with fs.open(f"sales/day={day}/0.parquet", "wb") as file:
                part.drop("day").write_parquet(file)

    def read(self, fs):
        import polars as pl

        rows = []
        for path in fs.glob("sales/*/*.parquet"):
            with fs.open(path) as file:
                day = path.split("/")[1].removeprefix("day=")
                rows += [(day, total) for total in pl.read_parquet(file)["total"]]
        return sorted(rows)


LIBRARIES = {kind.__name__.lower(): kind() for kind in (Pandas, Pyarrow, Duckdb, Zarr, Polars)}


def main(library, target, options, moment):
    from saga_overlay._api.targets import open_backend
    from saga_overlay.testing import FaultyBackend
    from tests.support.processes import die

    def hook(name, args, proceed):
        if name == "publish":
            batch, tick = args
            # Half of the files are swapped.
            proceed.func(batch[: len(batch) // 2], tick)
            die()
        return proceed()

    backend = open_backend(target, OpenOptions(**json.loads(options)))
    with sync.transaction(FaultyBackend(backend, hook)) as tx:
        LIBRARIES[library].write(SagaFileSystem(tx), NEW)
        if moment == "staged":
            die()


if __name__ == "__main__":
    main(*sys.argv[1:])
