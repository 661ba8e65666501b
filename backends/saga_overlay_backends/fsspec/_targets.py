"""Turns a URL or a filesystem into a driver, a location without credentials, and a root."""

from __future__ import annotations

import importlib
import inspect
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final
from urllib.parse import unquote

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import tokenize

from saga_overlay.backend import (
    Adapter,
    Backend,
    InvalidInputError,
    OpenOptions,
    SagaError,
    StorageError,
    UnsupportedError,
    is_valid,
    redact,
)
from saga_overlay_backends.fsspec._backend import FsspecBackend
from saga_overlay_backends.fsspec._drivers import agents
from saga_overlay_backends.fsspec._drivers.adapted import Adapted
from saga_overlay_backends.fsspec._drivers.base import REFUSED, BucketDriver, Driver, memory_of
from saga_overlay_backends.fsspec._drivers.generic import Generic
from saga_overlay_backends.fsspec._remote import Remote


@dataclass(frozen=True)
class _Dialect:
    schemes: tuple[str, ...]
    #: As ``module:name``. The first is fsspec's, and the second is the driver.
    filesystem: str
    driver: str
    extra: str

    def load_driver(self) -> type[Driver]:
        driver: type[Driver] = _load(self, f"saga_overlay_backends.fsspec._drivers.{self.driver}")
        return driver


_DIALECTS: Final = (
    _Dialect(("s3", "s3a"), "s3fs.core:S3FileSystem", "s3:S3", "s3"),
    _Dialect(("az", "abfs", "abfss"), "adlfs.spec:AzureBlobFileSystem", "azure:Azure", "azure"),
    _Dialect(("gs", "gcs"), "gcsfs.core:GCSFileSystem", "gcs:GCS", "gcs"),
    _Dialect(("sftp", "ssh"), "fsspec.implementations.sftp:SFTPFileSystem", "sftp:SFTP", "sftp"),
)
_CACHES = re.compile(r"(?:(?:simplecache|filecache|blockcache|cached)(?:://)?::)+")
_PASSWORD = re.compile(r"(://[^/:@]*):([^/]*)@")
_UNESCAPED = re.compile(r"://[^/:@\[]*:(?![0-9]*(?:/|$))[^@]*[/#?][^@]*@")
_CACHE_OPTIONS: Final = ("cache_storage", "cache_check", "check_files", "expiry_time", "same_names")
_SECRET_NAME = re.compile("secret|key|token|pass|credential|connection_string|sas|auth", re.I)
_ENVIRONMENT: Final = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_", "FSSPEC_")
_CLIENTS: Final = 32

#: Making a client takes longer than a short transaction, so they are shared.
_clients: dict[str, Any] = {}
_inherited: list[object] = []
_lock = threading.Lock()


def _after_fork() -> None:
    global _clients, _lock
    _inherited.append(_clients)  # Closing them would close the parent's connections.
    _clients, _lock = {}, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def open_backend(target: Any, options: OpenOptions) -> Backend:
    """The entry point for an object, and for each scheme without one of its own."""
    if isinstance(target, Adapter):
        return _open_adapter(target, options)
    if not isinstance(target, str | fsspec.AbstractFileSystem):
        return _open_agent_backend(target, options)
    if isinstance(target, str) and target.lower().startswith(f"{agents.SCHEME}://"):
        raise InvalidInputError(
            f"{target!r} is in a deepagents backend, which no URL opens; "
            "pass that object to open_store(), and recover() there"
        )
    secrets = list(_secrets(options.storage_options))
    if isinstance(target, str):
        if _UNESCAPED.search(target):
            raise InvalidInputError(
                "the URL seems to hold a password with '/', '#' or '?' in it; "
                "pass credentials as storage options"
            )
        secrets += [text for _, word in _PASSWORD.findall(target) for text in (word, unquote(word))]
    elif options.storage_options:
        raise InvalidInputError("a filesystem has its options already; remove storage_options")

    def scrub(text: str) -> str:
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, "***")
        return redact(text)

    name = _PASSWORD.sub(r"\1@", target) if isinstance(target, str) else type(target).__name__
    try:
        fs, root = (
            _parse(target, options.storage_options) if isinstance(target, str) else (target, "")
        )
        fs, root = _unwrap(fs, root)
        secrets += _secrets(fs.storage_options)
        driver = None if isinstance(fs, LocalFileSystem) else _adapt(fs, root)
    except SagaError:
        raise
    except Exception as error:
        failure = _explain(error, scrub(name), scrub)
    else:
        if driver is None:
            return _open_local(root, options)
        location = redact(name) if "::" in name else _location(fs, driver.root, name)
        return FsspecBackend(Remote(driver, location, scrub, options.lease), options)
    raise failure


