"""The examples in the manual, and which test runs each.

tests/test_docs.py runs every ``python`` and ``sh`` block by itself. Any other block, unless it is
``text``, needs a line in RUN_BY. The test named there gets it from the fixture ``examples``.
"""

import ast
import asyncio
import re
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", PROJECT / "CONTRIBUTING.md", *sorted(PROJECT.glob("docs/*.md"))]

#: By page and language.
RUN_BY = {
    "agents.md py": "deepagents/test_guide.py::test_the_guide",
    "backends.md console": "test_docs.py::test_the_commands_for_a_bucket",
    "backends.md py": "test_docs.py::test_the_adapter_examples",
    "deepagents.md py": "deepagents/test_guide.py::test_the_reference",
    "format.md json": "overlay/test_plans.py::test_the_manual_shows_a_plan_as_it_is_saved",
    "mcp.md json": "mcp/test_clients.py::test_the_guide_s_configuration",
    "pipelines.md py": "test_parquet_guide.py::test_the_cluster_example",
    "skills.md console": "cli/test_promote_guide.py::test_the_commands_of_the_guide_in_order",
    "temporal.md console": "test_parquet_guide.py::test_the_workflow_as_the_guide_runs_it",
    "tutorial.md console": "test_tutorial.py::test_the_tutorial",
    "tutorial.md py": "test_tutorial.py::test_the_tutorial",
    "tutorial.md shell": "test_tutorial.py::test_the_tutorial_from_a_fresh_install",
}
_FENCE = re.compile(r"^( *)(```+|~~~+)(\w*)([^\n]*)\n(.*?)^\1\2$", re.S | re.M)


class Example(NamedTuple):
    page: Path
    language: str
    code: str
    #: The file that the reader is told to save it as.
    title: str | None

    @property
    def run_by(self):
        return RUN_BY.get(f"{self.page.name} {self.language}")


def examples_in(page):
    for _, _, language, rest, code in _FENCE.findall(page.read_text()):
        title = re.search('title="(.*?)"', rest)
        yield Example(page, language, code, title and title[1])


def prose_of(page):
    return _FENCE.sub("", page.read_text())


EXAMPLES = [example for page in PAGES for example in examples_in(page)]


def run_python(code, names):
    """An example may await at its top level."""
    if awaitable := eval(compile(code, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
        asyncio.run(awaitable)
