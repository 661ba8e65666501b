"""The system calls that ``os`` lacks, and a pool of threads to overlap slow ones."""

import contextlib
import ctypes
import errno
import fcntl
import io
import os
import resource
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, Final, TypeVar

from msgspec import Struct

_T = TypeVar("_T")

#: Opens a file without following a link, and without waiting for the other end of a FIFO.
SAFELY: Final = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
DIRECTORY: Final = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
UNSUPPORTED: Final = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
NO_SPACE: Final = {errno.ENOSPC, errno.EDQUOT}
THREADS: Final = 16
_WRITEBACK_BYTES: Final = 8 << 20
_CREATE_ATTEMPTS: Final = 8
_REAPED_AT_ONCE: Final = 64
#: By default Linux takes a lease away after 45 seconds.
_LEASE_SECONDS: Final = 50

_libc = ctypes.CDLL(None, use_errno=True)
_DARWIN = sys.platform == "darwin"
_rename = getattr(_libc, "renameatx_np" if _DARWIN else "renameat2", None)
EXCHANGE: Final = 2
NOREPLACE: Final = 4 if _DARWIN else 1

_sync_file_range = getattr(_libc, "sync_file_range", None)
if _sync_file_range is not None:
    _sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
_SYNC_FILE_RANGE_WRITE = 2
_statx = getattr(_libc, "statx", None)
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, _STATX_BYTES = 0x1000, 0x2000, 0x7FF, 256
_FS_IOC_GETVERSION = 0x80007601 | ctypes.sizeof(ctypes.c_long) << 16

_pool: ThreadPoolExecutor
reaper: "Reaper"


class Place(Struct, frozen=True, gc=False):
    """A name in a directory that is held by descriptor."""

    directory: int
    name: str

    def stat(self) -> os.stat_result | None:
        try:
            return os.stat(self.name, dir_fd=self.directory, follow_symlinks=False)
        except FileNotFoundError:
            return None

    def open(self, flags: int = os.O_RDONLY, mode: int = 0o666) -> int:
        attempts, waited = 1, 0.0
        while True:
            try:
                return os.open(self.name, flags | SAFELY, mode, dir_fd=self.directory)
            except FileNotFoundError:
                # On macOS, when two create one name at once, the loser can be told this.
                raced = sys.platform == "darwin" and flags & os.O_CREAT
                if not raced or attempts == _CREATE_ATTEMPTS:
                    raise
                attempts += 1
            except BlockingIOError:
                # Someone holds a lease on it. Without O_NONBLOCK, the kernel would wait like this.
                if waited > _LEASE_SECONDS:
                    raise
                time.sleep(pause := 0.001 + waited / 8)
                waited += pause

    def rename(self, to: "Place") -> None:
        os.rename(self.name, to.name, src_dir_fd=self.directory, dst_dir_fd=to.directory)

    def link(self, to: "Place") -> None:
        os.link(
            self.name,
            to.name,
            src_dir_fd=self.directory,
            dst_dir_fd=to.directory,
            follow_symlinks=False,
        )

    def symlink(self, target: str) -> None:
        os.symlink(target.encode(), self.name, dir_fd=self.directory)

    def read_link(self) -> str | None:
        """``None`` if there is no link."""
        try:
            target = os.readlink(os.fsencode(self.name), dir_fd=self.directory)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EINVAL):
                raise
            return None
        return target.decode(errors="surrogateescape")

    def unlink(self) -> None:
        """Remove a file, if it is there."""
        try:  # noqa: SIM105 (once per file of a batch, where suppress() is slow enough to show)
            os.unlink(self.name, dir_fd=self.directory)
        except FileNotFoundError:
            pass


class Owned(Struct, gc=False):
    """A descriptor that is closed at the end of a ``with`` block."""

    descriptor: int

    def __enter__(self) -> int:
        return self.descriptor

    def close(self, *_: object) -> None:
        os.close(self.descriptor)

    __exit__ = close


