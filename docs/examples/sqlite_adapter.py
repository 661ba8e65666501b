"""A whole adapter: an object store in one SQLite table, which many processes can share."""

import contextlib
import json
import secrets
import sqlite3
from pathlib import Path

from saga_overlay.backend import UNMET, VACANT, Adapter, Attributes, RequestError, Stat


class SQLiteAdapter(Adapter):
    unique_versions = True

    def __init__(self, path):
        self._path = Path(path).absolute()
        with self._database() as database:
            database.execute("PRAGMA journal_mode = WAL")
            database.execute(
                "CREATE TABLE IF NOT EXISTS objects "
                "(key TEXT PRIMARY KEY, version TEXT, attributes TEXT, data BLOB)"
            )

    @property
    def location(self):
        return f"sqlite://localhost{self._path}"

    def head(self, key):
        found = self.get(key, 0, 0)
        return found and found[0]

    def get(self, key, start, end):
        with self._database() as database:
            row = database.execute(
                "SELECT length(data), version, attributes, substr(data, ?, ?) "
                "FROM objects WHERE key = ?",
                (start + 1, end - start, key),
            ).fetchone()
        if row is None:
            return None
        size, version, attributes, data = row
        stat = Stat(size=size, version=version, attributes=Attributes(**json.loads(attributes)))
        return stat, data or b""

    def page(self, prefix, most, token):
        with self._database() as database:
            rows = database.execute(
                "SELECT key, length(data), version FROM objects "
                "WHERE key >= ? AND key < ? ORDER BY key LIMIT ?",
                (token or prefix, prefix + chr(0x10FFFF), most + 1),
            ).fetchall()
        keys = {key: Stat(size=size, version=version) for key, size, version in rows[:most]}
        return keys, rows[most][0] if len(rows) > most else None

    def put(self, key, data, attributes, expect):
        version = secrets.token_hex(8)
        text = json.dumps({"headers": attributes.headers, "metadata": attributes.metadata})
        with self._database() as database:
            if expect not in (None, self._lock(database, key)):
                raise RequestError(UNMET, "the object has changed")
            database.execute("REPLACE INTO objects VALUES (?, ?, ?, ?)", (key, version, text, data))
        return version

    def delete(self, key, expect):
        with self._database() as database:
            version = self._lock(database, key)
            if version != VACANT and expect not in (None, version):
                raise RequestError(UNMET, "the object has changed")
            database.execute("DELETE FROM objects WHERE key = ?", (key,))

    def _lock(self, database, key):
        """Lock other writers out, and return the key's version."""
        database.execute("BEGIN IMMEDIATE")
        row = database.execute("SELECT version FROM objects WHERE key = ?", (key,)).fetchone()
        return VACANT if row is None else row[0]

    @contextlib.contextmanager
    def _database(self):
        """A connection for each call, since calls come from many threads."""
        with contextlib.closing(sqlite3.connect(self._path, timeout=30)) as database, database:
            yield database
