"""A plan, and its JSON. A plan that is read is untrusted input."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final, TypeVar, final

import msgspec

from saga_overlay._model import limits
from saga_overlay._model.digests import check_digest
from saga_overlay._model.errors import (
    InvalidInputError,
    NotFoundError,
    StorageError,
    UnsupportedError,
    redact,
)
from saga_overlay._model.links import LinkPolicy
from saga_overlay._model.paths import PathArg, check_path, expand_home, normal_form
from saga_overlay._model.results import Change

FORMAT: Final = 2

_T = TypeVar("_T")


@final
@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    """What applying an overlay would change, and all that this depends on.

    Get one from ``plan_overlay``. Its methods are plain, blocking calls.

    Attributes:
        digest: The source's digest.
        bases: The digest of each target file that would be written, kept or pruned, or ``None``
            where there is none.
        changes: What the apply would do. With ``skipped`` and ``unchanged``, it is as in a
            ``Commit``.
        into: The prefixes, or what a function gave for each source path. ``prune``, ``exclude``,
            ``links`` and ``zip_encoding`` are the other options.
        copies_links: The target holds no links, so those of the source are copied.
        source_commit: The commit that ``source_ref`` named, which the apply then takes.
        directories: The source's empty directories.
        executable: The executable bit of each source file that has a mode.
        executable_bases: The bases that are executable.
        store: Where the bases came from. The plan fits any store that has them.
        git_commit: The commit that ``git_ref`` named.
        joined: A plan for each further target. Apply it to as many, in the same order.
    """

    digest: str
    bases: Mapping[str, str | None] = field(repr=False)
    changes: tuple[Change, ...]
    into: tuple[str, ...] | Mapping[str, tuple[str, ...]]
    prune: bool
    exclude: tuple[str, ...]
    zip_encoding: str | None = None
    links: LinkPolicy = "auto"
    copies_links: bool = False
    source_commit: str | None = None
    directories: tuple[str, ...] = field(default=(), repr=False)
    executable: Mapping[str, bool] = field(repr=False)
    executable_bases: tuple[str, ...] = field(repr=False)
    store: str
    git_commit: str | None = None
    skipped: tuple[str, ...] = ()
    unchanged: int = 0
    joined: tuple[Plan, ...] = ()

    def to_json(self) -> str:
        """The text that ``save`` writes."""
        return json.dumps(to_builtins(self), indent=2) + "\n"

    @classmethod
    def from_json(cls, data: str | bytes) -> Plan:
        """Read a plan from its JSON. A damaged one raises ``InvalidInputError``."""
        return _parse(data.encode(errors="surrogatepass") if isinstance(data, str) else data)

    def save(self, path: PathArg) -> None:
        """Write it whole, or leave the file as it was. Blocks."""
        data, name = self.to_json().encode(), _file_name(path)
        try:
            if os.path.exists(name) and not os.path.isfile(name):
                Path(name).write_bytes(data)  # A pipe or a device must not be replaced.
            else:
                _replace(Path(os.path.realpath(name)), data)
        except OSError as error:
            raise StorageError(
                f"cannot save the plan as {redact(name)!r}: {error.strerror}; check the path"
            ) from error

    @classmethod
    def load(cls, path: PathArg) -> Plan:
        """Read a plan from a file, as ``from_json`` does."""
        name, data = _file_name(path), bytearray()
        what = f"the plan {redact(name)!r}"
        try:
            with open(name, "rb") as file:
                while chunk := file.read(1 << 20):
                    data += chunk
                    if len(data) > limits.PLAN_BYTES:
                        raise damaged(f"it is larger than {limits.PLAN_BYTES:,} bytes", what)
        except (FileNotFoundError, NotADirectoryError):
            raise NotFoundError(f"{what} does not exist; check the path") from None
        except IsADirectoryError:
            raise InvalidInputError(f"{what} is a directory; name the file") from None
        except OSError as error:
            raise StorageError(f"cannot read {what}: {error.strerror}; check it") from error
        return _parse(data, what)


class _Header(msgspec.Struct):
    format: int


class _Options(msgspec.Struct, omit_defaults=True):
    into: tuple[str, ...] | dict[str, tuple[str, ...]]
    prune: bool
    exclude: tuple[str, ...]
    zip_encoding: str | None = None
    #: Format 1 has none.
    links: LinkPolicy | None = None
    source_commit: str | None = None


class _Target(msgspec.Struct, kw_only=True):
    store: str
    git_commit: str | None = None
    #: In place of that among the options.
    into: tuple[str, ...] | dict[str, tuple[str, ...]] | None = None
    copies_links: bool = False
    directories: tuple[str, ...] = ()
    changes: tuple[Change, ...]
    unchanged: int = 0
    bases: dict[str, Any]
    executable_bases: tuple[str, ...]


class _Document(msgspec.Struct, kw_only=True):
    format: int
    digest: str
    options: _Options
    targets: list[_Target]
    executable: dict[str, bool]
    skipped: tuple[str, ...] = ()


def to_builtins(plan: Plan) -> Any:
    targets = [
        _Target(
            store=part.store,
            git_commit=part.git_commit,
            into=None if part.into == plan.into else _plain(part.into),
            copies_links=part.copies_links,
            directories=part.directories,
            changes=part.changes,
            unchanged=part.unchanged,
            bases=dict(part.bases),
            executable_bases=part.executable_bases,
        )
        for part in (plan, *plan.joined)
    ]
    into = _plain(plan.into)
    return msgspec.to_builtins(
        _Document(
            format=FORMAT,
            digest=plan.digest,
            options=_Options(
                into, plan.prune, plan.exclude, plan.zip_encoding, plan.links, plan.source_commit
            ),
            targets=targets,
            executable=dict(plan.executable),
            skipped=plan.skipped,
        )
    )


def _plain(
    into: tuple[str, ...] | Mapping[str, tuple[str, ...]],
) -> tuple[str, ...] | dict[str, tuple[str, ...]]:
    return dict(into) if isinstance(into, Mapping) else into


def check_plan(given: Plan | PathArg) -> Plan:
    """Load a path. An object is checked as a file is, since anyone can build one. Blocks."""
    if not isinstance(given, Plan):
        return Plan.load(given)
    try:
        data = json.dumps(to_builtins(given))
    except (TypeError, ValueError, AttributeError) as error:
        raise damaged(error) from None
    return Plan.from_json(data)


def damaged(why: object, what: str = "the plan") -> InvalidInputError:
    return InvalidInputError(f"{what} is damaged: {why}; make the plan again")


def _parse(data: bytes | bytearray, what: str = "the plan") -> Plan:
    try:
        # Given bytes, json sees for itself whether they are UTF-8, -16 or -32, with a BOM or not.
        raw = json.loads(data, object_pairs_hook=_unique)
        if isinstance(raw, dict) and "exit_code" in raw:
            raw = raw.get("plan", raw)  # The whole output of 'plan --json'.
        if not 1 <= (format := msgspec.convert(raw, _Header).format) <= FORMAT:
            raise UnsupportedError(
                f"{what} has the format {format}, and this release reads up to {FORMAT}; "
                "upgrade saga-overlay, or make the plan again"
            )
        document = msgspec.convert(raw, _Document)
        if not document.targets:
            raise ValueError("`$.targets` is empty")
        first, *others = [_checked(document, n) for n in range(len(document.targets))]
        return replace(first, joined=tuple(others))
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise damaged(redact(str(error)), what) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A reviewer might read the first of two values, where a parser takes the last."""
    if len(found := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {name!r} is there twice")
    return found


def _checked(document: _Document, place: int) -> Plan:
    options, target, at = document.options, document.targets[place], f"targets[{place}]"
    into = options.into if target.into is None else target.into
    if isinstance(into, dict):
        into = {
            _path(path, "options.into"): tuple(_path(to, "options.into") for to in targets)
            for path, targets in into.items()
        }
    elif not (into := tuple(_field(normal_form, p, "options.into") or "." for p in into)):
        raise ValueError("`$.options.into` is empty")
    return Plan(
        digest=check_digest(document.digest, "`$.digest`"),
        bases={
            _path(path, f"{at}.bases"): _digest(base, f"{at}.bases[{path!r}]")
            for path, base in target.bases.items()
        },
        changes=tuple(
            replace(
                change,
                path=_path(change.path, f"{at}.changes[{n}].path"),
                sha256=_digest(change.sha256, f"{at}.changes[{n}].sha256"),
                base_sha256=_digest(change.base_sha256, f"{at}.changes[{n}].base_sha256"),
            )
            for n, change in enumerate(target.changes)
        ),
        into=into,
        prune=options.prune,
        exclude=options.exclude,
        zip_encoding=options.zip_encoding,
        links=options.links or "auto",
        copies_links=target.copies_links,
        source_commit=options.source_commit,
        directories=tuple(_path(path, f"{at}.directories") for path in target.directories),
        executable={_path(path, "executable"): bit for path, bit in document.executable.items()},
        executable_bases=tuple(_path(p, f"{at}.executable_bases") for p in target.executable_bases),
        store=target.store,
        git_commit=target.git_commit,
        skipped=document.skipped,
        unchanged=target.unchanged,
    )


def _field(check: Callable[[str], _T], value: str, name: str) -> _T:
    try:
        return check(value)
    except InvalidInputError as error:
        raise ValueError(f"{str(error).rpartition('; ')[0] or error} - at `$.{name}`") from None


def _path(path: str, name: str) -> str:
    if _field(check_path, path, name) != path:
        raise ValueError(f"the path {path!r} is not in normal form - at `$.{name}`")
    return path


def _digest(value: object, name: str) -> str | None:
    return None if value is None else check_digest(value, f"`$.{name}`")


def _file_name(path: object) -> str:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name or "\0" in name:
        raise InvalidInputError("a plan is a Plan, or the path of its file")
    if name.endswith("/"):
        raise InvalidInputError(f"the plan {redact(name)!r} is a directory; name the file")
    return expand_home(name)


def _replace(path: Path, data: bytes) -> None:
    # In a directory, since a temporary file itself would not get the mode of a new file.
    with tempfile.TemporaryDirectory(".partial", ".plan-", path.parent) as folder:
        with open(temporary := Path(folder, "plan"), "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
