"""What a symbolic link may hold, and where a path leads if its links are followed. No I/O."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Literal, TypeAlias, cast, get_args

from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError
from saga_overlay._model.paths import is_reserved, join

#: What an overlay does with the links of its source.
LinkPolicy: TypeAlias = Literal["auto", "keep", "follow", "skip", "refuse"]


class StrayLinkError(InvalidInputError):
    """A link cannot be followed, since it leads out of bounds or in a circle."""

    def __init__(self, link: str, why: str) -> None:
        super().__init__(f"the symbolic link {link!r} {why}, so it is not followed")
        self.link, self.why = link, why


def check_policy(given: object) -> LinkPolicy:
    if (name := given.lower() if isinstance(given, str) else given) not in get_args(LinkPolicy):
        choices = ", ".join(get_args(LinkPolicy))
        raise InvalidInputError(f"links must be one of {choices}, not {given!r}")
    return cast(LinkPolicy, name)


def is_link_target(text: str) -> bool:
    try:
        return 0 < len(text.encode()) <= limits.LINK_BYTES and "\0" not in text
    except UnicodeEncodeError:
        return False


def check_link_target(given: object) -> str:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not (isinstance(text, str) and is_link_target(text)):
        raise InvalidInputError(
            f"a link's target must be text of 1 to {limits.LINK_BYTES} bytes in UTF-8, without NUL"
        )
    return text


def follow(
    path: str,
    target_of: Callable[[str], str | None],
    *,
    last: bool = True,
    root: str | None = None,
    is_directory: Callable[[str], bool] = lambda _: True,
) -> str:
    """The path without links that names the same, found name by name as the kernel does.

    ``target_of`` gives a path's target if it is a link. Unless ``last``, a link at the end stays.
    An absolute target counts as inside if it begins with ``root``. A ``..`` may only follow what
    ``is_directory``.
    """
    real, rest, link, hops = "", path.split("/")[::-1], path, 0
    while rest:
        if (name := rest.pop()) in ("", "."):
            continue
        if name == "..":
            if not real:
                raise StrayLinkError(link, "leads out of the root")
            if not is_directory(real):
                raise StrayLinkError(link, f"goes by way of {real!r}, which is not a directory")
            real = real.rpartition("/")[0]
            continue
        if is_reserved(name):
            raise StrayLinkError(link, "leads into a state directory")
        step = join(real, name)
        if not (rest or last) or (target := target_of(step)) is None:
            real = step
            continue
        link, hops = step, hops + 1
        if hops > limits.LINK_HOPS:
            raise StrayLinkError(link, "leads in a circle, or through too many links")
        if target.startswith("/"):
            if root is None or not f"{target}/".startswith(top := os.path.join(root, "")):
                raise StrayLinkError(link, "leads out of the root")
            real, target = "", target[len(top) :]
        rest += target.split("/")[::-1]
    return real
