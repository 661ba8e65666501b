"""The optional fields that format 1 has gained. The ``1/hints-*`` files are never made anew.

``hints-disk.json`` holds three stores that were at ``/tmp/hints``. The lead has one history entry,
and a transaction has died in a step after it changed all three.
"""

import json
from pathlib import Path

import msgspec
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._recovery import journals
from saga_overlay._recovery.addresses import addresses_in
from saga_overlay_backends.fsspec._memo import Memo
from tests.support.trees import Disk, fill

FOLDER = Path(__file__).with_name("1")


@pytest.fixture
def roots(tmp_path):
    files = json.loads((FOLDER / "hints-disk.json").read_text())["files"]
    fill(tmp_path, {path: text.encode() for path, text in files.items()})
    return [tmp_path / name for name in "xyz"]


def test_journals_with_addresses_and_other_stores(roots):
    book = so.Step("book", print, compensate=lambda _: None)
    with (
        sync.open_store(roots[0], steps=[book]) as x,
        sync.open_store(roots[1]) as y,
        sync.open_store(roots[2]) as z,
    ):
        [pending] = x.pending()
        lead, follower = (journals.read(s._inner._backend, pending.id)[1] for s in (x, y))
        assert addresses_in(lead) == ["booking:book"]
        assert follower.follows.others == ("/tmp/hints/y", "/tmp/hints/z")
        assert x.recover(stores=[y, z]).rolled_back == (pending.id,)
    assert [Disk(root).files()["crashed"] for root in roots] == [b"old"] * 3


def test_a_history_entry_with_a_checksum(roots):
    [entry] = roots[0].glob(".saga/history/*.json")
    id, intact = entry.name[:24], entry.read_bytes()
    with sync.open_store(roots[0]) as store:
        entry.write_bytes(intact.replace(b'"history"', b'"hystory"'))
        with pytest.raises(so.StorageError, match="checksum"):
            store.undo(id)
        entry.write_bytes(intact)
        store.undo(id)
        assert store.read("history") == b"old"


def test_a_memo_with_the_version_of_its_backup():
    base = msgspec.json.decode((FOLDER / "hints-memo.json").read_bytes(), type=Memo).base
    assert base.copy == ("s3://saga/e7d239165dea", "939ee55a36872cb4222e09cced62a7b5")
