"""The tools, through the official client."""

import asyncio
import json
import re

import pytest

import saga_overlay as so
from saga_overlay._mcp import output
from tests.mcp.support import replacing, serving
from tests.support.processes import crash
from tests.support.trees import Disk, exactly, plant

pytestmark = pytest.mark.asyncio

STALE = "'a' changed since you last saw it"
DELETE = "*** Begin Patch\n*** Delete File: a\n*** End Patch\n"
CHANGING = {"write_file", "edit_file", "apply_patch", "create_directory", "move_file"}
CHANGING |= {"delete_file", "undo", "run_command"}


def patch(*files):
    return "".join(f"--- a/{n}\n+++ b/{n}\n@@ -1 +1 @@\n-{old}\n+{new}\n" for n, old, new in files)


async def test_work_and_its_undoing(place):
    place.fill(before := {"a": b"one\n", "d/b": b"two\n"})
    async with serving(place.target, **place.options) as call:
        [_, root] = (await call("list_allowed_directories")).split("\n")
        assert await call("read_text_file", path=f"{root}/a") == "one\n"
        await call("write_file", path="new/c", content="three\n")
        assert "+1\n" in await call("apply_patch", patch=patch(("a", "one", 1), ("d/b", "two", 2)))
        assert "+2\n" in await call("diff")
        await call("move_file", source="d", destination="e")
        assert "recursive" in await call.refused("delete_file", path="new")
        await call("delete_file", path="new", recursive=True)
        assert place.files() == {"a": b"1\n", "e/b": b"2\n"}
        assert await call("grep", text="2") == f"{root}/e/b:1:2"
        assert await call("search_files", path=".", pattern="**/b") == f"{root}/e/b"
        history = (await call("history")).split("\n")
        assert len(history) == 4 and "'write_file new/c'" in history[-1]
        assert len((await call("history", path="a")).split("\n")) == 1
        assert "+three" in await call("diff", id=history[-1].split()[0])
        for _ in history:
            await call("undo")
        assert "no change" in await call.refused("undo")
        assert place.files() == before
        await call("write_file", path="a", content="it knows what its undo left")


@pytest.mark.parametrize("draft", [None, "review"])
@pytest.mark.parametrize(
    ("tool", "arguments"),
    [("write_file", {"path": "a", "content": "mine"}), ("delete_file", {"path": "a"})],
)
async def test_a_change_that_was_not_seen_is_not_lost(disk, tool, arguments, draft):
    disk.fill({"a": b"1\n2\n"})
    async with serving(disk.root, draft=draft) as call:
        await call("read_text_file", path="a", head=1)
        disk.fill({"a": b"1\n3\n"})
        assert STALE in await call.refused(tool, **arguments)
        assert STALE in await call.refused("apply_patch", patch=DELETE)
        anew = DELETE.replace("*** End", "*** Add File: a\n+mine\n*** End")
        assert STALE in await call.refused("apply_patch", patch=anew)
        # An edit keeps the other lines, and does not show them.
        await call("edit_file", path="a", edits=replacing(("1", "0")))
        assert STALE in await call.refused(tool, **arguments)
        assert await call("read_text_file", path="a") == "0\n3\n"
        await call("edit_file", path="a", edits=replacing(("0", "1")))
        await call("apply_patch", patch=patch(("a", 1, 2)))
        await call(tool, **arguments)
        await call("write_file", path="a", content="its own changes are no surprise")


async def test_a_look_at_other_lines_does_not_show_a_change(disk):
    disk.fill({"a": b"1\n2\n3\n"})
    async with serving(disk.root) as call:
        await call("read_text_file", path="a")
        disk.fill({"a": b"1\ntheirs\n3\n"})
        for part in [{"offset": 2}, {"head": 1}, {"tail": 1}]:
            await call("read_text_file", path="a", **part)
            assert STALE in await call.refused("write_file", path="a", content="")
        await call("read_text_file", path="a", head=3)
        await call("write_file", path="a", content="")


