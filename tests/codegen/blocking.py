"""Writes saga_overlay/sync/_generated.py from the async API. Run it after any change to that:

python -m tests.codegen.blocking
"""

import ast
import copy
import importlib
import re
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]
OUTPUT = PROJECT / "saga_overlay/sync/_generated.py"

#: Each blocking class: its bases, and the async classes whose calls it has, by their module.
CLASSES = {
    "_Files": (
        "Blocking[_F]",
        {"Files": "files", "Edits": "edits", "OverlayFiles": "overlay_files"},
    ),
    "Participant": ("_Files[so.Participant]", {"Participant": "transaction"}),
    "Transaction": ("_Files[so.Transaction]", {"Transaction": "transaction"}),
    "_BaseStore": ("Blocking[_S], OpenTarget", {"BaseStore": "base_store"}),
    "Draft": ("_BaseStore[so.Draft]", {"Draft": "draft"}),
    "Store": ("_BaseStore[so.Store]", {"Store": "store"}),
}
FUNCTION_MODULES = ("functions", "overlays")
RENAMED = {"aclose": "close"}
#: The bodies that are written by hand, and what goes before their own arguments.
BY_HAND = {"run": "self, Transaction", "open": "self"}
#: How an argument is converted, by its annotation.
CONVERSIONS = {
    "Target": "admit({bridge}, {name})",
    "Targets": "admit({bridge}, {name})",
    "Iterable[Target]": "admit_each({bridge}, {name})",
    "OpenTarget": "admit_source({name})",
    "Source": "admit_source({name})",
    "Data": "iterate({name})",
}
#: How a docstring is put for blocking code.
REWORDED = {
    r"await ": "",
    r"([Aa])n(\s+)``async with``": r"\1\2``with``",
    r"an(\s+)async(\s+)iterable": r"an\1iterable",
    r"- A change that was never awaited.*\n": "",
    r"the tasks of one event loop": "threads",
    r"concurrent tasks": "several threads",
    r"Tasks that are started inside": "Threads that copy its context",
}
HEADER = '''"""Generated from the async API by ``python -m tests.codegen.blocking``. Do not edit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TypeAlias, TypeVar, final

import saga_overlay as so
from saga_overlay._api.base_store import BaseStore
from saga_overlay._api.overlay_files import OverlayFiles
from saga_overlay._api.targets import OpenTarget
from saga_overlay.sync import _by_hand
from saga_overlay.sync._arguments import Blocking, Data, admit, admit_each, bridge_for, iterate
from saga_overlay.sync._arguments import admit_source
from saga_overlay.sync._streams import Reader, Writer
{imports}

_T = TypeVar("_T")
_F = TypeVar("_F", bound=OverlayFiles)
_S = TypeVar("_S", bound=BaseStore)
'''


def source_of(module):
    return ast.parse((PROJECT / f"saga_overlay/_api/{module}.py").read_text())


def blocking_type(annotation):
    text = ast.unparse(annotation).replace("AbstractAsyncContextManager", "AbstractContextManager")
    return re.sub(r"Awaitable\[(\w+)\]", r"\1", text).replace("AsyncIterator", "Iterator")


def arguments(function, bridge):
    def converted(argument):
        rule = CONVERSIONS.get(ast.unparse(argument.annotation), "{name}")
        return rule.format(bridge=bridge, name=argument.arg)

    given = function.args
    words = [converted(a) for a in (*given.posonlyargs, *given.args) if a.arg != "self"]
    words += [f"{a.arg}={converted(a)}" for a in given.kwonlyargs]
    return [*words, f"**{given.kwarg.arg}"] if given.kwarg else words


def wrapped(value, annotation, bridge):
    """An object of the async API comes back as its blocking twin."""
    if annotation == "_Drafts":
        return f"[Draft({bridge}, draft) for draft in {value}]"
    name = re.sub(r"\w+\[(.*)\]", r"\1", annotation)
    return f"{name}({bridge}, {value})" if name in CLASSES else value


