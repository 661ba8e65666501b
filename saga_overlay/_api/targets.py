"""Says what a path or URL means, and finds its backend by entry point."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, Protocol, TypeAlias, TypedDict
from urllib.parse import unquote

from saga_overlay._model.errors import InvalidInputError, UnsupportedError, redact
from saga_overlay._model.paths import PathArg, expand_home, local_location
from saga_overlay._model.steps import Step
from saga_overlay._private.folder import Folder
from saga_overlay.backend import Adapter, Backend, OpenOptions

_GROUP: Final = "saga_overlay.backends"
#: The entry point for a filesystem or an agent's backend, and for schemes that have none.
_ANY: Final = "fsspec"
_WORD: Final = "[A-Za-z][A-Za-z0-9+.-]*"
#: A URL, or one of fsspec's chains, such as ``simplecache::s3://bucket`` or ``simplecache::/data``.
_URL: Final = re.compile(f"(?:{_WORD}::)*{_WORD}://|(?i:file):/|(?:simple|file|block)cache::/")
#: A user and a password, even one with an unescaped ``/`` or ``?``. Not a host and a port.
_LOGIN: Final = re.compile(r"(?<=://)[^/:@\[]*:(?!:|[0-9]*[/?])[^@]*(?=@)")


class OpenTarget:
    """A target that is open already, such as a store."""

    def _open_backend(self) -> Backend:
        """Any thread may call it, and use the result."""
        raise NotImplementedError

    def _open_draft(self) -> Folder | None:
        """Which draft it is, if it is one."""
        raise NotImplementedError


class _FileSystem(Protocol):
    """An fsspec filesystem, described here so that fsspec is imported only where it is used."""

    def pipe_file(self, path: Any, value: Any, /) -> Any: ...


class _AgentBackend(Protocol):
    """A deepagents backend, described here because deepagents is optional."""

    def upload_files(self, files: Any, /) -> Any: ...


Target: TypeAlias = PathArg | OpenTarget | Backend | Adapter | _FileSystem | _AgentBackend
"""Whatever can be opened as a store.

That is a path, an fsspec URL or filesystem, a deepagents backend, an ``Adapter``, a ``Backend``, an
open ``Store``, or a ``Draft`` or its ``ref``.
"""


class StoreOptions(TypedDict, total=False):
    """The keyword arguments of :func:`open_store`."""

    storage_options: Mapping[str, Any] | None
    steps: Iterable[Step]
    require: str | Iterable[str]
    create: bool
    read_only: bool
    durable: bool
    follow_links: bool
    lease: float


def open_backend(target: object, options: OpenOptions) -> Backend:
    """Blocks."""
    if (fsspec := sys.modules.get("fsspec")) and isinstance(target, fsspec.AbstractFileSystem):
        return _opener(_ANY)(target, options)
    protocol = sys.modules.get("deepagents.backends.protocol")
    if isinstance(target, Adapter) or (protocol and isinstance(target, protocol.BackendProtocol)):
        return _opener(_ANY)(target, options)
    if (path := local_path(target)) is not None:
        return _opener("file")(str(path), options)
    name = os.fspath(target) if isinstance(target, os.PathLike) else target
    if not isinstance(name, str):
        raise InvalidInputError(
            "a target is a path, a URL, an fsspec filesystem, an Adapter, a Backend or a Store, "
            f"not {type(target).__name__}"
        )
    if not name or "\0" in name:
        raise InvalidInputError(f"the target {name!r} is not a path; use '.' for this directory")
    chain, _, last = name.rpartition("::")
    if chain and last.lower().startswith("file:/"):
        name = f"{chain}::file://{os.path.abspath(_from_file_url(last))}"
    scheme = name.partition("://")[0]
    return _opener(_ANY if "::" in scheme else scheme.lower())(name, options)


def local_path(given: object) -> Path | None:
    """The path that a path or a ``file://`` URL means. One that could mean two is refused."""
    name = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(name, str) or not name or "\0" in name:
        return None
    if _is_url(given):
        return Path(_from_file_url(name)) if name.lower().startswith("file:/") else None
    if scheme := re.match(f"{_WORD}:/", name):
        # pathlib makes this of a URL.
        raise InvalidInputError(
            f"a path that starts with {scheme[0]!r} may be a mangled URL; "
            "give the URL as a str, with '://', or the folder by its absolute path"
        )
    if isinstance(given, str) and (link := re.match(f"({_WORD})::", name)):
        from fsspec import available_protocols

        if link[1] in available_protocols():
            raise InvalidInputError(
                f"{redact(name)!r} could be a folder or a chain of fsspec; "
                "put './' in front of a folder, or end a chain with a URL"
            )
    return Path(expand_home(name))


def directory_of(given: object) -> Path | None:
    """The real path that a path or a ``file://`` URL names. Blocks."""
    path = local_path(given)
    return path and Path(os.path.realpath(path))


def shown(given: object) -> str:
    """A source or target as a message or a plan may name it."""
    if not isinstance(given, str | os.PathLike):
        return type(given).__name__
    name = str(os.fspath(given))
    if not _is_url(name):
        return local_location(name)
    return redact(re.sub(r"\?.*", "?***", _LOGIN.sub("***", name), flags=re.DOTALL))


def where(given: object) -> str:
    """Where the work of opening a source or target may have to wait."""
    is_plain = isinstance(given, str | os.PathLike | Mapping)
    return shown(given) if is_plain else f"{type(given).__name__}://"


def share_options(
    roots: Sequence[Path | None], options: Mapping[str, Any] | None
) -> list[Mapping[str, Any] | None]:
    """Storage options go to the targets that are not directories. If all are, those refuse them."""
    return [options if root is None or all(roots) else None for root in roots]


def _is_url(given: object) -> bool:
    return isinstance(given, str) and _URL.match(given) is not None


def _from_file_url(url: str) -> str:
    """As RFC 8089 has it, and fsspec's ``file://./x`` and ``file://~/x``, which name no host."""

    def refuse(why: str) -> InvalidInputError:
        return InvalidInputError(f"the URL {shown(url)!r} {why}, or give a plain path")

    text = url[len("file:") :]
    if text.startswith("//"):
        host, slash, rest = text[2:].partition("/")
        if host.lower() in ("", "localhost"):
            text = slash + rest
        elif host in (".", "..", "~"):
            text = text[2:]
        else:
            raise refuse("names a host; write 'file:///' and the absolute path")
    if "?" in text or "#" in text:
        raise refuse("has a query or a fragment; in a name, write '?' as %3F and '#' as %23")
    path = unquote(text, errors="surrogateescape")
    if not path or "\0" in path:
        raise refuse("names no path; write 'file:///' and the absolute path")
    if path != text and os.path.lexists(text) and not os.path.lexists(path):
        raise refuse(f"means {path!r}, but what exists is {text!r}; write '%' as %25")
    return expand_home(path)


@functools.cache
def _opener(scheme: str) -> Callable[[Any, OpenOptions], Backend]:
    from importlib.metadata import entry_points

    installed = entry_points(group=_GROUP)
    name = scheme if scheme in installed.names else _ANY
    if name not in installed.names:
        raise UnsupportedError("no backend is installed; install saga-overlay with pip")
    opener: Callable[[Any, OpenOptions], Backend] = installed[name].load()
    return opener
