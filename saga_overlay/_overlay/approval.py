"""Holds a source, its options and a store to what a plan says. No I/O."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

import msgspec

from saga_overlay._changes.deltas import is_executable
from saga_overlay._changes.reads import is_listed
from saga_overlay._changes.refusals import refuse_if_behind_link
from saga_overlay._model.errors import IntegrityError, InvalidInputError, name_paths, stale_bases
from saga_overlay._model.links import LinkPolicy
from saga_overlay._model.paths import check_prefix, is_within, normal_form
from saga_overlay._model.plans import Plan, damaged
from saga_overlay._overlay.excludes import LITTER, Excludes
from saga_overlay._overlay.layout import Into, Layout, below_each, several
from saga_overlay._overlay.links import with_copies
from saga_overlay._overlay.source import Overlay
from saga_overlay.backend import LEAVES, Entry, Kind


def check_targets(plan: Plan, given: int) -> None:
    if given != 1 + len(plan.joined):
        stores = name_paths([part.store for part in (plan, *plan.joined)])
        raise InvalidInputError(
            f"the plan is for {stores}; give as many targets, in that order, or make a new plan"
        )


def check_options(
    plan: Plan,
    intos: Sequence[Into],
    *,
    prune: bool,
    excludes: Excludes,
    links: LinkPolicy,
    expect_digest: str | None,
) -> None:
    """An option that is left at its default comes from the plan."""
    for part, into in zip((plan, *plan.joined), intos, strict=True):
        if not callable(into) and into != "":
            given = {check_prefix(prefix) or "." for prefix in several(into)}
            if isinstance(part.into, Mapping) or given != set(part.into):
                raise _contradiction("into")
    if prune and not plan.prune:
        raise _contradiction("prune")
    if excludes.patterns and excludes.patterns != Excludes(plan.exclude).patterns:
        raise _contradiction("exclude")
    if links not in ("auto", plan.links):
        raise _contradiction("links")
    if expect_digest not in (None, plan.digest):
        raise _contradiction("expect_digest")


def approved_excludes(plan: Plan) -> Excludes:
    """A plan that names a ``.env`` file without asking for it was made when none was skipped."""
    excludes, named = Excludes(plan.exclude), [*plan.executable]
    for part in (plan, *plan.joined):
        if isinstance(part.into, Mapping):
            named += part.into
            continue
        prefixes = sorted(map(normal_form, part.into), key=len, reverse=True)
        named += [
            next((path[len(p) :].lstrip("/") for p in prefixes if is_within(path, p)), "")
            for path in part.bases
            if ".env" in path
        ]
    if any(".env" in path and excludes.match(path, directory=False) for path in named):
        return Excludes(plan.exclude, LITTER)
    return excludes


def approved_layouts(plan: Plan, overlay: Overlay, intos: Sequence[Into]) -> list[Layout]:
    """For each target, the layout of an overlay that has the plan's digest."""
    bits = plan.executable
    if moved := [
        file.path
        for file in overlay.files
        if file.executable not in (None, bits.get(file.path, False))
    ]:
        raise IntegrityError(
            f"the executable bit of {name_paths(moved)} is not as in the plan; review it again"
        )
    # The approved bits are the ones that land, also from a copy that has no modes.
    files = [
        msgspec.structs.replace(file, executable=bits.get(file.path)) for file in overlay.files
    ]
    overlay, layouts = dataclasses.replace(overlay, files=files), []
    for n, (part, into) in enumerate(zip((plan, *plan.joined), intos, strict=True)):
        layouts.append(_approved_layout(part, overlay, into))
        _check_consistency(part, layouts[-1], f"$.targets[{n}]")
    return layouts


def _approved_layout(plan: Plan, overlay: Overlay, into: Into) -> Layout:
    overlay, routes = with_copies(overlay) if plan.copies_links else overlay, plan.into
    if isinstance(routes, Mapping):
        layout = Layout.of(overlay, lambda path: _literal(routes.get(path, ())), plan.prune)
    else:
        layout = Layout.of(overlay, _literal(routes), plan.prune)
    if callable(into) and Layout.of(overlay, into, False).targets != layout.targets:
        raise _contradiction("into")
    # The digest does not cover empty directories, so it is the plan's that land.
    empty = below_each(layout.prefixes, plan.directories)
    return dataclasses.replace(layout, plan=plan, empty=empty, copies_links=plan.copies_links)


def check_bases(layout: Layout, stored: Mapping[str, Entry], unwanted: Collection[str]) -> None:
    """A store that is the plan's result already passes, so that a retry succeeds."""
    if (plan := layout.plan) is not None and not layout.is_in_place(stored, unwanted):
        missing, unexpected, drifted = _compare(plan.bases, stored, set(plan.executable_bases))
        unexpected += [path for path in unwanted if path not in plan.bases]
        if missing or unexpected or drifted:
            head = f"the target is not as the plan found {plan.store!r}"
            advice = "look at these files, then plan again"
            raise stale_bases(f"{head}; {advice}", missing, unexpected, drifted)
    for path in layout.expected:
        refuse_if_behind_link(stored[path])
    if any(differences := _compare(layout.expected, stored, None)):
        raise stale_bases(
            "the target is not as expect_bases says; look at these files", *differences
        )


def _compare(
    bases: Mapping[str, str | None], stored: Mapping[str, Entry], executable: set[str] | None
) -> tuple[list[str], list[str], list[str]]:
    """The paths that are missing, unexpected and drifted."""
    missing, unexpected, drifted = [], [], []
    for path, base in bases.items():
        entry = stored[path]
        if base is None:
            if entry.kind in (*LEAVES, Kind.OTHER):
                unexpected.append(path)
        elif entry.kind is Kind.MISSING:
            missing.append(path)
        elif entry.sha256 != base or not (
            executable is None or is_executable(entry) in (None, path in executable)
        ):
            drifted.append(path)
    return missing, unexpected, drifted


def _check_consistency(plan: Plan, layout: Layout, at: str) -> None:
    """The reviewer read ``changes``, so they must be just what the bases and the source imply."""
    targets, pruned = layout.targets, layout.pruned.items()
    if odd := [path for path in targets if path not in plan.bases]:
        raise damaged(f"`{at}.bases` lacks {name_paths(odd)}")
    if odd := [
        path
        for path in plan.bases
        if path not in targets and not any(is_listed(path, *scope) for scope in pruned)
    ]:
        raise damaged(f"`{at}.bases` has {name_paths(odd)}, which `$.options` do not reach")
    implied, flips, executable = set[tuple[object, ...]](), set(), set(plan.executable_bases)
    for path, base in plan.bases.items():
        file = targets.get(path)
        if base != (new := file.sha256 if file else None):
            kind = "add" if not base else "modify" if new else "delete"
            implied.add((path, kind, base, new, file and file.link))
        elif file and file.executable not in (None, path in executable):
            # It is listed only if the storage has modes.
            flips.add((path, "modify", base, new, None))
    listed = {(c.path, c.kind, c.base_sha256, c.sha256, c.link) for c in plan.changes}
    if odd := sorted({str(change[0]) for change in implied ^ (listed - flips)}):
        raise damaged(f"`{at}.changes` does not follow from the bases for {name_paths(odd)}")


def _literal(paths: Iterable[str]) -> list[str]:
    """In a plan, ``~`` is a name like any other."""
    return [f"./{path}" for path in paths]


def _contradiction(option: str) -> InvalidInputError:
    return InvalidInputError(f"{option} contradicts the plan; leave it out, or make a new plan")