def _parse(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    if caches := _CACHES.match(url):
        # A cache would hide other writers' changes. Options may be nested, as for any chain.
        url = url[caches.end() :]
        url = url if "://" in url else f"file://{os.path.abspath(url)}"
        inner = url.partition("://")[0]
        others = {inner, *_CACHE_OPTIONS, *caches[0].replace("://", "").split("::")}
        options = {k: v for k, v in options.items() if k not in others} | options.get(inner, {})
    scheme, separator, rest = url.partition("://")
    url = f"{scheme.lower()}://{rest}" if separator else url
    dialect = next((d for d in _DIALECTS if scheme.lower() in d.schemes), None)
    if dialect is None:
        if not all(map(_wraps, url.split("::")[:-1])):
            raise InvalidInputError(
                "fsspec would cut this URL at '::', and open another place; "
                "for such a name, pass DirFileSystem(path, fs)"
            )
        fs, root = fsspec.core.url_to_fs(url, **options)
        return fs, root
    cls = _load(dialect, dialect.filesystem)
    host, slash, path = rest.partition("/")
    if dialect.extra != "sftp" and "?" in path:
        raise InvalidInputError(
            "a store's URL takes no '?'; pass credentials and settings as storage options"
        )
    if dialect.extra == "sftp" and path.partition("/")[0] == "~":
        raise InvalidInputError("SFTP does not expand '~'; give the directory's absolute path")
    if dialect.extra in ("s3", "gcs") and "@" in host:
        raise InvalidInputError("this URL takes no credentials; pass them as storage options")
    settings = cls._get_kwargs_from_urls(f"{scheme.lower()}://{host}/") | dict(options)
    root = slash + path if dialect.extra == "sftp" else f"{host.partition('@')[0]}/{path}"
    return _client(dialect, cls, (), settings), root


def _wraps(link: str) -> bool:
    """Whether this link of a chain is a filesystem that reads from the next one."""
    cls = fsspec.get_filesystem_class(link.partition("://")[0])
    takes = {name for base in cls.__mro__ for name in inspect.signature(base.__init__).parameters}
    return not takes.isdisjoint({"fo", "target_protocol", "target_options"})


def _unwrap(fs: Any, root: str) -> tuple[Any, str]:
    """A wrapper that only adds a prefix or a cache would hide the conditions beneath it."""
    while True:
        if isinstance(fs, DirFileSystem):
            fs, root = fs.fs, fs._join(root)
        elif isinstance(fs, CachingFileSystem):
            fs = fs.fs
        elif "sync_fs" in vars(fs):
            fs = fs.sync_fs
        else:
            return fs, root


def _adapt(fs: Any, root: str) -> Driver:
    lineage = {f"{cls.__module__}:{cls.__name__}" for cls in type(fs).__mro__}
    dialect = next((d for d in _DIALECTS if d.filesystem in lineage), None)
    if dialect is None:
        if fs.async_impl and fs.asynchronous:
            fs = _client(None, type(fs), fs.storage_args, fs.storage_options)
        return Generic(fs, fs._strip_protocol(root) or fs.root_marker)
    if not any(fs is client for client in list(_clients.values())):
        fs = _client(dialect, type(fs), fs.storage_args, fs.storage_options)
    driver = dialect.load_driver()
    names = [name for name in root.split("/") if name and name != "."]
    if ".." in names:
        raise InvalidInputError("a store's URL cannot contain '..'; name the place itself")
    if not issubclass(driver, BucketDriver):
        return driver(fs, "/" * root.startswith("/") + "/".join(names) or fs.ftp.normalize("."))
    if not names:
        raise InvalidInputError(
            "the target names no bucket; give a URL with one, or DirFileSystem('bucket/prefix', fs)"
        )
    return driver(fs, "/".join(names))


def _client(
    dialect: _Dialect | None, cls: type, args: tuple[Any, ...], options: Mapping[str, Any]
) -> Any:
    """One of our own, on fsspec's event loop: the user's may be bound to a loop or a thread."""
    options = {k: v for k, v in options.items() if k not in ("asynchronous", "loop")}
    environment = sorted(item for item in os.environ.items() if item[0].startswith(_ENVIRONMENT))
    token = tokenize(cls.__module__, cls.__name__, args, sorted(options.items()), environment)
    if (fs := _clients.get(token)) is not None and REFUSED in memory_of(fs):
        _clients.pop(token, None)  # The credentials may have been renewed where it read them.
    if (fs := _clients.get(token)) is None:
        if dialect is not None:
            options = dialect.load_driver().configure(options)
        fs = cls(*args, **{**options, "skip_instance_cache": True})
        with _lock:
            fs = _clients.setdefault(token, fs)
            if len(_clients) > _CLIENTS:
                del _clients[next(iter(_clients))]
    return fs


def _load(dialect: _Dialect, name: str) -> Any:
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except ImportError as error:
        raise UnsupportedError(
            f"{dialect.schemes[0]}:// needs {error.name or 'another package'}; "
            f"install it with: pip install 'saga-overlay[{dialect.extra}]'"
        ) from None


def _open_adapter(adapter: Adapter, options: OpenOptions) -> Backend:
    if unknown := sorted(options.storage_options.keys() - {"root"}):
        raise InvalidInputError(f"an adapter has no storage option {unknown[0]!r}, only 'root'")
    root = options.storage_options.get("root", "")
    if not isinstance(root, str) or ((root := root.strip("/")) and not is_valid(root)):
        raise InvalidInputError(f"root must be a prefix such as 'team/skills', not {root!r}")
    url = adapter.location
    if not (isinstance(url, str) and re.fullmatch(r"[\w+.-]+://[^/].*", url)):
        raise InvalidInputError(f"an adapter's location must be like 'acme://bucket', not {url!r}")
    location = redact(f"{url.rstrip('/')}/{root}".rstrip("/"))
    return FsspecBackend(Remote(Adapted(adapter, root), location, redact, options.lease), options)


def _open_agent_backend(backend: Any, options: OpenOptions) -> Backend:
    if any(cls.__module__.startswith("saga_overlay.") for cls in type(backend).__mro__):
        raise InvalidInputError("a SagaBackend is in a store already; open its target instead")
    if unknown := sorted(options.storage_options.keys() - {"root"}):
        raise InvalidInputError(f"a deepagents backend has no option {unknown[0]!r}, only 'root'")
    from deepagents.backends import FilesystemBackend
    from deepagents.backends.protocol import BackendProtocol

    # Found out later, this would leave a transaction that can be neither finished nor undone.
    writing = [] if options.read_only else ["upload_files", "delete"]
    for name in ["ls", "download_files", *writing]:
        if getattr(type(backend), name) is getattr(BackendProtocol, name):
            raise UnsupportedError(f"{type(backend).__name__} has no {name}(); implement it")
    driver = agents.Agents(backend, options.storage_options.get("root"))
    if type(backend) is FilesystemBackend:
        # Nothing stands between it and the directory, where far more can be promised.
        root = f"{backend.cwd}{driver.root}" if backend.virtual_mode else driver.root or "/"
        # A store that was begun through the protocol keeps its journals and history that way.
        if not os.path.isdir(f"{root}/.saga/open"):
            return _open_local(root, options)
    return FsspecBackend(Remote(driver, driver.location, redact, options.lease), options)


def _open_local(root: str, options: OpenOptions) -> Backend:
    """So that a directory has one protocol, however it is reached."""
    from saga_overlay_backends.local import LocalBackend

    if not root:
        raise InvalidInputError("the target names no directory; give its path")
    return LocalBackend(
        root, create=options.create, read_only=options.read_only, durable=options.durable
    )


def _location(fs: Any, root: str, given: str) -> str:
    scheme, separator, rest = given.partition("://")
    if not separator:
        schemes = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
        host = getattr(fs, "host", None)
        port = fs.storage_options.get("port")
        authority = f"{host}{f':{port}' if port else ''}" if isinstance(host, str) else ""
        return f"{schemes[0]}://{authority}{root}"
    trimmed = f"{scheme.lower()}://{rest.rstrip('/')}"
    return re.sub(r"(?<=[?&])([^=&]+)=[^&]*", r"\1=***", trimmed)


def _secrets(options: Any, secret: bool = False) -> Iterator[str]:
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from _secrets(value, secret or bool(_SECRET_NAME.search(str(name))))
    elif secret and isinstance(options, str) and options != "anon" and len(options) > 3:
        yield options
        yield from re.findall("(?:AccountKey|SharedAccessSignature)=([^;]+)", options)


def _explain(error: Exception, name: str, scrub: Callable[[str], str]) -> SagaError:
    cause = scrub(f"{type(error).__name__}: {error}")
    if isinstance(error, ImportError) or "Protocol not known" in cause:
        return UnsupportedError(
            f"cannot open {name!r}: {cause}; check the scheme, or install its fsspec package"
        )
    if isinstance(error, TypeError | ValueError | KeyError):
        return InvalidInputError(f"cannot open {name!r}: {cause}; check the storage options")
    return StorageError(
        f"cannot open {name!r}: {cause}; check the address, the credentials and the network"
    )
