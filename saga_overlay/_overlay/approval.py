"""Holds a source, its options and a store to what a plan says. No I/O."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

import msgspec

from saga_overlay._changes.reads import is_listed
from saga_overlay._model.errors import IntegrityError, InvalidInputError, name_paths, stale_plan
from saga_overlay._model.paths import check_prefix, is_within, normal_form
from saga_overlay._model.plans import Plan, damaged
from saga_overlay._overlay.excludes import LITTER, Excludes
from saga_overlay._overlay.layout import Into, Layout, several
from saga_overlay._overlay.source import Overlay, is_executable
from saga_overlay.backend import Entry, Kind


def check_targets(plan: Plan, given: int) -> None:
    if given != 1 + len(plan.joined):
        stores = name_paths([part.store for part in (plan, *plan.joined)])
        raise InvalidInputError(
            f"the plan is for {stores}; give as many targets, in that order, or make a new plan"
        )


def each_target(layout: Layout, targets: int) -> list[Layout]:
    """The layout once for each target, with the part of the plan that is about that one."""
    if (plan := layout.plan) is None:
        return [layout] * targets
    return [dataclasses.replace(layout, plan=part) for part in (plan, *plan.joined)]


def check_options(
    plan: Plan, into: Into, prune: bool, excludes: Excludes, expect_digest: str | None
) -> None:
    """An option that is left at its default comes from the plan."""
    if not callable(into) and into != "":
        given = {check_prefix(prefix) or "." for prefix in several(into)}
        if isinstance(plan.into, Mapping) or given != set(plan.into):
            raise _contradiction("into")
    if prune and not plan.prune:
        raise _contradiction("prune")
    if excludes.patterns and excludes.patterns != Excludes(plan.exclude).patterns:
        raise _contradiction("exclude")
    if expect_digest not in (None, plan.digest):
        raise _contradiction("expect_digest")


def approved_excludes(plan: Plan) -> Excludes:
    """A plan that names a ``.env`` file without asking for it was made when none was skipped."""
    excludes, named = Excludes(plan.exclude), [*plan.executable]
    if isinstance(plan.into, Mapping):
        named += plan.into
    else:
        prefixes = sorted(map(normal_form, plan.into), key=len, reverse=True)
        named += [
            next((path[len(p) :].lstrip("/") for p in prefixes if is_within(path, p)), "")
            for part in (plan, *plan.joined)
            for path in part.bases
            if ".env" in path
        ]
    if any(".env" in path and excludes.match(path, directory=False) for path in named):
        return Excludes(plan.exclude, LITTER)
    return excludes


def approved_layout(plan: Plan, overlay: Overlay, into: Into) -> Layout:
    """The layout of an overlay that has the plan's digest."""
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
    overlay, routes = dataclasses.replace(overlay, files=files), plan.into
    if isinstance(routes, Mapping):
        layout = Layout.of(overlay, lambda path: _literal(routes.get(path, ())), plan.prune)
    else:
        layout = Layout.of(overlay, _literal(routes), plan.prune)
    if callable(into) and Layout.of(overlay, into, False).targets != layout.targets:
        raise _contradiction("into")
    for n, part in enumerate((plan, *plan.joined)):
        _check_consistency(part, layout, f"$.targets[{n}]")
    return dataclasses.replace(layout, plan=plan)


def check_bases(plan: Plan, stored: Mapping[str, Entry], unwanted: Iterable[str]) -> None:
    missing, drifted, executable = [], [], set(plan.executable_bases)
    unexpected = [path for path in unwanted if path not in plan.bases]
    for path, base in plan.bases.items():
        entry = stored[path]
        if base is None:
            if entry.kind in (Kind.FILE, Kind.OTHER):
                unexpected.append(path)
        elif entry.kind is Kind.MISSING:
            missing.append(path)
        elif entry.sha256 != base or is_executable(entry) not in (None, path in executable):
            drifted.append(path)
    if missing or unexpected or drifted:
        raise stale_plan(plan.store, missing, unexpected, drifted)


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
            implied.add((path, "add" if not base else "modify" if new else "delete", base, new))
        elif file and file.executable not in (None, path in executable):
            flips.add((path, "modify", base, new))  # Listed only if the storage has modes.
    listed = {(c.path, c.kind, c.base_sha256, c.sha256) for c in plan.changes}
    if odd := sorted({str(change[0]) for change in implied ^ (listed - flips)}):
        raise damaged(f"`{at}.changes` does not follow from the bases for {name_paths(odd)}")


def _literal(paths: Iterable[str]) -> list[str]:
    """In a plan, ``~`` is a name like any other."""
    return [f"./{path}" for path in paths]


def _contradiction(option: str) -> InvalidInputError:
    return InvalidInputError(f"{option} contradicts the plan; leave it out, or make a new plan")
