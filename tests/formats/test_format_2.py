"""``2/trees.json`` has links and moves, in a history entry and in a crashed transaction."""

import json
from pathlib import Path

from saga_overlay import sync
from saga_overlay._protocol import records
from saga_overlay_backends.fsspec._memo import Memo
from tests.support.trees import plant, planted

FOLDER = Path(__file__).with_name("2")
SAMPLE = json.loads((FOLDER / "trees.json").read_text())
OLD = {"file": b"file", "link": "file", "moves": b"moves"}


def test_history_and_journal(tmp_path):
    files = {path: text.encode() for path, text in SAMPLE["files"].items()}
    with sync.open_store(plant(tmp_path, files | SAMPLE["links"])) as store:
        assert store.recover().rolled_back == (SAMPLE["ids"]["crashed"],)
        store.undo(SAMPLE["ids"]["history"])
    assert planted(tmp_path / "history") == planted(tmp_path / "crashed") == OLD


def test_the_plan(tmp_path):
    source = plant(tmp_path / "source", OLD | {"empty": None})
    sync.apply_overlay(source, [tmp_path / "a", tmp_path / "b"], plan=FOLDER / "plan.json")
    assert planted(tmp_path / "a/one") == planted(source)
    assert planted(tmp_path / "b/two") == OLD | {"link": b"file"}


def test_a_move_in_a_bucket():
    [batch] = records.decode_records([json.dumps(SAMPLE["bucket_batch"]).encode()])
    arrives, leaves = batch.operations
    assert (arrives.after.moved, leaves.before.moved) == (leaves.path, arrives.path)
    assert Memo.of(arrives).source == Memo.of(leaves).base is not None
