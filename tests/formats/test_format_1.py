"""Every release must open what format 1 wrote. The files in ``1/`` are never changed or made anew.

``disk.json`` and ``remote.json`` each hold two stores, by path. In the lead, each transaction has
changed the folder of its own name in the same way, and has stopped in another state.
"""

import json
from pathlib import Path

import fsspec
import pytest

import saga_overlay as so
from saga_overlay import sync
from saga_overlay._recovery import artifacts
from tests.support.processes import cli_json
from tests.support.reports import report_of
from tests.support.trees import Disk, fill

FOLDER = Path(__file__).with_name("1")
OLD = {"replace": b"replace", "log": b"log", "delete": b"delete"}
NEW = {"replace": b"new", "log": b"log more", "new/file": b"made"}


def load(name):
    stored = json.loads((FOLDER / f"{name}.json").read_text())
    return stored["ids"], {path: text.encode() for path, text in stored["files"].items()}


@pytest.fixture(params=["disk", "remote"])
def stores(request, tmp_path):
    ids, files = load(request.param)
    if request.param == "disk":
        yield ids, fill(tmp_path, files)
        return
    fs = fsspec.filesystem("memory")
    fs.pipe({f"/format-1/{path}": data for path, data in files.items()})
    yield ids, "memory://format-1"
    fs.rm("/format-1", recursive=True)


def test_journals_history_and_endings(stores):
    (ids, base), undone = stores, []
    book = so.Step("book", print, compensate=lambda c: undone.append((c.args, c.result)))

    def folder(name):
        return {path.removeprefix(f"{name}/"): lead.read(path) for path in lead.list(name)}

    with sync.open_store(f"{base}/lead", steps=[book]) as lead:
        with sync.open_store(f"{base}/other") as other:
            report = report_of(lead, stores=[other])
            assert (other.read("joined"), other.pending()) == (b"new", [])
        assert report.committed == (ids["joined"],)
        assert set(report.rolled_back) == {ids["crashed"], ids["detached"]}
        assert undone == [({"seat": 7}, "booked")]
        [pending] = report.unresolved
        assert (pending.id, pending.recovery.failure.type) == (ids["contested"], "ConflictError")
        assert len(lead.recover(pending.id, resolve="restore").kept) == 1

        [commit] = lead.history()
        assert (commit.id, commit.label, folder("history")) == (ids["history"], "history", NEW)
        lead.undo(commit.id)
        with pytest.raises(so.TransactionClosedError) as caught, lead.resume(ids["ended"]):
            pass
        assert caught.value.outcome == "committed"
        assert folder("joined") == NEW
        for name in ("history", "crashed", "contested", "detached"):
            assert folder(name) == OLD, name


def test_the_artifact(tmp_path):
    ids, files = load("disk")
    recovery = artifacts.parse((FOLDER / "artifact.json").read_bytes(), "here")
    assert (recovery.transaction_id, recovery.backups[0].target) == (
        ids["contested"],
        "contested/replace",
    )
    artifact = fill(tmp_path, files) / f"lead/.saga/recovery/{recovery.transaction_id}.json"
    assert cli_json("recover", artifact, "--keep-current")["rolled_back"] == [ids["contested"]]


def test_the_plan(tmp_path):
    one, two = Disk(tmp_path / "one"), Disk(tmp_path / "two")
    one.fill({"a": b"old", "stale": b"s"})
    source = {"a": b"new", "b": b"added"}
    sync.apply_overlay(source, [one.root, two.root], plan=FOLDER / "plan.json")
    assert one.files() == two.files() == source
