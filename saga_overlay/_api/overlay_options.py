"""The options of the overlay functions. Each is declared here alone, and is read by ``lay_out``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypedDict, cast

from saga_overlay._api.targets import StoreOptions
from saga_overlay._model.links import LinkPolicy
from saga_overlay._model.paths import PathArg
from saga_overlay._model.plans import Plan
from saga_overlay._model.results import Absent
from saga_overlay._overlay.layout import Into

Bases: TypeAlias = Mapping[str, str | Absent | None]


class SourceOptions(TypedDict, total=False):
    """How a source is read."""

    #: Patterns as in ``.gitignore``, besides the defaults.
    exclude: str | Iterable[str]
    #: The storage options of a source at a URL.
    source_options: Mapping[str, Any] | None
    #: The encoding of a zip file's names, if it is not UTF-8.
    zip_encoding: str | None
    #: What becomes of symbolic links. By default those that stay inside the source are kept.
    links: LinkPolicy
    #: Take a folder as this commit, branch or tag of its git repository has it.
    source_ref: str | None


class FreezeOptions(SourceOptions, total=False):
    #: Refuse a source with another digest.
    expect_digest: str | None


class PlanOptions(FreezeOptions, total=False):
    #: A prefix, several, or a function from a source path to its target paths. The default is "".
    #: A mapping gives each of several targets its own.
    into: Into | Mapping[Any, Into]
    #: Delete what the source lacks, below ``into`` only.
    prune: bool


class OverlayOptions(PlanOptions, total=False):
    #: It supplies the options, and is refused if the source or the target is no longer as it was.
    plan: Plan | PathArg | None
    #: Refuse a target unless these paths have these digests. ``None`` or ``ABSENT`` is no file.
    #: As with ``into``, each target can have its own.
    expect_bases: Bases | Mapping[Any, Bases] | None


class ApplyOptions(OverlayOptions, StoreOptions, total=False):
    pass


def check_names(given: Mapping[str, Any], options: type) -> OverlayOptions:
    """Refuse an unknown keyword, as Python would. Returns those that are about the overlay."""
    if unknown := sorted(given.keys() - options.__annotations__.keys()):
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    own = {name: given[name] for name in given.keys() & OverlayOptions.__annotations__.keys()}
    return cast(OverlayOptions, own)
