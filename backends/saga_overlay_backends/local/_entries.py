"""Tells what is at a name, and whether it still is what it was."""

import hashlib
import os
import stat
import time
from typing import Final

from msgspec.structs import replace

from saga_overlay.backend import LEAVES, MISSING, Entry, Kind, Tick, link_entry, no_tick, sample_of
from saga_overlay_backends.local import _metadata as metadata
from saga_overlay_backends.local._system import SAFELY, Place, opened
from saga_overlay_backends.local._version import (
    BARE,
    RACY,
    Version,
    has_signature,
    has_stamp,
    signature,
)

CHUNK: Final = 1 << 20
#: Up to this size a file is hashed again where it matters most, whatever its timestamps say.
_SMALL: Final = 64 << 10


_KINDS: Final = {stat.S_IFREG: Kind.FILE, stat.S_IFDIR: Kind.DIRECTORY, stat.S_IFLNK: Kind.LINK}


def kind_of(mode: int) -> Kind:
    return _KINDS.get(stat.S_IFMT(mode), Kind.OTHER)


def is_racy(stamp: int, now: int) -> bool:
    """Whether a write at ``now`` could get the same timestamp, and so go unnoticed."""
    granularity = 2_000_000_000 if stamp % 1_000_000_000 == 0 else 20_000_000
    return now - stamp <= granularity


def is_inode(status: os.stat_result, entry: Entry) -> bool:
    return entry.version.startswith(f"{status.st_ino}:")


def same_inode(one: Entry, other: Entry) -> bool:
    return Version.of(one).inode == Version.of(other).inode


def is_moved_file(status: os.stat_result, entry: Entry) -> bool:
    """A file that moves as itself is known by its inode, since its writer may go on writing."""
    return entry.moved is not None and stat.S_ISREG(status.st_mode) and is_inode(status, entry)


def untouched(status: os.stat_result, entry: Entry, in_place: bool) -> bool:
    """Whether ``stat`` shows no change.

    Only the ctime shows new attributes, which a change in place cannot lose. It also moves when
    another name of the inode is changed.
    """
    if entry.moved is not None:
        return is_moved_file(status, entry)
    ignores_ctime = in_place or status.st_nlink > 1 or entry.shared
    return has_signature(entry, status) if ignores_ctime else has_stamp(entry, status)


def has_only(entry: Entry, status: os.stat_result) -> bool:
    """Whether ``entry`` has no metadata but this mode and owner, while it is :func:`untouched`."""
    version = Version.of(entry)
    return version.bare and version.has_access_of(status) and not entry.shared


def describe(
    place: Place, *, digest: bool = True, known: Entry | None = None, tick: Tick = no_tick
) -> Entry:
    now, status = time.time_ns(), place.stat()
    if status is None:
        return MISSING
    kind, sha256, size = kind_of(status.st_mode), None, status.st_size
    if kind not in LEAVES:
        return Entry(kind=kind)
    version = f"{signature(status)}{status.st_ctime_ns}"
    if kind is Kind.LINK:
        return _describe_link(place, version, shared=status.st_nlink > 1)
    if (
        known is not None
        and known.sha256 is not None
        and known.version.removesuffix(BARE) == version
    ):
        return known
    if digest:
        try:
            descriptor = place.open()
        except FileNotFoundError:
            return MISSING
        try:
            sha256, size = hash_file(descriptor, size, tick)
            version += BARE * metadata.is_bare(descriptor)
        finally:
            os.close(descriptor)
    return Entry(
        kind=kind,
        size=size,
        sha256=sha256,
        mode=stat.S_IMODE(status.st_mode),
        version=version + RACY * (digest and is_racy(status.st_ctime_ns, now)),
        shared=status.st_nlink > 1,
    )


def _describe_link(place: Place, version: str, *, shared: bool) -> Entry:
    if (target := place.read_link()) is None:
        return describe(place)
    try:
        return replace(link_entry(target), version=version, shared=shared)
    except UnicodeEncodeError:  # No journal could hold its target.
        return Entry(kind=Kind.OTHER)


def digest_only(directory: int, name: str) -> Entry | None:
    """For a reader, which needs no version: a small file's entry at half the cost, or ``None``."""
    try:
        status = os.stat(name, dir_fd=directory, follow_symlinks=False)
        size, mode = status.st_size, status.st_mode
        if size >= CHUNK or not stat.S_ISREG(mode):
            return None
        descriptor = os.open(name, SAFELY, dir_fd=directory)
    except FileNotFoundError:
        return MISSING
    except BlockingIOError:  # Another program has a lease on it.
        return None
    try:
        data = os.read(descriptor, size + 1)
    finally:
        os.close(descriptor)
    if len(data) != size:
        return None
    sha256 = hashlib.sha256(data).hexdigest()
    return Entry(kind=Kind.FILE, size=size, sha256=sha256, mode=mode & 0o7777)


def sample_at(place: Place, size: int) -> str:
    with opened(place) as descriptor:
        return sample_of(size, lambda start, end: os.pread(descriptor, end - start, start))


def hash_file(descriptor: int, expected: int, tick: Tick = no_tick) -> tuple[str, int]:
    digest, size, step = hashlib.sha256(), 0, min(expected + 1, CHUNK)
    while chunk := os.read(descriptor, step):
        digest.update(chunk)
        size += len(chunk)
        if size == expected and len(chunk) < step:
            break
        step = CHUNK
        tick(0)
    return digest.hexdigest(), size


def is_content(descriptor: int, entry: Entry) -> bool:
    """Whether an open file has the content of ``entry``. It is left at its start."""
    status = os.fstat(descriptor)
    if is_moved_file(status, entry):
        return True
    if not stat.S_ISREG(status.st_mode) or status.st_size != entry.size:
        return False
    same = hash_file(descriptor, entry.size)[0] == entry.sha256
    os.lseek(descriptor, 0, os.SEEK_SET)
    return same


def holds(place: Place, entry: Entry, *, thorough: bool = False) -> bool:
    """Whether a name has the content, mode and owner of ``entry``. ``stat`` decides if it can."""
    if entry.link is not None:
        return place.read_link() == entry.link
    status = place.stat()
    if status is None or not stat.S_ISREG(status.st_mode):
        return False
    if entry.moved is not None:
        return is_moved_file(status, entry)
    if has_signature(entry, status):
        if not (entry.version.endswith(RACY) or (thorough and status.st_size <= _SMALL)):
            return True
    elif not Version.of(entry).has_access_of(status):
        return False
    try:
        descriptor = place.open()
    except FileNotFoundError:
        return False
    try:
        return hash_file(descriptor, status.st_size)[0] == entry.sha256
    finally:
        os.close(descriptor)


def distrust(entry: Entry) -> Entry:
    """The same entry, for which :func:`holds` will always hash."""
    return replace(entry, version=entry.version + RACY)
