"""Checks of the arguments that several calls share."""

import inspect
import re
from collections.abc import Iterable
from datetime import timedelta

from saga_overlay._changes.lines import is_utf8
from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError, NotFoundError
from saga_overlay._model.paths import check_prefix


def check_transaction_options(label: object, wait_timeout: object, on_event: object) -> None:
    if label is not None and not (isinstance(label, str) and len(label) <= limits.LABEL_CHARS):
        raise InvalidInputError(f"label must be text of at most {limits.LABEL_CHARS} characters")
    if isinstance(label, str) and not is_utf8(label):
        raise InvalidInputError("label is not valid UTF-8; change it")
    if not (isinstance(wait_timeout, int | float) and wait_timeout >= 0):
        raise InvalidInputError(f"wait_timeout must be seconds, 0 or more, not {wait_timeout!r}")
    check_on_event(on_event)


def check_id(id: object) -> str:
    if not isinstance(id, str):
        raise InvalidInputError(f"id must be a transaction's id, not {type(id).__name__}")
    if not re.fullmatch("[0-9a-f]{24}", name := id.strip().lower()):
        raise NotFoundError(
            f"no transaction {id[:64]!r} is pending or in the history; an id is 24 hex digits"
        )
    return name


def check_name(name: object, what: str) -> str:
    """That of a draft, or a key."""
    if not (isinstance(name, str) and name.strip() and len(name) <= limits.LABEL_CHARS):
        raise InvalidInputError(
            f"a {what} must be text that is not blank, of at most {limits.LABEL_CHARS} characters"
        )
    if not is_utf8(name):
        raise InvalidInputError(f"the {what} is not valid UTF-8; change it")
    return name


def check_paths(paths: object) -> list[str] | None:
    """Files or directories. One path need not be in a list."""
    if paths is None:
        return None
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    given = list(paths) if isinstance(paths, Iterable) and several else [paths]
    if not given:
        raise InvalidInputError("the list of paths is empty; name one, or pass none for all")
    if "" in given:
        raise InvalidInputError("one of the paths is empty; name a file, or '.' for all")
    return sorted(set(map(check_prefix, given)))


def check_age(age: object, name: str) -> float | None:
    seconds = age.total_seconds() if isinstance(age, timedelta) else age
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and seconds >= 0):
        raise InvalidInputError(f"{name} must be seconds or a timedelta, 0 or more, not {age!r}")
    return seconds


def check_count(count: object, name: str) -> None:
    if count is not None and not (type(count) is int and count >= 0):
        raise InvalidInputError(f"{name} must be a whole number, 0 or more, not {count!r}")


def check_on_event(on_event: object) -> None:
    if on_event is not None and (not callable(on_event) or inspect.iscoroutinefunction(on_event)):
        raise InvalidInputError("on_event must be a plain function of one argument, not async")


def check_ttl(ttl: object) -> float:
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    if isinstance(seconds, bool) or not (
        isinstance(seconds, int | float) and 0 < seconds <= limits.TTL_SECONDS
    ):
        raise InvalidInputError(
            f"ttl must be positive seconds or a timedelta, at most ten years, not {ttl!r}"
        )
    return seconds