@pytest.mark.parametrize("body", ["Add File: a\n+1", "Update File: b\n*** Move to: a"])
async def test_what_a_patch_has_made_is_guarded(disk, body):
    disk.fill({"b": b"1\n"})
    async with serving(disk.root) as call:
        # Models name files as the other tools show them.
        body = body.replace(": ", f": {disk.root}/")
        await call("apply_patch", patch=f"*** Begin Patch\n*** {body}\n*** End Patch")
        assert disk.files()["a"] == b"1\n"
        disk.fill({"a": b"theirs"})
        assert STALE in await call.refused("write_file", path="a", content="")


@pytest.mark.parametrize("draft", [None, "review"])
async def test_an_edit_shows_nothing_that_another_writer_may_take_back(disk, draft):
    disk.fill({"a": b"1\nold\n"})
    async with serving(disk.root, draft=draft) as call, so.transaction(disk.root) as rival:
        await call("list_directory", path=".")
        await rival.write("a", "1\nsecret\n")
        await rival.publish()
        told = [
            await call("edit_file", path="a", edits=replacing(("1", "2")), dryRun=True),
            await call("apply_patch", patch=patch(("a", 1, 2)), dryRun=True),
            await call.refused("edit_file", path="a", edits=replacing(("1\nx", ""))),
            await call.refused("apply_patch", patch=patch(("a", "1\n-x", 2))),
        ]
        assert all("old" in text and "secret" not in text for text in told), told
        edit = asyncio.ensure_future(call("edit_file", path="a", edits=replacing(("old", "new"))))
        await asyncio.sleep(0.2)
        await rival.rollback()
        await edit
        assert await call("read_text_file", path="a") == "1\nnew\n"


async def test_what_was_seen_follows_links_and_moves(disk):
    plant(disk.root, {"d/old": b"1", "link": "d/old"})
    async with serving(disk.root) as call:
        await call("read_multiple_files", paths=["link", "missing"])
        disk.fill({"d/old": b"2", "missing": b"2"})
        await call("move_file", source="d/old", destination="a")
        assert STALE in await call.refused("write_file", path="a", content="")
        assert "changed since" in await call.refused("write_file", path="missing", content="")
        await call("write_file", path="d/old", content="")
    assert (disk.root / "a").read_bytes() == (disk.root / "missing").read_bytes() == b"2"


async def test_an_undo_does_not_lose_a_later_edit(disk):
    async with serving(disk.root) as call:
        await call("write_file", path="a", content="mine")
        disk.fill({"a": b"theirs"})
        assert "'a'" in await call.refused("undo")
    assert disk.files() == {"a": b"theirs"}


async def test_edits_do_none_of_the_reference_server_s_damage(disk):
    disk.fill({"a": b"caf\xe9\r\n  x\r\n  x\r\ny\r\n", "b": b"b\n"})
    before = exactly(disk.root)
    async with serving(disk.root) as call:
        for edits, why in [
            ([("x", "z")], "2 times"),
            ([("", "z")], "empty"),
            ([("x\nx", "z")], "not there"),
            ([("y", "z"), ("none", "z")], "not there"),
        ]:
            assert why in await call.refused("edit_file", path="a", edits=replacing(*edits))
        await call.refused("apply_patch", patch=patch(("b", "b", "c"), ("a", "none", "z")))
        assert "+z" in await call("edit_file", path="b", edits=replacing(("b", "z")), dryRun=True)
        assert "+z" in await call("apply_patch", patch=patch(("b", "b", "z")), dryRun=True)
        assert exactly(disk.root) == before and await call("history") == "No changes"
        await call("edit_file", path="a", edits=replacing(("x\ny", "y\nz")))
        text = await call("read_text_file", path="a")
        assert text.startswith("caf\ufffd\r\n  x\r\n") and "not UTF-8" in text
        assert await call("read_text_file", path="b", tail=1) == "b"
    assert disk.files()["a"] == b"caf\xe9\r\n  x\r\n  y\r\nz\r\n"


async def test_edits_made_at_once_all_land(disk):
    disk.fill({"a": "".join(f"<{n}>" for n in range(12)).encode()})
    async with serving(disk.root) as call:
        await call("read_text_file", path="a")
        edits = [replacing((f"<{n}>", f"[{n}]")) for n in range(12)]
        await asyncio.gather(*(call("edit_file", path="a", edits=each) for each in edits))
        assert disk.files() == {"a": "".join(f"[{n}]" for n in range(12)).encode()}
        await call("write_file", path="a", content="")


