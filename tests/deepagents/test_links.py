"""An agent follows the links that stay inside its root, as with the stock backend."""

import pytest
from deepagents.backends import FilesystemBackend

import saga_overlay as so
from saga_overlay import sync
from saga_overlay.deepagents import SagaBackend
from tests.support.trees import plant, planted

TREE = {"AGENTS.md": b"old\n", "CLAUDE.md": "AGENTS.md", "shared/s/SKILL.md": b"skill\n"}
TREE |= {"skills/s": "../shared/s", "node_modules/.bin/x": "../x", "node_modules/x": b""}


@pytest.mark.parametrize("opened", [False, True])
def test_reading_and_editing_through_links(disk, opened):
    stock = FilesystemBackend(plant(disk.root, TREE), virtual_mode=True)
    with (
        sync.open_store(disk.root) as store,
        SagaBackend(store if opened else disk.root) as backend,
    ):
        paths = ["/CLAUDE.md", "/skills/s/SKILL.md"]
        assert backend.download_files(paths) == stock.download_files(paths)
        assert [(e["path"], e["is_dir"]) for e in backend.ls("/skills").entries] == [
            ("/skills/s/", True)
        ]
        assert [e["path"] for e in backend.ls("/skills/s").entries] == [paths[1]]
        assert [e["path"] for e in backend.glob("/*.md").matches] == ["/AGENTS.md", "/CLAUDE.md"]
        assert [m["path"] for m in backend.grep("skill", "/skills/s").matches] == [paths[1]]
        with backend.transaction():
            assert backend.edit("/CLAUDE.md", "old", "new").error is None
            assert backend.read("/AGENTS.md").file_data["content"].startswith("new")
            assert backend.write("/skills/s/more.md", "more").error is None
            for path in ("/CLAUDE.md", "/node_modules", "/skills/s"):
                assert backend.delete(path).error is None
            assert "not found" in backend.read("/skills/s/SKILL.md").error
            assert backend.write("/skills/s/own.md", "own").error is None
    shared = {"shared/s/SKILL.md": b"skill\n", "shared/s/more.md": b"more"}
    assert planted(disk.root) == {"AGENTS.md": b"new\n", "skills/s/own.md": b"own"} | shared


def test_a_link_that_leads_out_can_only_be_deleted(disk, tmp_path):
    outside = plant(tmp_path / "outside", {"x": b"secret"})
    plant(disk.root, {"out": str(outside), "state": ".saga"})
    with SagaBackend(disk.root) as backend:
        for link in ("/out", "/state"):
            results = [backend.read(f"{link}/x"), backend.write(f"{link}/x", ""), backend.ls(link)]
            results += [backend.edit(f"{link}/x", "s", ""), backend.delete(f"{link}/x")]
            assert all("is not followed" in result.error for result in results)
            assert backend.download_files([f"{link}/x"])[0].error == "invalid_path"
            assert backend.upload_files([(f"{link}/x", b"")])[0].error == "invalid_path"
        assert not (backend.ls("/").entries or backend.glob("**/*").matches)
        assert not backend.grep("secret").matches
        assert backend.delete("/out").error is None
    assert (planted(outside), planted(disk.root)) == ({"x": b"secret"}, {"state": ".saga"})


def test_a_turn_that_read_through_a_link_notices_its_change(disk):
    plant(disk.root, TREE)
    with SagaBackend(disk.root) as backend, pytest.raises(so.ConflictError), backend.transaction():
        backend.read("/CLAUDE.md")
        backend.write("/summary", "old")
        (disk.root / "CLAUDE.md").unlink()
        (disk.root / "CLAUDE.md").symlink_to("shared/s/SKILL.md")
    assert not (disk.root / "summary").exists()