def twin(function, *, method):
    """The lines of a blocking function with the same signature and docstring."""
    decorators = [ast.unparse(decorator) for decorator in function.decorator_list]
    kept = [f"@{name}" for name in decorators if name in ("property", "overload")]
    result = blocking_type(function.returns)
    bridge, owner = ("self._bridge", "self._inner") if method else ("bridge", "so")
    words, callee = arguments(function, bridge), f"{owner}.{function.name}"
    call = f"{callee}({', '.join(words)})"
    if "overload" in decorators:
        body = ["..."]
    elif "property" in decorators:
        body = [f"return {callee}"]
    elif function.name in BY_HAND:
        body = [f"return _by_hand.{function.name}({BY_HAND[function.name]}, {', '.join(words)})"]
    elif "block" in decorators or result.startswith("AbstractContextManager"):
        result = result.replace("AbstractContextManager", "Iterator")
        kept.append("@contextlib.contextmanager")
        value = wrapped("entered", result, bridge)
        body = [f"with {bridge}.enter({call}) as entered:", f"    yield {value}"]
    elif isinstance(function, ast.AsyncFunctionDef):
        value = wrapped(f"{bridge}.call({', '.join([callee, *words])})", result, bridge)
        body = [value if result == "None" else f"return {value}"]
    else:
        body = [call if result == "None" else f"return {call}"]
    if not method:
        target = "target" if any(a.arg == "target" for a in function.args.args) else ""
        opening = f"with bridge_for({target}) as bridge"
        if body[0].startswith("with "):
            body[0] = body[0].replace("with ", f"{opening}, ", 1)
        else:
            body = [f"{opening}:", *(f"    {line}" for line in body)]
    signature = copy.deepcopy(function.args)
    for argument in ast.walk(signature):
        if isinstance(argument, ast.arg) and argument.annotation:
            argument.annotation = ast.Name(blocking_type(argument.annotation))
    name = RENAMED.get(function.name, function.name)
    head = f"def {name}({ast.unparse(signature)}) -> {result}:"
    return [*kept, head, *(f"    {line}" for line in [*docstring(function), *body])]


def docstring(node):
    if (text := ast.get_docstring(node)) is None:
        return []
    for pattern, blocking in REWORDED.items():
        text = re.sub(pattern, blocking, text)
    return ('"""' + text + "\n" * ("\n" in text) + '"""').split("\n")


def functions_in(node):
    kinds = ast.FunctionDef | ast.AsyncFunctionDef
    return [n for n in node.body if isinstance(n, kinds) and not n.name.startswith("_")]


def imports_for(text, modules):
    """Each name comes from where the async module has it."""
    used = set(re.findall(r"\w+", text)) - {*re.findall(r"\w+", HEADER), *CLASSES}
    lines, aliases = set(), set()
    for module in modules:
        for node in source_of(module).body:
            if isinstance(node, ast.ImportFrom):
                names = used & {alias.asname or alias.name for alias in node.names}
                lines |= {
                    f"from {node.module} import {name}"
                    for name in names
                    if name[0].isupper() or name in ("overload", "timedelta")
                }
            elif isinstance(node, ast.AnnAssign) and node.target.id in used:
                name = node.target.id
                if name.startswith("_"):
                    aliases.add(f"{name}: TypeAlias = {ast.unparse(node.value)!r}")
                else:
                    lines.add(f"from saga_overlay._api.{module} import {name}")
    return sorted(lines), sorted(aliases)


def generate():
    public = importlib.import_module("saga_overlay").__all__
    lines, modules = [], {*FUNCTION_MODULES}
    for name, (bases, sources) in CLASSES.items():
        lines += ["@final"] * (name in public) + [f"class {name}({bases}):"]
        for number, (source, module) in enumerate(sources.items()):
            [node] = [n for n in source_of(module).body if getattr(n, "name", None) == source]
            body = [] if number else docstring(node)
            body += [line for each in functions_in(node) for line in twin(each, method=True)]
            lines += [f"    {line}" for line in body]
            modules.add(module)
    for module in FUNCTION_MODULES:
        for function in functions_in(source_of(module)):
            lines += twin(function, method=False) if function.name in public else []
    body = "\n".join(lines)
    _, aliases = imports_for(body, modules)
    imports, _ = imports_for("\n".join([*aliases, body]), modules)
    return tidy("\n".join([HEADER.format(imports="\n".join(imports)), *aliases, body]))


def tidy(text):
    for words in (["check", "--fix-only", "--quiet"], ["format"]):
        command = [sys.executable, "-m", "ruff", *words, "--stdin-filename", OUTPUT, "-"]
        text = subprocess.run(
            command, input=text, capture_output=True, text=True, check=True, cwd=PROJECT
        ).stdout
    return text


if __name__ == "__main__":
    OUTPUT.write_text(generate())
