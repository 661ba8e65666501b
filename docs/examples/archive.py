"""Append to an archive and link the section in SQLite, so that both exist or neither does.

python archive.py FOLDER
"""

import argparse
import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import saga_overlay as so


def link(context: so.StepContext) -> None:
    with closing(sqlite3.connect(context.deps)) as database, database:
        database.execute("insert into links values (?, ?)", [context.key, context.args["path"]])


def is_linked(context: so.StepContext) -> bool:
    with closing(sqlite3.connect(context.deps)) as database:
        return bool(database.execute("select 1 from links where key = ?", [context.key]).fetchall())


LINK = so.Step("link", link, landed=is_linked)


async def main(folder: Path) -> None:
    async with so.open_store(folder / "store") as store:
        with closing(sqlite3.connect(folder / "links.db")) as database:
            database.execute("create table if not exists links (key primary key, path)")
        store.register(LINK, deps=folder / "links.db")
        await store.recover()

        async with store.transaction() as tx:
            await tx.append("history/thread-7.md", "## An earlier part of the conversation\n")
            await tx.commit_with(LINK, {"path": "history/thread-7.md"})
        print((await store.read("history/thread-7.md")).decode(), end="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    asyncio.run(main(parser.parse_args().folder))
