"""Opens whatever was given as a source."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Final, NamedTuple, TypeAlias

from saga_overlay._api.targets import (
    OpenTarget,
    directory_of,
    local_path,
    open_backend,
    shown,
    where,
)
from saga_overlay._changes.content import open_local
from saga_overlay._changes.refusals import not_a_file
from saga_overlay._model.errors import InvalidInputError, NotFoundError
from saga_overlay._model.paths import PathArg
from saga_overlay._overlay.commit import read_commit
from saga_overlay._overlay.directory import committed_copy, read_directory
from saga_overlay._overlay.download import Mirrors
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._overlay.mapping import Mapped
from saga_overlay._overlay.places import place_of
from saga_overlay._overlay.source import Overlay, read_overlay
from saga_overlay._overlay.spool import Spool
from saga_overlay._overlay.tree import Origin, Reader
from saga_overlay._private.folder import parse_ref
from saga_overlay._runtime.interrupts import io, look
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Backend, Kind, OpenOptions, temporary_file

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Source: TypeAlias = "PathArg | OpenTarget | AbstractFileSystem | Mapping[str, bytes]"

#: fsspec's name for a folder in an archive.
_IN_ARCHIVE: Final = re.compile(r"(?:zip|tar)://(.*?)::(.+)", re.DOTALL | re.IGNORECASE)


class _Archive(NamedTuple):
    origin: Origin
    #: Where it is, if that could be a store.
    directory: Backend | None
    name: str
    open: Callable[[], BinaryIO | Kind]
    #: The one in it that is the source.
    folder: str = ""


class Opener:
    """What a reader needs stays open until ``stack`` is closed."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        excludes: Excludes,
        zip_encoding: str | None,
        monitor: Monitor,
        mirrors: Mirrors,
    ) -> None:
        self._mirrors = mirrors
        self._stack, self._excludes, self._monitor = stack, excludes, monitor
        self._zip_encoding = zip_encoding
        try:
            "".encode("utf-8" if zip_encoding is None else zip_encoding)
        except (LookupError, TypeError, ValueError):
            raise InvalidInputError(
                f"zip_encoding must name an encoding, such as 'cp932', not {zip_encoding!r}"
            ) from None

    async def read(
        self, source: Source, options: Mapping[str, Any] | None, own: str | None
    ) -> Overlay:
        excludes, monitor = self._excludes, self._monitor
        found = await look(
            lambda: self._open(source, options), on_interrupt=monitor.stop, at=where(source)
        )
        if isinstance(found, _Archive):
            found = await self._unpack(found, own)
        if isinstance(found, Reader):
            return await io(
                lambda: read_overlay(found, excludes, monitor), on_interrupt=monitor.stop
            )
        origin = Origin(shown(found.location), place_of(found))
        new_spool, is_store = lambda: self._spool(origin), isinstance(source, OpenTarget)
        return await read_directory(
            found, new_spool, excludes, monitor, own, self._mirrors, is_store=is_store
        )

    async def read_commit(self, source: Source, ref: str) -> Overlay:
        def work() -> Overlay:
            if (folder := local_path(source)) is None:
                raise InvalidInputError("source_ref needs a folder of a local git repository")
            # No place, since what is written to the folder does not change the commit.
            spool = self._spool(Origin(str(folder)))
            read_commit(folder, ref, spool, self._excludes, self._monitor)
            return read_overlay(spool, self._excludes, self._monitor)

        return await io(work, on_interrupt=self._monitor.stop)

    def _open(
        self, source: Source, options: Mapping[str, Any] | None
    ) -> Reader | Backend | _Archive:
        """A directory is opened as a backend. Blocks."""
        if not isinstance(options, Mapping | None):
            raise InvalidInputError("source_options must be a mapping")
        if isinstance(source, str) and (archive := self._folder_in_archive(source, options or {})):
            return archive
        path = directory_of(source)
        if options and (path or isinstance(source, Mapping | OpenTarget)):
            raise InvalidInputError("only a source at a URL takes storage options; remove them")
        if isinstance(source, Mapping):
            return Mapped(source, self._excludes)
        if parse_ref(source) or (isinstance(source, OpenTarget) and source._open_draft()):
            raise InvalidInputError("a draft is no source; commit it, or pass its snapshot()")
        if isinstance(source, OpenTarget):
            return source._open_backend()
        if path is not None:
            return self._local(path, shown(source))
        fsspec = sys.modules.get("fsspec")
        is_url = isinstance(source, str) and source != "" and "\0" not in source
        if not (is_url or (fsspec and isinstance(source, fsspec.AbstractFileSystem))):
            raise InvalidInputError(
                "the source must be the path or URL of a folder or an archive, "
                "an open store, an fsspec filesystem, or a mapping from paths to bytes"
            )
        return self._remote(source, options or {})

    def _folder_in_archive(self, url: str, options: Mapping[str, Any]) -> _Archive | None:
        """fsspec would read it without modes or links, and with no limits."""
        if (parts := _IN_ARCHIVE.fullmatch(url)) is None or options.keys() & {"zip", "tar"}:
            return None
        folder, location = parts.groups()
        # For one link of a chain, fsspec takes the options under the name of its protocol.
        own = options if "::" in location else options.get(location.partition("://")[0], options)
        found = self._open(location, own)
        if not isinstance(found, _Archive):
            raise InvalidInputError(
                f"{shown(location)!r} is not an archive; name the folder itself"
            )
        return found._replace(folder=folder)

    def _local(self, path: Path, name: str) -> Backend | _Archive:
        if path.is_dir():
            return self._directory(path, {})
        if not path.exists():
            if (file := next((up for up in path.parents if up.is_file()), None)) is None:
                raise _missing(name)
            archive = self._local(file, name)
            assert isinstance(archive, _Archive)
            return archive._replace(folder=path.relative_to(file).as_posix())
        if not path.is_file():
            raise not_a_file(str(path), Kind.OTHER)
        origin = Origin(str(path), path, is_file=True)
        # Whoever may not list its directory may still read the file.
        listable = os.access(path.parent, os.R_OK)
        directory = self._directory(path.parent, {}) if listable else None
        return _Archive(origin, directory, path.name, lambda: open_local(str(path), follow=True))

    def _remote(self, source: object, options: Mapping[str, Any]) -> Backend | _Archive:
        try:
            return self._directory(source, options)
        except NotFoundError:
            return self._remote_file(source, options)

    def _directory(
        self, source: object, options: Mapping[str, Any], *, must_exist: bool = True
    ) -> Backend:
        backend = _read_only(source, options, must_exist=must_exist)
        return self._stack.enter_context(contextlib.closing(backend))

    def _remote_file(self, url: object, options: Mapping[str, Any]) -> _Archive:
        parts = re.fullmatch(r"([^?]*/)([^/?]+(?:\?.*)?)", url) if isinstance(url, str) else None
        if parts is None:
            raise _missing(shown(url))
        # A web server need not show the directory of a file that it serves.
        parent, name = self._directory(parts[1], options, must_exist=False), parts[2]
        origin = Origin(shown(url), place_of(parent) / name.partition("?")[0], is_file=True)
        return _Archive(origin, None if "?" in name else parent, name, lambda: parent.open(name))

    async def _unpack(self, archive: _Archive, own: str | None) -> Reader:
        from saga_overlay._overlay.unpacking import unpack  # Slow to import, and seldom needed.

        def work() -> Reader:
            if isinstance(file := copy or archive.open(), Kind):
                raise _missing(archive.origin.name)
            with file:
                spool = self._spool(archive.origin)
                unpack(
                    file, archive.folder, spool, self._excludes, self._zip_encoding, self._monitor
                )
                return spool

        def new_file() -> BinaryIO:
            return self._stack.enter_context(temporary_file())

        copy = archive.directory and await committed_copy(
            archive.directory, archive.name, new_file, self._monitor, own
        )
        return await look(work, on_interrupt=self._monitor.stop, at=archive.origin.name)

    def _spool(self, origin: Origin) -> Spool:
        return self._stack.enter_context(contextlib.closing(Spool(origin)))


def _read_only(target: object, options: Mapping[str, Any], *, must_exist: bool) -> Backend:
    how = OpenOptions(create=not must_exist, read_only=True, storage_options=options)
    return open_backend(target, how)


def _missing(name: str) -> NotFoundError:
    return NotFoundError(f"the source {name!r} does not exist; check the path")