def opened(place: Place, flags: int = os.O_RDONLY) -> Owned:
    return Owned(place.open(flags))


def names_in(directory: int) -> list[str]:
    """Through a new descriptor: btrfs lists only what was there when one was opened."""
    with opened(Place(directory, "."), DIRECTORY) as fresh:
        return os.listdir(fresh)


def rename_with(flag: int, source: Place, target: Place) -> None:
    """``renameat2`` with :data:`EXCHANGE` or :data:`NOREPLACE`."""
    if _rename is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    one, other = os.fsencode(source.name), os.fsencode(target.name)
    if _rename(source.directory, one, target.directory, other, flag):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def start_writeback(descriptor: int) -> None:
    """A hint, so that the disk is at work before the flush asks for it."""
    if _sync_file_range is not None:
        _sync_file_range(descriptor, 0, 0, _SYNC_FILE_RANGE_WRITE)


class EagerWriter(io.BufferedWriter):
    """Has the disk write a large file while the rest of it is still being produced and hashed."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(io.FileIO(descriptor, "w"))
        self._waiting = 0

    def write(self, data: Any, /) -> int:
        self._waiting += (count := super().write(data))
        if self._waiting >= _WRITEBACK_BYTES:
            self._waiting = 0
            start_writeback(self.fileno())
        return count


def flush(descriptor: int) -> None:
    if sys.platform == "darwin":
        # There fsync stops at the drive's cache.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in {*UNSUPPORTED, errno.ENOTTY}:
                raise
    os.fsync(descriptor)


def flush_volume(descriptor: int) -> None:
    """All of a Linux file system. It is slow, but no other call reaches the inode of a link."""
    if _libc.syncfs(descriptor):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def flush_place(place: Place) -> None:
    with opened(place) as descriptor:
        flush(descriptor)


def flush_all(items: Sequence[int | Place]) -> None:
    """One barrier for files and directories on one device."""
    send_all(items)
    if sys.platform == "darwin" and items:
        # By fcntl(2), this covers all that fsync has sent to the device before.
        last = items[-1]
        flush(last) if isinstance(last, int) else flush_place(last)


def send_all(items: Sequence[int | Place]) -> None:
    """The first part of a barrier that is too large for one call of :func:`flush_all`."""
    each(_send, items)


def _send(item: int | Place) -> None:
    if isinstance(item, int):
        os.fsync(item)
    else:
        with opened(item) as descriptor:
            os.fsync(descriptor)


def refresh(place: Place) -> None:
    """Have a client ask the server about a name. By nfs(5) ``open`` does, and ``stat`` not."""
    os.close(Place(place.directory, ".").open(DIRECTORY))
    if (status := place.stat()) is not None and stat.S_ISREG(status.st_mode):
        # Whoever looks next finds the same, and knows what it means.
        with contextlib.suppress(FileNotFoundError, PermissionError), opened(place) as descriptor:
            refresh_open(descriptor)


def refresh_open(descriptor: int) -> None:
    """FUSE keeps a file's size and times through an ``open``, and reads no further than that."""
    if _statx is not None:
        found = ctypes.create_string_buffer(_STATX_BYTES)
        _statx(descriptor, b"", _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, found)


@contextlib.contextmanager
def lease(descriptor: int, *, exclusive: bool) -> Iterator[bool]:
    """Make others wait who would open a file to write, or with ``exclusive`` to read too.

    Gives false if one has it open so already. Only Linux can tell, and only a file's owner.
    """
    granted = refused = False
    if sys.platform == "linux":
        try:
            # The holder gets a signal when someone waits. SIGIO, the default, would kill it.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK)
            granted = True
        except OSError as error:
            refused = error.errno == errno.EAGAIN
    try:
        yield not refused
    finally:
        if sys.platform == "linux" and granted:
            with contextlib.suppress(BlockingIOError):  # It has run out.
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def write_all(descriptor: int, data: bytes, offset: int = 0) -> None:
    done = os.pwrite(descriptor, data, offset)
    while done < len(data):
        done += os.pwrite(descriptor, memoryview(data)[done:], offset + done)


