"""Paths inside a store: relative, POSIX, and never leading out of the root."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final, TypeAlias

from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError

PathArg: TypeAlias = str | os.PathLike[str]

STATE_DIRECTORY: Final = ".saga"
#: Holds the private entries: files of the library's own, which transactions change like any other.
PRIVATE: Final = f"{STATE_DIRECTORY}/private"
#: Ends the name of each private entry, and of no directory of theirs.
ENTRY_SUFFIX: Final = ".entry"
#: Most paths are like this, and so in normal form and within every limit.
_PLAIN: Final = re.compile(rf"(?=.{{1,{limits.NAME_BYTES}}}$)\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


def check_prefix(given: object) -> str:
    """Return the normal form of a directory's path. The root is the empty string."""
    return normal_form(_not_home(_text(given)))


def check_path(given: object, *, new: bool = False) -> str:
    """Return the normal form of a file's path. It is ``new`` if the call may create the file."""
    if type(given) is str and _PLAIN.fullmatch(given):
        return given
    path, is_directory = check_entry(given, new=new)
    if is_directory:
        raise _refuse(_text(given), "ends as a directory's does; add the name of a file")
    return path


def check_entry(given: object, *, new: bool = False) -> tuple[str, bool]:
    """The normal form of a path below the root, and whether a final ``/`` asks for a directory."""
    text = _text(given)
    if path := normal_form(_not_home(text) if new else text):
        return path, text.endswith(("/", "/."))
    raise InvalidInputError(f"{given!r} is the store's root; name a file inside it")


def normal_form(text: str) -> str:
    """Takes each name literally, as one that was found in a storage is meant."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise _refuse(text, "is not valid UTF-8; rename it") from None
    if size > limits.PATH_BYTES:
        raise _refuse(text, f"is longer than {limits.PATH_BYTES} bytes; shorten it")
    if text.startswith("/"):
        raise _refuse(text, "is absolute; give a path relative to the store's root")
    if "\0" in text:
        raise _refuse(text, "contains a NUL character; remove it")
    names = [name for name in text.split("/") if name and name != "."]
    if len(names) > limits.PATH_DEPTH:
        raise _refuse(text, f"is more than {limits.PATH_DEPTH} levels deep; shorten it")
    for name in names:
        if name == "..":
            raise _refuse(text, "contains '..'; give a path that stays inside the store's root")
        if is_reserved(name):
            raise _refuse(text, f"uses the reserved name {STATE_DIRECTORY!r}; choose another")
        if size > limits.NAME_BYTES and len(name.encode()) > limits.NAME_BYTES:
            raise _refuse(text, f"has a name longer than {limits.NAME_BYTES} bytes; shorten it")
    return "/".join(names)


def expand_home(name: str) -> str:
    """A local path with ``~`` expanded as a shell does, in a form that nothing expands again."""
    if not _starts_at_home(name):
        return os.path.join(os.getcwd(), name) if os.path.normpath(name).startswith("~") else name
    if os.path.lexists(first := name.partition("/")[0]):
        raise InvalidInputError(
            f"{name!r} could start at a home directory or at the {first!r} in this one; "
            "give its absolute path"
        )
    return os.path.expanduser(name)


def is_valid(path: str) -> bool:
    """Whether a name that was found in a storage is a path in normal form."""
    try:
        return check_path(path) == path
    except InvalidInputError:
        return False


def escaped(text: str) -> str:
    """Text that JSON can hold, even if it names a file whose name is not valid UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def local_location(path: str) -> str:
    """Text that JSON can hold and that opens a local path again: a URL, unless it is UTF-8."""
    return path if escaped(path) == path else Path(path).absolute().as_uri()


def is_reserved(name: str) -> bool:
    """Whether a name could mean the state directory, also where letter case is ignored."""
    return name.casefold() == STATE_DIRECTORY


def is_private(path: str) -> bool:
    """Whether it is in the state directory, where no path of a user's can be."""
    return path.startswith(".saga/")


def is_blob(path: str) -> bool:
    """Whether it holds a draft's content. Its name is random, and it is written only once."""
    return is_private(path) and path.rpartition("/")[0].endswith("/blobs")


def is_private_entry(path: str) -> bool:
    """Whether a journal may name it, though it is in the state directory."""
    return re.fullmatch(rf"{re.escape(PRIVATE)}(/[a-z0-9][a-z0-9.-]*)*", path) is not None


def ancestors(path: str) -> Iterator[str]:
    """The directories above a path, nearest first, ending with the root."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def with_ancestors(paths: Iterable[str]) -> set[str]:
    """The paths and all directories above them. A directory that they share is visited once."""
    found: set[str] = set()
    for path in paths:
        while path not in found:
            found.add(path)
            path = path.rpartition("/")[0]
    return found


def is_within(path: str, prefix: str) -> bool:
    """Whether a path is the prefix itself or lies below it. No private entry is below the root."""
    return path == prefix or path.startswith(prefix + "/") if prefix else not is_private(path)


def join(prefix: str, path: str) -> str:
    return f"{prefix}/{path}" if prefix else path


def as_given(path: str, real: str, given: str) -> str:
    """What is below a link to a directory is named by way of that link."""
    if real == given or loosely(real) == loosely(given):
        return path
    return given if path == real else join(given, path[len(real) :].lstrip("/"))


def loosely(path: str) -> str:
    """The same for names that some file systems cannot tell apart."""
    return path.lower() if path.isascii() else unicodedata.normalize("NFD", path).casefold()


def _text(given: object) -> str:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str):
        raise InvalidInputError(f"a path must be a str, not {type(text).__name__}")
    return text


def _starts_at_home(text: str) -> bool:
    """Whether a shell would expand its first name: ``~``, or ``~`` and the name of a user."""
    if not text.startswith("~"):
        return False
    first = text.partition("/")[0]
    return first == "~" or (first.isprintable() and os.path.expanduser(first) != first)


def _not_home(text: str) -> str:
    if _starts_at_home(text):
        raise _refuse(
            text,
            "starts at a home directory; give a path relative to the store's root, "
            "or put './' in front if the name is meant as it stands",
        )
    return text


def _refuse(text: str, why: str) -> InvalidInputError:
    shown = repr(text) if len(text) <= 200 else f"{text[:200]!r}..."
    return InvalidInputError(f"the path {shown} {why}")
