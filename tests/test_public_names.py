"""Pins the names, members, parameters, commands and flags that the user docs show.

A released line of public_names.txt changes or goes only with an upgrade step in CHANGELOG.md. To
see today's lines, run ``python -m tests.test_public_names``.
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import typer

import saga_overlay
import saga_overlay_backends
from saga_overlay._cli.main import app
from saga_overlay.backend import Backend

PROJECT = Path(__file__).parents[1]
FOR_CONTRIBUTORS = {"architecture.md", "testing.md"}


def code_in_the_user_docs():
    pages = [PROJECT / "README.md", *PROJECT.glob("docs/*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name not in FOR_CONTRIBUTORS)
    examples = [example.read_text() for example in PROJECT.glob("docs/examples/*.py")]
    code = re.findall("```.*?```|`.*?`", text, re.S)
    listed = re.findall(r"(?m)^::: (.*)\n(?:.*members: (false|\[.*\]))?", text)
    return "\n".join([*code, *examples, *(w for entry in listed for w in in_the_reference(*entry))])


def in_the_reference(path, only):
    """The names, signatures and docstrings that the site shows for a ``:::`` line."""
    thing = pkgutil.resolve_name(path)
    yield path
    parts = [thing]
    if inspect.isclass(thing):
        own = [base for base in thing.__mro__ if base.__module__.startswith("saga_overlay")]
        names = {name for base in own for name in vars(base) if not name.startswith(("_", "test_"))}
        names = set(re.findall(r"\w+", only)) & names if only else names
        yield from names
        parts += [getattr(thing, name) for name in names]
        if "__init__" in vars(thing) and "Get one from" not in (thing.__doc__ or ""):
            parts.append(thing.__init__)
    for part in parts:
        if inspect.isfunction(part):
            yield from inspect.signature(part).parameters
        if inspect.isfunction(part) or part is thing:
            for found in re.findall(r"``(.*?)``|(?m:^ +(\w+)(?: \(.*\))?: )", part.__doc__ or ""):
                yield "".join(found)


CODE = code_in_the_user_docs()
SHOWN = set(re.findall(r"\w+", CODE)) | set(re.findall(r"[\w-]+", CODE))


def unpacked(function, options):
    """The keywords behind ``**options: Unpack[...]``."""
    declared = re.fullmatch(r"Unpack\[(\w+)\]", str(options.annotation))
    names = inspect.unwrap(function).__globals__[declared[1]].__annotations__ if declared else ()
    return [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]


def parameters(function):
    """Without the annotations, which may be reworded."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    if bare and bare[-1].kind == bare[-1].VAR_KEYWORD:
        bare[-1:] = unpacked(function, signature.parameters[bare[-1].name]) or bare[-1:]
    bare = [p for p in bare if p.kind != p.KEYWORD_ONLY or p.name in SHOWN]
    for n, parameter in enumerate(bare):
        if inspect.isfunction(parameter.default):
            bare[n] = parameter.replace(default=parameter.default.__name__)
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def members(cls):
    if issubclass(cls, enum.Enum):
        return [f"{m.name} = {m.value!r}" for m in cls if SHOWN & {m.name, m.value}]
    own = [base for base in cls.__mro__ if base.__module__.startswith("saga_overlay")]
    names = {name for base in own for name in vars(base) if not name.startswith(("_", "test_"))}
    if Backend in cls.__mro__[1:]:
        names -= set(vars(Backend))
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    elif "__init__" in vars(cls) and re.search(rf"\b{cls.__name__}\(", CODE):
        names.add("__init__")
    for base in own:
        if not dataclasses.is_dataclass(base) and inspect.isfunction(vars(base).get("__init__")):
            names.update(
                re.findall(r"self\.([a-z]\w*)[^(\n]* = ", inspect.getsource(base.__init__))
            )
    found = {name: getattr(cls, name, None) for name in sorted(names & {"__init__", *SHOWN})}
    return [name + (parameters(m) if inspect.isfunction(m) else "") for name, m in found.items()]


def describe():
    for package in (saga_overlay, saga_overlay_backends):
        inner = [m.name for m in pkgutil.iter_modules(package.__path__) if m.name[0] != "_"]
        for module in [package.__name__, *(f"{package.__name__}.{name}" for name in inner)]:
            for name in getattr(importlib.import_module(module), "__all__", ()):
                thing = getattr(importlib.import_module(module), name)
                in_the_contract = module == "saga_overlay.backend"
                if in_the_contract and name in saga_overlay.__all__:
                    continue
                if name in SHOWN:
                    yield f"{module}.{name}" + (
                        parameters(thing) if inspect.isfunction(thing) else ""
                    )
                # Users may be handed an object, and shown its members, without the class's name.
                if inspect.isclass(thing) and not in_the_contract:
                    yield from (f"{module}.{name}.{member}" for member in members(thing))
    program = typer.main.get_command(app)
    drafts = {f"draft {name}": own for name, own in program.commands["draft"].commands.items()}
    for name, command in {"": program, **program.commands, **drafts}.items():
        yield from (
            " ".join(filter(None, ["saga-overlay", name, flag]))
            for p in command.params
            for flag in p.opts
            if flag in SHOWN or not flag.startswith("-")
        )


def test_the_public_names_are_the_pinned_ones():
    assert list(describe()) == Path(__file__).with_name("public_names.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*describe(), sep="\n")