async def test_no_tool_leaves_the_root(disk, tmp_path):
    outside = plant(tmp_path / "root-beside", {"x": b"secret\n"})
    plant(disk.root, {"a": b"", "out": str(outside), "state": ".saga"})
    before = exactly(outside), exactly(disk.root)
    paths = [str(outside), "../root-beside", "out", f"{disk.root}/../root-beside", ".saga", "state"]
    async with serving(disk.root, allow_run=True) as call:
        for folder in [*paths, "a\0", f"file://{outside}"]:
            path = f"{folder}/x"
            for tool, arguments in [
                *((name, {"path": path}) for name in ["read_text_file", "read_media_file"]),
                *((name, {"path": path}) for name in ["get_file_info", "delete_file"]),
                *((name, {"path": folder}) for name in ["list_directory", "directory_tree"]),
                ("create_directory", {"path": f"{folder}/new"}),
                ("search_files", {"path": folder, "pattern": "*"}),
                ("grep", {"path": folder, "text": "s"}),
                ("write_file", {"path": path, "content": ""}),
                ("edit_file", {"path": path, "edits": replacing(("s", ""))}),
                ("move_file", {"source": path, "destination": "b"}),
                ("move_file", {"source": "a", "destination": f"{folder}/y"}),
                ("apply_patch", {"patch": patch((path, "secret", ""))}),
                ("run_command", {"command": "true", "cwd": folder}),
            ]:
                why = await call.refused(tool, **arguments)
                assert "Error executing" not in why, (tool, arguments)
        for pattern in ["out/*", "../*/x", "**/x", ".saga/*"]:
            assert await call("search_files", path=".", pattern=pattern) == "No matches found"
            assert await call("grep", text="s", include=pattern) == "No matches found"
        assert "cannot be deleted" in await call.refused("delete_file", path=".", recursive=True)
    assert (exactly(outside), exactly(disk.root)) == before


async def test_paths_as_people_give_them(tmp_path, monkeypatch):
    first, second = Disk(tmp_path / "first"), Disk(tmp_path / "second")
    (alias := tmp_path / "alias").symlink_to(first.root)
    monkeypatch.setenv("HOME", str(tmp_path))
    async with serving(alias, second.root) as call:
        for path in [f"{alias}/a", f"{first.root}/b", "~/second/c", "d/../e..f", "./~"]:
            await call("write_file", path=path, content="1\n")
        await call("edit_file", path="./~", edits=replacing(("1", "2")))
        await call("apply_patch", patch=patch(("c", 1, 2)), root=str(second.root))
        assert "to another" in await call.refused("move_file", source="a", destination="~/second/a")
    assert sorted(first.files()) == ["a", "b", "e..f", "~"] and second.files() == {"c": b"2\n"}


async def test_a_draft_is_for_a_person_to_commit(disk):
    disk.fill({"a": b"1\n"})
    async with serving(disk.root, draft="review") as call, so.open_store(disk.root) as store:
        assert "undo" not in await call.tools()
        for old, new in ["12", "23"]:
            await call("edit_file", path="a", edits=replacing((old, new)))
            assert f"-{old}\n+{new}\n" in await call("diff")
            assert await call("read_text_file", path="a") == f"{new}\n"
            assert disk.files() == {"a": f"{old}\n".encode()}
            await (await store.draft("review")).commit()
    assert disk.files() == {"a": b"3\n"}


@pytest.mark.parametrize("read_only", [False, True])
async def test_only_what_is_committed_is_shown(disk, read_only):
    disk.fill({"a": b"old"})
    await asyncio.to_thread(crash, disk.root, lambda tx: (tx.write("a", "new"), tx.write("b", "")))
    async with serving(disk.root, read_only=read_only) as call:
        assert await call("grep", text="old") == f"{disk.root}/a:1:old"
        assert await call("read_text_file", path="a") == "old"
        assert await call("list_directory", path=".") == "[FILE] a"


