import pytest

from tests.patches.support import diff
from tests.support.processes import cli, cli_json, paste

pytestmark = pytest.mark.slow
PATCH = diff("@@ -1 +1 @@\n-a\n+b\n")


def test_a_patch_from_a_file_is_committed_and_can_be_undone(disk, tmp_path):
    disk.fill({"f": b"a\r\n"})
    (file := tmp_path / "fix.patch").write_text(PATCH)
    done = cli("patch", disk.root, file)
    assert ("1 modified" in done.stdout, disk.files()) == (True, {"f": b"b\r\n"})
    again = cli_json("patch", disk.root, file)
    assert (again["exit_code"], again["error"]["paths"]) == (3, ["f"])
    assert paste(done.stdout).returncode == 0
    assert disk.files() == {"f": b"a\r\n"}


def test_standard_input_goes_into_a_draft(place):
    place.fill({"f": b"a\n"})
    answer = cli_json("patch", place.target, "--draft=fix", *place.flags, input=PATCH)
    assert (answer["draft"], answer["undo"], place.files()) == ("fix", None, {"f": b"a\n"})
    with place.open() as store:
        store.draft("fix", create=False).commit()
    assert place.files() == {"f": b"b\n"}


def test_a_refusal_makes_nothing_and_cannot_drive_the_terminal(disk, tmp_path):
    disk.fill({"f": b"\x1b[2J\n"})
    assert cli("patch", tmp_path / "typo", input=PATCH).returncode == 2
    assert cli("patch", disk.root, tmp_path / "typo").returncode == 2
    assert cli("patch", disk.root, "--draft=d", input="no patch").returncode == 2
    assert cli("patch", disk.root, "--draft=d", input=PATCH).returncode == 3
    assert r"1: '\x1b[2J'" in cli("patch", disk.root, input=PATCH).stderr
    assert not (tmp_path / "typo").exists()
    assert cli_json("draft", "list", disk.root)["drafts"] == []
