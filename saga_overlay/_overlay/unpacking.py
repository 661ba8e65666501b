"""Unpacks an archive, which is untrusted, into a spool. Everything here blocks."""

from __future__ import annotations

import contextlib
import itertools
import operator
import re
from collections.abc import Iterator
from typing import BinaryIO

from saga_overlay._changes.content import CHUNK
from saga_overlay._model import limits
from saga_overlay._model.errors import InvalidInputError, NotFoundError, SagaError, name_paths
from saga_overlay._overlay.archives import Member, check_size, members_of
from saga_overlay._overlay.excludes import Excludes
from saga_overlay._overlay.spool import Spool
from saga_overlay._overlay.tree import Names
from saga_overlay._runtime.monitor import Monitor
from saga_overlay.backend import Kind


def unpack(
    file: BinaryIO,
    folder: str,
    spool: Spool,
    excludes: Excludes,
    zip_encoding: str | None,
    monitor: Monitor,
) -> None:
    """Only what is below ``folder`` in the archive."""
    spool.zip_encoding = zip_encoding
    try:
        _Unpacker(file, folder, spool, excludes, monitor).run()
    except SagaError:
        raise
    except Exception as error:
        # The parsers and decompressors raise a dozen types at damaged input.
        raise InvalidInputError(
            f"the archive {spool.origin.name!r} is damaged ({str(error)[:200]!r}); "
            "fetch or make it again"
        ) from error


class _Unpacker:
    def __init__(
        self, file: BinaryIO, folder: str, spool: Spool, excludes: Excludes, monitor: Monitor
    ) -> None:
        self._file, self._spool, self._monitor = file, spool, monitor
        self._source = spool.origin.name
        self._folder = _parts(folder)
        self._names = Names(self._source, excludes)
        #: By the name of an entry: its path in the source, and the hard links that await it.
        self._unpacked: dict[str, str] = {}
        self._awaited: dict[str, list[str]] = {}
        self._symbolic: dict[str, str] = {}

    def run(self) -> None:
        #: By depth: the names that are there in place of the one that leads to the folder.
        beside: dict[int, set[str]] = {}
        found = not self._folder
        for member in self._members():
            name = member.name.replace("\\", "/")
            if re.match("[A-Za-z]:/", name):
                raise self._names.refuse(member.name, "leads out of the source")
            if member.kind is Kind.LINK and member.target is not None:
                self._symbolic[_key(name)] = member.target
            if not self._folder:
                self._add(name, member)
            elif (parts := _parts(name))[: len(self._folder)] == self._folder:
                inner = "/".join(parts[len(self._folder) :])
                if inner or member.kind is Kind.DIRECTORY:
                    found = True
                    self._add(inner, member)
                else:
                    beside[len(parts)] = set()
            else:
                shared = sum(itertools.takewhile(bool, map(operator.eq, parts, self._folder)))
                beside.setdefault(shared, set()).update(parts[shared : shared + 1])
        if not found:
            raise self._no_folder(beside)
        if self._awaited:
            self._fetch_awaited()
        self._spool.tree = self._names.tree()

    def _no_folder(self, beside: dict[int, set[str]]) -> NotFoundError:
        depth = max(beside, default=0)
        reached, names = "/".join(self._folder[:depth]), sorted(beside.get(depth, ()))
        why = f"{reached or '.'!r} in it " + (
            f"has {name_paths(names)}" if names else "is no folder"
        )
        return NotFoundError(
            f"the archive {self._source!r} has no folder {'/'.join(self._folder)!r}: {why}"
        )

    def _members(self) -> Iterator[Member]:
        self._file.seek(0)
        encoding = self._spool.zip_encoding or "UTF-8"
        with contextlib.ExitStack() as stack:
            members = members_of(self._file, self._source, encoding, stack, self._monitor)
            for count, member in enumerate(self._monitor.watch(members)):
                if count == limits.ARCHIVE_ENTRIES:
                    raise InvalidInputError(
                        f"{self._source!r} has more than {count:,} entries; split it"
                    )
                yield member

    def _add(self, name: str, member: Member) -> None:
        kind, target = member.kind, member.target
        if kind is Kind.FILE and target is not None and _key(target) in self._symbolic:
            kind, target = Kind.LINK, self._symbolic[_key(target)]
        if kind is Kind.LINK and target is None:
            with member.open() as reader:
                target = reader.read(limits.LINK_BYTES + 1).decode(errors="surrogateescape")
        if (path := self._names.add(name, kind, target or "")) is None or kind is Kind.LINK:
            return
        if member.permissions:
            self._spool.modes[path] = member.permissions
        if kind is Kind.FILE and target is None:
            self._store(path, member)
            self._unpacked[_key(member.name)] = path
        elif target is not None and (original := self._unpacked.get(_key(target))):
            self._share(path, original)
        elif target is not None:
            self._awaited.setdefault(_key(target), []).append(path)

    def _fetch_awaited(self) -> None:
        """The content of these hard links is in entries that were passed over."""
        for member in self._members():
            has_content = member.kind is Kind.FILE and member.target is None
            if has_content and (paths := self._awaited.pop(_key(member.name), None)):
                self._store(paths[0], member)
                for path in paths[1:]:
                    self._share(path, paths[0])
        for paths in self._awaited.values():
            raise self._names.refuse(paths[0], "is a hard link to no file of the archive")

    def _store(self, path: str, member: Member) -> None:
        def content() -> Iterator[bytes]:
            with member.open() as reader:
                while chunk := reader.read(CHUNK):
                    check_size(self._spool.size + len(chunk), self._source)
                    yield chunk

        check_size(self._spool.size + member.size, self._source)
        self._spool.add(path, self._monitor.watch(content()))

    def _share(self, path: str, original: str) -> None:
        """A copy, so that it counts towards the limit as it will in the store."""
        size, _, content = self._spool.read(original)
        check_size(self._spool.size + size, self._source)
        self._spool.add(path, self._monitor.watch(content))


def _parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part and part != "."]


def _key(name: str) -> str:
    return "/".join(_parts(name.replace("\\", "/")))