async def test_what_is_offered_and_how_it_is_marked(disk):
    async with serving(disk.root, allow_run=True) as call:
        hints = {name: tool.annotations for name, tool in (await call.tools()).items()}
    assert {name for name, hint in hints.items() if not hint.read_only_hint} == CHANGING
    assert {name for name in CHANGING if not hints[name].destructive_hint} == {"create_directory"}
    assert {name for name, hint in hints.items() if hint.open_world_hint} == {"run_command"}
    for options, hidden in [({}, {"run_command"}), ({"read_only": True}, CHANGING)]:
        async with serving(disk.root, **options) as call:
            assert hints.keys() - await call.tools() == hidden
            assert "Unknown tool" in await call.refused("run_command", command="touch x")
    assert disk.files() == {}


async def test_a_command_s_changes_are_kept_only_if_it_succeeds(disk, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "secret")
    disk.fill({"d/a": b"1\n"})
    async with serving(disk.root, allow_run=True) as call:
        why = await call.refused("run_command", command="rm d/a; echo oh >&2; exit 3")
        assert why.startswith("oh\n") and "exited with 3" in why
        why = await call.refused("run_command", command="rm d/a; sleep 60", timeout=0.3)
        assert "timed out" in why and disk.files() == {"d/a": b"1\n"}
        await call("read_text_file", path="d/a")
        text = await call("run_command", command="cat; echo 2 $SOME_KEY | tee a", cwd="d")
        assert text == "2\n\n\n[It changed 'd/a']" and disk.files() == {"d/a": b"2\n"}
        await call("undo")
        await call("write_file", path="d/a", content="")


async def test_output_is_bounded_and_says_what_is_missing(disk, monkeypatch):
    monkeypatch.setattr(output, "CHARS", 1000)
    text = "".join(f"line {n}" + ["\n", "\r\n", "\r"][n % 3] for n in range(500))
    disk.fill({f"d{n % 3}/e/file-{n:03}": b"line\n" for n in range(300)})
    disk.fill({"long": text.encode(), "wide": b"x" * 900_000, "huge.png": bytes(11 << 20)})
    async with serving(disk.root) as call:
        read, offset = "", 0
        while offset is not None:
            page = await call("read_text_file", path="long", offset=offset)
            page, *more = re.split(r"\n\n\[Lines .* offset=(\d+)\]", page)
            read, offset = read + page, int(more[0]) if more else None
        assert read == text
        for tool, arguments in [
            ("read_text_file", {"path": "wide"}),
            ("read_multiple_files", {"paths": ["long"] * 50}),
            ("list_directory", {"path": "d0/e"}),
            ("list_directory_with_sizes", {"path": "d0/e"}),
            ("search_files", {"path": ".", "pattern": "**"}),
            ("grep", {"text": "line"}),
            ("edit_file", {"path": "wide", "edits": replacing(("x" * 900_000, "y"))}),
            ("directory_tree", {"path": "."}),
        ]:
            answer = await call(tool, **arguments)
            assert len(answer) < 1400 and "\n\n[" in answer, tool
        assert json.loads(answer.partition("\n\n[")[0])[0]["name"] == "d0"
        assert "larger than 10.00 MB" in await call.refused("read_media_file", path="huge.png")
        assert "is binary" in await call.refused("read_text_file", path="huge.png")


async def test_what_git_ignores_does_not_flood_a_search(disk):
    disk.fill({".gitignore": b"deps\n", "deps/x.js": b"hit\n", "y.js": b"a\nhit\nb\nhit\nc\nd"})
    async with serving(disk.root) as call:
        tree = json.loads(await call("directory_tree", path="."))
        assert tree[1] == {"name": "deps", "type": "directory"}
        assert await call("search_files", path=".", pattern="**/*.js") == f"{disk.root}/y.js"
        assert await call("search_files", path="deps", pattern="*") == f"{disk.root}/deps/x.js"
        found = (await call("grep", text="hit", context=1)).replace(f"{disk.root}/y.js", "")
        assert found.split() == ["-1-a", ":2:hit", "-3-b", ":4:hit", "-5-c"]
        assert "more matches" in await call("grep", text="hit", limit=1)
        assert "one line at a time" in await call.refused("grep", text="a\nhit")
