import pytest

from tests.support.git import applied, as_git_sees
from tests.support.processes import cli, cli_json
from tests.support.trees import fill

pytestmark = pytest.mark.slow
OLD = {"s/a": b"a\n", "s/b": b"b\n", "s/stale": b"stale\n"}
NEW = {"a": b"A\n", "b": b"B\n", "c": b"\0"}


@pytest.mark.variants(slow=1)
def test_a_review_from_the_draft_to_the_rewind(place, tmp_path):
    def run(*words, then=(), code=0):
        answer = cli_json(*words, place.target, *then, *place.flags)
        assert answer["exit_code"] == code, answer
        return answer

    place.fill(OLD)
    source, copy = fill(tmp_path / "source/s", NEW), fill(tmp_path / "copy", OLD)
    run("apply", source, then=["--into=s", "--prune", "--draft=my review"])
    assert place.files() == OLD
    assert "my review" in cli("status", place.target, *place.flags).stdout
    assert [draft["name"] for draft in run("draft", "list")["drafts"]] == ["my review"]
    diff = cli("draft", "diff", place.target, "my review", *place.flags).stdout
    assert applied(diff, copy) == as_git_sees(source.parent)

    run("draft", "discard", then=["my review", "s/stale"])
    first = run("draft", "commit", then=["my review", "s/a"])["commit"]["id"]
    assert "-a\n+A\n" in cli("diff", place.target, "--id", first, *place.flags).stdout
    place.fill({"s/b": b"theirs"})
    assert run("draft", "commit", then=["my review"], code=3)["error"]["paths"] == ["s/b"]
    run("draft", "commit", then=["my review", "--force"])
    assert place.files() == OLD | {f"s/{name}": data for name, data in NEW.items()}
    run("draft", "drop", then=["my review"], code=2)

    place.fill({"s/a": b"edited"})
    run("rewind", then=["--id", first], code=3)
    run("rewind", then=["--id", first, "--force"])
    assert place.files() == OLD | {"s/b": b"theirs"}


def test_a_name_cannot_drive_the_terminal_and_a_typo_makes_nothing(disk, tmp_path):
    source = fill(tmp_path / "source", NEW)
    shown = cli("apply", source, disk.root, "--draft", "e\x1b[2J").stdout
    shown += cli("draft", "list", disk.root).stdout + cli("status", disk.root).stdout
    assert (shown.count(r"e\x1b[2J") >= 3, "\x1b" in shown) == (True, False)
    assert cli("draft", "commit", disk.root, "typo").returncode == 2
    assert cli("draft", "drop", tmp_path / "typo", "d").returncode == 2
    assert cli("draft", "drop", disk.root, "e\x1b[2J").returncode == 0
    assert cli_json("status", disk.root)["drafts"] == []
    assert not (tmp_path / "typo").exists()


def test_an_apply_to_a_ref_offers_no_undo(disk, tmp_path):
    source = fill(tmp_path / "source", NEW)
    cli_json("apply", source, disk.root, "--draft=d")
    [draft] = cli_json("draft", "list", disk.root)["drafts"]
    answer = cli_json("apply", source, draft["ref"], "--into=again")
    assert (answer["draft"], answer["undo"], disk.files()) == ("d", None, {})