def path_of(descriptor: int) -> str | None:
    """Where an open directory is now."""
    try:
        if sys.platform == "darwin":
            return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return None


def generation_of(descriptor: int) -> bytes:
    """Tells apart inodes that have had the same number, where the file system knows."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8))
    return b""


def mount_of(descriptor: int) -> object:
    """Tells mounts apart, on Linux. The device number does not: a bind mount has its source's."""
    try:
        with io.FileIO(f"/proc/self/fdinfo/{descriptor}") as info:
            return info.read(4096).partition(b"mnt_id:")[2].partition(b"\n")[0]
    except OSError:
        return b""


def each(work: Callable[[_T], object], items: Sequence[_T], *, overlap: bool = True) -> None:
    """Call ``work`` on each item, several at once. No call is still running when this returns."""
    # Waking a thread costs about as much as two flushes.
    threads = min(THREADS, len(items) // 3)
    if threads < 2 or not overlap:
        for item in items:
            work(item)
        return
    shares = [items[index::threads] for index in reversed(range(threads))]
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def run_one() -> None:
        try:
            share = shares.pop()
        except IndexError:
            return
        try:
            for item in share:
                work(item)
        except BaseException as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    for _ in range(threads - 1):
        # If no thread is to be had, the pool may still make the call later, and find no share.
        with contextlib.suppress(Exception):
            _pool.submit(run_one)
    while shares:
        run_one()
    for error in [outcomes.get() for _ in range(threads)]:
        if error is not None:
            raise error


class Reaper:
    """Closes deleted files in the background.

    The last close frees a file's blocks, which with the ``discard`` mount option takes as long as
    a flush. The names are gone by then, so nothing depends on it but an unmount.
    """

    def __init__(self) -> None:
        # Not the pool, whose futures show in the time of a small commit.
        self._queue: SimpleQueue[int | threading.Event] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        #: Those in the queue, and those that commits have opened for it.
        self._held: set[int] = set()

    def room(self) -> int:
        """How many more it takes. A disk that frees slowly must not use up the descriptors."""
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        share = _REAPED_AT_ONCE if allowed == resource.RLIM_INFINITY else allowed // 16
        return min(_REAPED_AT_ONCE, share) - len(self._held)

    def hold(self, place: Place) -> list[int]:
        """Open a file that is about to be deleted, if there is room. :meth:`close` must follow."""
        if self.room() <= 0:
            return []
        self._held.add(descriptor := place.open())
        return [descriptor]

    def close(self, descriptors: list[int]) -> None:
        if descriptors and self._thread is None:
            self._start()
        self._held.update(descriptors)
        for descriptor in descriptors:
            (self._free if self._thread is None else self._queue.put)(descriptor)

    def wait(self) -> None:
        if self._thread is not None and not sys.is_finalizing():
            self._queue.put(done := threading.Event())
            done.wait()

    def _start(self) -> None:
        with self._starting, contextlib.suppress(RuntimeError):  # The interpreter is exiting.
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="saga-overlay-reaper", daemon=True)
                thread.start()
                self._thread = thread

    def _run(self) -> None:
        while True:
            item = self._queue.get()
            self._free(item) if isinstance(item, int) else item.set()

    def _free(self, descriptor: int) -> None:
        self._held.discard(descriptor)  # First, since its number may be used again at once.
        _close(descriptor)


def _close(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.close(descriptor)


def _new_threads() -> None:
    global _pool, reaper
    _pool, reaper = ThreadPoolExecutor(THREADS, thread_name_prefix="saga-overlay-local"), Reaper()


_new_threads()
os.register_at_fork(after_in_child=_new_threads)
