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


def test_a_draft_keys_and_a_rewind(tmp_path):
    sample = json.loads((FOLDER / "drafts.json").read_text())
    ids, files = sample["ids"], {path: text.encode() for path, text in sample["files"].items()}
    with sync.open_store(plant(tmp_path, files)) as store:
        undone = [(commit.id, commit.undone_by) for commit in store.history()]
        assert undone[1:] == [(ids["second"], ids["rewind"]), (ids["first"], ids["rewind"])]
        [draft] = store.drafts()
        assert store.run(print, key="store key") == {"rows": 2}
        assert (draft.name, draft.run(print, key="draft key")) == ("review", 7)
        draft.commit()
    assert planted(tmp_path) == {
        "a": b"drafted",
        "blob": b"content that is in a blob",
        "d/moved": b"moves",
        "empty": None,
        "link": "a",
        "log": b"one\ntwo\n",
    }
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o755


def test_a_group_that_was_killed_after_its_verdict(tmp_path):
    sample = json.loads((FOLDER / "group.json").read_text())
    files = {path: text.encode() for path, text in sample["files"].items()}
    with sync.open_store(plant(tmp_path, files)) as store:
        assert list(store.recover(sample["members"][0]).committed[1:]) == sample["members"]
    assert planted(tmp_path) == {"log": b"-012"}
