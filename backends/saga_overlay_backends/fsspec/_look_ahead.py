"""Asks in one round trip for all that a small batch is about to look at, one step after another.

It only fills the reader's sightings. What it guesses wrong costs a request, and changes no answer.
"""

from __future__ import annotations

import contextlib
import functools
import os.path
from collections.abc import Callable, Iterator
from typing import Final

from saga_overlay.backend import InvalidInputError, Outlook, ancestors, is_private
from saga_overlay_backends.fsspec._listings import KEYS_PER_REQUEST, MANY, are_siblings
from saga_overlay_backends.fsspec._ranges import FIRST
from saga_overlay_backends.fsspec._reads import Reader
from saga_overlay_backends.fsspec._remote import SMALL, RejectedError, Remote
from saga_overlay_backends.fsspec._sightings import sightings_of

#: Past this many, the listings that a large batch makes are the cheaper way.
_MOST_REQUESTS: Final = 64


def look_ahead(remote: Remote, reader: Reader, outlook: Outlook) -> None:
    def ask(request: Callable[[], object]) -> None:
        # If the answer turns out to be needed, it is asked for again, and the refusal counts.
        with contextlib.suppress(RejectedError, InvalidInputError):
            request()

    if len(requests := list(_requests(remote, reader, outlook))) <= _MOST_REQUESTS:
        remote.each(ask, requests, _MOST_REQUESTS)


def _requests(remote: Remote, reader: Reader, outlook: Outlook) -> Iterator[Callable[[], object]]:
    def listing(prefix: str, paths: int) -> None:
        keys, whole = remote.some(prefix, paths * KEYS_PER_REQUEST)
        if whole:
            sightings_of(reader).listed(prefix, keys)

    def unknown(*paths: str) -> list[str]:
        return [path for path in paths if not (is_private(path) or reader.has_met(path))]

    # One listing is likely to validate more reads than these.
    read = [path for path in outlook.read if path] if len(outlook.read) < MANY else []
    new = unknown(*outlook.replaced, *outlook.appended)
    parents = sorted({parent for path in new for parent in ancestors(path)} - {"", *outlook.leaves})
    for path in outlook.replaced:
        yield functools.partial(reader.glimpse, path, SMALL)
    for path in outlook.appended:
        # The file may be large, and then none of it has to pass through the client.
        yield functools.partial(reader.glimpse, path, FIRST)
    for path in dict.fromkeys([*read, *outlook.leaves, *parents]):
        yield functools.partial(reader.head, path)
    for stem in outlook.stems:
        yield functools.partial(listing, stem, 1)
    if len(new) >= MANY and are_siblings(new):
        yield functools.partial(listing, os.path.commonprefix(new), len(new))  # noqa: RUF071
        new = []
    for path in dict.fromkeys([*new, *parents, *unknown(*read)]):
        yield functools.partial(reader.directory, path)
