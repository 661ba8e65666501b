"""The manual's examples run, its links lead somewhere, and it leaves nothing out."""

import ast
import asyncio
import inspect
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

import saga_overlay as so
from saga_overlay import sync
from tests.support.examples import EXAMPLES, PAGES, PROJECT, RUN_BY, prose_of, run_python
from tests.support.processes import cli
from tests.support.trees import Disk, exactly


def is_run_by_ci(example):
    """The README's test command cannot run inside the tests."""
    return example.page == PAGES[0] and re.fullmatch("python3 -m venv .*pytest.*\n", example.code)


def is_a_tool(example):
    """Such a block says how a figure was measured, which takes minutes."""
    lines = example.code.splitlines()
    return all(re.match(r"\$ .*(python -m tests\.|pip install -e )", line) for line in lines)


def blocks(language):
    return [
        pytest.param(example.code, id=example.page.name)
        for example in EXAMPLES
        if example.language == language and not is_run_by_ci(example)
    ]


def test_every_example_is_run():
    assert "$(readme_command pytest)" in (PROJECT / ".ci/run").read_text()
    assert not [
        (example.page.name, example.code)
        for example in EXAMPLES
        if not (
            example.language in ("python", "sh", "text") or example.run_by or is_a_tool(example)
        )
    ], "name the test that runs it in tests/support/examples.py"


def test_the_named_tests_take_their_examples():
    assert {example.run_by for example in EXAMPLES} >= set(RUN_BY.values())
    for file, name in (test.split("::") for test in RUN_BY.values()):
        module = ast.parse((PROJECT / "tests" / file).read_text())
        [test] = [node for node in module.body if getattr(node, "name", None) == name]
        assert "examples" in {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}


def test_the_tools_have_the_options_that_are_shown():
    commands = "".join(example.code for example in EXAMPLES if is_a_tool(example))
    used = re.findall(r"-m (tests\.[\w.]+)((?:(?! -- ).)*)", commands)
    assert used
    for module, words in used:
        path = PROJECT / module.replace(".", "/")
        source = (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
        assert all(f'"{flag}"' in source for flag in re.findall(r"--[\w-]+", words)), module


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples(code, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    with caplog.at_level("INFO", "saga_overlay"):
        run_python(code, {"so": so, "asyncio": asyncio})
    assert re.search("committed|rolled-back", caplog.text)


@pytest.mark.variants(quick=1, slow=None)
@pytest.mark.parametrize("code", blocks("sh"))
def test_shell_examples(code, tmp_path):
    shutil.copytree(PROJECT / "docs/examples", tmp_path / "docs/examples")
    (tmp_path / "demo").mkdir()
    env = os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    script = code.rpartition("&& .venv/bin/")[2]  # The package is installed already.
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, input=b"", check=True)
    if " apply " in code:
        applied, source = (
            exactly(tmp_path / "demo/skills"),
            exactly(PROJECT / "docs/examples/skills"),
        )
        assert {k: v[1] for k, v in applied.items()} == {k: v[1] for k, v in source.items()}


def test_the_commands_for_a_bucket(bucket, examples):
    script = "".join(example.code for example in examples).replace("s3://bucket/agent", bucket.url)
    script = script.replace("http://127.0.0.1:9000", bucket.options["endpoint_url"])
    bucket.fill({"skills/retired.md": b"old"})
    for line in script.splitlines():
        words = line.removeprefix("$ saga-overlay ").split()
        done = cli(*words, cwd=PROJECT, env=os.environ | bucket.environment())
        assert done.returncode == 0, done.stderr
    assert "conditional_write" in done.stdout
    source = Disk(PROJECT / "docs/examples/skills").files()
    assert bucket.files() == {f"skills/{path}": data for path, data in source.items()}


def test_the_adapter_examples(examples, tmp_path, monkeypatch):
    """tests/backends/test_conformance.py runs the whole suite on this adapter."""
    monkeypatch.chdir(tmp_path)
    names = {"so": so}
    run_python((PROJECT / "docs/examples/sqlite_adapter.py").read_text(), names)
    for example in examples:
        run_python(example.code, names)
    assert names["adapter"].get("team/skills/review/SKILL.md", 0, 9)[1] == b"..."
    with sync.transaction(backend := names["TestMine"]().make_backend(tmp_path)) as tx:
        tx.write("a", "new")
    backend.close()
    assert tx.result is not None


def test_the_archive_example(tmp_path):
    command = [sys.executable, PROJECT / "docs/examples/archive.py", tmp_path]
    assert [subprocess.check_output(command).count(b"##") for _ in range(2)] == [1, 2]


@pytest.mark.parametrize(
    "page", [*PAGES, PROJECT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(PROJECT))
)
def test_links(page):
    """As plain files. The site's build checks its own."""
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose_of(page)):
        headings = re.findall("(?m)^#+ (.*)", prose_of(page.parent / file if file else page))
        anchors = [re.sub(r"[^\w-]", "", line.lower().replace(" ", "-")) for line in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


def test_the_site_and_the_contents_have_every_page():
    pages = {page.name for page in PROJECT.glob("docs/*.md")}
    navigation = tomllib.loads((PROJECT / "docs/zensical.toml").read_text())["project"]["nav"]
    assert set(re.findall(r"[\w-]+\.md", str(navigation))) == pages
    contents = (PROJECT / "docs/README.md").read_text()
    assert {"README.md", *re.findall(r"[\w-]+\.md", contents)} == pages


def test_the_reference_has_every_public_name():
    listed = re.findall(r"(?m)^::: saga_overlay\.(\w+)$", (PROJECT / "docs/api.md").read_text())
    assert sorted(listed) == sorted(so.__all__)


def calls_of(module):
    for name in module.__all__:
        if inspect.isfunction(thing := getattr(module, name)):
            yield name, thing
        elif inspect.isclass(thing) and name in (*sync.__all__, "Plan"):
            for member, call in inspect.getmembers(thing):
                if member[0] != "_" and (inspect.isfunction(call) or isinstance(call, property)):
                    yield f"{name}.{member}", call


def test_help_describes_every_call_in_its_own_terms():
    assert not [
        name for module in (so, sync) for name, call in calls_of(module) if not call.__doc__
    ]
    assert not [name for name, call in calls_of(sync) if re.search("async|await", call.__doc__)]
