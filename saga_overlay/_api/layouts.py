"""Turns a source and the options of an overlay into a layout for each target."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from saga_overlay._api.overlay_options import OverlayOptions
from saga_overlay._api.sources import Opener, Source
from saga_overlay._api.targets import directory_of
from saga_overlay._model.digests import check_digest
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.links import check_policy
from saga_overlay._model.paths import check_path, check_prefix
from saga_overlay._model.plans import check_plan
from saga_overlay._model.results import ABSENT
from saga_overlay._overlay import approval
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._overlay.layout import Into, Layout, several
from saga_overlay._overlay.links import apply_policy
from saga_overlay._overlay.source import Overlay, vet
from saga_overlay._runtime.interrupts import io, io_regardless
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Backend

_T = TypeVar("_T")


@contextlib.asynccontextmanager
async def lay_out(
    source: Source,
    options: OverlayOptions,
    monitor: Monitor,
    targets: Sequence[object] = (),
    own: str | None = None,
) -> AsyncIterator[list[Layout]]:
    """Read a source, and check all that can be checked without the stores. Each gets a layout."""
    given, digest, plan = options.get("plan"), options.get("expect_digest"), None
    digest = None if digest is None else check_digest(digest, "expect_digest")
    intos, prune = _into_of_each(options.get("into", ""), targets), options.get("prune", False)
    excludes, encoding = Excludes(options.get("exclude", ())), options.get("zip_encoding")
    links, ref = check_policy(options.get("links", "auto")), options.get("source_ref")
    bases = _bases_of_each(options.get("expect_bases"), targets)
    places: Sequence[Into | Mapping[str, object]] = intos
    if given is not None:
        plan = await io(lambda: check_plan(given))
        approval.check_targets(plan, len(targets))
        approval.check_options(
            plan, intos, prune=prune, excludes=excludes, links=links, expect_digest=digest
        )
        excludes, digest, links = approval.approved_excludes(plan), plan.digest, plan.links
        encoding = plan.zip_encoding if encoding is None else encoding
        ref = plan.source_commit if ref is None else ref
        places = [part.into for part in (plan, *plan.joined)]

    def check(overlay: Overlay) -> Overlay:
        vet(overlay := apply_policy(overlay, links, monitor), digest)
        return overlay

    stack = contextlib.ExitStack()
    try:
        opener = Opener(stack, excludes, encoding, monitor, lambda: _mirrors(targets, places))
        if ref is None:
            read = await opener.read(source, options.get("source_options"), own)
        else:
            read = await opener.read_commit(source, ref)
        stack.callback(read.reader.close)
        overlay = await io(lambda: check(read), on_interrupt=monitor.stop)
        if plan is not None:
            layouts = approval.approved_layouts(plan, overlay, intos)
        elif all(into is intos[0] for into in intos):
            layouts = [Layout.of(overlay, intos[0], prune)] * len(intos)
        else:
            layouts = [Layout.of(overlay, into, prune) for into in intos]
        yield [
            dataclasses.replace(one, expected=each)
            for one, each in zip(layouts, bases, strict=True)
        ]
    finally:
        await io_regardless(stack.close)


def _into_of_each(into: Into | Mapping[Any, Into], targets: Sequence[object]) -> list[Into]:
    if not isinstance(into, Mapping):
        return [list(into) if isinstance(into, Iterator) else into] * max(len(targets), 1)
    return [_into_of_each(own, ())[0] for own in _by_target(into, targets, "into")]


def _bases_of_each(given: object, targets: Sequence[object]) -> list[dict[str, str | None]]:
    if isinstance(given, Mapping) and any(isinstance(own, Mapping) for own in given.values()):
        return list(map(_check_bases, _by_target(given, targets, "expect_bases")))
    return [_check_bases(given)] * max(len(targets), 1)


def _by_target(given: Mapping[Any, _T], targets: Sequence[object], option: str) -> list[_T]:
    own = {_identity(target): value for target, value in given.items()}
    if len(own) != len(given) or own.keys() != set(map(_identity, targets)):
        raise InvalidInputError(f"this {option} must have each target as a key, and no other")
    return [own[_identity(target)] for target in targets]


def _identity(target: object) -> object:
    """The same for a path as ``str`` or ``Path``, and for a store and its blocking twin."""
    if isinstance(target, str | os.PathLike):
        return os.fspath(target).rstrip("/").removeprefix("./")
    return id(getattr(getattr(target, "_inner", target), "_backend", target))


def _check_bases(given: object) -> dict[str, str | None]:
    if not isinstance(given, Mapping | None):
        raise InvalidInputError("expect_bases must be a mapping from paths to digests")
    return {
        check_path(path): None
        if digest is None or digest is ABSENT
        else check_digest(digest, f"expect_bases[{path!r}]")
        for path, digest in (given or {}).items()
    }


def _mirrors(targets: Sequence[object], intos: Sequence[Into | Mapping[str, object]]) -> list[Path]:
    """The local directories that may have some of the source's files already. Blocks."""
    found = []
    for target, into in zip(targets, intos, strict=False):
        backend = getattr(target, "_backend", target)
        root = backend.local_root if isinstance(backend, Backend) else directory_of(backend)
        if root and not (callable(into) or isinstance(into, Mapping)):
            found += [root / check_prefix(prefix) for prefix in several(into)]
    return found
