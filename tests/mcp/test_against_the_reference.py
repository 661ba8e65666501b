"""The shared tools answer as the reference server's do, but for what docs/mcp.md lists."""

import re

import pytest

from tests.mcp.support import reference, replacing, serving, started
from tests.support.trees import exactly, fill

pytestmark = [pytest.mark.asyncio, pytest.mark.slow]

FILES = {
    "a.txt": b"one\ntwo\nthree\n",
    "B.md": b"\xef\xbb\xbfcr\r\nlf\r\n" + b"." * 3000,
    ".hidden": b"",
    "d/é f.txt": b"1\n2\n3",
    "d/e/deep.py": b"x = '```'\ny = 2\n",
    "d/p.png": b"\x89PNG\0\xff",
    "s.wav": b"RIFF\0",
}
PATHS = [*FILES, "d", "d/e/", ".", "ROOT/a.txt", "d/../a.txt", "missing", "a.txt/x", "../outside"]
TEXTS = [path for path in PATHS if not path.endswith((".png", ".wav"))]
GLOBS = ["*", "*.txt", "**/*.txt", "d/*", "**", "**/*.{py,md}", "**/e", "?.*", "[a-c]*", "none"]
EXCLUDES = [[], ["e"], ["*.txt"], ["**/*.txt", "d/e"], ["d"]]
CALLS = [
    ("list_allowed_directories", {}),
    *((tool, {"path": p}) for tool in ["read_text_file", "read_file"] for p in TEXTS),
    *(("read_text_file", {"path": p, "head": n}) for p in TEXTS[:4] for n in (0, 1, 2, 9)),
    *(("read_text_file", {"path": "d/é f.txt", "tail": n}) for n in (1, 2, 9)),
    ("read_text_file", {"path": "a.txt", "head": 1, "tail": 1}),
    ("read_text_file", {}),
    ("read_multiple_files", {"paths": ["a.txt", "missing", "d", "ROOT/B.md"]}),
    ("read_multiple_files", {"paths": []}),
    *(("read_media_file", {"path": p}) for p in ["d/p.png", "s.wav", ".hidden", "missing"]),
    *((tool, {"path": p}) for tool in ["list_directory", "get_file_info"] for p in PATHS),
    *(("list_directory_with_sizes", {"path": p}) for p in PATHS),
    ("list_directory_with_sizes", {"path": "d/e", "sortBy": "size"}),
    *(("directory_tree", {"path": p}) for p in PATHS),
    *(("directory_tree", {"path": "ROOT", "excludePatterns": e}) for e in EXCLUDES),
    *(("search_files", {"path": p, "pattern": g}) for p in [".", "d"] for g in GLOBS),
    *(("search_files", {"path": ".", "pattern": "**", "excludePatterns": e}) for e in EXCLUDES),
    *(("create_directory", {"path": p}) for p in ["n/m", "d", ".", "a.txt", "../outside"]),
    *(("write_file", {"path": p, "content": "é\r\n"}) for p in ["n/w", "B.md", "d", "../outside"]),
    ("edit_file", {"path": "a.txt", "edits": replacing(("two", "2")), "dryRun": True}),
    ("edit_file", {"path": "a.txt", "edits": replacing(("two", "2\n$&"), ("2\n", "\n"))}),
    ("edit_file", {"path": "a.txt", "edits": replacing(("one", "1"), ("none", ""))}),
    ("edit_file", {"path": "d/e/deep.py", "edits": replacing(("2", "3"))}),
    ("edit_file", {"path": "missing", "edits": replacing(("a", "b"))}),
    *(
        ("move_file", {"source": source, "destination": destination})
        for source, destination in [
            *(("a.txt", "B.md"), ("a.txt", "d"), ("missing", "x"), ("d", "d/e/in")),
            *(("a.txt", "../outside"), ("a.txt", "n/a.txt"), ("d", "n/m/d")),
        ]
    ),
    ("directory_tree", {"path": "."}),
]


async def outcome(agent, root, tool, arguments):
    def placed(value):
        if isinstance(value, list):
            return list(map(placed, value))
        return value.replace("ROOT", str(root)) if isinstance(value, str) else value

    result = await agent.client.call_tool(tool, {key: placed(v) for key, v in arguments.items()})
    if result.is_error:
        return "refused"
    [block] = [block.model_dump(by_alias=True, exclude_none=True) for block in result.content]
    if block["type"] != "text":
        assert result.structured_content == {"content": [block]}
        return str(block).replace(str(root), "ROOT")
    assert result.structured_content == {"content": block["text"]}
    text = re.sub("Error - .*", "Error", block["text"].replace(str(root), "ROOT"))
    if tool == "edit_file":  # The headers of the diffs differ.
        text = re.sub(r"(?s)(?<=diff\n).*?(?=^@@|\n@@)", "", text, count=1)
    if tool == "get_file_info":
        left_out = "created|modified|accessed" + "|size" * ("isDirectory: true" in text)
        text = re.sub(f"(?m)^({left_out}): .*\n", "", text)
    return text


async def test_the_same_calls_give_the_same_answers_and_files(tmp_path):
    roots = [fill(tmp_path / side / "root", FILES) for side in ("ours", "theirs")]
    for root in roots:
        (root / "B.md").chmod(0o750)
    async with serving(roots[0]) as ours, started(reference(roots[1]), mode="legacy") as theirs:
        mine = await ours.tools()
        for name, tool in (await theirs.tools()).items():
            schema, own = tool.input_schema, mine[name].input_schema
            assert schema["properties"].keys() <= own["properties"].keys(), name
            assert schema.get("required", []) == own.get("required", []), name
            assert tool.annotations == mine[name].annotations, name
        for call in CALLS:
            assert await outcome(ours, roots[0], *call) == await outcome(theirs, roots[1], *call), (
                call
            )
            assert exactly(roots[0]) == exactly(roots[1]), call
