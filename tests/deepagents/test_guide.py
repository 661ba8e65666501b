"""The guide's examples, which build on each other, run in order."""

from pathlib import Path

from tests.deepagents.support import SKILL, Scripted, edit, use
from tests.support.examples import run_python


def run_each(examples, names):
    """Yields the files after each."""
    for example in examples:
        code = example.code.replace('"s3://bucket/skills"', "bucket")
        assert "://" not in code
        run_python(code, names)
        found = (path for path in Path("workspace").rglob("*.md"))
        yield {str(path.relative_to("workspace")): path.read_text() for path in found}


def test_the_guide(examples, bucket, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    bucket.fill({"review/SKILL.md": SKILL})
    prompts = []
    scripts = {
        "Write the notes.": [use("write_file", file_path="/notes.md", content="old")],
        "Review the notes.": [lambda messages: prompts.append(messages[0].text)],
        "Revise the notes.": [edit("notes.md")],
        "Move the notes to docs, and add a plan.": [
            use("write_file", file_path="/docs/notes.md", content="new"),
            use("write_file", file_path="/plan.md", content="plan"),
            use("delete", file_path="/notes.md"),
        ],
    }
    states = list(run_each(examples, {"model": Scripted(scripts=scripts), "bucket": bucket.target}))
    old, new = {"notes.md": "old"}, {"notes.md": "new"}
    assert states == [old, old, new, new, {"docs/notes.md": "new"}, old]
    assert "Reviews a diff with care" in prompts[0] and "+plan" in capsys.readouterr().out


def test_the_reference(examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *_, files = run_each(examples, names := {})
    assert ">Earlier<" in files["conversation_history/7.md"]
    assert list(names["links"].values()) == ["thread 7"]
    assert names["memories"].download_files(["/index.md"])[0].content == b"people/ada.md\n"
