"""Lays out ``--help`` as a manual page does. typer's own layout shows Python's types."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption


class Command(TyperCommand):
    """An argument's ``metavar`` is shown as it is written, with its own brackets and dots."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        given = [str(param.metavar) for param in self.params if not isinstance(param, TyperOption)]
        # What follows "--" is not ours, so the options come before it.
        place = next((n for n, word in enumerate(given) if word.startswith("--")), len(given))
        needed = [_label(p) for p in self.params if isinstance(p, TyperOption) and p.required]
        return [*given[:place], *needed, "[OPTIONS]", *given[place:]]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_sections(formatter, _parameters(self.get_params(ctx)))


class Group(TyperGroup):
    """Lists its commands first, under the headings that ``rich_help_panel`` gives them."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = []
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None) or "Commands"
            rows.append((heading, name, command.get_short_help_str(limit=200)))
        _write_sections(formatter, [*rows, *_parameters(self.get_params(ctx))])


def one_of(words: Sequence[str]) -> Callable[[], list[str]]:
    """Completes an option's value. The library checks it, and its message says more."""
    return lambda: list(words)


def _parameters(params: Sequence[Any]) -> list[tuple[str, str, str]]:
    rows = []
    for param in params:
        if not isinstance(param, TyperOption):
            rows.append(("Arguments", param.metavar.strip("-[]. "), param.help))
        else:
            default = f" The default is {param.default}." if param.default else ""
            rows.append(("Options", _label(param), f"{param.help}{default}"))
    return rows


def _label(option: TyperOption) -> str:
    names = ", ".join(sorted(option.opts, key=len))
    return names if option.is_flag else f"{names} {option.metavar}"


def _write_sections(formatter: Any, rows: Sequence[tuple[str, str, str]]) -> None:
    sections = defaultdict(list)
    for heading, term, text in rows:
        sections[heading].append((term, text))
    for heading, entries in sections.items():
        with formatter.section(heading):
            formatter.write_dl(entries)
